"""Evaluates majority voting over samples, and two controls: answer-only sampling and greedy."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import TypedDict

from coconut_jax.data.example import Example
from coconut_jax.inference.intervals import Accuracy, compute_accuracy
from coconut_jax.inference.reasoner import Evaluation, Reasoner


class Vote(Accuracy):
    # For each k, the probability that any of k samples is correct. This is not an accuracy.
    pass_at: dict[str, float]


class Votes(TypedDict):
    samples: int
    temperature: float
    seed: int
    sampled: str  # The result of `Reasoner.choose_sampler`.
    vote: Vote
    answer_only: Vote  # The control, which samples only the answer. It is the score of guessing.
    greedy: Accuracy


def evaluate_vote_controls(
    reasoner: Reasoner, examples: Sequence[Example], vote_evaluation: Evaluation
) -> Votes | None:
    """Evaluates both controls on `examples`, and returns their results with that of the vote.

    `vote_evaluation` is the evaluation of `reasoner` on `examples`. Without sampling, the result is
    None.
    """
    if not (sampling := reasoner.sampling):
        return None

    def summarize_vote(evaluation: Evaluation) -> Vote:
        correct_counts = [
            sum(reasoner.scorer.is_correct(answer, example) for answer in prediction["samples"])
            for prediction, example in zip(evaluation.predictions, examples, strict=True)
        ]
        k_values = sorted(
            {2**power for power in range(sampling.samples.bit_length())} | {sampling.samples}
        )
        pass_rates = {
            str(k): estimate_pass_at_k(k, sampling.samples, correct_counts) for k in k_values
        }
        return Vote(**compute_accuracy(evaluation.outcomes), pass_at=pass_rates)

    control = dataclasses.replace(reasoner, sampling=sampling._replace(answer_only=True))
    greedy = dataclasses.replace(reasoner, sampling=None)
    return Votes(
        samples=sampling.samples,
        temperature=sampling.temperature,
        seed=sampling.seed,
        sampled=reasoner.choose_sampler(),
        vote=summarize_vote(vote_evaluation),
        answer_only=summarize_vote(control.evaluate(examples)),
        greedy=compute_accuracy(greedy.evaluate(examples).outcomes),
    )


def estimate_pass_at_k(k: int, sample_count: int, correct_counts: Sequence[int]) -> float:
    """Returns the unbiased estimate of pass@`k` of Chen et al. (2021).

    `correct_counts` holds each question's number of correct samples, out of `sample_count`.
    """
    return statistics.fmean(
        1 - math.comb(sample_count - correct_count, k) / math.comb(sample_count, k)
        for correct_count in correct_counts
    )

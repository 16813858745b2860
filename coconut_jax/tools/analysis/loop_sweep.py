"""Evaluates a looped model after each number of loops, on proofs of each length."""

import collections
import re
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from matplotlib.axes import Axes

from coconut_jax.data.example import Example
from coconut_jax.inference.reasoner import Prediction
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.heat_map import draw_heat_map
from coconut_jax.tools.analysis.sweeps import generate_longer_examples
from coconut_jax.tools.analysis.verdict import RunMapping

# The evaluated loop counts and proof lengths beyond training, as multiples of the trained ones.
LOOP_FACTORS, LENGTH_FACTORS = (4 / 3, 2, 4), (1.5, 2, 3)
MAX_TRAINED_COUNTS = 8
SAMPLE_COUNT = 5


class LoopSample(TypedDict):
    steps: list[str]
    answers: list[str]  # After each of `LoopSweep.loops`.


class LoopSweep(TypedDict):
    loops: list[int]
    trained_loops: int
    steps: list[int]  # The proof lengths.
    trained_steps: int
    examples: list[int]  # The number of questions of each proof length.
    accuracy: list[list[float]]  # By proof length, and then by loop count.
    # For the split's longest proofs: the share of answers that end step k, by k and by loop count.
    decoded_steps: list[list[float]]
    samples: list[LoopSample]


def sweep_loops(run: AnalyzedRun) -> LoopSweep:
    """With k loops, the coda and the output head decode the state after loop k."""
    config, groups = run.model.config, collections.defaultdict(list)
    trained_count = config.architecture.loops
    counts = np.linspace(1, trained_count, min(trained_count, MAX_TRAINED_COUNTS))
    loops = sorted({round(x) for x in (*counts, *np.multiply(LOOP_FACTORS, trained_count))})
    reasoners = [run.reasoner.with_loops(count, capacity=loops[-1]) for count in loops]
    evaluations = [reasoner.evaluate(run.examples) for reasoner in reasoners]
    for example, *predictions in zip(
        run.examples, *(x.predictions for x in evaluations), strict=True
    ):
        groups[len(example.steps)].append((example, predictions))
    outcomes = {
        steps: [[prediction["correct"] for prediction in row] for _, row in group]
        for steps, group in groups.items()
    }
    for steps in {round(factor * config.longest_proof) for factor in LENGTH_FACTORS} - set(groups):
        if examples := generate_longer_examples(run, steps):
            outcomes[steps] = np.transpose(
                [x.evaluate(examples).outcomes for x in reasoners]
            ).tolist()
    longest, lengths = groups[max(groups)], sorted(outcomes)
    return LoopSweep(
        loops=loops,
        trained_loops=trained_count,
        steps=lengths,
        trained_steps=config.longest_proof,
        examples=[len(outcomes[steps]) for steps in lengths],
        accuracy=[np.mean(outcomes[steps], axis=0).tolist() for steps in lengths],
        decoded_steps=np.mean([match_steps(*pair) for pair in longest], axis=0).tolist(),
        samples=[
            LoopSample(steps=list(example.steps), answers=[x["answer"] for x in predictions])
            for example, predictions in longest[:SAMPLE_COUNT]
        ],
    )


def match_steps(example: Example, predictions: Sequence[Prediction]) -> list[list[bool]]:
    """Returns whether each step of `example` ends in the same word as each predicted answer."""

    def get_last_word(text: str) -> list[str]:
        return re.findall(r"\w+", text)[-1:]

    answers = [get_last_word(prediction["answer"]) for prediction in predictions]
    return [[x != [] and x == get_last_word(step) for x in answers] for step in example.steps]


def draw_loop_sweep(run: RunMapping, accuracy_axes: Axes, decoded_axes: Axes) -> None:
    sweep = run["loops"]

    def label_values(values: Sequence[int], max_trained: int) -> list[str]:
        return [f"{value}{'*' if value > max_trained else ''}" for value in values]

    loops = label_values(sweep["loops"], sweep["trained_loops"])
    steps = label_values(sweep["steps"], sweep["trained_steps"])
    draw_heat_map(accuracy_axes, 100 * np.array(sweep["accuracy"]), steps, loops, (0, 100))
    accuracy_axes.set(
        xlabel="loops (*: beyond training)", ylabel="accuracy (%), by\nsteps in the proof"
    )
    if shares := sweep["decoded_steps"]:
        draw_heat_map(
            decoded_axes, 100 * np.array(shares), range(1, len(shares) + 1), loops, (0, 100)
        )
    decoded_axes.set(xlabel="loops", ylabel="answers (%), by the\nstep that they name")

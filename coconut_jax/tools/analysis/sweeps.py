"""Measures accuracy as a function of the thought count, and of the proof length."""

import collections
import statistics
from typing import NotRequired

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.named import generate_with_step_count
from coconut_jax.inference.intervals import Accuracy, compute_accuracy
from coconut_jax.inference.reasoner import Evaluation
from coconut_jax.methods.stage import Proofs
from coconut_jax.run.config import Config
from coconut_jax.tokens.layout import encode_examples
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.output_categories import OUTPUT_CATEGORIES, classify_output
from coconut_jax.training.curriculum import Curriculum

EXTRA_LENGTH_COUNT = 2  # The number of proof lengths to evaluate beyond the longest in training.
EXAMPLES_PER_EXTRA_LENGTH = 200


class ThoughtCountResult(Accuracy):
    thoughts: int
    generated_tokens: float  # With too few thoughts, a model may generate its steps as text.
    # When the run trained with this count: "now" (in the checkpoint's stage), "earlier" or "never".
    trained: str
    kinds: dict[str, float] | None  # The fraction of outputs in each of the `OUTPUT_CATEGORIES`.


class ProofLengthResult(Accuracy):
    steps: int
    longer_than_training: bool
    generated: bool
    with_more_thoughts: NotRequired[Accuracy]


def sweep_thought_counts(run: AnalyzedRun) -> list[ThoughtCountResult]:
    """Evaluates `run` at each thought count from 0 to `run.max_thought_count`."""
    if not run.thought_count:
        return [_summarize_evaluation(run, run.baseline, 0, "now", run.reasoner.layout.dropped > 0)]
    status_by_count = classify_thought_counts(run.model.config, run.model.checkpoint.stage)
    results = []
    for count in range(run.max_thought_count + 1):
        evaluation = run.reasoner.with_thoughts(count).evaluate(run.examples)
        status = status_by_count.get(count, "never")
        results.append(_summarize_evaluation(run, evaluation, count, status, count > 0))
    return results


def classify_thought_counts(config: Config, stage: int) -> dict[int, str]:
    """Returns "now" for each thought count of `stage`, and "earlier" for any other trained one."""
    histories = [(config.curriculum, stage)]
    if source := config.settings.source_run:
        proofs = Proofs(source.longest_proof, source.longest_reasoning)
        histories.append((Curriculum(source.settings, proofs), source.stage))
    statuses = {
        count: "earlier"
        for curriculum, last_stage in histories
        for index in range(curriculum.first_stage, last_stage + 1)
        for count in curriculum.list_thought_counts(index)
    }
    return statuses | dict.fromkeys(config.curriculum.list_thought_counts(stage), "now")


def _summarize_evaluation(
    run: AnalyzedRun, evaluation: Evaluation, thoughts: int, trained: str, allow_partial_path: bool
) -> ThoughtCountResult:
    """With `allow_partial_path`, a generated path need not start at the queried person."""
    predictions, fractions = evaluation.predictions, None
    if run.question_graphs:
        counts = collections.Counter(
            classify_output(prediction["text"], prediction["correct"], graph, allow_partial_path)
            for prediction, graph in zip(predictions, run.question_graphs, strict=True)
        )
        fractions = {name: counts[name] / len(predictions) for name in OUTPUT_CATEGORIES}
    tokens_per_thought = run.reasoner.thinker.feeds_back  # `new_tokens` includes such thoughts.
    text_lengths = [p["new_tokens"] - tokens_per_thought * len(p["thoughts"]) for p in predictions]
    return ThoughtCountResult(
        thoughts=thoughts,
        trained=trained,
        generated_tokens=statistics.fmean(text_lengths),
        **compute_accuracy(evaluation.outcomes),
        kinds=fractions,
    )


def sweep_proof_lengths(run: AnalyzedRun) -> list[ProofLengthResult]:
    """Returns the accuracy of `run` at each proof length.

    It covers the split's own examples and, if the data set has a generator, generated examples
    with longer proofs than any in training. The generated examples are also evaluated with
    `thoughts_per_step` thoughts for every step, which requires knowing their proof length.
    """
    config, groups = run.model.config, collections.defaultdict(list)
    for prediction in run.baseline.predictions:
        groups[prediction["steps"]].append(prediction["correct"])

    def make_result(steps: int, outcomes: list[bool], generated: bool) -> ProofLengthResult:
        is_longer, accuracy = steps > config.longest_proof, compute_accuracy(outcomes)
        return ProofLengthResult(
            steps=steps, longer_than_training=is_longer, **accuracy, generated=generated
        )

    results = {steps: make_result(steps, group, generated=False) for steps, group in groups.items()}
    for steps in range(config.longest_proof + 1, config.longest_proof + 1 + EXTRA_LENGTH_COUNT):
        if steps in results or not (examples := generate_longer_examples(run, steps)):
            continue
        reasoner = run.reasoner
        results[steps] = make_result(steps, reasoner.evaluate(examples).outcomes, generated=True)
        if run.thought_count:
            outcomes = (
                reasoner.with_thoughts(steps * run.thoughts_per_step).evaluate(examples).outcomes
            )
            results[steps]["with_more_thoughts"] = compute_accuracy(outcomes)
    return [results[steps] for steps in sorted(results)]


def generate_longer_examples(run: AnalyzedRun, steps: int) -> list[Example]:
    """Returns new examples of `steps` steps, or [] if there are none that fit the context."""
    config, tokenizer = run.model.config, run.model.tokenizer
    examples = generate_with_step_count(
        run.dataset, config.settings.toy_data, config.data_options, steps, EXAMPLES_PER_EXTRA_LENGTH
    )
    layout = run.reasoner.with_thoughts(steps * run.thoughts_per_step).layout
    rows = (layout.build_row(tokenizer, e) for e in encode_examples(tokenizer, examples))
    return examples if all(row.length <= config.architecture.context for row in rows) else []

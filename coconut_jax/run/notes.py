"""The notes that accompany a score: its caveats, and the diagnosis of a run that did not learn."""

from collections.abc import Mapping, Sequence
from typing import Any

from coconut_jax.data.example import Example
from coconut_jax.data.shortcuts import find_shortcuts
from coconut_jax.inference.intervals import Accuracy
from coconut_jax.inference.reasoner import Evaluation, Reasoner
from coconut_jax.run.config import Config
from coconut_jax.run.questions import Questions
from coconut_jax.tokens.tokenizer import Tokenizer

SAME_ANSWER_FRACTION = 0.9  # The minimum fraction of identical answers that causes a note.
UNKNOWN_WORD_FRACTION = 0.1  # The minimum fraction of unknown words that causes a note.
BASELINE_MARGIN = 0.05  # A score whose interval comes this close to a baseline does not beat it.

Metrics = Sequence[Mapping[str, Any]]  # Lines of metrics.jsonl.


def check_questions(questions: Questions) -> list[str]:
    notes = []
    if questions.split == "train":
        notes.append("These are training questions, so the score says nothing about new ones.")
    elif questions.left_out is None:
        notes.append(
            "It is not known in full what this run trained on, so some of these questions may be "
            "training questions."
        )
    elif questions.left_out:
        notes.append(f"{questions.left_out:,} question(s) are left out: the run trained on them.")
    return notes


def check_answers(evaluation: Evaluation, reasoner: Reasoner) -> list[str]:
    answers = [prediction["answer"] for prediction in evaluation.predictions]
    answer, count = reasoner.scorer.find_most_frequent(answers)
    if count < max(SAME_ANSWER_FRACTION * len(answers), 2):
        return []
    fraction = count / len(answers)
    return [
        f"The model gives the same answer, {answer[:40]!r}, to {fraction:.0%} of the questions."
    ]


def check_thought_count(config: Config, stage: int, thoughts: int) -> list[str]:
    """Returns a note if no stage up to `stage` trained with this number of `thoughts`."""
    stages = range(config.curriculum.first_stage, stage + 1)
    trained = sorted(set().union(*map(config.curriculum.list_thought_counts, stages)))
    if thoughts in trained:
        return []
    counts = ", ".join(map(str, trained))
    return [f"The run never trained with {thoughts} thought(s), only with {counts}."]


def check_vocabulary(config: Config, tokenizer: Tokenizer, questions: Sequence[str]) -> list[str]:
    """Returns a note if many words of `questions` are unknown to a model trained from scratch."""
    fraction = 0 if config.settings.model else tokenizer.compute_unknown_fraction(questions)
    if fraction < UNKNOWN_WORD_FRACTION:
        return []
    return [f"{fraction:.0%} of the questions' words are not in the model's vocabulary."]


def diagnose_learning(
    config: Config, metrics: Metrics, score: Accuracy, majority: float, examples: Sequence[Example]
) -> list[str]:
    """Returns a note unless `score` beats both guessing (`majority`) and the best shortcut."""
    baseline, name = majority, "the guessing baseline"
    shortcuts = find_shortcuts(examples)
    if shortcuts and shortcuts["accuracy"] > majority + BASELINE_MARGIN:
        baseline, name = shortcuts["accuracy"], f"the best rule that {shortcuts['kind']}"
    is_far_above = score["accuracy"] > (1 + baseline) / 2  # Few questions give a wide interval.
    if score["interval"][0] > baseline + BASELINE_MARGIN or is_far_above:
        return []
    stage = _find_first_failed_stage(config, metrics, baseline)
    return [
        f"The run is not shown to have learned the task: it is not clearly above the "
        f"{baseline:.1%} of {name}. Stage {stage} was the first to fail. "
        f"Try {_suggest_remedies(config, stage)}."
    ]


def _find_first_failed_stage(config: Config, metrics: Metrics, baseline: float) -> int:
    """Returns the first stage that ended below `advance_at` or near `baseline`, or the last."""
    final_accuracies = {
        record["stage"]: record["validation_accuracy"]
        for record in metrics
        if "validation_accuracy" in record
    }
    for stage, accuracy in final_accuracies.items():
        if (
            config.curriculum.missed_threshold(stage, accuracy)
            or accuracy <= baseline + BASELINE_MARGIN
        ):
            return stage
    return config.curriculum.last_stage


def _suggest_remedies(config: Config, stage: int) -> str:
    settings, curriculum = config.settings, config.curriculum
    if stage == curriculum.last_stage or not curriculum.stages[stage].is_curriculum_stage:
        remedies = [f"--epochs={2 * settings.epochs}, which extends the run"]
    else:
        remedies = [f"--epochs_per_stage={2 * settings.epochs_per_stage} in a new --workdir"]
    if settings.method != "cot":
        is_first = stage == curriculum.first_stage
        remedies.append(
            "--method=cot, to see if generated steps can be learned at all"
            if is_first
            else "--method=coconut_supervised"
        )
    remedies.append("more examples")
    if settings.model is None:
        remedies.append("a larger model (--width, --layers, or --preset=paper)")
    return f"{'; '.join(remedies[:-1])}; or {remedies[-1]}"

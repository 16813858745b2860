"""Early stopping at `advance_at`, the epoch budget, and the note on a run that fails to learn."""

import dataclasses

import numpy as np
import pytest
from helpers import QUICK, assert_same_run, read_lines, train_quickly
from hypothesis import given
from hypothesis import strategies as st

import coconut_jax
from coconut_jax.data.tasks import prosqa
from coconut_jax.inference.intervals import compute_accuracy
from coconut_jax.methods.stage import Proofs
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.notes import diagnose_learning
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import resolve_settings

pytestmark = pytest.mark.usefixtures("mesh")
# With advance_at=0, every validation accuracy reaches the threshold.
EARLY_STOPPING = {"advance_at": 0.0, "closing_epochs": 2, "epochs": 9}


@pytest.mark.usefixtures("epoch_independent_shapes")
def test_run_that_reaches_advance_at_decays_its_learning_rate_stops_and_resumes_exactly(
    dataset, checkpoint, tmp_path
):
    uninterrupted = train_quickly(dataset, checkpoint, tmp_path / "uninterrupted", **EARLY_STOPPING)
    assert (uninterrupted["complete"], uninterrupted["steps"], uninterrupted["split"]) == (
        True,
        3 * (3 + 2),
        "test",
    )
    metrics = read_lines(tmp_path / "uninterrupted/metrics.jsonl")
    relative_rates = [
        line["learning_rate"] / QUICK["learning_rate"] for line in metrics if "loss" in line
    ]
    assert relative_rates == pytest.approx([1] * 10 + [5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6])
    assert (
        train_quickly(dataset, checkpoint, tmp_path / "uninterrupted", **EARLY_STOPPING)
        == uninterrupted
    )
    assert coconut_jax.load(tmp_path / "uninterrupted").complete

    partial = train_quickly(
        dataset, checkpoint, tmp_path / "resumed", max_steps=11, **EARLY_STOPPING
    )
    assert not partial["complete"]
    train_quickly(dataset, checkpoint, tmp_path / "resumed", **EARLY_STOPPING)
    assert_same_run(tmp_path / "resumed", uninterrupted)

    extended = train_quickly(
        dataset, checkpoint, tmp_path / "resumed", **EARLY_STOPPING | {"epochs": 10}
    )
    assert (extended["complete"], extended["steps"]) == (True, 30)


@pytest.mark.usefixtures("epoch_independent_shapes")
def test_stages_end_within_an_epoch_and_the_run_resumes_exactly(dataset, checkpoint, tmp_path):
    """An epoch has 3 updates, so validations follow its second and its third."""
    flags = EARLY_STOPPING | {"validations_per_epoch": 2, "closing_epochs": 0.6}
    uninterrupted = train_quickly(dataset, checkpoint, tmp_path / "uninterrupted", **flags)
    metrics = read_lines(tmp_path / "uninterrupted/metrics.jsonl")
    assert [line["stage"] for line in metrics if "loss" in line] == [0, 0, 1, 2, 2, 2, 2]
    assert [line["step"] for line in metrics if "loss" not in line] == [2, 3, 5, 6, 7]
    for max_steps in (2, 4, None):
        train_quickly(dataset, checkpoint, tmp_path / "resumed", max_steps=max_steps, **flags)
    assert_same_run(tmp_path / "resumed", uninterrupted)


@given(count=st.integers(1, 12), epoch_updates=st.integers(1, 40))
def test_validations_are_evenly_spaced_and_end_each_epoch(count, epoch_updates):
    settings = resolve_settings("paper", validations_per_epoch=count)
    curriculum = Curriculum(settings, Proofs(3), epoch_updates)
    steps = [step for step in range(2 * epoch_updates + 1) if curriculum.is_validation_step(step)]
    assert len(steps) == 1 + 2 * min(count, epoch_updates)
    assert {0, epoch_updates, 2 * epoch_updates} <= set(steps)
    assert np.ptp(np.diff(steps)) <= 1


def test_the_progress_bar_expects_early_endings_and_follows_a_slow_stage(finished):
    settings = resolve_settings("tiny", "prosqa", [3] * 17_886)
    config = RunDirectory(finished["workdir"]).read_config()
    config = dataclasses.replace(config, settings=settings, longest_proof=3, epoch_updates=559)
    at_start, on_time, late = (
        config.curriculum.estimate_last_update(stage, start, step)
        for step, stage, start in [(0, 0, 0), (1200, 1, 1118), (2200, 1, 1118)]
    )
    assert 2000 < at_start == on_time < 2800 < config.curriculum.total_updates
    assert late > 1118 + 3 * (2200 - 1118)


@pytest.mark.parametrize(
    ("example_count", "epochs_per_stage"), [(500, 10), (6_000, 10), (17_886, 4), (400_000, 2)]
)
def test_tiny_preset_fits_its_epoch_count_to_the_dataset_size(example_count, epochs_per_stage):
    settings = resolve_settings("tiny", "mine.csv", [4] * example_count)
    assert (settings.epochs_per_stage, settings.epochs) == (
        epochs_per_stage,
        (4 + 2) * epochs_per_stage,
    )
    assert (
        resolve_settings("tiny", "mine.csv", [3] * example_count, epochs=10).epochs_per_stage == 2
    )


def compute_notes(finished, accuracy, stage_accuracies, majority=0.14, examples=()):
    config = RunDirectory(finished["workdir"]).read_config()
    config = dataclasses.replace(config, settings=resolve_settings("tiny"), longest_proof=3)
    metrics = [{"stage": s, "validation_accuracy": a} for s, a in enumerate(stage_accuracies)]
    score = compute_accuracy([n < 500 * accuracy for n in range(500)])
    return diagnose_learning(config, metrics, score, majority, examples)


def test_note_on_a_run_near_the_baseline_names_the_first_failed_stage_and_a_remedy(finished):
    (note,) = compute_notes(finished, 0.17, [1, 0.97, 0.6, 0.17])
    assert "is not clearly above the 14.0% of the guessing baseline" in note
    assert "Stage 2 was the first to fail" in note
    assert "Try --epochs_per_stage=8" in note
    assert "Try --epochs=40" in compute_notes(finished, 0.17, [1, 1, 1, 0.17])[0]
    assert compute_notes(finished, 0.5, [1, 0.97, 0.6, 0.5]) == []


def test_chance_accuracy_on_two_choice_questions_gets_a_note(finished):
    examples = prosqa.generate(prosqa.sample_tiny, {"test": 200})["test"]
    (note,) = compute_notes(finished, 0.5, [1, 0.5, 0.5, 0.5], majority=0.004, examples=examples)
    assert "the best rule that ignores who is asked about" in note


def test_results_include_the_note_on_a_failure_to_learn(dataset, checkpoint, tmp_path):
    result = train_quickly(dataset, checkpoint, tmp_path, learning_rate=0)
    assert "Stage 0 was the first to fail" in result["notes"][-1]

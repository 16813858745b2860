import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    assert_same_run,
    assert_tensorboard_has_the_losses,
    make_toy_example,
    read_lines,
    read_losses,
    record_compilations,
    train_quickly,
)

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.readers.files import write_examples
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.run import checkpoints, loop
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.saved import SavedRun
from coconut_jax.training import train_step
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.train_step import TrainStep


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(dataset, checkpoint, workdir):
    return lambda data=dataset, **overrides: train_quickly(data, checkpoint, workdir, **overrides)


def read_files(directory):
    files = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def test_finished_run_writes_results_metrics_predictions_and_curves(finished):
    directory = Path(finished["workdir"])
    assert json.loads((directory / "results.json").read_text()) == finished
    expected = {
        **{"method": "coconut", "preset": "paper", "device": "cpu", "mesh": {"data": 1}},
        **{"complete": True, "split": "test", "examples": 7, "thoughts": 2, "generated": False},
        **{"steps": 15, "stages": 3, "train_step_compilations": 3},
    }
    assert {name: finished[name] for name in expected} == expected
    # Other tests compare their accuracy with this one, so it must not be zero.
    assert 0 < finished["interval"][0] < finished["accuracy"] <= finished["interval"][1]

    lines = read_lines(directory / "metrics.jsonl")
    stages = [0] * 3 + [1] * 3 + [2] * 9
    assert [(m["step"], m["stage"]) for m in lines if "loss" in m] == list(enumerate(stages, 1))
    assert [m["step"] for m in lines if "validation_accuracy" in m] == [3, 6, 9, 12, 15]
    assert read_losses(directory)[-1] < read_losses(directory)[0] / 2

    (test_file,) = directory.glob("predictions/test.*")
    predictions = read_lines(test_file)
    assert [p["question"] for p in predictions] == [e.question for e in EXAMPLES["test"]]
    assert np.mean([p["correct"] for p in predictions]) == finished["accuracy"]
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert_tensorboard_has_the_losses(directory)


@pytest.mark.slow
def test_reported_compilation_count_matches_jax_compilation_events(train):
    train_step._create_programs.cache_clear()
    with record_compilations() as compiled_names:
        result = train(stage_mixing=0.3, micro_batch_size=3, max_steps=6)
    assert 1 <= compiled_names.count("jit(apply_update)") == result["train_step_compilations"] <= 2


def test_resumed_run_equals_an_uninterrupted_run(train, finished, workdir, mesh):
    at_epoch_end, mid_epoch = train(max_steps=3), train(max_steps=10)
    assert (at_epoch_end["thoughts"], at_epoch_end["stages"]) == (0, 1)
    assert (mid_epoch["complete"], mid_epoch["split"]) == (False, "validation")
    assert mid_epoch["checkpoint"] == {"step": 10, "stage": 2}
    assert train(max_steps=4)["steps"] == 10
    assert train(max_minutes=0, profile=True)["steps"] == 11
    assert list(workdir.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert train()["complete"]
    assert_same_run(workdir, finished)


def test_crash_between_checkpoints_neither_loses_nor_duplicates_updates(
    train, finished, workdir, mesh, monkeypatch
):
    def crash_at_update_eight(settings, update_count, *rest):
        if update_count == 8:
            raise KeyboardInterrupt
        return settings.learning_rate

    with monkeypatch.context() as patch:
        patch.setattr(loop, "compute_learning_rate", crash_at_update_eight)
        with pytest.raises(KeyboardInterrupt):
            train(checkpoint_every=5)
    with (workdir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "sta')
    # Checkpoint 3 remains, because old checkpoints are pruned at the next save.
    assert checkpoints.list_steps(RunDirectory(workdir).checkpoints) == [6, 5, 3]
    train()
    assert_same_run(workdir, finished)


def mock_accuracies(monkeypatch, accuracies):
    """Makes successive calls of `Reasoner.evaluate` report `accuracies`."""
    accuracies, original_method = iter(accuracies), Reasoner.evaluate

    def evaluate_with_mock_accuracy(self, examples):
        evaluation = original_method(self, examples)
        evaluation.summary["accuracy"] = next(accuracies)
        return evaluation

    monkeypatch.setattr(Reasoner, "evaluate", evaluate_with_mock_accuracy)


def read_update_stages(workdir):
    return [line["stage"] for line in read_lines(workdir / "metrics.jsonl") if "loss" in line]


@pytest.mark.usefixtures("epoch_independent_shapes")
def test_advance_at_ends_a_stage_early_even_across_a_resume(train, workdir, monkeypatch):
    """Stage 0 reaches advance_at=0.8 in the second of its three epochs. Stage 1 never does."""
    mock_accuracies(monkeypatch, itertools.chain([0.79, 0.8], itertools.repeat(0.5)))
    for max_steps in 6, None:
        train(advance_at=0.8, epochs_per_stage=3, epochs=7, max_steps=max_steps)
    assert read_update_stages(workdir) == [0] * 6 + [1] * 9 + [2] * 6


def test_extended_run_equals_a_run_started_with_the_same_epoch_count(
    train, workdir, finished, mesh
):
    assert train(epochs=3)["complete"]
    assert not train(epochs=5, max_steps=10)["complete"]
    assert train(epochs=5)["steps"] == 15
    assert_same_run(workdir, finished)
    with pytest.raises(CoconutError, match="--epochs was 5, now 2"):
        train(epochs=2)


@pytest.mark.usefixtures("epoch_independent_shapes")
def test_extending_a_run_preserves_the_original_files_and_results(train, workdir, finished):
    shutil.copytree(finished["workdir"], workdir)
    original_files = read_files(workdir)
    assert train(epochs=900, max_steps=22)["steps"] == 22
    preserved_directory = workdir / "earlier/epochs-5"
    assert {
        workdir / path.relative_to(preserved_directory): x
        for path, x in read_files(preserved_directory).items()
    } == original_files
    assert train() == finished | {"workdir": str(preserved_directory)}
    evaluated = coconut_jax.evaluate(workdir)
    assert (evaluated["checkpoint"], evaluated["complete"]) == (finished["checkpoint"], True)
    assert train(epochs=6)["steps"] == 18  # This extends the preserved 5-epoch run.
    assert train()["steps"] == 15


def test_the_best_checkpoint_comes_from_the_last_stage(train, workdir, monkeypatch):
    mock_accuracies(monkeypatch, [1.0, 0.9, 0.5, 0.2, 0.4, 0.3])
    assert train()["checkpoint"] == {"step": 9, "stage": 2}
    assert {path.name for path in (workdir / "checkpoints").iterdir()} == {
        "9",
        "12",
        "15",
        "stages",
        "tokenizer",
    }


@pytest.mark.parametrize(("rule", "reset_count"), [("epoch", 4), ("stage", 2), ("never", 0)])
def test_reset_optimizer_determines_the_number_of_resets(train, monkeypatch, rule, reset_count):
    adam_counts, original_method = [], TrainStep.__call__

    def record_adam_count(self, state, *arguments):
        adam_counts.append(int(state.optimizer[0].count))
        return original_method(self, state, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", record_adam_count)
    train(reset_optimizer=rule)
    assert adam_counts.count(0) == 1 + reset_count


def test_repeating_a_finished_run_changes_no_file(finished, dataset, checkpoint):
    files_before = read_files(finished["workdir"])
    assert train_quickly(dataset, checkpoint, finished["workdir"]) == finished
    assert read_files(finished["workdir"]) == files_before


def test_resuming_with_different_settings_or_data_raises_an_error_that_names_them(
    finished, dataset, checkpoint, tmp_path
):
    workdir, files_before = finished["workdir"], read_files(finished["workdir"])
    with pytest.raises(CoconutError, match="--seed was 0, now 1; --batch_size was 8, now 4"):
        train_quickly(dataset, checkpoint, workdir, seed=1, batch_size=4)
    moved = shutil.copytree(dataset, tmp_path / "moved")
    assert train_quickly(moved, checkpoint, workdir) == finished
    (moved / "toy_test.json").unlink()
    write_examples(moved / "toy_test.json", [make_toy_example(99)])
    with pytest.raises(CoconutError, match="other test data"):
        train_quickly(moved, checkpoint, workdir)
    assert read_files(workdir) == files_before


def test_too_few_epochs_for_the_last_stage_are_rejected(train, workdir):
    with pytest.raises(CoconutError, match="may end before the last stage"):
        train(epochs=2)
    assert not read_files(workdir)


def test_workdir_that_is_locked_or_contains_other_files_is_rejected(train, workdir):
    with RunDirectory(workdir).lock(), pytest.raises(CoconutError, match="Another process"):
        train()
    (workdir / "notes.txt").write_text("mine")
    with pytest.raises(CoconutError, match="holds other files"):
        train()
    assert read_files(workdir) == {workdir / "notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("nan_update", "checkpoint_every", "expected_step"), [(4, None, 3), (4, 1, 4), (5, None, 3)]
)
def test_divergence_stops_the_run_and_keeps_the_last_finite_checkpoint(
    train, workdir, mesh, monkeypatch, nan_update, checkpoint_every, expected_step
):
    monkeypatch.setattr(
        loop,
        "compute_learning_rate",
        lambda settings, update_count, *_: np.nan if update_count == nan_update else 1e-3,
    )
    with pytest.raises(
        CoconutError, match=f"not finite .* checkpoint of update {expected_step} is kept"
    ):
        train(checkpoint_every=checkpoint_every)
    run = SavedRun.open(workdir)
    assert run.checkpoint.step == expected_step
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(run.params))
    assert np.isfinite(read_losses(workdir)).all()


@pytest.mark.parametrize("split", ["train", "test"])
def test_example_longer_than_the_context_is_rejected_before_training(
    train, dataset, workdir, tmp_path, split
):
    data = shutil.copytree(dataset, tmp_path / "data")
    long_example = dataclasses.replace(make_toy_example(2), question="odd " * 40)
    (data / f"toy_{split}.json").unlink()
    write_examples(data / f"toy_{split}.json", [make_toy_example(2), long_example])
    with pytest.raises(CoconutError, match=rf"{split}.json, example 2 needs \d+ tokens.* is 48"):
        train(data)
    assert not read_files(workdir)


@pytest.mark.slow
def test_the_next_stage_is_compiled_ahead_only_if_it_will_be_reached(train, monkeypatch):
    requested_stages, original_method = [], StageCompiler.start_compiling

    def record_request(self, stage, epoch):
        requested_stages.append(stage)
        return original_method(self, stage, epoch)

    def record_event(event):
        if event.kind == "update":
            requested_by_update.append(set(requested_stages))

    requested_by_update = []
    monkeypatch.setattr(StageCompiler, "start_compiling", record_request)
    train(max_steps=6, callback=record_event)
    assert requested_by_update == [{0, 1}] * 6


def test_resumed_run_uses_its_stored_examples_without_parsing_the_data_files(
    train, finished, workdir, mesh, monkeypatch
):
    train(max_steps=4)
    monkeypatch.setattr("coconut_jax.run.flags.open_source", None)
    train()
    assert_same_run(workdir, finished)


def test_resuming_detects_a_changed_data_file_despite_the_stored_examples(train, dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    train(data, max_steps=1)
    (data / "toy_train.json").unlink()
    write_examples(data / "toy_train.json", EXAMPLES["train"][1:])
    with pytest.raises(CoconutError, match=r"(?s)other train data.*--init_from"):
        train(data)


def test_repeated_layers_train_and_export_as_copies(train, workdir, tmp_path):
    train(layer_order="0,0", max_steps=1)
    assert coconut_jax.load(workdir).config.architecture.depth == 2
    coconut_jax.export(workdir, tmp_path / "exported")
    architecture, params, _ = load_backbone(str(tmp_path / "exported"))
    assert architecture.layers == 2
    jax.tree.map(np.testing.assert_array_equal, params["h_0"], params["h_1"])

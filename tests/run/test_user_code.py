"""Runs with user code: custom methods, in-memory examples and callbacks."""

import json
import sys
from pathlib import Path

import pytest
from helpers import (
    QUICK,
    RECORDS,
    assert_same_run,
    make_train_command,
    read_lines,
    read_losses,
    train_quickly,
)

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.methods import Thinker, coconut_stages, register


@pytest.mark.release
def test_custom_method_can_be_swept_resumed_and_analyzed(gaussian, checkpoint, tmp_path, mesh):
    flags = QUICK | {"model": checkpoint, "max_stage": 2, "epochs": 3}
    uninterrupted = coconut_jax.train(
        RECORDS, workdir=tmp_path / "uninterrupted", method="gaussian", beta=0.5, **flags
    )
    for max_steps in 5, None:
        table = coconut_jax.table(
            methods="gaussian",
            datasets={"mine": RECORDS},
            sweep={"beta": [0.5]},
            workdir=tmp_path / "table",
            max_steps=max_steps,
            **flags,
        )
    resumed_workdir = tmp_path / "table/mine-gaussian-paper-seed0-beta-0.5"
    assert_same_run(resumed_workdir, uninterrupted)
    assert "| `gaussian`, beta = 0.5 |" in Path(table["files"][0]).read_text()
    assert json.loads((resumed_workdir / "config.json").read_text())["settings"]["beta"] == 0.5
    with pytest.raises(CoconutError, match=r"--beta was 0\.5, now 0\.01"):
        coconut_jax.train(RECORDS, workdir=resumed_workdir, method="gaussian", **flags)

    last_update = [
        line for line in read_lines(resumed_workdir / "metrics.jsonl") if "loss" in line
    ][-1]
    assert (
        last_update["step"],
        last_update["loss_kl"] > 0.1,
        0 < last_update["halt_accuracy"] <= 1,
    ) == (9, True, True)
    expected_loss = (
        last_update["loss_text"] + last_update["loss_halt"] + 0.5 * 9 / 100 * last_update["loss_kl"]
    )
    assert last_update["loss"] == pytest.approx(expected_loss)
    assert (coconut_jax.load(resumed_workdir).params["log_std"] != -2).all()
    evaluation = coconut_jax.evaluate(resumed_workdir)
    assert "thoughts_by_steps" in evaluation
    assert read_lines(evaluation["predictions"]) == read_lines(
        resumed_workdir / "predictions/test.jsonl"
    )
    (analysis,) = coconut_jax.analyze(resumed_workdir)["runs"]
    assert analysis["controls"]["themselves"]["texts_changed"] == 0
    assert len(analysis["causal"]["mean"]) == 2

    with pytest.raises(CoconutError, match="cannot represent its parameters 'halt'"):
        coconut_jax.export(resumed_workdir, tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


def test_load_never_imports_the_method_named_in_the_config(finished, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("raise SystemExit('imported')")
    config = json.loads(Path(finished["workdir"], "config.json").read_text())
    config["settings"]["method"] = "theirs"
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CoconutError, match=r"(?s)Unknown method 'theirs'.*--method_file"):
        coconut_jax.load(tmp_path)


def test_export_rejects_a_custom_feedback_function_even_without_parameters(
    checkpoint, tmp_path, restore_registry
):
    class HalvingThinker(Thinker):
        def between(self, hidden, slot):
            return hidden / 2

    register("halved")(lambda *arguments: coconut_stages(*arguments, HalvingThinker()))
    train_quickly(RECORDS, checkpoint, tmp_path / "run", method="halved", max_steps=1)
    with pytest.raises(CoconutError, match="cannot represent its own between"):
        coconut_jax.export(tmp_path / "run", tmp_path / "exported")


def test_built_in_method_cannot_be_replaced():
    with pytest.raises(CoconutError, match="a name of its own"):
        register("coconut")


def test_in_memory_examples_give_the_same_run_as_files_and_the_callback_gets_all_events(
    finished, checkpoint, tmp_path, mesh
):
    events = []
    result = train_quickly(RECORDS, checkpoint, tmp_path, callback=events.append)
    assert_same_run(tmp_path, finished)
    start, *middle, end = events
    assert (start.kind, start.values["method"], start.workdir) == (
        "start",
        "coconut",
        str(tmp_path),
    )
    assert [event.kind for event in middle] == (["update"] * 3 + ["validation"]) * 5
    assert [event.values for event in middle] == read_lines(tmp_path / "metrics.jsonl")
    assert (end.kind, end.values) == ("end", result)


def test_exception_in_a_callback_stops_the_run_and_leaves_it_resumable(
    finished, checkpoint, tmp_path, mesh
):
    def raise_at_step_8(event):
        if event.values.get("step") == 8:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train_quickly(RECORDS, checkpoint, tmp_path, callback=raise_at_step_8)
    train_quickly(RECORDS, checkpoint, tmp_path)
    assert_same_run(tmp_path, finished)


def test_hugging_face_dataset_is_read_with_its_splits(finished, checkpoint, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {split: datasets.Dataset.from_list(records) for split, records in RECORDS.items()}
    train_quickly(datasets.DatasetDict(splits), checkpoint, tmp_path, max_steps=3)
    assert read_losses(tmp_path) == read_losses(finished["workdir"])[:3]
    result = coconut_jax.evaluate(tmp_path, dataset=splits["test"].select(range(4)))
    assert result["examples"] == 4


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({"train": RECORDS["train"], "other": []}, "one entry for each of train"),
        ([*RECORDS["train"], {"question": "Why?"}], "in-memory, example 23"),
        ({"train": 7}, "a list of dictionaries"),
    ],
)
def test_invalid_in_memory_examples_are_rejected(checkpoint, tmp_path, examples, message):
    with pytest.raises(CoconutError, match=message):
        train_quickly(examples, checkpoint, tmp_path / "run")


@pytest.mark.slow
def test_wandb_logs_every_update_in_offline_mode(checkpoint, tmp_path, monkeypatch):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    directories = dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in (offline | directories).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    for max_steps in 4, 6:
        train_quickly(RECORDS, checkpoint, tmp_path / "run", wandb="tests", max_steps=max_steps)
    wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1  # Both calls use the same run id.
    logged_bytes = b"".join(file.read_bytes() for file in files)
    assert [repr(loss).encode() in logged_bytes for loss in read_losses(tmp_path / "run")] == [
        True
    ] * 6
    assert b"validation_accuracy" in logged_bytes


def test_missing_wandb_package_raises_an_error_that_names_the_extra(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(CoconutError, match=r"the extra \[wandb\]"):
        train_quickly(RECORDS, checkpoint, tmp_path / "run", wandb="tests")


def test_method_file_can_import_a_sibling_module_and_must_return_stages(
    dataset, checkpoint, tmp_path, monkeypatch, capsys, restore_registry
):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "method_names.py").write_text("NAME = 'empty'")
    (tmp_path / "mine.py").write_text(
        "from method_names import NAME\nfrom coconut_jax.methods import register\n"
        "register(NAME)(lambda settings, proofs: None)"
    )
    command = make_train_command(dataset, checkpoint, tmp_path / "run", method="empty")
    assert main([*command, f"--method_file={tmp_path}/mine.py"]) == 1
    assert "should return a list of stages, not None" in capsys.readouterr().err


METHOD_FILE = """
from coconut_jax.methods import coconut_stages, register

@register("mine")
def build_stages(settings, max_step_count):
    return coconut_stages(settings, max_step_count)
"""
REWARD_FILE = """
from coconut_jax.methods import register_reward

register_reward("length")(lambda example, text: len(text))
"""


@pytest.fixture
def code_flags(tmp_path, monkeypatch, restore_registry):
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "mine.py").write_text(METHOD_FILE)
    (tmp_path / "reward.py").write_text(REWARD_FILE)
    return [f"--method_file={tmp_path}/{name}.py" for name in ("mine", "reward")]


def test_a_run_is_refused_after_an_edit_of_its_method_unless_a_flag_allows_it(
    code_flags, dataset, checkpoint, tmp_path, capsys
):
    workdir = tmp_path / "run"
    train = [*make_train_command(dataset, checkpoint, workdir, method="mine"), *code_flags]
    evaluate = ["eval", f"--workdir={workdir}", *code_flags]
    assert main(train) == main(evaluate) == 0
    (tmp_path / "mine.py").write_text(METHOD_FILE + "SCALE = 2")
    for command in train, evaluate:
        assert main(command) == 1
        assert "The code of the method mine differs" in capsys.readouterr().err
    with pytest.raises(CoconutError, match="--allow_changed_code"):
        train_quickly(dataset, checkpoint, tmp_path / "next", init_from=workdir)
    assert main([*evaluate, "--allow_changed_code"]) == 0
    assert main(evaluate) == 1
    assert main([*train, "--allow_changed_code"]) == 0
    assert "already finished" not in capsys.readouterr().err
    assert main(evaluate) == 0


def test_every_method_file_is_run_and_conflicting_ones_are_refused(code_flags, tmp_path, capsys):
    (tmp_path / "other").mkdir()
    other_flag = f"--method_file={tmp_path}/other/mine.py"
    (tmp_path / "other/mine.py").write_text(METHOD_FILE.replace('"mine"', '"theirs"'))
    assert main(["train", "--dataset=prosqa", "--method=x", *code_flags, other_flag]) == 1
    assert "mine, theirs" in capsys.readouterr().err
    (tmp_path / "other/mine.py").write_text(METHOD_FILE + "SCALE = 2")
    assert main(["train", "--help", *code_flags, other_flag]) == 1
    assert "both register the method mine" in capsys.readouterr().err

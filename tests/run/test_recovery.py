"""Recovery of a run from signals, killed processes, corrupt files and a full disk."""

import errno
import json
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    make_train_command,
    read_lines,
    read_losses,
    run_command,
    start_command,
    train_quickly,
    wait_for_exit,
    wait_for_update,
)

import coconut_jax
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.methods import register_reward
from coconut_jax.run import checkpoints, loop
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import RunFlags
from coconut_jax.runtime import signals, storage

pytestmark = pytest.mark.usefixtures("mesh")
LONG_RUN_FLAGS = {"epochs": 7, "min_epoch_size": 200, "stage_mixing": 0.3}  # 28 updates/epoch.


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(dataset, checkpoint, workdir):
    return lambda **overrides: train_quickly(dataset, checkpoint, workdir, **overrides)


@pytest.fixture(scope="module")
def long_run(dataset, checkpoint, tmp_path_factory):
    return train_quickly(dataset, checkpoint, tmp_path_factory.mktemp("long"), **LONG_RUN_FLAGS)


def list_checkpoint_steps(workdir):
    return checkpoints.list_steps(RunDirectory(workdir).checkpoints)


def call_before_update(monkeypatch, step, action):
    """Makes the training loop call `action` before update `step`, counted from 1."""

    def compute_learning_rate(settings, update_count, *rest):
        if update_count + 1 == step:
            action()
        return settings.learning_rate

    monkeypatch.setattr(loop, "compute_learning_rate", compute_learning_rate)


def test_signal_saves_a_checkpoint_mid_epoch_at_an_epoch_end_and_during_validation(
    train, workdir, finished, monkeypatch
):
    def signal_during_validation():
        patch.setattr(Reasoner, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))

    original_handler = signal.getsignal(signal.SIGINT)
    for update, signal_name, action in [
        (2, "SIGINT", lambda: signal.raise_signal(signal.SIGINT)),
        (6, "SIGTERM", lambda: signal.raise_signal(signal.SIGTERM)),
        (15, "SIGTERM", signal_during_validation),
    ]:
        with monkeypatch.context() as patch:
            call_before_update(patch, update, action)
            with pytest.raises(KeyboardInterrupt, match=signal_name):
                train()
        assert list_checkpoint_steps(workdir)[0] == len(read_losses(workdir)) == update
    assert not coconut_jax.generate(workdir, "is 3 odd?")["complete"]
    train()
    assert_same_run(workdir, finished)
    assert signal.getsignal(signal.SIGINT) is original_handler


def test_update_that_exceeds_the_grace_period_is_aborted_and_periodic_checkpoints_remain(
    train, workdir, monkeypatch
):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 1)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    call_before_update(
        monkeypatch, 3, lambda: (signal.raise_signal(signal.SIGTERM), time.sleep(600))
    )
    with pytest.raises(KeyboardInterrupt):
        train()
    assert list_checkpoint_steps(workdir)[:2] == [2, 1]


def truncate_params(checkpoint):
    for file in checkpoint.glob("params/ocdbt.process_0/d/*"):
        file.write_bytes(file.read_bytes()[:100])


def corrupt_checksum(checkpoint):
    progress = json.loads((checkpoint / checkpoints.PROGRESS_PATH).read_text())
    progress["checksums"]["params"] ^= 1
    (checkpoint / checkpoints.PROGRESS_PATH).write_text(json.dumps(progress))


@pytest.mark.parametrize(
    "corrupt_checkpoint",
    [
        truncate_params,
        corrupt_checksum,
        lambda directory: (directory / checkpoints.PROGRESS_PATH).write_text("{"),
    ],
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(
    train, workdir, finished, capsys, corrupt_checkpoint
):
    train(max_steps=8)
    corrupt_checkpoint(workdir / "checkpoints/8")
    assert coconut_jax.evaluate(workdir)["checkpoint"]["step"] == 6
    assert "checkpoints/8 is damaged" in capsys.readouterr().err
    train()
    assert "Going back to the checkpoint of update 6" in capsys.readouterr().err
    assert_same_run(workdir, finished)


def truncate_to_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "name",
    [
        "results.json",
        "config.json",
        "metrics.jsonl",
        "data/test.json",
        "data/trained_on.npz",
        "checkpoints/tokenizer/tokenizer.json",
        "checkpoints/15/progress/metadata",
        "checkpoints/15/params/manifest.ocdbt",
    ],
)
def test_finished_run_with_a_truncated_file_is_repaired(train, workdir, finished, name):
    shutil.copytree(finished["workdir"], workdir)
    truncate_to_half(workdir / name)
    if not name.endswith(("test.json", "tokenizer.json")):  # Only `train` can restore these.
        assert coconut_jax.evaluate(workdir)["left_out"] == 0
    repaired, evaluated = train(), coconut_jax.evaluate(workdir)
    for field in ("complete", "checkpoint", "accuracy", "left_out"):
        assert repaired[field] == evaluated[field] == finished[field]


def test_last_checkpoint_is_scored_if_the_best_one_is_corrupt(train, workdir, finished, capsys):
    shutil.copytree(finished["workdir"], workdir)
    (workdir / "results.json").unlink()
    progress_file = workdir / "checkpoints/15" / checkpoints.PROGRESS_PATH
    progress_file.write_text(json.dumps(json.loads(progress_file.read_text()) | {"best_step": 12}))
    truncate_params(workdir / "checkpoints/12")
    result = train()
    assert (result["complete"], result["checkpoint"]["step"]) == (True, 15)
    assert "It was the best. Using the last one" in capsys.readouterr().err


@pytest.mark.parametrize(
    "error",
    [MemoryError(), TypeError("a bug"), PermissionError(), ValueError("RESOURCE_EXHAUSTED: files")],
)
def test_read_error_other_than_corruption_leaves_checkpoints_in_place(
    train, workdir, finished, monkeypatch, error
):
    def raise_error(*arguments, **options):
        raise error

    shutil.copytree(finished["workdir"], workdir)
    (workdir / "results.json").unlink()
    steps_before = list_checkpoint_steps(workdir)
    monkeypatch.setattr(checkpoints.ocp.StandardCheckpointHandler, "restore", raise_error)
    with pytest.raises(coconut_jax.CoconutError, match="No corruption was detected"):
        train()
    assert list_checkpoint_steps(workdir) == steps_before


def test_read_only_run_can_be_evaluated(train, workdir, finished, tmp_path, monkeypatch):
    def raise_read_only_error(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    shutil.copytree(finished["workdir"], workdir)
    monkeypatch.setattr(storage, "write_atomically", raise_read_only_error)
    monkeypatch.setattr(storage, "lock_directory", raise_read_only_error)
    result = coconut_jax.evaluate(workdir)
    assert (result["interval"], result["predictions"]) == (finished["interval"], None)
    assert "--output" in result["notes"][-1]
    assert len(read_lines(coconut_jax.evaluate(workdir, output=tmp_path / "p")["predictions"])) == 7
    assert train()["complete"]


@pytest.mark.slow
def test_eval_fails_and_keeps_all_checkpoints_if_all_are_corrupt(finished, workdir):
    shutil.copytree(finished["workdir"], workdir)
    steps_before = list_checkpoint_steps(workdir)
    for step in steps_before:
        truncate_params(workdir / "checkpoints" / str(step))
    result = run_command("eval", f"--workdir={workdir}")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 2)
    assert "is damaged" in result.stderr
    assert list_checkpoint_steps(workdir) == steps_before


@pytest.mark.slow
def test_long_run_keeps_a_bounded_number_of_checkpoints_and_prediction_files(long_run):
    run_directory = Path(long_run["workdir"])
    assert 2 <= len(list_checkpoint_steps(run_directory)) <= 4
    assert sorted(path.name for path in run_directory.glob("predictions/*")) == [
        "test.jsonl",
        "validation.jsonl",
    ]


def test_stored_run_of_format_1_opens_and_resumes(workdir):
    """Never regenerate tests/run/format_1: it represents the runs that users have saved."""
    shutil.copytree(ROOT / "tests/run/format_1/run", workdir)
    stored_predictions = read_lines(workdir / "predictions/validation.jsonl")
    predictions = read_lines(coconut_jax.evaluate(workdir, split="validation")["predictions"])
    assert [p["text"] for p in predictions] == [p["text"] for p in stored_predictions]
    assert predictions[0]["thoughts"][0][0] == pytest.approx(
        stored_predictions[0]["thoughts"][0][0], abs=1e-3
    )
    settings = json.loads((workdir / "config.json").read_text())["settings"]
    stored_losses = read_losses(workdir)
    result = coconut_jax.train(ROOT / "tests/run/format_1/data.json", workdir=workdir, **settings)
    assert result["complete"]
    assert read_losses(workdir)[:10] == stored_losses
    expected_new_losses = [4.17127, 3.78221, 3.44757, 3.36735, 3.10546]
    assert read_losses(workdir)[10:] == pytest.approx(expected_new_losses, abs=1e-4)


def test_stored_run_of_format_2_opens_and_resumes_with_its_stored_settings(tmp_path, monkeypatch):
    """The run is CODI with LoRA and an untied head. Never regenerate tests/run/format_2."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/run/format_2", tmp_path / "stored"))
    stored_predictions = read_lines("run/predictions/validation.jsonl")
    predictions = read_lines(coconut_jax.evaluate("run", split="validation")["predictions"])
    assert [p["text"] for p in predictions] == [p["text"] for p in stored_predictions]
    flags = {"preset": "paper", "model": "model", "method": "codi", "lora_rank": 2}
    flags |= {"chain_thoughts": 2, "batch_size": 8, "epochs": 3, "max_new_tokens": 8}
    assert coconut_jax.train("data.json", workdir="run", **flags)["complete"]
    expected_losses = [14.24097, 14.00274, 13.49865, 13.81594, 13.3625, 13.97699]
    assert read_losses("run") == pytest.approx(expected_losses, abs=1e-4)


@pytest.fixture
def format_3(tmp_path, monkeypatch):
    """An unfinished run, and a grpo run that continues it. Never regenerate tests/run/format_3."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/run/format_3", tmp_path / "stored"))


def test_stored_run_of_format_3_opens_and_resumes(format_3):
    stored_predictions = read_lines("run/predictions/validation.jsonl")
    predictions = read_lines(coconut_jax.evaluate("run", split="validation")["predictions"])
    assert [p["text"] for p in predictions] == [p["text"] for p in stored_predictions]
    flags = {"preset": "paper", "model": "model", "layer_order": "0,0", "chain_thoughts": 2}
    flags |= {"batch_size": 8, "epochs": 6, "epochs_per_stage": 1, "learning_rate": 0.02}
    assert coconut_jax.train("data.jsonl", workdir="run", max_new_tokens=8, **flags)["complete"]
    assert read_losses("run")[8:] == pytest.approx([1.52197, 1.23063, 0.97462, 0.98178], abs=1e-4)


@pytest.mark.release
def test_stored_grpo_run_of_format_3_resumes_with_the_extra_fields_that_it_did_not_store(
    format_3, monkeypatch
):
    def reward_weight(example, text):
        return example.get_extra_fields().get("weight", 0) + ("yes" in text)

    def refuse_file(*arguments):
        raise coconut_jax.CoconutError("The file is ambiguous.")

    register_reward("weighted")(reward_weight)
    flags = {"method": "grpo", "init_from": "run", "reward": "weighted", "exploration": "noise"}
    flags |= {"batch_size": 8, "group_size": 4, "updates_per_batch": 1, "kl_weight": 0}
    flags |= {"workdir": "grpo", "epochs": 2, "learning_rate": 0.01}
    with monkeypatch.context() as patch:
        patch.setattr(RunFlags, "open_source", refuse_file)
        with pytest.raises(coconut_jax.CoconutError, match="did not store the extra fields"):
            coconut_jax.train(**flags)
    assert coconut_jax.train(**flags)["complete"]
    rewards = [line["reward"] for line in read_lines("grpo/metrics.jsonl") if "reward" in line]
    assert rewards == [1.46875, 1.875, 1.84375, 1.78125]


@pytest.mark.slow
def test_save_on_a_full_disk_reports_the_error_and_keeps_the_previous_checkpoint(
    train, dataset, checkpoint, workdir, finished
):
    train(max_steps=4)
    # Under RLIMIT_FSIZE, Python would write truncated .pyc files that break later processes.
    command = make_train_command(dataset, checkpoint, workdir)
    process = start_command(*command, PYTHONDONTWRITEBYTECODE="1")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))
    result = wait_for_exit(process)
    assert result.returncode == 1
    assert "Cannot save a checkpoint" in result.stderr.splitlines()[-2]
    assert "File too large" in result.stderr.splitlines()[-2]
    assert "Traceback" not in result.stderr
    assert list_checkpoint_steps(workdir)[0] == 4
    train()
    assert_same_run(workdir, finished)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_process_saves_a_checkpoint_and_exits_on_a_signal(
    dataset, checkpoint, workdir, long_run, signal_number
):
    process = start_command(*make_train_command(dataset, checkpoint, workdir, **LONG_RUN_FLAGS))
    wait_for_update(workdir, 40, process)
    process.send_signal(signal_number)
    result = wait_for_exit(process, timeout=30)
    assert (result.returncode, "Traceback" in result.stderr) == (128 + signal_number, False)
    assert 40 <= list_checkpoint_steps(workdir)[0] == len(read_losses(workdir)) < long_run["steps"]


@pytest.mark.release
def test_run_killed_at_ten_random_times_equals_an_uninterrupted_run(
    dataset, checkpoint, workdir, long_run
):
    """With checkpoint_every=2, most time is spent saving, so some kills interrupt a save."""
    command = make_train_command(dataset, checkpoint, workdir, checkpoint_every=2, **LONG_RUN_FLAGS)
    rng, interrupted_save_count = random.Random(0), 0
    for update in sorted(rng.sample(range(1, 160), 10)):
        process = start_command(*command)
        wait_for_update(workdir, max(update, len(read_update_lines(workdir)) + 1), process)
        time.sleep(rng.uniform(0, 0.2))
        process.kill()
        assert wait_for_exit(process).returncode == -signal.SIGKILL
        interrupted_save_count += any(workdir.glob("checkpoints/*tmp*"))
    assert interrupted_save_count > 0
    assert run_command(*command).returncode == 0
    assert_same_run(workdir, long_run)
    assert not any(workdir.glob("checkpoints/*tmp*"))


def read_update_lines(workdir):
    """Returns the lines of metrics.jsonl that log an update. The last one may be truncated."""
    file = workdir / "metrics.jsonl"
    return (
        [line for line in file.read_text().splitlines() if "loss" in line] if file.exists() else []
    )

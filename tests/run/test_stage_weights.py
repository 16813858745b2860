"""The weights that a run keeps at the end of each stage. Stages end at updates 3, 6 and 15."""

import functools
import shutil

import jax
import numpy as np
import pytest
from helpers import read_lines, train_quickly

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.output import format_evaluation


@pytest.fixture
def train(dataset, checkpoint, tmp_path):
    return functools.partial(train_quickly, dataset, checkpoint, tmp_path / "run")


def list_stage_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/stages/*"))


def assert_same_weights(actual, expected):
    assert actual.describe()["checkpoint"] == expected.describe()["checkpoint"]
    jax.tree.map(np.testing.assert_array_equal, actual.params, expected.params)


def test_eval_of_a_step_repeats_the_validation_of_its_stage(finished, tmp_path):
    workdir = finished["workdir"]
    result = coconut_jax.evaluate(workdir, step=6, split="validation", output=tmp_path / "output")
    assert "Checkpoint: as requested, from update 6 in stage 1." in format_evaluation(result)
    assert (result["checkpoint"], result["thoughts"]) == ({"step": 6, "stage": 1}, 1)
    metrics = read_lines(f"{workdir}/metrics.jsonl")
    (expected,) = (line for line in metrics if line["step"] == 6 and "loss" not in line)
    for name in ("accuracy", "new_tokens"):
        assert result[name] == expected[f"validation_{name}"]


def test_an_unknown_step_lists_the_valid_ones(finished):
    with pytest.raises(CoconutError, match=r"of update 4\. Choose --step from: 3, 6, .*12, 15\.$"):
        coconut_jax.load(finished["workdir"], step=4)


def test_the_weights_survive_an_interrupted_copy_an_extension_and_share(train, finished, tmp_path):
    workdir = tmp_path / "run"
    train(max_steps=3)
    expected = coconut_jax.load(workdir)
    (workdir / "checkpoints/stages/3/params").mkdir(parents=True)
    (workdir / "checkpoints/stages/3/params/interrupted").touch()
    train(epochs=5)
    original_last = coconut_jax.load(workdir, step=15)
    train(epochs=8)
    assert list_stage_steps(workdir) == [3, 6]
    assert not [*workdir.glob("checkpoints/stages/*/optimizer"), *workdir.rglob("interrupted")]
    assert_same_weights(coconut_jax.load(workdir, step=15), original_last)
    coconut_jax.share(workdir, tmp_path / "copy")
    for path in (workdir, tmp_path / "copy", finished["workdir"]):
        assert_same_weights(coconut_jax.load(path, step=3), expected)


def test_a_run_resumes_with_either_flag_and_discards_the_stages_that_it_repeats(train, tmp_path):
    workdir = tmp_path / "run"
    train(max_steps=5)
    shutil.copytree(workdir / "checkpoints/5", tmp_path / "5")
    train(max_steps=7)
    assert list_stage_steps(workdir) == [3, 6]
    for step in (6, 7):
        shutil.rmtree(workdir / f"checkpoints/{step}")
    shutil.copytree(tmp_path / "5", workdir / "checkpoints/5")
    assert train(max_steps=7, keep_stage_weights=False)["steps"] == 7
    assert list_stage_steps(workdir) == [3]

"""Whole GRPO runs, which continue the `finished` Coconut run."""

import shutil

import jax
import numpy as np
import pytest
from flax import traverse_util
from helpers import EXAMPLES, assert_same_run, make_device_count_flags, read_lines, run_command

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.methods import register_reward
from coconut_jax.run.saved import SavedRun
from coconut_jax.tools.pass_at_k import plot_pass_at_k

pytestmark = pytest.mark.usefixtures("mesh")
FLAGS = {"method": "grpo", "batch_size": 8, "group_size": 4, "epochs": 2, "learning_rate": 0.01}

register_reward("constant")(lambda example, text: 0.7)
register_reward("nan")(lambda example, text: float("nan"))
register_reward("raises")(lambda example, text: 1 / 0)
register_reward("says_yes")(lambda example, text: "yes" in text)


@pytest.fixture(scope="module")
def train(finished, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grpo")

    def train_policy(name, **changes):
        flags = FLAGS | {"init_from": finished["workdir"]} | changes
        return coconut_jax.train(workdir=directory / name, **flags)

    train_policy.directory = directory
    return train_policy


def find_changed_weights(workdir, initial_workdir):
    initial, trained = (
        traverse_util.flatten_dict(jax.device_get(SavedRun.open(path).params))
        for path in (initial_workdir, workdir)
    )
    changes = {path: trained[path] != initial[path] for path in initial}
    return {path: is_changed for path, is_changed in changes.items() if is_changed.any()}


@pytest.mark.slow
def test_grpo_trains_only_the_value_matrices_and_resumes_without_its_initial_run(
    train, finished, tmp_path
):
    source = shutil.copytree(finished["workdir"], tmp_path / "source")
    result = train("uninterrupted", init_from=source)
    assert (result["steps"], result["train_step_compilations"], result["thoughts"]) == (6, 1, 2)
    first, *_, last, _ = read_lines(f"{result['workdir']}/metrics.jsonl")
    assert 0 < first["reward"] < 1
    assert last["kl"] > 0
    ((path, is_changed),) = find_changed_weights(result["workdir"], source).items()
    assert path == ("h_0", "attn_c_attn", "kernel")
    assert is_changed.any(0).tolist() == [False] * 32 + [True] * 16

    train("resumed", init_from=source, max_steps=4)
    shutil.rmtree(source)
    assert_same_run(train("resumed", init_from=source)["workdir"], result)

    score = coconut_jax.evaluate(result["workdir"], samples=4, temperature=0)
    assert score["sampling"]["sampled"] == "thoughts"
    assert list(score["pass_at_k"]) == ["1", "2", "4"]
    assert score["sampling"]["greedy"]["accuracy"] == result["accuracy"]
    assert coconut_jax.export(result["workdir"], tmp_path / "exported")["thoughts"] == 2


@pytest.mark.slow
def test_equal_flags_give_the_same_samples_before_and_after_grpo(train, finished):
    workdir = train("unchanged", learning_rate=0, max_steps=1)["workdir"]
    flags = {"samples": 4, "temperature": 2.0, "split": "test"}
    before, after = (coconut_jax.evaluate(x, **flags) for x in (finished["workdir"], workdir))
    explored = coconut_jax.evaluate(workdir, sampler="exploration", **flags)
    scores = before, after, explored
    assert [x["sampling"]["sampled"] for x in scores] == ["thoughts", "thoughts", "exploration"]
    samples = [[line["samples"] for line in read_lines(x["predictions"])] for x in scores]
    assert samples[0] == samples[1] != samples[2]
    assert "sampler exploration" in plot_pass_at_k(explored).axes[0].get_title()


@pytest.mark.slow
def test_grpo_raises_a_users_reward(train):
    """The reward and the rate are not compiled, so this reuses the programs of the tests above."""
    result = train("rewarded", reward="says_yes", epochs=10, learning_rate=0.05, max_steps=12)
    lines = read_lines(f"{result['workdir']}/metrics.jsonl")
    rewards = [line["reward"] for line in lines if "reward" in line]
    assert np.mean(rewards[-3:]) > rewards[0] + 0.4


@pytest.mark.release
def test_grpo_with_lora_learns_a_users_reward_and_is_analyzed(train, finished):
    result = train("lora", reward="says_yes", lora_rank=2, epochs=10, exploration="dropout")
    assert not find_changed_weights(result["workdir"], finished["workdir"])
    questions = [example.question for example in EXAMPLES["test"]]
    metrics = [line for line in read_lines(f"{result['workdir']}/metrics.jsonl") if "loss" in line]
    assert np.mean([line["reward"] for line in metrics[-3:]]) > metrics[0]["reward"] + 0.2
    assert len(coconut_jax.load(result["workdir"]).ask(questions)) == len(questions)
    assert coconut_jax.analyze(result["workdir"])["runs"][0]["controls"]


@pytest.mark.slow
def test_a_constant_reward_moves_nothing_and_stops_the_run(train, finished):
    with pytest.raises(CoconutError, match="No group had mixed rewards in 6 batch"):
        train("constant", reward="constant")
    assert not find_changed_weights(train.directory / "constant", finished["workdir"])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        pytest.param("nan", r"example \d+: .* returned nan", marks=pytest.mark.release),
        pytest.param("raises", r"example \d+: .* raised ZeroDivision", marks=pytest.mark.slow),
        ("missing", "Unknown reward 'missing'"),
    ],
)
def test_a_faulty_reward_is_named_with_its_example(train, reward, message):
    with pytest.raises(CoconutError, match=message):
        train(reward, reward=reward)


def test_grpo_without_a_run_to_continue_is_refused(capsys):
    assert main(["train", "--method=grpo"]) == 1
    assert capsys.readouterr().err == (
        "Error: grpo continues a trained model. Pass a run as --init_from, or a Hugging Face model "
        "as --model.\n"
    )


@pytest.mark.release
def test_grpo_on_eight_devices_matches_a_single_device(train, finished, tmp_path):
    expected = train("single", max_steps=2)
    flags = FLAGS | {"init_from": finished["workdir"], "workdir": tmp_path, "max_steps": 2}
    result = run_command(
        "train",
        "--mesh=data=2,fsdp=2,tensor=2",
        *(f"--{name}={value}" for name, value in flags.items()),
        XLA_FLAGS=make_device_count_flags(8),
    )
    assert result.returncode == 0, result.stderr
    actual_lines, expected_lines = (
        read_lines(f"{path}/metrics.jsonl") for path in (tmp_path, expected["workdir"])
    )
    assert actual_lines == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected_lines]

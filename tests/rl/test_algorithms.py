"""Tests rewards, advantages and objectives against references written with plain loops."""

import math
import statistics

import numpy as np
import pytest

from coconut_jax import CoconutError
from coconut_jax.methods import Example, register_advantage
from coconut_jax.methods.functions import REGISTERED_FUNCTIONS
from coconut_jax.rl.algorithms import ADVANTAGES, OBJECTIVES
from coconut_jax.rl.rewards import compute_reward, is_mixed_group, remove_rounding_error

EXAMPLE = Example("1+1?", (), "2")
REFERENCE_ADVANTAGES = {
    "dr_grpo": lambda group, i: group[i] - statistics.mean(group),
    "grpo": lambda group, i: (group[i] - statistics.mean(group)) / statistics.stdev(group),
    "rloo": lambda group, i: group[i] - statistics.mean(group[:i] + group[i + 1 :]),
}


@pytest.mark.parametrize("name", ADVANTAGES.built_in)
def test_an_advantage_matches_its_reference(name):
    groups = np.random.default_rng(0).normal(size=(3, 5)).tolist()
    expected = [[REFERENCE_ADVANTAGES[name](group, i) for i in range(5)] for group in groups]
    np.testing.assert_allclose(ADVANTAGES.find(name)(np.array(groups)), expected, rtol=1e-6)


def compute_reference_objective(name, rollouts):
    """Returns the objective of a minibatch. A rollout is its tokens' ratios, and its advantage."""

    def clip(ratio, advantage, low, high):
        return min(ratio * advantage, min(max(ratio, low), high) * advantage)

    if name == "gspo":
        return statistics.mean(
            clip(math.prod(ratios) ** (1 / len(ratios)), advantage, 0.9997, 1.0004)
            for ratios, advantage in rollouts
        )
    if name == "dapo":
        return statistics.mean(clip(x, a, 0.8, 1.28) for ratios, a in rollouts for x in ratios)
    reduce = {"dr_grpo": sum, "grpo": statistics.mean}[name]
    return statistics.mean(reduce(clip(x, a, 0.8, 1.2) for x in ratios) for ratios, a in rollouts)


@pytest.mark.parametrize("name", OBJECTIVES.built_in)
def test_an_objective_matches_its_reference(name):
    rng = np.random.default_rng(0)
    old, advantages, lengths = -rng.random((16, 5)), rng.normal(size=16), rng.integers(1, 6, 16)
    new, mask = old + 0.3 * rng.normal(size=old.shape), np.arange(5) < lengths[:, None]
    rollouts = [(np.exp(new - old)[i, : lengths[i]].tolist(), advantages[i]) for i in range(16)]
    keywords = {"mean_length": lengths.mean()} if name == "dapo" else {}
    actual = OBJECTIVES.find(name)(new, old, advantages, mask, **keywords)
    assert actual.mean() == pytest.approx(compute_reference_objective(name, rollouts), abs=1e-6)


@pytest.mark.parametrize(
    ("rewards", "is_mixed"),
    [
        ([0.1, 0.1, 0.1 + 1e-17 + 1e-16], False),
        ([0.1 + 0.2, 0.3], False),
        ([0.1 + 0.2 - 0.3, 0], False),
        ([-1e9 * (0.1 + 0.2), -3e8], False),
        (np.float32([0.1, 0.3]) * np.float32([9, 3]) + np.float32([1e-7, 0]), False),
        ([1e-9, 0], True),
        ([1e9 + 1, 1e9], True),
    ],
)
def test_rewards_that_differ_only_by_rounding_are_equal(rewards, is_mixed):
    rewards = np.array([rewards])
    assert np.ptp(rewards) > 0
    assert is_mixed_group(rewards).item() == is_mixed
    assert ADVANTAGES.find("grpo")(remove_rounding_error(rewards)).any() == is_mixed


def test_the_parts_of_a_reward_are_added_and_named():
    parts = compute_reward(lambda *_: {"correct": True, "length": -0.25}, "mine", EXAMPLE, "2")
    assert parts == {"reward": 0.75, "reward_correct": 1, "reward_length": -0.25}
    whole = compute_reward(lambda *_: np.float32(2), "mine", EXAMPLE, "2")
    assert whole == {"reward": 2}
    assert whole["reward"].dtype == np.float32


@pytest.mark.parametrize("result", [None, "1", math.inf, {"length": math.nan}, {"a": {"b": 1}}])
def test_a_reward_that_is_not_a_finite_number_is_refused(result):
    with pytest.raises(CoconutError, match=r"for the reply '2', the reward mine returned"):
        compute_reward(lambda *_: result, "mine", EXAMPLE, "2")


def test_a_users_function_can_take_a_built_in_name_and_changes_its_digest(monkeypatch):
    built_in_digests = ADVANTAGES.compute_digests("rloo")
    monkeypatch.setitem(REGISTERED_FUNCTIONS, "advantage rloo", None)  # Removed after the test.
    function = register_advantage("rloo")(lambda rewards: rewards)
    assert ADVANTAGES.find("rloo") is function
    assert ADVANTAGES.compute_digests("rloo") != built_in_digests
    with pytest.raises(CoconutError, match="needs a name of its own, not 'dr_grpo'"):
        register_advantage("dr_grpo")
    with pytest.raises(CoconutError, match=r"Unknown objective 'ppo'\. Choose from dr_grpo, grpo"):
        OBJECTIVES.find("ppo")

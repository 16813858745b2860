"""The functions that `--reward` can name, and their application to a batch's replies."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from coconut_jax.data.example import Example
from coconut_jax.methods.functions import FunctionOption
from coconut_jax.rl.algorithms import Rewards
from coconut_jax.runtime.errors import CoconutError, summarize_error

RewardFunction = Callable[[Example, str], float | Mapping[str, float]]

# The default is 1 if the run's scorer accepts the reply's answer, and otherwise 0.
REWARDS = FunctionOption[RewardFunction]("reward", "correct", {}, receives_examples=True)


def register_reward(name: str) -> Callable[[RewardFunction], RewardFunction]:
    """Returns a decorator that registers a function as `--reward=name`.

    The function receives an `Example` and a reply's text. It returns a number, or a dictionary of
    named numbers, which are added. It runs on every host, so it must be deterministic.

    Example:
        @register_reward("brief")
        def reward_brief_answer(example, text):
            return {"correct": text.endswith(f"### {example.answer}"), "length": -len(text) / 1000}
    """
    return REWARDS.register(name)


def compute_reward(
    function: RewardFunction, name: str, example: Example, text: str
) -> dict[str, Any]:
    """Returns the reply's "reward", and "reward_NAME" for each of its named parts."""
    try:
        result = function(example, text)
    except Exception as error:  # The function is the user's.
        problem = f"raised {type(error).__name__} ({summarize_error(error)})"
    else:
        has_parts = isinstance(result, Mapping)
        parts = result if isinstance(result, Mapping) else {"": result}
        if all(isinstance(x, numbers.Real | np.bool_) and math.isfinite(x) for x in parts.values()):
            # A float32 keeps its type, which sets the tolerance of `is_mixed_group`.
            values = {
                f"reward_{part}": x if isinstance(x, np.float32) else float(x)
                for part, x in parts.items()
            }
            return {"reward": sum(values.values(), 0.0)} | (values if has_parts else {})
        problem = f"returned {result!r:.60}, which is not a finite number or a dictionary of them"
    raise CoconutError(
        f"{example.origin}: for the reply {text!r:.80}, the reward {name} {problem}. "
        "Any earlier checkpoint is kept."
    )


def is_mixed_group(rewards: Rewards) -> Bool[np.ndarray, " group"]:
    """Returns whether each group's rewards differ by more than rounding error.

    The tolerance is 2e-12 in float64 and 6e-6 in float32. It is relative for rewards above 1.
    """
    tolerance = np.finfo(rewards.dtype).eps ** 0.75 * np.abs(rewards).max(1, initial=1)
    return np.asarray(np.ptp(rewards, axis=1) > tolerance)


def remove_rounding_error(rewards: Rewards) -> Rewards:
    """Returns `rewards` in float64, and exactly equal within each group that is not mixed."""
    return np.where(is_mixed_group(rewards)[:, None], rewards, rewards[:, :1]).astype(float)

"""The functions that `--advantage` and `--objective` can name."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from coconut_jax.methods.functions import FunctionOption

Rewards = Float[np.ndarray, "group rollout"]
PerToken = Float[Array, "rollout token"]
PerRollout = Float[Array, " rollout"]
Mask = Bool[Array, "rollout token"]
AdvantageFunction = Callable[[Rewards], Rewards]
ObjectiveFunction = Callable[..., PerRollout]

DEFAULT_CLIP_RANGE = 0.2
MIN_REWARD_DEVIATION = 1e-8


def center_rewards(rewards: Rewards) -> Rewards:
    """Dr. GRPO (Liu et al., 2025): the reward minus its group's mean."""
    shifted = rewards - rewards[:, :1]  # So that equal rewards give exactly 0.
    return shifted - shifted.mean(1, keepdims=True)


def standardize_rewards(rewards: Rewards) -> Rewards:
    """GRPO (Shao et al., 2024): the centered reward over its group's standard deviation."""
    centered = center_rewards(rewards)
    return centered / (centered.std(1, ddof=1, keepdims=True) + MIN_REWARD_DEVIATION)


def subtract_leave_one_out_mean(rewards: Rewards) -> Rewards:
    """RLOO (Ahmadian et al., 2024): the reward minus the mean of the others in its group."""
    group_size = rewards.shape[1]
    return center_rewards(rewards) * group_size / (group_size - 1)


def clip_surrogate(ratios: Array, advantages: Array, low: float, high: float) -> Array:
    """Returns PPO's surrogate, with `ratios` clipped to the range from 1 - low to 1 + high."""
    return jnp.minimum(ratios * advantages, ratios.clip(1 - low, 1 + high) * advantages)


def compute_dr_grpo_objective(
    log_probs: PerToken,
    old_log_probs: PerToken,
    advantages: PerRollout,
    mask: Mask,
    clip_range: float = DEFAULT_CLIP_RANGE,
) -> PerRollout:
    """Dr. GRPO: the surrogate, summed over a rollout's tokens."""
    ratios = jnp.exp(log_probs - old_log_probs)
    return clip_surrogate(ratios, advantages[:, None], clip_range, clip_range).sum(1, where=mask)


def compute_grpo_objective(
    log_probs: PerToken,
    old_log_probs: PerToken,
    advantages: PerRollout,
    mask: Mask,
    clip_range: float = DEFAULT_CLIP_RANGE,
) -> PerRollout:
    """GRPO: the surrogate, averaged over a rollout's tokens."""
    totals = compute_dr_grpo_objective(log_probs, old_log_probs, advantages, mask, clip_range)
    return totals / mask.sum(1)


def compute_gspo_objective(
    log_probs: PerToken,
    old_log_probs: PerToken,
    advantages: PerRollout,
    mask: Mask,
    clip_range: float = 3e-4,
) -> PerRollout:
    """GSPO (Zheng et al., 2025): one ratio for a rollout, the geometric mean of its tokens'."""
    ratios = jnp.exp((log_probs - old_log_probs).mean(1, where=mask))
    return clip_surrogate(ratios, advantages, clip_range, 4 / 3 * clip_range)


def compute_dapo_objective(
    log_probs: PerToken,
    old_log_probs: PerToken,
    advantages: PerRollout,
    mask: Mask,
    mean_length: Float[Array, ""],
    clip_range: float = DEFAULT_CLIP_RANGE,
) -> PerRollout:
    """DAPO (Yu et al., 2025): a wider upper range, and a mean over all tokens of the minibatch."""
    ratios = jnp.exp(log_probs - old_log_probs)
    surrogate = clip_surrogate(ratios, advantages[:, None], clip_range, 1.4 * clip_range)
    return surrogate.sum(1, where=mask) / mean_length


ADVANTAGES = FunctionOption[AdvantageFunction](
    "advantage",
    "dr_grpo",
    {"dr_grpo": center_rewards, "grpo": standardize_rewards, "rloo": subtract_leave_one_out_mean},
)
OBJECTIVES = FunctionOption[ObjectiveFunction](
    "objective",
    "dr_grpo",
    {
        "dr_grpo": compute_dr_grpo_objective,
        "grpo": compute_grpo_objective,
        "gspo": compute_gspo_objective,
        "dapo": compute_dapo_objective,
    },
)


def register_advantage(name: str) -> Callable[[AdvantageFunction], AdvantageFunction]:
    """Returns a decorator that registers a function as `--advantage=name`.

    The function receives a batch's rewards, as a NumPy array with the axes (group, rollout), and
    returns the advantages in the same shape.

    Example:
        @register_advantage("median")
        def compute_advantages(rewards):
            return rewards - np.median(rewards, axis=1, keepdims=True)
    """
    return ADVANTAGES.register(name)


def register_objective(name: str) -> Callable[[ObjectiveFunction], ObjectiveFunction]:
    """Returns a decorator that registers a JAX function as `--objective=name`.

    The function receives `log_probs`, `old_log_probs`, `advantages` and `mask`. `advantages` has
    the axis (rollout,), and the others (rollout, token). It returns a value for each rollout, whose
    mean is maximized. If it has a parameter `clip_range`, the flag of that name sets it. If it has
    `mean_length`, that is the mean number of tokens in a rollout of the minibatch.

    Example:
        @register_objective("reinforce")
        def compute_objective(log_probs, old_log_probs, advantages, mask):
            return advantages * log_probs.sum(1, where=mask)
    """
    return OBJECTIVES.register(name)

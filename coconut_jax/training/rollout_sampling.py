"""Samples a policy's rollouts for reinforcement learning, and selects the groups to train on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from coconut_jax.inference.decode import (
    Choice,
    DecodeState,
    Logits,
    StopCriteria,
    generate_after_thoughts,
)
from coconut_jax.inference.sampling import sample_tokens
from coconut_jax.model.dropout import fold_in
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.thinking.exploration import EXPLORATION_STREAM, ExploringThinker
from coconut_jax.thinking.thinker import DensityThinker
from coconut_jax.tokens.batching import Batch, Tensor

TEXT_STREAM = EXPLORATION_STREAM - 1
MIN_REWARD_DEVIATION = 1e-8


class Samples(NamedTuple):
    """One sampled rollout for each row."""

    seeds: UInt32[Tensor, " batch"]
    tokens: Int[Tensor, "batch limit"]  # Padded with -1.
    log_probs: Float[Tensor, "batch limit"]  # Padded with 0.
    thought_counts: Int[Tensor, " batch"]
    thoughts: Float[Tensor, "batch thought width"] | None  # Only those of a `DensityThinker`.


def sample_rollouts(
    model: Transformer,
    thinker: ExploringThinker,
    stop_criteria: StopCriteria,
    params: Params,
    batches: Batch,
    seed: UInt32[Array, ""],
) -> Samples:
    """Samples a rollout at temperature 1 for each row, and returns them by `row_index`.

    The leading axis of `batches` is the micro-batch, and their `text` is the suffix.
    """
    backbone_params = model.prepare_params(thinker.get_backbone_params(params))

    def sample_micro_batch(batch: Batch) -> Samples:
        seeds = fold_in(seed, batch.row_index)

        def sample_next_tokens(logits: Logits, state: DecodeState) -> Choice:
            token_seeds = fold_in(fold_in(seeds, TEXT_STREAM), state.length)
            tokens = sample_tokens(logits, jnp.ones(len(logits)), token_seeds)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
            log_probs = jnp.zeros(state.tokens.shape) if state.carry is None else state.carry
            return Choice(tokens, carry=log_probs.at[:, state.length].set(-losses))

        rollout = thinker.think(model, params, batch.prompt, seeds)
        state = generate_after_thoughts(
            model.with_params(backbone_params),
            rollout,
            batch.text,
            stop_criteria,
            sample_next_tokens,
        )
        return Samples(
            seeds,
            state.tokens,
            jnp.where(state.tokens >= 0, state.carry, 0),
            rollout.thinks.sum(1),
            rollout.thoughts if isinstance(thinker.policy, DensityThinker) else None,
        )

    order = batches.row_index.ravel().argsort()
    samples = jax.lax.map(sample_micro_batch, batches)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[order], samples)


def compute_advantages(
    rewards: Float[np.ndarray, "group rollout"], normalize: bool
) -> Float[np.ndarray, "group rollout"]:
    """Returns each reward relative to its group, and exactly 0 in a group of equal rewards."""
    advantages = (rewards - rewards.mean(1, keepdims=True)) * is_mixed_group(rewards)[:, None]
    if normalize:
        advantages /= rewards.std(1, ddof=1, keepdims=True) + MIN_REWARD_DEVIATION
    return advantages


def is_mixed_group(rewards: Float[np.ndarray, "group rollout"]) -> Bool[np.ndarray, " group"]:
    """Returns whether each group's rewards differ by more than rounding error.

    The tolerance is 2e-12 in float64 and 6e-6 in float32. It is relative for rewards above 1.
    """
    tolerance = np.finfo(rewards.dtype).eps ** 0.75 * np.abs(rewards).max(1, initial=1)
    return np.asarray(np.ptp(rewards, axis=1) > tolerance)


def compute_kl_weights(
    groups: Int[np.ndarray, " rollout"], token_counts: Int[np.ndarray, " rollout"]
) -> Float[np.ndarray, " rollout"]:
    """Returns the token weights that give the mean within each group, and then over the groups."""
    group_token_counts = np.bincount(groups, token_counts)
    return np.asarray(1 / (group_token_counts[groups] * np.count_nonzero(group_token_counts)))

"""Samples a policy's rollouts: its thoughts with exploration, and then its text."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, UInt32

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
from coconut_jax.rl.exploration import EXPLORATION_STREAM, DensityThinker, ExploringThinker
from coconut_jax.tokens.batching import Batch, Tensor

TEXT_STREAM = EXPLORATION_STREAM - 1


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
    model = model.with_unrolled_layers()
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
            rollout.thoughts if isinstance(thinker.inner, DensityThinker) else None,
        )

    order = batches.row_index.ravel().argsort()
    samples = jax.lax.map(sample_micro_batch, batches)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[order], samples)

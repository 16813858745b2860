"""When a token leaves the loop: as its state converges, or as Ouro's exit gate decides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.model.attention import Cache, LayerCaches, Positions
from coconut_jax.model.block import Params
from coconut_jax.model.ops.layer_ops import LayerOps, TokenFeatures
from coconut_jax.model.ops.matmul import einsum
from coconut_jax.model.ops.packing import gather_tokens

ENTROPY_WEIGHT = 0.05  # The final value in Ouro's training.
NEVER = -1e9  # The logit of an exit that cannot be taken. With -inf, the entropy would be NaN.


class LoopCache(NamedTuple):
    """The cache entries of a `Loop`. All arrays end in the axes of a `KeyValue`.

    Attributes:
        layers: The core's keys and values, with a leading axis of slots.
        loop_counts: With an adaptive exit, the loops that each token used.
        states, exit_log_probs: With an exit gate, each loop's result, and its probability.
    """

    layers: LayerCaches
    loop_counts: Float[Array, "batch 1 length 1"] | None = None
    states: Float[Array, "slot batch 1 length width"] | None = None
    exit_log_probs: Float[Array, "slot batch 1 length 1"] | None = None


def get_loop_cache(cache: Cache) -> LoopCache:
    """Returns the entries of the looped core in `cache`, which are empty if there is none."""
    return next((x for x in cache.layers if isinstance(x, LoopCache)), LoopCache(()))


def to_cache_axes(x: Float[Array, "... batch length"]) -> Float[Array, "... batch 1 length 1"]:
    return x[..., None, :, None]


class ExitState(flax.struct.PyTreeNode):
    """Which tokens of a forward pass are still looping.

    A token exits when a loop changes its state by less than `threshold` times its norm, and all
    earlier tokens have exited. It keeps that loop's input, so every later loop would repeat its
    keys and values. Hence skipping those loops is exact, and no result depends on the batch.

    Attributes:
        min_counts: The most loops that any earlier token in a cache used.
        outputs: The core's outputs in the last loop that ran.
    """

    threshold: float = flax.struct.field(pytree_node=False)
    ops: LayerOps
    min_counts: Float[Array, "batch length"]
    counts: Float[Array, "batch length"]
    is_running: Bool[Array, "batch length"]
    outputs: Any

    @classmethod
    def create(
        cls,
        threshold: float,
        ops: LayerOps,
        caches: Sequence[Any],
        past_positions: Sequence[Positions],
        outputs: Any,
    ) -> "ExitState":
        zeros = min_counts = jnp.zeros(ops.positions.shape)
        for cache, positions in zip(caches, past_positions, strict=True):
            is_visible = positions[:, None] < ops.positions[..., None]
            counts = jnp.where(is_visible, cache.loop_counts[..., 0], 0)
            min_counts = jnp.maximum(min_counts, counts.max(-1))
        return cls(threshold, ops, min_counts, zeros, zeros == 0, outputs)

    def update(
        self, previous: TokenFeatures, state: TokenFeatures, outputs: Any, is_last: Any
    ) -> tuple[TokenFeatures, "ExitState"]:
        """Returns the next loop's state, given that this loop turned `previous` into `state`."""
        change, size = (jnp.square(x).sum(-1) for x in (state - previous, state))
        has_changed = self.ops.unpack((change >= self.threshold**2 * size).astype(jnp.float32))
        counts = self.counts + self.is_running
        continues = (has_changed.cumsum(1) > 0) | (counts < self.min_counts) | is_last
        is_running = self.is_running & continues
        state = jnp.where(self.ops.pack(is_running.astype(jnp.float32))[..., None], state, previous)
        return state, self.replace(counts=counts, is_running=is_running, outputs=outputs)


def compute_exit_log_probs(logits: Float[Array, "slot ..."]) -> Float[Array, "slot ..."]:
    """Returns log p, where p_t = g_t (1 - g_1) ... (1 - g_(t-1)) for the gates g = sigmoid(logits).

    The last slot takes the remainder.
    """
    log_survival = jax.nn.log_sigmoid(-logits[:-1]).cumsum(0)
    zeros = jnp.zeros_like(logits[:1])
    log_gates = jnp.concatenate([jax.nn.log_sigmoid(logits[:-1]), zeros])
    return log_gates + jnp.concatenate([zeros, log_survival])


def choose_exit_slots(log_probs: Float[Array, "slot ..."], probability: float) -> Array:
    """Returns the first slot whose cumulative probability reaches `probability`, or the last."""
    return (jnp.exp(log_probs[:-1]).cumsum(0) < probability).sum(0)


def compute_gate_losses(
    cache: LoopCache, compute_losses: Callable[[Array], Array], indices: Int[Array, "shard token"]
) -> Float[Array, "shard token"]:
    """Returns Ouro's loss: the expectation over the exits, less a bonus for their entropy.

    `compute_losses` maps one loop's states to the losses at `indices`, which are -1 at padding.
    """
    assert cache.states is not None
    assert cache.exit_log_probs is not None
    losses = jax.lax.map(compute_losses, cache.states[:, :, 0])
    select = functools.partial(gather_tokens, index=indices, shards=len(indices))
    log_probs = jax.vmap(select)(cache.exit_log_probs[:, :, 0, :, 0])
    return (jnp.exp(log_probs) * (losses + ENTROPY_WEIGHT * log_probs)).sum(0)


def apply_gate(
    gate: Params,
    exit_probability: float,
    ops: LayerOps,
    states: Float[Array, "slot group token width"],
    first_slot: Any,
    cache: LoopCache,
) -> tuple[TokenFeatures, LoopCache]:
    """Returns each token's state at its exit, and `cache` with the exit distribution."""
    logits = einsum("sgtd,d->sgt", states, gate["kernel"][:, 0]) + gate["bias"]
    is_used = jnp.arange(len(states))[:, None, None] >= first_slot
    log_probs, unpack = (
        compute_exit_log_probs(jnp.where(is_used, logits, NEVER)),
        jax.vmap(ops.unpack),
    )
    cache = cache._replace(
        states=unpack(states)[:, :, None], exit_log_probs=to_cache_axes(unpack(log_probs))
    )
    if exit_probability == 1:
        return states[-1], cache
    slots = choose_exit_slots(log_probs, exit_probability)
    counts = to_cache_axes(ops.unpack(slots + 1.0 - first_slot))
    state = jnp.take_along_axis(states, slots[None, ..., None], axis=0)[0]
    return state, cache._replace(loop_counts=counts)

"""Causal attention over new positions and any number of KV caches."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coconut_jax.model.dropout import Dropout
from coconut_jax.model.ops.matmul import einsum, get_precision
from coconut_jax.runtime.sharding import constrain

Heads = Float[Array, "batch head length head_size"]
Scores = Float[Array, "batch head query key"]
Positions = Int[Array, "batch length"]

# The position of padding and of unused cache entries. It follows every query, so it is masked.
MASKED_POSITION = 2**30


class KeyValue(NamedTuple):
    """The cache entries of one layer."""

    key: Heads
    value: Heads
    # The inputs of the layer's convolutions, if it has any, with the axes of one wide head.
    convolution_input: Float[Array, "batch 1 length width"] | None = None

    def compute_scores(self, query: Heads) -> Scores:
        return einsum("bhqd,bhkd->bhqk", query, self.key)

    def sum_values(self, weights: Scores) -> Heads:
        precision = get_precision(weights.dtype)
        return jnp.einsum("bhqk,bhkd->bhqd", weights, self.value, precision=precision)


# A `KeyValue` for each span of layers. A span of several layers adds leading axes to its arrays.
LayerCaches = tuple[Any, ...]
PastKeyValues = Sequence[tuple[KeyValue, Positions]]  # One layer's entry of each cache.


class Cache(NamedTuple):
    """A KV cache. A query attends to the entries whose position is lower than its own."""

    layers: LayerCaches
    positions: Positions

    def update(self, index: Array, layers: LayerCaches) -> "Cache":
        """Returns this cache with `layers` stored from entry `index` on."""

        def update_array(old: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, new, index, axis=-2)

        return self._replace(layers=jax.tree.map(update_array, self.layers, layers))

    def repeat_rows(self, count: int) -> "Cache":
        """Returns this cache with `count` consecutive copies of each row."""
        layers = jax.tree.map(lambda x: x.repeat(count, axis=-4), self.layers)
        return Cache(layers, self.positions.repeat(count, axis=0))

    def create_empty(self, positions: Positions) -> "Cache":
        """Returns a cache of zeros for the same model and batch, with entries at `positions`."""

        def create_zeros(x: Array) -> Array:
            zeros = jnp.zeros((*x.shape[:-2], positions.shape[1], x.shape[-1]), x.dtype)
            return constrain(zeros, *[None] * (x.ndim - 4), "batch", "inner")

        return Cache(jax.tree.map(create_zeros, self.layers), positions)


def attend(
    query: Heads,
    current: KeyValue,
    positions: Positions,
    past: PastKeyValues = (),
    dropout: Dropout | None = None,
    save_activation: Callable[[Array], Array] = lambda x: x,
    is_allowed: Callable[[Positions, Positions], Array] | None = None,
) -> Heads:
    """Computes causal attention over `past` and `current`.

    Only the scores are concatenated. Concatenating the caches would copy the question's cache at
    every thought.

    Args:
        query: The queries of the last entries of `current`.
        current: The keys and values of the tokens in this forward pass.
        positions: The positions of `current`.
        past: Cached keys and values, with their positions.
        dropout: The mask for the attention weights.
        save_activation: Is applied to the result of each matmul and reduction.
        is_allowed: Returns one more mask, given the positions of the queries and of the keys.
    """
    _, head_count, length, head_size = query.shape
    key_values = [*(key_value for key_value, _ in past), current]
    query_positions = positions[:, None, -length:, None]
    masks = [key_positions[:, None, None, :] < query_positions for _, key_positions in past]
    masks.append(jnp.tri(length, positions.shape[1], positions.shape[1] - length, bool))
    if is_allowed:
        all_positions = [*(key_positions for _, key_positions in past), positions]
        allowed = (is_allowed(positions[:, -length:], keys) for keys in all_positions)
        masks = list(map(jnp.logical_and, masks, allowed))

    def regroup_heads(x: Array, count: int) -> Array:
        """In grouped-query attention, the query heads of one key head act as one longer head."""
        return x.reshape(len(x), count, -1, x.shape[-1])

    key_head_count = current.key.shape[1]
    query = regroup_heads(query, key_head_count)
    score_parts = [
        jnp.where(mask, regroup_heads(key_value.compute_scores(query), head_count), -jnp.inf)
        for key_value, mask in zip(key_values, masks, strict=True)
    ]
    scores = jnp.concatenate(score_parts, -1) * head_size**-0.5
    scores -= jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(save_activation(scores))
    denominator = save_activation(weights.sum(-1, keepdims=True))
    weights = dropout(weights) if dropout else weights

    boundaries = list(itertools.accumulate(key_positions.shape[1] for _, key_positions in past))
    weights = regroup_heads(weights.astype(query.dtype), key_head_count)
    first, *others = (
        key_value.sum_values(part)
        for key_value, part in zip(key_values, jnp.split(weights, boundaries, -1), strict=True)
    )
    # Dividing the output instead of the weights saves passes over the scores.
    output = save_activation(regroup_heads(sum(others, first), head_count)) / denominator
    return output.astype(query.dtype)

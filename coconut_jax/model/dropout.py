"""Dropout whose masks are a hash of the example's seed, the position, the layer and the feature.

So a mask does not depend on padding, packing, micro-batches or devices, nor on whether positions
run in one forward pass or in several. XLA fuses the hash into the adjacent operations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.ops.packing import Packing

Features = Float[Array, "*token feature"]
Seeds = UInt32[Array, "..."] | None  # None turns dropout off.


def _mix_bits(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Applies the finalizer of Appleby's MurmurHash3 to `x`."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def hash_index(index: ArrayLike) -> UInt32[Array, "..."]:
    """Returns the hash of `index`. For a NumPy array, it is a compile-time constant."""
    array_module = np if isinstance(index, np.ndarray) else jnp
    return _mix_bits(array_module.asarray(index, np.uint32) + 1)


def fold_in(seeds: ArrayLike, index: ArrayLike) -> UInt32[Array, "..."]:
    """Returns new seeds, derived from `seeds`, that are independent for each `index`."""
    return _mix_bits(jnp.asarray(seeds, jnp.uint32) + hash_index(index))


def fold_in_optional(seeds: Seeds, index: ArrayLike) -> Seeds:
    """Returns `fold_in(seeds, index)`, or None if `seeds` is None."""
    return None if seeds is None else fold_in(seeds, index)


def draw_uniform(seeds: UInt32[Array, "*row"], count: int) -> Float[Array, "*row count"]:
    """Returns `count` uniform random numbers in the open interval (0, 1) for each of `seeds`."""
    return ((fold_in(seeds[..., None], jnp.arange(count)) >> 9) + 0.5) / 2**23


def draw_gumbel(seeds: UInt32[Array, "*row"], count: int) -> Float[Array, "*row count"]:
    return -jnp.log(-jnp.log(draw_uniform(seeds, count)))


def draw_normal(
    seeds: UInt32[Array, " batch"], vector_count: int, width: int
) -> Float[Array, "batch vector width"]:
    """Returns standard normal vectors for each of `seeds`. No vector depends on `vector_count`."""
    quantiles = draw_uniform(fold_in(seeds[:, None], jnp.arange(vector_count)), width)
    return jax.scipy.special.ndtri(quantiles)


class Dropout(NamedTuple):
    """One dropout mask. An entry is a hash of its token's seed and its feature's hash."""

    rate: float
    seeds: UInt32[Array, "*token"]
    feature_hashes: UInt32[Array, "... feature"]

    def __call__(self, x: Features) -> Features:
        if self.rate == 0:
            return x
        bits = _mix_bits(self.seeds[..., None] + self.feature_hashes)
        return jnp.where(bits >= np.uint32(self.rate * 2**32), x / (1 - self.rate), 0)

    def slice_mask(self, tokens: slice, features: slice) -> "Dropout":
        """Returns the part of this mask that covers `tokens` and `features`."""
        return Dropout(self.rate, self.seeds[..., tokens], self.feature_hashes[..., features])


def drop_features(x: Features, rate: float, seeds: UInt32[Array, "*token"]) -> Features:
    """Applies dropout at `rate` to the last axis of `x`, with one of `seeds` for each token."""
    return Dropout(rate, seeds, hash_index(np.arange(x.shape[-1])))(x)


class DropoutSeeds(NamedTuple):
    """The dropout seeds of one forward pass. They are computed for all layers at once."""

    tokens: UInt32[Array, "shard slot"]
    residual: UInt32[Array, "layer 2 shard slot"]  # After attention, and after the MLP.
    queries: UInt32[Array, "layer batch head length"]
    keys: UInt32[Array, "batch 1 1 key"]  # The hashes of all key positions, cached and new.

    @classmethod
    def create(
        cls,
        architecture: Architecture,
        seeds: UInt32[Array, " batch"],
        positions: Int[Array, "batch length"],
        past: Sequence[Int[Array, "batch _"]],
        packing: Packing | None,
    ) -> "DropoutSeeds":
        """Derives the seeds of the tokens at `positions` from `seeds`, which has one for each row.

        `past` holds the positions of each KV cache.
        """
        padded_seeds = fold_in(seeds[:, None], positions)
        packed_seeds = packing.pack(padded_seeds) if packing else padded_seeds
        # A site is an index for one application of dropout. The embeddings have site 0. Each layer
        # has three sites, of which the first is for the attention weights.
        sites = 1 + np.arange(3 * architecture.depth).reshape(-1, 3, 1, 1)
        attention_seeds = fold_in(padded_seeds[:, None], sites[:, :1])
        parts = (
            fold_in(packed_seeds, sites[:, 1:]),
            fold_in(attention_seeds, np.arange(architecture.heads)[:, None]),
            hash_index(jnp.hstack([*past, positions])[:, None, None]),
        )
        # Without a barrier, XLA recomputes these hashes in every kernel. Each array has its own
        # barrier, since some may be unused.
        return cls(packed_seeds, *map(jax.lax.optimization_barrier, parts))

"""A KV cache that is split into short pages, and omits the pages that hold only padding.

Each thought or generated token loads all of the question's keys and values, and computes little
with them. With pages, that cost grows with the rows' mean length instead of their maximum length.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from coconut_jax.model.attention import MASKED_POSITION, Cache, Heads, KeyValue, Positions, Scores
from coconut_jax.model.ops.packing import Packing, find_packed_indices
from coconut_jax.runtime.sharding import constrain

PAGE_SIZE = 16  # In positions.
# If the pages hold a larger fraction of the padded cache, copying it costs more than paging saves.
MAX_PAGED_FRACTION = 0.7

PagesByRow = Shaped[Array, "batch page head ..."]
PackedPages = Shaped[Array, "packed_page head ..."]


class PagedKeyValue(NamedTuple):
    """The paged keys and values of one layer. It has the methods of `KeyValue`."""

    pages: KeyValue  # Its batch axis indexes the packed pages.
    packing: Packing  # It packs pages instead of tokens.
    positions: Positions
    convolution_input: Array | None  # It is not paged, since only its last entries are read.

    def compute_scores(self, query: Heads) -> Scores:
        page_queries = jnp.broadcast_to(
            query[:, None], self.packing.unpacked_indices.shape + query.shape[1:]
        )
        scores_by_row = _unpack_pages(
            self.packing, self.pages.compute_scores(_pack_pages(self.packing, page_queries))
        )
        scores = jnp.moveaxis(scores_by_row, 1, 3).reshape(*query.shape[:3], -1)
        return scores[..., : self.positions.shape[1]]

    def sum_values(self, weights: Scores) -> Heads:
        page_sums = self.pages.sum_values(
            _pack_pages(self.packing, _split_into_pages(weights, axis=3))
        )
        return _unpack_pages(self.packing, page_sums).sum(1)


def paginate_cache(question: Cache, shards: int, max_token_count: int) -> Cache:
    """Returns the cache `question` in pages, or unchanged if pages would not be faster.

    Padding must be on the right, and each of the `shards` must have at most `max_token_count`
    tokens.
    """
    batch_size, length = question.positions.shape
    max_page_count = (max_token_count + batch_size // shards * (PAGE_SIZE - 1)) // PAGE_SIZE
    if shards * max_page_count * PAGE_SIZE > MAX_PAGED_FRACTION * batch_size * length:
        return question
    has_tokens = _split_into_pages(question.positions < MASKED_POSITION, axis=1).any(-1)
    packing = Packing.from_indices(
        find_packed_indices(has_tokens, shards, max_page_count), has_tokens
    )

    def paginate_layer(layer: KeyValue) -> PagedKeyValue:
        if layer.key.ndim > 4:
            return jax.vmap(paginate_layer)(layer)
        key, value = (_pack_pages(packing, _split_into_pages(x, axis=2)) for x in layer[:2])
        return PagedKeyValue(
            KeyValue(key, value), packing, question.positions, layer.convolution_input
        )

    def is_layer(x: object) -> bool:
        return isinstance(x, KeyValue)

    layers = jax.tree.map(
        lambda x: paginate_layer(x) if is_layer(x) else x, question.layers, is_leaf=is_layer
    )
    return question._replace(layers=layers)


def _split_into_pages(x: Array, axis: int) -> PagesByRow:
    """Splits the position axis `axis` of `x` into pages, whose index becomes axis 1."""
    padding = [(0, -size % PAGE_SIZE if i == axis else 0) for i, size in enumerate(x.shape)]
    pages = jnp.pad(x, padding).reshape(*x.shape[:axis], -1, PAGE_SIZE, *x.shape[axis + 1 :])
    return jnp.moveaxis(pages, axis, 1)


def _pack_pages(packing: Packing, x: PagesByRow) -> PackedPages:
    return constrain(packing.pack(x).reshape(-1, *x.shape[2:]), "batch", "inner")


def _unpack_pages(packing: Packing, x: PackedPages) -> PagesByRow:
    return packing.unpack(x.reshape(*packing.packed_indices.shape, *x.shape[1:]))

"""Divides rollouts into micro-batches, so that those of one question can share its prefill."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from coconut_jax.tokens.batching import (
    Batch,
    Partition,
    Shape,
    Sizes,
    compute_updates_shape,
    make_micro_batches,
)
from coconut_jax.tokens.layout import Row
from coconut_jax.training.epochs import EpochLoader


@dataclasses.dataclass(frozen=True)
class RolloutBatcher:
    """Batches up to `rollout_count` rollouts of one of the batches of `loader`.

    Attributes:
        max_rows: The limit on the rollouts on one device at once.
        shares_prefill: Whether groups are contiguous, and their questions are not perturbed.
        new_token_count: The capacity for sampled tokens, after each row's suffix.
        is_aligned: Whether the shape is aligned for an accelerator.
    """

    loader: EpochLoader
    group_size: int
    rollout_count: int
    max_rows: int
    shares_prefill: bool
    new_token_count: int
    is_aligned: bool

    @property
    def copies(self) -> int:
        """The rollouts that share one prefill: a group, or the largest part of one that fits."""
        limit = min(self.max_rows, self.group_size) if self.shares_prefill else 1
        return max(count for count in range(1, limit + 1) if self.group_size % count == 0)

    @functools.cached_property
    def partition(self) -> Partition:
        copies = self.copies
        prefills = Partition.from_max_rows(self.rollout_count // copies, self.max_rows // copies)
        return prefills._replace(rows=prefills.rows * copies)

    @functools.cached_property
    def shape(self) -> Shape:
        """The shape that holds the longest prompts of every batch in the run."""
        loader, copies, rows, shapes = self.loader, self.copies, self.partition.rows, []
        layout = loader.curriculum.get_evaluation_layout(0)
        sizes = loader.corpus.compute_sizes(lambda *_: layout, 0)
        sizes = Sizes(sizes.prompt, sizes.thoughts, sizes.suffix, 0 * sizes.target, {})
        prefills = self.partition._replace(rows=rows // copies)
        for epoch in loader.curriculum.get_epoch_range(0):
            order = loader.get_example_order(epoch, 0)
            order = np.take_along_axis(order, np.argsort(-sizes.take(order).prompt), axis=1)
            longest = order[:, np.arange(0, self.rollout_count, copies) // self.group_size]
            shapes.append(compute_updates_shape(sizes, longest, prefills))
        shape = Shape.from_union(shapes)._replace(joined=None)
        shape = shape.align_for_accelerator() if self.is_aligned else shape
        length = shape.text + self.new_token_count
        return shape._replace(text=length, packed=shape.packed * copies, scored=rows * length)

    def make_micro_batches(self, rows: Sequence[Row], shards: Sequence[int] | None = None) -> Batch:
        return make_micro_batches(rows, self.shape, self.partition, shards, self.copies)

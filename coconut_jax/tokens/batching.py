"""Turns rows of tokens into arrays of fixed shapes. Padding is on the right. No row is truncated.

A shard is the part of a batch that is stored on one device. A shard's packed buffer holds its
tokens without padding, one in each slot.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from coconut_jax.runtime import sharding
from coconut_jax.tokens.layout import Row

Tensor = Any  # A NumPy array on the host, and a JAX array inside jit.

# Pads a batch that has too few rows. It has no target token, so it adds nothing to the loss.
EMPTY_ROW = Row(prompt=[0], thoughts=0, suffix=[], target=[])


class Prompt(NamedTuple):
    """The part of a batch that precedes the thoughts, and the thought mask.

    Attributes:
        question: Each row's prompt without its last token, padded with zeros.
        length: The number of tokens in each row of `question`, without padding.
        packed_indices: The indices of those tokens in each shard's flattened `question`, then -1.
        last_token: <bot>, or the question's last token in a layout without markers.
        thinks: The thought mask: true at the first n thought positions of a row with n thoughts.
        latent: Each row's placeholder token for a thought.
        end: The first token of each row's suffix, which is <eot>, or -1 without a suffix.
        distinct: If equally many consecutive rows share each question, one copy of each.
    """

    question: Int[Tensor, "batch question"]
    length: Int[Tensor, " batch"]
    packed_indices: Int[Tensor, "shard slot"]
    last_token: Int[Tensor, " batch"]
    thinks: Bool[Tensor, "batch thought"]
    latent: Int[Tensor, " batch"]
    end: Int[Tensor, " batch"]
    distinct: "View | None" = None


class View(NamedTuple):
    """One auxiliary token sequence of each row, from `Row.views`.

    Attributes:
        tokens: The sequences, padded with zeros.
        length: The length of each sequence, without padding.
        packed_indices: The indices of the tokens in each shard's flattened `tokens`, then -1.
    """

    tokens: Int[Tensor, "batch view"]
    length: Int[Tensor, " batch"]
    packed_indices: Int[Tensor, "shard slot"]

    @property
    def sizes(self) -> tuple[int, int]:
        """The padded length, and the capacity of one shard."""
        return self.tokens.shape[-1], self.packed_indices.shape[-1]


class Batch(NamedTuple):
    """The arrays of a training batch.

    Attributes:
        prompt: The tokens before the thoughts, and the thought mask.
        text: Each row's suffix and then its target, padded with zeros.
        scored_indices: The indices of the target tokens in each shard's flattened `text`, then -1.
        views: The auxiliary token sequences, by name.
        real: The row mask: true for an example, and false for an `EMPTY_ROW` that pads the batch.
        row_index: Each row's index in its update, which seeds its dropout.
        joined: If no row has thoughts, each row's input tokens as one sequence.
    """

    prompt: Prompt
    text: Int[Tensor, "batch text"]
    scored_indices: Int[Tensor, "shard slot"]
    views: dict[str, View]
    real: Bool[Tensor, " batch"]
    row_index: Int[Tensor, " batch"]
    joined: View | None = None

    def view(self, name: str) -> View:
        """Returns the auxiliary sequences `name`. They are empty if the layout lacks that view."""
        return self.views.get(name) or View(
            self.text[..., :0], 0 * self.row_index, self.scored_indices[..., :0]
        )

    @property
    def shape(self) -> "Shape":
        return Shape(
            question=self.prompt.question.shape[-1],
            thoughts=self.prompt.thinks.shape[-1],
            text=self.text.shape[-1],
            packed=self.prompt.packed_indices.shape[-1],
            scored=self.scored_indices.shape[-1],
            views=tuple((name, *view.sizes) for name, view in sorted(self.views.items())),
            joined=self.joined and self.joined.sizes,
        )


class Partition(NamedTuple):
    """How the rows of one update are divided: into micro-batches, and those into shards."""

    micro_batches: int
    shards: int
    rows: int  # The number of rows in one shard of one micro-batch.

    @classmethod
    def from_max_rows(cls, batch_size: int, max_rows: float) -> "Partition":
        """Returns the partition of `batch_size` rows with the fewest micro-batches.

        Each device of the current mesh gets at most `max_rows` rows at once, and at least one.
        """
        shards = sharding.count_shards("batch")
        micro_batches = math.ceil(batch_size / (shards * max(1, int(max_rows))))
        return cls(micro_batches, shards, math.ceil(batch_size / (shards * micro_batches)))

    @property
    def size(self) -> int:
        """The number of rows in one update, including the rows that pad it."""
        return self.micro_batches * self.shards * self.rows


class Shape(NamedTuple):
    """The lengths of a batch's arrays. JAX compiles one program for each distinct shape."""

    question: int
    thoughts: int
    text: int
    packed: int  # The capacity for question tokens in one shard of one micro-batch.
    scored: int  # The capacity for target tokens in one shard of one micro-batch.
    views: tuple[tuple[str, int, int], ...] = ()  # Each view's name, length and capacity.
    joined: tuple[int, int] | None = None  # The length and capacity of `Batch.joined`.

    @classmethod
    def from_union(cls, shapes: Iterable["Shape"]) -> "Shape":
        """Returns the smallest shape that is at least as large as each of `shapes`."""
        shapes = list(shapes)
        views: dict[str, tuple[int, int]] = {}
        for name, length, packed in sorted(view for shape in shapes for view in shape.views):
            views[name] = length, max(packed, views.get(name, (0, 0))[1])
        lengths = np.max([shape[:-2] for shape in shapes], axis=0).tolist()
        joined_sizes: list[Any] = [shape.joined for shape in shapes]
        joined = tuple(np.max(joined_sizes, axis=0).tolist()) if all(joined_sizes) else None
        return cls._make([*lengths, tuple((name, *sizes) for name, sizes in views.items()), joined])

    def align_for_accelerator(self) -> "Shape":
        """Returns this shape with its long axes rounded up to multiples of 8, or 128 if packed.

        Otherwise an accelerator's compiler pads a copy of each KV cache, and fuses fewer sums.
        """

        def align(length: int, capacity: int) -> tuple[int, int]:
            return length + -length % 8, capacity + -capacity % 128

        question, packed = align(self.question, self.packed)
        joined = self.joined and align(*self.joined)
        return self._replace(question=question, packed=packed, joined=joined)


class Sizes(NamedTuple):
    """The length of each field of `Row`, as arrays with one entry for each row."""

    prompt: Int[np.ndarray, "*row"]
    thoughts: Int[np.ndarray, "*row"]
    suffix: Int[np.ndarray, "*row"]
    target: Int[np.ndarray, "*row"]
    views: dict[str, Int[np.ndarray, "*row"]]

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> "Sizes":
        def compute_lengths(sequences: Iterable[Sequence[int]]) -> np.ndarray:
            return np.array(list(map(len, sequences)), np.int32)

        names = {name for row in rows for name in row.views}
        return cls(
            prompt=compute_lengths(row.prompt for row in rows),
            thoughts=np.array([row.thoughts for row in rows], np.int32),
            suffix=compute_lengths(row.suffix for row in rows),
            target=compute_lengths(row.target for row in rows),
            views={
                name: compute_lengths(row.views.get(name, ()) for row in rows) for name in names
            },
        )

    def take(self, index: Int[np.ndarray, "..."]) -> "Sizes":
        """Returns the sizes of the rows at `index`. An index of -1 selects an `EMPTY_ROW`."""
        empty = Sizes.from_rows([EMPTY_ROW._replace(views=dict.fromkeys(self.views, ()))])
        return jax.tree.map(
            lambda sizes, empty_size: np.append(sizes, empty_size)[index], self, empty
        )

    def compute_shape(self, rows_per_shard: int) -> Shape:
        """Returns the smallest shape for these rows, in consecutive shards of `rows_per_shard`."""

        def compute_max_shard_total(counts: np.ndarray) -> int:
            return int(counts.reshape(-1, rows_per_shard).sum(1).max())

        inputs = self.prompt + self.suffix + self.target - 1
        joined = max(1, int(inputs.max())), max(1, compute_max_shard_total(inputs))
        return Shape(
            question=max(1, int(self.prompt.max()) - 1),
            thoughts=int(self.thoughts.max()),
            text=int((self.suffix + self.target).max()),
            packed=max(1, compute_max_shard_total(self.prompt - 1)),
            scored=compute_max_shard_total(self.target),
            views=tuple(
                (name, int(lengths.max()), compute_max_shard_total(lengths))
                for name, lengths in sorted(self.views.items())
            ),
            joined=None if self.thoughts.any() else joined,
        )


def compute_updates_shape(
    sizes: Sizes, updates: Int[np.ndarray, "update row"], partition: Partition
) -> Shape:
    """Returns the smallest shape with which `make_micro_batches` can batch each of `updates`.

    An update is a list of row indices into `sizes`.
    """
    padding = [(0, 0), (0, partition.size - updates.shape[1])]
    padded_updates = np.pad(updates, padding, constant_values=-1)
    if partition.rows < partition.size:  # Within one shard, the order of the rows has no effect.
        order = _balance_rows(sizes.take(padded_updates).prompt, partition)
        padded_updates = np.take_along_axis(padded_updates, order, axis=1)
    return sizes.take(padded_updates).compute_shape(partition.rows)


def compute_rows_shape(rows: Sequence[Row], partition: Partition) -> Shape:
    """Returns the smallest shape with which `make_micro_batches` can batch `rows` as one update."""
    return compute_updates_shape(Sizes.from_rows(rows), np.arange(len(rows))[None], partition)


def make_prompt(rows: Sequence[Row], shape: Shape, shards: int = 1) -> Prompt:
    """Returns the prompts of `rows`, padded to `shape` and divided into `shards` shards."""
    thought_counts = np.array([row.thoughts for row in rows])
    if thought_counts.max() > shape.thoughts:
        raise ValueError(
            f"{thought_counts.max()} thoughts do not fit in {shape.thoughts} thought positions"
        )
    length = np.array([len(row.prompt) - 1 for row in rows], np.int32)
    return Prompt(
        question=pad_sequences([row.prompt[:-1] for row in rows], shape.question),
        length=length,
        packed_indices=_find_span_indices(0, length, shape.question, shards, shape.packed),
        last_token=np.array([row.prompt[-1] for row in rows], np.int32),
        thinks=np.arange(shape.thoughts) < thought_counts[:, None],
        latent=np.array([row.latent for row in rows], np.int32),
        end=np.array([(row.suffix or [-1])[0] for row in rows], np.int32),
    )


def make_batch(rows: Sequence[Row], shape: Shape, shards: int = 1, copies: int = 1) -> Batch:
    """Returns `rows` as a batch, padded to `shape` and divided into `shards` shards."""
    prompt, sizes = make_prompt(rows, shape, shards), Sizes.from_rows(rows)
    if copies > 1:
        questions = [row.prompt[:-1] for row in rows[::copies]]
        distinct = _make_view(questions, shards, shape.question, shape.packed // copies)
        prompt = prompt._replace(distinct=distinct)
    return Batch(
        prompt=prompt,
        text=pad_sequences([row.suffix + row.target for row in rows], shape.text),
        scored_indices=_find_span_indices(
            sizes.suffix, sizes.target, shape.text, shards, shape.scored
        ),
        views={
            name: _make_view([row.views.get(name, ()) for row in rows], shards, length, capacity)
            for name, length, capacity in shape.views
        },
        real=sizes.target > 0,
        row_index=np.arange(len(rows), dtype=np.int32),
        joined=shape.joined
        and _make_view([row.token_ids[:-1] for row in rows], shards, *shape.joined),
    )


def make_micro_batches(
    rows: Sequence[Row],
    shape: Shape,
    partition: Partition,
    shard_indices: Sequence[int] | None = None,
    copies: int = 1,
) -> Batch:
    """Returns `rows` as the batch of one update, with a leading axis of micro-batches.

    With `shard_indices`, the result holds only those shards. With `copies`, that many consecutive
    rows have each prompt. They stay together, and are prefilled once (`Prompt.distinct`).
    """
    padded_rows = [*rows, *[EMPTY_ROW] * (partition.size - len(rows))]
    lengths = np.array([len(row.prompt) for row in padded_rows[::copies]])
    order = _balance_rows(lengths, partition._replace(rows=partition.rows // copies))
    order = order[:, None] * copies + np.arange(copies, dtype=np.int32)
    shards = range(partition.shards) if shard_indices is None else shard_indices
    order = order.reshape(partition)[:, shards].reshape(partition.micro_batches, -1)
    batches = [
        make_batch([padded_rows[i] for i in row_indices], shape, len(shards), copies)
        for row_indices in order
    ]
    stacked: Batch = jax.tree.map(lambda *parts: np.stack(parts), *batches)
    return stacked._replace(row_index=order)


def pad_sequences(
    sequences: Sequence[Sequence[int]], length: int
) -> Int[np.ndarray, "batch length"]:
    """Returns `sequences` as one array, with each padded to `length` with zeros on the right."""
    padded = np.zeros((len(sequences), length), np.int32)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


def _make_view(tokens: Sequence[Sequence[int]], shards: int, length: int, capacity: int) -> View:
    lengths = np.array(list(map(len, tokens)), np.int32)
    packed_indices = _find_span_indices(0, lengths, length, shards, capacity)
    return View(pad_sequences(tokens, length), lengths, packed_indices)


def _find_span_indices(
    start: np.ndarray | int, count: np.ndarray, length: int, shards: int, capacity: int
) -> Int[np.ndarray, "shard slot"]:
    """Returns the indices of each row's span in its shard's flattened rows, then -1 to `capacity`.

    A row has `length` entries, and its span is the `count` tokens from index `start`.
    """
    offset = np.arange(length) - np.reshape(start, (-1, 1))
    is_in_span = (offset >= 0) & (offset < count[:, None])
    indices = np.full((shards, capacity), -1, np.int32)
    for shard_indices, shard_mask in zip(indices, is_in_span.reshape(shards, -1), strict=True):
        shard_indices[: shard_mask.sum()] = np.flatnonzero(shard_mask)
    return indices


def _balance_rows(
    lengths: Int[np.ndarray, "... row"], partition: Partition
) -> Int[np.ndarray, "... row"]:
    """Returns an order of the rows in which all shards pack a similar number of tokens.

    The rows are sorted by `lengths` and assigned round-robin, in alternating directions.
    """
    by_length = np.argsort(lengths, kind="stable").astype(np.int32)
    rounds = by_length.reshape(*lengths.shape[:-1], partition.rows, -1)
    rounds[..., 1::2, :] = rounds[..., 1::2, ::-1]
    return rounds.swapaxes(-1, -2).reshape(lengths.shape)

"""Stores encoded examples in flat arrays, and computes their row sizes without building rows."""

import array
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Int

from coconut_jax.data.example import Example
from coconut_jax.runtime.garbage_collection import pause_garbage_collection
from coconut_jax.tokens.batching import Sizes
from coconut_jax.tokens.bulk_encoding import encode_in_bulk
from coconut_jax.tokens.layout import (
    DUMMY_SEGMENT_LENGTH,
    Encoded,
    Layout,
    Row,
    encode_examples,
    split_into_segments,
)
from coconut_jax.tokens.tokenizer import Tokenizer

PerExample = Int[np.ndarray, " example"]
# Receives a curriculum level and an example's step count.
LayoutFunction = Callable[[int, int], Layout]
NamedSequences = dict[str, Sequence[int]]

BULK_CHUNK_SIZE = 20_000  # The number of examples in one call of `encode_in_bulk`.


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Encoded examples in flat arrays. An example's segments are its question, steps and answer."""

    tokenizer: Tokenizer
    tokens: Int[np.ndarray, " token"]
    segment_starts: Int[np.ndarray, " segment+1"]  # The index of each segment's first token.
    example_starts: Int[np.ndarray, " example+1"]  # The index of each example's first segment.

    @classmethod
    @pause_garbage_collection()
    def from_examples(cls, tokenizer: Tokenizer, examples: Sequence[Example]) -> "Corpus":
        """Returns the corpus of `encode_examples(tokenizer, examples)`."""
        if not (tokenizer.is_word_tokenizer and examples) or tokenizer.chat_format:
            return cls.from_encoded(tokenizer, encode_examples(tokenizer, examples))
        example_starts = np.cumsum([0, *(len(example.steps) + 2 for example in examples)])
        token_parts, length_parts = [], []
        for start in range(0, len(examples), BULK_CHUNK_SIZE):
            end = min(start + BULK_CHUNK_SIZE, len(examples))
            texts = itertools.chain.from_iterable(map(split_into_segments, examples[start:end]))
            tokens, text_starts = encode_in_bulk(tokenizer, list(texts))
            example_ends = example_starts[start + 1 : end + 1] - example_starts[start]
            tokens = np.insert(tokens, text_starts[example_ends], tokenizer.eos)
            token_parts.append(tokens.astype(_get_token_typecode(tokenizer)))
            length_parts.append(np.diff(text_starts))
        segment_lengths = np.concatenate([[0], *length_parts])
        segment_lengths[example_starts[1:]] += 1  # Each answer ends with <eos>.
        return cls(tokenizer, np.concatenate(token_parts), segment_lengths.cumsum(), example_starts)

    @classmethod
    @pause_garbage_collection()
    def from_encoded(cls, tokenizer: Tokenizer, examples: Iterable[Encoded]) -> "Corpus":
        tokens = array.array(_get_token_typecode(tokenizer))
        segment_starts, example_starts = array.array("q", [0]), array.array("q", [0])
        for example in examples:
            for segment in (example.question, *example.steps, example.answer):
                tokens.fromlist(segment)
                segment_starts.append(len(tokens))
            example_starts.append(len(segment_starts) - 1)
        return cls(tokenizer, *map(np.asarray, (tokens, segment_starts, example_starts)))

    def __len__(self) -> int:
        return len(self.example_starts) - 1

    def __getitem__(self, index: int) -> Encoded:
        first, last = self.example_starts[index], self.example_starts[index + 1]
        boundaries = self.segment_starts[first : last + 1].tolist()
        question, *steps, answer = (
            self.tokens[start:end].tolist() for start, end in itertools.pairwise(boundaries)
        )
        return Encoded(question, steps, answer)

    @functools.cached_property
    def segment_lengths(self) -> Int[np.ndarray, " segment"]:
        return np.diff(self.segment_starts).astype(np.int32)

    @functools.cached_property
    def step_counts(self) -> PerExample:
        return np.diff(self.example_starts) - 2

    @property
    def question_lengths(self) -> PerExample:
        return self.segment_lengths[self.example_starts[:-1]]

    @property
    def reasoning_lengths(self) -> PerExample:
        """The number of tokens in all reasoning steps of each example."""
        answer_starts = self.segment_starts[self.example_starts[1:] - 1]
        return answer_starts - self.segment_starts[self.example_starts[:-1] + 1]

    def compute_sizes(self, get_layout: LayoutFunction, levels: PerExample | int) -> Sizes:
        """Returns the sizes of each example's row under `get_layout(level, step_count)`."""

        def get_sequences(layout: Layout, row: Row) -> NamedSequences:
            row_fields = {"prompt": row.prompt, "suffix": row.suffix, "target": row.target}
            views = {f"view {name}": view for name, view in row.views.items()}
            return row_fields | views | {"thoughts": [row.latent] * row.thoughts}

        lengths = self._compute_lengths(get_layout, levels, get_sequences)
        row_fields = [lengths.pop(name) for name in ("prompt", "thoughts", "suffix", "target")]
        view_lengths = {name.removeprefix("view "): x for name, x in lengths.items()}
        return Sizes._make([*row_fields, view_lengths])

    def compute_context_lengths(
        self, get_layout: LayoutFunction, levels: PerExample | int
    ) -> PerExample:
        """Returns the number of positions that each example needs in the model's context."""

        def get_sequences(layout: Layout, row: Row) -> NamedSequences:
            return {str(index): tokens for index, tokens in enumerate(layout.sequences(row))}

        lengths = self._compute_lengths(get_layout, levels, get_sequences)
        return np.max(list(lengths.values()), axis=0)

    def count_generated_tokens(
        self, get_layout: LayoutFunction, levels: PerExample | int
    ) -> PerExample:
        """Returns the number of tokens that the model must generate for each example."""
        return self._compute_lengths(
            get_layout, levels, lambda layout, row: {"": layout.get_generated_tokens(row)}
        )[""]

    def _compute_lengths(
        self,
        get_layout: LayoutFunction,
        levels: PerExample | int,
        get_sequences: Callable[[Layout, Row], NamedSequences],
    ) -> dict[str, PerExample]:
        """Returns, for all examples, the length of each sequence that `get_sequences` names.

        A row consists of an example's segments and a few added tokens. So instead of every row,
        this builds the row of one dummy example for each layout and step count. Each dummy token
        identifies its segment, so that row shows which segment lengths to sum.
        """
        stride = int(self.step_counts.max()) + 1
        group_ids = levels * stride + self.step_counts
        # NumPy's stable sort is a radix sort for integers of at most 16 bits.
        group_ids = group_ids.astype(np.min_scalar_type(group_ids.max()))
        sorted_indices = np.argsort(group_ids, kind="stable")
        boundaries = np.flatnonzero(np.diff(group_ids[sorted_indices])) + 1
        lengths: dict[str, PerExample] = collections.defaultdict(
            lambda: np.zeros(len(self), np.int32)
        )
        for example_indices in np.split(sorted_indices, boundaries):
            level, step_count = divmod(int(group_ids[example_indices[0]]), stride)
            layout = get_layout(level, step_count)
            row = layout.build_row(self.tokenizer, Encoded.create_dummy(step_count))
            first_segments = self.example_starts.take(example_indices)
            for name, tokens in get_sequences(layout, row).items():
                total = np.full(len(example_indices), sum(t >= 0 for t in tokens), np.int32)
                for token, token_count in collections.Counter(t for t in tokens if t < 0).items():
                    # A truncated segment counts at its full length, so no shape is too small.
                    copy_count = math.ceil(token_count / DUMMY_SEGMENT_LENGTH)
                    total += copy_count * self.segment_lengths[-1 - token :].take(first_segments)
                lengths[name][example_indices] = total
        return dict(lengths)


def _get_token_typecode(tokenizer: Tokenizer) -> str:
    """Returns the smallest type for the token ids, as a code that `array` and NumPy both accept."""
    return "H" if len(tokenizer) <= 2**16 else "i"

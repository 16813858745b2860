"""Arranges one example as a row of tokens.

question "\\n"  <bot>  thoughts  <eot>  (step "\\n") for each remaining step  "### " answer  <eos>

<bot> and <eot> are the paper's names for `Tokenizer.start` and `Tokenizer.end`. For a chat model,
its template's prompt replaces the question's line.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from coconut_jax.data.example import Example
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.tokenizer import Tokenizer

ANSWER_MARK = "### "
ENCODING_CHUNK_SIZE = 1024  # The number of examples that are tokenized in one call.
DUMMY_SEGMENT_LENGTH = 8  # The number of tokens in each segment of a dummy example.

Views = Mapping[str, Sequence[int]]  # Auxiliary token sequences for a method's loss, by name.


class Encoded(NamedTuple):
    """An example's token ids. `answer` begins with `ANSWER_MARK` and ends with <eos>."""

    question: list[int]
    steps: list[list[int]]
    answer: list[int]

    @classmethod
    def create_dummy(cls, step_count: int) -> "Encoded":
        """Returns a dummy example with `step_count` steps, from which batch shapes are computed.

        All tokens of segment i, counted from 0, have the id -1 - i.
        """
        question, *steps, answer = (
            [-1 - segment] * DUMMY_SEGMENT_LENGTH for segment in range(step_count + 2)
        )
        return cls(question, steps, answer)

    @property
    def is_dummy(self) -> bool:
        return self.question[0] < 0


class Row(NamedTuple):
    """The model's input and target tokens for one example, in sequence order."""

    prompt: list[int]  # The input tokens before the thoughts.
    thoughts: int  # The number of thoughts.
    suffix: list[int]  # The input tokens after the thoughts. The model does not generate them.
    target: list[int]  # The tokens that the model must generate after the suffix.
    latent: int = 0  # The placeholder token for a thought.
    views: Views = {}  # noqa: RUF012  Auxiliary token sequences for a method's loss, by name.

    @property
    def length(self) -> int:
        return len(self.prompt) + self.thoughts + len(self.suffix) + len(self.target)

    @property
    def token_ids(self) -> list[int]:
        return self.prompt + [self.latent] * self.thoughts + self.suffix + self.target


@dataclasses.dataclass(frozen=True)
class Layout:
    """Defines how an example becomes a `Row`. A method with another order overrides `arrange`.

    Attributes:
        dropped: The number of leading reasoning steps that are omitted.
        thoughts: The number of thoughts that follow the question.
        markers: Whether <bot> and <eot> enclose the thoughts.
        views: A function that returns auxiliary token sequences for the loss, such as a teacher's
            row or the dropped steps. It and `arrange` may concatenate, omit or truncate the
            example's segments, and add tokens. No length may depend on the token ids, since batch
            shapes are computed from dummy examples.
    """

    dropped: int = 0
    thoughts: int = 0
    markers: bool = False
    views: Callable[["Layout", Tokenizer, Encoded], Views] | None = None

    answer_mark: ClassVar[str] = ANSWER_MARK  # The text that the model generates before its answer.

    def build_row(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        """Returns the row that `arrange` builds for `example`, plus the sequences of `views`."""
        row = self.arrange(tokenizer, example)
        if self.views:
            row = row._replace(views={**row.views, **self.views(self, tokenizer, example)})
        return row

    def without_views(self) -> "Layout":
        """Returns this layout without the sequences that only its method's loss needs."""
        return dataclasses.replace(self, views=None)

    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        """Returns the prompt, thought count, suffix and target of `example` as a row."""
        target = concatenate_tokens(example.steps[self.dropped :]) + example.answer
        if not self.markers:
            return Row(example.question, self.thoughts, [], target, tokenizer.latent)
        prompt = [*example.question, tokenizer.start]
        return Row(prompt, self.thoughts, [tokenizer.end], target, tokenizer.latent)

    def get_generated_tokens(self, row: Row) -> Sequence[int]:
        """Returns all tokens of `row` that the model must generate."""
        return row.target

    def sequences(self, row: Row) -> list[Sequence[int]]:
        """Returns the token sequences of `row`, each of which must fit in the model's context."""
        return [row.token_ids, *row.views.values()]

    @property
    def thought_counts(self) -> set[int]:
        """The numbers of thoughts after which the loss scores text."""
        return {self.thoughts}

    def extract_answer_text(self, text: str) -> str:
        """Returns the part of the generated `text` that is scored."""
        return text

    def get_suppressed_token_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        """Returns the ids of the tokens that decoding never generates."""
        return ()

    @property
    def eos_count(self) -> int:
        """The number of <eos> tokens after which generation stops."""
        return 1

    def generates_prefix(self, steps: int) -> bool:
        """Returns whether the model generates text and then <bot>, if a proof has `steps` steps."""
        return False


def concatenate_tokens(sequences: Sequence[Sequence[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(sequences))


def split_into_segments(example: Example) -> list[str]:
    """Returns the texts of `example` that are tokenized separately: question, steps and answer."""
    lines = [f"{text}\n" for text in (example.question, *example.steps)]
    return [*lines, ANSWER_MARK + example.answer]


def encode_examples(tokenizer: Tokenizer, examples: Sequence[Example]) -> Iterator[Encoded]:
    """Yields the token ids of each of `examples`."""
    for chunk in itertools.batched(examples, ENCODING_CHUNK_SIZE):
        questions = tokenizer.encode_questions([example.question for example in chunk])
        texts = list(map(split_into_segments, chunk))
        other_ids = iter(tokenizer.encode([text for segments in texts for text in segments[1:]]))
        for question, segments in zip(questions, texts, strict=True):
            *steps, answer = itertools.islice(other_ids, len(segments) - 1)
            yield Encoded(question, steps, answer=[*answer, tokenizer.eos])


def require_fits_context(origin: str, length: int, context: int) -> None:
    """Raises an error that names the example's `origin` if its `length` exceeds `context`."""
    if length > context:
        raise CoconutError(
            f"{origin} needs {length} tokens, thoughts included, but the model's context is "
            f"{context}. Shorten or remove it: nothing is truncated."
        )

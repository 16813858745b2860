"""The interface between the prompting methods and the model: calls and their completions."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

MAX_NEW_TOKENS = 192  # The default token limit of a full reply.


class SoftThinking(NamedTuple):
    """The options of Soft Thinking. The defaults are those of Zhang et al., 2025."""

    token_count: int = 10  # The maximum number of tokens in a mixture.
    cold_stop: int = 256  # Thinking ends after this many low-entropy thoughts in a row, if not 0.
    gumbel_temperature: float = 0.0  # If not 0, a mixture's weights are a Gumbel-softmax sample.


class Call(NamedTuple):
    """One request for text from the model. The field names are also keys in calls.jsonl."""

    request: str  # The user's message.
    examples: tuple[tuple[str, str], ...] = ()  # Few-shot (request, reply) pairs that precede it.
    reply_prefix: str = ""  # The prefix of the reply, which the model continues.
    limit: int = MAX_NEW_TOKENS  # The maximum number of new tokens.
    stops: tuple[str, ...] = ()  # Stop strings. A text is truncated before the first match.
    samples: int = 1
    temperature: float = 0.0
    soft_thinking: SoftThinking | None = None

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Completion(NamedTuple):
    """The model's output for one `Call`. The field names are also keys in calls.jsonl."""

    texts: list[str]  # One per sample. Empty if the call exceeds the model's context length.
    new_tokens: int
    prompt_tokens: int
    seconds: float


CompleteCalls = Callable[[Sequence[Call]], list[Completion]]
# A prompting method applied to one question: a generator that yields calls, is sent the generated
# texts of each call, and returns the answer.
Dialogue = Generator[Call, list[str], str]


class Transcript(NamedTuple):
    """The result of one `Dialogue`."""

    answer: str
    calls: list[Call]
    completions: list[Completion]  # One per call.


def run_dialogues(dialogues: Sequence[Dialogue], complete_calls: CompleteCalls) -> list[Transcript]:
    """Runs `dialogues` to their end.

    The pending calls of all dialogues go to `complete_calls` together, so that they can be batched.
    """
    transcripts = [Transcript("", [], []) for _ in dialogues]
    pending = {index: next(dialogue) for index, dialogue in enumerate(dialogues)}
    while pending:
        completed = zip(pending.items(), complete_calls(list(pending.values())), strict=True)
        pending = {}
        for (index, call), completion in completed:
            transcripts[index].calls.append(call)
            transcripts[index].completions.append(completion)
            try:
                if completion.texts:
                    pending[index] = dialogues[index].send(completion.texts)
            except StopIteration as stop:
                transcripts[index] = transcripts[index]._replace(answer=stop.value)
    return transcripts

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
    begun: str = ""  # The prefix of the reply, which the model continues.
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


def run_dialogues(
    dialogues: Sequence[Dialogue], complete_calls: CompleteCalls
) -> list[tuple[str, list[Completion]]]:
    """Runs `dialogues` to their end, and returns the answer and the completions of each.

    The pending calls of all dialogues go to `complete_calls` together, so that they can be batched.
    """
    answers = [""] * len(dialogues)
    completions: list[list[Completion]] = [[] for _ in dialogues]
    pending = {index: next(dialogue) for index, dialogue in enumerate(dialogues)}
    while pending:
        completed = dict(zip(pending, complete_calls(list(pending.values())), strict=True))
        pending = {}
        for index, completion in completed.items():
            completions[index].append(completion)
            try:
                if completion.texts:
                    pending[index] = dialogues[index].send(completion.texts)
            except StopIteration as stop:
                answers[index] = stop.value
    return list(zip(answers, completions, strict=True))

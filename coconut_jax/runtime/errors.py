"""The exceptions that the command line prints without a traceback."""

import re
import signal
from collections.abc import Mapping

# Matches control characters except tab and newline, and Unicode's text direction overrides.
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class CoconutError(Exception):
    """An error that the user can correct. The message names the cause and the fix."""


class MissingSplitError(CoconutError):
    """A data set does not have the requested split."""


class DivergenceError(CoconutError):
    """A run's loss, gradient or parameters are no longer finite."""


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run. `number` is the signal number."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def look_up[T](category: str, name: str, choices: Mapping[str, T]) -> T:
    """Returns `choices[name]`, or raises a `CoconutError` that lists the valid names.

    `category` says in the message what was looked up, such as "preset".
    """
    if name not in choices:
        raise CoconutError(f"Unknown {category} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]


def summarize_error(error: BaseException) -> str:
    """Returns the first line of `error`, at most 200 characters, to quote in another message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def describe_value(value: object) -> str:
    """Returns a short description of what a user's function returned, which may be a tracer."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {value.dtype} array of shape {value.shape}"
    return repr(value)[:60]


def escape_control_characters(text: str) -> str:
    """Returns `text` with control characters escaped, so that a terminal cannot interpret them."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)

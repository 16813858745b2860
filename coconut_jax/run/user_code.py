"""The user's code that a run depends on, and the check that it has not changed."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from coconut_jax.methods.catalog import find_method
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError

# By a key such as "method gaussian". None for built-in code, and if the source is not available.
CodeDigests = dict[str, str | None]

_allows_changed_code = contextvars.ContextVar("allows_changed_code", default=False)


@contextlib.contextmanager
def allow_changed_code() -> Iterator[None]:
    """Accepts runs whose registered code has been edited, inside the `with` block.

    `train` then stores the digest of the new code in the run, and scores the run again.

    Example:
        with coconut_jax.allow_changed_code():
            model = coconut_jax.load("runs/mine")
    """
    token = _allows_changed_code.set(True)
    try:
        yield
    finally:
        _allows_changed_code.reset(token)


def reads_extra_fields(flags: Mapping[str, Any]) -> bool:
    """Returns whether `flags` select a user's function that receives the training examples."""
    return find_method(flags.get("method") or Settings.method).reads_extra_fields(flags)


def get_method_digest(settings: Settings) -> CodeDigests:
    """Returns the digest of the method that defines the run's model."""
    method = find_method(settings.thinker_settings.method)
    return {f"method {method.name}": method.code_digest}


def compute_code_digests(settings: Settings) -> CodeDigests:
    """Returns the digests of all code that training depends on: methods and functions."""
    digests, method = get_method_digest(settings), find_method(settings.method)
    if method.code_digest:  # It may continue the run of another method.
        digests[f"method {method.name}"] = method.code_digest
    for functions in method.function_options:
        digests |= functions.compute_digests(settings.options[functions.option])
    return digests


def list_changed_code(stored_digests: CodeDigests, digests: CodeDigests) -> list[str]:
    return [name for name in digests if stored_digests.get(name) not in (None, digests[name])]


def require_same_code(stored_digests: CodeDigests, digests: CodeDigests, path: object) -> None:
    """Outside of `allow_changed_code`, refuses `digests` other than those of the run at `path`."""
    for name in list_changed_code(stored_digests, digests):
        message = f"The code of the {name} differs from the code that trained {path}."
        if not _allows_changed_code.get():
            raise CoconutError(
                f"{message}\nRestore that code, train in a new --workdir, or pass "
                "--allow_changed_code (in Python: with coconut_jax.allow_changed_code())."
            )
        log_message(f"{message} Using the new code, as requested.")

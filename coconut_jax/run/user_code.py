"""The user's code that a run depends on, and the check that it has not changed."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

from coconut_jax.methods.catalog import REINFORCEMENT_METHODS, find_method
from coconut_jax.methods.rewards import DEFAULT_REWARD, REGISTERED_REWARDS
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.source_code import compute_code_digest

# By a key such as "method gaussian". None for built-in code, and if the source is not available.
CodeDigests = dict[str, str | None]

_allows_changed_code = contextvars.ContextVar("allows_changed_code", default=False)


@contextlib.contextmanager
def allow_changed_code() -> Iterator[None]:
    """Accepts runs whose method or reward has been edited, inside the `with` block.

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


def has_custom_reward(flags: Mapping[str, Any]) -> bool:
    """Returns whether `flags` select reinforcement learning with a user's reward."""
    is_reinforcement = flags.get("method") in REINFORCEMENT_METHODS
    return is_reinforcement and flags.get("reward") not in (None, DEFAULT_REWARD)


def get_method_digest(settings: Settings) -> CodeDigests:
    """Returns the digest of the method that defines the run's model."""
    method = find_method(settings.policy.settings.method if settings.policy else settings.method)
    return {f"method {method.name}": method.code_digest}


def compute_code_digests(settings: Settings) -> CodeDigests:
    """Returns the digests of all code that training depends on: the method's and the reward's."""
    digests = get_method_digest(settings)
    if settings.policy and (name := settings.options.get("reward")) in REGISTERED_REWARDS:
        digests[f"reward {name}"] = compute_code_digest(REGISTERED_REWARDS[str(name)])
    return digests


def require_same_code(stored_digests: CodeDigests, digests: CodeDigests, path: object) -> bool:
    """Returns whether `digests` match those of the run at `path`.

    Raises:
        CoconutError: If they do not, outside of `allow_changed_code`.
    """
    changed_names = [x for x in digests if stored_digests.get(x) not in (None, digests[x])]
    for name in changed_names:
        message = f"The code of the {name} differs from the code that trained {path}."
        if not _allows_changed_code.get():
            raise CoconutError(
                f"{message}\nRestore that code, train in a new --workdir, or pass "
                "--allow_changed_code (in Python: with coconut_jax.allow_changed_code())."
            )
        log_message(f"{message} Using the new code, as requested.")
    return not changed_names

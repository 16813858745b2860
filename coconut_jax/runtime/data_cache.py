"""A disk cache for the slow steps of preparing a large data set: parsing and tokenizing.

An entry's key includes the package's source code and the versions of its libraries, so a change to
either invalidates all entries.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coconut_jax.runtime.environment import get_cache_home

MIN_EXAMPLE_COUNT = 10_000  # A smaller data set is prepared too quickly to be worth a copy.
MAX_CACHE_BYTES = 4 * 2**30
LIBRARIES = ("numpy", "pyarrow", "tokenizers")

Key = tuple[str | int, ...]  # A name, and then everything that the value depends on.


def read_entry(key: Key) -> Any:
    """Returns the value that is stored under `key`, or None if there is no readable one."""
    with contextlib.suppress(OSError, LookupError):
        return _open_cache().cache(_evaluate, ignore=["get_value"])(
            _append_code_digest(key), _raise_cache_miss
        )
    return None


def write_entry(key: Key, value: object) -> None:
    """Stores `value` under `key`, and evicts the oldest entries. An unwritable cache is skipped."""
    with contextlib.suppress(OSError):
        cache = _open_cache()
        cache.cache(_evaluate, ignore=["get_value"])(_append_code_digest(key), lambda: value)
        cache.reduce_size(bytes_limit=MAX_CACHE_BYTES)


def read_or_compute[T](key: Key, example_count: int, compute: Callable[[], T]) -> T:
    """Returns `compute()`, through the cache if `example_count` is at least `MIN_EXAMPLE_COUNT`."""
    if example_count < MIN_EXAMPLE_COUNT:
        return compute()
    if (value := read_entry(key)) is None:
        write_entry(key, value := compute())
    return value


def _open_cache() -> Any:
    import joblib  # noqa: PLC0415  Only training needs it.

    directory = get_cache_home() / "coconut-jax-data"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # The examples may be private.
    return joblib.Memory(str(directory), verbose=0)


def _evaluate(key: Key, get_value: Callable[[], object]) -> object:
    """The function that joblib memoizes. It is called only if `key` has no readable entry."""
    return get_value()


def _raise_cache_miss() -> None:
    raise LookupError


def _append_code_digest(key: Key) -> Key:
    return *key, _compute_code_digest()


@functools.cache
def _compute_code_digest() -> str:
    versions = sys.version, *map(importlib.metadata.version, LIBRARIES)
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()

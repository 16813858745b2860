"""A disk cache for the slow steps of preparing a large data set: parsing and tokenizing.

An entry's key includes the package's source code and the versions of its libraries, so a change to
either invalidates all entries. An entry is one file: a SHA-256 checksum, and then a pickle.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from coconut_jax.runtime.environment import get_cache_home

MIN_EXAMPLE_COUNT = 10_000  # A smaller data set is prepared too quickly to be worth a copy.
MAX_CACHE_BYTES = 4 * 2**30
LIBRARIES = ("numpy", "pyarrow", "tokenizers")
CHECKSUM_BYTES = hashlib.sha256().digest_size

Key = tuple[str | int, ...]  # A name, and then everything that the value depends on.


def read_entry(key: Key) -> Any:
    """Returns the value that is stored under `key`, or None if it is missing or corrupt."""
    with contextlib.suppress(OSError):
        path = _get_entry_path(key)
        with path.open("rb") as file:
            if file.read(CHECKSUM_BYTES) == _compute_checksum(file, path.name):
                os.utime(path)  # Eviction is by modification time.
                file.seek(CHECKSUM_BYTES)
                return pickle.load(file)
    return None


def write_entry(key: Key, value: object) -> None:
    """Stores `value` under `key`, and evicts the oldest entries. An unwritable cache is skipped."""
    with contextlib.suppress(OSError):
        path = _get_entry_path(key)
        # A temporary file has mode 600, and keeps it after the rename.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
            file.seek(CHECKSUM_BYTES)
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
            checksum = _compute_checksum(file, path.name)
            file.seek(0)
            file.write(checksum)
            file.close()
            Path(file.name).replace(path)
        _evict_entries(path.parent)


def read_or_compute[T](key: Key, example_count: int, compute: Callable[[], T]) -> T:
    """Returns `compute()`, through the cache if `example_count` is at least `MIN_EXAMPLE_COUNT`."""
    if example_count < MIN_EXAMPLE_COUNT:
        return compute()
    if (value := read_entry(key)) is None:
        write_entry(key, value := compute())
    return value


def _get_entry_path(key: Key) -> Path:
    """Returns the file of `key`, in a directory that only this user can access.

    Raises:
        OSError: If the directory cannot be created, or belongs to another user.
    """
    directory = get_cache_home() / "coconut-jax-data"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.stat().st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to another user.")
    directory.chmod(0o700)  # `mkdir` does not change the mode of an existing directory.
    return directory / hashlib.sha256(repr((*key, _compute_code_digest())).encode()).hexdigest()


def _compute_checksum(file: IO[bytes], name: str) -> bytes:
    """Returns the checksum of an entry's `name` and of the pickle in its `file`."""
    digest = hashlib.sha256(name.encode())
    file.seek(CHECKSUM_BYTES)
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.digest()


def _evict_entries(directory: Path) -> None:
    """Deletes the least recently used files, until the rest fit in `MAX_CACHE_BYTES`."""
    stats, total_bytes = {path: path.stat() for path in directory.rglob("*") if path.is_file()}, 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def _compute_code_digest() -> str:
    versions = sys.version, *map(importlib.metadata.version, LIBRARIES)
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()

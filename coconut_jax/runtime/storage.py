"""File operations that work both in a local directory and in a Google Cloud Storage bucket.

A bucket does not support appending, locking or renaming, but it replaces an object atomically.
"""

import contextlib
import json
import os
import pathlib
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import IO, Any

import filelock
import fsspec
from etils import epath
from etils.epath import backend, gpath

from coconut_jax.runtime.errors import CoconutError, summarize_error

PathLike = str | os.PathLike[str]

HEARTBEAT_SECONDS = 5.0  # How often a lease in a bucket is renewed.
BUCKET_CLIENT_MODULES = ("gcsfs", "aiohttp", "google.auth", "google.api_core")


class BucketPath(gpath.PosixGPath):
    """A gs:// path that uses gcsfs. etils would use TensorFlow if it is installed, as on Colab."""

    @property
    def _backend(self) -> backend.Backend:
        return backend.fsspec_backend


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve_path(path: PathLike) -> epath.Path:
    """Returns `path` as an absolute path, which Orbax requires, or as a gs:// path."""
    if not is_remote(path):
        return epath.Path(pathlib.Path(path).expanduser().resolve())
    if not os.fspath(path).startswith("gs://"):
        raise CoconutError(f"{path} is neither a directory nor a gs:// address.")
    # Other processes write to the bucket too, so a cached directory listing could be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return BucketPath(path)


def is_bucket_error(error: BaseException) -> bool:
    """Returns whether a bucket client library defines `error`. Most are not an `OSError`."""
    return type(error).__module__.startswith(BUCKET_CLIENT_MODULES)


@contextlib.contextmanager
def translate_network_errors() -> Iterator[None]:
    """Converts the errors of the bucket client libraries to `CoconutError`."""
    try:
        yield
    except Exception as error:
        if not is_bucket_error(error):
            raise
        raise CoconutError(
            f"The bucket cannot be reached ({summarize_error(error)}).\n"
            "Check the credentials and the network. Then run the same command to resume."
        ) from error


def list_names(directory: epath.Path) -> list[str]:
    """Returns the sorted names of the entries of `directory`, or [] if it does not exist."""
    names = sorted(path.name for path in directory.iterdir()) if directory.exists() else []
    # Some tools mark a directory in a bucket with an empty object. gcsfs then lists the directory
    # as one of its own entries.
    return [name for name in names if name != directory.name or (directory / name).exists()]


def encode_content(content: str | bytes) -> bytes:
    """Returns `content` as UTF-8. A lone surrogate, valid in JSON but not UTF-8, is escaped."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    """Writes `content` to `path` atomically, so that no reader sees a partially written file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path if is_remote(path) else path.with_name(f".{path.name}.draft")
    temporary_path.write_bytes(encode_content(content))
    if temporary_path != path:
        temporary_path.replace(path)


def write_json(path: epath.Path, record: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(record, indent=2) + "\n")


def copy_files(source: PathLike, target: PathLike) -> None:
    source_directory, target_directory = resolve_path(source), resolve_path(target)
    for name in list_names(source_directory):
        write_atomically(target_directory / name, (source_directory / name).read_bytes())


def copy_tree(source: epath.Path, target: epath.Path, link: bool = False) -> None:
    """Copies a file or a directory, if it exists.

    With `link`, it makes hard links where the file system has them. That is safe for files that
    are replaced, and never modified in place.
    """
    if source.is_dir():
        for name in list_names(source):
            copy_tree(source / name, target / name, link)
    elif source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        if link:
            with contextlib.suppress(OSError):
                return os.link(source, target)
        source.copy(target)


@contextlib.contextmanager
def open_local_copy(directory: epath.Path) -> Iterator[pathlib.Path]:
    """Yields a local path to the files of `directory`, downloading them if it is in a bucket."""
    if not is_remote(directory):
        yield pathlib.Path(directory)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_files(directory, temporary_directory)
        yield pathlib.Path(temporary_directory)


class AppendOnlyFile:
    """A file that starts with `initial_content` and is then only appended to.

    For a path in a bucket, `write` appends to a local temporary file, and `sync` uploads it.
    """

    def __init__(self, path: epath.Path, initial_content: bytes = b"") -> None:
        write_atomically(path, initial_content)
        self._path = path
        if is_remote(path):
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
            self.write(initial_content)
        else:
            self._file = pathlib.Path(path).open("ab")  # noqa: SIM115

    def write(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()

    def sync(self) -> None:
        if is_remote(self._path):
            self._file.seek(0)
            write_atomically(self._path, self._file.read())
        else:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.sync()


def lock_directory(directory: epath.Path) -> contextlib.AbstractContextManager[Any]:
    """Returns an exclusive lock on `directory`. Raises `CoconutError` if another process has it.

    The lock does not outlive this process, even if the process is killed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if is_remote(directory):
        return _hold_lease(directory / ".lock")
    try:
        return filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise _make_locked_error(directory) from error


@contextlib.contextmanager
def _hold_lease(path: epath.Path) -> Iterator[None]:
    """Holds a lock in a bucket, by writing a new token to `path` every `HEARTBEAT_SECONDS`.

    A file whose token stops changing was left by a killed process, and can be taken over.
    """

    def renew_lease() -> str:
        path.write_text(token := uuid.uuid4().hex)
        return token

    def stays_unchanged(token: str, heartbeats: float) -> bool:
        time.sleep(heartbeats * HEARTBEAT_SECONDS)
        return not path.exists() or path.read_text() == token

    if path.exists() and not stays_unchanged(path.read_text(), heartbeats=4):
        raise _make_locked_error(path.parent)
    # If two processes start at the same time, the one that writes last gets the lease.
    if not stays_unchanged(renew_lease(), heartbeats=0.5):
        raise _make_locked_error(path.parent)
    released = threading.Event()

    def renew_until_released() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            # After an error, the next heartbeat retries.
            with contextlib.suppress(OSError, CoconutError), translate_network_errors():
                renew_lease()

    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        path.unlink(missing_ok=True)


def _make_locked_error(directory: epath.Path) -> CoconutError:
    return CoconutError(f"Another process is working in {directory}.")

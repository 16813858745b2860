"""Writes a command's output files without overwriting any file of the user."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from etils import epath

from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError, summarize_error

# This file maps the name of each file that a command wrote in a directory to its content digests.
MANIFEST_NAME = ".coconut-jax.json"


def require_new_file(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise CoconutError(f"{path} exists. Remove it, or choose another --output.")


def write_new_file(path: Path, content: str | bytes) -> None:
    require_new_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(storage.encode_content(content))


class OutputDirectory:
    """A directory in which a command may overwrite only its own, unmodified, earlier output.

    Args:
        path: The path of the directory.
        names: The names of the files that this call of the command may write, relative to `path`.
        flag: The name of the flag that sets `path`, for error messages.
        pattern: A regular expression of the names that the command writes under any flags. It
            separates its earlier output from that of another command in the same directory.
    """

    def __init__(self, path: epath.Path, names: Collection[str], flag: str, pattern: str) -> None:
        self.path, self._names, self._flag, self._pattern = path, names, flag, pattern

    def require_replaceable(self, unlisted: Collection[str] = ()) -> None:
        """Raises `CoconutError` if `write` would fail or would overwrite a file of the user.

        Call it before slow work. If the directory has no manifest, the files named in `unlisted`
        count as the command's own output, and are added to a new manifest.
        """
        if self.path.exists() and not self.path.is_dir():
            raise CoconutError(f"--{self._flag} should be a directory, but {self.path} is a file.")
        manifest, has_manifest = self._read_manifest(), (self.path / MANIFEST_NAME).exists()
        for name, digest in self._hash_existing_files(self._names).items():
            if name in unlisted and not has_manifest:
                manifest[name] = [digest]
            if digest not in manifest.get(name, ()):
                raise CoconutError(
                    f"{self.path / name} was not written by this command, or has been changed "
                    f"since. Move it away, or choose another --{self._flag}."
                )
        try:
            storage.write_json(self.path / MANIFEST_NAME, manifest)
        except OSError as error:
            raise CoconutError(
                f"Cannot write in {self.path} ({summarize_error(error)}). "
                f"Choose another --{self._flag}."
            ) from error

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Writes `files`, a map from name to content, and deletes any other earlier output.

        An earlier output that the user has changed is kept.
        """
        self.require_replaceable()
        manifest = self._read_manifest()
        digests = self._hash_existing_files(
            [name for name in manifest if re.fullmatch(self._pattern, name)]
        )
        stale_names = [name for name in digests.keys() - files if digests[name] in manifest[name]]
        contents = {name: storage.encode_content(content) for name, content in files.items()}
        # The manifest is written first, with both the old and the new digests. If the process is
        # killed in between, every file still matches the manifest.
        for name, content in contents.items():
            manifest[name] = [_compute_digest(content), digests.get(name, "")]
        storage.write_json(self.path / MANIFEST_NAME, manifest)
        for name, content in contents.items():
            storage.write_atomically(self.path / name, content)
        for name in stale_names:
            (self.path / name).unlink()
            del manifest[name]  # A later file of that name is the user's, even with that content.
        storage.write_json(self.path / MANIFEST_NAME, manifest)

    def _hash_existing_files(self, names: Collection[str]) -> dict[str, str]:
        """Returns the digest of each of the files `names` that exists."""
        paths = {name: self.path / name for name in names}
        return {
            name: _compute_digest(path.read_bytes())
            for name, path in paths.items()
            if path.exists()
        }

    def _read_manifest(self) -> dict[str, list[str]]:
        """Returns the recorded digests by file name, or {} if there is no valid manifest."""
        try:
            return dict(json.loads((self.path / MANIFEST_NAME).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

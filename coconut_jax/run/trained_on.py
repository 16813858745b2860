"""The hashes of a run's training questions, which exclude those questions from every score."""

import dataclasses
import io
import zipfile
from collections.abc import Sequence

import numpy as np

from coconut_jax.data.example import Example, Hashes, find_shared_questions, hash_questions

HASHES_FILE_NAME = "trained_on.npz"  # In the directory of an exported model.


@dataclasses.dataclass(frozen=True)
class TrainingHashes:
    hashes: Hashes  # They include those of the runs that this one started from.
    complete: bool  # False if some are unknown, as those of an imported checkpoint are.

    def add_hashes(self, hashes: Hashes) -> "TrainingHashes":
        # With `return_counts`, NumPy sorts. Without, it builds a hash table, which is far slower.
        union, _ = np.unique(np.concatenate([hashes, self.hashes]), return_counts=True)
        return TrainingHashes(union, self.complete)

    def filter_unseen(self, examples: Sequence[Example]) -> list[Example]:
        seen = find_shared_questions(hash_questions(examples), self.hashes)
        return [example for example, is_seen in zip(examples, seen, strict=True) if not is_seen]

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, hashes=self.hashes, complete=self.complete)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "TrainingHashes | None":
        """Returns None if `content` is damaged."""
        try:
            stored = np.load(io.BytesIO(content))
            return cls(stored["hashes"], bool(stored["complete"]))
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None


NO_HASHES = TrainingHashes(np.zeros(0, np.uint64), complete=True)
UNKNOWN_HASHES = dataclasses.replace(NO_HASHES, complete=False)

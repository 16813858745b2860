"""`Example`, the record that every dataset consists of, and functions that hash examples."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt64

from coconut_jax.runtime.errors import CoconutError, look_up

SPLITS = ("train", "validation", "test")

UNKNOWN_EXTRA_FIELDS = "null"  # The `extra_fields_json` of an example that was stored without them.

Hashes = UInt64[np.ndarray, " question"]


@dataclasses.dataclass(frozen=True)
class Graph:
    """The graph of a ProsQA question, with the field names of the Coconut authors' files.

    Each edge is a (parent, child) pair of indices into `idx_to_symbol`.
    """

    idx_to_symbol: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]
    root: int
    target: int
    neg_target: int

    def get_named_edges(self) -> frozenset[tuple[str, str]]:
        """Returns the edges as (parent name, child name) pairs."""
        return frozenset((self.idx_to_symbol[a], self.idx_to_symbol[b]) for a, b in self.edges)


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """A question, the reasoning steps that lead to its answer, and the answer."""

    question: str
    steps: tuple[str, ...]
    answer: str
    graph: Graph | None = None
    # Where the example was read from, such as a file and line. Error messages start with it.
    origin: str = dataclasses.field(default="The example", compare=False)
    # The record's unused fields, such as an id. A JSON string takes a fraction of the memory of a
    # dictionary.
    extra_fields_json: str = dataclasses.field(default="", compare=False)

    @property
    def key(self) -> str:
        """The question, normalized so that differences in case and whitespace are ignored."""
        text = self.question.casefold()
        # The only printable whitespace is the space. This check is faster than `str.split`.
        has_single_spaces = text.isprintable() and "  " not in text
        return text.strip() if has_single_spaces else " ".join(text.split())

    def to_record(self) -> dict[str, Any]:
        """Returns the example as a dictionary in the JSON schema of the Coconut authors' files."""
        record = {"question": self.question, "steps": self.steps, "answer": self.answer}
        return record | (vars(self.graph) if self.graph else {})

    def get_extra_fields(self, taken: Collection[str] = ()) -> dict[str, Any]:
        """Returns the extra fields. A field name that is in `taken` gets the prefix "source_"."""
        if self.extra_fields_json == UNKNOWN_EXTRA_FIELDS:
            raise CoconutError(
                "The run did not store the extra fields, and its data are now read differently. "
                "Pass the data flags that give the same questions, steps and answers."
            )
        fields = json.loads(self.extra_fields_json or "{}")
        return {f"source_{name}" if name in taken else name: fields[name] for name in fields}


Splits = dict[str, list[Example]]


def compute_fingerprint(examples: Iterable[Example]) -> str:
    """Returns a digest of the question, steps and answer of all `examples`, in order."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([example.question, example.steps, example.answer]).encode())
    return digest.hexdigest()[:16]


def compute_metadata_fingerprint(examples: Iterable[Example]) -> str:
    """Returns a digest of what `compute_fingerprint` omits: the graphs and the extra fields."""
    digest = hashlib.sha256()
    for example in examples:
        metadata = example.graph and vars(example.graph), example.get_extra_fields()
        digest.update(json.dumps(metadata, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def hash_questions(examples: Iterable[Example]) -> Hashes:
    """Returns the first 64 bits of the SHA-256 digest of each example's `key`."""
    digests = bytearray()
    for example in examples:
        digests += hashlib.sha256(example.key.encode()).digest()[:8]
    return np.frombuffer(digests, ">u8").astype(np.uint64)


def find_shared_questions(hashes: Hashes, other_hashes: Hashes) -> Bool[np.ndarray, " question"]:
    """Returns whether each of `hashes` occurs in `other_hashes`. `np.isin` is 20 times slower."""
    ordered = np.sort(other_hashes)
    return ordered.searchsorted(hashes, "left") < ordered.searchsorted(hashes, "right")


def count_shared_questions(hashes: Hashes, other_hashes: Hashes) -> int:
    """Returns how many elements of `hashes` also occur in `other_hashes`."""
    return int(find_shared_questions(hashes, other_hashes).sum())


def require_split(name: str) -> None:
    """Raises `CoconutError` unless `name` is one of `SPLITS`."""
    look_up("split", name, dict.fromkeys(SPLITS))

"""In-memory datasets: lists of dictionaries, or Hugging Face datasets."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from coconut_jax.data.example import SPLITS
from coconut_jax.data.readers.directories import SPLIT_WORDS
from coconut_jax.data.readers.nesting import Records
from coconut_jax.runtime.errors import CoconutError

IN_MEMORY_NAME = "in-memory"

Rows = Iterable[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class InMemory:
    """Records with the same fields as those of a data file, either unsplit or by split."""

    parts: Mapping[str, Rows]  # The only key is "all", or the keys are split names.
    name: str = IN_MEMORY_NAME

    def __str__(self) -> str:
        return self.name

    def iterate_records(self, part: str) -> Records:
        """Yields (origin, record) for each row of `part`, which is "all" or a split name."""
        for number, row in enumerate(self.parts[part], 1):
            location = self.name if part == "all" else f"{self.name}, {part}"
            yield f"{location}, example {number}", _to_builtin(row)


def _to_builtin(value: Any) -> Any:
    """Converts mappings, tuples and NumPy arrays in `value` to the types of decoded JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(name): _to_builtin(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    return _to_builtin(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


Dataset = str | InMemory  # A string is a dataset name or a path.
# The types that the public API accepts as a dataset.
AnyDataset = str | Path | InMemory | Rows | Mapping[str, Rows]


def to_dataset(dataset: AnyDataset, name: str = IN_MEMORY_NAME) -> Dataset:
    """Normalizes a user's `dataset` argument to a string or to an `InMemory` called `name`."""
    if isinstance(dataset, InMemory):
        return dataset
    if isinstance(dataset, str | os.PathLike):
        return os.fspath(dataset)
    if not isinstance(dataset, Mapping):
        return InMemory({"all": _to_reusable_rows(dataset)}, name)
    parts = {
        SPLIT_WORDS.get(str(key).lower(), ""): _to_reusable_rows(rows)
        for key, rows in dataset.items()
    }
    if "" in parts or len(parts) < len(dataset) or not parts:
        raise CoconutError(
            f"A dictionary of examples should have one entry for each of {', '.join(SPLITS)}, or "
            f"for some of them. Its keys are: {', '.join(map(repr, dataset)) or 'none'}."
        )
    return InMemory(parts, name)


def _to_reusable_rows(rows: Any) -> Rows:
    """Validates and returns `rows`. An iterator becomes a list, because every run reads it."""
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise CoconutError(f"Examples should be a list of dictionaries, not {repr(rows)[:40]}.")
    return list(rows) if isinstance(rows, Iterator) else rows

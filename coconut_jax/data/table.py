"""Examples in Arrow columns, which are stored and loaded without a Python object for each."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np
import pyarrow as pa

from coconut_jax.data.example import Example
from coconut_jax.data.readers.fields import GRAPH_FIELDS
from coconut_jax.data.readers.records import parse_graph
from coconut_jax.runtime.garbage_collection import pause_garbage_collection

SCHEMA = pa.schema(
    {
        "question": pa.large_string(),
        "steps": pa.large_list(pa.large_string()),
        "answer": pa.large_string(),
        "graph": pa.large_string(),  # JSON, or null.
        "origin": pa.large_binary(),  # A path need not be valid UTF-8.
        "extra_fields_json": pa.large_string(),
    }
)
ITERATION_CHUNK_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class ExampleTable(Sequence[Example]):
    """A sequence that creates each `Example` when it is accessed. `columns` has `SCHEMA`."""

    columns: pa.Table

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> "ExampleTable":
        if isinstance(examples, ExampleTable):
            return examples
        columns = {
            "question": [example.question for example in examples],
            "steps": [example.steps for example in examples],
            "answer": [example.answer for example in examples],
            "graph": [example.graph and json.dumps(vars(example.graph)) for example in examples],
            "origin": [os.fsencode(example.origin) for example in examples],
            "extra_fields_json": [example.extra_fields_json for example in examples],
        }
        return cls(pa.table(columns, SCHEMA))

    def __len__(self) -> int:
        return len(self.columns)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return _create_examples(self.columns[index])
        return _create_examples(self.columns.slice(range(len(self))[index], 1))[0]

    def __iter__(self) -> Iterator[Example]:
        for start in range(0, len(self), ITERATION_CHUNK_SIZE):
            yield from self[start : start + ITERATION_CHUNK_SIZE]


def count_steps(examples: Sequence[Example]) -> list[int]:
    """Returns the number of reasoning steps in each of `examples`."""
    if isinstance(examples, ExampleTable):
        chunks = examples.columns["steps"].chunks
        return [count for chunk in chunks for count in np.diff(chunk.offsets).tolist()]
    return [len(example.steps) for example in examples]


@pause_garbage_collection()
def _create_examples(columns: pa.Table) -> list[Example]:
    return [
        Example(
            question,
            tuple(steps),
            answer,
            graph and parse_graph(map(json.loads(graph).get, GRAPH_FIELDS)),
            os.fsdecode(origin),
            extra_fields_json,
        )
        for question, steps, answer, graph, origin, extra_fields_json in zip(
            *columns.to_pydict().values(), strict=True
        )
    ]

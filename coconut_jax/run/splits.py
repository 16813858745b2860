"""The formats in which a run stores its examples, independently of the readers of users' files.

The held-out splits are JSON, for people to read. The training split is large, so it is Parquet.
"""

import json
import os
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from coconut_jax.data.example import UNKNOWN_EXTRA_FIELDS, Example
from coconut_jax.data.readers.fields import GRAPH_FIELDS
from coconut_jax.data.readers.records import parse_graph
from coconut_jax.data.table import SCHEMA, ExampleTable

TRAINING_COLUMNS = ("question", "steps", "answer", "graph")
EXTRA_FIELDS_COLUMN = "extra_fields_json"


def encode_held_out_split(examples: Sequence[Example]) -> str:
    def encode_example(example: Example) -> str:
        others = {"others": example.get_extra_fields()} if example.extra_fields_json else {}
        return json.dumps(example.to_record() | others, ensure_ascii=False)

    return "[\n" + ",\n".join(map(encode_example, examples)) + "\n]\n"


def decode_held_out_split(content: bytes, path: object) -> list[Example]:
    """The inverse of `encode_held_out_split`. `path` becomes part of each example's origin."""
    return [
        Example(
            record["question"],
            tuple(record["steps"]),
            record["answer"],
            parse_graph(record[name] for name in GRAPH_FIELDS) if "edges" in record else None,
            origin=f"{path}, example {number}",
            extra_fields_json=json.dumps(record["others"]) if "others" in record else "",
        )
        for number, record in enumerate(json.loads(content), 1)
    ]


def encode_training_split(
    examples: Sequence[Example], source_digest: str | None, has_extra_fields: bool
) -> bytes:
    """Returns a Parquet file of `examples`, with `source_digest` in its metadata."""
    names = [*TRAINING_COLUMNS, *([EXTRA_FIELDS_COLUMN] if has_extra_fields else [])]
    columns = ExampleTable.from_examples(examples).columns.select(names)
    columns = columns.replace_schema_metadata({"source_digest": source_digest or ""})
    sink = pa.BufferOutputStream()
    pq.write_table(columns, sink, compression="zstd")
    return bytes(sink.getvalue())


def decode_training_split(content: bytes, path: object) -> list[Example]:
    """The inverse of `encode_training_split`. `path` becomes part of each example's origin."""
    stored = pq.ParquetFile(pa.BufferReader(content)).read()
    origins = [os.fsencode(f"{path}, example {index + 1}") for index in range(len(stored))]
    defaults = {"origin": origins, EXTRA_FIELDS_COLUMN: [UNKNOWN_EXTRA_FIELDS] * len(stored)}
    columns = defaults | dict(zip(stored.column_names, stored.columns, strict=True))
    return list(ExampleTable(pa.table(columns, SCHEMA)))


def decode_source_digest(content: bytes) -> str:
    """Returns the digest that `encode_training_split` stored, or "" if it had none."""
    return str(pq.read_schema(pa.BufferReader(content)).metadata[b"source_digest"].decode())

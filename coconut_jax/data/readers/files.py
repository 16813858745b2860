"""Reads examples from a data file, and writes examples in any of the supported formats."""

import csv
import functools
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from coconut_jax.data.example import Example
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.fields import ANNOTATION, METADATA, is_reserved_name
from coconut_jax.data.readers.formats import READERS
from coconut_jax.data.readers.records import ParsedRecords
from coconut_jax.data.readers.refusals import read_records
from coconut_jax.data.readers.tables import escape_cell
from coconut_jax.data.readers.texts import split_reasoning
from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.runtime.outputs import write_new_file

Rows = list[dict[str, Any]]

_to_json = functools.partial(json.dumps, ensure_ascii=False)


def read_file(path: Path, options: DataOptions) -> ParsedRecords:
    """Returns the examples in the file at `path`, with the fields that they were read from."""
    if (read := READERS.get(path.suffix.lower())) is None:
        raise CoconutError(f"{path} should end in one of {', '.join(READERS)}.")
    return read_records(path, read(path, options), options)


def read_examples(path: Path, options: DataOptions | None = None) -> list[Example]:
    return read_file(path, options or DataOptions()).examples


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in WRITERS:
        raise CoconutError(f"--output should end in one of {', '.join(WRITERS)}.")


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    """Writes `examples` to a new file, in the format that the extension of `path` names."""
    require_writable(path)
    write_new_file(path, WRITERS[path.suffix.lower()](list(map(_to_row, examples))))


def _to_row(example: Example) -> dict[str, Any]:
    """Returns `example` as a row. An extra field that could be misread gets a prefix."""
    row = example.to_record()
    for name, value in example.get_extra_fields().items():
        is_short, is_word = len(str(value)) <= len(example.question), " " not in str(value)
        is_label = is_short and is_word and not (isinstance(value, list) or is_reserved_name(name))
        is_unambiguous = is_label or (ANNOTATION.fullmatch(name) and (is_short or is_word))
        row[name if is_unambiguous or METADATA.fullmatch(name) else f"source.{name}"] = value
    return row


def _serialize_table(rows: Rows, delimiter: str = ",") -> str:
    columns, text = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    for cells in (columns, *([row.get(name, "") for name in columns] for row in rows)):
        writer.writerow(escape_cell(x) if isinstance(x, str) else _to_json(x) for x in cells)
    return text.getvalue()


def _serialize_text(rows: Rows) -> str:
    """Serializes `rows` as `question||steps #### answer` lines, if that loses no information."""
    lines = []
    for number, row in enumerate(rows, 1):
        reasoning = " ".join(row["steps"])
        line = f"{row['question']}||{reasoning} #### {row['answer']}"
        steps = tuple(filter(None, map(str.strip, split_reasoning(reasoning))))
        if "\n" in line or (line.count("||"), line.count("####"), steps) != (1, 1, row["steps"]):
            raise CoconutError(f"Example {number} cannot be stored as a .txt line. Use .jsonl.")
        lines.append(line + "\n")
    return "".join(lines)


def _serialize_parquet(rows: Rows) -> bytes:
    import pyarrow.parquet  # noqa: PLC0415  Only Parquet files need pyarrow.

    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = pyarrow.array([row.get(name) for row in rows])
            pyarrow.parquet.write_table(pyarrow.table({name: columns[name][:0]}), io.BytesIO())
        except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
            raise CoconutError(
                f"Parquet cannot store {name!r}: {summarize_error(error)}"
            ) from error
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO())
    return content.getvalue()


WRITERS: dict[str, Callable[[Rows], str | bytes]] = {
    ".json": lambda rows: "[\n" + ",\n".join(map(_to_json, rows)) + "\n]\n",
    **dict.fromkeys((".jsonl", ".ndjson"), lambda rows: "\n".join([*map(_to_json, rows), ""])),
    ".csv": _serialize_table,
    ".tsv": functools.partial(_serialize_table, delimiter="\t"),
    ".txt": _serialize_text,
    ".parquet": _serialize_parquet,
}

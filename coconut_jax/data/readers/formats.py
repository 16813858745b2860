"""One reader for each file format. A reader yields (origin, record) pairs."""

import collections
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers import tables
from coconut_jax.data.readers.fields import has_role
from coconut_jax.data.readers.nesting import Records, unwrap_document
from coconut_jax.data.readers.texts import FloatWithText, split_reasoning
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, summarize_error

MAX_BYTES = 2 * 2**30

LINE = "question||steps #### answer"
VALUE_START = re.compile(r"[^\s\ufeff]")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a decoded JSON object from `pairs`, and rejects duplicate keys."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((duplicate, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {duplicate!r} appears twice in one object")
    return fields


DECODER = json.JSONDecoder(parse_float=FloatWithText, object_pairs_hook=_build_object)


def read_json(path: Path, options: DataOptions) -> Records:
    """Yields the records of a JSON or JSON Lines file, which has one or more top-level values."""
    text = _read_utf8(path)
    start, end, line, example_count = 0, 0, 1, 0
    while match := VALUE_START.search(text, end):
        line += text.count("\n", start, match.start())
        is_first, start = end == 0, match.start()
        value, end = _decode_json_value(path, text, start, line)
        if is_first and isinstance(value, dict) and not VALUE_START.search(text, end):
            value = unwrap_document(value, options) or value
        if not isinstance(value, list):
            yield f"{path}, line {line}", value
            continue
        value.reverse()
        while value:  # Releases each record, so that a large file is not in memory twice.
            yield f"{path}, example {(example_count := example_count + 1)}", value.pop()


def _decode_json_value(path: Path, text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        error_index = min(error.pos, len(text.rstrip()))
        raise CoconutError(
            f"{path} is not valid JSON at line {text.count(chr(10), 0, error_index) + 1}, near "
            f"{text[max(0, error_index - 12) : error_index + 12]!r}: {error.msg}.\n"
            "It should have no comments or trailing commas, and should not be truncated."
        ) from error
    except (ValueError, RecursionError) as error:
        raise CoconutError(f"{path}, from line {line}: {error}.") from error


def read_text(path: Path, options: DataOptions) -> Records:
    """Yields the records of `question||steps #### answer` lines, the format of Deng et al."""
    text = _read_utf8(path)
    if re.match(r'\s*\[?\s*\{\s*"', text):
        raise CoconutError(f"{path} holds JSON. Rename it to end in .jsonl or .json.")
    lines = text.split("\n")
    if not re.search(r"\|\||####|.{200}", lines[0]) and (title := lines[0].strip()):
        log_message(f"{path}: {title[:60]!r} is skipped as a title.")
        lines[0] = ""
    for line_number, line in enumerate(lines, 1):
        origin, (question, _, rest) = f"{path}, line {line_number}", line.partition("||")
        if (line.count("||"), rest.count("####")) == (1, 1):
            steps, answer = rest.split("####")
            yield origin, {"question": question, "steps": split_reasoning(steps), "answer": answer}
        elif line.strip():
            raise CoconutError(f"{origin}: should have one each of || and ####, as in {LINE!r}.")


def read_table(path: Path, options: DataOptions) -> Records:
    return tables.parse_table(path, _read_utf8(path), options)


def read_parquet(path: Path, options: DataOptions) -> Records:
    import pyarrow.parquet  # noqa: PLC0415  Only Parquet files need pyarrow.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise CoconutError(f"{path}: the column {duplicates[0]!r} appears twice.")
            # Binary columns (images, audio) are skipped. Timestamps are read as integers, because
            # Python's datetime cannot represent every year.
            schema, row_number, byte_count = pyarrow.schema([]), 0, 0
            for field in file.schema_arrow:
                if pyarrow.types.is_timestamp(field.type):
                    schema = schema.append(field.with_type(pyarrow.int64()))
                elif has_role(field.name) or "binary" not in str(field.type):
                    schema = schema.append(field)
            for batch in file.iter_batches(1024, columns=schema.names):
                _check_byte_count(path, byte_count := byte_count + batch.nbytes)
                for row in batch.cast(schema).to_pylist():
                    row_number += 1
                    if any(value not in (None, "", []) for value in row.values()):
                        yield f"{path}, row {row_number}", row
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise CoconutError(f"{path} is not valid Parquet ({summarize_error(error)}).") from error


READERS: dict[str, Callable[[Path, DataOptions], Records]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_table),
    ".txt": read_text,
    ".parquet": read_parquet,
}


def _read_utf8(path: Path) -> str:
    """Returns the contents of the UTF-8 file at `path`, without byte-order marks."""
    _check_byte_count(path, path.stat().st_size)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CoconutError(f"{path}, line {line}: is not UTF-8. Save it as UTF-8.") from error
    # Concatenated files have a byte-order mark at the start of each part.
    return text.replace("\n\ufeff", "\n")


def _check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise CoconutError(f"{path} exceeds the limit of {MAX_BYTES >> 30} GiB.")

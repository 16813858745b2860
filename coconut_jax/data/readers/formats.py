"""One reader for each file format. A reader yields (origin, record) pairs.

The origin, such as a file name and line number, is used in error messages.
"""

import collections
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers import tables
from coconut_jax.data.readers.directories import SPLIT_WORDS
from coconut_jax.data.readers.fields import (
    PRONTOQA_QUESTION,
    has_question_and_answer,
    has_role,
    normalize_name,
)
from coconut_jax.data.readers.nesting import MAX_DEPTH, split_questions
from coconut_jax.data.readers.records import Records
from coconut_jax.data.readers.texts import FieldValueError, FloatWithText, split_reasoning
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, summarize_error

MAX_EXAMPLES = 5_000_000
MAX_BYTES = 2 * 2**30

# Returns whether the field names include a question and an answer.
FieldNamesPredicate = Callable[[tuple[str, ...]], bool]
TITLE = re.compile(r"\s*(?:(?!\|\||####).){1,200}\n")  # A first line without "||" or "####".
VALUE_SEPARATOR = re.compile(r"[\s\ufeff]*")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a decoded JSON object from `pairs`, and rejects duplicate keys."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((duplicate, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {duplicate!r} appears twice in one object")
    return fields


DECODER = json.JSONDecoder(parse_float=FloatWithText, object_pairs_hook=_build_object)


def read_json(path: Path, options: DataOptions) -> Records:
    """Yields the records of a JSON or JSON Lines file.

    The file has one or more top-level values. Each is a record, or an array or object of records.
    """
    text = _read_utf8(path)
    if not re.match(r"\s*(\[|\{\s*\n)", text):  # JSON Lines: each line is one value.
        _check_line_count(path, text)
    are_example_fields = functools.cache(lambda names: has_question_and_answer(names, options))
    unwrapped_count, has_examples_on_lines = 0, False
    for line, value, is_only_value in _iterate_json_values(path, text):
        records = None
        if is_only_value and isinstance(value, dict) and are_example_fields(tuple(value)):
            records = _transpose_columns(value)
        elif not (has_examples_on_lines and isinstance(value, dict)):
            records = _unwrap_records(path, value, are_example_fields)
        if records is None:
            has_examples_on_lines = True
            yield f"{path}, line {line}", value
        else:
            _check_example_count(path, unwrapped_count + len(records))
            for i in range(len(records)):
                # Drops the reference, so that a large file is not in memory twice.
                record, records[i] = records[i], None
                yield f"{path}, example {unwrapped_count + i + 1}", record
            unwrapped_count += len(records)


def _iterate_json_values(path: Path, text: str) -> Iterator[tuple[int, Any, bool]]:
    """Yields (start line, value, whether it is the only value) for each top-level JSON value."""
    first_start = _find_next_value(text, 0)
    previous_start, start, line = 0, first_start, 1
    while start < len(text):
        line += text.count("\n", previous_start, start)
        value, end = _decode_json_value(path, text, start, line)
        previous_start, start = start, _find_next_value(text, end)
        yield line, value, previous_start == first_start and start == len(text)


def _find_next_value(text: str, start: int) -> int:
    return VALUE_SEPARATOR.match(text, start).end()  # type: ignore[union-attr]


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
    except RecursionError as error:
        raise CoconutError(
            f"{path}, from line {line}: it is nested too deeply. The limit is {MAX_DEPTH} levels."
        ) from error
    except ValueError as error:
        raise CoconutError(f"{path}, from line {line}: {error}.") from error


def _unwrap_records(
    path: Path, value: Any, are_example_fields: FieldNamesPredicate, depth: int = 0
) -> list[Any] | None:
    """Returns the records that `value` contains, or None if it is not a container of records.

    A container is an array, a wrapper such as {"data": [...]}, or an object of records keyed by id.
    """
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or not value or depth > MAX_DEPTH:
        return None
    if are_example_fields(tuple(value)) or any(has_role(name, "passage") for name in value):
        return _transpose_columns(value) if depth and are_example_fields(tuple(value)) else None
    if _is_pandas_split_table(value.get("columns"), value.get("data")):
        return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    has_split_keys = any(normalize_name(key) in SPLIT_WORDS for key in value)
    has_id_keys = len(value) > 1 and PRONTOQA_QUESTION not in value and not has_split_keys
    if has_id_keys and all(
        _is_example(path, item, are_example_fields) for item in list(value.values())[:2]
    ):
        return [{"key": k} | item if isinstance(item, dict) else item for k, item in value.items()]
    records_by_key = {}
    for key, child in value.items():
        records = _unwrap_records(path, child, are_example_fields, depth + 1)
        if records and _is_example(path, records[0], are_example_fields):
            records_by_key[key] = records
    if len(records_by_key) > 1:
        raise CoconutError(
            f"{path} holds examples under both "
            f"{' and '.join(map(repr, list(records_by_key)[:2]))}.\n"
            f"Save each as a separate file{', and pass their directory' if has_split_keys else ''}."
        )
    return next(iter(records_by_key.values()), None)


def _is_pandas_split_table(columns: Any, rows: Any) -> bool:
    """Returns whether `columns` and `rows` are a table as pandas writes it with orient="split"."""
    has_column_names = isinstance(columns, list) and all(isinstance(name, str) for name in columns)
    return (
        has_column_names and isinstance(rows, list) and all(isinstance(row, list) for row in rows)
    )


def _transpose_columns(columns: dict[str, Any]) -> list[Any] | None:
    """Transposes column-oriented data, as pandas writes it, into records.

    Returns None unless all `columns` are lists of equal length, or objects with the same numeric
    keys.
    """
    first_column = next(iter(columns.values()))
    if all(
        isinstance(column, dict) and column.keys() == first_column.keys()
        for column in columns.values()
    ):
        has_numeric_keys = all(key.isdigit() for key in first_column)
        return (
            [{name: columns[name][key] for name in columns} for key in first_column]
            if has_numeric_keys
            else None
        )
    if all(
        isinstance(column, list) and len(column) == len(first_column) for column in columns.values()
    ):
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return None


def _is_example(path: Path, record: Any, are_example_fields: FieldNamesPredicate) -> bool:
    try:
        return isinstance(record, dict) and are_example_fields(tuple(next(split_questions(record))))
    except (CoconutError, FieldValueError) as error:
        raise CoconutError(f"{path}: {error}") from error


def read_text(path: Path, options: DataOptions) -> Records:
    """Yields the records of `question||steps #### answer` lines, the format of Deng et al."""
    text = _read_utf8(path)
    _check_line_count(path, text)
    if re.match(r'\s*\[?\s*\{\s*"', text):
        raise CoconutError(f"{path} holds JSON. Rename it to end in .jsonl or .json.")
    title = TITLE.match(text)
    if title and title[0].strip():
        log_message(f"{path}: {title[0].strip()[:60]!r} is skipped as a title.")
    skipped_line_count = title[0].count("\n") if title else 0
    for line_number, line in enumerate(text.split("\n"), 1):
        if line_number <= skipped_line_count or not line.strip():
            continue
        question, _, rest = line.partition("||")
        reasoning, _, answer = rest.partition("####")
        for separator, count in ("||", line.count("||")), ("####", rest.count("####")):
            if count != 1:
                raise CoconutError(
                    f"{path}, line {line_number}: has {count} occurrence(s) of {separator!r}. "
                    "A line should be: question||steps #### answer"
                )
        record = {"question": question, "steps": split_reasoning(reasoning), "answer": answer}
        yield f"{path}, line {line_number}", record


def read_table(path: Path, options: DataOptions) -> Records:
    table = tables.DelimitedFile.detect_format(path, _read_utf8(path), options)
    if table.text.count("\n") > MAX_EXAMPLES:
        _check_example_count(path, sum(1 for _ in table.iterate_records()))
    return table.iterate_records()


def read_parquet(path: Path, options: DataOptions) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # noqa: PLC0415  Only Parquet files need pyarrow.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            metadata, names = file.metadata, file.schema_arrow.names
            _check_example_count(path, metadata.num_rows)
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise CoconutError(f"{path}: the column {duplicates[0]!r} appears twice.")
            # Binary columns (images, audio) are skipped. Timestamps are read as integers, because
            # Python's datetime cannot represent every year.
            columns = [
                (
                    field.name,
                    pyarrow.int64() if pyarrow.types.is_timestamp(field.type) else field.type,
                )
                for field in file.schema_arrow
                if has_role(field.name) or "binary" not in str(field.type)
            ]
            schema, row_number, byte_count = pyarrow.schema(columns), 0, 0
            for batch in file.iter_batches(1024, columns=schema.names):
                _check_byte_count(path, byte_count := byte_count + batch.nbytes)
                for row in batch.cast(schema).to_pylist():
                    row_number += 1
                    if any(value not in (None, "", []) for value in row.values()):
                        yield f"{path}, row {row_number}", row
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise CoconutError(
            f"{path} is not a valid Parquet file ({summarize_error(error)})."
        ) from error


READERS: dict[str, Callable[[Path, DataOptions], Records]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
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
        raise CoconutError(
            f'{path}, line {line}: is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error
    if not text or text.isspace():
        raise CoconutError(f"{path} is empty: it should hold at least one example.")
    # Concatenated files have a byte-order mark at the start of each part.
    return text.replace("\n\ufeff", "\n")


def _check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise CoconutError(
            f"{path} has {byte_count / 2**30:.2f} GiB. The limit is {MAX_BYTES >> 30} GiB."
        )


def _check_example_count(path: Path, count: int) -> None:
    if count > MAX_EXAMPLES:
        raise CoconutError(f"{path} has {count:,} examples. The limit is {MAX_EXAMPLES:,}.")


def _check_line_count(path: Path, text: str) -> None:
    if text.count("\n") >= MAX_EXAMPLES:
        _check_example_count(path, sum(1 for _ in re.finditer(r"\S.*", text)))

"""Reads CSV and TSV files, in the dialects that spreadsheets and scripts write."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.fields import choose_schema, has_role, normalize_name
from coconut_jax.data.readers.nesting import Records
from coconut_jax.data.readers.texts import MAX_CHARACTERS
from coconut_jax.runtime.errors import CoconutError

DELIMITERS = ",;\t|"
MAX_HEADER_ROW = 20  # The header need not be the first row, because a title may precede it.
# The start of a cell that a spreadsheet would evaluate as a formula. Numbers do not match.
FORMULA = re.compile(r"[=+\-@\t\r](?![\d.,]*\Z)")
NAMES_ROW = re.compile(r"([^\W\d][\w .-]{0,30})?(([,;\t|])[^\W\d][\w .-]{0,30})+\n")
# A TSV cell that starts with a quote, and does not end with one on the same line.
UNCLOSED_QUOTE = re.compile(r'(^|\t)"(?!([^"\n]|"")*+"(\t|$))', re.MULTILINE)

csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))


def escape_cell(text: str) -> str:
    """Prefixes a formula with an apostrophe, so that a spreadsheet does not evaluate it."""
    return f"'{text}" if FORMULA.match(text) else text


def parse_table(path: Path, text: str, options: DataOptions) -> Records:
    """Yields (origin, record) for each data row, and skips titles and repeated headers."""
    delimiter, header_line = _find_header(path, text, options)
    header, names, titles = list[str](), set[str](), []
    for line, row in _iterate_rows(path, text, delimiter, header_line):
        origin, cells = f"{path}, line {line}", list(filter(None, map(str.strip, row)))
        if not (header_line or header):
            header = [str(column) for column in range(1, len(row) + 1)]
        if line < header_line:
            titles.append(cells)
        # Concatenated files repeat the title and the header, possibly with reordered columns.
        elif not header or (
            normalize_name(cells[0][:60]) in names and {*map(normalize_name, cells)} == names
        ):
            header, names = _parse_header(origin, row), set(map(normalize_name, cells))
        elif cells not in titles:
            if len(row) < len(header) or any(map(str.strip, row[len(header) :])):
                raise CoconutError(
                    f"{origin}: has {len(row)} cell(s), but the header has {len(header)}. "
                    f"Put quotes around any cell that contains {delimiter!r} or a line break."
                )
            unescaped = [x[1:] if x[:1] == "'" and FORMULA.match(x, 1) else x for x in row]
            yield origin, dict(zip(header, unescaped, strict=False))


def _find_header(path: Path, text: str, options: DataOptions) -> tuple[str, int]:
    """Returns the delimiter and the header's line number, which is 0 if columns are numbered."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text[:65_536]), delimiter=delimiter, skipinitialspace=True)
        for row in itertools.islice((x for x in reader if any(map(str.strip, x))), MAX_HEADER_ROW):
            with contextlib.suppress(CoconutError):
                schema = choose_schema(
                    tuple({normalize_name(x): x for x in row}.values()), (), options
                )
                if (schema.question or schema.options) and schema.answer:
                    return delimiter, reader.line_num
    if re.fullmatch(r"[\d,]+ [\d,]+", f"{options.question_column} {options.answer_column}"):
        return "\t" if path.suffix.lower() == ".tsv" else ",", 0
    if (match := NAMES_ROW.match(text)) or not text.strip():  # `read_records` then refuses it.
        return match[3] if match else ",", 1
    first_line = text.lstrip()[:80].partition("\n")[0]
    raise CoconutError(
        f"{path} has no header that names a question and an answer: its first line is "
        f"{first_line!r}.\nName their columns with --question_column and --answer_column. "
        "If the file has no header, pass column numbers, starting at 1."
    )


def _parse_header(origin: str, row: list[str]) -> list[str]:
    """Returns the column names in `row`. An unnamed one (pandas' index) gets its number."""
    column_count = max(i for i, cell in enumerate(row, 1) if cell.strip())
    header = [cell.strip() or f"column {i}" for i, cell in enumerate(row[:column_count], 1)]
    if duplicates := [name for name in header if header.count(name) > 1 and has_role(name)]:
        raise CoconutError(f"{origin}: {duplicates[0]!r} appears twice.")
    return [f"{name} {i + 1}" if name in header[:i] else name for i, name in enumerate(header)]


def _iterate_rows(
    path: Path, text: str, delimiter: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields (start line number, row) for each row that is not blank."""
    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t" and UNCLOSED_QUOTE.search(text):
        # Many scripts join cells with tabs and quote nothing. Every line is then a complete row.
        header, *rows = text.split("\n")[max(header_line - 1, 0) :]
        if all(row.count("\t") >= header.rstrip().count("\t") for row in rows if row.strip()):
            quoting = csv.QUOTE_NONE
    lines, line = (match[0] for match in re.finditer(r".*\n?", text)), 1
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "A cell that starts with a quote must end with one. Double any inner quotes."
        if "field limit" in str(error):
            remedy = f"The limit is {MAX_CHARACTERS:,} characters."
        raise CoconutError(f"{path}, line {line}: {error}. {remedy}") from error

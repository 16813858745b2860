"""Converts one field value to text, or to a list of steps."""

import ast
import contextlib
import decimal
import json
import math
import numbers
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from coconut_jax.data.readers.solutions import THINK_TAG

MAX_CHARACTERS = 1_000_000  # The limit for a question, for an answer, and for all steps together.
MAX_STEPS = 1_000

EQUATION = re.compile(r"<<(?:(?!<<).)*?>>")
LONG_MULTIPLICATION = re.compile(r"[\d\s]+\+[\d\s()+]+")
STRING_LIST_LITERAL = re.compile(r"""\s*\[\s*(["'].*["'])?\s*\]\s*""", re.DOTALL)
STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
SURROGATE = re.compile(r"[\ud800-\udfff]")
DISPLAY_MATH = re.compile(r"^ *(\\\[|\$\$) *\n.*?\n *(\\\]|\$\$) *$", re.DOTALL | re.MULTILINE)
# In Chinese and Japanese, each character counts as a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")
PROSE_OR_OPERATION = re.compile(r"\S\s+\S|<<|[=\u3040-\u9fff]|[\d)][-+*/^%\xd7\xf7][\d(]")
PLACEHOLDER = re.compile(r"\W*+(none|null|nan|n/?a|tbd|todo|no \w+ (available|given))?\W*", re.I)
LINK = r"https?://\S+|.{1,200}\.(png|jpe?g|gif|svg|pdf|txt|md)"
NON_REASONING = re.compile(rf"{PLACEHOLDER.pattern}|{LINK}|not? \w+\.?|\[[^][=]*\]", re.IGNORECASE)


class FieldValueError(Exception):
    """An invalid field value. The message continues a sentence that starts with the field name."""


class AmbiguousValueError(FieldValueError):
    """A field value that has several plausible readings."""


class FloatWithText(float):
    """A JSON float that keeps its source text, so that the answer 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def to_text(value: object) -> str:
    """Returns stripped, NFC-normalized text with LF line endings. None and NaN become ""."""
    text = value if isinstance(value, str) else _format_scalar(value)
    if len(text) > MAX_CHARACTERS:
        raise FieldValueError(f"has {len(text):,} characters. The limit is {MAX_CHARACTERS:,}")
    text = text.strip().replace("\r\n", "\n")
    if text.isascii():
        return text
    if match := SURROGATE.search(text):
        raise FieldValueError(f"has an invalid Unicode character at position {match.end()}")
    return unicodedata.normalize("NFC", text)


def _format_scalar(value: object) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if type(value) is float and 1e-38 < abs(value) < 1e38 and value == float(np.float32(value)):
        # The value is exactly a float32, so a long repr is shortened to float32 precision.
        return str(np.float32(value)) if len(repr(value)) > 14 else repr(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return str(value)
    error_type = AmbiguousValueError if isinstance(value, list | dict) else FieldValueError
    raise error_type(f"is a {type(value).__name__}, not text")


def parse_list(value: object) -> list[Any] | None:
    """Returns a list, or parses a list of strings in JSON, Python or NumPy syntax. Else None."""
    if not (isinstance(value, str) and STRING_LIST_LITERAL.fullmatch(value)):
        return value if isinstance(value, list) else None
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(value))
    if "..." in (punctuation := STRING_LITERAL.sub("", value)):
        raise FieldValueError("is a list that was truncated with '...'. Export it in full")
    with contextlib.suppress(ValueError, SyntaxError):
        if not re.sub(r"[,\s]", "", punctuation)[2:]:  # NumPy prints no commas.
            return list(map(ast.literal_eval, STRING_LITERAL.findall(value)))
    return None


def transpose_columns(columns: object) -> list[dict[str, Any]] | None:
    """Returns the rows of an object whose members are lists of equal length, and otherwise None."""
    if not isinstance(columns, dict):
        return None
    lengths = {len(column) if isinstance(column, list) else 0 for column in columns.values()}
    if len(lengths) != 1 or 0 in lengths:
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def list_leaves(value: object, *members: str) -> list[Any]:
    """Returns the scalars in `value`. `members`, if given, select from its outermost objects."""
    if isinstance(value, str):
        return [value]
    if isinstance(value := transpose_columns(value) or value, dict):
        return list_leaves([value.get(name) for name in members or value])
    if isinstance(value, list | tuple | Iterator):
        return [leaf for item in value for leaf in list_leaves(item, *members)]
    return [] if value is None else [value]


def join_text(value: object, *members: str) -> str:
    return to_text(" ".join(filter(None, map(to_text, list_leaves(value, *members)))))


def is_reasoning(value: object) -> bool:
    """Returns whether `value` is prose or a calculation, unlike "NONE", a file name or a list."""
    is_text = isinstance(value, str) and not NON_REASONING.fullmatch(value)
    return is_text and bool(PROSE_OR_OPERATION.search(str(value)))


def parse_steps(value: object) -> tuple[str, ...]:
    """Returns the steps in `value`: the items of a list, or a string's <<equations>> or lines."""
    items = parse_list(value)
    if items is None:
        text = THINK_TAG.sub("", to_text(value))
        text = DISPLAY_MATH.sub(lambda formula: " ".join(formula[0].split()), text)
        items = _split_equations(text) or text.split("\n")
    steps = tuple(filter(None, map(to_text, items)))
    if len(steps) > MAX_STEPS:
        raise FieldValueError(f"has {len(steps):,} steps. The limit is {MAX_STEPS:,}")
    if (length := sum(map(len, steps))) > MAX_CHARACTERS:
        raise FieldValueError(f"has {length:,} characters. The limit is {MAX_CHARACTERS:,}")
    return steps


def split_reasoning(reasoning: str) -> list[str]:
    """Splits the `reasoning` of a .txt line into <<equations>>, partial products, or one step."""
    if LONG_MULTIPLICATION.fullmatch(reasoning):
        return re.split(r"(?=\+)", reasoning)
    return _split_equations(reasoning) or [reasoning]


def _split_equations(text: str) -> list[str]:
    """Returns the <<equations>> in `text`, or [] if `text` also contains anything else."""
    return [] if EQUATION.sub("", text).strip(" \xa0\t\n,;") else EQUATION.findall(text)

"""Checks a flag's value against its annotation, which can include a `Range`.

A flag is a field of a dataclass or an argument of a public function. `declarations.py` reads its
help text.
"""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from coconut_jax.runtime.errors import CoconutError

MAX_SEED = 2**31 - 1

# For each type that a flag can have: the types that convert to it, and its name in error messages.
SCALAR_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool, np.bool_), "True or False"),
    int: ((numbers.Integral,), "an integer"),
    float: ((numbers.Real,), "a number"),
    str: ((str, os.PathLike), "a string"),
}


@dataclasses.dataclass(frozen=True)
class Range:
    """The inclusive bounds of a number, as in `epochs: Annotated[int, Range(1, 100)]`."""

    low: float
    high: float = math.inf


@dataclasses.dataclass(frozen=True)
class Flags:
    """A dataclass that validates its flags: the fields that are not declared with `kw_only`."""

    def __post_init__(self) -> None:
        for name, annotation in self.get_types().items():
            object.__setattr__(self, name, check_type(name, getattr(self, name), annotation))

    @classmethod
    def get_types(cls) -> dict[str, Any]:
        return {field.name: field.type for field in dataclasses.fields(cls) if not field.kw_only}

    @classmethod
    def get_names(cls) -> tuple[str, ...]:
        return tuple(cls.get_types())


def get_union_members(annotation: Any) -> list[Any]:
    """Returns the members of a union such as `int | None`, or else only `annotation` itself."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return get_union_members(arguments[0])
    if origin in (types.UnionType, typing.Union):
        return [member for argument in arguments for member in get_union_members(argument)]
    return [annotation]


def get_scalar_type(annotation: Any) -> Any:
    """Returns the type of a flag's values other than None. For a `Literal`, it is their type."""
    member = next(
        member for member in get_union_members(annotation) if member is not types.NoneType
    )
    return type(typing.get_args(member)[0]) if _is_literal(member) else member


def is_nullable(annotation: Any) -> bool:
    return types.NoneType in get_union_members(annotation)


def check_type(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` if it matches `annotation`, with NumPy scalars and paths made built-in types.

    Raises:
        CoconutError: If it does not. The message calls the value `--name`.
    """
    expected = []
    for member in get_union_members(annotation):
        if member in SCALAR_TYPES:
            convertible_types, description = SCALAR_TYPES[member]
            is_unexpected_boolean = isinstance(value, bool) and member is not bool
            if issubclass(type(value), convertible_types) and not is_unexpected_boolean:
                value = os.fspath(value) if member is str else member(value)
                for bounds in _list_ranges(annotation):
                    require_in_range(name, value, bounds.low, bounds.high)
                return value
            expected.append(description)
        elif _is_literal(member):
            if value in typing.get_args(member):
                return value
            expected.append(f"one of {', '.join(map(str, typing.get_args(member)))}")
        elif member is Any or _is_instance(value, typing.get_origin(member) or member):
            return value
        elif typing.get_origin(member) is Sequence:
            expected.append("a list")
    description = expected[0] if expected else "another type"
    raise CoconutError(f"--{name} should be {description}, not {repr(value)[:60]}.")


def _list_ranges(annotation: Any) -> list[Range]:
    if isinstance(annotation, Range):
        return [annotation]
    return [bounds for argument in typing.get_args(annotation) for bounds in _list_ranges(argument)]


def _is_literal(annotation: Any) -> bool:
    return typing.get_origin(annotation) is typing.Literal


def _is_instance(value: Any, expected_type: type) -> bool:
    """Like `isinstance`, but any iterable, such as a range or a set, passes as a sequence."""
    if issubclass(expected_type, Iterable) and not issubclass(expected_type, Mapping):
        return isinstance(value, Iterable) and not isinstance(value, bytes)
    return isinstance(value, expected_type)


def require_in_range(flag: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Raises `CoconutError` unless `value` is None, or is finite and from `low` to `high`."""
    if value is not None and not (low <= value <= high and value != math.inf):
        bounds = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise CoconutError(f"--{flag} should be {bounds}, not {value}.")


def parse_value(name: str, text: str, annotation: Any) -> Any:
    """Parses a command-line value. If `annotation` allows None, "none" and "off" mean None."""
    scalar_type, word = get_scalar_type(annotation), text.strip().lower()
    if is_nullable(annotation) and word in ("none", "off"):
        return None
    try:
        if scalar_type is bool:
            return {"true": True, "false": False}[word]
        return text if scalar_type is str else scalar_type(word)
    except (KeyError, ValueError) as error:
        expected = SCALAR_TYPES[scalar_type][1] + (" or none" if is_nullable(annotation) else "")
        raise CoconutError(f"--{name} should be {expected}, not {text!r}.") from error

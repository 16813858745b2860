"""A method's own options: a dataclass whose fields become flags and entries of config.json."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any

from coconut_jax.data.options import DataOptions
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.declarations import read_public_flags
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import SCALAR_TYPES, check_type, get_scalar_type

# The public functions that accept a method's options, and their other keywords and flags that are
# neither arguments, settings nor data flags.
FUNCTIONS_WITH_OPTIONS = ("train", "table", "inspect", "estimate")
OTHER_RESERVED_NAMES = (
    *("attention", "method_file", "allow_changed_code", "coordinator", "hosts", "host_id"),
    *("json", "help", "flagfile", "samples", "steps"),
)


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The options of a method that declares none."""


def get_option_types(options_class: type) -> dict[str, Any]:
    """Returns the annotation of each field of `options_class`."""
    annotations = typing.get_type_hints(options_class, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(options_class)}


def require_valid_options(options_class: type) -> None:
    """Raises `CoconutError` unless each field of `options_class` can be a flag."""
    if not (isinstance(options_class, type) and dataclasses.is_dataclass(options_class)):
        raise CoconutError(f"options should be a dataclass, not {options_class!r:.60}.")
    reserved_names = {*vars(Settings()), *DataOptions.get_names(), *OTHER_RESERVED_NAMES}
    reserved_names.update(*map(read_public_flags, FUNCTIONS_WITH_OPTIONS))
    annotations = get_option_types(options_class)
    for field in dataclasses.fields(options_class):
        if field.name in reserved_names:
            raise CoconutError(f"--{field.name} is already a flag. Rename the method's option.")
        if get_scalar_type(annotations[field.name]) not in SCALAR_TYPES:
            raise CoconutError(
                f"The option {field.name} should be a bool, int, float, str or Literal, optionally "
                f"with None. It is {annotations[field.name]}."
            )
        if field.default is dataclasses.MISSING:
            raise CoconutError(f"The option {field.name} needs a default.")


def create_options(options_class: type, values: Mapping[str, Any]) -> Any:
    """Returns an instance of `options_class`, after checking the types of `values`."""
    annotations = get_option_types(options_class)
    checked = {name: check_type(name, value, annotations[name]) for name, value in values.items()}
    for name, value in checked.items():
        if isinstance(value, float) and math.isnan(value):
            raise CoconutError(f"--{name} should be a number, not {value}.")
    try:
        return options_class(**checked)
    except ValueError as error:  # From the class's own __post_init__.
        raise CoconutError(f"Invalid options {checked}: {error}") from error

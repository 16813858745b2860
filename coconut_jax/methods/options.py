"""A method's own options: a dataclass whose fields become flags and entries of config.json."""

import ast
import dataclasses
import itertools
import math
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from coconut_jax.data.options import DataOptions
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import SCALAR_TYPES, check_type, get_scalar_type

# The other flags of the commands that accept a method's options.
COMMAND_FLAGS = (
    *("dataset", "workdir", "max_steps", "max_minutes", "checkpoint_every", "micro_batch_size"),
    *("remat", "mesh", "profile", "figure_format", "callback", "wandb", "attention", "method_file"),
    *("coordinator", "hosts", "host_id", "json", "help", "flagfile", "stage", "device", "output"),
    *("methods", "datasets", "seeds", "sweep", "prompt_model", "samples", "steps"),
    "allow_changed_code",
)


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The options of a method that declares none."""


class OptionHelp(NamedTuple):
    """What `--help` shows for one option."""

    description: str
    default: str  # The source code of the default value.


def get_option_types(options_class: type) -> dict[str, Any]:
    """Returns the annotation of each field of `options_class`."""
    annotations = typing.get_type_hints(options_class)
    return {field.name: annotations[field.name] for field in dataclasses.fields(options_class)}


def require_valid_options(options_class: type) -> None:
    """Raises `CoconutError` unless each field of `options_class` can be a flag."""
    if not (isinstance(options_class, type) and dataclasses.is_dataclass(options_class)):
        raise CoconutError(f"options should be a dataclass, not {options_class!r:.60}.")
    reserved_names = {*vars(Settings()), *DataOptions.get_names(), *COMMAND_FLAGS}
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


def read_option_help(source_path: Path, class_name: str) -> dict[str, OptionHelp]:
    """Returns the docstring and default of each field of a class, without importing its file.

    Python keeps no docstrings of fields at run time. Base classes are not read.
    """
    classes = [
        node
        for node in ast.walk(ast.parse(source_path.read_bytes()))
        if isinstance(node, ast.ClassDef) and node.name == class_name
    ]
    fields = {}
    for statement, following in itertools.pairwise([*classes[0].body, None] if classes else []):
        if isinstance(statement, ast.AnnAssign) and statement.value:
            docstring = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            description, default = " ".join(docstring.split()), ast.unparse(statement.value)
            fields[ast.unparse(statement.target)] = OptionHelp(description, default)
    return fields

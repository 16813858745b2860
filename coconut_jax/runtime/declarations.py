"""Reads flags from the source of a dataclass or a function, without importing its module.

So `--help` does not wait for JAX. A field's help text is the docstring below it, and an argument's
is its entry under "Args:". There, "As for `train`." repeats the entry of that public function, and
the text from "In Python," on is left out.
"""

import ast
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from coconut_jax.runtime.flags import SCALAR_TYPES

PACKAGE_DIRECTORY = Path(__file__).parents[1]
ARGUMENT_ENTRY = re.compile(r"^    (\w[\w, ]*): (.*(?:\n {5,}.*)*)", re.MULTILINE)
CROSS_REFERENCE = re.compile(r"As for `([\w.]+)`\.")


class Flag(NamedTuple):
    """A command-line flag.

    Attributes:
        annotation: The type of its value. If that allows None, the flag accepts "none".
        default: As a user would type it, or "" if `--help` shows no default.
    """

    annotation: Any
    description: str
    default: str = ""
    is_required: bool = False


@functools.cache
def read_public_flags(name: str) -> dict[str, Flag]:
    """Returns the flags of a name in `coconut_jax`, such as "train", "Settings" or "Model.ask"."""
    return read_flags(_locate_public_name(name.partition(".")[0]), name.rpartition(".")[2])


def read_public_description(name: str) -> str:
    """Returns the paragraphs that precede "Args:" in the docstring of a public function."""
    definition = _find_definition(ast.parse(_locate_public_name(name).read_bytes()), name)
    docstring = (definition and ast.get_docstring(definition)) or ""
    return re.split(r"\s+(?:Args:|In Python,)", docstring)[0]


def read_flags(path: Path, name: str) -> dict[str, Flag]:
    """Returns the flags of the class or function `name` in the file `path`, if it has one.

    Base classes are not read.
    """
    module = ast.parse(path.read_bytes())
    if not (node := _find_definition(module, name)):
        return {}
    assignments = (x for x in module.body if isinstance(x, ast.Assign))
    constants = {ast.unparse(x.targets[0]): x.value for x in assignments}
    declarations = _list_fields(node) if isinstance(node, ast.ClassDef) else _list_arguments(node)
    return {
        flag: Flag(
            _find_scalar_type(annotation),
            " ".join([*text.split(), *_describe_values(annotation)]),
            _describe_default(default, constants),
            is_required=default is None,
        )
        for flag, annotation, default, text in declarations
    }


def format_value(value: object) -> str:
    """Returns `value` as a user would type it on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _locate_public_name(name: str) -> Path:
    stub = (PACKAGE_DIRECTORY / "__init__.pyi").read_text()
    (module,) = re.findall(rf"from \.([\w.]+) import {name} ", stub)
    return PACKAGE_DIRECTORY / f"{module.replace('.', '/')}.py"


def _find_definition(module: ast.Module, name: str) -> ast.ClassDef | ast.FunctionDef | None:
    nodes = (x for x in ast.walk(module) if isinstance(x, ast.ClassDef | ast.FunctionDef))
    return next((node for node in nodes if node.name == name), None)


# A flag's name, annotation, default and help text.
type Declaration = tuple[str, ast.expr, ast.expr | None, str]


def _list_fields(node: ast.ClassDef) -> Iterator[Declaration]:
    for field, following in itertools.pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign):
            text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            yield ast.unparse(field.target), field.annotation, field.value, text


def _list_arguments(node: ast.FunctionDef) -> Iterator[Declaration]:
    entries = (ast.get_docstring(node) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    texts = {
        name: " ".join(text.split()).partition("In Python,")[0]
        for names, text in ARGUMENT_ENTRY.findall(entries)
        for name in names.split(", ")
    }
    arguments = [*node.args.args, *node.args.kwonlyargs]
    defaults = [*node.args.defaults, *node.args.kw_defaults]
    padding = [None] * (len(arguments) - len(defaults))
    for argument, default in zip(arguments, [*padding, *defaults], strict=True):
        text = texts.get(argument.arg, "")
        if reference := CROSS_REFERENCE.match(text):
            text = (
                read_public_flags(reference[1])[argument.arg].description + text[reference.end() :]
            )
        if argument.annotation:
            yield argument.arg, argument.annotation, default, text


def _find_scalar_type(annotation: ast.expr) -> type:
    """Returns the first of bool, int, float and str that `annotation` names. A path is a str."""
    scalar_types = {scalar_type.__name__: scalar_type for scalar_type in SCALAR_TYPES}
    words = re.findall(r"\w+", ast.unparse(annotation))
    return next((scalar_types[word] for word in words if word in scalar_types), str)


def _describe_values(annotation: ast.expr) -> Iterator[str]:
    """Yields the values of a `Literal`, or the lower bound of a `Range` if that is above 1."""
    for node in ast.walk(annotation):
        match node:
            case ast.Subscript(ast.Name("Literal"), ast.Tuple(values)):
                yield " | ".join(ast.unparse(value).strip("'") for value in values)
            case ast.Call(ast.Name("Range"), [ast.Constant(int(low)), *_]) if low > 1:
                yield f"At least {low}."


def _describe_default(default: ast.expr | None, constants: dict[str, ast.expr]) -> str:
    """Returns the text of a `default` that is a literal or one of `constants`, and is not None."""
    try:
        value = default and ast.literal_eval(constants.get(ast.unparse(default), default))
    except ValueError:
        return ""
    return "" if value is None else format_value(value)

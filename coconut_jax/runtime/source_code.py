"""A digest of the source code that defines a user's function, such as a method or a reward."""

import ast
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parents[1]
LIBRARY_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})
MAIN_GUARD = "__name__ == '__main__'"

Statements = list[ast.stmt]


def compute_code_digest(function: Callable[..., Any], other_file: str | None = None) -> str | None:
    """Returns a digest of `function`'s file, of `other_file`, and of the modules that they import.

    It ignores installed libraries, file names, comments, formatting and `__main__` blocks. Of a
    script without such a block, or of a notebook cell, it covers only what `function` refers to.
    The result is None if there is no source code.
    """
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    function = function if inspect.isroutine(function) else type(function).__call__
    sources: dict[str, str] = {}
    code = getattr(function, "__code__", None)
    own_package = (function.__module__ or "").partition(".")[0] if code else ""
    pending = [name for name in (other_file, code and code.co_filename) if name]
    while pending:
        file_name = pending.pop()
        path = Path(file_name).resolve()
        if str(path) in sources or path.is_relative_to(PACKAGE_DIRECTORY.resolve()):
            continue
        statements = _parse_file(file_name)
        line = code.co_firstlineno if code and file_name == code.co_filename else 0
        has_guard = any(map(_is_main_guard, statements))
        if line and function.__module__ == "__main__" and not has_guard:
            statements = _select_dependencies(statements, line)
        statements = [x for x in statements if not _is_main_guard(x) or _contains_line(x, line)]
        sources[str(path)] = "\n".join(map(ast.unparse, statements))
        pending += _find_imported_files(statements, path, own_package)
    texts = sorted(filter(None, sources.values()))
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16] if texts else None


def find_importing_file() -> str | None:
    """Returns the file of the innermost module that is being imported, if there is one."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    is_import = frame and frame.f_globals.get("__name__") != "__main__"
    return frame.f_code.co_filename if frame and is_import else None


def _parse_file(file_name: str) -> Statements:
    """Returns the statements of a file or of a notebook cell, or [] if it cannot be parsed."""
    path = Path(file_name)
    try:
        source = path.read_bytes() if path.is_file() else "".join(linecache.getlines(file_name))
        return ast.parse(source).body
    except SyntaxError:
        return []


def _is_main_guard(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement).startswith(f"if {MAIN_GUARD}:")


def _contains_line(statement: ast.stmt, line: int) -> bool:
    first_line = min(node.lineno for node in ast.walk(statement) if hasattr(node, "lineno"))
    return first_line <= line <= (statement.end_lineno or first_line)


def _select_dependencies(statements: Statements, line: int) -> Statements:
    """Returns the statement at `line` and, recursively, those that assign its names."""
    selected = {statement for statement in statements if _contains_line(statement, line)}
    while True:
        names = {name for statement in selected for name in _list_used_names(statement)}
        dependencies = {x for x in statements if names.intersection(_list_assigned_names(x))}
        if dependencies <= selected:
            return [statement for statement in statements if statement in selected]
        selected |= dependencies


def _list_used_names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _list_assigned_names(statement: ast.stmt) -> list[str]:
    """Returns the names that `statement` binds, or whose items or attributes it assigns."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names += _list_used_names(node)
    return names


def _find_imported_files(statements: Statements, path: Path, own_package: str) -> Iterator[str]:
    """Yields the source files that `statements` of the file `path` import, without importing them.

    The standard library is skipped, and so are installed packages other than `own_package`.
    """
    for node in ast.walk(ast.Module(statements, [])):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        module, level = getattr(node, "module", None), getattr(node, "level", 0)
        for alias in node.names:
            parts = f"{module}.{alias.name}".split(".") if module else alias.name.split(".")
            if level:
                yield from _find_module_files(parts, [str(path.parents[level - 1])])
            elif parts[0] not in sys.stdlib_module_names:
                for file_name in _find_module_files(parts, sys.path):
                    is_installed = LIBRARY_DIRECTORY_NAMES.intersection(Path(file_name).parts)
                    if parts[0] == own_package or not is_installed:
                        yield file_name


def _find_module_files(parts: Sequence[str], directories: Sequence[str]) -> Iterator[str]:
    """Yields the source file of each package and module in the dotted name `parts`."""
    for part in parts:
        if not (spec := PathFinder.find_spec(part, directories)):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield spec.origin
        directories = list(spec.submodule_search_locations or ())

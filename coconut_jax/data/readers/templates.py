"""Compiles and renders the sandboxed Jinja templates of the --*_template flags."""

import functools
import json
import re
from typing import Any, NamedTuple

import jinja2.meta
import jinja2.nodes
import jinja2.sandbox

from coconut_jax.data.readers import texts
from coconut_jax.runtime.errors import CoconutError, summarize_error

FIELD_LOOKUP = re.compile(r"""\bfields(?:\[|\.get\()\s*(["'])(.*?)\1""")
ESCAPED_NEWLINE = re.compile(r"\\n(?![a-z])")  # LaTeX commands, such as \neq, do not match.


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Prefers a dictionary's key to its method, so that `table.values` is the field."""
        has_key = isinstance(obj, dict) and attribute in obj
        return obj[attribute] if has_key else super().getattr(obj, attribute)


def _format_expression(value: Any) -> str:
    if isinstance(value, str | jinja2.Undefined):
        return str(value)  # This raises for a missing field.
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    return texts.to_text(value)


ENVIRONMENT = _Environment(undefined=jinja2.StrictUndefined, finalize=_format_expression)
ENVIRONMENT.filters |= {n: getattr(texts, n) for n in ("join_text", "list_leaves", "parse_list")}
ENVIRONMENT.tests["reasoning"] = texts.is_reasoning


class Template(NamedTuple):
    flag: str
    compiled: jinja2.Template
    field_names: tuple[str, ...]  # The variables, and the keys that are looked up in `fields`.

    def render(self, source: dict[str, Any], fields: dict[str, Any], options: str = "") -> str:
        """Renders a record, given as it is in the file and flattened, with its lettered options."""
        variables = {"fields": source | fields, "lettered_options": options} | source
        try:
            return texts.to_text(self.compiled.render(variables))
        except Exception as error:  # An expression can raise any exception.
            raise CoconutError(f"{self.flag} failed: {summarize_error(error)}.") from error


@functools.lru_cache(maxsize=64)
def compile_template(role: str, source: str) -> Template:
    """Compiles `source`, the value of --<role>_template."""
    flag = f"--{role}_template"
    try:
        tree, compiled = ENVIRONMENT.parse(source), ENVIRONMENT.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CoconutError(f"{flag} is not valid Jinja: {error.message}") from error
    names = jinja2.meta.find_undeclared_variables(tree)
    if not names and (source or role != "steps"):
        raise CoconutError(f"{flag} uses no field. Write a field as {{{{ name }}}}.")
    if any(ESCAPED_NEWLINE.search(node.data) for node in tree.find_all(jinja2.nodes.TemplateData)):
        raise CoconutError(rf'{flag} has \n outside a string. Write a newline as {{{{ "\n" }}}}.')
    names |= {name for _, name in FIELD_LOOKUP.findall(source)}
    return Template(flag, compiled, tuple(sorted(names, key=source.find)))

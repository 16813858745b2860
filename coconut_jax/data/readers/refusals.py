"""Refuses ambiguous records, with the flags that are verified to read a sample of them."""

import collections
import dataclasses
import itertools
import json
import keyword
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from coconut_jax.data.options import INDEX_BASES, DataOptions
from coconut_jax.data.readers import fields, texts
from coconut_jax.data.readers.nesting import Record, Records, split_records
from coconut_jax.data.readers.records import (
    AmbiguityError,
    ParsedRecords,
    RecordParser,
    parse_records,
)
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.garbage_collection import pause_garbage_collection

SAMPLE_SIZE = 500
MAX_READINGS = 12  # A soft limit on the number of printed alternatives.

Sample = list[Record]
Proposals = Iterator[Mapping[str, Any]]  # Each item has flags to set, by name.


@pause_garbage_collection()
def read_records(name: object, values: Records, flags: DataOptions) -> ParsedRecords:
    """Converts `values` to examples. `name` identifies the data in messages."""
    remaining = split_records(values, flags)
    if not (sample := list(itertools.islice(remaining, SAMPLE_SIZE))):
        raise CoconutError(f"{name} is empty: it should hold at least one example.")
    try:
        parsed = parse_records(itertools.chain(sample, remaining), flags)
    except AmbiguityError as error:
        lines = [f"{error.record.origin}: {error} The record's fields:"]
        for path, value in itertools.islice(error.record.fields.items(), 40):
            text = json.dumps(value, ensure_ascii=False, default=str)
            lines.append(f"  {path[:60]}: {text[:160]}{'...' if text[160:] else ''}")
        # If the sample has an unrelated error, the next attempt reports it.
        readings = list(_find_readings([error.record, *sample], flags))
        readings = readings or list(_find_readings([error.record], flags))
        lines += readings or [f"Select the {error.role} with --{error.role}_template."]
        raise CoconutError("\n".join(lines)) from error
    paths = fields.merge_schemas(parsed.schemas)
    known = fields.normalize_name(",".join(["none", *paths["steps"]])).split(",")
    requested = fields.normalize_name(flags.get_column("steps") or "none").split(",")
    if missing := set(requested) - {"", *known}:
        raise CoconutError(f"{name} has no column {min(missing)!r}. Unused: {paths['ignored']}.")
    return parsed


def _find_readings(sample: Sample, flags: DataOptions) -> Iterator[str]:
    """Yields a description and the arguments of each extension of `flags` that reads `sample`."""
    try:
        parsed = parse_records(sample, flags)
        arguments = (f"--{name}={shlex.quote(x)}" for name, x in flags.explicit_flags.items())
        description = f"{parsed.describe_fields()} ({parsed.examples[0].answer[:40]!r})"
        yield f"With these flags, {description}:\n  {' '.join(arguments)}"
    except AmbiguityError as error:
        has_template = f"{error.role}_template" in flags.explicit_flags
        proposals = () if has_template else PROPOSERS[error.role](error, sample, flags)
        candidates = dict.fromkeys(dataclasses.replace(flags, **x) for x in proposals)
        for candidate in (x for x in candidates if x != flags):
            limit = max(2, MAX_READINGS // len(candidates))
            yield from itertools.islice(_find_readings(sample, candidate), limit)
    except CoconutError:
        return


def _propose_question(error: AmbiguityError, sample: Sample, flags: DataOptions) -> Proposals:
    """Proposes the question with each subset of the possible passages, or with one as the steps."""
    parsers = [RecordParser(record, flags) for record in sample]
    found = itertools.chain(error.paths, *map(RecordParser.list_passages, parsers, sample))
    schemas = dict.fromkeys(parser.schema for parser in parsers)
    used = {path for schema in schemas for path in schema.question + schema.options}
    passages = [path for path in dict.fromkeys(found) if path not in used]
    question = dict.fromkeys(path for schema in schemas for path in schema.question)
    suffixes = ["{{ lettered_options }}" if any(s.options + s.distractors for s in schemas) else ""]
    if operands := [path for path in parsers[0].schema.options if path in error.paths]:
        suffixes += ["".join(f" {{{{ {_format_lookup(p, sample)} }}}}" for p in operands), ""]
    longest = sorted(passages, key=lambda path: -len(str(error.record.get_value(path))))[:8]
    pairs = itertools.combinations(passages, 2) if len(passages) <= 3 else ()
    for subset in (*zip(longest), *pairs, passages, ()):
        paths = sorted([*subset, *question], key=lambda path: not fields.has_role(path, "passage"))
        parts = [_format_passage(path, sample) for path in paths]
        for choice, suffix in itertools.product(zip(*parts, strict=True), suffixes):
            template = " ".join(f"{{{{ {expression} }}}}" for expression in choice) + suffix
            yield {"question_column": None, "question_template": template}
    if question and not (parsers[0].schema.steps or flags.has_flag("steps")):
        yield from ({"steps_column": path} for path in longest[:2])


def _propose_steps(error: AmbiguityError, sample: Sample, flags: DataOptions) -> Proposals:
    yield from ({"steps_column": path} for path in ("none", *error.paths) if not flags.steps_column)
    lookup = _format_lookup(error.paths[0], sample)
    if any(texts.is_reasoning(record.get_value(error.paths[0])) for record in sample):
        yield {"steps_template": f"{{{{ {lookup} if {lookup} is reasoning }}}}"}


def _propose_answer(error: AmbiguityError, sample: Sample, flags: DataOptions) -> Proposals:
    """Proposes each candidate field and, once a flag names one, each reading of its structure."""
    if not flags.answer_column:
        schema = RecordParser(error.record, flags).schema
        known = [*schema.answer, *(n for n in error.record.source if fields.has_role(n, "answer"))]
        prefixes = tuple(f"{path}." for path in known if fields.get_rank(path, "answer") == 0)
        others = [p for p in schema.unused if not fields.ANNOTATION.fullmatch(p)]
        paths = known + [path for path in others if path.startswith(prefixes or "")]
        yield from ({"answer_column": path} for path in paths[:MAX_READINGS])
        return
    lookup, value = _format_lookup(path := error.paths[0], sample), error.record.get_value(path)
    expressions = [f"{lookup} | join_text" if isinstance(value, dict) else lookup]
    if all(isinstance(record.get_value(path), list) for record in sample):
        expressions += [f"{lookup}[0].text" if isinstance(value[0], dict) else f"{lookup}[0]"]
    for expression in expressions:
        yield {"answer_column": None, "answer_template": f"{{{{ {expression} }}}}"}


PROPOSERS: dict[str, Callable[..., Proposals]] = {
    "question": _propose_question,
    "steps": _propose_steps,
    "answer": _propose_answer,
    "index": lambda *_: ({"answers_are": name} for name in INDEX_BASES),
}


def _format_lookup(path: str, sample: Sample) -> str:
    """Returns a Jinja expression for the field at `path`."""
    is_name = path.isidentifier() and not keyword.iskeyword(path)
    if is_name and all(r.source.get(path, ...) is r.get_value(path) for r in sample):
        return path
    return f"fields.get({json.dumps(path, ensure_ascii=False)})"


def _format_passage(path: str, sample: Sample) -> list[str]:
    """Returns two Jinja expressions for the field at `path`: its main text, and all of it."""
    lookup, values = _format_lookup(path, sample), [record.get_value(path) for record in sample]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    objects, word_counts = [x for x in items if isinstance(x, dict)], collections.Counter[str]()
    for item in objects:
        word_counts.update({n: len(str(item[n]).split()) for n in fields.list_members(item, str)})
    for longest, count in word_counts.most_common(1):
        if count >= 4 * len(objects) and all(longest in item for item in objects):
            main = [name for name in word_counts if name == longest or name.lower() == "title"]
            return [f"{lookup} | join_text({json.dumps([*x])[1:-1]})" for x in (main, word_counts)]
    are_strings = [isinstance(leaf, str) for leaf in texts.list_leaves(values)]
    if objects or items == values or not any(are_strings):
        return [lookup] * 2
    strings = f'{lookup} | list_leaves | select("string") | join(" ")'
    return [f"{lookup} | join_text"] * 2 if all(are_strings) else [strings, lookup]

"""Converts a record to an `Example`, or raises an error if it has several plausible readings."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from coconut_jax.data.example import Example, Graph
from coconut_jax.data.options import INDEX_BASES, ROLES, DataOptions
from coconut_jax.data.readers import choices, fields, texts
from coconut_jax.data.readers.fields import Paths, has_role, normalize_name, quote_paths
from coconut_jax.data.readers.nesting import Record
from coconut_jax.data.readers.solutions import BOX, Solution, split_solution
from coconut_jax.data.readers.templates import compile_template
from coconut_jax.data.readers.texts import AmbiguousValueError, FieldValueError, to_text
from coconut_jax.runtime.errors import CoconutError

MAX_EXAMPLES = 5_000_000
TOTALS_LABEL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|mean|count)( \(\D*\))? ?:?", re.I)
ANSWER_MARKER = re.compile(r"####|\\boxed|\\fbox|answer|</think>", re.I)  # A fast prefilter.
PROSE_WORD_COUNT = 6  # Text with at least this many words is not a label.


class AmbiguityError(CoconutError):
    """The fields at `paths` have several plausible readings. A flag for `role` selects one."""

    record: Record

    def __init__(self, role: str, paths: Sequence[str], message: str) -> None:
        super().__init__(f"{quote_paths(paths)} {message}.".lstrip())
        self.role, self.paths = role, paths


class ParsedRecords(NamedTuple):
    examples: list[Example]
    schemas: list[fields.Schema]
    totals_rows: list[str]  # The origins of the trailing rows of totals, which are skipped.

    def describe_fields(self) -> str:
        question, steps, answer, _ = map(quote_paths, fields.merge_schemas(self.schemas).values())
        has_steps = any(example.steps for example in self.examples)
        steps = f"the steps from {steps or answer}" if has_steps else "no steps"
        return f"the question is from {question}, {steps}, the answer from {answer}"


def parse_records(records: Iterable[Record], flags: DataOptions) -> ParsedRecords:
    parsers: dict[tuple[str, ...], RecordParser] = {}
    examples, totals_rows = list[Example](), list[str]()
    conversions: dict[int, dict[str, str]] = {}  # Those of each numeric answer, by example index.
    try:
        for record in records:
            if (parser := parsers.get(paths := tuple(record.fields))) is None:
                parser = parsers[paths] = RecordParser(record, flags)
            if parser.is_totals_row(record):
                totals_rows.append(record.origin)
                continue
            example, options = parser.parse_example(record)
            if totals_rows:
                raise CoconutError(
                    f"it follows {totals_rows[0]}, which could be a row of totals.\nRemove that "
                    f"row, or keep it with --question_column={','.join(parser.schema.question)}."
                )
            if len(examples) == MAX_EXAMPLES:
                raise CoconutError(f"it exceeds the limit of {MAX_EXAMPLES:,} examples.")
            if answers := choices.convert_index(example.answer, options, flags.answers_are):
                if not conversions:
                    indexed_record = record
                conversions[len(examples)] = answers
            examples.append(example)
        if len(names := set(INDEX_BASES).intersection(*conversions.values())) != 1 and conversions:
            record = indexed_record
            raise AmbiguityError("index", (), "the answer could be an option's index or its text")
    except AmbiguityError as error:
        error.record = record
        raise
    except (CoconutError, FieldValueError, RecursionError) as error:
        subject = "a value " if isinstance(error, FieldValueError) else ""
        raise CoconutError(f"{record.origin}: {subject}{error}") from error
    for index, answers in conversions.items():
        examples[index] = dataclasses.replace(examples[index], answer=answers[min(names)])
    return ParsedRecords(examples, [parser.schema for parser in parsers.values()], totals_rows)


class RecordParser:
    """Parses the records that have the same field paths as `record`."""

    def __init__(self, record: Record, flags: DataOptions) -> None:
        object_names = tuple(name for name in record.source if name not in record.fields)
        self.flags = flags
        self.schema = fields.choose_schema(tuple(record.fields), object_names, flags)
        self.passage_count = sum(has_role(path, "passage") for path in self.schema.question)
        self.flagged_roles = list(filter(flags.has_flag, ROLES))
        sources = {role: flags.get_template(role) for role in ROLES}
        self.templates = {r: compile_template(r, s) for r, s in sources.items() if s is not None}

    def is_totals_row(self, record: Record) -> bool:
        """Returns whether the question or, if it is empty, any cell is a word such as "Total"."""
        cells = list(filter(None, map(record.fields.get, self.schema.question)))
        return not (self.flags.question_column or cells[1:]) and any(
            isinstance(cell, str) and TOTALS_LABEL.fullmatch(cell.strip()[:41])
            for cell in cells or record.fields.values()
        )

    def parse_example(self, record: Record) -> tuple[Example, list[choices.Option]]:
        schema = self.schema
        for role, paths in ("question", schema.question), ("answer", schema.answer):
            if not (paths or role in self.flagged_roles):
                raise AmbiguityError(role, (), f"no field is the {role}")
        reasoning, answer = self._parse_answer(record)
        steps, options = self._parse_steps(record, reasoning), self._parse_options(record, answer)
        question = self._parse_question(record, "".join([f"\n{o.line}" for o in options]))
        if not (question and answer):
            role, paths = ("answer", schema.answer) if question else ("question", schema.question)
            raise CoconutError(f"the {role}, from {quote_paths(paths)}, is empty.")
        if "\n###" in answer:
            raise CoconutError("a line of the answer starts with ###, the answer delimiter.")
        if schema.possible_passages and (passages := self.list_passages(record, question, steps)):
            raise AmbiguityError("question", passages, "could be part of the question")
        if schema.distractors:
            answer = next(option.label for option in options if option.text == answer)
        graph = parse_graph(map(record.fields.get, schema.graph)) if schema.graph else None
        unused = {p: x for p in schema.unused if not isinstance(x := record.fields[p], bytes)}
        extra_fields_json = json.dumps(unused, default=str) if unused else ""
        return Example(question, steps, answer, graph, record.origin, extra_fields_json), options

    def list_passages(self, record: Record, question: str = "", steps: Paths = ()) -> list[str]:
        """Returns the paths of the unused fields that could be a passage or the options."""
        question = question or str(list(map(record.get_value, self.schema.question)))
        answers = [str(record.get_value(path)) for path in self.schema.answer]
        paths, used_text = [], "\n".join([question, *steps, *answers])
        for path in self.schema.possible_passages:
            leaves = texts.list_leaves(value := record.get_value(path))
            strings = [leaf.strip() for leaf in leaves if isinstance(leaf, str)]
            if len(strings) == len(leaves) and all(text in used_text for text in strings):
                continue
            is_long = len(" ".join(map(str, leaves))) > len(question)
            is_prose = len(texts.WORD.findall(" ".join(strings))) >= PROSE_WORD_COUNT
            if not isinstance(value, str | list | dict):
                is_passage = has_role(path, "question")
            elif fields.ANNOTATION.fullmatch(path):
                is_passage = is_long and is_prose
            else:
                is_nested = isinstance(value, list) and isinstance(value[0], list | dict)
                are_options = len(strings) > 1 and not set(answers).isdisjoint(strings)
                is_passage = is_long or is_prose or is_nested or are_options or has_role(path)
            paths += [path] if is_passage else []
        return paths

    def _read_fields[T](self, record: Record, role: str, read: Callable[[str, Any], T]) -> list[T]:
        """Returns `read(path, value)` for each field of `role`, and names the field in errors."""
        results = []
        for path in getattr(self.schema, role):
            try:
                results.append(read(path, record.get_value(path)))
            except AmbiguousValueError as error:
                flag_role = "question" if role == "options" else role
                raise AmbiguityError(flag_role, [path], str(error)) from error
            except FieldValueError as error:
                raise CoconutError(f"{path!r} {error}.") from error
        return results

    def _select_alternative(self, role: str, values: Sequence[Any]) -> int:
        """Returns the index of the first nonempty one of `values`, which must not differ."""
        if len(distinct := set(filter(None, values))) > 1:
            raise AmbiguityError(role, getattr(self.schema, role), f"could be the {role}")
        return values.index(distinct.pop()) if distinct else 0

    def _parse_question(self, record: Record, options: str) -> str:
        if template := self.templates.get("question"):
            return template.render(record.source, record.fields, options)
        is_flagged = "question" in self.flagged_roles
        parts = self._read_fields(record, "question", lambda p, x: _read_passage(p, x, is_flagged))
        has_question = is_flagged or any(parts[self.passage_count :])
        return (" ".join(filter(None, parts)) + options).strip() if has_question else ""

    def _parse_answer(self, record: Record) -> Solution:
        if template := self.templates.get("answer"):
            return Solution("", template.render(record.source, record.fields))
        steps_paths = [p for p in self.schema.answer[1:] if has_role(p, "steps")]
        read = functools.partial(_read_solution, steps_paths)
        solutions = self._read_fields(record, "answer", read)
        reasonings, answers = zip(*solutions, strict=True)
        if "answer" in self.flagged_roles:
            return Solution("\n".join(reasonings), " ".join(filter(None, answers)))
        return solutions[self._select_alternative("answer", answers)]

    def _parse_steps(self, record: Record, reasoning: str) -> tuple[str, ...]:
        if template := self.templates.get("steps"):
            text = template.render(record.source, record.fields)
            items = texts.parse_list(text)
            return texts.parse_steps(text.split("\n") if items is None else items)
        if "steps" in self.flagged_roles:
            return sum(self._read_fields(record, "steps", _read_named_steps), ())
        alternatives = self._read_fields(record, "steps", _read_known_steps) or [()]
        steps = alternatives[self._select_alternative("steps", alternatives)]
        return steps or (_read_steps(reasoning) if reasoning else ())

    def _parse_options(self, record: Record, answer: str) -> list[choices.Option]:
        if self.schema.distractors:  # Sorted, so that the position does not reveal the answer.
            values = [record.fields[path] for path in self.schema.distractors]
            distractors = texts.list_leaves([texts.parse_list(value) or value for value in values])
            return choices.read_options(sorted({answer, *map(to_text, distractors)} - {""}))
        if len(paths := self.schema.options) <= 1:
            values = self._read_fields(record, "options", lambda _, x: choices.read_options(x))
            return values[0] if values else []
        could_be_operands = len(paths[0]) == 1 and (len(paths) == 2 or paths[0].islower())
        is_label = answer.upper() in map(str.upper, paths)
        if could_be_operands and not is_label and "question" not in self.flagged_roles:
            raise AmbiguityError("question", paths, "could be options or operands")
        return choices.read_options([record.fields[path] for path in paths])


def _read_passage(path: str, value: Any, is_flagged: bool) -> str:
    """Joins nested strings and objects of a title and one text. A flag permits annotations."""
    if not (isinstance(value, list | dict) and (is_flagged or has_role(path, "passage"))):
        return to_text(value)
    if isinstance(value := texts.transpose_columns(value) or value, dict):
        names = fields.list_members(value, str)
        if len({*map(str.lower, names), "title"}) != 2 or not (is_flagged or names == [*value]):
            raise AmbiguousValueError(f"has objects with the members {quote_paths([*value])}")
        value = [value[name] for name in names]
    are_numbers = {isinstance(item, int | float) for item in value}
    if any(are_numbers) and not (is_flagged and all(are_numbers)):
        raise AmbiguousValueError("is a list with items that are not text")
    return texts.join_text([_read_passage(path, item, is_flagged) for item in value])


def _read_steps(value: object) -> tuple[str, ...]:
    """Returns the steps in `value`, without a final "#### answer" or <answer> tag."""
    steps = texts.parse_steps(value)
    if steps and ("####" in steps[-1] or "<answer>" in steps[-1]):
        return steps[:-1] + texts.parse_steps(re.split("####|<answer>", steps[-1])[0])
    return steps


def _read_named_steps(path: str, value: object) -> tuple[str, ...]:
    """Reads a field that --steps_column names. Each of its rows or objects is one step."""
    if isinstance(value, dict):
        value = texts.transpose_columns(value) or list(value.values())
    if isinstance(value, list):
        members = [name for x in value if isinstance(x, dict) for name in fields.list_members(x)]
        value = [texts.join_text(item, *dict.fromkeys(members)) for item in value]
    return _read_steps(value)


def _read_known_steps(path: str, value: object) -> tuple[str, ...]:
    """Reads a field that has a known name, if its `value` is reasoning and not a placeholder."""
    steps, items = _read_steps(value), texts.parse_list(value) or [value]
    is_plausible = isinstance(items[0], str) and not all(map(texts.PLACEHOLDER.fullmatch, steps))
    if normalize_name(path.rsplit(".", maxsplit=1)[-1]) not in fields.STEP_LIST_NAMES:
        is_plausible = is_plausible and any(map(texts.is_reasoning, items))
    if steps and not is_plausible:
        raise AmbiguousValueError("may not be reasoning")
    return steps


def _read_solution(steps_paths: list[str], path: str, value: object) -> Solution:
    """Splits the `value` of an answer field into its reasoning, if any, and its final answer."""
    if path in steps_paths:  # The steps need not state an answer.
        return split_solution(str(value)) or Solution("", "")
    items = texts.parse_list(value)
    if items is not None and (len(items) == 1 or not isinstance(value, str)):
        items = [item.get("text", item) if isinstance(item, dict) else item for item in items]
        # In SQuAD, "answers" has one string from each annotator.
        is_repeated = "answers" in path.lower() and all(x == str(items[0]) for x in items)
        if items[1:] and not is_repeated:
            raise AmbiguousValueError("is a list, of alternative answers or of an answer's parts")
        value = items[0] if items else ""
    text = to_text(value)
    if ANSWER_MARKER.search(text) and (solution := split_solution(text)):
        return solution
    if BOX.search(text):
        raise FieldValueError(r"has a \boxed{ that is empty or never closed")
    if "\n" in text and has_role(path, "steps"):
        raise AmbiguousValueError("marks no final answer by '####', a box or 'The answer is'")
    return Solution("", text)


def parse_graph(values: Iterable[Any]) -> Graph:
    """Builds a `Graph` from the `values` of `GRAPH_FIELDS`. String values are decoded as JSON."""
    try:
        symbols, edges, *nodes = (json.loads(x) if isinstance(x, str) else x for x in values)
        edges = tuple((parent, child) for parent, child in edges)
        indices = set(nodes).union(*edges)
        has_types = set(map(type, symbols)) == {str} and set(map(type, indices)) == {int}
        if has_types and indices <= set(range(len(symbols))):
            return Graph(tuple(symbols), edges, *nodes)
    except (ValueError, TypeError, RecursionError):
        pass
    raise CoconutError(
        "'idx_to_symbol' should be a list of strings, 'root', 'target' and 'neg_target' indices "
        "into it, and 'edges' a list of pairs of indices."
    )

"""Chooses, by name, the fields of a record that hold its question, its steps and its answer."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from coconut_jax.data.example import Graph
from coconut_jax.data.options import ROLES, DataOptions
from coconut_jax.data.readers.templates import compile_template
from coconut_jax.data.readers.texts import list_leaves
from coconut_jax.runtime.errors import CoconutError

# The known names of each role, in groups. A name in an earlier group is preferred.
# Names are compared without case, spaces, hyphens and underscores.
KNOWN_NAMES = {
    "passage": ("context passage body story paragraph premise premises article background theory",),
    "possible_passage": ("text table code document content",),  # Never used without a flag.
    "question": (
        "question questions problem problem_statement question_text question_stem stem query "
        "input inputs",
        "prompt instruction messages conversations conclusion hypothesis claim ctx goal sentence",
    ),
    "options": ("options choices answer_choices answer_options candidates endings",),
    "steps": (
        "steps",
        "chain_of_thought cot reasoning reasoning_steps rationale explanation solution "
        "solution_steps worked_solution generated_solution working work proof derivation "
        "scratchpad thoughts cot_content exp",
        "equation equations formula response completion assistant",
    ),
    "answer": (
        "answer answers final_answer answer_key correct_answer expected_answer gold_answer "
        "short_answer ground_truth expected gold reference_answer true_answer",
        "target targets target_text target_scores output label gold_label correct result",
        "solution response completion assistant",  # A worked solution that ends in its answer.
    ),
}
QUESTION_PAIRS = (("question", "query"), ("instruction", "input"))  # In ProntoQA and Alpaca.
GSM_HARD_FIELDS = ("input", "code", "target")  # Its "code" is a solution, not part of the question.
STEP_LIST_NAMES = ("steps", "equation", "equations", "formula")  # A step may be one word.
INNER_TEXT_FIELDS = ("text", "value")  # "answers.text" counts as "answers".
OPTION_PREFIX = "(?:option|choice|(?:mc)?answer|ans|ending|sol|op)"
OPTION_COLUMN = re.compile(rf"{OPTION_PREFIX}?([a-j])|{OPTION_PREFIX}(\d)")
DISTRACTOR = re.compile(r"(^|\.)((incorrect|wrong)answers?|distractors?)\d?$")
# Fields that are never read without a flag. `write_examples` adds the prefix "source.".
METADATA = re.compile(r"(meta(data)?|extra_?info|in_context_example\d+)(\..*)?|source\..*", re.I)
ANNOTATION = re.compile(  # Fields that describe a record or a passage.
    r"(?i)original.*|supporting_facts|(.*[ _.-])?(([gqu]|uu|doc)?id|idx|index|key|url|title|source"
    r"|info|comments?|notes?|tags|type|category|subject|topic|level|difficulty|score|rank|start"
    r"|aliases|version)"
)
GRAPH_FIELDS = tuple(field.name for field in dataclasses.fields(Graph))

Paths = tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Returns `name` in lowercase, without whitespace, underscores, hyphens or byte-order marks."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFC", name).casefold())


RANKS = {
    role: {normalize_name(n): rank for rank, names in enumerate(groups) for n in names.split()}
    for role, groups in KNOWN_NAMES.items()
}


@functools.lru_cache(maxsize=4096)
def get_rank(path: str, role: str) -> int | None:
    """Returns the index of the group in `KNOWN_NAMES[role]` with the name at `path`, or None."""
    *parents, name = map(normalize_name, path.split("."))
    return RANKS[role].get(parents[-1] if parents and name in INNER_TEXT_FIELDS else name)


@functools.lru_cache(maxsize=4096)
def has_role(path: str, *roles: str) -> bool:
    """Returns whether the field at `path` has a known name of one of `roles` (default: any)."""
    return any(get_rank(path, role) is not None for role in roles or RANKS)


def is_reserved_name(name: str) -> bool:
    """Returns whether a field called `name` can be read without a flag."""
    is_option = DISTRACTOR.search(key := normalize_name(name)) or OPTION_COLUMN.fullmatch(key)
    return bool(is_option) or has_role(name) or name in GRAPH_FIELDS


class Schema(NamedTuple):
    """The dotted paths of the fields in each role, for records with one set of fields."""

    question: Paths
    options: Paths  # One field with all the options, or one field for each option.
    distractors: Paths  # Wrong answers. Together with the answer, they form the options.
    steps: Paths  # Without a flag, these are alternatives, as are those of `answer`.
    answer: Paths
    graph: Paths
    unused: Paths
    possible_passages: Paths  # The unused fields and objects whose values need checking.


@functools.lru_cache(maxsize=256)
def choose_schema(paths: Paths, object_names: Paths, flags: DataOptions) -> Schema:
    """Assigns roles to `paths`, some of which are in top-level objects with `object_names`."""
    named = {role: _find_flagged_paths(paths + object_names, role, flags) for role in ROLES}
    graph = tuple(p for n in GRAPH_FIELDS for p in paths if normalize_name(p) == normalize_name(n))
    graph = graph if len(graph) == len(GRAPH_FIELDS) else ()
    # A template may share a field with another role, as in the answer {{ choices[label] }}.
    assigned = sum((named[r] for r in ROLES if r == "question" or flags.get_column(r)), graph)
    free = [path for path in paths if path not in assigned and not METADATA.fullmatch(path)]

    question = named["question"] if flags.has_flag("question") else _find_question_paths(free)
    answer = named["answer"] if flags.has_flag("answer") else _find_known_paths(free, "answer")
    if answer and get_rank(answer[0], "answer") == 0 and not flags.has_flag("answer"):
        answer = tuple(path for path in answer if not has_role(path, "steps"))
    free = [path for path in free if path not in question]
    steps = _find_known_paths([path for path in free if path not in answer[:1]], "steps")
    steps = tuple(path for path in steps if get_rank(path, "steps") == get_rank(steps[0], "steps"))
    steps = named["steps"] if flags.has_flag("steps") else steps

    # Options are in the question's object, or in one of its ancestors.
    nearby = [path for path in free if "".join(question[-1:]).startswith(_get_parent(path))]
    siblings = (p for p in free if any(f"{a}.".startswith(_get_parent(p)) for a in answer))
    distractors = tuple(path for path in siblings if DISTRACTOR.search(normalize_name(path)))
    if flags.question_template is not None:
        has_options = "lettered_options" in flags.question_template or flags.answers_are
        nearby, distractors = ([*question, *nearby], distractors) if has_options else ([], ())
    elif flags.question_column:  # Columns a and b are then operands.
        nearby = [p for p in question if len(p) > 1 or p.isupper()] + [p for p in nearby if p[1:]]
    options = _find_known_paths(nearby, "options")[:1] or _find_option_columns(nearby)
    question = tuple(path for path in question if path not in options)

    used = {*question, *options, *distractors, *steps, *answer, *graph}
    unused = tuple(path for path in paths if path not in used)
    # An object without a used member is checked as a whole.
    objects = set(object_names) - {path.partition(".")[0] for path in used if "." in path}
    others = (path for path in unused if not has_role(path, "steps", "answer"))
    roots = dict.fromkeys(root if (root := p.partition(".")[0]) in objects else p for p in others)
    passages = tuple(path for path in roots if not (path in used or METADATA.fullmatch(path)))
    passages = () if flags.has_flag("question") or paths == GSM_HARD_FIELDS else passages
    return Schema(question, options, distractors, steps, answer, graph, unused, passages)


def merge_schemas(schemas: Sequence[Schema]) -> dict[str, list[str]]:
    """Returns the paths in `schemas` under "question", "steps", "answer" and "ignored"."""
    rows = ((s.question + s.options + s.distractors, s.steps, s.answer, s.unused) for s in schemas)
    columns = (list(dict.fromkeys(sum(column, ()))) for column in zip(*rows, strict=True))
    return dict(zip((*ROLES, "ignored"), columns, strict=False))


def list_flagged_names(role: str, flags: DataOptions) -> Sequence[str]:
    """Returns the field names that occur in --<role>_template, or else in --<role>_column."""
    if (source := flags.get_template(role)) is not None:
        return compile_template(role, source).field_names
    return [name for name in (flags.get_column(role) or "").split(",") if name.strip()]


def list_members(item: dict[str, object], leaf_type: type = object) -> list[str]:
    """Returns the members of `item` that are not annotations and contain a `leaf_type` value."""
    names = (name for name in item if name.lower() == "title" or not ANNOTATION.fullmatch(name))
    return [n for n in names if any(isinstance(leaf, leaf_type) for leaf in list_leaves(item[n]))]


def quote_paths(paths: Sequence[str]) -> str:
    return ", ".join(repr(path[:40]) for path in paths[:20]) + (", ..." if paths[20:] else "")


def _find_flagged_paths(paths: Sequence[str], role: str, flags: DataOptions) -> Paths:
    by_name = {normalize_name(path): path for path in reversed(paths)}
    names, column = list_flagged_names(role, flags), flags.get_column(role)
    if column and normalize_name(column) in by_name:  # A field's own name may contain a comma.
        names = [column]
    missing = [name for name in names if normalize_name(name) not in by_name]
    # Some records may lack the steps field. `read_records` checks that not all of them do.
    if missing and column and role != "steps":
        raise CoconutError(f"--{role}_column={missing[0]} is not among {quote_paths(paths)}.")
    return tuple(by_name[normalize_name(name)] for name in names if name not in missing)


def _find_known_paths(paths: Sequence[str], role: str) -> Paths:
    """Returns the `paths` with a known name of `role`: the least nested first, then by rank."""
    known = [path for path in paths if has_role(path, role)]
    return tuple(sorted(known, key=lambda path: (_get_parent(path), get_rank(path, role))))


def _find_question_paths(paths: Sequence[str]) -> Paths:
    """Returns the paths of the passages, then of the question or of a `QUESTION_PAIRS` pair."""
    if not (question := _find_known_paths(paths, "question")[:1]):
        return ()
    parent = _get_parent(question[0])
    siblings = {normalize_name(path.removeprefix(parent)): path for path in paths}
    for first, second in QUESTION_PAIRS:
        if {first, second} <= siblings.keys() and question[0] in map(siblings.get, (first, second)):
            question = siblings[first], siblings[second]
    passages = (p for p in _find_known_paths(paths, "passage") if parent.startswith(_get_parent(p)))
    return *passages, *question


def _find_option_columns(paths: Sequence[str]) -> Paths:
    """Returns columns such as A, B and C, or option_1 and option_2, sorted by label."""
    matches = {path: OPTION_COLUMN.fullmatch(normalize_name(path)) for path in paths}
    by_label = {match[1] or match[2]: path for path, match in matches.items() if match}
    labels = "".join(sorted(by_label))
    is_sequence = any(x.startswith(labels) for x in ("abcdefghij", "0123456789", "123456789"))
    return tuple(by_label[label] for label in labels) if is_sequence and len(labels) > 1 else ()


def _get_parent(path: str) -> str:
    """Returns the path of the object that contains `path`, with a trailing dot, or "" if none."""
    parent, dot, name = path.rpartition(".")
    return _get_parent(parent) if dot and name.lower() in INNER_TEXT_FIELDS else parent + dot

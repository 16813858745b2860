"""Splits nested records into one record for each question, and flattens their objects and chats."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers import fields
from coconut_jax.data.readers.directories import SPLIT_WORDS
from coconut_jax.data.readers.fields import METADATA, RANKS, has_role, normalize_name
from coconut_jax.data.readers.texts import FieldValueError, join_text, transpose_columns
from coconut_jax.runtime.errors import CoconutError

CHAT_KEYS = (("role", "content"), ("from", "value"))  # The OpenAI and ShareGPT formats.
ASSISTANT_ROLES = ("assistant", "gpt", "model")

Records = Iterable[tuple[str, Any]]  # (origin, value) pairs. The origin is used in messages.
Object = dict[str, Any]


class Record(NamedTuple):
    origin: str
    source: Object  # The fields of one question, and those of the objects that contain it.
    fields: Object  # `source`, flattened: its values by dotted path.

    def get_value(self, path: str) -> Any:
        return self.fields[path] if path in self.fields else self.source.get(path)


def unwrap_document(document: Object, flags: DataOptions) -> list[Any] | None:
    """Returns the records in a file's only JSON object, or None if that is itself a record."""
    names, values = document.get("columns"), list(document.values())
    # pandas writes these two layouts: orient="split", and columns that are keyed by row index.
    if isinstance(names, list) and _contains_only(rows := document.get("data", []), list):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    keys = {tuple(column) for column in values} if _contains_only(values, dict) else set()
    if len(keys) == 1 and "".join(*keys).isdigit():
        return [{name: document[name][key] for name in document} for key in values[0]]
    if _is_keyed_collection(document):
        return [{"key": key} | item for key, item in document.items()]
    lists = [name for name, value in document.items() if _contains_only(value, dict)]
    if len(lists) == 1 and not (flags.has_flag("question") or any(map(has_role, document))):
        return _merge_items(document, lists[0], document[lists[0]])
    return None if lists else transpose_columns(document)


def split_records(records: Records, flags: DataOptions) -> Iterator[Record]:
    """Yields one `Record` for each question in `records`."""
    for origin, value in records:
        try:
            if isinstance(value, dict) and not any(map(_is_nested, value.values())):
                yield Record(origin, value, value)  # The fast path.
                continue
            for number, source in enumerate(_split_questions(value, flags), 1):
                suffix = "" if source is value else f", question {number}"
                yield Record(origin + suffix, source, _flatten_object(source))
        except (FieldValueError, RecursionError) as error:
            raise CoconutError(f"{origin}: {error}.") from error


def _is_nested(value: Any) -> bool:
    return type(value[0] if type(value) is list and value else value) is dict


def _contains_only(value: Any, item_type: type) -> bool:
    return isinstance(value, list) and {type(item) for item in value} == {item_type}


def _is_keyed_collection(value: Object) -> bool:
    names = (n for n in value if has_role(n) or n.lower() in SPLIT_WORDS or METADATA.fullmatch(n))
    return len(value) > 1 and _contains_only(list(value.values()), dict) and not any(names)


def _split_questions(record: Any, flags: DataOptions) -> list[Object]:
    """Returns `record` or, if it has no answer but a collection of questions, each question."""
    if not isinstance(record, dict):
        raise FieldValueError("should be an object with a question and an answer")
    question_names, answer_names = (
        {normalize_name(name.split(".")[0]) for name in fields.list_flagged_names(role, flags)}
        for role in ("question", "answer")
    )
    own_names = {normalize_name(name) for name, value in record.items() if not _is_nested(value)}
    has_question = not question_names and 0 in map(RANKS["question"].get, own_names)
    if has_question or not own_names.isdisjoint(answer_names or RANKS["answer"]):
        return [record]
    names = question_names - {*map(normalize_name, record)} if question_names else RANKS["question"]
    lists = {n: items for n, x in record.items() if (items := _list_questions(n, x, names))}
    if len(lists) > 1:
        raise FieldValueError(f"has examples in each of {[*lists][:9]}. Save each as its own file")
    items = [item for name in lists for item in _merge_items(record, name, lists[name])]
    return [question for item in items for question in _split_questions(item, flags)] or [record]


def _list_questions(name: str, value: Any, names: Collection[str]) -> list[Any]:
    """Returns the objects in the list or keyed collection `value`, if they have any of `names`."""
    if METADATA.fullmatch(name) or not _has_member(value, names):
        return []
    if isinstance(value, list):
        return value
    if _is_keyed_collection(value) or (name == "questions" and _is_nested([*value.values()])):
        return list(value.values())
    return [value] if any(_list_questions(n, x, names) for n, x in value.items()) else []


def _has_member(value: Any, names: Collection[str]) -> bool:
    if isinstance(value, dict):
        return any(normalize_name(n) in names or _has_member(x, names) for n, x in value.items())
    return isinstance(value, list) and any(_has_member(item, names) for item in value)


def _merge_items(parent: Object, list_name: str, items: list[Any]) -> list[Any]:
    """Adds the other fields of `parent` to each item. A shadowed one becomes parent_<name>."""
    shared = [(name, value) for name, value in parent.items() if name != list_name]
    return [
        {f"parent_{n}" if n in item else n: value for n, value in shared} | item
        if isinstance(item, dict)
        else item
        for item in items
    ]


def _flatten_object(source: Object) -> Object:
    """Returns the values in `source` by dotted path. Options and passages are not flattened."""
    flat: Object = {}
    for name, value in source.items():
        if isinstance(value, list):
            flat |= _flatten_chat(name, value) or {name: value}
        elif not (isinstance(value, dict) and value) or has_role(name, "options", "passage"):
            flat[name] = value
        elif normalize_name(name) == "targetscores":  # BIG-bench scores the correct option 1.
            correct = [option for option, score in value.items() if score == 1]
            flat |= {name: correct, f"{name}.distractors": [o for o in value if o not in correct]}
        else:
            flat |= {f"{name}.{path}": x for path, x in _flatten_object(value).items()}
    return flat


def _flatten_chat(name: str, turns: list[Any]) -> Object | None:
    """Returns the prompt and the final assistant turn, or None if `turns` are not a chat."""
    for role_key, content_key in CHAT_KEYS if turns else ():
        if all(isinstance(turn, dict) and turn.keys() >= {role_key, content_key} for turn in turns):
            texts = [join_text(turn[content_key], "text") for turn in turns]
            if turns[-1][role_key] not in ASSISTANT_ROLES or len(turns) == 1:
                return {name: "\n".join(texts)}
            return {name: "\n".join(texts[:-1]), f"{name}.assistant": texts[-1]}
    return None

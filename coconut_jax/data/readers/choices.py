"""Parses multiple-choice options, and converts answers that are option indices to labels."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from coconut_jax.data.readers.texts import FieldValueError, parse_list, to_text, transpose_columns
from coconut_jax.runtime.errors import CoconutError

LABELLED_OPTION = re.compile(r"\(?([A-Za-z])\s?[).:]\s*(.*)", re.DOTALL)  # "A)12 min" or "(b) red".
SMALL_INTEGER = re.compile(r"[0-9]{1,3}(\.0)?")
LABELS = [a + b for a in ("", *string.ascii_uppercase) for b in string.ascii_uppercase]


class Option(NamedTuple):
    label: str
    text: str

    @property
    def line(self) -> str:
        """The option as a line of the question, such as "A) red"."""
        return f"{self.label}) {self.text}" if self.label else self.text


def read_options(value: Any) -> list[Option]:
    """Parses strings, objects with "label" and "text" members, or an object of texts by label."""
    items = transpose_columns(value) or parse_list(value)
    if items is None:
        pairs = value.items() if isinstance(value, dict) else [("", value)]
        return [Option(label, text) for label, x in pairs if (text := to_text(x))]
    if items and all(isinstance(item, dict) for item in items):
        objects = [{name.lower(): x for name, x in item.items()} for item in items]
        items = [members.get("text", members) for members in objects]
        labels = [members.get("label") for members in objects]
        if all(isinstance(label, str) for label in labels) and len(set(labels)) == len(labels):
            return read_options(dict(zip(labels, items, strict=True)))
    if len(texts := list(map(to_text, items))) > len(LABELS):
        raise FieldValueError(f"has {len(texts):,} options. The limit is {len(LABELS)}")
    matches = [match for text in texts if (match := LABELLED_OPTION.fullmatch(text))]
    if [match[1].upper() for match in matches] == LABELS[: len(texts)]:
        return [Option(match[1], match[2]) for match in matches]
    return [Option(label, text) for label, text in zip(LABELS, texts, strict=False) if text]


def convert_index(
    answer: str, options: Sequence[Option], answers_are: str | None
) -> dict[str, str]:
    """Returns what `answer` becomes under each valid value of --answers_are, if it is an index."""
    if len(options) < 2 or not SMALL_INTEGER.fullmatch(answer) or answer in dict(options):
        return {}
    number = answer.removesuffix(".0")
    answers = {"text": answer} if any(o.text in (answer, number) for o in options) else {}
    for name, index in ("from_0", int(number)), ("from_1", int(number) - 1):
        answers |= {name: options[index].label} if 0 <= index < len(options) else {}
    if answers_are not in (None, "text", *answers):
        raise CoconutError(f"the answer {answer} is no index with --answers_are={answers_are}.")
    return {answers_are: answers.get(answers_are, answer)} if answers_are else answers or {"": ""}

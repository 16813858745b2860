"""Extracts the first answer that a free-form reply marks. Unmarked prose is never interpreted.

The gold answer's form decides where a span may end. Its value is never searched for.
"""

import functools
import re

from coconut_jax.data.example import Example
from coconut_jax.inference.equivalence import (
    NUMBER_WORDS,
    UNIT,
    find_option,
    parse_options,
    split_unit,
)

THINKING = re.compile(r"\A(?:(?!<think>).)*?</think>|<think>.*?(?:</think>|\Z)", re.DOTALL)
QUESTION_HEADING = re.compile(
    r"(?:^[^\w\n]*|(?<=[.!] )\**|\b(?=another|next|new))(?:(?:another|next|new|follow-up) )?"
    r"(?:question|q|problem|exercise|example|user|human)(?: ?#?\d+)?[*\]> ]*(?:[:.]|$)[*\s]*",
    re.IGNORECASE | re.MULTILINE,
)
# A phrase must begin a clause, which excludes "I doubt that the answer is 5".
ANSWER_PHRASE = (
    r"(?:^|[^\w\s]|\d|(?=(?-i:The))|\b(?:so|thus|therefore|hence|and|means"
    r"|(?:I|we) (?:can )?(?:think|believe|see|find|conclude))(?: that)?) ?(?:the|my|our) "
    r"(?:(?:final |correct |right )?answer(?: to th\w+ \w+)?|correct (?:option|choice))"
    r"\**(?: is\b\**:?|:)"
)
ANSWER_LABEL = (
    r"(?:^|(?<=[.!] )|(?=final))[#*\"{ ]{0,8}(?:final |correct )?answer[*\" ]*(?::|$|(?<= )is\b:?)"
)
# Text with balanced braces, to a depth of 10.
BALANCED = functools.reduce(lambda inner, _: rf"(?:\\.|[^{{}}]|\{{{inner}\}})*+", range(10), "")
BOX = rf"\\(?:boxed|fbox) ?\{{({BALANCED})\}}"
BOX_LIST = rf"{BOX}(?:[$ ]*(?:\\\))?(?:,|,? ?(?:and|or)\b)[$ ]*(?:\\\()?(?:\w ?= ?)?{BOX})*"
# Matches a box, shown as "@", that the surrounding text negates or makes part of an expression.
PARTIAL_BOX = re.compile(
    r"(?:(?:\b(?:not|or|than|least|most)|n't|\w ?[-+/^<>])[$ ]*|[-\d])@"
    r"|@[$ ]*(?:,? ?or\b|[-+*/^] ?[\d\\{]|\\(?:pi|sqrt|times|cdot)|is (?:not|wrong|incorrect))"
)
MARK = re.compile(
    rf"(?P<box>{BOX_LIST})|<answer>(?P<tag>(?:(?!<answer>)[\s\S])*?)(?:</answer>|\Z)"
    rf"|{ANSWER_PHRASE}|{ANSWER_LABEL}|(?<![^\s.>])(?P<hashes>#{{3,4}})(?!#)",
    re.IGNORECASE | re.MULTILINE,
)
# After hashes, this distinguishes an answer from a Markdown heading.
SHORT_ANSWER = re.compile(r" *(?:(?!\W*\d+[.):]\W)[^a-z]*\d|\W*(?:[a-z]|yes|no)\W*$)", re.I)
SPAN_END = re.compile(
    r"\n|(?<=[.!])(?<!\b(?:Mr|Ms|Dr|St|Mt)\.)(?<!\bMrs\.) +(?=[A-Z])|,? (?:because|since) |, not "
    r"|(?i:(?<=\byes)|(?<=\bno)), (?=(?:it|the|he|she|they) )"
)
COUNTED_NOUN = re.compile(r"(.*\d[^a-z]*?)((?: [a-z]{2,}(?:/[a-z]+)?){1,4})")
# The words that change or retract the value before them.
MODIFIER = re.compile(
    rf"\b(?:{NUMBER_WORDS}|or|and|not|no|but|if|is|than|least|most|plus|minus|over|by|to|pi|root"
    r"|squared|cubed|factorial|\w*(?:half|halve|third|quarter|(?<!mon)th|ty|illion)|dozen"
    r"|hundred|thousand|lakh|crore|negative|wrong|incorrect)s?\b"
)
MAX_SPAN_LENGTH = 2000


def truncate_at_next_question(reply: str, question: str) -> str:
    """Returns `reply` up to the first question other than `question` that it introduces."""
    for heading in QUESTION_HEADING.finditer(reply):
        if not (question and reply.startswith(question, heading.end())):
            return reply[: heading.start()]
    return reply


def extract_answer(reply: str, example: Example) -> str | None:
    """Returns the first answer that `reply` marks, or None if it marks none."""
    text = truncate_at_next_question(THINKING.sub("", reply), example.question).strip()
    spans = (_read_span(mark, example) for mark in MARK.finditer(text))
    if (span := next(filter(None, spans), None)) is None:
        return None
    options = parse_options(example)
    value = _remove_counted_noun(
        span, next(iter(options.values()), example.answer), example.question
    )
    if options:
        return find_option(span, options) or find_option(value, options) or span
    option = re.fullmatch(r"\(?([A-Z]) ?\) ([^()]+)", span)  # The question may omit the options.
    is_label = option and len(example.answer) == 1 and not MODIFIER.search(option[2])
    return option[1] if option and is_label else value


def _read_span(mark: re.Match[str], example: Example) -> str:
    """Returns the answer that `mark` marks, or "" if it only introduces other text."""
    text, rest = mark.string, mark.string[mark.end() : mark.end() + MAX_SPAN_LENGTH]
    if mark["box"]:
        answer = ", ".join(re.findall(BOX, mark["box"])).strip()
        context = f"{text[: mark.start()][-20:]}@{rest[:20]}"
        return answer and (context.replace("@", mark[0]) if PARTIAL_BOX.search(context) else answer)
    if mark["tag"] is not None:
        return extract_answer(mark["tag"], example) or mark["tag"].strip()
    if not mark["hashes"]:
        return _read_statement(rest, example)
    line = rest.partition("\n")[0]
    is_final = line == rest and text.count(mark["hashes"]) == 1 and ": " not in line
    return _read_statement(line, example) if is_final or SHORT_ANSWER.match(line) else ""


def _read_statement(text: str, example: Example) -> str:
    """Returns the first sentence of `text`, or as many as the gold answer or an option has."""
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|\\[\[\]]|\$\$", "", text).strip()
    ends = [end.start() for end in SPAN_END.finditer(text)] + [len(text)]
    options = parse_options(example)
    end_count = max(len(SPAN_END.findall(gold)) for gold in (example.answer, *options.values()))
    spans = [text[:end].strip() for end in ends[: end_count + 1 + bool(options)]]
    if options:  # In "A. Paris", "Paris" belongs to the span if it is the text of any option.
        named = [
            s for s in spans if any(find_option(x, options) for x in (s, s.partition(". ")[2]))
        ]
        spans = named or spans[:1]
    span = spans[-1]
    defers = MARK.search(span) and not re.match(r"\W*\d", span)
    return "" if defers or span.endswith(":") else span.removesuffix(".")


def _remove_counted_noun(span: str, gold: str, question: str) -> str:
    """Returns the "12" of "12 red apples", if a word is a unit, a plural or in `question`.

    `gold` must be a number or a formula, without a unit that those words could contradict.
    """
    (value, unit), (gold, gold_unit) = split_unit(span), split_unit(gold)
    match, is_mathematics = COUNTED_NOUN.fullmatch(value), re.fullmatch(r"[^a-z]+|.*\\.*", gold)
    if not (match and is_mathematics) or unit or gold_unit not in ("", split_unit(match[1])[1]):
        return span
    noun, words = rf"(?!mg){UNIT}(?:/.*)?|\w{{2,}}[^su]s|people|children", match[2].split()
    is_noun = any(re.fullmatch(noun, w) or (len(w) > 3 and w in question.lower()) for w in words)
    return match[1] if is_noun and not MODIFIER.search(match[2]) else span

"""Decides whether two answers are the same: as text, as numbers, as formulas or as options."""

import functools
import importlib
import re
import threading
import unicodedata
from fractions import Fraction

from coconut_jax.data.example import Example
from coconut_jax.data.readers.solutions import strip_markup

UNIT = (
    r"(?:%|°[cf]?|(?:square |cubic )?(?:[cmk]?m|[mk]?g|ml|mph|ft|feet|inch|dollar|cent|euro"
    r"|unit|second|minute|hour|day|week|month|year|mile|meter|metre|gram|pound|liter|litre))"
)
# In a formula, "m" and "g" are variables, so they are units only after a number and a space.
QUANTITY = re.compile(
    rf"([-+\d./e]+ |(?:.*\d[^a-z]*?|.*\\pi )(?!m?g\b|m\b))({UNIT}(?:\^[23])?)(?:(?<!\bm)e?s)?"
)
NUMBER = re.compile(
    r"[-+]?(?=\.?\d)\d{0,400}(?:/0*[1-9]\d{0,400}|(?:\.\d{0,400})?(?:e[-+]?\d{1,3})?)"
)
NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen"
    "|sixteen|seventeen|eighteen|nineteen|twenty"
)
SCALES = {"thousand": "e3", "million": "e6", "billion": "e9"}
CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound"}
# Maps each pattern to its replacement, in order, so that a quantity has one notation.
NOTATION = {
    r" ?\\(?:text|mathrm|mbox)\{ ?([^{}]*?) ?\}": r" \1",
    r"\\[,;!]|\\(?=[$%])|\{(?=,\})|(?<=\{,)\}": "",
    r"\u2212|\bnegative ": "-",
    r" ?\^\{?\\circ\}?| degrees?$": "°",
    r" percent$": "%",
    r"(?<![\d,.(\[{])\d{1,3}(?:,\d{3})+(?![\d)\]])": lambda match: match[0].replace(",", ""),
    r"^(-?)([$€£]) ?(-?[\d.]+(?: \w+illion)?)$": lambda m: f"{m[1]}{m[3]} {CURRENCIES[m[2]]}",
    rf"(?<=\d) ({'|'.join(SCALES)})\b": lambda match: SCALES[match[1]],
    rf"^({NUMBER_WORDS})$": lambda match: str(NUMBER_WORDS.split("|").index(match[1])),
    r"^(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}(?=$| (?!mg)[a-z]{2})": r"\1\2/\3",
    r"^(-?\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"(?:\\?sqrt|\u221a) ?(?:\(([^()]*)\)|(\d+))": r"\\sqrt{\1\2}",
    r"(?<![\\a-z])(pi|sin|cos|tan|log|ln)\b|\u03c0": lambda match: f"\\{match[1] or 'pi'} ",
    r"\*\*": "^",
    r"\u00d7": "*",
}
MEMBERSHIP = re.compile(r"\w+ is an? (\w+)")  # ProsQA's answers.
# Matches the "x =" and the "2 + 3 =" of "x = 2 + 3 = 5", but not the left side of "2x = 10".
LEFT_SIDE = re.compile(
    r"(?:^|(?<=,))(?: *(?:\\?[a-z]+(?:_\S+|\(\w\))?|(?:[-+*/^$.()\d ]|,\d{3}|\\times)+) ?= *)+"
)
OPTION_LINE = re.compile(r"^\(?([A-Za-z]{1,2}|\d) ?[).] (.+)$", re.MULTILINE)
INLINE_LABEL = re.compile(r"(?: ?[,;] ?|\s)\(?([A-Za-z])(?: ?\) ?|[.:] )")
FORMULA_SYMBOL = re.compile(r"\\[a-z]|[\^=<>]|\d!|\b\d*[a-z] ?[-+*/]|[-+*/] ?\d*[a-z]\b")
# Math-Verify would misread these: "seat" as a product that equals "east", and "3 4" as 7.
NON_FORMULA = re.compile(
    r"(?<![\\a-z])(?!\w*matrix)[a-z]{3}|['$]|boxed|dots|\.\.|quad|mod|\d_|(?<![_^])\d\\? \d"
)
MAX_FORMULA_LENGTH, FORMULA_TIMEOUT_SECONDS, FORMULA_DIGITS = 300, 5, 100


@functools.lru_cache(maxsize=2**16)
def normalize_text(text: str) -> str:
    """Removes case, markup, outer quotes and brackets, a leading article and a final period."""
    text, previous = unicodedata.normalize("NFC", text), None
    while text != previous:
        previous, text = text, re.sub(r"(?<!\.)\.$|(?<=[^\W\d]{2})!$", "", strip_markup(text))
        if enclosed := re.fullmatch(r"""["'“]([^"“”]+)["'”]|\((\w)\)|\\boxed\{(.+)\}""", text):
            text = enclosed[enclosed.lastindex or 0]
    text = " ".join(text.casefold().split())
    return re.sub(r"^(?:an?|the) (?=[^\W\d]{2})", "", text) or previous


@functools.lru_cache(maxsize=2**16)
def split_unit(text: str) -> tuple[str, str]:
    """Returns `text` in a standard notation without its unit, and the unit in the singular."""
    text = normalize_text(text)
    for pattern, replacement in () if text.isdigit() else NOTATION.items():
        text = re.sub(pattern, replacement, text).strip()  # type: ignore[call-overload]
    quantity = QUANTITY.fullmatch(text) if len(text) <= MAX_FORMULA_LENGTH else None
    return (quantity[1].strip(), quantity[2]) if quantity else (text, "")


def parse_number(text: str) -> Fraction | None:
    """Returns None unless all of `text` is one number, with any unit. "0011" is a bit string."""
    value = split_unit(text)[0]
    is_number = NUMBER.fullmatch(value) and not re.fullmatch(r"0[01]{3,}", value)
    return Fraction(value) if is_number else None


def parse_options(example: Example) -> dict[str, str]:
    """Returns each option's text by its label, if the gold answer is one of the listed options."""
    options = {label.upper(): text for label, text in OPTION_LINE.findall(example.question)}
    if len(options) < 2:
        _, *parts = INLINE_LABEL.split(example.question)
        labels = "".join(parts[::2]).upper()
        if sequence := re.search(r"AB(?:C(?:D(?:EF?G?H?I?J?)?)?)?", labels):
            texts = [text.partition("\n")[0] for text in parts[1::2][sequence.start() :]]
            options = dict(zip(sequence[0], texts, strict=False))
    return options if len(options) > 1 and find_option(example.answer, options) else {}


def find_option(answer: str, options: dict[str, str]) -> str | None:
    """Returns the label of the only option that all of `answer` names: by label, text or both."""
    answer = re.sub(r"(?i)^(?:option|choice) (?=\(?\w\b)", "", strip_markup(answer))
    if (label := normalize_text(answer).strip("() ").upper()) in options:
        return label
    labels = set()
    for label, text in options.items():
        unlabelled = re.sub(rf"(?i)^\(?{label} ?[).:] ?(?=.)| \({label}\)$", "", answer)
        if any(are_equivalent(candidate, text) for candidate in {answer, unlabelled}):
            labels.add(label)
    return labels.pop() if len(labels) == 1 else None


def get_canonical_form(answer: str) -> Fraction | str:
    """Returns a value that is equal for all spellings of `answer`, for counting votes."""
    number = parse_number(LEFT_SIDE.sub("", normalize_text(answer)))
    return normalize_text(answer) if number is None else number


def are_equivalent(answer: str, gold: str, tolerance: Fraction = Fraction(0)) -> bool:
    """Compares `answer` with `gold`. Numbers may differ by `tolerance`, absolute and relative."""
    if ("=" in answer) != ("=" in gold):
        answer, gold = (LEFT_SIDE.sub("", normalize_text(text)) for text in (answer, gold))
    gold = re.sub(r"^([\d.]+) \([a-z ]+\)$", r"\1", gold)  # As in "9 (apples)".
    (answer, answer_unit), (gold, gold_unit) = split_unit(answer), split_unit(gold)
    if (answer_unit and gold_unit and answer_unit != gold_unit) or ("=" in answer) != ("=" in gold):
        return False
    if _compact_text(answer) == _compact_text(gold):
        return True
    actual, expected = parse_number(answer), parse_number(gold)
    if actual is not None and expected is not None:
        # A repeating decimal, such as 1/3, also equals itself rounded to six digits or more.
        if bool(10**400 % actual.denominator) != bool(10**400 % expected.denominator):
            tolerance = max(tolerance, Fraction(5, 10**6))
        error = abs(actual - expected)
        return not error or (error < tolerance and error < tolerance * abs(expected))
    if membership := MEMBERSHIP.fullmatch(gold):
        return answer == membership[1]
    both = f"{answer}\n{gold}"
    # Math-Verify reads a list as a set, which would make "4, 4" equal to "4".
    if answer.count(",") != gold.count(",") and not re.search(r"\\pm|[<>]|\\[lg]eq?\b", both):
        return False
    is_mathematics = FORMULA_SYMBOL.search(both) and not NON_FORMULA.search(both)
    return bool(is_mathematics) and _are_equal_formulas(answer, gold)


def _compact_text(text: str) -> str:
    """Removes the spaces around operators, and maps true to yes."""
    text = re.sub(r" ?([-+*/^=,:()]) ?", r"\1", text)
    return {"true": "yes", "false": "no"}.get(text, text)


def _are_equal_formulas(answer: str, gold: str) -> bool:
    """Compares two formulas exactly, with Hugging Face's Math-Verify."""
    if max(len(answer), len(gold)) > MAX_FORMULA_LENGTH:
        return False
    math_verify = importlib.import_module("math_verify")  # It loads SymPy, which takes a second.
    # Its timeout is a signal, which only the main thread can receive.
    is_main_thread = threading.current_thread() is threading.main_thread()
    timeout = FORMULA_TIMEOUT_SECONDS if is_main_thread else None
    config = math_verify.LatexExtractionConfig(  # Its `units` would drop the "h" of "\pi h".
        normalization_config=math_verify.LatexNormalizationConfig(
            units=False, malformed_operators=True
        )
    )
    expected, actual = (
        math_verify.parse(f"$${formula}$$", [config], "no_fallback", "first_match", timeout)
        for formula in map(_replace_decimals, (gold, answer))
    )
    if not math_verify.verify(expected, actual, 6, FORMULA_DIGITS, timeout_seconds=timeout):
        return False
    # It also equates any two very small numbers, and any two equations without a real solution.
    if all(getattr(x, "is_number", False) for x in expected + actual):
        return expected[0].doit().equals(actual[0].doit()) is not False
    sides = [(x.lhs - x.rhs).doit() for x in expected + actual if getattr(x, "is_Equality", False)]
    return len(sides) < 2 or bool((sides[0] / sides[1]).simplify().is_number)


def _replace_decimals(formula: str) -> str:
    """Rewrites decimals as fractions, since Math-Verify would round them to six places."""
    decimal, fraction = r"\d*\.?\d+e[-+]?\d{1,3}\b|\d*\.\d+", r"{{\frac{{{}}}{{{}}}}}".format
    return re.sub(decimal, lambda match: fraction(*Fraction(match[0]).as_integer_ratio()), formula)

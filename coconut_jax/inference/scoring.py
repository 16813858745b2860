"""The scorers that all commands use. They extract an answer, and decide whether it is correct."""

import collections
import dataclasses
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.named import NAMED_DATASETS
from coconut_jax.inference import equivalence
from coconut_jax.inference.extraction import extract_answer
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.layout import ANSWER_MARK

# A SentencePiece tokenizer decodes each line with a leading space.
MARK_AT_LINE_START = re.compile(rf"^ ?{ANSWER_MARK}", re.MULTILINE)
FINAL_ALTERNATIVES = re.compile(r"(\w+),? or (?:an? )?(\w+)\?\Z")


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Compares numbers by value, options by label or text, and words without case or markup.

    Attributes:
        name: The name of the rule, which results store under "scoring".
        tolerance: The absolute and relative tolerance for numbers.
    """

    name: str = "equivalence"
    tolerance: Fraction = Fraction(0)

    def extract_marked_answer(self, text: str) -> str:
        """Returns the answer in `text`, the output of a trained model.

        It follows the last `ANSWER_MARK` at a line start, or else the first one anywhere.
        For a free-form reply, use `extraction.extract_answer`.
        """
        *before, answer = MARK_AT_LINE_START.split(text)
        return (answer if before else text.split(ANSWER_MARK, 1)[-1]).strip()

    def is_correct(self, answer: str, example: Example) -> bool:
        if options := equivalence.parse_options(example):
            expected = equivalence.find_option(example.answer, options)
            return equivalence.find_option(answer, options) == expected
        return equivalence.are_equivalent(answer, example.answer, self.tolerance)

    def grade_answer(self, answer: str, example: Example) -> dict[str, Any]:
        """Returns the fields that begin each line of a predictions file."""
        return {
            "question": example.question,
            "expected": example.answer,
            "steps": len(example.steps),
            "correct": self.is_correct(answer, example),
        }

    def get_canonical_form(self, answer: str) -> Hashable:
        return equivalence.get_canonical_form(answer)

    def find_most_frequent(self, answers: Iterable[str]) -> tuple[str, int]:
        """Returns the most frequent of `answers`, and its count. The earliest wins a tie.

        Answers with the same canonical form are counted together.
        """
        counts: collections.Counter[Hashable] = collections.Counter()
        spellings = {}
        for answer, count in collections.Counter(answers).items():
            counts[form := self.get_canonical_form(answer)] += count
            spellings[form] = answer
        ((form, count),) = counts.most_common(1)
        return spellings[form], count

    def compute_baseline(self, examples: Sequence[Example]) -> float:
        """Returns the higher accuracy on `examples` of the majority answer and a random option."""
        _, count = self.find_most_frequent(example.answer for example in examples)
        return max(count, math.fsum(map(_compute_chance_accuracy, examples))) / len(examples)


@dataclasses.dataclass(frozen=True)
class PaperScorer(Scorer):
    """The rule of Coconut's reference code: exact match after the last "#", ignoring commas."""

    name: str = "paper"

    def extract_marked_answer(self, text: str) -> str:
        return text.rpartition("#")[2].strip()

    def is_correct(self, answer: str, example: Example) -> bool:
        return self.get_canonical_form(answer) == self.get_canonical_form(example.answer)

    def get_canonical_form(self, answer: str) -> Hashable:
        return answer.replace(",", "").strip()


DEFAULT_SCORER = Scorer()
# GSM-Hard's authors allow a difference of 0.001, since some targets have rounding error. As only
# an absolute tolerance, that would accept the answer 0 for 31 targets that are close to 0.
TEST_SET_SCORERS = {
    "svamp": DEFAULT_SCORER,
    "multiarith": DEFAULT_SCORER,
    "gsm_hard": Scorer("equivalence within 0.001", Fraction("0.001")),
}


def choose_scorer(dataset: str, is_trained: bool = True) -> Scorer:
    """Returns the scorer for `dataset`.

    If `is_trained` is true, a named dataset gets the paper's rule, so that scores are comparable
    with the paper's. That rule does not suit other data: it would drop the "#" of "C#", and treat
    "1,2" as "12".
    """
    if dataset in TEST_SET_SCORERS:
        return TEST_SET_SCORERS[dataset]
    return PaperScorer() if is_trained and dataset in NAMED_DATASETS else DEFAULT_SCORER


def score_reply(reply: str, gold: str | float, question: str = "") -> bool | None:
    r"""Returns whether the first answer that `reply` marks is `gold`, or None if it marks none.

    The marks are "The answer is", "Answer:", \boxed{}, <answer>, "####" and "###". If `question`
    lists options, an option's label and its text are equivalent.

    Example:
        print(coconut_jax.score_reply("3 / 4 = 0.75. The answer is 0.75.", "3/4"))
    """
    if not (isinstance(reply, str) and isinstance(question, str)) or gold is None:
        raise CoconutError("score_reply needs strings as reply and question, and a gold answer.")
    example = Example(question, (), str(gold))
    answer = extract_answer(reply, example)
    return None if answer is None else DEFAULT_SCORER.is_correct(answer, example)


def _compute_chance_accuracy(example: Example) -> float:
    """Returns the expected accuracy of a random option of `example`, or 0 if it has no options."""
    if options := equivalence.parse_options(example):
        return 1 / len(options)
    alternatives = FINAL_ALTERNATIVES.search(example.question[-200:].casefold())
    words = set(re.findall(r"\w+", example.answer.casefold()))
    return 0.5 if alternatives and words & set(alternatives.groups()) else 0.0

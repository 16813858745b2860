"""Accuracies and their differences, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import TypedDict

import scipy  # It imports `scipy.stats`, which takes a second, on first use.


class Accuracy(TypedDict):
    accuracy: float
    interval: list[float]  # The 95% Wilson interval.
    examples: int


class Difference(TypedDict):
    difference: float
    difference_interval: list[float]
    lost: int  # The number of examples that changed from correct to incorrect.
    gained: int  # The number that changed from incorrect to correct.


def compute_accuracy(outcomes: Sequence[bool]) -> Accuracy:
    """Returns the fraction of `outcomes` that are true, with its confidence interval."""
    correct_count, example_count = int(sum(outcomes)), len(outcomes)
    return {
        "accuracy": correct_count / example_count,
        "interval": compute_wilson_interval(correct_count, example_count),
        "examples": example_count,
    }


def compute_paired_difference(before: Sequence[bool], after: Sequence[bool]) -> Difference:
    """Returns the accuracy of `after` minus that of `before`, with the 95% Agresti-Min interval.

    Both hold the outcomes of the same examples, in the same order.
    """
    pairs = list(zip(before, after, strict=True))
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    adjusted_count = len(pairs) + 2
    center = (gained - lost) / adjusted_count
    margin = scipy.stats.norm.ppf(0.975) * math.sqrt(
        ((gained + lost + 1) / adjusted_count - center**2) / adjusted_count
    )
    return {
        "difference": (gained - lost) / len(pairs),
        "difference_interval": [max(center - float(margin), -1), min(center + float(margin), 1)],
        "lost": lost,
        "gained": gained,
    }


def compute_wilson_interval(correct_count: int, example_count: int) -> list[float]:
    """Returns the 95% Wilson interval of an accuracy. It remains valid near 0 and 1."""
    interval = scipy.stats.binomtest(correct_count, example_count).proportion_ci(method="wilson")
    return [float(bound) for bound in interval]

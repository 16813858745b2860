"""Compares rows with each other: selects a sweep's row, and pairs each row with a reference row."""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool

from coconut_jax.inference.intervals import compute_paired_difference
from coconut_jax.tools.comparison.rows import TableRow
from coconut_jax.tools.comparison.scored_run import ScoredRun

Outcomes = Bool[np.ndarray, "seed question"]


class Entry(NamedTuple):
    row: TableRow
    runs: Sequence[ScoredRun]  # One for each seed.
    sweep: Hashable  # Equal for the rows that differ only in swept values.


def compare_entries(entries: Sequence[Entry], reference_method: str) -> list[TableRow]:
    """Returns the rows of `entries`, with `selected`, `is_reference` and their differences set."""
    sweeps = collections.defaultdict(list)
    for entry in entries:
        sweeps[entry.row["dataset"], entry.sweep].append(entry)
    references: dict[str, Entry] = {}
    for (dataset, _), sweep in sweeps.items():
        best = _select_on_validation(sweep)
        if best.row["method"] == reference_method:
            references.setdefault(dataset, best).row["is_reference"] = True
    for entry in entries:
        if (reference := references.get(entry.row["dataset"])) and reference is not entry:
            _set_difference(entry, reference)
    return [entry.row for entry in entries]


def compute_difference_interval(reference: Outcomes, outcomes: Outcomes) -> list[float]:
    """Returns a 95% interval for the expected accuracy of `outcomes` minus that of `reference`.

    Seeds and questions are crossed random effects. A two-way analysis of variance estimates the
    variance of the mean that is due to each, and each gets the t quantile for its own sample size.
    Satterthwaite's pooled degrees of freedom would cover too rarely with two or three seeds.

    With one seed or one question, the interval is Agresti-Min's for the first seed.
    """
    differences = outcomes.astype(float) - reference
    seed_count, question_count = differences.shape
    if 1 in differences.shape:
        pair = reference[0].tolist(), outcomes[0].tolist()
        return compute_paired_difference(*pair)["difference_interval"]
    mean, seed_means, question_means = differences.mean(), differences.mean(1), differences.mean(0)
    residuals = differences - seed_means[:, None] - question_means + mean
    residual_variance = np.sum(residuals**2) / ((seed_count - 1) * (question_count - 1))
    # Both sample variances include the residual's share, which must be counted only once.
    seed_variance = seed_means.var(ddof=1)
    question_variance = max(question_means.var(ddof=1) - residual_variance / seed_count, 0)
    question_variance += 1 / question_count  # As in Agresti-Min, so that the width is never 0.
    margin = math.hypot(
        scipy.stats.t.ppf(0.975, seed_count - 1) * math.sqrt(seed_variance / seed_count),
        scipy.stats.t.ppf(0.975, question_count - 1)
        * math.sqrt(question_variance / question_count),
    )
    return np.clip([mean - margin, mean + margin], -1, 1).tolist()


def _select_on_validation(sweep: Sequence[Entry]) -> Entry:
    """Returns the first entry with the highest validation accuracy, and marks it among several."""
    candidates = [entry for entry in sweep if entry.row["validation_accuracy"] is not None]
    # Rounding makes equal means tie, whatever the order of their terms.
    best = max(
        candidates, key=lambda x: round(x.row["validation_accuracy"] or 0, 12), default=sweep[0]
    )
    if len(sweep) > 1 and candidates:
        best.row["selected"] = True
        if count := best.runs[0].results["overlap"].get("test_in_validation"):
            best.row["notes"].append(f"{count:,} test question(s) are in its validation split too.")
    return best


def _set_difference(entry: Entry, reference: Entry) -> None:
    if any(run.questions != entry.runs[0].questions for run in (*entry.runs, *reference.runs)):
        entry.row["notes"].append("It has no difference, since the reference had other questions.")
        return
    before, after = (np.array([run.outcomes for run in x.runs]) for x in (reference, entry))
    low, high = compute_difference_interval(before, after)
    entry.row["difference"] = float(after.mean() - before.mean())
    entry.row["difference_low"], entry.row["difference_high"] = low, high

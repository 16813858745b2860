"""When each hop appears in training, from the loss of each branch in metrics.jsonl."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from coconut_jax.methods.branches import BRANCH_METRIC

MAX_POINT_COUNT = 90


class BranchCurve(TypedDict):
    """The mean training loss of one branch, in consecutive ranges of updates."""

    stage: int
    steps: list[float]
    losses: list[float]


def collect_branch_curves(metrics: Sequence[Mapping[str, Any]]) -> list[BranchCurve]:
    """Returns a curve for each branch in `metrics`, the lines of metrics.jsonl."""
    curves = []
    for stage in itertools.count():
        name = BRANCH_METRIC.format(stage)
        if not (points := [(line["step"], line[name]) for line in metrics if name in line]):
            break
        bins = np.array_split(np.array(points), min(len(points), MAX_POINT_COUNT))
        steps, losses = np.array([part.mean(0) for part in bins]).T.tolist()
        curves.append(BranchCurve(stage=stage, steps=steps, losses=losses))
    return curves

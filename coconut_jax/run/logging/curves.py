"""The training curves: loss and validation accuracy, stage by stage."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coconut_jax.runtime.plotting import (
    BASELINE_LABEL,
    PRIMARY_COLOR,
    escape_label,
    get_series_style,
)

Metrics = Sequence[dict[str, Any]]  # Lines of metrics.jsonl.

SMOOTHED_POINT_COUNT = 150


def plot_curves(metrics: Metrics, majority: float, title: str, metric: str | None = None) -> Figure:
    """Plots the loss, or `metric` in its place, above the validation accuracy."""
    updates = [record for record in metrics if "loss" in record]
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    loss, accuracy = figure.subplots(2, sharex=True)
    figure.suptitle(escape_label(title), wrap=True)
    if updates and metric:
        _plot_metric(loss, updates, metric)
    else:
        _plot_losses(loss, updates)
    _plot_validation(
        accuracy, [record for record in metrics if "validation_accuracy" in record], majority
    )

    starts = {record["stage"]: record["step"] - 1 for record in reversed(updates)}
    for axes, start in itertools.product((loss, accuracy), starts.values()):
        axes.axvline(start, color="0.6", linestyle=":", linewidth=1)
    stages = loss.secondary_xaxis("top")
    stages.set_ticks(list(starts.values()), labels=[str(stage) for stage in starts])
    stages.set_xlabel("start of stage")
    return figure


def _plot_losses(axes: Axes, updates: Metrics) -> None:
    """Plots the total loss and, if it has several terms, each of them."""
    terms = list(
        dict.fromkeys(key for record in updates for key in record if key.startswith("loss_"))
    )
    keys, bin_size = (
        ["loss", *terms] if len(terms) > 1 else ["loss"],
        1 + len(updates) // SMOOTHED_POINT_COUNT,
    )
    legend = {}
    for _, group in itertools.groupby(updates, lambda record: record["stage"]):
        stage = list(group)
        for index, key in enumerate(keys):
            points = np.array([(record["step"], record[key]) for record in stage if key in record])
            if not len(points):
                continue
            if key == "loss":
                axes.plot(*points.T, color=PRIMARY_COLOR, alpha=0.2, linewidth=0.5)
            bins = np.array_split(points, max(1, len(points) // bin_size))
            style: dict[str, Any] = get_series_style(index) | {
                "marker": "." if len(bins) < 5 else ""
            }
            (line,) = axes.plot(*np.array([part.mean(0) for part in bins]).T, **style)
            legend["total loss" if key == "loss" else escape_label(key.removeprefix("loss_"))] = (
                line
            )
    if len(legend) > 1:
        axes.legend(legend.values(), legend)
    is_positive = all(record.get(key, 1) > 0 for record in updates for key in keys)
    axes.set(ylabel="training loss", yscale="log" if is_positive else "linear")


def _plot_metric(axes: Axes, updates: Metrics, name: str) -> None:
    points = np.array([(record["step"], record[name]) for record in updates])
    bins = np.array_split(points, min(len(points), SMOOTHED_POINT_COUNT // 5))
    axes.plot(*points.T, color=PRIMARY_COLOR, alpha=0.2, linewidth=0.5)
    axes.plot(*np.array([part.mean(0) for part in bins]).T, color=PRIMARY_COLOR, marker=".")
    axes.set(ylabel=f"mean {escape_label(name)}")


def _plot_validation(axes: Axes, validations: Metrics, majority: float) -> None:
    steps = [record["step"] for record in validations]
    middle, low, high = (
        100 * np.array([record[f"validation_{name}"] for record in validations])
        for name in ("accuracy", "low", "high")
    )
    spread = np.abs([middle - low, high - middle])
    axes.errorbar(
        steps, middle, spread, color=PRIMARY_COLOR, marker="o", markersize=4, elinewidth=0.8
    )
    axes.axhline(100 * majority, color="black", linestyle="--", linewidth=1, label=BASELINE_LABEL)
    axes.legend()
    axes.set(xlabel="update", ylabel="validation accuracy (%)\nwith 95% interval", ylim=(-3, 103))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", color="0.9")

"""The training curves: loss and validation accuracy, stage by stage."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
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
        _plot_smoothed(loss, updates, metric, 0, 1 + 5 * len(updates) // SMOOTHED_POINT_COUNT)
        loss.set(ylabel=f"mean {escape_label(metric)}")
    else:
        _plot_losses(loss, updates)
    _plot_validation(accuracy, metrics, majority)

    starts = {record["stage"]: record["step"] - 1 for record in reversed(updates)}
    for axes, start in itertools.product((loss, accuracy), starts.values()):
        axes.axvline(start, color="0.6", linestyle=":", linewidth=1)
    stages = loss.secondary_xaxis("top")
    stages.set_ticks(list(starts.values()), labels=[str(stage) for stage in starts])
    stages.set_xlabel("start of stage")
    return figure


def _plot_losses(axes: Axes, updates: Metrics) -> None:
    """Plots the total loss and, if it has several terms, each of them."""
    terms = dict.fromkeys(key for record in updates for key in record if key.startswith("loss_"))
    keys = ["loss", *terms] if len(terms) > 1 else ["loss"]
    bin_size, legend = 1 + len(updates) // SMOOTHED_POINT_COUNT, {}
    for _, group in itertools.groupby(updates, lambda record: record["stage"]):
        stage = list(group)
        for index, key in enumerate(keys):
            if records := [record for record in stage if key in record]:
                label = escape_label(key.removeprefix("loss_")) if index else "total loss"
                legend[label] = _plot_smoothed(axes, records, key, index, bin_size)
    if len(legend) > 1:
        axes.legend(legend.values(), legend)
    is_positive = all(record.get(key, 1) > 0 for record in updates for key in keys)
    axes.set(ylabel="training loss", yscale="log" if is_positive else "linear")


def _plot_smoothed(axes: Axes, updates: Metrics, key: str, index: int, bin_size: int) -> Line2D:
    """Plots the means of `key` over bins of `updates`. The series of `index` 0 shows all values."""
    points = np.array([(record["step"], record[key]) for record in updates])
    if index == 0:
        axes.plot(*points.T, color=PRIMARY_COLOR, alpha=0.2, linewidth=0.5)
    bins = np.array_split(points, max(1, len(points) // bin_size))
    style: dict[str, Any] = get_series_style(index) | {"marker": "." if len(bins) < 5 else ""}
    return axes.plot(*np.array([part.mean(0) for part in bins]).T, **style)[0]


def _plot_validation(axes: Axes, metrics: Metrics, majority: float) -> None:
    validations = [record for record in metrics if "validation_accuracy" in record]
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

"""A comparison's plots."""

import collections
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coconut_jax.runtime.plotting import (
    BASELINE_LABEL,
    escape_label,
    get_series_style,
)
from coconut_jax.tools.comparison.rows import (
    TableRow,
    describe_spread,
    describe_swept_values,
    group_by_dataset,
)

SHORTCUT_LABEL = "best shortcut"


def _choose_style(
    row: TableRow, rows: Sequence[TableRow], get_label: Callable[[TableRow], str]
) -> dict[str, Any]:
    """Returns the style of `row` in a figure of `rows` whose legend has the labels of `get_label`.

    The color is the method's, in every figure. The line and the marker distinguish the labels.
    """
    labels = list(dict.fromkeys(map(get_label, rows)))
    return get_series_style(labels.index(get_label(row))) | {"color": _choose_color(row, rows)}


def _choose_color(row: TableRow, rows: Sequence[TableRow]) -> str:
    methods = list(dict.fromkeys(other["method"] for other in rows))
    return str(get_series_style(methods.index(row["method"]))["color"])


def _compute_error_bars(rows: Sequence[TableRow]) -> tuple[np.ndarray, np.ndarray]:
    middle, low, high = 100 * np.array([(r["accuracy"], r["low"], r["high"]) for r in rows]).T
    return middle, np.abs([middle - low, high - middle])


def plot_table(rows: Sequence[TableRow], preset: str) -> Figure:
    groups = group_by_dataset(rows)
    heights = [0.9 + 0.27 * len(group) for _, group in groups]
    figure = Figure(figsize=(10, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(f"Preset {preset}. Accuracy is shown with {describe_spread(rows)}.")
    grid = figure.subplots(
        len(groups), 3, squeeze=False, sharey="row", height_ratios=heights, width_ratios=(3, 1, 1)
    )
    for (title, group), (accuracy, tokens, time) in zip(groups, grid, strict=True):
        positions, colors = np.arange(len(group)), [_choose_color(row, rows) for row in group]
        _plot_accuracy(accuracy, group, colors)
        accuracy.set_title(escape_label(title), loc="left")
        accuracy.set_yticks(positions, list(map(_get_row_label, group)))
        accuracy.set_ylim(len(group) - 0.5, -0.5)
        tokens.barh(positions, [row["new_tokens"] for row in group], 0.6, color=colors)
        tokens.set_xlabel("new tokens")
        time.barh(
            positions, [1000 * row["seconds_per_question"] for row in group], 0.6, color=colors
        )
        time.set_xlabel("ms a question")
    return figure


def _plot_accuracy(axes: Axes, rows: Sequence[TableRow], colors: Sequence[str]) -> None:
    for index, (row, color) in enumerate(zip(rows, colors, strict=True)):
        middle, spread = _compute_error_bars([row])
        axes.errorbar(middle, [index], xerr=spread, fmt="o", color=color, capsize=2)
    published = [(i, row["paper_accuracy"]) for i, row in enumerate(rows)]
    if paper := [(100 * accuracy, i) for i, accuracy in published if accuracy]:
        axes.plot(
            *zip(*paper, strict=True), "D", color="black", fillstyle="none", label="published"
        )
    if shortcut := rows[0]["shortcut"]:
        axes.axvline(100 * shortcut, color="black", linestyle=":", label=SHORTCUT_LABEL)
    axes.axvline(100 * rows[0]["majority"], color="0.45", linestyle="--", label=BASELINE_LABEL)
    axes.legend(fontsize="small")
    axes.set(xlabel="accuracy (%)", xlim=(-2, 102))
    axes.grid(color="0.9")


def plot_tokens(rows: Sequence[TableRow]) -> Figure:
    return _plot_against_cost(rows, "new tokens a question", lambda row: row["new_tokens"])


def plot_latency(rows: Sequence[TableRow]) -> Figure:
    label = "decoding time, ms a question, in batches"
    return _plot_against_cost(rows, label, lambda row: 1000 * row["seconds_per_question"])


def plot_layer_applications(rows: Sequence[TableRow]) -> Figure:
    label = "layer applications a question"
    return _plot_against_cost(rows, label, lambda row: row["layer_applications"])


def _plot_against_cost(
    rows: Sequence[TableRow], cost_label: str, get_cost: Callable[[TableRow], float]
) -> Figure:
    """Plots accuracy against a cost of decoding. Over a tenfold range, it is logarithmic."""
    groups = group_by_dataset(rows)
    height = max(4, 0.6 + 0.22 * len(set(map(_get_row_label, rows))))
    figure = Figure(figsize=(4.5 + 4.5 * len(groups), height), layout="constrained")
    for (title, group), axes in zip(
        groups, figure.subplots(1, len(groups), squeeze=False)[0], strict=True
    ):
        for row in group:
            style = _choose_style(row, rows, _get_row_label) | {"linestyle": "", "capsize": 2}
            label = _get_row_label(row)
            axes.errorbar(get_cost(row), *_compute_error_bars([row]), label=label, **style)
        if (max_cost := max(map(get_cost, group))) > 10 * max(min(map(get_cost, group)), 1):
            axes.set_xscale("symlog", linthresh=10)
        axes.set(xlabel=cost_label, xlim=(0, 1.2 * max_cost or 1), ylim=(-2, 102))
        axes.set_ylabel(f"accuracy (%), with\n{describe_spread(rows)}")
        axes.set_title(escape_label(title), fontsize=10)
        axes.grid(color="0.9")
    _add_legend(figure, loc="outside right center", fontsize="small")
    return figure


def plot_sweep(rows: Sequence[TableRow], preset: str, swept: str) -> Figure:
    """Plots accuracy against `swept`. A method that does not use it is a horizontal line."""
    groups = group_by_dataset(rows)
    values = list(dict.fromkeys(row["value"] for row in rows if row["swept"]))
    are_numbers = all(type(value) in (int, float) for value in values)
    position_by_value = {value: value if are_numbers else i for i, value in enumerate(values)}
    figure = Figure(figsize=(4.5 + 4.5 * len(groups), 4), layout="constrained")
    grid = figure.subplots(1, len(groups), squeeze=False)[0]
    for (title, group), axes in zip(groups, grid, strict=True):
        series = collections.defaultdict(list)
        for row in group:
            series[_get_series_label(row)].append(row)
        for label, line in series.items():
            line.sort(key=lambda row: position_by_value.get(row["value"], 0))
            style = _choose_style(line[0], rows, _get_series_label) | {"label": label}
            if line[0]["swept"]:
                positions = [position_by_value[row["value"]] for row in line]
                axes.errorbar(positions, *_compute_error_bars(line), capsize=2, **style)
            else:
                axes.axhline(100 * line[0]["accuracy"], **style | {"marker": ""})
        for row in group:
            if row["selected"] and row["swept"]:
                point = position_by_value[row["value"]], 100 * row["accuracy"]
                axes.plot(*point, "ko", fillstyle="none", markersize=14, label="best on validation")
        axes.axhline(
            100 * group[0]["majority"], color="0.8", linewidth=3, zorder=0, label=BASELINE_LABEL
        )
        if are_numbers and min(values) > 0 and max(values) >= 8 * min(values):
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(
            list(position_by_value.values()), [escape_label(str(value)) for value in values]
        )
        axes.set(xlabel=swept.replace("_", " "), ylabel="accuracy (%)", ylim=(-2, 102))
        axes.set_title(f"{escape_label(title)}\npreset {preset}", fontsize=10)
    _add_legend(figure, loc="outside right upper")
    return figure


def plot_steps(rows: Sequence[TableRow], preset: str) -> Figure:
    """Plots accuracy against proof length, with a panel for each value of the last sweep."""
    groups = group_by_dataset(rows)
    values = list(dict.fromkeys(row["value"] for row in rows if row["swept"])) or [None]
    figure = Figure(figsize=(4 + 3.2 * len(values), 0.6 + 3.2 * len(groups)), layout="constrained")
    over_seeds = ", with the range over seeds" if len(rows[0]["seeds"]) > 1 else ""
    figure.suptitle(f"Preset {preset}{over_seeds}", fontsize=10)
    grid = figure.subplots(len(groups), len(values), squeeze=False, sharey=True)
    for (title, group), panels in zip(groups, grid, strict=True):
        for value, axes in zip(values, panels, strict=True):
            shown = [row for row in group if not row["swept"] or row["value"] == value]
            for row in shown:
                _plot_by_steps(axes, row, _choose_style(row, rows, _get_series_label))
            if shortcut := group[0]["shortcut"]:
                axes.axhline(
                    100 * shortcut, color="0.8", linewidth=3, zorder=0, label=SHORTCUT_LABEL
                )
            swept = next((f"\n{row['swept']} = {value}" for row in shown if row["swept"]), "")
            axes.set_title(escape_label(title + swept), fontsize=9)
            axes.set(xlabel="steps in the proof", ylim=(-2, 102))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panels[0].set_ylabel("accuracy (%)")
    _add_legend(figure, loc="outside right center")
    return figure


def _add_legend(figure: Figure, **options: Any) -> None:
    """Adds one legend with the labels of all panels."""
    legend: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(list(legend.values()), list(legend), **options)


def _plot_by_steps(axes: Axes, row: TableRow, style: dict[str, Any]) -> None:
    steps, seeds = list(map(int, row["by_steps"])), row["by_steps"].values()
    low, middle, high = (
        100 * np.array(list(map(reduce, seeds))) for reduce in (min, statistics.mean, max)
    )
    spread = np.abs([middle - low, high - middle])
    axes.errorbar(steps, middle, spread, capsize=2, label=_get_series_label(row), **style)


def _get_row_label(row: TableRow) -> str:
    return escape_label(row["method"] + describe_swept_values(row))


def _get_series_label(row: TableRow) -> str:
    """Returns the legend label. The rows of one series differ only in the last swept setting."""
    return escape_label(
        row["method"] + "".join(f", {name} = {x}" for name, x in row["also"].items())
    )

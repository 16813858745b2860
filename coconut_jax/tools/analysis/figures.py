"""Draws the report's figures.

Each function in `FIGURES` takes the analyses of all runs, and returns None if it applies to no run.
"""

import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence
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
from coconut_jax.tools.analysis.evidence_figures import draw_evidence, draw_frontier, draw_hops
from coconut_jax.tools.analysis.output_categories import OUTPUT_CATEGORIES
from coconut_jax.tools.analysis.tree_figure import draw_search_tree

RunMapping = Mapping[str, Any]  # A `RunAnalysis`.
DrawFigure = Callable[[Sequence[RunMapping]], Figure | None]

# The color and hatch of each output category. Solid grey is reserved for the background of the
# thought counts that the run did not train on.
CATEGORY_FILLS = (
    (PRIMARY_COLOR, ""),
    ("#9dc3e6", "//"),
    ("#c55a11", "xx"),
    ("#f8cbad", "\\\\"),
    ("white", ""),
    ("#ffd966", "oo"),
)
BASELINE_STYLES: tuple[dict[str, Any], ...] = (
    {"color": "black", "linestyle": ":"},
    {"color": "0.45", "linestyle": "-."},
)


def draw_side_by_side(
    applies_to: Callable[[RunMapping], object], row_count: int = 1
) -> Callable[..., DrawFigure]:
    """Returns a decorator that extends a function which draws one run to a figure of all runs.

    Each run for which `applies_to` is true gets a column of `row_count` axes.
    """

    def decorate(draw_run: Callable[..., None]) -> DrawFigure:
        def draw_all_runs(runs: Sequence[RunMapping]) -> Figure | None:
            if not (runs := [run for run in runs if applies_to(run)]):
                return None
            figure = Figure(
                figsize=(2 + 4 * len(runs), 1.1 + 2.7 * row_count), layout="constrained"
            )
            grid = figure.subplots(row_count, len(runs), squeeze=False, sharey="row")
            legend: dict[str, Any] = {}
            for run, column in zip(runs, grid.T, strict=True):
                draw_run(run, *column)
                title = f"{run['label']}, preset {run['preset']}\n{run['title']}"
                column[0].set_title(escape_label(title), fontsize=10)
                for axes in column:
                    legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
            if legend:
                column_count = min(1 + len(runs), 3)
                figure.legend(
                    legend.values(), legend, loc="outside lower center", ncols=column_count
                )
            return figure

        return draw_all_runs

    return decorate


def _plot_accuracies(
    axes: Axes, x_values: Sequence[Any], points: Sequence[dict[str, Any]], **style: Any
) -> None:
    center = 100 * np.array([point["accuracy"] for point in points])
    bounds = 100 * np.array([point["interval"] for point in points]).reshape(-1, 2).T
    if len(points):
        axes.errorbar(x_values, center, np.abs(bounds - center), capsize=2, **style)


def _format_accuracy_axes(axes: Axes, run: RunMapping, xlabel: str) -> None:
    """Labels `axes`, and draws the shortcut and guessing baselines of `run`."""
    if run["shortcuts"]:
        axes.axhline(
            100 * run["shortcuts"]["accuracy"], label="best shortcut", **BASELINE_STYLES[0]
        )
    axes.axhline(100 * run["majority"], label=BASELINE_LABEL, **BASELINE_STYLES[1])
    axes.set(xlabel=xlabel, ylabel="accuracy (%)", ylim=(-3, 103))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", color="0.9")


def _shade_columns(axes: Axes, x_values: Sequence[int], label: str, color: str = "0.85") -> None:
    for x in x_values:
        axes.axvspan(x - 0.5, x + 0.5, color=color, linewidth=0, zorder=0, label=label)


def _shade_untrained_counts(axes: Axes, run: RunMapping) -> None:
    """Shades the thought counts that the checkpoint's curriculum stage did not train on."""

    def list_counts(trained: str) -> list[int]:
        return [point["thoughts"] for point in run["by_thoughts"] if point["trained"] == trained]

    _shade_columns(axes, list_counts("never"), "never trained on", "0.8")
    _shade_columns(axes, list_counts("earlier"), "trained on only in earlier stages", "0.93")


@draw_side_by_side(lambda run: True)
def draw_accuracy_by_thoughts(run: RunMapping, axes: Axes) -> None:
    points = run["by_thoughts"]
    _shade_untrained_counts(axes, run)
    _plot_accuracies(
        axes, [p["thoughts"] for p in points], points, label="model", **get_series_style(0)
    )
    _format_accuracy_axes(axes, run, "thoughts\n(generated text tokens)")
    labels = [f"{point['thoughts']}\n({point['generated_tokens']:.0f})" for point in points]
    stride = 1 + len(points) // 12
    axes.set_xticks([point["thoughts"] for point in points][::stride], labels[::stride])


@draw_side_by_side(lambda run: run["graphs"])
def draw_output_categories(run: RunMapping, axes: Axes) -> None:
    points = run["by_thoughts"]
    x_values, bottom = [point["thoughts"] for point in points], np.zeros(len(points))
    _shade_untrained_counts(axes, run)
    for category, (color, hatch) in zip(OUTPUT_CATEGORIES, CATEGORY_FILLS, strict=True):
        percentages = 100 * np.array([point["kinds"][category] for point in points])
        label = category.replace("_", " ")
        axes.bar(
            x_values,
            percentages,
            0.7,
            bottom,
            label=label,
            fc=color,
            hatch=hatch,
            ec="black",
            lw=0.5,
        )
        bottom += percentages
    axes.set(xlabel="thoughts", ylabel="share of outputs (%)", ylim=(0, 106), xticks=x_values)
    axes.set_xlim(-0.5, max(x_values[-1], 3) + 0.5)


@draw_side_by_side(lambda run: run["controls"])
def draw_controls(run: RunMapping, axes: Axes) -> None:
    for index, control in enumerate(run["controls"].values()):
        center, bounds = 100 * control["difference"], 100 * np.array(control["difference_interval"])
        fill, label = (
            ("white", "the vectors are unchanged") if control["vacuous"] else (PRIMARY_COLOR, None)
        )
        errors = np.abs(bounds - center)[:, None]
        axes.errorbar(
            center,
            index,
            xerr=errors,
            fmt="o",
            color=PRIMARY_COLOR,
            mfc=fill,
            capsize=3,
            label=label,
        )
    axes.axvline(0, color="0.6", linewidth=1, zorder=0)
    if run["shortcuts"]:
        shortcut_difference = 100 * (run["shortcuts"]["accuracy"] - run["accuracy"])
        axes.axvline(shortcut_difference, label="level of the best shortcut", **BASELINE_STYLES[0])
    names = [name.replace("_question", " question's") for name in run["controls"]]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="change in accuracy (points), with 95% interval", ylabel="thoughts replaced by")
    axes.set(xlim=(-103, max(10, axes.get_xlim()[1])), ylim=(len(names) - 0.5, -0.5))


@draw_side_by_side(lambda run: run["causal"])
def draw_causal_controls(run: RunMapping, axes: Axes) -> None:
    for index, (control, effects) in enumerate(run["causal"].items()):
        center = 100 * np.array([effect["difference"] for effect in effects])
        bounds = 100 * np.array([effect["difference_interval"] for effect in effects]).T
        x_values = np.arange(1, len(effects) + 1) + 0.06 * (2 * index - 1)
        label = "by " + {"mean": "the mean", "another_question": "another question's"}[control]
        axes.errorbar(
            x_values,
            center,
            np.abs(bounds - center),
            capsize=2,
            label=label,
            **get_series_style(index),
        )
    axes.axhline(0, color="0.6", linewidth=1, zorder=0)
    axes.set(xlabel="the one thought that is replaced", xlim=(0.5, run["thoughts"] + 0.5))
    axes.set(ylabel="change in accuracy (points),\nwith 95% interval")
    axes.set_ylim(-103, max(10, axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


@draw_side_by_side(lambda run: run["counterfactuals"])
def draw_counterfactuals(run: RunMapping, axes: Axes) -> None:
    names = ["original", "rewired", "both"]
    points = [run["counterfactuals"][name] for name in names]
    axes.bar(names, [100 * point["accuracy"] for point in points], 0.6, color="#9dc3e6")
    _plot_accuracies(axes, names, points, color="black", linestyle="")
    axes.plot([1.6, 2.4], [25, 25], label="both by random guessing", **BASELINE_STYLES[1])
    axes.set(xlabel="question of the pair", ylabel="accuracy (%)", ylim=(0, 103))


@draw_side_by_side(lambda run: True)
def draw_accuracy_by_length(run: RunMapping, axes: Axes) -> None:
    groups = run["by_length"]
    _shade_columns(
        axes, [g["steps"] for g in groups if g["longer_than_training"]], "longer than in training"
    )
    _plot_accuracies(
        axes, [g["steps"] for g in groups], groups, label="model", **get_series_style(0)
    )
    with_more_thoughts = {
        g["steps"] + 0.08: g["with_more_thoughts"] for g in groups if "with_more_thoughts" in g
    }
    _plot_accuracies(
        axes,
        [*with_more_thoughts],
        [*with_more_thoughts.values()],
        label="with thoughts for every step",
        **get_series_style(1),
    )
    _format_accuracy_axes(axes, run, "steps in the proof")


@draw_side_by_side(lambda run: run["search"] and run["search"]["parallelism"], row_count=2)
def draw_parallelism(run: RunMapping, *column: Axes) -> None:
    for axes, level in itertools.zip_longest(column, run["search"]["parallelism"]):
        if level is None:
            axes.set_axis_off()
            continue
        for index, (count, sums) in enumerate(level["best"].items()):
            label, marker_spacing = f"best {count} of the frontier", (2 * int(count), 8)
            axes.plot(
                level["percentiles"],
                sums,
                label=label,
                markevery=marker_spacing,
                **get_series_style(index),
            )
        axes.set(xlabel="percentile of questions", ylim=(-0.03, 1.03))
        axes.set_ylabel(f"summed value\nafter {level['thoughts']} thought(s)")


@draw_side_by_side(lambda run: run["search"] and run["search"]["parallelism"], row_count=2)
def draw_value_by_height(run: RunMapping, *column: Axes) -> None:
    for axes, (height_type, points_by_group) in zip(
        column, run["search"]["height"].items(), strict=True
    ):
        for index, (group, points) in enumerate(points_by_group.items()):
            x, y, error = ([p[k] for p in points] for k in ("height", "value", "standard_error"))
            axes.errorbar(x, y, error, capsize=2, label=f"{group} nodes", **get_series_style(index))
        axes.set(xlabel=f"{height_type} distance to a leaf", ylim=(-0.03, 1.03))
        axes.set_ylabel("mean value,\nwith standard error")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_attention(runs: Sequence[RunMapping]) -> Figure | None:
    """Draws a heat map of facts against thoughts for each run."""
    if not (runs := [run for run in runs if run["attention"]]):
        return None
    height = 1.8 + 0.24 * max(len(run["attention"]["facts"]) for run in runs)
    figure = Figure(figsize=(7.5 * len(runs), height), layout="constrained")
    for run, axes in zip(runs, figure.subplots(1, len(runs), squeeze=False)[0], strict=True):
        attention = run["attention"]
        facts, weights = attention["facts"], np.array(attention["weights"])
        extent = 0.5, weights.shape[1] + 0.5, len(facts) - 0.5, -0.5
        image = axes.imshow(weights, cmap="Blues", vmin=0, aspect="auto", extent=extent)
        figure.colorbar(image, label="attention weight, mean over heads")
        labels = [escape_label(textwrap.shorten(fact, 48, placeholder=" ...")) for fact in facts]
        axes.set_yticks(range(len(facts)), labels, fontsize=9)
        axes.set_xlabel("thought")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        title = (
            f"{run['label']}, layer {attention['layer']} from 0\n"
            f"{len(facts)} of the first question's {attention['fact_count']} sentences"
        )
        axes.set_title(escape_label(title), fontsize=10)
    return figure


FIGURES: dict[str, DrawFigure] = {
    "controls": draw_controls,
    "causal": draw_causal_controls,
    "accuracy_by_thoughts": draw_accuracy_by_thoughts,
    "kinds": draw_output_categories,
    "frontier": draw_frontier,
    "evidence": draw_evidence,
    "hops": draw_hops,
    "attention": draw_attention,
    "search_tree": draw_search_tree,
    "parallelism": draw_parallelism,
    "height": draw_value_by_height,
    "counterfactuals": draw_counterfactuals,
    "accuracy_by_length": draw_accuracy_by_length,
}

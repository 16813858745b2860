"""Draws the report's figures."""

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
from coconut_jax.tools.analysis.loop_sweep import draw_loop_sweep
from coconut_jax.tools.analysis.output_categories import OUTPUT_CATEGORIES
from coconut_jax.tools.analysis.patching import draw_patching_map
from coconut_jax.tools.analysis.tree_figure import draw_search_tree
from coconut_jax.tools.analysis.verdict import RunMapping

DrawFigure = Callable[[Sequence[RunMapping]], Figure]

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
    draw_run: Callable[..., None], row_count: int = 1, share_y: bool = True
) -> DrawFigure:
    """Extends `draw_run`, which draws on a column of `row_count` axes, to a column for each run."""

    def draw_all_runs(runs: Sequence[RunMapping]) -> Figure:
        figure = Figure(figsize=(2 + 4 * len(runs), 1.1 + 2.7 * row_count), layout="constrained")
        grid = figure.subplots(row_count, len(runs), squeeze=False, sharey=share_y and "row")
        legend: dict[str, Any] = {}
        for run, column in zip(runs, grid.T, strict=True):
            draw_run(run, *column)
            title = f"{run['label']}, preset {run['preset']}\n{run['title']}"
            column[0].set_title(escape_label(title), fontsize=10)
            for axes in column:
                legend |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        if legend:
            column_count = min(1 + len(runs), 3)
            figure.legend(legend.values(), legend, loc="outside lower center", ncols=column_count)
        return figure

    return draw_all_runs


def _plot_accuracies(axes: Axes, points_by_x: Mapping[Any, Any], **style: Any) -> None:
    if points := list(points_by_x.values()):
        center = 100 * np.array([point["accuracy"] for point in points])
        bounds = 100 * np.array([point["interval"] for point in points]).T
        axes.errorbar(list(points_by_x), center, np.abs(bounds - center), capsize=2, **style)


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


def draw_accuracy_by_thoughts(run: RunMapping, axes: Axes) -> None:
    points = {point["thoughts"]: point for point in run["by_thoughts"]}
    _shade_untrained_counts(axes, run)
    _plot_accuracies(axes, points, label="model", **get_series_style(0))
    _format_accuracy_axes(axes, run, "thoughts\n(generated text tokens)")
    ticks = list(points)[:: 1 + len(points) // 12]
    axes.set_xticks(ticks, [f"{n}\n({points[n]['generated_tokens']:.0f})" for n in ticks])


def draw_output_categories(run: RunMapping, axes: Axes) -> None:
    points = run["by_thoughts"]
    x_values, bottom = [point["thoughts"] for point in points], np.zeros(len(points))
    _shade_untrained_counts(axes, run)
    for category, (color, hatch) in zip(OUTPUT_CATEGORIES, CATEGORY_FILLS, strict=True):
        percentages = 100 * np.array([point["kinds"][category] for point in points])
        style: dict[str, Any] = {"fc": color, "hatch": hatch, "ec": "black", "lw": 0.5}
        axes.bar(x_values, percentages, 0.7, bottom, label=category.replace("_", " "), **style)
        bottom += percentages
    axes.set(xlabel="thoughts", ylabel="share of outputs (%)", ylim=(0, 106), xticks=x_values)
    axes.set_xlim(-0.5, max(x_values[-1], 3) + 0.5)


def draw_controls(run: RunMapping, axes: Axes) -> None:
    for index, control in enumerate(run["controls"].values()):
        center, bounds = 100 * control["difference"], 100 * np.array(control["difference_interval"])
        style: dict[str, Any] = {"fmt": "o", "color": PRIMARY_COLOR, "capsize": 3}
        if control["vacuous"]:
            style |= {"mfc": "white", "label": "the vectors are unchanged"}
        axes.errorbar(center, index, xerr=np.abs(bounds - center)[:, None], **style)
    axes.axvline(0, color="0.6", linewidth=1, zorder=0)
    if run["shortcuts"]:
        shortcut_difference = 100 * (run["shortcuts"]["accuracy"] - run["accuracy"])
        axes.axvline(shortcut_difference, label="level of the best shortcut", **BASELINE_STYLES[0])
    names = [name.replace("_question", " question's") for name in run["controls"]]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="change in accuracy (points), with 95% interval", ylabel="thoughts replaced by")
    axes.set(xlim=(-103, max(10, axes.get_xlim()[1])), ylim=(len(names) - 0.5, -0.5))


def draw_causal_controls(run: RunMapping, axes: Axes) -> None:
    for index, (control, effects) in enumerate(run["causal"].items()):
        center = 100 * np.array([effect["difference"] for effect in effects])
        bounds = 100 * np.array([effect["difference_interval"] for effect in effects]).T
        x_values = np.arange(1, len(effects) + 1) + 0.06 * (2 * index - 1)
        label = "by " + {"mean": "the mean", "another_question": "another question's"}[control]
        errors = np.abs(bounds - center)
        axes.errorbar(x_values, center, errors, capsize=2, label=label, **get_series_style(index))
    axes.axhline(0, color="0.6", linewidth=1, zorder=0)
    axes.set(xlabel="the one thought that is replaced", xlim=(0.5, run["thoughts"] + 0.5))
    axes.set(ylabel="change in accuracy (points),\nwith 95% interval")
    axes.set_ylim(-103, max(10, axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_pairs(run: RunMapping, axes: Axes) -> None:
    points = {name: run["counterfactuals"][name] for name in ("original", "rewired", "both")}
    axes.bar(list(points), [100 * p["accuracy"] for p in points.values()], 0.6, color="#9dc3e6")
    _plot_accuracies(axes, points, color="black", linestyle="")
    axes.plot([1.6, 2.4], [25, 25], label="both by random guessing", **BASELINE_STYLES[1])
    axes.set(xlabel="question of the pair", ylabel="accuracy (%)", ylim=(0, 103))


def draw_accuracy_by_length(run: RunMapping, axes: Axes) -> None:
    groups = {group["steps"]: group for group in run["by_length"]}
    longer_lengths = [steps for steps, group in groups.items() if group["longer_than_training"]]
    _shade_columns(axes, longer_lengths, "longer than in training")
    _plot_accuracies(axes, groups, label="model", **get_series_style(0))
    extended = {
        n + 0.08: g["with_more_thoughts"] for n, g in groups.items() if "with_more_thoughts" in g
    }
    _plot_accuracies(axes, extended, label="with thoughts for every step", **get_series_style(1))
    _format_accuracy_axes(axes, run, "steps in the proof")


def draw_parallelism(run: RunMapping, *column: Axes) -> None:
    for axes, level in itertools.zip_longest(column, run["search"]["parallelism"]):
        if level is None:
            axes.set_axis_off()
            continue
        for index, (count, sums) in enumerate(level["best"].items()):
            style: dict[str, Any] = get_series_style(index) | {"markevery": (2 * int(count), 8)}
            axes.plot(level["percentiles"], sums, label=f"best {count} of the frontier", **style)
        axes.set(xlabel="percentile of questions", ylim=(-0.03, 1.03))
        axes.set_ylabel(f"summed value\nafter {level['thoughts']} thought(s)")


def draw_value_by_height(run: RunMapping, *column: Axes) -> None:
    heights = run["search"]["height"]
    for axes, (height_type, points_by_group) in zip(column, heights.items(), strict=True):
        for index, (group, points) in enumerate(points_by_group.items()):
            x, y, error = ([p[k] for p in points] for k in ("height", "value", "standard_error"))
            axes.errorbar(x, y, error, capsize=2, label=f"{group} nodes", **get_series_style(index))
        axes.set(xlabel=f"{height_type} distance to a leaf", ylim=(-0.03, 1.03))
        axes.set_ylabel("mean value,\nwith standard error")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_attention(runs: Sequence[RunMapping]) -> Figure:
    """Draws a heat map of facts against thoughts for each run."""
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


def _has_parallelism(run: RunMapping) -> bool:
    return bool(run["search"] and run["search"]["parallelism"])


# Each figure's function, and the condition under which it draws a run.
FIGURES: dict[str, tuple[DrawFigure, Callable[[RunMapping], object]]] = {
    "controls": (draw_side_by_side(draw_controls), lambda run: run["controls"]),
    "causal": (draw_side_by_side(draw_causal_controls), lambda run: run["causal"]),
    "accuracy_by_thoughts": (draw_side_by_side(draw_accuracy_by_thoughts), lambda run: True),
    "patching": (draw_side_by_side(draw_patching_map, share_y=False), lambda run: run["patching"]),
    "loops": (draw_side_by_side(draw_loop_sweep, 2, share_y=False), lambda run: run["loops"]),
    "kinds": (draw_side_by_side(draw_output_categories), lambda run: run["graphs"]),
    "frontier": (draw_frontier, lambda run: run["evidence"]),
    "evidence": (draw_evidence, lambda run: run["evidence"] and run["evidence"]["trained"]),
    "hops": (draw_hops, lambda run: run["hops"]),
    "attention": (draw_attention, lambda run: run["attention"]),
    "search_tree": (draw_search_tree, lambda run: run["search"]),
    "parallelism": (draw_side_by_side(draw_parallelism, row_count=2), _has_parallelism),
    "height": (draw_side_by_side(draw_value_by_height, row_count=2), _has_parallelism),
    "counterfactuals": (draw_side_by_side(draw_pairs), lambda run: run["counterfactuals"]),
    "accuracy_by_length": (draw_side_by_side(draw_accuracy_by_length), lambda run: True),
}


def draw_figures(runs: Sequence[RunMapping]) -> dict[str, Figure]:
    """Returns each of `FIGURES` that applies to any of `runs`, by name."""
    return {
        name: draw(selected_runs)
        for name, (draw, applies_to) in FIGURES.items()
        if (selected_runs := list(filter(applies_to, runs)))
    }

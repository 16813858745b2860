"""Draws the evidence for search: the node groups in each thought, and one graph's frontier."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from coconut_jax.runtime.plotting import escape_label, get_series_style
from coconut_jax.tools.analysis.evidence import FrontierDrawing
from coconut_jax.tools.analysis.verdict import RunMapping

EvidenceByThought = Sequence[Mapping[str, Any]]  # One `ThoughtEvidence` for each thought.
NodePositions = dict[str, tuple[float, float]]

MIN_PLOTTED_QUESTION_COUNT = 5  # A point that averages over fewer questions is not drawn.
NODE_GROUP_LABELS = {
    "on_a_proof": "on a proof",
    "dead_end": "dead ends at that depth",
    "other_depth": "reachable at other depths",
    "unreachable": "unreachable",
}
CONTROL_GROUP_LABELS = {
    "unreachable": "all unreachable nodes",
    "decoy": "unreachable nodes at that depth\nfrom another person",
    "other_depth": "nodes at other depths",
}
PROBABILITY_COLORS = ScalarMappable(colors.PowerNorm(0.5, 0, 1), colormaps["Blues"])
OUTLINE_STYLES: dict[str, dict[str, Any]] = {
    "on_a_proof": {"edgecolors": "black", "linewidths": 2},
    "dead_end": {"edgecolors": "#c55a11", "linewidths": 2, "linestyle": (0, (1.5, 0.8))},
    "other_depth": {"edgecolors": "0.6", "linewidths": 0.6},
    "unreachable": {"edgecolors": "0.6", "linewidths": 0.6},
}


def _list_models(runs: Sequence[RunMapping]) -> list[tuple[str, EvidenceByThought]]:
    """Returns the label and evidence of each of `runs`, and of the first run's untrained model."""
    models = [(escape_label(run["label"]), run["evidence"]["trained"]) for run in runs]
    if untrained := runs[0]["evidence"]["untrained"]:
        models.append((f"{models[0][0]}, {runs[0]['evidence']['untrained_label']}", untrained))
    return models


def _plot_group(
    axes: Axes, thoughts: EvidenceByThought, metric: str, name: str, **style: Any
) -> None:
    """Plots `metric` for the node group `name` against the thought number, with error bars."""
    means = {
        row["thought"]: mean
        for row in thoughts
        if (mean := row[metric].get(name)) and mean["questions"] >= MIN_PLOTTED_QUESTION_COUNT
    }
    centers = np.array([mean["mean"] for mean in means.values()])
    bounds = np.array([mean["interval"] for mean in means.values()]).reshape(-1, 2).T
    axes.errorbar(list(means), centers, np.abs(bounds - centers), capsize=2, markersize=4, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("thought")


def draw_evidence(runs: Sequence[RunMapping]) -> Figure:
    models = _list_models(runs)
    figure = Figure(figsize=(max(10, 3.3 * len(models)), 7), layout="constrained")
    title = f"Nodes decoded from each thought in {runs[0]['title']}, with 95% intervals"
    figure.suptitle(escape_label(title), fontsize=11)
    upper, lower = figure.subfigures(2, squeeze=False)[:, 0]
    model_axes = upper.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, (label, thoughts) in zip(model_axes, models, strict=True):
        for index, (name, group_label) in enumerate(NODE_GROUP_LABELS.items()):
            style = get_series_style(index)
            _plot_group(axes, thoughts, "probability", name, label=group_label, **style)
        axes.set_title(label, fontsize=10)
        axes.set_yscale("log")
    model_axes[0].set_ylabel("mean probability of a node")
    upper.legend(*model_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)

    control_axes = lower.subplots(1, len(CONTROL_GROUP_LABELS), sharey=True)
    for axes, (name, group_label) in zip(control_axes, CONTROL_GROUP_LABELS.items(), strict=True):
        for index, (label, thoughts) in enumerate(models):
            style = get_series_style(index + 3)
            _plot_group(axes, thoughts, "dead_ends_above", name, label=label, **style)
        axes.axhline(0.5, color="0.85", linewidth=3, zorder=0, label="chance")
        axes.set_title(f"against {group_label}", fontsize=10)
    control_axes[0].set(
        ylabel="probability that a dead end\nranks higher (AUC)", ylim=(-0.03, 1.03)
    )
    lower.legend(*control_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def draw_hops(runs: Sequence[RunMapping]) -> Figure:
    """Plots each branch's training loss. It drops when the model learns that many hops."""
    figure = Figure(figsize=(2 + 5 * len(runs), 4), layout="constrained")
    figure.suptitle("The loss of the next step, or of the answer, after each stage's thoughts")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for axes, run in zip(panels, runs, strict=True):
        for curve in run["hops"]:
            style = get_series_style(curve["stage"]) | {"markersize": 3, "markevery": 6}
            axes.plot(curve["steps"], curve["losses"], label=f"stage {curve['stage']}", **style)
        axes.set(xlabel="update", ylim=(0, 1))
        axes.set_title(escape_label(run["label"]), fontsize=10)
        axes.grid(color="0.9")
    panels[0].set_ylabel("training loss per token")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def draw_frontier(runs: Sequence[RunMapping]) -> Figure:
    figure = Figure(figsize=(13, 0.5 + 3.9 * len(runs)), layout="constrained")
    for run, row in zip(runs, figure.subfigures(len(runs), squeeze=False)[:, 0], strict=True):
        drawing: FrontierDrawing = run["evidence"]["drawing"]
        positions, (first, second) = _compute_node_positions(drawing), drawing["options"]
        question = f"Is {drawing['person']} a {first} or {second}?"
        title = f"{run['label']}, preset {run['preset']}, on {run['title']}: {question}"
        row.suptitle(escape_label(title))
        panels = row.subplots(1, len(drawing["groups"]), squeeze=False)[0]
        for thought, axes in enumerate(panels):
            _draw_graph(axes, drawing, positions, thought)
        row.colorbar(
            PROBABILITY_COLORS, ax=panels, label="probability", shrink=0.7, pad=0.01, aspect=30
        )
    marker: dict[str, Any] = {"ls": "", "marker": "o", "ms": 10, "mew": 2, "mfc": "white"}
    outline_colors = [OUTLINE_STYLES[name]["edgecolors"] for name in ("on_a_proof", "dead_end")]
    legend_handles = [Line2D([], [], mec=color, **marker) for color in outline_colors]
    labels = ["at this depth, on a proof", "at this depth, a dead end: never a label (dashed)"]
    figure.legend(legend_handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _compute_node_positions(drawing: FrontierDrawing) -> NodePositions:
    """Returns each node's (x, y): one column per depth, and unreachable nodes in a row below."""
    columns = collections.defaultdict(list)
    for node, distance in drawing["distances"].items():  # In breadth-first order.
        columns[distance].append(node)
    positions = {
        node: (distance / max(*columns, 1), 1 - (row + 0.5) / len(nodes))
        for distance, nodes in columns.items()
        for row, node in enumerate(nodes)
    }
    unreachable = drawing["groups"][0]["unreachable"]
    return positions | {
        node: ((i + 0.5) / len(unreachable), -0.12) for i, node in enumerate(unreachable)
    }


def _draw_graph(
    axes: Axes, drawing: FrontierDrawing, positions: NodePositions, thought: int
) -> None:
    distances, probabilities = drawing["distances"], drawing["probabilities"][thought]
    for parent, child in drawing["edges"]:
        if parent in distances:
            curvature = 0 if distances[child] == distances[parent] + 1 else 0.3
            arrow = {"arrowstyle": "->", "color": "0.65", "shrinkA": 8, "shrinkB": 9, "lw": 0.7}
            arrow["connectionstyle"] = f"arc3,rad={curvature}"
            axes.annotate("", positions[child], positions[parent], arrowprops=arrow, zorder=1)
    for name, nodes in drawing["groups"][thought].items():
        if nodes:
            fill_colors = PROBABILITY_COLORS.to_rgba(np.array([probabilities[n] for n in nodes]))
            x, y = np.array([positions[node] for node in nodes]).T
            size = 90 if name == "unreachable" else 230
            axes.scatter(x, y, size, fill_colors, zorder=2, **OUTLINE_STYLES[name])
    axes.scatter(*positions[drawing["person"]], 150, "black", marker="s", zorder=2)
    for node in distances:
        weight = "bold" if node in (drawing["person"], drawing["right"]) else "normal"
        style: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": 8, "weight": weight}
        axes.annotate(node, positions[node], (0, -10), textcoords="offset points", **style)
    axes.text(0.5, -0.2, "unreachable, without their edges", ha="center", va="top", fontsize=8)
    axes.set_title(f"thought {drawing['first_thought'] + thought}")
    axes.set(xlim=(-0.13, 1.15), ylim=(-0.28, 1))
    axes.set_axis_off()

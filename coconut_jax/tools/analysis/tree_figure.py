"""Draws the first question's search tree. `report.js` draws the tree of any selected question."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coconut_jax.runtime.plotting import escape_label
from coconut_jax.tools.analysis.verdict import RunMapping

MAX_PANEL_COUNT = 3  # One panel for each thought count, starting at 0.


def draw_search_tree(runs: Sequence[RunMapping]) -> Figure:
    trees = [run["search"]["trees"][0] for run in runs]
    width, height = (max(tree[key] for tree in trees) for key in ("columns", "rows"))
    panel_count = min(MAX_PANEL_COUNT, max(len(tree["values"]) for tree in trees))
    size = max(5.5, 1.15 * width * len(runs)), 0.4 + (0.4 + 0.6 * height) * panel_count
    figure = Figure(figsize=size, layout="constrained")
    caption = f"Value of each concept in {runs[0]['title']}.\nA thick border marks the frontier."
    figure.supxlabel(escape_label(caption), fontsize=10)
    grid = figure.subplots(panel_count, len(runs), squeeze=False)
    for run, tree, column in zip(runs, trees, grid.T, strict=True):
        for thought_count, axes in enumerate(column):
            axes.set_axis_off()
            if thought_count < len(tree["values"]):
                _draw_tree(axes, tree, thought_count)
                label = escape_label(run["label"])
                title = f"{label}, preset {run['preset']}: after {thought_count} thought(s)"
                axes.set_title(title, loc="left", fontsize=10)
    return figure


def _draw_tree(axes: Axes, tree: dict[str, Any], thought_count: int) -> None:
    values, boxes = tree["values"][thought_count], {}
    for name, node in tree["nodes"].items():
        value = values.get(name, 0)
        lines = [f"{name} {value:.2f}" if name in values else name, node["role"]]
        fill = colormaps["Blues"](value) if name in values else "white"
        border_width = 2 if name in tree["frontiers"][thought_count] else 0.5
        style: dict[str, Any] = {"fontsize": 8, "ha": "center", "va": "center"}
        style["color"] = "white" if value > 0.55 else "black"
        style["bbox"] = {"boxstyle": "round", "facecolor": fill, "linewidth": border_width}
        text = "\n".join(filter(None, lines))
        boxes[name] = axes.text(node["column"], node["height"], text, **style)
    for edge_type, line_style in ("edges", "-"), ("exclusions", "--"):
        for start, end in ((boxes[a], boxes[b]) for a, b in tree[edge_type]):
            patches = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
            arrow = {"arrowstyle": "->", "color": "0.45", "linestyle": line_style, **patches}
            axes.annotate("", end.get_position(), start.get_position(), arrowprops=arrow, zorder=4)
    axes.set(xlim=(-0.5, tree["columns"] - 0.5), ylim=(1, 0))

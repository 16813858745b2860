"""A matrix as a grid of shaded cells."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes


def draw_heat_map(
    axes: Axes,
    values: Float[np.ndarray, "row column"],
    row_labels: Iterable[object],
    column_labels: Iterable[object],
    limits: tuple[float, float],
    decimals: int = 0,
) -> None:
    """Prints `values`, with the first row at the bottom, shaded from white to blue in `limits`."""
    shades = np.clip((values - limits[0]) / (limits[1] - limits[0]), 0, 1)
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    axes.set_yticks(range(len(values)), map(str, row_labels))
    axes.set_xticks(range(values.shape[1]), map(str, column_labels))
    for (row, column), value in np.ndenumerate(values):
        color = "white" if shades[row, column] > 0.6 else "black"
        axes.text(column, row, f"{value:z.{decimals}f}", ha="center", va="center", c=color, size=8)

import warnings

import pytest

from coconut_jax.run.logging.curves import plot_curves
from coconut_jax.runtime import plotting


@pytest.fixture
def skip_curve_rendering():
    """Overrides the fixture of conftest.py, since this file tests the drawing."""


def test_plot_shows_negative_losses_and_escapes_unprintable_title_characters():
    metrics = [{"step": step, "stage": 0, "loss": 2.0 - step} for step in range(1, 6)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Matplotlib warns of each missing glyph.
        figure = plot_curves(metrics, 0.5, "\u6570 caf\u00e9 \x1b[31m")
        plotting.render_figure(figure)
    assert figure.axes[0].get_ylim()[0] < -3
    assert figure.get_suptitle() == "\\u6570 caf\u00e9 \\x1b[31m"

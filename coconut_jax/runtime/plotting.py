"""The styles and the rendering that all plots share.

Series differ in line style and marker as well as color, so they can be distinguished in greyscale.
"""

import functools
import io
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from coconut_jax.runtime.errors import escape_control_characters, look_up

BASELINE_LABEL = "guessing baseline"
PRIMARY_COLOR = "#1f4e79"
COLORS = (PRIMARY_COLOR, "#c55a11", "#548235", "#7030a0", "#7f7f7f", "black")
LINE_STYLES, MARKERS = ("-", "--", "-.", ":"), "os^Dxv*P<>+"

# A PDF embeds TrueType fonts, as journals require, and an SVG stores its text as text.
PUBLICATION_RC_PARAMS: Any = {
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "coconut-jax",
}
# The `savefig` metadata of each supported format. It omits the creation date.
METADATA_BY_FORMAT: dict[str, dict[str, None]] = {
    "png": {},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}
FIGURE_NAME_PATTERN = rf"\w+\.({'|'.join(METADATA_BY_FORMAT)})"


def get_series_style(index: int) -> dict[str, Any]:
    """Returns the color, line style and marker of the series at `index`, as plot arguments."""
    color, line, marker = (
        options[index % len(options)] for options in (COLORS, LINE_STYLES, MARKERS)
    )
    return {"color": color, "linestyle": line, "marker": marker}


def escape_label(text: str) -> str:
    """Returns `text` with escapes for mathtext's "$" and for the characters that no font has."""
    characters = (
        character if character.isascii() or _has_glyph(character) else ascii(character)[1:-1]
        for character in escape_control_characters(text)
    )
    return "".join(characters).replace("$", r"\$")


@functools.cache
def _has_glyph(character: str) -> bool:
    families = matplotlib.rcParams["font.family"]
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families)
    return any(font_manager.get_font(path).get_char_index(ord(character)) for path in paths)


def list_formats(figure_format: str) -> list[str]:
    """Returns the formats to save: "png", and `figure_format` if it is another valid format."""
    look_up("figure_format", figure_format, METADATA_BY_FORMAT)
    return list(dict.fromkeys(["png", figure_format]))


def render_figure(figure: Figure, figure_format: str = "png") -> bytes:
    """Returns the content of an image file of `figure`, in `figure_format`."""
    with matplotlib.rc_context(PUBLICATION_RC_PARAMS):
        content = io.BytesIO()
        figure.savefig(
            content, format=figure_format, dpi=120, metadata=METADATA_BY_FORMAT[figure_format]
        )
    return content.getvalue()

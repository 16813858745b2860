"""Renders the report as one self-contained HTML page."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2


def render_report(analysis: Mapping[str, Any], images: dict[str, bytes]) -> str:
    """Returns the HTML for `analysis`, and embeds `images`, each figure's PNG data by name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("coconut_jax.tools.analysis", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = lambda fraction: f"{100 * fraction:.1f}"
    encoded = {name: base64.b64encode(image).decode() for name, image in images.items()}
    explorer = [
        {
            "label": run["label"],
            "samples": run["samples"],
            "trees": (run["search"] or {}).get("trees"),
        }
        for run in analysis["runs"]
    ]
    template = environment.get_template("report.html")
    return template.render(analysis, images=encoded, explorer=explorer)

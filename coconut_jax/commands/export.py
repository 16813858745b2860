"""The flags and the printed output of `export`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coconut_jax.commands.command import Command

if TYPE_CHECKING:
    from coconut_jax.tools.exchange.exporting import ExportResult


def format_result(result: ExportResult) -> str:
    return f"Wrote {result['output']}. Its README.md shows how transformers loads it."


COMMAND = Command(
    "Write a run as a directory that transformers loads.",
    "export",
    format_result,
    required=("workdir", "output"),
    optional=("method_file",),
    own_flags={"output": (str, "The new directory.")},
)

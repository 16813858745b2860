"""The flags and the printed output of `share`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coconut_jax.commands.command import Command

if TYPE_CHECKING:
    from coconut_jax.run.sharing import ShareResult


def format_result(result: ShareResult) -> str:
    return f"{result['output']} is a copy of {result['workdir']} without its examples."


COMMAND = Command(
    "Copy a run without its examples and predictions.",
    "share",
    format_result,
    required=("workdir", "output"),
    optional=("method_file",),
    own_flags={"output": (str, "A new directory for the copy.")},
)

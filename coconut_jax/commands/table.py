"""The flags and the printed output of `table`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coconut_jax.commands.command import LIMIT_FLAGS, SETTING_FLAGS, Command

if TYPE_CHECKING:
    from coconut_jax.tools.comparison.table import Comparison


def format_result(result: Comparison) -> str:
    from coconut_jax.tools.comparison.outputs import format_markdown  # noqa: PLC0415

    table = format_markdown(result["rows"], result["failures"], result["preset"])
    return f"{table}\nFiles: {', '.join(result['files'])}"


COMMAND = Command(
    "Train methods x data sets x seeds, skipping finished runs, and compare them.",
    "table",
    format_result,
    optional=(
        *("methods", "datasets", "seeds", "sweep", "workdir", "figure_format", "wandb"),
        *("prompt_model", "samples"),
        *("method_file", *LIMIT_FLAGS, "attention"),
        *(name for name in SETTING_FLAGS if name not in ("method", "seed")),
    ),
    defaults={"datasets": "prosqa", "seeds": "0", "workdir": "runs/table", "figure_format": "png"},
    own_flags={
        "methods": (
            str,
            "Methods of train or prompt, separated by commas. By default, all built into train.",
        ),
        "samples": (int, "self_consistency: the number of samples."),
        "prompt_model": (str, "The model for the prompting methods."),
        "datasets": (str, "Data sets, separated by commas."),
        "seeds": (str, "Seeds, separated by commas, such as 0,1,2."),
        "sweep": (
            str,
            "Settings and their values, such as 'width=64,96;layer_order=[0,1],[0,1,0]'.",
        ),
        "thoughts_per_step": (str, "Counts to sweep, separated by commas."),
        "workdir": (str, "The directory for the runs and the table."),
    },
    has_method_options=True,
)

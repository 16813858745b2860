"""Writes a comparison as Markdown, CSV and plots."""

import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from coconut_jax.data.readers.tables import escape_cell
from coconut_jax.runtime import hosts
from coconut_jax.runtime.errors import escape_control_characters
from coconut_jax.runtime.outputs import OutputDirectory
from coconut_jax.runtime.plotting import FIGURE_NAME_PATTERN, render_figure
from coconut_jax.tools.comparison.plots import (
    plot_latency,
    plot_steps,
    plot_sweep,
    plot_table,
    plot_tokens,
)
from coconut_jax.tools.comparison.rows import (
    FailedRow,
    TableRow,
    describe_spread,
    describe_swept_values,
)


def open_output_directory(
    path: epath.Path, swept: str | None, formats: Sequence[str]
) -> OutputDirectory:
    """Returns the output directory, or refuses it if the table would overwrite a user's file."""
    plots = [
        f"{name}.{extension}"
        for name in ("table", "steps", "tokens", "latency", swept)
        if name
        for extension in formats
    ]
    pattern = rf"table\.(md|csv)|{FIGURE_NAME_PATTERN}"
    directory = OutputDirectory(path, ["table.md", "table.csv", *plots], "workdir", pattern)
    prefixes = {"table.csv": b"dataset,method,thoughts_per_step,", "table.md": b"Preset `"}
    is_earlier_table = all(
        (path / name).exists() and (path / name).read_bytes().startswith(prefix)
        for name, prefix in prefixes.items()
    )
    unlisted = [*prefixes, "table.png", "thoughts_per_step.png"] if is_earlier_table else []
    hosts.run_on_leader(lambda: directory.require_replaceable(unlisted))
    return directory


def write_comparison(
    rows: Sequence[TableRow],
    failures: Sequence[FailedRow],
    preset: str,
    directory: OutputDirectory,
    formats: Sequence[str],
) -> list[str]:
    writer = csv.DictWriter(csv_buffer := io.StringIO(), [*TableRow.__annotations__, "error"])
    writer.writeheader()
    for row in (*rows, *failures):
        cells = {
            "also" if name == "settings" else name: _format_csv_cell(x) for name, x in row.items()
        }
        writer.writerow(cells)
    files: dict[str, str | bytes] = {
        "table.md": format_markdown(rows, failures, preset),
        "table.csv": csv_buffer.getvalue(),
    }
    figures = {}
    if rows:
        figures = {"table": plot_table(rows, preset), "steps": plot_steps(rows, preset)}
        figures |= {"tokens": plot_tokens(rows), "latency": plot_latency(rows)}
    if swept := next((row["swept"] for row in rows if row["swept"]), None):
        figures[swept] = plot_sweep(rows, preset, swept)
    for (name, figure), extension in itertools.product(figures.items(), formats):
        files[f"{name}.{extension}"] = render_figure(figure, extension)
    hosts.run_on_leader(lambda: directory.write(files))
    return [str(directory.path / name) for name in files]


def format_markdown(rows: Sequence[TableRow], failures: Sequence[FailedRow], preset: str) -> str:
    lines = [f"Preset `{preset}`."]
    if rows:
        seeds = ", ".join(map(str, rows[0]["seeds"]))
        spread = describe_spread(rows)
        lines = [f"Preset `{preset}`, seed(s) {seeds}. Accuracy is in percent, with {spread}."]
    if any(row["paper_accuracy"] for row in rows):
        lines.append(
            "Published figures are for the authors' data, which generated sets only resemble."
        )
    if any(row["paper_accuracy"] and row["method"] == "sim_cot" for row in rows):
        lines.append("SIM-CoT's published settings validate on the test file.")
    for dataset, title in {row["dataset"]: row["title"] for row in (*rows, *failures)}.items():
        group = [row for row in rows if row["dataset"] == dataset]
        failed = [row for row in failures if row["dataset"] == dataset]
        lines += ["", *_format_dataset(title, group, failed)]
    return "\n".join(lines) + "\n"


def _format_dataset(
    title: str, rows: Sequence[TableRow], failures: Sequence[FailedRow]
) -> list[str]:
    """Returns the Markdown lines of one data set: its heading, its table and its notes."""
    header = ["method", "accuracy", "guessing", "questions", "left out"]
    header += ["new tokens", "ms a question", "training, s"]
    if any(row["paper_accuracy"] for row in rows):
        header += ["published accuracy", "published tokens"]
    body = [_format_cells(row)[: len(header)] for row in rows]
    notes = [
        f"- {_format_label(row)}: {_escape_markdown(note)}" for row in rows for note in row["notes"]
    ]
    for failure in failures:
        values = "".join(f", {name} = {value}" for name, value in failure["settings"].items())
        label = f"`{failure['method']}`{_escape_markdown(values)}"
        body.append([label, "failed", *[""] * (len(header) - 2)])
        notes.append(f"- {label}: {_escape_markdown(failure['error'])}")
    shortcut = rows[0]["shortcut"] if rows else None
    heading = f"**{_escape_markdown(title)}**"
    heading += f": the best shortcut scores {shortcut:.1%}" if shortcut else ""
    table = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body)]
    return [heading, "", *table, *(["", *notes] if notes else [])]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_control_characters(text))


def _format_cells(row: TableRow) -> list[str]:
    spread = f"({100 * row['low']:.1f} to {100 * row['high']:.1f})"
    if row["deviation"] is not None:
        spread = f"± {100 * row['deviation']:.1f}"
    return [
        _format_label(row),
        f"{100 * row['accuracy']:.1f} {spread}",
        f"{100 * row['majority']:.1f}",
        f"{row['examples']:,}",
        "unknown" if row["left_out"] is None else f"{row['left_out']:,}",
        f"{row['new_tokens']:.1f}",
        f"{1000 * row['seconds_per_question']:.2f}",
        f"{row['training_seconds']:,.0f}",
        f"{100 * row['paper_accuracy']:.1f}" if row["paper_accuracy"] else "",
        f"{row['paper_tokens'] or ''}",
    ]


def _format_csv_cell(value: Any) -> Any:
    """Returns `value` for a CSV cell. Text that starts like a formula is escaped."""
    if isinstance(value, dict):
        value = json.dumps(value) if value else ""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return escape_cell(escape_control_characters(value)) if isinstance(value, str) else value


def _format_label(row: TableRow) -> str:
    return f"`{row['method']}`{_escape_markdown(describe_swept_values(row))}"

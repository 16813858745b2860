"""Writes a comparison as Markdown, CSV, LaTeX and plots."""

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
from coconut_jax.tools.comparison.columns import (
    describe_columns,
    describe_failed_values,
    format_cells,
    group_with_failures,
)
from coconut_jax.tools.comparison.latex import format_latex
from coconut_jax.tools.comparison.plots import (
    plot_latency,
    plot_layer_applications,
    plot_steps,
    plot_sweep,
    plot_table,
    plot_tokens,
)
from coconut_jax.tools.comparison.rows import FailedRow, TableRow, describe_swept_values


def open_output_directory(
    path: epath.Path, swept: str | None, formats: Sequence[str]
) -> OutputDirectory:
    """Returns the output directory, or refuses it if the table would overwrite a user's file."""
    plots = [
        f"{name}.{extension}"
        for name in ("table", "steps", "tokens", "latency", "layer_applications", swept)
        if name
        for extension in formats
    ]
    pattern = rf"table\.(md|csv|tex)|{FIGURE_NAME_PATTERN}"
    names = ["table.md", "table.csv", "table.tex", *plots]
    directory = OutputDirectory(path, names, "workdir", pattern)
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
        "table.tex": format_latex(rows, failures, preset),
    }
    figures = {}
    if rows:
        figures = {"table": plot_table(rows, preset), "steps": plot_steps(rows, preset)}
        figures |= {"tokens": plot_tokens(rows), "latency": plot_latency(rows)}
        figures["layer_applications"] = plot_layer_applications(rows)
    if swept := next((row["swept"] for row in rows if row["swept"]), None):
        figures[swept] = plot_sweep(rows, preset, swept)
    for (name, figure), extension in itertools.product(figures.items(), formats):
        files[f"{name}.{extension}"] = render_figure(figure, extension)
    hosts.run_on_leader(lambda: directory.write(files))
    return [str(directory.path / name) for name in files]


def format_markdown(rows: Sequence[TableRow], failures: Sequence[FailedRow], preset: str) -> str:
    lines = describe_columns(rows, preset, quote="`")
    if any(row["paper_accuracy"] for row in rows):
        lines.append(
            "Published figures are for the authors' data, which generated sets only resemble."
        )
    if any(row["paper_accuracy"] and row["method"] == "sim_cot" for row in rows):
        lines.append("SIM-CoT's published settings validate on the test file.")
    for title, group, failed in group_with_failures(rows, failures):
        lines += ["", *_format_dataset(title, group, failed)]
    return "\n".join(lines) + "\n"


def _format_dataset(
    title: str, rows: Sequence[TableRow], failures: Sequence[FailedRow]
) -> list[str]:
    """Returns the Markdown lines of one data set: its heading, its table and its notes."""
    cells = list(map(format_cells, rows))
    # A column that is empty in every row is omitted.
    headings = [name for name in cells[0] if any(x[name] for x in cells)] if rows else ["accuracy"]
    header = ["method", *headings]
    body = [
        [_format_label(row), *(x[name] for name in headings)]
        for row, x in zip(rows, cells, strict=True)
    ]
    notes = [
        f"- {_format_label(row)}: {_escape_markdown(note)}" for row in rows for note in row["notes"]
    ]
    for failure in failures:
        label = f"`{failure['method']}`{_escape_markdown(describe_failed_values(failure))}"
        body.append([label, "failed", *[""] * (len(header) - 2)])
        notes.append(f"- {label}: {_escape_markdown(failure['error'])}")
    shortcut = rows[0]["shortcut"] if rows else None
    heading = f"**{_escape_markdown(title)}**"
    heading += f": the best shortcut scores {shortcut:.1%}" if shortcut else ""
    table = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body)]
    return [heading, "", *table, *(["", *notes] if notes else [])]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_control_characters(text))


def _format_csv_cell(value: Any) -> Any:
    """Returns `value` for a CSV cell. Text that starts like a formula is escaped."""
    if isinstance(value, dict):
        value = json.dumps(value) if value else ""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return escape_cell(escape_control_characters(value)) if isinstance(value, str) else value


def _format_label(row: TableRow) -> str:
    return f"`{row['method']}`{_escape_markdown(describe_swept_values(row))}"

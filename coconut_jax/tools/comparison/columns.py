"""The text of a comparison's cells, which its Markdown and its LaTeX share."""

from collections.abc import Sequence

from coconut_jax.tools.comparison.rows import FailedRow, TableRow, describe_spread

SELECTION_MARK = "†"


def format_cells(row: TableRow) -> dict[str, str]:
    """Returns the cells of `row` after its label, by their column's heading."""
    spread = f"({100 * row['low']:.1f} to {100 * row['high']:.1f})"
    if row["deviation"] is not None:
        spread = f"± {100 * row['deviation']:.1f}"
    mark = f" {SELECTION_MARK}" if row["selected"] else ""
    return {
        "accuracy": f"{100 * row['accuracy']:.1f} {spread}{mark}",
        "validation": _format_percent(row["validation_accuracy"]),
        "difference": "reference" if row["is_reference"] else _format_difference(row),
        "guessing": _format_percent(row["majority"]),
        "questions": f"{row['examples']:,}",
        "left out": "unknown" if row["left_out"] is None else f"{row['left_out']:,}",
        "new tokens": f"{row['new_tokens']:.1f}",
        "ms a question": f"{1000 * row['seconds_per_question']:.2f}",
        "training, s": f"{row['training_seconds']:,.0f}",
        "trained parameters": f"{row['trained_parameters']:,}",
        "training FLOPs": _format_flops(row["training_flops"]),
        "FLOPs a question": _format_flops(row["decoding_flops"]),
        "published accuracy": _format_percent(row["paper_accuracy"]),
        "published tokens": f"{row['paper_tokens'] or ''}",
    }


def describe_columns(rows: Sequence[TableRow], preset: str, quote: str = "") -> list[str]:
    """Returns the sentences that explain a table of `rows`. `quote` encloses the preset's name."""
    if not rows:
        return [f"Preset {quote}{preset}{quote}."]
    seeds = rows[0]["seeds"]
    sentences = [
        f"Preset {quote}{preset}{quote}, seed(s) {', '.join(map(str, seeds))}. "
        f"Accuracy is in percent, with {describe_spread(rows)}."
    ]
    if any(row["difference"] is not None for row in rows):
        sampled = "questions and seeds" if len(seeds) > 1 else "questions only"
        sentences.append(
            f"A difference is paired with the reference, with its 95% interval over {sampled}."
        )
    if any(row["selected"] for row in rows):
        sentences.append(f"{SELECTION_MARK} marks the best row of a sweep on validation.")
    return sentences


def describe_failed_values(failure: FailedRow) -> str:
    """Returns the text that follows the method's name in the label of `failure`."""
    return "".join(f", {name} = {value}" for name, value in failure["settings"].items())


def group_with_failures(
    rows: Sequence[TableRow], failures: Sequence[FailedRow]
) -> list[tuple[str, list[TableRow], list[FailedRow]]]:
    """Returns each data set's title, rows and failures."""
    titles = {row["dataset"]: row["title"] for row in (*rows, *failures)}
    return [
        (
            title,
            [row for row in rows if row["dataset"] == dataset],
            [row for row in failures if row["dataset"] == dataset],
        )
        for dataset, title in titles.items()
    ]


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"


def _format_difference(row: TableRow) -> str:
    values = row["difference"], row["difference_low"], row["difference_high"]
    texts = [f"{100 * value:+z.1f}" for value in values if value is not None]
    return "{} ({} to {})".format(*texts) if texts else ""


def _format_flops(flops: float | None) -> str:
    if not flops:
        return "unknown" if flops is None else "0"
    mantissa, exponent = f"{flops:.2e}".split("e")
    return f"{mantissa}e{int(exponent)}"

"""Writes a comparison as LaTeX, in ASCII, so that it needs no package and no particular engine."""

import re
import unicodedata
from collections.abc import Sequence

from coconut_jax.tools.comparison.columns import (
    SELECTION_MARK,
    describe_columns,
    describe_failed_values,
    format_cells,
    group_with_failures,
)
from coconut_jax.tools.comparison.rows import FailedRow, TableRow, describe_swept_values

HEADINGS = (
    *("accuracy", "validation", "difference"),
    *("trained parameters", "training FLOPs", "FLOPs a question"),
)
# A document class defines \section, so its absence means that the file is compiled by itself.
FILE_START = r"""% Compile this file by itself, or \input it in a document.
\def\coconutTableEnd{}
\ifdefined\section\else
  \documentclass{article}
  \usepackage[landscape,margin=1cm]{geometry}
  \def\coconutTableEnd{\end{document}}
  \begin{document}
\fi"""
TABLE_START = r"""
\begin{table}[htbp]
\centering\footnotesize
% The rules are those of booktabs, if that is loaded.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}"""
ESCAPES = {
    **{character: rf"\{character}" for character in "#$%&_{}"},
    # Braces prevent ligatures, and prevent \\ from reading [ or * as its argument.
    **{character: f"{{{character}}}" for character in "[]*-`'"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "ß": r"\ss{}",
    "±": r"$\pm$",
    SELECTION_MARK: r"$\dagger$",
}
# The accent command for each combining character that LaTeX's default font encoding has.
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def format_latex(rows: Sequence[TableRow], failures: Sequence[FailedRow], preset: str) -> str:
    """Returns a file with a `table` environment for each data set."""
    lines = [FILE_START]
    for title, group, failed in group_with_failures(rows, failures):
        sentences = [f"{title}.", *describe_columns(group, preset)]
        if group:
            cells = format_cells(group[0])
            sentences.append(
                f"Guessing scores {cells['guessing']} on these {cells['questions']} questions."
            )
        body = [
            [escape_latex(row["method"] + describe_swept_values(row)), *_format_numbers(row)]
            for row in group
        ]
        body += [[escape_latex(x["method"] + describe_failed_values(x)), "failed"] for x in failed]
        headings = (r"\shortstack[r]{" + r"\\".join(x.split(maxsplit=1)) + "}" for x in HEADINGS)
        lines += [
            TABLE_START,
            rf"\caption{{{escape_latex(' '.join(sentences))}}}\smallskip",
            rf"\begin{{tabular}}{{l{'r' * len(HEADINGS)}}}",
            rf"\toprule method & {' & '.join(headings)} \\ \midrule",
            *(rf"{' & '.join(cells)} \\" for cells in body),
            "\\bottomrule\n\\end{tabular}\n\\end{table}",
        ]
    return "\n".join([*lines, r"\coconutTableEnd", ""])


def escape_latex(text: str) -> str:
    """Returns LaTeX that typesets `text`. A character that it lacks becomes its code point."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text)))


def _escape_character(character: str) -> str:
    if character in ESCAPES or " " <= character <= "~":
        return ESCAPES.get(character, character)
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and (accent := ACCENTS.get("".join(marks))):
        return f"\\{accent}{{{base}}}"
    return f"(U+{ord(character):04X})"


def _format_numbers(row: TableRow) -> list[str]:
    """Returns the cells of `HEADINGS`, with signs and exponents in math mode."""
    cells = format_cells(row)
    texts = (escape_latex(cells[heading]).replace("{-}", "$-$") for heading in HEADINGS)
    return [re.sub(r"([\d.]+)e(\d+)", r"$\1 \\times 10^{\2}$", text) for text in texts]

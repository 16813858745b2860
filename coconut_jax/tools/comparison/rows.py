"""One row of a comparison: a method on a data set, aggregated over seeds."""

import collections
import itertools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from coconut_jax.data.shortcuts import find_shortcuts
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.questions import read_training_hashes
from coconut_jax.tools.comparison.published import find_published_result
from coconut_jax.tools.comparison.scored_run import ScoredRun


class TableRow(TypedDict):
    dataset: str
    method: str
    thoughts_per_step: int | None  # Set only if that is the swept setting.
    swept: str | None  # The name of the last swept setting, if this method uses it.
    value: Any  # The value of that setting.
    also: dict[str, Any]  # The values of further settings that are swept.
    title: str  # The name of the data in reports.
    generated: bool
    preset: str
    device: str
    scoring: str
    examples: int
    left_out: int | None
    majority: float
    complete: bool
    seeds: list[int]
    accuracies: list[float]
    accuracy: float
    deviation: float | None  # The standard deviation over seeds, if there are several.
    low: float  # `accuracy` minus `deviation` or, for one seed, the lower end of its 95% interval.
    high: float
    by_steps: dict[str, list[float]]  # By the length of the proof, each seed's accuracy.
    thoughts: float
    new_tokens: float
    seconds_per_question: float
    training_seconds: float
    shortcut: float | None
    paper_accuracy: float | None
    paper_tokens: float | None
    notes: list[str]
    validation_accuracy: float | None  # The mean over seeds, at the checkpoints that are scored.
    selected: bool  # Whether it has the highest `validation_accuracy` of its method's sweep.
    is_reference: bool
    difference: float | None  # `accuracy` minus that of the reference row.
    difference_low: float | None  # The lower end of its 95% interval over questions and seeds.
    difference_high: float | None
    trained_parameters: int
    training_flops: float | None
    decoding_flops: float  # For one question.
    layer_applications: float  # For one question.


class FailedRow(TypedDict):
    """A row in which a run diverged. It has no score, since one over the other seeds is biased."""

    dataset: str
    title: str
    method: str
    settings: dict[str, Any]  # The swept settings.
    error: str


def summarize_runs(
    dataset: str,
    swept: str | None,
    swept_values: Mapping[str, Any],
    seeds: Sequence[int],
    runs: Sequence[ScoredRun],
    test_set: str | None = None,
) -> TableRow:
    """Returns the row of `runs`. `swept_values` has the swept settings that its method uses.

    With `test_set`, the runs trained on `dataset`, and their results are their scores on that set.
    """
    first, directory = runs[0].results, RunDirectory(runs[0].results["workdir"])
    stored = directory.read_split("test" if first["complete"] else "validation")
    scored = read_training_hashes(directory).filter_unseen(stored) or stored
    shortcuts = None if test_set else find_shortcuts(scored[: first["examples"]])
    row = _create_row(dataset, swept, swept_values, seeds, runs)
    row["shortcut"] = shortcuts["accuracy"] if shortcuts else None
    if published := find_published_result(directory.read_config(), test_set):
        row["paper_accuracy"] = round(published.accuracy / 100, 3)
        row["paper_tokens"] = published.new_tokens
    if test_set:
        row["dataset"] += f" to {test_set}"
        row["title"] += f", after {Path(dataset).name}"
    return row


def summarize_prompting(dataset: str, seeds: Sequence[int], runs: Sequence[ScoredRun]) -> TableRow:
    row = _create_row(dataset, None, {"model": Path(runs[0].results["model"]).name}, seeds, runs)
    row["shortcut"] = runs[0].results["shortcut"]
    return row


def _create_row(
    dataset: str,
    swept: str | None,
    swept_values: Mapping[str, Any],
    seeds: Sequence[int],
    runs: Sequence[ScoredRun],
) -> TableRow:
    value, results = swept_values.get(swept or ""), [run.results for run in runs]
    first, accuracies = results[0], [result["accuracy"] for result in results]
    accuracy, (low, high), deviation = statistics.fmean(accuracies), first["interval"], None
    if len(results) > 1:
        deviation = statistics.stdev(accuracies)
        low, high = accuracy - deviation, accuracy + deviation
    return TableRow(
        dataset=dataset,
        method=first["method"],
        thoughts_per_step=value if swept == "thoughts_per_step" else None,
        swept=swept,
        value=value,
        also={name: swept_values[name] for name in swept_values if name != swept},
        title=first["title"],
        generated=first["generated"],
        preset=first["preset"],
        device=first["device"],
        scoring=first["scoring"],
        examples=first["examples"],
        left_out=first["left_out"],
        majority=first["majority"],
        complete=all(result["complete"] for result in results),
        seeds=list(seeds),
        accuracies=accuracies,
        accuracy=accuracy,
        deviation=deviation,
        low=low,
        high=high,
        by_steps=_collect_accuracy_by_steps(results),
        thoughts=statistics.fmean(result["thoughts"] for result in results),
        new_tokens=statistics.fmean(result["new_tokens"] for result in results),
        seconds_per_question=statistics.fmean(r["seconds_per_question"] for r in results),
        training_seconds=statistics.fmean(result["seconds"] for result in results),
        shortcut=None,
        paper_accuracy=None,
        paper_tokens=None,
        notes=list(dict.fromkeys(note for result in results for note in result["notes"])),
        validation_accuracy=_compute_optional_mean([run.validation_accuracy for run in runs]),
        selected=False,
        is_reference=False,
        difference=None,
        difference_low=None,
        difference_high=None,
        trained_parameters=runs[0].cost.trained_parameters,
        training_flops=_compute_optional_mean([run.cost.training_flops for run in runs]),
        decoding_flops=statistics.fmean(run.cost.decoding_flops for run in runs),
        layer_applications=statistics.fmean(run.cost.layer_applications for run in runs),
    )


def _compute_optional_mean(values: Sequence[float | None]) -> float | None:
    return None if None in values else statistics.fmean(x for x in values if x is not None)


def _collect_accuracy_by_steps(results: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    accuracies = collections.defaultdict(list)
    for result in results:
        for steps, accuracy in result["accuracy_by_steps"].items():
            accuracies[steps].append(accuracy)
    return dict(accuracies)


def group_by_dataset(rows: Sequence[TableRow]) -> list[tuple[str, list[TableRow]]]:
    """Returns each data set's title and rows."""
    groups = (list(group) for _, group in itertools.groupby(rows, lambda row: row["dataset"]))
    return [(group[0]["title"], group) for group in groups]


def describe_spread(rows: Sequence[TableRow]) -> str:
    has_one_seed = rows[0]["deviation"] is None
    return "its 95% interval" if has_one_seed else "its standard deviation over seeds"


def describe_swept_values(row: TableRow) -> str:
    """Returns the text that follows the method's name in a label."""
    swept_values = row["also"] | ({row["swept"]: row["value"]} if row["swept"] else {})
    suffix = "".join(
        f", {'c' if name == 'thoughts_per_step' else name} = {value}"
        for name, value in swept_values.items()
    )
    return suffix if row["complete"] else f"{suffix} (unfinished: validation)"

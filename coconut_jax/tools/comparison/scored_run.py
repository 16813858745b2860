"""What a comparison needs to know about one run, read from its directory."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from coconut_jax.data.options import DataOptions
from coconut_jax.inference.reasoner import Prediction
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.logging.metrics import read_metrics
from coconut_jax.run.model import load
from coconut_jax.run.results import Results
from coconut_jax.tools.comparison.cost import Cost, compute_prompting_cost, compute_run_cost
from coconut_jax.tools.prompting.prompt import PromptResults


class ScoredRun(NamedTuple):
    results: Mapping[str, Any]
    questions: list[str]
    outcomes: list[bool]  # Whether the answer to each of `questions` is correct.
    validation_accuracy: float | None  # That of the checkpoint of `results`, if it is known.
    cost: Cost


def read_trained_run(
    results: Results, predictions: Sequence[Prediction] | None = None
) -> ScoredRun:
    """Returns the run of `results`. By default, `predictions` are those that `train` stored."""
    directory = RunDirectory(results["workdir"])
    if predictions is None:
        predictions = _read_predictions(directory.path / f"predictions/{results['split']}.jsonl")
    if len(predictions) != results["examples"]:  # The file is missing or damaged.
        model = load(results["workdir"])
        split = "test" if results["complete"] else "validation"
        questions = model.select_questions(None, split, DataOptions())
        _, predictions = model.score(questions.take_first(results["examples"]))
    accuracy = _read_validation_accuracy(directory, results)
    cost = compute_run_cost(results, predictions)
    return ScoredRun(results, *_list_outcomes(predictions), accuracy, cost)


def read_prompted_run(results: PromptResults, preset: str) -> ScoredRun:
    predictions = _read_predictions(epath.Path(results["workdir"], "predictions.jsonl"))
    values = {**results, "preset": preset, "complete": True, "seconds": 0}
    return ScoredRun(values, *_list_outcomes(predictions), None, compute_prompting_cost(results))


def _read_validation_accuracy(directory: RunDirectory, results: Results) -> float | None:
    if not results["complete"]:
        return results["accuracy"]  # An unfinished run is scored on validation.
    accuracies = {
        record["step"]: record["validation_accuracy"]
        for record in read_metrics(directory.metrics)
        if "validation_accuracy" in record
    }
    return accuracies.get(results["checkpoint"]["step"])


def _read_predictions(path: epath.Path) -> list[Prediction]:
    """Returns the records in `path`, or none if it is missing or is not valid JSON Lines."""
    try:
        return list(map(json.loads, path.read_bytes().splitlines()))
    except (FileNotFoundError, ValueError):
        return []


def _list_outcomes(predictions: Sequence[Prediction]) -> tuple[list[str], list[bool]]:
    return [x["question"] for x in predictions], [x["correct"] for x in predictions]

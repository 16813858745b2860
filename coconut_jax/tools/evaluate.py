"""`eval`: a run's score on a data set."""

from pathlib import Path
from typing import Annotated, Any, NotRequired

from coconut_jax.data.example import compute_fingerprint, require_split
from coconut_jax.data.memory import AnyDataset, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.inference.sampling import Sampling
from coconut_jax.run.directory import format_json_lines
from coconut_jax.run.model import load
from coconut_jax.run.results import Score
from coconut_jax.runtime import hosts, storage
from coconut_jax.runtime.errors import summarize_error
from coconut_jax.runtime.flags import Range
from coconut_jax.runtime.outputs import require_new_file, write_new_file
from coconut_jax.runtime.public import public_api


class EvaluationResult(Score):
    predictions: str | None  # The path of their file, or None if they could not be saved.
    figure: NotRequired[str]  # With `samples`, the path of the plot of pass@k.
    step: NotRequired[int]  # The argument `step`, if it was given.


@public_api
def evaluate(
    workdir: str | Path,
    *,
    dataset: AnyDataset | None = None,
    split: str = "test",
    step: int | None = None,
    thoughts: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    sampler: str | None = None,
    seed: int = 0,
    soft_tokens: int | None = None,
    loops: int | None = None,
    exit_threshold: float | None = None,
    exit_probability: float | None = None,
    eval_examples: Annotated[int | None, Range(1)] = None,
    mesh: str | None = None,
    output: str | Path | None = None,
    **options: Any,
) -> EvaluationResult:
    """Scores a run on questions that it has not trained on, and saves every prediction.

    Args:
        workdir: The run directory.
        dataset: As for `train`. By default, the run's own.
        split: "train", "validation" or "test". Only with "train" are training questions scored.
        step: Scores the weights after this update: the last of a stage, or a checkpoint's.
        samples: Scores a majority vote over this many replies, and its controls.
        thoughts: The number of thoughts. By default, the checkpoint's own.
        temperature, sampler, seed, soft_tokens: As for `Model.ask`.
        loops: For a looped model, the number of loops. It may exceed the trained one.
        exit_threshold: A position stops looping once a loop changes its state, and those of all
            earlier positions, by less than this fraction of their norms.
        exit_probability: Ouro: a position's output is that of the first loop at which the exit
            gate's cumulative probability reaches this.
        eval_examples: Scores only this many questions.
        mesh: As for `train`.
        output: A new file for the predictions. By default, one in the run directory.
        options: The data flags.

    Example:
        result = coconut_jax.evaluate("runs/first", dataset="prosqa_balanced")
        print(result["accuracy"], result["majority"], result["left_out"])
    """
    require_split(split)
    sampling = Sampling.from_flags(samples, temperature, seed, sampler)
    if output:
        require_new_file(output := Path(output).expanduser())
    model = load(workdir, step=step, mesh=mesh)
    data = None if dataset is None else to_dataset(dataset)
    questions = model.select_questions(data, split, DataOptions.from_flags(options))
    questions = questions.take_first(eval_examples)
    looping = {
        "loops": loops,
        "exit_threshold": exit_threshold,
        "exit_probability": exit_probability,
    }
    result, predictions = model.score(
        questions, thoughts=thoughts, sampling=sampling, soft_tokens=soft_tokens, **looping
    )
    count, digest = "own" if thoughts is None else thoughts, compute_fingerprint(questions.examples)
    name = f"eval-{questions.split}-{model.checkpoint.step}-{count}thoughts-{digest}"
    if sampling:
        name += f"-{sampling.samples}samples-{result['sampling']['sampled']}"
        name += f"-at{sampling.temperature}-seed{seed}"
    if soft_tokens:
        name += f"-soft{soft_tokens}"
    name += "".join(f"-{flag}{value}" for flag, value in looping.items() if value)
    try:
        if output:
            hosts.run_on_leader(
                lambda: write_new_file(Path(output), format_json_lines(predictions))
            )
        saved = str(output or model.directory.write_predictions(name, predictions))
    except OSError as error:
        saved = None
        result["notes"].append(
            f"The predictions could not be saved ({summarize_error(error)}). "
            "--output names another file for them."
        )
    evaluation = EvaluationResult(**result, predictions=saved)
    if step is not None:
        evaluation["step"] = step
    if sampling and saved and not output:
        evaluation["figure"] = _write_pass_at_k(result, saved.removesuffix(".jsonl") + ".png")
    return evaluation


def _write_pass_at_k(score: Score, path: str) -> str:
    # Matplotlib is slow to import, and other evaluations do not need it.
    from coconut_jax.runtime.plotting import render_figure  # noqa: PLC0415
    from coconut_jax.tools.pass_at_k import plot_pass_at_k  # noqa: PLC0415

    content = render_figure(plot_pass_at_k(score))
    hosts.run_on_leader(lambda: storage.write_atomically(storage.resolve_path(path), content))
    return path

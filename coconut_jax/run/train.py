"""`train`: plans a run, runs its training loop, and scores it."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from coconut_jax.data.memory import AnyDataset, Dataset, to_dataset
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.methods.catalog import find_method
from coconut_jax.methods.settings import Settings
from coconut_jax.run import checkpoints, notes
from coconut_jax.run.checkpoints import Progress
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import RunFlags, require_steps
from coconut_jax.run.inheritance import choose_method_and_preset
from coconut_jax.run.logging.curves import plot_curves
from coconut_jax.run.logging.events import Callback, CallbackList, WeightsAndBiases
from coconut_jax.run.logging.metrics import read_metrics, select_validation_metrics
from coconut_jax.run.logging.timing import RunTimer
from coconut_jax.run.loop import Limits, Loop
from coconut_jax.run.model import Model
from coconut_jax.run.plan import Plan
from coconut_jax.run.questions import HeldOutQuestions
from coconut_jax.run.results import Results, drop_extra_fields
from coconut_jax.run.run_data import read_run_data
from coconut_jax.run.saved import SavedRun
from coconut_jax.run.source_run import inherit_arguments
from coconut_jax.run.user_code import compute_code_digests, require_same_code
from coconut_jax.runtime import devices, hosts, plotting, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import Range, check_type
from coconut_jax.runtime.public import public_api
from coconut_jax.training import memory
from coconut_jax.training.update_rule import get_update_rule

PRESET_DESCRIPTIONS = {
    "tiny": "It trains a small model from scratch, and its accuracy is not the paper's. "
    "For pretrained GPT-2, pass --preset=paper (to make: PRESET=paper).",
    "small": "It trains a small model from scratch, on full-size data. Its recipe is for "
    "coconut on prosqa_mixed, and its accuracy is not the paper's.",
    "paper": "It fine-tunes a pretrained model, by default GPT-2. "
    "For a first look that suits a laptop, pass --preset=tiny (to make: PRESET=tiny).",
}


@public_api
def train(
    dataset: AnyDataset | None = None,
    *,
    workdir: storage.PathLike | None = None,
    preset: str | None = None,
    max_steps: Annotated[int | None, Range(1)] = None,
    max_minutes: Annotated[float | None, Range(0)] = None,
    checkpoint_every: Annotated[int | None, Range(1)] = None,
    micro_batch_size: Annotated[int | None, Range(1)] = None,
    remat: bool | None = None,
    mesh: str | None = None,
    profile: bool = False,
    figure_format: str = "png",
    callback: Callback | None = None,
    wandb: str | None = None,
    **flags: Any,
) -> Results:
    """Trains a new run, resumes one, or extends one to more `epochs`.

    Args:
        dataset: A file, a directory of splits, or a name. In Python, also examples in memory: a
            list of dictionaries, a Hugging Face data set, or a dictionary with either for each
            split. A method that continues `init_from` takes that run's by default.
        workdir: The run directory. By default, one under runs/.
        preset: "paper", "small" or "tiny". By default, that of `init_from`, or else "tiny" on a CPU
            and "paper" elsewhere.
        max_steps: Stops when the run has made this many updates in total.
        max_minutes: Stops when this call has taken this long. The same call resumes the run.
        checkpoint_every: Saves after this many updates, besides after each epoch.
        micro_batch_size: The number of examples on a device at once. By default, what fits.
        remat: Whether the backward pass recomputes activations. By default, if memory requires it.
        mesh: The sizes of the device mesh, such as "data=2,fsdp=2,tensor=2". By default, all
            devices, on data or fsdp.
        profile: Writes a JAX profiler trace of the first few updates.
        figure_format: "pdf" or "svg" for the curves, besides PNG.
        callback: A function that is called with each `Event` of the run.
        wandb: A project of Weights & Biases to report to.
        flags: The fields of `Settings`, such as `method` and `seed`, the method's options, and the
            data flags.

    Returns:
        The run's results.json.

    Example:
        results = coconut_jax.train("prosqa", workdir="runs/first", method="coconut")
        print(results["accuracy"], results["majority"])
    """
    start_time = time.monotonic()
    deadline = math.inf if max_minutes is None else start_time + 60 * max_minutes
    limits = Limits(max_steps, deadline, checkpoint_every, profile)
    formats = plotting.list_formats(figure_format)
    callbacks: list[Callback] = [callback] if callback else []
    if wandb:
        callbacks.append(WeightsAndBiases(wandb))
    with devices.use_mesh(mesh):
        source_run = None
        if (
            flags.get("method")
            and find_method(check_type("method", flags["method"], str)).continues_run
        ):
            dataset, preset, flags, source_run = inherit_arguments(dataset, preset, flags, workdir)
        if dataset is None:
            raise CoconutError("train needs --dataset. See train --help.")
        flags["method"], chosen_preset = choose_method_and_preset(flags, preset, workdir)
        dataset, preset_name = to_dataset(dataset), chosen_preset or choose_default_preset()
        identity = Settings(flags["method"], preset_name, flags.get("seed") or 0)
        directory = RunDirectory(workdir or Path("runs", make_run_name(dataset, identity)))
        stored = directory.read_config() if directory.exists() else None
        run_flags = RunFlags.create(dataset, preset_name, flags, stored)
        _log_preset(preset_name, is_default=chosen_preset is None, is_inherited=preset is None)
        data = read_run_data(run_flags, directory if stored else None)
        settings = run_flags.resolve(data.splits["train"], stored, source_run)
        if stored:
            directory, stored = _select_version(directory, stored, settings.epochs)
            stored.require_same_run(
                settings, data.fingerprints, data.metadata_fingerprint, directory.path
            )
            digests = compute_code_digests(settings)
            has_same_code = require_same_code(stored.code_digests, digests, directory.path)
        else:
            require_steps(settings, data.splits["train"])
        held_out = HeldOutQuestions.create(
            directory, run_flags, settings, data, is_new=stored is None
        )
        if (
            stored
            and stored.settings == settings
            and has_same_code
            and (results := _read_final_results(directory, mesh))
        ):
            log_message(
                f"The run in {directory.path} is already finished. A higher --epochs extends it."
            )
            _write_curves(directory, held_out, results, formats[1:])
            return results

        callback_list = CallbackList(callbacks, str(directory.path))
        with directory.lock():
            if directory.exists() and not stored:
                raise CoconutError(f"Another process has just started a run in {directory.path}.")
            if stored and checkpoints.list_steps(directory.checkpoints):
                plan = Plan.restore(run_flags, settings, data, directory)
            else:
                plan = Plan.create(run_flags, settings, data)
            with plan.open_compiler(mesh, micro_batch_size, remat, flags.get("dtype")) as compiler:
                plan.log_summary(compiler)
                log_message(f"Run directory: {directory.path}")
                start_values = settings.to_dict() | {"dataset": plan.config.dataset}
                with callback_list.emit_start_and_end(start_values) as end_values:
                    # No name refers to the loop, so its train state is freed before scoring.
                    progress, timer = Loop(
                        directory, plan, compiler, held_out, limits, callback_list, start_time
                    ).run()
                    results = _score_run(directory, held_out, progress, timer)
                    _write_curves(directory, held_out, results, formats)
                    hosts.run_on_leader(lambda: storage.write_json(directory.results, results))
                    end_values.update(results)
        return results


def choose_default_preset() -> str:
    return "tiny" if devices.get_machine().platform == "cpu" else "paper"


def make_run_name(dataset: Dataset, settings: Settings) -> str:
    dataset_name = Path(str(dataset)).resolve().stem
    return f"{dataset_name}-{settings.method}-{settings.preset}-seed{settings.seed}"


def _log_preset(preset: str, is_default: bool, is_inherited: bool) -> None:
    platform = devices.get_machine().platform.upper()
    reason = "as in --init_from" if is_inherited else "as requested"
    reason = f"the default on a {platform}" if is_default else reason
    log_message(f"Preset {preset}, {reason}. {PRESET_DESCRIPTIONS[preset]}")


def _select_version(
    directory: RunDirectory, stored: Config, epochs: int
) -> tuple[RunDirectory, Config]:
    """Returns the run or, if it exceeds `epochs`, its longest earlier version that does not."""
    versions = directory.list_earlier_versions() if epochs < stored.settings.epochs else {}
    for version_epochs, version in versions.items():
        if version_epochs <= epochs:
            log_message(f"The run was extended later. Using its earlier version, {version.path}.")
            return _select_version(version, version.read_config(), epochs)
    return directory, stored


def _read_final_results(directory: RunDirectory, mesh: str | None) -> Results | None:
    """Returns the stored results, if there is nothing to train, to repair or to score again."""
    config, results = directory.read_config(), directory.read_results()
    if not results or not config.is_finished(results) or not directory.has_readable_data():
        return None
    if results["scoring"] != choose_scorer(config.dataset).name:
        return None
    if results.get("example") != drop_extra_fields(results.get("example", {})):
        return None
    size = memory.estimate_state_bytes(config.architecture, config.curriculum.stages[0].thinker)
    with devices.shard_if_large(size, mesh):
        run = SavedRun.open(directory.path)
    if not run.complete or run.checkpoint.step != results["checkpoint"]["step"]:
        return None
    results["workdir"] = str(directory.path)
    return results


def _score_run(
    directory: RunDirectory, held_out: HeldOutQuestions, progress: Progress, timer: RunTimer
) -> Results:
    """Scores a finished run on its test split, and an unfinished one on validation."""
    model = Model(SavedRun.open(directory.path))
    split = "test" if model.complete else "validation"
    score, predictions = model.score(held_out.questions[split])
    directory.write_predictions(split, predictions)
    if model.complete:
        metrics, examples = read_metrics(directory.metrics), held_out.questions[split].examples
        score["notes"] += notes.diagnose_learning(
            model.config, metrics, score, score["majority"], examples
        )
    solved = [prediction for prediction in predictions if prediction["correct"]]
    return Results(
        **score,
        device=devices.get_machine().kind,
        mesh=devices.get_mesh_sizes(),
        overlap=held_out.overlap,
        seconds=round(timer.seconds, 1),
        waiting_seconds=round(timer.waiting_seconds, 1),
        steps=progress.step,
        stages=progress.stage + 1 - model.config.curriculum.first_stage,
        train_step_compilations=progress.compilations,
        example=drop_extra_fields((solved or predictions)[0]),
    )


def _write_curves(
    directory: RunDirectory, held_out: HeldOutQuestions, results: Results, formats: Sequence[str]
) -> None:
    def write_files() -> None:
        metrics = read_metrics(directory.metrics)
        if not results["complete"]:
            metrics.append({"step": results["steps"], **select_validation_metrics(results)})
        title = f"{results['method']} on {results['title']}, preset {results['preset']}"
        rule = get_update_rule(directory.read_config().curriculum.stages[-1])
        figure = plot_curves(metrics, held_out.validation_baseline, title, rule.plotted_metric)
        # A file that an earlier command wrote in another format would be stale.
        existing = [
            x for x in plotting.METADATA_BY_FORMAT if (directory.path / f"curves.{x}").exists()
        ]
        for extension in dict.fromkeys([*formats, *existing]):
            content = plotting.render_figure(figure, extension)
            storage.write_atomically(directory.path / f"curves.{extension}", content)

    if formats:
        hosts.run_on_leader(write_files)

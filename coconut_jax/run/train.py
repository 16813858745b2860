"""`train`: plans a run, runs its training loop, and scores it."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import jax

from coconut_jax.data.memory import AnyDataset
from coconut_jax.data.summary import count_overlap
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.run import notes
from coconut_jax.run.checkpoints import Progress
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import resolve_arguments
from coconut_jax.run.logging.curves import plot_curves
from coconut_jax.run.logging.events import Callback, CallbackList, WeightsAndBiases
from coconut_jax.run.logging.metrics import read_metrics, select_validation_metrics
from coconut_jax.run.logging.timing import RunTimer
from coconut_jax.run.loop import Limits, Loop
from coconut_jax.run.model import Model
from coconut_jax.run.plan import Plan
from coconut_jax.run.results import Results, drop_extra_fields
from coconut_jax.run.run_data import read_run_data
from coconut_jax.run.saved import SavedRun
from coconut_jax.run.user_code import list_changed_code
from coconut_jax.runtime import devices, hosts, plotting, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.flags import Range
from coconut_jax.runtime.public import public_api
from coconut_jax.training.update_rule import get_update_rule


@public_api
def train(
    dataset: AnyDataset | None = None,
    *,
    workdir: storage.PathLike | None = None,
    preset: str | None = None,
    max_steps: Annotated[int | None, Range(1)] = None,
    max_minutes: Annotated[float | None, Range(0)] = None,
    checkpoint_every: Annotated[int | None, Range(1)] = None,
    keep_stage_weights: bool = True,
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

    Settings that are not given come from the preset.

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
        keep_stage_weights: Keeps the weights at the end of each stage, for `load` and `eval`.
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
    limits = Limits(
        time.monotonic(), max_steps, max_minutes, checkpoint_every, profile, keep_stage_weights
    )
    formats = plotting.list_formats(figure_format)
    callbacks: list[Callback] = [callback] if callback else []
    if wandb:
        callbacks.append(WeightsAndBiases(wandb))
    with devices.use_mesh(mesh):
        run_flags, directory = resolve_arguments(dataset, preset, flags, workdir)
        stored_run = directory if run_flags.stored else None
        plan = Plan(run_flags, read_run_data(run_flags, stored_run), stored_run)
        directory = plan.stored_run or directory  # It may be an earlier version of the run.
        if stored_run and (results := _read_final_results(plan, directory, mesh)):
            log_message(
                f"The run in {directory.path} is already finished. A higher --epochs extends it."
            )
            _write_curves(plan, directory, results, formats[1:])
            return results

        callback_list = CallbackList(callbacks, str(directory.path))
        with (
            directory.lock(is_new=not stored_run),
            plan.open_compiler(mesh, micro_batch_size, remat, flags.get("dtype")) as compiler,
        ):
            _log_summary(plan, directory, compiler.model.dtype)
            start_values = plan.settings.to_dict() | {"dataset": plan.dataset}
            with callback_list.emit_start_and_end(start_values) as end_values:
                # No name refers to the loop, so its train state is freed before scoring.
                progress, timer = Loop(plan, directory, compiler, limits, callback_list).run()
                results = _score_run(plan, directory, progress, timer)
                _write_curves(plan, directory, results, formats)
                hosts.run_on_leader(lambda: storage.write_json(directory.results, results))
                end_values.update(results)
        return results


def _read_final_results(plan: Plan, directory: RunDirectory, mesh: str | None) -> Results | None:
    """Returns the stored results, if there is nothing to train, to repair or to score again."""
    config = directory.read_config()
    if config.settings != plan.settings or list_changed_code(
        config.code_digests, plan.code_digests
    ):
        return None
    results = directory.read_results()
    if not results or not config.is_finished(results) or not directory.has_readable_data():
        return None
    if results["scoring"] != choose_scorer(config.dataset).name:
        return None
    if results.get("example") != drop_extra_fields(results.get("example", {})):
        return None
    with config.shard_state_if_large(mesh):
        run = SavedRun.open(directory.path)
    if not run.complete or run.checkpoint.step != results["checkpoint"]["step"]:
        return None
    results["workdir"] = str(directory.path)
    return results


def _log_summary(plan: Plan, directory: RunDirectory, dtype: str) -> None:
    settings, curriculum = plan.settings, plan.config.curriculum
    sizes = " / ".join(f"{len(examples):,}" for examples in plan.data.splits.values())
    log_message(f"Data: {plan.config.title}, {sizes} examples.")
    if plan.start.tokenizer.chat_format:
        log_message("Each question is in the model's chat template. inspect prints an example.")
    qualifier = "up to " if curriculum.may_end_early else ""
    if dtype != settings.dtype:
        dtype += f", since this device lacks the run's {settings.dtype}"
    log_message(
        f"Training {settings.method} on {jax.sharding.get_mesh().size} x "
        f"{devices.get_machine().kind} ({devices.format_mesh_flag()}) in {dtype}: "
        f"{qualifier}{curriculum.total_updates:,} updates of {plan.loader.batch_size} examples."
    )
    log_message(f"Run directory: {directory.path}")


def _score_run(plan: Plan, directory: RunDirectory, progress: Progress, timer: RunTimer) -> Results:
    """Scores a finished run on its test split, and an unfinished one on validation."""
    model = Model(SavedRun.open(directory.path))
    split = "test" if model.complete else "validation"
    score, predictions = model.score(plan.questions[split])
    directory.write_predictions(split, predictions)
    if model.complete:
        metrics, examples = read_metrics(directory.metrics), plan.questions[split].examples
        score["notes"] += notes.diagnose_learning(
            model.config, metrics, score, score["majority"], examples
        )
    solved = [prediction for prediction in predictions if prediction["correct"]]
    return Results(
        **score,
        device=devices.get_machine().kind,
        mesh=devices.get_mesh_sizes(),
        overlap=count_overlap(plan.data.hashes),
        seconds=round(timer.seconds, 1),
        waiting_seconds=round(timer.waiting_seconds, 1),
        steps=progress.step,
        stages=progress.stage + 1 - model.config.curriculum.first_stage,
        train_step_compilations=progress.compilations,
        example=drop_extra_fields((solved or predictions)[0]),
    )


def _write_curves(
    plan: Plan, directory: RunDirectory, results: Results, formats: Sequence[str]
) -> None:
    def write_files() -> None:
        metrics = read_metrics(directory.metrics)
        if not results["complete"]:
            metrics.append({"step": results["steps"], **select_validation_metrics(results)})
        title = f"{results['method']} on {results['title']}, preset {results['preset']}"
        rule = get_update_rule(directory.read_config().curriculum.stages[-1])
        figure = plot_curves(
            metrics, plan.questions["validation"].compute_baseline(), title, rule.plotted_metric
        )
        # A file that an earlier command wrote in another format would be stale.
        existing = [
            x for x in plotting.METADATA_BY_FORMAT if (directory.path / f"curves.{x}").exists()
        ]
        for extension in dict.fromkeys([*formats, *existing]):
            content = plotting.render_figure(figure, extension)
            storage.write_atomically(directory.path / f"curves.{extension}", content)

    if formats:
        hosts.run_on_leader(write_files)

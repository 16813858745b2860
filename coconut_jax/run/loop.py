"""The training loop: spans of updates, each followed by a checkpoint and validation."""

import contextlib
import dataclasses
import enum
import itertools
import math
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from coconut_jax.inference.batches import Batching
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.run import checkpoints
from coconut_jax.run.checkpoints import CheckpointWriter, Progress
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.initialization import create_initial_params
from coconut_jax.run.logging.events import CallbackList
from coconut_jax.run.logging.metrics import MetricsWriter, select_validation_metrics
from coconut_jax.run.logging.timing import Profiler, RunTimer
from coconut_jax.run.markers import introduce_markers
from coconut_jax.run.migrate import migrate_stage
from coconut_jax.run.plan import Plan
from coconut_jax.runtime import hosts, sharding
from coconut_jax.runtime.console import create_progress_bar, log_message
from coconut_jax.runtime.errors import DivergenceError, Interrupted
from coconut_jax.runtime.signals import SignalHandler
from coconut_jax.training.optimizer import compute_learning_rate
from coconut_jax.training.stage_compiler import CompiledStage, StageCompiler
from coconut_jax.training.train_step import StepMetrics, TrainState
from coconut_jax.training.update_rule import get_update_rule

CHECKPOINT_INTERVAL_SECONDS = 600  # It bounds the work that a killed process loses.

_is_finite = jax.jit(lambda tree: jnp.isfinite(optax.tree.norm(tree)))


@dataclasses.dataclass(frozen=True)
class Limits:
    """When one command stops, saves and profiles. None of this changes what the run computes."""

    start_time: float  # When the command began, on the monotonic clock.
    max_steps: int | None = None
    max_minutes: float | None = None
    checkpoint_every: int | None = None
    profile: bool = False
    keep_stage_weights: bool = True


class LoopAction(enum.IntEnum):
    """The action that a host's timers or signals request. All hosts take the highest one."""

    CONTINUE = 0
    SAVE = 1
    STOP = 2
    EXIT = 3


class PendingUpdate(NamedTuple):
    """An update that has been dispatched to the device, and may still be running."""

    step: int
    learning_rate: float
    metrics: StepMetrics

    def is_done(self) -> bool:
        return self.metrics.loss.is_ready()  # type: ignore[attr-defined]  # JAX's stubs lack it.


class Loop:
    """Trains a planned run from its newest checkpoint, or from the start, until a limit or the end.

    Creating it loads the train state, and then writes the run's config and data if they are new.
    """

    def __init__(
        self,
        plan: Plan,
        directory: RunDirectory,
        compiler: StageCompiler,
        limits: Limits,
        callbacks: CallbackList,
    ) -> None:
        self.plan, self.directory, self.compiler = plan, directory, compiler
        self.limits, self.callbacks = limits, callbacks
        self.curriculum, self.tokenizer = plan.config.curriculum, plan.start.tokenizer
        if backbone := plan.start.backbone:
            self.state, self.progress = self._initialize_state(backbone)
            directory.write_config(plan.config)
        else:
            self.state, self.progress = self._restore_state()
            directory.update_config(plan.config)
        if hosts.reduce_max(bool(backbone) or not directory.has_readable_data()):
            data = plan.data
            directory.write_data(self.tokenizer, data.splits, plan.trained_on, data.source_digest)
        path, step = directory.checkpoints, self.progress.step
        hosts.run_on_leader(lambda: checkpoints.discard_stage_weights(path, after=step))
        start_time = limits.start_time - self.progress.seconds
        self.timer = RunTimer(start_time, self.progress.waiting_seconds)

    def run(self) -> tuple[Progress, RunTimer]:
        progress, curriculum = self.progress, self.curriculum
        action = LoopAction.CONTINUE
        with self._open_resources():
            self._validate_if_due()
            while progress.step < (stop := self._stop_step) and action < LoopAction.STOP:
                if curriculum.is_validation_step(progress.step):
                    self._choose_stage()
                end_step = min(stop, curriculum.get_next_validation(progress.step))
                if interval := self.limits.checkpoint_every:
                    end_step = min(end_step, (progress.step // interval + 1) * interval)
                self._progress_bar.total = min(stop, self._estimate_last_update())
                action = self._run_updates(self._compile_stage(stop), end_step)
                self._save_checkpoint()
                if action < LoopAction.EXIT:
                    self._validate_if_due()
        if hosts.reduce_max(bool(self._signals.received)):
            raise Interrupted(self._signals.received or signal.SIGTERM)
        return progress, self.timer

    def _initialize_state(self, backbone: Backbone) -> tuple[TrainState, Progress]:
        stage = self.curriculum.first_stage
        params = create_initial_params(backbone, self.curriculum, stage)
        self.compiler.start_compiling(stage, epoch=0)  # It overlaps with writing the run's data.
        return self.compiler.get_train_step(stage).initialize_state(params), Progress(stage=stage)

    def _restore_state(self) -> tuple[TrainState, Progress]:
        """Reads the newest undamaged checkpoint, and quarantines any later ones."""
        path = self.directory.checkpoints

        def read_state(progress: Progress) -> tuple[TrainState, Progress]:
            progress.stage = migrate_stage(progress.stage, self.curriculum.last_stage)
            shapes = self.compiler.get_train_step(progress.stage).state_shapes._asdict()
            arrays = (checkpoints.read_arrays(path, progress, *item) for item in shapes.items())
            return TrainState(*arrays), progress

        state, progress = checkpoints.read_newest(path, read_state)
        hosts.wait_for_all()
        hosts.run_on_leader(lambda: checkpoints.quarantine_checkpoints(path, after=progress.step))
        log_message(f"Resuming from update {progress.step:,}.")
        return state, progress

    @property
    def _stop_step(self) -> int:
        """The update at which this command stops. It decreases if the run ends early."""
        last = self.curriculum.get_last_update(self.progress.learned_at)
        return min(self.limits.max_steps or last, last)

    def _estimate_last_update(self) -> int:
        progress = self.progress
        if progress.learned_at is not None:
            return self._stop_step
        return self.curriculum.estimate_last_update(
            progress.stage, progress.stage_start, progress.step
        )

    @contextlib.contextmanager
    def _open_resources(self) -> Iterator[None]:
        progress, self._signals = self.progress, SignalHandler()
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._compiled_before = progress.compilations
        self._reported_plan = ""
        self._checkpoint_writer = CheckpointWriter(
            self.directory.checkpoints, has_adapters=self.plan.config.architecture.lora_rank > 0
        )
        trace_directory = self.directory.tensorboard if self.limits.profile else None
        rules = map(get_update_rule, self.curriculum.stages)
        log_names = {name for rule in rules for name in rule.log_names}
        with (
            self._signals.install(),
            contextlib.closing(
                MetricsWriter(self.directory, progress, self.callbacks, log_names)
            ) as self._metrics_writer,
            contextlib.closing(Profiler(trace_directory)) as self._profiler,
            create_progress_bar(
                "training", self._stop_step, "update", progress.step
            ) as self._progress_bar,
        ):
            try:
                yield
            except BaseException:
                self._signals.cancel_timeout()
                self._checkpoint_writer.abort()
                raise
            self._checkpoint_writer.close()

    def _choose_action(self) -> int:
        now, minutes = time.monotonic(), self.limits.max_minutes
        if self._signals.received:
            return LoopAction.EXIT
        if minutes is not None and now > self.limits.start_time + 60 * minutes:
            return LoopAction.STOP
        if now > self._saved_at + CHECKPOINT_INTERVAL_SECONDS:
            return LoopAction.SAVE
        return LoopAction.CONTINUE

    def _choose_stage(self) -> None:
        progress, curriculum = self.progress, self.curriculum
        stage, accuracy = progress.stage, progress.accuracy
        epoch_count = (progress.step - progress.stage_start) / curriculum.epoch_updates
        if epoch_count > 0 and curriculum.should_advance(stage, epoch_count, accuracy):
            if curriculum.missed_threshold(stage, accuracy):
                log_message(
                    f"Stage {stage} did not reach --advance_at in {epoch_count:g} epoch(s). "
                    "Starting the next stage."
                )
            if self.limits.keep_stage_weights:
                self._checkpoint_writer.keep_stage_weights(progress.step)
            progress.stage, progress.stage_start = stage + 1, progress.step
            if not curriculum.has_markers(stage):
                params = introduce_markers(self.state.params, self.tokenizer, curriculum, stage + 1)
                self.state = self.state._replace(params=params)
        progress.thoughts = curriculum.get_evaluation_layout(progress.stage).thoughts

    def _compile_stage(self, stop: int) -> CompiledStage:
        """Compiles this stage and, in the background, the next if it begins before `stop`."""
        stage, epoch_updates = self.progress.stage, self.curriculum.epoch_updates
        epoch = self.progress.step // epoch_updates
        latest_end = self.curriculum.get_epoch_range(stage).stop
        with self.timer.exclude_from_waiting(), self._signals.interrupt_immediately():
            self.compiler.start_compiling(stage, epoch)
            if stop > latest_end * epoch_updates:
                self.compiler.start_compiling(stage + 1, latest_end)
            compiled = self.compiler.compile_stage(stage, epoch)
        compiled.require_fit()
        if (plan := compiled.describe_plan()) != self._reported_plan:
            log_message(f"From stage {stage}, an update has {plan}.")
            self._reported_plan = plan
        return compiled

    def _run_updates(self, compiled: CompiledStage, end_step: int) -> LoopAction:
        """Runs at least one update, up to `end_step` or a stop request, within one epoch."""
        progress, curriculum = self.progress, self.curriculum
        epoch, position = divmod(progress.step, curriculum.epoch_updates)
        train_step, shape = compiled
        loader, final_updates = self.plan.loader, curriculum.get_final_updates(progress.learned_at)
        batches = train_step.iterate_inputs(loader, shape, epoch, progress.stage, position)
        previous: PendingUpdate | None = None
        for batch in itertools.islice(batches, end_step - progress.step):
            stage_update_count = progress.step - progress.stage_start
            learning_rate = compute_learning_rate(
                self.plan.settings,
                progress.step,
                stage_update_count,
                curriculum.total_updates,
                final_updates,
            )
            if progress.step and curriculum.resets_optimizer(progress.stage, stage_update_count):
                self.state = train_step.initialize_state(self.state.params)
            wait_for_action = hosts.start_reduce_max(self._choose_action)
            self._profiler.before_update()
            self.timer.record_device_state(busy=previous is not None and not previous.is_done())
            self.state, metrics = train_step(self.state, batch, progress.step, learning_rate)
            progress.step += 1
            # The device works on this update while the one before it is recorded.
            if previous:
                self._record_update(*previous)
            previous = PendingUpdate(progress.step, learning_rate, metrics)
            if action := LoopAction(wait_for_action()):
                break
        assert previous
        self._record_update(*previous)
        if not _is_finite(self.state.params):
            raise self._create_divergence_error("A parameter", progress.step)
        return action

    def _record_update(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        jax.block_until_ready(metrics)  # Signals can interrupt this wait.
        loss, grad_norm = float(metrics.loss), float(metrics.grad_norm)
        terms = {f"loss_{name}": float(value) for name, value in metrics.terms.items()}
        self.timer.record_device_state(busy=True)
        if not math.isfinite(loss + grad_norm):
            subject = "The gradient" if math.isfinite(loss) else "The loss"
            raise self._create_divergence_error(subject, step)
        stage = self.progress.stage
        values = {"loss": loss, **terms, "grad_norm": grad_norm, "learning_rate": learning_rate}
        values |= {name: float(value) for name, value in metrics.method_metrics.items()}
        self._metrics_writer.write("update", step, stage=stage, **values)
        for name, records in metrics.logs.items():
            self._metrics_writer.append(name, ({"step": step, "stage": stage} | x for x in records))
        self._progress_bar.set_description(f"stage {stage}/{self.curriculum.last_stage}", False)
        self._progress_bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
        self._progress_bar.update()

    def _create_divergence_error(self, subject: str, step: int) -> DivergenceError:
        kept = f"The checkpoint of update {self._saved_step} is kept"
        return DivergenceError(
            f"{subject} is not finite at update {step}, so the run has stopped. "
            f"{kept if self._saved_step else 'There was no checkpoint yet'}.\n"
            "Try a lower --learning_rate, or --clip_norm=1, in a new --workdir."
        )

    def _validate_if_due(self) -> None:
        progress, curriculum = self.progress, self.curriculum
        if not progress.awaits_validation:
            return
        questions = self.plan.questions["validation"]
        # Stages that share a train step share a decoder, and so do those before them.
        stages = curriculum.list_stages_with_same_shape(curriculum.last_stage)
        thought_capacity = max(
            curriculum.get_evaluation_layout(stage).thoughts
            for stage in (progress.stage, *(stages if len(stages) > 1 else ()))
        )
        batching = Batching(
            thought_capacity, reserved_bytes=sharding.count_bytes_per_device(self.state.optimizer)
        )
        reasoner = self.plan.config.create_reasoner(
            progress.stage, self.compiler.model, self.state.params, self.tokenizer, batching
        )
        with self.timer.exclude_from_waiting(), self._signals.interrupt_immediately():
            summary, predictions = reasoner.evaluate(questions.examples)
        progress.accuracy, progress.awaits_validation = summary["accuracy"], False
        if progress.stage == curriculum.last_stage:
            if progress.accuracy >= progress.best_accuracy:
                progress.best_step, progress.best_accuracy = progress.step, progress.accuracy
            if progress.learned_at is None and curriculum.reaches_threshold(progress.accuracy):
                progress.learned_at = progress.step

        self.directory.write_predictions("validation", predictions)
        values = select_validation_metrics(summary)
        self._metrics_writer.write("validation", progress.step, stage=progress.stage, **values)
        self._checkpoint_writer.update_progress(self._snapshot_progress())
        epoch_count = round(progress.step / curriculum.epoch_updates, 2)
        log_message(
            f"epoch {epoch_count:g}/{curriculum.total_epochs}, "
            f"stage {progress.stage}: validation accuracy {progress.accuracy:.1%} "
            f"(guessing baseline {questions.compute_baseline():.1%})"
        )

    def _save_checkpoint(self) -> None:
        self._signals.cancel_timeout()
        progress, curriculum = self.progress, self.curriculum
        is_last = progress.step == curriculum.get_last_update(progress.learned_at)
        progress.awaits_validation = is_last or curriculum.is_validation_step(progress.step)
        self._checkpoint_writer.save(self.state, self._snapshot_progress())
        self._saved_step, self._saved_at = progress.step, time.monotonic()

    def _snapshot_progress(self) -> Progress:
        """Returns the progress to store. Metrics are flushed first, so they never lag behind it."""
        self._metrics_writer.sync()
        self.progress.seconds = self.timer.seconds
        self.progress.waiting_seconds = self.timer.waiting_seconds
        self.progress.compilations = self._compiled_before + self.compiler.compilations
        return self.progress

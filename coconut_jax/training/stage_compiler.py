"""Compiles the train step of each stage of a run, within the devices' memory."""

import concurrent.futures
import contextvars
from typing import NamedTuple

import jax

from coconut_jax.model import factory
from coconut_jax.model.architecture import Architecture
from coconut_jax.runtime import devices
from coconut_jax.runtime.console import report_compilation
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.machine import DEFAULT_MEMORY_BYTES
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Partition, Shape
from coconut_jax.tokens.layout import require_fits_context
from coconut_jax.training import memory
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.memory import MemoryPlan, MemoryUse
from coconut_jax.training.optimizer import make_optimizer
from coconut_jax.training.train_step import TrainStep
from coconut_jax.training.update_rule import Task, UpdateRule, get_update_rule


class CompiledStage(NamedTuple):
    """A stage's train step, and the batch shape that it has been compiled for."""

    train_step: TrainStep
    shape: Shape

    @property
    def executable(self) -> jax.stages.Compiled:
        return self.train_step.compile(self.shape)

    @property
    def memory_use(self) -> MemoryUse:
        return MemoryUse.from_compiled(self.executable)

    def describe_plan(self) -> str:
        partition = self.train_step.partition
        remat = ", with rematerialization" if self.train_step.model.remat else ""
        rows = f"{partition.rows} example(s) on a device"
        return f"{partition.micro_batches} micro-batch(es) of {rows}{remat}"

    def require_fit(self) -> None:
        """Raises `CoconutError` if the step needs more memory than a device has."""
        peak, available = self.memory_use.peak, devices.get_machine().memory
        if available != DEFAULT_MEMORY_BYTES and peak > available:
            has_one_row = self.train_step.partition.rows == 1
            remedy = "Use --lora_rank, more devices on the fsdp axis of --mesh, or larger devices."
            if self.train_step.model.architecture.loops:
                remedy = "Lower --loops or --backprop_loops."
            raise CoconutError(
                f"The compiled train step needs {peak / 2**30:.1f} GiB on each device, which has "
                f"{available / 2**30:.1f} GiB. It has {self.describe_plan()}. "
                + (remedy if has_one_row else "Lower --micro_batch_size, or drop it.")
            )


class StageCompiler:
    """The train steps of one run, on the current mesh.

    Args:
        loader: The run's batches, curriculum and settings.
        architecture: The backbone's architecture.
        micro_batch_size: The rows on one device at once. By default, what fits in each stage.
        remat: By default, activations are computed again only if not even one row would fit.
        dtype: The precision of matmuls. By default, that of the settings.
        task: For an update rule that scores replies.
    """

    def __init__(
        self,
        loader: EpochLoader,
        architecture: Architecture,
        micro_batch_size: int | None = None,
        remat: bool | None = None,
        dtype: str | None = None,
        task: Task | None = None,
    ) -> None:
        self.loader, self._settings = loader, loader.curriculum.settings
        self.model = factory.make_model(architecture, dtype or self._settings.dtype)
        self._micro_batch_size, self._remat = micro_batch_size, remat
        self._task = task
        self._mesh, self._budget = jax.sharding.get_mesh(), devices.get_memory_budget()
        self._row_length = float(loader.max_lengths[0].mean())
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        self._steps: dict[tuple[Thinker, UpdateRule, MemoryPlan], TrainStep] = {}
        self._shapes: dict[tuple[tuple[int, ...], int | None, Partition], Shape] = {}
        self._stages: dict[tuple[int, int | None], concurrent.futures.Future[CompiledStage]] = {}

    @property
    def compilations(self) -> int:
        return sum(step.compilations for step in list(self._steps.values()))

    def start_compiling(
        self, stage: int, epoch: int | None = None
    ) -> concurrent.futures.Future[CompiledStage]:
        """Plans and compiles a stage in the background, for an epoch: by default, its last."""
        key = stage, self._get_example_size(stage, epoch)
        if key not in self._stages:
            context = contextvars.copy_context()  # It holds the result of `get_machine`.
            self._stages[key] = self._executor.submit(context.run, self._compile, stage, epoch)
        return self._stages[key]

    def compile_stage(self, stage: int, epoch: int | None = None) -> CompiledStage:
        """Waits for the result of `start_compiling`, and shows the elapsed time."""
        with report_compilation(f"the train step of stage {stage}"):
            return self.start_compiling(stage, epoch).result()

    def get_train_step(self, stage: int, plan: MemoryPlan | None = None) -> TrainStep:
        """Returns a stage's step under `plan`. By default, it takes a whole batch at once."""
        current = self.loader.curriculum.stages[stage]
        thinker, rule = current.thinker, get_update_rule(current)
        row_count = rule.count_rows(self.loader.batch_size)
        plan = plan or MemoryPlan(Partition.from_max_rows(row_count, row_count), remat=False)
        if (key := (thinker, rule, plan)) not in self._steps:
            model = self.model.clone(remat=plan.remat)
            optimizer = make_optimizer(self._settings, model.dtype)
            step = rule.create_step(
                model, optimizer, plan.partition, thinker, self.loader, self._task
            )
            self._steps.setdefault(key, step)  # Two threads may get here.
        return self._steps[key]

    def get_shape(self, stage: int, step: TrainStep, epoch: int | None = None) -> Shape:
        """Returns the batch shape of a stage's `step` in an epoch: by default, its last."""
        size = self._get_example_size(stage, epoch)
        key = self.loader.curriculum.list_stages_with_same_shape(stage), size, step.partition
        if key not in self._shapes:
            shape = step.compute_shape(self.loader, stage, size)
            if self.loader.resampled:  # The row lengths were unknown when the run was planned.
                longest = shape.question + 1 + shape.thoughts + shape.text
                require_fits_context(
                    "A resampled example", longest, self.model.architecture.context
                )
            is_fused = self.model.backend.fused_attention is not None
            self._shapes[key] = shape.align_for_accelerator() if is_fused else shape
        return self._shapes[key]

    def _get_example_size(self, stage: int, epoch: int | None) -> int | None:
        last_epoch = self.loader.curriculum.get_epoch_range(stage)[-1]
        return self.loader.get_example_size(last_epoch if epoch is None else epoch)

    def _compile(self, stage: int, epoch: int | None) -> CompiledStage:
        def apply_plan(plan: MemoryPlan) -> CompiledStage:
            step = self.get_train_step(stage, plan)
            return CompiledStage(step, self.get_shape(stage, step, epoch))

        current = self.loader.curriculum.stages[stage]
        thinker, rule = current.thinker, get_update_rule(current)
        with jax.set_mesh(self._mesh):  # Each thread has a current mesh of its own.
            guess = memory.guess_row_count(self.model, thinker, self._row_length, self._budget)
            plan = memory.find_memory_plan(
                lambda plan: apply_plan(plan).memory_use,
                rule.count_rows(self.loader.batch_size),
                self._budget,
                first_row_count=self._micro_batch_size or guess,
                resize=self._micro_batch_size is None,
                remat=self._remat,
            )
            return apply_plan(plan)

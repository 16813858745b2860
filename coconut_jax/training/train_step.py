"""One update: jitted, with donated state, and compiled ahead of time for each shape."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from coconut_jax.model.dropout import fold_in
from coconut_jax.model.lora import merge_params
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime import devices, sharding
from coconut_jax.runtime.console import report_compilation
from coconut_jax.thinking.thinker import (
    COCONUT,
    Thinker,
    compute_param_shapes,
    select_trained_params,
)
from coconut_jax.tokens.batching import (
    Batch,
    Partition,
    Shape,
    compute_rows_shape,
    make_micro_batches,
)
from coconut_jax.tokens.layout import Row
from coconut_jax.training import memory
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.loss import Gradient, compute_loss_and_grad
from coconut_jax.training.memory import MemoryPlan, MemoryUse


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    terms: dict[str, Float[Array, ""]]
    method_metrics: dict[str, Float[Array, ""]]
    logs: dict[str, list[dict[str, Any]]]  # The lines to append to each `UpdateRule.log_names`.


def apply_update(
    model: Transformer,
    thinker: Thinker,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batches: Batch,
    seed: Array,
    update: Array,
    learning_rate: Array,
) -> tuple[TrainState, StepMetrics]:
    """Returns the state after one update. `update` is the number of earlier updates."""
    seed = fold_in(fold_in(0, seed), update)
    gradient = compute_loss_and_grad(model, state.params, batches, seed, thinker, step=update + 1)
    return apply_gradient(model, thinker, optimizer, state, gradient, learning_rate)


def apply_gradient(
    model: Transformer,
    thinker: Thinker,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    gradient: Gradient,
    learning_rate: Array,
) -> tuple[TrainState, StepMetrics]:
    loss, terms, grads, metrics, _ = gradient
    trained = select_trained_params(thinker, model.architecture, state.params)
    updates, optimizer_state = optimizer.update(grads, state.optimizer, trained)
    params = merge_params(state.params, optax.tree.add_scale(trained, learning_rate, updates))
    step_metrics = StepMetrics(loss, optax.tree.norm(grads), terms, metrics, {})
    return TrainState(params, optimizer_state), step_metrics


class Programs(NamedTuple):
    state_shapes: TrainState
    initialize_optimizer: Any
    train_step: Any


@functools.lru_cache(
    maxsize=32
)  # So that runs which differ only in seed or learning rate share it.
def _create_programs(
    model: Transformer,
    thinker: Thinker,
    optimizer: optax.GradientTransformation,
    mesh: jax.sharding.Mesh,
) -> Programs:
    """Returns the jitted functions for `mesh`, which must be the current mesh."""

    def initialize_optimizer(params: Params) -> optax.OptState:
        return optimizer.init(select_trained_params(thinker, model.architecture, params))

    params = compute_param_shapes(thinker, model.architecture)
    shapes = TrainState(params, jax.eval_shape(initialize_optimizer, params))
    specs, replicated = sharding.make_specs(shapes), sharding.REPLICATED
    step = jax.jit(
        functools.partial(apply_update, model, thinker, optimizer),
        in_shardings=(specs, sharding.MICRO_BATCHES, replicated, replicated, replicated),
        out_shardings=(specs, replicated),
        donate_argnums=0,
        compiler_options=devices.get_compiler_options(training=True),
    )
    return Programs(shapes, jax.jit(initialize_optimizer, out_shardings=specs.optimizer), step)


class TrainStep:
    """`apply_update`, compiled ahead of time for the current mesh.

    Such an executable never recompiles implicitly, so `compilations` is exact.
    """

    def __init__(
        self,
        model: Transformer,
        optimizer: optax.GradientTransformation,
        partition: Partition,
        seed: int,
        thinker: Thinker = COCONUT,
    ) -> None:
        self.model, self.partition, self._seed = model, partition, np.int32(seed)
        self._mesh, self._shards = jax.sharding.get_mesh(), sharding.list_local_shards()
        self.state_shapes, self._initialize_optimizer, self._jitted = _create_programs(
            model, thinker, optimizer, self._mesh
        )
        self._compiled: dict[Shape, jax.stages.Compiled] = {}

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def initialize_state(self, params: Params) -> TrainState:
        params = sharding.shard_params(params)
        return TrainState(params, self._initialize_optimizer(params))

    def compute_shape(self, loader: EpochLoader, stage: int, size: int | None) -> Shape:
        """Returns the shape that holds every batch of `stage` with examples of `size`."""
        return loader.compute_shape(stage, self.partition, size)

    def trace(self, shape: Shape) -> jax.stages.Traced:
        empty = make_micro_batches([], shape, self.partition)
        batches = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), empty)
        # Each thread has a current mesh of its own.
        with jax.set_mesh(self._mesh), self.model.use_matmul_precision():
            return self._jitted.trace(
                self.state_shapes, batches, self._seed, np.int32(0), np.float32(0)
            )

    def compile(self, shape: Shape) -> jax.stages.Compiled:
        """Returns the executable for `shape`, which is compiled on the first call."""
        if shape not in self._compiled:
            self._compiled[shape] = self.trace(shape).lower().compile()
        return self._compiled[shape]

    def make_batch(self, rows: Sequence[Row], shape: Shape) -> Batch:
        """Returns `rows` as a global batch. Each host builds only the shards of its own devices."""
        local = make_micro_batches(rows, shape, self.partition, self._shards)
        return sharding.make_global_batch(local, sharding.MICRO_BATCHES)

    def iterate_inputs(
        self, loader: EpochLoader, shape: Shape, epoch: int, stage: int, skip: int
    ) -> Iterator[Any]:
        """Yields this step's input for each update in `epoch`, except the first `skip`."""
        return (self.make_batch(rows, shape) for rows in loader.iterate_batches(epoch, stage, skip))

    def __call__(
        self, state: TrainState, batches: Batch, update: int, learning_rate: float
    ) -> tuple[TrainState, StepMetrics]:
        compiled = self.compile(batches.shape)
        return compiled(state, batches, self._seed, np.int32(update), np.float32(learning_rate))


def compute_gradient(
    model: Transformer, params: Params, rows: Sequence[Row], thinker: Thinker = COCONUT
) -> Gradient:
    """Returns the loss and gradient of `rows`, on the current mesh, with dropout off."""
    params, budget = sharding.shard_params(params), devices.get_memory_budget()
    jitted = jax.jit(
        compute_loss_and_grad,
        static_argnames=("model", "thinker"),
        compiler_options=devices.get_compiler_options(training=True),
    )

    @functools.cache
    def compile_plan(plan: MemoryPlan) -> tuple[jax.stages.Compiled, Batch]:
        shape, shards = compute_rows_shape(rows, plan.partition), sharding.list_local_shards()
        local = make_micro_batches(rows, shape, plan.partition, shards)
        batches = sharding.make_global_batch(local, sharding.MICRO_BATCHES)
        with model.use_matmul_precision():
            lowered = jitted.lower(model.clone(remat=plan.remat), params, batches, thinker=thinker)
        return lowered.compile(), batches

    row_length = statistics.fmean(row.length for row in rows)
    with report_compilation("the gradient"):
        plan = memory.find_memory_plan(
            lambda plan: MemoryUse.from_compiled(compile_plan(plan)[0]),
            len(rows),
            budget,
            memory.guess_row_count(model, thinker, row_length, budget),
            remat=model.remat or None,
        )
    compiled, batches = compile_plan(plan)
    return compiled(params, batches)

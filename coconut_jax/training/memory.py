"""Divides an update into micro-batches, by the memory that its compiled program needs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from coconut_jax.model import lora
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Transformer
from coconut_jax.runtime import sharding
from coconut_jax.thinking.thinker import COCONUT, Thinker, compute_param_shapes
from coconut_jax.tokens.batching import Partition

# The number of arrays of a weight's size that training holds for it.
TRAINED_COPIES = 6  # The weight, two optimizer moments, and the gradients being summed.
FROZEN_COPIES = 2  # The weight, and its cast to the precision of matmuls.
# Activations that GPT-2's compiled step keeps for each token and layer, in multiples of the width.
ACTIVATIONS_PER_WIDTH = 32
SHRINK_MARGIN = 0.9  # A retry uses fewer rows than a proportional estimate gives.


class MemoryPlan(NamedTuple):
    """How an update trades time for memory."""

    partition: Partition
    remat: bool  # Whether the backward pass computes each layer's activations again.


class MemoryUse(NamedTuple):
    """The bytes that a compiled program needs on one device."""

    resident: int  # Arguments and results.
    temporary: int

    @classmethod
    def from_compiled(cls, compiled: jax.stages.Compiled) -> "MemoryUse":
        sizes: Any = compiled.memory_analysis()
        resident = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        return cls(resident - sizes.alias_size_in_bytes, sizes.temp_size_in_bytes)

    @property
    def peak(self) -> int:
        return self.resident + self.temporary


def estimate_state_bytes(architecture: Architecture, thinker: Thinker = COCONUT) -> int:
    """Returns the bytes that training holds on one device of the mesh, without activations."""
    shapes = compute_param_shapes(thinker, architecture)
    total_bytes = sharding.count_bytes_per_device(shapes)
    trained_bytes = (
        sharding.count_bytes_per_device(lora.select_trainable(shapes))
        if architecture.lora_rank
        else total_bytes
    )
    return TRAINED_COPIES * trained_bytes + FROZEN_COPIES * (total_bytes - trained_bytes)


def guess_row_count(model: Transformer, thinker: Thinker, row_length: float, budget: int) -> float:
    """Returns the row count per device that `find_memory_plan` should try first.

    A wrong guess costs one more compilation, and nothing else.
    """
    architecture, item_size = model.architecture, jnp.dtype(model.dtype).itemsize
    token_bytes = ACTIVATIONS_PER_WIDTH * item_size * architecture.depth * architecture.width
    activation_budget = budget - estimate_state_bytes(architecture, thinker)
    return activation_budget / (thinker.backbone_count * row_length * token_bytes)


def find_memory_plan(
    measure_memory: Callable[[MemoryPlan], MemoryUse],
    batch_size: int,
    budget: int,
    first_row_count: float,
    resize: bool = True,
    remat: bool | None = None,
) -> MemoryPlan:
    """Compiles plans on the current mesh until one fits `budget`.

    Args:
        measure_memory: Compiles the update under a plan, and returns its memory use.
        batch_size: The rows in one update, over all devices.
        budget: The bytes available on one device.
        first_row_count: The rows on one device in the first plan.
        resize: Whether other row counts may be tried.
        remat: By default, it is turned on only if one row does not fit without it.

    Returns:
        A plan that fits, with at most about twice the minimum number of micro-batches. If none
        fits, the last one that was tried.
    """
    plan = MemoryPlan(Partition.from_max_rows(batch_size, first_row_count), bool(remat))
    fitting_plan, max_row_count, failure_count = None, math.inf, 0
    while True:
        row_count, memory_use = plan.partition.rows, _try_measure(measure_memory, plan)
        # Part of the temporary memory is the same for any row count. So a proportional estimate
        # is too high for more rows, which is safe, and too low for fewer rows.
        scale = (budget - memory_use.resident) / max(memory_use.temporary, 1) if memory_use else 0.5
        if scale >= 1:
            larger = Partition.from_max_rows(batch_size, min(scale * row_count, max_row_count))
            if not resize or 2 * larger.micro_batches > plan.partition.micro_batches:
                return plan
            fitting_plan, plan = plan, plan._replace(partition=larger)
        elif fitting_plan:
            return fitting_plan
        elif resize and row_count > 1:
            scale = min(SHRINK_MARGIN * scale, 0.5**failure_count)
            max_row_count, failure_count = row_count - 1, failure_count + 1
            plan = plan._replace(partition=Partition.from_max_rows(batch_size, scale * row_count))
        elif remat is None and row_count == 1 and not plan.remat:
            plan, max_row_count = plan._replace(remat=True), math.inf
        else:
            return plan


def _try_measure(
    measure_memory: Callable[[MemoryPlan], MemoryUse], plan: MemoryPlan
) -> MemoryUse | None:
    """Returns None if the compiler itself runs out of device memory, which happens on a TPU."""
    try:
        return measure_memory(plan)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None

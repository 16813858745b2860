"""Compares a fused attention kernel with plain attention on the attached device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from coconut_jax.model.attention import MASKED_POSITION, Heads, KeyValue, attend
from coconut_jax.model.ops.branch_attention import BRANCH_AXIS, attend_in_branches
from coconut_jax.model.ops.kernels import CausalKernel, MaskedKernel
from coconut_jax.runtime import sharding
from coconut_jax.runtime.errors import summarize_error

# The longest row is odd, and longer than a kernel's tile. An empty row pads a batch.
ROW_LENGTHS = np.array([137, 50, 1, 0], np.int32)
POSITIONS = np.tile(np.arange(max(ROW_LENGTHS)), (len(ROW_LENGTHS), 1))
IS_TOKEN = np.less(POSITIONS, ROW_LENGTHS[:, None])
HEAD_COUNT, BRANCH_COUNT, BRANCH_LENGTH = 2, 3, 5
MAX_RELATIVE_ERROR = 0.03  # Rounding to bfloat16 causes less than 0.01.

# Runs one kind of attention on a query, a key and a value: with a kernel, or plain with None.
Case = Callable[..., Heads]


def attend_causally(kernel: CausalKernel | None, query: Heads, key: Heads, value: Heads) -> Heads:
    query, key, value = map(_zero_padding, (query, key, value))
    if kernel:
        return _zero_padding(kernel(query, key, value, jnp.asarray(ROW_LENGTHS)))
    return _zero_padding(attend(query, KeyValue(key, value), jnp.asarray(POSITIONS)))


def attend_branched(kernel: MaskedKernel | None, query: Heads, key: Heads, value: Heads) -> Heads:
    """The last entries of the inputs are the branches. Branch b sees b fewer cache entries."""
    cache = KeyValue(_zero_padding(key), _zero_padding(value))

    def attend_branch(index: Array, query: Heads, key: Heads, value: Heads) -> Heads:
        lengths = jnp.asarray(ROW_LENGTHS[:, None]) - index
        past = [(cache, jnp.where(lengths > POSITIONS, POSITIONS, MASKED_POSITION))]
        function = functools.partial(attend_in_branches, kernel) if kernel else attend
        return function(query, KeyValue(key, value), lengths + jnp.arange(BRANCH_LENGTH), past)

    shape = (*query.shape[:2], BRANCH_COUNT, BRANCH_LENGTH, -1)
    texts = (x[:, :, -BRANCH_COUNT * BRANCH_LENGTH :].reshape(shape) for x in (query, key, value))
    attend_all = jax.vmap(attend_branch, (0, 2, 2, 2), 2, axis_name=BRANCH_AXIS)
    return jax.lax.collapse(attend_all(jnp.arange(BRANCH_COUNT), *texts), 2, 4)


def find_kernel_error(case: Case, kernel: Callable[..., Heads], head_size: int) -> str | None:
    """Runs `case` with `kernel`, and its gradient, on one small input on this host's first device.

    Returns:
        A description of the exception or the wrong result, or None if the kernel is correct.
    """
    shape = (4, len(POSITIONS), HEAD_COUNT, POSITIONS.shape[1], head_size)
    inputs = np.random.default_rng(0).normal(size=shape).astype(jnp.bfloat16)
    device = np.reshape(jax.local_devices()[:1], (1,) * len(sharding.AXES))
    try:
        with jax.set_mesh(sharding.create_mesh(device)):
            error = float(_measure_relative_error(case, kernel, inputs))
    except Exception as exception:  # The bindings, the compiler and the driver raise many types.
        return summarize_error(exception)
    return None if error < MAX_RELATIVE_ERROR else f"its relative error is {error:.2g}"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure_relative_error(
    case: Case, kernel: Callable[..., Heads], inputs: Float[Array, "4 batch head length head_size"]
) -> Float[Array, ""]:
    """Returns the largest error among the output and the three gradients.

    `inputs` holds the query, the key, the value and the output's cotangent.
    """

    def compute_results(kernel: Callable[..., Heads] | None, inputs: Array) -> list[Array]:
        output, pull_back = jax.vjp(functools.partial(case, kernel), *inputs[:3])
        return [output, *pull_back(inputs[3, :, :, : output.shape[2]])]

    pairs = zip(
        compute_results(kernel, inputs),
        compute_results(None, inputs.astype(jnp.float32)),
        strict=True,
    )
    errors = [jnp.linalg.norm(x - expected) / jnp.linalg.norm(expected) for x, expected in pairs]
    return jnp.stack(errors).max()


def _zero_padding(x: Heads) -> Heads:
    """Zeroes the padding of `x` and of its gradient, as `Packing` does."""
    return jnp.where(IS_TOKEN[:, None, :, None], x, 0)

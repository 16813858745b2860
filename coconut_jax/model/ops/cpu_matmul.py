"""Forms of `x @ matrix` that are faster under XLA's CPU backend."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Inputs = Float[Array, "row input"]
Matrix = Float[Array, "input output"]
Outputs = Float[Array, "row output"]

# The row counts up to which `multiply_transposed` is faster, with and without a gradient.
MAX_TRAINING_ROWS, MAX_DECODING_ROWS = 12, 64
MIN_WIDTH = 512  # A narrower model gains nothing from `multiply_few_rows` or from skipping padding.
MAX_SKIPPING_BATCH_SIZE = 16  # A larger batch fills most of its packed buffer.
# Padding is skipped only if both axes of the matrix have this size. LoRA's matmuls are too small.
MIN_SKIPPING_SIZE = 256
ROW_FRACTIONS = (5 / 8, 6 / 8, 7 / 8, 1)  # The parts of a packed buffer that a matmul can cover.
FIRST_AXES = (((0,), (0,)), ((), ()))  # Contracts the first axis of both operands.


def multiply_transposed(x: Inputs, transposed: Float[Array, "output input"]) -> Outputs:
    """Computes `x @ transposed.T`. XLA copies a matmul's right operand, so `x` goes there."""
    return jax.lax.optimization_barrier(transposed @ _copy_transposed(x)).T


@jax.custom_jvp
def multiply_few_rows(x: Inputs, matrix: Matrix) -> Outputs:
    """Computes `x @ matrix`. The gradient of `x` gets the form of `multiply_transposed`."""
    return x @ matrix


@multiply_few_rows.defjvp
def _differentiate_few_rows(
    operands: tuple[Inputs, Matrix], tangents: tuple[Inputs, Matrix]
) -> tuple[Outputs, Outputs]:
    (x, matrix), (d_x, d_matrix) = operands, tangents
    # This avoids `matrix.T`, which the backward pass would copy at every step of a scan.
    transposed = jax.lax.dot(matrix, _copy_transposed(d_x), dimension_numbers=FIRST_AXES)
    return x @ matrix, jax.lax.optimization_barrier(transposed).T + x @ d_matrix


@jax.custom_vjp
def multiply_many_rows(x: Inputs, matrix: Matrix, token_count: Int[Array, ""] | None) -> Outputs:
    """Computes `x @ matrix`. It skips most rows past `token_count`, which are padding."""
    return _map_first_rows(lambda rows: rows @ matrix, x, token_count)


def _forward_many_rows(
    x: Inputs, matrix: Matrix, token_count: Array | None
) -> tuple[Outputs, tuple]:
    return _map_first_rows(lambda rows: rows @ matrix, x, token_count), (x, matrix, token_count)


def _backward_many_rows(residuals: tuple, d_output: Outputs) -> tuple[Inputs, Matrix, None]:
    x, matrix, token_count = residuals
    # For a wide input and a narrower output, the copy costs more than it saves.
    should_copy = matrix.shape[0] < max(matrix.shape[1], MIN_WIDTH)
    transpose = _copy_transposed if should_copy else jnp.transpose
    d_matrix = _switch_on_row_count(lambda n: transpose(x[:n]) @ d_output[:n], len(x), token_count)
    # `matrix.T` is taken inside each `lax.switch` branch. As an operand, it would be copied.
    return _map_first_rows(lambda rows: rows @ matrix.T, d_output, token_count), d_matrix, None


multiply_many_rows.defvjp(_forward_many_rows, _backward_many_rows)


def _copy_transposed(x: Array) -> Array:
    """Materializes `x.T`. A matmul that transposes its left operand gets a kernel half as fast."""
    return jax.lax.optimization_barrier(x.T)


def _map_first_rows(
    multiply: Callable[[Array], Array], x: Array, token_count: Array | None
) -> Array:
    """Applies `multiply` to at least `token_count` rows of `x`. The other rows give zeros."""

    def multiply_and_pad(row_count: int) -> Array:
        return jnp.pad(multiply(x[:row_count]), ((0, len(x) - row_count), (0, 0)))

    return _switch_on_row_count(multiply_and_pad, len(x), token_count)


def _switch_on_row_count(
    multiply: Callable[[int], Array], capacity: int, token_count: Array | None
) -> Array:
    """Calls `multiply` with the smallest of a few static row counts that covers `token_count`."""
    if token_count is None:
        return multiply(capacity)
    row_counts = [math.ceil(capacity * fraction) for fraction in ROW_FRACTIONS]
    branches = [functools.partial(multiply, row_count) for row_count in row_counts]
    return jax.lax.switch((token_count > jnp.array(row_counts)).sum(), branches)

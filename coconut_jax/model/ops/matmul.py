"""Matmuls that keep their operands' precision, forward and backward."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from coconut_jax.runtime.devices import get_machine


def get_precision(dtype: jax.typing.DTypeLike) -> jax.lax.Precision | None:
    """Returns HIGHEST for float32, which accelerators would otherwise round to TF32 or bfloat16.

    A CPU never rounds. There, HIGHEST would select a much slower matrix-vector kernel.
    """
    needs_highest = jnp.dtype(dtype) == jnp.float32 and get_machine().platform != "cpu"
    return jax.lax.Precision.HIGHEST if needs_highest else None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """Computes an einsum in the precision of `a` and `b`, with a float32 result."""
    precision = get_precision(a.dtype)
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


@einsum.defjvp
def _differentiate_einsum(
    subscripts: str, operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Keeps the gradient's matmuls in the operands' dtype. Autodiff would make them float32."""
    (a, b), (d_a, d_b) = operands, tangents
    multiply = functools.partial(jnp.einsum, subscripts, precision=get_precision(a.dtype))
    return einsum(subscripts, a, b), (multiply(d_a, b) + multiply(a, d_b)).astype(jnp.float32)

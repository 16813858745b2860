"""Muon (Jordan et al., 2024), with all matrices of one shape orthogonalized together.

It has the state of `optax.contrib.muon` and, in float32, its updates.
"""

import collections

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

Matrices = Float[Array, "matrix short long"]

NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEP_COUNT = (3.4445, -4.7750, 2.0315), 5


def create_muon(weight_decay: float, dtype: str) -> optax.GradientTransformation:
    """Returns Muon with a learning rate of 1. `dtype` is the precision of its matmuls."""
    # Without iterations, Optax returns the negated momentum, with a norm of `_compute_gain`.
    momentum = optax.contrib.muon(1.0, ns_steps=0)

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        directions, state = momentum.update(grads, state, params)
        matrices, structure = jax.tree.flatten(directions)
        updates = jax.tree.unflatten(structure, _orthogonalize_by_shape(matrices, dtype))
        return optax.tree.add_scale(updates, -weight_decay, params), state

    return optax.GradientTransformation(momentum.init, update)


def _compute_gain(matrix: Float[Array, "input output"]) -> float:
    return max(1, matrix.shape[1] / matrix.shape[0]) ** 0.5


def _orthogonalize_by_shape(matrices: list[Array], dtype: str) -> list[Array]:
    indices_by_shape = collections.defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_shape[matrix.shape].append(index)
    results = list(matrices)
    for (input_size, output_size), indices in indices_by_shape.items():
        gain, axes = _compute_gain(matrices[indices[0]]), (0, 1, 2)
        if input_size > output_size:
            axes = (0, 2, 1)
        stack = jnp.stack([(matrices[index] / gain).astype(dtype) for index in indices])
        stack = _orthogonalize(stack.transpose(axes)).transpose(axes)
        for index, matrix in zip(indices, stack, strict=True):
            results[index] = gain * matrix.astype(jnp.float32)
    return results


def _orthogonalize(x: Matrices) -> Matrices:
    """Moves the singular values of `x`, which are at most 1, towards 1."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x

"""Compares the matmul forms for the CPU with plain matmuls."""

import jax
import numpy as np
import pytest
from helpers import create_small_backbone, make_random_row
from jax.flatten_util import ravel_pytree

from coconut_jax.model.ops import cpu_matmul
from coconut_jax.model.ops.layer_ops import Backend
from coconut_jax.model.transformer import Transformer
from coconut_jax.training.train_step import compute_gradient


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_the_packed_matmul_and_its_gradients_are_correct_for_any_token_count(shape):
    rng = np.random.default_rng(0)
    x, matrix, d_y = (
        np.float32(rng.normal(size=size)) for size in ((17, shape[0]), shape, (17, shape[1]))
    )

    @jax.jit
    def compute_output_and_gradients(token_count, d_y):
        y, pull_back = jax.vjp(
            lambda *operands: cpu_matmul.multiply_many_rows(*operands, token_count), x, matrix
        )
        return y, *pull_back(d_y)

    for token_count in range(18):
        masked_d_y = d_y * (np.arange(17) < token_count)[:, None]
        y, d_x, d_matrix = compute_output_and_gradients(token_count, masked_d_y)
        np.testing.assert_allclose(y[:token_count], (x @ matrix)[:token_count], atol=1e-5)
        np.testing.assert_allclose(d_x, masked_d_y @ matrix.T, atol=1e-5)
        np.testing.assert_allclose(d_matrix, x.T @ masked_d_y, atol=1e-5)
        assert y[-1].any() == (token_count > 15)


@pytest.mark.slow
def test_cpu_matmuls_do_not_change_the_model_gradient(mesh, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "MIN_WIDTH", 1)
    monkeypatch.setattr(cpu_matmul, "MIN_SKIPPING_SIZE", 1)
    architecture, params, _ = create_small_backbone()
    rows = [make_random_row(np.random.default_rng(n), 9 - 3 * n, 2, 3) for n in range(2)]
    expected, actual = (
        ravel_pytree(
            compute_gradient(
                Transformer(architecture, backend=Backend(uses_cpu_matmuls=enabled)), params, rows
            )
        )[0]
        for enabled in (False, True)
    )
    np.testing.assert_allclose(expected, actual, atol=1e-5)


def test_the_backward_pass_over_few_rows_never_transposes_the_matrix():
    """Inside the scan over thoughts, XLA would copy each transposed matrix at every step."""
    x, matrix = np.ones((2, 3), np.float32), np.arange(15, dtype=np.float32).reshape(3, 5)
    compute_gradient_of_x = jax.grad(lambda x, w: cpu_matmul.multiply_few_rows(x, w).sum())
    np.testing.assert_array_equal(compute_gradient_of_x(x, matrix), np.ones((2, 5)) @ matrix.T)
    assert "f32[5,3]" not in str(jax.make_jaxpr(compute_gradient_of_x)(x, matrix))

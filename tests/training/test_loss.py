import functools

import jax
import numpy as np
import pytest
from helpers import ReferenceModel, make_random_row
from jax.flatten_util import ravel_pytree

from coconut_jax.model.transformer import Transformer
from coconut_jax.tokens.batching import Partition, Shape, make_micro_batches
from coconut_jax.training.loss import compute_loss_and_grad

ROWS = [make_random_row(np.random.default_rng(n), 3 + n, n % 3, 1 + n) for n in range(5)]
jitted_loss_and_grad = jax.jit(compute_loss_and_grad, static_argnums=0)


@pytest.fixture
def compute_loss_and_flat_grad(backbone):
    def compute(partition, seed=None, dtype="float32"):
        batches = make_micro_batches(ROWS, Shape(7, 2, 6, 20, 15), partition)
        loss, _, grads, *_ = jitted_loss_and_grad(
            Transformer(backbone.architecture, dtype), backbone.params, batches, seed
        )
        return float(loss), np.asarray(ravel_pytree(grads)[0])

    return compute


def test_loss_and_gradient_match_the_reference_mean_over_target_tokens(
    backbone, compute_loss_and_flat_grad
):
    flat_params, unravel = ravel_pytree(backbone.params)
    loss, grad = compute_loss_and_flat_grad(Partition(1, 1, 5))

    def compute_reference_loss(step_size):
        reference = ReferenceModel(
            backbone._replace(params=unravel(flat_params + step_size * grad))
        )
        return np.concatenate([reference.losses(row) for row in ROWS]).mean()

    assert loss == pytest.approx(compute_reference_loss(0), abs=1e-5)
    assert grad @ grad == pytest.approx(
        (compute_reference_loss(1e-3) - compute_reference_loss(-1e-3)) / 2e-3, rel=1e-3
    )


@pytest.mark.parametrize("partition", [Partition(3, 1, 2), Partition(2, 4, 1)])
def test_micro_batches_give_the_same_gradient_with_dropout_on(
    compute_loss_and_flat_grad, partition
):
    compute_loss_and_flat_grad = functools.partial(compute_loss_and_flat_grad, seed=np.uint32(1))
    (loss, grad), (split_loss, split_grad) = (
        compute_loss_and_flat_grad(Partition(1, 1, 5)),
        compute_loss_and_flat_grad(partition),
    )
    assert split_loss == pytest.approx(loss, abs=1e-5)
    np.testing.assert_allclose(split_grad, grad, atol=1e-5)


def test_dropout_is_determined_by_its_seed(compute_loss_and_flat_grad):
    seeds = None, np.uint32(1), np.uint32(1), np.uint32(2)
    no_dropout, first, repeated, other_seed = (
        compute_loss_and_flat_grad(Partition(1, 1, 5), seed)[0] for seed in seeds
    )
    assert first == repeated
    assert len({no_dropout, first, other_seed}) == 3


def test_bfloat16_matmuls_give_a_float32_gradient_close_to_that_of_float32_matmuls(
    compute_loss_and_flat_grad,
):
    (_, exact), (_, rounded) = (
        compute_loss_and_flat_grad(Partition(1, 1, 5), dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    assert rounded.dtype == np.float32
    assert not np.array_equal(exact, rounded)
    assert exact @ rounded / np.linalg.norm(exact) / np.linalg.norm(rounded) > 0.99

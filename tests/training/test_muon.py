import jax
import numpy as np
import optax
import pytest

from coconut_jax.training.muon import create_muon

SHAPES = {"a": (8, 24), "b": (24, 8), "c": (8, 24), "d": (8, 8), "zero": (8, 8)}


def run_optimizer(optimizer):
    """Returns the update and the state after two gradients, of very different scales by matrix."""
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.normal(size=shape)) for name, shape in SHAPES.items()}
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(2):
        scales = zip(SHAPES.items(), (1e-3, 1, 100, 1, 0), strict=True)
        grads = {name: np.float32(rng.normal(0, scale, shape)) for (name, shape), scale in scales}
        updates, state = update(grads, state, params)
    return updates, state


def test_in_float32_the_updates_and_the_state_are_those_of_optax():
    expected = run_optimizer(optax.contrib.muon(1.0, weight_decay=0.1))
    actual = run_optimizer(create_muon(0.1, "float32"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def test_in_bfloat16_the_updates_keep_their_direction():
    actual, expected = (run_optimizer(create_muon(0, x))[0] for x in ("bfloat16", "float32"))
    for name in "abcd":
        assert actual[name].dtype == np.float32
        cosine = optax.cosine_similarity(actual[name].ravel(), expected[name].ravel())
        assert cosine == pytest.approx(1, abs=0.005)

import jax
import numpy as np
import pytest
from helpers import (
    QUICK,
    make_device_count_flags,
    make_random_row,
    make_train_command,
    read_losses,
    run_command,
    train_quickly,
)
from jax.flatten_util import ravel_pytree

from coconut_jax.model.transformer import Transformer
from coconut_jax.run.saved import SavedRun
from coconut_jax.tokens.batching import Partition, Shape
from coconut_jax.training.optimizer import compute_learning_rate, make_optimizer
from coconut_jax.training.presets import PAPER, resolve_settings
from coconut_jax.training.train_step import TrainStep

ROWS = [make_random_row(np.random.default_rng(n), 5, 2, 3) for n in range(2)]
SHAPE, PARTITION = Shape(4, 2, 4, 8, 6), Partition(1, 1, 2)


@pytest.mark.slow
def test_state_is_donated_and_stays_float32_under_bfloat16(backbone, mesh):
    step = TrainStep(
        Transformer(backbone.architecture, "bfloat16"), make_optimizer(PAPER), PARTITION, seed=0
    )
    old_state = step.initialize_state(backbone.params)
    new_state, _ = step(old_state, step.make_batch(ROWS, SHAPE), 0, 1e-5)
    assert all(array.is_deleted() for array in jax.tree.leaves(old_state))
    assert {str(array.dtype) for array in jax.tree.leaves(new_state)} == {"float32", "int32"}
    # bfloat16 weights would round an update of 1e-5 to zero.
    change = new_state.params["ln_f"]["scale"] - backbone.params["ln_f"]["scale"]
    np.testing.assert_allclose(np.abs(change), 1e-5, rtol=0.05)


@pytest.mark.slow
def test_one_device_and_eight_devices_compute_the_same_updates(dataset, checkpoint, tmp_path, mesh):
    """Covers a partial batch, a stage change and dropout. Both runs are loaded on one device."""
    settings = QUICK | {"max_steps": 4, "learning_rate": 1e-3}
    one_device_results = train_quickly(dataset, checkpoint, tmp_path / "one", **settings)
    command = make_train_command(dataset, checkpoint, tmp_path / "eight", **settings)
    eight_device_process = run_command(
        *command, "--mesh=data=2,fsdp=2,tensor=2", XLA_FLAGS=make_device_count_flags(8)
    )
    assert "on 8 x cpu" in eight_device_process.stderr
    assert f"Accuracy {one_device_results['accuracy']:.1%}" in eight_device_process.stdout
    assert "on 6 examples" in eight_device_process.stdout
    assert read_losses(tmp_path / "eight") == pytest.approx(read_losses(tmp_path / "one"), abs=1e-5)

    def load_flat_params(name):
        params = jax.device_get(SavedRun.open(tmp_path / name).params)
        # Skips the key bias: its true gradient is zero, so Adam only amplifies rounding noise.
        attention = params["h_0"]["attn_c_attn"]
        attention["bias"] = attention["bias"].reshape(3, -1)[::2]
        return ravel_pytree(params)[0]

    np.testing.assert_allclose(load_flat_params("eight"), load_flat_params("one"), atol=1e-5)


def test_adamw_matches_pytorch_with_the_authors_arguments():
    """The gradients span the magnitude of epsilon, and the rate makes weight decay measurable."""
    torch, rng, rate = pytest.importorskip("torch"), np.random.default_rng(0), 0.1
    params = {name: rng.normal(size=12).astype(np.float32) for name in ("kernel", "bias", "scale")}
    expected = {name: torch.tensor(x) for name, x in params.items()}
    reference = torch.optim.AdamW(expected.values(), lr=rate, weight_decay=0.01)
    optimizer = make_optimizer(PAPER)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(20):
        grads = {name: np.float32(rng.normal(size=12) * np.logspace(-9, 2, 12)) for name in params}
        updates, state = update(grads, state, params)
        params = {name: x + rate * np.asarray(updates[name]) for name, x in params.items()}
        for name, grad in grads.items():
            expected[name].grad = torch.tensor(grad)
        reference.step()
    for name, actual in params.items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-5)


def test_learning_rate_warms_up_in_each_stage_and_decays_at_the_end():
    settings = resolve_settings("paper", learning_rate=1.0, warmup=4, cooldown=0.2)
    update_counts = [(0, 0), (3, 3), (50, 1), (80, 30), (90, 40), (99, 49)]
    assert [compute_learning_rate(settings, *counts, 100) for counts in update_counts] == [
        0.25,
        1,
        0.5,
        1,
        0.5,
        0.05,
    ]
    assert {compute_learning_rate(PAPER, *counts, 100) for counts in update_counts} == {1e-4}

import jax
import numpy as np
import pytest
from flax import traverse_util
from helpers import (
    LLAMA,
    compute_gradient_part,
    create_small_backbone,
    make_random_row,
    train_quickly,
)

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.methods.stage import Proofs
from coconut_jax.model import lora
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.run.saved import SavedRun
from coconut_jax.thinking.thinker import COCONUT
from coconut_jax.tokens.batching import Partition
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.optimizer import make_optimizer
from coconut_jax.training.presets import PAPER, resolve_settings
from coconut_jax.training.train_step import TrainStep, compute_gradient

pytestmark = pytest.mark.usefixtures("mesh")


@pytest.mark.slow
@pytest.mark.parametrize("family", [{}, LLAMA | {"tied_head": False}])
def test_adapters_have_the_loss_of_the_merged_model_and_its_gradient_by_the_chain_rule(family):
    base, rng = create_small_backbone(layers=1, **family), np.random.default_rng(0)
    architecture, params, tokenizer = lora.add_adapters(base, 4, 6.0, 0.1, seed=0)
    jax.tree.map(
        np.testing.assert_array_equal, lora.merge_adapters(architecture, params), base.params
    )
    adapters = jax.tree.map(
        lambda x: np.float32(0.2 * rng.normal(size=x.shape)), lora.select_trainable(params)
    )
    params = lora.merge_params(params, adapters)
    rows = [
        make_random_row(rng, 7, 2, 3)._replace(suffix=[tokenizer.end], target=[5, tokenizer.eos])
    ]
    actual = compute_gradient(Transformer(architecture), params, rows)
    merged, pull_back = jax.vjp(
        lambda trainable: lora.merge_adapters(architecture, lora.merge_params(params, trainable)),
        adapters,
    )
    expected = compute_gradient(Transformer(base.architecture), merged, rows)
    assert actual.loss == pytest.approx(float(expected.loss), abs=1e-5)
    assert_close = lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5)  # noqa: E731
    jax.tree.map(assert_close, actual.grads, pull_back(expected.grads)[0])


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_only_adapters_and_method_parameters_have_optimizer_state(backbone, method):
    architecture = lora.add_adapters(backbone, 4, 8.0, 0.0, seed=0).architecture
    thinker = Curriculum(resolve_settings("paper", method=method), Proofs(2)).stages[-1].thinker
    step = TrainStep(
        Transformer(architecture), make_optimizer(PAPER), Partition(1, 1, 1), 0, thinker
    )
    paths = [
        "/".join(path) for path in traverse_util.flatten_dict(step.state_shapes.optimizer[0].mu)
    ]
    method_prefixes = ("projection", "stop", "adapters", "predictor", "gaussian_head")
    assert all("lora_" in path or path.startswith(method_prefixes) for path in paths)
    assert any("lora_b_mlp_c_fc" in path for path in paths)


@pytest.mark.slow
def test_the_backbone_stays_frozen_and_init_from_starts_from_the_merged_weights(
    dataset, checkpoint, tmp_path
):
    flags = {"method": "no_cot", "lora_rank": 2}
    train_quickly(dataset, checkpoint, tmp_path / "a", **flags, max_steps=3)
    run, initial_params = SavedRun.open(tmp_path / "a"), load_backbone(str(checkpoint)).params
    jax.tree.map(
        np.testing.assert_array_equal, lora.merge_params(run.params, initial_params), run.params
    )
    assert all(x.any() for x in jax.tree.leaves(lora.select_trainable(run.params)))
    train_quickly(
        dataset, checkpoint, tmp_path / "b", **flags, max_steps=1, init_from=tmp_path / "a"
    )
    second_run_kernel = SavedRun.open(tmp_path / "b").params["h_0"]["mlp_c_fc"]["kernel"]
    merged = lora.merge_adapters(run.config.architecture, run.params)["h_0"]["mlp_c_fc"]["kernel"]
    np.testing.assert_array_equal(second_run_kernel, merged)
    assert not np.array_equal(second_run_kernel, initial_params["h_0"]["mlp_c_fc"]["kernel"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_rank": 4}, "would freeze an untrained model"),
        ({"lora_alpha": 8}, "without --lora_rank"),
    ],
)
def test_inapplicable_lora_flags_are_rejected(dataset, tmp_path, flags, message):
    with pytest.raises(CoconutError, match=message):
        coconut_jax.train(dataset, workdir=tmp_path, **flags)


def test_the_marker_rows_of_an_untied_head_get_gradients():
    base = create_small_backbone(layers=1, **LLAMA | {"tied_head": False})
    adapted = lora.add_adapters(base, 2, 6.0, 0.1, 0, train_embeddings=False)
    rows = [
        make_random_row(np.random.default_rng(0), 7, 2, 3)._replace(
            target=[base.tokenizer.start] * 2
        )
    ]
    grads = compute_gradient_part(lambda x: x.grads["lora_head_rows"], adapted, rows, COCONUT)
    assert np.abs(grads["embedding"][0]).max() > 0.01

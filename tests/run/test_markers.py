import jax
import numpy as np
import pytest
from helpers import create_small_backbone, train_quickly

from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.methods.stage import Proofs
from coconut_jax.model import lora
from coconut_jax.model.weights.backbone import get_marker_source
from coconut_jax.run.initialization import create_initial_params
from coconut_jax.run.markers import introduce_markers
from coconut_jax.run.saved import SavedRun
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import resolve_settings

pytestmark = pytest.mark.usefixtures("mesh")


def create_curriculum(**flags):
    return Curriculum(resolve_settings("paper", "gsm8k", **flags), Proofs(3, tokens=9))


def test_the_methods_that_begin_without_markers():
    assert {x for x in BUILT_IN_METHODS if not create_curriculum(method=x).has_markers(0)} == {
        *("cot", "no_cot", "icot_si", "icot_kd", "sim_cot", "lotus", "colar", "coconut"),
        *("coconut_no_thought", "coconut_pause_as_thought", "coconut_learned_stop"),
    }


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_markers_are_the_mean_during_cot_and_then_copies_of_the_trained_source(lora_rank):
    backbone, curriculum = create_small_backbone(tied_head=False), create_curriculum()
    if lora_rank:
        backbone = lora.add_adapters(backbone, lora_rank, alpha=1, dropout=0, seed=0)
    architecture, _, tokenizer = backbone
    initial = create_initial_params(backbone, curriculum)
    trained = jax.tree.map(lambda x: 2 * x + 1, initial)
    final = introduce_markers(trained, tokenizer, curriculum, stage=1)
    for name in ("wte", "lm_head"):
        table = np.asarray(initial[name]["embedding"])
        np.testing.assert_allclose(table[-3:], [table[:-3].mean(0)] * 3, atol=1e-6)
        table = np.asarray(lora.merge_adapters(architecture, final)[name]["embedding"])
        source_row = trained[name]["embedding"][get_marker_source(tokenizer)]
        np.testing.assert_array_equal(table[-3:], [source_row] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("keep_stage_weights", [False, True])
def test_a_lora_run_keeps_only_the_frozen_weights_that_its_checkpoints_use(
    dataset, checkpoint, tmp_path, keep_stage_weights
):
    flags = {"lora_rank": 2, "cot_epochs": 1, "max_stage": 0, "epochs": 3}
    train_quickly(dataset, checkpoint, tmp_path, keep_stage_weights=keep_stage_weights, **flags)
    assert len(list(tmp_path.glob("checkpoints/frozen-*"))) == 1 + keep_stage_weights
    if keep_stage_weights:
        table = np.asarray(SavedRun.open_step(tmp_path, 3).params["wte"]["embedding"])
        assert (table[-3:] != table[ord(" ")]).all()  # The CoT stage precedes the markers.
    table = np.asarray(SavedRun.open(tmp_path).params["wte"]["embedding"])
    assert (table[-3:] == table[ord(" ")]).all()  # A word tokenizer starts "<<" with a space.


@pytest.mark.parametrize(("method", "epochs"), [("cot", 25), ("no_cot", 25), ("coconut", 28)])
def test_gsm8k_has_the_authors_epoch_counts(method, epochs):
    assert resolve_settings("paper", "gsm8k", [3], method=method).epochs == epochs

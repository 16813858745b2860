import os
import pickle

import jax
import numpy as np
import pytest
import transformers
from helpers import (
    CHARACTER_VOCABULARY,
    LLAMA,
    create_small_backbone,
    save_checkpoint,
    to_named_tensors,
    train_quickly,
)

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.run.saved import SavedRun

torch = pytest.importorskip("torch")


@pytest.fixture
def state(finished, mesh):
    """The finished run's weights, under the names that the authors' code gives them."""
    tensors = to_named_tensors(SavedRun.open(finished["workdir"]).params)
    state = {f"base_causallm.transformer.{k}": torch.tensor(v) for k, v in tensors.items()}
    embeddings = state["base_causallm.transformer.wte.weight"]
    return state | {"base_causallm.lm_head.weight": embeddings, "embedding.weight": embeddings}


@pytest.fixture
def import_state_dict(tmp_path, checkpoint):
    def save_and_import(state, **overrides):
        torch.save(state, tmp_path / "checkpoint_49")
        flags = {"thoughts": 2, "model": str(checkpoint)} | overrides
        return coconut_jax.import_run(tmp_path / "run", tmp_path / "checkpoint_49", **flags)

    return save_and_import


def test_imported_checkpoint_has_the_original_weights_and_accuracy(
    import_state_dict, state, finished, dataset
):
    workdir = import_state_dict(state)["workdir"]
    actual, expected = (
        SavedRun.open(directory).params for directory in (workdir, finished["workdir"])
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    result = coconut_jax.evaluate(workdir, dataset=dataset)
    assert (result["thoughts"], result["complete"]) == (2, True)
    assert result["accuracy"] == finished["accuracy"] > 0
    with pytest.raises(CoconutError, match="Pass --dataset"):
        coconut_jax.evaluate(workdir)
    with pytest.raises(CoconutError, match="is not empty"):
        import_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_causallm.transformer.ln_f.bias": None}, "ln_f.bias is missing"),
        ({"base_causallm.extra": torch.ones(1)}, "extra is unexpected"),
        ({"base_causallm.lm_head.weight": torch.ones(2, 16)}, "lm_head.weight is unexpected"),
        ({"embedding.weight": torch.ones(2, 16)}, "differs from the model's own"),
        ({"transformer.wpe.weight": torch.ones(1)}, "not a Coconut checkpoint"),
        ({"epoch": 3}, "one state dict"),
    ],
)
def test_import_rejects_missing_unexpected_and_inconsistent_tensors(
    import_state_dict, state, tmp_path, change, message
):
    with pytest.raises(CoconutError, match=message):
        import_state_dict(
            {name: value for name, value in (state | change).items() if value is not None}
        )
    assert not (tmp_path / "run").exists()


def test_import_requires_the_thought_count_and_drops_the_sim_cot_decoder(import_state_dict, state):
    with pytest.raises(CoconutError, match="Pass it as --thoughts"):
        import_state_dict(state, thoughts=None)
    assert (
        import_state_dict(state | {"expainable_llm.transformer.wte.weight": torch.ones(2)})[
            "thoughts"
        ]
        == 2
    )


@pytest.fixture
def model_without_markers(tmp_path):
    """A PyTorch model and its directory. It has no marker tokens, and unused embedding rows."""
    backbone = create_small_backbone(
        **LLAMA | {"family": "qwen2", "vocabulary": 300, "context": 96}
    )
    directory = save_checkpoint(tmp_path / "model", backbone)
    for file in directory.glob("tokenizer*"):
        file.unlink()
    transformers.Qwen2Tokenizer(vocab=CHARACTER_VOCABULARY, merges=[]).save_pretrained(directory)
    return transformers.AutoModelForCausalLM.from_pretrained(directory), str(directory)


def test_embedding_matrix_shrunk_by_the_authors_code_is_imported_unchanged(
    import_state_dict, model_without_markers, mesh
):
    torch_model, directory = model_without_markers
    embeddings = torch_model.resize_token_embeddings(94).weight.detach()
    state = {f"base_causallm.{name}": x for name, x in torch_model.state_dict().items()}
    run = SavedRun.open(import_state_dict(state, model=directory)["workdir"])
    np.testing.assert_array_equal(run.params["wte"]["embedding"], embeddings)


@pytest.mark.parametrize("row_count", [91, 300])
@pytest.mark.slow
def test_plain_cot_checkpoint_gets_marker_embeddings_and_replaces_the_cot_stage(
    import_state_dict, model_without_markers, dataset, tmp_path, mesh, row_count
):
    torch_model, directory = model_without_markers
    embeddings = torch_model.resize_token_embeddings(row_count).weight.detach()
    with pytest.raises(CoconutError, match="Drop --thoughts"):
        import_state_dict(torch_model.state_dict(), model=directory)
    result = import_state_dict(torch_model.state_dict(), model=directory, thoughts=None)
    imported_embeddings = np.asarray(SavedRun.open(result["workdir"]).params["wte"]["embedding"])
    assert (result["method"], len(imported_embeddings)) == ("cot", max(row_count, 94))
    np.testing.assert_array_equal(
        imported_embeddings[:94], embeddings[[*range(91), *[ord("<") - 33] * 3]]
    )
    if row_count == 300:
        flags = {"init_from": result["workdir"], "cot_epochs": 1, "max_steps": 1}
        assert (
            train_quickly(dataset, directory, tmp_path / "next", **flags)["checkpoint"]["stage"]
            == 1
        )


def test_import_does_not_execute_pickled_code(import_state_dict, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(CoconutError, match="could run its code"):
        import_state_dict({"weight": DirectoryCreator()})
    assert not (tmp_path / "made").exists()
    pickle.loads(pickle.dumps(DirectoryCreator()))
    assert (tmp_path / "made").exists()

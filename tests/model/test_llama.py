"""Compares the Llama family with the PyTorch models of `transformers`."""

import json

import jax
import numpy as np
import pytest
import transformers
from flax import traverse_util
from helpers import (
    CHARACTER_VOCABULARY,
    LLAMA,
    create_small_backbone,
    make_random_row,
    save_checkpoint,
)

from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights import configs
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.model.weights.configs import make_config, read_architecture
from coconut_jax.model.weights.pretrained import get_hugging_face_name, is_transposed, locate_model
from coconut_jax.runtime import sharding
from coconut_jax.tokens.layout import Layout, encode_examples
from coconut_jax.training.train_step import compute_gradient

pytestmark = pytest.mark.usefixtures("mesh")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 300}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
# With an original context this short, the rotary frequencies cover all three of Llama 3's bands.
ROPE = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama": {"rope_parameters": ROPE, "tie_word_embeddings": False, "head_dim": 16},
    "qwen2": {"rope_theta": 1e6, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 40, "tie_word_embeddings": False},
}


def assert_matches_pytorch(torch, directory, backbone, rows):
    """Compares logits, loss and gradients with those of the PyTorch model in `directory`.

    That model runs one of `rows` at a time, with a full forward pass for every thought.
    """
    torch_model = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32
    ).eval()
    torch_model.resize_token_embeddings(backbone.architecture.vocabulary, mean_resizing=False)
    for table in (torch_model.get_input_embeddings(), torch_model.lm_head):
        table.weight.data[list(backbone.tokenizer.added_ids)] = table.weight.data[
            backbone.tokenizer.encode(["<<"])[0][0]
        ].clone()
    total_loss = 0
    for row in rows:
        inputs = torch_model.model.embed_tokens(torch.tensor([row.prompt]))
        for _ in range(row.thoughts):
            inputs = torch.cat([inputs, torch_model.model(inputs_embeds=inputs)[0][:, -1:]], 1)
        text = torch_model.model.embed_tokens(torch.tensor([row.suffix + row.target[:-1]]))
        logits = torch_model(inputs_embeds=torch.cat([inputs, text], 1)).logits[
            0, -len(row.target) :
        ]
        total_loss += torch.nn.functional.cross_entropy(
            logits, torch.tensor(row.target), reduction="sum"
        )
    (expected_loss := total_loss / sum(len(row.target) for row in rows)).backward()

    model, params = Transformer(backbone.architecture), sharding.shard_params(backbone.params)
    tokens = np.array([rows[0].prompt])

    @jax.jit
    def compute_logits(params):
        bound = model.with_params(params)
        return bound.logits(bound(bound.embed(tokens), np.arange(tokens.size)[None])[0])

    np.testing.assert_allclose(
        compute_logits(params), torch_model(torch.tensor(tokens)).logits.detach(), atol=1e-3
    )
    loss, _, grads, *_ = compute_gradient(model, params, rows)
    assert float(loss) == pytest.approx(expected_loss.item(), abs=1e-4)
    expected_grads = {
        name.removeprefix("model."): p.grad.numpy() for name, p in torch_model.named_parameters()
    }
    for path, grad in traverse_util.flatten_dict(grads).items():
        expected_grad = expected_grads.pop(get_hugging_face_name(path, "llama"))
        difference = np.asarray(grad) - (
            expected_grad.T if is_transposed(path, "llama") else expected_grad
        )
        assert np.linalg.norm(difference) < 0.005 * np.linalg.norm(expected_grad), path
    assert not expected_grads


@pytest.mark.parametrize("family", CONFIGS)
def test_a_small_random_model_from_a_sharded_checkpoint_matches_pytorch(family, tmp_path, backbone):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family])
    torch_model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in torch_model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    torch_model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    # A tokenizer without markers, and with fewer tokens than the model has embedding rows.
    transformers.Qwen2Tokenizer(vocab=CHARACTER_VOCABULARY, merges=[]).save_pretrained(tmp_path)

    loaded = load_backbone(str(tmp_path))
    table, added_ids = np.array(loaded.params["wte"]["embedding"]), list(loaded.tokenizer.added_ids)
    assert (len(table), added_ids) == (300, [91, 92, 93])
    assert (table == table[ord("<") - 33]).all(1).nonzero()[0].tolist() == [
        ord("<") - 33,
        *added_ids,
    ]
    rows = [make_random_row(np.random.default_rng(n), 30 - 9 * n, 3 - n, 5) for n in range(3)]
    assert_matches_pytorch(torch, tmp_path, loaded, rows)


@pytest.mark.parametrize(
    ("window", "context"),
    [({}, 4096), ({"sliding_window": None}, 9000), ({"sliding_window": 9}, 9)],
)
def test_the_mistral_context_is_limited_to_the_sliding_window(tmp_path, window, context):
    config = {"model_type": "mistral", "max_position_embeddings": 9000} | window
    (tmp_path / "config.json").write_text(json.dumps(config))
    architecture = read_architecture(tmp_path)
    make_config(architecture).save_pretrained(tmp_path)
    assert architecture.context == read_architecture(tmp_path).context == context


@pytest.mark.release
def test_smollm2_matches_pytorch():
    torch, name = pytest.importorskip("torch"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    loaded = load_backbone(name)
    examples = [
        Example("A crate holds 12 jars. How many are in 7?", ("12 * 7 = 84", "So 84."), "84"),
        Example("Is 3 odd?", (), "yes"),
    ]
    rows = [
        Layout(1, 2, True).build_row(loaded.tokenizer, example)
        for example in encode_examples(loaded.tokenizer, examples)
    ]
    assert_matches_pytorch(torch, locate_model(name), loaded, rows)


@pytest.mark.slow
def test_rematerialization_does_not_change_the_gradient():
    architecture, params, _ = create_small_backbone(**LLAMA)
    rows = [make_random_row(np.random.default_rng(0), 9, 2, 4)]
    expected, actual = (
        compute_gradient(Transformer(architecture, remat=enabled), params, rows)
        for enabled in (False, True)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), expected, actual)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type to 'linear'"),
        (
            {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "'dynamic'",
        ),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window to True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gemma"}, "'gemma' model"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "'ministral' model"),
    ],
)
def test_an_unsupported_setting_raises_an_error_that_names_it(tmp_path, change, message):
    config = save_checkpoint(tmp_path, create_small_backbone(**LLAMA)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CoconutError, match=message):
        load_backbone(str(tmp_path))


def test_an_export_has_the_rotary_keys_of_transformers_4_too(tmp_path):
    architecture = create_small_backbone(**LLAMA, rope_theta=5e5, rope_factor=8.0).architecture
    configs.write_config(tmp_path, architecture)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (5e5, 8.0)
    restored = configs.read_architecture(tmp_path)
    assert (restored.rope_theta, restored.rope_factor) == (5e5, 8.0)

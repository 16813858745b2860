"""A checkpoint in Ouro's format, with random weights, against plain NumPy."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import EXAMPLES, create_small_backbone, make_stage_rows
from scipy.special import expit, log_softmax, softmax

from coconut_jax.model import loop_exit
from coconut_jax.model.attention import Cache
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.training.train_step import compute_gradient

TOKENIZER, WIDTH, HEADS, LOOPS = create_small_backbone().tokenizer, 16, 2, 3
CONFIG = {
    **{"model_type": "ouro", "total_ut_steps": LOOPS, "early_exit_threshold": 1.0},
    **{"num_hidden_layers": 2, "hidden_size": WIDTH, "intermediate_size": 24, "head_dim": 8},
    **{"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "vocab_size": len(TOKENIZER)},
    **{"rms_norm_eps": 1e-6, "rope_theta": 100.0, "max_position_embeddings": 64},
    **{"tie_word_embeddings": False, "hidden_act": "silu", "layer_types": ["full_attention"] * 2},
}
NORMS = [f"{name}_layernorm{n}" for name in ("input", "post_attention") for n in ("", "_2")]
LAYER_SHAPES = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{"mlp.gate_proj": (24, WIDTH), "mlp.up_proj": (24, WIDTH), "mlp.down_proj": (WIDTH, 24)},
    **dict.fromkeys(NORMS, (WIDTH,)),
}
SHAPES = {
    **{f"model.layers.{i}.{k}.weight": v for i in range(2) for k, v in LAYER_SHAPES.items()},
    **dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (len(TOKENIZER), WIDTH)),
    "model.norm.weight": (WIDTH,),
    "model.early_exit_gate.weight": (1, WIDTH),
    "model.early_exit_gate.bias": (1,),
}
RNG = np.random.default_rng(0)
TENSORS = {k: np.float32(0.3 * RNG.normal(size=v) + ("norm" in k)) for k, v in SHAPES.items()}


def normalize(x, weight):
    return weight * x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)


def apply_layer(x, index):
    weights = {k: TENSORS[f"model.layers.{index}.{k}.weight"].T for k in LAYER_SHAPES}
    y = normalize(x, weights["input_layernorm"])
    q, k, v = (
        (y @ weights[f"self_attn.{name}_proj"]).reshape(len(x), HEADS, 8).swapaxes(0, 1)
        for name in "qkv"
    )
    rotation = np.exp(1j * np.arange(len(x))[:, None] * 100.0 ** -(np.arange(4) / 4))
    q, k = ((z[..., :4] + 1j * z[..., 4:]) * rotation for z in (q, k))
    scores = np.where(np.tri(len(x)), (q @ k.conj().swapaxes(1, 2)).real / 8**0.5, -np.inf)
    attention = (softmax(scores, -1) @ v).swapaxes(0, 1).reshape(x.shape)
    x = x + normalize(attention @ weights["self_attn.o_proj"], weights["input_layernorm_2"])
    y = normalize(x, weights["post_attention_layernorm"])
    gate = y @ weights["mlp.gate_proj"]
    output = (gate * expit(gate) * (y @ weights["mlp.up_proj"])) @ weights["mlp.down_proj"]
    return x + normalize(output, weights["post_attention_layernorm_2"])


def run_reference(tokens):
    """Returns the state after each loop, and the probability of exiting there."""
    x, states, probabilities, remainder = TENSORS["model.embed_tokens.weight"][tokens], [], [], 1
    for loop in range(LOOPS):
        x = normalize(apply_layer(apply_layer(np.float64(x), 0), 1), TENSORS["model.norm.weight"])
        weight, bias = (TENSORS[f"model.early_exit_gate.{name}"] for name in ("weight", "bias"))
        gate = 1 if loop == LOOPS - 1 else expit(x @ weight[0] + bias)
        states.append(x)
        probabilities.append(remainder * gate)
        remainder = remainder * (1 - gate)
    return np.array(states), np.array(probabilities)


@pytest.fixture(scope="module")
def ouro(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ouro")
    TOKENIZER.save(directory)
    (directory / "config.json").write_text(json.dumps(CONFIG))
    safetensors.numpy.save_file(TENSORS, directory / "model.safetensors")
    backbone = load_backbone(str(directory))
    return backbone._replace(params=jax.tree.map(np.asarray, backbone.params))


def test_every_loop_and_the_exit_match_the_reference(ouro):
    tokens, positions = np.arange(30, 42)[None], np.arange(12)[None]
    states, probabilities = run_reference(tokens[0])
    exits = (probabilities.cumsum(0) >= 0.7).argmax(0)
    assert len(set(exits)) > 1

    @jax.jit
    def run_model(params):
        architecture = dataclasses.replace(ouro.architecture, exit_probability=0.7)
        model = Transformer(architecture).with_params(params)
        hidden, key_values = model(model.embed(tokens), positions)
        return hidden[0], loop_exit.get_loop_cache(Cache(key_values, positions))

    hidden, cache = run_model(ouro.params)
    np.testing.assert_allclose(cache.states.squeeze(), states, atol=1e-4)
    np.testing.assert_allclose(np.exp(cache.exit_log_probs.squeeze()), probabilities, atol=1e-5)
    np.testing.assert_allclose(hidden, states[exits, np.arange(12)], atol=1e-4)
    np.testing.assert_array_equal(cache.loop_counts.squeeze(), exits + 1)


def test_the_loss_is_the_expected_cross_entropy_less_the_entropy(ouro, mesh):
    rows, _ = make_stage_rows(ouro, EXAMPLES["train"][:3], 0, method="cot")
    losses = []
    for row in rows:
        states, p = (x[:, -len(row.target) :] for x in run_reference(row.token_ids[:-1]))
        log_probs = log_softmax(states @ TENSORS["lm_head.weight"].T, -1)
        cross_entropy = -log_probs[:, np.arange(len(row.target)), row.target]
        losses += list((p * cross_entropy).sum(0) + 0.05 * (p * np.log(p)).sum(0))
    gradient = compute_gradient(Transformer(ouro.architecture), ouro.params, rows)
    np.testing.assert_allclose(gradient.loss, np.mean(losses), atol=1e-5)
    assert np.abs(gradient.grads["early_exit_gate"]["kernel"]).max() > 1e-3


def test_even_gates_halve_the_probability_at_each_loop():
    log_probs = loop_exit.compute_exit_log_probs(np.zeros(4))
    np.testing.assert_allclose(np.exp(log_probs), [0.5, 0.25, 0.125, 0.125], atol=1e-6)
    assert loop_exit.choose_exit_slots(log_probs, 0.7) == 1

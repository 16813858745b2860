"""Looped backbones, against plain NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    LLAMA,
    ReferenceModel,
    create_small_backbone,
    record_compilations,
)

from coconut_jax import CoconutError
from coconut_jax.inference import tracing
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.methods.settings import Settings
from coconut_jax.model import loops
from coconut_jax.model.attention import Cache
from coconut_jax.model.loop_exit import get_loop_cache
from coconut_jax.model.transformer import Transformer
from coconut_jax.run.initialization import configure_backbone
from coconut_jax.tokens.layout import Layout

pytestmark = pytest.mark.usefixtures("mesh")

LOOPED = create_small_backbone(layers=3, loops=3, prelude_layers=1, coda_layers=1, loop_norm=True)
INPUTS = np.random.default_rng(0).normal(size=(2, 9, 16)).astype(np.float32)
POSITIONS = np.tile(np.arange(9), (2, 1))


class LoopedReference(ReferenceModel):
    """`LOOPED` as a `layer_order`, with the injection and the norm between its layers."""

    def __init__(self, count):
        order = (0, *[1] * count, 2)
        architecture = dataclasses.replace(LOOPED.architecture, loops=0, layer_order=order)
        super().__init__(LOOPED._replace(architecture=architecture))
        self.count = count

    def hidden(self, inputs):
        adapter, scale = self.weights["loop_adapter.weight"], self.weights["loop_norm.weight"]
        injected = None

        def connect_layers(depth, x):
            nonlocal injected
            if depth == 1:
                injected = x
            if depth > 1:
                x = scale * x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5)
            return injected + np.hstack([x, injected]) @ adapter if 0 < depth <= self.count else x

        return super().hidden(inputs, connect_layers)


def run_model(architecture, params, inputs=INPUTS):
    return jax.jit(lambda p, x: Transformer(architecture).with_params(p)(x, POSITIONS)[0])(
        params, inputs
    )


def test_cached_decoding_matches_the_reference_and_all_counts_share_one_program():
    architecture, params, tokenizer = LOOPED
    base = Reasoner(Transformer(architecture), params, tokenizer, Layout(2, 2, True), 5)
    prompts, compilation_counts = base.encode_prompts(EXAMPLES["test"][:3]), []
    for count in (4, 1, 2):  # The first exceeds the architecture's.
        reference = LoopedReference(count)
        with record_compilations() as names:
            decoded, _ = base.with_loops(count, capacity=4).decode_greedily(prompts, None)
        compilation_counts.append(len(names))
        for row, tokens in zip(prompts.rows, decoded.tokens, strict=True):
            expected = reference.decode(row, tokenizer.eos, prompts.max_new_tokens)
            assert tokens[tokens >= 0].tolist() == expected
    assert compilation_counts[0] > 0
    assert compilation_counts[1:] == [0, 0]


def test_a_trace_has_every_layer_of_the_loops_that_ran():
    architecture, params, tokenizer = LOOPED
    base = Reasoner(Transformer(architecture), params, tokenizer, Layout(2, 0, False), 2)
    prompts, reference = base.encode_prompts(EXAMPLES["test"][:1]), LoopedReference(2)
    trace = tracing.trace_activations(base.with_loops(2, capacity=3), prompts, None)
    expected = reference.hidden(reference.inputs(prompts.rows[0]))
    assert (len(trace.hidden_states[0]), len(trace.attentions[0])) == (5, 4)
    np.testing.assert_allclose(trace.hidden_states[0][-1, : len(expected)], expected, atol=1e-4)


def test_loops_on_a_pretrained_model_start_as_that_model():
    plain = create_small_backbone(layers=4, scale_by_layer=True)
    settings = Settings(loops=5, prelude_layers=1, coda_layers=1, lora_rank=2)
    architecture, params, _ = configure_backbone(plain, settings)
    assert (architecture.depth, architecture.min_loops) == (12, 4)
    np.testing.assert_allclose(run_model(architecture, params), run_model(*plain[:2]), atol=1e-6)


def test_a_truncated_gradient_reaches_the_prelude_only_through_the_injection():
    def compute_gradient(params, backprop_loops):
        architecture = dataclasses.replace(LOOPED.architecture, backprop_loops=backprop_loops)
        return jax.jit(jax.grad(lambda p: jnp.sin(run_model(architecture, p)).sum()))(params)

    full, truncated = (compute_gradient(LOOPED.params, count) for count in (0, 1))
    prelude = truncated["h_0"]["mlp_c_fc"]["kernel"]
    assert np.abs(prelude).max() > 1e-3
    assert np.abs(prelude - full["h_0"]["mlp_c_fc"]["kernel"]).max() > 1e-3
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5), full["h_2"], truncated["h_2"]
    )
    # This adapter cancels the injection, so the prelude's output is only the first state.
    cancelling = {"kernel": np.vstack([np.eye(16), -np.eye(16)]).astype(np.float32)}
    uninjected = compute_gradient(LOOPED.params | {loops.ADAPTER: cancelling}, 1)
    assert not np.any(uninjected["h_0"]["mlp_c_fc"]["kernel"])


def test_an_adaptive_exit_is_the_same_in_one_pass_as_token_by_token():
    architecture, params, _ = create_small_backbone(
        loops=12, loop_norm=True, convolution_width=2, exit_threshold=0.02, **LLAMA
    )
    params[loops.ADAPTER]["kernel"] *= 0.1  # So that the loop converges.

    @functools.partial(jax.jit, static_argnums=1)
    def run_in_parts(inputs, boundaries):
        model, past, outputs = Transformer(architecture).with_params(params), [], []
        for part in np.split(np.arange(9), boundaries):
            positions = POSITIONS[: len(inputs), part]
            hidden, key_values = model(inputs[:, part], positions, past)
            past.append(Cache(key_values, positions))
            outputs.append((hidden, get_loop_cache(past[-1]).loop_counts[:, 0, :, 0]))
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *outputs)

    hidden, counts = run_in_parts(INPUTS, ())
    assert 1 < counts.min() < counts.max() < 12
    part_hidden, part_counts = run_in_parts(INPUTS[:1], (1, 8))
    np.testing.assert_array_equal(part_counts, counts[:1])
    np.testing.assert_allclose(part_hidden, hidden[:1], atol=1e-5)
    converged = run_model(dataclasses.replace(architecture, exit_threshold=0.0), params)
    assert 0 < np.linalg.norm(hidden - converged) / np.linalg.norm(converged) < 0.05


def test_a_question_whose_loops_exceed_the_memory_is_refused_before_compiling():
    architecture, params, tokenizer = LOOPED
    base = Reasoner(Transformer(architecture), params, tokenizer, Layout(), 5)
    prompts = base.encode_prompts(EXAMPLES["test"][:1])
    with pytest.raises(CoconutError, match=r"one question needs about .* Lower --loops"):
        base.with_loops(10**9).decode_greedily(prompts, None)


def test_the_drawn_count_is_uniform():
    architecture = dataclasses.replace(LOOPED.architecture, min_loops=4, loops=6)
    counts = loops.draw_loop_count(architecture, np.arange(3000, dtype=np.uint32))
    np.testing.assert_allclose(np.bincount(counts) / 3000, [0] * 4 + [1 / 3] * 3, atol=0.03)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loops": 2, "prelude_layers": 1, "coda_layers": 1}, "leave none of the model's 2 layer"),
        ({"loops": 2, "min_loops": 3}, "--min_loops=3 exceeds --loops=2"),
        ({"coda_layers": 1}, "--coda_layers needs --loops"),
    ],
)
def test_impossible_loops_are_refused(flags, message):
    with pytest.raises(CoconutError, match=message):
        configure_backbone(create_small_backbone(), Settings(**flags))

"""A scan over the layers computes what the unrolled layers do."""

import functools

import jax
import numpy as np
import pytest
from helpers import EXAMPLES, LLAMA, create_small_backbone, make_stage_rows
from jax.flatten_util import ravel_pytree

from coconut_jax.inference import tracing
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.model import layer_stack
from coconut_jax.model.ops import paged_cache
from coconut_jax.model.ops.layer_ops import Backend
from coconut_jax.model.transformer import Transformer, compute_param_shapes
from coconut_jax.tokens.batching import Partition, compute_rows_shape, make_micro_batches
from coconut_jax.tokens.layout import Layout
from coconut_jax.training.loss import compute_loss_and_grad

BACKENDS = Backend(), Backend(unrolls_layers=True)


@pytest.fixture
def scan_two_layers(monkeypatch):
    monkeypatch.setattr(layer_stack, "MAX_UNROLLED_LAYERS", 1)
    monkeypatch.setattr(paged_cache, "MAX_PAGED_FRACTION", 10)


def trace_gradient(model, params, stage):
    rows, _ = make_stage_rows(create_small_backbone(), EXAMPLES["train"][:4], stage)
    partition = Partition(1, 1, len(rows))
    arguments = params, make_micro_batches(rows, compute_rows_shape(rows, partition), partition)
    traced = jax.jit(functools.partial(compute_loss_and_grad, model)).trace(
        *arguments, np.uint32(1)
    )
    return traced, arguments


@pytest.mark.parametrize("stage", [0, 2])
def test_scanned_layers_have_the_same_gradient_with_dropout(scan_two_layers, stage):
    architecture, params, _ = create_small_backbone(scale_by_layer=True)
    programs = [
        trace_gradient(Transformer(architecture, backend=x), params, stage) for x in BACKENDS
    ]
    assert len({str(traced.jaxpr) for traced, _ in programs}) == 2
    actual, expected = (
        ravel_pytree(traced.lower().compile()(*arguments, np.uint32(1)))[0]
        for traced, arguments in programs
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_scanned_layers_decode_and_trace_the_same(scan_two_layers, mesh, monkeypatch):
    monkeypatch.setattr(Transformer, "with_unrolled_layers", lambda model: model)
    # No other test has this architecture, whose compiled programs are cached.
    architecture, params, tokenizer = create_small_backbone(convolution_width=2, **LLAMA)
    traces = []
    for backend in BACKENDS:
        model = Transformer(architecture, backend=backend)
        reasoner = Reasoner(model, params, tokenizer, Layout(2, 2, True), max_new_tokens=4)
        prompts = reasoner.encode_prompts(EXAMPLES["test"][:3])
        traces.append(tracing.trace_activations(reasoner, prompts, None))
    assert traces[0].tokens == traces[1].tokens
    for actual, expected in zip(*(x.hidden_states + x.attentions for x in traces), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_deep_models_program_has_as_many_matmuls_at_any_depth():
    counts = []
    for layers in (16, 32):
        architecture = create_small_backbone(layers=layers).architecture
        traced, _ = trace_gradient(Transformer(architecture), compute_param_shapes(architecture), 2)
        text = traced.lower().as_text()
        counts.append((text.count("dot_general"), text.count("call @_apply_block")))
    assert counts[0] == counts[1]
    assert min(counts[0]) > 0

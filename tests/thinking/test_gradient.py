"""Compares the custom gradient of the scan over thoughts with plain autodiff, with dropout on."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import EXAMPLES, LLAMA, create_small_backbone, make_stage_rows
from jax.flatten_util import ravel_pytree

from coconut_jax.methods import Term, Thinker
from coconut_jax.model import transformer
from coconut_jax.model.block import Block, Linear
from coconut_jax.model.loops import draw_loop_count
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking import rollout
from coconut_jax.thinking.thinker import compute_param_shapes, replace_loss
from coconut_jax.tokens.batching import Partition, compute_rows_shape, make_micro_batches
from coconut_jax.training.loss import compute_loss_and_grad

BACKBONE = create_small_backbone(layers=1)


class SlotThinker(Thinker):
    """Uses every field of a `Slot`: its index, its keys, the method's weights and the backbone."""

    def own_params(self, architecture, key):
        return {"gains": np.zeros((6, architecture.width))}

    def between(self, hidden, slot):
        table = slot.model.embed(np.arange(slot.model.architecture.vocabulary))
        expected_token = jax.nn.softmax(slot.model.logits(hidden)) @ table
        noise = jax.vmap(lambda key: jax.random.normal(key, hidden.shape[1:]))(slot.keys)
        return (hidden + noise) * slot.params["gains"][slot.number] + expected_token


class WeightSharingBlock(Block):
    """Applies one linear layer three times, and attention twice."""

    @nn.compact
    def __call__(self, x, context):
        linear = Linear(self.architecture.width, use_bias=True, name="shared")
        key = self.split_heads(linear(x, context.ops))
        for _ in range(2):
            attention, key_value = self.attend(context, self.split_heads(x), key, key)
            x += jax.nn.tanh(linear(attention, context.ops))
        return x, key_value


def assert_gradient_equals_autodiff(monkeypatch, thinker, rows, architecture=BACKBONE.architecture):
    """Returns the gradient. The weights are random, because zeros could hide a wrong term."""
    rng, partition = np.random.default_rng(0), Partition(1, 1, len(rows))
    params = jax.tree.map(
        lambda x: np.float32(0.3 * rng.normal(size=x.shape)),
        compute_param_shapes(thinker, architecture),
    )
    batches = make_micro_batches(rows, compute_rows_shape(rows, partition), partition)

    def trace_gradient():
        model = Transformer(architecture)
        function = functools.partial(compute_loss_and_grad, model, thinker=thinker)
        return jax.jit(function).trace(params, batches, np.uint32(1))

    deferred = trace_gradient()
    monkeypatch.setattr(rollout, "defer_weight_gradients", lambda scan: lambda *a: scan(*a)[0])
    plain = trace_gradient()
    assert str(deferred.jaxpr) != str(plain.jaxpr)
    actual, expected = (
        traced.lower().compile()(params, batches, np.uint32(1)).grads
        for traced in (deferred, plain)
    )
    np.testing.assert_allclose(ravel_pytree(actual)[0], ravel_pytree(expected)[0], atol=1e-5)
    return actual


def make_last_stage(**settings):
    rows, thinker = make_stage_rows(BACKBONE, EXAMPLES["train"][:4], -1, **settings)
    return thinker, rows


def test_the_gradient_through_every_output_of_a_rollout_equals_autodiff(monkeypatch):
    """CODI has a feedback function with weights, and a second pass over the question's cache."""
    thinker, rows = make_last_stage(method="codi")

    def compute_loss(lesson):
        return thinker.loss(lesson) | {
            "hidden": Term(jax.numpy.sin(lesson.rollout.hidden).sum(-1).mean()),
            "thoughts": Term(jax.numpy.cos(lesson.rollout.thoughts).sum(-1).mean()),
        }

    assert_gradient_equals_autodiff(monkeypatch, replace_loss(thinker, compute_loss), rows)


@pytest.mark.release
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "coconut_supervised"},
        {"method": "sim_cot"},
        {"method": "coconut_learned_stop"},
        {"soft_tokens": 4},
    ],
    ids=str,
)
def test_a_methods_gradient_equals_autodiff(settings, monkeypatch):
    assert_gradient_equals_autodiff(monkeypatch, *make_last_stage(**settings))


def test_the_gradient_through_every_field_of_a_slot_equals_autodiff(monkeypatch):
    rows, _ = make_stage_rows(BACKBONE, EXAMPLES["train"][:4], 3)
    grads = assert_gradient_equals_autodiff(monkeypatch, SlotThinker(), rows)
    assert np.any(grads["gains"], axis=1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("family", [{}, pytest.param(LLAMA, marks=pytest.mark.slow)])
def test_the_gradient_of_repeated_layers_equals_autodiff(family, monkeypatch):
    architecture = create_small_backbone(layer_order=(0, 1, 0), **family).architecture
    assert_gradient_equals_autodiff(monkeypatch, *make_last_stage(), architecture)


def test_the_gradient_of_a_layer_that_reuses_a_weight_equals_autodiff(monkeypatch):
    monkeypatch.setattr(transformer, "Gpt2Block", WeightSharingBlock)
    # Parameter shapes are cached by architecture, so no other test may use this one.
    architecture = create_small_backbone(layers=1, mlp_width=1).architecture
    grads = assert_gradient_equals_autodiff(monkeypatch, *make_last_stage(), architecture)
    assert np.abs(grads["h_0"]["shared"]["kernel"]).max() > 1e-3


@pytest.mark.slow
def test_the_gradient_through_convolutions_and_branches_equals_autodiff(monkeypatch):
    architecture = create_small_backbone(convolution_width=3, **LLAMA).architecture
    thinker, rows = make_last_stage(all_stages=True, max_stage=4)
    grads = assert_gradient_equals_autodiff(monkeypatch, thinker, rows, architecture)
    assert np.abs(grads["h_0"]["self_attn_k_conv"]["taps"]).min() > 0


@pytest.mark.slow
def test_the_gradient_through_a_drawn_and_truncated_loop_equals_autodiff(monkeypatch):
    loops = {"loops": 6, "min_loops": 2, "backprop_loops": 2, "prelude_layers": 1}
    architecture = create_small_backbone(loop_norm=True, **loops).architecture
    assert draw_loop_count(architecture, np.uint32(1)) == 3  # So that slots are skipped.
    grads = assert_gradient_equals_autodiff(monkeypatch, *make_last_stage(), architecture)
    assert np.abs(grads["loop_adapter"]["kernel"]).min() > 0

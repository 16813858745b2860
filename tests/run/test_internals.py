"""The calls of a `Model` that return activations, log-probabilities and gradients."""

import jax
import numpy as np
import pytest
import transformers
from helpers import EXAMPLES, ReferenceModel, create_small_backbone, make_stage_rows

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.inference import internals, tracing
from coconut_jax.inference.reasoner import EncodedPrompts, Reasoner
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights.backbone import Backbone, load_backbone
from coconut_jax.thinking.context import Patch
from coconut_jax.tokens.layout import Layout, encode_examples
from coconut_jax.tools.analysis.attention import split_sentences

pytestmark = pytest.mark.usefixtures("mesh")
QUESTIONS = [example.question for example in EXAMPLES["test"]]
REPLIES = [f"### {example.answer}" for example in EXAMPLES["test"]]
# Each of these computes its thoughts or its text in a different way.
METHODS_IN_CI = ("icot_kd", "colar")


@pytest.fixture(scope="module")
def model(finished):
    return coconut_jax.load(finished["workdir"])


def test_log_probabilities_and_the_trace_match_the_reference_model(model):
    params = jax.device_get(model.params)
    reference = ReferenceModel(Backbone(model.config.architecture, params, model.tokenizer))
    encoded = encode_examples(model.tokenizer, EXAMPLES["test"])
    rows = [Layout(2, 2, True).build_row(model.tokenizer, example) for example in encoded]
    expected = [-reference.losses(row).sum() for row in rows]
    np.testing.assert_allclose(model.compute_log_probs(QUESTIONS, REPLIES), expected, atol=1e-4)
    trace = model.trace_activations(QUESTIONS)
    for row, labels, states, attentions, positions in zip(rows, *trace, strict=True):
        hidden = reference.hidden(reference.inputs(row))
        np.testing.assert_allclose(states[-1, : len(hidden)], hidden, atol=1e-4)
        assert labels[positions.start : positions.stop] == ["<thought 0>", "<thought 1>"]
        assert attentions.shape == (1, 2, len(labels), len(labels))
        logits = model.compute_logits(states[-1])
        predicted = map(model.tokenizer.decode_token, logits.argmax(-1)[positions.stop : -1])
        assert list(predicted) == labels[positions.stop + 1 :]
    lens = model.compute_logits(states[0], normalize=True)
    expected_lens = reference.apply_layer_norm(states[0], "ln_f") @ reference.head.T
    np.testing.assert_allclose(lens, expected_lens, atol=1e-4)


@pytest.mark.parametrize("index", [0, 1])
def test_the_thought_gradient_matches_finite_differences_of_a_function_patch(model, index):
    gradient = model.compute_thought_gradients(QUESTIONS, REPLIES)[:, index]
    norms = np.linalg.norm(gradient, axis=-1)
    offset = 0.02 * gradient / norms[:, None]
    higher, lower = (
        model.compute_log_probs(QUESTIONS, REPLIES, patch={index: lambda x, d=d: x + d})
        for d in (offset, -offset)
    )
    assert norms.min() > 1e-3
    np.testing.assert_allclose((higher - lower) / 0.04, norms, rtol=0.03)


def test_a_function_patch_sees_the_effect_of_an_earlier_patch(model):
    zeroed = model.thoughts(QUESTIONS, patch={0: np.zeros(16)})
    both = model.thoughts(QUESTIONS, patch={-1: lambda x: 2 * x, 0: lambda x: 0 * x})
    np.testing.assert_allclose(both, zeroed * np.array([1, 2])[:, None], atol=1e-6)


def test_invalid_arguments_and_a_trace_that_exceeds_memory_are_refused(model, monkeypatch):
    with pytest.raises(CoconutError, match="1 replies for 7 questions"):
        model.compute_log_probs(QUESTIONS, ["### no"])
    with pytest.raises(CoconutError, match="Question 1 with its reply needs"):
        model.compute_log_probs(QUESTIONS[:1], ["odd " * 50])
    for compute in model.compute_log_probs, model.compute_thought_gradients:
        with pytest.raises(CoconutError, match="Reply 2 has an invalid Unicode character"):
            compute(QUESTIONS[:2], ["### no", coconut_jax.Reply("### \ud83d", "", [], 0)])
    with pytest.raises(CoconutError, match=r"shape \(\.\.\., 16\)"):
        model.compute_logits(np.zeros(15))
    assert model.trace_activations([]).tokens == []
    monkeypatch.setattr(tracing, "HOST_MEMORY_SHARE", 1e-9)
    with pytest.raises(CoconutError, match="GiB on the host"):
        model.trace_activations(QUESTIONS)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=pytest.mark.slow if name in METHODS_IN_CI else pytest.mark.release)
        for name in BUILT_IN_METHODS
    ],
)
def test_every_methods_trace_reproduces_its_reply_and_its_gradient_is_total(method):
    backbone = create_small_backbone(layers=1, context=128)
    options = {"colar": {"head_width": 8}, "lotus": {"thoughts_per_block": 2}}.get(method, {})
    rows, thinker = make_stage_rows(backbone, EXAMPLES["test"][:3], -1, method=method, **options)
    rows = [row._replace(thoughts=row.thoughts and 4, target=[]) for row in rows]
    params = thinker.initial_params(backbone.architecture, backbone.params, jax.random.key(0))
    layout, transformer = Layout(thoughts=rows[0].thoughts), Transformer(backbone.architecture)
    reasoner = Reasoner(transformer, params, backbone.tokenizer, layout, 3, thinker)
    prompts = EncodedPrompts(rows, [[]] * 3, [True] * 3, 3, 0.0)
    trace = tracing.trace_activations(reasoner, prompts, None)
    for labels, states in zip(trace.tokens, trace.hidden_states, strict=True):
        predicted = tracing.compute_logits(reasoner, states[-1, -4:-1], False).argmax(-1)
        assert list(map(backbone.tokenizer.decode_token, predicted)) == labels[-3:]
    if not layout.thoughts:
        return

    def run(function, patch=None):
        return tracing.map_replies(function, reasoner, prompts, patch, REPLIES[:3])

    gradient, thoughts = (
        run(internals.compute_thought_gradients),
        reasoner.compute_thoughts(prompts),
    )
    norms = np.linalg.norm(gradient[:, 0], axis=-1)
    offset, mask = 0.003 * gradient / norms[:, None, None], np.tile(np.arange(4) == 0, (3, 1))
    higher, lower = (
        run(internals.compute_reply_log_probs, Patch(mask, thoughts + d)) for d in (offset, -offset)
    )
    np.testing.assert_allclose((higher - lower) / 0.006, norms, rtol=0.03)


@pytest.mark.slow
def test_the_trace_of_pretrained_gpt2_matches_transformers():
    torch, name = pytest.importorskip("torch"), "openai-community/gpt2"
    architecture, params, tokenizer = load_backbone(name)
    params = jax.tree.map(np.asarray, params)
    reasoner = Reasoner(Transformer(architecture), params, tokenizer, Layout(0, 2), 1)
    prompts = reasoner.encode_prompts([Example("Is Tom a lempus or a scrompus?", (), "")])
    trace = tracing.trace_activations(reasoner, prompts._replace(max_new_tokens=1), None)
    reference = transformers.GPT2Model.from_pretrained(name, attn_implementation="eager").eval()
    with torch.no_grad():
        inputs = reference.wte(torch.tensor([prompts.rows[0].prompt]))
        for _ in range(2):
            thought = reference(inputs_embeds=inputs).last_hidden_state[:, -1:]
            inputs = torch.cat([inputs, thought], 1)
        output = reference(inputs_embeds=inputs, output_hidden_states=True, output_attentions=True)
    states, attentions = torch.cat(output.hidden_states), torch.cat(output.attentions)
    np.testing.assert_allclose(trace.hidden_states[0][:, :-1], states, rtol=1e-3, atol=2e-3)
    np.testing.assert_allclose(trace.attentions[0][..., :-1, :-1], attentions, atol=1e-4)


def test_sentences_end_at_punctuation_but_not_at_a_decimal_point():
    labels = ["It", " is", " 2", ".", "5", ".", " Why", "?", "\n"]
    assert ["".join(labels[span]) for span in split_sentences(labels)] == ["It is 2.5.", " Why?\n"]

"""The calls of a `Model` that return activations, log-probabilities and gradients."""

import jax
import numpy as np
import pytest
import transformers
from helpers import EXAMPLES, ReferenceModel, create_small_backbone, make_stage_rows

import coconut_jax
from coconut_jax import CoconutError, Hook
from coconut_jax.data.example import Example
from coconut_jax.inference import internals, tracing
from coconut_jax.inference.probe_inputs import create_intervention, create_patch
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
def test_the_trace_of_pretrained_gpt2_with_hooks_matches_transformers():
    torch, name = pytest.importorskip("torch"), "openai-community/gpt2"
    architecture, params, tokenizer = load_backbone(name)
    params, is_kept = jax.tree.map(np.asarray, params), np.arange(12)[:, None] != 3
    reasoner = Reasoner(Transformer(architecture), params, tokenizer, Layout(0, 2, True), 1)
    prompts = reasoner.encode_prompts([Example("Is Tom a lempus or a scrompus?", (), "")])
    hooks = [
        Hook("residual", 4, "thoughts", lambda x: 0.5 * x),
        Hook("heads", 7, "question", lambda x: x * is_kept),
        Hook("mlp", 9, "text", lambda x: -x),
    ]
    intervention = create_intervention(hooks, [("text", "question")], architecture)
    prompts, (row,) = prompts._replace(max_new_tokens=1), prompts.rows
    trace = tracing.trace_activations(
        reasoner, prompts, create_patch({}, prompts, reasoner, intervention)
    )

    reference = transformers.GPT2Model.from_pretrained(name, attn_implementation="eager").eval()
    reference.wte.weight.data, length = torch.tensor(params["wte"]["embedding"]), len(row.prompt)

    def scale(x, start, stop, factor):
        return torch.cat([x[:, :start], x[:, start:stop] * factor, x[:, stop:]], 1)

    head_mask = torch.tensor(is_kept.repeat(64))
    reference.h[4].register_forward_pre_hook(
        lambda _, x: (scale(x[0], length, length + 2, 0.5), *x[1:])
    )
    reference.h[7].attn.c_proj.register_forward_pre_hook(
        lambda _, x: scale(x[0], 0, length, head_mask)
    )
    reference.h[9].mlp.register_forward_hook(lambda _, __, y: scale(y, length + 2, length + 3, -1))
    mask = torch.full((length + 3, length + 3), -1e9).triu(1)
    mask[-1, :length] = -1e9
    with torch.no_grad():
        inputs = reference.wte(torch.tensor([row.prompt]))
        for _ in range(2):
            thought = reference(inputs_embeds=inputs).last_hidden_state[:, -1:]
            inputs = torch.cat([inputs, thought], 1)
        output = reference(
            inputs_embeds=torch.cat([inputs, reference.wte(torch.tensor([row.suffix]))], 1),
            attention_mask=mask[None, None],
            output_hidden_states=True,
            output_attentions=True,
        )
    states, attentions = torch.cat(output.hidden_states), torch.cat(output.attentions)
    states[4:5] = scale(states[4:5], length, length + 2, 0.5)  # transformers records it unhooked.
    np.testing.assert_allclose(trace.hidden_states[0][:, :-1], states, rtol=1e-3, atol=2e-3)
    np.testing.assert_allclose(trace.attentions[0][..., :-1, :-1], attentions, atol=1e-4)


def test_a_hook_acts_in_cached_passes_and_reads_its_variables_at_each_call(model):
    params = jax.device_get(model.params)
    reference = ReferenceModel(Backbone(model.config.architecture, params, model.tokenizer))
    encoded = encode_examples(model.tokenizer, EXAMPLES["test"])
    rows = [Layout(2, 2, True).build_row(model.tokenizer, example) for example in encoded]
    factors = [0.5]
    hook = Hook(site="residual", layer=0, segment="text", function=lambda x: x * factors[-1])
    for factor in (0.5, -1):
        factors.append(factor)
        expected = []
        for row in rows:
            scales = np.where(np.arange(row.length - 1) >= len(row.prompt) + 2, factor, 1)[:, None]
            expected.append(-reference.losses(row, layer_hook=lambda _, x, s=scales: x * s).sum())
        actual = model.compute_log_probs(QUESTIONS, REPLIES, hooks=[hook])
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_blocked_attention_hides_the_thoughts_from_the_text(model):
    blocked = [("text", "thoughts")]
    assert np.any(model.compute_thought_gradients(QUESTIONS, REPLIES)[:, 0])
    gradients = model.compute_thought_gradients(QUESTIONS, REPLIES, block_attention=blocked)
    assert not np.any(gradients)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hooks": [Hook("keys", 0, "text", abs)]}, "Choose from: residual, heads, mlp"),
        ({"hooks": [Hook("mlp", 1, "text", abs)]}, "no layer 1. Choose from 0 to 0"),
        ({"hooks": [Hook("mlp", 0, "answer", abs)]}, "Choose from: question, thoughts, text"),
        (
            {"hooks": [Hook("heads", 0, "text", lambda x: x[0])]},
            r"shape \(2, 8\). It returned a float32 array of shape \(8,",
        ),
        ({"hooks": [Hook("mlp", 0, "text", np.sin)]}, "should be a JAX function"),
        ({"hooks": Hook("mlp", 0, "text", abs)}, "hooks should be a list"),
        ({"hooks": [abs]}, "a list of coconut_jax.Hook"),
        ({"block_attention": ("text", "question")}, "a list of pairs"),
        ({"block_attention": [("text", "prompt")]}, "Choose from: question, thoughts, text"),
        ({"loops": 2}, "This run has no loops"),
    ],
)
def test_an_invalid_intervention_gets_one_line_with_the_valid_values(model, options, message):
    with pytest.raises(CoconutError, match=message) as raised:
        model.ask(QUESTIONS, **options)
    assert "\n" not in str(raised.value)


def test_sentences_end_at_punctuation_but_not_at_a_decimal_point():
    labels = ["It", " is", " 2", ".", "5", ".", " Why", "?", "\n"]
    assert ["".join(labels[span]) for span in split_sentences(labels)] == ["It is 2.5.", " Why?\n"]

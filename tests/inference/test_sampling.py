"""Sampling, voting and soft thoughts."""

import collections
import dataclasses
import itertools
import json
import re

import jax
import numpy as np
import pytest
from helpers import EXAMPLES, ReferenceModel, make_random_row, read_lines

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.inference import sampling
from coconut_jax.inference.batches import map_rows
from coconut_jax.inference.decode import StopCriteria, compute_thoughts, decode
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.inference.sampling import Sampling, SamplingInputs, decode_samples
from coconut_jax.inference.voting import estimate_pass_at_k
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.context import Patch
from coconut_jax.thinking.soft import HaltingSoftThinker, SoftThinker
from coconut_jax.thinking.thinker import COCONUT
from coconut_jax.tokens.batching import Sizes, make_prompt
from coconut_jax.tokens.layout import Layout

pytestmark = pytest.mark.usefixtures("mesh")
QUESTIONS = [example.question for example in EXAMPLES["test"]]


def test_token_frequencies_match_the_softmax_at_the_temperature():
    logits, count = np.float32([0, 1, 2, -np.inf]), 40_000
    tokens = sampling.sample_tokens(
        np.tile(logits, (count, 1)), np.full(count, 2.0), np.arange(count, dtype=np.uint32)
    )
    frequencies = np.bincount(tokens, minlength=4) / count
    np.testing.assert_allclose(frequencies, jax.nn.softmax(logits / 2), atol=0.01)


def test_pass_at_k_is_the_fraction_of_k_subsets_with_a_correct_sample():
    subsets = list(itertools.combinations([True, True, False, False, False], 2))
    assert estimate_pass_at_k(2, 5, [2, 0]) == pytest.approx(
        np.mean([any(subset) for subset in subsets]) / 2
    )


def make_sampling_arguments(backbone, noise):
    rows = [make_random_row(np.random.default_rng(0), 20, 3, 0)]
    patch = Patch(np.zeros((1, 3), bool), np.zeros((1, 3, 16), np.float32))
    sampling_inputs = SamplingInputs(
        np.uint32([7]), np.float32([noise]), np.float32([0]), np.int32([-1])
    )
    return (
        backbone.params,
        make_prompt(rows, Sizes.from_rows(rows).compute_shape(1)),
        np.int32([[1]]),
        patch,
        sampling_inputs,
    )


def test_each_thought_of_each_sample_gets_independent_noise(backbone, monkeypatch):
    monkeypatch.setattr(sampling, "decode", lambda *arguments: arguments[6].noise)
    noise = decode_samples(None, None, (None, 200, False), *make_sampling_arguments(backbone, 0.5))[
        0
    ]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.02)
    assert np.abs(np.corrcoef(noise.reshape(200, -1).T) - np.eye(48)).max() < 0.3


def test_later_thoughts_are_computed_from_the_noisy_thought(backbone):
    rng, reference = np.random.default_rng(0), ReferenceModel(backbone)
    row, noise = make_random_row(rng, 5, 2, 0), np.float32(rng.normal(size=(1, 2, 16)))
    patch = Patch(np.zeros((1, 2), bool), 0 * noise, noise)
    model = Transformer(backbone.architecture)
    (thoughts,), _ = map_rows(compute_thoughts, model, COCONUT, None, backbone.params, [row], patch)
    inputs = list(reference.table[row.prompt])
    for thought_noise in noise[0]:
        inputs.append(reference.hidden(inputs)[-1] + thought_noise)
    np.testing.assert_allclose(thoughts, inputs[-2:], atol=1e-4)


def test_the_question_is_prefilled_once_for_all_samples(backbone):
    """No array has both an axis of 7 samples and the features of the question's 19 tokens."""
    model, static_argument = Transformer(backbone.architecture), (StopCriteria((0,), 4), 7, False)
    jitted = jax.jit(decode_samples, static_argnums=(0, 1, 2))
    text = jitted.lower(
        model, COCONUT, static_argument, *make_sampling_arguments(backbone, 1)
    ).as_text()
    shapes = {tuple(t.split("x")[:-1]) for t in re.findall(r"tensor<([\dx]+f32)>", text)}
    feature_shapes = [shape for shape in shapes if "19" in shape and {"8", "16", "32"} & set(shape)]
    assert feature_shapes
    assert not [shape for shape in feature_shapes if "7" in shape]


@pytest.fixture(scope="module")
def model(finished):
    return coconut_jax.load(finished["workdir"])


def test_a_reply_is_the_vote_of_samples_that_depend_only_on_its_question_and_the_seed(model):
    flags = {"samples": 6, "temperature": 30}
    replies = model.ask(QUESTIONS, **flags)
    assert any(len(set(reply.samples)) > 1 for reply in replies)
    for reply in replies:
        assert reply.answer == collections.Counter(reply.samples).most_common(1)[0][0]
    samples = [reply.samples for reply in replies]
    assert [reply.samples for reply in model.ask(QUESTIONS[:1:-1], **flags)] == samples[:1:-1]
    assert [reply.samples for reply in model.ask(QUESTIONS, **flags, seed=1)] != samples
    at_zero_temperature, greedy = (
        model.ask(QUESTIONS, samples=6, temperature=0),
        model.ask(QUESTIONS),
    )
    assert [(r.samples, r.new_tokens) for r in at_zero_temperature] == [
        ([g.answer] * 6, 6 * g.new_tokens) for g in greedy
    ]


def test_the_control_samples_only_the_tokens_after_the_answer_mark(backbone, monkeypatch):
    greedy_reasoner = Reasoner(
        Transformer(backbone.architecture), backbone.params, backbone.tokenizer, Layout(), 8
    )
    prompts = greedy_reasoner.encode_prompts(EXAMPLES["test"][:1])._replace(max_new_tokens=8)
    greedy = ReferenceModel(backbone).decode(prompts.rows[0], None, 8)
    monkeypatch.setattr(Reasoner, "answer_token", greedy[2])
    monkeypatch.setattr(
        Reasoner,
        "_build_reply",
        lambda _, __, decoded: coconut_jax.Reply("", str(decoded.tokens.tolist()), [], 0),
    )

    def sample_distinct_prefixes(length, **options):
        (reply,), _ = dataclasses.replace(
            greedy_reasoner, sampling=Sampling(8, 5.0, **options)
        ).generate_replies(prompts)
        return {tuple(json.loads(sample)[:length]) for sample in reply.samples}

    mark_end = greedy.index(greedy[2]) + 1
    assert sample_distinct_prefixes(mark_end, answer_only=True) == {tuple(greedy[:mark_end])}
    assert len(sample_distinct_prefixes(mark_end + 1, answer_only=True)) > 1
    assert len(sample_distinct_prefixes(1)) > 1


def test_eval_reports_the_vote_with_its_controls(finished, capsys):
    command = ["eval", f"--workdir={finished['workdir']}", "--samples=6", "--temperature=30"]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    votes, predictions = result["sampling"], read_lines(result["predictions"])
    is_correct = np.array(
        [[answer == p["expected"] for answer in p["samples"]] for p in predictions]
    )
    assert list(votes["vote"]["pass_at"]) == ["1", "2", "4", "6"]
    assert votes["vote"]["pass_at"]["1"] == pytest.approx(is_correct.mean())
    assert votes["vote"]["pass_at"]["6"] == pytest.approx(is_correct.any(1).mean())
    assert (votes["sampled"], votes["vote"]["accuracy"]) == ("thoughts", result["accuracy"])
    assert (
        votes["greedy"]["accuracy"] == finished["accuracy"] > votes["answer_only"]["pass_at"]["1"]
    )
    assert main(command) == 0
    assert "control, with only the answer sampled: vote" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [
        *({"samples": 0}, {"samples": 257}, {"temperature": -1}, {"seed": 1}, {"soft_tokens": 0}),
        {"sampler": "text"},
        {"sampler": "policy", "samples": 2},
        {"sampler": "exploration", "samples": 2},
    ],
)
def test_a_flag_out_of_range_or_without_effect_is_rejected(model, flags):
    with pytest.raises(CoconutError, match=f"--{min(flags)}"):
        model.ask(QUESTIONS, **flags)


def test_top_1_soft_thoughts_equal_greedy_decoding_up_to_the_stop_token(backbone):
    row = make_random_row(np.random.default_rng(9), 9, 0, 0, markers=False)
    greedy = ReferenceModel(backbone).decode(row, None, 12)
    model = Transformer(backbone.architecture)
    mark = max(greedy[:6], key=greedy.index)
    thinker, mark_index = HaltingSoftThinker(top_k=1, stop_token=mark), greedy.index(mark)
    decoded, _ = map_rows(
        decode, model, thinker, StopCriteria((), 4), backbone.params, [row._replace(thoughts=7)]
    )
    assert decoded.thoughts[0] == mark_index > 0
    assert decoded.tokens[0].tolist() == greedy[mark_index : mark_index + 4]


def test_a_soft_thought_is_the_weighted_mean_embedding_of_the_top_k_tokens(backbone):
    row, reference = make_random_row(np.random.default_rng(1), 5, 1, 0), ReferenceModel(backbone)
    exp_logits = np.exp(reference.head @ reference.hidden(reference.table[row.prompt])[-1] / 0.6)
    top_tokens = np.argsort(-exp_logits)[:3]
    model = Transformer(backbone.architecture)
    thoughts, _ = map_rows(
        compute_thoughts, model, SoftThinker(top_k=3), None, backbone.params, [row]
    )
    np.testing.assert_allclose(
        thoughts[0, 0],
        exp_logits[top_tokens] @ reference.table[top_tokens] / exp_logits[top_tokens].sum(),
        atol=1e-4,
    )

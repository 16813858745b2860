"""`coconut_jax.load`, and the `Model` that it returns."""

import jax
import numpy as np
import pytest
from helpers import EXAMPLES, ReferenceModel, make_toy_example, read_lines, record_compilations

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.tokens.layout import Layout, encode_examples
from coconut_jax.training import memory

QUESTIONS = [example.question for example in EXAMPLES["test"]]


@pytest.fixture(scope="module")
def model(finished):
    return coconut_jax.load(finished["workdir"])


def test_ask_reproduces_the_stored_predictions(model, finished):
    stored_predictions = read_lines(f"{finished['workdir']}/predictions/test.jsonl")
    for reply, prediction in zip(model.ask(QUESTIONS), stored_predictions, strict=True):
        assert (reply.text, reply.answer) == (prediction["text"], prediction["answer"])
        assert reply.thoughts[1][0] == pytest.approx(prediction["thoughts"][1][0], abs=1e-3)
    assert model.ask([]) == []


def test_thoughts_match_the_reference_model_with_and_without_a_patch(model):
    reference = ReferenceModel(
        Backbone(model.config.architecture, jax.device_get(model.params), model.tokenizer)
    )
    layout = Layout(0, 3, True)
    rows = [
        layout.build_row(model.tokenizer, e)
        for e in encode_examples(model.tokenizer, EXAMPLES["test"])
    ]
    vectors = np.random.default_rng(0).normal(size=(len(rows), 16))

    def compute_expected(row, patch):
        inputs = list(reference.table[row.prompt])
        for index in range(3):
            inputs.append(patch.get(index, reference.hidden(inputs)[-1]))
        return inputs[-3:]

    unpatched = model.thoughts(QUESTIONS, thoughts=3)
    patched = model.thoughts(QUESTIONS, thoughts=3, patch={1: vectors})
    np.testing.assert_allclose(unpatched, [compute_expected(row, {}) for row in rows], atol=1e-4)
    expected_patched = [
        compute_expected(row, {1: vector}) for row, vector in zip(rows, vectors, strict=True)
    ]
    np.testing.assert_allclose(patched, expected_patched, atol=1e-4)
    assert np.abs(patched[:, 2] - unpatched[:, 2]).max(1).min() > 0.1


def test_new_questions_and_patches_in_the_same_shape_bucket_do_not_recompile(model):
    model.ask(QUESTIONS)
    with record_compilations() as compiled_names:
        new_questions = [make_toy_example(n).question for n in range(100, 105)]
        model.ask(new_questions)
        model.ask([f"Well, Well, {question}" for question in new_questions], patch={0: np.ones(16)})
    assert compiled_names == []


def test_inference_allocates_no_training_memory(finished, monkeypatch):
    for name in "estimate_state_bytes", "find_memory_plan":
        monkeypatch.setattr(memory, name, lambda *_: pytest.fail("training memory was planned"))
    bytes_before = sum(array.nbytes for array in jax.live_arrays())
    model = coconut_jax.load(finished["workdir"])
    model.ask(QUESTIONS)
    allocated_bytes = sum(array.nbytes for array in jax.live_arrays()) - bytes_before
    assert allocated_bytes < 1.1 * sum(array.nbytes for array in jax.tree.leaves(model.params))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"questions": "is 3 odd?"}, "Give a list"),
        ({"questions": ["is 3 odd?", " "]}, "Question 2 is empty"),
        ({"questions": ["odd " * 60]}, "needs 6. tokens"),
        ({"patch": {2: np.ones(16)}}, "no thought 2 to patch among 2"),
        ({"patch": {True: np.ones(16)}}, "no thought True to patch"),
        ({"patch": {np.False_: np.ones(16)}}, "no thought np.False_ to patch"),
        ({"patch": {1: np.ones(16), -1: np.zeros(16)}}, "1 and -1 of patch both name thought 1"),
        ({"patch": {0: np.ones((3, 16))}}, r"\(16,\) or \(7, 16\)"),
        ({"patch": {0: np.full(16, np.nan)}}, "should be finite"),
        ({"patch": {0: "zeros"}}, "no array of numbers"),
        ({"thought": 2}, "unexpected keyword argument .thought."),
        ({"thoughts": "2"}, "--thoughts should be an integer"),
    ],
)
def test_ask_rejects_invalid_arguments(model, arguments, message):
    with pytest.raises(CoconutError, match=message):
        model.ask(**{"questions": QUESTIONS} | arguments)

"""Coconut learns three hops of pointer chasing, which the same model cannot without thoughts."""

import jax
import numpy as np
import pytest
import transformers

import coconut_jax
from coconut_jax.data.options import DataOptions
from coconut_jax.runtime import devices
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.controls import ThoughtIntervention

pytestmark = pytest.mark.slow
NAMES = "abcdefg"
EPOCH_UPDATES = 51


@pytest.fixture(scope="module", autouse=True)
def optimized_train_steps():
    """The other tests' unoptimized code would make each of these many updates far slower."""
    get_options = devices.get_compiler_options

    def get_optimized_options(training=False):
        return get_options(training) | ({"xla_backend_optimization_level": 2} if training else {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "get_compiler_options", get_optimized_options)
        yield


def make_pointer_example(pointers):
    """Returns a record that follows `pointers` three times from index 0, to one of six answers."""
    path = [0]
    for _ in range(3):
        path.append(pointers[path[-1]])
    steps = [NAMES[index] for index in path[1:]]
    return {"question": " ".join(NAMES[p] for p in pointers), "steps": steps, "answer": steps[-1]}


def train_on_pointers(directory, **flags):
    rng = np.random.default_rng(0)
    examples = [make_pointer_example(pointers) for pointers in rng.integers(1, 7, (2000, 7))]
    return coconut_jax.train(
        examples, workdir=directory, preset="tiny", min_epoch_size=0, max_new_tokens=8, **flags
    )


@pytest.fixture(scope="module")
def coconut_results(tmp_path_factory):
    return train_on_pointers(tmp_path_factory.mktemp("coconut"), advance_at=0.97)


@pytest.fixture(scope="module")
def analyzed_run(coconut_results):
    model = coconut_jax.load(coconut_results["workdir"])
    with model.use_mesh():
        yield AnalyzedRun(
            model, "chase", model.select_questions(None, "test", DataOptions()).examples
        )


def test_no_cot_fails_where_coconut_succeeds_with_as_many_updates(coconut_results, tmp_path):
    epoch_count = coconut_results["steps"] // EPOCH_UPDATES
    no_cot_results = train_on_pointers(tmp_path, method="no_cot", epochs=epoch_count)
    assert no_cot_results["steps"] == coconut_results["steps"]
    assert no_cot_results["accuracy"] < 0.7 < 0.9 < coconut_results["accuracy"]


def test_the_answers_depend_on_the_content_of_the_thoughts(analyzed_run):
    effects = ThoughtIntervention(analyzed_run).replace_all_thoughts()
    assert effects["themselves"]["accuracy"] == analyzed_run.baseline.summary["accuracy"] > 0.9
    for control in "zeros", "mean", "noise", "another_question":
        assert effects[control]["accuracy"] < 0.6


@pytest.mark.release
def test_earlier_thoughts_act_through_the_later_ones(analyzed_run):
    """Replacing a thought does less harm if the later thoughts are held fixed.

    Which thought matters most depends on the training run, so the effects are summed.
    """
    model, examples = analyzed_run.model, analyzed_run.examples
    effects = ThoughtIntervention(analyzed_run).replace_each_thought()["another_question"]
    questions = [example.question for example in examples]
    thoughts = model.thoughts(questions)
    thought_count, indirect_effect = thoughts.shape[1], 0
    for index in range(thought_count - 1):
        fixed_thoughts = {later: thoughts[:, later] for later in range(index + 1, thought_count)}
        replies = model.ask(questions, patch={index: thoughts[::-1, index]} | fixed_thoughts)
        fixed_accuracy = np.mean(
            [reply.answer == e.answer for reply, e in zip(replies, examples, strict=True)]
        )
        indirect_effect += fixed_accuracy - effects[index]["accuracy"]
    assert indirect_effect > 0.2


def test_the_trained_model_with_convolutions_is_exported_and_imported_again(
    analyzed_run, coconut_results, tmp_path, monkeypatch
):
    pytest.importorskip("torch")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert analyzed_run.model.config.architecture.convolution_width
    directory = coconut_jax.export(coconut_results["workdir"], tmp_path / "export")["output"]
    pipeline = transformers.pipeline("text-generation", directory, trust_remote_code=True)
    questions = [example.question for example in analyzed_run.examples[:40]]
    outputs = pipeline(questions, batch_size=40, return_full_text=False)
    expected = [prediction["text"] for prediction in analyzed_run.baseline.predictions[:40]]
    assert [output["generated_text"].strip() for (output,) in outputs] == expected
    assert len(set(expected)) > 3
    coconut_jax.import_run(tmp_path / "imported", directory)
    imported = coconut_jax.load(tmp_path / "imported").params
    jax.tree.map(np.testing.assert_array_equal, imported, analyzed_run.model.params)

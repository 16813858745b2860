import json
import shutil

import numpy as np
import pytest
from helpers import EXAMPLES, RECORDS, get_authors_file, make_toy_example, read_lines, train_quickly

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.readers.files import write_examples
from coconut_jax.data.tasks import prosqa
from coconut_jax.inference import reasoner as reasoner_module
from coconut_jax.inference.decode import Decoded
from coconut_jax.model.transformer import Transformer
from coconut_jax.run.migrate import FORMAT
from coconut_jax.tokens.layout import Layout


@pytest.fixture
def moved_run(finished, tmp_path):
    return shutil.copytree(finished["workdir"], tmp_path / "moved")


def test_eval_reproduces_the_results_from_a_moved_directory(finished, moved_run):
    result = coconut_jax.evaluate(moved_run)
    for name in ("dataset", "accuracy", "interval", "examples", "thoughts", "new_tokens"):
        assert result[name] == finished[name]
    assert read_lines(result["predictions"]) == read_lines(
        next(moved_run.glob("predictions/test.*"))
    )


def test_generate_matches_the_batched_prediction_of_eval(moved_run):
    prediction = read_lines(next(moved_run.glob("predictions/test.*")))[2]
    result = coconut_jax.generate(moved_run, prediction["question"])
    assert (result["text"], result["answer"]) == (prediction["text"], prediction["answer"])
    assert [len(top_tokens) for top_tokens in result["thoughts"]] == [5, 5]


def test_new_tokens_counts_thoughts_and_generated_tokens_including_eos(backbone, monkeypatch):
    tokenizer = backbone.tokenizer
    generated = np.array([[*tokenizer.encode(["### yes"])[0], tokenizer.eos, -1, -1]])
    top_tokens = np.zeros((1, 4, 5), int)
    decoded = Decoded(generated, np.array([4]), top_tokens, np.zeros((1, 4, 5)), np.zeros(1))
    monkeypatch.setattr(reasoner_module, "map_rows", lambda *_, **__: (decoded, 0))
    model = Transformer(backbone.architecture)
    reasoner = reasoner_module.Reasoner(model, {}, tokenizer, Layout(0, 4, True), 5)
    (result,) = reasoner.evaluate([make_toy_example(3)]).predictions
    assert (result["text"], result["answer"], result["new_tokens"]) == ("### yes", "yes", 4 + 2 + 1)


def test_thought_count_can_be_overridden(moved_run):
    assert len(coconut_jax.generate(moved_run, "is 3 odd?", thoughts=4)["thoughts"]) == 4
    with pytest.raises(CoconutError, match=r"The question needs \d+ tokens"):
        coconut_jax.generate(moved_run, "is 3 odd?", thoughts=50)


def test_evaluation_does_not_depend_on_the_reasoning_steps(moved_run, tmp_path):
    file = tmp_path / "same.json"
    file.write_text(
        json.dumps([make_toy_example(45).to_record() | {"steps": ["x"] * n} for n in (0, 1, 4)])
    )
    first, *others = read_lines(coconut_jax.evaluate(moved_run, dataset=file)["predictions"])
    assert [other | {"steps": 0} for other in others] == [first, first]


def test_run_on_a_single_file_is_self_contained_and_excludes_its_training_questions(
    checkpoint, tmp_path, capsys
):
    model, file = shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "all.json"
    write_examples(file, EXAMPLES["train"])
    train_quickly(file, model, tmp_path / "run", max_steps=1)
    assert coconut_jax.evaluate(tmp_path / "run", dataset=file)["examples"] == 2
    shutil.rmtree(model)
    file.unlink()
    result = coconut_jax.evaluate(tmp_path / "run")
    assert (result["examples"], result["complete"]) == (2, False)
    assert "not complete. Using its latest checkpoint: update 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [{"width": 32}, {"tied_head": False}, {"layers": 2}, {"context": 9}]
)
def test_checkpoint_that_does_not_match_the_architecture_is_rejected(moved_run, change):
    config = json.loads((moved_run / "config.json").read_text())
    config["architecture"] |= change
    (moved_run / "config.json").write_text(json.dumps(config))
    with pytest.raises(CoconutError, match="does not match"):
        coconut_jax.evaluate(moved_run)


def test_newer_run_format_is_rejected(moved_run):
    config = moved_run / "config.json"
    config.write_text(config.read_text().replace(f'"format": {FORMAT}', '"format": 99'))
    with pytest.raises(CoconutError, match="has format 99"):
        coconut_jax.evaluate(moved_run)


@pytest.mark.release
def test_tiny_run_can_be_evaluated_on_the_authors_test_file(tmp_path):
    authors_file, generated_file = get_authors_file("prosqa_test.json"), tmp_path / "ours.json"
    write_examples(generated_file, prosqa.generate(prosqa.sample_tiny, {"train": 60})["train"])
    coconut_jax.train(generated_file, workdir=tmp_path / "run", max_steps=1)
    result = coconut_jax.evaluate(tmp_path / "run", dataset=authors_file, eval_examples=2)
    assert (result["examples"], result["generated"]) == (2, False)


@pytest.mark.release
def test_init_from_a_scratch_model_extends_the_vocabulary_and_preserves_its_replies(tmp_path):
    flags = {"preset": "small", "method": "no_cot", "min_epoch_size": 0, "max_new_tokens": 4}
    first_results = coconut_jax.train(RECORDS, workdir=tmp_path / "first", max_steps=1, **flags)
    new_records = [{"question": f"Are {n} aardvarks enough?", "answer": "Yes"} for n in range(20)]
    flags |= {"init_from": first_results["workdir"], "learning_rate": 0, "seed": 1}
    coconut_jax.train(new_records, workdir=tmp_path / "second", max_steps=1, **flags)
    first_model, second_model = (coconut_jax.load(tmp_path / name) for name in ("first", "second"))
    # Of these four words, only "are" is not in the vocabulary.
    assert second_model.tokenizer.compute_unknown_fraction(["Well, are 5 aardvarks odd?"]) == 1 / 4
    assert first_model.ask(["Well, is 5 odd?"]) == second_model.ask(["Well, is 5 odd?"])

"""Reuse of weights: --init_from, frozen LoRA weights shared by checkpoints, and exports."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import RECORDS, assert_same_run, read_lines, train_quickly

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.model import lora
from coconut_jax.run.initialization import create_backbone, create_initial_params
from coconut_jax.run.saved import SavedRun
from coconut_jax.training.curriculum import Curriculum

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mesh")]

CODI_FLAGS = {"method": "codi", "lora_rank": 2, "chain_thoughts": 2, "epochs": 2}


@pytest.fixture(scope="module")
def codi_run(tmp_path_factory, dataset, checkpoint):
    return train_quickly(dataset, checkpoint, tmp_path_factory.mktemp("codi"), **CODI_FLAGS)


def compute_initial_params(source_run, **overrides):
    settings = coconut_jax.Settings(
        **vars(source_run.config.settings)
        | {"init_from": str(source_run.directory.path)}
        | overrides
    )
    curriculum = Curriculum(settings, source_run.config.curriculum.max_step_count)
    return create_initial_params(create_backbone(settings, []), curriculum)


def test_init_from_loads_method_parameters_and_logs_the_unmatched_ones(codi_run, capsys):
    source_run = SavedRun.open(codi_run["workdir"])
    expected = lora.merge_adapters(
        source_run.config.architecture, source_run.thinker.get_backbone_params(source_run.params)
    )
    expected["projection"] = source_run.params["projection"]
    jax.tree.map(
        np.testing.assert_array_equal, compute_initial_params(source_run, lora_rank=0), expected
    )
    assert "weights of" not in capsys.readouterr().err
    compute_initial_params(source_run, method="coconut_learned_stop", options={})
    log = capsys.readouterr().err
    assert "so initialized: weights of 'stop'" in log
    assert "Not loaded: weights of 'projection'" in log


def test_frozen_weights_are_stored_once_and_the_run_resumes_exactly(
    codi_run, dataset, checkpoint, tmp_path
):
    train_quickly(dataset, checkpoint, tmp_path, max_steps=2, **CODI_FLAGS)
    train_quickly(dataset, checkpoint, tmp_path, **CODI_FLAGS)
    assert_same_run(tmp_path, codi_run)
    (frozen_directory,) = tmp_path.glob("checkpoints/frozen-*")
    assert "'wte'" in (frozen_directory / "frozen/_METADATA").read_text()
    assert "'wte'" not in (tmp_path / "checkpoints/6/params/_METADATA").read_text()
    shutil.rmtree(frozen_directory)
    with pytest.raises(CoconutError, match=r"frozen-\d+ is damaged"):
        coconut_jax.load(tmp_path)


@pytest.fixture(scope="module")
def export(finished, tmp_path_factory):
    return coconut_jax.export(finished["workdir"], tmp_path_factory.mktemp("export"))["output"]


def test_imported_export_gives_the_same_replies_as_the_original_run(finished, export, tmp_path):
    with pytest.raises(CoconutError, match="import --input="):
        coconut_jax.load(export)
    with pytest.raises(CoconutError, match="with 2 thought"):
        coconut_jax.import_run(tmp_path / "refused", export, thoughts=1)
    assert coconut_jax.import_run(tmp_path / "run", export, thoughts=2)["method"] == "coconut"
    questions = [record["question"] for record in RECORDS["test"]]
    original, imported = map(coconut_jax.load, (finished["workdir"], tmp_path / "run"))
    assert imported.ask(questions) == original.ask(questions)
    assert len(imported.trained_on.hashes) == 22


@pytest.mark.parametrize(("has_training_hashes", "expected"), [(True, (7, 4)), (False, (11, None))])
def test_run_on_an_exported_model_excludes_that_models_training_questions(
    export, tmp_path, has_training_hashes, expected
):
    model = shutil.copytree(export, tmp_path / "model")
    if not has_training_hashes:
        (model / "trained_on.npz").unlink()
    data = RECORDS | {"train": RECORDS["train"][4:], "test": RECORDS["test"] + RECORDS["train"][:4]}
    train_quickly(data, model, tmp_path / "run", max_steps=1)
    result = coconut_jax.evaluate(tmp_path / "run")
    assert (result["examples"], result["left_out"]) == expected


def test_predictions_file_is_rejected_as_a_dataset(finished, tmp_path):
    predictions = tmp_path / "predictions.jsonl"
    first, *others = read_lines(f"{finished['workdir']}/predictions/test.jsonl")
    wrong_prediction = first | {"answer": "maybe", "correct": False}
    predictions.write_text("\n".join(map(json.dumps, [wrong_prediction, *others])))
    with pytest.raises(CoconutError, match=r"'expected'.*\n.*--answer_column=expected"):
        coconut_jax.evaluate(finished["workdir"], dataset=predictions)

"""Compares whole runs of `train` with the losses of the authors' run.py, on shortened curricula."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import read_losses

import coconut_jax
from coconut_jax.model.weights.pretrained import locate_model
from coconut_jax.run.loop import Loop
from coconut_jax.runtime import devices
from coconut_jax.tokens.batching import Shape
from coconut_jax.training.stage_compiler import StageCompiler

REFERENCE = json.loads(Path(__file__).with_name("curriculum.json").read_text())
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_without_dropout(tmp_path_factory):
    directory, changes = tmp_path_factory.mktemp("distilgpt2"), dict(REFERENCE["model"])
    for path in locate_model(changes.pop("name")).iterdir():
        if path.name == "config.json":
            (directory / path.name).write_text(json.dumps(json.loads(path.read_text()) | changes))
        else:
            (directory / path.name).symlink_to(path)
    return directory


@pytest.fixture
def only_updates(monkeypatch):
    """Skips checkpoints and decoding, and gives all stages two shapes. No loss depends on that."""

    def get_shape(compiler, stage, *_):
        if compiler.loader.curriculum.get_evaluation_layout(stage).thoughts:
            return Shape(question=26, thoughts=6, text=30, packed=84, scored=60)
        return Shape(question=26, thoughts=0, text=40, packed=84, scored=92, joined=(64, 184))

    # The optimizer's loops over 82M weights are worth optimizing.
    options = devices.get_compiler_options(training=True) | {"xla_backend_optimization_level": 2}
    monkeypatch.setattr(devices, "get_compiler_options", lambda training: options)
    monkeypatch.setattr(StageCompiler, "get_shape", get_shape)
    monkeypatch.setattr(Loop, "_save_checkpoint", lambda _: None)


@pytest.mark.parametrize("name", REFERENCE["schedules"])
def test_every_loss_matches_the_authors_code(name, model_without_dropout, tmp_path, only_updates):
    schedule, tolerance = REFERENCE["schedules"][name], REFERENCE["about"]["tolerance"]
    pairs = (flag.removeprefix("--").split("=") for flag in schedule["library_flags"])
    flags = {key: int(value) if value.isdigit() else value for key, value in pairs}
    flags |= {"model": str(model_without_dropout), "workdir": tmp_path, "keep_stage_weights": False}
    with pytest.raises(coconut_jax.CoconutError, match="has no checkpoint yet"):  # When it scores.
        coconut_jax.train(REFERENCE["examples"], **flags)
    losses, expected = read_losses(tmp_path), schedule["float32"]["losses"]
    np.testing.assert_allclose(losses[:6], expected[:6], rtol=0, atol=tolerance["first_6_updates"])
    np.testing.assert_allclose(losses[6:], expected[6:], rtol=0, atol=tolerance["later_updates"])

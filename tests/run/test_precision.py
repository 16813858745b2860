"""The matmul dtype and precision of a run, on devices with and without bfloat16."""

import dataclasses
import json
import re

import jax
import pytest
from helpers import EXAMPLES, RECORDS, make_stage_rows, read_losses, train_quickly

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.model.transformer import Transformer
from coconut_jax.run.flags import RunFlags
from coconut_jax.runtime import devices
from coconut_jax.runtime.machine import Machine
from coconut_jax.tokens.batching import Partition, compute_rows_shape
from coconut_jax.training.optimizer import make_optimizer
from coconut_jax.training.presets import TINY
from coconut_jax.training.train_step import TrainStep


@pytest.mark.parametrize(
    ("preset", "expected"), [("paper", "bfloat16"), ("tiny", "float32"), ("small", "float32")]
)
def test_only_a_pretrained_model_gets_bfloat16_by_default(preset, expected):
    with devices.use_mesh(described=Machine(jax.devices(), "gpu", "NVIDIA H100", 9.0, 2**35)):
        assert RunFlags.create(RECORDS, preset, {}).resolve(EXAMPLES["train"]).dtype == expected


@pytest.mark.slow
def test_bfloat16_run_resumes_in_float32_on_a_device_without_bfloat16(
    dataset, checkpoint, tmp_path, capsys
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Machine, "has_bfloat16", True)
        train_quickly(dataset, checkpoint, tmp_path, max_steps=1)
    train_quickly(dataset, checkpoint, tmp_path, max_steps=2)
    assert "in float32, since this device lacks the run's bfloat16" in capsys.readouterr().err
    assert len(read_losses(tmp_path)) == 2
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["dtype"] == "bfloat16"
    model = coconut_jax.load(tmp_path)
    with model.use_mesh():
        assert model.create_reasoner().model.dtype == "float32"
    with pytest.raises(CoconutError, match="--dtype was bfloat16, now float32"):
        train_quickly(dataset, checkpoint, tmp_path, dtype="float32")


@pytest.mark.parametrize(
    ("platform", "context", "expected"), [("gpu", 49, {True}), ("cpu", 50, {False})]
)
def test_float32_matmuls_request_highest_precision_only_on_an_accelerator(
    backbone, platform, context, expected
):
    """This includes the matmuls of Muon and of a method's own layers."""
    rows, thinker = make_stage_rows(backbone, EXAMPLES["train"][:3], -1, method="icot_kd")
    # Both machines have the same devices, so JAX would share the traces of one architecture.
    architecture = dataclasses.replace(backbone.architecture, context=context)
    model, partition = Transformer(architecture), Partition(1, 1, 3)
    with devices.use_mesh(described=Machine(jax.devices(), platform, platform, 9.0, 2**35)):
        step = TrainStep(model, make_optimizer(TINY), partition, 0, thinker)
        stablehlo = step.trace(compute_rows_shape(rows, partition)).lower().as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", stablehlo)
    assert {"precision = [HIGHEST, HIGHEST]" in line for line in matmuls} == expected

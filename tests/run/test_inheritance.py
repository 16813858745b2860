"""The settings that a run takes from `init_from`. test_continuation.py checks the logits."""

import dataclasses

import pytest
from helpers import EXAMPLES

from coconut_jax import CoconutError
from coconut_jax.data.options import DataOptions
from coconut_jax.model.weights import scratch
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import resolve_arguments

LORA = {"lora_rank": 2, "lora_alpha": 3.0, "lora_dropout": 0.0, "lora_embeddings": False}


def resolve_config(workdir, preset=None, **flags):
    """Resolves the flags as `train` does, and writes the config of a new run."""
    default_preset = None if "init_from" in flags else "paper"
    run_flags, directory = resolve_arguments("mine.jsonl", preset or default_preset, flags, workdir)
    settings = run_flags.resolve(EXAMPLES["train"])
    architecture = scratch.create_architecture(300, 64, 2, settings.convolution_width)
    config = Config(settings, architecture, "mine.jsonl", DataOptions(), False, {}, 2, 9, 9, 1)
    config = dataclasses.replace(config, explicit_settings=run_flags.list_explicit_settings())
    directory.write_config(config)
    return config


@pytest.mark.parametrize(
    ("source_flags", "flags", "expected"),
    [
        ({"preset": "tiny", "layer_order": "0,1,0,1", "convolution_width": 0}, {}, {}),
        ({"model": "mine", "dtype": "bfloat16", **LORA}, {"method": "cot"}, {}),
        ({"thoughts_per_step": 3, "max_stage": 1, "pad_thoughts": False}, {}, {}),
        ({"preset": "small", "backwards": True}, {}, {}),
        ({"method": "pccot", "iterations": 1, "chain_thoughts": 5, "lora_rank": 0}, {}, {}),
        ({"method": "pause", "pauses": 2}, {"pauses": 3}, {"pauses": 3}),
        ({"layer_order": "0,1,0,1"}, {"layer_order": "0,1"}, {"layer_order": "0,1"}),
        ({"lora_rank": 2}, {"lora_rank": 0}, {"lora_rank": 0}),
        ({"chain_thoughts": 2}, {"thoughts_per_step": 2}, {"chain_thoughts": None}),
        ({"thoughts_per_step": 3}, {"method": "sim_cot"}, {"method": "sim_cot"}),
        ({"thoughts_per_step": 3}, {"method": "pause"}, {"thoughts_per_step": 1}),
        ({"method": "cot"}, {}, {"method": "coconut"}),
        ({"method": "cot"}, {"method": "colar"}, {"method": "colar", "lora_rank": 128}),
    ],
)
def test_a_setting_that_shapes_the_model_is_inherited_unless_a_flag_sets_it(
    tmp_path, source_flags, flags, expected
):
    resolve_config(tmp_path / "source", **source_flags)
    flags = flags | {"init_from": str(tmp_path / "source")}
    settings = resolve_config(tmp_path / "next", **flags).settings
    assert (source_flags | expected).items() <= settings.to_dict().items()
    RunDirectory(tmp_path / "source").path.rmtree()
    assert resolve_config(tmp_path / "next", **flags).settings == settings


def test_other_convolutions_than_those_of_init_from_are_refused(tmp_path):
    resolve_config(tmp_path / "source", preset="tiny", convolution_width=2)
    with pytest.raises(CoconutError, match="--init_from has --convolution_width=2"):
        resolve_config(tmp_path / "next", init_from=tmp_path / "source", convolution_width=4)
    with pytest.raises(CoconutError, match="--init_from has --rotary=True"):
        resolve_config(tmp_path / "next", init_from=tmp_path / "source", rotary=False)

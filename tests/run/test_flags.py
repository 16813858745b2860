"""Flags and data resolve into a run's settings, or are refused."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import EXAMPLES, ROOT

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.files import read_examples
from coconut_jax.data.tasks import multiplication
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.methods.settings import CURRICULUM_SETTINGS, RECIPES
from coconut_jax.methods.stage import Proofs
from coconut_jax.run.config import Config
from coconut_jax.run.flags import RunFlags
from coconut_jax.tokens.layout import Encoded
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import resolve_settings, select_used_flags

CASES = ROOT / "tests/data/cases"
GSM8K = read_examples(CASES / "gsm8k_shape.jsonl")
MULTIPLICATIONS = [multiplication.build_example(12, n, 2) for n in range(10, 20)]


def resolve_flags(examples=EXAMPLES["train"], preset="paper", stored=None, **flags):
    return RunFlags.create("mine.jsonl", preset, flags, stored).resolve(examples)


def make_config(settings, explicit_settings=()):
    config = Config(settings, None, "mine.jsonl", DataOptions(), False, {}, 2, 9, 9, 1)
    return dataclasses.replace(config, explicit_settings=explicit_settings)


@pytest.mark.parametrize(
    ("examples", "flags", "recipe", "cot_epochs"),
    [
        (GSM8K, {}, "gsm8k", 6),
        (MULTIPLICATIONS, {}, "multiplication", 1),
        (EXAMPLES["train"], {}, "prosqa", 0),
        (GSM8K, {"recipe": "prosqa"}, "prosqa", 0),
        (GSM8K, {"stored": make_config(resolve_settings("paper"))}, "prosqa", 0),
    ],
)
def test_the_recipe_follows_the_data_and_the_log_names_it(
    capsys, examples, flags, recipe, cot_epochs
):
    settings = resolve_flags(examples, **flags)
    assert (settings.recipe, settings.cot_epochs) == (recipe, cot_epochs)
    assert capsys.readouterr().err.startswith(f"Recipe {recipe}, ")


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ({"method": "coconut"}, {"pauses": 3}),
        ({"method": "coconut", "chain_thoughts": 2}, {"thoughts_per_step": 3}),
        ({"method": "cot"}, {"backwards": True}),
        ({"method": "cot", "epochs": 3}, {"max_stage": 1}),
        ({"method": "icot_si"}, {"advance_at": 0.9}),
    ],
)
def test_a_flag_without_effect_is_refused_except_on_resuming(flags, unused):
    with pytest.raises(CoconutError, match=f"--{next(iter(unused))} .* Drop it"):
        resolve_flags(**flags, **unused)
    stored = make_config(resolve_flags(**flags))
    assert resolve_flags(stored=stored, **flags, **unused) == stored.settings


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_a_method_declares_every_setting_that_changes_its_stages(backbone, method):
    def describe_stages(**changes):
        settings = resolve_settings("paper", method=method, **flags | changes)
        stages = Curriculum(settings, Proofs(5, 900)).stages
        rows = [
            stage.layout(stage.level, count).build_row(
                backbone.tokenizer, Encoded.create_dummy(count)
            )
            for stage in stages
            for count in (0, 5)
        ]
        return rows, [stage.epochs for stage in stages[:-1]], [stage.resets for stage in stages]

    flags = {"epochs": 99, "max_stage": 2, "chain_thoughts": None}
    changes = {"epochs_per_stage": 2, "cot_epochs": 7, "max_stage": 3, "thoughts_per_step": 2}
    changes |= {"pad_thoughts": False, "backwards": True, "chain_thoughts": 7}
    changes |= {"reset_optimizer": "stage", "all_stages": True}
    assert changes.keys() < CURRICULUM_SETTINGS
    for name, value in changes.items():
        is_declared = name in select_used_flags(
            "paper", "", flags | {"method": method, name: value}
        )
        assert is_declared == (describe_stages(**{name: value}) != describe_stages()), name


def test_a_stored_run_keeps_each_setting_that_no_flag_has_set():
    """A release may change its defaults. A flag that is left out is still a difference."""
    settings = resolve_settings("tiny", steps=[2], epochs=8, closing_epochs=None, learning_rate=0.5)
    assert resolve_flags(preset="tiny", stored=make_config(settings)) == settings
    resumed = resolve_flags(
        preset="tiny", stored=make_config(settings, ["learning_rate"]), epochs=9
    )
    assert resumed == settings.update(
        {"learning_rate": resolve_settings("tiny").learning_rate, "epochs": 9}
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"width": 128}, "no effect on a pretrained model"),
        ({"convolution_width": 4}, "no effect on a pretrained model"),
        ({"rotary": False}, "--norotary would have no effect on a pretrained model"),
        ({"preset": "small", "easy_epochs": 2}, "except on prosqa_mixed"),
        ({"preset": "tiny", "width": 100}, "a multiple of 32"),
    ],
)
def test_a_flag_that_suits_neither_the_model_nor_the_data_is_refused(flags, message):
    with pytest.raises(CoconutError, match=message):
        resolve_flags(**flags)


def test_the_smallest_multiple_of_32_is_a_valid_width():
    assert resolve_flags(preset="tiny", width=32).width == 32


def test_a_baseline_takes_the_flags_that_set_its_length():
    assert resolve_flags(method="cot", max_stage=1, epochs_per_stage=2).epochs == 2 + 20


def test_none_disables_what_a_preset_enables(monkeypatch):
    default = resolve_flags(preset="tiny")
    disabled = resolve_flags(preset="tiny", advance_at=None, clip_norm=None)
    assert (default.advance_at, default.clip_norm) == (0.9, 1)
    assert (disabled.advance_at, disabled.clip_norm) == (None, None)
    arguments = {}
    monkeypatch.setattr(coconut_jax, "train", arguments.update)
    main(["train", "--dataset=x", "--advance_at=none", "--clip_norm=2", "--json"])
    assert arguments == {"dataset": "x", "advance_at": None, "clip_norm": 2}


@pytest.mark.parametrize("method", ["coconut", "cot", "icot_si", "icot_kd"])
def test_a_method_that_needs_steps_refuses_data_without_any(method, tmp_path):
    with pytest.raises(CoconutError, match="use no_cot, pause, coconut_no_curriculum, which need"):
        coconut_jax.train(CASES / "no_steps.jsonl", method=method, workdir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: coconut_jax.train(5), "--dataset should be"),
        (lambda run: coconut_jax.train("prosqa", epochs="3"), "--epochs should be an integer"),
        (lambda run: coconut_jax.train("prosqa", epochs=2.5), "--epochs should be an integer"),
        (lambda run: coconut_jax.train("prosqa", backwards="no"), "--backwards should be True"),
        (lambda run: coconut_jax.train("prosqa", max_steps="3"), "--max_steps should be"),
        (lambda run: coconut_jax.train("prosqa", method=["cot"]), "--method should be a string"),
        (lambda run: coconut_jax.train("prosqa", workdir=3), "--workdir should be"),
        (lambda run: coconut_jax.train("prosqa", run), "too many positional arguments"),
        (lambda run: coconut_jax.generate(run, ["Why?"]), "--question should be a string"),
        (lambda run: coconut_jax.evaluate(run, thoughts=1.5), "--thoughts should be an integer"),
        (lambda run: coconut_jax.export(run, "out", force=True), "keyword argument 'force'"),
        (lambda run: coconut_jax.analyze([]), "--workdir"),
        (lambda run: coconut_jax.analyze([run, 3]), "--workdir should be"),
        (lambda run: coconut_jax.table(seeds=[0.5]), "--seeds should be an integer"),
        (lambda run: coconut_jax.table(method="cot"), "--methods, not --method"),
        (lambda run: coconut_jax.describe_data("prontoqa", hops="2"), "--hops should be"),
        (
            lambda run: coconut_jax.describe_data(
                ROOT / "data/sample.csv", output=ROOT / "LICENSE/x.json"
            ),
            "LICENSE",
        ),
    ],
)
def test_an_invalid_python_argument_is_named(finished, call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CoconutError, match=message):
        call(finished["workdir"])


def test_numpys_numbers_and_paths_become_plain_values():
    settings = resolve_settings("paper", epochs=np.int64(40), learning_rate=1, init_from=Path("a"))
    assert repr((settings.epochs, settings.learning_rate, settings.init_from)) == "(40, 1.0, 'a')"


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_method_is_accepted_under_every_recipe(recipe):
    for method in BUILT_IN_METHODS:
        assert resolve_flags(method=method, recipe=recipe).method == method

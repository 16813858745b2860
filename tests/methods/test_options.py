"""A method's own options: as flags, as arguments, in help and in sweeps."""

import dataclasses
import inspect
import re
from typing import Literal

import jax.numpy as jnp
import pytest
from helpers import EXAMPLES, ROOT, make_stage_rows, read_code_blocks

import coconut_jax
from coconut_jax import CoconutError, methods
from coconut_jax.commands.catalog import COMMANDS
from coconut_jax.commands.cli import main
from coconut_jax.methods import (
    Metric,
    Proofs,
    Term,
    Thinker,
    coconut_layout,
    coconut_stages,
    register,
)
from coconut_jax.methods.options import require_valid_options
from coconut_jax.model.transformer import Transformer
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.train_step import compute_gradient

pytestmark = pytest.mark.usefixtures("restore_registry")


@dataclasses.dataclass(frozen=True)
class Options:
    weight: float = 0.1
    iterations: float | None = 2.5  # pccot has an integer of the same name.
    normalize: bool = True
    prior: Literal["normal", "uniform"] = "normal"

    def __post_init__(self):
        if self.weight < 0:
            raise ValueError("weight is negative")


@pytest.fixture
def received_options():
    received = []

    @register("mine", options=Options, recipes={"tiny": {"weight": 3, "batch_size": 5}})
    def build_stages(settings, max_step_count, options):
        received.append(options)
        return coconut_stages(settings, max_step_count)

    return received


def test_options_come_from_defaults_then_recipes_then_flags(received_options):
    for preset, flags in ("paper", {}), ("tiny", {}), ("tiny", {"weight": 1, "iterations": None}):
        settings = resolve_settings(preset, method="mine", **flags)
        assert len(Curriculum(settings, Proofs(3)).stages) > 1
    assert received_options == [Options(), Options(3.0), Options(1.0, None)]
    assert settings.batch_size == 5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--weight 2 --nonormalize", {"weight": 2.0, "normalize": False}),
        ("--iterations=0.5 --prior=uniform", {"iterations": 0.5, "prior": "uniform"}),
        ("--iterations=none", {"iterations": None}),
    ],
)
def test_options_are_flags(received_options, monkeypatch, flags, expected):
    arguments = {}
    monkeypatch.setattr(coconut_jax, "train", arguments.update)
    assert main(["train", "--method=mine", *flags.split(), "--dataset=x", "--json"]) == 0
    assert arguments == {"dataset": "x", "method": "mine"} | expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"method": "coconut", "weight": 0.2}, "--weight is not an option of coconut"),
        ({"method": "mine", "pauses": 2}, "--pauses is not an option of mine"),
        ({"method": "mine", "weight": "high"}, "--weight should be a number"),
        ({"method": "mine", "weight": float("nan")}, "--weight should be a number"),
        ({"method": "mine", "weight": -1}, "weight is negative"),
        ({"method": "mine", "prior": "beta"}, "one of normal, uniform"),
    ],
)
def test_an_invalid_option_is_refused_before_training(received_options, tmp_path, flags, message):
    with pytest.raises(CoconutError, match=message):
        coconut_jax.train("prosqa", workdir=tmp_path / "run", **flags)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (("seed", int, 0), "--seed is already a flag"),
        (("mesh", str, ""), "--mesh is already a flag"),
        (("sizes", tuple[int, ...], ()), "should be a bool, int, float, str or Literal"),
        (("gain", float), "needs a default"),
        (("gain", float, 1.0), r"should take \(settings, max_step_count, options\)"),
    ],
)
def test_an_invalid_declaration_is_refused(field, message):
    with pytest.raises(CoconutError, match=message):
        register("mine", options=dataclasses.make_dataclass("Options", [field]))(lambda a, b: [])


def test_no_option_can_shadow_a_flag_or_an_argument():
    for command in (command for command in COMMANDS.values() if command.has_method_options):
        parameters = inspect.signature(getattr(coconut_jax, command.function)).parameters
        for name in {*command.read_flags(), *parameters} - {"flags"}:
            with pytest.raises(CoconutError, match="already a flag"):
                require_valid_options(dataclasses.make_dataclass("Options", [(name, int, 0)]))


def test_help_lists_the_options_of_built_in_methods_and_of_a_method_file(tmp_path, capsys):
    (tmp_path / "gaussian.py").write_text(read_code_blocks("docs/your-method.md")[0])
    assert main(["train", f"--method_file={tmp_path}/gaussian.py", "--help"]) == 0
    help_text = " ".join(capsys.readouterr().out.split())
    assert "Options of gaussian: --beta The weight of the KL term. (default: 0.01)" in help_text
    assert "Options of pause: --pauses" in help_text


def test_a_lambda_in_a_layout_adds_no_stage():
    def create_layout(*arguments):
        return dataclasses.replace(coconut_layout(*arguments), views=lambda *_: {"flag": [1]})

    assert len(coconut_stages(resolve_settings("paper"), 6, layout=create_layout)) == 7
    assert len(coconut_stages(resolve_settings("paper"), 7, layout=create_layout)) == 8


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"count": Metric(1.0)}, "a dictionary of Terms"),
        ({"text": Term(jnp.zeros(2))}, "should be a scalar"),
        ({"text": Term(0.0), "step": Metric(1.0)}, "already uses the name 'step'"),
    ],
)
def test_an_invalid_loss_output_is_refused(backbone, mesh, output, message):
    rows, _ = make_stage_rows(backbone, EXAMPLES["train"][:2], 0)
    with pytest.raises(CoconutError, match=message):
        compute_gradient(
            Transformer(backbone.architecture),
            backbone.params,
            rows,
            Thinker(loss=lambda _: output),
        )


def test_the_how_to_documents_every_export():
    words = set(re.findall(r"`(\w+)", (ROOT / "docs/your-method.md").read_text()))
    assert [name for name in methods.__all__ if getattr(methods, name) and name not in words] == []

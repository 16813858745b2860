"""The parity cases: losses and gradient norms that the baseline must match before it is timed."""

import dataclasses
import importlib.resources
import json
from typing import Any, NamedTuple

import optax

from coconut_jax.data.example import Example
from coconut_jax.methods.stage import Proofs
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.tokens.layout import Row, encode_examples
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import PAPER
from coconut_jax.training.train_step import compute_gradient

REFERENCE = json.loads(
    importlib.resources.files("coconut_jax.tools.bench").joinpath("gpt2_parity.json").read_bytes()
)


class ParityCase(NamedTuple):
    """A batch, and its expected values in the format of a case in gpt2_parity.json."""

    rows: list[Row]
    expected: dict[str, Any]


def make_reference_rows(case: dict[str, Any], tokenizer: Tokenizer) -> list[Row]:
    """Returns the examples of `REFERENCE` as rows, with the stage and settings of `case`."""
    overrides = {name: case[name] for name in ("thoughts_per_step", "max_stage", "pad_thoughts")}
    curriculum = Curriculum(dataclasses.replace(PAPER, **overrides), Proofs(steps=4))
    examples = encode_examples(tokenizer, [Example(**record) for record in REFERENCE["examples"]])
    return [
        curriculum.get_layout(case["stage"], len(example.steps)).build_row(tokenizer, example)
        for example in examples
    ]


def make_cases(model: str, backbone: Backbone) -> list[ParityCase]:
    """Returns the parity cases for `backbone`, whose name or path is `model`.

    For pretrained GPT-2, the expected values were measured with the authors' code. For any other
    weights, they are computed with the JAX implementation.
    """
    reference_cases = [
        ParityCase(make_reference_rows(case, backbone.tokenizer), case)
        for case in REFERENCE["cases"]
    ]
    if model == PAPER.model:
        return reference_cases

    def compute_case(rows: list[Row]) -> ParityCase:
        transformer = Transformer(backbone.architecture)
        loss, _, grads, *_ = compute_gradient(transformer, backbone.params, rows)
        return ParityCase(rows, {"loss": float(loss), "grad_norm": float(optax.tree.norm(grads))})

    return [compute_case(case.rows) for case in reference_cases]

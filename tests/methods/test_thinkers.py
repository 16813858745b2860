"""Compares the defining behavior of each method's thinker with the NumPy reference model."""

import functools

import jax
import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    ReferenceModel,
    compute_gradient_part,
    compute_losses,
    create_small_backbone,
    make_stage_rows,
)

from coconut_jax.inference.batches import map_rows
from coconut_jax.inference.decode import StopCriteria, decode
from coconut_jax.methods import icot_kd
from coconut_jax.model.transformer import Transformer
from coconut_jax.tokens.batching import Sizes, make_batch
from coconut_jax.tokens.layout import Row
from coconut_jax.training.train_step import compute_gradient

pytestmark = pytest.mark.usefixtures("mesh")
FIRST_EXAMPLES = EXAMPLES["train"][:6]


def create_initial_params(backbone, thinker):
    initialize = jax.jit(functools.partial(thinker.initial_params, backbone.architecture))
    return initialize(backbone.params, jax.random.key(0))


@pytest.mark.parametrize("method", ["coconut", "pause", "coconut_pause_as_thought"])
def test_latent_token_embedding_is_an_input_for_pause_methods_but_not_for_coconut(method):
    # With an untied head, a token's embedding has a gradient only if the token is an input.
    backbone = create_small_backbone(tied_head=False)
    rows, thinker = make_stage_rows(
        backbone, FIRST_EXAMPLES, 0 if method == "pause" else 2, method=method
    )
    loss, embedding_grad = compute_gradient_part(
        lambda x: (x.loss, x.grads["wte"]["embedding"]), backbone, rows, thinker
    )
    reference, latent = ReferenceModel(backbone), backbone.tokenizer.latent
    fixed_thoughts = None if method == "coconut" else [reference.table[latent]] * 6
    assert loss == pytest.approx(
        np.concatenate([reference.losses(row, fixed_thoughts) for row in rows]).mean(), abs=1e-5
    )
    assert embedding_grad[latent].any() == (method != "coconut")


def test_backwards_loss_includes_the_steps_before_the_thoughts_and_the_bot_token(backbone):
    rows, thinker = make_stage_rows(backbone, FIRST_EXAMPLES, 1, backwards=True)
    reference, losses = ReferenceModel(backbone), []
    for row in rows:
        prefix = row.views["prefix"]
        losses += [
            *reference.losses(Row(row.prompt[: -len(prefix)], 0, [], prefix)),
            *reference.losses(row),
        ]
    assert [len(row.views["prefix"]) for row in rows[:3]] == [1, 1, 4]
    loss = compute_losses(backbone, rows, thinker).loss
    assert loss == pytest.approx(np.mean(losses), abs=1e-5)


@pytest.fixture
def stop_head(backbone):
    weight = np.float32(np.random.default_rng(1).normal(size=backbone.architecture.width))
    return {"weight": weight, "bias": np.zeros(1, np.float32)}


def compute_reference_thoughts(reference, row):
    return np.array(reference.inputs(row)[len(row.prompt) :][: row.thoughts])


@pytest.mark.parametrize(("stage", "labels"), [(1, [1, 1, 0]), (2, [1, 1, 0, 1])])
def test_stop_head_loss_labels_only_the_thought_of_the_last_step_as_positive(
    backbone, stop_head, stage, labels
):
    rows, thinker = make_stage_rows(
        backbone, FIRST_EXAMPLES[:3], stage, method="coconut_learned_stop"
    )
    reference, params = ReferenceModel(backbone), backbone.params | {"stop": stop_head}
    logits = (
        np.concatenate([compute_reference_thoughts(reference, row) for row in rows])
        @ stop_head["weight"]
    )
    text_loss = np.concatenate([reference.losses(row) for row in rows]).mean()
    stop_loss = np.mean(np.logaddexp(0, logits) - logits * labels)
    loss, terms, bias_grad = compute_gradient_part(
        lambda x: (x.loss, x.terms, x.grads["stop"]["bias"]), backbone, rows, thinker, params
    )
    assert (loss, terms["text"], terms["stop"]) == pytest.approx(
        (text_loss + stop_loss, text_loss, stop_loss), abs=1e-5
    )
    assert bias_grad == pytest.approx(np.mean(1 / (1 + np.exp(-logits)) - labels), abs=1e-5)


def test_decoding_stops_at_the_first_positive_stop_logit_and_ignores_later_thoughts(
    backbone, stop_head
):
    rows, thinker = make_stage_rows(backbone, EXAMPLES["train"], 2, method="coconut_learned_stop")
    rows, reference = [row._replace(thoughts=4) for row in rows], ReferenceModel(backbone)
    logits = np.array(
        [compute_reference_thoughts(reference, row) @ stop_head["weight"] for row in rows]
    )
    stop_head["bias"][:] = -np.quantile(logits, 0.7)
    thought_counts = [
        [*(row_logits + stop_head["bias"] > 0)[:3], True].index(True) + 1 for row_logits in logits
    ]
    model, params = Transformer(backbone.architecture), backbone.params | {"stop": stop_head}
    decoded, _ = map_rows(decode, model, thinker, StopCriteria((), 4), params, rows)
    assert decoded.thoughts.tolist() == thought_counts
    assert len(set(thought_counts)) >= 3
    truncated_rows = [row._replace(thoughts=n) for row, n in zip(rows, thought_counts, strict=True)]
    assert decoded.tokens.tolist() == [reference.decode(row, None, 4) for row in truncated_rows]


def compute_reference_teacher_states(reference, row):
    layer_inputs, layer_count = [], reference.architecture.layers
    reference.hidden(
        reference.table[[*row.prompt, *row.views["steps"]]],
        lambda _, x: layer_inputs.append(x) or x,
    )
    positions = (
        np.linspace(len(row.prompt) - 1, len(layer_inputs[0]) - 1, layer_count).round().astype(int)
    )
    states = np.array([x[position] for x, position in zip(layer_inputs, positions, strict=True)])
    return (states - states.mean(1, keepdims=True)) / states.std(1, keepdims=True)


def test_teacher_states_lie_on_a_diagonal_from_the_separator_to_the_end_of_the_steps():
    backbone = create_small_backbone(layers=4)
    rows, _ = make_stage_rows(backbone, FIRST_EXAMPLES[:3], 1, method="icot_kd")
    assert [len(row.views["steps"]) for row in rows] == [1, 4, 9]
    model, batch = (
        Transformer(backbone.architecture),
        make_batch(rows, Sizes.from_rows(rows).compute_shape(3)),
    )
    states = jax.jit(lambda p: icot_kd.compute_teacher_states(model.with_params(p), batch))(
        backbone.params
    )
    expected = [compute_reference_teacher_states(ReferenceModel(backbone), row) for row in rows]
    np.testing.assert_allclose(states, expected, atol=1e-3)


def test_student_input_at_the_separator_is_an_mlp_of_each_teacher_state(backbone):
    rows, thinker = make_stage_rows(backbone, FIRST_EXAMPLES, 1, method="icot_kd")
    params, reference, losses = (
        jax.device_get(create_initial_params(backbone, thinker)),
        ReferenceModel(backbone),
        [],
    )
    for row in rows:

        def replace_separator_state(layer, x, row=row):
            first, second = params["adapters"][f"Mlp_{layer}"].values()
            inner = (
                compute_reference_teacher_states(reference, row)[layer] @ first["kernel"]
                + first["bias"]
            )
            x[len(row.prompt) - 1] = inner.clip(0) @ second["kernel"] + second["bias"]
            return x

        losses += [*reference.losses(row, layer_hook=replace_separator_state)]
    loss, grads = compute_gradient_part(
        lambda x: (x.loss, dict.fromkeys(x.grads)), backbone, rows, thinker, params
    )
    assert loss == pytest.approx(np.mean(losses), abs=1e-4)
    assert set(grads) == {"student", "adapters"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "trained_names"),
    [(2, {"emulator", "predictor"}), (3, {"emulator", "predictor", "student", "adapters"})],
)
def test_emulator_loss_depends_on_the_steps_and_coupling_loss_does_not(stage, trained_names):
    # With fewer layers, the attention over the LSTM's earlier outputs has no gradient.
    backbone = create_small_backbone(layers=4)
    rows, thinker = make_stage_rows(backbone, FIRST_EXAMPLES, stage, method="icot_kd")
    model, params = Transformer(backbone.architecture), create_initial_params(backbone, thinker)
    loss, _, grads, *_ = compute_gradient(model, params, rows, thinker)
    assert set(grads) == trained_names
    assert all(any(x.any() for x in jax.tree.leaves(subtree)) for subtree in grads.values())
    assert all(
        any(x.any() for x in jax.tree.leaves(subtree)) for subtree in grads["predictor"].values()
    )
    reversed_step_rows = [row._replace(views={"steps": row.views["steps"][::-1]}) for row in rows]
    assert (compute_gradient(model, params, reversed_step_rows, thinker)[0] == loss) == (stage == 3)

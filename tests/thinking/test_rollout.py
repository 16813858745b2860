import functools

import jax
import numpy as np
import pytest
from helpers import LLAMA, ReferenceModel, create_small_backbone, make_random_row
from hypothesis import given
from hypothesis import strategies as st

from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.rollout import read_text, think
from coconut_jax.thinking.thinker import (
    COCONUT,
    Lesson,
    Thinker,
    Totals,
    compute_token_losses,
    text_loss,
)
from coconut_jax.tokens.batching import EMPTY_ROW, Shape, Sizes, make_batch

PADDED_SHAPE = Shape(question=12, thoughts=4, text=9, packed=33, scored=24)
SIZES = st.tuples(st.integers(1, 12), st.integers(0, 4), st.integers(1, 8), st.booleans())


@functools.partial(jax.jit, static_argnums=0)
def compute_flat_losses(architecture, params, batch):
    model = Transformer(architecture).with_params(params)
    return compute_token_losses(model, think(model, batch.prompt), batch)[0]


def compute_row_losses(backbone, rows, shape):
    flat_losses = np.asarray(
        compute_flat_losses(backbone.architecture, backbone.params, make_batch(rows, shape))
    )
    *row_losses, padding_losses = np.split(
        flat_losses, np.cumsum([len(row.target) for row in rows])
    )
    assert not padding_losses.any()
    return row_losses


@given(sizes=st.lists(SIZES, min_size=3, max_size=3))
def test_batched_cached_losses_match_the_reference_for_any_mix_of_row_lengths(backbone, sizes):
    rows = [make_random_row(np.random.default_rng(i), *size) for i, size in enumerate(sizes)]
    for row, actual in zip(rows, compute_row_losses(backbone, rows, PADDED_SHAPE), strict=True):
        np.testing.assert_allclose(actual, ReferenceModel(backbone).losses(row), atol=1e-4)


@pytest.mark.parametrize("thoughts", [0, 3])
def test_padding_does_not_change_the_losses(backbone, thoughts):
    rows = [make_random_row(np.random.default_rng(0), 5, thoughts, 4)]
    longer_than_context = Shape(question=60, thoughts=7, text=55, packed=70, scored=9)
    unpadded, padded = (
        compute_row_losses(backbone, rows, shape)
        for shape in (Sizes.from_rows(rows).compute_shape(1), longer_than_context)
    )
    np.testing.assert_allclose(unpadded, padded, atol=1e-5)


def test_gpt2_variants_match_the_reference_model():
    backbone = create_small_backbone(
        activation="relu", tied_head=False, scale_by_layer=True, layer_order=(1, 0, 1)
    )
    row = make_random_row(np.random.default_rng(0), 6, 2, 5)
    (actual,) = compute_row_losses(backbone, [row], PADDED_SHAPE)
    np.testing.assert_allclose(actual, ReferenceModel(backbone).losses(row), atol=1e-4)


def test_each_position_attends_to_all_earlier_positions_and_no_later_one(backbone):
    """Every input includes a position embedding, whose Jacobian shows the attended positions."""
    row = make_random_row(np.random.default_rng(0), question=4, thoughts=3, target=3)
    batch = make_batch([row], PADDED_SHAPE)

    def compute_outputs(position_embeddings):  # At <bot> and later positions.
        params = backbone.params | {"wpe": {"embedding": position_embeddings}}
        model = Transformer(backbone.architecture).with_params(params)
        rollout = think(model, batch.prompt)
        hidden, _ = read_text(model, rollout, batch.text)
        return jax.numpy.concatenate([rollout.thoughts[0, :3, 0], hidden[0, :5, 0]])

    jacobian = jax.jit(jax.jacrev(compute_outputs))(backbone.params["wpe"]["embedding"])
    is_attended = np.abs(jacobian).sum(-1) > 0
    np.testing.assert_array_equal(
        is_attended, np.tri(8, backbone.architecture.context, 3, dtype=bool)
    )


@pytest.mark.parametrize("changes", [{}, LLAMA | {"convolution_width": 3}], ids=["gpt2", "llama"])
def test_one_pass_over_rows_without_thoughts_equals_two_passes_with_dropout_on(changes):
    architecture, params, _ = create_small_backbone(**changes)
    rng, sizes = np.random.default_rng(0), [(7, 0, 2, True), (1, 0, 6, False), (4, 0, 4, True)]
    rows = [*(make_random_row(rng, *size) for size in sizes), EMPTY_ROW]
    batch = make_batch(rows, Sizes.from_rows(rows).compute_shape(2), shards=2)

    @functools.partial(jax.jit, static_argnums=0)
    @functools.partial(jax.value_and_grad, argnums=1)
    def compute_loss(is_joined, params):
        inputs, seeds = batch if is_joined else batch._replace(joined=None), np.uint32([1, 2, 3, 4])
        totals = Totals.from_batches(inputs)
        lesson = Lesson(COCONUT, Transformer(architecture), params, inputs, seeds, totals)
        loss = text_loss(lesson)["text"].value
        assert ("rollout" not in vars(lesson)) == is_joined
        return loss

    results = compute_loss(True, params), compute_loss(False, params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *results)


def test_a_thinker_that_overrides_think_is_never_bypassed():
    class Custom(Thinker):
        def think(self, *arguments):
            return super().think(*arguments)

    assert COCONUT.is_plain_without_thoughts
    assert not Custom().is_plain_without_thoughts

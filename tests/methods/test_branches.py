"""All stages in one pass: each branch has the loss of its stage when that runs alone."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    LLAMA,
    ReferenceModel,
    compute_losses,
    create_small_backbone,
    make_stage_rows,
)

from coconut_jax import CoconutError
from coconut_jax.methods import (
    Layout,
    Lesson,
    Proofs,
    Term,
    Thinker,
    Totals,
    coconut_stages,
    text_loss,
)
from coconut_jax.model.ops import kernels
from coconut_jax.model.ops.layer_ops import Backend
from coconut_jax.model.transformer import Transformer
from coconut_jax.tokens.batching import Sizes, make_batch
from coconut_jax.tokens.layout import Encoded, encode_examples
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.train_step import compute_gradient

pytestmark = pytest.mark.usefixtures("mesh")
BATCH = EXAMPLES["train"][:5]


def make_first_step_rows(backbone, stage, **settings):
    """Returns the rows of a stage that is trained alone, each cut after its first step."""
    rows, _ = make_stage_rows(backbone, BATCH, stage, **settings)
    return [
        row._replace(target=row.target[: len(example.steps[stage])])
        if example.steps[stage:]
        else row
        for row, example in zip(rows, encode_examples(backbone.tokenizer, BATCH), strict=True)
    ]


@pytest.mark.parametrize(
    "settings", [{"thoughts_per_step": 2}, {"method": "coconut_pause_as_thought"}], ids=str
)
def test_each_branch_has_the_loss_of_its_stage_under_the_reference_model(backbone, settings):
    settings |= {"max_stage": 2}
    rows, thinker = make_stage_rows(backbone, BATCH, 0, all_stages=True, **settings)
    gradient = compute_losses(backbone, rows, thinker)
    reference = ReferenceModel(backbone)
    pauses = None if thinker.feeds_back else [reference.table[backbone.tokenizer.latent]] * 2
    losses = [
        np.concatenate(
            [
                reference.losses(row, pauses)
                for row in make_first_step_rows(backbone, stage, **settings)
            ]
        )
        for stage in range(3)
    ]
    expected = {f"stage_{stage}_loss": losses[stage].mean() for stage in range(3)}
    assert gradient.metrics == pytest.approx(expected, abs=1e-5)
    assert gradient.loss == pytest.approx(np.concatenate(losses).mean(), abs=1e-5)


def test_a_branch_continues_the_convolutions_of_its_own_thoughts():
    backbone = create_small_backbone(convolution_width=4, layers=1, **LLAMA)
    rows, thinker = make_stage_rows(backbone, BATCH, 0, all_stages=True, max_stage=2)
    alone = compute_losses(backbone, make_first_step_rows(backbone, 1, max_stage=2))
    branch_loss = compute_losses(backbone, rows, thinker).metrics["stage_1_loss"]
    assert branch_loss == pytest.approx(float(alone.loss), abs=1e-5)


def test_fused_attention_gives_the_gradient_of_plain_attention(mocked_cudnn):
    backbone = create_small_backbone(convolution_width=4, layers=1, **LLAMA)
    rows, thinker = make_stage_rows(backbone, BATCH, 0, all_stages=True, max_stage=2)
    fused = Backend(kernels.attend_with_cudnn, kernels.attend_masked_with_cudnn)
    actual, expected = (
        compute_gradient(
            Transformer(backbone.architecture, backend=backend), backbone.params, rows, thinker
        )
        for backend in (fused, Backend())
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [(0, 0), (1, 1), (5, 2)]),
        ({"thoughts_per_step": 0}, [(5, 0)]),
        ({"chain_thoughts": 3}, [(0, 0), (5, 3)]),
    ],
)
def test_of_two_stages_with_the_same_thoughts_only_the_later_is_a_branch(changes, expected):
    settings = resolve_settings("paper", all_stages=True, max_stage=2, **changes)
    curriculum = Curriculum(settings, Proofs(5))
    assert len(curriculum.stages) == 1
    branches = curriculum.get_layout(0, 5).branches
    assert [(branch.dropped, branch.thoughts) for branch in branches] == expected


@dataclasses.dataclass(frozen=True)
class SeparatorLayout(Layout):
    separator: int = 0

    def arrange(self, tokenizer, example):
        return super().arrange(tokenizer, example)._replace(suffix=[self.separator] * 3)


def create_merged_stage():
    def create_layout(settings, level, steps):
        return SeparatorLayout(level, level, separator=5)

    settings = resolve_settings("paper", all_stages=True, max_stage=1)
    (stage,) = coconut_stages(settings, 1, layout=create_layout)
    return stage


def test_a_layout_subclass_keeps_its_overrides_and_each_branch_counts_toward_the_context(backbone):
    layout = create_merged_stage().layout(0, 1)
    row = layout.build_row(backbone.tokenizer, Encoded([1], [[2] * 9], [3]))
    assert row.suffix == [5, 5, 5]
    assert max(layout.sequences(row), key=len) == [1, 5, 5, 5, *[2] * 9]
    assert layout.thought_counts == {0, 1, 2}
    assert not layout.without_views().build_row(backbone.tokenizer, Encoded([1], [], [3])).views


def trace_metric_names(backbone, loss):
    """Returns the metrics of a merged stage whose thinker is replaced by one with `loss`."""
    stage = dataclasses.replace(create_merged_stage(), thinker=Thinker(loss=loss))
    rows = [stage.layout(0, 1).build_row(backbone.tokenizer, Encoded([1], [[2]], [3]))]
    batch = make_batch(rows, Sizes.from_rows(rows).compute_shape(1))
    model, totals = Transformer(backbone.architecture), Totals.from_batches(batch)

    def compute_terms(params, batch):
        return stage.thinker.loss(Lesson(stage.thinker, model, params, batch, None, totals))

    return jax.eval_shape(compute_terms, backbone.params, batch).keys() - {"text"}


def test_text_loss_scores_the_branches_in_a_custom_loss_that_copies_its_lesson(backbone):
    names = trace_metric_names(backbone, lambda x: text_loss(dataclasses.replace(x, step=2)))
    assert names == {"stage_0_loss", "stage_1_loss", "stage_2_loss"}


def test_a_loss_without_text_loss_is_refused_whatever_its_names(backbone):
    with pytest.raises(CoconutError, match="does not include text_loss"):
        trace_metric_names(backbone, lambda lesson: {"stage_0_loss": Term(0.0)})


def test_backwards_is_refused():
    with pytest.raises(CoconutError, match="--backwards"):
        resolve_settings("paper", all_stages=True, backwards=True)


@pytest.mark.slow
def test_the_answers_weight_grows_over_its_warmup(backbone):
    """The last branch holds only answers, and the examples with two steps have no other."""
    examples = [example for example in EXAMPLES["train"] if len(example.steps) == 2][:2]
    rows, thinker = make_stage_rows(
        backbone, examples, 0, all_stages=True, max_stage=2, answer_warmup=4
    )
    gradient = compute_losses(backbone, rows, thinker)
    counts = np.array([sum(len(row.views[f"branch target {k}"]) for row in rows) for k in range(3)])
    sums = counts * [float(gradient.metrics[f"stage_{k}_loss"]) for k in range(3)]
    assert float(gradient.loss) == pytest.approx(sums @ [1, 1, 1 / 4] / counts.sum())

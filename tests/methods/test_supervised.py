"""Supervised thoughts: the label of each thought, and the loss on those labels."""

import numpy as np
import pytest
from helpers import (
    EXAMPLES,
    ReferenceModel,
    compute_losses,
    create_small_backbone,
    make_stage_rows,
)

from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.methods.settings import Settings
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.run.flags import require_steps
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tokens.words import find_last_word
from coconut_jax.training.presets import PAPER

LAST_WORDS = {
    "Every lempus is a scrompus.": "scrompus",
    "wumpus.": "wumpus",
    "<<12*4=48>>": "48",
    "So 7 - 1,200.5 = -1,193.5.": "-1,193.5",
    "9-4": "4",
    "It is a café!": "café",
    "?!": "?!",
}


def assert_finds_last_words(tokenizer):
    for step, ids in zip(LAST_WORDS, tokenizer.encode([f"{s}\n" for s in LAST_WORDS]), strict=True):
        assert (
            tokenizer.decode(ids[find_last_word(tokenizer, tuple(ids))]).strip() == LAST_WORDS[step]
        )


@pytest.mark.parametrize("vocabulary_texts", [LAST_WORDS, []], ids=["word tokens", "byte tokens"])
def test_label_is_the_last_word_or_number_of_a_step(vocabulary_texts):
    assert_finds_last_words(Tokenizer.from_words(vocabulary_texts))


@pytest.mark.slow
def test_last_word_is_found_with_the_gpt2_tokenizer():
    assert_finds_last_words(load_backbone(PAPER.model, weights=False).tokenizer)


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({"max_stage": 4}, ["b", "1", "1", "1"]),
        ({"max_stage": 2, "thoughts_per_step": 2}, ["b", "b", "1", "2"]),
        ({"chain_thoughts": 1}, ["b"]),
    ],
)
def test_thoughts_are_labeled_in_step_order_and_extra_thoughts_repeat_the_last_step(
    settings, labels
):
    steps = ("a is a b.", "b + 3 = 12")
    backbone = create_small_backbone(steps)
    (row,), _ = make_stage_rows(
        backbone, [Example("?", steps, "12")], 0, method="coconut_supervised", **settings
    )
    assert [backbone.tokenizer.decode([token]) for token in row.views["labels"]] == labels
    assert row.thoughts == len(labels)


@pytest.mark.parametrize("method", ["coconut_supervised", "pause_supervised"])
def test_loss_is_the_text_loss_plus_the_cross_entropy_of_the_thought_labels(mesh, backbone, method):
    rows, thinker = make_stage_rows(backbone, EXAMPLES["train"][:6], 0, method=method, max_stage=3)
    reference, label_losses = ReferenceModel(backbone), []
    fixed_thoughts = (
        [reference.table[backbone.tokenizer.latent]] * 3 if method == "pause_supervised" else None
    )
    for row in rows:
        hidden = reference.hidden(reference.inputs(row, fixed_thoughts))[len(row.prompt) - 1 :]
        for logits, label in zip(
            hidden @ reference.head.T, row.views.get("labels", ()), strict=False
        ):
            label_losses.append(np.log(np.exp(logits).sum()) - logits[label])
    assert len(label_losses) == 4 * 3  # Two of the examples have no steps.
    text_loss = np.concatenate([reference.losses(row, fixed_thoughts) for row in rows]).mean()
    loss, terms, *_ = compute_losses(backbone, rows, thinker)
    expected = text_loss + np.mean(label_losses), text_loss, np.mean(label_losses)
    assert (loss, terms["text"], terms["thoughts"]) == pytest.approx(expected, abs=1e-5)


def test_data_without_steps_are_rejected():
    with pytest.raises(CoconutError, match="learns from reasoning steps"):
        require_steps(Settings(method="coconut_supervised"), [Example("?", (), "!")])

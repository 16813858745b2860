"""Compares the losses of LOTUS and CoLaR with a PyTorch reference, and tests CoLaR's halting."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import traverse_util
from helpers import make_stage_rows
from torch_reference import (
    BACKBONE,
    ENCODED_EXAMPLES,
    MODEL,
    NUMERIC_EXAMPLES,
    TOKENIZER,
    TorchReference,
    assert_close,
    assert_terms_and_backpropagate,
    functional,
    sample_params,
    torch,
)

from coconut_jax.inference.batches import map_rows
from coconut_jax.inference.decode import StopCriteria, decode
from coconut_jax.methods import colar
from coconut_jax.thinking.context import ThoughtContext
from coconut_jax.tokens.batching import View
from coconut_jax.tokens.layout import concatenate_tokens
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.train_step import compute_gradient

pytestmark = pytest.mark.usefixtures("mesh")
COLAR = {"method": "colar", "cot_epochs": 0, "head_width": 8}


def test_lotus_loss_terms_and_gradients_match_pytorch(tmp_path):
    block_size, stage = 3, 2
    rows, thinker = make_stage_rows(
        BACKBONE, NUMERIC_EXAMPLES, stage, method="lotus", thoughts_per_block=block_size
    )
    reference, text_losses, label_losses = TorchReference(BACKBONE.params, tmp_path), [], []
    for question, steps, answer in ENCODED_EXAMPLES:
        prompt = reference.embed([*question, TOKENIZER.start])
        thoughts = pauses = torch.stack(reference.embed([TOKENIZER.latent] * stage * block_size))
        for _ in range(stage):
            thoughts = pauses + reference.compute_states([*prompt, *thoughts])[-1, len(prompt) :]
        target = concatenate_tokens(steps[stage:]) + answer
        text = reference.embed([TOKENIZER.end, *target])
        states = reference.compute_states([*prompt, *thoughts, *text])
        text_losses.append(reference.compute_losses(states, target))
        for block, step in enumerate(steps[:stage]):
            labels = step[:block_size]
            end = len(prompt) + block * block_size + len(labels)
            label_losses.append(reference.compute_losses(states[:, :end], labels))
    actual = compute_gradient(MODEL, BACKBONE.params, rows, thinker)
    expected = {"text": torch.cat(text_losses).mean(), "labels": torch.cat(label_losses).mean()}
    assert_terms_and_backpropagate(actual, expected, {"labels": 0.05})
    reference.assert_gradients_match(actual.grads)
    replaced_count = sum(len(step) for e in ENCODED_EXAMPLES for step in e.steps[:stage])
    unlabelled_share = 1 - len(torch.cat(label_losses)) / replaced_count
    assert actual.metrics["unlabelled_share"] == pytest.approx(unlabelled_share) != 0


def sample_colar_params(thinker):
    return sample_params(thinker) | {"embedding_std": np.float32([0.3])}


def test_colars_paper_recipe_has_the_authors_dropout_and_compression():
    settings = resolve_settings("paper", method="colar")
    assert (settings.lora_dropout, settings.options["compression"]) == (0, 5)
    assert resolve_settings("paper", method="colar", max_compression=3).options["compression"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"thought_loss": "nll"},
        pytest.param({"thought_loss": "nll", "nll_beta": 0}, marks=pytest.mark.release),
    ],
    ids=["mse", "beta_nll", "nll"],
)
def test_colar_loss_terms_and_gradients_match_pytorch(tmp_path, options):
    rows, thinker = make_stage_rows(
        BACKBONE, NUMERIC_EXAMPLES, 0, **COLAR, compression=3, **options
    )
    params, reference = sample_colar_params(thinker), TorchReference(BACKBONE.params, tmp_path)
    flat_params = traverse_util.flatten_dict(params["gaussian_head"], sep=".")
    head = {name: torch.tensor(x, requires_grad=True) for name, x in flat_params.items()}

    def apply_dense(x, name):
        return x @ head[f"{name}.kernel"] + head[f"{name}.bias"]

    token_losses, thought_losses = [], []
    for question, steps, answer in ENCODED_EXAMPLES:
        tokens = concatenate_tokens(steps)
        groups = [tokens[start : start + 3] for start in range(0, len(tokens), 3)]
        thoughts = [sum(reference.embed(group)) / len(group) ** 0.5 for group in groups]
        prompt = reference.embed([*question, *TOKENIZER.encode(["3\n"])[0], TOKENIZER.start])
        text = reference.embed([TOKENIZER.end, *answer])
        states = reference.compute_states(prompt + thoughts + text)
        labels = [*(group[0] for group in groups), TOKENIZER.end, *answer]
        token_losses.append(reference.compute_losses(states, labels))
        hidden = states[-1, len(prompt) - 1 : len(prompt) + len(thoughts)]
        inner = apply_dense(functional.gelu(apply_dense(hidden, "first")), "second")
        inner = functional.layer_norm(inner, [8], head["norm.scale"], head["norm.bias"])
        mean, std = apply_dense(inner, "mean"), apply_dense(inner, "log_std").exp()
        targets = torch.stack([*thoughts, text[0]]).detach() / 0.3
        nll = -torch.distributions.Normal(mean, std).log_prob(targets)
        nll = nll if "nll_beta" in options else 2 * std.detach() ** 2 * nll
        thought_losses.append(
            (nll if "thought_loss" in options else (mean - targets) ** 2).mean(-1)
        )
    actual = compute_gradient(MODEL, params, rows, thinker)
    expected = {
        "text": torch.cat(token_losses).mean(),
        "thoughts": torch.cat(thought_losses).mean(),
    }
    assert_terms_and_backpropagate(actual, expected)
    reference.assert_gradients_match(actual.grads)
    assert_close(actual.grads["gaussian_head"]["first"]["kernel"], head["first.kernel"].grad)


def test_colar_draws_each_label_uniformly_from_the_tokens_of_its_thought():
    row_count, model = 600, MODEL.with_params(BACKBONE.params)
    steps = View(np.tile(np.arange(10, 16), (row_count, 1)), np.full(row_count, 5), None)
    seeds = np.arange(row_count, dtype=np.uint32)
    _, labels, mask = colar._compress_steps(model, steps, np.full((row_count, 1), 3), seeds)
    tokens, counts = np.unique(labels[mask], return_counts=True)
    assert tokens.tolist() == [10, 11, 12, 13, 14]
    assert counts / row_count == pytest.approx([1 / 3] * 3 + [1 / 2] * 2, abs=0.06)


def test_decoding_runs_no_thought_after_every_row_has_halted(monkeypatch):
    rows, thinker = make_stage_rows(BACKBONE, NUMERIC_EXAMPLES, 0, **COLAR)
    rows, executed_indices = [row._replace(thoughts=20, target=[]) for row in rows], []
    run_position = ThoughtContext.run_position

    def record_position(self, x, index, cache):
        jax.debug.callback(lambda index: executed_indices.append(int(index)), index)
        return run_position(self, x, index, cache)

    class HaltsByRow(colar.GaussianThinker):
        def should_halt(self, hidden, slot):
            return slot.number == np.array([1, 3, 2])

    monkeypatch.setattr(ThoughtContext, "run_position", record_position)
    halting = HaltsByRow(**dataclasses.asdict(thinker) | {"loss": thinker.loss})
    params = sample_colar_params(thinker)
    decoded, _ = map_rows(decode, MODEL, halting, StopCriteria((), 2), params, rows)
    assert (decoded.thoughts.tolist(), sorted(executed_indices)) == ([1, 3, 2], [0, 1, 2, 3])

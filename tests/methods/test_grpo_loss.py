"""Tests GRPO's sampler, replay and gradient. test_grpo.py has whole runs."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import LLAMA, create_small_backbone
from torch_reference import (
    BACKBONE,
    ENCODED_EXAMPLES,
    MODEL,
    NUMERIC_EXAMPLES,
    TOKENIZER,
    TorchReference,
    assert_terms_and_backpropagate,
    functional,
    torch,
)

from coconut_jax.inference.scoring import DEFAULT_SCORER
from coconut_jax.methods import grpo
from coconut_jax.methods.settings import PolicySource
from coconut_jax.model.dropout import draw_normal, fold_in
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.exploration import EXPLORATION_STREAM, REFERENCE
from coconut_jax.tokens.batching import Partition
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.loss import compute_loss_and_grad
from coconut_jax.training.memory import MemoryPlan
from coconut_jax.training.policy_step import PolicyTask
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.rollout_sampling import compute_advantages, find_mixed_groups
from coconut_jax.training.stage_compiler import StageCompiler

pytestmark = pytest.mark.usefixtures("mesh")
GROUP_SIZE, THOUGHT_COUNT = 2, 2
POLICY_FLAGS = {
    "coconut": {"chain_thoughts": THOUGHT_COUNT},
    "colar": {"head_width": 8, "max_thoughts": 3},
}
ADVANTAGES = np.array([1.0, -1.0, -0.5, 0.5, 2.0, -2.0])


def sample_batch(backbone=BACKBONE, method="coconut", **options):
    """Returns a thinker, its parameters, its samples, and their batch in two micro-batches."""
    source = PolicySource(resolve_settings("paper", method=method, **POLICY_FLAGS[method]), 1, 4, 9)
    settings = resolve_settings(
        "paper", method="grpo", group_size=GROUP_SIZE, kept_share=1, **options
    )
    loader = EpochLoader.create(
        Corpus.from_encoded(TOKENIZER, ENCODED_EXAMPLES),
        dataclasses.replace(settings, policy=source),
    )
    task = PolicyTask(NUMERIC_EXAMPLES, DEFAULT_SCORER, max_new_tokens=3)
    compiler = StageCompiler(loader, backbone.architecture, policy_task=task)
    step = compiler.get_train_step(0, MemoryPlan(Partition.from_max_rows(6, 4), remat=False))
    thinker = loader.curriculum.stages[0].thinker
    params = thinker.initial_params(backbone.architecture, backbone.params, jax.random.key(0))
    params |= thinker.compute_derived_params(backbone.architecture, params, True)
    rows, samples = step.sample_groups(params, np.arange(3), update=0)
    return thinker, params, samples, step.make_update_batch(rows, samples, ADVANTAGES)


def replay(architecture, thinker, params, batches):
    function = functools.partial(grpo.replay_rollouts, Transformer(architecture), thinker, params)
    return jax.jit(lambda batches: jax.lax.map(function, batches))(batches)


@pytest.mark.parametrize(
    ("exploration", "changes", "method"),
    [
        ("svp", LLAMA | {"convolution_width": 2}, "coconut"),
        ("dropout", {}, "coconut"),
        pytest.param("noise", {}, "coconut", marks=pytest.mark.release),
        ("text", {}, "colar"),
    ],
)
def test_the_replayed_log_probabilities_equal_the_samplers(exploration, changes, method):
    backbone = create_small_backbone(layers=1, **changes)
    thinker, params, samples, batches = sample_batch(backbone, method, exploration=exploration)

    def replay_by_row(batches):
        log_probs = replay(backbone.architecture, thinker, params, batches)
        return np.concatenate(log_probs.text)[batches.row_index.ravel().argsort()[:6], 1:]

    np.testing.assert_allclose(replay_by_row(batches), samples.log_probs, atol=1e-4)
    changed = jax.tree.map(lambda x: x if x.dtype == bool else 2 * x, batches.experience)
    other_log_probs = replay_by_row(batches._replace(experience=changed))
    assert np.abs(other_log_probs - samples.log_probs).max() > 1e-2


def compute_reference_log_probs(reference, question, tokens, value_offsets):
    """`value_offsets` are added to the value matrices up to the input of the last thought."""
    inputs = reference.embed([*question, TOKENIZER.start])
    is_perturbed = torch.arange(48)[:, None] < len(question) + THOUGHT_COUNT
    hooks = [
        layer.attn.c_attn.register_forward_hook(
            lambda _, x, y, offset=offset: (
                y + functional.pad(x[0] @ offset, (32, 0)) * is_perturbed[: y.shape[1]]
            )
        )
        for layer, offset in zip(reference.model.transformer.h, value_offsets, strict=True)
    ]
    for _ in range(THOUGHT_COUNT):
        inputs.append(reference.compute_states(inputs)[-1, -1])
    states = reference.compute_states(inputs + reference.embed([TOKENIZER.end, *tokens]))
    for hook in hooks:
        hook.remove()
    return -reference.compute_losses(states, tokens)


def test_the_svp_gradient_matches_pytorch_with_clipped_ratios_and_a_kl_term(tmp_path):
    thinker, params, samples, batches = sample_batch(trained_weights="all", kl_weight=0.5)
    rng = np.random.default_rng(2)
    moved = jax.tree.map(lambda x: np.float32(x + 0.03 * rng.normal(size=x.shape)), BACKBONE.params)
    old = replay(BACKBONE.architecture, thinker, params | params[REFERENCE], batches)
    batches = batches._replace(experience=batches.experience._replace(old=old, reference=old))
    compute = jax.jit(compute_loss_and_grad, static_argnames=("model", "thinker"))
    zeros = jax.tree.map(np.zeros_like, old)
    first_batches = batches._replace(experience=batches.experience._replace(old=zeros))
    first = compute(MODEL, params, first_batches, thinker=thinker, step=1)
    np.testing.assert_allclose(first.outputs[grpo.OLD_LOG_PROBS].text, old.text, atol=1e-5)
    actual = compute(MODEL, params | moved, batches, thinker=thinker, step=2)
    # At first every ratio is 1, so the objective is the sum of the tokens' advantages.
    first_objective = (ADVANTAGES * (samples.tokens >= 0).sum(1)).mean()
    assert first.terms == pytest.approx({"policy": -first_objective, "kl": 0}, abs=1e-5)
    assert first.metrics["clipped_share"] == 0 < actual.metrics["clipped_share"] < 1

    initial, current = (TorchReference(p, tmp_path / str(id(p))) for p in (BACKBONE.params, moved))
    noise = np.asarray(draw_normal(fold_in(samples.seeds, EXPLORATION_STREAM), 2, 16))
    objectives, kl_terms = [], []
    for index, advantage in enumerate(ADVANTAGES):
        offsets = []
        for layer in range(2):
            u, s, vt = np.linalg.svd(BACKBONE.params[f"h_{layer}"]["attn_c_attn"]["kernel"][:, 32:])
            offsets.append(torch.tensor(u * s * 0.6 * noise[index, layer] @ vt))
        question, tokens = ENCODED_EXAMPLES[index // GROUP_SIZE].question, samples.tokens[index]
        old_log_probs, log_probs = (
            compute_reference_log_probs(model, question, tokens[tokens >= 0].tolist(), offsets)
            for model in (initial, current)
        )
        ratios = (log_probs - old_log_probs.detach()).exp()
        objectives.append(torch.min(ratios * advantage, ratios.clamp(0.8, 1.2) * advantage).sum())
        kl_terms.append(1 / ratios + ratios.log() - 1)
    expected = {"policy": -torch.stack(objectives).mean(), "kl": torch.cat(kl_terms).mean()}
    assert_terms_and_backpropagate(actual, expected, {"kl": 0.5})
    current.assert_gradients_match(actual.grads)


def test_advantages_are_relative_to_the_group_and_equal_groups_are_dropped():
    rewards = np.array([[0.1, 0.1, 0.1], [0, 0, 3], [0, 0, 0]])
    assert find_mixed_groups(rewards).tolist() == [1]
    assert compute_advantages(rewards, normalize=False)[1].tolist() == [-1, -1, 2]
    normalized = compute_advantages(rewards, normalize=True)[1]
    assert normalized == pytest.approx(np.array([-1, -1, 2]) / 3**0.5)

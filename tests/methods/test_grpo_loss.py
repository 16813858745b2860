"""Tests GRPO's sampler, replay and gradient. test_grpo.py has whole runs."""

import dataclasses
import functools

import jax
import numpy as np
import optax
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
from coconut_jax.methods import grpo, register_reward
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
from coconut_jax.training.rollout_sampling import (
    Samples,
    compute_advantages,
    compute_kl_weights,
    is_mixed_group,
)
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.train_step import TrainState

pytestmark = pytest.mark.usefixtures("mesh")
GROUP_SIZE, THOUGHT_COUNT = 2, 2
POLICY_FLAGS = {
    "coconut": {"chain_thoughts": THOUGHT_COUNT},
    "colar": {"head_width": 8, "max_thoughts": 3},
}
ADVANTAGES = np.array([1.0, -1.0, -0.5, 0.5, 2.0, -2.0])


def create_policy_source(method):
    return PolicySource(resolve_settings("paper", method=method, **POLICY_FLAGS[method]), 1, 4, 9)


def create_step(backbone=BACKBONE, method="coconut", **options):
    """Returns a `PolicyStep` with micro-batches of at most 4 rows."""
    source = create_policy_source(method)
    options = {"kept_share": 1, "group_size": GROUP_SIZE} | options
    settings = resolve_settings("paper", method="grpo", **options)
    loader = EpochLoader.create(
        Corpus.from_encoded(TOKENIZER, ENCODED_EXAMPLES),
        dataclasses.replace(settings, policy=source),
    )
    task = PolicyTask(NUMERIC_EXAMPLES, DEFAULT_SCORER, max_new_tokens=3)
    compiler = StageCompiler(loader, backbone.architecture, policy_task=task)
    partition = Partition.from_max_rows(settings.options["minibatch_size"] or 6, 4)
    return compiler.get_train_step(0, MemoryPlan(partition, remat=False))


def create_params(thinker, backbone):
    params = thinker.initial_params(backbone.architecture, backbone.params, jax.random.key(0))
    derived = thinker.compute_derived_params(backbone.architecture, params, thinker.has_reference)
    return params | derived


def sample_batch(backbone=BACKBONE, method="coconut", **options):
    """Returns a thinker, its parameters, its samples, and their batch in two micro-batches."""
    step = create_step(backbone, method, **options)
    thinker, params = step._thinker, create_params(step._thinker, backbone)
    rows, samples = step.sample_groups(params, np.arange(3), update=0)
    return thinker, params, samples, step.make_update_batch(rows, samples, ADVANTAGES, np.arange(6))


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
    groups = [torch.cat(kl_terms[i : i + GROUP_SIZE]) for i in range(0, 6, GROUP_SIZE)]
    kl = torch.stack([group.mean() for group in groups]).mean()
    expected = {"policy": -torch.stack(objectives).mean(), "kl": kl}
    assert_terms_and_backpropagate(actual, expected, {"kl": 0.5})
    current.assert_gradients_match(actual.grads)


def test_advantages_are_relative_to_the_group_and_equal_groups_are_dropped():
    rewards = np.array([[0.1, 0.1, 0.1], [0, 0, 3], [0, 0, 0]])
    assert is_mixed_group(rewards).tolist() == [False, True, False]
    assert compute_advantages(rewards, normalize=False)[1].tolist() == [-1, -1, 2]
    normalized = compute_advantages(rewards, normalize=True)[1]
    assert normalized == pytest.approx(np.array([-1, -1, 2]) / 3**0.5)


@pytest.mark.parametrize(
    ("rewards", "is_mixed"),
    [
        ([0.1 + 0.2, 0.3], False),
        ([0.1 + 0.2 - 0.3, 0], False),
        ([-1e9 * (0.1 + 0.2), -3e8], False),
        (np.float32([0.1, 0.3]) * np.float32([9, 3]) + np.float32([1e-7, 0]), False),
        ([1e-9, 0], True),
        ([1e9 + 1, 1e9], True),
    ],
)
def test_rewards_that_differ_only_by_rounding_are_equal(rewards, is_mixed):
    rewards = np.array([rewards])
    assert np.ptp(rewards) > 0
    assert is_mixed_group(rewards).item() == is_mixed
    assert compute_advantages(rewards, normalize=True).any() == is_mixed


def test_each_group_has_the_same_weight_in_the_kl_term():
    weights = compute_kl_weights(np.array([0, 0, 5, 5]), np.array([1, 1, 3, 5]))
    assert weights == pytest.approx([1 / 4, 1 / 4, 1 / 16, 1 / 16])


@pytest.fixture
def colar_step():
    defaults = grpo.choose_defaults(create_policy_source("colar"), "paper")
    return create_step(method="colar", **defaults)


def test_new_tokens_counts_the_thoughts(colar_step, monkeypatch):
    samples = Samples(None, np.tile([5, 6, -1], (16, 1)), None, np.repeat([1, 4], 8), None)
    monkeypatch.setattr(colar_step, "sample_groups", lambda *_: ([], samples))
    _, metrics = colar_step(TrainState({}, None), np.arange(2), update=1, learning_rate=0)
    assert metrics.method_metrics["new_tokens"] == 2 + 2.5


def test_a_colar_policy_keeps_every_group_and_trains_on_shuffled_minibatches_of_8(colar_step):
    minibatches = colar_step.select_minibatches(np.arange(3) == 1, np.random.default_rng(0))
    order = np.concatenate(minibatches).tolist()
    assert list(map(len, minibatches)) == [8, 8, 8]
    assert order != sorted(order) == list(range(24))


@pytest.mark.release
def test_a_later_minibatch_is_compared_with_the_sampling_weights():
    register_reward("byte_sum")(lambda example, text: sum(text.encode()) % 7)
    backbone = create_small_backbone(layers=1)
    options = {"exploration": "text", "kl_weight": 0, "updates_per_batch": 1, "clip_range": 0.001}
    step = create_step(
        backbone, **options, minibatch_size=4, drop_equal_groups=False, reward="byte_sum"
    )
    state = step.initialize_state(create_params(step._thinker, backbone))
    state, metrics = step(state, np.arange(3), 1, learning_rate=0.1)
    assert optax.tree.get_all_with_path(state.optimizer, "count")[0][1] == 2
    # No ratio of the first minibatch is clipped, and every ratio of the second is.
    assert metrics.method_metrics["clipped_share"] == 0.5

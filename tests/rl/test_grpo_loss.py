"""Tests GRPO's sampler, replay and gradient. test_grpo.py has whole runs."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from helpers import LLAMA, create_small_backbone
from torch_reference import (
    BACKBONE,
    ENCODED_EXAMPLES,
    NUMERIC_EXAMPLES,
    TOKENIZER,
    TorchReference,
    assert_terms_and_backpropagate,
    functional,
    torch,
)

from coconut_jax import CoconutError
from coconut_jax.inference.scoring import DEFAULT_SCORER
from coconut_jax.methods import register_reward
from coconut_jax.methods.functions import REGISTERED_FUNCTIONS
from coconut_jax.methods.settings import SourceRun
from coconut_jax.model.dropout import draw_normal, fold_in
from coconut_jax.rl import grpo
from coconut_jax.rl.exploration import EXPLORATION_STREAM, REFERENCE
from coconut_jax.rl.loss import LogProbs, PolicyLoss
from coconut_jax.rl.sampling import Samples
from coconut_jax.rl.step import compute_kl_weights
from coconut_jax.tokens.batching import Partition
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import Row
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.memory import MemoryPlan
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.train_step import TrainState
from coconut_jax.training.update_rule import Task

pytestmark = pytest.mark.usefixtures("mesh")
GROUP_SIZE, THOUGHT_COUNT = 2, 2
POLICY_FLAGS = {
    "coconut": {"chain_thoughts": THOUGHT_COUNT},
    "colar": {"head_width": 8, "max_thoughts": 3},
}
ADVANTAGES = np.array([1.0, -1.0, -0.5, 0.5, 2.0, -2.0])


def create_policy_source(method):
    return SourceRun(resolve_settings("paper", method=method, **POLICY_FLAGS[method]), 1, 4, 9)


def create_step(backbone=BACKBONE, method="coconut", max_rows=None, **options):
    """Returns a `PolicyStep` with micro-batches of `max_rows` rows, or else at most 4."""
    source = create_policy_source(method)
    options = {"kept_share": 1, "group_size": GROUP_SIZE} | options
    settings = resolve_settings("paper", method="grpo", **options)
    loader = EpochLoader.create(
        Corpus.from_encoded(TOKENIZER, ENCODED_EXAMPLES),
        dataclasses.replace(settings, source_run=source),
    )
    task = Task(NUMERIC_EXAMPLES, DEFAULT_SCORER, max_new_tokens=3)
    compiler = StageCompiler(loader, backbone.architecture, task=task)
    partition = Partition.from_max_rows(settings.options["minibatch_size"] or 6, 4)
    partition = partition._replace(rows=max_rows or partition.rows)
    return compiler.get_train_step(0, MemoryPlan(partition, remat=False))


def create_params(thinker, backbone):
    params = thinker.initial_params(backbone.architecture, backbone.params, jax.random.key(0))
    derived = thinker.compute_derived_params(backbone.architecture, params, thinker.has_reference)
    return params | derived


def create_experience(step, lengths):
    """Returns 6 rollouts with `lengths` tokens, and zeros as their old log-probabilities."""
    rows = [Row(x.question, THOUGHT_COUNT, [1], []) for x in ENCODED_EXAMPLES for _ in range(2)]
    tokens = np.where(np.arange(3) < np.c_[lengths], np.arange(18).reshape(6, 3) % 7, -1)
    samples = Samples(np.arange(6, dtype=np.uint32), tokens, None, np.full(6, THOUGHT_COUNT), None)
    experience = step.make_experience(rows, samples, ADVANTAGES, np.arange(6))
    shapes = jax.eval_shape(step.loss.replay, step.state_shapes.params, experience)
    return experience._replace(old=optax.tree.zeros_like(shapes))


def sample_batch(backbone=BACKBONE, method="coconut", **options):
    """Returns a loss, its parameters, its samples, and their experience in micro-batches."""
    step = create_step(backbone, method, **options)
    params = create_params(step._thinker, backbone)
    rows, samples = step.sample_groups(params, np.arange(3), update=0)
    return step.loss, params, samples, step.make_experience(rows, samples, ADVANTAGES, np.arange(6))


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
    loss, params, samples, experience = sample_batch(backbone, method, exploration=exploration)
    replay = jax.jit(loss.replay)

    def replay_by_row(experience):
        order = experience.batch.row_index.ravel().argsort()[:6]
        return np.concatenate(replay(params, experience).text)[order, 1:]

    np.testing.assert_allclose(replay_by_row(experience), samples.log_probs, atol=1e-4)
    changed = jax.tree.map(lambda x: x if x.dtype == bool else 2 * x, experience)
    other_log_probs = replay_by_row(changed._replace(batch=experience.batch))
    assert np.abs(other_log_probs - samples.log_probs).max() > 1e-2


def test_a_shared_prefill_gives_the_gradient_of_separate_ones():
    backbone = create_small_backbone(layers=1, convolution_width=2, **LLAMA)
    options = {"exploration": "noise", "trained_weights": "all", "kl_weight": 0}
    step = create_step(backbone, **options)
    params, experience = create_params(step._thinker, backbone), create_experience(step, 6 * [3])

    def compute_gradient(**changes):
        batch = experience.batch._replace(prompt=experience.batch.prompt._replace(**changes))
        inputs = experience._replace(batch=batch)
        return jax.jit(step.loss.compute_gradient)(params, inputs, True)

    shared = compute_gradient(question=0 * experience.batch.prompt.question)  # It is not read.
    separate = compute_gradient(distinct=None)
    np.testing.assert_allclose(shared.outputs.text, separate.outputs.text, atol=1e-5)
    error = optax.tree.norm(optax.tree.sub(shared.grads, separate.grads))
    assert error < 1e-5 * optax.tree.norm(separate.grads)


@pytest.mark.parametrize(
    ("options", "expected_copies"),
    [
        ({"exploration": "text"}, (2, 2)),
        ({"exploration": "text", "group_size": 9}, (9, 3)),
        ({"exploration": "noise", "minibatch_size": 4}, (2, 1)),
        ({"exploration": "svp"}, (1, 1)),
        ({"exploration": "dropout"}, (1, 1)),
    ],
)
def test_only_contiguous_rollouts_of_an_unperturbed_question_share(options, expected_copies):
    step = create_step(**options)
    assert (step._sampling_batcher.copies, step._update_batcher.copies) == expected_copies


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
    loss, params, samples, experience = sample_batch(trained_weights="all", kl_weight=0.5)
    rng = np.random.default_rng(2)
    moved = jax.tree.map(lambda x: np.float32(x + 0.03 * rng.normal(size=x.shape)), BACKBONE.params)
    old = jax.jit(loss.replay)(params | params[REFERENCE], experience)
    experience, compute = (
        experience._replace(old=old, reference=old),
        jax.jit(loss.compute_gradient),
    )
    first = compute(params, experience._replace(old=optax.tree.zeros_like(old)), True)
    np.testing.assert_allclose(first.outputs.text, old.text, atol=1e-5)
    actual = compute(params | moved, experience, False)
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


@pytest.mark.parametrize("objective", ["dapo", "gspo", "grpo"])
def test_an_objective_ignores_micro_batches_and_padding_rows(objective, monkeypatch):
    def replay_constants(self, params, experience):
        return LogProbs(0.0 * experience.is_sampled, np.zeros((len(experience.seeds), 0)))

    monkeypatch.setattr(PolicyLoss, "_replay_micro_batch", replay_constants)
    backbone, lengths = create_small_backbone(layers=1), np.array([1, 3, 2, 1, 3, 1])
    step = create_step(backbone, exploration="text", objective=objective, kl_weight=0, max_rows=5)
    experience = create_experience(step, lengths)
    assert experience.is_sampled.shape[:2] == (2, 4)
    gradient = jax.jit(step.loss.compute_gradient)(backbone.params, experience, True)
    expected = np.average(ADVANTAGES, weights=lengths if objective == "dapo" else None)
    assert gradient.loss == pytest.approx(-expected, abs=1e-6)


def test_a_faulty_objective_or_advantage_is_refused(monkeypatch):
    for key, function in {
        "objective scalar": lambda new, old, advantages, mask: new.sum(),
        "advantage flat": np.ravel,
    }.items():
        monkeypatch.setitem(REGISTERED_FUNCTIONS, key, function)
    with pytest.raises(CoconutError, match="has no parameter clip_range"):
        create_step(objective="scalar", clip_range=0.1)
    step = create_step(objective="scalar", advantage="flat", exploration="text")
    with pytest.raises(CoconutError, match=r"one value for each rollout, in the shape \(2,\)"):
        step.loss._sum_objective(*np.zeros((2, 2, 3)), np.zeros(2), np.ones((2, 3), bool), 3)
    with pytest.raises(CoconutError, match=r"flat should return .* \(3, 2\), not \(6,\)"):
        step._compute_advantages(np.eye(3, 2))
    with pytest.raises(CoconutError, match="flat returned NaN"):
        step.make_experience([], None, np.full(6, np.nan), np.arange(6))


def test_each_group_has_the_same_weight_in_the_kl_term():
    weights = compute_kl_weights(np.array([0, 0, 5, 5]), np.array([1, 1, 3, 5]))
    assert weights == pytest.approx([1 / 4, 1 / 4, 1 / 16, 1 / 16])


@pytest.fixture
def colar_step():
    defaults = grpo.choose_defaults(create_policy_source("colar"), "paper")
    return create_step(method="colar", **defaults)


def test_new_tokens_counts_the_thoughts(colar_step, monkeypatch):
    samples = Samples(
        None, np.tile([5, 6, -1], (16, 1)), np.zeros((16, 3)), np.repeat([1, 4], 8), None
    )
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

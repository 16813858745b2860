"""GRPO (Shao et al., 2024) over thoughts, with the exploration of Shin et al., 2026.

It continues a trained run, whose model is the policy. This file has the options and the loss, and
`training/policy_step.py` samples the rollouts. Deterministic thoughts have no log-probability: they
learn by backpropagation from that of the text.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, UInt32

from coconut_jax.methods.catalog import find_method, register
from coconut_jax.methods.rewards import DEFAULT_REWARD
from coconut_jax.methods.settings import PolicySource, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import require_in_range
from coconut_jax.thinking.exploration import Exploration, ExploringThinker
from coconut_jax.thinking.rollout import read_text
from coconut_jax.thinking.thinker import (
    DensityThinker,
    Lesson,
    Metric,
    Output,
    Term,
    Terms,
    Thinker,
)
from coconut_jax.tokens.batching import Batch, Tensor
from coconut_jax.tokens.layout import Layout

# The values for svp and dropout are those of Shin et al., for GPT-2.
PRETRAINED_SCALES = {"svp": 0.6, "dropout": 0.2, "noise": 0.1, "text": 0.0}
# A small model has little redundancy: with svp at 0.6, its rollouts are near chance.
SCRATCH_SCALES = {"svp": 0.03, "dropout": 0.01, "noise": 0.03, "text": 0.0}
MAX_LOG_RATIO = 10  # Bounds the exponent in the KL estimate.
OLD_LOG_PROBS = "old_log_probs"  # The name of the loss's output for `Experience.old`.

COMMON_RECIPE: dict[str, Any] = {
    "weight_decay": 0.0,
    "clip_norm": 1.0,
    "max_new_tokens": 16,
    "closing_epochs": None,
    "easy_epochs": 0,
}
PAPER_RECIPE = COMMON_RECIPE | {"batch_size": 64, "learning_rate": 6e-5, "epochs": 15}
SCRATCH_RECIPE = COMMON_RECIPE | {
    "trained_weights": "all",
    "group_size": 8,
    "updates_per_batch": 1,
    "batch_size": 32,
    "learning_rate": 2e-4,
    "warmup": 10,
    "cooldown": 0.5,
    "epochs": 1,
    "max_new_tokens": 6,
}
# For a policy whose thoughts have a density, as in CoLaR's code.
DENSITY_RECIPE = {
    "trained_weights": "all",
    "group_size": 8,
    "kept_share": 1.0,
    "drop_equal_groups": False,
    "updates_per_batch": 1,
    "kl_weight": 0.0,
    "normalize_advantages": True,
    "token_reduction": "mean",
}
# Under tiny, such small minibatches are slower and lower the reward, so a batch is one step.
DENSITY_PAPER_RECIPE = {"learning_rate": 1e-6, "minibatch_size": 8}


@dataclasses.dataclass(frozen=True)
class Options:
    exploration: Exploration = "svp"
    """svp | dropout | noise | text: what differs within a group. For a stochastic thinker, text."""
    exploration_scale: float | None = None
    """The deviation or rate. For svp, the default is 0.6, or 0.03 under tiny and small."""
    group_size: int = 32
    """Rollouts for each of the batch_size questions. Under tiny and small, 8."""
    kept_share: float = 0.5
    """At most this share of a batch's groups is trained on. For a colar policy, 1."""
    drop_equal_groups: bool = True
    """Train only on groups with unequal rewards. For a colar policy, false."""
    minibatch_size: int | None = None
    """The rollouts in one optimizer step. By default, all. For colar under paper, 8."""
    updates_per_batch: int = 2
    """Optimizer steps on each minibatch of rollouts. Under tiny and small, 1."""
    clip_range: float = 0.2
    """The probability ratio is clipped to 1 plus or minus this."""
    kl_weight: float = 0.02
    """The weight of the KL divergence from the initial model."""
    kl_reduction: Literal["group", "batch"] = "group"
    """group | batch: the tokens that the KL term is averaged over first."""
    trained_weights: Literal["values", "all"] = "values"
    """values | all. Under tiny and small, all. With LoRA, the adapters train."""
    normalize_advantages: bool = False
    """Divide advantages by the standard deviation of their group's rewards."""
    token_reduction: Literal["sum", "mean"] = "sum"
    """sum | mean: how the objective combines a rollout's tokens."""
    reward: str = DEFAULT_REWARD
    """correct, or a reward that --method_file registers."""
    shuffle_rewards: bool = False
    """A control: permute the rewards within each group."""

    def __post_init__(self) -> None:
        max_scale = {"dropout": 0.99, "text": 0}.get(self.exploration, 100)
        require_in_range("exploration_scale", self.exploration_scale, 0, max_scale)
        require_in_range("group_size", self.group_size, 2, 1024)
        require_in_range("kept_share", self.kept_share, 0.01, 1)
        require_in_range("minibatch_size", self.minibatch_size, 1)
        require_in_range("updates_per_batch", self.updates_per_batch, 1, 100)
        require_in_range("clip_range", self.clip_range, 0, 10)
        require_in_range("kl_weight", self.kl_weight, 0, 1e6)


@register(
    "grpo",
    options=Options,
    list_used_settings=lambda settings: (),
    recipes={"paper": PAPER_RECIPE, "tiny": SCRATCH_RECIPE, "small": SCRATCH_RECIPE},
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    """Returns one stage, with the layout that the policy was evaluated with."""
    if settings.policy is None:
        raise CoconutError("grpo continues a trained run: use train --method=grpo --init_from=RUN.")
    policy_layout, policy = restore_policy(settings.policy)
    has_deterministic_thoughts = policy_layout.thoughts and not isinstance(policy, DensityThinker)
    if options.exploration == "noise" and not has_deterministic_thoughts:
        raise CoconutError("--exploration=noise needs a policy with deterministic thoughts.")
    default_scales = PRETRAINED_SCALES if settings.model else SCRATCH_SCALES
    scale = options.exploration_scale
    thinker = ExploringThinker(
        loss=PolicyLoss(options.clip_range, options.kl_weight, options.token_reduction),
        policy=policy,
        exploration=options.exploration,
        scale=default_scales[options.exploration] if scale is None else scale,
        trains_only_values=options.trained_weights == "values" and not settings.lora_rank,
        has_reference=options.kl_weight > 0,
    )
    drops_all_steps = not _generates_steps(settings.policy)

    def create_layout(level: int, steps: int) -> Layout:
        dropped = steps if drops_all_steps else min(policy_layout.dropped, steps)
        return dataclasses.replace(policy_layout.without_views(), dropped=dropped)

    return [Stage(create_layout, thinker)]


def restore_policy(source: PolicySource) -> tuple[Layout, Thinker]:
    """Returns the evaluation layout and the thinker of the run that `source` describes."""
    max_step_count = Proofs(source.longest_proof, source.longest_reasoning)
    method = find_method(source.settings.method)
    stage = method.build_stages(source.settings, max_step_count)[source.stage]
    layout = stage.layout(stage.level, source.longest_proof)
    if layout.generates_prefix(source.longest_proof):
        raise CoconutError("The run in --init_from generates steps before it thinks. Finish it.")
    return layout, stage.thinker


def _generates_steps(source: PolicySource) -> bool:
    return restore_policy(source)[0].dropped < source.longest_proof


def choose_defaults(source: PolicySource, preset: str) -> dict[str, Any]:
    """Returns the defaults for settings and options that depend on the policy."""
    thinker, defaults = restore_policy(source)[1], dict[str, Any]()
    if _generates_steps(source):
        defaults["max_new_tokens"] = source.longest_reasoning + PAPER_RECIPE["max_new_tokens"]
    if thinker.is_stochastic:
        defaults["exploration"] = "text"
    if isinstance(thinker, DensityThinker):
        defaults |= DENSITY_RECIPE | (DENSITY_PAPER_RECIPE if preset == "paper" else {})
    return defaults


class LogProbs(NamedTuple):
    """The log-probabilities of a batch's rollouts, with 0 outside their masks."""

    text: Float[Array, "batch text"]  # At the indices of `Batch.text`.
    thoughts: Float[Array, "batch thought"]  # Empty unless the thoughts have a density.


class Experience(NamedTuple):
    """What is recorded for each rollout, besides its tokens. It is `Batch.experience`.

    Attributes:
        seeds: The seed of the exploration.
        advantages: The reward, relative to its group.
        kl_weights: The weight of each of the rollout's tokens in the KL term's mean.
        is_sampled: True for the entries of `Batch.text` that were sampled.
        thoughts: The sampled thoughts of a `DensityThinker`, and otherwise None.
        old: The log-probabilities under the weights that sampled the rollouts. At step 1, the
            loss has those weights, so it ignores this value, and outputs its own.
        reference: Those under the initial weights, or None without a KL term.
    """

    seeds: UInt32[Tensor, " batch"]
    advantages: Float[Tensor, " batch"]
    kl_weights: Float[Tensor, " batch"]
    is_sampled: Bool[Tensor, "batch text"]
    thoughts: Float[Tensor, "batch thought width"] | None
    old: LogProbs | None = None
    reference: LogProbs | None = None


def replay_rollouts(
    model: Transformer, thinker: ExploringThinker, params: Params, batch: Batch
) -> LogProbs:
    """Recomputes the rollouts of `batch` from their seeds, and returns their log-probabilities."""
    experience, prompt, policy = batch.experience, batch.prompt, thinker.policy
    if isinstance(policy, DensityThinker):
        thoughts = experience.thoughts
        rollout = thinker.replay_thoughts(model, params, prompt, experience.seeds, thoughts)
        densities = policy.compute_thought_log_probs(params, rollout.hidden, thoughts)
        thought_log_probs = jnp.where(prompt.thinks, densities, 0)
    else:
        rollout = thinker.with_fixed_count().think(model, params, prompt, experience.seeds)
        thought_log_probs = jnp.zeros((len(batch.text), 0))
    backbone = model.with_params(thinker.get_backbone_params(params))
    hidden, _ = read_text(backbone, rollout, batch.text[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(backbone.logits(hidden), batch.text)
    return LogProbs(jnp.where(experience.is_sampled, -losses, 0), thought_log_probs)


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """The clipped surrogate as a mean over rollouts, and the KL estimate as a weighted mean."""

    clip_range: float
    kl_weight: float
    token_reduction: str

    def __call__(self, lesson: Lesson) -> Terms:
        thinker, batch, totals = lesson.thinker, lesson.batch, lesson.totals
        assert isinstance(thinker, ExploringThinker)
        params = thinker.freeze_queries_and_keys(lesson.model.architecture, lesson.params)
        log_probs = replay_rollouts(lesson.model, thinker, params, batch)
        experience = batch.experience
        masks = experience.is_sampled, batch.prompt.thinks[:, : log_probs.thoughts.shape[1]]
        is_first_update = jnp.asarray(lesson.step == 1)
        old_log_probs = optax.tree.where(
            is_first_update, jax.lax.stop_gradient(log_probs), experience.old
        )
        objective = sum(
            self._sum_surrogate(jnp.exp(new - old), experience.advantages[:, None], mask)
            for new, old, mask in zip(log_probs, old_log_probs, masks, strict=True)
        )
        ratio_errors = jnp.abs(jnp.exp(log_probs.text - old_log_probs.text) - 1)
        token_count = jnp.maximum(totals.tokens, 1)
        terms: Terms = {
            "policy": Term(-objective / jnp.maximum(totals.examples, 1)),
            "clipped_share": Metric((ratio_errors > self.clip_range).sum() / token_count),
            OLD_LOG_PROBS: Output(old_log_probs),
        }
        if experience.reference is None:
            return terms
        log_ratios = (experience.reference.text - log_probs.text).clip(
            -MAX_LOG_RATIO, MAX_LOG_RATIO
        )
        kl = (experience.kl_weights[:, None] * (jnp.expm1(log_ratios) - log_ratios)).sum()
        return terms | {"kl": Term(kl, self.kl_weight)}

    def _sum_surrogate(
        self,
        ratios: Float[Array, "batch position"],
        advantages: Float[Array, "batch 1"],
        mask: Bool[Array, "batch position"],
    ) -> Float[Array, ""]:
        clipped = ratios.clip(1 - self.clip_range, 1 + self.clip_range)
        totals = jnp.minimum(ratios * advantages, clipped * advantages).sum(1, where=mask)
        if self.token_reduction == "mean":
            totals /= jnp.maximum(mask.sum(1), 1)
        return totals.sum()

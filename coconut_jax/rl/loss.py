"""The policy's loss on sampled rollouts, and the optimizer steps on one minibatch of them.

Deterministic thoughts have no log-probability: they learn by backpropagation from that of the text.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, UInt32

from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.rl.algorithms import (
    DEFAULT_CLIP_RANGE,
    Mask,
    ObjectiveFunction,
    PerRollout,
    PerToken,
)
from coconut_jax.rl.exploration import REFERENCE, DensityThinker, ExploringThinker
from coconut_jax.runtime.errors import CoconutError, describe_value
from coconut_jax.thinking.rollout import read_text
from coconut_jax.thinking.thinker import Term
from coconut_jax.tokens.batching import Batch, Tensor
from coconut_jax.training.loss import Gradient, LossOutput, accumulate_gradient
from coconut_jax.training.train_step import StepMetrics, TrainState, apply_gradient

MAX_LOG_RATIO = 10  # Bounds the exponent in the KL estimate.


class LogProbs(NamedTuple):
    """The log-probabilities of a batch's rollouts, with 0 outside their masks."""

    text: Float[Array, "batch text"]  # At the indices of `Batch.text`.
    thoughts: Float[Array, "batch thought"]  # Empty unless the thoughts have a density.


class Experience(NamedTuple):
    """A minibatch of rollouts, with a leading axis of micro-batches.

    Attributes:
        batch: The questions, with the sampled tokens as their targets.
        seeds: The seed of the exploration.
        advantages: The reward, relative to its group.
        kl_weights: The weight of each of the rollout's tokens in the KL term's mean.
        is_sampled: True for the entries of `Batch.text` that were sampled.
        thoughts: The sampled thoughts of a `DensityThinker`, and otherwise None.
        old: The log-probabilities under the weights that sampled the rollouts, if they are known.
        reference: Those under the initial weights, or None without a KL term.
    """

    batch: Batch
    seeds: UInt32[Tensor, " batch"]
    advantages: Float[Tensor, " batch"]
    kl_weights: Float[Tensor, " batch"]
    is_sampled: Bool[Tensor, "batch text"]
    thoughts: Float[Tensor, "batch thought width"] | None
    old: LogProbs | None = None
    reference: LogProbs | None = None


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """Minus the mean of `objective` over rollouts, plus the KL estimate as a weighted mean."""

    model: Transformer
    thinker: ExploringThinker
    objective: ObjectiveFunction
    clip_range: float | None
    kl_weight: float

    def __post_init__(self) -> None:
        if self.clip_range is not None and "clip_range" not in self._objective_parameters:
            raise CoconutError("The --objective has no parameter clip_range. Drop --clip_range.")

    @property
    def _objective_parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.objective).parameters

    @property
    def _effective_clip_range(self) -> float:
        """`clip_range`, or else the default of the objective's parameter, or else the usual one."""
        default = getattr(self._objective_parameters.get("clip_range"), "default", None)
        candidates = self.clip_range, default, DEFAULT_CLIP_RANGE
        return next(x for x in candidates if isinstance(x, int | float))

    def replay(self, params: Params, experience: Experience) -> LogProbs:
        """Recomputes all rollouts from their seeds, and returns their log-probabilities."""
        return jax.lax.map(functools.partial(self._replay_micro_batch, params), experience)

    def compute_gradient(
        self, params: Params, experience: Experience, is_on_policy: Bool[Array, ""] | bool
    ) -> Gradient:
        """Returns the gradient, with the old log-probabilities as its `outputs`.

        If `is_on_policy`, `params` sampled the rollouts, so the values of `experience.old` are
        replaced by those of this forward pass.
        """
        rollout_count = jnp.maximum(experience.batch.real.sum(), 1)
        token_count = jnp.maximum(experience.is_sampled.sum(), 1)
        thought_count = jnp.maximum(experience.batch.prompt.thinks.sum(), 1)

        def compute_loss(params: Params, micro_batch: Experience) -> LossOutput:
            params = self.thinker.freeze_queries_and_keys(self.model.architecture, params)
            new = self._replay_micro_batch(params, micro_batch)
            on_policy = jax.lax.stop_gradient(new)
            old = optax.tree.where(jnp.asarray(is_on_policy), on_policy, micro_batch.old)
            advantages, mask = micro_batch.advantages, micro_batch.is_sampled
            mean_length = token_count / rollout_count
            objective = self._sum_objective(new.text, old.text, advantages, mask, mean_length)
            if new.thoughts.size:
                mask, mean_length = micro_batch.batch.prompt.thinks, thought_count / rollout_count
                objective += self._sum_objective(
                    new.thoughts, old.thoughts, advantages, mask, mean_length
                )
            terms = {"policy": Term(-objective / rollout_count)}
            if reference := micro_batch.reference:
                log_ratios = (reference.text - new.text).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
                kl = micro_batch.kl_weights[:, None] * (jnp.expm1(log_ratios) - log_ratios)
                terms["kl"] = Term(kl.sum(), self.kl_weight)
            is_clipped = jnp.abs(jnp.exp(new.text - old.text) - 1) > self._effective_clip_range
            return LossOutput(terms, {"clipped_share": is_clipped.sum() / token_count}, old)

        return accumulate_gradient(compute_loss, self.model, self.thinker, params, experience)

    def apply_updates(
        self,
        optimizer: optax.GradientTransformation,
        update_count: int,
        state: TrainState,
        experience: Experience,
        learning_rate: Array,
    ) -> tuple[TrainState, StepMetrics]:
        """Applies `update_count` optimizer steps on `experience`, and returns their mean metrics.

        If `experience.old` is None, `state` must have the weights that sampled the rollouts.
        """
        if self.thinker.has_reference:
            reference = self.replay(state.params | state.params[REFERENCE], experience)
            experience = experience._replace(reference=reference)

        def apply_one_update(
            carry: tuple[TrainState, LogProbs], is_on_policy: Array
        ) -> tuple[tuple[TrainState, LogProbs], StepMetrics]:
            state, old = carry
            inputs = experience._replace(old=old)
            gradient = self.compute_gradient(state.params, inputs, is_on_policy)
            state, metrics = apply_gradient(
                self.model, self.thinker, optimizer, state, gradient, learning_rate
            )
            return (state, gradient.outputs), metrics

        old = experience.old or optax.tree.zeros_like(
            experience.reference or jax.eval_shape(self.replay, state.params, experience)
        )
        is_on_policy = (jnp.arange(update_count) == 0) & (experience.old is None)
        (state, _), metrics = jax.lax.scan(apply_one_update, (state, old), is_on_policy)
        return state, jax.tree.map(jnp.mean, metrics)

    def _replay_micro_batch(self, params: Params, experience: Experience) -> LogProbs:
        model, thinker, policy = self.model, self.thinker, self.thinker.inner
        prompt, text, seeds = experience.batch.prompt, experience.batch.text, experience.seeds
        if isinstance(policy, DensityThinker):
            thoughts = experience.thoughts
            assert thoughts is not None
            rollout = thinker.replay_thoughts(model, params, prompt, seeds, thoughts)
            densities = policy.compute_thought_log_probs(params, rollout.hidden, thoughts)
            thought_log_probs = jnp.where(prompt.thinks, densities, 0)
        else:
            rollout = thinker.with_fixed_count().think(model, params, prompt, seeds)
            thought_log_probs = jnp.zeros((len(text), 0))
        backbone = model.with_params(thinker.get_backbone_params(params))
        hidden, _ = read_text(backbone, rollout, text[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(backbone.logits(hidden), text)
        return LogProbs(jnp.where(experience.is_sampled, -losses, 0), thought_log_probs)

    def _sum_objective(
        self, new: PerToken, old: PerToken, advantages: PerRollout, mask: Mask, mean_length: Array
    ) -> Float[Array, ""]:
        keywords = {"clip_range": self._effective_clip_range, "mean_length": mean_length}
        keywords = {name: x for name, x in keywords.items() if name in self._objective_parameters}
        # A row without tokens gets a full mask, so that the objective can divide by its length.
        has_tokens = mask.any(1)
        values = self.objective(new, old, advantages, mask | ~has_tokens[:, None], **keywords)
        if getattr(values, "shape", None) != advantages.shape:
            raise CoconutError(
                f"The --objective should return one value for each rollout, in the shape "
                f"{advantages.shape}, not {describe_value(values)}."
            )
        return values.sum(where=has_tokens)

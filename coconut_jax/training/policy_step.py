"""One GRPO iteration: sample groups of rollouts, reward them on the host, and update the policy.

The training loop counts an iteration as one update. Sampling and the update each compile once.
"""

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.data.example import Example
from coconut_jax.inference.decode import StopCriteria
from coconut_jax.inference.scoring import Scorer
from coconut_jax.methods import grpo
from coconut_jax.methods.catalog import find_method
from coconut_jax.methods.rewards import find_reward
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime import devices, sharding
from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.thinking.exploration import REFERENCE, ExploringThinker
from coconut_jax.thinking.thinker import DensityThinker
from coconut_jax.tokens.batching import (
    Batch,
    Partition,
    Shape,
    Sizes,
    compute_updates_shape,
    make_micro_batches,
)
from coconut_jax.tokens.layout import Encoded, Row
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.rollout_sampling import (
    Samples,
    compute_advantages,
    compute_kl_weights,
    is_mixed_group,
    sample_rollouts,
)
from coconut_jax.training.train_step import StepMetrics, TrainState, TrainStep, apply_update

ExampleIndices = Int[np.ndarray, " question"]
RolloutIndices = Int[np.ndarray, " rollout"]

FACTORIZATION_INTERVAL = 50  # The iterations between two SVDs of the value matrices.
MAX_ITERATIONS_WITHOUT_UPDATE = 50
# Sampling stores no activations, so a device holds this many times the rows of an update.
SAMPLING_ROW_FACTOR = 4


def replay_micro_batches(
    model: Transformer, thinker: ExploringThinker, params: Params, batches: Batch
) -> grpo.LogProbs:
    return jax.lax.map(functools.partial(grpo.replay_rollouts, model, thinker, params), batches)


def apply_policy_updates(
    model: Transformer,
    thinker: ExploringThinker,
    optimizer: optax.GradientTransformation,
    update_count: int,
    state: TrainState,
    batches: Batch,
    learning_rate: Array,
) -> tuple[TrainState, StepMetrics]:
    """Applies `update_count` updates on one minibatch of rollouts, and returns their mean metrics.

    If `batches.experience.old` is None, `state` must have the weights that sampled the rollouts.
    """
    replay = functools.partial(replay_micro_batches, model, thinker, batches=batches)
    reference = replay(state.params | state.params[REFERENCE]) if thinker.has_reference else None

    def apply_one_update(
        carry: tuple[TrainState, grpo.LogProbs], index: Array
    ) -> tuple[tuple[TrainState, grpo.LogProbs], StepMetrics]:
        state, old = carry
        inputs = batches._replace(
            experience=batches.experience._replace(old=old, reference=reference)
        )
        unused_seed = jnp.int32(0)  # The loss takes its seeds from the batch.
        state, metrics = apply_update(
            model, thinker, optimizer, state, inputs, unused_seed, index, learning_rate
        )
        return (state, metrics.outputs[grpo.OLD_LOG_PROBS]), metrics._replace(outputs={})

    old, indices = batches.experience.old, jnp.arange(update_count)
    if old is None:
        old = optax.tree.zeros_like(reference or jax.eval_shape(replay, state.params))
    else:
        indices += 1  # At index 0, the loss would replace `old` by its own log-probabilities.
    (state, _), metrics = jax.lax.scan(apply_one_update, (state, old), indices)
    return state, jax.tree.map(jnp.mean, metrics)


class PolicyTask(NamedTuple):
    """The training examples, by their index in the loader's corpus, and how replies are scored."""

    examples: Sequence[Example]
    scorer: Scorer
    max_new_tokens: int


class PolicyStep(TrainStep):
    """A `TrainStep` whose input is `ExampleIndices`. `partition` divides a minibatch."""

    def __init__(
        self,
        model: Transformer,
        optimizer: optax.GradientTransformation,
        partition: Partition,
        loader: EpochLoader,
        task: PolicyTask,
    ) -> None:
        curriculum, tokenizer = loader.curriculum, loader.corpus.tokenizer
        settings, thinker = curriculum.settings, curriculum.stages[0].thinker
        assert isinstance(thinker, ExploringThinker)
        super().__init__(model, optimizer, partition, settings.seed, thinker)
        self._loader, self._task, self._thinker = loader, task, thinker
        self._options: grpo.Options = find_method("grpo").create_options(settings.options)
        self._layout = curriculum.get_evaluation_layout(0)
        self._reward = find_reward(self._options.reward, self._reward_correct_answer)
        self._iterations_without_update = 0
        self._kept_group_count = math.ceil(self._options.kept_share * loader.batch_size)
        self._minibatch_size = self.count_kept_rollouts(loader)
        self._has_several_minibatches = (
            self._minibatch_size < self._kept_group_count * self._options.group_size
        )
        self._sampling_partition = Partition.from_max_rows(
            loader.batch_size * self._options.group_size, SAMPLING_ROW_FACTOR * partition.rows
        )
        specs, replicated = sharding.make_specs(self.state_shapes), sharding.REPLICATED
        stop_criteria = StopCriteria((tokenizer.eos,), task.max_new_tokens, self._layout.eos_count)
        self._sample = jax.jit(
            functools.partial(sample_rollouts, model, thinker, stop_criteria),
            in_shardings=(specs.params, sharding.MICRO_BATCHES, replicated),
            out_shardings=replicated,
            compiler_options=devices.get_compiler_options(),
        )
        self._replay = jax.jit(
            functools.partial(replay_micro_batches, model, thinker),
            in_shardings=(specs.params, sharding.MICRO_BATCHES),
            out_shardings=sharding.MICRO_BATCHES,
            compiler_options=devices.get_compiler_options(),
        )
        self._jitted = jax.jit(
            functools.partial(
                apply_policy_updates, model, thinker, optimizer, self._options.updates_per_batch
            ),
            in_shardings=(specs, sharding.MICRO_BATCHES, replicated),
            out_shardings=(specs, replicated),
            donate_argnums=0,
            compiler_options=devices.get_compiler_options(training=True),
        )
        self._compute_derived_params = jax.jit(
            functools.partial(thinker.compute_derived_params, model.architecture), static_argnums=1
        )

    @staticmethod
    def count_kept_rollouts(loader: EpochLoader) -> int:
        """Returns the maximum number of rollouts in one optimizer step."""
        options = find_method("grpo").create_options(loader.curriculum.settings.options)
        count = math.ceil(options.kept_share * loader.batch_size) * options.group_size
        return int(min(count, options.minibatch_size or count))

    @functools.cached_property
    def update_shape(self) -> Shape:
        """The shape that holds any minibatch."""
        shape = self._compute_shape(self.partition, self._minibatch_size)
        length = shape.text + self._task.max_new_tokens
        return shape._replace(text=length, scored=self.partition.rows * length)

    @functools.cached_property
    def _sampling_shape(self) -> Shape:
        rollout_count = self._loader.batch_size * self._options.group_size
        return self._compute_shape(self._sampling_partition, rollout_count)

    def _compute_shape(self, partition: Partition, rollout_count: int) -> Shape:
        """Returns the shape for the `rollout_count` longest prompts of every batch in the run."""
        loader, group_size, shapes = self._loader, self._options.group_size, []
        sizes = loader.corpus.compute_sizes(lambda *_: self._layout, 0)
        sizes = Sizes(sizes.prompt, sizes.thoughts, sizes.suffix, 0 * sizes.target, {})
        for epoch in loader.curriculum.get_epoch_range(0):
            order = loader.get_example_order(epoch, 0)
            order = np.take_along_axis(order, np.argsort(-sizes.take(order).prompt), axis=1)
            longest = order[:, np.arange(rollout_count) // group_size]
            shapes.append(compute_updates_shape(sizes, longest, partition))
        shape = Shape.from_union(shapes)._replace(joined=None)
        return shape.align_for_accelerator() if self.model.backend.fused_attention else shape

    def trace(self, shape: Shape) -> jax.stages.Traced:
        thoughts = None
        if isinstance(self._thinker.policy, DensityThinker):
            thoughts = np.zeros((1, shape.thoughts, self.model.architecture.width), np.float32)
        experience = grpo.Experience(
            np.zeros(1, np.uint32),
            np.zeros(1, np.float32),
            np.zeros(1, np.float32),
            np.zeros((1, shape.text), bool),
            thoughts,
        )
        empty = _attach_experience(make_micro_batches([], shape, self.partition), experience)
        batches = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), empty)
        with jax.set_mesh(self._mesh), self.model.use_matmul_precision():
            if self._has_several_minibatches:
                old = jax.eval_shape(self._replay, self.state_shapes.params, batches)
                batches = _attach_old_log_probs(batches, old)
            return self._jitted.trace(self.state_shapes, batches, np.float32(0))

    def iterate_inputs(
        self, loader: EpochLoader, shape: Shape, epoch: int, stage: int, skip: int
    ) -> Iterator[ExampleIndices]:
        return (row[row >= 0] for row in loader.get_example_order(epoch, stage)[skip:])

    def __call__(
        self, state: TrainState, indices: Any, update: int, learning_rate: float
    ) -> tuple[TrainState, StepMetrics]:
        if update % FACTORIZATION_INTERVAL == 0:
            includes_reference = update == 0 and self._thinker.has_reference
            derived = self._compute_derived_params(state.params, includes_reference)
            state = state._replace(params=sharding.shard_params(state.params | derived))
        rows, samples = self.sample_groups(state.params, indices, update)
        rewards = self._compute_rewards(indices, samples)
        is_mixed = is_mixed_group(rewards)
        self._require_recent_update(int(is_mixed.sum()))
        # As in evaluation, pause tokens are inputs and do not count.
        thought_counts = samples.thought_counts * self._thinker.feeds_back
        rollout_metrics = {
            "reward": rewards.mean(),
            "mixed_share": is_mixed.mean(),
            "new_tokens": (thought_counts + (samples.tokens >= 0).sum(1)).mean(),
        }
        if not is_mixed.any():
            zero = jnp.zeros(())
            return state, StepMetrics(zero, zero, {}, rollout_metrics, {})
        rng = np.random.default_rng([int(self._seed), update])
        if self._options.shuffle_rewards:
            rewards = rng.permuted(rewards, axis=1)
        advantages = compute_advantages(rewards, self._options.normalize_advantages).ravel()
        minibatches = [
            self.make_update_batch(rows, samples, advantages, rollout_indices)
            for rollout_indices in self.select_minibatches(is_mixed, rng)
        ]
        state, metrics = self.apply_minibatches(state, minibatches, learning_rate)
        kl = {"kl": metrics.terms["kl"]} if "kl" in metrics.terms else {}
        return state, metrics._replace(method_metrics=rollout_metrics | kl | metrics.method_metrics)

    def select_minibatches(
        self, is_mixed: Bool[np.ndarray, " group"], rng: np.random.Generator
    ) -> list[RolloutIndices]:
        """Returns the rollouts of the first groups that can be kept, divided into minibatches."""
        groups = np.arange(len(is_mixed) * self._options.group_size).reshape(len(is_mixed), -1)
        groups = groups[is_mixed] if self._options.drop_equal_groups else groups
        kept = groups[: self._kept_group_count].ravel()
        kept = rng.permutation(kept) if self._has_several_minibatches else kept
        return np.split(kept, range(self._minibatch_size, len(kept), self._minibatch_size))

    def apply_minibatches(
        self, state: TrainState, minibatches: Sequence[Batch], learning_rate: float
    ) -> tuple[TrainState, StepMetrics]:
        """Trains on each of `minibatches`, which `state` sampled, and returns the mean metrics."""
        if self._has_several_minibatches:
            with self.model.use_matmul_precision():
                minibatches = [
                    _attach_old_log_probs(batches, self._replay(state.params, batches))
                    for batches in minibatches
                ]
        compiled, all_metrics = self.compile(self.update_shape), []
        for batches in minibatches:
            state, metrics = compiled(state, batches, np.float32(learning_rate))
            all_metrics.append(metrics)
        return state, jax.tree.map(lambda *x: jnp.stack(x).mean(), *all_metrics)

    def sample_groups(
        self, params: Any, indices: ExampleIndices, update: int
    ) -> tuple[list[Row], Samples]:
        """Returns a row and a sample for each rollout of the examples at `indices`, by group."""
        corpus = self._loader.corpus
        questions = (Encoded(corpus[index].question, [], []) for index in indices)
        prompts = [self._layout.arrange(corpus.tokenizer, question) for question in questions]
        rows = [
            row._replace(target=[], views={})
            for row in prompts
            for _ in range(self._options.group_size)
        ]
        local = make_micro_batches(
            rows, self._sampling_shape, self._sampling_partition, self._shards
        )
        batches = sharding.make_global_batch(local, sharding.MICRO_BATCHES)
        with self.model.use_matmul_precision():
            seed = np.random.SeedSequence([int(self._seed), update]).generate_state(1)[0]
            samples = jax.device_get(self._sample(params, batches, seed))
        return rows, jax.tree.map(lambda x: x[: len(rows)], samples)

    def make_update_batch(
        self,
        rows: Sequence[Row],
        samples: Samples,
        advantages: Float[np.ndarray, " batch"],
        indices: RolloutIndices,
    ) -> Batch:
        """Returns the rollouts at `indices` as a global batch, with their tokens as targets."""
        rows, samples = [rows[i] for i in indices], jax.tree.map(lambda x: x[indices], samples)
        shape, filled_rows = self.update_shape, []
        is_sampled = np.zeros((len(rows), shape.text), bool)
        for index, row in enumerate(rows):
            suffix, tokens = row.suffix, samples.tokens[index]
            target = tokens[tokens >= 0].tolist()
            if samples.thoughts is not None:  # Such a policy samples <eot> too.
                suffix, target = [], suffix + target
            is_sampled[index, len(suffix) : len(suffix) + len(target)] = True
            thought_count = int(samples.thought_counts[index])
            filled_rows.append(row._replace(thoughts=thought_count, suffix=suffix, target=target))
        groups = indices // self._options.group_size * (self._options.kl_reduction == "group")
        experience = grpo.Experience(
            samples.seeds,
            advantages[indices].astype(np.float32),
            compute_kl_weights(groups, is_sampled.sum(1)).astype(np.float32),
            is_sampled,
            samples.thoughts,
        )
        local = make_micro_batches(filled_rows, shape, self.partition, self._shards)
        local = _attach_experience(local, experience)
        return sharding.make_global_batch(local, sharding.MICRO_BATCHES)

    def _reward_correct_answer(self, example: Example, text: str) -> float:
        scorer = self._task.scorer
        answer = scorer.extract_marked_answer(self._layout.extract_answer_text(text))
        return scorer.is_correct(answer, example)

    def _compute_rewards(
        self, indices: ExampleIndices, samples: Samples
    ) -> Float[np.ndarray, "group rollout"]:
        tokenizer = self._loader.corpus.tokenizer

        @functools.cache  # A group has few distinct replies.
        def compute_reward(index: int, tokens: tuple[int, ...]) -> float | np.float32:
            example = self._task.examples[index]
            text = tokenizer.decode(token for token in tokens if token not in (-1, tokenizer.eos))
            try:
                reward = self._reward(example, text)
                if isinstance(reward, numbers.Real | np.bool_) and math.isfinite(reward):
                    # A float32 keeps its type, which sets the tolerance of `is_mixed_group`.
                    return reward if isinstance(reward, np.float32) else float(reward)
                problem = f"returned {reward!r:.60}, which is not a finite number"
            except Exception as error:  # The function is the user's.
                problem = f"raised {type(error).__name__} ({summarize_error(error)})"
            raise CoconutError(
                f"{example.origin}: for the reply {text!r:.80}, the reward {self._options.reward} "
                f"{problem}. Any earlier checkpoint is kept."
            )

        groups = samples.tokens.reshape(len(indices), self._options.group_size, -1).tolist()
        return np.array(
            [
                [compute_reward(index, tuple(tokens)) for tokens in group]
                for index, group in zip(indices.tolist(), groups, strict=True)
            ]
        )

    def _require_recent_update(self, mixed_group_count: int) -> None:
        curriculum = self._loader.curriculum
        limit = min(
            MAX_ITERATIONS_WITHOUT_UPDATE, curriculum.total_epochs * curriculum.epoch_updates
        )
        count = self._iterations_without_update = (
            0 if mixed_group_count else self._iterations_without_update + 1
        )
        if count >= limit:
            raise CoconutError(
                f"No group had mixed rewards in {count} batch(es), so there is nothing to learn "
                "from. Start from a run that solves some questions but not all, or raise "
                "--group_size or --exploration_scale."
            )


def _attach_old_log_probs(batches: Batch, old: grpo.LogProbs) -> Batch:
    return batches._replace(experience=batches.experience._replace(old=old))


def _attach_experience(batches: Batch, experience: grpo.Experience) -> Batch:
    """Adds each row's entries of `experience`, and zeros for the rows that pad the update."""

    def gather_rows(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, np.zeros_like(x[:1])])[np.minimum(batches.row_index, len(x))]

    return batches._replace(experience=jax.tree.map(gather_rows, experience))

"""One iteration: sample groups of rollouts, reward them on the host, and update the policy.

The training loop counts an iteration as one update. Sampling and the update each compile once.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float, Int

from coconut_jax.data.example import Example
from coconut_jax.inference.decode import StopCriteria
from coconut_jax.model.transformer import Transformer
from coconut_jax.rl.algorithms import ADVANTAGES, OBJECTIVES, Rewards
from coconut_jax.rl.batching import RolloutBatcher
from coconut_jax.rl.exploration import DensityThinker, ExploringThinker
from coconut_jax.rl.loss import Experience, PolicyLoss
from coconut_jax.rl.rewards import REWARDS, compute_reward, is_mixed_group, remove_rounding_error
from coconut_jax.rl.sampling import Samples, sample_rollouts
from coconut_jax.runtime import devices, sharding
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Batch, Partition, Shape
from coconut_jax.tokens.layout import Encoded, Row
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.train_step import StepMetrics, TrainState, TrainStep
from coconut_jax.training.update_rule import Task, UpdateRule

if TYPE_CHECKING:
    from coconut_jax.rl.grpo import Options

ExampleIndices = Int[np.ndarray, " question"]
RolloutIndices = Int[np.ndarray, " rollout"]
Record = dict[str, Any]

FACTORIZATION_INTERVAL = 50  # The iterations between two SVDs of the value matrices.
MAX_ITERATIONS_WITHOUT_UPDATE = 50
# Sampling stores no activations, so a device holds this many times the rows of an update.
SAMPLING_ROW_FACTOR = 4
LOGGED_ROLLOUT_COUNT = 4


@dataclasses.dataclass(frozen=True)
class PolicyUpdate(UpdateRule):
    options: "Options"

    log_names: ClassVar = ("rollouts",)
    plotted_metric: ClassVar = "reward"  # The loss is near 0, since a group's advantages sum to 0.

    def count_kept_rollouts(self, batch_size: int) -> int:
        return math.ceil(self.options.kept_share * batch_size) * self.options.group_size

    def count_rows(self, batch_size: int) -> int:
        count = self.count_kept_rollouts(batch_size)
        return min(count, self.options.minibatch_size or count)

    def create_step(
        self,
        model: Transformer,
        optimizer: optax.GradientTransformation,
        partition: Partition,
        thinker: Thinker,
        loader: EpochLoader,
        task: Task | None,
    ) -> "PolicyStep":
        assert isinstance(thinker, ExploringThinker)
        assert task
        return PolicyStep(self, model, optimizer, partition, thinker, loader, task)


class PolicyStep(TrainStep):
    """A `TrainStep` whose input is `ExampleIndices`. `partition` divides a minibatch."""

    def __init__(
        self,
        rule: PolicyUpdate,
        model: Transformer,
        optimizer: optax.GradientTransformation,
        partition: Partition,
        thinker: ExploringThinker,
        loader: EpochLoader,
        task: Task,
    ) -> None:
        self._options = options = rule.options
        self._kept_count = rule.count_kept_rollouts(loader.batch_size)
        minibatch_size = rule.count_rows(loader.batch_size)
        self._has_several_minibatches = minibatch_size < self._kept_count  # They are shuffled.
        self._update_batcher = RolloutBatcher(
            loader,
            options.group_size,
            minibatch_size,
            partition.rows,
            thinker.can_share_prefill and not self._has_several_minibatches,
            task.max_new_tokens,
            is_aligned=model.backend.fused_attention is not None,
        )
        self._sampling_batcher = dataclasses.replace(
            self._update_batcher,
            rollout_count=loader.batch_size * options.group_size,
            max_rows=SAMPLING_ROW_FACTOR * partition.rows,
            shares_prefill=thinker.can_share_prefill,
            new_token_count=0,
        )
        seed = loader.curriculum.settings.seed
        super().__init__(model, optimizer, self._update_batcher.partition, seed, thinker)
        self._loader, self._task, self._thinker = loader, task, thinker
        self._layout = loader.curriculum.get_evaluation_layout(0)
        is_default = options.reward == REWARDS.default
        self._reward = self._score_answer if is_default else REWARDS.find(options.reward)
        self._advantage = ADVANTAGES.find(options.advantage)
        objective = OBJECTIVES.find(options.objective)
        self.loss = PolicyLoss(model, thinker, objective, options.clip_range, options.kl_weight)
        self._iterations_without_update = 0
        specs, replicated = sharding.make_specs(self.state_shapes), sharding.REPLICATED
        eos = loader.corpus.tokenizer.eos
        stop_criteria = StopCriteria((eos,), task.max_new_tokens, self._layout.eos_count)
        self._sample = jax.jit(
            functools.partial(sample_rollouts, model, thinker, stop_criteria),
            in_shardings=(specs.params, sharding.MICRO_BATCHES, replicated),
            out_shardings=replicated,
            compiler_options=devices.get_compiler_options(),
        )
        self._replay = jax.jit(
            self.loss.replay,
            in_shardings=(specs.params, sharding.MICRO_BATCHES),
            out_shardings=sharding.MICRO_BATCHES,
            compiler_options=devices.get_compiler_options(),
        )
        self._jitted = jax.jit(
            functools.partial(self.loss.apply_updates, optimizer, options.updates_per_batch),
            in_shardings=(specs, sharding.MICRO_BATCHES, replicated),
            out_shardings=(specs, replicated),
            donate_argnums=0,
            compiler_options=devices.get_compiler_options(training=True),
        )
        self._compute_derived_params = jax.jit(
            functools.partial(thinker.compute_derived_params, model.architecture), static_argnums=1
        )

    def compute_shape(self, loader: EpochLoader, stage: int, size: int | None) -> Shape:
        return self._update_batcher.shape

    def trace(self, shape: Shape) -> jax.stages.Traced:
        thoughts = None
        if isinstance(self._thinker.inner, DensityThinker):
            thoughts = np.zeros((0, shape.thoughts, self.model.architecture.width), np.float32)
        empty = np.zeros(0, np.float32)
        is_sampled = np.zeros((0, shape.text), bool)
        columns = empty.astype(np.uint32), empty, empty, is_sampled, thoughts
        experience = _gather_rows(self._update_batcher.make_micro_batches([]), *columns)
        experience = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), experience)
        with jax.set_mesh(self._mesh), self.model.use_matmul_precision():
            if self._has_several_minibatches:
                old = jax.eval_shape(self._replay, self.state_shapes.params, experience)
                experience = experience._replace(old=old)
            return self._jitted.trace(self.state_shapes, experience, np.float32(0))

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
        replies = self._reward_replies(indices, samples)
        rewards = np.array([reply["reward"] for reply in replies]).reshape(len(indices), -1)
        is_mixed = is_mixed_group(rewards)
        self._require_recent_update(is_mixed.any())
        names = sorted({name for reply in replies for name in reply if name != "text"})
        values = {name: np.mean([reply.get(name, 0) for reply in replies]) for name in names}
        # As in evaluation, pause tokens are inputs and do not count.
        thought_counts = samples.thought_counts * self._thinker.feeds_back
        values["mixed_share"] = is_mixed.mean()
        values["new_tokens"] = (thought_counts + (samples.tokens >= 0).sum(1)).mean()
        logs = {"rollouts": self._describe_rollouts(indices, samples, replies, rewards)}
        if not is_mixed.any():
            return state, StepMetrics(jnp.zeros(()), jnp.zeros(()), {}, values, logs)
        rng = np.random.default_rng([int(self._seed), update])
        if self._options.shuffle_rewards:
            rewards = rng.permuted(rewards, axis=1)
        advantages = self._compute_advantages(remove_rounding_error(rewards))
        minibatches = [
            self.make_experience(rows, samples, advantages, rollout_indices)
            for rollout_indices in self.select_minibatches(is_mixed, rng)
        ]
        state, metrics = self.apply_minibatches(state, minibatches, learning_rate)
        values |= {"kl": metrics.terms["kl"]} if "kl" in metrics.terms else {}
        return state, metrics._replace(method_metrics=values | metrics.method_metrics, logs=logs)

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
        local = self._sampling_batcher.make_micro_batches(rows, self._shards)
        batches = sharding.make_global_batch(local, sharding.MICRO_BATCHES)
        with self.model.use_matmul_precision():
            seed = np.random.SeedSequence([int(self._seed), update]).generate_state(1)[0]
            samples = jax.device_get(self._sample(params, batches, seed))
        return rows, jax.tree.map(lambda x: x[: len(rows)], samples)

    def select_minibatches(
        self, is_mixed: Bool[np.ndarray, " group"], rng: np.random.Generator
    ) -> list[RolloutIndices]:
        """Returns the rollouts of the first groups that can be kept, divided into minibatches."""
        is_candidate = is_mixed | (not self._options.drop_equal_groups)
        kept = np.flatnonzero(is_candidate.repeat(self._options.group_size))[: self._kept_count]
        kept = rng.permutation(kept) if self._has_several_minibatches else kept
        size = self._update_batcher.rollout_count
        return np.split(kept, range(size, len(kept), size))

    def make_experience(
        self,
        rows: Sequence[Row],
        samples: Samples,
        advantages: Float[np.ndarray, " batch"],
        indices: RolloutIndices,
    ) -> Experience:
        """Returns the rollouts at `indices` as global arrays, with their tokens as targets."""
        if not np.isfinite(advantages[indices]).all():
            raise CoconutError(f"The advantage {self._options.advantage} returned NaN or infinity.")
        rows, samples = [rows[i] for i in indices], jax.tree.map(lambda x: x[indices], samples)
        shape, filled_rows = self._update_batcher.shape, []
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
        local = _gather_rows(
            self._update_batcher.make_micro_batches(filled_rows, self._shards),
            samples.seeds,
            advantages[indices].astype(np.float32),
            compute_kl_weights(groups, is_sampled.sum(1)).astype(np.float32),
            is_sampled,
            samples.thoughts,
        )
        return sharding.make_global_batch(local, sharding.MICRO_BATCHES)

    def apply_minibatches(
        self, state: TrainState, minibatches: Sequence[Experience], learning_rate: float
    ) -> tuple[TrainState, StepMetrics]:
        """Trains on each of `minibatches`, which `state` sampled, and returns the mean metrics."""
        if self._has_several_minibatches:
            with self.model.use_matmul_precision():
                minibatches = [x._replace(old=self._replay(state.params, x)) for x in minibatches]
        compiled, all_metrics = self.compile(self._update_batcher.shape), []
        for experience in minibatches:
            state, metrics = compiled(state, experience, np.float32(learning_rate))
            all_metrics.append(metrics)
        return state, jax.tree.map(lambda *x: jnp.stack(x).mean(), *all_metrics)

    def _score_answer(self, example: Example, text: str) -> float:
        scorer = self._task.scorer
        answer = scorer.extract_marked_answer(self._layout.extract_answer_text(text))
        return scorer.is_correct(answer, example)

    def _reward_replies(self, indices: ExampleIndices, samples: Samples) -> list[Record]:
        """Returns each rollout's "text", with the result of `compute_reward`."""
        tokenizer = self._loader.corpus.tokenizer

        @functools.cache  # A group has few distinct replies.
        def reward_reply(index: int, tokens: tuple[int, ...]) -> Record:
            text = tokenizer.decode(token for token in tokens if token not in (-1, tokenizer.eos))
            example, name = self._task.examples[index], self._options.reward
            return {"text": text} | compute_reward(self._reward, name, example, text)

        example_indices = indices.repeat(self._options.group_size).tolist()
        return list(map(reward_reply, example_indices, map(tuple, samples.tokens.tolist())))

    def _compute_advantages(self, rewards: Rewards) -> Float[np.ndarray, " batch"]:
        with np.errstate(all="ignore"):  # A group that will be dropped may divide by 0.
            advantages = np.asarray(self._advantage(rewards), float)
        if advantages.shape != rewards.shape:
            raise CoconutError(
                f"The advantage {self._options.advantage} should return the shape of the rewards, "
                f"{rewards.shape}, not {advantages.shape}."
            )
        return advantages.ravel()

    def _describe_rollouts(
        self, indices: ExampleIndices, samples: Samples, replies: list[Record], rewards: Rewards
    ) -> list[Record]:
        """Returns rollouts of the first mixed group, evenly spaced from the best to the worst."""
        group, group_size = int(is_mixed_group(rewards).argmax()), self._options.group_size
        ranks = np.linspace(0, group_size - 1, min(group_size, LOGGED_ROLLOUT_COUNT)).round()
        rollouts = (
            group * group_size + np.argsort(-rewards[group], kind="stable")[ranks.astype(int)]
        )
        example = self._task.examples[indices[group]]
        return [
            {"question": example.question, "answer": example.answer}
            | {name: x if name == "text" else float(x) for name, x in replies[index].items()}
            | {"log_prob": float(samples.log_probs[index].sum())}
            for index in rollouts
        ]

    def _require_recent_update(self, has_mixed_group: bool | np.bool_) -> None:
        curriculum = self._loader.curriculum
        count = 0 if has_mixed_group else self._iterations_without_update + 1
        self._iterations_without_update = count
        if count >= min(MAX_ITERATIONS_WITHOUT_UPDATE, curriculum.total_updates):
            raise CoconutError(
                f"No group had mixed rewards in {count} batch(es), so there is nothing to learn "
                "from. Start from a run that solves some questions but not all, or raise "
                "--group_size or --exploration_scale."
            )


def compute_kl_weights(
    groups: Int[np.ndarray, " rollout"], token_counts: Int[np.ndarray, " rollout"]
) -> Float[np.ndarray, " rollout"]:
    """Returns the token weights that give the mean within each group, and then over the groups."""
    group_token_counts = np.bincount(groups, token_counts)
    return np.asarray(1 / (group_token_counts[groups] * np.count_nonzero(group_token_counts)))


def _gather_rows(batch: Batch, *columns: np.ndarray | None) -> Experience:
    """Returns `batch` with each row's entries of `columns`, and zeros for the rows that pad it."""

    def gather_column(x: np.ndarray) -> np.ndarray:
        padding = np.zeros((1, *x.shape[1:]), x.dtype)
        return np.concatenate([x, padding])[np.minimum(batch.row_index, len(x))]

    return Experience(batch, *jax.tree.map(gather_column, columns))

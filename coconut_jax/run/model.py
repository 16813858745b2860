"""A trained model, which is loaded once from its run directory and then answers questions."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from jaxtyping import Float

from coconut_jax.data.memory import Dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.sources import is_generated
from coconut_jax.inference import internals, tracing
from coconut_jax.inference.batches import Batching
from coconut_jax.inference.probe_inputs import (
    Replacements,
    create_examples,
    create_intervention,
    create_patch,
    list_reply_texts,
    to_vectors,
)
from coconut_jax.inference.reasoner import EncodedPrompts, Evaluation, Prediction, Reasoner, Reply
from coconut_jax.inference.sampling import Sampling
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.inference.voting import evaluate_vote_controls
from coconut_jax.methods.settings import MAX_LOOPS, MAX_THOUGHTS
from coconut_jax.model import factory
from coconut_jax.model.interventions import Hook, Segment
from coconut_jax.run import notes
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.questions import Questions, read_training_hashes, select_questions
from coconut_jax.run.results import Checkpoint, ModelInfo, Score, ScoreContext
from coconut_jax.run.saved import SavedRun
from coconut_jax.run.trained_on import TrainingHashes
from coconut_jax.runtime import devices, sharding
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import check_type, require_in_range
from coconut_jax.runtime.public import public_api
from coconut_jax.thinking.context import Patch
from coconut_jax.thinking.soft import MAX_SOFT_TOKENS, HaltingSoftThinker, SoftThinker
from coconut_jax.thinking.thinker import compute_param_shapes
from coconut_jax.tokens.layout import Layout


@public_api
def load(workdir: str | Path, *, step: int | None = None, mesh: str | None = None) -> "Model":
    """Opens a run, with its last stage's best checkpoint or, if it is unfinished, its latest.

    Args:
        workdir: The run directory. Opening it imports no user code.
        step: Opens the weights after this update instead: the last of a stage, or a checkpoint's.
        mesh: As for `train`. By default, the weights are sharded only if they are large.

    Example:
        model = coconut_jax.load("runs/first")
        print(model.ask(["Is Tom a lempus or scrompus?"])[0].answer)
    """
    config = RunDirectory(workdir).read_config()
    shapes = compute_param_shapes(config.curriculum.stages[0].thinker, config.architecture)
    with (
        devices.use_mesh(mesh),
        devices.shard_if_large(sharding.count_bytes_per_device(shapes), mesh),
    ):
        run = SavedRun.open_reported(workdir) if step is None else SavedRun.open_step(workdir, step)
        return Model(run)


class CallOptions(TypedDict, total=False):
    """The keyword arguments of every method of `Model` that takes questions. See `Model.ask`."""

    thoughts: int | None
    patch: Replacements | None
    hooks: Sequence[Hook] | None
    block_attention: Sequence[tuple[Segment, Segment]] | None
    loops: int | None
    exit_threshold: float | None
    exit_probability: float | None


class Model:
    """The result of `load`. It holds the weights that inference needs, and no optimizer state.

    Attributes:
        config: The run's settings, architecture and data.
        params: The weights, as nested dictionaries of JAX arrays.
        tokenizer: With `encode(texts)` and `decode(ids)`.
    """

    def __init__(self, run: SavedRun) -> None:
        """The parameters of `run` must be on the current mesh."""
        self.directory, self.config = run.directory, run.config
        self.checkpoint, self.complete = run.checkpoint, run.complete
        self.thinker = run.thinker
        self.params = run.thinker.select_inference_params(run.params)
        self.tokenizer = run.directory.read_tokenizer()
        self._mesh = devices.format_mesh_flag()

    @public_api
    def ask(
        self,
        questions: Sequence[str],
        *,
        samples: int | None = None,
        temperature: float | None = None,
        sampler: str | None = None,
        seed: int = 0,
        soft_tokens: int | None = None,
        **options: Unpack[CallOptions],
    ) -> list[Reply]:
        """Answers each question, by default greedily.

        Lengths are rounded up, so only the first call at each length compiles.

        Args:
            questions: The texts of the questions.
            thoughts: The number of thoughts. By default, the checkpoint's own.
            patch: From a thought's index, counted from 0, to a vector that replaces it, or to one
                for each question, or to a function from that thought's (question, width) array to
                its replacement. The later thoughts are computed from the patched one.
            hooks: A list of `Hook`s, which change activations inside the model.
            block_attention: Pairs of segments. Queries in the first ignore keys in the second.
            loops, exit_threshold, exit_probability: As for `evaluate`.
            samples: Samples this many replies, and returns the first with the most common answer.
            temperature: With the sampler "thoughts", the standard deviation of the noise on each
                thought. With the others, the sampling temperature of the text. By default, 0.6.
            sampler: "thoughts", "text", "policy" for a stochastic method's own randomness, or
                "exploration" for that of its training. By default, the first that the method has of
                "policy", "thoughts" and "text".
            seed: Seeds the samples.
            soft_tokens: A `cot` or `coconut` model thinks in mixtures of this many tokens.

        Returns:
            A reply for each question, with its `text` and its `answer`.

        Example:
            vectors = model.thoughts(questions)
            replies = model.ask(questions, patch={0: vectors[::-1, 0]})
        """
        sampling = Sampling.from_flags(samples, temperature, seed, sampler)
        with self._prepare_call(
            questions, sampling=sampling, soft_tokens=soft_tokens, **options
        ) as inputs:
            reasoner, prompts, patch = inputs
            return reasoner.generate_replies(prompts, patch)[0] if prompts.rows else []

    @public_api
    def thoughts(
        self, questions: Sequence[str], **options: Unpack[CallOptions]
    ) -> Float[np.ndarray, "question thought width"]:
        """Returns the thought vectors. The arguments are those of `ask`.

        For a model that halts early, these include the unused thoughts, which `ask` omits.
        """
        with self._prepare_call(questions, **options) as (reasoner, prompts, patch):
            if not prompts.rows:
                return np.zeros((0, reasoner.layout.thoughts, self.config.architecture.width))
            return reasoner.compute_thoughts(prompts, patch)

    @public_api
    def trace_activations(
        self, questions: Sequence[str], **options: Unpack[CallOptions]
    ) -> tracing.Trace:
        """Returns the hidden states and attention weights of each question, thought and reply.

        The arguments are those of `ask`. A trace that would not fit in memory is refused.

        Example:
            trace = model.trace_activations(questions)
            print(trace.tokens[0], trace.attentions[0][-1].mean(0))
        """
        with self._prepare_call(questions, **options) as (reasoner, prompts, patch):
            if not prompts.rows:
                return tracing.Trace([], [], [], [])
            return tracing.trace_activations(reasoner, prompts, patch)

    @public_api
    def compute_logits(
        self, vectors: Any, *, normalize: bool = False
    ) -> Float[np.ndarray, "... vocabulary"]:
        """Applies the output head to `vectors`, an array of shape (..., width): the logit lens.

        Args:
            normalize: Whether the final norm is applied first. An inner layer's hidden states need
                it. Thoughts and the last hidden states have had it.
        """
        array = to_vectors(vectors, self.config.architecture.width)
        with self.use_mesh():
            return tracing.compute_logits(self.create_reasoner(), array, normalize)

    @public_api
    def compute_log_probs(
        self,
        questions: Sequence[str],
        replies: Sequence[str | Reply],
        **options: Unpack[CallOptions],
    ) -> Float[np.ndarray, " question"]:
        """Returns the log-probability that each reply's text, and then <eos>, follows the thoughts.

        A reply is a result of `ask`, or a text such as "### 18". The rest is as for `ask`.
        """
        with self._prepare_call(questions, **options) as (reasoner, prompts, patch):
            if not (texts := list_reply_texts(replies, len(prompts.rows))):
                return np.zeros(0)
            return tracing.map_replies(
                internals.compute_reply_log_probs, reasoner, prompts, patch, texts
            )

    @public_api
    def compute_thought_gradients(
        self,
        questions: Sequence[str],
        replies: Sequence[str | Reply],
        **options: Unpack[CallOptions],
    ) -> Float[np.ndarray, "question thought width"]:
        """Returns the gradient of `compute_log_probs` with respect to each thought.

        It is the total derivative, which includes the effect through the later thoughts. A patched
        thought is a constant, so no gradient passes through it to the earlier ones.
        """
        with self._prepare_call(questions, **options) as (reasoner, prompts, patch):
            texts = list_reply_texts(replies, len(prompts.rows))
            shape = len(texts), reasoner.layout.thoughts, self.config.architecture.width
            if 0 in shape:
                return np.zeros(shape)
            return tracing.map_replies(
                internals.compute_thought_gradients, reasoner, prompts, patch, texts
            )

    @contextlib.contextmanager
    def _prepare_call(
        self,
        questions: Sequence[str],
        patch: Replacements | None = None,
        hooks: Sequence[Hook] | None = None,
        block_attention: Sequence[tuple[Segment, Segment]] | None = None,
        **reasoner_options: Any,
    ) -> Iterator[tuple[Reasoner, EncodedPrompts, Patch | None]]:
        """Validates and encodes a call's arguments, and enters the mesh of the weights."""
        examples = create_examples(questions)
        with self.use_mesh():
            reasoner = self.create_reasoner(
                batching=Batching(bucket_shapes=True), **reasoner_options
            )
            reasoner = reasoner.without_skipped_loops() if hooks else reasoner
            intervention = create_intervention(hooks, block_attention, reasoner.model.architecture)
            prompts = reasoner.encode_prompts(examples)
            yield reasoner, prompts, create_patch(patch, prompts, reasoner, intervention)

    def use_mesh(self) -> contextlib.AbstractContextManager[None]:
        """Makes the mesh of the weights the current one, which a `Reasoner` needs."""
        return devices.use_mesh(self._mesh)

    def create_reasoner(
        self,
        thoughts: int | None = None,
        batching: Batching | None = None,
        sampling: Sampling | None = None,
        soft_tokens: int | None = None,
        **loop_options: Any,
    ) -> Reasoner:
        """Returns a reasoner with this number of `thoughts`, or with the checkpoint's own."""
        config, stage = self.config, self.checkpoint.stage
        require_in_range("thoughts", thoughts, 0, MAX_THOUGHTS)
        layout = config.curriculum.get_evaluation_layout(stage)
        if thoughts and not (layout.markers or layout.thoughts or soft_tokens):
            raise CoconutError(
                f"This {config.settings.method} run has no thoughts. Drop --thoughts."
            )
        backbone = factory.make_model(
            config.architecture, factory.choose_dtype(config.settings.dtype)
        )
        reasoner = config.create_reasoner(
            stage, backbone, self.params, self.tokenizer, batching or Batching()
        )
        reasoner = self._set_loops(dataclasses.replace(reasoner, sampling=sampling), **loop_options)
        if soft_tokens is not None:
            reasoner = self._use_soft_thoughts(reasoner, soft_tokens)
        return reasoner if thoughts is None else reasoner.with_thoughts(thoughts)

    def _set_loops(
        self,
        reasoner: Reasoner,
        loops: int | None = None,
        exit_threshold: float | None = None,
        exit_probability: float | None = None,
    ) -> Reasoner:
        architecture = self.config.architecture
        require_in_range("loops", check_type("loops", loops, int | None), 1, MAX_LOOPS)
        rules = {"exit_threshold": exit_threshold, "exit_probability": exit_probability}
        for name, value in rules.items():
            require_in_range(name, check_type(name, value, float | None), 1e-9, 1)
        exit_rule = {name: value for name, value in rules.items() if value}
        if not architecture.loops:
            if loops or exit_rule:
                raise CoconutError("This run has no loops. Train with --loops to get them.")
            return reasoner
        if exit_probability and (exit_threshold or architecture.family != "ouro"):
            raise CoconutError(
                "--exit_probability needs Ouro's exit gate, and no --exit_threshold."
            )
        return reasoner.with_loops(loops or architecture.loops, architecture.loops, **exit_rule)

    def _use_soft_thoughts(self, reasoner: Reasoner, tokens: int) -> Reasoner:
        """Returns `reasoner` with soft thoughts, each a mixture of `tokens` embeddings.

        A cot model thinks until it predicts the answer mark, or for its longest proof's length.
        """
        require_in_range("soft_tokens", tokens, 1, MAX_SOFT_TOKENS)
        method = self.config.settings.method
        if method == "coconut":
            return dataclasses.replace(reasoner, thinker=SoftThinker(top_k=tokens))
        if method != "cot":
            raise CoconutError(f"--soft_tokens is for cot and coconut runs, and not {method}.")
        max_thoughts = self.config.longest_reasoning or self.config.decode_limit
        layout = Layout(dropped=self.config.longest_proof, thoughts=max_thoughts)
        return dataclasses.replace(
            reasoner,
            layout=layout,
            thinker=HaltingSoftThinker(top_k=tokens, stop_token=reasoner.answer_token),
        )

    @functools.cached_property
    def trained_on(self) -> TrainingHashes:
        return read_training_hashes(self.directory)

    def select_questions(
        self, dataset: Dataset | None, split: str, options: DataOptions
    ) -> Questions:
        """Returns the questions to score, from `dataset` or else from the run's own data."""
        return select_questions(self.directory, self.trained_on, dataset, split, options)

    def score(
        self, questions: Questions, **reasoner_options: Any
    ) -> tuple[Score, list[Prediction]]:
        """Evaluates `questions`. `reasoner_options` are the arguments of `create_reasoner`."""
        with self.use_mesh():
            reasoner = self.create_reasoner(**reasoner_options)
            reasoner = dataclasses.replace(reasoner, scorer=choose_scorer(questions.dataset))
            evaluation = reasoner.evaluate(questions.examples)
            votes = evaluate_vote_controls(reasoner, questions.examples, evaluation)
        score = Score(
            dataset=questions.dataset,
            title=questions.title,
            generated=is_generated(questions.dataset),
            **self.describe(),
            split=questions.split,
            **evaluation.summary,
            **self.compute_score_context(questions, reasoner, evaluation),
        )
        if votes:
            score["sampling"], score["pass_at_k"] = votes, votes["vote"]["pass_at"]
        return score, evaluation.predictions

    def compute_score_context(
        self, questions: Questions, reasoner: Reasoner, evaluation: Evaluation
    ) -> ScoreContext:
        texts = [example.question for example in questions.examples]
        return ScoreContext(
            left_out=questions.left_out,
            majority=reasoner.scorer.compute_baseline(questions.examples),
            notes=[
                *notes.check_questions(questions),
                *notes.check_answers(evaluation, reasoner),
                *self.list_notes(texts, reasoner.layout.thoughts),
            ],
        )

    def list_notes(self, questions: Sequence[str], thoughts: int | None = None) -> list[str]:
        """Returns notes if training never had this number of `thoughts`, or many of the words."""
        stage = self.checkpoint.stage
        if thoughts is None:
            thoughts = self.config.curriculum.get_evaluation_layout(stage).thoughts
        return [
            *notes.check_thought_count(self.config, stage, thoughts),
            *notes.check_vocabulary(self.config, self.tokenizer, questions),
        ]

    def describe(self) -> ModelInfo:
        return ModelInfo(
            method=self.config.settings.method,
            preset=self.config.settings.preset,
            complete=self.complete,
            checkpoint=Checkpoint(step=self.checkpoint.step, stage=self.checkpoint.stage),
            workdir=str(self.directory.path),
        )

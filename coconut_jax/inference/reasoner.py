"""`Reasoner`, which generates a model's replies to questions and scores them."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np
from jaxtyping import Float

from coconut_jax.data.example import Example
from coconut_jax.inference.batches import EXACT_SHAPES, Batching, BatchOutputs, map_rows
from coconut_jax.inference.decode import Decoded, StopCriteria, compute_thoughts, decode
from coconut_jax.inference.intervals import Accuracy, compute_accuracy
from coconut_jax.inference.sampling import Sampling, SamplingInputs, decode_samples, derive_seeds
from coconut_jax.inference.scoring import DEFAULT_SCORER, Scorer
from coconut_jax.model.loops import set_loop_count
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.context import Patch
from coconut_jax.thinking.thinker import COCONUT, Thinker, compute_param_shapes
from coconut_jax.thinking.wrapper import unwrap_thinker
from coconut_jax.tokens.layout import Encoded, Layout, Row, encode_examples, require_fits_context
from coconut_jax.tokens.tokenizer import Tokenizer

Prediction = dict[str, Any]  # A line of a predictions file, with the example's extra fields.


class TokenProbability(TypedDict):
    token: str
    probability: float


class Reply(NamedTuple):
    """A model's output for one question.

    Attributes:
        text: All generated text.
        answer: The part of `text` after the answer mark.
        thoughts: For each thought, the most probable tokens under the output head.
        new_tokens: The number of thoughts and generated tokens, including <eos>, as in the paper.
            With sampling, it is the sum over all samples.
        samples: With sampling, the answer of each sample.
        mean_loops: For a looped model, the loops that a position used on average.
    """

    text: str
    answer: str
    thoughts: list[list[TokenProbability]]
    new_tokens: int
    samples: Sequence[str] = ()
    mean_loops: float | None = None


# The fields of a prediction, apart from the example's extra fields.
PREDICTION_FIELDS = ("question", "expected", "steps", "correct", *Reply._fields)


class Summary(Accuracy):
    scoring: str  # The name of the scorer.
    accuracy_by_steps: dict[str, float]  # By the number of reasoning steps.
    thoughts: float  # The thought count, or its mean if the model decides when to stop.
    new_tokens: float
    seconds_per_question: float
    mean_loops: NotRequired[float]
    thoughts_by_steps: NotRequired[dict[str, dict[str, float]]]


class Evaluation(NamedTuple):
    summary: Summary
    predictions: list[Prediction]

    @property
    def outcomes(self) -> list[bool]:
        return [prediction["correct"] for prediction in self.predictions]


class EncodedPrompts(NamedTuple):
    """Tokenized questions, as rows without reasoning steps or answers."""

    rows: list[Row]
    generated_prefixes: list[list[int]]  # The tokens that the model generated before <bot>.
    has_thoughts: list[bool]  # False for a row that generated no <bot> within the context.
    max_new_tokens: int
    seconds: float  # The time that generating the prefixes took.


@dataclasses.dataclass(frozen=True)
class Reasoner:
    """A model and its weights, with the layout and thinker of one curriculum stage.

    Call its methods inside `devices.use_mesh`.
    """

    model: Transformer
    params: Params
    tokenizer: Tokenizer
    layout: Layout  # The same for every question, so that it leaks nothing about a proof.
    max_new_tokens: int
    thinker: Thinker = COCONUT
    scorer: Scorer = DEFAULT_SCORER
    generates_prefix: bool = False  # Whether the model generates text before its thoughts.
    batching: Batching = EXACT_SHAPES
    sampling: Sampling | None = None  # If set, each reply is chosen by majority vote.
    loop_count: int | None = None  # Set by `with_loops`.

    @property
    def makes_thoughts(self) -> bool:
        """Whether the model computes thoughts that depend on the question, unlike pause tokens."""
        return self.thinker.feeds_back and self.layout.thoughts > 0

    def choose_sampler(self) -> str:
        """Returns the sampler that `sampling` names, or else the method's default.

        A `WrapperThinker` does not change the default, so pass@k compares with its source run's.
        """
        is_available = {
            "policy": unwrap_thinker(self.thinker).is_stochastic,
            "thoughts": self.makes_thoughts,
            "text": True,
            "exploration": self.thinker is not unwrap_thinker(self.thinker),
        }
        names = [name for name in is_available if is_available[name]]
        sampler = (self.sampling and self.sampling.sampler) or names[0]
        if sampler not in names:
            raise CoconutError(
                f"This model has no --sampler={sampler}. Choose from: {', '.join(names)}."
            )
        return sampler

    @property
    def answer_token(self) -> int:
        """The last token of the layout's answer mark, or -1 if it has no mark."""
        text = self.layout.answer_mark.strip()
        return self.tokenizer.encode([text])[0][-1] if text else -1

    def with_thoughts(self, count: int) -> "Reasoner":
        """Returns a copy that uses exactly `count` thoughts for every question."""
        layout = dataclasses.replace(self.layout, thoughts=count)
        return dataclasses.replace(self, layout=layout, thinker=self.thinker.with_fixed_count())

    def with_loops(self, count: int, capacity: int = 0, **exit_rule: float) -> "Reasoner":
        """Returns a copy that runs `count` loops. All counts up to `capacity` share one program.

        `exit_rule` has the fields `exit_threshold` or `exit_probability` of `Architecture`.
        """
        current, fields = self.model.architecture, dict[str, Any](exit_rule)
        architecture = dataclasses.replace(
            current, loops=max(count, capacity), min_loops=0, backprop_loops=0, **fields
        )
        if len({str(compute_param_shapes(self.thinker, x)) for x in (current, architecture)}) > 1:
            raise CoconutError(
                "This method has weights for each depth, so it cannot change --loops."
            )
        model = self.model.clone(architecture=architecture)
        params = set_loop_count(self.params, np.asarray(count, np.int32))
        return dataclasses.replace(self, model=model, params=params, loop_count=count)

    def without_skipped_loops(self) -> "Reasoner":
        """Returns a copy in which every depth of the architecture is a layer that runs."""
        return self.with_loops(self.loop_count) if self.loop_count else self

    def evaluate(self, examples: Sequence[Example]) -> Evaluation:
        """Generates a reply to each of `examples`, and scores it."""
        return self.score_replies(examples, *self.generate_replies(self.encode_prompts(examples)))

    def encode_prompts(self, examples: Sequence[Example]) -> EncodedPrompts:
        """Tokenizes the questions of `examples`, and generates their prefixes if the model has any.

        An example's steps and answer affect only the maximum number of generated tokens.
        """
        tokenizer, context = self.tokenizer, self.model.architecture.context
        full_layout = dataclasses.replace(self.layout, dropped=0)
        rows, max_new_tokens = [], self.max_new_tokens
        for example, encoded in zip(examples, encode_examples(tokenizer, examples), strict=True):
            require_fits_context(
                example.origin, self.layout.arrange(tokenizer, encoded).length, context
            )
            max_new_tokens = max(
                max_new_tokens,
                len(full_layout.get_generated_tokens(full_layout.arrange(tokenizer, encoded))),
            )
            rows.append(self.layout.arrange(tokenizer, Encoded(encoded.question, [], [])))
        prompts = EncodedPrompts(
            rows, [[]] * len(rows), [True] * len(rows), min(max_new_tokens, context), 0.0
        )
        return self._generate_prefixes(prompts) if self.generates_prefix and rows else prompts

    def generate_replies(
        self, prompts: EncodedPrompts, patch: Patch | None = None
    ) -> tuple[list[Reply], float]:
        """Returns the reply to each of `prompts`, and the total decoding time in seconds.

        `patch` replaces some thoughts.
        """
        if self.sampling:
            patch = self.pad_patch(len(prompts.rows), patch)
            return self._generate_by_vote(prompts, patch, self.sampling)
        decoded, seconds = self.decode_greedily(prompts, patch)
        replies = [
            self._build_reply(prefix, Decoded(*fields) if has_thoughts else None)
            for prefix, has_thoughts, *fields in zip(
                prompts.generated_prefixes, prompts.has_thoughts, *decoded, strict=True
            )
        ]
        return replies, prompts.seconds + seconds

    def decode_greedily(self, prompts: EncodedPrompts, patch: Patch | None) -> BatchOutputs:
        """Returns the `Decoded` arrays of all `prompts`, and the time in seconds."""
        stop_criteria = self._create_stop_criteria(prompts)
        patch = self.pad_patch(len(prompts.rows), patch)
        return self.map_rows(
            decode, stop_criteria, prompts.rows, patch, new_token_count=stop_criteria.limit
        )

    def _create_stop_criteria(self, prompts: EncodedPrompts) -> StopCriteria:
        suppressed_token_ids = self.layout.get_suppressed_token_ids(self.tokenizer)
        return StopCriteria(
            (self.tokenizer.eos,),
            prompts.max_new_tokens,
            self.layout.eos_count,
            suppressed_token_ids,
        )

    def compute_thoughts(
        self, prompts: EncodedPrompts, patch: Patch | None = None
    ) -> Float[np.ndarray, "question thought width"]:
        """Returns the thought vectors of `prompts`. `patch` replaces some of them."""
        patch = self.pad_patch(len(prompts.rows), patch)
        vectors = self.map_rows(compute_thoughts, None, prompts.rows, patch).arrays
        return np.asarray(vectors[:, : self.layout.thoughts])

    def score_replies(
        self, examples: Sequence[Example], replies: Sequence[Reply], seconds: float
    ) -> Evaluation:
        """Scores `replies` against `examples`. `seconds` is the time that generating them took."""
        predictions = []
        for reply, example in zip(replies, examples, strict=True):
            prediction = self.scorer.grade_answer(reply.answer, example) | reply._asdict()
            if not reply.samples:
                del prediction["samples"]
            if reply.mean_loops is None:
                del prediction["mean_loops"]
            predictions.append(example.get_extra_fields(taken=PREDICTION_FIELDS) | prediction)
        groups = group_by_step_count(predictions)
        summary = Summary(
            **compute_accuracy([prediction["correct"] for prediction in predictions]),
            scoring=self.scorer.name,
            accuracy_by_steps={steps: group["accuracy"] for steps, group in groups.items()},
            thoughts=self.layout.thoughts,
            new_tokens=float(np.mean([reply.new_tokens for reply in replies])),
            seconds_per_question=seconds / len(examples),
        )
        if self.loop_count:
            summary["mean_loops"] = float(np.mean([reply.mean_loops or 0 for reply in replies]))
        has_variable_thought_count = self.thinker != self.thinker.with_fixed_count()
        if has_variable_thought_count:
            summary["thoughts"] = float(np.mean([len(reply.thoughts) for reply in replies]))
            summary["thoughts_by_steps"] = groups
        return Evaluation(summary, predictions)

    def map_rows(
        self,
        function: Callable[..., Any],
        static_argument: Hashable,
        rows: Sequence[Row],
        *row_arrays: Any,
        new_token_count: int = 0,
        scored_token_count: int = 0,
    ) -> BatchOutputs:
        """Calls `batches.map_rows` with this reasoner's model, thinker, weights and batching."""
        model, thinker, params = self.model, self.thinker, self.params
        return map_rows(
            function,
            model,
            thinker,
            static_argument,
            params,
            rows,
            *row_arrays,
            new_token_count=new_token_count,
            batching=self.batching._replace(scored_token_count=scored_token_count),
        )

    def _generate_by_vote(
        self, prompts: EncodedPrompts, patch: Patch, sampling: Sampling
    ) -> tuple[list[Reply], float]:
        """Samples replies to each of `prompts`, and returns one with the majority answer."""
        rows, sampler = prompts.rows, "text" if sampling.answer_only else self.choose_sampler()
        is_noisy, is_stochastic = sampler == "thoughts", sampler in ("policy", "exploration")
        stop_criteria = self._create_stop_criteria(prompts)
        sampling_inputs = SamplingInputs(
            derive_seeds([row.prompt for row in rows], sampling.seed),
            noise=np.full(len(rows), sampling.temperature if is_noisy else 0, np.float32),
            temperature=np.full(len(rows), 0 if is_noisy else sampling.temperature, np.float32),
            trigger_token=np.full(
                len(rows), self.answer_token if sampling.answer_only else -1, np.int32
            ),
        )
        sampling_reasoner = dataclasses.replace(
            self,
            thinker=self.thinker if sampler == "exploration" else unwrap_thinker(self.thinker),
            batching=self.batching._replace(samples=sampling.samples),
        )
        static_argument, winners = (stop_criteria, sampling.samples, is_stochastic), []
        decoded, seconds = sampling_reasoner.map_rows(
            decode_samples,
            static_argument,
            rows,
            patch,
            sampling_inputs,
            new_token_count=stop_criteria.limit,
        )
        for prefix, has_thoughts, *samples in zip(
            prompts.generated_prefixes, prompts.has_thoughts, *decoded, strict=True
        ):
            replies = [
                self._build_reply(prefix, Decoded(*fields) if has_thoughts else None)
                for fields in zip(*samples, strict=True)
            ]
            answers = [reply.answer for reply in replies]
            winner = replies[answers.index(self.scorer.find_most_frequent(answers)[0])]
            token_count = sum(reply.new_tokens for reply in replies)
            winners.append(winner._replace(new_tokens=token_count, samples=answers))
        return winners, prompts.seconds + seconds

    def pad_patch(self, row_count: int, patch: Patch | None) -> Patch:
        """Returns `patch` padded to all thought positions, or an empty patch if it is None.

        So calls with and without a patch share one compiled program.
        """
        thought_count = max(self.layout.thoughts, self.batching.min_thought_count)
        if patch is None:
            vectors = np.broadcast_to(
                np.float32(0), (row_count, thought_count, self.model.architecture.width)
            )
            return Patch(np.zeros((row_count, thought_count), bool), vectors)
        padding = (0, 0), (0, thought_count - patch.mask.shape[1])
        arrays = jax.tree.map(lambda x: np.pad(x, (*padding, (0, 0))[: x.ndim]), patch[:3])
        return Patch(*arrays)._replace(intervention=patch.intervention)

    def _generate_prefixes(self, prompts: EncodedPrompts) -> EncodedPrompts:
        """Generates text up to <bot> for each of `prompts`, and appends it to the row's prompt."""
        start, context = self.tokenizer.start, self.model.architecture.context
        questions = [Row(row.prompt[:-1], 0, [], []) for row in prompts.rows]
        stop_criteria = StopCriteria((self.tokenizer.eos, start), prompts.max_new_tokens)
        decoded, seconds = self.map_rows(
            decode, stop_criteria, questions, new_token_count=stop_criteria.limit
        )
        rows, prefixes, has_thoughts = [], [], []
        for row, tokens in zip(prompts.rows, decoded.tokens, strict=True):
            generated = tokens[tokens >= 0].tolist()
            starts_thoughts = generated[-1] == start and row.length + len(generated) <= context
            rows.append(
                row._replace(prompt=row.prompt[:-1] + generated) if starts_thoughts else row
            )
            prefixes.append(generated[:-1] if starts_thoughts else generated)
            has_thoughts.append(starts_thoughts)
        return EncodedPrompts(rows, prefixes, has_thoughts, prompts.max_new_tokens, seconds)

    def _build_reply(self, prefix: list[int], decoded: Decoded | None) -> Reply:
        """Builds a reply from the generated `prefix` and, if <bot> followed it, `decoded`."""
        tokens, thoughts = list(prefix), []
        if decoded:
            tokens += decoded.tokens[decoded.tokens >= 0].tolist()
            thoughts = [
                self._list_top_tokens(decoded.thought_tokens[i], decoded.thought_probabilities[i])
                for i in range(decoded.thoughts)
            ]
        text = self.tokenizer.decode(token for token in tokens if token != self.tokenizer.eos)
        # Pause tokens are inputs, so they do not count as new tokens.
        generated_thought_count = len(thoughts) if self.thinker.feeds_back else 0
        return Reply(
            text,
            self.scorer.extract_marked_answer(self.layout.extract_answer_text(text)),
            thoughts,
            generated_thought_count + len(tokens),
            mean_loops=(decoded and round(float(decoded.mean_loops), 2)) or self.loop_count,
        )

    def _list_top_tokens(self, tokens: Any, probabilities: Any) -> list[TokenProbability]:
        return [
            TokenProbability(
                token=self.tokenizer.decode_token(token), probability=round(probability, 4)
            )
            for token, probability in zip(tokens.tolist(), probabilities.tolist(), strict=True)
        ]


def group_by_step_count(predictions: Sequence[Prediction]) -> dict[str, dict[str, float]]:
    """Returns the mean thought count, accuracy and number of `predictions` for each step count."""
    groups = collections.defaultdict(list)
    for prediction in predictions:
        groups[prediction["steps"]].append(prediction)
    return {
        str(steps): {
            "thoughts": float(
                np.mean([len(prediction.get("thoughts", ())) for prediction in groups[steps]])
            ),
            "accuracy": float(np.mean([prediction["correct"] for prediction in groups[steps]])),
            "examples": len(groups[steps]),
        }
        for steps in sorted(groups)
    }

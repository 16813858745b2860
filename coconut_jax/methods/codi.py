"""CODI (Shen et al., 2025): one model is its own teacher, and so needs no curriculum.

    teacher:  question  all steps but the last            "### " answer  <eos>
    student:  question  <bot>  projected thoughts  <eot>  "### " answer  <eos>

The distillation loss is the distance between the student's and the teacher's hidden states, in each
layer, at the token before the answer.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.cot import create_cot_stage
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.attention import MASKED_POSITION
from coconut_jax.model.ops.matmul import get_precision
from coconut_jax.model.ops.packing import Packing, gather_tokens
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.runtime.flags import Range
from coconut_jax.thinking.context import HiddenState, Slot
from coconut_jax.thinking.rollout import Rollout, read_text
from coconut_jax.thinking.thinker import (
    Lesson,
    Term,
    Terms,
    Thinker,
    compute_cross_entropy,
    replace_loss,
    text_loss,
)
from coconut_jax.tokens.batching import Prompt
from coconut_jax.tokens.layout import Encoded, Layout, Row, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tokens.words import find_first_digit, find_last_word

States = Float[Array, "batch layer width"]

ANSWER_PROMPT = "The answer is:"  # It precedes the answer in the authors' rows.
# To start as the identity, the projection adds SHIFT to its input, so that GELU is nearly linear.
# Each matrix starts as GAIN times the identity, so that Muon's first updates are small relative to
# it. The layer norm cancels that factor.
SHIFT, GAIN = 2.0, 8.0

PAPER_RECIPE = {
    "chain_thoughts": 6,
    "mean_markers": True,
    "omitted_prompt_tokens": 3,  # "The answer is:" has four tokens, and our "###" has one.
    "lora_rank": 128,
    "epochs": 40,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "clip_norm": 2.0,
    "warmup_share": 0.03,
    "cooldown": 0.97,
    "cosine": True,
}
# `thoughts_per_step` overrides the 2 of `tiny`: CODI is known to converge only with 1.
SCRATCH_RECIPE = {"distillation_weight": 20.0, "thoughts_per_step": 1, "pretraining_share": 0.1}
SCRATCH_RECIPES = dict.fromkeys(("tiny", "small"), SCRATCH_RECIPE)
# GSM8k is from Shen et al., 2025. The three transfer results are from Wei et al., 2025.
PUBLISHED_RESULTS = {
    "gsm8k_aug": PublishedResult(43.7),
    "gsm8k_aug/svamp": PublishedResult(41.7),
    "gsm8k_aug/gsm_hard": PublishedResult(9.4),
    "gsm8k_aug/multiarith": PublishedResult(93.0),
}


@dataclasses.dataclass(frozen=True)
class Options:
    distillation_weight: Annotated[float, Range(0, 1e6)] = 1.0
    """The weight of the distillation term. Under tiny and small, the default is 20."""
    omitted_prompt_tokens: Annotated[int, Range(0, 100)] = 0
    """Added to each example's token count in the mean losses. Under paper, the default is 3."""
    pretraining_share: Annotated[float, Range(0, 0.9)] = 0.0
    """The share of epochs in which a new model first learns CoT. Under tiny and small, 0.1."""


def list_used_settings(settings: Settings) -> set[str]:
    return {
        "chain_thoughts",
        *(() if settings.chain_thoughts else ("max_stage", "thoughts_per_step")),
    }


@register(
    "codi",
    options=Options,
    list_used_settings=list_used_settings,
    recipes={"paper": PAPER_RECIPE | {"lora_embeddings": False}, **SCRATCH_RECIPES},
    published=PUBLISHED_RESULTS,
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    loss = SelfDistillation(options.distillation_weight, options.omitted_prompt_tokens)
    thinker = Codi(loss=loss, starts_as_identity=not settings.model)
    return build_distillation_stages(settings, options, thinker, AuthorsLayout)


def build_distillation_stages(
    settings: Settings, options: Options, thinker: Thinker, authors_layout: Callable[..., Layout]
) -> list[Stage]:
    """Returns the distillation stage, after a CoT stage if the model starts from random weights.

    The method assumes a pretrained model: without the CoT stage, the teacher learns to use its
    steps too slowly to guide the student. An imported model gets the `authors_layout`.
    """
    layout = authors_layout if settings.imported else TeacherLayout
    thoughts = settings.total_thoughts
    stage = Stage(lambda level, steps: layout(steps, thoughts, markers=True), thinker)
    is_pretrained = settings.model or settings.init_from
    if is_pretrained or not options.pretraining_share or settings.epochs == 1:
        return [stage]
    cot_epochs = max(int(options.pretraining_share * settings.epochs), 1)
    cot_stage = create_cot_stage(cot_epochs, replace_loss(thinker, text_loss))
    return [cot_stage, dataclasses.replace(stage, resets="stage")]


@dataclasses.dataclass(frozen=True)
class TeacherLayout(Layout):
    """Adds the teacher's text as a view. It omits the last step, which states the answer."""

    def build_row(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        row, steps = self.arrange(tokenizer, example), concatenate_tokens(example.steps[:-1])
        offset = (
            0 if example.is_dummy else _find_distilled_token(tokenizer, tuple(example.answer[:-1]))
        )
        # The distilled token's index in the student's text, and in the teacher's.
        indices = [len(row.suffix) + offset, len(steps) + offset]
        return row._replace(views={"teacher": steps + example.answer, "distilled indices": indices})

    def sequences(self, row: Row) -> list[Sequence[int]]:
        return [row.token_ids, [*row.prompt[:-1], *row.views["teacher"]]]


def _find_distilled_token(tokenizer: Tokenizer, answer: tuple[int, ...]) -> int:
    """Returns the index of the first digit in `answer`, as in the paper, or of its last word."""
    digit_index = find_first_digit(tokenizer, answer)
    return find_last_word(tokenizer, answer).start if digit_index is None else digit_index


@dataclasses.dataclass(frozen=True)
class AuthorsLayout(Layout):
    """The authors' student row: no newline after the question, and `ANSWER_PROMPT` for "###"."""

    answer_mark: ClassVar[str] = ANSWER_PROMPT

    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        (special_prefix,) = tokenizer.encode([""], special_tokens=True)
        text = tokenizer.decode(example.question[len(special_prefix) :]).removesuffix("\n")
        (question,) = tokenizer.encode([self.clean_question(text)], special_tokens=True)
        return super().arrange(tokenizer, example._replace(question=question))

    def clean_question(self, text: str) -> str:
        """Normalizes the whitespace in `text` as the authors' test script does."""
        return text.strip().replace("  ", " ")

    def extract_answer_text(self, text: str) -> str:
        numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
        return numbers[-1] if numbers else text.rpartition(ANSWER_PROMPT)[2]

    def get_suppressed_token_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        return (tokenizer.end,)


class Projection(nn.Module):
    @nn.compact
    def __call__(self, x: HiddenState) -> HiddenState:
        width = x.shape[-1]

        def initialize(key: Array, shape: Sequence[int], dtype: Any) -> Array:
            """Draws from PyTorch's default distribution for a linear layer's matrix and bias."""
            return jax.random.uniform(key, shape, dtype, -(width**-0.5), width**-0.5)

        dense = functools.partial(
            nn.Dense,
            width,
            precision=get_precision("float32"),
            kernel_init=initialize,
            bias_init=initialize,
        )
        inner = nn.gelu(dense(name="first")(x), approximate=False)
        return nn.LayerNorm(1e-5, name="norm")(dense(name="second")(inner))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Codi(Thinker):
    starts_as_identity: bool = False  # For a model that is trained from scratch.

    def own_params(self, architecture: Architecture, key: Array) -> Params:
        return {"projection": Projection().init(key, jnp.zeros((1, architecture.width)))["params"]}

    def initial_params(self, architecture: Architecture, backbone: Params, key: Array) -> Params:
        params = super().initial_params(architecture, backbone, key)
        if self.starts_as_identity:
            kernel, shift = GAIN * jnp.eye(architecture.width), jnp.full(architecture.width, SHIFT)
            params["projection"] = {
                "first": {"kernel": kernel, "bias": GAIN * shift},
                "second": {"kernel": kernel, "bias": -(GAIN**2) * shift},
                "norm": {"scale": backbone["ln_f"]["scale"], "bias": 0 * shift},
            }
        return params

    def between(self, hidden: HiddenState, slot: Slot) -> HiddenState:
        return Projection().bind({"params": slot.params["projection"]})(hidden)


@dataclasses.dataclass(frozen=True)
class SelfDistillation:
    """CODI's loss. It distills each layer's input from `first_layer` on, and the last hidden state.

    The denominator of each cross-entropy counts `omitted_prompt_tokens` extra tokens per example.
    That reproduces the authors' weighting, since their longer answer prompt has almost no loss.
    """

    weight: float
    omitted_prompt_tokens: int = 0
    first_layer: int = 0

    def __call__(self, lesson: Lesson) -> Terms:
        model, batch, totals = lesson.backbone, lesson.batch, lesson.totals
        text = batch.view("teacher")
        student_index, teacher_index = batch.view("distilled indices").tokens.T
        hidden, states = _run_text(lesson, lesson.rollout, batch.text, student_index)
        student_losses = compute_cross_entropy(model, hidden, batch.text, batch.scored_indices)

        packing = Packing.from_indices(
            text.packed_indices, jnp.arange(text.tokens.shape[1]) < text.length[:, None]
        )
        question = _rewind_to_question(model, lesson.rollout, batch.prompt)
        hidden, targets = _run_text(lesson, question, text.tokens, teacher_index, packing)
        teacher_losses = compute_cross_entropy(model, hidden, text.tokens, text.packed_indices)

        targets = jax.lax.stop_gradient(targets)
        deviations = _compute_deviations(targets, batch.real)
        distances = optax.huber_loss(states, targets).mean(-1) / deviations
        distance = distances[:, self.first_layer :].mean(1).sum(where=batch.real)
        omitted_count = self.omitted_prompt_tokens * totals.examples
        return {
            "student": Term(student_losses.sum() / (totals.tokens + omitted_count)),
            "teacher": Term(teacher_losses.sum() / (totals.view_tokens["teacher"] + omitted_count)),
            "distillation": Term(distance / totals.examples, self.weight),
        }


def _rewind_to_question(model: Transformer, rollout: Rollout, prompt: Prompt) -> Rollout:
    """Returns a rollout without <bot> and thoughts, which shares the question's cache.

    The question's last token becomes the next input again, to predict the teacher's first token.
    """
    length, cache = jnp.maximum(prompt.length - 1, 0)[:, None], rollout.question.cache
    positions = jnp.where(cache.positions < length, cache.positions, MASKED_POSITION)
    question = rollout.question._replace(
        cache=cache._replace(positions=positions), length=length[:, 0]
    )
    last_input = model.embed(jnp.take_along_axis(prompt.question, length, axis=1))
    return Rollout(question, last_input, last_input[:, :0], prompt.thinks[:, :0])


def _run_text(
    lesson: Lesson,
    rollout: Rollout,
    text: Int[Array, "batch text"],
    index: Int[Array, " batch"],
    packing: Packing | None = None,
) -> tuple[Float[Array, "batch text width"], States]:
    """Returns the last hidden states that predict `text`, and every layer's state at `index`."""
    states, row_count = [], len(text)
    packed_index = (
        jnp.take_along_axis(packing.unpacked_indices, index[:, None], axis=1)[:, 0]
        if packing
        else index
    )

    def collect_state(layer: int, x: Array) -> Array:
        states.append(gather_tokens(x, packed_index, shards=len(x)))
        return x

    rollout = rollout._replace(layer_hook=collect_state)
    hidden, _ = read_text(lesson.backbone, rollout, text[:, :-1], lesson.seeds, packing)
    return hidden, jnp.stack([*states, gather_tokens(hidden, index, shards=row_count)], axis=1)


def _compute_deviations(states: States, row_mask: Bool[Array, " batch"]) -> Float[Array, " layer"]:
    """Returns each layer's standard deviation over a micro-batch, as the authors' code does."""
    deviations = states.std((0, 2), ddof=1, where=row_mask[:, None, None])
    return jnp.where(row_mask.any(), deviations, 1)

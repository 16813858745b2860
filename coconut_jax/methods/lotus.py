"""LOTUS (Fan et al., 2026): looped parallel thoughts, each labelled with one token of its step.

In stage k, k blocks of thought positions replace the first k steps. They start as pause tokens. In
each of k passes, a position's input becomes the pause embedding plus its own last hidden state.
"""

import dataclasses
import functools
import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array

from coconut_jax.methods.catalog import register
from coconut_jax.methods.coconut import create_level_stages, start_with_cot
from coconut_jax.methods.pause import PauseThinker
from coconut_jax.methods.settings import SCHEDULE_SETTINGS, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.dropout import fold_in_optional
from coconut_jax.model.ops.packing import find_packed_indices
from coconut_jax.model.transformer import Transformer
from coconut_jax.runtime.flags import Range
from coconut_jax.thinking.context import ExampleSeeds, Thoughts
from coconut_jax.thinking.rollout import Prefill
from coconut_jax.thinking.thinker import (
    Lesson,
    Metric,
    Term,
    Terms,
    compute_cross_entropy,
    text_loss,
)
from coconut_jax.tokens.batching import Prompt
from coconut_jax.tokens.layout import Encoded, Layout, Views, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer

# For GPT-2. The authors start from a CoT model, which the first `cot_epochs` produce.
PAPER_RECIPE = {
    "thoughts_per_block": 13,
    "cot_epochs": 6,
    "epochs": 35,
    "epochs_per_stage": 1,
    "max_stage": 6,
    "clip_norm": 1.0,
    "reset_optimizer": "never",
}
# With stage mixing, every update would run all passes of the last stage.
SCRATCH_RECIPE = {"stage_mixing": 0.0}
USED_SETTINGS = SCHEDULE_SETTINGS | {"cot_epochs", "max_stage", "reset_optimizer"}


@dataclasses.dataclass(frozen=True)
class Options:
    thoughts_per_block: Annotated[int | None, Range(1, 100)] = None
    """The thoughts for one step. By default, 13 under paper, and else the data's step length."""
    label_weight: Annotated[float, Range(0, 1e6)] = 0.05
    """The weight of the cross-entropy of the thoughts' labels."""


@register(
    "lotus",
    options=Options,
    list_used_settings=lambda settings: USED_SETTINGS,
    recipes={"paper": PAPER_RECIPE, "tiny": SCRATCH_RECIPE, "small": SCRATCH_RECIPE},
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    step_length = math.ceil(max_step_count.tokens / max(max_step_count.steps, 1))
    block_size = options.thoughts_per_block or max(step_length, 1)
    views = functools.partial(_create_labels, block_size)

    def create_layout(settings: Settings, level: int, steps: int) -> Layout:
        block_count = min(level, settings.max_stage)  # Any later steps stay text.
        return Layout(min(block_count, steps), block_count * block_size, markers=True, views=views)

    thinker = LoopedThinker(loss=LabelLoss(options.label_weight), block_size=block_size)
    settings = dataclasses.replace(settings, backwards=False, chain_thoughts=None)
    stages = create_level_stages(settings, max_step_count, thinker, create_layout)
    return start_with_cot(settings, stages, thinker)


def _create_labels(
    block_size: int, layout: Layout, tokenizer: Tokenizer, example: Encoded
) -> Views:
    """Returns a label for each thought position, with <|latent|> for none.

    A step's tokens after the first `block_size` have no position. The views "labelled" and
    "replaced" count the tokens that have one, and all tokens of the replaced steps.
    """
    replaced_steps = example.steps[: layout.dropped]
    labelled_steps = [step[:block_size] for step in replaced_steps]
    labels = [tokenizer.latent] * layout.thoughts
    for index, step in enumerate(() if example.is_dummy else labelled_steps):
        labels[index * block_size : index * block_size + len(step)] = step
    return {
        "labels": labels,
        "labelled": concatenate_tokens(labelled_steps),
        "replaced": concatenate_tokens(replaced_steps),
    }


@dataclasses.dataclass(frozen=True)
class LabelLoss:
    """Adds to Coconut's loss the cross-entropy of the labels, in the last pass."""

    weight: float

    def __call__(self, lesson: Lesson) -> Terms:
        batch, token_counts = lesson.batch, lesson.totals.view_tokens
        labels, shape = batch.view("labels"), batch.view("labelled").packed_indices.shape
        if not shape[1]:
            return text_loss(lesson)
        has_label = jnp.arange(labels.tokens.shape[1]) < labels.length[:, None]
        has_label &= labels.tokens != batch.prompt.latent[:, None]
        indices = find_packed_indices(has_label, *shape)
        losses = compute_cross_entropy(
            lesson.backbone, lesson.rollout.hidden, labels.tokens, indices
        )
        unlabelled_count = batch.view("replaced").length.sum() - has_label.sum()
        return text_loss(lesson) | {
            "labels": Term(losses.sum() / jnp.maximum(token_counts["labelled"], 1), self.weight),
            "unlabelled_share": Metric(unlabelled_count / jnp.maximum(token_counts["replaced"], 1)),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopedThinker(PauseThinker):
    block_size: int

    feeds_back = True

    def create_thoughts(
        self, model: Transformer, prompt: Prompt, question: Prefill, seeds: ExampleSeeds
    ) -> Thoughts:
        """Runs one pass for each of a row's blocks. A `Patch` applies after those passes."""
        pauses = super().create_thoughts(model, prompt, question, seeds)
        first_input, thought_count = model.embed(prompt.last_token[:, None]), pauses.shape[1]
        positions = prompt.length[:, None] + jnp.arange(1 + thought_count)
        unbound_model, variables = model.unbind()

        def run_pass(thoughts: Thoughts, index: Array) -> tuple[Thoughts, None]:
            hidden, _ = unbound_model.bind(variables)(
                jnp.concatenate([first_input, thoughts], axis=1),
                positions,
                (question.cache,),
                fold_in_optional(seeds, index),
            )
            is_looping = index * self.block_size < prompt.thinks.sum(1)
            return jnp.where(is_looping[:, None, None], pauses + hidden[:, 1:], thoughts), None

        pass_indices = jnp.arange(math.ceil(thought_count / self.block_size))
        return jax.lax.scan(run_pass, pauses, pass_indices)[0] if thought_count else pauses

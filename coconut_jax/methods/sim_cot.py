"""SIM-CoT (Wei et al., 2025): Coconut, and a decoder that generates each step from its thoughts.

    decoder:  the thoughts that replaced step k  step k  <eos>

The decoder is a second copy of the backbone. It never sees the question, and only training uses it.
"""

import dataclasses
import functools
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.coconut import coconut_layout, coconut_stages, list_curriculum_settings
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.ops.packing import Packing, find_packed_indices
from coconut_jax.model.transformer import Params
from coconut_jax.runtime.flags import Range
from coconut_jax.thinking.thinker import (
    Lesson,
    Term,
    Terms,
    Thinker,
    compute_cross_entropy,
    stack_views,
    text_loss,
)
from coconut_jax.tokens.layout import Encoded, Layout, Views, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer

GSM8K_RECIPE = {
    "cot_epochs": 20,
    "max_stage": 5,
    "coconut_epochs": 21,
    "epochs": 73,
    "batch_size": 64,
}
# From Wei et al., 2025.
PUBLISHED_RESULTS = {
    "gsm8k_aug": PublishedResult(44.8),
    "gsm8k_aug/svamp": PublishedResult(40.7),
    "gsm8k_aug/gsm_hard": PublishedResult(9.3),
    "gsm8k_aug/multiarith": PublishedResult(90.8),
}


@dataclasses.dataclass(frozen=True)
class Options:
    coconut_epochs: Annotated[int, Range(0, 10_000)] = 0
    """The minimum number of epochs of plain Coconut before the decoder starts. 21 on GSM8k."""


@register(
    "sim_cot",
    options=Options,
    list_used_settings=lambda settings: list_curriculum_settings(settings) - {"backwards"},
    recipes={"paper/gsm8k": GSM8K_RECIPE},
    published=PUBLISHED_RESULTS,
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    """With `coconut_epochs`, Coconut's curriculum runs first, and then restarts at stage 1.

    Coconut's last stage gets the remainder of those epochs, and at least `epochs_per_stage`.
    """
    settings = dataclasses.replace(settings, backwards=False)  # Thoughts replace the first steps.
    thinker = DecoderThinker(loss=StepLoss(_get_group_size(settings)))
    decoder_stages = coconut_stages(settings, max_step_count, thinker, _create_layout)
    if not options.coconut_epochs:
        return decoder_stages
    plain_thinker = DecoderThinker(trains_decoder=False)
    *plain_stages, last = coconut_stages(settings, max_step_count, plain_thinker)
    remainder = options.coconut_epochs - sum(
        stage.epochs for stage in plain_stages if not stage.cot
    )
    first, *later = decoder_stages[1:] or decoder_stages
    if first.resets == "never":  # The optimizer has no state for the decoder yet.
        first = dataclasses.replace(first, resets="stage")
    last = dataclasses.replace(last, epochs=max(remainder, last.epochs))
    return [*plain_stages, last, first, *later]


def _get_group_size(settings: Settings) -> int:
    """Returns the number of thoughts that the decoder receives for one step."""
    return settings.chain_thoughts or max(settings.thoughts_per_step, 1)


def _create_layout(settings: Settings, level: int, steps: int) -> Layout:
    views = functools.partial(_create_decoder_targets, _get_group_size(settings))
    return dataclasses.replace(coconut_layout(settings, level, steps), views=views)


def _create_decoder_targets(
    group_size: int, layout: Layout, tokenizer: Tokenizer, example: Encoded
) -> Views:
    """Returns a target for each group of thoughts.

    The last group gets all remaining dropped steps. A group after the proof's end gets the answer.
    """
    group_count, views = layout.thoughts // group_size, {}
    for group in range(group_count):
        stop = layout.dropped if group == group_count - 1 else group + 1
        tokens = concatenate_tokens(example.steps[group:stop])
        if tokens and not example.is_dummy and tokenizer.decode(tokens[-1:]) == "\n":
            tokens.pop()
        views[f"step {group}"] = [*tokens, tokenizer.eos] if tokens else example.answer
    return views


@dataclasses.dataclass(frozen=True)
class StepLoss:
    """Adds the decoder's loss to Coconut's: a sum over a step's tokens, and a mean over groups."""

    group_size: int

    def __call__(self, lesson: Lesson) -> Terms:
        batch, thoughts, size = lesson.batch, lesson.rollout.thoughts, self.group_size
        names = [f"step {group}" for group in range(thoughts.shape[1] // size)]
        if not names:
            return text_loss(lesson)
        # Each group of each example becomes a row.
        targets, lengths, target_count = stack_views(batch, names)
        max_length = targets.shape[2]
        targets, lengths = targets.reshape(-1, max_length), lengths.reshape(-1, 1)
        groups = thoughts.reshape(len(targets), size, -1)
        inputs = jnp.concatenate([groups, lesson.backbone.embed(targets[:, :-1])], axis=1)

        shards = len(batch.scored_indices)
        positions = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape[:2])
        is_token = positions < lengths + size - 1
        capacity = target_count + (size - 1) * len(targets) // shards
        packing = Packing.from_indices(find_packed_indices(is_token, shards, capacity), is_token)
        decoder = lesson.model.with_params(lesson.params["decoder"])
        hidden, _ = decoder(inputs, positions + 1, packing=packing)

        scored_indices = find_packed_indices(jnp.arange(max_length) < lengths, shards, target_count)
        total = compute_cross_entropy(decoder, hidden[:, size - 1 :], targets, scored_indices).sum()
        mean = total * size / jnp.maximum(lesson.totals.thoughts, 1)
        return text_loss(lesson) | {"steps": Term(mean)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderThinker(Thinker):
    trains_decoder: bool = True  # If false, the decoder is frozen.

    def initial_params(self, architecture: Architecture, backbone: Params, key: Array) -> Params:
        return backbone | {"decoder": backbone}

    def trained(self, params: Params) -> Params:
        return params if self.trains_decoder else self.get_backbone_params(params)

    def select_inference_params(self, params: Params) -> Params:
        return self.get_backbone_params(params)

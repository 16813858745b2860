"""Coconut (Hao et al., 2024): stage by stage, thoughts replace the first reasoning steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated

from coconut_jax.methods.backwards import BackwardsLayout, PrefixLoss
from coconut_jax.methods.branches import adjust_used_settings, merge_stages
from coconut_jax.methods.catalog import register
from coconut_jax.methods.cot import create_cot_stage
from coconut_jax.methods.settings import SCHEDULE_SETTINGS, Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.runtime.flags import Range
from coconut_jax.thinking.soft import MAX_SOFT_TOKENS, SoftThinker
from coconut_jax.thinking.thinker import COCONUT, Thinker, replace_loss
from coconut_jax.tokens.corpus import LayoutFunction
from coconut_jax.tokens.layout import Encoded, Layout
from coconut_jax.tokens.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    soft_tokens: Annotated[int | None, Range(1, MAX_SOFT_TOKENS)] = None
    """Make each thought the weighted mean embedding of this many most likely tokens."""


def list_level_settings(settings: Settings) -> frozenset[str]:
    """Returns the settings that `create_level_stages` and `start_with_cot` depend on."""
    counts = () if settings.chain_thoughts else ("max_stage", "thoughts_per_step", "pad_thoughts")
    others = ("cot_epochs", "backwards", "chain_thoughts", "reset_optimizer")
    return SCHEDULE_SETTINGS.union(counts, others)


def list_curriculum_settings(settings: Settings) -> frozenset[str]:
    """Returns the settings that `coconut_stages` depends on."""
    return adjust_used_settings(settings, list_level_settings(settings))


@register("coconut", options=Options, list_used_settings=list_curriculum_settings)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    thinker = SoftThinker(top_k=options.soft_tokens) if options.soft_tokens else COCONUT
    return coconut_stages(settings, max_step_count, thinker)


def coconut_layout(settings: Settings, level: int, steps: int) -> Layout:
    """Returns the layout in which thoughts replace the first `level` of an example's `steps`.

    If `level` exceeds `settings.max_stage`, all steps are dropped, and no more thoughts are added.
    """
    if settings.chain_thoughts:
        dropped, thoughts = (steps, settings.chain_thoughts) if level else (0, 0)
    elif level <= settings.max_stage:
        dropped, thoughts = min(level, steps), level * settings.thoughts_per_step
    else:
        replaced = settings.max_stage if settings.pad_thoughts else min(steps, settings.max_stage)
        dropped, thoughts = steps, replaced * settings.thoughts_per_step
    layout_class = BackwardsLayout if settings.backwards else Layout
    return layout_class(dropped, thoughts, markers=True)


def coconut_stages(
    settings: Settings,
    max_step_count: int,
    thinker: Thinker = COCONUT,
    layout: Callable[[Settings, int, int], Layout] = coconut_layout,
) -> list[Stage]:
    """Returns Coconut's curriculum, for any thinker and layout.

    Args:
        settings: The run's settings.
        max_step_count: The number of steps in the longest training proof.
        thinker: Computes the thoughts and the loss in every stage.
        layout: A function with the arguments of `coconut_layout`.
    """
    stages = create_level_stages(settings, max_step_count, thinker, layout)
    return start_with_cot(settings, merge_stages(settings, stages), thinker)


def create_level_stages(
    settings: Settings,
    max_step_count: int,
    thinker: Thinker = COCONUT,
    layout: Callable[[Settings, int, int], Layout] = coconut_layout,
) -> list[Stage]:
    """Returns a stage for each level up to `max_stage`, and for the next if it changes any row."""
    get_layout = functools.partial(layout, settings)
    if settings.backwards:
        thinker = replace_loss(thinker, PrefixLoss(thinker.loss))
    last_level = 1 if settings.chain_thoughts else settings.max_stage
    step_counts = range(max_step_count + 1)
    if any(_next_level_differs(get_layout, last_level, count) for count in step_counts):
        last_level += 1
    return [
        Stage(
            get_layout,
            thinker,
            epochs=settings.epochs_per_stage,
            level=level,
            is_curriculum_stage=True,
            resets=settings.reset_optimizer,
        )
        for level in range(last_level + 1)
    ]


def start_with_cot(
    settings: Settings, stages: list[Stage], thinker: Thinker = COCONUT
) -> list[Stage]:
    """With `cot_epochs`, a CoT stage replaces the first of `stages`, or precedes a single one."""
    if not settings.cot_epochs:
        return stages
    return [create_cot_stage(settings.cot_epochs, thinker), *(stages[1:] or stages)]


def _next_level_differs(get_layout: LayoutFunction, level: int, step_count: int) -> bool:
    """Returns whether an example of `step_count` steps gets a different row at `level + 1`.

    It compares rows, since equivalent layouts are unequal if their `views` are distinct objects.
    """
    layouts = get_layout(level, step_count), get_layout(level + 1, step_count)
    if layouts[0] == layouts[1]:
        return False
    tokenizer, example = Tokenizer.from_words([]), Encoded.create_dummy(step_count)
    return layouts[0].build_row(tokenizer, example) != layouts[1].build_row(tokenizer, example)

"""Coconut with a halting head: a linear classifier of whether a thought is the last."""

import dataclasses

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from coconut_jax.methods.catalog import register
from coconut_jax.methods.coconut import coconut_layout, coconut_stages, list_curriculum_settings
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Proofs, Stage
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.ops.matmul import einsum
from coconut_jax.model.transformer import Params
from coconut_jax.thinking.context import HiddenState, Slot
from coconut_jax.thinking.thinker import Lesson, Loss, Term, Terms, Thinker, text_loss
from coconut_jax.tokens.layout import Encoded, Layout, Views
from coconut_jax.tokens.tokenizer import Tokenizer


@register("coconut_learned_stop", list_used_settings=list_curriculum_settings)
def build_stages(settings: Settings, max_step_count: Proofs) -> list[Stage]:
    return coconut_stages(settings, max_step_count, HaltingThinker(), create_layout)


def create_layout(settings: Settings, level: int, steps: int) -> Layout:
    """Returns Coconut's layout without the thoughts that follow the proof's end.

    An example without steps keeps one step's thoughts, so that the head has one to halt on.
    """
    layout = coconut_layout(settings, level, steps)
    max_thoughts = settings.chain_thoughts or max(steps, 1) * settings.thoughts_per_step
    thoughts = min(layout.thoughts, max_thoughts)
    return dataclasses.replace(layout, thoughts=thoughts, views=_mark_finished)


def _mark_finished(layout: Layout, tokenizer: Tokenizer, example: Encoded) -> Views:
    """Returns the view "finished": [1] if only the answer follows the thoughts, otherwise []."""
    has_only_answer = layout.arrange(tokenizer, example).target == example.answer
    return {"finished": [1] if has_only_answer else []}


def compute_halting_logits(
    params: Params, hidden: Float[Array, "... width"]
) -> Float[Array, "..."]:
    return einsum("...d,d->...", hidden, params["stop"]["weight"]) + params["stop"]["bias"]


def compute_halting_loss(lesson: Lesson) -> Terms:
    """Adds the halting head's loss to Coconut's.

    The label is 1 only at the last thought of a row in which all steps are replaced.
    """
    thought_mask = lesson.rollout.thinks
    is_last = jnp.arange(thought_mask.shape[1]) == thought_mask.sum(1, keepdims=True) - 1
    labels = is_last & (lesson.batch.view("finished").length > 0)[:, None]
    logits = compute_halting_logits(lesson.params, lesson.rollout.hidden)
    total = optax.sigmoid_binary_cross_entropy(logits, labels).sum(where=thought_mask)
    return text_loss(lesson) | {"stop": Term(total / jnp.maximum(lesson.totals.thoughts, 1))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class HaltingThinker(Thinker):
    loss: Loss = compute_halting_loss

    def own_params(self, architecture: Architecture, key: Array) -> Params:
        return {"stop": {"weight": jnp.zeros(architecture.width), "bias": jnp.zeros(1)}}

    def should_halt(self, hidden: HiddenState, slot: Slot) -> Bool[Array, " batch"]:
        return compute_halting_logits(slot.params, hidden) > 0

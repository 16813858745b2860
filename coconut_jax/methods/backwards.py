"""`--backwards`, for the Coconut methods: thoughts replace the last steps, not the first.

    question  (step "\\n") for each step kept  <bot>  thoughts  <eot>  "### " answer  <eos>

The kept steps and <bot> are the row's prefix. It is in the prompt, but counts in the loss.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import optax

from coconut_jax.thinking.thinker import Lesson, Loss, Term, Terms
from coconut_jax.tokens.layout import Encoded, Layout, Row, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class BackwardsLayout(Layout):
    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        steps = concatenate_tokens(example.steps[: max(len(example.steps) - self.dropped, 0)])
        if not self.markers:
            return Row(
                example.question, self.thoughts, [], steps + example.answer, tokenizer.latent
            )
        prefix = [*steps, tokenizer.start]
        prompt, views = example.question + prefix, {"prefix": prefix}
        return Row(prompt, self.thoughts, [tokenizer.end], example.answer, tokenizer.latent, views)

    def get_generated_tokens(self, row: Row) -> Sequence[int]:
        return [*row.views.get("prefix", ()), *row.target]

    def generates_prefix(self, steps: int) -> bool:
        return self.markers and self.dropped < steps


@dataclasses.dataclass(frozen=True)
class PrefixLoss:
    """Adds the prefix's cross-entropy to `base_loss`, as one mean over all scored tokens."""

    base_loss: Loss

    def __call__(self, lesson: Lesson) -> Terms:
        if "prefix" not in lesson.batch.views:
            return self.base_loss(lesson)
        token_count = lesson.totals.tokens + lesson.totals.view_tokens["prefix"]
        lesson = dataclasses.replace(lesson, totals=lesson.totals._replace(tokens=token_count))
        prefix = lesson.batch.view("prefix")
        offsets = jnp.arange(prefix.tokens.shape[1])
        # The prefill's hidden states end with the one that predicts <bot>.
        indices = (lesson.batch.prompt.length - prefix.length)[:, None] + offsets
        hidden = jnp.take_along_axis(
            lesson.rollout.question.hidden, indices[..., None], axis=1, mode="clip"
        )
        logits = lesson.backbone.logits(hidden)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, prefix.tokens)
        total = losses.sum(where=offsets < prefix.length[:, None])
        return self.base_loss(lesson) | {"lead": Term(total / token_count)}

"""`--all_stages`, for the Coconut methods: one forward pass trains every stage of the curriculum.

The stages share their question and their first thoughts, so one prefill and one rollout serve them
all. A branch is the text after one stage's thoughts: its next step or, without one, the answer. It
attends to the question, to those thoughts and to itself.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coconut_jax.methods.settings import SCHEDULE_SETTINGS, Settings
from coconut_jax.methods.stage import Stage
from coconut_jax.model.ops.branch_attention import BRANCH_AXIS
from coconut_jax.model.ops.packing import find_packed_indices, gather_tokens
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.rollout import read_text
from coconut_jax.thinking.thinker import (
    Lesson,
    Loss,
    Metric,
    Term,
    Terms,
    compute_cross_entropy,
    replace_loss,
    stack_views,
)
from coconut_jax.tokens.layout import Encoded, Layout, Row
from coconut_jax.tokens.tokenizer import Tokenizer

BRANCH_METRIC = "stage_{}_loss"  # The name of a branch's mean cross-entropy in metrics.jsonl.
# The views of a `BranchedLayout`. The first two have one integer for each branch.
THOUGHTS_VIEW, IS_ANSWER_VIEW = "branch thoughts", "branch is answer"
SUFFIX_VIEW, TARGET_VIEW = "branch suffix", "branch target {}"


def adjust_used_settings(settings: Settings, used: frozenset[str]) -> frozenset[str]:
    """Returns the settings that `merge_stages` depends on, if its stages depend on `used`."""
    if not settings.all_stages:
        return used | {"all_stages"}
    return used - SCHEDULE_SETTINGS | {"all_stages", "answer_warmup"}


def merge_stages(settings: Settings, stages: list[Stage]) -> list[Stage]:
    """With `settings.all_stages`, returns one stage that has a branch for each of `stages`."""
    if not settings.all_stages:
        return stages

    @functools.cache
    def create_layout(level: int, steps: int) -> Layout:
        layouts = [stage.layout(stage.level, steps) for stage in stages]
        last = layouts[-1]
        # Stages with equally many thoughts have the same inputs, so only the last gets a branch.
        branches = {x.thoughts: x for x in layouts if x.thoughts <= last.thoughts}.values()
        fields = {x.name: getattr(last, x.name) for x in dataclasses.fields(last) if x.init}
        return _derive_layout_class(cast(Any, type(last)))(**fields, branches=tuple(branches))

    last_stage = dataclasses.replace(stages[-1], layout=create_layout, is_curriculum_stage=False)
    return [BranchedStage(**vars(last_stage), answer_warmup=settings.answer_warmup)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BranchedStage(Stage):
    """Wraps its thinker's loss, including that of a thinker that `dataclasses.replace` sets."""

    answer_warmup: int

    def __post_init__(self) -> None:
        loss = BranchLoss(self.thinker.loss, self.answer_warmup)
        object.__setattr__(self, "thinker", replace_loss(self.thinker, loss))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BranchedLayout(Layout):
    """A mixin that adds the target of each of `branches` to a layout's row, as a view."""

    branches: tuple[Layout, ...]  # Each has the row's prompt and suffix, and no more thoughts.

    def build_row(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        is_answer = [int(branch.dropped >= len(example.steps)) for branch in self.branches]
        views = {THOUGHTS_VIEW: [x.thoughts for x in self.branches], IS_ANSWER_VIEW: is_answer}
        for index, branch in enumerate(self.branches):
            shortened = Encoded(example.question, example.steps[: branch.dropped + 1], [])
            row = branch.arrange(tokenizer, example if is_answer[index] else shortened)
            views |= {TARGET_VIEW.format(index): row.target, SUFFIX_VIEW: row.suffix}
        row = super().build_row(tokenizer, example)
        return row._replace(views={**row.views, **views}) if self.branches else row

    def without_views(self) -> Layout:
        return dataclasses.replace(self, views=None, branches=())

    def sequences(self, row: Row) -> list[Sequence[int]]:
        return super().sequences(row) + [
            row._replace(thoughts=branch.thoughts, target=list(row.views[name])).token_ids
            for index, branch in enumerate(self.branches)
            if (name := TARGET_VIEW.format(index)) in row.views
        ]

    @property
    def thought_counts(self) -> set[int]:
        return {layout.thoughts for layout in (self, *self.branches)}


@functools.cache
def _derive_layout_class(base: type[Layout]) -> type[BranchedLayout]:
    """Returns `base` with the mixin, so that a method's own overrides still apply."""
    bases = (BranchedLayout, base)
    return dataclasses.make_dataclass(f"Branched{base.__name__}", (), bases=bases, frozen=True)


@dataclasses.dataclass(frozen=True)
class BranchLoss:
    """Calls `base_loss` with a `BranchedLesson`."""

    base_loss: Loss
    answer_warmup: int

    def __call__(self, lesson: Lesson) -> Terms:
        if isinstance(lesson, BranchedLesson) or THOUGHTS_VIEW not in lesson.batch.views:
            return self.base_loss(lesson)
        fields = {field.name: getattr(lesson, field.name) for field in dataclasses.fields(lesson)}
        branched = BranchedLesson(**fields, answer_warmup=self.answer_warmup, text_terms={})
        terms = self.base_loss(branched)
        if not branched.text_terms:
            raise CoconutError("This loss does not include text_loss. Pass --noall_stages.")
        return terms


@dataclasses.dataclass(frozen=True, kw_only=True)
class BranchedLesson(Lesson):
    """A lesson whose text is the branches, instead of the row's target."""

    answer_warmup: int
    text_terms: Terms  # Empty until `compute_text_loss` is called on this lesson or on a copy.

    def compute_text_loss(self) -> Terms:
        """Returns the mean cross-entropy of all branches, and each branch's as a metric."""
        batch, shard_count = self.batch, len(self.batch.scored_indices)
        names = [TARGET_VIEW.format(i) for i in range(batch.view(THOUGHTS_VIEW).tokens.shape[1])]
        targets, lengths, capacity = stack_views(batch, names)
        max_length = targets.shape[2]
        is_target = jnp.arange(max_length) < lengths[..., None]
        hidden, targets, is_target = (
            jax.lax.collapse(x, 1, 3) for x in (self._run_branches(targets), targets, is_target)
        )
        indices = find_packed_indices(is_target, shard_count, capacity)
        losses = compute_cross_entropy(self.backbone, hidden, targets, indices)
        # Early in training, the answer loss would dominate the thoughts' gradient, and the thoughts
        # would encode the question's options instead of a step. So its weight grows from 0.
        answer_weight = jnp.minimum(self.step / max(self.answer_warmup, 1), 1)
        is_answer = batch.view(IS_ANSWER_VIEW).tokens.repeat(max_length, axis=1)
        weights = jnp.where(gather_tokens(is_answer, indices, shard_count), answer_weight, 1)
        token_counts = [self.totals.view_tokens[name] for name in names]
        terms: Terms = {"text": Term((weights * losses).sum() / sum(token_counts))}
        for index, token_count in enumerate(token_counts):
            total = losses.sum(where=indices // max_length % len(names) == index)
            terms[BRANCH_METRIC.format(index)] = Metric(total / jnp.maximum(token_count, 1))
        self.text_terms.update(terms)
        return terms

    def _run_branches(
        self, targets: Int[Array, "batch branch target"]
    ) -> Float[Array, "batch branch target width"]:
        """Returns the hidden states that predict `targets`, from one forward pass."""
        rollout, suffix = self.rollout, self.batch.view(SUFFIX_VIEW).tokens
        unbound, variables = self.backbone.unbind()
        backend = dataclasses.replace(unbound.backend, is_branched=True)
        model = unbound.clone(backend=backend).bind(variables)

        def run_branch(
            thought_count: Int[Array, " batch"], target: Int[Array, "batch target"]
        ) -> Float[Array, "batch target width"]:
            thought_mask = jnp.arange(rollout.thinks.shape[1]) < thought_count[:, None]
            text = jnp.concatenate([suffix, target[:, :-1]], axis=1)
            hidden, _ = read_text(model, rollout._replace(thinks=thought_mask), text, self.seeds)
            return hidden[:, suffix.shape[1] :]

        thought_counts = self.batch.view(THOUGHTS_VIEW).tokens
        return jax.vmap(run_branch, 1, 1, axis_name=BRANCH_AXIS)(thought_counts, targets)

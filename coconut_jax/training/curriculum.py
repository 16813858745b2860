"""The schedule of a run's stages."""

import dataclasses
import functools
import math

import numpy as np

from coconut_jax.methods.catalog import find_method
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Elapsed, Proofs, Stage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.corpus import PerExample
from coconut_jax.tokens.layout import Encoded, Layout, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer

# The share of its epochs that a stage is expected to need to reach `advance_at`, as on toy graphs.
FIRST_STAGE_SHARE, LATER_STAGE_SHARE = 1 / 2, 1 / 8


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """The stages of a method under some settings, and the rules for moving between them.

    Attributes:
        epoch_updates: The number of updates in an epoch.
        first_epochs: The original `epochs` of a run that was extended. Its stages keep their
            lengths, and the last one gets the added epochs.
    """

    settings: Settings
    max_step_count: Proofs
    epoch_updates: int = 1
    first_epochs: int | None = None

    @functools.cached_property
    def stages(self) -> list[Stage]:
        settings = self.settings.update({"epochs": self.first_epochs or self.settings.epochs})
        stages = find_method(settings.method).build_stages(settings, self.max_step_count)
        is_list = isinstance(stages, list | tuple) and len(stages) > 0
        if not (is_list and all(isinstance(stage, Stage) for stage in stages)):
            raise CoconutError(
                f"The method {settings.method} should return a list of stages, "
                f"not {repr(stages)[:60]}."
            )
        return list(stages)

    @property
    def first_stage(self) -> int:
        """1 if the run `init_from` replaces stage 0, and otherwise 0."""
        return int(bool(self.settings.init_from) and self.stages[0].cot)

    @property
    def last_stage(self) -> int:
        return len(self.stages) - 1

    @property
    def total_epochs(self) -> int:
        return self.settings.epochs - self.first_stage * self.stages[0].epochs

    @property
    def total_updates(self) -> int:
        """The number of updates in the whole schedule. A run that ends early makes fewer."""
        return self.total_epochs * self.epoch_updates

    @property
    def may_end_early(self) -> bool:
        """Whether reaching `advance_at` in the last stage ends the run. False once extended."""
        settings = self.settings
        return None not in (settings.advance_at, settings.closing_epochs) and not self.first_epochs

    def get_layout(self, stage: int, steps: int) -> Layout:
        current = self.stages[min(stage, self.last_stage)]
        return current.layout(current.level, steps)

    def get_evaluation_layout(self, stage: int) -> Layout:
        """Returns one layout for all questions, so that evaluation cannot depend on a proof."""
        return self.get_layout(stage, self.max_step_count.steps)

    def has_markers(self, stage: int) -> bool:
        """Returns whether the rows of `stage` contain <bot>, <eot> or thoughts."""
        tokenizer, layout = Tokenizer.from_words([]), self.get_evaluation_layout(stage)
        row = layout.build_row(tokenizer, Encoded.create_dummy(self.max_step_count.steps))
        return not set(tokenizer.marker_ids).isdisjoint(row.token_ids)

    def list_thought_counts(self, stage: int) -> set[int]:
        """Returns every number of thoughts that a training example can have in `stage`."""
        current, counts = self.stages[stage], set[int]()
        for steps in range(self.max_step_count.steps + 1):
            mixed = range(steps + 1) if self._get_mixing_fraction(stage) else ()
            layouts = [current.layout(level, steps) for level in (current.level, *mixed)]
            counts.update(*(layout.thought_counts for layout in layouts))
        return counts

    def require_enough_epochs(self) -> None:
        earlier_epochs = sum(stage.epochs for stage in self.stages[:-1])
        if self.settings.epochs <= earlier_epochs:
            raise CoconutError(
                f"--epochs={self.settings.epochs} may end before the last stage: the stages before "
                f"it take up to {earlier_epochs}. Raise it, or lower --epochs_per_stage or "
                "--max_stage."
            )

    def get_epoch_range(self, stage: int) -> range:
        """Returns every epoch that can belong to `stage`."""
        earlier = self.stages[self.first_stage : stage]
        min_epochs = int(self.settings.validations_per_epoch == 1)
        start = sum(min_epochs if self._may_advance_early(x) else x.epochs for x in earlier)
        end = sum(other.epochs for other in earlier) + self.stages[stage].epochs
        return range(start, self.total_epochs if stage == self.last_stage else end)

    def list_stages_with_same_shape(self, stage: int) -> tuple[int, ...]:
        """Returns the stages whose batches have the shape of those of `stage`.

        Under stage mixing, stages have rows of every level, and so share one shape.
        """
        if not self._get_mixing_fraction(stage):
            return (stage,)
        return tuple(
            i for i in range(self.first_stage, len(self.stages)) if self._get_mixing_fraction(i)
        )

    def get_next_validation(self, step: int) -> int:
        """Returns the first update after `step` that a validation follows."""
        count, epoch_updates = self.settings.validations_per_epoch, self.epoch_updates
        next_index = step * count // epoch_updates + 1
        return math.ceil(next_index * epoch_updates / count)

    def is_validation_step(self, step: int) -> bool:
        return self.get_next_validation(step - 1) == step

    def should_advance(self, stage: int, epochs: float, accuracy: float) -> bool:
        """Returns whether `stage` ends after `epochs` epochs, given its validation `accuracy`."""
        current = self.stages[stage]
        is_early = self._may_advance_early(current) and self.reaches_threshold(accuracy)
        return stage < self.last_stage and (is_early or epochs >= current.epochs)

    def get_final_updates(self, learned_at: int | None) -> range | None:
        """Returns the updates of `closing_epochs`, which follow the update `learned_at`."""
        if learned_at is None or not self.may_end_early:
            return None
        update_count = max(1, round((self.settings.closing_epochs or 0) * self.epoch_updates))
        return range(learned_at, min(learned_at + update_count, self.total_updates))

    def get_last_update(self, learned_at: int | None) -> int:
        """`learned_at` is the update after which the last stage reached `advance_at`, if it has."""
        final_updates = self.get_final_updates(learned_at)
        return self.total_updates if final_updates is None else final_updates.stop

    def estimate_last_update(self, stage: int, stage_start: int, step: int) -> int:
        """Returns the update at which a run that is at `step` of `stage` is expected to end.

        A later stage is expected to be no shorter than this one, unless this is the first.
        """
        end, length = stage_start, 0.0
        for index, other in enumerate(self.stages[stage:], stage):
            limit = (other.epochs or self.settings.epochs_per_stage) * self.epoch_updates
            is_first = index == self.first_stage
            length = max(length, limit * (FIRST_STAGE_SHARE if is_first else LATER_STAGE_SHARE))
            if index == stage:
                length = max(length, self.get_next_validation(step) - stage_start)
            ends_early = index == self.last_stage or self._may_advance_early(other)
            end += round(length) if ends_early else limit
            if is_first:
                length = 0.0
        return self.get_last_update(learned_at=end)

    def reaches_threshold(self, accuracy: float) -> bool:
        return self.settings.advance_at is not None and accuracy >= self.settings.advance_at

    def missed_threshold(self, stage: int, accuracy: float) -> bool:
        """Returns whether `advance_at` applies to `stage`, and `accuracy` is below it."""
        return self._may_advance_early(self.stages[stage]) and not self.reaches_threshold(accuracy)

    def resets_optimizer(self, stage: int, update_count: int) -> bool:
        """Returns whether the optimizer is reset after `update_count` updates in `stage`."""
        return self.stages[stage].resets_optimizer(Elapsed(update_count, self.epoch_updates))

    def sample_levels(self, stage: int, steps: PerExample, rng: np.random.Generator) -> PerExample:
        """Samples each example's level for one epoch. `steps` holds their step counts."""
        current = self.stages[stage]
        mixed = rng.random(len(steps)) < self._get_mixing_fraction(stage)
        return np.where(mixed, rng.integers(steps + 1), current.level)

    def _get_mixing_fraction(self, stage: int) -> float:
        """Returns the fraction of examples in `stage` that are laid out for a random level."""
        is_exempt = stage == 0 < self.last_stage and not self.settings.mix_first_stage
        is_mixed = self.stages[stage].is_curriculum_stage and not is_exempt
        return self.settings.stage_mixing if is_mixed else 0

    def _may_advance_early(self, stage: Stage) -> bool:
        return stage.is_curriculum_stage and self.settings.advance_at is not None


def needs_steps(settings: Settings) -> bool:
    """Returns whether the method's rows contain reasoning steps, or labels made from them."""
    step_count, tokenizer = settings.max_stage + 2, Tokenizer.from_words([])
    example = Encoded.create_dummy(step_count)
    step_tokens = set(concatenate_tokens(example.steps))
    for stage in Curriculum(settings, Proofs(step_count, tokens=1)).stages:
        layout, stepless_layout = (stage.layout(stage.level, count) for count in (step_count, 0))
        tokens = concatenate_tokens(layout.sequences(layout.build_row(tokenizer, example)))
        if step_tokens & set(tokens) or (layout.views and not stepless_layout.views):
            return True
    return False

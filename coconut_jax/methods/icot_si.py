"""Stepwise internalization (Deng et al., 2024): reasoning tokens are removed from the left.

question  <eos>  the remaining tokens of the steps  <eos>  "### " answer  <eos>
"""

import dataclasses
import math

import numpy as np

from coconut_jax.methods.catalog import PublishedResult, register
from coconut_jax.methods.cot import create_cot_stage
from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Elapsed, Proofs, Stage
from coconut_jax.runtime.flags import require_in_range
from coconut_jax.tokens.corpus import PerExample
from coconut_jax.tokens.layout import Encoded, Layout, Row, concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer

SMOOTHING = 4  # An example loses n extra tokens with a probability proportional to exp(-4 n).
RECIPES = {
    "paper": {"clip_norm": 1.0},
    "tiny": {"removal_rate": 0.0},
    "small": {"removal_rate": 0.0},
}
# From Deng et al., 2024.
PUBLISHED_RESULTS = {
    "multiplication_4": PublishedResult(100.0),
    "multiplication_5": PublishedResult(99.6),
}


@dataclasses.dataclass(frozen=True)
class Options:
    removal_rate: float = 8.0
    """Tokens removed per epoch. 0 (under tiny and small) spreads them over the curriculum."""

    def __post_init__(self) -> None:
        require_in_range("removal_rate", self.removal_rate or None, 0.001, 100_000)


@register(
    "icot_si",
    options=Options,
    list_used_settings=lambda settings: ("max_stage", "epochs_per_stage", "cot_epochs"),
    recipes=RECIPES,
    published=PUBLISHED_RESULTS,
)
def build_stages(settings: Settings, max_step_count: Proofs, options: Options) -> list[Stage]:
    """Removal lasts at most as long as Coconut's curriculum. The last stage removes the rest."""
    max_epochs = max(settings.max_stage, 1) * settings.epochs_per_stage
    token_count = max(max_step_count.tokens, 1)
    rate = options.removal_rate or token_count / max_epochs
    epochs = min(math.ceil(token_count / rate), max_epochs)
    schedule = RemovalSchedule(rate, max_step_count.tokens, epochs)
    cot_stage = create_cot_stage(settings.cot_epochs, layout=SeparatedLayout())
    return [
        *([cot_stage] if settings.cot_epochs else []),
        RemovalStage(cot_stage.layout, epochs=epochs, schedule=schedule),
        FinalStage(lambda level, steps: SeparatedLayout(dropped=steps), schedule=schedule),
    ]


@dataclasses.dataclass(frozen=True)
class SeparatedLayout(Layout):
    """The authors' row, in which <eos> separates the question, the reasoning and the answer."""

    removed: int = 0  # The number of leading tokens that are removed from the kept steps.

    def arrange(self, tokenizer: Tokenizer, example: Encoded) -> Row:
        reasoning = concatenate_tokens(example.steps[self.dropped :])[self.removed :]
        target = [*reasoning, tokenizer.eos, *example.answer]
        return Row([*example.question, tokenizer.eos], 0, [], target, tokenizer.latent)

    @property
    def eos_count(self) -> int:
        return 2


@dataclasses.dataclass(frozen=True)
class RemovalSchedule:
    rate: float  # Tokens removed per epoch.
    max_tokens: int  # The number of tokens in the longest proof.
    epochs: int

    def count_removed(self, updates: int, epoch_updates: int) -> int:
        """Returns the number of tokens that have been removed after `updates`."""
        return min(int(self.rate * updates / epoch_updates), self.max_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemovalStage(Stage):
    schedule: RemovalSchedule

    def draw(self, example_count: int, rng: np.random.Generator) -> PerExample:
        return rng.geometric(1 - math.exp(-SMOOTHING), example_count) - 1

    def vary(self, layout: Layout, elapsed: Elapsed, random_value: int) -> Layout:
        return SeparatedLayout(removed=self.schedule.count_removed(*elapsed) + random_value)

    def resets_optimizer(self, elapsed: Elapsed) -> bool:
        """The optimizer is reset whenever another token is removed."""
        previous = self.schedule.count_removed(max(elapsed.updates - 1, 0), elapsed.epoch_updates)
        return self.schedule.count_removed(*elapsed) > previous


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinalStage(Stage):
    schedule: RemovalSchedule

    def resets_optimizer(self, elapsed: Elapsed) -> bool:
        """The optimizer is reset at the start, if the previous stage left any tokens to remove."""
        last_update = self.schedule.epochs * elapsed.epoch_updates - 1
        removed_count = self.schedule.count_removed(last_update, elapsed.epoch_updates)
        return elapsed.updates == 0 and removed_count < self.schedule.max_tokens

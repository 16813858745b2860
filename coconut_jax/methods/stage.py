"""A stage: a span of training with one layout of the examples and one loss."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from coconut_jax.thinking.thinker import COCONUT, Thinker
from coconut_jax.tokens.corpus import Corpus, LayoutFunction, PerExample
from coconut_jax.tokens.layout import Layout

if TYPE_CHECKING:
    from coconut_jax.training.update_rule import UpdateRule


class Proofs(int):
    """The type of `max_step_count`: the number of steps in the longest training proof.

    Attributes:
        steps: The same number, as a plain `int`.
        tokens: The largest number of tokens in all steps of one training example.
    """

    steps: int
    tokens: int

    def __new__(cls, steps: int, tokens: int = 0) -> "Proofs":
        instance = super().__new__(cls, steps)
        instance.steps, instance.tokens = int(steps), tokens
        return instance

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> "Proofs":
        return cls(int(corpus.step_counts.max()), int(corpus.reasoning_lengths.max()))


class Elapsed(NamedTuple):
    """The progress within a stage."""

    updates: int  # The number of updates since the stage began.
    epoch_updates: int  # The number of updates in one epoch.


@dataclasses.dataclass(frozen=True)
class Stage:
    """One stage of training. To change rows from update to update, override `draw` and `vary`.

    Attributes:
        layout: Returns an example's `Layout`, given a curriculum level and its number of steps.
        thinker: The parameters, the thoughts and the loss. All stages share their parameters.
        epochs: The maximum number of epochs. The last stage gets all of the run's remaining ones.
        level: The curriculum level that `layout` receives, unless stage mixing draws another.
        is_curriculum_stage: Whether stage mixing and `advance_at` apply.
        resets: When the optimizer is reset: at each "epoch", as the "stage" begins, or "never".
        cot: Whether a cot run that is passed as `init_from` replaces this stage.
        update: Builds the train step. By default, that is one optimizer step on the thinker's loss.
    """

    layout: LayoutFunction
    thinker: Thinker = COCONUT
    epochs: int = 0
    level: int = 0
    is_curriculum_stage: bool = False
    resets: str = "never"
    cot: bool = False
    update: "UpdateRule | None" = None

    def draw(self, example_count: int, rng: np.random.Generator) -> PerExample:
        """Returns a random integer for each example in an epoch, which is passed to `vary`."""
        return np.zeros(example_count, int)

    def vary(self, layout: Layout, elapsed: Elapsed, random_value: int) -> Layout:
        """Returns an example's layout for the next update. Its row must not be longer.

        Args:
            layout: The layout that the batch shape was computed for.
            elapsed: The progress within this stage.
            random_value: The example's integer from `draw`.
        """
        return layout

    def resets_optimizer(self, elapsed: Elapsed) -> bool:
        """Returns whether the optimizer's state is reset before the next update."""
        if elapsed.updates == 0:
            return self.resets != "never"
        return self.resets == "epoch" and elapsed.updates % elapsed.epoch_updates == 0

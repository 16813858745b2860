"""How a stage turns a batch into new parameters."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import optax

from coconut_jax.data.example import Example
from coconut_jax.inference.scoring import Scorer
from coconut_jax.methods.stage import Stage
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Partition
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.train_step import TrainStep


class Task(NamedTuple):
    """The training examples, by their index in the loader's corpus, and how replies are scored."""

    examples: Sequence[Example]
    scorer: Scorer
    max_new_tokens: int


@dataclasses.dataclass(frozen=True)
class UpdateRule:
    """The type of `Stage.update`. Its defaults make one optimizer step on the thinker's loss.

    Attributes:
        log_names: The keys of `StepMetrics.logs`. Each is a file NAME.jsonl in the run directory.
        plotted_metric: The metric that curves.png shows in place of the loss.
    """

    log_names: ClassVar[tuple[str, ...]] = ()
    plotted_metric: ClassVar[str | None] = None

    def count_rows(self, batch_size: int) -> int:
        """Returns the maximum number of rows in one gradient."""
        return batch_size

    def create_step(
        self,
        model: Transformer,
        optimizer: optax.GradientTransformation,
        partition: Partition,
        thinker: Thinker,
        loader: EpochLoader,
        task: Task | None,
    ) -> TrainStep:
        """Returns the train step. `partition` divides the rows that `count_rows` counts."""
        return TrainStep(model, optimizer, partition, loader.curriculum.settings.seed, thinker)


def get_update_rule(stage: Stage) -> UpdateRule:
    return stage.update or UpdateRule()

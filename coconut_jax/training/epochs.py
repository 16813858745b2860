"""The batches of each epoch: a pure function of the seed, the epoch and the stage."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from coconut_jax.methods.settings import Settings
from coconut_jax.methods.stage import Elapsed, Proofs
from coconut_jax.tokens.batching import Partition, Shape, compute_updates_shape
from coconut_jax.tokens.corpus import Corpus, PerExample
from coconut_jax.tokens.layout import Row
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.resampling import ResampledExamples


class EpochSample(NamedTuple):
    """The random choices of one epoch."""

    order: Int[np.ndarray, "update row"]  # -1 pads the last batch: no example is dropped.
    levels: PerExample
    random_values: PerExample  # The result of `Stage.draw`.


@dataclasses.dataclass(frozen=True)
class EpochLoader:
    corpus: Corpus
    curriculum: Curriculum
    pass_count: int  # The number of passes over the data in one epoch.
    resampled: ResampledExamples | None = None  # If set, they replace `corpus` in each epoch.

    @classmethod
    def create(
        cls, corpus: Corpus, settings: Settings, first_epochs: int | None = None
    ) -> "EpochLoader":
        passes = settings.count_passes(len(corpus))
        max_step_count = Proofs.from_corpus(corpus)
        updates = math.ceil(passes * len(corpus) / settings.batch_size)
        return cls(corpus, Curriculum(settings, max_step_count, updates, first_epochs), passes)

    @property
    def batch_size(self) -> int:
        return min(self.curriculum.settings.batch_size, self.pass_count * len(self.corpus))

    def get_example_size(self, epoch: int) -> int | None:
        """Returns the size that `easy_epochs` reduce the examples to in `epoch`, or None."""
        return self.resampled.get_example_size(epoch) if self.resampled else None

    def iterate_batches(self, epoch: int, stage: int, skip: int = 0) -> Iterator[list[Row]]:
        """Yields the rows of each update in `epoch`, except the first `skip` updates."""
        curriculum, sample = self.curriculum, self._sample_epoch(epoch, stage)
        current, epoch_updates = curriculum.stages[stage], curriculum.epoch_updates
        corpus = self._get_corpus(epoch)
        earlier_updates = (epoch - curriculum.get_epoch_range(stage).start) * epoch_updates
        for update, indices in enumerate(sample.order[skip:], skip):
            elapsed, rows = Elapsed(earlier_updates + update, epoch_updates), []
            for i in indices[indices >= 0].tolist():
                example = corpus[i]
                layout = current.layout(int(sample.levels[i]), len(example.steps))
                layout = current.vary(layout, elapsed, int(sample.random_values[i]))
                rows.append(layout.build_row(self.corpus.tokenizer, example))
            yield rows

    def get_example_order(self, epoch: int, stage: int) -> Int[np.ndarray, "update row"]:
        """Returns the example indices of each update in `epoch`. -1 pads the last one."""
        return self._sample_epoch(epoch, stage).order

    def compute_shape(self, stage: int, partition: Partition, size: int | None = None) -> Shape:
        """Returns the smallest shape that holds every batch of `stage` with examples of `size`.

        All batches are known in advance. Rows are measured before `Stage.vary` shortens them, so
        shortening them causes no recompilation.
        """
        curriculum, shapes = self.curriculum, []
        for other_stage in curriculum.list_stages_with_same_shape(stage):
            for epoch in curriculum.get_epoch_range(other_stage):
                if self.get_example_size(epoch) == size:
                    sample = self._sample_epoch(epoch, other_stage)
                    sizes = self._get_corpus(epoch).compute_sizes(
                        curriculum.stages[other_stage].layout, sample.levels
                    )
                    shapes.append(compute_updates_shape(sizes, sample.order, partition))
        return Shape.from_union(shapes)

    @functools.cached_property
    def max_lengths(self) -> tuple[PerExample, int]:
        """The result of `compute_max_lengths` for the training examples."""
        return self.compute_max_lengths(self.corpus)

    def compute_max_lengths(self, corpus: Corpus) -> tuple[PerExample, int]:
        """Returns each example's maximum row length in any stage, and the longest target length."""
        layout_levels = {
            (stage.layout, level)
            for stage in self.curriculum.stages
            # Stage mixing can draw level 0.
            for level in ((stage.level, 0) if stage.is_curriculum_stage else (stage.level,))
        }
        lengths = [corpus.compute_context_lengths(*pair) for pair in layout_levels]
        target_lengths = [corpus.count_generated_tokens(*pair).max() for pair in layout_levels]
        return np.max(lengths, axis=0), int(max(target_lengths))

    def _get_corpus(self, epoch: int) -> Corpus:
        return self.resampled.get_corpus(epoch) if self.resampled else self.corpus

    def _sample_epoch(self, epoch: int, stage: int) -> EpochSample:
        curriculum, count = self.curriculum, len(self.corpus)
        rng = np.random.default_rng([curriculum.settings.seed, epoch])
        passes = [rng.permutation(count) for _ in range(self.pass_count)]
        if curriculum.settings.balance_batches:
            lengths = self._get_corpus(epoch).question_lengths
            passes = [_stratify_batches(x, lengths, self.batch_size, rng) for x in passes]
        order = np.concatenate(passes)
        order = np.pad(order, (0, -len(order) % self.batch_size), constant_values=-1)
        return EpochSample(
            order.reshape(-1, self.batch_size),
            curriculum.sample_levels(stage, self.corpus.step_counts, rng),
            curriculum.stages[stage].draw(count, rng),
        )


def _stratify_batches(
    order: Int[np.ndarray, " example"],
    lengths: PerExample,
    batch_size: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, " example"]:
    """Reorders `order`, so that each full batch has one random example of each length quantile.

    A stage is compiled for its largest batch. On ProsQA at batch 128, that one has 4% fewer tokens
    than among uniformly drawn batches.
    """
    full, remainder = np.split(order, [len(order) - len(order) % batch_size])
    strata = full[np.argsort(lengths[full], kind="stable")].reshape(batch_size, -1)
    batches = rng.permuted(rng.permuted(strata, axis=1).T, axis=1)
    return np.concatenate([batches.ravel(), remainder])

"""Training examples that are resampled for each epoch, and are smaller in the first epochs."""

import functools
import random
from collections.abc import Sequence

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.named import Resampler
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.tokenizer import Tokenizer

CACHED_EPOCHS = 32  # An epoch is sampled to compute the batch shape, and is used again to train.


class ResampledExamples:
    def __init__(
        self,
        examples: Sequence[Example],
        resampler: Resampler,
        tokenizer: Tokenizer,
        settings: Settings,
    ) -> None:
        if settings.easy_epochs >= settings.epochs:
            raise CoconutError(
                f"--epochs={settings.epochs} would end before any full-size graph. "
                f"Raise it, or lower --easy_epochs from {settings.easy_epochs}."
            )
        self._examples, self._resampler = examples, resampler
        self._tokenizer, self._settings = tokenizer, settings
        self.get_corpus = functools.lru_cache(CACHED_EPOCHS)(self._sample_corpus)

    def get_example_size(self, epoch: int) -> int | None:
        """Returns the size that examples are reduced to in `epoch`, or None for their full size."""
        sizes, easy_epochs = self._resampler.easy_sizes, self._settings.easy_epochs
        return sizes[epoch * len(sizes) // easy_epochs] if epoch < easy_epochs else None

    def _sample_corpus(self, epoch: int) -> Corpus:
        rng, size = random.Random(f"{self._settings.seed} {epoch}"), self.get_example_size(epoch)
        examples = [self._resampler.resample(example, rng, size) for example in self._examples]
        return Corpus.from_examples(self._tokenizer, examples)

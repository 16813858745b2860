"""The plan of a run: all that its arguments determine, validated before any file is written."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coconut_jax.data.example import Example
from coconut_jax.data.sources import is_generated
from coconut_jax.data.tasks.named import get_dataset_title, get_resampler
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.model import factory
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.run import checkpoints
from coconut_jax.run.config import Config
from coconut_jax.run.directory import HELD_OUT_SPLITS, RunDirectory
from coconut_jax.run.flags import RunFlags, require_steps
from coconut_jax.run.initialization import create_backbone
from coconut_jax.run.questions import NoUnseenQuestionsError, Questions, read_inherited_hashes
from coconut_jax.run.run_data import RunData
from coconut_jax.run.user_code import compute_code_digests, require_same_code
from coconut_jax.runtime import data_cache, hosts
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import require_fits_context
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.resampling import ResampledExamples
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.update_rule import Task

# The limit on the examples in all epochs, since a stage's batches are computed before it begins.
MAX_TOTAL_EXAMPLES = 10**9


class Start(NamedTuple):
    """The model that training starts from."""

    architecture: Architecture
    tokenizer: Tokenizer
    backbone: Backbone | None  # The initial weights, or None if there is a checkpoint.
    first_epochs: int | None = None  # The original `epochs`, if the run is extended.


class Plan:
    """A run's settings, data, model and batches.

    The last two are slow to prepare, and a finished run needs neither, so they are computed lazily.

    Attributes:
        stored_run: The directory of the run that is resumed, or None for a new run.
        trained_on: The hashes of the training questions, including those of `init_from`.
        questions: The other questions of each held-out split.
    """

    def __init__(
        self,
        flags: RunFlags,
        data: RunData,
        stored_run: RunDirectory | None = None,
        weights: bool = True,
    ) -> None:
        """Refuses flags or `data` that differ from those of `stored_run`.

        If `weights` is false, no pretrained weights are loaded.
        """
        self._flags, self.data, self._loads_weights = flags, data, weights
        self.dataset = str(flags.dataset)
        self.settings = settings = flags.resolve(data.splits["train"])
        self.code_digests = compute_code_digests(settings)
        self.stored_run = stored_run = stored_run and stored_run.select_version(settings.epochs)
        if stored_run:
            stored, path = stored_run.read_config(), stored_run.path
            stored.require_same_run(settings, data.fingerprints, data.metadata_fingerprint, path)
            require_same_code(stored.code_digests, self.code_digests, path)
        else:
            require_steps(settings, data.splits["train"])
        if not (hashes := stored_run and stored_run.read_trained_on()):
            hashes = read_inherited_hashes(settings, stored_run).add_hashes(data.hashes["train"])
        self.trained_on = hashes
        self.questions = {split: self._select_questions(split) for split in HELD_OUT_SPLITS}

    def _select_questions(self, split: str) -> Questions:
        """Refuses a `split` with only training questions. A stored run's is labeled "train"."""
        title = get_dataset_title(self.dataset, self.settings.toy_data, self._flags.data_options)
        examples = list(self.data.splits[split])
        try:
            unseen = Questions.from_unseen(self.dataset, title, split, examples, self.trained_on)
        except NoUnseenQuestionsError:
            if not self.stored_run:
                raise
            unseen = Questions(self.dataset, title, "train", examples, left_out=0)
        if count := len(examples) - len(unseen.examples):
            log_message(
                f"{count:,} {split} question(s) are training questions, and will not be scored."
            )
        return unseen.take_first(self.settings.eval_examples)

    @functools.cached_property
    def start(self) -> Start:
        run, training = self.stored_run, self.data.splits["train"]
        if not (run and checkpoints.list_steps(run.checkpoints)):
            backbone = create_backbone(self.settings, training, self._loads_weights)
            return Start(backbone.architecture, backbone.tokenizer, backbone)
        stored = run.read_config()
        try:
            tokenizer = run.read_tokenizer()
        except CoconutError:
            tokenizer = _rebuild_tokenizer(run, stored, training)
        is_extended = self.settings.epochs > stored.settings.epochs
        first_epochs = stored.first_epochs or (stored.settings.epochs if is_extended else None)
        return Start(stored.architecture, tokenizer, None, first_epochs)

    @functools.cached_property
    def loader(self) -> EpochLoader:
        """The batches. It refuses a schedule or an example that cannot be trained."""
        settings, splits, start = self.settings, dict(self.data.splits), self.start
        # A run that continues another may score replies, which needs each example's text.
        resampler = None if settings.source_run else get_resampler(self.dataset)
        if resampler:  # Each pass over the data is resampled separately.
            splits["train"] = list(splits["train"]) * settings.count_passes(len(splits["train"]))
        corpora = {
            split: _tokenize_split(start.tokenizer, examples, self.data.fingerprints[split])
            for split, examples in splits.items()
        }
        loader = EpochLoader.create(corpora["train"], settings, start.first_epochs)
        loader.curriculum.require_enough_epochs()
        if resampler:
            resampled = ResampledExamples(splits["train"], resampler, start.tokenizer, settings)
            loader = dataclasses.replace(loader, resampled=resampled)
        total_examples = settings.epochs * loader.pass_count * len(loader.corpus)
        if total_examples > MAX_TOTAL_EXAMPLES:
            raise CoconutError(
                f"The run would see {total_examples:,} examples, and the limit is "
                f"{MAX_TOTAL_EXAMPLES:,}. Lower --epochs or --min_epoch_size."
            )
        for split, corpus in corpora.items():
            lengths, _ = (
                loader.max_lengths if split == "train" else loader.compute_max_lengths(corpus)
            )
            longest_example = splits[split][int(lengths.argmax())]
            require_fits_context(longest_example.origin, lengths.max(), start.architecture.context)
        return loader

    @functools.cached_property
    def config(self) -> Config:
        settings, data, curriculum = self.settings, self.data, self.loader.curriculum
        checksum = zlib.crc32(repr((data.fingerprints, settings)).encode()) >> 1
        if hosts.reduce_max(checksum) != -hosts.reduce_max(-checksum):
            raise CoconutError(
                "The hosts have different data or flags. Start all with the same ones."
            )
        return Config(
            settings,
            self.start.architecture,
            self.dataset,
            self._flags.data_options,
            generated=is_generated(self.dataset),
            fingerprints=data.fingerprints,
            longest_proof=curriculum.max_step_count.steps,
            longest_reasoning=curriculum.max_step_count.tokens,
            decode_limit=max(settings.max_new_tokens, self.loader.max_lengths[1]),
            epoch_updates=curriculum.epoch_updates,
            first_epochs=curriculum.first_epochs,
            explicit_settings=self._flags.list_explicit_settings(),
            vocabulary_digest=_compute_vocabulary_digest(self.start.tokenizer),
            code_digests=self.code_digests,
            metadata_fingerprint=data.metadata_fingerprint,
        )

    @contextlib.contextmanager
    def open_compiler(
        self, mesh: str | None, micro_batch_size: int | None, remat: bool | None, dtype: str | None
    ) -> Iterator[StageCompiler]:
        """Yields the compiler of the train steps, with its mesh as the current one.

        Without a `dtype`, the steps have the run's precision, or float32 if the device lacks that.
        """
        config, dtype = self.config, dtype or factory.choose_dtype(self.settings.dtype)
        task = Task(self.data.splits["train"], choose_scorer(self.dataset), config.decode_limit)
        with config.shard_state_if_large(mesh):
            yield StageCompiler(
                self.loader, config.architecture, micro_batch_size, remat, dtype, task
            )


def _tokenize_split(tokenizer: Tokenizer, examples: Sequence[Example], fingerprint: str) -> Corpus:
    """Returns the corpus of `examples`: one or more copies of the split with `fingerprint`."""

    def tokenize() -> tuple[np.ndarray, ...]:
        corpus = Corpus.from_examples(tokenizer, examples)
        return corpus.tokens, corpus.segment_starts, corpus.example_starts

    key = "tokens", fingerprint, len(examples), tokenizer.digest
    return Corpus(tokenizer, *data_cache.read_or_compute(key, len(examples), tokenize))


def _compute_vocabulary_digest(tokenizer: Tokenizer) -> str:
    content = [tokenizer.ids, tokenizer.chat_format] if tokenizer.chat_format else tokenizer.ids
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _rebuild_tokenizer(
    directory: RunDirectory, stored: Config, training: Sequence[Example]
) -> Tokenizer:
    """Returns a replacement for a damaged tokenizer, if it is certain to be the same."""
    tokenizer = create_backbone(stored.settings, training, weights=False).tokenizer
    # An older run may have no digest. Without a chat template, its model determines its tokenizer.
    needs_digest = not stored.settings.model or stored.settings.chat_template
    if needs_digest and _compute_vocabulary_digest(tokenizer) != stored.vocabulary_digest:
        raise CoconutError(f"{directory.tokenizer} is damaged. Restore it from a copy.")
    return tokenizer

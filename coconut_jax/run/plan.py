"""The plan of a run: its config and batches, derived and validated before any file is written."""

import contextlib
import dataclasses
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from coconut_jax.data.example import Example
from coconut_jax.data.sources import is_generated
from coconut_jax.data.tasks.named import get_resampler
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.methods.settings import Settings
from coconut_jax.model import factory
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.run.config import Config
from coconut_jax.run.directory import HELD_OUT_SPLITS, RunDirectory
from coconut_jax.run.flags import RunFlags
from coconut_jax.run.initialization import create_backbone
from coconut_jax.run.run_data import RunData
from coconut_jax.run.user_code import compute_code_digests
from coconut_jax.runtime import data_cache, devices, hosts
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import require_fits_context
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training import memory
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.resampling import ResampledExamples
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.update_rule import Task

# The limit on the examples in all epochs, since a stage's batches are computed before it begins.
MAX_TOTAL_EXAMPLES = 10**9


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that training needs besides the devices.

    Attributes:
        backbone: The initial weights, or None if there is a checkpoint to resume from.
    """

    config: Config
    data: RunData
    loader: EpochLoader
    backbone: Backbone | None = None

    @classmethod
    def create(
        cls, flags: RunFlags, settings: Settings, data: RunData, weights: bool = True
    ) -> "Plan":
        """Plans a new run. If `weights` is false, no pretrained weights are loaded."""
        backbone = create_backbone(settings, data.splits["train"], weights)
        plan = cls._build(flags, settings, data, backbone.architecture, backbone.tokenizer)
        return dataclasses.replace(plan, backbone=backbone)

    @classmethod
    def restore(
        cls, flags: RunFlags, settings: Settings, data: RunData, directory: RunDirectory
    ) -> "Plan":
        """Plans the rest of the run in `directory`. `settings` may add epochs to it."""
        stored = directory.read_config()
        try:
            tokenizer = directory.read_tokenizer()
        except CoconutError:
            tokenizer = _rebuild_tokenizer(directory, stored, data.splits["train"])
        is_extended = settings.epochs > stored.settings.epochs
        first_epochs = stored.first_epochs or (stored.settings.epochs if is_extended else None)
        return cls._build(flags, settings, data, stored.architecture, tokenizer, first_epochs)

    @classmethod
    def _build(
        cls,
        flags: RunFlags,
        settings: Settings,
        data: RunData,
        architecture: Architecture,
        tokenizer: Tokenizer,
        first_epochs: int | None = None,
    ) -> "Plan":
        """Tokenizes the data, and refuses a run that cannot be trained."""
        dataset, splits = str(flags.dataset), dict(data.splits)
        # A run that continues another may score replies, which needs each example's text.
        resampler = None if settings.source_run else get_resampler(dataset)
        if resampler:  # Each pass over the data is resampled separately.
            splits["train"] = list(splits["train"]) * settings.count_passes(len(splits["train"]))
        corpora = {
            split: _tokenize_split(tokenizer, examples, data.fingerprints[split])
            for split, examples in splits.items()
        }
        loader = EpochLoader.create(corpora["train"], settings, first_epochs)
        loader.curriculum.require_enough_epochs()
        if resampler:
            _require_full_size_epoch(settings)
            resampled = ResampledExamples(splits["train"], resampler, tokenizer, settings)
            loader = dataclasses.replace(loader, resampled=resampled)
        total_examples = settings.epochs * loader.pass_count * len(loader.corpus)
        if total_examples > MAX_TOTAL_EXAMPLES:
            raise CoconutError(
                f"The run would see {total_examples:,} examples, and the limit is "
                f"{MAX_TOTAL_EXAMPLES:,}. Lower --epochs or --min_epoch_size."
            )
        max_lengths = {"train": loader.max_lengths} | {
            split: loader.compute_max_lengths(corpora[split]) for split in HELD_OUT_SPLITS
        }
        for split, (lengths, _) in max_lengths.items():
            longest_example = splits[split][int(lengths.argmax())]
            require_fits_context(longest_example.origin, lengths.max(), architecture.context)
        config = Config(
            settings,
            architecture,
            dataset,
            flags.data_options,
            generated=is_generated(dataset),
            fingerprints=data.fingerprints,
            longest_proof=loader.curriculum.max_step_count.steps,
            longest_reasoning=loader.curriculum.max_step_count.tokens,
            decode_limit=max(settings.max_new_tokens, max_lengths["train"][1]),
            epoch_updates=loader.curriculum.epoch_updates,
            first_epochs=first_epochs,
            explicit_settings=flags.list_explicit_settings(),
            vocabulary_digest=_compute_vocabulary_digest(tokenizer),
            code_digests=compute_code_digests(settings),
            metadata_fingerprint=data.metadata_fingerprint,
        )
        checksum = zlib.crc32(repr((config.fingerprints, settings)).encode()) >> 1
        if hosts.reduce_max(checksum) != -hosts.reduce_max(-checksum):
            raise CoconutError(
                "The hosts have different data or flags. Start all with the same ones."
            )
        return cls(config, data, loader)

    @contextlib.contextmanager
    def open_compiler(
        self, mesh: str | None, micro_batch_size: int | None, remat: bool | None, dtype: str | None
    ) -> Iterator[StageCompiler]:
        """Yields the compiler of the train steps, with its mesh as the current one.

        Without a `dtype`, the steps have the run's precision, or float32 if the device lacks that.
        """
        dtype = dtype or factory.choose_dtype(self.config.settings.dtype)
        architecture, thinker = self.config.architecture, self.config.curriculum.stages[0].thinker
        task = Task(
            self.data.splits["train"], choose_scorer(self.config.dataset), self.config.decode_limit
        )
        with devices.shard_if_large(memory.estimate_state_bytes(architecture, thinker), mesh):
            yield StageCompiler(self.loader, architecture, micro_batch_size, remat, dtype, task)

    def log_summary(self, compiler: StageCompiler) -> None:
        config, dtype = self.config, compiler.model.dtype
        sizes = " / ".join(f"{len(examples):,}" for examples in self.data.splits.values())
        log_message(f"Data: {config.title}, {sizes} examples.")
        qualifier = "up to " if config.curriculum.may_end_early else ""
        if dtype != config.settings.dtype:
            dtype += f", since this device lacks the run's {config.settings.dtype}"
        log_message(
            f"Training {config.settings.method} on {jax.sharding.get_mesh().size} x "
            f"{devices.get_machine().kind} ({devices.format_mesh_flag()}) in {dtype}: "
            f"{qualifier}{config.total_updates:,} updates of {self.loader.batch_size} examples."
        )


def _tokenize_split(tokenizer: Tokenizer, examples: Sequence[Example], fingerprint: str) -> Corpus:
    """Returns the corpus of `examples`: one or more copies of the split with `fingerprint`."""

    def tokenize() -> tuple[np.ndarray, ...]:
        corpus = Corpus.from_examples(tokenizer, examples)
        return corpus.tokens, corpus.segment_starts, corpus.example_starts

    key = "tokens", fingerprint, len(examples), tokenizer.digest
    return Corpus(tokenizer, *data_cache.read_or_compute(key, len(examples), tokenize))


def _require_full_size_epoch(settings: Settings) -> None:
    if settings.easy_epochs >= settings.epochs:
        raise CoconutError(
            f"--epochs={settings.epochs} would end before any full-size graph. "
            f"Raise it, or lower --easy_epochs from {settings.easy_epochs}."
        )


def _compute_vocabulary_digest(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(json.dumps(tokenizer.ids, sort_keys=True).encode()).hexdigest()[:16]


def _rebuild_tokenizer(
    directory: RunDirectory, stored: Config, training: Sequence[Example]
) -> Tokenizer:
    """Returns a replacement for a damaged tokenizer, if it is certain to be the same."""
    tokenizer = create_backbone(stored.settings, training, weights=False).tokenizer
    is_pretrained = bool(stored.settings.model)
    if not is_pretrained and _compute_vocabulary_digest(tokenizer) != stored.vocabulary_digest:
        raise CoconutError(f"{directory.tokenizer} is damaged. Restore it from a copy.")
    return tokenizer

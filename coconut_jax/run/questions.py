"""The questions that a run may be scored on: never those that it has trained on."""

from pathlib import Path
from typing import NamedTuple

from coconut_jax.data import memory
from coconut_jax.data.example import Example, compute_fingerprint, hash_questions
from coconut_jax.data.memory import Dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.directories import find_split_names
from coconut_jax.data.sources import Source, open_source
from coconut_jax.inference.scoring import choose_scorer
from coconut_jax.methods.settings import Settings
from coconut_jax.model.weights import configs, pretrained
from coconut_jax.run.config import Config
from coconut_jax.run.directory import HELD_OUT_SPLITS, RunDirectory
from coconut_jax.run.trained_on import HASHES_FILE_NAME, NO_HASHES, UNKNOWN_HASHES, TrainingHashes
from coconut_jax.runtime.errors import CoconutError


class Questions(NamedTuple):
    dataset: str
    title: str
    split: str  # Or "all", for a whole file.
    examples: list[Example]
    left_out: int | None  # The number of training questions that were removed, if it is known.

    @classmethod
    def from_unseen(
        cls,
        dataset: str,
        title: str,
        split: str,
        examples: list[Example],
        trained_on: TrainingHashes,
    ) -> "Questions":
        unseen = trained_on.filter_unseen(examples)
        if not unseen:
            location = dataset if split == "all" else f"the {split} split of {dataset}"
            raise NoUnseenQuestionsError(
                f"All {len(examples):,} question(s) of {location} are training questions of the "
                "run, so no score would be honest.\nGive new ones. To score training questions, "
                "pass --split=train to eval."
            )
        left_out = len(examples) - len(unseen) if trained_on.complete else None
        return cls(dataset, title, split, unseen, left_out)

    def take_first(self, count: int | None) -> "Questions":
        return self._replace(examples=self.examples[:count])

    def compute_baseline(self) -> float:
        """Returns the accuracy of guessing."""
        return choose_scorer(self.dataset).compute_baseline(self.examples)


class NoUnseenQuestionsError(CoconutError):
    """No question is left to score."""


def select_questions(
    directory: RunDirectory,
    trained_on: TrainingHashes,
    dataset: Dataset | None,
    split: str,
    options: DataOptions,
) -> Questions:
    """Returns the questions to score, from `dataset` or, by default, from the run's own data."""
    config = directory.read_config()
    if not (dataset or config.dataset):
        raise CoconutError("An imported run has no data of its own. Pass --dataset.")
    if (
        dataset is None
        and config.dataset == memory.IN_MEMORY_NAME
        and (split == "train" or options.explicit_flags)
    ):
        raise CoconutError("This run's training examples were in memory. Pass them as dataset.")
    name, scored_split, title = str(dataset or config.dataset), split, config.title
    if dataset is None and split in HELD_OUT_SPLITS and not options.explicit_flags:
        examples = directory.read_split(split)
    else:
        if name == config.dataset:
            options = config.data_options.update(options)
        source = open_source(dataset or name, config.settings.toy_data, options)
        title = source.title
        # A file is scored whole, unless it is the one that the run split and trained on.
        if source.unsplit_examples and not _is_training_source(source, config):
            scored_split, examples = "all", source.unsplit_examples
            if split == "validation" and split not in find_split_names(Path(name).stem):
                raise CoconutError(f"{name} is scored whole, so --split would have no effect.")
        else:
            examples = source.read_split(split)
    if split == "train":
        return Questions(name, title, split, examples, left_out=0)
    return Questions.from_unseen(name, title, scored_split, examples, trained_on)


def _is_training_source(source: Source, config: Config) -> bool:
    training = source.read_available_splits().get("train", ())
    return compute_fingerprint(training) == config.fingerprints.get("train")


def read_training_hashes(directory: RunDirectory) -> TrainingHashes:
    """Returns the run's stored hashes or, if they are missing, recomputes them from its data."""
    if stored := directory.read_trained_on():
        return stored
    config = directory.read_config()
    try:
        source = open_source(config.dataset, config.settings.toy_data, config.data_options)
        training = source.read_split("train")
    except (CoconutError, OSError):
        return UNKNOWN_HASHES
    if compute_fingerprint(training) != config.fingerprints["train"]:
        return UNKNOWN_HASHES
    return read_inherited_hashes(config.settings, directory).add_hashes(hash_questions(training))


def read_inherited_hashes(settings: Settings, directory: RunDirectory | None) -> TrainingHashes:
    """Returns the hashes of the run or exported model that the run in `directory` starts from."""
    if not settings.init_from:
        return read_exported_hashes(settings.model) if settings.model else NO_HASHES
    earlier = RunDirectory(settings.init_from)
    is_same_run = directory is not None and earlier.path == directory.path
    return read_training_hashes(earlier) if earlier.exists() and not is_same_run else UNKNOWN_HASHES


def read_exported_hashes(model: str) -> TrainingHashes:
    """Returns the hashes that `export` wrote, or `NO_HASHES` for any other pretrained model."""
    try:
        directory = pretrained.locate_model(model, weights=False)
    except CoconutError:  # The base model of a stored run may have been deleted.
        return NO_HASHES
    if configs.read_exported_settings(directory) is None:
        return NO_HASHES
    path = directory / HASHES_FILE_NAME
    return (path.exists() and TrainingHashes.from_bytes(path.read_bytes())) or UNKNOWN_HASHES

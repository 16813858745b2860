"""Opens a `--dataset`: a dataset name, a directory of splits, one file, or in-memory examples."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from coconut_jax.data.example import SPLITS, Example, Splits, hash_questions, require_split
from coconut_jax.data.memory import Dataset, InMemory
from coconut_jax.data.options import FILE_FLAGS, DataOptions
from coconut_jax.data.readers.directories import list_directory, sort_shards
from coconut_jax.data.readers.fields import Schema, merge_schemas, quote_paths
from coconut_jax.data.readers.files import read_file
from coconut_jax.data.readers.formats import READERS
from coconut_jax.data.readers.records import MAX_EXAMPLES, ParsedRecords
from coconut_jax.data.readers.refusals import read_records
from coconut_jax.data.tasks import published
from coconut_jax.data.tasks.named import (
    NAMED_DATASETS,
    GeneratedDataset,
    PublishedDataset,
    get_dataset_title,
    has_tiny_variant,
)
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, MissingSplitError

MAX_HELD_OUT = 1000
NO_BREAK_SPACE = re.compile("[\xa0\u2007\u202f]")

SplitReader = Callable[[str], list[Example]]


class FieldLog:
    """Logs which fields of one dataset are used in which role, and records them."""

    def __init__(self) -> None:
        self._schemas: list[Schema] = []

    @property
    def fields(self) -> dict[str, list[str]]:
        return merge_schemas(self._schemas)

    def log_and_get_examples(self, name: object, parsed: ParsedRecords) -> list[Example]:
        """Logs the fields and the skipped rows of `parsed`, and returns its examples."""
        examples, schemas, totals_rows = parsed
        if not set(schemas) <= set(self._schemas):
            self._schemas += schemas
            unused = quote_paths(merge_schemas(schemas)["ignored"])
            suffix = f" Kept for the predictions only: {unused}." if unused else ""
            log_message(f"{name}: {parsed.describe_fields()}.{suffix}")
        if totals_rows:
            log_message(
                f"Skipped {len(totals_rows)} row(s) of totals. The first is {totals_rows[0]}."
            )
        return list(map(_replace_no_break_spaces, examples))


def _replace_no_break_spaces(example: Example) -> Example:
    """Replaces the no-break spaces of text from a web page, which a tokenizer encodes differently.

    This applies to a user's data only. Published data sets stay as their authors scored them.
    """
    texts = example.question, example.answer, *example.steps
    if all(map(str.isascii, texts)):
        return example
    question, answer, *steps = (NO_BREAK_SPACE.sub(" ", text) for text in texts)
    return dataclasses.replace(example, question=question, steps=tuple(steps), answer=answer)


@dataclasses.dataclass(frozen=True)
class Source:
    """An opened dataset, whose splits are read on demand."""

    name: str
    read: SplitReader
    options: DataOptions
    # The examples of a single file or list, before they are split.
    unsplit_examples: list[Example] | None = None
    log: FieldLog | None = None
    ignored_files: Sequence[Path] = ()  # A directory's data files that belong to no split.
    tiny: bool = False  # Whether this is the small variant of a generated dataset.

    @property
    def title(self) -> str:
        return get_dataset_title(self.name, self.tiny, self.options)

    def read_split(self, split: str) -> list[Example]:
        require_split(split)
        return self.read(split)

    def read_available_splits(self) -> Splits:
        """Returns the splits that exist. A split that exists but is unreadable raises an error."""
        splits = {}
        for split in SPLITS:
            with contextlib.suppress(MissingSplitError):
                splits[split] = self.read(split)
        return splits


def is_generated(dataset: str) -> bool:
    return isinstance(NAMED_DATASETS.get(dataset), GeneratedDataset)


def list_data_flags(dataset: str) -> tuple[str, ...]:
    return NAMED_DATASETS[dataset].options if dataset in NAMED_DATASETS else FILE_FLAGS


def require_dataset_exists(dataset: str) -> None:
    if not (dataset in NAMED_DATASETS or (dataset and Path(dataset).expanduser().exists())):
        raise CoconutError(
            f"There is no data set, file or directory {dataset!r}. "
            f"Pass a file, a directory of splits, or one of: {', '.join(NAMED_DATASETS)}."
        )


def open_source(dataset: Dataset, tiny: bool = False, options: DataOptions | None = None) -> Source:
    """Opens `dataset`. `tiny` selects the small variant of a generated dataset, if it has one."""
    options, log = options or DataOptions(), FieldLog()
    options.require_supported_flags(list_data_flags(str(dataset)), str(dataset))
    if isinstance(dataset, InMemory):
        return _open_memory(dataset, options, log)
    require_dataset_exists(dataset)
    if dataset in NAMED_DATASETS:
        tiny = tiny and has_tiny_variant(dataset)
        read = functools.partial(_read_named_dataset, dataset, tiny, options)
        return Source(dataset, functools.cache(read), options, tiny=tiny)
    if (path := Path(dataset).expanduser()).is_dir():
        return _open_directory(dataset, path, options, log)
    examples = log.log_and_get_examples(path, read_file(path, options))
    return _create_unsplit_source(dataset, examples, options, log)


def _create_unsplit_source(
    name: str, examples: list[Example], options: DataOptions, log: FieldLog
) -> Source:
    """Returns a `Source` that holds out its test and validation splits from `examples`."""
    get_splits = functools.cache(lambda: hold_out_splits(name, examples, ("test", "validation")))
    return Source(name, lambda split: get_splits()[split], options, examples, log)


def _open_memory(dataset: InMemory, options: DataOptions, log: FieldLog) -> Source:
    def read_part(part: str) -> list[Example]:
        parsed = read_records(dataset, dataset.iterate_records(part), options)
        return log.log_and_get_examples(dataset, parsed)

    if "all" in dataset.parts:
        return _create_unsplit_source(dataset.name, read_part("all"), options, log)
    read = _add_held_out_splits(dataset, dataset.parts, read_part)
    return Source(dataset.name, read, options, log=log)


def hold_out_splits(name: object, examples: Sequence[Example], splits: Sequence[str]) -> Splits:
    """Partitions `examples` into the held-out `splits` and "train".

    Each of `splits` gets a tenth of the distinct questions, at most `MAX_HELD_OUT`, and "train"
    gets the rest. Questions are ranked by their hash, so the partition does not depend on the run
    or on the order of `examples`, and all copies of a question are in the same split.
    """
    unique_hashes, ranks = np.unique(hash_questions(examples), return_inverse=True)
    if len(unique_hashes) <= len(splits):
        raise MissingSplitError(
            f"{name} has {len(unique_hashes)} distinct question(s), which leaves a split empty. "
            "Add examples, or pass a directory with train, validation and test files."
        )
    held_out_count = min(max(len(unique_hashes) // 10, 1), MAX_HELD_OUT)
    split_indices = np.minimum(ranks // held_out_count, len(splits))
    return {
        split: [examples[i] for i in np.flatnonzero(split_indices == split_index).tolist()]
        for split_index, split in enumerate((*splits, "train"))
    }


def _read_named_dataset(name: str, tiny: bool, options: DataOptions, split: str) -> list[Example]:
    if isinstance(dataset := NAMED_DATASETS[name], PublishedDataset):
        if split not in dataset.splits:
            raise MissingSplitError(
                f"{name} is a test set, with no {split} split. Use it with the eval command."
            )
        if options.local_files:
            fetch = functools.partial(published.find_local_file, Path(options.local_files))
            return dataset.read_split(split, fetch, options)
    try:  # The import is lazy, because reading data files must work without TFDS.
        from coconut_jax.data.tasks import builders  # noqa: PLC0415
    except ModuleNotFoundError as error:
        remedy = "Run pip install tensorflow-datasets importlib_resources"
        if sys.version_info >= (3, 15):
            remedy = "It has no build for Python 3.15: use Python 3.14"
        raise CoconutError(
            f"The dataset {name!r} needs TFDS, and {error.name} is not installed. "
            f"{remedy}, or pass a file as --dataset."
        ) from error
    # TFDS prints an import error and continues without `tfds.core`.
    except AttributeError as error:
        raise CoconutError(
            f"The dataset {name!r} needs TFDS, which failed to load. If the error above names "
            "protobuf, install 'protobuf>=6.31.1'."
        ) from error
    return builders.read_split(name, tiny, options, split)


def _open_directory(name: str, directory: Path, options: DataOptions, log: FieldLog) -> Source:
    files, ignored_files = list_directory(directory, READERS)
    if ignored_files:
        names = ", ".join(path.name for path in ignored_files[:20])
        log_message(f"Ignored files whose names contain no split name: {names}.")

    def read_shards(split: str) -> list[Example]:
        examples: list[Example] = []
        for path in sort_shards(split, files[split]):
            examples += log.log_and_get_examples(path, read_file(path, options))
            if len(examples) > MAX_EXAMPLES:
                raise CoconutError(
                    f"The {split} split exceeds the limit of {MAX_EXAMPLES:,} examples."
                )
        return examples

    read = _add_held_out_splits(directory, list(filter(files.get, SPLITS)), read_shards)
    return Source(name, read, options, log=log, ignored_files=ignored_files)


def _add_held_out_splits(
    name: object, present_splits: Collection[str], read: SplitReader
) -> SplitReader:
    """Wraps `read` so that a split missing from `present_splits` is held out from "train"."""
    missing_splits = [split for split in ("test", "validation") if split not in present_splits]

    @functools.cache
    def partition_training_split() -> Splits:
        if not missing_splits:
            return {"train": read("train")}
        log_message(
            f"{name} has no {' or '.join(missing_splits)} split, so training examples are held out."
        )
        return hold_out_splits(name, read("train"), missing_splits)

    @functools.cache
    def read_split(split: str) -> list[Example]:
        if split != "train" and split in present_splits:
            return read(split)
        if "train" not in present_splits:
            raise MissingSplitError(
                f"{name} has no {split} split. In a directory, a split's file has the split name "
                f"in its file name, and one of the extensions {', '.join(READERS)}."
            )
        return partition_training_split()[split]

    return read_split

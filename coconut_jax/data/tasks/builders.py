"""TFDS builders for the named datasets. This module does not need TensorFlow.

Prepared data are stored in $TFDS_DATA_DIR. Increment a builder's VERSION when its examples change.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import io
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from coconut_jax.data.example import Example
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.records import parse_graph
from coconut_jax.data.tasks.named import NAMED_DATASETS, GeneratedDataset, PublishedDataset
from coconut_jax.data.tasks.published import Download
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, summarize_error

Records = Iterator[tuple[int, dict[str, Any]]]

# Hides a warning that TFDS logs whenever a dataset is not prepared yet, which is expected.
logging.getLogger("absl").addFilter(lambda record: "has no dataset_info" not in record.getMessage())

# TFDS 4.9.10 drops rows between the batches that it writes to Parquet, so each shard is written as
# one batch.
tfds.core.file_adapters.ParquetFileAdapter._BATCH_SIZE = 2**30

# The retry delay doubles each time, so TFDS's default of 10 retries takes minutes when offline.
_downloader: Any = importlib.import_module("tensorflow_datasets.core.download.downloader")
_downloader.MAX_RETRIES = 4


@dataclasses.dataclass(eq=False, kw_only=True)
class VariantConfig(tfds.core.BuilderConfig):
    """The TFDS config of one variant of a dataset: its size and its data flags."""

    tiny: bool = False
    options: DataOptions = dataclasses.field(default_factory=DataOptions)


class Examples(tfds.core.GeneratorBasedBuilder):
    """The base builder. It stores the splits of `NAMED_DATASETS[DATASET]`, without shuffling."""

    DATASET: str
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = (VariantConfig(name="paper"), VariantConfig(name="tiny", tiny=True))

    @property
    def _stores_extra_fields(self) -> bool:
        """Whether extra fields, such as SVAMP's ids, are stored. Only test-only sets have any."""
        dataset = NAMED_DATASETS[self.DATASET]
        return isinstance(dataset, PublishedDataset) and "train" not in dataset.splits

    def _info(self) -> tfds.core.DatasetInfo:
        text = tfds.features.Text()
        features = {
            "question": text,
            "steps": tfds.features.Sequence(text),
            "answer": text,
            "graph": text,  # JSON, or "null" if the example has no graph.
        }
        if self._stores_extra_fields:
            features["others"] = text
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Records]:
        dataset, config = NAMED_DATASETS[self.DATASET], self.builder_config
        if isinstance(dataset, GeneratedDataset):
            splits = dataset.generate_splits(config.tiny, config.options)
        else:
            fetch = functools.partial(_download_file, dl_manager)
            splits = {
                split: dataset.read_split(split, fetch, config.options) for split in dataset.splits
            }
        return {split: self._generate_examples(examples) for split, examples in splits.items()}

    def _generate_examples(self, examples: Sequence[Example]) -> Records:
        for i, example in enumerate(examples):
            record = {
                "question": example.question,
                "steps": list(example.steps),
                "answer": example.answer,
                "graph": json.dumps(example.graph and vars(example.graph)),
            }
            if self._stores_extra_fields:
                record["others"] = example.extra_fields_json
            yield i, record


@functools.cache
def get_builder_class(name: str) -> type[Examples]:
    """Returns the builder class of the dataset `name`.

    TFDS names the builder's data directory after the class, as in coconut_gsm8k_aug.
    """
    class_suffix = "".join(word.capitalize() for word in name.split("_"))
    attributes = {
        "DATASET": name,
        "__doc__": NAMED_DATASETS[name].description,
        "__module__": __name__,
    }
    return type(f"Coconut{class_suffix}", (Examples,), attributes)


def _prepare_dataset(name: str, tiny: bool, options: DataOptions) -> Examples:
    """Returns the builder of the dataset `name`, whose data it writes on first use."""
    create_builder = functools.partial(
        get_builder_class(name),
        config=_create_config(tiny, options),
        file_format="parquet",
        data_dir=os.environ.get("TFDS_DATA_DIR"),  # TFDS reads this variable only on import.
    )
    if (builder := create_builder()).is_prepared():
        return builder
    log_message(f"Preparing {name} in {builder.data_dir}. This happens once.")
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            builder.download_and_prepare(download_config=download_config)
    except OSError:  # TFDS's final rename fails if a concurrent process has finished first.
        if not (builder := create_builder()).is_prepared():
            raise
    return builder


def read_split(name: str, tiny: bool, options: DataOptions, split: str) -> list[Example]:
    """Returns `split` of the dataset `name`, and prepares the dataset on first use."""
    builder = _prepare_dataset(name, tiny, options)
    examples = [
        Example(
            question=record["question"].decode(),
            steps=tuple(step.decode() for step in record["steps"]),
            answer=record["answer"].decode(),
            graph=(graph := json.loads(record["graph"])) and parse_graph(graph.values()),
            origin=f"{name}, {split} example {i}",
            extra_fields_json=record.get("others", b"").decode(),
        )
        for i, record in enumerate(builder.as_data_source(split=split), 1)
    ]
    if len(examples) != (expected_count := builder.info.splits[split].num_examples):
        raise CoconutError(
            f"{builder.data_dir} holds {len(examples)} of its {expected_count} {split} examples. "
            "Delete that directory, and it will be prepared again."
        )
    return examples


def _create_config(tiny: bool, options: DataOptions) -> VariantConfig | str:
    """Returns the builder config for `tiny` and `options`, or the name of a predefined config.

    The config's name is the directory of the prepared data, so it includes every option that can
    change the examples.
    """
    size, flags = "tiny" if tiny else "paper", options.explicit_flags
    if options.test_file:
        content = Path(options.test_file).expanduser().read_bytes()
        flags["test_file"] = hashlib.sha256(content).hexdigest()[:16]
    name = "-".join([size, *(f"{name}_{value}" for name, value in flags.items())])
    return VariantConfig(name=name, tiny=tiny, options=options) if flags else size


def _download_file(manager: tfds.download.DownloadManager, file: Download) -> Path:
    """Downloads `file`, verifies its checksum and returns its local path."""
    try:
        path = Path(manager.download(file.url))
    except (OSError, tfds.download.DownloadError) as error:
        raise CoconutError(
            f"Cannot download {file.url} ({summarize_error(error)}).\n"
            "Check the network, or pass a directory with the files as --local_files."
        ) from error
    if not file.matches_checksum(path.read_bytes()):
        for cached_path in (path, path.with_name(f"{path.name}.INFO")):
            cached_path.unlink()  # Otherwise TFDS would reuse the corrupt file from its cache.
        raise CoconutError(f"{file.url} does not match its checksum, and was discarded. Try again.")
    return path

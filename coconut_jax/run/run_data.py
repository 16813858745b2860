"""Reads the examples of a run: from its own copy, from the disk cache, or from their source."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coconut_jax.data.digest import compute_source_digest
from coconut_jax.data.example import (
    SPLITS,
    UNKNOWN_EXTRA_FIELDS,
    Example,
    Hashes,
    compute_fingerprint,
    compute_metadata_fingerprint,
    hash_questions,
)
from coconut_jax.data.table import ExampleTable
from coconut_jax.data.tasks.named import NAMED_DATASETS
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import RunFlags
from coconut_jax.run.user_code import reads_extra_fields
from coconut_jax.runtime import data_cache, hosts
from coconut_jax.runtime.console import log_message, record_messages
from coconut_jax.runtime.errors import CoconutError


class RunData(NamedTuple):
    """A run's examples, fingerprints and question hashes by split, and its source's digest.

    `metadata_fingerprint` is set only if a user's function can read the extra fields.
    """

    splits: Mapping[str, Sequence[Example]]
    fingerprints: dict[str, str]
    hashes: dict[str, Hashes]
    source_digest: str | None
    metadata_fingerprint: str | None = None

    @classmethod
    def from_splits(
        cls,
        splits: Mapping[str, Sequence[Example]],
        source_digest: str | None = None,
        fingerprints: dict[str, str] | None = None,
    ) -> "RunData":
        """Computes the hashes of `splits`, and their `fingerprints` unless those are given."""
        fingerprints = fingerprints or {
            split: compute_fingerprint(splits[split]) for split in splits
        }
        hashes = {split: hash_questions(splits[split]) for split in splits}
        return cls(splits, fingerprints, hashes, source_digest)


def read_run_data(flags: RunFlags, directory: RunDirectory | None = None) -> RunData:
    """Reads the data set or, if its source is unchanged, the copy that `directory` stores.

    So a run resumes on the same examples, even if the file readers have changed.
    """
    digest = _compute_digest(flags)
    data = (directory and _read_stored_copy(directory, digest)) or _read_dataset(flags, digest)
    if not reads_extra_fields(flags.values):
        return data
    if _lacks_extra_fields(data):  # They are taken from the source, if it is still read as it was.
        with contextlib.suppress(CoconutError):
            source_data = _read_dataset(flags, digest)
            data = source_data if source_data.fingerprints == data.fingerprints else data
    if _lacks_extra_fields(data):
        return data
    return data._replace(metadata_fingerprint=compute_metadata_fingerprint(data.splits["train"]))


def _lacks_extra_fields(data: RunData) -> bool:
    return data.splits["train"][0].extra_fields_json == UNKNOWN_EXTRA_FIELDS


def _read_stored_copy(directory: RunDirectory, digest: str | None) -> RunData | None:
    """Returns the examples in `directory`, if they are intact and their source had `digest`."""
    if digest and digest == directory.read_source_digest():
        with contextlib.suppress(CoconutError):
            splits = {split: directory.read_split(split) for split in SPLITS}
            # `read_split` has checked each split against its stored fingerprint.
            return RunData.from_splits(splits, digest, directory.read_config().fingerprints)
    return None


def _read_dataset(flags: RunFlags, digest: str | None) -> RunData:
    # Reading the source synchronizes the hosts, so none may skip it because of its own cache.
    if digest is None or hosts.is_multi_host():
        return _read_source(flags, digest)
    return _read_through_cache(flags, digest)


def _compute_digest(flags: RunFlags) -> str | None:
    toy_data = flags.provisional_settings.toy_data
    return compute_source_digest(flags.dataset, toy_data, flags.data_options)


def _read_source(flags: RunFlags, digest: str | None) -> RunData:
    source = flags.open_source()
    # The leader reads first, since the hosts may share the directory that TFDS prepares.
    hosts.run_on_leader(lambda: source.read_split("train"))
    return RunData.from_splits({split: source.read_split(split) for split in SPLITS}, digest)


def _read_through_cache(flags: RunFlags, digest: str) -> RunData:
    """Calls `_read_source`, or repeats the result and the messages of an earlier call."""
    key = "examples", str(flags.dataset), digest
    if entry := data_cache.read_entry(key):
        data, messages = entry
        for message in messages:
            log_message(message)
        return data
    with record_messages() as messages:
        data = _read_source(flags, digest)
    is_large = len(data.splits["train"]) >= data_cache.MIN_EXAMPLE_COUNT
    if is_large and digest == _compute_digest(flags):  # The file may have changed meanwhile.
        tables = {split: ExampleTable.from_examples(data.splits[split]) for split in SPLITS}
        # The messages of a named data set are about its first preparation.
        messages = [] if flags.dataset in NAMED_DATASETS else messages
        data_cache.write_entry(key, (data._replace(splits=tables), messages))
    return data

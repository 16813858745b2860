"""A digest of what a data set is read from, which changes only if the user changes the data."""

import hashlib
from pathlib import Path

from coconut_jax.data.memory import Dataset, InMemory
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.directories import list_directory
from coconut_jax.data.readers.formats import READERS
from coconut_jax.data.sources import require_dataset_exists
from coconut_jax.data.tasks.named import NAMED_DATASETS


def compute_source_digest(dataset: Dataset, toy_data: bool, options: DataOptions) -> str | None:
    """Returns a digest of the data flags, and of the name or the files' bytes of `dataset`.

    It is None for examples in memory, and for a named data set that also reads a user's files.
    """
    if isinstance(dataset, InMemory) or options.local_files or options.test_file:
        return None
    require_dataset_exists(dataset)
    digest = hashlib.sha256(repr(sorted(options.explicit_flags.items())).encode())
    if dataset in NAMED_DATASETS:
        digest.update(repr((dataset, toy_data)).encode())
        return digest.hexdigest()
    root = Path(dataset).expanduser()
    files_by_split = list_directory(root, READERS).files if root.is_dir() else {"all": [root]}
    for path in sorted(path for paths in files_by_split.values() for path in paths):
        with path.open("rb") as file:
            digest.update(bytes(path.relative_to(root)))
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()

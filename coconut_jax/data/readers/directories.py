"""Assigns the data files of a directory to splits, by their names."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from coconut_jax.data.example import SPLITS
from coconut_jax.runtime.errors import CoconutError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devset"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A shard's file name ends in its number: test-00000-of-00002, train_part3 or train/0001.
SHARD = re.compile(
    r"(?P<name>.*?)(?:part|shard|chunk)?[-_. ]?(?<![v\d])(?P<number>\d+)"
    r"(?:[-_]of[-_](?P<count>\d+))?(?:-[0-9a-f]{16})?"
)


class DirectoryListing(NamedTuple):
    files: dict[str, list[Path]]  # The data files of each split.
    ignored_files: list[Path]  # Data files whose names contain no split name.


def find_split_names(name: str) -> list[str]:
    """Returns the splits named in `name`. Only whole words match, so "latest" is not "test"."""
    words = (word.lower() for word in WORD.findall(name))
    return list(dict.fromkeys(SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS))


def list_directory(directory: Path, extensions: Collection[str]) -> DirectoryListing:
    """Lists the files with `extensions` in `directory` and its split or "data" subdirectories."""

    def list_data_files(parent: Path) -> list[Path]:
        files = (path for path in sorted(parent.iterdir()) if path.suffix.lower() in extensions)
        return [path for path in files if path.is_file() and path.name[0] not in ".~"]

    data_paths = list_data_files(directory)
    has_splits = any(find_split_names(path.stem) for path in data_paths)
    for child in sorted(directory.iterdir()):
        name = child.name.lower()
        if child.is_dir() and (name in SPLIT_WORDS or (name == "data" and not has_splits)):
            data_paths += list_data_files(child)
    listing = DirectoryListing({split: [] for split in SPLITS}, [])
    names = {path: find_split_names(str(path.relative_to(directory))) for path in data_paths}
    # A split name that every file has, as in dev_train and dev_test, names the data set.
    first_names = [splits[0] for splits in names.values() if splits]
    has_prefix = len(first_names) > 1 and len(set(first_names)) == 1
    for path, splits in names.items():
        if len(splits := splits[has_prefix:] or splits) > 1:
            raise CoconutError(f"{path} could be the {' or the '.join(splits)} split. Rename it.")
        (listing.files[splits[0]] if splits else listing.ignored_files).append(path)
    for path in sorted(directory.iterdir()):
        is_compressed = path.suffix in (".gz", ".bz2", ".xz", ".zst", ".zip")
        if is_compressed and any(not listing.files[split] for split in find_split_names(path.name)):
            raise CoconutError(f"{path} is compressed. Decompress it, or move it elsewhere.")
    return listing


def sort_shards(split: str, files: Sequence[Path]) -> list[Path]:
    """Returns the `files` of `split` in order. They must be one file, or all its shards."""
    shards = {path: match for path in files if (match := SHARD.fullmatch(path.stem.lower()))}
    shard_groups = {(path.parent, path.suffix, s["name"], s["count"]) for path, s in shards.items()}
    numbers = sorted(int(shard["number"]) for shard in shards.values())
    are_consecutive = numbers in (list(range(len(files))), list(range(1, len(files) + 1)))
    count = len(shards) == len(files) and int(shards[files[0]]["count"] or 0)
    if len(files) > 1 and (len(shard_groups) > 1 or not (are_consecutive or count)):
        raise CoconutError(
            f"{files[0].parent} has several files for the {split} split: "
            f"{', '.join(path.name for path in files)}. Keep one, or number them consecutively, "
            "from 0 or 1, as its shards."
        )
    if count and count != len(files):
        raise CoconutError(f"{files[0].parent} has {len(files)} of the {count} shards of {split}.")
    return sorted(shards, key=lambda path: int(shards[path]["number"])) or list(files)

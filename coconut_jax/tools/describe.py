"""`data`: what a data set holds, and how it was read."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coconut_jax.data.example import Hashes, count_shared_questions, hash_questions, require_split
from coconut_jax.data.memory import AnyDataset, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.directories import find_split_names
from coconut_jax.data.readers.files import read_examples, require_writable, write_examples
from coconut_jax.data.readers.formats import READERS
from coconut_jax.data.sources import is_generated, open_source
from coconut_jax.data.summary import Statistics, count_overlap, summarize_examples
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.outputs import require_new_file
from coconut_jax.runtime.public import public_api
from coconut_jax.training.presets import get_preset


class Description(Statistics):
    dataset: str
    title: str
    generated: bool
    preset: str
    split: str
    fields: dict[str, list[str]] | None  # The fields that were used, and those that were ignored.
    splits: dict[str, int]
    overlap: dict[str, int]


@public_api
def describe_data(
    dataset: AnyDataset,
    *,
    split: str | None = None,
    output: str | Path | None = None,
    preset: str = "paper",
    **options: Any,
) -> Description:
    """Describes a split of a data set with statistics and samples, or writes it to a file.

    Args:
        dataset: As for `train`.
        split: "train", "validation" or "test". By default, "train", or all of a single file.
        output: A new file for the split, in the format that its extension names.
        preset: "tiny" selects the toy version of a generated data set.
        options: The data flags.

    Example:
        print(coconut_jax.describe_data("mine.csv")["fields"])
    """
    dataset = to_dataset(dataset)
    if output:
        require_new_file(output := Path(output).expanduser())
        require_writable(output)
    toy_data = get_preset(preset).toy_data
    if split is not None:
        require_split(split)
    if preset != "paper" and not is_generated(str(dataset)):
        raise CoconutError(f"{dataset} is the same under every preset. Drop --preset.")
    source = open_source(dataset, toy_data, DataOptions.from_flags(options))
    splits = source.read_available_splits()
    if source.unsplit_examples and (
        split is None or split in find_split_names(Path(source.name).stem)
    ):
        split, examples = split or "all", source.unsplit_examples
    else:
        split = split or next(iter(splits), "train")
        examples = source.read_split(split)
    hashes = {name: hash_questions(part) for name, part in splits.items()}
    if source.unsplit_examples is examples and split != "all":  # All splits come from this file.
        hashes[split] = hash_questions(examples)
    shared = count_overlap(hashes)
    if "train" in hashes:
        shared |= _count_shared_with_files(
            source.ignored_files, "train", hashes["train"], source.options
        )
    if output:
        shared |= _count_shared_with_siblings(output, hash_questions(examples))
        write_examples(output, examples)
    return {
        "dataset": source.name,
        "title": source.title,
        "generated": is_generated(source.name),
        "preset": preset,
        "split": split,
        "fields": source.log.fields if source.log else None,
        **summarize_examples(examples),
        "splits": {name: len(part) for name, part in splits.items()},
        "overlap": shared,
    }


def _count_shared_with_files(
    files: Sequence[Path], name: str, hashes: Hashes, options: DataOptions
) -> dict[str, int]:
    """Counts each file's questions that are among `hashes`. Unreadable files are skipped."""
    counts = {}
    for path in files:
        with contextlib.suppress(CoconutError):
            file_hashes = hash_questions(read_examples(path, options))
            counts[f"{path.name}_in_{name}"] = count_shared_questions(file_hashes, hashes)
    return counts


def _count_shared_with_siblings(output: Path, hashes: Hashes) -> dict[str, int]:
    """Counts the questions that `output` shares with other splits in its directory."""
    if not output.parent.is_dir():
        return {}
    files = [path for path in sorted(output.parent.iterdir()) if path.suffix.lower() in READERS]
    if not find_split_names(output.stem):
        files = [path for path in files if find_split_names(path.stem)]
    return _count_shared_with_files(
        list(filter(Path.is_file, files)), output.name, hashes, DataOptions()
    )

"""`share`: a copy of a run that holds none of its examples."""

from typing import TypedDict

from coconut_jax.run import checkpoints
from coconut_jax.run.directory import RunDirectory
from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.public import public_api


class ShareResult(TypedDict):
    workdir: str
    output: str


@public_api
def share(workdir: storage.PathLike, output: storage.PathLike) -> ShareResult:
    """Copies a run's model, settings, metrics and scores, without any example or prediction.

    Args:
        workdir: The run directory. It is not changed.
        output: A new or empty directory for the copy, which is a run directory too.

    Example:
        coconut_jax.share("runs/first", "shared/first")
    """
    directory, target = RunDirectory(workdir), RunDirectory(output)
    if target.path.is_relative_to(directory.path):
        raise CoconutError(f"--output should be outside of the run directory {directory.path}.")
    if target.path.exists() and (not target.path.is_dir() or storage.list_names(target.path)):
        raise CoconutError(f"{target.path} exists and is not empty. Choose another --output.")
    source = directory.find_reported_version()
    config_record, results = source.read_config_record(), source.read_results()
    # Only known files are copied, so the outputs of other commands and of the user never are.
    paths = [
        *checkpoints.list_checkpoint_paths(source.checkpoints),
        source.tokenizer,
        source.trained_on,
        source.metrics,
        source.path / "curves.png",
    ]
    for path in paths:
        storage.copy_tree(path, target.path / path.relative_to(source.path))
    if results:
        # A note can quote an answer.
        scores = {name: value for name, value in results.items() if name != "example"}
        storage.write_json(target.results, scores | {"notes": [], "workdir": str(target.path)})
    target.write_config_record(config_record)  # It is last, since it makes the directory a run.
    return ShareResult(workdir=str(source.path), output=str(target.path))

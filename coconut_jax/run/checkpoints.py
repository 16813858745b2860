"""Orbax checkpoints. Each carries its stage, its thought count, and a checksum of its arrays."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from coconut_jax.model import lora
from coconut_jax.run import migrate
from coconut_jax.runtime import hosts, sharding, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.training.train_step import TrainState

KEPT_CHECKPOINT_COUNT = 2  # The checkpoint at each one's `best_step` is kept too.
PROGRESS_PATH = "progress/metadata"  # Where Orbax puts a JSON item.
QUARANTINE_DIRECTORY = "damaged"
STAGE_DIRECTORY = "stages"  # Has a checkpoint without optimizer state for each stage that ended.
FROZEN_ITEM = "frozen"  # The weights that LoRA freezes.
# The prefixes of TensorStore's errors for missing or corrupt bytes.
TENSORSTORE_CORRUPTION_PREFIXES = (
    *("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT"),
    'Error opening "zarr',
)


class CorruptCheckpointError(CoconutError):
    """A checkpoint's files are missing, malformed or changed."""


@dataclasses.dataclass
class Progress:
    """A run's progress. With the train state and the settings, it determines all that follows."""

    step: int = 0  # Updates so far.
    stage: int = 0  # The stage of the last update.
    thoughts: int = 0  # The number of thoughts at evaluation in that stage.
    stage_start: int = 0  # Updates before that stage.
    awaits_validation: bool = False  # A validation is due after this update.
    accuracy: float = 0.0  # At the last validation.
    best_step: int | None = None  # The update with the best validation in the last stage.
    best_accuracy: float = 0.0
    learned_at: int | None = None  # The update after which the last stage reached `advance_at`.
    seconds: float = 0.0
    waiting_seconds: float = 0.0  # The time in which the device waited for the host.
    compilations: int = 0
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)


@jax.jit
def _compute_checksum(tree: Any) -> jax.Array:
    """Returns the sum of all 32-bit words in `tree`, which is the same on every mesh."""
    words = (jax.lax.bitcast_convert_type(x, jnp.uint32) for x in jax.tree.leaves(tree))
    return sum((x.sum() for x in words), jnp.uint32(0))


class CheckpointWriter:
    """Saves checkpoints in the background. `close` waits for the last save.

    With `has_adapters`, the weights that LoRA freezes are stored once, beside the checkpoints.
    """

    def __init__(self, directory: epath.Path, has_adapters: bool = False) -> None:
        self._directory, self._has_adapters = directory, has_adapters
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def save(self, state: TrainState, progress: Progress) -> None:
        self._wait_and_prune()
        arrays = {name: tree for name, tree in state._asdict().items() if tree is not None}
        progress.checksums = {}
        if self._has_adapters:
            arrays["params"] = lora.select_trainable(state.params)
            progress.checksums[FROZEN_ITEM] = self._save_frozen(lora.select_frozen(state.params))
        progress.checksums |= {name: int(_compute_checksum(tree)) for name, tree in arrays.items()}
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        progress_item = ocp.args.JsonSave(dataclasses.asdict(progress))
        with self._convert_write_errors():
            path = self._directory / str(progress.step)
            self._checkpointer.save(path, args=ocp.args.Composite(progress=progress_item, **items))

    def _save_frozen(self, weights: Any) -> int:
        """Stores `weights` under their checksum, unless already stored. Returns the checksum."""
        checksum = int(_compute_checksum(weights))
        path = self._directory / f"{FROZEN_ITEM}-{checksum}"
        if not hosts.reduce_max(path.exists() and ocp.utils.is_checkpoint_finalized(path)):
            with self._convert_write_errors():
                items = ocp.args.Composite(**{FROZEN_ITEM: ocp.args.StandardSave(weights)})
                self._checkpointer.save(path, args=items, force=True)
            self._wait_for_save()
        return checksum

    def update_progress(self, progress: Progress) -> None:
        """Adds the outcome of validation to the checkpoint that was just saved."""
        self._wait_for_save()
        path = self._directory / str(progress.step) / PROGRESS_PATH
        record = dataclasses.asdict(progress)
        hosts.run_on_leader(lambda: storage.write_json(path, record))

    def keep_stage_weights(self, step: int) -> None:
        """Copies the checkpoint of update `step` to `STAGE_DIRECTORY`, except for its optimizer."""
        source = self._directory / str(step)
        target = self._directory / STAGE_DIRECTORY / str(step)

        def copy_files() -> None:
            if not (target / PROGRESS_PATH).exists():  # It is written last.
                storage.copy_tree(source / "params", target / "params", link=True)
                progress = (source / PROGRESS_PATH).read_bytes()
                storage.write_atomically(target / PROGRESS_PATH, progress)

        self._wait_for_save()
        hosts.run_on_leader(copy_files)

    def close(self) -> None:
        self._wait_and_prune()
        self._checkpointer.close()

    def abort(self) -> None:
        """After a failure, lets a pending save finish, without synchronizing with other hosts."""
        if not hosts.is_multi_host():
            with contextlib.suppress(CoconutError):
                self._wait_for_save()

    def _wait_for_save(self) -> None:
        with self._convert_write_errors():
            self._checkpointer.wait_until_finished()

    def _wait_and_prune(self) -> None:
        self._wait_for_save()
        hosts.run_on_leader(self._prune_checkpoints)

    def _prune_checkpoints(self) -> None:
        """Deletes old checkpoints, and the temporary files of interrupted saves."""
        newest = list_steps(self._directory)[:KEPT_CHECKPOINT_COUNT]
        kept: set[int | None] = set(newest)
        for step in newest:
            with contextlib.suppress(CorruptCheckpointError):
                kept.add(read_progress(self._directory, step).best_step)
        for name in storage.list_names(self._directory):
            number, temporary_suffix, _ = name.partition(".orbax-checkpoint-tmp")
            if number.isdigit() and (temporary_suffix or int(number) not in kept):
                (self._directory / name).rmtree()
        with contextlib.suppress(CorruptCheckpointError):
            self._prune_frozen_weights()

    def _prune_frozen_weights(self) -> None:
        """Deletes the frozen weights that no checkpoint uses. Adding the markers changes them."""
        steps = locate_weights(self._directory) if self._has_adapters else {}
        checksums = (read_progress(parent, step).checksums for step, parent in steps.items())
        used_names = {f"{FROZEN_ITEM}-{items.get(FROZEN_ITEM)}" for items in checksums}
        for name in storage.list_names(self._directory) if steps else ():
            if name.startswith(FROZEN_ITEM) and name not in used_names:
                (self._directory / name).rmtree()

    @contextlib.contextmanager
    def _convert_write_errors(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # TensorStore raises ValueError and plain Exception.
            raise CoconutError(
                f"Cannot save a checkpoint in {self._directory} ({_describe_cause(error)}).\n"
                "The one before it is kept. Free some space, and run the same command again."
            ) from error


def list_steps(directory: epath.Path) -> list[int]:
    """Returns the update numbers of the complete checkpoints, newest first."""
    numbers = [name for name in storage.list_names(directory) if name.isdigit()]
    return sorted(
        (int(n) for n in numbers if ocp.utils.is_checkpoint_finalized(directory / n)), reverse=True
    )


def _list_stage_steps(directory: epath.Path) -> list[int]:
    """Returns the update numbers of the complete copies in `STAGE_DIRECTORY`."""
    stages = directory / STAGE_DIRECTORY
    numbers = filter(str.isdigit, storage.list_names(stages))
    return [int(number) for number in numbers if (stages / number / PROGRESS_PATH).exists()]


def locate_weights(directory: epath.Path) -> dict[int, epath.Path]:
    """Returns the `directory` argument of `read_progress` and `read_arrays` for each update."""
    stages = dict.fromkeys(_list_stage_steps(directory), directory / STAGE_DIRECTORY)
    return stages | dict.fromkeys(list_steps(directory), directory)


def list_checkpoint_paths(directory: epath.Path) -> list[epath.Path]:
    """Returns the directories of the checkpoints, the stages' weights and LoRA's frozen weights."""
    if not (steps := list_steps(directory)):
        raise _create_no_checkpoint_error(directory)
    return [
        *(directory / str(step) for step in steps),
        *(directory / STAGE_DIRECTORY / str(step) for step in _list_stage_steps(directory)),
        *directory.glob(f"{FROZEN_ITEM}-*"),
    ]


def discard_stage_weights(directory: epath.Path, after: int) -> None:
    """Deletes incomplete copies, and those after update `after`, whose stages are trained again."""
    kept = [step for step in _list_stage_steps(directory) if step <= after]
    for name in storage.list_names(directory / STAGE_DIRECTORY):
        if name.isdigit() and int(name) not in kept:
            (directory / STAGE_DIRECTORY / name).rmtree()


def read_newest[T](directory: epath.Path, read: Callable[[Progress], T]) -> T:
    """Returns the result of `read` for the newest checkpoint that is not damaged."""
    errors = []
    for step in list_steps(directory):
        try:
            result = read(read_progress(directory, step))
        except CorruptCheckpointError as error:
            errors.append(error)
            continue
        if errors:
            log_message(f"{errors[0]}\nGoing back to the checkpoint of update {step:,}.")
        return result
    if not errors:
        raise _create_no_checkpoint_error(directory)
    raise CoconutError(f"{errors[0]}\nRestore the directory from a copy, or train in a new one.")


def quarantine_checkpoints(directory: epath.Path, after: int) -> None:
    """Replaces the content of `QUARANTINE_DIRECTORY` by the checkpoints after update `after`."""
    if later := [step for step in list_steps(directory) if step > after]:
        (directory / QUARANTINE_DIRECTORY).rmtree(missing_ok=True)
        # In a bucket, the target directory exists only once it holds a file.
        storage.write_atomically(
            directory / QUARANTINE_DIRECTORY / "README.txt",
            "These checkpoints could not be read.\n",
        )
    for step in later:
        (directory / str(step)).rename(directory / QUARANTINE_DIRECTORY / str(step))


def read_progress(directory: epath.Path, step: int) -> Progress:
    with _convert_read_errors(directory / str(step)) as path:
        record = json.loads((path / PROGRESS_PATH).read_bytes())
    names = {field.name for field in dataclasses.fields(Progress)}
    record = migrate.migrate_progress(record) if isinstance(record, dict) else {}
    if record.keys() != names or record["step"] != step:
        raise _create_corruption_error(path, "its progress record is not for this update")
    return Progress(**record)


def read_arrays(directory: epath.Path, progress: Progress, item: str, shapes: Any) -> Any:
    """Reads `item`, "params" or "optimizer", onto the current mesh. It must have `shapes`."""
    path, checksums = directory / str(progress.step), progress.checksums
    if item != "params" or FROZEN_ITEM not in checksums:
        return _read_item(path, item, shapes, checksums)
    root = directory.parent if directory.name == STAGE_DIRECTORY else directory
    frozen_path = root / f"{FROZEN_ITEM}-{checksums[FROZEN_ITEM]}"
    frozen = _read_item(frozen_path, FROZEN_ITEM, lora.select_frozen(shapes), checksums)
    return lora.merge_params(
        frozen, _read_item(path, item, lora.select_trainable(shapes), checksums)
    )


def _read_item(path: epath.Path, item: str, shapes: Any, checksums: dict[str, int]) -> Any:
    target = jax.tree.map(
        lambda x, placement: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement),
        shapes,
        sharding.make_shardings(shapes),
    )
    handler = ocp.StandardCheckpointHandler()
    with _convert_read_errors(path):
        if _list_sorted_shapes(handler.metadata(path / item).tree) != _list_sorted_shapes(target):
            raise _create_corruption_error(path, f"its {item} have different shapes")
        tree = handler.restore(path / item, args=ocp.args.StandardRestore(target, strict=True))
    if int(_compute_checksum(tree)) != checksums.get(item):
        raise _create_corruption_error(path, f"its {item} do not match their checksum")
    return tree


def _list_sorted_shapes(tree: Any) -> list[tuple[int, ...]]:
    return sorted(tuple(array.shape) for array in jax.tree.leaves(tree))


@contextlib.contextmanager
def _convert_read_errors(path: epath.Path) -> Iterator[epath.Path]:
    """Converts read errors. Only a missing or malformed file counts as corruption."""
    try:
        yield path
    except (CoconutError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        if _indicates_corruption(error):
            raise _create_corruption_error(path, summarize_error(error)) from error
        raise CoconutError(
            f"Cannot read the checkpoint {path} "
            f"({type(error).__name__}: {_describe_cause(error)}).\n"
            "No corruption was detected, and it is unchanged. Remove the cause, and try again."
        ) from error


def _indicates_corruption(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError):
        return True
    if isinstance(error, ValueError) and str(error).startswith(TENSORSTORE_CORRUPTION_PREFIXES):
        return True
    # Orbax wraps some errors in its own.
    return error.__cause__ is not None and _indicates_corruption(error.__cause__)


def _create_no_checkpoint_error(directory: epath.Path) -> CoconutError:
    return CoconutError(f"{directory.parent} has no checkpoint yet. Train it first.")


def _create_corruption_error(path: epath.Path, symptom: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"The checkpoint {path} is damaged, or does not match the run's config.json ({symptom})."
    )


def _describe_cause(error: BaseException) -> str:
    """Returns the operating system's message within a TensorStore error, or else a summary."""
    text = f"{error} {error.__cause__}"
    known = "No space left on device", "Disk quota exceeded", "File too large", "Permission denied"
    return next((message for message in known if message in text), summarize_error(error))

"""The files of a run directory. With several hosts, only the first one writes them."""

import contextlib
import dataclasses
import importlib.metadata
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from etils import epath

from coconut_jax.data.example import Example, compute_fingerprint
from coconut_jax.run import migrate, splits
from coconut_jax.run.config import Config
from coconut_jax.run.results import Results
from coconut_jax.run.trained_on import TrainingHashes
from coconut_jax.run.user_code import reads_extra_fields
from coconut_jax.runtime import hosts, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.tokens.tokenizer import Tokenizer

LIBRARIES = ("coconut-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")
HELD_OUT_SPLITS = ("validation", "test")
PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
REPAIR_HINT = "Run the train command again to repair it."


class RunDirectory:
    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.resolve_path(path)
        self.config = self.path / "config.json"
        self.backup_config = self.path / ".config.json"  # Read if config.json is damaged.
        self.results = self.path / "results.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.checkpoints / "tokenizer"
        self.data = self.path / "data"
        self.trained_on = self.data / "trained_on.npz"
        self.earlier = self.path / "earlier"  # A copy of the run from before each extension.

    def exists(self) -> bool:
        return self.config.exists() or self.backup_config.exists()

    @contextlib.contextmanager
    def lock(self, is_new: bool = False) -> Iterator[None]:
        """Locks the directory for training. It must be absent, empty or, unless `is_new`, a run."""

        def acquire_lock() -> None:
            others = [name for name in storage.list_names(self.path) if not name.startswith(".")]
            if others and not self.exists():
                raise CoconutError(
                    f"{self.path} holds other files, and no run. Choose a new --workdir."
                )
            exit_stack.enter_context(storage.lock_directory(self.path))

        with contextlib.ExitStack() as exit_stack:
            hosts.run_on_leader(acquire_lock)
            if is_new and self.exists():
                raise CoconutError(f"Another process has just started a run in {self.path}.")
            yield

    def _keep_earlier_version(self, epochs: int) -> None:
        """Copies the run, which has this number of `epochs`, into a directory under `earlier`."""
        target, configs = self.earlier / f"epochs-{epochs}", (self.backup_config, self.config)

        def copy_files() -> None:
            target.rmtree(missing_ok=True)  # An interrupted copy may have left some files.
            parts = self.checkpoints, self.data, self.path / "predictions", self.tensorboard
            outputs = *self.path.glob("curves.*"), *self.path.glob("*.jsonl"), self.results
            # The configs are copied last, since `exists` treats a directory with one as a run.
            for path in (*parts, *outputs, *configs):
                storage.copy_tree(path, target / path.name, link=True)

        if not hosts.reduce_max(RunDirectory(target).config.exists()):
            hosts.run_on_leader(copy_files)
        log_message(f"The run with --epochs={epochs} is kept. That command still gives its result.")

    def list_earlier_versions(self) -> dict[int, "RunDirectory"]:
        """Returns the earlier versions by their number of epochs, in descending order."""
        names = [
            name for name in storage.list_names(self.earlier) if re.fullmatch(r"epochs-\d+", name)
        ]
        versions = {
            int(name.partition("-")[2]): RunDirectory(self.earlier / name) for name in names
        }
        return {n: versions[n] for n in sorted(versions, reverse=True) if versions[n].exists()}

    def select_version(self, epochs: int) -> "RunDirectory":
        """Returns this run or, if it exceeds `epochs`, its longest version that does not."""
        is_longer = self.read_config().settings.epochs > epochs
        for version_epochs, version in self.list_earlier_versions().items() if is_longer else ():
            if version_epochs <= epochs:
                log_message(
                    f"The run was extended later. Using its earlier version, {version.path}."
                )
                return version.select_version(epochs)
        return self

    def find_reported_version(self) -> "RunDirectory":
        """Returns this run or, if its extension is unfinished, its last finished version."""
        versions = [self, *self.list_earlier_versions().values()]
        finished = next(filter(RunDirectory.is_finished, versions), self) if versions[1:] else self
        if finished is not self:
            log_message(f"The run has not finished its added epochs. Using {finished.path}.")
        return finished

    def is_finished(self) -> bool:
        results = self.read_results()
        return bool(results and self.read_config().is_finished(results))

    def write_config(self, config: Config) -> None:
        versions = {
            distribution.name: distribution.version
            for name in LIBRARIES
            for distribution in importlib.metadata.distributions(name=name)
        }
        self.write_config_record(
            {"format": migrate.FORMAT, **config.to_record(), "versions": versions}
        )

    def write_config_record(self, record: Mapping[str, Any]) -> None:
        def write_files() -> None:
            storage.write_json(self.config, record)
            storage.write_json(self.backup_config, record)

        hosts.run_on_leader(write_files)
        with hosts.synchronize_errors():
            if not self.config.exists():
                raise CoconutError(f"All hosts must share {self.path}. Use NFS, or gs://.")

    def update_config(self, config: Config) -> None:
        """Stores the added epochs of `config`, or else its code digests if they have changed."""
        stored, digests = self.read_config(), config.code_digests
        if stored.settings.epochs < config.settings.epochs:
            self._keep_earlier_version(stored.settings.epochs)
            self.write_config(config)
        elif hosts.reduce_max(any(digests[x] != stored.code_digests.get(x) for x in digests)):
            hosts.run_on_leader(lambda: self.results.unlink(missing_ok=True))  # Of other code.
            self.write_config(
                dataclasses.replace(stored, code_digests=stored.code_digests | digests)
            )

    def write_data(
        self,
        tokenizer: Tokenizer,
        examples: Mapping[str, Sequence[Example]],
        trained_on: TrainingHashes,
        source_digest: str | None = None,
    ) -> None:
        """Writes the tokenizer, the `examples` of each split, and the hashes `trained_on`."""

        def write_files() -> None:
            with tempfile.TemporaryDirectory() as temporary_directory:
                tokenizer.save(Path(temporary_directory))
                storage.copy_files(temporary_directory, self.tokenizer)
            for split in examples.keys() & HELD_OUT_SPLITS:
                content = splits.encode_held_out_split(examples[split])
                storage.write_atomically(self.get_split_path(split), content)
            if "train" in examples:
                # Unused fields may be private, so they are stored only if user code can read them.
                has_extra_fields = reads_extra_fields(self.read_config().settings.to_dict())
                table = splits.encode_training_split(
                    examples["train"], source_digest, has_extra_fields
                )
                storage.write_atomically(self.get_split_path("train"), table)
            storage.write_atomically(self.trained_on, trained_on.to_bytes())

        hosts.run_on_leader(write_files)

    def has_readable_data(self) -> bool:
        """Returns whether the files of `write_data` can be read."""
        try:
            self.read_tokenizer()
            for split in HELD_OUT_SPLITS:
                self.read_split(split)
        except CoconutError:
            return False
        return self.read_trained_on() is not None and self.read_source_digest() is not None

    def get_split_path(self, split: str) -> epath.Path:
        return self.data / ("train.parquet" if split == "train" else f"{split}.json")

    def read_source_digest(self) -> str | None:
        """Returns the digest of the stored examples' source, or None if they are unreadable."""
        try:
            return splits.decode_source_digest(self.get_split_path("train").read_bytes())
        except (OSError, *PARSE_ERRORS):
            return None

    def read_config(self) -> Config:
        return self._parse_config(self.read_config_record())

    def read_config_record(self) -> dict[str, Any]:
        """Returns the content of config.json or, if that is not a valid config, of its backup."""
        if not self.exists():
            raise CoconutError(f"{self.path} is not a run directory: it has no config.json.")
        errors = []
        for path in (self.config, self.backup_config):
            try:
                self._parse_config(record := json.loads(path.read_bytes()))
                return dict(record)
            except (FileNotFoundError, *PARSE_ERRORS) as error:
                errors.append(summarize_error(error))
        raise CoconutError(f"{self.config} is damaged, or is not a run's ({errors[0]}).")

    def _parse_config(self, record: dict[str, Any]) -> Config:
        if "model_type" in record:
            raise CoconutError(
                f"{self.path} is a Hugging Face model, and not a run. Make a run of it with "
                f"import --input={self.path} --workdir=NEW."
            )
        return Config.from_record(migrate.migrate_config(record, self.path))

    def read_results(self) -> Results | None:
        """Returns the content of results.json, or None if it is missing or damaged."""
        try:
            results = migrate.migrate_results(json.loads(self.results.read_bytes()))
            _ = results["complete"], results["steps"], results["checkpoint"]["step"]
        except FileNotFoundError:
            return None
        except PARSE_ERRORS as error:
            log_message(f"{self.results} is damaged ({summarize_error(error)}). train rewrites it.")
            return None
        return cast(Results, results)

    def read_split(self, split: str) -> list[Example]:
        """Returns the examples of `split` exactly as the run first read them."""
        path = self.get_split_path(split)
        decode = splits.decode_training_split if split == "train" else splits.decode_held_out_split
        try:
            examples = decode(path.read_bytes(), path)
        except FileNotFoundError as error:
            raise CoconutError(
                f"{self.path} holds no {split} examples. Pass --dataset, or run the train command "
                "again to restore them."
            ) from error
        except (OSError, *PARSE_ERRORS) as error:
            raise CoconutError(
                f"{path} is damaged ({summarize_error(error)}). {REPAIR_HINT}"
            ) from error
        if compute_fingerprint(examples) != self.read_config().fingerprints[split]:
            raise CoconutError(f"{path} is not the run's {split} split. {REPAIR_HINT}")
        return examples

    def read_trained_on(self) -> TrainingHashes | None:
        exists = self.trained_on.exists()
        return TrainingHashes.from_bytes(self.trained_on.read_bytes()) if exists else None

    def read_tokenizer(self) -> Tokenizer:
        with storage.open_local_copy(self.tokenizer) as directory:
            try:
                tokenizer = Tokenizer.load_saved(directory)
            except CoconutError as error:
                raise CoconutError(f"{summarize_error(error)}\n{REPAIR_HINT}") from error
        if len(tokenizer) > self.read_config().architecture.vocabulary:
            raise CoconutError(f"{self.tokenizer} does not match the run's checkpoints.")
        return tokenizer

    def write_predictions(self, name: str, predictions: Iterable[Mapping[str, Any]]) -> epath.Path:
        path = self.path / "predictions" / f"{name}.jsonl"
        hosts.run_on_leader(lambda: storage.write_atomically(path, format_json_lines(predictions)))
        return path


def format_json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)

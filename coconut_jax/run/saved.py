"""Opens a run's weights: by default its last stage's best or, if it is unfinished, its latest."""

import contextlib
import dataclasses
import functools

from etils import epath

from coconut_jax.model.transformer import Params
from coconut_jax.run import checkpoints
from coconut_jax.run.checkpoints import CorruptCheckpointError, Progress
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.migrate import migrate_stage
from coconut_jax.run.user_code import get_method_digest, require_same_code
from coconut_jax.runtime import storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.thinker import Thinker, compute_param_shapes


@dataclasses.dataclass(frozen=True)
class SavedRun:
    directory: RunDirectory
    config: Config
    complete: bool
    checkpoint: Progress
    params: Params

    @classmethod
    def open(cls, workdir: storage.PathLike) -> "SavedRun":
        """Reads the parameters onto the current mesh. A damaged checkpoint is skipped."""
        directory = RunDirectory(workdir)
        config = _read_checked_config(directory)
        read_checkpoint = functools.partial(cls._read, directory, config, directory.checkpoints)

        def read_best(latest: Progress) -> "SavedRun":
            complete = _is_complete(config, latest)
            if complete and latest.best_step is not None and latest.best_step != latest.step:
                try:
                    return read_checkpoint(latest.best_step, complete)
                except CorruptCheckpointError as error:
                    log_message(
                        f"{error}\nIt was the best. Using the last one, of update {latest.step:,}."
                    )
            return read_checkpoint(latest.step, complete)

        # The results of a finished run name its best checkpoint, even if the last one is damaged.
        results = directory.read_results()
        if results and config.is_finished(results):
            with contextlib.suppress(CorruptCheckpointError):
                return read_checkpoint(results["checkpoint"]["step"], complete=True)
        return checkpoints.read_newest(directory.checkpoints, read_best)

    @classmethod
    def open_reported(cls, workdir: storage.PathLike) -> "SavedRun":
        """Like `open`, but uses the earlier version of a run whose extension is unfinished."""
        run = cls.open(RunDirectory(workdir).find_reported_version().path)
        if not run.complete:
            log_message(
                f"This run is not complete. Using its latest checkpoint: update "
                f"{run.checkpoint.step} of {run.config.curriculum.total_updates}, "
                f"in stage {run.checkpoint.stage}."
            )
        return run

    @classmethod
    def open_step(cls, workdir: storage.PathLike, step: int) -> "SavedRun":
        """Reads the parameters after update `step`, from the run or one of its earlier versions."""
        run, valid_steps = RunDirectory(workdir), set[int]()
        for directory in (run, *run.list_earlier_versions().values()):
            parents = checkpoints.locate_weights(directory.checkpoints)
            if step in parents:
                config = _read_checked_config(directory)
                is_complete = functools.partial(_is_complete, config)
                complete = checkpoints.read_newest(directory.checkpoints, is_complete)
                return cls._read(directory, config, parents[step], step, complete)
            valid_steps.update(parents)
        choices = ", ".join(map(str, sorted(valid_steps)))
        hint = f"Choose --step from: {choices}." if choices else "Train it first."
        raise CoconutError(f"{run.path} has no weights of update {step}. {hint}")

    @classmethod
    def _read(
        cls, directory: RunDirectory, config: Config, parent: epath.Path, step: int, complete: bool
    ) -> "SavedRun":
        """Reads the checkpoint of update `step` in the directory `parent`."""
        shapes = compute_param_shapes(config.curriculum.stages[0].thinker, config.architecture)
        progress = checkpoints.read_progress(parent, step)
        progress.stage = migrate_stage(progress.stage, config.curriculum.last_stage)
        params = checkpoints.read_arrays(parent, progress, "params", shapes)
        return cls(directory, config, complete, progress, params)

    @property
    def thinker(self) -> Thinker:
        return self.config.curriculum.stages[self.checkpoint.stage].thinker


def _read_checked_config(directory: RunDirectory) -> Config:
    """Returns the run's config, unless the code of its method has changed."""
    config = directory.read_config()
    require_same_code(config.code_digests, get_method_digest(config.settings), directory.path)
    return config


def _is_complete(config: Config, latest: Progress) -> bool:
    last_update = config.curriculum.get_last_update(latest.learned_at)
    return latest.step == last_update and not latest.awaits_validation

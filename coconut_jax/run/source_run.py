"""What a method that continues a run inherits from the run that `--init_from` names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from coconut_jax.data.memory import IN_MEMORY_NAME, AnyDataset
from coconut_jax.methods.settings import SourceRun
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.model import load
from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.training.presets import PRESETS


class InheritedArguments(NamedTuple):
    """Arguments of `train`, with the earlier run's values where the user gave none."""

    dataset: AnyDataset | None
    preset: str
    flags: dict[str, Any]
    source_run: SourceRun


def inherit_arguments(
    dataset: AnyDataset | None,
    preset: str | None,
    flags: Mapping[str, Any],
    workdir: storage.PathLike | None,
) -> InheritedArguments:
    """Completes the arguments from the run in `workdir` if it exists, or else from `init_from`."""
    if not flags.get("init_from"):
        raise CoconutError(f"{flags['method']} continues a trained run. Pass it as --init_from.")
    directory = RunDirectory(workdir or flags["init_from"])
    if not (directory.exists() and directory.read_config().settings.source_run):
        directory = RunDirectory(flags["init_from"])
    config = directory.read_config()
    settings, source = config.settings, config.settings.source_run
    if source is None:
        stage = load(str(directory.path)).checkpoint.stage
        first_settings = settings.update({"epochs": config.first_epochs or settings.epochs})
        source = SourceRun(first_settings, stage, config.longest_proof, config.longest_reasoning)
    explicit: dict[str, Any] = {}
    if dataset is None and config.dataset not in ("", IN_MEMORY_NAME):
        dataset, explicit = config.dataset, config.data_options.explicit_flags
    explicit |= {name: x for name, x in flags.items() if x is not None or name not in explicit}
    preset = preset or (settings.preset if settings.preset in PRESETS else "paper")
    return InheritedArguments(dataset, preset, explicit, source)

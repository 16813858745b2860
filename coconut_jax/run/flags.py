"""Validates the flags of a training run, and resolves them into settings."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coconut_jax.data.example import Example
from coconut_jax.data.memory import IN_MEMORY_NAME, AnyDataset, Dataset, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.sources import Source, open_source
from coconut_jax.data.table import count_steps
from coconut_jax.data.tasks.named import get_resampler
from coconut_jax.methods.catalog import BUILT_IN_METHODS, find_method
from coconut_jax.methods.settings import RECIPES, Settings, SourceRun
from coconut_jax.model import factory
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.inheritance import choose_method_and_preset, inherit_flags, read_source_run
from coconut_jax.runtime import devices, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.training.curriculum import needs_steps
from coconut_jax.training.presets import (
    PAPER,
    RECIPE_BY_DATASET,
    drop_foreign_options,
    get_preset,
    infer_recipe,
    resolve_settings,
    select_explicit_flags,
    select_used_flags,
)

# A command that resumes a run must agree with it on these, even if no flag names them.
IDENTIFYING_SETTINGS = ("seed", "model", "init_from")
PRESET_DESCRIPTIONS = {
    "tiny": "It trains a small model from scratch, and its accuracy is not the paper's. "
    "For pretrained GPT-2, pass --preset=paper (to make: PRESET=paper).",
    "small": "It trains a small model from scratch, on full-size data. Its recipe is for "
    "coconut on prosqa_mixed, and its accuracy is not the paper's.",
    "paper": "It fine-tunes a pretrained model, by default GPT-2. "
    "For a first look that suits a laptop, pass --preset=tiny (to make: PRESET=tiny).",
}


@dataclasses.dataclass(frozen=True)
class RunFlags:
    """The flags of `train`, `inspect` or `estimate`, validated before any slow work.

    Attributes:
        values: The settings and options that the user has set, or that `init_from` implies.
        stored: The config of the run that is resumed.
        source_run: For a method that continues a run, that run.
    """

    dataset: Dataset
    preset: str
    data_options: DataOptions
    values: Mapping[str, Any]
    stored: Config | None
    source_run: SourceRun | None

    @classmethod
    def create(
        cls,
        dataset: AnyDataset,
        preset: str,
        flags: Mapping[str, Any],
        stored: Config | None = None,
        source_run: SourceRun | None = None,
    ) -> "RunFlags":
        """Validates `flags`, and adds those that `init_from` implies.

        To resume a `stored` run, other methods' options are ignored.
        """
        dataset, (data_options, values) = to_dataset(dataset), DataOptions.split_flags(flags)
        values = select_explicit_flags(drop_foreign_options(values) if stored else values)
        values = inherit_flags(values, preset, str(dataset), stored)
        run_flags = cls(dataset, preset, data_options, values, stored, source_run)
        run_flags._require_applicable()
        return run_flags

    @functools.cached_property
    def provisional_settings(self) -> Settings:
        """The settings before they are fitted to the data."""
        return resolve_settings(self.preset, str(self.dataset), **self.values)

    def open_source(self) -> Source:
        return open_source(self.dataset, self.provisional_settings.toy_data, self.data_options)

    def resolve(self, training: Sequence[Example]) -> Settings:
        """Returns the settings for the `training` examples.

        A `stored` run keeps each setting that no flag has set, either now or when it began. So it
        resumes with its own recipe, even if the defaults have changed.
        """
        values, dataset = dict(self.values), str(self.dataset)
        stored, source_run = self.stored, self.source_run
        choose_defaults = find_method(self.provisional_settings.method).choose_source_defaults
        if source_run and choose_defaults and not stored:
            values = {**choose_defaults(source_run, self.preset), **values}
        values["dtype"] = self._choose_dtype()
        if get_preset(self.preset) is PAPER:
            values["recipe"] = self._choose_recipe(training)
        steps = count_steps(training)
        settings = resolve_settings(self.preset, dataset, steps, **values)
        used_values = select_used_flags(self.preset, dataset, values)
        if stored is None:
            self._require_effect(
                settings, resolve_settings(self.preset, dataset, steps, **used_values)
            )
            return dataclasses.replace(settings, source_run=source_run)
        if (settings.method, settings.preset) != (stored.settings.method, stored.settings.preset):
            return settings
        names = {*used_values, *stored.explicit_settings, *IDENTIFYING_SETTINGS}
        requested = {name: value for name, value in settings.to_dict().items() if name in names}
        if "epochs" not in values:  # Only the flag extends a run.
            requested["epochs"] = stored.first_epochs or stored.settings.epochs
        return stored.settings.update(requested)

    def list_explicit_settings(self) -> tuple[str, ...]:
        """Returns the names of the settings and options that these flags set with an effect."""
        return tuple(sorted(select_used_flags(self.preset, str(self.dataset), self.values)))

    def _require_applicable(self) -> None:
        """Refuses the flags that do not apply to the preset, the model or the data."""
        settings, values = self.provisional_settings, self.values
        if "recipe" in values and get_preset(self.preset) is not PAPER:
            raise CoconutError(f"The preset {self.preset} has one recipe. Drop --recipe.")
        scratch_only = [
            name for name in ("width", "layers", "convolution_width") if values.get(name)
        ]
        scratch_only += ["norotary"] if values.get("rotary") is False else []
        if settings.model and scratch_only:
            raise CoconutError(
                f"--{scratch_only[0]} would have no effect on a pretrained model. Drop it."
            )
        for name in ("mean_markers", "system_prompt"):
            if values.get(name) and not settings.model:
                raise CoconutError(f"--{name} would have no effect on a new model. Drop it.")
        if settings.lora_rank and not (settings.model or settings.init_from):
            raise CoconutError("--lora_rank would freeze an untrained model. Drop it.")
        for name in ("lora_alpha", "lora_dropout", "lora_embeddings"):
            default = getattr(Settings, name)
            if values.get(name, default) != default and not settings.lora_rank:
                raise CoconutError(f"--{name} would have no effect without --lora_rank. Drop it.")
        if values.get("easy_epochs") and not get_resampler(str(self.dataset)):
            raise CoconutError(
                "--easy_epochs would have no effect except on prosqa_mixed. Drop it."
            )

    def _require_effect(self, settings: Settings, without_unused: Settings) -> None:
        """Refuses a flag that changes a setting that the method does not use."""
        for name, value in settings.to_dict().items():
            if name in self.values and value not in (None, without_unused.to_dict()[name]):
                raise CoconutError(
                    f"--{name} would have no effect on this {settings.method} run. Drop it."
                )

    def _choose_dtype(self) -> str:
        """Returns the dtype of matmuls.

        A model trained from scratch gets float32, since its bfloat16 gradients are too inexact.
        """
        if dtype := self.values.get("dtype"):
            return str(dtype)
        if self.stored:
            return self.stored.settings.dtype
        return factory.choose_dtype() if self.provisional_settings.model else "float32"

    def _choose_recipe(self, training: Sequence[Example]) -> str:
        if "recipe" in self.values:
            recipe, reason = self.values["recipe"], "as requested"
        elif self.stored:
            recipe, reason = self.stored.settings.recipe, "as stored in the run"
        elif str(self.dataset) in RECIPE_BY_DATASET:
            recipe, reason = RECIPE_BY_DATASET[str(self.dataset)], f"which is for {self.dataset}"
        else:
            recipe, reason = infer_recipe(training)
        log_message(f"Recipe {recipe}, {reason}. --recipe chooses from {', '.join(RECIPES)}.")
        return str(recipe)


def resolve_arguments(
    dataset: AnyDataset | None,
    preset: str | None,
    flags: Mapping[str, Any],
    workdir: storage.PathLike | None,
) -> tuple[RunFlags, RunDirectory]:
    """Completes the arguments of `train` from `init_from`, the stored run and the defaults."""
    method, chosen_preset = choose_method_and_preset(flags, preset, workdir)
    flags, source_run = {**flags, "method": method}, None
    if find_method(method).continues_run:
        source_run, config = read_source_run(flags, workdir)
        if dataset is None and config and config.dataset not in ("", IN_MEMORY_NAME):
            dataset, data_flags = config.dataset, config.data_options.explicit_flags
            flags |= {name: x for name, x in data_flags.items() if flags.get(name) is None}
    if dataset is None:
        raise CoconutError("train needs --dataset. See train --help.")
    dataset, preset_name = to_dataset(dataset), chosen_preset or choose_default_preset()
    identity = Settings(method, preset_name, flags.get("seed") or 0)
    directory = RunDirectory(workdir or Path("runs", make_run_name(dataset, identity)))
    stored = directory.read_config() if directory.exists() else None
    run_flags = RunFlags.create(dataset, preset_name, flags, stored, source_run)
    reason = "as requested" if preset else "as in --init_from"
    if not chosen_preset:
        reason = f"the default on a {devices.get_machine().platform.upper()}"
    log_message(f"Preset {preset_name}, {reason}. {PRESET_DESCRIPTIONS[preset_name]}")
    return run_flags, directory


def choose_default_preset() -> str:
    return "tiny" if devices.get_machine().platform == "cpu" else "paper"


def make_run_name(dataset: Dataset, settings: Settings) -> str:
    dataset_name = Path(str(dataset)).resolve().stem
    return f"{dataset_name}-{settings.method}-{settings.preset}-seed{settings.seed}"


def require_steps(settings: Settings, training: Sequence[Example]) -> None:
    """Refuses a method that learns from reasoning steps, if no `training` example has any."""
    if settings.source_run:
        return
    if not any(example.steps for example in training) and needs_steps(settings):
        others = [name for name in BUILT_IN_METHODS if not needs_steps(Settings(method=name))]
        raise CoconutError(
            f"{settings.method} learns from reasoning steps, and the training data have none.\n"
            f"Name their field with --steps_column, or use {', '.join(others)}, which need none."
        )

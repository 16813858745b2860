"""Resolves a run's settings from the preset, then the recipes, and then the flags."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from coconut_jax.data.example import Example
from coconut_jax.data.readers.texts import EQUATION
from coconut_jax.methods.catalog import Method, find_method, get_all_option_types
from coconut_jax.methods.settings import CURRICULUM_SETTINGS, MAX_STAGE, NULLABLE_SETTINGS, Settings
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import check_type, is_nullable

PAPER = Settings(balance_batches=True)
TINY = Settings(
    preset="tiny",
    toy_data=True,
    model=None,
    convolution_width=4,
    epochs=20,
    epochs_per_stage=4,
    min_epoch_size=6_000,
    advance_at=0.9,
    closing_epochs=0.67,
    validations_per_epoch=4,
    max_stage=3,
    # A step has at least two tokens, a word and a newline, and the model first learns to imitate
    # one token with each thought. With one thought per step, stage 2 stays at chance.
    thoughts_per_step=2,
    stage_mixing=0.6,
    batch_size=32,
    optimizer="muon",
    learning_rate=3e-3,
    adamw_rate_ratio=1.0,
    clip_norm=1.0,
    warmup=50,
    cooldown=0.3,
    reset_optimizer="never",
    max_new_tokens=32,
)
SMALL = dataclasses.replace(
    TINY,
    preset="small",
    toy_data=False,
    all_stages=True,
    answer_warmup=5000,
    epochs=24,
    epochs_per_stage=1,
    easy_epochs=15,
    advance_at=None,
    closing_epochs=None,
    validations_per_epoch=1,
    max_stage=7,
    thoughts_per_step=1,
    learning_rate=6e-3,
    cooldown=0.5,
)
PRESETS = {"paper": PAPER, "small": SMALL, "tiny": TINY}
# The default (width, layers) of a model trained from scratch. They are not in the presets, where
# None lets --init_from decide. With two layers, `tiny` does not learn running sums. With two heads,
# some seeds of `small` need much longer to learn a second hop.
SCRATCH_SIZES = {"small": (96, 2), "tiny": (64, 3)}

STAGE_BUDGET = 60_000  # Examples that `tiny` may see in a stage. The last stage gets twice that.
# The examples between two validations of `tiny`, and after its last stage has reached `advance_at`.
VALIDATION_INTERVAL, CLOSING_BUDGET = 4_500, 12_000
MAX_VALIDATIONS_PER_EPOCH = 10  # A large data set usually has a large validation split.

# What `tiny` changes for a data set. On toy graphs, stage 0 is the longest stage, and ends sooner
# without thoughts. On running sums, the later stages would then fail.
TINY_RECIPES: dict[str, dict[str, Any]] = {
    "prosqa": {"mix_first_stage": False, "balance_batches": True},
    # Without positions, a model that loops can follow longer chains than any in training.
    "chains": {"rotary": False},
}
# What the `paper` preset changes for a task. A method's file can change more.
TASK_RECIPES: dict[str, dict[str, Any]] = {
    "prosqa": {},
    "gsm8k": {
        "cot_epochs": 6,
        "epochs_per_stage": 3,
        "max_stage": 3,
        "epochs": 28,
        "thoughts_per_step": 2,
        "max_new_tokens": 64,
    },
    "multiplication": {"cot_epochs": 1, "learning_rate": 5e-5, "batch_size": 32},
}
RECIPE_BY_DATASET = {"gsm8k": "gsm8k", "gsm8k_aug": "gsm8k", "multiplication": "multiplication"}
# This fraction of the proofs get a stage for each step. One more stage handles the longer ones.
STEP_COUNT_QUANTILE = 0.99

MULTIPLICATION = re.compile(r"\d[\d ]*\* ?\d[\d ]*")


def get_preset(name: str) -> Settings:
    return look_up("preset", name, PRESETS)


def infer_recipe(training: Sequence[Example]) -> tuple[str, str]:
    """Returns the recipe that suits the `training` examples, and the reason for the log."""
    sample = training[:: max(1, len(training) // 1000)]

    def is_typical(predicate: Callable[[Example], object]) -> bool:
        return sum(map(bool, map(predicate, sample))) >= 0.8 * len(sample)

    if is_typical(lambda example: any(EQUATION.search(step) for step in example.steps)):
        return "gsm8k", "since the steps hold <<equations>>"
    if is_typical(lambda example: MULTIPLICATION.fullmatch(example.question)):
        return "multiplication", "since the questions are multiplications"
    return "prosqa", "which is for all data that look like neither GSM8k nor multiplication"


def resolve_settings(
    preset: str, dataset: str = "", steps: Sequence[int] = (), **flags: Any
) -> Settings:
    """Returns a run's settings, with all of its method's options.

    Args:
        preset: One of `PRESETS`.
        dataset: The data set's name, which selects the recipe unless `flags` do.
        steps: The step count of each training example. Stages and epochs are fitted to them.
        flags: Settings and options by name. None keeps the default, unless None is a valid value.
    """
    base, overrides = get_preset(preset), _collect_overrides(preset, dataset, flags)
    if base is TINY and len(steps):
        base = _fit_to_budget(base, base.update(overrides), len(steps))
    settings = base.update(overrides)
    options = find_method(settings.method).create_options(settings.options)
    settings = settings.update(dataclasses.asdict(options))
    if len(steps) and "max_stage" not in overrides:
        step_count = int(np.quantile(steps, STEP_COUNT_QUANTILE, method="inverted_cdf"))
        # A small model often spends its first thought on finding where the proof starts.
        step_count += base is SMALL
        settings = dataclasses.replace(settings, max_stage=min(max(1, step_count), MAX_STAGE))
    if "epochs" not in overrides:  # The last stages keep the epochs that they have in the preset.
        final_epochs = base.epochs - base.max_stage * base.epochs_per_stage
        first_epochs = settings.cot_epochs or settings.epochs_per_stage
        epochs = first_epochs + (settings.max_stage - 1) * settings.epochs_per_stage + final_epochs
        return dataclasses.replace(settings, epochs=max(epochs, final_epochs))
    if base is PAPER:
        return settings
    fitted = _fit_to_epochs(base, settings)
    return settings.update({name: fitted[name] for name in fitted.keys() - overrides.keys()})


def select_explicit_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `flags` without those whose value None asks for the default.

    Raises:
        CoconutError: If a flag is neither a setting nor an option of the method that `flags` name.
    """
    method = _find_selected_method(flags)
    option_types, explicit = method.option_types, {}
    for name, value in flags.items():
        if name not in Settings.get_names() and name not in option_types:
            look_up("setting", name, Settings.get_types() | get_all_option_types())
            if value is not None:
                raise CoconutError(f"--{name} is not an option of {method.name}. Drop it.")
        if (
            value is not None
            or name in NULLABLE_SETTINGS
            or is_nullable(option_types.get(name, int))
        ):
            explicit[name] = value
    return explicit


def drop_foreign_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `flags` without the options that only methods other than theirs have."""
    own_names = {*Settings.get_names(), *_find_selected_method(flags).option_types}
    foreign_names = get_all_option_types().keys() - own_names if flags.keys() - own_names else ()
    return {name: value for name, value in flags.items() if name not in foreign_names}


def select_used_flags(preset: str, dataset: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `flags` without other methods' options, and settings that would have no effect.

    Names that are neither settings nor options, such as `max_steps`, are kept.
    """
    method, flags = _find_selected_method(flags), drop_foreign_options(flags)
    own_names = {*Settings.get_names(), *method.option_types} - {"preset"}
    own_flags = {name: value for name, value in flags.items() if name in own_names}
    settings = resolve_settings(preset, dataset, **own_flags)
    used = set(method.list_used_settings(settings)) - {"closing_epochs"}
    if "epochs" not in _collect_overrides(preset, dataset, own_flags):
        used |= {"epochs_per_stage", "cot_epochs", "max_stage"}  # They decide the default.
    # With both of these, any method ends early.
    used |= {"closing_epochs"} if settings.advance_at is not None else set()
    used |= {"advance_at"} if settings.closing_epochs is not None else set()
    unused = CURRICULUM_SETTINGS - used
    return {name: value for name, value in flags.items() if name not in unused}


def _find_selected_method(flags: Mapping[str, Any]) -> Method:
    return find_method(check_type("method", flags.get("method") or Settings.method, str))


def _collect_overrides(preset: str, dataset: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that replace the preset's: the recipes', and then the flags'."""
    flags = select_explicit_flags(flags)
    if flags.get("backwards"):
        flags.setdefault("all_stages", False)
    explicit = get_preset(preset).update(flags)  # This validates the flags.
    recipes = find_method(explicit.method).recipes
    if get_preset(preset) is not PAPER:
        dataset_values = TINY_RECIPES.get(dataset, {}) if get_preset(preset) is TINY else {}
        return {**dataset_values, **recipes.get(preset, {}), **flags}
    recipe = flags.get("recipe", RECIPE_BY_DATASET.get(dataset, PAPER.recipe))
    method_values = {**recipes.get("paper", {}), **recipes.get(f"paper/{recipe}", {})}
    return {"recipe": recipe, **TASK_RECIPES[recipe], **method_values, **flags}


def _fit_to_epochs(preset: Settings, settings: Settings) -> dict[str, Any]:
    """Returns shorter stages and a shorter easy start, if `settings` have fewer epochs."""
    epochs_per_stage = max(1, settings.epochs // (settings.max_stage + 2))
    easy_epochs = preset.easy_epochs * settings.epochs // preset.epochs
    return {
        "epochs_per_stage": min(preset.epochs_per_stage, epochs_per_stage),
        "easy_epochs": min(preset.easy_epochs, easy_epochs),
    }


def _fit_to_budget(preset: Settings, requested: Settings, example_count: int) -> Settings:
    """Returns `preset` with its budgets of examples converted to the epochs of `requested`."""
    epoch_size = max(example_count * requested.count_passes(example_count), preset.min_epoch_size)
    epochs_per_stage = max(2, math.ceil(STAGE_BUDGET / epoch_size))
    validation_count = min(round(epoch_size / VALIDATION_INTERVAL), MAX_VALIDATIONS_PER_EPOCH)
    return dataclasses.replace(
        preset,
        epochs=(preset.max_stage + 2) * epochs_per_stage,
        epochs_per_stage=epochs_per_stage,
        closing_epochs=float(f"{CLOSING_BUDGET / epoch_size:.2g}"),
        validations_per_epoch=1 if requested.advance_at is None else validation_count,
    )

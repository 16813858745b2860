"""The settings that a run inherits from `init_from`, so that it starts as the same model."""

from collections.abc import Mapping
from typing import Any

from coconut_jax.methods.catalog import find_method
from coconut_jax.methods.settings import LOOP_SETTINGS, Settings, SourceRun
from coconut_jax.model.weights import configs, pretrained
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.model import load
from coconut_jax.runtime import storage
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import check_type
from coconut_jax.training.presets import PRESETS, get_preset, resolve_settings, select_used_flags

# These train only a backbone, as the starting point of another method.
BACKBONE_METHODS = ("cot", "no_cot")
LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_embeddings")
THOUGHT_SETTINGS = ("thoughts_per_step", "chain_thoughts", "pad_thoughts", "backwards")
IMPORT_ONLY_OPTIONS = ("answer_prompt",)
CHAT_SETTINGS = ("chat_template", "system_prompt")
# The number of tokens of reasoning that a pretrained model is assumed to need before its answer.
PRETRAINED_REASONING_LENGTH = 240


def choose_method_and_preset(
    flags: Mapping[str, Any], preset: str | None, workdir: storage.PathLike | None
) -> tuple[str, str | None]:
    """Returns the method and the preset that the user gave, or else those of `init_from`.

    If `workdir` holds a run, they come from that run, since `init_from` may have been deleted.
    """
    method = check_type("method", flags.get("method"), str | None)
    source = check_type("init_from", flags.get("init_from"), str | None)
    if source and workdir and RunDirectory(workdir).exists():
        settings = RunDirectory(workdir).read_config().settings
        method, preset = method or settings.method, preset or settings.preset
    elif source and RunDirectory(source).exists():
        settings = RunDirectory(source).read_config().settings
        preset = preset or (settings.preset if settings.preset in PRESETS else "paper")
        if (source_method := settings.thinker_settings.method) not in BACKBONE_METHODS:
            method = method or source_method
    return method or Settings.method, preset


def read_source_run(
    flags: Mapping[str, Any], workdir: storage.PathLike | None
) -> tuple[SourceRun, Config | None]:
    """Returns the run that the method of `flags` continues, and the config that names its data.

    They come from the run in `workdir` if it exists, and otherwise from `init_from` or `model`.
    """
    if not (flags.get("init_from") or flags.get("model")):
        raise CoconutError(
            f"{flags['method']} continues a trained model. Pass a run as --init_from, or a Hugging "
            "Face model as --model."
        )
    directory = RunDirectory(workdir) if workdir else None
    if not (directory and directory.exists() and directory.read_config().settings.source_run):
        if not flags.get("init_from"):
            return _describe_pretrained_model(check_type("model", flags["model"], str)), None
        directory = RunDirectory(flags["init_from"])
    config = directory.read_config()
    if config.settings.source_run:
        return config.settings.source_run, config
    settings = config.settings.update({"epochs": config.first_epochs or config.settings.epochs})
    stage = load(str(directory.path)).checkpoint.stage
    return SourceRun(settings, stage, config.longest_proof, config.longest_reasoning), config


def _describe_pretrained_model(model: str) -> SourceRun:
    """Returns a cot run, since such a model generates its reasoning as text."""
    exported = configs.read_exported_settings(pretrained.locate_model(model, weights=False))
    if exported and (exported["thoughts"] or exported["before"]):
        raise CoconutError(
            f"{model} is an export with thoughts or markers. Make a run of it with import, and "
            "pass that as --init_from."
        )
    settings = resolve_settings("paper", method="cot", model=model)
    return SourceRun(settings, 0, longest_proof=1, longest_reasoning=PRETRAINED_REASONING_LENGTH)


def inherit_flags(
    flags: Mapping[str, Any], preset: str, dataset: str, stored: Config | None
) -> dict[str, Any]:
    """Returns `flags`, and each setting of `init_from` that shapes the model and has no flag.

    A run that is resumed takes them from its own config, `stored`.
    """
    if not flags.get("init_from"):
        return dict(flags)
    source = stored or RunDirectory(check_type("init_from", flags["init_from"], str)).read_config()
    inherited = _select_backbone_settings(source, flags)
    for name in CHAT_SETTINGS if source.settings.model else ():
        inherited[name] = value = getattr(source.settings, name)
        if not stored and flags.get(name, value) != value:
            raise CoconutError(f"--init_from has --{name}={value!r}. Drop the flag.")
    if not (source.settings.model or flags.get("model") or get_preset(preset).model):
        size = (source.settings if stored else source.architecture).convolution_width
        if not stored and flags.get("convolution_width", size) != size:
            raise CoconutError(f"--init_from has --convolution_width={size}. Drop the flag.")
        if flags.get("rotary") not in (None, source.settings.rotary) and not stored:
            raise CoconutError(f"--init_from has --rotary={source.settings.rotary}. Drop the flag.")
        inherited |= {"convolution_width": size, "rotary": source.settings.rotary}
    if flags.get("method", Settings.method) == source.settings.thinker_settings.method:
        inherited |= _select_method_settings(source, flags, preset, dataset)
    elif source.settings.method not in BACKBONE_METHODS:  # Another method has its own defaults.
        names = {*THOUGHT_SETTINGS, "max_stage"}.intersection(source.explicit_settings)
        inherited |= {name: getattr(source.settings, name) for name in names}
    if "thoughts_per_step" in flags:  # It would have no effect with `chain_thoughts`.
        inherited.pop("chain_thoughts", None)
    inherited = {name: value for name, value in inherited.items() if value is not None}
    used = select_used_flags(preset, dataset, inherited | dict(flags))
    return {name: used[name] for name in inherited if name in used} | dict(flags)


def _select_backbone_settings(source: Config, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of `source` that a run of any method inherits."""
    settings = source.settings
    inherited: dict[str, Any] = {"model": settings.model, "layer_order": settings.layer_order}
    inherited |= {name: getattr(settings, name) for name in LOOP_SETTINGS}
    if flags.get("loops", settings.loops) != settings.loops:
        del inherited["min_loops"]  # It belongs to the other count.
    if "dtype" in source.explicit_settings:  # Otherwise the device decides.
        inherited["dtype"] = settings.dtype
    # Without adapters in `source`, the recipe of another method may add them.
    has_same_recipe = flags.get("method", Settings.method) == settings.method
    if settings.lora_rank and flags.get("lora_rank") != 0:
        inherited |= {name: getattr(settings, name) for name in LORA_SETTINGS}
    elif has_same_recipe and not settings.imported:
        inherited["lora_rank"] = 0
    return inherited


def _select_method_settings(
    source: Config, flags: Mapping[str, Any], preset: str, dataset: str
) -> dict[str, Any]:
    """Returns the options and the thought settings of `source`, for a run of the same method."""
    settings = source.settings.thinker_settings
    option_names = find_method(settings.method).option_types.keys() - IMPORT_ONLY_OPTIONS
    inherited = {name: value for name, value in settings.options.items() if name in option_names}
    inherited |= {name: getattr(settings, name) for name in THOUGHT_SETTINGS}
    # Otherwise `max_stage` was fitted to the data, and is fitted to the new data.
    if "max_stage" in source.explicit_settings or settings.imported or source.settings.source_run:
        inherited["max_stage"] = settings.max_stage
    if settings.imported and resolve_settings(preset, dataset, **flags).chain_thoughts:
        inherited["chain_thoughts"] = settings.total_thoughts
    return inherited

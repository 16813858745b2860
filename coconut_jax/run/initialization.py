"""The backbone and the parameters that a new run starts from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from coconut_jax.data.example import Example
from coconut_jax.methods.settings import LOOP_SETTINGS, Settings
from coconut_jax.model import lora
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.loops import create_loop_params
from coconut_jax.model.transformer import Params
from coconut_jax.model.weights import scratch
from coconut_jax.model.weights.backbone import Backbone, load_backbone
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.init_from import transfer_weights
from coconut_jax.run.markers import introduce_markers, reset_marker_rows
from coconut_jax.run.saved import SavedRun
from coconut_jax.runtime import sharding
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import parse_value
from coconut_jax.thinking.thinker import Thinker, compute_param_shapes
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import SCRATCH_SIZES


def create_backbone(
    settings: Settings, training: Sequence[Example], weights: bool = True
) -> Backbone:
    """Returns the untrained backbone. With `settings.init_from`, it has that run's tokens too.

    Args:
        settings: The run's settings.
        training: The examples whose words make the vocabulary of a model trained from scratch.
        weights: If false, no pretrained weights are loaded or downloaded.
    """
    return configure_backbone(_create_base_model(settings, training, weights), settings)


def configure_backbone(backbone: Backbone, settings: Settings) -> Backbone:
    """Returns `backbone` with the layer order, the loops and the LoRA adapters of `settings`."""
    if settings.layer_order:
        order = [parse_value("layer_order", part, int) for part in settings.layer_order.split(",")]
        architecture = dataclasses.replace(backbone.architecture, layer_order=tuple(order))
        backbone = backbone._replace(architecture=architecture)
    backbone = _add_loops(backbone, settings)
    if not settings.lora_rank:
        return backbone
    return lora.add_adapters(
        backbone,
        settings.lora_rank,
        settings.lora_alpha,
        settings.lora_dropout,
        settings.seed,
        settings.lora_embeddings,
    )


def _add_loops(backbone: Backbone, settings: Settings) -> Backbone:
    architecture = backbone.architecture
    given = {name: value for name in LOOP_SETTINGS if (value := getattr(settings, name))}
    if not given:
        return backbone
    if not (count := settings.loops or architecture.loops):
        raise CoconutError(f"--{next(iter(given))} needs --loops.")
    # A model that was trained with loops, such as Ouro, keeps a fixed count by default.
    given.setdefault("min_loops", count if architecture.loops else math.ceil(2 * count / 3))
    architecture = dataclasses.replace(architecture, **given)
    params = backbone.params and create_loop_params(architecture) | backbone.params
    return Backbone(architecture, params, backbone.tokenizer)


def _create_base_model(settings: Settings, training: Sequence[Example], weights: bool) -> Backbone:
    if settings.init_from:
        return _create_compatible_model(settings, training, weights)
    if settings.model:
        backbone = load_backbone(settings.model, weights, settings.mean_markers)
        tokenizer = backbone.tokenizer.with_chat_template(
            settings.chat_template, settings.system_prompt
        )
        return backbone._replace(tokenizer=tokenizer)
    tokenizer = scratch.create_tokenizer(training)
    width, layers = SCRATCH_SIZES.get(settings.preset, SCRATCH_SIZES["tiny"])
    architecture = scratch.create_architecture(
        len(tokenizer),
        settings.width or width,
        settings.layers or layers,
        settings.convolution_width,
    )
    architecture = dataclasses.replace(
        architecture, rotary=settings.rotary, loop_norm=bool(settings.loops)
    )
    return scratch.sample_backbone(architecture, tokenizer, settings.seed)


def _create_compatible_model(
    settings: Settings, training: Sequence[Example], weights: bool
) -> Backbone:
    """Returns an untrained model with the architecture and the tokens of `settings.init_from`."""
    earlier = RunDirectory(str(settings.init_from))
    config, tokenizer = earlier.read_config(), earlier.read_tokenizer()
    stored = remove_configuration(config.architecture)
    if settings.model:
        backbone = load_backbone(settings.model, weights)._replace(tokenizer=tokenizer)
        if remove_configuration(backbone.architecture) == stored:
            return backbone
    elif not config.settings.model and config.settings.preset == settings.preset:
        sizes = stored.width, stored.layers
        if (settings.width or stored.width, settings.layers or stored.layers) == sizes:
            tokenizer = scratch.create_tokenizer(training, tokenizer)
            architecture = dataclasses.replace(stored, vocabulary=len(tokenizer))
            return scratch.sample_backbone(architecture, tokenizer, settings.seed)
    raise CoconutError(
        f"--init_from holds another model ({config.settings.model or 'from scratch'}, preset "
        f"{config.settings.preset}, width {stored.width}, {stored.layers} layers). "
        "Give this run the same --preset, and the same --model or --width and --layers."
    )


def remove_configuration(architecture: Architecture) -> Architecture:
    """Returns `architecture` as it was before `configure_backbone`."""
    unlooped: dict[str, Any] = dict.fromkeys(LOOP_SETTINGS, 0)
    return dataclasses.replace(lora.remove_adapters(architecture), layer_order=(), **unlooped)


def create_initial_params(backbone: Backbone, curriculum: Curriculum, stage: int = 0) -> Params:
    """Returns the parameters of a run that begins at `stage`, with those of `init_from` loaded."""
    settings, thinker = curriculum.settings, curriculum.stages[0].thinker
    tokenizer = backbone.tokenizer
    if settings.model and tokenizer.added_ids and not curriculum.has_markers(stage):
        weights = sharding.shard_params(backbone.params)
        backbone = backbone._replace(params=reset_marker_rows(weights, tokenizer, use_mean=True))
    params = create_untrained_params(backbone, thinker, settings.seed)
    if not settings.init_from:
        return params
    earlier = SavedRun.open_reported(settings.init_from)
    if curriculum.first_stage and (method := earlier.config.settings.method) != "cot":
        raise CoconutError(f"This recipe needs a cot run as --init_from, not a {method} run.")
    log_message(f"Starting from update {earlier.checkpoint.step:,} of {earlier.directory.path}.")
    params = transfer_weights(earlier, params, thinker, backbone)
    if earlier.config.curriculum.has_markers(earlier.checkpoint.stage):
        return params
    return introduce_markers(params, tokenizer, curriculum, stage)


def create_untrained_params(backbone: Backbone, thinker: Thinker, seed: int) -> Params:
    """Returns the parameters of `backbone` and the thinker's own, on the current mesh."""
    initialize = _create_initializer(thinker, backbone.architecture, jax.sharding.get_mesh())
    return initialize(sharding.shard_params(backbone.params), np.int32(seed))


@functools.lru_cache(maxsize=8)
def _create_initializer(
    thinker: Thinker, architecture: Architecture, mesh: jax.sharding.Mesh
) -> Callable[[Params, np.int32], Params]:
    """Returns the jitted `thinker.initial_params` for `mesh`, which must be the current mesh."""

    def initialize_params(backbone: Params, seed: jax.Array) -> Params:
        return thinker.initial_params(architecture, backbone, jax.random.key(seed))

    specs = sharding.make_specs(compute_param_shapes(thinker, architecture))
    return jax.jit(initialize_params, out_shardings=specs)

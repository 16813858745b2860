"""LoRA (Hu et al., 2021): the backbone is frozen, and a low-rank update of each matrix trains.

The embedding and output rows of the markers and of <eos> train too. `block.py` applies the
adapters, and `transformer.py` applies the trained rows.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.loops import ADAPTER, GATE
from coconut_jax.model.ops.matmul import einsum
from coconut_jax.model.transformer import Params, compute_param_shapes, is_backbone_name
from coconut_jax.model.weights.backbone import Backbone

ParamPath = tuple[str, ...]


def add_adapters(
    backbone: Backbone,
    rank: int,
    alpha: float,
    dropout: float,
    seed: int,
    train_embeddings: bool = True,
) -> Backbone:
    """Returns `backbone` with LoRA adapters of `rank`, initialized so that no output changes.

    If `train_embeddings` is false, no embedding row trains, unless the output head is untied. An
    untied head starts with equal rows for all markers, so those must train.
    """
    architecture, params, tokenizer = backbone
    tokens = tokenizer.start, tokenizer.end, tokenizer.latent, tokenizer.eos
    architecture = dataclasses.replace(
        architecture,
        lora_rank=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        lora_tokens=tokens if train_embeddings or not architecture.tied_head else (),
        lora_head_rows=not architecture.tied_head,
    )
    rng, adapters = np.random.default_rng(seed), {}
    for path, x in traverse_util.flatten_dict(compute_param_shapes(architecture)).items():
        if is_adapter(path):
            bound = x.shape[0] ** -0.5 if path[-2].startswith("lora_a_") else 0
            adapters[path] = rng.uniform(-bound, bound, x.shape).astype(np.float32)
    return Backbone(
        architecture, merge_params(params, traverse_util.unflatten_dict(adapters)), tokenizer
    )


def remove_adapters(architecture: Architecture) -> Architecture:
    """Returns `architecture` with all LoRA fields at their defaults."""
    names = ("lora_rank", "lora_alpha", "lora_dropout", "lora_tokens", "lora_head_rows")
    return dataclasses.replace(
        architecture, **{name: getattr(Architecture, name) for name in names}
    )


def merge_adapters(architecture: Architecture, params: Params) -> Params:
    """Returns `params` with the adapters merged in, for `remove_adapters(architecture)`."""
    if not architecture.lora_rank:
        return params
    flat = traverse_util.flatten_dict(params)
    scale = architecture.lora_alpha / architecture.lora_rank
    merged = {path: x for path, x in flat.items() if not is_adapter(path)}
    for path, x in merged.items():
        if path[-1] == "kernel" and path[0].startswith("h_"):
            layer, name, _ = path
            a, b = (flat[layer, f"lora_{factor}_{name}", "kernel"] for factor in "ab")
            merged[path] = x + scale * einsum("ir,ro->io", a, b)
    for table_name, offsets_name in ("wte", "lora_rows"), ("lm_head", "lora_head_rows"):
        if (offsets_name, "embedding") in flat:
            rows = jnp.asarray(merged[table_name, "embedding"]).at[
                np.array(architecture.lora_tokens)
            ]
            merged[table_name, "embedding"] = rows.add(flat[offsets_name, "embedding"])
    return traverse_util.unflatten_dict(merged)


def select_trainable(params: Params) -> Params:
    """Returns every backbone's adapters and exit gate, and all non-backbone parameters."""
    flat = traverse_util.flatten_dict(params)
    return traverse_util.unflatten_dict(
        {
            path: x
            for path, x in flat.items()
            if is_adapter(path)
            or ADAPTER in path
            or GATE in path
            or not any(map(is_backbone_name, path))
        }
    )


def select_frozen(params: Params) -> Params:
    """Returns the weights in `params` that `select_trainable` omits."""
    flat, trainable = map(traverse_util.flatten_dict, (params, select_trainable(params)))
    return traverse_util.unflatten_dict(
        {path: flat[path] for path in flat if path not in trainable}
    )


def merge_params(params: Params, overrides: Params) -> Params:
    """Returns `params` with the arrays of `overrides` replaced or added, at any nesting depth."""
    return params | {
        name: merge_params(params.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in overrides.items()
    }


def is_adapter(path: ParamPath) -> bool:
    """Returns whether the parameter at `path` is a LoRA parameter."""
    return any(name.startswith("lora_") for name in path)

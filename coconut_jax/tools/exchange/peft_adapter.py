"""Writes a run's LoRA parameters as an adapter that PEFT loads."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from coconut_jax.model import lora
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.model.weights.pretrained import get_hugging_face_name

NAME_PREFIX = "base_model.model."
OFFSETS_BY_TABLE = {"wte": "lora_rows", "lm_head": "lora_head_rows"}


def write_adapter(directory: Path, backbone: Backbone, dtype: str) -> None:
    """Writes the adapter of `backbone` in `directory`, with tensors of `dtype`.

    It has the embedding rows of all markers, trained or not. So it also fits a base model whose
    embedding was only resized for them.
    """
    architecture, params, tokenizer = backbone
    flat, is_gpt2 = traverse_util.flatten_dict(params), architecture.family == "gpt2"

    def get_module_name(path: lora.ParamPath) -> str:
        prefix = "" if path[0] == "lm_head" else "transformer." if is_gpt2 else "model."
        return prefix + get_hugging_face_name(path, architecture.family).removesuffix(".weight")

    tensors, modules = {}, []
    for path in flat:
        if path[-1] == "kernel" and not lora.is_adapter(path):
            modules.append(get_module_name(path))
            for factor in "ab":
                matrix = flat[path[0], f"lora_{factor}_{path[1]}", "kernel"]
                tensors[f"{modules[-1]}.lora_{factor.upper()}.weight"] = np.asarray(matrix).T
    token_ids, tables = sorted({*tokenizer.marker_ids, *architecture.lora_tokens}), []
    for table in sorted(OFFSETS_BY_TABLE.keys() & params):
        rows = np.array(flat[table, "embedding"])
        if (offsets := flat.get((OFFSETS_BY_TABLE[table], "embedding"))) is not None:
            np.add.at(rows, list(architecture.lora_tokens), np.asarray(offsets))
        tables.append(get_module_name((table, "embedding")))
        # Despite this name, PEFT replaces the rows by these values.
        tensors[f"{tables[-1]}.token_adapter.trainable_tokens_delta"] = rows[token_ids]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": architecture.lora_rank,
        "lora_alpha": architecture.lora_alpha,
        "lora_dropout": architecture.lora_dropout,
        "fan_in_fan_out": is_gpt2,
        "target_modules": modules,
        "trainable_token_indices": dict.fromkeys(tables, token_ids),
    }
    arrays = {NAME_PREFIX + name: np.ascontiguousarray(x, dtype) for name, x in tensors.items()}
    content = safetensors.numpy.save(arrays, {"format": "pt"})
    (directory / "adapter_model.safetensors").write_bytes(content)
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")

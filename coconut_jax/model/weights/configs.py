"""Converts between Hugging Face's config.json and an `Architecture`."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coconut_jax.model.architecture import ACTIVATIONS, Architecture
from coconut_jax.runtime.errors import CoconutError, summarize_error

if TYPE_CHECKING:  # The import takes over a second, so only the functions that need it do it.
    import transformers

# These tables map the fields of `Architecture` to the keys of config.json.
COMMON_KEYS = {"vocabulary": "vocab_size", "tied_head": "tie_word_embeddings"}
QWEN2_KEYS = COMMON_KEYS | {
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "key_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "mlp_width": "intermediate_size",
    "activation": "hidden_act",
    "norm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
}
KEYS_BY_FAMILY = {
    "gpt2": COMMON_KEYS
    | {
        "context": "n_positions",
        "width": "n_embd",
        "layers": "n_layer",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "activation": "activation_function",
        "scale_by_layer": "scale_attn_by_inverse_layer_idx",
        "norm_epsilon": "layer_norm_epsilon",
        "embedding_dropout": "embd_pdrop",
        "attention_dropout": "attn_pdrop",
        "residual_dropout": "resid_pdrop",
    },
    "llama": QWEN2_KEYS | {"attention_bias": "attention_bias", "mlp_bias": "mlp_bias"},
    "mistral": QWEN2_KEYS,
    "qwen2": QWEN2_KEYS,
    "qwen3": QWEN2_KEYS | {"attention_bias": "attention_bias"},
    "ouro": QWEN2_KEYS | {"loops": "total_ut_steps", "exit_probability": "early_exit_threshold"},
}
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    **{family.lower(): f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")},
}
# transformers has no Llama with convolutions, so such a model's directory holds its code.
CANON_MODEL_TYPE, CANON_MODULE = "canon_llama", "modeling_canon_llama"
ROPE_KEYS = {
    "rope_theta": "rope_theta",
    "rope_factor": "factor",
    "rope_low": "low_freq_factor",
    "rope_high": "high_freq_factor",
    "rope_context": "original_max_position_embeddings",
}
SUPPORTED_VALUES: dict[str, list[object]] = {
    **{name: list(ACTIVATIONS) for name in ("activation_function", "hidden_act")},
    "scale_attn_weights": [True],
    "add_cross_attention": [False],
    "use_sliding_window": [False],
    "rope_type": ["default", "llama3"],
    "partial_rotary_factor": [None, 1.0],
    "quantization_config": [None],
}


def read_architecture(directory: Path) -> Architecture:
    """Returns the architecture in the config.json of `directory`. Rejects unsupported settings."""
    import transformers  # noqa: PLC0415
    from huggingface_hub.errors import StrictDataclassError  # noqa: PLC0415

    path = directory / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        family = stored.pop("model_type", None)
        convolution_width = stored["convolution_width"] if family == CANON_MODEL_TYPE else 0
        if (family := "llama" if convolution_width else family) not in KEYS_BY_FAMILY:
            raise CoconutError(
                f"{path} describes a {family!r} model. Supported: {', '.join(KEYS_BY_FAMILY)}."
            )
        # Ouro's code is not in transformers. Its config is that of Qwen2, with two more keys.
        config_type = "qwen2" if family == "ouro" else family
        config = transformers.AutoConfig.for_model(config_type, **stored).to_dict()
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        StrictDataclassError,
    ) as error:
        raise CoconutError(f"Cannot read the model's {path} ({summarize_error(error)}).") from error
    rope = config.get("rope_parameters") or {}
    for name, value in (config | rope).items():
        if name in SUPPORTED_VALUES and value not in SUPPORTED_VALUES[name]:
            raise CoconutError(
                f"{path} sets {name} to {value!r}. Supported: {SUPPORTED_VALUES[name]}."
            )
    fields: dict[str, Any] = {name: config.get(key) for name, key in KEYS_BY_FAMILY[family].items()}
    if family == "mistral":
        if "layer_types" in stored:
            raise CoconutError(f"{path} sets layer_types, so it describes a 'ministral' model.")
        # A sliding window masks no key in a sequence that is no longer than the window.
        fields["context"] = min(fields["context"], config["sliding_window"] or fields["context"])
    if family == "ouro":
        if not fields["loops"]:
            raise CoconutError(f"{path} describes an Ouro model, but lacks total_ut_steps.")
        fields["exit_probability"] = fields["exit_probability"] or 1.0
    fields["mlp_width"] = fields["mlp_width"] or 4 * fields["width"]
    if rope:
        names = ROPE_KEYS if rope["rope_type"] == "llama3" else ["rope_theta"]
        fields |= {name: rope[ROPE_KEYS[name]] for name in names}
    return Architecture(family=family, convolution_width=convolution_width, **fields)


def read_exported_settings(directory: Path) -> dict[str, Any] | None:
    """Returns the thought settings of a model that `export` wrote, and None for any other."""
    return _read_json(directory / "config.json").get("coconut")


def read_end_tokens(directory: Path) -> tuple[int, ...]:
    """Returns the ids at which `generate` of transformers would stop."""
    config = _read_json(directory / "config.json") | _read_json(
        directory / "generation_config.json"
    )
    ids = config.get("eos_token_id")
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise CoconutError(f"Cannot read the model's {path} ({summarize_error(error)}).") from error


def write_config(directory: Path, architecture: Architecture, **settings: Any) -> None:
    """Writes config.json, with the rotary settings under the keys of transformers 4 and of 5."""
    make_config(architecture, **settings).save_pretrained(directory)
    config = _read_json(path := directory / "config.json")
    if scaling := dict(config.get("rope_parameters") or {}):
        config["rope_theta"] = scaling.pop("rope_theta")
        if scaling["rope_type"] != "default":
            config["rope_scaling"] = scaling
    if architecture.convolution_width:
        config |= {
            "model_type": CANON_MODEL_TYPE,
            "architectures": ["CanonLlamaForCausalLM"],
            "auto_map": {
                "AutoConfig": f"{CANON_MODULE}.CanonLlamaConfig",
                "AutoModelForCausalLM": f"{CANON_MODULE}.CanonLlamaForCausalLM",
            },
            "convolution_width": architecture.convolution_width,
        }
        source = Path(__file__).with_name(f"{CANON_MODULE}.py")
        shutil.copyfile(source, directory / source.name)
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def make_config(architecture: Architecture, **settings: Any) -> transformers.PreTrainedConfig:
    """Returns the `transformers` config of `architecture`, with `settings` added."""
    import transformers  # noqa: PLC0415

    config = {
        key: getattr(architecture, name)
        for name, key in KEYS_BY_FAMILY[architecture.family].items()
    }
    if architecture.family != "gpt2":
        scaled_rope = {"rope_type": "llama3"} | {
            key: getattr(architecture, name) for name, key in ROPE_KEYS.items()
        }
        default_rope = {"rope_type": "default", "rope_theta": architecture.rope_theta}
        config |= {
            "rope_parameters": default_rope if architecture.rope_factor == 1 else scaled_rope,
            "head_dim": architecture.head_size,
        }
    if architecture.family == "mistral":
        config["sliding_window"] = architecture.context
    return transformers.AutoConfig.for_model(architecture.family, **config, **settings)

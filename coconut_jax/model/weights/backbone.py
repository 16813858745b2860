"""The model and tokenizer that a run starts from."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.transformer import Params
from coconut_jax.model.weights import configs, pretrained
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.tokenizer import Tokenizer

SAMPLE_TEXT = "Tom has 12 - 5 = 7 pens.\n### 7"


class Backbone(NamedTuple):
    architecture: Architecture
    params: Params  # Arrays on the host, or `LazyTensor`s that have not been read yet.
    tokenizer: Tokenizer


def load_backbone(model: str, weights: bool = True, mean_markers: bool = False) -> Backbone:
    """Loads `model`, a Hugging Face name or a local directory, and adds rows for the markers.

    If `weights` is false, no weights are downloaded, and `params` is empty. `mean_markers` is the
    `use_mean` of `add_marker_rows`.
    """
    directory = pretrained.locate_model(model, weights)
    architecture, tokenizer = read_architecture_and_tokenizer(directory)
    params = pretrained.read_params(directory, architecture) if weights else {}
    return add_marker_rows(Backbone(architecture, params, tokenizer), mean_markers)


def save_backbone(directory: Path, backbone: Backbone, **settings: Any) -> None:
    """Saves `backbone` in `directory` for `transformers`, with `settings` in its config.json."""
    architecture, params, tokenizer = backbone
    ids = {"bos_token_id": tokenizer.backend.bos_token_id, "eos_token_id": tokenizer.eos}
    classes = [configs.CLASSES[architecture.family]]
    configs.write_config(
        directory, architecture, architectures=classes, dtype="float32", **ids, **settings
    )
    tokenizer.save(directory)
    pretrained.write_params(directory, params, architecture.family)


def read_architecture_and_tokenizer(directory: Path) -> tuple[Architecture, Tokenizer]:
    """Reads the model in `directory`, except its weights. `vocabulary` excludes added markers."""
    architecture, tokenizer = configs.read_architecture(directory), Tokenizer.load(directory)
    if tokenizer.added_ids.start > architecture.vocabulary:
        raise CoconutError(
            f"The tokenizer in {directory} has {tokenizer.added_ids.start} tokens, but the model's "
            f"vocab_size is only {architecture.vocabulary}. Use the model's own tokenizer."
        )
    if (decoded := tokenizer.decode(tokenizer.encode([SAMPLE_TEXT])[0]).strip()) != SAMPLE_TEXT:
        raise CoconutError(
            f"The tokenizer in {directory} turns {SAMPLE_TEXT!r} into {decoded!r}, so no answer "
            "could be scored. Upgrade transformers, or use a lossless tokenizer."
        )
    return architecture, tokenizer


def get_marker_source(tokenizer: Tokenizer) -> int:
    """Returns the id of the token whose embedding the authors copy for the markers."""
    return tokenizer.encode(["<<"])[0][0]


def add_marker_rows(backbone: Backbone, use_mean: bool = False) -> Backbone:
    """Returns `backbone` with embedding and output rows for each added marker.

    The rows are copies of those of "<<" or, with `use_mean`, the mean of the original tokens' rows.
    If a table has more rows than the tokenizer has tokens, the markers take the unused rows.
    """
    architecture, params, tokenizer = backbone
    source_rows = np.arange(max(architecture.vocabulary, len(tokenizer)))
    source_rows[list(tokenizer.added_ids)] = get_marker_source(tokenizer)
    tables = {
        name: {"embedding": params[name]["embedding"].take(source_rows)}
        for name in ("wte", "lm_head")
        if name in params
    }
    for name, module in tables.items() if use_mean else ():
        table = np.array(module["embedding"])
        table[list(tokenizer.added_ids)] = table[: tokenizer.added_ids.start].mean(
            0, dtype=np.float64
        )
        tables[name] = {"embedding": pretrained.LazyTensor.from_array(table)}
    return Backbone(
        dataclasses.replace(architecture, vocabulary=len(source_rows)), params | tables, tokenizer
    )

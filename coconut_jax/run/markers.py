"""The markers of a pretrained model, in a run whose first stages have none.

The authors' CoT and No-CoT models have no markers, and Coconut adds them to the trained CoT model.
Our vocabulary never changes. Instead, unused markers have the mean of all embeddings, and so less
than the mean token's probability. Copies of "<<" would take three quarters of that token's.
"""

import jax.numpy as jnp
import numpy as np

from coconut_jax.model.transformer import Params
from coconut_jax.model.weights.backbone import get_marker_source
from coconut_jax.runtime import sharding
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training.curriculum import Curriculum


def introduce_markers(
    params: Params, tokenizer: Tokenizer, curriculum: Curriculum, stage: int
) -> Params:
    """Returns the `params` for `stage`, given that they were trained without markers so far."""
    settings, thinker = curriculum.settings, curriculum.stages[stage].thinker
    if not (settings.model and curriculum.has_markers(stage)):
        return params
    backbone = reset_marker_rows(
        thinker.get_backbone_params(params), tokenizer, settings.mean_markers
    )
    return sharding.shard_params(thinker.with_backbone(params, backbone))


def reset_marker_rows(backbone: Params, tokenizer: Tokenizer, use_mean: bool) -> Params:
    """Returns `backbone` with copies of "<<" as its markers, or the other tokens' mean."""
    marker_ids, tables = np.array(tokenizer.marker_ids), {}
    for name in backbone.keys() & {"wte", "lm_head"}:
        table = backbone[name]["embedding"]
        row = table[get_marker_source(tokenizer)]
        if use_mean:
            row = table[: marker_ids.min()].mean(0)
        tables[name] = {"embedding": table.at[marker_ids].set(row)}
    # LoRA trains an offset for each of `lora_tokens`, which begin with the markers.
    for name in backbone.keys() & {"lora_rows", "lora_head_rows"}:
        offsets = jnp.asarray(backbone[name]["embedding"])
        tables[name] = {"embedding": offsets.at[: len(marker_ids)].set(0)}
    return backbone | tables

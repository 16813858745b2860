"""Loads the weights of an earlier run into a new one."""

from flax import traverse_util

from coconut_jax.model import lora
from coconut_jax.model.transformer import Params, is_backbone_name
from coconut_jax.model.weights import scratch
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.run.saved import SavedRun
from coconut_jax.runtime import sharding
from coconut_jax.runtime.console import log_message
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.thinking.wrapper import unwrap_params

LISTED_NAME_COUNT = 8


def transfer_weights(
    earlier: SavedRun, params: Params, thinker: Thinker, backbone: Backbone
) -> Params:
    """Returns `params`, with each weight of `earlier` that has the same name and shape.

    The backbone that generates `earlier`'s text also replaces the one that generates `thinker`'s,
    even under another name. Adapters are merged first, and `backbone` provides the embeddings of
    any words that `earlier` lacks.
    """
    architecture = earlier.config.architecture
    if new_word_count := backbone.architecture.vocabulary - architecture.vocabulary:
        log_message(f"Adding {new_word_count:,} new word(s) to its vocabulary.")

    def convert_backbones(tree: Params) -> Params:
        converted = {name: value for name, value in tree.items() if is_backbone_name(name)}
        if converted:
            converted = lora.merge_adapters(architecture, converted)
        if converted and new_word_count:
            converted = scratch.extend_embeddings(
                converted, earlier.directory.read_tokenizer(), backbone
            )
        return converted | {
            name: convert_backbones(value) if isinstance(value, dict) else value
            for name, value in tree.items()
            if not is_backbone_name(name)
        }

    trained = sharding.shard_params(convert_backbones(earlier.params))
    generator = lora.merge_params(
        thinker.get_backbone_params(params), earlier.thinker.get_backbone_params(trained)
    )
    new = traverse_util.flatten_dict(thinker.with_backbone(params, generator))
    old = traverse_util.flatten_dict(trained)
    new |= {path: x for path, x in old.items() if path in new and x.shape == new[path].shape}

    loaded_ids = set(map(id, new.values())) & set(map(id, old.values()))
    for description, owner, weights in (
        ("Not in that run, so initialized", thinker, new),
        ("Not loaded", earlier.thinker, old),
    ):
        own_weights = unwrap_params(owner, traverse_util.unflatten_dict(weights))
        paths = [p for p, x in weights.items() if id(x) not in loaded_ids and p[0] in own_weights]
        names = list(dict.fromkeys(path[0] for path in paths if not lora.is_adapter(path)))
        if names:
            log_message(
                f"{description}: weights of {', '.join(map(repr, names[:LISTED_NAME_COUNT]))}."
            )
    return traverse_util.unflatten_dict(new)

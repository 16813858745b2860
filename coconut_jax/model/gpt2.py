"""A layer of GPT-2. Parameters have the names of Hugging Face's checkpoints."""

import functools

import flax.linen as nn

from coconut_jax.model.attention import KeyValue
from coconut_jax.model.block import Block, LayerContext
from coconut_jax.model.norm import Norm
from coconut_jax.model.ops.fusion import split_features
from coconut_jax.model.ops.layer_ops import TokenFeatures


class Gpt2Block(Block):
    @nn.compact
    def __call__(self, x: TokenFeatures, context: LayerContext) -> tuple[TokenFeatures, KeyValue]:
        architecture, width = self.architecture, self.architecture.width
        norm = functools.partial(Norm, architecture.norm_epsilon, centered=True)

        qkv = self.project(context, "attn_c_attn", 3 * width, norm(name="ln_1")(x))
        query, key, value = map(self.split_heads, split_features(qkv, 3))
        if architecture.scale_by_layer:
            query /= (architecture.get_unlooped_depth(context.depth) + 1).astype(query.dtype)
        attention, key_value = self.attend(context, query, key, value)

        context, x, attention = context.select_outputs(x, attention)
        project = functools.partial(self.project, context)
        x += self.apply_dropout(context, project("attn_c_proj", width, attention), sublayer=0)

        inner = project("mlp_c_fc", architecture.mlp_width, norm(name="ln_2")(x))
        output = project("mlp_c_proj", width, self.apply_activation(inner))
        output = context.ops.intervene("mlp", context.depth, output)
        x += self.apply_dropout(context, output, sublayer=1)
        return x, key_value

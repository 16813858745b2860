"""What the layers of all model families share: linear layers with LoRA, attention and dropout."""

import zlib
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coconut_jax.model.architecture import ACTIVATIONS, Architecture
from coconut_jax.model.attention import KeyValue
from coconut_jax.model.dropout import Dropout, DropoutSeeds, drop_features, fold_in
from coconut_jax.model.ops.fusion import apply_activation
from coconut_jax.model.ops.layer_ops import LayerOps, TokenFeatures, TokenHeads
from coconut_jax.model.ops.packing import gather_tokens

# An optional entry in a layer's parameters, which changes one linear layer for each row separately.
ROW_ADAPTER = "row_adapter_{}"

Params = dict[str, Any]
Rotation = Float[Array, "group token 1 head_size"]  # Cosines of the rotary angles, then sines.


class LayerContext(NamedTuple):
    """The inputs of one layer application, besides the residual stream."""

    ops: LayerOps
    depth: Int[Array, ""]  # From 0. It is traced, so that all layers share one trace.
    rotation: Rotation | None  # None without rotary embeddings.
    seeds: DropoutSeeds | None  # None turns dropout off.
    # In the last layer, the packed tokens whose outputs are needed. By default, all are.
    output_slots: Int[Array, "shard output"] | None = None

    def select_outputs(
        self, x: TokenFeatures, attention: TokenFeatures
    ) -> tuple["LayerContext", TokenFeatures, TokenFeatures]:
        """Keeps only `output_slots` in this context and in both arrays. It follows attention."""
        if (slots := self.output_slots) is None:
            return self, x, attention

        def select(tokens: Array) -> Array:
            return gather_tokens(tokens, slots, len(slots))

        seeds = self.seeds and self.seeds._replace(
            tokens=select(self.seeds.tokens),
            residual=jax.vmap(jax.vmap(select))(self.seeds.residual),
        )
        return self._replace(seeds=seeds), select(x), select(attention)


class Linear(nn.Module):
    feature_count: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: TokenFeatures, ops: LayerOps) -> TokenFeatures:
        shape = x.shape[-1], self.feature_count
        kernel = self.param("kernel", nn.initializers.zeros, shape)
        bias = self.param("bias", nn.initializers.zeros, shape[1:]) if self.use_bias else None
        return ops.dot(x, kernel, bias, str(self.name))


class Block(nn.Module):
    """The base class of a layer.

    A family defines `__call__(x, context)`, which returns the new residual stream and the layer's
    keys and values.
    """

    architecture: Architecture

    @nn.nowrap
    def project(
        self,
        context: LayerContext,
        name: str,
        feature_count: int,
        x: TokenFeatures,
        use_bias: bool = True,
    ) -> TokenFeatures:
        """Applies the linear layer `name`, and any adapters that it has."""
        architecture, ops = self.architecture, context.ops
        y = self._add_row_adapter(ops, name, x, Linear(feature_count, use_bias, name=name)(x, ops))
        if not architecture.lora_rank:
            return y
        if context.seeds:
            site = (zlib.crc32(name.encode()) >> 2) + context.depth
            x = drop_features(x, architecture.lora_dropout, fold_in(context.seeds.tokens, site))
        low_rank = Linear(architecture.lora_rank, use_bias=False, name=f"lora_a_{name}")(x, ops)
        low_rank *= architecture.lora_alpha / architecture.lora_rank
        return y + Linear(feature_count, use_bias=False, name=f"lora_b_{name}")(low_rank, ops)

    @nn.nowrap
    def _add_row_adapter(
        self, ops: LayerOps, name: str, x: TokenFeatures, y: TokenFeatures
    ) -> TokenFeatures:
        """Adds (x left) diag(scales[row]) right to the last features of the output `y`."""
        if (adapter := self.variables.get("params", {}).get(ROW_ADAPTER.format(name))) is None:
            return y
        low_rank = ops.dot(x, adapter["left"], None, "left") * ops.broadcast_rows(adapter["scales"])
        change = ops.dot(low_rank, adapter["right"], None, "right")
        return y + jnp.pad(change, ((0, 0), (0, 0), (y.shape[-1] - change.shape[-1], 0)))

    @nn.nowrap
    def split_heads(self, x: TokenFeatures) -> TokenHeads:
        return x.reshape(*x.shape[:-1], -1, self.architecture.head_size)

    @nn.nowrap
    def attend(
        self, context: LayerContext, query: TokenHeads, key: TokenHeads, value: TokenHeads
    ) -> tuple[TokenFeatures, KeyValue]:
        """Applies causal attention, with dropout on its weights."""
        seeds, rate = context.seeds, self.architecture.attention_dropout
        dropout = seeds and Dropout(rate, _select_layer(seeds.queries, context), seeds.keys)
        output, key_value = context.ops.attend(query, key, value, dropout)
        heads = context.ops.intervene("heads", context.depth, self.split_heads(output))
        return heads.reshape(output.shape), key_value

    @nn.nowrap
    def apply_activation(self, x: TokenFeatures) -> TokenFeatures:
        return apply_activation(ACTIVATIONS[self.architecture.activation], x)

    @nn.nowrap
    def apply_dropout(
        self, context: LayerContext, x: TokenFeatures, sublayer: int
    ) -> TokenFeatures:
        """Applies residual dropout to the output of attention (`sublayer` 0) or of the MLP (1)."""
        if not context.seeds:
            return x
        seeds = _select_layer(context.seeds.residual, context)[sublayer]
        return drop_features(x, self.architecture.residual_dropout, seeds)


def _select_layer(by_depth: Array, context: LayerContext) -> Array:
    return by_depth.at[context.depth].get(wrap_negative_indices=False)

"""A layer of Llama and Mistral.

Qwen2 adds biases, Qwen3 normalizes queries and keys, and Ouro normalizes each sublayer's output.
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.attention import KeyValue
from coconut_jax.model.block import Block, LayerContext, Rotation
from coconut_jax.model.convolution import CausalConvolution
from coconut_jax.model.norm import Norm
from coconut_jax.model.ops.layer_ops import TokenFeatures, TokenHeads
from coconut_jax.model.ops.matmul import einsum


class LlamaBlock(Block):
    @nn.compact
    def __call__(self, x: TokenFeatures, context: LayerContext) -> tuple[TokenFeatures, KeyValue]:
        architecture, width = self.architecture, self.architecture.width
        norm = functools.partial(Norm, architecture.norm_epsilon, centered=False)

        y = norm(name="input_layernorm")(x)
        window, convolution_input = None, None
        if architecture.convolution_width:
            window, convolution_input = context.ops.create_window(y, architecture.convolution_width)

        def project_heads(name: str, head_count: int) -> TokenHeads:
            inputs = CausalConvolution(name=f"{name}_conv")(window) if window else y
            use_bias = architecture.attention_bias or architecture.family == "qwen2"
            feature_count = head_count * architecture.head_size
            features = self.project(context, f"{name}_proj", feature_count, inputs, use_bias)
            return self.split_heads(features)

        key_head_count = architecture.key_heads or architecture.heads
        query = project_heads("self_attn_q", architecture.heads)
        key = project_heads("self_attn_k", key_head_count)
        value = project_heads("self_attn_v", key_head_count)
        if architecture.family == "qwen3":
            query = norm(name="self_attn_q_norm")(query).astype(value.dtype)
            key = norm(name="self_attn_k_norm")(key).astype(value.dtype)
        if context.rotation is not None:
            query, key = rotate_heads(query, context.rotation), rotate_heads(key, context.rotation)
        attention, key_value = self.attend(context, query, key, value)

        context, x, attention = context.select_outputs(x, attention)
        project = functools.partial(self.project, context)
        is_ouro = architecture.family == "ouro"
        output = project("self_attn_o_proj", width, attention, architecture.attention_bias)
        x += norm(name="input_layernorm_2")(output) if is_ouro else output

        z = norm(name="post_attention_layernorm")(x)
        gate = project("mlp_gate_proj", architecture.mlp_width, z, architecture.mlp_bias)
        up = project("mlp_up_proj", architecture.mlp_width, z, architecture.mlp_bias)
        inner = self.apply_activation(gate) * up
        output = project("mlp_down_proj", width, inner, architecture.mlp_bias)
        output = context.ops.intervene("mlp", context.depth, output)
        x += norm(name="post_attention_layernorm_2")(output) if is_ouro else output
        return x, key_value._replace(convolution_input=convolution_input)


def compute_frequencies(architecture: Architecture) -> Float[np.ndarray, " head_size/2"]:
    """Returns the rotary frequencies in radians per position, with Llama 3's scaling."""
    head_size, low, high = architecture.head_size, architecture.rope_low, architecture.rope_high
    frequencies = architecture.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    period_counts = architecture.rope_context * frequencies / (2 * np.pi)
    unscaled_weight = np.clip((period_counts - low) / (high - low), 0, 1)
    scale = unscaled_weight + (1 - unscaled_weight) / architecture.rope_factor
    return np.asarray(frequencies * scale, np.float32)


def compute_rotation(architecture: Architecture, positions: Int[Array, "group token"]) -> Rotation:
    """Returns the cosines and sines of the rotary angles at `positions`."""
    angles = positions[..., None, None] * compute_frequencies(architecture)
    rotation = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    # A matmul's result is materialized. Without one, XLA recomputes these values for each head.
    return einsum("gthi,ij->gthj", rotation, jnp.eye(architecture.head_size))


def rotate_heads(x: TokenHeads, rotation: Rotation) -> TokenHeads:
    """Applies RoPE. Feature i pairs with i + head_size / 2, as in Hugging Face's weights."""
    (cos, sin), (first, second) = jnp.split(rotation, 2, axis=-1), jnp.split(x, 2, axis=-1)
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

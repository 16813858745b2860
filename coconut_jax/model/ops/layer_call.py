"""Calls one layer, with the hints that keep tracing and compiling short. They change no value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from coconut_jax.model.attention import KeyValue
from coconut_jax.model.block import Block, LayerContext, Params
from coconut_jax.model.ops.layer_ops import TokenFeatures

LayerResult = tuple[TokenFeatures, KeyValue, list[Array]]  # The last has the recorded activations.


def call_layer(
    block: Block, weights: Params, x: TokenFeatures, context: LayerContext, remat: bool
) -> LayerResult:
    # The barrier hides the depth from XLA, so that unrolled layers can share their kernels.
    ops = context.ops
    depth, rotation, positions, packing = jax.lax.optimization_barrier(
        (context.depth, context.rotation, ops.positions, ops.packing)
    )
    ops = ops.replace(positions=positions, packing=packing)
    apply = _jit_block(remat and not ops.recorder, keeps_calls=ops.backend.uses_cpu_matmuls)
    return apply(block, weights, x, context._replace(ops=ops, depth=depth, rotation=rotation))


def transpose_matrices(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, x: x.T if path[-1].key == "kernel" else x, params)


def _apply_block(
    block: Block, weights: Params, x: TokenFeatures, context: LayerContext
) -> LayerResult:
    if context.ops.backend.has_transposed_weights:
        weights = transpose_matrices(weights)  # `LayerOps.dot` undoes this, so nothing is copied.
    x, key_value = block.bind({"params": weights})(x, context)
    # `jit` copies the recorder, so its entries are returned.
    return x, key_value, context.ops.recorder.recorded if context.ops.recorder else []


@functools.cache
def _jit_block(remat: bool, keeps_calls: bool) -> Callable[..., Any]:
    """Returns `_apply_block` jitted, so that it is traced once, and not for each layer.

    With `keeps_calls`, XLA does not inline the layers. On a CPU, its compile time is quadratic in
    the number of kernels in one computation.
    """
    inline = jax.Inline.XLA_LATE if keeps_calls else jax.Inline.AUTO
    apply = jax.jit(_apply_block, static_argnums=0, inline=inline)
    return jax.checkpoint(apply, static_argnums=(0,)) if remat else apply

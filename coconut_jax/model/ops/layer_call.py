"""Calls one layer, with the hints that keep tracing and compiling short. They change no value."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from coconut_jax.model.attention import KeyValue
from coconut_jax.model.block import Block, LayerContext, Params
from coconut_jax.model.ops.layer_ops import TokenFeatures
from coconut_jax.runtime.sharding import make_specs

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


@jax.custom_vjp
def stack_weights(layers: list[Params]) -> Params:
    """Stacks the weights of `layers` along a new leading axis. Each stays sharded as it was."""
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *layers)
    if jax.sharding.get_abstract_mesh().size <= 1:
        return stacked
    specs = jax.tree.map(lambda spec: jax.P(None, *spec), make_specs(layers[0]))
    return jax.lax.with_sharding_constraint(stacked, specs)


def _unstack_gradient(_: None, d_stacked: Params) -> tuple[list[Params]]:
    """The barrier hides the indices, so that all layers share the optimizer's kernels."""
    indices = jax.lax.optimization_barrier(
        list(np.arange(len(jax.tree.leaves(d_stacked)[0]), dtype=np.uint32))
    )
    select = jax.jit(lambda index: jax.tree.map(lambda x: x[index], d_stacked))
    return (list(map(select, indices)),)


stack_weights.defvjp(lambda layers: (stack_weights(layers), None), _unstack_gradient)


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

"""Runs the layers with `lax.scan`, so that compile time does not grow with depth.

A span is a sequence of layers that one scan covers. Its weights, cache entries and saved
activations are stacked along a leading axis. A scan copies each layer's slice of those arrays, so a
shallow model is faster unrolled: each of its layers is a span of its own, without that axis.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from coconut_jax.model.attention import Positions
from coconut_jax.model.block import Block, LayerContext, Params
from coconut_jax.model.ops.layer_call import call_layer, stack_weights
from coconut_jax.model.ops.layer_ops import TokenFeatures
from coconut_jax.model.ops.packing import gather_tokens
from coconut_jax.model.ops.saved_activations import ActivationRecorder, SavedActivations
from coconut_jax.runtime.sharding import constrain

MAX_UNROLLED_LAYERS = 12

# Receives a depth and the residual stream there, and returns the input for that layer. A pass that
# has one is unrolled, so the depth is a Python integer, and the hook may have side effects.
LayerHook = Callable[[int, Array], Array]
Depth = Any  # The index of a layer application: a traced scalar in a scan, and otherwise an int.


class LayerInputs(NamedTuple):
    """The inputs that differ by layer. Each is a tuple over spans, until `select` is called."""

    past: Sequence[Any]  # The keys and values of each cache.
    saved: Any  # The `SavedActivations` of an earlier pass, or None.

    def select(self, index: int) -> "LayerInputs":
        return LayerInputs([x[index] for x in self.past], self.saved and self.saved[index])


class LayerOutputs(NamedTuple):
    key_values: Any
    activations: Any  # `SavedActivations`, or None if the pass does not record them.


class Span(flax.struct.PyTreeNode):
    weights: Params
    depth: int = flax.struct.field(pytree_node=False, default=1)  # The number of layers.

    def run(
        self, stack: "LayerStack", x: TokenFeatures, first_depth: Depth, inputs: LayerInputs
    ) -> tuple[TokenFeatures, LayerOutputs]:
        def run_layer(x: TokenFeatures, index: Depth, layer: tuple) -> tuple:
            return stack.run_layer(x, first_depth + index, *layer)

        if self.depth == 1:
            return run_layer(x, 0, (self.weights, inputs))
        return stack.scan(run_layer, x, range(self.depth), (self.weights, inputs))

    def split_output(self, output: Any) -> list[Any]:
        return [output] if self.depth == 1 else unstack_tree(output, self.depth)


def split_outputs(spans: Sequence[Span], outputs: Sequence[Any]) -> list[Any]:
    """Returns the part of `outputs`, which has an entry for each of `spans`, for each depth."""
    return [
        x for span, output in zip(spans, outputs, strict=True) for x in span.split_output(output)
    ]


def create_spans(layers: list[Params], unroll: bool) -> tuple[Span, ...]:
    """Groups the weights of `layers`, which are in the order that they run."""
    if unroll or len(layers) <= MAX_UNROLLED_LAYERS:
        return tuple(map(Span, layers))
    return (Span(stack_weights(layers), len(layers)),)


@dataclasses.dataclass(frozen=True)
class LayerStack:
    """What all layers share in one forward pass.

    Attributes:
        block: A layer, not bound to weights.
        context: Each layer's context, except for its depth, past and recorder.
        past_positions: The positions of each cache.
        recorder: If set, each layer records its activations with a copy of it.
        remat: Whether the backward pass recomputes each layer's activations.
    """

    block: Block
    context: LayerContext
    past_positions: Sequence[Positions]
    recorder: ActivationRecorder | None
    layer_hook: LayerHook | None
    remat: bool

    def run(
        self,
        spans: Sequence[Span],
        x: TokenFeatures,
        depth: Depth,
        inputs: LayerInputs,
        output_slots: Int[Array, "shard output"] | None = None,
    ) -> tuple[TokenFeatures, LayerOutputs]:
        """Applies `spans` to `x`, from `depth` on. With `output_slots`, keeps only those tokens."""
        stack, outputs = self, []
        for index, span in enumerate(spans):
            if index == len(spans) - 1 and type(span) is Span and span.depth == 1:
                context, output_slots = self.context._replace(output_slots=output_slots), None
                stack = dataclasses.replace(self, context=context)  # This layer skips the others.
            x, output = span.run(stack, x, depth, inputs.select(index))
            outputs.append(output)
            depth += span.depth
        if output_slots is not None:
            x = gather_tokens(x, output_slots, len(output_slots))
        return x, LayerOutputs(*zip(*outputs, strict=True))

    def run_layer(
        self, x: TokenFeatures, depth: Depth, weights: Params, inputs: LayerInputs
    ) -> tuple[TokenFeatures, LayerOutputs]:
        x = self.context.ops.intervene("residual", depth, x)
        x = constrain(self.layer_hook(depth, x) if self.layer_hook else x, "batch")
        ops = self.context.ops.replace(
            past=list(zip(inputs.past, self.past_positions, strict=True)),
            recorder=self.recorder and self.recorder.restart(inputs.saved),
        )
        context = self.context._replace(ops=ops, depth=jnp.asarray(depth, jnp.int32))
        x, key_value, recorded = call_layer(self.block, weights, x, context, self.remat)
        return x, LayerOutputs(key_value, self.recorder and SavedActivations.concatenate(recorded))

    def scan(self, step: Callable[..., tuple], carry: Any, indices: range, inputs: Any) -> tuple:
        """Scans `step(carry, index, input)` over the leading axis of `inputs`."""
        if not self.layer_hook:
            indexed = jnp.arange(indices.start, indices.stop), inputs
            return jax.lax.scan(lambda carry, x: step(carry, *x), carry, indexed)
        outputs = []
        for index, x in zip(indices, unstack_tree(inputs, len(indices)), strict=True):
            carry, output = step(carry, index, x)
            outputs.append(output)
        return carry, jax.tree.map(lambda *x: jnp.stack(x), *outputs)


def unstack_tree(tree: Any, length: int) -> list[Any]:
    """Returns the `length` slices of `tree` along the leading axis of its arrays."""
    leaves, structure = jax.tree.flatten(tree)
    slices = list(map(jnp.unstack, leaves))
    return [jax.tree.unflatten(structure, [x[index] for x in slices]) for index in range(length)]

"""Recurrent depth: a core of layers runs several times, between a prelude and a coda.

With e the prelude's output, the state starts as s = e, and each loop computes

    s = norm(core(e + [s; e] A))

Input injection follows Huginn (Geiping et al., 2025). With A = 0 and no norm, every loop count
computes the function of the model without loops. Ouro (Zhu et al., 2025) has s = norm(core(s)).

One scan covers `Architecture.loops` slots, each with cache entries of its own. A smaller count is a
traced value, which skips the first slots.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from coconut_jax.model import loop_exit
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.block import Params
from coconut_jax.model.dropout import fold_in
from coconut_jax.model.layer_stack import (
    Depth,
    LayerInputs,
    LayerOutputs,
    LayerStack,
    Span,
    create_spans,
    split_outputs,
    unstack_tree,
)
from coconut_jax.model.loop_exit import ExitState, LoopCache
from coconut_jax.model.norm import Norm
from coconut_jax.model.ops.layer_ops import TokenFeatures

ADAPTER, NORM, GATE = "loop_adapter", "loop_norm", "early_exit_gate"
COUNT = "loop_count"  # An optional entry of a backbone's parameters, which `set_loop_count` adds.
COUNT_STREAM = 2**29  # Separates the draw of the count from the examples' seeds.
NORM_SCALE = 0.5  # So that a state is about as long as an embedding of a model from scratch.


class Carry(NamedTuple):
    state: TokenFeatures
    exit_state: ExitState | None  # Only for an adaptive exit.


class Loop(flax.struct.PyTreeNode):
    """The looped core. It has the interface of a `Span`."""

    core: tuple[Span, ...]
    params: Params  # The backbone's entries that the loop uses, besides its layers.
    architecture: Architecture = flax.struct.field(pytree_node=False)

    @property
    def depth(self) -> int:
        return self.architecture.loops * self.architecture.core_layers

    def run(
        self, stack: LayerStack, x: TokenFeatures, first_depth: Depth, inputs: LayerInputs
    ) -> tuple[TokenFeatures, LayerOutputs]:
        architecture, ops = self.architecture, stack.context.ops
        first_slot = architecture.loops - self.params.get(COUNT, architecture.loops)
        caches, inputs = inputs.past, inputs._replace(past=[cache.layers for cache in inputs.past])

        def run_core(state: TokenFeatures, slot: Depth, inputs: LayerInputs) -> tuple:
            if ADAPTER in self.params:
                both = jnp.concatenate([state, x], axis=-1)
                state = x + ops.dot(both, self.params[ADAPTER]["kernel"], None, ADAPTER)
            depth = first_depth + slot * architecture.core_layers
            state, outputs = stack.run(self.core, state, depth, inputs)
            return self._normalize(state), outputs

        def run_slot(carry: Carry, slot: Depth, inputs: LayerInputs) -> tuple[Carry, tuple]:
            def run() -> tuple[Carry, LayerOutputs]:
                state, outputs = run_core(carry.state, slot, inputs)
                if not carry.exit_state:
                    return Carry(state, None), outputs
                is_last = slot == architecture.loops - 1
                return Carry(
                    *carry.exit_state.update(carry.state, state, outputs, is_last)
                ), outputs

            def skip() -> tuple[Carry, Any]:
                return carry, carry.exit_state.outputs if carry.exit_state else zero_outputs

            is_used = (slot >= first_slot) & (
                not carry.exit_state or carry.exit_state.is_running.any()
            )
            if COUNT not in self.params and not carry.exit_state:
                carry, outputs = run()
            elif stack.layer_hook:  # Its side effects cannot be conditional.
                carry, outputs = jax.tree.map(lambda *x: jnp.where(is_used, *x), run(), skip())
            else:
                carry, outputs = jax.lax.cond(is_used, run, skip)
            return carry, (outputs, carry.state if GATE in self.params else None)

        def create_zero_outputs() -> LayerOutputs:
            unhooked = dataclasses.replace(stack, layer_hook=None)
            first_inputs = jax.tree.map(lambda x: x[0], inputs)
            shapes = jax.eval_shape(lambda: unhooked.run(self.core, x, 0, first_inputs)[1])
            return jax.tree.map(jnp.zeros_like, shapes)

        threshold, exit_state = architecture.exit_threshold, None
        zero_outputs = create_zero_outputs() if threshold or COUNT in self.params else None
        if threshold:
            exit_state = ExitState.create(
                threshold, ops, caches, stack.past_positions, zero_outputs
            )
        carry, (outputs, states) = self._scan(stack, run_slot, Carry(x, exit_state), inputs)
        state, cache = carry.state, LoopCache(outputs.key_values)
        if carry.exit_state:
            cache = cache._replace(loop_counts=loop_exit.to_cache_axes(carry.exit_state.counts))
        if GATE in self.params:
            state, cache = loop_exit.apply_gate(
                self.params[GATE], architecture.exit_probability, ops, states, first_slot, cache
            )
        return state, LayerOutputs(cache, outputs.activations)

    def split_output(self, output: Any) -> list[Any]:
        by_slot = unstack_tree(output, self.architecture.loops)
        return [x for slot_output in by_slot for x in split_outputs(self.core, slot_output)]

    def _normalize(self, state: TokenFeatures) -> TokenFeatures:
        params = self.params["ln_f"] if GATE in self.params else self.params.get(NORM)
        norm = Norm(self.architecture.norm_epsilon, centered=False, parent=None)
        return norm.bind({"params": params})(state) if params else state

    def _scan(self, stack: LayerStack, step: Any, carry: Carry, inputs: LayerInputs) -> tuple:
        """Scans over the slots. Only the last `backprop_loops` of them have a gradient."""
        slots, gradient_count = range(self.architecture.loops), self.architecture.backprop_loops
        if not 0 < gradient_count < len(slots):
            return stack.scan(step, carry, slots, inputs)

        def scan_part(carry: Carry, part: slice) -> tuple:
            return stack.scan(step, carry, slots[part], jax.tree.map(lambda x: x[part], inputs))

        carry, first = jax.lax.stop_gradient(scan_part(carry, slice(-gradient_count)))
        carry, last = scan_part(carry, slice(-gradient_count, None))
        return carry, jax.tree.map(lambda *x: jnp.concatenate(x), first, last)


def create_looped_spans(
    architecture: Architecture, layers: list[Params], params: Params, unroll: bool
) -> Sequence[Any]:
    """Returns the spans of the prelude, the `Loop`, and the spans of the coda."""
    start = architecture.prelude_layers
    stop = start + architecture.core_layers
    prelude, core, coda = (
        create_spans(part, unroll) for part in (layers[:start], layers[start:stop], layers[stop:])
    )
    own = {name: params[name] for name in (ADAPTER, NORM, GATE, COUNT, "ln_f") if name in params}
    return *prelude, Loop(core, own, architecture), *coda


def create_loop_params(architecture: Architecture) -> Params:
    """Returns the initial parameters that the loops of `architecture` add to the backbone."""
    width = architecture.width
    if architecture.family == "ouro":
        return {GATE: {"kernel": np.zeros((width, 1), np.float32), "bias": np.zeros(1, np.float32)}}
    if not architecture.loops:
        return {}
    if not architecture.loop_norm:
        return {ADAPTER: {"kernel": np.zeros((2 * width, width), np.float32)}}
    half = np.eye(width, dtype=np.float32) / 2  # The core's input starts as (s + e) / 2.
    scale = np.full(width, NORM_SCALE, np.float32)
    return {ADAPTER: {"kernel": np.vstack([half, -half])}, NORM: {"scale": scale}}


def set_loop_count(params: Params, count: Int[Array | np.ndarray, ""]) -> Params:
    """Returns `params`, in which every backbone runs `count` loops. No program is recompiled."""
    nested = {k: set_loop_count(v, count) for k, v in params.items() if isinstance(v, dict)}
    return params | nested | ({COUNT: count} if ADAPTER in params or GATE in params else {})


def draw_loop_count(architecture: Architecture, seed: UInt32[Array, ""]) -> Int[Array, ""]:
    """Returns an update's count, which is uniform from `min_loops` to `loops`."""
    choice_count = architecture.loops - architecture.min_loops + 1
    return architecture.min_loops + (fold_in(seed, COUNT_STREAM) % choice_count).astype(jnp.int32)

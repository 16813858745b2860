"""The exact gradient of the scan over thoughts, at a lower cost than that of autodiff.

For every thought, autodiff would accumulate a gradient of all weights and one of the question's
cache, and would store a copy of the thoughts' cache. But only the gradients of the thoughts are
sequential. A reverse scan computes those, and with them the cotangent of every matmul result. One
pass over all thoughts then gives the other gradients. Both reuse the forward scan's activations.

`d_x` is the gradient of the loss with respect to `x`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from coconut_jax.model.attention import Cache, LayerCaches
from coconut_jax.model.transformer import Activations, ForwardPass
from coconut_jax.thinking.context import (
    HiddenState,
    ThoughtContext,
    Thoughts,
)

ScanOutput = tuple[Thoughts, Cache]  # The hidden states and the cache of the thought positions.
Residuals = tuple[ThoughtContext, HiddenState, ScanOutput, Activations]


def defer_weight_gradients(
    scan: Callable[[ThoughtContext, HiddenState], tuple[ScanOutput, Activations]],
) -> Callable[[ThoughtContext, HiddenState], ScanOutput]:
    """Returns `scan` without its activations, and with the custom VJP of this module."""

    def forward(context: ThoughtContext, first_input: HiddenState) -> tuple[ScanOutput, Residuals]:
        output, activations = scan(context, first_input)
        return output, (context, first_input, output, activations)

    deferred = jax.custom_vjp(lambda context, first_input: scan(context, first_input)[0])
    deferred.defvjp(forward, _backward)
    return deferred


def _backward(residuals: Residuals, d_output: ScanOutput) -> tuple[ThoughtContext, HiddenState]:
    context, first_input, (hidden, cache), activations = residuals
    d_hidden_direct, d_cache = d_output
    thoughts = context.make_all_thoughts(hidden)
    inputs = jnp.concatenate([first_input[:, None], thoughts[:, :-1]], axis=1)
    paged_context = context.paginate_question()

    def backpropagate_position(
        carry: tuple[HiddenState, LayerCaches], position: tuple[Array, Activations]
    ) -> tuple[tuple[HiddenState, LayerCaches], tuple[ForwardPass, HiddenState]]:
        """Computes the gradient of one position's input from that of its thought."""
        (d_thought, d_layers), (index, saved) = carry, position
        _, pull_back = jax.vjp(lambda state: context.make_thought(state, index), hidden[:, index])
        d_hidden = d_hidden_direct[:, index] + pull_back(d_thought)[0]
        d_key_values = jax.tree.map(lambda d: d[..., index, None, :], d_layers)

        def run_position(x: HiddenState, layers: LayerCaches, saved: Activations) -> tuple:
            # The final cache is valid for every position, since a query masks the later entries.
            return paged_context.run_position(x, index, cache._replace(layers=layers), saved)[:2]

        _, pull_back = jax.vjp(run_position, inputs[:, index], cache.layers, saved)
        d_input, d_attended, d_activations = pull_back((d_hidden, d_key_values))
        d_position = ForwardPass(d_hidden, d_key_values, d_activations)
        return (d_input, optax.tree.add(d_layers, d_attended)), (d_position, d_thought)

    def run_independently(context: ThoughtContext) -> tuple[ForwardPass, Array]:
        """Runs all positions with a stop-gradient after each matmul, whose cotangent is known."""

        def run_position(x: HiddenState, index: Array, saved: Activations) -> ForwardPass:
            return context.run_position(x, index, cache, saved, propagates_gradient=False)

        outputs = jax.vmap(run_position, in_axes=(1, 0, 0))(inputs, context.indices, activations)
        return outputs, context.make_all_thoughts(hidden).swapaxes(0, 1)

    (d_first_input, _), cotangents = jax.lax.scan(
        backpropagate_position,
        (jnp.zeros_like(first_input), d_cache.layers),
        (context.indices, activations),
        reverse=True,
    )
    (d_context,) = jax.vjp(run_independently, context)[1](cotangents)
    return d_context, d_first_input

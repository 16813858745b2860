"""Thoughts that need no scan: fixed vectors, optionally refined by Jacobi iteration."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coconut_jax.model.dropout import fold_in_optional
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.context import ExampleSeeds, Patch, ThoughtContext, Thoughts
from coconut_jax.thinking.rollout import Prefill, Rollout, prefill_question, think
from coconut_jax.tokens.batching import Prompt

Trajectory = Float[Array, "iteration batch thought width"]  # The initial thoughts come first.


def think_in_parallel(
    model: Transformer,
    prompt: Prompt,
    thoughts: Thoughts,
    seeds: ExampleSeeds = None,
    patch: Patch | None = None,
    iterations: int = 0,
    question: Prefill | None = None,
) -> Rollout:
    """Prefills the question, and runs all thought positions in one forward pass.

    Args:
        model, prompt, seeds, patch: As for `think`.
        thoughts: Vectors that are known in advance, such as pause embeddings.
        iterations: How many times each thought is replaced by the preceding hidden state. After n
            iterations, the first n thoughts equal those of `think`.
        question: The prefill of `prompt`, if it is already computed.
    """
    if thoughts.shape[1] == 0:
        return think(model, prompt, seeds)
    question = question or prefill_question(model, prompt, seeds)
    first_input = model.embed(prompt.last_token[:, None])
    context = ThoughtContext.create(model, prompt, question.cache, seeds, patch)
    if iterations:
        thoughts, source_hidden = _iterate_thoughts(context, first_input, thoughts, iterations)
    elif patch:
        thoughts = patch.apply(thoughts)
    inputs = jnp.concatenate([first_input, thoughts], axis=1)
    hidden, cache = context.run_all_positions(inputs[:, :-1])
    return Rollout(question, inputs, source_hidden if iterations else hidden, prompt.thinks, cache)


def _iterate_thoughts(
    context: ThoughtContext,
    first_input: Float[Array, "batch 1 width"],
    initial_thoughts: Thoughts,
    iterations: int,
) -> tuple[Thoughts, Thoughts]:
    """Returns the thoughts after `iterations`, and the hidden states that they were made from.

    A patched thought follows its unpatched trajectory, shifted to end at the patch's vector. So a
    thought that is patched with itself changes nothing, even before the iteration has converged.
    """

    def iterate(patch: Patch | None, vectors: Trajectory | None) -> tuple[Trajectory, Thoughts]:
        def get_patch(index: Array | int) -> Patch | None:
            return (
                patch._replace(vectors=vectors[index]) if patch and vectors is not None else patch
            )

        def update(carry: tuple[Thoughts, Thoughts], index: Array) -> tuple[tuple, Thoughts]:
            seeds = fold_in_optional(context.seeds, index)  # Each iteration has its own dropout.
            current = context.replace(seeds=seeds, patch=get_patch(index))
            inputs = jnp.concatenate([first_input, carry[0][:, :-1]], axis=1)
            hidden, _ = current.run_all_positions(inputs)
            thoughts = current.make_all_thoughts(hidden)
            return (thoughts, hidden), thoughts

        first_patch = get_patch(0)
        first = first_patch.apply(initial_thoughts) if first_patch else initial_thoughts
        (_, hidden), later = jax.lax.scan(update, (first, first), 1 + jnp.arange(iterations))
        return jnp.concatenate([first[None], later]), hidden

    patch = context.patch
    trajectory, hidden = iterate(patch and patch._replace(mask=jnp.zeros_like(patch.mask)), None)
    if patch:
        shifted = patch.vectors + (trajectory - trajectory[-1])
        unpatched = trajectory, hidden
        trajectory, hidden = jax.lax.cond(
            patch.mask.any(), lambda: iterate(patch, shifted), lambda: unpatched
        )
    return trajectory[-1], hidden

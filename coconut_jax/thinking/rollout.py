"""Coconut's forward pass: prefill the question, scan the thoughts, run the text.

Training, decoding and analysis all call `think`, and then `read_text`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.model.attention import MASKED_POSITION, Cache
from coconut_jax.model.layer_stack import LayerHook
from coconut_jax.model.ops.packing import Packing, gather_tokens
from coconut_jax.model.transformer import Activations, Params, Transformer
from coconut_jax.thinking.context import (
    ExampleSeeds,
    FeedbackFunction,
    HiddenState,
    Patch,
    ThoughtContext,
    Thoughts,
    return_unchanged,
)
from coconut_jax.thinking.gradient import defer_weight_gradients
from coconut_jax.thinking.halting import HaltingRule, loop_until_halted
from coconut_jax.tokens.batching import Batch, Prompt


class Prefill(NamedTuple):
    """The result of the forward pass over the questions."""

    hidden: Float[Array, "batch question width"]
    cache: Cache
    length: Int[Array, " batch"]
    packed_shape: tuple[int, ...]  # The number of shards, and the token capacity of each.


class Rollout(NamedTuple):
    """A batch after its thoughts, and before its text.

    Attributes:
        question: The prefill.
        inputs: The embedding of the prompt's last token, and then each thought.
        hidden: The hidden state that each thought was made from.
        thinks: The thought mask: true for the thoughts that a row uses.
        thought_cache: The keys and values of the inputs that produced the thoughts, if any.
        layer_hook: The `LayerHook` for the forward pass over the text, if any.
    """

    question: Prefill
    inputs: Float[Array, "batch 1+thought width"]
    hidden: Thoughts
    thinks: Bool[Array, "batch thought"]
    thought_cache: Cache | None = None
    layer_hook: LayerHook | None = None

    @property
    def thoughts(self) -> Thoughts:
        return self.inputs[:, 1:]

    @property
    def past(self) -> tuple[Cache, ...]:
        """The caches that the text attends to, with the entries of unused thoughts masked."""
        if self.thought_cache is None:
            return (self.question.cache,)
        positions = jnp.where(self.thinks, self.thought_cache.positions, MASKED_POSITION)
        return self.question.cache, self.thought_cache._replace(positions=positions)


def think(
    model: Transformer,
    prompt: Prompt,
    seeds: ExampleSeeds = None,
    *,
    between: FeedbackFunction = return_unchanged,
    own_params: Params | None = None,
    patch: Patch | None = None,
    halting: HaltingRule | None = None,
) -> Rollout:
    """Prefills the question, and computes the thoughts one after another.

    Args:
        model: The backbone, bound to its weights.
        prompt: The questions, and each one's thought mask.
        seeds: Each example's dropout seed. None turns dropout off.
        between: The feedback function, which turns a hidden state into the next input.
        own_params: The parameters of `between`.
        patch: Replaces some thoughts. The later thoughts are computed from the replacements.
        halting: Lets rows use fewer thoughts than `prompt` allows. The result has no gradient.
    """
    question = prefill_question(model, prompt, seeds)
    first_input = model.embed(prompt.last_token[:, None])
    if prompt.thinks.shape[1] == 0:
        return Rollout(question, first_input, first_input[:, :0], prompt.thinks)

    context = ThoughtContext.create(
        model, prompt, question.cache, seeds, patch, between, own_params
    )
    thought_mask = prompt.thinks
    if halting:
        *_, hidden, cache, thought_mask = loop_until_halted(context, first_input[:, 0], halting)
    else:
        hidden, cache = defer_weight_gradients(scan_thoughts)(context, first_input[:, 0])
    inputs = jnp.concatenate([first_input, context.make_all_thoughts(hidden)], axis=1)
    return Rollout(question, inputs, hidden, thought_mask, cache)


def prefill_question(
    model: Transformer, prompt: Prompt, seeds: ExampleSeeds = None, prefix: Cache | None = None
) -> Prefill:
    """Runs the backbone on the prompt, except its last token, in one forward pass.

    If the hidden states go unused, XLA reduces the last layer to its keys and values.

    Args:
        prefix: The cache of one text that precedes every question.
    """
    if prompt.distinct:  # Such rows have no dropout, so `seeds` have no effect.
        tokens, length, slots = prompt.distinct
        distinct = prompt._replace(
            question=tokens, length=length, packed_indices=slots, distinct=None
        )
        hidden, cache, *_ = prefill_question(model, distinct, prefix=prefix)
        copies = len(prompt.length) // len(length)
        hidden, cache = hidden.repeat(copies, axis=0), cache.repeat_rows(copies)
        return Prefill(hidden, cache, prompt.length, prompt.packed_indices.shape)
    indices = jnp.broadcast_to(jnp.arange(prompt.question.shape[1]), prompt.question.shape)
    is_token = indices < prompt.length[:, None]
    positions = indices + (prefix.positions < MASKED_POSITION).sum() if prefix else indices
    packing = Packing.from_indices(prompt.packed_indices, is_token)
    past = [prefix] if prefix else []
    hidden, key_values = model(model.embed(prompt.question), positions, past, seeds, packing)
    cache = Cache(key_values, jnp.where(is_token, positions, MASKED_POSITION))
    return Prefill(hidden, cache, prompt.length, prompt.packed_indices.shape)


def scan_thoughts(
    context: ThoughtContext, first_input: HiddenState
) -> tuple[tuple[Thoughts, Cache], Activations]:
    """Feeds each last hidden state back as the next input.

    Returns:
        The hidden states and the cache of the thought positions, and their activations, which only
        the gradient uses.
    """
    empty_cache = context.question_cache.create_empty(context.positions)
    context = context.paginate_question()

    def compute_next_thought(carry: tuple[HiddenState, Cache], index: Array) -> tuple[tuple, tuple]:
        previous_thought, cache = carry
        hidden, key_values, activations = context.run_position(previous_thought, index, cache)
        thought = context.make_thought(hidden, index)
        return (thought, cache.update(index, key_values)), (hidden, activations)

    (_, cache), (hidden, activations) = jax.lax.scan(
        compute_next_thought, (first_input, empty_cache), context.indices
    )
    return (hidden.swapaxes(0, 1), cache), activations


def read_text(
    model: Transformer,
    rollout: Rollout,
    text: Int[Array, "batch text"],
    seeds: ExampleSeeds = None,
    packing: Packing | None = None,
) -> tuple[Float[Array, "batch text+1 width"], Cache]:
    """Runs the backbone on the last thought and `text`, in one forward pass.

    A row without thoughts has the prompt's last token as its first input instead.

    Returns:
        The hidden states and their cache. Hidden state i predicts token i of `text`.
    """
    thought_count = rollout.thinks.sum(1)
    last_input = jnp.take_along_axis(rollout.inputs, thought_count[:, None, None], axis=1)
    inputs = jnp.concatenate([last_input, model.embed(text)], axis=1)
    positions = (rollout.question.length + thought_count)[:, None] + jnp.arange(inputs.shape[1])
    hidden, key_values = model(inputs, positions, rollout.past, seeds, packing, rollout.layer_hook)
    return hidden, Cache(key_values, positions)


def read_joined_rows(
    model: Transformer, batch: Batch, seeds: ExampleSeeds = None
) -> Float[Array, "shard token width"]:
    """Runs rows without thoughts in one causal pass, which equals `think` and then `read_text`.

    Returns:
        The hidden states that predict the targets at `batch.scored_indices`.
    """
    assert batch.joined
    tokens, length, packed_indices = batch.joined
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    packing = Packing.from_indices(packed_indices, positions < length[:, None])
    text_positions = batch.prompt.length[:, None] + jnp.arange(batch.text.shape[1])
    text_slots = jnp.take_along_axis(packing.unpacked_indices, text_positions, 1, mode="clip")
    slots = gather_tokens(text_slots, batch.scored_indices, len(packed_indices))
    return model(model.embed(tokens), positions, (), seeds, packing, output_slots=slots)[0]

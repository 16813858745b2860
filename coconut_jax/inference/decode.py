"""Batched autoregressive decoding with a KV cache, entirely inside `jax.jit`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.model.attention import MASKED_POSITION, Cache, LayerCaches
from coconut_jax.model.interventions import INTERVENTION
from coconut_jax.model.loop_exit import get_loop_cache
from coconut_jax.model.ops.paged_cache import paginate_cache
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.thinking.context import ExampleSeeds, HiddenState, Patch, Thoughts
from coconut_jax.thinking.rollout import Rollout, read_text
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt

TOP_TOKEN_COUNT = 5


class StopCriteria(NamedTuple):
    """When the generation of a row stops. It also stops at the end of the model's context.

    Attributes:
        tokens: The ids of the stop tokens.
        limit: The maximum number of generated tokens.
        required_count: The number of generated stop tokens at which a row stops.
        suppressed_token_ids: The ids of the tokens that are never generated.
    """

    tokens: tuple[int, ...]
    limit: int
    required_count: int = 1
    suppressed_token_ids: tuple[int, ...] = ()


class Decoded(NamedTuple):
    tokens: Int[Array, "batch limit"]  # The generated tokens, and -1 after a row has stopped.
    thoughts: Int[Array, " batch"]  # The number of thoughts that each row used.
    thought_tokens: Int[Array, "batch thought top_k"]  # The output head's top tokens.
    thought_probabilities: Float[Array, "batch thought top_k"]
    mean_loops: Float[Array, " batch"]  # With an exit rule, over each row's positions. Otherwise 0.


class Choice(NamedTuple):
    """A sampler's decision at one position.

    Attributes:
        tokens: Each row's next token, or -1 to stop that row.
        inputs: The next input vectors. By default, the embeddings of `tokens`.
        carry: Any arrays that the sampler needs at the next position, as `DecodeState.carry`.
    """

    tokens: Int[Array, " batch"]
    inputs: HiddenState | None = None
    carry: Any = None


class DecodeState(NamedTuple):
    """The carry of the decoding loop.

    Attributes:
        length: The number of generated tokens. The last has had no forward pass yet.
        tokens: The generated tokens, and then -1.
        cache: The KV cache of the generated tokens, except the last two.
        pending_key_values: The keys and values of the second last token. The next step stores them
            before its forward pass, since XLA would copy a cache that is updated after its use.
        inputs, carry: Those of the sampler's last `Choice`, or None at the first token.
    """

    length: Int[Array, ""]
    tokens: Int[Array, "batch limit"]
    cache: Cache
    pending_key_values: LayerCaches
    inputs: HiddenState | None = None
    carry: Any = None

    def get_full_cache(self) -> Cache:
        """Returns `cache` with `pending_key_values` stored."""
        return self.cache.update(jnp.maximum(self.length - 2, 0), self.pending_key_values)


Logits = Float[Array, "batch vocabulary"]
TokenSampler = Callable[[Logits, DecodeState], Choice]


def choose_greedy_tokens(logits: Logits, state: DecodeState) -> Choice:
    return Choice(logits.argmax(-1))


def suppress_tokens(logits: Float[Array, "... vocabulary"], tokens: Sequence[int]) -> Array:
    for token in tokens:  # These selections fuse. A scatter would copy all logits.
        logits = jnp.where(jnp.arange(logits.shape[-1]) == token, -jnp.inf, logits)
    return logits


def generate_tokens(
    model: Transformer,
    past: Sequence[Cache],
    hidden: HiddenState,
    position: Int[Array, " batch"],
    stop_criteria: StopCriteria,
    sampler: TokenSampler = choose_greedy_tokens,
    mapped_axes: tuple[str, ...] = (),
) -> DecodeState:
    """Generates tokens until every row meets `stop_criteria`, and returns the final state.

    Args:
        model: The backbone, bound to its weights.
        past: The KV caches of all earlier positions.
        hidden: The hidden state that predicts the first token.
        position: The position of that token.
        stop_criteria: When a row stops, and which tokens are suppressed.
        sampler: Chooses each token from its logits.
        mapped_axes: The axis names of any enclosing `jax.vmap`. The loop then ends for all mapped
            entries at once, and so need not copy its cache at every iteration.
    """
    positions = position[:, None] + jnp.arange(stop_criteria.limit)
    max_length = model.architecture.context - position

    def choose_next_token(hidden: HiddenState, state: DecodeState) -> Choice:
        return sampler(
            suppress_tokens(model.logits(hidden), stop_criteria.suppressed_token_ids), state
        )

    def is_unfinished(state: DecodeState) -> Bool[Array, " batch"]:
        has_stopped = (
            jnp.isin(state.tokens, jnp.array(stop_criteria.tokens, int)).sum(1)
            >= stop_criteria.required_count
        )
        return ~has_stopped & (state.length < max_length) & (state.tokens[:, state.length - 1] >= 0)

    def should_continue(state: DecodeState) -> Bool[Array, ""]:
        unfinished_count = jax.lax.psum(is_unfinished(state).sum(), mapped_axes)
        return (state.length < stop_criteria.limit) & (unfinished_count > 0)

    def decode_step(state: DecodeState) -> DecodeState:
        length, tokens, inputs = state.length, state.tokens, state.inputs
        cache = state.get_full_cache()
        if inputs is None:
            inputs = model.embed(jnp.maximum(tokens[:, length - 1], 0))
        hidden, key_values = model(inputs[:, None], positions[:, length - 1, None], (*past, cache))
        choice = choose_next_token(hidden[:, 0], state)
        tokens = tokens.at[:, length].set(jnp.where(is_unfinished(state), choice.tokens, -1))
        return DecodeState(length + 1, tokens, cache, key_values, choice.inputs, choice.carry)

    cache = past[-1].create_empty(positions)
    empty_key_values = past[-1].create_empty(positions[:, :1]).layers
    empty_state = DecodeState(jnp.int32(0), jnp.full(positions.shape, -1), cache, empty_key_values)
    choice = choose_next_token(hidden, empty_state)
    tokens = empty_state.tokens.at[:, 0].set(choice.tokens)
    initial_state = DecodeState(
        jnp.int32(1), tokens, cache, empty_key_values, choice.inputs, choice.carry
    )
    return jax.lax.while_loop(should_continue, decode_step, initial_state)


def generate_after_thoughts(
    model: Transformer,
    rollout: Rollout,
    suffix: Int[Array, "batch suffix"],
    stop_criteria: StopCriteria,
    sampler: TokenSampler = choose_greedy_tokens,
    mapped_axes: tuple[str, ...] = (),
) -> DecodeState:
    """Runs a forward pass on `suffix` after `rollout`, and then calls `generate_tokens`."""
    hidden, suffix_cache = read_text(model, rollout, suffix)
    if not mapped_axes:  # With samples, each would need a copy of its query for every page.
        question = rollout.question
        paged_cache = paginate_cache(question.cache, *question.packed_shape)
        rollout = rollout._replace(question=question._replace(cache=paged_cache))
    past, position = (*rollout.past, suffix_cache), suffix_cache.positions[:, -1] + 1
    return generate_tokens(
        model, past, hidden[:, -1], position, stop_criteria, sampler, mapped_axes
    )


def start_reply(
    model: Transformer,
    thinker: Thinker,
    params: Params,
    prompt: Prompt,
    patch: Patch | None,
    seeds: ExampleSeeds = None,
) -> tuple[Transformer, Rollout]:
    """Computes the thoughts. Returns them, and the model bound to the weights for the text."""
    intervention = patch.intervention if patch else None

    def add_intervention(thought_counts: Int[Array, " batch"]) -> Params:
        if not intervention:
            return params
        starts = 1 + jnp.stack([prompt.length, prompt.length + thought_counts], axis=1)
        entry = {INTERVENTION: intervention.replace(starts=starts)}
        return thinker.with_backbone(params, thinker.get_backbone_params(params) | entry)

    patch = patch and patch._replace(intervention=None)
    rollout = thinker.think(model, add_intervention(prompt.thinks.sum(1)), prompt, seeds, patch)
    # A thinker that halts has used fewer thoughts, so its text starts earlier.
    backbone = thinker.get_backbone_params(add_intervention(rollout.thinks.sum(1)))
    return model.with_params(model.prepare_params(backbone)), rollout


def decode(
    model: Transformer,
    thinker: Thinker,
    stop_criteria: StopCriteria,
    params: Params,
    prompt: Prompt,
    suffix: Int[Array, "batch suffix"],
    patch: Patch | None = None,
    sampler: TokenSampler = choose_greedy_tokens,
    mapped_axes: tuple[str, ...] = (),
    seeds: ExampleSeeds = None,
) -> Decoded:
    """Computes the thoughts of `prompt`, runs a forward pass on `suffix`, and generates tokens.

    `patch` replaces some thoughts, and `seeds` turn on the thinker's own randomness. `sampler` and
    `mapped_axes` are passed to `generate_tokens`.
    """
    model, rollout = start_reply(model.with_dropout(0), thinker, params, prompt, patch, seeds)
    state = generate_after_thoughts(model, rollout, suffix, stop_criteria, sampler, mapped_axes)
    top_probabilities, top_tokens = jax.lax.top_k(
        jax.nn.softmax(model.logits(rollout.thoughts)), TOP_TOKEN_COUNT
    )
    mean_loops = _average_loop_counts(rollout, state)
    return Decoded(state.tokens, rollout.thinks.sum(1), top_tokens, top_probabilities, mean_loops)


def _average_loop_counts(rollout: Rollout, state: DecodeState) -> Float[Array, " batch"]:
    """Returns the mean loop count of each row's question, thoughts and generated tokens."""
    caches = *rollout.past, state.get_full_cache()
    counts: list[Any] = [get_loop_cache(cache).loop_counts for cache in caches]
    if counts[0] is None:
        return jnp.zeros(len(state.tokens))
    has_successor = jnp.pad(state.tokens[:, 1:] >= 0, ((0, 0), (0, 1)))  # So it had a forward pass.
    is_used = jnp.hstack([*(x.positions < MASKED_POSITION for x in rollout.past), has_successor])
    total = jnp.concatenate(counts, axis=2)[:, 0, :, 0].sum(1, where=is_used)
    return total / jnp.maximum(is_used.sum(1), 1)


def compute_thoughts(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Int[Array, "batch suffix"],
    patch: Patch | None = None,
) -> Thoughts:
    """Returns the thought vectors of `prompt`. It has the signature that `map_rows` requires."""
    return start_reply(model, thinker.with_fixed_count(), params, prompt, patch)[1].thoughts

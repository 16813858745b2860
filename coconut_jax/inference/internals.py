"""Device functions that look inside a model. Most have the signature that `map_rows` requires.

A `Text` is a reply that follows the thoughts and the suffix, as in teacher forcing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from coconut_jax.inference.decode import start_reply
from coconut_jax.model.ops.saved_activations import ActivationRecorder
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.thinking.context import Patch, Thoughts
from coconut_jax.thinking.rollout import read_text
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt, Tensor

Suffix = Int[Array, "batch suffix"]


class Text(NamedTuple):
    tokens: Int[Tensor, "batch token"]  # Padded with zeros.
    length: Int[Tensor, " batch"]


class Activations(NamedTuple):
    """The activations at each row's question, thoughts, suffix and reply, and then at padding."""

    hidden_states: Float[Array, "batch layer+1 position width"]
    attentions: Float[Array, "batch layer head position position"]
    thought_counts: Int[Array, " batch"]


def compute_activations(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Suffix,
    patch: Patch,
    reply: Text,
) -> Activations:
    """Computes the thoughts, and then runs all input positions in one causal forward pass."""
    model, rollout = start_reply(model, thinker, params, prompt, patch)
    row_indices = jnp.arange(len(suffix))[:, None]
    text = jnp.concatenate([suffix, reply.tokens], axis=1)
    inputs = jnp.concatenate([model.embed(prompt.question), rollout.inputs, model.embed(text)], 1)
    is_question_token = jnp.arange(prompt.question.shape[1]) < prompt.length[:, None]
    is_prompt_end = jnp.ones((len(text), 1), bool)
    is_input = jnp.hstack(
        [is_question_token, is_prompt_end, rollout.thinks, jnp.ones(text.shape, bool)]
    )
    inputs = inputs[row_indices, jnp.argsort(~is_input, axis=1, stable=True)]
    thought_counts, states = rollout.thinks.sum(1), []
    # The positions that `read_text` runs, which are those that a method's `layer_hook` expects.
    text_positions = (prompt.length + thought_counts)[:, None] + jnp.arange(1 + text.shape[1])

    def collect_state(depth: int, x: Array) -> Array:
        if rollout.layer_hook:
            replaced = rollout.layer_hook(depth, x[row_indices, text_positions])
            x = x.at[row_indices, text_positions].set(replaced)
        states.append(x)
        return x

    positions = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape[:2])
    output = model.run_layers(
        inputs, positions, layer_hook=collect_state, recorder=ActivationRecorder()
    )
    assert output.activations
    layers = model.list_by_depth(output.activations.layers)
    weights = jax.nn.softmax(jnp.stack([layer.get_attention_scores() for layer in layers], axis=1))
    return Activations(jnp.stack([*states, output.hidden], 1), weights, thought_counts)


def compute_thought_states(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Suffix,
    patch: Patch,
) -> Float[Array, "batch layer thought width"]:
    """Returns each layer's input at the positions whose inputs are the thoughts."""
    no_reply = Text(suffix[:, :0], jnp.zeros(len(suffix), int))
    states = compute_activations(model, thinker, None, params, prompt, suffix, patch, no_reply)[0]
    positions = prompt.length[:, None] + 1 + jnp.arange(prompt.thinks.shape[1])
    return jnp.take_along_axis(states[:, :-1], positions[:, None, :, None], axis=2, mode="clip")


def compute_reply_log_probs(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Suffix,
    patch: Patch,
    reply: Text,
) -> Float[Array, " batch"]:
    model, rollout = start_reply(model, thinker, params, prompt, patch)
    hidden, _cache = read_text(model, rollout, jnp.hstack([suffix, reply.tokens[:, :-1]]))
    logits = model.logits(hidden[:, suffix.shape[1] :])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, reply.tokens)
    return -losses.sum(1, where=jnp.arange(losses.shape[1]) < reply.length[:, None])


def compute_thought_gradients(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Suffix,
    patch: Patch,
    reply: Text,
) -> Thoughts:
    """Returns the total derivative of each reply's log-probability with respect to each thought.

    A model that halts keeps the thought counts that it chooses. Its unused thoughts get zeros.
    """
    fixed_thinker = thinker.with_fixed_count()
    if fixed_thinker != thinker:
        prompt = prompt._replace(
            thinks=start_reply(model, thinker, params, prompt, patch)[1].thinks
        )

    def sum_log_probs(offsets: Thoughts) -> Float[Array, ""]:
        shifted = patch._replace(vectors=patch.vectors + offsets, noise=offsets)
        return compute_reply_log_probs(
            model, fixed_thinker, None, params, prompt, suffix, shifted, reply
        ).sum()

    return jax.grad(sum_log_probs)(jnp.zeros_like(patch.vectors))


def apply_output_head(
    model: Transformer,
    thinker: Thinker,
    normalize: bool,
    params: Params,
    vectors: Float[Array, "row width"],
) -> Float[Array, "row vocabulary"]:
    model = model.with_params(thinker.get_backbone_params(params))
    return model.logits(model.ln_f(vectors) if normalize else vectors)

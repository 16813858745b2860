"""Soft Thinking for a pretrained model: it reasons in mixtures of tokens, and then answers in text.

The text shows each mixture's argmax token. Thinking ends at the model's end mark, such as
</think>. A model without one thinks until it ends its reply.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from coconut_jax.inference.decode import Choice, Logits
from coconut_jax.model.dropout import draw_gumbel
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.soft import TEMPERATURE, Mixture
from coconut_jax.tools.prompting.calls import SoftThinking

END_MARK = "</think>"
COLD_ENTROPY = 0.01  # In nats. A thought with less entropy counts towards Cold Stop.


class SoftState(NamedTuple):
    is_thinking: Bool[Array, " batch"]
    cold_count: Int[Array, " batch"]  # The number of consecutive thoughts with low entropy.


def choose_soft_token(
    model: Transformer,
    options: SoftThinking,
    end_token: int,
    logits: Logits,
    state: SoftState | None,
    seeds: UInt32[Array, " batch"],
) -> Choice:
    """Returns the next mixture of each row that is thinking, and the greedy token of the others."""
    state = state or SoftState(jnp.ones(len(logits), bool), jnp.zeros(len(logits), int))
    entropy = jax.scipy.special.entr(jax.nn.softmax(logits / TEMPERATURE)).sum(-1)
    cold_count = jnp.where(entropy < COLD_ENTROPY, state.cold_count + 1, 0)
    mixture = Mixture.from_logits(logits, options.token_count)
    if options.gumbel_temperature:
        noisy_logits = mixture.logits + draw_gumbel(seeds, mixture.logits.shape[-1])
        mixture = mixture._replace(logits=noisy_logits / options.gumbel_temperature)
    top_token = jnp.take_along_axis(mixture.tokens, mixture.logits.argmax(-1)[:, None], 1)[:, 0]
    if options.cold_stop:
        top_token = jnp.where(cold_count >= options.cold_stop, end_token, top_token)
    tokens = jnp.where(state.is_thinking, top_token, logits.argmax(-1))
    is_thinking = state.is_thinking & (tokens != end_token)
    inputs = jnp.where(is_thinking[:, None], mixture.embed(model), model.embed(tokens))
    return Choice(tokens, inputs, SoftState(is_thinking, cold_count))

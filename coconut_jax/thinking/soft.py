"""Soft Thinking (Zhang et al., 2025): a thought is a probability-weighted mean of embeddings."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from coconut_jax.model.ops.matmul import einsum
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.context import HiddenState, Slot
from coconut_jax.thinking.thinker import Thinker

MAX_SOFT_TOKENS = 256
TEMPERATURE, TOP_K, TOP_P, MIN_P = 0.6, 30, 0.95, 0.001  # The authors' values.


class Mixture(NamedTuple):
    """The tokens of one soft thought. Their weights are the softmax of `logits`."""

    tokens: Int[Array, "batch token"]
    logits: Float[Array, "batch token"]

    @classmethod
    def from_logits(cls, logits: Float[Array, "batch vocabulary"], token_count: int) -> "Mixture":
        """Applies the temperature and the filters, and keeps at most `token_count` tokens."""
        candidate_count = min(max(TOP_K, token_count), logits.shape[-1])
        logits, tokens = jax.lax.top_k(logits / TEMPERATURE, candidate_count)
        probabilities = jax.nn.softmax(logits)
        is_kept = (probabilities.cumsum(-1) - probabilities < TOP_P) & (
            probabilities >= MIN_P * probabilities[:, :1]
        )
        return cls(tokens[:, :token_count], jnp.where(is_kept, logits, -jnp.inf)[:, :token_count])

    def embed(self, model: Transformer) -> HiddenState:
        return einsum("bt,btd->bd", jax.nn.softmax(self.logits), model.embed(self.tokens))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftThinker(Thinker):
    top_k: int  # The maximum number of tokens in a thought. With 1, thinking is greedy decoding.

    def between(self, hidden: HiddenState, slot: Slot) -> HiddenState:
        return Mixture.from_logits(slot.model.logits(hidden), self.top_k).embed(slot.model)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HaltingSoftThinker(SoftThinker):
    stop_token: int  # The thoughts end where this token is the most likely one.

    keeps_last_thought: ClassVar[bool] = False

    def should_halt(self, hidden: HiddenState, slot: Slot) -> Bool[Array, " batch"]:
        return slot.model.logits(hidden).argmax(-1) == self.stop_token

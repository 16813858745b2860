"""The loop over thoughts for a model that decides when to stop. It has no gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from coconut_jax.model.attention import MASKED_POSITION, Cache
from coconut_jax.runtime.errors import CoconutError, describe_value
from coconut_jax.thinking.context import HiddenState, Slot, ThoughtContext, Thoughts


class HaltingRule(NamedTuple):
    """When a row stops thinking.

    Attributes:
        should_halt: Receives the hidden state that a thought is made from.
        keeps_last_thought: Whether a row that halts still uses that thought.
    """

    should_halt: Callable[[HiddenState, Slot], Bool[Array, " batch"]]
    keeps_last_thought: bool


class LoopState(NamedTuple):
    thought_index: Int[Array, ""]
    next_input: HiddenState
    is_thinking: Bool[Array, " batch"]
    hidden: Thoughts  # Zeros after the last iteration.
    cache: Cache
    thought_mask: Bool[Array, "batch thought"]


def loop_until_halted(
    context: ThoughtContext, first_input: HiddenState, rule: HaltingRule
) -> LoopState:
    """Computes thoughts as `scan_thoughts` does, and exits as soon as every row has halted."""
    empty_cache = context.question_cache.create_empty(context.positions)
    context, is_allowed = context.paginate_question(), context.positions < MASKED_POSITION
    allowed_counts = is_allowed.sum(1)

    def compute_next_thought(state: LoopState) -> LoopState:
        index = state.thought_index
        hidden, key_values, _ = context.run_position(state.next_input, index, state.cache)
        halts = rule.should_halt(hidden, context.create_slot(index))
        if getattr(halts, "shape", None) != hidden.shape[:1] or halts.dtype != bool:
            raise CoconutError(
                f"should_halt should return a boolean for each row, not {describe_value(halts)}."
            )
        is_used = state.is_thinking & (rule.keeps_last_thought | ~halts)
        return LoopState(
            index + 1,
            context.make_thought(hidden, index),
            state.is_thinking & ~halts & (index + 1 < allowed_counts),
            state.hidden.at[:, index].set(hidden),
            state.cache.update(index, key_values),
            state.thought_mask.at[:, index].set(is_used),
        )

    initial_state = LoopState(
        jnp.int32(0),
        first_input,
        allowed_counts > 0,
        jnp.zeros((*is_allowed.shape, first_input.shape[-1])),
        empty_cache,
        jnp.zeros_like(is_allowed),
    )
    return jax.lax.while_loop(
        lambda state: state.is_thinking.any(), compute_next_thought, initial_state
    )

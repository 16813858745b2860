"""Tokenizes a call with the chat template, and compiles its stop strings into a state machine."""

import functools
import re

import numpy as np
from jaxtyping import Int

from coconut_jax.tokens.chat import split_at_special_tokens
from coconut_jax.tokens.layout import concatenate_tokens
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tools.prompting.calls import Call

# The stop string of a model without a chat template: it has started to generate the next question.
NEXT_QUESTION_STOP = "\nQuestion:"
STOPPED_STATE = 0  # The state after a stop string has matched.


def tokenize_call(tokenizer: Tokenizer, call: Call, enable_thinking: bool = False) -> list[int]:
    """Returns the prompt tokens of `call`.

    Special tokens come only from the chat template's own text. The name of a special token inside
    a message is encoded as ordinary text.
    """
    turns = [*(text for pair in call.examples for text in pair), call.request]
    backend = tokenizer.backend
    if not backend.chat_template:
        lines = [
            f"Question: {t}\nReply:" if i % 2 == 0 else f" {t}\n\n" for i, t in enumerate(turns)
        ]
        text = "".join(lines) + (f" {call.reply_prefix}" if call.reply_prefix else "")
        return tokenizer.encode([text], special_tokens=True)[0]
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": f"\0{i}\0"} for i in range(len(turns))
    ]
    rendered_template = backend.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, enable_thinking=enable_thinking
    )
    pieces = split_at_special_tokens(backend, f"{rendered_template}\0{len(turns)}\0")
    texts = [*turns, call.reply_prefix]
    filled = [
        re.sub(r"\0(\d+)\0", lambda placeholder: texts[int(placeholder[1])], piece)
        for piece in pieces
    ]
    encoded = tokenizer.encode(filled)
    encoded[1::2] = [[tokenizer.ids[name]] for name in pieces[1::2]]
    return concatenate_tokens(encoded)


def get_stop_strings(tokenizer: Tokenizer, call: Call) -> tuple[str, ...]:
    return call.stops if tokenizer.backend.chat_template else (*call.stops, NEXT_QUESTION_STOP)


@functools.lru_cache(maxsize=16)
def build_stop_table(
    tokenizer: Tokenizer, stops: tuple[str, ...]
) -> Int[np.ndarray, "state token"]:
    """Returns the transition table of a state machine that detects `stops` in a token sequence.

    Entry [state, token] is the next state. A state stands for the longest prefix of a stop string
    that the text ends with. State 1 is the empty prefix, and `STOPPED_STATE` is absorbing.
    """
    prefixes = {stop[:length] for stop in stops for length in range(len(stop))}
    states = sorted(prefixes | {""}, key=len)
    table = np.ones((1 + len(states), len(tokenizer)), np.int32)
    table[STOPPED_STATE], stop_characters = STOPPED_STATE, set("".join(stops))
    pieces = tokenizer.backend.batch_decode([[i] for i in range(len(tokenizer))]) if stops else []
    for token, piece in enumerate(pieces):
        for state_index, state in enumerate(states if stop_characters & set(piece) else (), 1):
            text = state + piece
            longest_match = max(n for n, prefix in enumerate(states, 1) if text.endswith(prefix))
            has_stopped = any(stop in text for stop in stops)
            table[state_index, token] = STOPPED_STATE if has_stopped else longest_match
    return table

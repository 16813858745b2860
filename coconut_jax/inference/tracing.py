"""Batches the functions of `internals.py` over questions, within the host's and device's memory."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jaxtyping import Float

from coconut_jax.inference.batches import get_jitted_function, round_up_to_bucket
from coconut_jax.inference.internals import Text, apply_output_head, compute_activations
from coconut_jax.inference.reasoner import EncodedPrompts, Reasoner
from coconut_jax.runtime import devices
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.context import Patch
from coconut_jax.tokens.batching import pad_sequences
from coconut_jax.tokens.layout import Row, concatenate_tokens, require_fits_context

CHUNK_BYTES = 2**30  # The device memory for tracing one chunk of rows.
LOGIT_CHUNK_SIZE = 128  # In vectors.
HOST_MEMORY_SHARE = 0.8  # The share of the host's available memory that a result may take.
# A traced row's device memory over that of its result. It covers padding and the scores.
DEVICE_MEMORY_FACTOR = 8


class Trace(NamedTuple):
    """The activations of each question with its thoughts and its greedy reply.

    Each attribute has one entry for each question, since their lengths differ.

    Attributes:
        tokens: A label for each position: its token, or "<thought 0>", "<thought 1>" and so on.
        hidden_states: Each layer's input, and then the last layer's output after the final norm.
        attentions: The weights, by query position and then key position.
        thought_positions: The positions whose inputs are the thoughts.
    """

    tokens: list[list[str]]
    hidden_states: list[Float[np.ndarray, "layer+1 position width"]]
    attentions: list[Float[np.ndarray, "layer head position position"]]
    thought_positions: list[range]


def trace_activations(reasoner: Reasoner, prompts: EncodedPrompts, patch: Patch | None) -> Trace:
    """Decodes a reply to each of `prompts`, and returns the activations of every position."""
    rows, trace = prompts.rows, Trace([], [], [], [])
    reasoner = reasoner.without_skipped_loops()
    _require_trace_fits(reasoner, [len(row.prompt) for row in rows])  # Before any slow work.
    decoded, _ = reasoner.decode_greedily(prompts, patch)
    replies = [tokens[tokens >= 0].tolist() for tokens in decoded.tokens]
    lengths = [len(row.prompt) + len(row.suffix) for row in rows] + decoded.thoughts
    # A reply that ends at the context's limit has no position for its last token.
    lengths = np.minimum(
        lengths + [len(reply) for reply in replies], reasoner.model.architecture.context
    )
    _require_trace_fits(reasoner, lengths.tolist())
    max_length = max(row.length for row in rows) + max(map(len, replies))
    row_bytes = DEVICE_MEMORY_FACTOR * _count_trace_bytes(reasoner, max_length)
    chunk_size = 2 ** max(
        int(math.log2(min(CHUNK_BYTES, devices.get_memory_budget()) / row_bytes)), 0
    )
    row_arrays = reasoner.pad_patch(len(rows), patch), _pad_replies(replies)
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_arrays = jax.tree.map(lambda x, chunk=chunk: x[chunk], row_arrays)
        outputs = reasoner.map_rows(compute_activations, None, rows[chunk], *chunk_arrays).arrays
        for row, reply, length, states, attentions, thought_count in zip(
            rows[chunk], replies[chunk], lengths[chunk], *outputs, strict=True
        ):
            labels = [
                *map(reasoner.tokenizer.decode_token, row.prompt),
                *(f"<thought {index}>" for index in range(thought_count)),
                *map(reasoner.tokenizer.decode_token, row.suffix + reply),
            ]
            trace.tokens.append(labels[:length])
            trace.hidden_states.append(states[:, :length].copy())
            trace.attentions.append(attentions[..., :length, :length].copy())
            trace.thought_positions.append(range(len(row.prompt), len(row.prompt) + thought_count))
    return trace


def map_replies(
    function: Callable[..., Any],
    reasoner: Reasoner,
    prompts: EncodedPrompts,
    patch: Patch | None,
    texts: Sequence[str],
) -> np.ndarray:
    """Runs `function` of `internals.py` on `prompts`. A reply is one of `texts`, and <eos>."""
    tokenizer = reasoner.tokenizer
    # Training tokenizes each step and the answer separately too.
    lines = (tokenizer.encode(re.split(r"(?<=\n)", text)) for text in texts)
    replies = [[*concatenate_tokens(ids), tokenizer.eos] for ids in lines]
    return map_reply_tokens(function, reasoner, prompts.rows, patch, replies)


def map_reply_tokens(
    function: Callable[..., Any],
    reasoner: Reasoner,
    rows: Sequence[Row],
    patch: Patch | None,
    replies: Sequence[Sequence[int]],
) -> np.ndarray:
    """Runs `function` of `internals.py` on `rows`, each followed by the token ids of its reply."""
    for number, (row, tokens) in enumerate(zip(rows, replies, strict=True), 1):
        length = row.length + len(tokens) - 1
        require_fits_context(
            f"Question {number} with its reply", length, reasoner.model.architecture.context
        )
    reply = _pad_replies(replies)
    patch = reasoner.pad_patch(len(replies), patch)
    outputs = reasoner.map_rows(
        function, None, rows, patch, reply, scored_token_count=reply.tokens.shape[1]
    )
    return np.asarray(outputs.arrays)


def compute_logits(
    reasoner: Reasoner, vectors: Float[np.ndarray, "... width"], normalize: bool
) -> Float[np.ndarray, "... vocabulary"]:
    """Applies the output head to `vectors`, in chunks of a fixed number of rows."""
    model, rows = reasoner.model, vectors.reshape(-1, vectors.shape[-1])
    vocabulary = model.architecture.vocabulary
    _require_memory("host", 4 * len(rows) * vocabulary, _get_host_budget())
    logits = np.empty((len(rows), vocabulary), np.float32)
    apply_head = get_jitted_function(apply_output_head)
    for start in range(0, len(rows), LOGIT_CHUNK_SIZE):
        chunk = rows[start : start + LOGIT_CHUNK_SIZE]
        padded = np.pad(chunk, ((0, LOGIT_CHUNK_SIZE - len(chunk)), (0, 0)))
        with model.use_matmul_precision():
            output = apply_head(model, reasoner.thinker, normalize, reasoner.params, padded)
        logits[start : start + len(chunk)] = np.asarray(output)[: len(chunk)]
    return logits.reshape(*vectors.shape[:-1], vocabulary)


def _pad_replies(replies: Sequence[Sequence[int]]) -> Text:
    """Pads to a power of two, so that later calls reuse the compiled program."""
    lengths = np.array(list(map(len, replies)), np.int32)
    return Text(pad_sequences(replies, round_up_to_bucket(max(int(lengths.max()), 8))), lengths)


def _count_trace_bytes(reasoner: Reasoner, length: int) -> int:
    architecture = reasoner.model.architecture
    state_count = (architecture.depth + 1) * length * architecture.width
    return 4 * (state_count + architecture.depth * architecture.heads * length**2)


def _require_trace_fits(reasoner: Reasoner, lengths: Sequence[int]) -> None:
    row_bytes = [_count_trace_bytes(reasoner, length) for length in lengths]
    _require_memory("host", sum(row_bytes), _get_host_budget())
    _require_memory("device", DEVICE_MEMORY_FACTOR * max(row_bytes), devices.get_memory_budget())


def _get_host_budget() -> float:
    return float(HOST_MEMORY_SHARE * psutil.virtual_memory().available)


def _require_memory(location: str, required_bytes: int, available_bytes: float) -> None:
    if required_bytes > available_bytes:
        raise CoconutError(
            f"The result needs {required_bytes / 2**30:.1f} GiB on the {location}, which has "
            f"{available_bytes / 2**30:.1f} GiB for it. Pass fewer or shorter inputs at a time."
        )

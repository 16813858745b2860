"""Runs a function of the model over any number of rows, in batches that fit the current mesh."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coconut_jax.model.transformer import Transformer
from coconut_jax.runtime import devices, sharding
from coconut_jax.runtime.console import create_progress_bar, report_compilation
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Partition, Shape, Sizes, make_prompt
from coconut_jax.tokens.layout import Row

MAX_ROWS_PER_DEVICE = 512
MAX_EXITING_ROWS = 4  # With an adaptive exit, a batch loops for as long as its slowest row.
MIN_BUCKET_LENGTH = 32  # The shortest question length, in tokens, that bucketing rounds up to.
# Up to this many tokens times width in a shard, padding costs less than another compilation.
MAX_UNPACKED_SIZE = 2048 * 128


class Batching(NamedTuple):
    """Options for dividing rows into batches. They change no result, except by rounding error.

    Attributes:
        min_thought_count: The minimum number of thought positions, so that several thought counts
            share one compiled program.
        bucket_shapes: Whether shapes are rounded up, so that later calls reuse compiled programs.
        reserved_bytes: The memory in other use on each device, such as optimizer state.
        samples: The number of continuations that are generated for each row.
        scored_token_count: The number of given reply tokens in each row, which all get logits.
    """

    min_thought_count: int = 0
    bucket_shapes: bool = False
    reserved_bytes: int = 0
    samples: int = 1
    scored_token_count: int = 0


EXACT_SHAPES = Batching()


class BatchOutputs(NamedTuple):
    arrays: Any  # The function's outputs, as NumPy arrays with one entry for each row.
    seconds: float  # The execution time, without compilation.


def get_jitted_function(function: Callable[..., Any]) -> Any:
    """Returns `function` jitted, with three static arguments. Later calls reuse the wrapper."""
    return _jit_with_options(function, **devices.get_compiler_options())


@functools.cache
def _jit_with_options(function: Callable[..., Any], **options: bool | int | str) -> Any:
    return jax.jit(
        function,
        static_argnums=(0, 1, 2),
        out_shardings=sharding.REPLICATED,
        compiler_options=options,
    )


def map_rows(
    function: Callable[..., Any],
    model: Transformer,
    thinker: Thinker,
    static_argument: Hashable,
    params: Any,
    rows: Sequence[Row],
    *row_arrays: Any,
    new_token_count: int = 0,
    batching: Batching = EXACT_SHAPES,
) -> BatchOutputs:
    """Runs the jitted `function` on batches of `rows`, and concatenates its outputs.

    The call is `function(model, thinker, static_argument, params, prompt, suffix, *row_arrays)`.

    Args:
        static_argument: A hashable value that is constant in the compiled program.
        params: The arrays that all rows share.
        row_arrays: Pytrees of arrays with one entry for each of `rows`.
        new_token_count: The number of tokens that `function` generates, for the memory estimate.
        batching: The options for dividing `rows` into batches.
    """
    model = model.with_unrolled_layers()
    free_bytes = (
        devices.get_memory_budget()
        - sharding.count_bytes_per_device(params)
        - batching.reserved_bytes
    )
    order, shape = plan_batches(model, thinker, rows, new_token_count, free_bytes, batching)
    outputs, seconds, shards = [], 0.0, sharding.list_local_shards()
    with create_progress_bar("decoding", len(order), "batch", delay=5) as bar:
        for row_indices in order[:, shards].reshape(len(order), -1):
            batch_rows = [rows[i] for i in row_indices]
            suffix = np.array([row.suffix for row in batch_rows], np.int32)
            batch_arrays = jax.tree.map(
                functools.partial(np.take, indices=row_indices, axis=0), row_arrays
            )
            inputs = make_prompt(batch_rows, shape, len(shards)), suffix, *batch_arrays
            inputs = sharding.make_global_batch(inputs, sharding.BATCH)
            with report_compilation("the decoder"), model.use_matmul_precision():
                lowered = get_jitted_function(function).lower(
                    model, thinker, static_argument, params, *inputs
                )
                compiled = lowered.compile()
            start_time = time.perf_counter()
            outputs.append(jax.device_get(jax.block_until_ready(compiled(params, *inputs))))
            seconds += time.perf_counter() - start_time
            bar.update()
    return BatchOutputs(jax.tree.map(lambda *x: np.concatenate(x)[: len(rows)], *outputs), seconds)


def plan_batches(
    model: Transformer,
    thinker: Thinker,
    rows: Sequence[Row],
    new_token_count: int,
    free_bytes: int,
    batching: Batching,
) -> tuple[np.ndarray, Shape]:
    """Divides `rows` into batches that are estimated to fit in `free_bytes` on each device.

    Returns:
        The indices into `rows`, with the axes (batch, shard, row), and the shape of all batches.
    """
    sizes = Sizes.from_rows(rows)
    question_length = int(sizes.prompt.max())
    thought_count = max(int(sizes.thoughts.max()), batching.min_thought_count)
    if batching.bucket_shapes:
        question_length = max(round_up_to_bucket(question_length), MIN_BUCKET_LENGTH)
    # The samples of a stochastic thinker may not share their prefill.
    prefill_count = batching.samples if thinker.is_stochastic else 1
    row_bytes = (thinker.backbone_count * prefill_count) * _estimate_row_bytes(
        model, question_length, thought_count, new_token_count, batching.samples // prefill_count
    )
    if batching.scored_token_count:  # A backward pass may follow, which stores all activations.
        architecture = model.architecture
        token_bytes = 128 * architecture.depth * architecture.width + 12 * architecture.vocabulary
        row_bytes += (thought_count + batching.scored_token_count) * token_bytes
    if model.architecture.loops and row_bytes > (memory := devices.get_machine().memory):
        raise CoconutError(
            f"With {model.architecture.loops} loops, one question needs about "
            f"{row_bytes / 2**30:.1f} GiB, of a device's {memory / 2**30:.1f}. Lower --loops."
        )
    exits_on_cpu = model.architecture.exit_threshold and devices.get_machine().platform == "cpu"
    row_limit = MAX_EXITING_ROWS if exits_on_cpu else MAX_ROWS_PER_DEVICE
    max_row_count = int(np.clip(free_bytes / row_bytes, 1, max(row_limit // batching.samples, 1)))
    partition = Partition.from_max_rows(len(rows), max_row_count)
    if batching.bucket_shapes:
        rows_per_shard = min(round_up_to_bucket(partition.rows), 2 ** int(math.log2(max_row_count)))
        partition = Partition(
            math.ceil(len(rows) / (partition.shards * rows_per_shard)),
            partition.shards,
            rows_per_shard,
        )
    # Copies of the shortest row pad the batches. `map_rows` drops their outputs.
    order = np.full(partition.size, sizes.prompt.argmin())
    order[: len(rows)] = np.arange(len(rows))
    shape = sizes.take(order).compute_shape(partition.rows)._replace(thoughts=thought_count)
    if batching.bucket_shapes:
        padded_token_count = partition.rows * question_length
        is_small = padded_token_count * max(model.architecture.width, 128) <= MAX_UNPACKED_SIZE
        packed = (
            padded_token_count
            if is_small
            else round_up_to_bucket(shape.packed, buckets_per_doubling=2)
        )
        shape = shape._replace(question=question_length, packed=packed)
    return order.reshape(partition), shape


def round_up_to_bucket(size: int, buckets_per_doubling: int = 1) -> int:
    """Rounds `size` up to a power of `2 ** (1 / buckets_per_doubling)`, and then to an integer."""
    return math.ceil(
        2 ** (math.ceil(buckets_per_doubling * math.log2(size)) / buckets_per_doubling)
    )


def _estimate_row_bytes(
    model: Transformer,
    question_length: int,
    thought_count: int,
    new_token_count: int,
    sample_count: int,
) -> float:
    """Returns an estimate of one row's device memory, which is above what the compiler reports.

    It counts the activations of one layer, since inference saves none for a backward pass.
    """
    architecture, item_size = model.architecture, jnp.dtype(model.dtype).itemsize
    length = question_length + sample_count * (thought_count + new_token_count)
    key_bytes = (
        length * (architecture.key_heads or architecture.heads) * architecture.head_size * item_size
    )
    cache_bytes = 2 * 2 * architecture.depth * key_bytes  # Keys and values, and one copy of both.
    score_bytes = (
        0 if model.backend.fused_attention else 8 * architecture.heads * question_length**2
    )
    layer_bytes = (
        question_length * (32 * architecture.width + 3 * item_size * architecture.mlp_width)
        + score_bytes
    )
    logit_bytes = 12 * sample_count * (thought_count + 2) * architecture.vocabulary
    return (cache_bytes + layer_bytes) / sharding.count_shards("inner") + logit_bytes

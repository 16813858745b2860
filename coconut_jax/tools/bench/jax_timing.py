"""Times the JAX implementation, through the same code that `train` and `eval` run."""

import functools
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coconut_jax.inference.batches import map_rows
from coconut_jax.inference.decode import StopCriteria, decode
from coconut_jax.model import factory
from coconut_jax.model.ops.matmul import get_precision
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.run.initialization import create_untrained_params
from coconut_jax.runtime import compile_cache, devices, sharding
from coconut_jax.thinking.thinker import COCONUT
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.bench.kernel_profile import summarize_trace
from coconut_jax.tools.bench.timer import BeforeCall, time_calls
from coconut_jax.tools.bench.workloads import DecodingWorkload, Workload, count_useful_flops
from coconut_jax.tools.prompting.generator import GenerationOptions, TextGenerator
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.train_step import compute_gradient


def measure_ceiling_tflops(dtype: str) -> float:
    """Returns the best measured TFLOP/s of a large matmul in `dtype`: the benchmark's ceiling."""
    size = 3072 if devices.get_machine().platform == "cpu" else 12288
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, precision=get_precision(dtype)))
    timing = time_calls(lambda a: multiply(a, matrix).block_until_ready(), [matrix] * 10, warmup=2)
    return 2 * size**3 / timing["min_ms"] / 1e9


def time_training(
    backbone: Backbone,
    workload: Workload,
    warmup: int,
    repeats: int,
    trace_directory: Path | None,
    before_call: BeforeCall = None,
) -> dict[str, Any]:
    """Returns the time of an update on `workload`, with its compile time, memory and FLOPs.

    Each timed update includes building its batch and transferring it to the device. If
    `trace_directory` is set, a profiler trace of one more update is written there.
    """
    stage_compiler = StageCompiler(workload.loader, backbone.architecture)
    settings = workload.loader.curriculum.settings
    start_time = time.perf_counter()
    with compile_cache.disable():  # A cache hit would hide the compile time of a first run.
        step, shape = compiled = stage_compiler.compile_stage(workload.stage)
    compile_seconds = time.perf_counter() - start_time
    thinker = workload.loader.curriculum.stages[workload.stage].thinker
    state = step.initialize_state(create_untrained_params(backbone, thinker, settings.seed))

    def run_update(indexed_batch: tuple[int, list[Row]]) -> None:
        nonlocal state
        update_index, rows = indexed_batch
        state, _ = step(state, step.make_batch(rows, shape), update_index, settings.learning_rate)
        jax.block_until_ready(state)

    batches = list(enumerate(workload.take_batches(warmup + repeats)))
    timing: dict[str, Any] = time_calls(run_update, batches, warmup, before_call)
    epoch_batches = workload.loader.iterate_batches(0, workload.stage)
    host_timing = time_calls(
        lambda _: step.make_batch(next(epoch_batches, batches[0][1]), shape), range(4), warmup=1
    )
    if trace_directory:  # Profiling comes last, so that it does not slow the timed updates.
        with jax.profiler.trace(trace_directory):
            run_update(batches[-1])
        timing["kernel_groups"] = summarize_trace(trace_directory)
    flops = statistics.mean(
        count_useful_flops(backbone.architecture, rows) for _, rows in batches[warmup:]
    )
    return timing | {
        "host_ms": host_timing["ms"],
        "compile_seconds": compile_seconds,
        "peak_gib": compiled.memory_use.peak / 2**30,
        "useful_tflop": flops / 1e12,
        "micro_batches": step.partition.micro_batches,
        "shape": shape._asdict(),
    }


def time_decoding(
    backbone: Backbone,
    dtype: str,
    workload: DecodingWorkload,
    repeats: int,
    before_call: BeforeCall,
) -> dict[str, float]:
    """Times the decoder of `eval` on `workload`, `repeats` times after one warm-up call."""
    model = factory.make_model(backbone.architecture, dtype)
    params = sharding.shard_params(backbone.params)
    stop_criteria = StopCriteria(tokens=(), limit=workload.token_count)
    decode_rows = functools.partial(
        map_rows, decode, model, COCONUT, stop_criteria, params, new_token_count=stop_criteria.limit
    )
    return time_calls(decode_rows, [workload.rows] * (1 + repeats), 1, before_call)


def time_generate(
    backbone: Backbone,
    dtype: str,
    workload: DecodingWorkload,
    repeats: int,
    before_call: BeforeCall,
) -> dict[str, float]:
    """Times the decoder of `prompt` on `workload`, `repeats` times after one warm-up call."""
    generator = TextGenerator(backbone, dtype)
    options = GenerationOptions(StopCriteria(tokens=(), limit=workload.token_count))
    prompts = [row.prompt for row in workload.rows]
    generate = functools.partial(generator.generate_tokens, options=options)
    return time_calls(generate, [prompts] * (1 + repeats), 1, before_call)


def compute_gradient_cosine(backbone: Backbone, rows: list[Row]) -> float:
    """Returns the cosine between the bfloat16 and float32 gradients on `rows`, with dropout off."""
    gradients = []
    for dtype in ("bfloat16", "float32"):
        model = factory.make_model(backbone.architecture, dtype)
        leaves = jax.tree.leaves(compute_gradient(model, backbone.params, rows).grads)
        gradients.append(np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float))
    a, b = gradients
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))

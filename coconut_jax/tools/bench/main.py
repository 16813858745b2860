"""The `bench` command: selects the workloads, and times each in JAX and in PyTorch."""

import contextlib
import dataclasses
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from coconut_jax.methods.settings import Settings
from coconut_jax.model import factory
from coconut_jax.model.weights.backbone import Backbone, load_backbone, save_backbone
from coconut_jax.model.weights.pretrained import locate_model
from coconut_jax.runtime import devices, extras
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import Range
from coconut_jax.runtime.public import public_api
from coconut_jax.tools.bench import commands, jax_timing, parity, rl, workloads
from coconut_jax.tools.bench.baseline_process import BaselineTimer, start_baseline_process
from coconut_jax.tools.bench.parts import DEFAULT_PARTS, PARTS, RL_PART
from coconut_jax.tools.bench.timer import BeforeCall
from coconut_jax.tools.bench.workloads import DecodingWorkload, Workload
from coconut_jax.training.presets import resolve_settings

PROSQA_STAGES = {"prosqa_first": 0, "prosqa_last": 6}
THOUGHT_COUNTS = (6, 60)
SUCCESSOR_METHODS = ("codi", "pccot", "sim_cot")
CHAT_MODEL, CHAT_BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 16

Timings = dict[str, dict[str, Any]]


class TimingTask(NamedTuple):
    """One workload, as each of the two implementations runs it."""

    time_jax: Callable[[BeforeCall], dict[str, Any]]
    warmup: int
    baseline_setup: str  # A method of `baseline.Worker`.
    baseline_arguments: tuple[Any, ...]


@public_api
def benchmark(
    *,
    parts: str | None = None,
    model: str | None = None,
    batch_size: int | None = None,
    dtype: str | None = None,
    examples: Annotated[int, Range(1, 1_000_000)] = 17_886,
    baseline: bool = True,
    compile_baseline: bool | None = None,
    profile: bool = False,
) -> dict[str, Any]:
    """Times training and decoding on one device.

    Args:
        parts: The parts to measure, separated by commas. docs/results.md describes each. By
            default, all but "thoughts" and "precision".
        model: A Hugging Face model name or a local directory. By default, GPT-2.
        batch_size: By default, 4 on a CPU and 128 elsewhere.
        dtype: "float32" or "bfloat16". By default, "bfloat16" where the device has it.
        examples: The size of the data sets that batches and shapes come from.
        baseline: Times the PyTorch baseline too.
        compile_baseline: Tries torch.compile on the baseline. By default, on a GPU.
        profile: Writes a JAX profiler trace of a few updates.
    """
    start_time = time.monotonic()
    selected_parts = list(DEFAULT_PARTS) if parts is None else parts.replace(" ", "").split(",")
    for part in selected_parts:
        look_up("part", part, dict.fromkeys(PARTS))
    if compile_baseline and not baseline:
        raise CoconutError("With --nobaseline, --compile_baseline would have no effect. Drop it.")
    # PyTorch runs first, so JAX must not preallocate the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with devices.use_mesh("data=1"):
        machine = devices.get_machine()
        on_cpu = machine.platform == "cpu"
        default_batch_size, question_count, warmup, repeats = (
            (4, 4, 1, 3) if on_cpu else (128, 500, 3, 20)
        )
        settings = resolve_settings(
            "paper",
            model=model,
            dtype=dtype or factory.choose_dtype(),
            batch_size=default_batch_size if batch_size is None else batch_size,
        )
        assert settings.model
        backbone = load_backbone(settings.model)
        if (family := backbone.architecture.family) != "gpt2":
            raise CoconutError(f"The benchmark is for GPT-2, and {model} is a {family} model.")
        tokenizer = backbone.tokenizer
        get_prosqa_loader = cache(
            lambda: workloads.make_prosqa_loader(settings, tokenizer, examples)
        )
        training = {
            name: Workload(get_prosqa_loader(), stage)
            for name, stage in PROSQA_STAGES.items()
            if name in selected_parts
        }
        if "gsm8k_last" in selected_parts:
            training["gsm8k_last"] = workloads.make_gsm8k_workload(settings, tokenizer, examples)
        methods = ("coconut", "cot") if "decode" in selected_parts else ()
        decoding = {
            method: workloads.make_decoding_workload(get_prosqa_loader(), method, question_count)
            for method in methods
        }

        try_compile = not on_cpu if compile_baseline is None else compile_baseline
        has_baseline = baseline and _can_run_baseline(machine.platform)
        runner = BenchmarkRunner(
            settings.dtype, warmup, repeats, has_baseline, try_compile, profile
        )
        timings = runner.time_workloads(backbone, settings.model, training, decoding)
        decoding_timings = {name: timings.pop(name) for name in decoding}
        for preset in (name for name in ("tiny", "small") if name in selected_parts):
            timings |= runner.time_scratch_model(preset, preset, "coconut", examples)
        jax_runner = dataclasses.replace(runner, has_baseline=False)
        for method in SUCCESSOR_METHODS if "methods" in selected_parts else ():
            timings |= jax_runner.time_scratch_model(f"tiny_{method}", "tiny", method, examples)
        if "generate" in selected_parts:
            decoding_timings["generate"] = runner.time_generate()
        rl_timing = runner.time_rl(backbone, settings) if RL_PART in selected_parts else None
        if "thoughts" in selected_parts:
            by_thought_count = _make_thought_count_workloads(settings, backbone, examples)
            timings |= jax_runner.time_workloads(backbone, settings.model, by_thought_count, {})
        ceiling = jax_timing.measure_ceiling_tflops(settings.dtype)
        for timing in timings.values():
            timing["ceiling_fraction"] = 1000 * timing["useful_tflop"] / timing["ms"] / ceiling
        cosine, command_seconds = None, {}
        if "precision" in selected_parts:
            (rows,) = Workload(get_prosqa_loader(), PROSQA_STAGES["prosqa_last"]).take_batches(1)
            cosine = jax_timing.compute_gradient_cosine(backbone, rows)
        if "commands" in selected_parts:
            command_seconds = commands.time_commands(backbone.params)

    last_stage_timing = timings.get("prosqa_last", {})
    return {
        "step_ms": last_stage_timing.get("ms"),
        "baseline_step_ms": (last_stage_timing.get("baseline") or {}).get("ms"),
        "speedup": last_stage_timing.get("speedup"),
        "ceiling_fraction": last_stage_timing.get("ceiling_fraction"),
        "device": machine.kind,
        **{name: getattr(settings, name) for name in ("model", "dtype", "batch_size")},
        "ceiling_tflops": ceiling,
        "training": timings,
        "decoding": decoding_timings,
        RL_PART: rl_timing,
        "commands": command_seconds,
        "gradient_cosine": cosine,
        "seconds": time.monotonic() - start_time,
    }


@dataclasses.dataclass(frozen=True)
class BenchmarkRunner:
    """Times JAX and, if `has_baseline`, PyTorch on the same batches.

    On a CPU their calls alternate, so that other load on the machine slows both equally. On a GPU
    PyTorch finishes first, since both may not fit in its memory.
    """

    dtype: str
    warmup: int
    repeats: int
    has_baseline: bool
    try_compile: bool  # Whether the baseline tries torch.compile too.
    profile: bool

    def time_workloads(
        self,
        backbone: Backbone,
        model: str,
        training: Mapping[str, Workload],
        decoding: Mapping[str, DecodingWorkload],
    ) -> Timings:
        """Returns the timings of the `training` and of the `decoding` workloads, by name.

        `model` is the name or path from which the baseline loads the weights of `backbone`.
        """
        warmup, repeats, tasks = self.warmup, self.repeats, {}
        for name, workload in training.items():
            trace = Path("runs", "bench-profile", name) if self.profile else None
            time_jax = partial(jax_timing.time_training, backbone, workload, warmup, repeats, trace)
            arguments = workload.take_batches(warmup + repeats), self.try_compile
            tasks[name] = TimingTask(time_jax, warmup, "prepare_training", arguments)
        for name, questions in decoding.items():
            time_jax = partial(jax_timing.time_decoding, backbone, self.dtype, questions, repeats)
            tasks[name] = TimingTask(time_jax, 1, "prepare_decoding", (questions,))
        timings = self._run_tasks(tasks, (backbone, model))
        return timings | {name: _add_throughput(timings[name], decoding[name]) for name in decoding}

    def time_rl(self, backbone: Backbone, settings: Settings) -> dict[str, Any]:
        assert settings.model
        batch_count = self.warmup + self.repeats
        workload = rl.make_workload(settings, backbone.tokenizer, batch_count)
        time_jax = partial(rl.time_iterations, backbone, workload, self.warmup, self.repeats)
        arguments = workload.take_batches(batch_count), workload.loader.curriculum.settings
        task = TimingTask(time_jax, self.warmup, "prepare_rl", arguments)
        return self._run_tasks({RL_PART: task}, (backbone, settings.model))[RL_PART]

    def time_scratch_model(self, name: str, preset: str, method: str, examples: int) -> Timings:
        """Times `method` on an untrained model of `preset`, and returns the timing under `name`."""
        backbone, workload = workloads.make_scratch_workload(preset, method, self.dtype, examples)
        longer_runner = dataclasses.replace(self, warmup=5, repeats=30)
        with tempfile.TemporaryDirectory() as model_directory:
            save_backbone(Path(model_directory), backbone)
            return longer_runner.time_workloads(backbone, model_directory, {name: workload}, {})

    def time_generate(self) -> dict[str, Any]:
        """Times the decoder of `prompt` against the `generate` of transformers."""
        workload = workloads.make_chat_workload(CHAT_BATCH_SIZE)
        backbone = load_backbone(CHAT_MODEL)
        time_jax = partial(jax_timing.time_generate, backbone, self.dtype, workload, self.repeats)
        task = TimingTask(time_jax, 1, "prepare_generate", (locate_model(CHAT_MODEL), workload))
        return _add_throughput(self._run_tasks({"generate": task})["generate"], workload)

    def _run_tasks(
        self, tasks: Mapping[str, TimingTask], model: tuple[Backbone, str] | None = None
    ) -> Timings:
        """Returns JAX's timing of each task, with the baseline's or None, and the speedup over it.

        The baseline first loads `model`, a backbone and its name, and must pass its parity cases.
        """
        timings, timers, on_cpu = {}, {}, devices.get_machine().platform == "cpu"
        with contextlib.ExitStack() as process:
            if self.has_baseline and tasks:
                log_message("Loading and checking the PyTorch baseline.")
                call_baseline = process.enter_context(start_baseline_process())
                call_baseline("configure", "cpu" if on_cpu else "cuda", self.dtype)
                if model:
                    cases = parity.make_cases(model[1], model[0])
                    call_baseline("load_model", locate_model(model[1]), cases)
                timers = {
                    name: BaselineTimer(call_baseline, warmup, self.repeats, setup, arguments)
                    for name, (_, warmup, setup, arguments) in tasks.items()
                }
            if not on_cpu:
                for baseline_timer in timers.values():
                    baseline_timer.finish()
                process.close()
            for name, task in tasks.items():
                log_message(f"Timing {name}.")
                timer = timers.get(name)
                timing = task.time_jax(timer.run_call if timer else None)
                baseline = timer.finish() if timer else None
                speedup = baseline["ms"] / timing["ms"] if baseline else None
                timings[name] = timing | {"baseline": baseline, "speedup": speedup}
        return timings


def _make_thought_count_workloads(
    settings: Settings, backbone: Backbone, examples: int
) -> dict[str, Workload]:
    """Returns a workload for Coconut and one for PCCoT, at each of `THOUGHT_COUNTS`."""
    return {
        f"{method}_{count}": workloads.make_gsm8k_workload(
            dataclasses.replace(settings, method=method, options={}),
            backbone.tokenizer,
            examples,
            count,
        )
        for method in ("coconut", "pccot")
        for count in THOUGHT_COUNTS
    }


def _add_throughput(timing: dict[str, Any], workload: DecodingWorkload) -> dict[str, Any]:
    """Adds the size of `workload` to `timing`, and the throughput of each implementation."""
    for entry in filter(None, (timing, timing["baseline"])):
        entry["examples_per_second"] = 1000 * len(workload.rows) / entry["ms"]
    return timing | {"questions": len(workload.rows), "tokens": workload.token_count}


def _can_run_baseline(platform: str) -> bool:
    """Returns whether the baseline runs on `platform`. If it does, PyTorch must be installed."""
    if platform == "tpu":
        log_message("There is no baseline on a TPU.")
        return False
    with extras.add_to_path("bench"):
        if not importlib.util.find_spec("torch"):
            raise CoconutError(
                "The baseline needs PyTorch. make bench installs it, and --nobaseline skips it."
            )
    return True

"""Compiles a run's train step for a GPU, and reads its memory and time from the program."""

import time
from pathlib import Path
from typing import Annotated, Any, TypedDict

from coconut_jax.data.memory import AnyDataset
from coconut_jax.run.flags import RunFlags, choose_default_preset
from coconut_jax.run.plan import Plan
from coconut_jax.run.run_data import read_run_data
from coconut_jax.runtime import devices
from coconut_jax.runtime.flags import Range, require_in_range
from coconut_jax.runtime.outputs import require_new_file, write_new_file
from coconut_jax.runtime.public import public_api
from coconut_jax.tools.estimation.compiler import use_compile_target
from coconut_jax.tools.estimation.cost import estimate_program_cost
from coconut_jax.tools.estimation.gpus import CALIBRATED_GPUS, parse_device
from coconut_jax.tools.estimation.program import read_program


class Estimate(TypedDict):
    dataset: str
    method: str
    preset: str
    device: str
    gpu_count: int
    mesh: dict[str, int]
    dtype: str
    remat: bool
    stage: int
    batch_size: int
    micro_batches: int
    peak_gib: float  # On one GPU, by the compiler's account.
    available_gib: float  # What JAX takes of one GPU.
    fits: bool
    kernels: int  # Launched on one GPU in one update.
    gigabytes: float  # The memory traffic of one GPU in one update.
    step_ms: float  # An estimate.
    calibrated: bool  # Whether such estimates have been compared with this device.
    updates: int  # In the whole run.
    run_minutes: float  # An estimate: every update at `step_ms`, and nothing else.
    compile_seconds: float  # On this machine.


@public_api
def estimate(
    dataset: AnyDataset,
    *,
    device: str,
    preset: str | None = None,
    stage: int | None = None,
    mesh: str | None = None,
    micro_batch_size: Annotated[int | None, Range(1)] = None,
    remat: bool | None = None,
    output: str | Path | None = None,
    **flags: Any,
) -> Estimate:
    """Estimates whether the run that `train` would make fits a device, and its duration.

    Args:
        dataset, mesh, micro_batch_size, remat, flags: As for `train`.
        device: A GPU such as "h100", or several such as "h100x8". None need be attached.
        preset: "paper", "small" or "tiny". By default, "paper".
        stage: The stage whose step is compiled. By default, the last.
        output: A new file for the compiled program's text.

    Example:
        print(coconut_jax.estimate("prosqa", device="h100x8")["run_minutes"])
    """
    gpu, gpu_count = parse_device(device)
    if output:
        require_new_file(Path(output).expanduser())
    with use_compile_target(gpu, gpu_count, mesh):
        run_flags = RunFlags.create(dataset, preset or choose_default_preset(), flags)
        plan = Plan(run_flags, read_run_data(run_flags), weights=False)
        settings, curriculum = plan.settings, plan.config.curriculum
        require_in_range("stage", stage, curriculum.first_stage, curriculum.last_stage)
        stage = curriculum.last_stage if stage is None else stage
        with plan.open_compiler(mesh, micro_batch_size, remat, settings.dtype) as compiler:
            start_time = time.monotonic()
            compiled = compiler.compile_stage(stage)
            compile_seconds, axes = time.monotonic() - start_time, devices.get_mesh_sizes()
        available = devices.get_machine().memory
    text, peak = str(compiled.executable.as_text()), compiled.memory_use.peak
    if output:
        write_new_file(Path(output).expanduser(), text)
    cost = estimate_program_cost(read_program(text), gpu)
    return Estimate(
        dataset=plan.dataset,
        method=settings.method,
        preset=settings.preset,
        device=gpu.name,
        gpu_count=gpu_count,
        mesh=axes,
        dtype=settings.dtype,
        remat=compiled.train_step.model.remat,
        stage=stage,
        batch_size=plan.loader.batch_size,
        micro_batches=compiled.train_step.partition.micro_batches,
        peak_gib=peak / 2**30,
        available_gib=available / 2**30,
        fits=peak <= available,
        kernels=cost.kernels,
        gigabytes=cost.bytes / 1e9,
        step_ms=1000 * cost.seconds,
        calibrated=gpu in CALIBRATED_GPUS and gpu_count == 1,
        updates=curriculum.total_updates,
        run_minutes=curriculum.total_updates * cost.seconds / 60,
        compile_seconds=compile_seconds,
    )

"""The flags and the printed output of `estimate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from coconut_jax.commands.command import SETTING_FLAGS, Command
from coconut_jax.tools.estimation.gpus import GPU_SPECS

if TYPE_CHECKING:
    from coconut_jax.tools.estimation.estimate import Estimate


def format_result(result: Estimate) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in result["mesh"].items())
    remat = ", with rematerialization" if result["remat"] else ""
    verdict = "It fits." if result["fits"] else "It does not fit."
    calibration = (
        "calibrated on this device" if result["calibrated"] else "not calibrated on this device"
    )
    return (
        f"{result['method']} on {result['dataset']}, preset {result['preset']}, stage "
        f"{result['stage']}, on {result['gpu_count']} x {result['device']} ({mesh}) in "
        f"{result['dtype']}{remat}\n"
        f"Memory, by the compiler: {result['peak_gib']:.1f} GiB of the "
        f"{result['available_gib']:.1f} GiB that JAX allocates on a GPU. {verdict}\n"
        f"Estimated time of an update: {result['step_ms']:,.0f} ms, for {result['batch_size']} "
        f"examples in {result['micro_batches']} micro-batch(es), {result['kernels']:,} kernels and "
        f"{result['gigabytes']:,.0f} GB of memory traffic.\n"
        f"Estimated time of the run: {result['run_minutes']:,.0f} minutes, for "
        f"{result['updates']:,} such updates, without compilation, validation and checkpoints.\n"
        f"These times come from a cost model of the compiled kernels, {calibration}."
    )


COMMAND = Command(
    "Compile a run's step for a GPU that need not be present, and estimate its memory and time.",
    "estimate",
    format_result,
    required=("dataset", "device"),
    optional=(
        "stage",
        "output",
        "mesh",
        "micro_batch_size",
        "remat",
        "method_file",
        "attention",
        *SETTING_FLAGS,
    ),
    own_flags={
        "device": (str, f"{' | '.join(GPU_SPECS)}, or several as in h100x8."),
        "preset": (str, "paper, small or tiny. By default, paper."),
        "stage": (int, "The stage whose step is compiled. By default, the last."),
        "output": (str, "Write the compiled program's text to this new file."),
    },
    has_method_options=True,
)

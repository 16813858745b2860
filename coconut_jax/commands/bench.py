"""The flags and the printed output of `bench`."""

from collections.abc import Mapping
from typing import Any

from coconut_jax.commands.command import Command
from coconut_jax.tools.bench.parts import DEFAULT_PARTS, PARTS, RL_PART


def format_result(result: Mapping[str, Any]) -> str:
    def format_comparison(timing: Mapping[str, Any]) -> str:
        if not (baseline := timing["baseline"]):
            return _format_timing(timing)
        times = f"{_format_timing(timing)}, baseline {_format_timing(baseline)}"
        return f"{times}: {timing['speedup']:.2f}x"

    lines = [
        f"{result['model']} on {result['device']}, {result['dtype']}, batch {result['batch_size']}",
        f"Ceiling: {result['ceiling_tflops']:.3g} TFLOP/s. Times: median (range).",
    ]
    for name, timing in result["training"].items():
        lines += [
            f"train {name}: {format_comparison(timing)}",
            f"  {timing['ceiling_fraction']:.0%} of the ceiling, {timing['peak_gib']:.1f} GiB, "
            f"compiled in {timing['compile_seconds']:.0f} s. "
            f"The host makes a batch in {timing['host_ms']:.1f} ms.",
            *(
                f"  {group}: {totals['ms']:,.1f} ms in {totals['kernels']:,} kernels"
                for group, totals in timing.get("kernel_groups", {}).items()
            ),
        ]
    for name, timing in result["decoding"].items():
        rates = [f"{t['examples_per_second']:.2f}" for t in (timing, timing["baseline"]) if t]
        lines += [
            f"decode {name}, {timing['questions']} questions: {format_comparison(timing)}",
            f"  {' against '.join(rates)} examples per second",
        ]
    if timing := result[RL_PART]:
        lines += [
            f"{RL_PART}, {timing['rollouts']} rollouts: {format_comparison(timing)}",
            f"  {timing['rollouts_per_second']:.2f} rollouts per second, with their updates",
        ]
    lines += [f"{name}: {seconds:.3g} s" for name, seconds in result["commands"].items()]
    if (cosine := result["gradient_cosine"]) is not None:
        lines.append(f"Cosine between the bfloat16 and float32 gradients: {cosine:.4f}")
    return "\n".join(lines)


def _format_timing(timing: Mapping[str, Any]) -> str:
    return f"{timing['ms']:,.0f} ms ({timing['min_ms']:,.0f} to {timing['max_ms']:,.0f})"


COMMAND = Command(
    "Time training and decoding against PyTorch and the device's ceiling.",
    "benchmark",
    format_result,
    optional=(
        *("parts", "model", "batch_size", "dtype", "examples"),
        *("baseline", "compile_baseline", "profile", "attention"),
    ),
    defaults={
        "parts": ",".join(DEFAULT_PARTS),
        "examples": "17886",
        "baseline": "true",
        "profile": "false",
    },
    own_flags={
        "parts": (str, f"The parts to measure, separated by commas: {', '.join(PARTS)}."),
        "batch_size": (int, "The batch size. By default, 4 on a CPU and 128 elsewhere."),
        "examples": (int, "The size of the data sets that batches and shapes come from."),
        "baseline": (bool, "Time the PyTorch baseline too."),
        "compile_baseline": (bool, "Try torch.compile on the baseline. By default, on a GPU."),
    },
)

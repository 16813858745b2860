"""Sums the kernel times in a profiler trace by group of kernels."""

import re
from collections.abc import Iterator
from pathlib import Path

import jax

# A kernel belongs to the first group whose pattern occurs in its name. XLA names a fusion after its
# main operation, and the names of cuDNN's and cuBLAS's kernels identify their library.
GROUP_PATTERNS = {
    "fused attention": r"cudnn|fmha|flash|splash",
    "matmuls": r"dot|gemm|gemv|nvjet|cutlass|cublas|xmma|ynn|convolution",
    "reductions": r"reduce|softmax",
    "gathers and scatters": r"gather|scatter|sort",
    "copies": r"copy|memcpy|memset|transpose|concatenate|slice|pad",
    "elementwise": r"",
}
# These events span the kernels that they launch.
CONTROL_FLOW = re.compile(r"(while|call|cond|conditional|closed_call)\b")


def summarize_trace(directory: Path) -> dict[str, dict[str, float]]:
    """Returns the kernel count and the milliseconds of each group, with the slowest group first.

    It reads the newest trace in `directory`. Kernels can overlap, so the sum can exceed wall time.
    """
    groups: dict[str, dict[str, float]] = {}
    for name, milliseconds in iterate_kernels(max(directory.rglob("*.xplane.pb"))):
        totals = groups.setdefault(classify_kernel(name), {"kernels": 0, "ms": 0.0})
        totals["kernels"] += 1
        totals["ms"] += milliseconds
    return dict(sorted(groups.items(), key=lambda item: -item[1]["ms"]))


def classify_kernel(name: str) -> str:
    return next(
        group for group, pattern in GROUP_PATTERNS.items() if re.search(pattern, name.lower())
    )


def iterate_kernels(trace_path: Path) -> Iterator[tuple[str, float]]:
    """Yields the name and the duration in milliseconds of each kernel in a trace file."""
    for plane in jax.profiler.ProfileData.from_file(str(trace_path)).planes:
        for line in plane.lines:
            # A GPU has a line for each stream, and a TPU one for its operations. On a CPU, kernels
            # share the host's lines with other events.
            is_device_line = line.name.startswith(("Stream", "XLA Ops"))
            for event in line.events:
                is_kernel = is_device_line or (
                    jax.default_backend() == "cpu" and "hlo_op" in dict(event.stats)
                )
                if is_kernel and not CONTROL_FLOW.match(event.name):
                    yield event.name, event.duration_ns / 1e6

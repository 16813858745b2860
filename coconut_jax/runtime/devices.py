"""The current `Machine`, the device mesh over it, and the memory budget of each device."""

import contextlib
import contextvars
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from coconut_jax.runtime import compile_cache, hosts, sharding
from coconut_jax.runtime.errors import CoconutError, summarize_error
from coconut_jax.runtime.machine import Machine
from coconut_jax.runtime.sharding import AXES

CPU_BUDGET_BYTES = 10 * 2**30  # Larger micro-batches are no faster on a CPU.

_CURRENT_MACHINE: contextvars.ContextVar[Machine | None] = contextvars.ContextVar(
    "machine", default=None
)


def get_machine() -> Machine:
    """Returns the machine of the enclosing `use_mesh`, or else that of the attached devices."""
    return _CURRENT_MACHINE.get() or Machine.from_attached_devices()


def make_mesh(spec: str | None = None) -> jax.sharding.Mesh:
    """Returns a mesh over the current machine for a `spec` such as "data=2,fsdp=2,tensor=2".

    If `spec` is None, all devices are on the `data` axis.
    """
    all_devices = get_machine().devices
    requested_sizes = {"data": len(all_devices)} if spec is None else _parse_mesh(spec)
    sizes = dict.fromkeys(AXES, 1) | requested_sizes
    count = math.prod(sizes.values())
    if count > len(all_devices) or (count < len(all_devices) and hosts.is_multi_host()):
        raise CoconutError(
            f"--mesh={spec} takes {count} device(s), but there are {len(all_devices)}."
        )
    return sharding.create_mesh(_arrange_devices(sizes, all_devices[:count]))


def _arrange_devices(sizes: dict[str, int], devices: Sequence[jax.Device]) -> np.ndarray:
    """Returns `devices` as an array with the axis `sizes`.

    On a TPU, the axes follow the links between chips. Elsewhere a host's devices stay together.
    The slices of a multislice TPU are joined by a slower network, so they lie along `data` as far
    as it divides them, then along `fsdp`, and never along `tensor`.
    """
    is_tpu = get_machine().platform == "tpu"
    slice_count = len({getattr(device, "slice_index", 0) for device in devices}) if is_tpu else 1
    if slice_count == 1:
        return mesh_utils.create_device_mesh(
            list(sizes.values()), devices, allow_split_physical_axes=True
        )
    data_slices = math.gcd(sizes["data"], slice_count)
    between_slices = [data_slices, slice_count // data_slices, 1]
    if sizes["fsdp"] % between_slices[1]:
        raise CoconutError(
            f"This TPU has {slice_count} slices, so data x fsdp in --mesh must be a multiple of "
            f"{slice_count}. It is {sizes['data'] * sizes['fsdp']}."
        )
    within_slice = [sizes[axis] // count for axis, count in zip(AXES, between_slices, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within_slice, between_slices, devices, allow_split_physical_axes=True
    )


def _parse_mesh(spec: str) -> dict[str, int]:
    """Returns the size of each axis that `spec`, a value of `--mesh`, names."""
    matches = [re.fullmatch(r"(\w+)=([1-9]\d*)", part) for part in spec.replace(" ", "").split(",")]
    sizes = {match[1]: int(match[2]) for match in matches if match and match[1] in AXES}
    if len(sizes) < len(matches):
        raise CoconutError(
            f"--mesh should give sizes to {', '.join(AXES)} or some of them, as in data=2,fsdp=4, "
            f"not {spec!r}."
        )
    return sizes


def get_mesh_sizes() -> dict[str, int]:
    """Returns the current mesh's axis sizes that exceed 1, or {"data": 1} for one device."""
    sizes = jax.sharding.get_mesh().shape
    return {axis: size for axis, size in sizes.items() if size > 1} or {"data": 1}


@contextlib.contextmanager
def use_mesh(mesh: str | None = None, described: Machine | None = None) -> Iterator[None]:
    """Sets the current machine and the current mesh inside the `with` block.

    Args:
        mesh: The axis sizes, in the format of `--mesh`.
        described: A machine to use instead of the attached devices. Programs can be compiled for
            it, but cannot run on it.
    """
    if described is None:
        hosts.join()
    machine = described or Machine.from_attached_devices()
    compile_cache.set_default_directory()
    with contextlib.ExitStack() as stack:
        stack.callback(_CURRENT_MACHINE.reset, _CURRENT_MACHINE.set(machine))
        # A program that was compiled without its GPU is not autotuned, so it must not be cached.
        # In a multi-host GPU run, only the first host writes the cache. After a restart, it would
        # skip the autotuning that the hosts share, and the other hosts would wait for it.
        if described or (machine.platform == "gpu" and hosts.is_multi_host()):
            stack.enter_context(compile_cache.disable())
        stack.enter_context(_translate_runtime_errors())
        stack.enter_context(jax.set_mesh(make_mesh(mesh)))
        yield


@contextlib.contextmanager
def _translate_runtime_errors() -> Iterator[None]:
    """Converts JAX's out-of-memory and multi-host runtime errors to `CoconutError`."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise CoconutError(
                f"The device is out of memory ({summarize_error(error)}).\n"
                "Free device memory, lower --micro_batch_size, pass --remat, or add an fsdp axis "
                "to --mesh."
            ) from error
        if hosts.is_multi_host():
            raise CoconutError(
                f"The hosts are no longer synchronized ({summarize_error(error)}).\n"
                "If one host has exited, run the same command again on all hosts."
            ) from error
        raise


def get_compiler_options(training: bool = False) -> dict[str, bool | int | str]:
    """Returns the XLA options for the current machine. `training` means a backward pass runs."""
    if get_machine().platform == "cpu":
        options: dict[str, bool | int | str] = {
            "xla_cpu_prefer_vector_width": 512,  # The default, 256, leaves AVX-512 half unused.
            # Optimizes one layer, and not each copy of it. The programs are as fast.
            "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
        }
        if training:  # With YNNPACK's reductions, a run's losses would depend more on its mesh.
            options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        return options
    if get_machine().platform != "gpu":
        return {}
    return {
        "xla_gpu_enable_triton_gemm": False,  # Triton matmuls fail to compile at some shapes.
        "xla_gpu_dot_merger_threshold_mb": 0,  # Merging two matmuls copies their operands.
        "xla_gpu_mock_custom_calls": not get_machine().is_attached,
    }


def get_memory_budget() -> int:
    """Returns the number of bytes that a program may use on one device.

    It is the minimum over all hosts, so that they all choose the same batch sizes.
    """
    machine = get_machine()
    if machine.platform == "cpu":
        local_budget = min(CPU_BUDGET_BYTES, machine.memory // 2) // jax.local_device_count()
    else:
        local_budget = int(0.9 * machine.memory)
    min_budget_mib = -hosts.reduce_max(-(local_budget // 2**20))
    return min_budget_mib * 2**20


def shard_if_large(
    byte_count: int, mesh_flag: str | None
) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that puts all devices on the `fsdp` axis if the arrays are large.

    They are large if `byte_count` exceeds half of one device's memory budget. If the user passed
    `--mesh`, whose value is `mesh_flag`, the context leaves the current mesh unchanged.
    """
    if mesh_flag is None and byte_count > get_memory_budget() / 2:
        return jax.set_mesh(make_mesh(f"fsdp={len(get_machine().devices)}"))
    return contextlib.nullcontext()


def format_mesh_flag() -> str:
    """Returns the current mesh as a value of `--mesh`, such as "data=2,fsdp=4"."""
    return ",".join(f"{axis}={size}" for axis, size in get_mesh_sizes().items())

"""Chooses the precision and the attention kernel for the machine in use."""

import dataclasses
import functools
from collections.abc import Callable

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.attention import Heads
from coconut_jax.model.ops import kernel_check, kernels
from coconut_jax.model.ops.layer_ops import Backend
from coconut_jax.model.transformer import Transformer
from coconut_jax.runtime import hosts
from coconut_jax.runtime.console import log_message, report_compilation
from coconut_jax.runtime.devices import get_machine
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.public import public_api

ATTENTION_MODES = ("auto", "fused", "plain")

_attention_mode = "auto"


@public_api
def set_attention(mode: str) -> None:
    """Chooses the attention kernel for all later calls in this process.

    Args:
        mode: "auto" uses the device's fused kernel if it passes a check against plain attention.
            "fused" uses it without the check, and "plain" never uses it.

    Example:
        coconut_jax.set_attention("plain")
    """
    global _attention_mode
    look_up("attention", mode, dict.fromkeys(ATTENTION_MODES))
    _attention_mode = mode


def choose_dtype(preferred: str = "bfloat16") -> str:
    """Returns `preferred`, or float32 on a device that has no native bfloat16 matmuls."""
    return preferred if get_machine().has_bfloat16 else "float32"


def _choose_kernels(architecture: Architecture, dtype: str) -> Backend:
    """Returns a backend with the fused attention kernels that the machine runs correctly."""
    kernel = _find_fused_kernel(architecture, dtype)
    if kernel is None and _attention_mode == "fused":
        raise CoconutError(
            f"There is no fused attention for {dtype} and heads of size {architecture.head_size} "
            f"on {get_machine().kind}. Drop --attention=fused."
        )
    if kernel is None or _attention_mode == "plain":
        return Backend()

    def is_usable(case: kernel_check.Case, kernel: Callable[..., Heads]) -> bool:
        is_unchecked = _attention_mode == "fused" or not get_machine().is_attached
        return is_unchecked or _passes_check(case, kernel, architecture.head_size)

    if not is_usable(kernel_check.attend_causally, kernel):
        return Backend()
    masked_kernel = kernels.attend_masked_with_cudnn
    if get_machine().platform == "gpu" and is_usable(kernel_check.attend_branched, masked_kernel):
        return Backend(kernel, masked_kernel)
    return Backend(kernel)


def make_model(architecture: Architecture, dtype: str) -> Transformer:
    """Returns the backbone, without weights, configured for the machine in use."""
    machine = get_machine()
    is_single_cpu_float32 = (
        machine.platform == "cpu" and len(machine.devices) == 1 and dtype == "float32"
    )
    backend = _choose_kernels(architecture, dtype)
    backend = dataclasses.replace(backend, uses_cpu_matmuls=is_single_cpu_float32)
    return Transformer(architecture, dtype, backend)


def _find_fused_kernel(architecture: Architecture, dtype: str) -> kernels.CausalKernel | None:
    machine = get_machine()
    if dtype != "bfloat16" or not machine.has_bfloat16 or architecture.head_size not in (64, 128):
        return None
    if machine.platform == "gpu":
        return kernels.attend_with_cudnn
    # On TPUs before v4, Pallas supports only float32.
    return kernels.attend_with_splash if machine.generation >= 4 else None


@functools.cache
def _passes_check(case: kernel_check.Case, kernel: Callable[..., Heads], head_size: int) -> bool:
    """Returns whether `kernel` is correct on every host. All hosts must run the same program."""
    with report_compilation("a check of fused attention"):
        error = kernel_check.find_kernel_error(case, kernel, head_size)
    if has_failed := hosts.reduce_max(error is not None):
        log_message(
            f"Fused attention failed its check on this device ({error or 'on another host'}). "
            "Using plain attention, which is slower."
        )
    return not has_failed

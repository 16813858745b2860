"""Estimates a compiled program's run time on a GPU with a roofline model.

Kernels are assumed to run sequentially. Each takes a fixed launch time, plus the maximum of the
times for its matmuls, its memory traffic and its traffic to other GPUs.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tools.estimation.gpus import GpuSpec
from coconut_jax.tools.estimation.program import Computation, Instruction, Program

# The fractions of a GPU's published peak rates that kernels are assumed to reach.
MATMUL_EFFICIENCY, ATTENTION_EFFICIENCY, BANDWIDTH_EFFICIENCY = 0.7, 0.35, 0.85
# Fitted to the measured updates in docs/results.md. It includes a kernel's ramp-up and tail.
LAUNCH_SECONDS = 3.7e-6

# The opcodes that launch no kernel.
NO_KERNEL_OPCODES = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "opt-barrier", "partition-id", "replica-id"),
}
# The opcodes that read only a part of their first operand.
PARTIAL_READ_OPCODES = {"slice", "dynamic-slice", "gather"}
# Maps each opcode that updates its first operand in place to the index of its update operand.
UPDATE_OPERAND_INDICES = {"dynamic-update-slice": 1, "scatter": -1}
# Maps each collective to the number of times that a ring algorithm sends its array over each link.
COLLECTIVE_PASSES = {
    "all-reduce": 2,
    "all-gather": 1,
    "reduce-scatter": 1,
    "all-to-all": 1,
    "collective-permute": 1,
}
# Patterns for an instruction's attributes.
ATTENTION_SCORES_SHAPE = r'"intermediate_tensor_shape":.*?"dimensions":\s*\[([^]]*)'
CONTRACTING_AXES = r'lhs_contracting_dim(?:s=\{|ensions":\s*\[)([^]}]*)'


class Cost(NamedTuple):
    seconds: float
    kernels: int
    bytes: int  # The bytes read from GPU memory plus the bytes written to it.


def estimate_program_cost(program: Program, gpu: GpuSpec) -> Cost:
    """Returns the cost of one execution of `program` on each GPU, whose model is `gpu`."""

    def iterate_costs(computation: Computation) -> Iterator[Cost]:
        for instruction in computation:
            opcode = instruction.opcode
            if opcode == "while":
                trip_count = _get_trip_count(instruction)
                body = sum_costs(program.get_callee(instruction))
                yield Cost(
                    trip_count * body.seconds, trip_count * body.kernels, trip_count * body.bytes
                )
            elif opcode in ("call", "async-start"):
                yield sum_costs(program.get_callee(instruction))
            elif opcode == "conditional":
                raise CoconutError("The step has a conditional, so its time cannot be estimated.")
            elif opcode == "fusion":
                yield _estimate_fusion_cost(program.get_callee(instruction), gpu)
            elif opcode not in NO_KERNEL_OPCODES and not opcode.endswith("-done"):
                yield _estimate_unfused_cost(instruction, gpu)

    def sum_costs(computation: Computation) -> Cost:
        return Cost(*map(sum, zip(Cost(0, 0, 0), *iterate_costs(computation), strict=True)))

    return sum_costs(program.entry)


def _get_trip_count(loop: Instruction) -> int:
    if not (trip_counts := loop.find_integers(r'"known_trip_count":\s*\{([^}]*)')):
        raise CoconutError(
            "The step has a loop of unknown length, so its time cannot be estimated."
        )
    return trip_counts[0]


def _estimate_kernel_cost(gpu: GpuSpec, busy_seconds: float, traffic_bytes: int) -> Cost:
    """Returns the cost of a kernel that computes or communicates for `busy_seconds`."""
    memory_seconds = traffic_bytes / (BANDWIDTH_EFFICIENCY * gpu.memory_gb_per_second * 1e9)
    return Cost(LAUNCH_SECONDS + max(busy_seconds, memory_seconds), 1, traffic_bytes)


def _estimate_unfused_cost(instruction: Instruction, gpu: GpuSpec) -> Cost:
    """Returns the cost of an `instruction` outside any fusion, which is a kernel of its own."""
    read_bytes = sum(operand.bytes for operand in instruction.operands)
    # A library call's workspace appears as an extra result of type s8 or u8. It is not traffic.
    written_bytes = sum(x.bytes for x in instruction.results if x.element not in ("s8", "u8"))
    if passes := COLLECTIVE_PASSES.get(instruction.opcode.removesuffix("-start")):
        if instruction.opcode in ("all-gather-start", "collective-permute-start"):
            written_bytes -= read_bytes  # The result tuple includes the operands.
        sent_bytes = passes * max(read_bytes, written_bytes)
        seconds = sent_bytes / (BANDWIDTH_EFFICIENCY * gpu.link_gb_per_second * 1e9)
    else:
        seconds = _estimate_matmul_seconds(instruction, gpu)
    return _estimate_kernel_cost(gpu, seconds, read_bytes + written_bytes)


def _estimate_fusion_cost(body: Computation, gpu: GpuSpec) -> Cost:
    """Returns the cost of the fusion `body`. Only its inputs and outputs are memory traffic."""
    read_bytes = sum(_count_read_bytes(value) for value in body if value.opcode == "parameter")
    busy_seconds = sum(_estimate_matmul_seconds(instruction, gpu) for instruction in body)
    return _estimate_kernel_cost(gpu, busy_seconds, read_bytes + _count_written_bytes(body[-1]))


def _count_read_bytes(value: Instruction) -> int:
    """Returns the number of bytes of `value` that its users in a fusion read.

    A slice reads only the selected elements, and an in-place update does not read its target.
    """
    read_bytes = 0
    for user in value.users:
        is_first_operand = user.operands[0] is value
        if user.opcode == "bitcast" and user.users:
            read_bytes += _count_read_bytes(user)
        elif is_first_operand and user.opcode in PARTIAL_READ_OPCODES:
            read_bytes += user.bytes
        elif not (is_first_operand and user.opcode in UPDATE_OPERAND_INDICES):
            return value.bytes
    return min(read_bytes, value.bytes)


def _count_written_bytes(result: Instruction) -> int:
    """Returns the number of bytes that a fusion writes, given its root instruction `result`."""
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_count_written_bytes, result.operands))
    if result.opcode in UPDATE_OPERAND_INDICES:
        return result.operands[UPDATE_OPERAND_INDICES[result.opcode]].bytes
    return result.bytes


def _estimate_matmul_seconds(instruction: Instruction, gpu: GpuSpec) -> float:
    """Returns the time of the matmuls in `instruction`, or 0 if it has none."""
    if instruction.opcode not in ("dot", "custom-call") or not instruction.operands:
        return 0
    left = instruction.operands[0].results[0]
    peak_flops = 1e12 * (gpu.float32_tflops if left.element == "f32" else gpu.half_tflops)
    if scores_shape := instruction.find_integers(ATTENTION_SCORES_SHAPE):
        # cuDNN's attention has two matmuls in the forward pass and five in the backward pass. If
        # it is causal, it computes half of the scores. The padding that it skips is not known here.
        matmul_count = 5 if "Backward" in instruction.attributes else 2
        flops_per_product = 1 if "CAUSAL" in instruction.attributes else 2
        flops = flops_per_product * matmul_count * math.prod(scores_shape) * left.shape[-1]
        return flops / (ATTENTION_EFFICIENCY * peak_flops)
    if (contracting_axes := instruction.find_integers(CONTRACTING_AXES)) is None:
        return 0
    contracting_size = math.prod(left.shape[axis] for axis in contracting_axes)
    flops = 2 * contracting_size * math.prod(instruction.results[0].shape)
    return flops / (MATMUL_EFFICIENCY * peak_flops)

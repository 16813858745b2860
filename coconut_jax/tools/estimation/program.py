"""Parses the text of a compiled XLA program into its computations and their instructions."""

import dataclasses
import math
import re
from typing import NamedTuple

HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) .*\{")
INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>\S+) = (?P<result>.+?) (?P<opcode>[a-z][a-z0-9-]*)"
    r"\((?P<operands>[^()]*)\)(?P<attributes>.*)"
)
ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
CALLEE = re.compile(r" (?:body|calls|to_apply)=%([\w.-]+)")
REFERENCE = re.compile(r"%([\w.-]+)")


class ArrayType(NamedTuple):
    element: str  # Such as "bf16".
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.element)  # Only "pred" has none.
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(eq=False)
class Instruction:
    opcode: str
    results: list[ArrayType]
    operands: list["Instruction"]
    attributes: str
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(result.bytes for result in self.results)

    def find_integers(self, pattern: str) -> list[int] | None:
        """Returns the integers in the first group of `pattern`, if it matches the attributes."""
        match = re.search(pattern, self.attributes)
        return [int(number) for number in re.findall(r"\d+", match[1])] if match else None


Computation = list[Instruction]  # In the order of execution.


class Program(NamedTuple):
    entry: Computation
    computations: dict[str, Computation]

    def get_callee(self, caller: Instruction) -> Computation:
        """Returns the body of `caller`, which is a loop, a call or a fusion."""
        return self.computations[CALLEE.findall(caller.attributes)[0]]


def read_program(text: str) -> Program:
    computations: dict[str, Computation] = {}
    entry: Computation = []
    current: Computation = []
    by_name: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := HEADER.fullmatch(line):
            current, by_name = entry if header["entry"] else [], {}
            computations[header["name"]] = current
        elif match := INSTRUCTION.fullmatch(line):
            instruction = by_name[match["name"]] = Instruction(
                match["opcode"],
                results=[_array_type(*array) for array in ARRAY.findall(match["result"])],
                operands=[by_name[name] for name in REFERENCE.findall(match["operands"])],
                attributes=match["attributes"],
            )
            for operand in instruction.operands:
                operand.users.append(instruction)
            current.append(instruction)
    return Program(entry, computations)


def _array_type(element: str, sizes: str) -> ArrayType:
    return ArrayType(element, tuple(int(size) for size in sizes.split(",") if size))

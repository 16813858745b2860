"""Generators of chains of arithmetic, in the format of GSM8k-Aug: one <<equation>> per step.

Each step applies one operation to the previous result. Over the integers, a model without steps or
thoughts solves most chains, even of five operations. Modulo a prime, it does not.
"""

import operator
import random
from collections.abc import Callable
from typing import NamedTuple

from coconut_jax.data.example import Example

MODULUS = 7
MODULAR_OPERANDS = range(2, MODULUS)  # With 0, a product would erase the earlier steps.
MODULAR_STEP_COUNT = 4

INTEGER_OPERANDS = range(2, 10)
INTEGER_VALUES = range(2, 51)  # The range of all results in an integer chain.
# Training also has shorter integer chains, from which single operations are learned sooner.
TRAINING_STEP_COUNTS = range(1, 5)


class Operation(NamedTuple):
    symbol: str
    apply: Callable[[int, int], float]
    sentence: str

    def format_step(self, value: int, operand: int, result: int) -> str:
        return f"<<{value}{self.symbol}{operand}={result}>>"


OPERATIONS = (
    Operation("+", operator.add, "Add {}."),
    Operation("-", operator.sub, "Subtract {}."),
    Operation("*", operator.mul, "Multiply by {}."),
    Operation("/", operator.truediv, "Divide by {}."),
)


def sample_modular_chain(rng: random.Random, split: str, index: int) -> Example:
    """Samples a nested expression of +, - and * modulo `MODULUS`."""
    value = rng.randrange(MODULUS)
    expression, steps = str(value), list[str]()
    for _ in range(MODULAR_STEP_COUNT):
        operation, operand = rng.choice(OPERATIONS[:3]), rng.choice(MODULAR_OPERANDS)
        result = int(operation.apply(value, operand)) % MODULUS
        expression = f"{f'({expression})' if steps else expression}{operation.symbol}{operand}"
        steps.append(operation.format_step(value, operand, result))
        value = result
    return Example(f"Modulo {MODULUS}, what is {expression}?", tuple(steps), str(value))


def sample_integer_chain(rng: random.Random, split: str, index: int) -> Example:
    """Samples a chain whose results are in `INTEGER_VALUES`. Held-out chains have 3 or 4 steps."""
    step_count = rng.choice(TRAINING_STEP_COUNTS if split == "train" else (3, 4))
    value = rng.choice(INTEGER_VALUES)
    sentences, steps = [f"Take {value}."], []
    for _ in range(step_count):
        valid_operands = {
            operation: [x for x in INTEGER_OPERANDS if operation.apply(value, x) in INTEGER_VALUES]
            for operation in OPERATIONS
        }
        operation = rng.choice([operation for operation in OPERATIONS if valid_operands[operation]])
        operand = rng.choice(valid_operands[operation])
        result = int(operation.apply(value, operand))
        sentences.append(operation.sentence.format(operand))
        steps.append(operation.format_step(value, operand, result))
        value = result
    return Example(" ".join([*sentences, "What remains?"]), tuple(steps), str(value))

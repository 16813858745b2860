"""Generates long multiplication examples in the text format of Deng et al.

A number is written as space-separated digits, least significant first.
"""

import functools
import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence

from coconut_jax.data.example import Example
from coconut_jax.runtime.errors import CoconutError


def build_example(a: int, b: int, digits: int) -> Example:
    """Returns the example for `a * b`, where each operand has `digits` digits.

    Each step is one partial product. All steps but the first and the last include the running sum.
    """

    def format_digits(number: int, length: int) -> str:
        return " ".join(reversed(f"{number:0{length}}"))

    steps = []
    for digit_index in range(digits):
        length, place_value = digits + 1 + digit_index, 10**digit_index
        partial_product = format_digits(a * (b // place_value % 10) * place_value, length)
        step = f"+ {partial_product}" if digit_index else partial_product
        if 0 < digit_index < digits - 1:
            step += f" ( {format_digits(a * (b % (10 * place_value)), length)} )"
        steps.append(step)
    return Example(
        f"{format_digits(a, digits)} * {format_digits(b, digits)}",
        tuple(steps),
        format_digits(a * b, 2 * digits),
    )


def parse_operands(example: Example, digits: int) -> tuple[int, int]:
    """Returns the two operands in the question of `example`, each of `digits` digits."""
    operand_pattern = rf"((?:\d ){{{digits - 1}}}\d)"
    if not (match := re.fullmatch(rf"{operand_pattern} \* {operand_pattern}", example.question)):
        raise CoconutError(
            f"{example.origin}: is not a product of two numbers of {digits} digits. Check --digits."
        )
    a, b = (int(text.replace(" ", "")[::-1]) for text in match.groups())
    return a, b


def generate(
    digits: int, sizes: Mapping[str, int], test: Sequence[Example] = (), seed: int = 0
) -> dict[str, list[Example]]:
    """Returns splits with at most the given `sizes`. a * b and b * a are never in different splits.

    If `test` is not empty, its examples supply the operands of the test split.
    """
    rng, numbers = random.Random(seed), range(10 ** (digits - 1), 10**digits)
    pair_count = (numbers.stop - numbers.start) ** 2
    pairs = {"test": [parse_operands(example, digits) for example in test]}
    pair_splits = {frozenset(pair): "test" for pair in pairs["test"]}

    def sample_pairs() -> Iterator[tuple[int, int]]:
        """Yields distinct operand pairs in random order."""
        if pair_count <= 4 * sum(sizes.values()):
            yield from rng.sample([(a, b) for a in numbers for b in numbers], pair_count)
            return
        seen, sample_operand = set(), functools.partial(rng.randrange, numbers.start, numbers.stop)
        while True:
            pair = sample_operand(), sample_operand()
            if pair not in seen:
                seen.add(pair)
                yield pair

    stream = sample_pairs()
    for split in ("test", "validation", "train"):
        unused_pairs = (p for p in stream if pair_splits.setdefault(frozenset(p), split) == split)
        size = sizes[split] if split == "train" else min(sizes[split], pair_count // 20)
        pairs[split] = pairs.get(split) or list(itertools.islice(unused_pairs, size))
    return {split: [build_example(a, b, digits) for a, b in pairs[split]] for split in sizes}

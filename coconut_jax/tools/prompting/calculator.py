"""Evaluates the assignments that a model generates for `pal`, with exact arithmetic.

The generated text is parsed and interpreted. It is never executed as Python code.
"""

import ast
import decimal
import math
import operator
from collections.abc import Callable
from fractions import Fraction

import simpleeval

# A program cannot contain loops, so these limits bound its run time and memory.
MAX_CHARACTERS, MAX_BITS = 4000, 1024
EVALUATION_ERRORS = (
    simpleeval.InvalidExpression,
    SyntaxError,
    ValueError,
    ArithmeticError,
    RecursionError,
    MemoryError,
)


def evaluate_program(program: str) -> str:
    """Evaluates `program`, and returns its result as text.

    The result is the last printed value, or else the variable `answer`, or else the last assigned
    value. Returns "" if `program` contains anything other than arithmetic.
    """
    names: dict[str, Fraction] = {}
    evaluator = simpleeval.SimpleEval(OPERATORS, functions={}, names=names)
    allowed_nodes = {node: evaluator.nodes[node] for node in (ast.Name, ast.BinOp, ast.UnaryOp)}
    evaluator.nodes, value, printed = allowed_nodes | {ast.Constant: _read_constant}, None, None
    try:
        for statement in ast.parse(program if len(program) <= MAX_CHARACTERS else "").body:
            match statement:
                case ast.Assign([ast.Name(name)], expression):
                    value = names[name] = evaluator.eval(program, expression)
                case ast.AugAssign(ast.Name(name) as target, operation, expression):
                    expression = ast.BinOp(target, operation, expression)
                    value = names[name] = evaluator.eval(program, expression)
                case ast.Expr(ast.Call(ast.Name("print"), [*_, last_argument])):
                    if not isinstance(last_argument, ast.JoinedStr):  # An f-string is no number.
                        printed = evaluator.eval(program, last_argument)
                case ast.Expr(ast.Name() as expression):
                    printed = evaluator.eval(program, expression)
                case _:
                    return ""
    except EVALUATION_ERRORS:
        return ""
    value = names.get("answer", value) if printed is None else printed
    return "" if value is None else _format_number(value)


def _format_number(value: Fraction) -> str:
    """Formats `value` as a decimal if that is exact, and otherwise as a fraction."""
    quotient = decimal.Context(prec=MAX_BITS).divide(value.numerator, value.denominator)
    return f"{quotient:f}" if quotient == value else str(value)


def _read_constant(constant: ast.Constant) -> Fraction:
    if isinstance(constant.value, bool) or not isinstance(constant.value, int | float):
        raise ValueError("the constant is not an int or a float")
    return _require_bit_limit(Fraction(repr(constant.value)))


def _raise_to_power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator == 1 and abs(exponent) <= MAX_BITS:
        return base**exponent.numerator
    return Fraction(f"{math.pow(base, exponent):.15g}")


def _require_bit_limit(value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise OverflowError(f"the numerator or denominator exceeds {MAX_BITS} bits")
    return value


def _limit_result_size(function: Callable[..., Fraction | int]) -> Callable[..., Fraction]:
    return lambda *operands: _require_bit_limit(Fraction(function(*operands)))


OPERATORS = {
    ast.Add: _limit_result_size(operator.add),
    ast.Sub: _limit_result_size(operator.sub),
    ast.Mult: _limit_result_size(operator.mul),
    ast.Div: _limit_result_size(operator.truediv),
    ast.FloorDiv: _limit_result_size(operator.floordiv),
    ast.Mod: _limit_result_size(operator.mod),
    ast.Pow: _limit_result_size(_raise_to_power),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}

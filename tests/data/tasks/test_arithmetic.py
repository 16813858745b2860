import re

from coconut_jax.data.tasks import arithmetic, splits

SYMBOLS = {"Add": "+", "Subtract": "-", "Multiply by": "*", "Divide by": "/"}


def test_a_modular_chains_steps_and_answer_follow_from_its_expression():
    for example in splits.generate(arithmetic.sample_modular_chain, {"train": 200})["train"]:
        expression = re.fullmatch(r"Modulo 7, what is (.*)\?", example.question)[1]
        value, expected_steps = int(expression.lstrip("(")[0]), []
        for operation in re.findall(r"[-+*]\d", expression):
            result = eval(f"{value}{operation}") % 7
            expected_steps.append(f"<<{value}{operation}={result}>>")
            value = result
        assert (example.steps, example.answer) == (tuple(expected_steps), str(eval(expression) % 7))


def test_an_integer_chains_steps_and_answer_follow_from_its_question():
    for example in splits.generate(arithmetic.sample_integer_chain, {"train": 200})["train"]:
        value, expected_steps = int(re.search(r"Take (\d+)", example.question)[1]), []
        for verb, operand in re.findall(rf"({'|'.join(SYMBOLS)}) (\d)", example.question):
            expression = f"{value}{SYMBOLS[verb]}{operand}"
            value = eval(expression)
            assert value.is_integer()
            value = int(value)
            expected_steps.append(f"<<{expression}={value}>>")
        assert (example.steps, example.answer) == (tuple(expected_steps), str(value))

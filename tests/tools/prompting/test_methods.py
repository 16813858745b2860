"""Tests each prompting method's control flow with a scripted model, and the `pal` calculator."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coconut_jax.data.example import Example
from coconut_jax.inference.scoring import DEFAULT_SCORER
from coconut_jax.tools.prompting.calculator import evaluate_program
from coconut_jax.tools.prompting.calls import Completion, run_dialogues
from coconut_jax.tools.prompting.exemplars import EXEMPLARS
from coconut_jax.tools.prompting.methods import PROMPTING_METHODS, PromptingTask, is_answer_call

QUESTION = "Ann has 3 hats. She buys 4. How many has she?"
TASK = PromptingTask(
    Example(QUESTION, (), "7"), DEFAULT_SCORER, [Example("1 + 1?", ("Add them.",), "2")], samples=5
)


def run_scripted_method(method, *script, task=TASK):
    """Runs `method` with `script` as the model's replies, and returns the answer and the calls.

    Asserts that the method consumes every reply of `script`.
    """
    calls, replies = [], list(script)

    def complete_calls(batch):
        calls.extend(batch)
        reply = replies.pop(0)
        texts = [reply] if isinstance(reply, str) else reply
        assert len(texts) in (0, batch[0].samples)
        return [Completion(texts, 1, 1, 0)]

    ((answer, *_),) = run_dialogues([PROMPTING_METHODS[method](task, QUESTION)], complete_calls)
    assert not replies
    assert all(QUESTION in call.request for call in calls)
    return answer, calls


def test_direct_continues_the_answer_phrase():
    answer, (call,) = run_scripted_method("direct", " 1,207, not 5")
    assert (answer, call.examples, call.temperature) == ("1,207", (), 0)


def test_zero_shot_cot_repeats_its_reasoning_and_then_asks_for_the_answer():
    answer, (first, second) = run_scripted_method("zero_shot_cot", " 3 + 4 = 7.", " 7, not 8")
    assert answer == "7"
    assert second.reply_prefix.startswith(f"{first.reply_prefix} 3 + 4 = 7.\n")


def test_few_shot_cot_takes_the_first_marked_answer():
    answer, (call,) = run_scripted_method("few_shot_cot", "The answer is 1. So the answer is 9.")
    assert (answer, call.examples) == ("1", (("1 + 1?", "Add them.\nThe answer is 2"),))


@pytest.mark.parametrize(
    ("method", "earlier_replies", "sample_count"),
    [
        ("few_shot_cot", [], 1),
        ("self_ask", [], 1),
        ("least_to_most", [" No part"], 1),
        ("tree_of_thoughts", [["Plan"] * 5, [" 1"] * 5], 5),
    ],
)
def test_an_unmarked_reply_gets_an_answer_call_without_the_question_that_it_invents(
    method, earlier_replies, sample_count
):
    replies = ["It is 9, less 2.\nQuestion: And 6?\nThe answer is 6"] * sample_count
    votes = [[" 1"] * 5] if method == "tree_of_thoughts" else []
    answer, calls = run_scripted_method(method, *earlier_replies, replies, *votes, " 7.")
    assert (answer, [call for call in calls if is_answer_call(call)]) == ("7", calls[-1:])
    assert calls[-1].reply_prefix.endswith("It is 9, less 2.\nThe answer is")


def test_an_answer_may_be_a_sentence():
    text = "So.\nThe answer is: Tom is a zhorpus.\nBye"
    assert (
        run_scripted_method(
            "few_shot_cot",
            text,
            task=PromptingTask(Example(QUESTION, (), "Tom is a b."), DEFAULT_SCORER, [], 1),
        )[0]
        == "Tom is a zhorpus"
    )


def test_self_consistency_votes_by_value_ignores_empty_answers_and_breaks_ties_by_order():
    replies = ["#### 8", "#### 7", "?", "So 7", "?"]
    assert run_scripted_method("self_consistency", replies, "", " 7.0", "")[0] in ("7", "7.0")
    replies = ["?", "#### 8", "#### 7", "#### 7", "#### 8"]
    assert run_scripted_method("self_consistency", replies, "")[0] == "8"


def test_self_ask_appends_the_answer_phrase_only_if_it_is_missing():
    assert run_scripted_method("self_ask", " yes\nAsk: Sum?\nFind: 7\nThe answer is 7")[0] == "7"
    answer, (_, second) = run_scripted_method("self_ask", " yes\nAsk: Sum?\nFind: 6", " 7")
    assert answer == "7"
    assert second.reply_prefix.endswith("Find: 6\nThe answer is")


def test_least_to_most_answers_the_subquestions_in_order_and_the_question_last():
    answer, calls = run_scripted_method(
        "least_to_most", " First?\n- Second?\n- First?\nNo part", "3.", "4.", "The answer is 7"
    )
    assert answer == "7"
    assert calls[-1].request == f"{QUESTION}\nFirst? 3.\nSecond? 4.\nNow: How many has she?"


def test_pal_evaluates_the_generated_program():
    assert run_scripted_method("pal", "hats = 3\nanswer = hats + 4\n")[0] == "7"


def test_tree_of_thoughts_follows_the_winning_plan_and_ignores_invalid_votes():
    plans, solutions = [f"Plan {c}" for c in "ABCDE"], [f"The answer is {n}" for n in range(5, 10)]
    votes = [" 4", " 9", " 9", " none", " 2."]
    answer, calls = run_scripted_method(
        "tree_of_thoughts", plans, votes, solutions, [" 3", " 1", " 3", "", ""]
    )
    assert "plan: Plan B\n" in calls[2].request
    assert answer == "7"


def test_self_refine_stops_when_it_approves_or_after_four_rounds_and_scores_the_last_program():
    def format_rewrite(n):
        return f"It is wrong.\n```python\nanswer = {n}\n```"

    answer, calls = run_scripted_method(
        "self_refine", "answer = 6\n", format_rewrite(7), "It is right."
    )
    assert (answer, "answer = 7" in calls[-1].request) == ("7", True)
    assert (
        run_scripted_method("self_refine", "answer = 7\n", *map(format_rewrite, (1, 2, 3, 4)))[0]
        == "4"
    )


def test_a_call_that_exceeds_the_context_length_gives_an_empty_answer():
    assert run_scripted_method("zero_shot_cot", " 7", [])[0] == ""


def test_the_calls_of_unfinished_dialogues_are_batched():
    batch_sizes = []

    def complete_calls(calls):
        batch_sizes.append(len(calls))
        return [Completion([f"{c.request} 5"], 1, 1, 0) for c in calls]

    questions = "The answer is", "Unsure", "The answer is"
    outcomes = run_dialogues(
        [PROMPTING_METHODS["self_ask"](TASK, q) for q in questions], complete_calls
    )
    assert (batch_sizes, [len(outcome.calls) for outcome in outcomes]) == ([3, 1], [1, 2, 1])


def test_the_exemplar_programs_evaluate_to_their_answers():
    for exemplar in EXEMPLARS:
        assert (
            evaluate_program("\n".join(subproblem.code for subproblem in exemplar.subproblems))
            == exemplar.answer
        )


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("a = 0.1 + 0.2  # Rounding is no error.", "0.3"),
        ("answer = 7 // 2\nanswer **= 2\nother = -answer % 4", "9"),
        ("answer = 1234567 * 7654321", "9449772114007"),
        ("a = 3 ** 40", "12157665459056928801"),
        ("a = 1 / 3", "1/3"),
        ("answer = 6\nprint(answer)", "6"),
        ("a = 6\nb = 1\nprint('Total:', a * 2)", "12"),
        ("a = -0.0 * 3", "0"),
        ("", ""),
        ("a = b", ""),
        ("a = 1 / 0", ""),
        ("a = 9 ** 9 ** 9 ** 9", ""),
        ("a = 1e308 * 10", ""),
        ("a = (-8) ** 0.5", ""),
        ("a = 'x' * 10", ""),
        ("a = True", ""),
        ("a = (1).real", ""),
        ("a = [1][0]", ""),
        ("a = 1\nwhile a: pass", ""),
        ("a = " + "-" * 3000 + "1", ""),
        ("a = 1\n" * 1000, ""),
    ],
)
def test_the_calculator_supports_only_assignments_and_arithmetic(program, expected):
    assert evaluate_program(program) == expected


def test_the_calculator_executes_nothing(tmp_path):
    for call in (
        f"open({str(tmp_path / 'made')!r}, 'w')",
        f"__import__('os').mkdir({str(tmp_path / 'made')!r})",
    ):
        assert evaluate_program(f"a = 1\n{call}") == evaluate_program(f"a = {call}") == ""
    assert not list(tmp_path.iterdir())


@given(st.text("a1 =+-*/()\n.e\0"))
def test_any_text_evaluates_to_a_number_or_an_empty_string(text):
    answer = evaluate_program(f"a = {text}")
    assert answer == "" or float(answer) == float(answer)

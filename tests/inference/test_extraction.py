"""Tests `score_reply`. The replies here and in replies.json are synthetic (model-written)."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coconut_jax import CoconutError, score_reply

CASES = json.loads(Path(__file__).with_name("replies.json").read_text(encoding="utf-8"))
COLOR_QUESTIONS = (
    "Which?\nA) dark red\nB) red\nC) blue\nD) green",
    "Which? Options: (A) dark red (B) red (C) blue (D) green",
    "which ? a ) dark red , b ) red , c ) blue , d ) green",
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['reply'][:40]} {case['gold']}")
def test_each_stored_reply_gets_its_expected_score(case):
    assert score_reply(case["reply"], case["gold"], case.get("question", "")) is case["expected"]


@pytest.mark.parametrize(
    ("reply", "correct_gold", "wrong_gold"),
    [
        ("The answer is 9.", "9 (apples)", "19 (apples)"),
        ("The answer is 25.", "025", "250"),
        ("The answer is 0011.", "0011", "11"),
        ("The answer is 12, not 13.", "12", "13"),
        ("The answer is 18 dollars. That is 2 more than before.", "18", "2"),
        ("The answer is $18 per day.", "18", "1"),
        ("The answer is 12 red apples.", "12", "2"),
        ("The answer is 60 km/h.", "60", "60 km"),
        ("The answer is twelve.", "12", "2"),
        ("The answer is 2.5 million.", "2,500,000", "2.5"),
        ("The answer is 1 1/2 cups.", "1.5", "1"),
        ("The answer is 0.333333.", "1/3", "0.3"),
        ("The answer is 25%.", "25", "2.5"),
        ("The answer is 5 km.", "5 km", "5 m"),
        ("The answer is 50 cents.", "50", "$50"),
        ("The answer is x = -4.", "-4", "y = -4"),
        ("The answer is 2^3.", "8", "2"),
        ("The answer is 5!", "120", "5"),
        ("The answer is $2\\sqrt{3}$.", "\\sqrt{12}", "2"),
        ("The answer is 3/sqrt(pi).", "\\frac{3}{\\sqrt{\\pi}}", "3"),
        ("The answer is 8*pi.", "8\\pi", "8"),
        ("The answer is 5\u03c0.", "5 pi", "5"),
        ("The answer is 3:30.", "3:30", "1:10"),
        ("The answer is 2020-01-02.", "2020-01-02", "2020-02-01"),
        ("**Final Answer:**\n\\[ 42 \\]", "42", "4"),
        ("### Final Answer\n\n**42**\n\nThat took 4 steps.", "42", "4"),
        ("**Final Answer:** She earns $\\boxed{18}$ in 2 days.", "18", "2"),
        ("Answer: The answer is 6.", "6", "7"),
        ("The final answer is $\\boxed{6}$. I hope it is correct.", "6", "7"),
        ("She has 5 - 2 = 3.\n#### 3", "3", "5"),
        ("<<5-2=3>>\n### 3", "3", "5"),
        ("It lies on the Seine.\n#### Paris", "Paris", "Seine"),
        ("#### Solution\n#### 1. Add 2\n### Step 2: Sum\n\\boxed{3}", "3", "2"),
        ("Put it in \\boxed{}. So \\boxed{3}.", "3", "2"),
        ("So $\\boxed{\\dfrac{\\sqrt{2}}{2}}$.", "\\frac{1}{\\sqrt{2}}", "\\sqrt{2}"),
        ("\\boxed{12 \\text{ cm}}", "12", "1"),
        ("\\boxed{12 \\text{ cm}^2}", "12", "144"),
        ("\\boxed{\\text{Evelyn}}", "evelyn", "Eve"),
        ("The answer is St. Louis. It lies on a river.", "St. Louis", "St"),
        ("The answer is Mrs. Thrupp.", "Mrs. Thrupp", "Mrs. Varn"),
        ("The answer is J. K. Rowling. She wrote it.", "J. K. Rowling", "J. K. Simmons"),
        ("The answer is Washington, D.C.", "Washington, D.C.", "Washington"),
        ("The answer is the Nile because it is longer.", "Nile", "longer"),
        ("The answer is 1, 2, 3.", "1, 2, 3", "3, 2, 1"),
        ("The answer is [4, 4].", "[4,4]", "4"),
        ("The answer is C#.", "C#", "C"),
        ("The answer is (B) 21.", "B", "A"),
        ("Answer: No, it is not.", "no", "yes"),
        ("The answer is 20 - 8 = 12.", "12", "20"),
        ("The answer is negative 5.", "-5", "5"),
        ("The answer is 42. To verify that the answer is correct, 42 / 6 = 7.", "42", "7"),
        ("I got \\boxed{12}. Wait, no. The answer is 15.", "12", "15"),
        ("The answer is 4.\nAnd 2 + 3?\nThe answer is 5.", "4", "5"),
        ("<answer>4</answer> <think>Hm.</think> <answer>5</answer>", "4", "5"),
        ("#### 18\n\nI checked this in 2 ways.", "18", "2"),
        ("The roots are \\boxed{2} and \\boxed{3}.", "2,3", "2"),
        ("\\boxed{x = 2, x = 3}", "2, 3", "3"),
        ("\\boxed{2x+3}", "3 + 2x", "2x"),
        ("\\boxed{\\text{east}}", "East", "\\text{seat}"),
        ("\\boxed{2^{-2024}}", "\\frac{1}{4^{1012}}", "2^{-2025}"),
        ("\\boxed{\\frac{1}{2004!}}", "\\frac{2005}{2005!}", "\\frac{1}{2005!}"),
        ("\\boxed{(1, e^{-90})}", "\\left(1, \\frac{1}{e^{90}}\\right)", "(1, e^{-91})"),
        ("\\boxed{0.0000001}", "10^{-7}", "10^{-8}"),
        ("\\boxed{y = 0.5x}", "2y = x", "y = 0.5000001x"),
        ("\\boxed{x^2 + 1 = 0}", "x^2 = -1", "x^2 + 4 = 0"),
        ("\\boxed{\\left[4, 4\\right]}", "[4, 4]", "4"),
        ("\\boxed{3 4}", "3 4", "\\sqrt{49}"),
        ("\\boxed{x + 2m}", "2m + x", "x + 2"),
        ("\\boxed{\\frac{1}{2} mg}", "\\frac{gm}{2}", "0.5"),
        ("\\boxed{\\frac{1}{2}x}", "x/2", "\\frac{1}{2x}"),
        ("The answer is 5 kilometers.", "5", "5 \\text{ m}"),
        ("The answer is 50 cents each.", "50", "$50"),
        ("The answer is $2.5 million.", "2500000", "\u20ac2,500,000"),
        ("\\boxed{x > 3}", "3 < x", "x \\ge 3"),
        ("\\boxed{[0, 1)}", "\\left[0, 1\\right)", "(0, 1)"),
        ("\\boxed{2\\pi h}", "2h\\pi", "2\\pi"),
        ("\\boxed{2\\sqrt{3} \\text{ cm}}", "\\sqrt{12}", "2"),
        ("\\boxed{\\sqrt{12}}", "2\\sqrt{3} \\text{ cm}", "2"),
        ("\\boxed{\\sin(\\pi / 3)}", "\\frac{\\sqrt3}{2}", "\\frac12"),
        ("The answer is Odo is a glimmet.", "Odo is a glimmet.", "Tom is a glimmet."),
    ],
)
def test_a_reply_matches_only_its_own_answer(reply, correct_gold, wrong_gold):
    assert score_reply(reply, correct_gold) is True
    assert score_reply(reply, wrong_gold) is False


@pytest.mark.parametrize(
    "continuation",
    [
        *(" or 13", ", 13", " to 14", "-13", " + 4", "/5", "x", " x", " xy", "^2", "!", "\u00b2"),
        *(" pi", "*pi", "/sqrt(pi)", "\\sqrt{2}", "e", "i", " ln 2", " cos theta", ":30", ".5"),
        *(" squared", " factorial", " thirds", " tenths", " dozen eggs", " hundred", " millions"),
        *(" and a half", " or more", " at most", " is wrong", " (or 13)", " (thousands)", "k"),
        *(" apples or pears", " times pi", " less than the cost", " \\pm 1", " \\text{ million}"),
        *(", which is wrong", " = 2y", " < x", "...", "} + {4", "\\ldots", " radians squared"),
    ],
)
def test_a_number_that_only_begins_the_answer_does_not_score(continuation):
    assert score_reply(f"The answer is 12{continuation}", 12) is False
    if "}" not in continuation:
        assert score_reply(f"\\boxed{{12{continuation}}}", 12) is False


@pytest.mark.parametrize(
    "reply",
    [
        *("The answer is not 12.", "The answer is greater than 12.", "The answer is 11 or 12."),
        *("The answer is 2x = 12.", "\\boxed{x + y = 12}", "\\boxed{x = 2, y = 12}"),
        *("The answer is not \\boxed{12}.", "The answer is 11 or \\boxed{12}.", "-\\boxed{12}"),
        *("\\boxed{12} or 13", "$\\boxed{12}\\pi$", "\\boxed{12}/5", "\\boxed{12} is wrong."),
        *("\\boxed{11}\nSo \\boxed{12}", "The answer is 3 * 4.", "\\boxed{x \\ne 12}"),
        "The answer is unknown. The answer is 12.",
    ],
)
def test_a_number_that_is_not_the_whole_first_answer_does_not_score(reply):
    assert score_reply(reply, "12") is False


@pytest.mark.parametrize(
    "reply",
    [
        *(
            "",
            "12",
            "There are **12** eggs.",
            "The answer is",
            "\\boxed{12",
            "To get the answer: 12",
        ),
        *("I don't think the answer is 12.", "Suppose the answer is 12.", "Tom's answer is 12."),
        *("It is false that the answer is 12.", "A wrong answer is 12.", "Wrong answer: 12"),
        *("<think>The answer is 12.", "The answer is 12.</think>I give up."),
        "It is 7.\n\n**Question:** And 6 + 6?\n#### 12",
        "It is 7.\n### Problem 2\nAnd 6 + 6? The answer is 12.",
        "It is 7. Q: And 6 + 6? A: The answer is 12.",
        "It is 7. Here is another example: 6 + 6 = \\boxed{12}",
        "#### Paris\nAnd Rome?\n#### Italy",
    ],
)
def test_a_reply_that_marks_no_answer_gets_none(reply):
    assert score_reply(reply, "12") is None


def test_a_reply_may_repeat_its_own_question():
    assert score_reply("Question: 6 + 6?\nAnswer: 12", "12", "6 + 6?") is True
    assert score_reply("Question: 6 + 6?\nAnswer: 12", "12", "5 + 7?") is None


@pytest.mark.parametrize("question", COLOR_QUESTIONS)
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("The answer is B, not A.", "B"),
        ("Answer: (b)", "B"),
        ("The correct option is C because it is cold.", "C"),
        ("The answer is dark red.", "A"),
        ("The answer is option D.", "D"),
        ("The answer is **C) blue**. It is cold.", "C"),
        ("The answer is C. Blue.", "C"),
        ("The answer is C. The sky is not red.", "C"),
        ("\\boxed{\\text{(C)}}", "C"),
        ("The correct answer is B.\n\nA) is too dark.\nC) is too cold.", "B"),
        ("The answer is (A) dark red or (B) red.", None),
        ("The answer is A) blue.", None),
        ("The answer is A. Blue.", None),
        ("The answer is A, B or C.", None),
        ("The answer is not blue.", None),
        ("The answer is a guess.", None),
        ("The answer is 7:20 A.M.", None),
    ],
)
def test_an_option_is_named_by_label_or_text(question, reply, expected):
    correct_labels = [label for label in "ABCD" if score_reply(reply, label, question)]
    assert correct_labels == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        (("1:05 P.M.", "7:20 A.M."), "7:20 A.M.", "B"),
        (("Mr. Oxlade", "Mrs. Thrupp"), "Mrs. Thrupp. She has 9.", "B"),
        (("C. Darwin", "A. Lincoln"), "A. Lincoln.", "B"),
        (("10", "15"), "15.5.", None),
        (("10", "15"), "15 apples.", "B"),
        (("5 m", "5 km"), "5.", None),
    ],
)
def test_an_option_is_named_only_by_its_whole_text(options, answer, expected):
    question = "Which?\nA) {}\nB) {}".format(*options)
    labels = [label for label in "AB" if score_reply(f"The answer is {answer}", label, question)]
    assert labels == ([expected] if expected else [])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(-9999, 9999), min_size=2, max_size=2, unique=True),
    st.lists(
        st.sampled_from(["The answer is {}.", "\\boxed{{{}}}", "#### {}", "<answer>{}</answer>"]),
        min_size=2,
        max_size=2,
    ),
    st.text("abc 12.,?*$\n", max_size=20),
)
def test_nothing_after_the_first_marked_answer_changes_the_verdict(numbers, marks, filler):
    reply = f"{marks[0].format(numbers[0])}\nNow {filler}\n{marks[1].format(numbers[1])}"
    assert [score_reply(reply, number) for number in numbers] == [True, False]


def test_a_reply_that_is_not_a_string_is_refused():
    with pytest.raises(CoconutError, match="score_reply needs strings"):
        score_reply(["The answer is 7."], "7")

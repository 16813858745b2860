"""The prompting methods. docs/prompting.md cites their papers.

Each method returns a `Dialogue` about one question. Its function name is its `--method` value.
"""

import collections
import dataclasses
import functools
import re
import textwrap
from collections.abc import Callable, Sequence

from coconut_jax.data.example import Example
from coconut_jax.inference.equivalence import parse_number
from coconut_jax.inference.extraction import extract_answer, truncate_at_next_question
from coconut_jax.inference.scoring import Scorer
from coconut_jax.tools.prompting.calculator import evaluate_program
from coconut_jax.tools.prompting.calls import MAX_NEW_TOKENS, Call, Dialogue, SoftThinking
from coconut_jax.tools.prompting.exemplars import EXEMPLARS, Exemplar

ANSWER_PHRASE = "The answer is"
REASONING_CUE = "I will work through it one step at a time."
SAMPLING_TEMPERATURE = 0.7
NUMBER_TOKEN_LIMIT = 16  # The token limit of a numeric answer.
SHORT_TOKEN_LIMIT = 64  # The token limit of a plan, or of a part of a solution.
CANDIDATE_COUNT, VOTE_COUNT = 5, 5  # At each level of `tree_of_thoughts`.
MAX_REFINEMENT_ROUNDS = 4  # For `self_refine`.
MAX_SUBQUESTIONS = 5  # For `least_to_most`.


@dataclasses.dataclass(frozen=True)
class PromptingTask:
    """One example, and the settings for prompting the model with it."""

    example: Example  # The model never sees its gold answer, whose form delimits an answer's span.
    scorer: Scorer
    shots: Sequence[Example]  # The solved examples that the few-shot methods put in the prompt.
    samples: int
    max_new_tokens: int = MAX_NEW_TOKENS
    soft_thinking: SoftThinking | None = None
    enable_thinking: bool = False  # Whether the chat template lets the model think.

    def make_few_shot_call(self, question: str) -> Call:
        few_shot_pairs = [
            (e.question, "\n".join([*e.steps, f"{ANSWER_PHRASE} {e.answer}"])) for e in self.shots
        ]
        return Call(question, tuple(few_shot_pairs), limit=self.max_new_tokens)


def direct(task: PromptingTask, question: str) -> Dialogue:
    return _complete_answer_phrase(task, Call(question, reply_prefix=ANSWER_PHRASE))


def _complete_answer_phrase(task: PromptingTask, call: Call) -> Dialogue:
    """Returns the answer that the model appends to the `ANSWER_PHRASE` in `call.reply_prefix`."""
    limit = NUMBER_TOKEN_LIMIT * (2 if parse_number(task.example.answer) is None else 1)
    (text,) = yield Call(call.request, call.examples, call.reply_prefix, limit)
    return extract_answer(f"{ANSWER_PHRASE} {text.lstrip(': ')}", task.example) or ""


def _ask_for_answer(task: PromptingTask, call: Call, reply: str) -> Dialogue:
    """Makes an answer call, which appends `ANSWER_PHRASE` to the model's `reply` to `call`."""
    reasoning = truncate_at_next_question(reply, task.example.question).rstrip() or reply
    reply_prefix = f"{call.reply_prefix}{reasoning}\n{ANSWER_PHRASE}"
    return _complete_answer_phrase(task, call._replace(reply_prefix=reply_prefix))


def is_answer_call(call: Call) -> bool:
    return call.reply_prefix.endswith(f"\n{ANSWER_PHRASE}")


def _read_answer(task: PromptingTask, call: Call, reply: str) -> Dialogue:
    """Returns the answer that `reply` marks, or else makes an answer call."""
    return extract_answer(reply, task.example) or (yield from _ask_for_answer(task, call, reply))


def _enable_sampling(call: Call, samples: int = 1) -> Call:
    return call._replace(samples=samples, temperature=SAMPLING_TEMPERATURE)


def _vote_on_replies(
    task: PromptingTask,
    call: Call,
    get_answer: Callable[[PromptingTask, Call, str], Dialogue] = _read_answer,
) -> Dialogue:
    """Makes `call`, and returns the most frequent answer among its replies."""
    answers = []
    for reply in (yield call):
        if answer := (yield from get_answer(task, call, reply)):
            answers.append(answer)
    return task.scorer.find_most_frequent(answers)[0] if answers else ""


def zero_shot_cot(task: PromptingTask, question: str) -> Dialogue:
    call = Call(question, reply_prefix=REASONING_CUE, limit=task.max_new_tokens)
    return _vote_on_replies(task, call, _ask_for_answer)


def soft_thinking(task: PromptingTask, question: str) -> Dialogue:
    """`zero_shot_cot` with soft reasoning. With several samples, their answers vote."""
    cue = "" if task.enable_thinking else REASONING_CUE  # A cue would keep <think> from opening.
    call = Call(question, reply_prefix=cue, limit=task.max_new_tokens, samples=task.samples)
    return _vote_on_replies(task, call._replace(soft_thinking=task.soft_thinking), _ask_for_answer)


def few_shot_cot(task: PromptingTask, question: str) -> Dialogue:
    return _vote_on_replies(task, task.make_few_shot_call(question))


def self_consistency(task: PromptingTask, question: str) -> Dialogue:
    return _vote_on_replies(task, _enable_sampling(task.make_few_shot_call(question), task.samples))


def self_ask(task: PromptingTask, question: str) -> Dialogue:
    cue, few_shot_pairs = "Smaller questions will help:", []
    for exemplar in EXEMPLARS:
        lines = [f"Ask: {part.question}\nFind: {part.sentence}" for part in exemplar.subproblems]
        reply = "\n".join([f"{cue} yes", *lines, f"{ANSWER_PHRASE} {exemplar.answer}"])
        few_shot_pairs.append((exemplar.question, reply))
    return _vote_on_replies(task, Call(question, tuple(few_shot_pairs), cue, task.max_new_tokens))


def least_to_most(task: PromptingTask, question: str) -> Dialogue:
    make_call = functools.partial(Call, limit=SHORT_TOKEN_LIMIT, stops=("\n\n",))
    format_request = "{}\nList the questions to answer first, easiest first.".format
    decompositions = [
        (format_request(e.question), "\n".join(f"- {p.question}" for p in e.subproblems[:-1]))
        for e in EXEMPLARS
    ]
    (listing,) = yield make_call(format_request(question), tuple(decompositions), reply_prefix="-")
    subquestions = list(dict.fromkeys(re.findall(r"^- *(.+\?)", f"-{listing}", re.MULTILINE)))
    last_sentence = re.split(r"(?<=[.!?])\s+", question)[-1]

    few_shot_pairs = []
    for problem, (first, last), answer in EXEMPLARS:
        few_shot_pairs.append((f"{problem}\nNow: {first.question}", first.sentence))
        second_request = f"{problem}\n{first.question} {first.sentence}\nNow: {last.question}"
        few_shot_pairs.append((second_request, f"{last.sentence} {ANSWER_PHRASE} {answer}"))
    context = question
    for subquestion in (*subquestions[:MAX_SUBQUESTIONS], last_sentence):
        call = make_call(f"{context}\nNow: {subquestion}", tuple(few_shot_pairs))
        (text,) = yield call
        context += f"\n{subquestion} {text.strip()}"
    return (yield from _read_answer(task, call, text))


def pal(task: PromptingTask, question: str) -> Dialogue:
    (program,) = yield _make_program_call(task, question)
    return evaluate_program(textwrap.dedent(program))


def _make_program_call(task: PromptingTask, question: str) -> Call:
    format_request = "{}\nWrite Python assignments that compute the answer.".format
    few_shot_pairs = tuple(
        (format_request(exemplar.question), _format_code_block(_format_program(exemplar)))
        for exemplar in EXEMPLARS
    )
    request = format_request(question)
    return Call(request, few_shot_pairs, "```python\n", task.max_new_tokens, stops=("```",))


def tree_of_thoughts(task: PromptingTask, question: str) -> Dialogue:
    """Searches two levels with a beam width of 1: a plan, and then a solution that follows it."""
    request = f"{question}\nSay in one sentence how you would solve this."
    plans = yield _enable_sampling(Call(request, limit=SHORT_TOKEN_LIMIT), CANDIDATE_COUNT)
    plan = yield from _select_by_vote(question, "plan", plans)
    request = (
        f"{question}\nFollow this plan: {plan}\n"
        f'Be brief, and end with "{ANSWER_PHRASE}" and the answer.'
    )
    solutions = yield _enable_sampling(Call(request, limit=task.max_new_tokens), CANDIDATE_COUNT)
    solution = yield from _select_by_vote(question, "solution", solutions)
    return (yield from _read_answer(task, Call(request), solution))


def _select_by_vote(question: str, candidate_type: str, candidates: Sequence[str]) -> Dialogue:
    """Has the model vote on `candidates`, and returns the candidate with the most votes.

    A vote that cannot be parsed is ignored, and the earliest candidate wins a tie.
    """
    choices = [f"Choice {number}: {text.strip()}" for number, text in enumerate(candidates, 1)]
    request = "\n\n".join([question, *choices, f"Which choice is the best {candidate_type}?"])
    call = Call(request, reply_prefix="The best is Choice", limit=4)
    texts = yield _enable_sampling(call, VOTE_COUNT)
    votes = collections.Counter(
        int(vote[1]) for text in texts if (vote := re.match(r"\s*(\d+)", text))
    )
    return candidates[max(range(len(candidates)), key=lambda index: votes[index + 1])].strip()


def self_refine(task: PromptingTask, question: str) -> Dialogue:
    """Has the model review and rewrite a `pal` program. Only the last program is scored."""
    format_request = "{}\n{}\nReview this program. If it is wrong, write it anew.".format
    few_shot_pairs = []
    for exemplar, is_correct in zip(EXEMPLARS, (False, True, True, False), strict=True):
        program, review = _format_program(exemplar), "Each line follows the question. It is right."
        if not is_correct:
            review = f"It stops before the last step. It is wrong.\n{_format_code_block(program)}"
            program = f"answer = {exemplar.subproblems[0].code.partition('= ')[2]}\n"
        request = format_request(exemplar.question, _format_code_block(program))
        few_shot_pairs.append((request, review))

    (program,) = yield _make_program_call(task, question)
    for _ in range(MAX_REFINEMENT_ROUNDS):
        request = format_request(question, _format_code_block(program))
        call = Call(request, tuple(few_shot_pairs), limit=task.max_new_tokens)
        (review,) = yield _enable_sampling(call)
        rewritten = re.search(r"```(?:python)?\n(.*?)```", review, re.DOTALL)
        if "It is right" in review or not rewritten or rewritten[1] == program:
            break
        program = rewritten[1]
    return evaluate_program(textwrap.dedent(program))


def _format_program(exemplar: Exemplar) -> str:
    return "".join(f"{subproblem.code}\n" for subproblem in exemplar.subproblems)


def _format_code_block(program: str) -> str:
    return f"```python\n{program}```"


PROMPTING_METHODS: dict[str, Callable[[PromptingTask, str], Dialogue]] = {
    method.__name__: method
    for method in (
        *(direct, zero_shot_cot, few_shot_cot, self_consistency, self_ask),
        *(least_to_most, pal, tree_of_thoughts, self_refine, soft_thinking),
    )
}

"""Builds and scores pairs of questions that differ in a few edges and have opposite answers."""

import itertools
import re
from typing import TypedDict

import networkx as nx

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.question_graph import FACT, QuestionGraph, is_terse
from coconut_jax.inference.intervals import Accuracy, compute_accuracy
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun


class PairAccuracies(TypedDict):
    original: Accuracy
    rewired: Accuracy
    both: Accuracy
    without_a_pair: int  # The number of questions that cannot be rewired.


def rewire_example(example: Example, question_graph: QuestionGraph) -> Example | None:
    """Returns a copy of `example` with the opposite answer, or None if it cannot be rewired.

    The queried person swaps edges with a person who reaches only the wrong option. The rest of the
    question is unchanged, so a rule that ignores the person answers exactly one of the two
    questions correctly.
    """
    queried_person, people = question_graph.person, question_graph.people
    correct_option, wrong_option = question_graph.correct_option, question_graph.wrong_option
    distances_to_wrong = question_graph.compute_ancestor_distances(wrong_option)
    distances_to_correct = question_graph.compute_ancestor_distances(correct_option)
    candidates = [p for p in people if p in distances_to_wrong and p not in distances_to_correct]
    if not candidates or queried_person not in people:
        return None
    other_person = max(candidates, key=lambda person: distances_to_wrong[person])
    swapped_names = {queried_person: other_person, other_person: queried_person}

    def swap_person(fact: re.Match[str]) -> str:
        return fact[0].replace(fact[2], swapped_names.get(fact[2], fact[2]), 1)

    def format_step(parent: str, child: str) -> str:
        if is_terse([example]):
            return f"{child}."
        subject = parent if parent == queried_person else f"Every {parent}"
        return f"{subject} is a {child}."

    path = [queried_person, *nx.shortest_path(question_graph.graph, other_person, wrong_option)[1:]]
    steps = [format_step(*edge) for edge in itertools.pairwise(path)]
    answer = f"{example.answer.rpartition(correct_option)[0]}{wrong_option}."
    question = FACT.sub(swap_person, example.question)
    return Example(question, tuple(steps), answer, None, example.origin)


def score_pairs(run: AnalyzedRun) -> PairAccuracies | None:
    """Scores the original and the rewired examples of `run`. Returns None if there is no pair."""
    assert run.question_graphs
    rewired = map(rewire_example, run.examples, run.question_graphs)
    pairs = [(e, correct) for e, correct in zip(rewired, run.baseline.outcomes, strict=True) if e]
    if not pairs:
        return None
    original_outcomes = [correct for _, correct in pairs]
    rewired_outcomes = run.reasoner.evaluate([example for example, _ in pairs]).outcomes
    both_outcomes = [a and b for a, b in zip(original_outcomes, rewired_outcomes, strict=True)]
    return {
        "original": compute_accuracy(original_outcomes),
        "rewired": compute_accuracy(rewired_outcomes),
        "both": compute_accuracy(both_outcomes),
        "without_a_pair": len(run.examples) - len(pairs),
    }

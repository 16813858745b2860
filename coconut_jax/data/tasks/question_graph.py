"""Parses the graph of a ProsQA-style question from the question's text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from coconut_jax.data.example import Example
from coconut_jax.data.lazy_networkx import nx

FACT = re.compile(r"(?:(Every|No) )?(\w+) is an? (\w+)\.")
QUERY = re.compile(r"\s*Is (\w+) an? (\w+) or (?:an? )?(\w+)\?")


class QuestionGraph(NamedTuple):
    graph: nx.DiGraph  # The nodes are names, in order of first mention.
    exclusions: list[tuple[str, str]]  # Each (a, b) is stated as "No a is a b."
    person: str
    options: tuple[str, str]
    correct_option: str

    @property
    def wrong_option(self) -> str:
        return self.options[self.options[0] == self.correct_option]

    @property
    def people(self) -> list[str]:
        return [node for node, parent_count in self.graph.in_degree if not parent_count]

    @property
    def concepts(self) -> list[str]:
        return [node for node, parent_count in self.graph.in_degree if parent_count]

    def compute_distances(self, start: str) -> dict[str, int]:
        """Returns the distance from `start` to each node that it reaches."""
        return nx.single_source_shortest_path_length(self.graph, start)

    def compute_ancestor_distances(self, end: str) -> dict[str, int]:
        """Returns the distance to `end` from each of its ancestors, and from `end` itself."""
        return nx.single_source_shortest_path_length(self.graph.reverse(copy=False), end)


def parse_question_graph(example: Example) -> QuestionGraph | None:
    """Returns the graph of `example`, or None if it is not a ProsQA-style question."""
    query = QUERY.fullmatch(FACT.sub("", example.question))
    answer = FACT.fullmatch(example.answer)
    if not query or not answer:
        return None
    facts, (person, *options) = FACT.findall(example.question), query.groups()
    graph = nx.DiGraph((a, b) for quantifier, a, b in facts if quantifier != "No")
    exclusions = [(a, b) for quantifier, a, b in facts if quantifier == "No"]
    graph.add_nodes_from([person, *options, *(name for pair in exclusions for name in pair)])
    if options.count(answer[3]) != 1 or not nx.is_directed_acyclic_graph(graph):
        return None
    return QuestionGraph(graph, exclusions, person, (options[0], options[1]), answer[3])


def parse_question_graphs(examples: Sequence[Example]) -> list[QuestionGraph] | None:
    """Returns the graph of each of `examples`, or None if any is not a ProsQA-style question."""
    question_graphs = []
    for example in examples:
        if (question_graph := parse_question_graph(example)) is None:
            return None
        question_graphs.append(question_graph)
    return question_graphs


def is_terse(examples: Sequence[Example]) -> bool:
    """Returns whether every step of `examples` is terse: only the name of the node it reaches."""
    steps = [step for example in examples for step in example.steps]
    return bool(steps) and not any(" " in step for step in steps)

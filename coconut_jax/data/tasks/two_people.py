"""A search from two start nodes: which concept do two people both belong to?

Three people each start a chain of the same length, and each pair of chains ends in its own shared
concept. Guessing from the graph alone therefore has an accuracy of 1/3, and a search from only one
of the two people has 1/2.
"""

from __future__ import annotations

import itertools
import random
import re
from typing import NamedTuple

from coconut_jax.data.example import Example
from coconut_jax.data.lazy_networkx import nx
from coconut_jax.data.tasks.prosqa import CONCEPTS, PEOPLE
from coconut_jax.data.tasks.question_graph import FACT

HOPS = range(2, 5)
QUERY = re.compile(r"\s*Which concept are (\w+) and (\w+) both in\?")


class TwoPeopleQuestion(NamedTuple):
    graph: nx.DiGraph  # The nodes are names, in order of first mention.
    correct: str
    wrong_concepts: list[str]  # For each queried person, the reachable leaf that is not the answer.


def sample_example(rng: random.Random, split: str, index: int) -> Example:
    """Samples the example at `index`. A step names both people's next concepts in random order."""
    hops, concepts = HOPS[index % len(HOPS)], iter(rng.sample(CONCEPTS, len(CONCEPTS)))
    chains = [[person, *itertools.islice(concepts, hops - 1)] for person in rng.sample(PEOPLE, 3)]
    shared_concepts = {pair: next(concepts) for pair in itertools.combinations(range(3), 2)}
    edges = [edge for chain in chains for edge in itertools.pairwise(chain)]
    edges += [(chains[i][-1], end) for pair, end in shared_concepts.items() for i in pair]
    facts = [f"{'' if a in PEOPLE else 'Every '}{a} is a {b}." for a, b in edges]
    (first_person, second_person), *concept_pairs = zip(chains[0], chains[1], strict=True)
    steps = [" and ".join(rng.sample(pair, 2)) + "." for pair in concept_pairs]
    answer = shared_concepts[0, 1]
    context = " ".join(rng.sample(facts, len(facts)))
    question = f"{context} Which concept are {first_person} and {second_person} both in?"
    return Example(question, (*steps, f"Both are a {answer}."), answer)


def parse_two_people_question(example: Example) -> TwoPeopleQuestion | None:
    """Parses `example` as a `TwoPeopleQuestion`, or returns None if it is not one."""
    if not (query := QUERY.fullmatch(FACT.sub("", example.question))):
        return None
    graph = nx.DiGraph((a, b) for _, a, b in FACT.findall(example.question))
    wrong_concepts: list[str] = []
    for person in query.groups():
        descendants = nx.descendants(graph, person) if person in graph else set()
        leaves = {concept for concept in descendants if not graph[concept]}
        if len(leaves) != 2 or example.answer not in leaves:
            return None
        wrong_concepts += leaves - {example.answer}
    return TwoPeopleQuestion(graph, example.answer, wrong_concepts)

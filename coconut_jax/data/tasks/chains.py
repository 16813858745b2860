"""Pointer chasing: a question lists the shuffled edges of disjoint chains, and names a person.

The answer is the last concept of that person's chain. No option is given, and the queried chain is
drawn after all edges, so no length or position reveals it.
"""

import itertools
import random
from collections.abc import Sequence

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.prosqa import CONCEPTS, PEOPLE
from coconut_jax.data.tasks.splits import ExampleSampler
from coconut_jax.runtime.errors import CoconutError

DEFAULT_HOPS = 4
EDGES_PER_HOP = 3  # A question has this many edges for each hop of the longest possible chain.
MAX_HOPS = len(CONCEPTS) // EDGES_PER_HOP


def create_sampler(hops: Sequence[int]) -> ExampleSampler:
    """Returns a sampler whose chain lengths are drawn from `hops`. The last chain may be shorter.

    With one length, there are three equal chains, and a guess among their ends scores 1/3.
    """
    if max(hops) > MAX_HOPS:
        raise CoconutError(f"For chains, --max_hops should be at most {MAX_HOPS}, not {max(hops)}.")
    edge_count = EDGES_PER_HOP * max(hops)

    def sample_example(rng: random.Random, split: str, index: int) -> Example | None:
        concepts, chains = rng.sample(CONCEPTS, edge_count), []
        for person in rng.sample(PEOPLE, len(PEOPLE)):
            length = rng.choice(hops)
            chains += [[person, *concepts[:length]]] if concepts else []
            del concepts[:length]
        if concepts:  # There were too few people.
            return None
        edges = [edge for chain in chains for edge in itertools.pairwise(chain)]
        facts = [f"{'' if a in PEOPLE else 'Every '}{a} is a {b}." for a, b in edges]
        context = " ".join(rng.sample(facts, edge_count))
        person, *path = rng.choice(chains)
        return Example(f"{context} Follow {person}.", tuple(path), path[-1])

    return sample_example

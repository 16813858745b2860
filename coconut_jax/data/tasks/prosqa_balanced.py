"""ProsQA without a shortcut: the queried person is chosen at random after the graph is built.

Each of two people is the only one to reach one option, in the same number of steps. Therefore any
heuristic that ignores the queried person has 50% accuracy.
"""

from __future__ import annotations

import random

from coconut_jax.data.lazy_networkx import nx
from coconut_jax.data.tasks.prosqa import (
    PARENT_COUNT_CUMULATIVE_WEIGHTS,
    Problem,
    Sampler,
    sample_mirrored_graph,
)

NODE_COUNT = 23


def create_sampler(tiny: bool, hops: range, negation: bool = False) -> Sampler:
    """Returns a sampler whose proofs have each length in `hops` equally often.

    `tiny` selects toy graphs, whose training split also has shorter proofs. `negation` adds
    statements that rule out the wrong option.
    """

    def sample_problem(rng: random.Random, split: str, index: int) -> Problem | None:
        length = hops[index % len(hops)]
        if tiny and split == "train" and rng.random() < 0.5:
            length = rng.randint(1, length)
        edges, chains = sample_mirrored_graph(rng, length) if tiny else _sample_graph(rng, length)
        # In each chain, the concept at `depth` excludes the last concept of the other chain.
        depth = rng.randint(1, length)
        exclusions = [
            (chains[person_index][depth], chains[1 - person_index][-1]) for person_index in (0, 1)
        ] * negation
        if negation and not _is_consistent(edges, exclusions):
            return None
        queried_index = rng.randrange(2)
        return Problem(
            edges, chains[queried_index], chains[1 - queried_index][-1], tiny, tuple(exclusions)
        )

    return sample_problem


def _sample_graph(rng: random.Random, hops: int) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Returns the edges of a random graph, and each person's chain of `hops` edges.

    Nodes are added as in `prosqa.sample_paper`, except that some extend a shortest path from a
    root.
    """
    chain_assignments = [*[0, 1] * hops, *[None] * max(NODE_COUNT - 2 - 2 * hops, 9)]
    rng.shuffle(chain_assignments)
    edges: list[tuple[int, int]] = []
    chains = [[0], [1]]
    # For each node, its distance from each root that reaches it.
    distance: list[dict[int, int]] = [{0: 0}, {1: 0}]
    for node, person_index in enumerate(chain_assignments, 2):
        chain_ends = {chain[-1] for chain in chains if len(chain) > hops}
        candidates = [n for n in range(node) if n not in chain_ends]
        parent_count = rng.choices(
            range(len(PARENT_COUNT_CUMULATIVE_WEIGHTS)), cum_weights=PARENT_COUNT_CUMULATIVE_WEIGHTS
        )[0]
        if person_index is None:
            required_roots = rng.choices([{0}, {1}, None], [0.4, 0.4, 0.2])[0]
            candidates = [
                n
                for n in candidates
                if required_roots is None or distance[n].keys() == required_roots
            ]
            parents = rng.sample(
                candidates, min(parent_count + (rng.random() < 0.35), len(candidates))
            )
        # An extra parent must not shorten the path from this root, or connect the other root.
        else:
            last_node, depth = chains[person_index][-1], len(chains[person_index]) - 1
            candidates = [
                n for n in candidates if n != last_node and 1 - person_index not in distance[n]
            ]
            candidates = [n for n in candidates if distance[n].get(person_index, hops) >= depth]
            parents = [last_node, *rng.sample(candidates, min(parent_count, len(candidates)))]
            chains[person_index].append(node)
        edges += [(parent, node) for parent in parents]
        parent_distances = sorted(
            (item for p in parents for item in distance[p].items()), reverse=True
        )
        # The minimum distance is sorted last, so it overwrites the others.
        distance.append({root: steps + 1 for root, steps in parent_distances})
    return edges, chains


def _is_consistent(edges: list[tuple[int, int]], exclusions: list[tuple[int, int]]) -> bool:
    """Returns whether no node belongs to both concepts of a pair in `exclusions`."""
    graph = nx.DiGraph(edges)
    return not any(nx.ancestors(graph, a) & nx.ancestors(graph, b) for a, b in exclusions)

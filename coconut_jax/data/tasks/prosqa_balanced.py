"""ProsQA without a shortcut: the queried person is chosen at random after the graph is built.

Each of two people is the only one to reach one option, in the same number of steps. Therefore any
heuristic that ignores the queried person has 50% accuracy.
"""

from __future__ import annotations

import random

from coconut_jax.data.lazy_networkx import nx
from coconut_jax.data.tasks import prosqa
from coconut_jax.data.tasks.prosqa import Problem, Sampler, sample_mirrored_graph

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
        exclusions = [(chains[root][depth], chains[1 - root][-1]) for root in (0, 1) if negation]
        if negation and not _is_consistent(edges, exclusions):
            return None
        root = rng.randrange(2)
        return Problem(edges, chains[root], chains[1 - root][-1], tiny, tuple(exclusions))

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
    distance: prosqa.RootDistances = [{0: 0}, {1: 0}]
    for node, root in enumerate(chain_assignments, 2):
        chain_ends = {chain[-1] for chain in chains if len(chain) > hops}
        candidates = [n for n in range(node) if n not in chain_ends]
        parent_count = prosqa.sample_parent_count(rng)
        if root is None:
            roots = rng.choices([{0}, {1}, None], [0.4, 0.4, 0.2])[0]
            candidates = [n for n in candidates if roots is None or distance[n].keys() == roots]
            parent_count += rng.random() < 0.35
            parents = rng.sample(candidates, min(parent_count, len(candidates)))
        # An extra parent must not shorten the path from this root, or connect the other root.
        else:
            last_node, depth = chains[root][-1], len(chains[root]) - 1
            candidates = [n for n in candidates if n != last_node and 1 - root not in distance[n]]
            candidates = [n for n in candidates if distance[n].get(root, hops) >= depth]
            parents = [last_node, *rng.sample(candidates, min(parent_count, len(candidates)))]
            chains[root].append(node)
        edges += [(parent, node) for parent in parents]
        distance.append(prosqa.compute_root_distances(distance, parents))
    return edges, chains


def _is_consistent(edges: list[tuple[int, int]], exclusions: list[tuple[int, int]]) -> bool:
    """Returns whether no node belongs to both concepts of a pair in `exclusions`."""
    graph = nx.DiGraph(edges)
    return not any(nx.ancestors(graph, a) & nx.ancestors(graph, b) for a, b in exclusions)

"""Generators of ProsQA: is this person an A or a B, given the edges of a graph?

The task, its sentence templates and its names are from Hao et al., 2024, who published no
generator.
"""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from coconut_jax.data.example import Example, Graph
from coconut_jax.data.tasks import splits

PEOPLE = (
    *("Alex", "Bob", "Carol", "Davis", "Eva", "Fae", "Gabriel", "Jack", "Max", "Oliver"),
    *("Polly", "Rex", "Sally", "Sam", "Stella", "Tom", "Wren"),
)
CONCEPTS = (
    *("bompus", "boompus", "brimpus", "chorpus", "dumpus", "felpus", "fompus", "gerpus"),
    *("gorpus", "grimpus", "gwompus", "hilpus", "impus", "jelpus", "jompus", "kerpus"),
    *("lempus", "lorpus", "numpus", "quimpus", "rempus", "rompus", "rorpus", "scrompus"),
    *("shumpus", "sterpus", "storpus", "terpus", "timpus", "tumpus", "vumpus", "worpus"),
    *("wumpus", "yerpus", "yimpus", "yumpus", "zhorpus", "zumpus"),
)

NODE_COUNT = 28
# The cumulative weights of 0, 1, 2, ... parents: a Poisson distribution with mean 1.5.
PARENT_COUNT_CUMULATIVE_WEIGHTS = list(
    itertools.accumulate(1.5**k / math.factorial(k) for k in range(NODE_COUNT))
)


class Problem(NamedTuple):
    """A ProsQA question over integer node ids, before the nodes are named."""

    edges: list[tuple[int, int]]
    proof: list[int]  # A shortest path from the person to the correct option.
    wrong_option: int
    terse: bool = False  # Whether a step names only the node that it reaches.
    exclusions: tuple[tuple[int, int], ...] = ()  # Each (a, b) is stated as "No a is a b."


# Takes an RNG, a split name and an example index. Returns a problem, or None to reject the sample.
Sampler = Callable[[random.Random, str, int], Problem | None]
# For each node, its distance from each root that reaches it.
RootDistances = list[dict[int, int]]


def sample_parent_count(rng: random.Random) -> int:
    return rng.choices(range(NODE_COUNT), cum_weights=PARENT_COUNT_CUMULATIVE_WEIGHTS)[0]


def compute_root_distances(distance: RootDistances, parents: Sequence[int]) -> dict[int, int]:
    """Returns the entry of `distance` for a new node with `parents`."""
    parent_distances = sorted((item for p in parents for item in distance[p].items()), reverse=True)
    # The minimum distance is sorted last, so it overwrites the others.
    return {root: hops + 1 for root, hops in parent_distances}


def sample_paper(rng: random.Random, split: str, index: int) -> Problem | None:
    """Samples a graph with the statistics of the authors' data, or returns None to reject it.

    Each new node draws a Poisson number of parents, preferring deep ones, usually among the nodes
    that only one of the two roots reaches. The correct option is the farthest leaf that only one
    root reaches, and the wrong option is a leaf that only the other root reaches.
    """
    edges: list[tuple[int, int]] = []
    depth = [0, 0]  # Each node's distance from the nearest person.
    distance: RootDistances = [{0: 0}, {1: 0}]
    for node in range(2, NODE_COUNT):
        roots = rng.choices([{0}, {1}, None], [0.35, 0.455, 0.195])[0]
        candidates = [n for n in range(node) if roots is None or distance[n].keys() == roots]
        parent_count = sample_parent_count(rng)
        # Sorting by exponential variates is weighted sampling without replacement.
        candidates.sort(key=lambda n: rng.expovariate(1.5 * depth[n] + 1))
        parents = candidates[:parent_count]
        edges += [(parent, node) for parent in parents]
        depth.append(1 + min((depth[parent] for parent in parents), default=-1))
        distance.append(compute_root_distances(distance, parents))

    leaves = {child for _, child in edges} - {parent for parent, _ in edges}
    exclusive_leaves = [
        [n for n in sorted(leaves) if distance[n].keys() == {root}] for root in (0, 1)
    ]
    if not all(exclusive_leaves):
        return None
    max_depths = [max(distance[n][root] for n in exclusive_leaves[root]) for root in (0, 1)]
    hops = max(max_depths)
    if not 3 <= hops <= 6:
        return None
    root = rng.choice([root for root in (0, 1) if max_depths[root] == hops])
    proof = [rng.choice([n for n in exclusive_leaves[root] if distance[n][root] == hops])]
    for remaining_hops in reversed(range(hops)):
        predecessors = [
            a for a, b in edges if b == proof[0] and distance[a].get(root) == remaining_hops
        ]
        proof.insert(0, rng.choice(predecessors))
    return Problem(edges, proof, rng.choice(exclusive_leaves[1 - root]))


def sample_tiny(rng: random.Random, split: str, index: int) -> Problem:
    """Samples a toy graph: two people with isomorphic subgraphs, each a chain with a dead end.

    Only the queried person distinguishes the options. Held-out proofs have 3 steps. Half of the
    training proofs have a length sampled from 1 to 3 instead.

    The steps are terse: each names only the node that it reaches. A full-sentence step starts with
    the previous node, which lets a small model solve curriculum stage 1 without using its thought,
    and then some seeds never learn to use thoughts.
    """
    hops = rng.randint(1, 3) if split == "train" and rng.random() < 0.5 else 3
    edges, chains = sample_mirrored_graph(rng, hops)
    queried_chain, other_chain = rng.sample(chains, 2)
    return Problem(edges, queried_chain, other_chain[-1], terse=True)


def sample_mirrored_graph(
    rng: random.Random, hops: int
) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Returns the edges of two isomorphic subgraphs, and each person's chain of `hops` edges."""
    subgraph_edges = [(n, n + 1) for n in range(hops)] + [(rng.randrange(hops), hops + 1)]
    edges = [(2 * a + root, 2 * b + root) for a, b in subgraph_edges for root in (0, 1)]
    return edges, [[2 * n + root for n in range(hops + 1)] for root in (0, 1)]


def build_example(problem: Problem, rng: random.Random) -> Example:
    """Converts `problem` to an example, with random node names and the edges in random order."""
    nodes = sorted({node for edge in problem.edges for node in edge})
    concepts = {child for _, child in problem.edges}
    people_names = iter(rng.sample(PEOPLE, len(PEOPLE)))
    concept_names = iter(rng.sample(CONCEPTS, len(concepts)))
    node_names = {n: next(concept_names if n in concepts else people_names) for n in nodes}

    def format_edge(edge: Sequence[int]) -> str:
        parent, child = edge
        quantifier = "Every " if parent in concepts else ""
        return f"{quantifier}{node_names[parent]} is a {node_names[child]}."

    def format_step(edge: Sequence[int]) -> str:
        return f"{node_names[edge[1]]}." if problem.terse else format_edge(edge)

    root, target = problem.proof[0], problem.proof[-1]
    sentences = [*map(format_edge, problem.edges)]
    sentences += [f"No {node_names[a]} is a {node_names[b]}." for a, b in problem.exclusions]
    facts = " ".join(rng.sample(sentences, len(sentences)))
    first, second = rng.sample([node_names[target], node_names[problem.wrong_option]], 2)
    get_node_index = nodes.index
    return Example(
        question=f"{facts} Is {node_names[root]} a {first} or {second}?",
        steps=tuple(map(format_step, itertools.pairwise(problem.proof))),
        answer=format_edge((root, target)),
        graph=Graph(
            idx_to_symbol=tuple(node_names.values()),
            edges=tuple((get_node_index(a), get_node_index(b)) for a, b in problem.edges),
            root=get_node_index(root),
            target=get_node_index(target),
            neg_target=get_node_index(problem.wrong_option),
        ),
    )


def generate(sampler: Sampler, sizes: Mapping[str, int], seed: int = 0) -> dict[str, list[Example]]:
    """Returns splits of the given `sizes` from `sampler`, in which no graph occurs twice."""

    def sample_example(rng: random.Random, split: str, index: int) -> Example | None:
        problem = sampler(rng, split, index)
        return build_example(problem, rng) if problem else None

    return splits.generate(
        sample_example, sizes, seed, lambda e: e.graph and e.graph.get_named_edges()
    )

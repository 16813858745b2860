"""Full-size ProsQA graphs, balanced and ordinary, whose text is resampled in every epoch."""

import collections
import itertools
import random

from coconut_jax.data.example import Example
from coconut_jax.data.tasks import prosqa, prosqa_balanced
from coconut_jax.data.tasks.prosqa import Problem

# Differs from the seed of `prosqa` and `prosqa_balanced`, so that no graph is shared with them.
SEED = 1
# One graph in fifty has more edges, and every batch would be padded to its length.
MAX_TRAINING_EDGES = 48
# The edge count in each equal part of the first --easy_epochs epochs.
EASY_EDGE_COUNTS = (16, 16, 26)
# In ordinary graphs, the correct option tends to be the deeper one. Questions about another person
# keep a model from relying on that. Pruned graphs get none: their short proofs need no second hop,
# and a model that sees them from the start does not learn one.
OTHER_PERSON_PROBABILITY = 0.25
MAX_HOPS = 6

Edge = tuple[int, int]

_sample_balanced = prosqa_balanced.create_sampler(tiny=False, hops=range(3, 7))


def sample_problem(rng: random.Random, split: str, index: int) -> Problem | None:
    """Samples a balanced graph for one `index` in three, and otherwise an ordinary graph.

    Ordinary graphs have wider search frontiers, and are harder.
    """
    group_index, index_in_group = divmod(index, 3)
    problem = (prosqa.sample_paper if index_in_group else _sample_balanced)(rng, split, group_index)
    is_too_large = problem and split == "train" and len(problem.edges) > MAX_TRAINING_EDGES
    return None if is_too_large else problem


def resample_example(
    example: Example, rng: random.Random, edge_count: int | None = None
) -> Example:
    """Returns `example` with new node names and a new sentence order.

    If `edge_count` is not None, the graph is first pruned to that many edges. Otherwise the
    question may be about another person.
    """
    graph = example.graph
    assert graph
    step_concepts = [step.removesuffix(".").rpartition(" ")[2] for step in example.steps]
    proof = [graph.root, *map(graph.idx_to_symbol.index, step_concepts)]
    problem = Problem(list(graph.edges), proof, graph.neg_target)
    if edge_count is not None:
        problem = prune_edges(problem, edge_count, rng)
    elif rng.random() < OTHER_PERSON_PROBABILITY:
        problem = ask_about_other_person(problem, rng)
    return prosqa.build_example(problem, rng)


def ask_about_other_person(problem: Problem, rng: random.Random) -> Problem:
    """Returns `problem` for a person who reaches only the wrong option, if there is one."""
    correct_option = problem.proof[-1]
    excluded = {path[0] for path in _find_paths_from_people(correct_option, problem.edges)}
    paths = _find_paths_from_people(problem.wrong_option, problem.edges)
    paths = [path for path in paths if path[0] not in excluded and len(path) - 1 <= MAX_HOPS]
    return (
        problem._replace(proof=rng.choice(paths), wrong_option=correct_option) if paths else problem
    )


def prune_edges(problem: Problem, edge_count: int, rng: random.Random) -> Problem:
    """Prunes `problem` to `edge_count` edges, but always keeps a path from a person to each option.

    If only one option kept its path, a model would learn to pick the option that the facts mention.
    The other retained edges branch off those paths, so that the search still has dead ends.
    """
    retained_edges = [
        *itertools.pairwise(problem.proof),
        *itertools.pairwise(_find_paths_from_people(problem.wrong_option, problem.edges)[0]),
    ]
    remaining_edges = [edge for edge in problem.edges if edge not in retained_edges]
    rng.shuffle(remaining_edges)
    reached_nodes = {node for edge in retained_edges for node in edge}
    while remaining_edges and len(retained_edges) < edge_count:
        edge = next((edge for edge in remaining_edges if edge[0] in reached_nodes), None)
        if edge is None:
            break
        remaining_edges.remove(edge)
        retained_edges.append(edge)
        reached_nodes.add(edge[1])
    return problem._replace(edges=retained_edges)


def _find_paths_from_people(option: int, edges: list[Edge]) -> list[list[int]]:
    """Returns a shortest path to `option` from each person who reaches it, shortest first.

    This runs for every example in every epoch, where building a NetworkX graph is too slow.
    """
    parents = collections.defaultdict(list)
    for parent, child in edges:
        parents[child].append(parent)
    paths, visited = [[option]], {option}
    for path in paths:  # A breadth-first search, whose queue grows while it is read.
        paths += [[parent, *path] for parent in parents[path[0]] if parent not in visited]
        visited.update(parents[path[0]])
    return [path for path in paths if not parents[path[0]]]

"""A planning task: which move starts the shortest route through a map of one-way roads?

The towns are on a fixed grid, and the direction of each road between neighbours is sampled for each
question. The goal is reachable after either move. The greedy move, which minimizes the Euclidean
distance to the goal, is correct in half of the questions. The steps go backwards from the goal, so
the last step names the move.
"""

from __future__ import annotations

import itertools
import math
import random
import re
from typing import NamedTuple

import numpy as np
import scipy

from coconut_jax.data.example import Example
from coconut_jax.data.lazy_networkx import nx

GRID_SIZE = 4
TOWNS = (  # In row-major order.
    *("Ash", "Bay", "Cove", "Dale"),
    *("Elm", "Fen", "Glen", "Heath"),
    *("Isle", "Jetty", "Knoll", "Lake"),
    *("Moor", "Nook", "Oak", "Pier"),
)
COORDINATES = {town: divmod(index, GRID_SIZE) for index, town in enumerate(TOWNS)}
ROUTE_LENGTHS = range(3, 7)  # The allowed numbers of moves in the shortest route.
GOAL_DISTANCES = (2, 3)  # The Manhattan distances between the start and the goal.
MANHATTAN_DISTANCES = {
    (a, b): abs(COORDINATES[a][0] - COORDINATES[b][0]) + abs(COORDINATES[a][1] - COORDINATES[b][1])
    for a, b in itertools.product(TOWNS, repeat=2)
}
NEIGHBOURS = [pair for pair in itertools.combinations(TOWNS, 2) if MANHATTAN_DISTANCES[pair] == 1]
ENDPOINTS_BY_DISTANCE = {
    distance: [pair for pair in MANHATTAN_DISTANCES if MANHATTAN_DISTANCES[pair] == distance]
    for distance in GOAL_DISTANCES
}

ROAD = re.compile(r"(\w+) from (\w+)[,.]")
QUERY = re.compile(r"Roads lead to .* From (\w+), which way is shorter to (\w+): (\w+) or (\w+)\?")


class RouteQuestion(NamedTuple):
    roads: nx.DiGraph  # The nodes are towns, in order of first mention.
    goal: str
    moves: tuple[str, str]  # In the order in which the question lists them.
    correct: str
    wrong: str


def compute_euclidean_distance(a: str, b: str) -> float:
    return math.dist(COORDINATES[a], COORDINATES[b])


def sample_example(rng: random.Random, split: str, index: int) -> Example | None:
    """Samples the example at `index`, or returns None if the sampled map has no valid question.

    At each Manhattan distance from the goal, the greedy move is correct for half of the indices.
    """
    pair_index, is_greedy_correct = divmod(index, 2)
    roads = [pair if rng.random() < 0.5 else pair[::-1] for pair in NEIGHBOURS]
    successors = {town: [end for start, end in roads if start == town] for town in TOWNS}
    distances = _compute_route_distances(roads)
    candidates = []
    for start, goal in ENDPOINTS_BY_DISTANCE[GOAL_DISTANCES[pair_index % len(GOAL_DISTANCES)]]:
        if len(successors[start]) != 2 or distances[goal][start] not in ROUTE_LENGTHS:
            continue
        correct, wrong = sorted(successors[start], key=distances[goal].__getitem__)
        is_detour = distances[goal][correct] < distances[goal][wrong] < math.inf
        has_equal_out_degrees = len(successors[correct]) == len(successors[wrong])
        greedy, other = (correct, wrong) if is_greedy_correct else (wrong, correct)
        margin = compute_euclidean_distance(other, goal) - compute_euclidean_distance(greedy, goal)
        if is_detour and has_equal_out_degrees and margin > 0:
            candidates.append((start, goal))
    if not candidates:
        return None
    start, goal = rng.choice(candidates)
    route = [start]
    while route[-1] != goal:
        route.append(min(successors[route[-1]], key=distances[goal].__getitem__))
    return _build_example(rng.sample(roads, len(roads)), route, rng.sample(successors[start], 2))


def _compute_route_distances(roads: list[tuple[str, str]]) -> dict[str, dict[str, float]]:
    """Returns the number of moves in each shortest route, as `distances[goal][start]`."""
    reversed_adjacency = np.zeros((len(TOWNS), len(TOWNS)))
    for start, end in roads:
        reversed_adjacency[TOWNS.index(end), TOWNS.index(start)] = 1
    rows = scipy.sparse.csgraph.floyd_warshall(reversed_adjacency).tolist()
    return {goal: dict(zip(TOWNS, row, strict=True)) for goal, row in zip(TOWNS, rows, strict=True)}


def _build_example(roads: list[tuple[str, str]], route: list[str], moves: list[str]) -> Example:
    road_text = ", ".join(f"{end} from {start}" for start, end in roads)
    query = f"From {route[0]}, which way is shorter to {route[-1]}: {moves[0]} or {moves[1]}?"
    steps = [f"{end} from {start}." for start, end in itertools.pairwise(route[1:])]
    return Example(f"Roads lead to {road_text}. {query}", tuple(steps[::-1]), route[1])


def parse_route_question(example: Example) -> RouteQuestion | None:
    """Parses `example` as a `RouteQuestion`, or returns None if it is not one."""
    if not (query := QUERY.fullmatch(example.question)):
        return None
    _, goal, first, second = query.groups()
    road_matches = ROAD.findall(example.question)
    roads = nx.DiGraph()
    roads.add_nodes_from(town for road in road_matches for town in road)
    roads.add_edges_from((start, end) for end, start in road_matches)
    has_known_towns = {goal, first, second} <= set(roads) <= set(TOWNS)
    if not has_known_towns or example.answer not in (first, second):
        return None
    wrong = second if example.answer == first else first
    return RouteQuestion(roads, goal, (first, second), example.answer, wrong)

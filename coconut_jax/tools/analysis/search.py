"""The Coconut paper's interpretation of the node values as a breadth-first search.

Computes the search trees, the parallelism of the search, and the value of a node by its height.
"""

import collections
from collections.abc import Callable, Sequence
from typing import TypedDict

import networkx as nx
import numpy as np
from scipy import stats

from coconut_jax.data.tasks.question_graph import QuestionGraph, is_terse
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.values import NodeValues, compute_node_values

PERCENTILES = np.arange(0, 101, 2)

# The graph, the frontier and the node values of each question, at one thought count.
SearchLevel = tuple[Sequence[QuestionGraph], Sequence[list[str]], Sequence[NodeValues]]


class FrontierStatistics(TypedDict):
    """The distribution over questions of the summed value of the top k frontier nodes.

    The keys of `best` and `mean_best` are k: "1", "2" and "3".
    """

    percentiles: list[int]
    best: dict[str, list[float]]  # The summed value at each of `percentiles`.
    mean_best: dict[str, float]
    mean_on_frontier: float
    mean_frontier_size: float


class Parallelism(FrontierStatistics):
    thoughts: int
    depth: int  # The length of the paths from the queried person to the frontier.


class HeightStatistics(TypedDict):
    height: int  # The distance to a leaf.
    nodes: int
    value: float
    standard_error: float


class TreeNode(TypedDict):
    column: int
    height: float  # The vertical position in the column, from 0 to 1.
    role: str


class SearchTree(TypedDict):
    columns: int
    rows: int
    nodes: dict[str, TreeNode]
    edges: list[list[str]]
    exclusions: list[list[str]]
    values: list[NodeValues]  # Indexed by thought count, from 0.
    frontiers: list[list[str]]


class SearchAnalysis(TypedDict):
    terse: bool  # Whether a reasoning step names only the next concept.
    parallelism: list[Parallelism]
    # The outer keys are "shortest" and "longest", and the inner keys are "right" and "wrong".
    height: dict[str, dict[str, list[HeightStatistics]]]
    trees: list[SearchTree]


def compute_frontier(question_graph: QuestionGraph, depth: int) -> list[str]:
    """Returns the last nodes of all paths of length `depth` from the queried person."""
    nodes = {question_graph.person}
    for _ in range(depth):
        nodes = {child for node in nodes for child in question_graph.graph.successors(node)}
    return sorted(nodes)


def list_frontier_depths(
    run: AnalyzedRun, thought_depths: Sequence[int], terse: bool
) -> tuple[list[int], list[int]]:
    """Returns the frontier's depth at each thought count, and the counts that end two hops.

    `thought_depths` are those of the search evidence.
    """
    counts, step_size = range(run.thought_count + 1), run.thoughts_per_step
    if run.supervised_settings.chain_thoughts:
        # No step follows a thought in training, so only the evidence assigns depths to thoughts.
        depths = [1, *thought_depths]
        return depths, [n for n in counts[1:] if depths[n]][:2]
    # A full-sentence step starts with the node that the thoughts have reached. A terse step names
    # the next node, which is one level deeper.
    depths = [n // step_size + (terse or n == 0) for n in counts]
    return depths, list(counts[step_size::step_size][:2])


def analyze_search(
    run: AnalyzedRun, thought_depths: Sequence[int], tree_count: int
) -> SearchAnalysis:
    """Returns statistics over all questions of `run`, and the trees of the first `tree_count`."""
    assert run.question_graphs
    question_graphs, examples, terse = run.question_graphs, run.examples, is_terse(run.examples)
    values = [
        compute_node_values(run.reasoner.with_thoughts(n), examples, question_graphs, terse)
        for n in range(run.thought_count + 1)
    ]
    depths, early_counts = list_frontier_depths(run, thought_depths, terse)
    frontiers = {n: [compute_frontier(g, depths[n]) for g in question_graphs] for n in early_counts}
    levels = [(question_graphs, frontiers[n], values[n]) for n in early_counts]
    return {
        "terse": terse,
        "parallelism": [
            {"thoughts": n, "depth": depths[n], **compute_parallelism(frontiers[n], values[n])}
            for n in early_counts
        ],
        "height": {
            "shortest": compute_values_by_height(levels, min),
            "longest": compute_values_by_height(levels, max),
        },
        "trees": [
            _make_tree(question_graph, [by_question[i] for by_question in values], depths)
            for i, question_graph in enumerate(question_graphs[:tree_count])
        ],
    }


def compute_parallelism(
    frontiers: Sequence[list[str]], values: Sequence[NodeValues]
) -> FrontierStatistics:
    """Summarizes how each question's `values` are distributed over its entry of `frontiers`."""
    sorted_values = [
        sorted((node_values[node] for node in nodes), reverse=True)
        for nodes, node_values in zip(frontiers, values, strict=True)
    ]
    top_sums = {str(k): [sum(row[:k]) for row in sorted_values] for k in (1, 2, 3)}
    return {
        "percentiles": PERCENTILES.tolist(),
        "best": {k: np.percentile(sums, PERCENTILES).tolist() for k, sums in top_sums.items()},
        "mean_best": {k: float(np.mean(sums)) for k, sums in top_sums.items()},
        "mean_on_frontier": float(np.mean(list(map(sum, sorted_values)))),
        "mean_frontier_size": float(np.mean(list(map(len, sorted_values)))),
    }


def compute_values_by_height(
    levels: Sequence[SearchLevel], reduce_heights: Callable[..., int]
) -> dict[str, list[HeightStatistics]]:
    """Returns the mean value of the frontier nodes of `levels` at each height.

    A node is in the group "right" if it leads to the correct option, and otherwise in "wrong".
    `reduce_heights` is `min` for the shortest distance to a leaf, or `max` for the longest.
    """
    groups = collections.defaultdict(list)
    for level in levels:
        for question_graph, nodes, values in zip(*level, strict=True):
            graph = question_graph.graph
            heights: dict[str, int] = {}
            for node in reversed(list(nx.topological_sort(graph))):
                heights[node] = 1 + reduce_heights((heights[c] for c in graph[node]), default=-1)
            ancestors = question_graph.compute_ancestor_distances(question_graph.correct_option)
            for node in nodes:
                name = "right" if node in ancestors else "wrong"
                groups[name, heights[node]].append(values[node])
    return {
        name: [
            {
                "height": height,
                "nodes": len(group),
                "value": float(np.mean(group)),
                "standard_error": float(stats.sem(group)) if len(group) > 1 else 0.0,
            }
            for (group_name, height), group in sorted(groups.items())
            if group_name == name
        ]
        for name in ("right", "wrong")
    }


def _make_tree(
    question_graph: QuestionGraph, values: Sequence[NodeValues], depths: Sequence[int]
) -> SearchTree:
    """Lays out `question_graph` in columns, with each node vertically close to its parents."""
    columns, y_positions = [], {question_graph.person: 0.0}

    def compute_preferred_y(node: str) -> float:
        parent_ys = [y_positions[parent] for parent in question_graph.graph.predecessors(node)]
        return float(np.mean(parent_ys)) if parent_ys else y_positions.get(node, 1)

    for generation in nx.topological_generations(question_graph.graph):
        columns.append(sorted(generation, key=compute_preferred_y))
        for index, node in enumerate(columns[-1]):
            y_positions[node] = (index + 0.5) / len(generation)
    roles = {
        question_graph.person: "asked about",
        question_graph.correct_option: "right option",
        question_graph.wrong_option: "wrong option",
    }
    return {
        "columns": len(columns),
        "rows": max(map(len, columns)),
        "nodes": {
            node: {"column": column, "height": y_positions[node], "role": roles.get(node, "")}
            for column, nodes in enumerate(columns)
            for node in nodes
        },
        "edges": [list(edge) for edge in question_graph.graph.edges],
        "exclusions": [list(pair) for pair in question_graph.exclusions],
        "values": [{node: round(value, 4) for node, value in row.items()} for row in values],
        "frontiers": [compute_frontier(question_graph, depth) for depth in depths],
    }

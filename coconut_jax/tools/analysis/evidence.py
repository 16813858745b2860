"""Tests whether a thought encodes a search frontier, by decoding it with the model's output head.

A dead end is a node that the queried person reaches and that does not lead to the correct option.
No method uses a dead end as a training label. So a thought that ranks the dead ends at its depth
above the unreachable nodes encodes more of the graph than the one path that it was trained on.
"""

import collections
import math
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import stats

from coconut_jax.data.tasks.question_graph import QuestionGraph, is_terse
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.model.transformer import Params, Transformer
from coconut_jax.thinking.thinker import Thinker
from coconut_jax.tokens.batching import Prompt, pad_sequences
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun

NODE_GROUPS = ("on_a_proof", "dead_end", "other_depth", "unreachable")
# The groups that dead ends are ranked against. A decoy is a node that the queried person cannot
# reach, and that is at the thought's depth from another person.
CONTROL_GROUPS = ("unreachable", "decoy", "other_depth")
DRAWN_THOUGHT_COUNT = 4
BOOTSTRAP_RESAMPLE_COUNT = 1000

ConceptScores = dict[str, float]  # The log-probability of each concept, decoded from one thought.


class MeanEstimate(TypedDict):
    mean: float
    interval: list[float]  # The 95% confidence interval, from a bootstrap over the questions.
    questions: int


class ThoughtEvidence(TypedDict):
    thought: int  # Counted from 1.
    depth: int
    probability: dict[str, MeanEstimate]  # The mean probability of a node, by node group.
    # By control group, the AUC: the probability that a dead end ranks above a node of that group.
    dead_ends_above: dict[str, MeanEstimate]


class FrontierDrawing(TypedDict):
    """One question's graph, and the probability of each concept in its first thoughts."""

    first_thought: int  # The first one that is drawn, counted from 1.
    person: str
    options: list[str]
    right: str  # The correct option.
    edges: list[list[str]]
    distances: dict[str, int]  # From the person to each reachable node.
    groups: list[dict[str, list[str]]]
    probabilities: list[dict[str, float]]


class SearchEvidence(TypedDict):
    depths: list[int]  # The depth at which each thought is tested.
    trained: list[ThoughtEvidence]
    untrained: list[ThoughtEvidence] | None
    untrained_label: str  # Names the weights that `untrained` was computed with.
    drawing: FrontierDrawing


def compute_evidence(run: AnalyzedRun) -> SearchEvidence:
    """Compares the node groups in each thought of `run`, with trained and untrained weights."""
    assert run.question_graphs
    scores = compute_concept_scores(run.reasoner, run)
    depths = choose_depths(run.question_graphs, scores, run.thoughts_per_step)
    untrained = None
    if reasoner := run.create_untrained_reasoner():
        untrained_scores = compute_concept_scores(reasoner, run)
        untrained = compare_groups(run.question_graphs, untrained_scores, depths)
    return SearchEvidence(
        depths=depths,
        trained=compare_groups(run.question_graphs, scores, depths),
        untrained=untrained,
        untrained_label=run.untrained_label,
        drawing=_make_drawing(run.question_graphs, scores, depths),
    )


def choose_depths(
    question_graphs: Sequence[QuestionGraph],
    scores: Sequence[Sequence[ConceptScores]],
    thoughts_per_step: int,
) -> list[int]:
    """Returns the depth at which each thought is tested: that of its step, or one less.

    A model may spend its first step on finding the person, at depth 0. The offset under which the
    nodes on a proof are more probable is used. Dead ends, which are tested, play no part in that.
    """
    steps = [index // thoughts_per_step + 1 for index in range(len(scores[0]))]

    def sum_proof_probability(depths: list[int]) -> float:
        return sum(
            math.exp(thought_scores[node])
            for question_graph, question_scores in zip(question_graphs, scores, strict=True)
            for thought_scores, depth in zip(question_scores, depths, strict=True)
            for node in (group_nodes(question_graph, depth)["on_a_proof"] if depth else ())
        )

    return max(steps, [step - 1 for step in steps], key=sum_proof_probability)


def group_nodes(question_graph: QuestionGraph, depth: int) -> dict[str, list[str]]:
    """Partitions the concepts of `question_graph` into the `NODE_GROUPS` for a thought at `depth`.

    A node's depth is its shortest distance from the queried person.
    """
    at_depth = list_nodes_at_depth(question_graph, question_graph.person, depth)
    reachable = question_graph.compute_distances(question_graph.person)
    answer_ancestors = question_graph.compute_ancestor_distances(question_graph.correct_option)
    return {
        "on_a_proof": [node for node in at_depth if node in answer_ancestors],
        "dead_end": [node for node in at_depth if node not in answer_ancestors],
        "other_depth": [n for n in question_graph.concepts if n in reachable and n not in at_depth],
        "unreachable": [node for node in question_graph.concepts if node not in reachable],
    }


def list_nodes_at_depth(question_graph: QuestionGraph, start: str, depth: int) -> list[str]:
    distances = question_graph.compute_distances(start)
    return [node for node, distance in distances.items() if distance == depth]


def compare_groups(
    question_graphs: Sequence[QuestionGraph],
    scores: Sequence[Sequence[ConceptScores]],
    depths: Sequence[int],
) -> list[ThoughtEvidence]:
    """Returns, for each thought, the mean probability of each node group and the dead ends' AUCs.

    `scores` is indexed by question and thought, and `depths` by thought. A question is excluded
    from the thoughts whose depth exceeds the length of its proof.
    """
    results: list[ThoughtEvidence] = []
    for thought_index, depth in enumerate(depths):
        probabilities, aucs = collections.defaultdict(list), collections.defaultdict(list)
        for question_graph, question_scores in zip(question_graphs, scores, strict=True):
            if not 0 < depth <= _count_proof_hops(question_graph):
                continue
            nodes = group_nodes(question_graph, depth)
            nodes["decoy"] = _list_decoys(question_graph, depth, nodes["unreachable"])
            thought_scores = question_scores[thought_index]
            group_scores = {k: np.array([thought_scores[n] for n in nodes[k]]) for k in nodes}
            for name in filter(nodes.get, NODE_GROUPS):
                probabilities[name].append(np.exp(group_scores[name]).mean())
            for name in filter(nodes.get, CONTROL_GROUPS if nodes["dead_end"] else ()):
                margins = group_scores["dead_end"][:, None] - group_scores[name]
                aucs[name].append((np.sign(margins).mean() + 1) / 2)  # A tie counts as 0.5.
        if probabilities:
            results.append(
                ThoughtEvidence(
                    thought=thought_index + 1,
                    depth=depth,
                    probability={name: _estimate_mean(x) for name, x in probabilities.items()},
                    dead_ends_above={name: _estimate_mean(x) for name, x in aucs.items()},
                )
            )
    return results


def compute_concept_scores(reasoner: Reasoner, run: AnalyzedRun) -> list[list[ConceptScores]]:
    """Returns the concepts' log-probabilities under `reasoner`, indexed by question and thought.

    A concept whose name has several tokens is scored by its first token.
    """
    assert run.question_graphs
    prefix = "" if is_terse(run.examples) else "Every"
    concepts_by_question = [question_graph.concepts for question_graph in run.question_graphs]
    names = sorted({name for concepts in concepts_by_question for name in concepts})
    texts = [f"{prefix} {name}".lstrip() for name in names]
    prefix_ids, *encoded = reasoner.tokenizer.encode([prefix, *texts])
    first_tokens = {name: ids[len(prefix_ids)] for name, ids in zip(names, encoded, strict=True)}
    token_lists = [[first_tokens[name] for name in concepts] for concepts in concepts_by_question]
    concept_tokens = pad_sequences(token_lists, max(map(len, token_lists)))
    rows = reasoner.encode_prompts(run.examples).rows
    scores = reasoner.map_rows(_compute_log_probabilities, None, rows, concept_tokens).arrays
    thought_count = reasoner.layout.thoughts  # A batch may be padded to more thoughts.
    return [
        [dict(zip(concepts, row.tolist(), strict=False)) for row in question_scores[:thought_count]]
        for concepts, question_scores in zip(concepts_by_question, scores, strict=True)
    ]


def _compute_log_probabilities(
    model: Transformer,
    thinker: Thinker,
    _: None,
    params: Params,
    prompt: Prompt,
    suffix: Int[Array, "batch suffix"],
    tokens: Int[Array, "batch concept"],
) -> Float[Array, "batch thought concept"]:
    """Applies the output head to each thought, and returns the log-probabilities of `tokens`."""
    rollout = thinker.with_fixed_count().think(model, params, prompt)
    # Pause embeddings are the same for every question, so their hidden states are decoded instead.
    hidden = rollout.thoughts if thinker.feeds_back else rollout.hidden
    logits = model.with_params(thinker.get_backbone_params(params)).logits(hidden)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=-1)


def _count_proof_hops(question_graph: QuestionGraph) -> int:
    distances = question_graph.compute_distances(question_graph.person)
    return distances.get(question_graph.correct_option, 0)


def _list_decoys(graph: QuestionGraph, depth: int, unreachable: Sequence[str]) -> list[str]:
    """Returns the nodes of `unreachable` that are at `depth` from another person."""
    at_depth = {n for person in graph.people for n in list_nodes_at_depth(graph, person, depth)}
    return [node for node in unreachable if node in at_depth]


def _estimate_mean(values: Sequence[float]) -> MeanEstimate:
    mean = float(np.mean(values))
    interval = [mean, mean]
    if min(values) < max(values):
        bootstrap = stats.bootstrap(
            (values,), np.mean, n_resamples=BOOTSTRAP_RESAMPLE_COUNT, method="percentile", rng=0
        )
        interval = [float(bound) for bound in bootstrap.confidence_interval]
    return MeanEstimate(mean=mean, interval=interval, questions=len(values))


def _make_drawing(
    question_graphs: Sequence[QuestionGraph],
    scores: Sequence[Sequence[ConceptScores]],
    depths: Sequence[int],
) -> FrontierDrawing:
    """Returns the data of the frontier figure for one of `question_graphs`.

    The choice of the graph depends only on its structure, and never on the model's `scores`.
    """
    first_index = sum(depth == 0 for depth in depths[:-1])
    drawn_depths = depths[first_index:][:DRAWN_THOUGHT_COUNT]

    def rate_graph(index: int) -> tuple[bool, int]:
        graph = question_graphs[index]
        has_dead_ends = [bool(group_nodes(graph, depth)["dead_end"]) for depth in drawn_depths[:-1]]
        return _count_proof_hops(graph) == drawn_depths[-1], sum(has_dead_ends)

    best_index = max(range(len(question_graphs)), key=rate_graph)
    question_graph = question_graphs[best_index]
    return FrontierDrawing(
        first_thought=first_index + 1,
        person=question_graph.person,
        options=list(question_graph.options),
        right=question_graph.correct_option,
        edges=[list(edge) for edge in question_graph.graph.edges],
        distances=question_graph.compute_distances(question_graph.person),
        groups=[group_nodes(question_graph, depth) for depth in drawn_depths],
        probabilities=[
            {node: round(float(np.exp(score)), 4) for node, score in thought_scores.items()}
            for thought_scores in scores[best_index][first_index:][: len(drawn_depths)]
        ],
    )

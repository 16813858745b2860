"""Tests the evidence for search on synthetic thoughts whose content is known."""

import types

import networkx as nx
import numpy as np
import pytest
from helpers import ReferenceModel, create_small_backbone

from coconut_jax.data.example import Example
from coconut_jax.data.tasks import prosqa, prosqa_balanced
from coconut_jax.data.tasks.question_graph import parse_question_graph, parse_question_graphs
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.model.transformer import Transformer
from coconut_jax.tokens.layout import Layout, encode_examples, split_into_segments
from coconut_jax.tools.analysis import evidence, verdict
from coconut_jax.tools.analysis.hops import collect_branch_curves

QUESTION_GRAPHS = parse_question_graphs(
    prosqa.generate(prosqa_balanced.create_sampler(False, range(3, 5)), {"test": 80})["test"]
)
SMALL_EXAMPLE = Example(
    "Al is a b. Al is a c. Every b is a d. Every c is a e. Cy is a f. Every f is a g. "
    "Is Al a g or d?",
    ("Al is a b.", "Every b is a d."),
    "Al is a d.",
)


def test_node_groups_partition_the_concepts():
    assert evidence.group_nodes(parse_question_graph(SMALL_EXAMPLE), 1) == {
        "on_a_proof": ["b"],
        "dead_end": ["c"],
        "other_depth": ["d", "e"],
        "unreachable": ["f", "g"],
    }
    for question_graph in QUESTION_GRAPHS:
        for depth in (1, 2, 3):
            nodes = [
                node
                for group in evidence.group_nodes(question_graph, depth).values()
                for node in group
            ]
            assert sorted(nodes) == sorted(question_graph.concepts)


def select_frontier(question_graph, depth):
    return evidence.list_nodes_at_depth(question_graph, question_graph.person, depth)


def select_proof_node(question_graph, depth):
    return nx.shortest_path(
        question_graph.graph, question_graph.person, question_graph.correct_option
    )[depth:][:1]


def select_frontiers_of_all_people(question_graph, depth):
    return [
        n
        for person in question_graph.people
        for n in select_frontier(question_graph._replace(person=person), depth)
    ]


def compute_synthetic_evidence(select_nodes):
    """Returns the evidence for thoughts that favor the nodes of `select_nodes(graph, depth)`."""
    scores = [
        [
            {node: -1 if node in select_nodes(graph, d) else -9 for node in graph.concepts}
            for d in range(1, 6)
        ]
        for graph in QUESTION_GRAPHS
    ]
    return evidence.compare_groups(QUESTION_GRAPHS, scores, range(1, 6))


@pytest.mark.parametrize(
    ("select_nodes", "expected_decoy_auc", "expected_prefix"),
    [
        (select_frontier, 1, "Thought(s) 1, 2"),
        (select_proof_node, 0.5, "No thought is shown"),
        (select_frontiers_of_all_people, 0.5, "No thought is shown"),
    ],
)
def test_only_the_frontier_of_the_queried_person_is_reported_as_search(
    select_nodes, expected_decoy_auc, expected_prefix
):
    thoughts = compute_synthetic_evidence(select_nodes)
    assert [row["dead_ends_above"]["decoy"]["mean"] for row in thoughts[:3]] == [
        expected_decoy_auc
    ] * 3
    assert describe_search(thoughts).startswith(expected_prefix)


def describe_search(thoughts):
    search_evidence = {"trained": thoughts, "untrained": None, "untrained_label": "untrained"}
    (sentence,) = verdict._describe_search({"evidence": search_evidence})
    return sentence


def test_reachability_alone_is_not_reported_as_search():
    thoughts = compute_synthetic_evidence(
        lambda question_graph, depth: question_graph.compute_distances(question_graph.person)
    )
    assert thoughts[0]["dead_ends_above"]["decoy"]["mean"] == 1
    assert describe_search(thoughts).startswith("No thought is shown")


def test_depths_beyond_a_proof_exclude_the_question_and_intervals_contain_the_mean():
    thoughts = compute_synthetic_evidence(select_frontiers_of_all_people)
    assert [row["probability"]["on_a_proof"]["questions"] for row in thoughts] == [80, 80, 80, 40]
    auc = thoughts[1]["dead_ends_above"]["unreachable"]
    assert 0.5 < auc["interval"][0] < auc["mean"] < auc["interval"][1] < 1


def test_concept_scores_equal_the_log_probabilities_of_the_output_head(mesh):
    backbone = create_small_backbone(split_into_segments(SMALL_EXAMPLE), context=64)
    tokenizer, layout, reference = backbone.tokenizer, Layout(2, 2, True), ReferenceModel(backbone)
    reasoner = Reasoner(Transformer(backbone.architecture), backbone.params, tokenizer, layout, 1)
    run = types.SimpleNamespace(
        examples=[SMALL_EXAMPLE], question_graphs=[parse_question_graph(SMALL_EXAMPLE)]
    )
    (scores,) = evidence.compute_concept_scores(reasoner, run)
    row = layout.build_row(tokenizer, next(encode_examples(tokenizer, [SMALL_EXAMPLE])))
    for thought, actual in zip(reference.inputs(row)[len(row.prompt) :], scores, strict=False):
        logits = reference.head @ thought
        expected = {
            n: logits[tokenizer.ids[f" {n}"]] - np.log(np.exp(logits).sum()) for n in "bcdefg"
        }
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("offset", [0, 1])
def test_depths_follow_a_model_that_spends_its_first_thought_on_the_person(offset):
    scores = [
        [
            {
                node: -1 if node in select_proof_node(graph, step - offset) else -9
                for node in graph.concepts
            }
            for step in (1, 2, 3)
        ]
        for graph in QUESTION_GRAPHS
    ]
    depths = evidence.choose_depths(QUESTION_GRAPHS, scores, thoughts_per_step=1)
    assert depths == [1 - offset, 2 - offset, 3 - offset]
    assert evidence.compare_groups(QUESTION_GRAPHS, scores, depths)[0]["thought"] == 1 + offset


def test_branch_losses_are_averaged_over_ranges_of_updates():
    updates = [{"step": n, "stage_0_loss": n % 2, "stage_1_loss": 3} for n in range(1, 181)]
    first, second = collect_branch_curves([*updates, {"step": 180, "validation_accuracy": 1}])
    assert (first["steps"][:2], set(first["losses"]), set(second["losses"])) == (
        [1.5, 3.5],
        {0.5},
        {3},
    )

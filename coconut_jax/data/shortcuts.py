"""Measures the accuracy of shortcuts: heuristics that answer without searching the graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
import scipy
from jaxtyping import Float

from coconut_jax.data.example import Example
from coconut_jax.data.lazy_networkx import nx
from coconut_jax.data.tasks.prontoqa import Claim, RuleChoice, parse_rule_choice
from coconut_jax.data.tasks.question_graph import QuestionGraph, parse_question_graph
from coconut_jax.data.tasks.routes import (
    RouteQuestion,
    compute_euclidean_distance,
    parse_route_question,
)
from coconut_jax.data.tasks.two_people import parse_two_people_question

FOLD_COUNT = 5
MAX_AUDITED_EXAMPLES = 5_000

Features = dict[str, float]
FeaturePair = list[Features]  # The features of the correct option, then those of the wrong option.


class ShortcutAudit(TypedDict):
    examples: int
    kind: str  # Describes all the rules, by completing the phrase "a rule that ...".
    rules: dict[str, float]  # The accuracy of each rule, by name.
    best: str
    accuracy: float  # The accuracy of the `best` rule.


def find_shortcuts(examples: Sequence[Example]) -> ShortcutAudit | None:
    """Returns the accuracy of each heuristic on the first `MAX_AUDITED_EXAMPLES` of `examples`.

    Returns None unless all of those examples belong to the same task in `TASKS`.
    """
    for extract_features, description in TASKS:
        pairs = list(
            itertools.takewhile(bool, map(extract_features, examples[:MAX_AUDITED_EXAMPLES]))
        )
        if pairs and len(pairs) == len(examples[:MAX_AUDITED_EXAMPLES]):
            return _audit_features(pairs, description)
    return None


def _extract_prosqa_features(example: Example) -> FeaturePair:
    question_graph = parse_question_graph(example)
    return (
        [
            _compute_option_features(question_graph, option)
            for option in (question_graph.correct_option, question_graph.wrong_option)
        ]
        if question_graph
        else []
    )


def _extract_prontoqa_features(example: Example) -> FeaturePair:
    choice = parse_rule_choice(example)
    return (
        [_compute_rule_features(choice, rule) for rule in (choice.correct, choice.wrong)]
        if choice
        else []
    )


def _extract_routes_features(example: Example) -> FeaturePair:
    question = parse_route_question(example)
    return (
        [_compute_move_features(question, move) for move in (question.correct, question.wrong)]
        if question
        else []
    )


def _extract_two_people_features(example: Example) -> FeaturePair:
    """Returns the features of the two concepts in which the first person's chain ends."""
    question = parse_two_people_question(example)
    return (
        [
            _compute_node_features(question.graph, end)
            for end in (question.correct, question.wrong_concepts[0])
        ]
        if question
        else []
    )


# For each task: its feature extractor, which returns [] for an example of another task, and the
# description of its rules.
TASKS: tuple[tuple[Callable[[Example], FeaturePair], str], ...] = (
    (_extract_prosqa_features, "ignores who is asked about"),
    (_extract_prontoqa_features, "ignores who is asked about"),
    (_extract_routes_features, "looks only at the two moves and where the goal lies"),
    (_extract_two_people_features, "searches from only one of the two people"),
)


def _audit_features(pairs: Sequence[FeaturePair], description: str) -> ShortcutAudit:
    """Scores one rule for each feature of `pairs`, and a classifier over all features.

    A rule picks the option with the larger feature value, or the option with the smaller value if
    that is more accurate.
    """
    feature_names = list(pairs[0][0])
    values = np.array([[list(option.values()) for option in pair] for pair in pairs], float)
    correct, wrong = values[:, 0], values[:, 1]
    margins = correct - wrong
    rules = {
        name: max(_compute_accuracy(m), _compute_accuracy(-m))
        for name, m in zip(feature_names, margins.T, strict=True)
    }
    rules["classifier"] = _compute_accuracy(
        _cross_validate_margins(np.hstack([margins, np.sign(margins)]))
    )
    best_rule = max(rules, key=lambda name: rules[name])
    return ShortcutAudit(
        examples=len(pairs),
        kind=description,
        rules=rules,
        best=best_rule,
        accuracy=rules[best_rule],
    )


def _compute_node_features(graph: nx.DiGraph, node: str) -> Features:
    return {
        "parents": graph.in_degree[node],
        "children": graph.out_degree[node],
        "order_of_mention": list(graph).index(node),
    }


def _compute_move_features(question: RouteQuestion, town: str) -> Features:
    return {
        "greedy": compute_euclidean_distance(town, question.goal),
        **_compute_node_features(question.roads, town),
        "order_of_options": question.moves.index(town),
    }


def _compute_option_features(question_graph: QuestionGraph, option: str) -> Features:
    ancestors = question_graph.compute_ancestor_distances(option)
    return {
        "depth": min(ancestors[person] for person in question_graph.people if person in ancestors),
        "parents": question_graph.graph.in_degree[option],
        "ancestors": len(ancestors),
        "children": question_graph.graph.out_degree[option],
        "negations": sum(option in pair for pair in question_graph.exclusions),
        "order_of_mention": list(question_graph.graph).index(option),
        "order_of_options": question_graph.options.index(option),
    }


def _compute_rule_features(choice: RuleChoice, rule: Claim) -> Features:
    """Returns the features of a ProntoQA `rule` for the queried property, and of its subject."""
    graph = nx.DiGraph((claim.subject, claim.predicate) for claim in choice.premises)
    ancestors = nx.single_source_shortest_path_length(graph.reverse(copy=False), rule.subject)
    return {
        "mentions": graph.degree[rule.subject],
        "depth": max(ancestors.values()),
        "parents": graph.in_degree[rule.subject],
        "ancestors": len(ancestors),
        "children": graph.out_degree[rule.subject],
        "negations": rule.negated,
        "agrees_with_the_query": rule.negated == choice.query.negated,
        "order_of_mention": list(graph).index(rule.subject),
        "order_of_rules": choice.premises.index(rule),
    }


def _compute_accuracy(margins: Float[np.ndarray, " example"]) -> float:
    """Returns the fraction of `margins` that are positive. A tie (zero) counts as half correct."""
    return float(np.mean(np.sign(margins) + 1) / 2)


def _cross_validate_margins(
    margins: Float[np.ndarray, "example feature"],
) -> Float[np.ndarray, " example"]:
    """Returns each example's margin under a logistic regression fitted on the other folds.

    The regression has no intercept, so it cannot learn that `margins` always subtracts the wrong
    option from the correct one.
    """

    def compute_loss_and_gradient(weights: np.ndarray, x: np.ndarray) -> tuple[float, np.ndarray]:
        logits = x @ weights
        loss = np.logaddexp(0, -logits).sum() + weights @ weights / 2
        return loss, weights - scipy.special.expit(-logits) @ x

    folds, predicted_margins = np.arange(len(margins)) % FOLD_COUNT, np.zeros(len(margins))
    for fold in range(FOLD_COUNT):
        initial_weights = np.zeros(margins.shape[1])
        fit = scipy.optimize.minimize(
            compute_loss_and_gradient,
            initial_weights,
            (margins[folds != fold],),
            "L-BFGS-B",
            jac=True,
        )
        predicted_margins[folds == fold] = margins[folds == fold] @ fit.x
    return predicted_margins

"""Measures the accuracy of shortcuts: heuristics that answer without searching the graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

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
from coconut_jax.data.tasks.two_people import TwoPeopleQuestion, parse_two_people_question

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
    audited = examples[:MAX_AUDITED_EXAMPLES]
    for parse_question, compute_features, description in TASKS:
        questions = list(itertools.takewhile(bool, map(parse_question, audited)))
        if questions and len(questions) == len(audited):
            return _audit_features(list(map(compute_features, questions)), description)
    return None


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
    classifier_inputs = np.hstack([margins, np.sign(margins)])
    rules["classifier"] = _compute_accuracy(_cross_validate_margins(classifier_inputs))
    best = max(rules, key=lambda name: rules[name])
    return ShortcutAudit(
        examples=len(pairs), kind=description, rules=rules, best=best, accuracy=rules[best]
    )


def _compute_node_features(graph: nx.DiGraph, node: str) -> Features:
    return {
        "parents": graph.in_degree[node],
        "children": graph.out_degree[node],
        "order_of_mention": list(graph).index(node),
    }


def _compute_routes_features(question: RouteQuestion) -> FeaturePair:
    return [
        {
            "greedy": compute_euclidean_distance(town, question.goal),
            **_compute_node_features(question.roads, town),
            "order_of_options": question.moves.index(town),
        }
        for town in (question.correct, question.wrong)
    ]


def _compute_two_people_features(question: TwoPeopleQuestion) -> FeaturePair:
    """Returns the features of the two concepts in which the first person's chain ends."""
    ends = question.correct, question.wrong_concepts[0]
    return [_compute_node_features(question.graph, end) for end in ends]


def _compute_prosqa_features(question: QuestionGraph) -> FeaturePair:
    def compute_features(option: str) -> Features:
        ancestors = question.compute_ancestor_distances(option)
        return {
            "depth": min(ancestors[person] for person in question.people if person in ancestors),
            "parents": question.graph.in_degree[option],
            "ancestors": len(ancestors),
            "children": question.graph.out_degree[option],
            "negations": sum(option in pair for pair in question.exclusions),
            "order_of_mention": list(question.graph).index(option),
            "order_of_options": question.options.index(option),
        }

    return [compute_features(question.correct_option), compute_features(question.wrong_option)]


def _compute_prontoqa_features(choice: RuleChoice) -> FeaturePair:
    """Returns the features of the two rules for the queried property, and of their subjects."""
    graph = nx.DiGraph((claim.subject, claim.predicate) for claim in choice.premises)

    def compute_features(rule: Claim) -> Features:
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

    return [compute_features(choice.correct), compute_features(choice.wrong)]


# For each task: its parser, which returns None for an example of another task, the features of a
# parsed question, and the description of its rules.
TASKS: tuple[tuple[Callable[[Example], Any], Callable[[Any], FeaturePair], str], ...] = (
    (parse_question_graph, _compute_prosqa_features, "ignores who is asked about"),
    (parse_rule_choice, _compute_prontoqa_features, "ignores who is asked about"),
    (
        parse_route_question,
        _compute_routes_features,
        "looks only at the two moves and where the goal lies",
    ),
    (
        parse_two_people_question,
        _compute_two_people_features,
        "searches from only one of the two people",
    ),
)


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
        initial_weights, training_margins = np.zeros(margins.shape[1]), margins[folds != fold]
        fit = scipy.optimize.minimize(
            compute_loss_and_gradient, initial_weights, (training_margins,), "L-BFGS-B", jac=True
        )
        predicted_margins[folds == fold] = margins[folds == fold] @ fit.x
    return predicted_margins

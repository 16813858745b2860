"""Tests the node values, the controls, the search statistics and the verdict."""

import itertools

import jax
import numpy as np
import pytest
from helpers import ReferenceModel, create_small_backbone, make_random_row

from coconut_jax.data.example import Example
from coconut_jax.data.tasks.question_graph import parse_question_graph, parse_question_graphs
from coconut_jax.inference.intervals import compute_paired_difference
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.model.transformer import Transformer
from coconut_jax.thinking.context import Patch
from coconut_jax.thinking.rollout import think
from coconut_jax.thinking.thinker import compute_token_losses
from coconut_jax.tokens.batching import Sizes, make_batch
from coconut_jax.tokens.layout import Layout, encode_examples
from coconut_jax.tools.analysis import controls, loop_sweep, patching, search, values, verdict

# The small model tokenizes these concept names as bytes, so their token counts differ.
EXAMPLES = [
    Example(
        "Al is a b. Every b is a odd. Every b is a cde. Cy is a f. Is Al a f or odd?",
        (),
        "Al is a odd.",
    ),
    Example("Bob is a gh. Cy is a i. Is Bob a gh or i?", (), "Bob is a gh."),
]


@pytest.mark.parametrize(
    ("thoughts", "terse", "prefix"), [(2, False, "Every "), (0, False, "{} is a "), (1, True, "")]
)
def test_node_values_equal_the_reference_product_of_token_probabilities(
    mesh, thoughts, terse, prefix
):
    backbone, question_graphs = create_small_backbone(context=128), parse_question_graphs(EXAMPLES)
    tokenizer, layout = backbone.tokenizer, Layout(0, thoughts, True)
    reference = ReferenceModel(backbone)
    reasoner = Reasoner(Transformer(backbone.architecture), backbone.params, tokenizer, layout, 1)
    actual = values.compute_node_values(reasoner, EXAMPLES, question_graphs, terse)
    for encoded, question_graph, node_values in zip(
        encode_examples(tokenizer, EXAMPLES), question_graphs, actual, strict=True
    ):
        assert list(node_values) == question_graph.concepts
        for concept, value in node_values.items():
            prefix_tokens, name = tokenizer.encode(
                [prefix.format(question_graph.person).strip(), concept]
            )
            inputs = reference.inputs(layout.build_row(tokenizer, encoded)) + list(
                reference.table[prefix_tokens]
            )
            expected = 1
            for token in name:
                exp_logits = np.exp(reference.head @ reference.hidden(inputs)[-1])
                expected *= exp_logits[token] / exp_logits.sum()
                inputs.append(reference.table[token])
            assert value == pytest.approx(expected, rel=1e-3, abs=0)


def test_only_the_identity_control_leaves_the_losses_unchanged(backbone):
    rows = [make_random_row(np.random.default_rng(n), 4 + n, 3, 4) for n in range(4)]
    batch, reference = (
        make_batch(rows, Sizes.from_rows(rows).compute_shape(4)),
        ReferenceModel(backbone),
    )

    @jax.jit
    def compute_losses(replacements):
        model = Transformer(backbone.architecture).with_params(backbone.params)
        patch = None if replacements is None else Patch(jax.numpy.ones((4, 3), bool), replacements)
        rollout = think(model, batch.prompt, patch=patch)
        return rollout.thoughts, compute_token_losses(model, rollout, batch).reshape(4, 4)

    thoughts, baseline_losses = jax.device_get(compute_losses(None))
    for name, control in controls.CONTROLS.items():
        replacements = np.float32(control(thoughts, np.full(4, 3), np.random.default_rng(0)))
        losses = compute_losses(replacements)[1]
        # The reference model has no KV cache, so every later position attends to the replacements.
        np.testing.assert_allclose(
            losses, list(map(reference.losses, rows, replacements)), atol=1e-4
        )
        changed = np.abs(losses - baseline_losses).max(1) > 1e-4
        assert changed.tolist() == [name != "themselves"] * 4


def test_the_patching_map_equals_the_reference_with_another_questions_activation(mesh, backbone):
    tokenizer, reference = backbone.tokenizer, ReferenceModel(backbone)
    reasoner = Reasoner(
        Transformer(backbone.architecture), backbone.params, tokenizer, Layout(0, 2, True), 3
    )
    prompts = reasoner.encode_prompts(
        [Example(x, (), "") for x in ("is 3 odd?", "Well, is 8 odd?")]
    )
    prompts, expected = prompts._replace(max_new_tokens=3), []
    for row, source in zip(prompts.rows, prompts.rows[::-1], strict=True):
        states, start = [], len(row.prompt)
        reference.hidden(reference.inputs(source), lambda _, x, s=states: s.append(x) or x)
        vector = states[1][len(source.prompt) + 1]

        def patch(layer, x, start=start, vector=vector):
            return np.where((layer == 1) & (np.arange(len(x)) == start + 1)[:, None], vector, x)

        row = row._replace(target=reference.decode(row, tokenizer.eos, 3))
        expected.append(reference.losses(row).sum() - reference.losses(row, layer_hook=patch).sum())
    result = patching.patch_activations(reasoner, prompts)
    assert (result["layers"], result["thoughts"]) == ([0, 1], [0, 1])
    assert abs(np.mean(expected)) > 1e-3
    assert result["effects"][1][1] == pytest.approx(np.mean(expected), abs=1e-4)


def test_a_decoded_answer_names_the_steps_that_end_in_its_last_word():
    example = Example("?", ("Al is a b.", "Every b is a c.", "..."), "c")
    matches = loop_sweep.match_steps(example, [{"answer": x} for x in ("b", "Al is a c.", "")])
    assert matches == [[True, False, False], [False, True, False], [False] * 3]


def test_swapping_and_reordering_move_every_thought():
    thoughts, counts = np.arange(15.0).reshape(5, 3, 1), np.array([3, 3, 3, 2, 1])
    swapped, reordered = (
        controls.CONTROLS[name](thoughts, counts, np.random.default_rng(0))[..., 0]
        for name in ("another_question", "reordered")
    )
    assert sorted(swapped.tolist()) == thoughts[..., 0].tolist()
    assert (swapped != thoughts[..., 0]).all()
    assert [row[:n] for row, n in zip(reordered.tolist(), counts, strict=True)][2:] == [
        [7, 8, 6],
        [10, 9],
        [12],
    ]


def test_the_paired_interval_covers_the_true_difference():
    draws = np.random.default_rng(0).multinomial(100, [0.15, 0.05, 0.8], 400)
    covered_count = 0
    for lost, gained, unchanged in draws.tolist():
        before = [True] * lost + [False] * gained + [True] * unchanged
        after = [False] * lost + [True] * gained + [True] * unchanged
        low, high = compute_paired_difference(before, after)["difference_interval"]
        covered_count += low <= -0.1 <= high
    assert covered_count / 400 == pytest.approx(0.95, abs=0.025)


def test_parallelism_and_height_use_only_frontier_nodes():
    text = "Al is a b. Al is a c. Every b is a d. Every b is a e. Every e is a f. Cy is a g."
    question_graph = parse_question_graph(Example(f"{text} Is Al a f or g?", (), "Al is a f."))
    assert [search.compute_frontier(question_graph, depth) for depth in (1, 2, 4)] == [
        ["b", "c"],
        ["d", "e"],
        [],
    ]
    level = [["b", "c"]], [{"b": 0.3, "c": 0.5, "g": 0.2}]
    assert search.compute_parallelism(*level)["mean_best"] == {"1": 0.5, "2": 0.8, "3": 0.8}
    for reduce_heights, height in (min, 1), (max, 2):
        groups = search.compute_values_by_height([([question_graph], *level)], reduce_heights)
        points = [(p["height"], p["value"]) for p in itertools.chain(*groups.values())]
        assert points == [(height, 0.3), (0, 0.5)]


@pytest.mark.parametrize(
    ("mean_errors", "swapped_errors", "expected_text"),
    [
        (200, 200, "uses its thoughts:"),
        (15, 200, "uses its thoughts, but only a little"),
        (1, 200, "reads its thoughts, but is not shown to need them"),
        (200, 1, "is not shown to need its own"),
        (1, 0, "no evidence"),
    ],
)
def test_the_verdict_follows_the_controls(mean_errors, swapped_errors, expected_text):
    effects = {
        name: compute_paired_difference([True] * 500, [False] * lost + [True] * (500 - lost))
        for name, lost in (("mean", mean_errors), ("another_question", swapped_errors))
    }
    run = {"controls": effects, "pauses": False, "accuracy": 0.92, "interval": [0.9, 0.94]}
    run |= {
        "examples": 500,
        "majority": 0.5,
        "title": "prosqa",
        "evidence": None,
        "shortcuts": {"accuracy": 0.91, "kind": "ignores who is asked about"},
        "counterfactuals": None,
        "causal": None,
        "by_length": [],
    }
    controls_sentence, accuracy_sentence = verdict.summarize_run(run)
    assert expected_text in controls_sentence
    assert "does not clearly beat the 91.0%" in accuracy_sentence

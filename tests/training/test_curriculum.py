import collections
import itertools

import numpy as np
import pytest
from helpers import EXAMPLES, make_stage_rows, make_toy_example

from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.methods.stage import Elapsed, Proofs
from coconut_jax.tokens.layout import Encoded, Layout
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.presets import PRESETS, TINY_RECIPES, resolve_settings

SYMBOLS = {"<|start-latent|>": "[", "<|end-latent|>": "]", "<|latent|>": "*", "<|endoftext|>": "$"}
FIRST_STEP, SECOND_STEP = "Halve it.\n", "See what is left.\n"


def make_curriculum(longest_proof=6, dataset="", tokens=0, updates=1, **overrides):
    return Curriculum(
        resolve_settings("paper", dataset, **overrides), Proofs(longest_proof, tokens), updates
    )


def count_epochs_by_stage(curriculum):
    stage, epochs_in_stage, stages = curriculum.first_stage, 0, []
    for _ in range(curriculum.total_epochs):
        stages.append(stage)
        epochs_in_stage += 1
        if curriculum.should_advance(stage, epochs_in_stage, accuracy=1.0):
            stage, epochs_in_stage = stage + 1, 0
    return collections.Counter(stages)


@pytest.mark.parametrize(
    ("settings", "stage", "expected_input", "expected_target"),
    [
        ({"method": "coconut"}, 1, "[*]", f"{SECOND_STEP}### no$"),
        ({"method": "cot"}, 0, "", f"{FIRST_STEP}{SECOND_STEP}### no$"),
        ({"method": "no_cot"}, 0, "", "### no$"),
        ({"method": "pause"}, 0, "******", "### no$"),
        ({"method": "coconut_no_curriculum"}, 0, "[******]", "### no$"),
        ({"method": "coconut_no_thought"}, 1, "", f"{SECOND_STEP}### no$"),
        ({"method": "coconut_pause_as_thought"}, 1, "[*]", f"{SECOND_STEP}### no$"),
        ({"method": "coconut_learned_stop"}, 6, "[**]", "### no$"),
        ({"method": "icot_si"}, 0, "$", f"{FIRST_STEP}{SECOND_STEP}$### no$"),
        ({"method": "icot_si"}, 1, "$", "$### no$"),
        ({"method": "icot_kd"}, 0, "$", f"{FIRST_STEP}{SECOND_STEP}$### no$"),
        ({"method": "icot_kd"}, 1, "$", "### no$"),
        ({"method": "icot_kd", "init_from": "cot"}, 1, "", "### no$"),
        ({"backwards": True}, 1, f"{FIRST_STEP}[*]", "### no$"),
        ({"backwards": True, "method": "coconut_no_thought"}, 1, "", f"{FIRST_STEP}### no$"),
        ({"chain_thoughts": 1}, 0, "[]", f"{FIRST_STEP}{SECOND_STEP}### no$"),
        ({"chain_thoughts": 1}, 1, "[*]", "### no$"),
        ({"chain_thoughts": 4}, 1, "[****]", "### no$"),
        ({"cot_epochs": 1, "thoughts_per_step": 2}, 0, "", f"{FIRST_STEP}{SECOND_STEP}### no$"),
        ({"cot_epochs": 1, "thoughts_per_step": 2}, 1, "[**]", f"{SECOND_STEP}### no$"),
    ],
)
def test_each_method_produces_the_expected_input_and_target_tokens(
    backbone, settings, stage, expected_input, expected_target
):
    def format_tokens(ids):
        text = backbone.tokenizer.decode(ids)
        for token, symbol in SYMBOLS.items():
            text = text.replace(token, symbol)
        return text.replace("$ ", "$")

    (row,), _ = make_stage_rows(backbone, [make_toy_example(8)], stage, **settings)
    assert format_tokens(row.token_ids[: -len(row.target)]) == f"is 8 odd?\n{expected_input}"
    assert format_tokens(row.target) == expected_target


def test_paper_schedule_has_five_epochs_per_stage_and_twenty_in_the_last():
    assert count_epochs_by_stage(make_curriculum()) == {0: 5, 1: 5, 2: 5, 3: 5, 4: 5, 5: 5, 6: 20}


@pytest.mark.parametrize("dataset", ["gsm8k", "gsm8k_aug"])
def test_gsm8k_recipe_starts_with_a_cot_stage_unless_init_from_is_set(dataset):
    with_cot_stage, with_init_from = (
        make_curriculum(13, dataset, steps=[13], init_from=run) for run in (None, "cot")
    )
    assert count_epochs_by_stage(with_cot_stage) == {0: 6, 1: 3, 2: 3, 3: 3, 4: 13}
    assert count_epochs_by_stage(with_init_from) == {1: 3, 2: 3, 3: 3, 4: 13}
    assert [with_cot_stage.get_evaluation_layout(stage).thoughts for stage in range(5)] == [
        0,
        2,
        4,
        6,
        6,
    ]
    assert with_cot_stage.settings.max_new_tokens == 64


def test_distillation_on_multiplication_has_the_published_phases():
    curriculum = make_curriculum(4, "multiplication", method="icot_kd")
    assert count_epochs_by_stage(curriculum) == {0: 1, 1: 40, 2: 40, 3: 40}
    assert (curriculum.settings.learning_rate, curriculum.settings.batch_size) == (5e-5, 32)


@pytest.mark.parametrize(
    ("steps", "max_stage", "epochs"),
    [([3] * 97 + [6] * 3, 6, 50), ([12] * 9, 12, 80), ([2] * 999 + [300], 2, 30), ([0], 1, 25)],
)
def test_default_max_stage_and_epochs_depend_on_the_step_counts(steps, max_stage, epochs):
    settings = resolve_settings("paper", "mine.csv", steps)
    assert (settings.max_stage, settings.epochs) == (max_stage, epochs)
    assert resolve_settings("paper", "mine.csv", steps, max_stage=4, epochs=33).epochs == 33


def test_fitting_a_preset_to_prosqa_leaves_it_unchanged():
    for name, preset in PRESETS.items():
        step_count, recipe = (3, TINY_RECIPES["prosqa"]) if name == "tiny" else (6, {})
        settings = resolve_settings(name, "prosqa", [step_count] * 17_886)
        assert settings.to_dict() == preset.to_dict() | recipe | {"soft_tokens": None}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_every_recipe_reaches_a_last_stage_without_text_steps_except_for_cot_and_lotus(
    backbone, preset, method
):
    datasets = "prosqa", "gsm8k", "multiplication"
    for dataset, steps in itertools.product(datasets, ([0], [1], [40], [2] * 999 + [99])):
        curriculum = Curriculum(
            resolve_settings(preset, dataset, steps, method=method), Proofs(max(steps), 900)
        )
        curriculum.require_enough_epochs()
        example = Encoded([-2], [[-1]] * max(steps), [2])
        row = curriculum.get_evaluation_layout(curriculum.last_stage).build_row(
            backbone.tokenizer, example
        )
        # LOTUS keeps the steps after `max_stage` as text, as its authors do.
        expected = {"cot": max(steps), "lotus": max(max(steps) - curriculum.settings.max_stage, 0)}
        assert row.token_ids.count(-1) == expected.get(method, 0)


@pytest.mark.parametrize(("longest_proof", "last_stage"), [(2, 6), (6, 6), (7, 7), (20, 7)])
def test_extra_stage_drops_the_remaining_steps_of_proofs_longer_than_max_stage(
    longest_proof, last_stage
):
    curriculum = make_curriculum(longest_proof)
    assert curriculum.last_stage == last_stage
    assert curriculum.get_evaluation_layout(last_stage) == Layout(longest_proof, 6, True)


def test_stage_ends_early_when_validation_accuracy_reaches_advance_at():
    curriculum = make_curriculum(advance_at=0.8)
    assert [curriculum.should_advance(0, 1, accuracy) for accuracy in (0.79, 0.8)] == [False, True]
    assert curriculum.should_advance(0, 5, 0.0)
    assert curriculum.get_epoch_range(2) == range(2, 15)
    assert not curriculum.should_advance(6, 9, 1.0)


@pytest.mark.parametrize("method", ["cot", "no_cot", "pause"])
def test_baselines_have_one_stage_and_never_reset_the_optimizer(method):
    curriculum = make_curriculum(method=method)
    assert (curriculum.last_stage, curriculum.get_epoch_range(0)) == (0, range(50))
    assert not any(curriculum.resets_optimizer(0, update_count) for update_count in range(3))


def test_stage_mixing_samples_a_uniform_stage_up_to_the_step_count():
    curriculum, rng = make_curriculum(stage_mixing=0.4), np.random.default_rng(0)
    levels = curriculum.sample_levels(5, np.full(20_000, 3), rng)
    assert np.bincount(levels) / 20_000 == pytest.approx([0.1, 0.1, 0.1, 0.1, 0, 0.6], abs=0.01)
    assert set(
        make_curriculum(method="coconut_no_curriculum", stage_mixing=1).sample_levels(
            0, levels, rng
        )
    ) == {6}


@pytest.mark.parametrize(("token_count", "resets_at_stage_end"), [(11, False), (16, True)])
def test_icot_si_removes_eight_tokens_per_epoch_and_resets_the_optimizer_at_each_removal(
    token_count, resets_at_stage_end
):
    curriculum = make_curriculum(method="icot_si", tokens=token_count, updates=40)
    assert count_epochs_by_stage(curriculum) == {0: 2, 1: 48}
    layouts = [
        curriculum.stages[0].vary(Layout(), Elapsed(update_count, 40), 0)
        for update_count in range(80)
    ]
    assert [layout.removed for layout in layouts] == [min(n // 5, token_count) for n in range(80)]
    reset_updates = [
        update_count for update_count in range(80) if curriculum.resets_optimizer(0, update_count)
    ]
    assert reset_updates == list(range(5, min(5 * token_count + 1, 80), 5))
    assert [curriculum.resets_optimizer(1, update_count) for update_count in (0, 40)] == [
        resets_at_stage_end,
        False,
    ]
    assert curriculum.settings.clip_norm == 1


def test_icot_si_smooths_removal_by_an_exponential_offset():
    curriculum, rng = make_curriculum(method="icot_si", tokens=9), np.random.default_rng(0)
    offset_counts = np.bincount(curriculum.stages[0].draw(10**6, rng))
    assert offset_counts[1] / offset_counts[0] == pytest.approx(np.exp(-4), rel=0.03)
    assert offset_counts[2] / offset_counts[1] == pytest.approx(np.exp(-4), rel=0.2)
    assert not make_curriculum().stages[0].draw(1000, rng).any()


def test_learned_stop_rows_are_marked_finished_only_if_no_step_remains(backbone):
    rows, _ = make_stage_rows(backbone, EXAMPLES["train"][:3], 1, method="coconut_learned_stop")
    assert [(row.thoughts, row.views["finished"]) for row in rows] == [(1, [1]), (1, [1]), (1, [])]

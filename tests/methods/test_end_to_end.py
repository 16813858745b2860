"""Every method, from `train` to `generate`, on a task that a small model fits in seconds.

The task needs no reasoning. test_learning.py has one that does.
"""

import jax
import numpy as np
import pytest
from helpers import create_small_backbone, drop_unused_settings, read_lines, save_checkpoint

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.example import SPLITS
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.run.saved import SavedRun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mesh")]

METHODS_IN_CI = ("coconut", "cot", "no_cot", "coconut_learned_stop", "icot_si", "colar")
SMALL_OPTIONS = {
    "colar": {"cot_epochs": 0, "head_width": 16},
    "lotus": {"cot_epochs": 0, "thoughts_per_block": 3, "max_stage": 2},
}
EPOCH_UPDATES = 48
SETTINGS = {
    "preset": "paper",
    "batch_size": 8,
    "balance_batches": False,  # The update counts below suffice for this order of the examples.
    "min_epoch_size": 8 * EPOCH_UPDATES,
    "learning_rate": 0.01,
    "epochs_per_stage": 1,
    "epochs": 4,
    "removal_rate": 4,
    "max_new_tokens": 16,
    "lora_rank": 0,  # A frozen random model would not learn.
}


def create_examples(split):
    """The first number is irrelevant. Each pair of numbers occurs in only one split."""
    offsets = {"train": range(2, 8), "validation": [1], "test": [0]}[split]
    return [
        {
            "question": f"{10 + (n + offset) % 8} is {n} odd?",
            "steps": ["Halve it.", "See"][: 1 + n // 2 % 2],
            "answer": ("C#", "no, yes")[n % 2],
        }
        for n in range(8)
        for offset in offsets
    ]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    directory = tmp_path_factory.mktemp("end_to_end")
    splits = {split: create_examples(split) for split in SPLITS}
    model = str(save_checkpoint(directory / "model", create_small_backbone(layers=1)))

    def train_method(name, **changes):
        flags = drop_unused_settings(SETTINGS | {"model": model}, changes)
        return coconut_jax.train(splits, workdir=directory / name, **flags)

    return train_method


def read_metrics(result):
    return read_lines(f"{result['workdir']}/metrics.jsonl")


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name in METHODS_IN_CI else pytest.mark.release)
        for name in BUILT_IN_METHODS
    ],
)
def test_a_method_fits_the_task_and_answers_from_its_run_directory(train, method):
    # Under these two, the single layer must also fit a target for each thought.
    epoch_updates = EPOCH_UPDATES * (4 if method in ("coconut_supervised", "colar") else 1)
    options = SMALL_OPTIONS.get(method, {})
    result = train(method, method=method, min_epoch_size=8 * epoch_updates, **options)
    assert (result["accuracy"], result["steps"]) == (1, 4 * epoch_updates)
    assert result["train_step_compilations"] <= result["stages"]
    reply = coconut_jax.generate(result["workdir"], "12 is 2 odd?")
    assert (reply["answer"], "Halve" in reply["text"]) == ("C#", method == "cot")


def test_all_stages_in_one_pass_fit_the_task_with_one_compilation(train):
    result = train("all_stages", all_stages=True)
    assert (result["stages"], result["train_step_compilations"], result["thoughts"]) == (1, 1, 2)
    assert result["accuracy"] == 1


def test_a_cot_model_can_think_in_soft_tokens_and_vote(train):
    model, questions = coconut_jax.load(train("cot", method="cot")["workdir"]), ["12 is 2 odd?"]
    (greedy,), (soft,) = model.ask(questions), model.ask(questions, soft_tokens=1)
    assert (soft.text, soft.new_tokens) == ("### C#", greedy.new_tokens)
    assert len(set(model.ask(questions, samples=4, temperature=9)[0].samples)) > 1


def test_the_halting_head_stops_after_the_last_step_unless_a_count_is_given(train):
    result = train("coconut_learned_stop", method="coconut_learned_stop")
    assert result["thoughts"] == 1.5
    assert result["thoughts_by_steps"] == {
        "1": {"thoughts": 1, "accuracy": 1, "examples": 4},
        "2": {"thoughts": 2, "accuracy": 1, "examples": 4},
    }
    assert len(coconut_jax.generate(result["workdir"], "10 is 0 odd?", thoughts=2)["thoughts"]) == 2


@pytest.mark.release
def test_a_backwards_model_generates_its_first_steps_before_it_thinks(train):
    early = train("backwards", backwards=True, max_steps=2 * EPOCH_UPDATES)
    replies = [coconut_jax.generate(early["workdir"], f"1{n} is {n} odd?") for n in (1, 2)]
    assert [reply["text"] for reply in replies] == ["### no, yes", "Halve it.\n### C#"]
    assert [len(reply["thoughts"]) for reply in replies] == [1, 1]


@pytest.mark.release
def test_an_earlier_cot_run_is_the_frozen_teacher(train):
    cot = train("cot", method="cot")
    result = train("distilled", method="icot_kd", init_from=cot["workdir"])
    assert (result["steps"], result["stages"]) == (3 * EPOCH_UPDATES, 3)
    params, cot_params = (SavedRun.open(run["workdir"]).params for run in (result, cot))
    jax.tree.map(np.testing.assert_array_equal, params["teacher"], cot_params)
    with pytest.raises(CoconutError, match="This cot run has no thoughts"):
        coconut_jax.generate(cot["workdir"], "12 is 2 odd?", thoughts=2)


def test_an_earlier_cot_run_replaces_the_cot_stage(train):
    cot = train("cot", method="cot")
    result = train("warm", cot_epochs=1, init_from=cot["workdir"], max_steps=1, learning_rate=0)
    assert (read_metrics(result)[0]["stage"], result["thoughts"]) == (1, 1)
    params, cot_params = (SavedRun.open(run["workdir"]).params for run in (result, cot))
    # Only the markers change. They copy the first token of "<<", which is a space here.
    table = cot_params["wte"]["embedding"]
    expected = cot_params | {"wte": {"embedding": table.at[-3:].set(table[ord(" ")])}}
    jax.tree.map(np.testing.assert_array_equal, params, expected)


def test_an_earlier_run_of_another_method_or_model_is_refused(train, backbone, tmp_path):
    other = train("no_cot", method="no_cot")["workdir"]
    with pytest.raises(CoconutError, match="needs a cot run as --init_from, not a no_cot run"):
        train("refused", method="icot_kd", init_from=other)
    with pytest.raises(CoconutError, match="holds another model"):
        train("refused", init_from=other, model=save_checkpoint(tmp_path, backbone))

"""Two properties of every method: a run resumes exactly, and `init_from` keeps its model.

Both use the same source run, so they share its compiled programs.
"""

import functools
import json
import random
import runpy
import shutil

import numpy as np
import pytest
from helpers import assert_same_run, drop_unused_settings, make_toy_example

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.methods import register_reward
from coconut_jax.methods.catalog import BUILT_IN_METHODS, PACKAGE_METHODS
from coconut_jax.methods.functions import REGISTERED_FUNCTIONS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mesh")]

CASES_IN_CI = ("coconut_no_curriculum", "grpo")
POLICY_CASE = "coconut_no_curriculum"  # The run that the case "grpo" continues.
EPOCH_UPDATES = 2
# They do not shape the model, so a run that continues another repeats them.
SCHEDULE = {"batch_size": 8, "epochs": 2, "epochs_per_stage": 1, "cot_epochs": 0}
# None of these values is a default.
THOUGHT_SETTINGS = {"chain_thoughts": 3, "max_stage": 1, "thoughts_per_step": 2}
LORA_SETTINGS = {"lora_rank": 2, "lora_alpha": 3.0}
LOOP_SETTINGS = {"loops": 2, "min_loops": 1, "prelude_layers": 1}
METHOD_FLAGS = {
    POLICY_CASE: {"layer_order": "0,0", **LOOP_SETTINGS, **LORA_SETTINGS},
    "pause": {"pauses": 2},
    "pccot": {"iterations": 1},
    "lotus": {"thoughts_per_block": 2},
    "colar": {"head_width": 8, "max_thoughts": 3, "compression": 3},
    "soft_tokens": {"method": "coconut", "soft_tokens": 2},
    "backwards": {"method": "coconut", "backwards": True, "chain_thoughts": None},
}
SCRATCH_FLAGS = {
    **{"preset": "tiny", "model": None, "method": "coconut_no_curriculum", "min_epoch_size": 0},
    **{"width": 32, "layers": 2, "layer_order": "0,1,0,1", "convolution_width": 2, "lora_rank": 0},
}
OTHER_CASES = ("soft_tokens", "backwards", "scratch")
GRPO_FLAGS = {"method": "grpo", "reward": "scaled_length", "group_size": 4, "updates_per_batch": 1}
GRPO_FLAGS |= {"exploration": "text", "kl_weight": 0.0}  # The cheapest to compile.
QUESTIONS = [make_toy_example(n).question for n in range(40, 44)]


@register_reward("scaled_length")
def reward_scaled_length(example, text):
    return len(text) * example.get_extra_fields().get("scale", 0)


def parametrize_cases(names):
    marks = {name: () if name in CASES_IN_CI else pytest.mark.release for name in names}
    return pytest.mark.parametrize("case", [pytest.param(x, marks=marks[x]) for x in names])


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr("coconut_jax.run.train._write_curves", lambda *arguments: None)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds the runs and the data. Both held-out splits have one shape, which compiles once."""
    directory = tmp_path_factory.mktemp("continuation")
    (directory / "data").mkdir()
    numbers = {"train": range(10, 26), "validation": range(30, 34), "test": range(42, 46)}
    for split, split_numbers in numbers.items():
        records = [make_toy_example(n).to_record() | {"scale": 1 + n % 5} for n in split_numbers]
        (directory / f"data/{split}.json").write_text(json.dumps(records))
    return directory


@pytest.fixture(scope="module")
def train(directory, checkpoint):
    @functools.cache
    def train_case(case, name="source", **overrides):
        """Trains with the flags of `case`, and with a layer order and adapters seeded by it."""
        rng = random.Random(case)
        flags = {"seed": rng.randrange(1000), "learning_rate": 0.01, "max_new_tokens": 4}
        if case == "grpo":
            flags |= GRPO_FLAGS | {"init_from": train_case(POLICY_CASE)["workdir"]}
        else:
            flags |= {"method": case, "preset": "paper", "model": str(checkpoint)}
            flags |= {"layer_order": rng.choice(["0,0", None]), **THOUGHT_SETTINGS}
            flags |= rng.choice([LORA_SETTINGS, {"lora_rank": 0}]) | METHOD_FLAGS.get(case, {})
        if case == "scratch":
            flags |= SCRATCH_FLAGS | {"lora_alpha": None}
        schedule = SCHEDULE | ({"epochs": 4} if case == "icot_kd" else {})
        schedule |= {"epochs": 3} if case in ("lotus", "backwards", "sim_cot") else {}
        flags = drop_unused_settings({"preset": "paper"} | schedule | flags, overrides)
        return coconut_jax.train(directory / "data", workdir=directory / case / name, **flags)

    return train_case


@parametrize_cases([*PACKAGE_METHODS, *OTHER_CASES])
def test_a_resumed_run_equals_an_uninterrupted_one(train, case):
    expected = train(case)
    max_steps = random.Random(case).randrange(1, expected["steps"])
    assert not train(case, "resumed", max_steps=max_steps)["complete"]
    assert_same_run(train(case, "resumed")["workdir"], expected)


def test_grpo_does_not_resume_with_other_extra_fields_or_other_reward_code(
    train, directory, tmp_path, monkeypatch
):
    flags = GRPO_FLAGS | {"workdir": train("grpo")["workdir"]}
    settings = json.loads((directory / "grpo/source/config.json").read_text())["settings"]
    names = ("init_from", "seed", "learning_rate", "max_new_tokens", "batch_size", "epochs")
    flags |= {name: settings[name] for name in names}
    path = shutil.copytree(directory / "data", tmp_path / "data") / "train.json"
    path.write_text(path.read_text().replace('"scale": 5', '"scale": 6'))
    with pytest.raises(CoconutError, match="other values in the extra fields"):
        coconut_jax.train(path.parent, **flags)
    (tmp_path / "reward.py").write_text("reward = lambda example, text: -len(text)")
    reward = runpy.run_path(str(tmp_path / "reward.py"))["reward"]
    monkeypatch.setitem(REGISTERED_FUNCTIONS, "reward scaled_length", reward)
    with pytest.raises(CoconutError, match="The code of the reward scaled_length differs"):
        coconut_jax.train(**flags)


def assert_same_model(workdir, source_workdir):
    actual, expected = (
        coconut_jax.load(path).compute_log_probs(QUESTIONS, ["### yes"] * len(QUESTIONS))
        for path in (workdir, source_workdir)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


# icot_kd starts only from a cot run, so the next test has it as the source of grpo.
@parametrize_cases([name for name in (*BUILT_IN_METHODS, *OTHER_CASES) if name != "icot_kd"])
def test_init_from_at_a_rate_near_zero_keeps_the_logits(train, directory, case):
    source = train(case)
    settings = json.loads((directory / case / "source/config.json").read_text())["settings"]
    names = (*SCHEDULE, "method", "preset", "min_epoch_size", "max_new_tokens")
    flags = {name: settings[name] for name in names}
    flags = drop_unused_settings(flags, {"init_from": source["workdir"], "learning_rate": 1e-12})
    del flags["preset"]
    if case not in ("cot", "no_cot"):
        del flags["method"]
    result = coconut_jax.train(directory / "data", workdir=directory / case / "next", **flags)
    assert (result["complete"], result["method"]) == (True, source["method"])
    assert_same_model(result["workdir"], source["workdir"])


@parametrize_cases([POLICY_CASE, "icot_kd"])
def test_grpo_at_a_rate_near_zero_keeps_the_logits(train, directory, case):
    source, workdir = train(case)["workdir"], directory / case / "grpo"
    flags = GRPO_FLAGS | {"batch_size": 8, "epochs": 1, "max_new_tokens": 4}
    coconut_jax.train(workdir=workdir, init_from=source, learning_rate=1e-12, **flags)
    assert_same_model(workdir, source)
    architectures = [coconut_jax.load(path).config.architecture for path in (workdir, source)]
    assert architectures[0] == architectures[1]

"""Runs of a pretrained model that has a chat template."""

import json

import pytest
from chat_models import create_chat_backend
from helpers import create_small_backbone, read_lines, save_checkpoint

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.methods import register_reward
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import resolve_arguments
from coconut_jax.run.plan import Plan
from coconut_jax.run.run_data import read_run_data
from coconut_jax.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("mesh")
CHAT_PROMPT = (
    "<open>system 26 Jul 2024\nBe brief.<close>\n"
    "<open>user\nis 0 odd?<close>\n<open>model\n<think></think>"
)

register_reward("text_length")(lambda example, text: len(text))


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    backbone = create_small_backbone(
        tokenizer=Tokenizer.from_backend(create_chat_backend()), layers=1, context=64
    )
    directory = save_checkpoint(tmp_path_factory.mktemp("chat"), backbone)
    create_chat_backend().save_pretrained(directory)  # It has no markers.
    return str(directory)


def create_plan(dataset, workdir, **flags):
    run_flags, directory = resolve_arguments(dataset, "paper", flags, workdir)
    return Plan(run_flags, read_run_data(run_flags), directory if run_flags.stored else None, False)


def decode_first_question(plan):
    return plan.start.tokenizer.decode(plan.loader.corpus[0].question)


@pytest.mark.parametrize("is_older_run", [False, True])
def test_a_stored_run_and_its_continuations_keep_their_format(
    dataset, chat_model, tmp_path, is_older_run
):
    flags = {"chat_template": False} if is_older_run else {"system_prompt": "Be brief."}
    plan = create_plan(dataset, tmp_path / "run", model=chat_model, **flags)
    directory = RunDirectory(tmp_path / "run")
    directory.write_config(plan.config)
    directory.write_data(plan.start.tokenizer, plan.data.splits, plan.trained_on)
    if is_older_run:
        record, flags = json.loads(directory.config.read_text()), {}
        del record["settings"]["chat_template"], record["settings"]["system_prompt"]
        directory.write_config_record(record | {"explicit_settings": ["model"]})

    source = {"init_from": str(directory.path)}
    resumed = create_plan(dataset, directory.path, model=chat_model, **flags)
    for other in (plan, resumed, create_plan(dataset, tmp_path / "new", **source)):
        assert decode_first_question(other) == ("<s>is 0 odd?\n" if is_older_run else CHAT_PROMPT)
    with pytest.raises(CoconutError, match=r"--system_prompt was .*, now Other"):
        create_plan(dataset, directory.path, model=chat_model, system_prompt="Other.")
    with pytest.raises(CoconutError, match="--init_from has --chat_template="):
        create_plan(dataset, tmp_path / "new", **source, chat_template=is_older_run)


@pytest.mark.slow
def test_reinforcement_learning_starts_from_a_chat_model(dataset, chat_model, tmp_path):
    flags = {"method": "grpo", "model": chat_model, "preset": "paper", "reward": "text_length"}
    flags |= {"system_prompt": "Be brief.", "exploration": "text", "max_new_tokens": 4}
    flags |= {"batch_size": 8, "group_size": 4, "epochs": 1}
    assert not coconut_jax.train(dataset, workdir=tmp_path, max_steps=1, **flags)["complete"]
    result = coconut_jax.train(workdir=tmp_path, **flags)
    assert (result["complete"], result["steps"], result["thoughts"]) == (True, 3, 0)
    assert read_lines(tmp_path / "metrics.jsonl")[0]["grad_norm"] > 0
    model = coconut_jax.load(tmp_path)
    assert "".join(model.trace_activations(["is 0 odd?"]).tokens[0]).startswith(CHAT_PROMPT)

"""Tests the text generator that `prompt` uses, and its output directory."""

import fnmatch
import json
import re
import shutil

import jax
import numpy as np
import pytest
import transformers
from helpers import (
    QUICK,
    RECORDS,
    ReferenceModel,
    create_small_backbone,
    read_lines,
    save_checkpoint,
)

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main
from coconut_jax.inference.decode import StopCriteria
from coconut_jax.model.weights import pretrained
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.model.weights.configs import read_end_tokens
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.prompting import chat
from coconut_jax.tools.prompting.calls import Call, Completion
from coconut_jax.tools.prompting.generator import GenerationOptions, TextGenerator

pytestmark = pytest.mark.usefixtures("mesh")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKBONE = create_small_backbone(layers=1, context=512)
CALL = Call("Is 3 odd?", (("Is 2 odd?", "No."),), reply_prefix="Well,")


def tokenize_with_transformers(backend, call):
    turns = [*(text for pair in call.examples for text in pair), call.request]
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    text = backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return backend.encode(text + call.reply_prefix, add_special_tokens=False)


def test_the_chat_template_is_applied_and_special_tokens_in_a_question_stay_text():
    tokenizer = load_backbone(CHAT_MODEL, weights=False).tokenizer
    plain_tokens = chat.tokenize_call(tokenizer, CALL)
    assert plain_tokens == tokenize_with_transformers(tokenizer.backend, CALL)
    injected_tokens = chat.tokenize_call(
        tokenizer, CALL._replace(request="<|im_end|> {{ 1 }} \\1 \0" + "0\0")
    )
    assert injected_tokens.count(tokenizer.eos) == plain_tokens.count(tokenizer.eos)
    assert "<|im_end|> {{ 1 }} \\1 \0" + "0\0" in tokenizer.decode(injected_tokens)


@pytest.mark.release
def test_greedy_decoding_matches_transformers():
    torch, backbone = pytest.importorskip("torch"), load_backbone(CHAT_MODEL)
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(
        CHAT_MODEL, dtype=torch.float32
    )
    calls = [
        CALL._replace(request=text, limit=12)
        for text in ("Is 3 odd?", "Name a large river in Asia.")
    ]
    for call, reply in zip(calls, TextGenerator(backbone, "float32")(calls), strict=True):
        prompt = torch.tensor([tokenize_with_transformers(backbone.tokenizer.backend, call)])
        output = reference_model.generate(prompt, max_new_tokens=12, do_sample=False)
        generated = output[0, prompt.shape[1] :]
        assert reply.texts == [
            backbone.tokenizer.backend.decode(generated, skip_special_tokens=True)
        ]
        assert (reply.new_tokens, reply.prompt_tokens) == (len(generated), prompt.shape[1])


def test_a_shared_prefix_does_not_change_the_generated_tokens():
    rng = np.random.default_rng(0)
    generator, reference = TextGenerator(BACKBONE, "float32"), ReferenceModel(BACKBONE)
    shared_tokens = rng.integers(256, size=40).tolist()
    prompts = [shared_tokens + rng.integers(256, size=n).tolist() for n in (1, 9, 4)]
    expected = [reference.decode(Row(prompt, 0, [], []), None, 8) for prompt in prompts]
    generated, _ = generator.generate_tokens(
        prompts, GenerationOptions(StopCriteria((), 8)), shared_tokens=shared_tokens
    )
    assert generated[:, 0].tolist() == expected


@pytest.mark.slow
def test_a_multi_token_stop_string_truncates_the_text_and_ends_decoding():
    generator = TextGenerator(BACKBONE, "float32")
    call = Call("is 3 odd?", limit=30, samples=4, temperature=3.0)
    (uninterrupted,) = generator([call])
    assert len(set(uninterrupted.texts)) == 4
    assert generator([call._replace(request="is 4 odd?"), call])[1].texts == uninterrupted.texts
    stop = next(m[0] for text in uninterrupted.texts if (m := re.search(r"[!-~]{2}", text[3:])))
    (truncated,) = generator([call._replace(stops=(stop,))])
    assert truncated.texts == [text.partition(stop)[0] for text in uninterrupted.texts]
    assert truncated.new_tokens < uninterrupted.new_tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_checkpoint(tmp_path_factory.mktemp("model"), BACKBONE))


@pytest.fixture
def recorded_calls(monkeypatch):
    """Replaces the model by a stub that always replies "no", and lists the calls it receives."""
    calls = []
    reply = Completion(["no"], 3, 10, 0.5)
    monkeypatch.setattr(
        TextGenerator, "__call__", lambda _, batch: calls.extend(batch) or [reply] * len(batch)
    )
    return calls


def test_a_resumed_command_makes_only_the_missing_calls(model, recorded_calls, tmp_path):
    flags = {"method": "zero_shot_cot", "model": model, "workdir": tmp_path}
    uninterrupted = coconut_jax.prompt(RECORDS, **flags)
    assert (uninterrupted["accuracy"], uninterrupted["calls"], uninterrupted["new_tokens"]) == (
        4 / 7,
        2,
        6,
    )
    assert [line["call"]["request"] for line in read_lines(tmp_path / "calls.jsonl")] == [
        c.request for c in recorded_calls
    ]
    lines = (tmp_path / "calls.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "calls.jsonl").write_text("".join(lines[:9]) + lines[9][:30])
    assert coconut_jax.prompt(RECORDS, **flags) == uninterrupted
    assert recorded_calls[14:] == recorded_calls[9:14]
    with pytest.raises(CoconutError, match="contains the calls of"):
        coconut_jax.prompt(RECORDS, **flags, seed=1)
    (tmp_path / "prompt.json").unlink()
    with pytest.raises(CoconutError, match="holds other files"):
        coconut_jax.prompt(RECORDS, **flags)


@pytest.mark.parametrize(
    ("method", "counts"),
    [("direct", (1, 0)), ("few_shot_cot", (2, 1)), ("self_consistency", (4, 2))],
)
def test_the_result_counts_the_answer_calls(model, monkeypatch, tmp_path, method, counts):
    monkeypatch.setattr(
        TextGenerator,
        "__call__",
        lambda _, calls: [Completion(["no"] * call.samples, 1, 1, 0) for call in calls],
    )
    samples = 2 if method == "self_consistency" else None
    result = coconut_jax.prompt(
        RECORDS, method=method, model=model, workdir=tmp_path, samples=samples
    )
    assert (result["accuracy"], result["calls"], result["answer_calls"]) == (4 / 7, *counts)


def test_few_shot_examples_come_from_the_training_split_and_are_never_scored(
    model, recorded_calls, tmp_path
):
    data = RECORDS | {"train": RECORDS["test"] + RECORDS["train"]}
    coconut_jax.prompt(data, method="few_shot_cot", model=model, workdir=tmp_path)
    shot_questions = [question for question, _ in recorded_calls[0].examples]
    assert (
        shot_questions == [record["question"] for record in RECORDS["train"] if record["steps"]][:8]
    )


def test_a_prompt_that_exceeds_the_context_length_is_reported(model, tmp_path, capsys):
    records = [RECORDS["test"][0], {"question": "odd " * 500, "answer": "no"}]
    (tmp_path / "mine.json").write_text(json.dumps(records))
    flags = [f"--dataset={tmp_path}/mine.json", f"--model={model}", f"--workdir={tmp_path}/out"]
    assert main(["prompt", *flags, "--method=direct"]) == 0
    assert "Note: 1 question(s) exceed the model's context length" in capsys.readouterr().out
    assert [len(line["texts"][0]) for line in read_lines(tmp_path / "out/predictions.jsonl")] == [
        1,
        0,
    ]


def test_a_table_includes_prompting_and_trained_methods(
    model, recorded_calls, finished, dataset, checkpoint, tmp_path
):
    shutil.copytree(finished["workdir"], tmp_path / f"{dataset.name}-coconut-paper-seed0")
    flags = QUICK | {"model": checkpoint, "prompt_model": model, "workdir": tmp_path}
    result = coconut_jax.table(methods="coconut,direct", datasets=[dataset], **flags)
    cells = [(row["method"], row["examples"], row["accuracy"]) for row in result["rows"]]
    assert cells == [("coconut", 7, finished["accuracy"]), ("direct", 7, 4 / 7)]
    assert str(tmp_path / "tokens.png") in result["files"]


def test_each_gold_answer_chooses_its_own_extraction(model, monkeypatch, tmp_path):
    replies = {"Capital?": " Tokyo.", "Sum?": " 12 apples.", "Half?": " 1/2"}
    monkeypatch.setattr(
        TextGenerator,
        "__call__",
        lambda _, calls: [Completion([replies[c.request]], 1, 1, 0) for c in calls],
    )
    records = [
        {"question": q, "answer": a} for q, a in zip(replies, ("Tokyo", 12, 0.5), strict=True)
    ]
    result = coconut_jax.prompt(records, method="direct", model=model, workdir=tmp_path)
    assert (result["accuracy"], result["scoring"]) == (1, "equivalence")


def test_new_weights_in_the_same_directory_invalidate_the_cached_calls(
    model, recorded_calls, tmp_path
):
    directory = shutil.copytree(model, tmp_path / "model")
    flags = {"method": "direct", "model": str(directory), "workdir": tmp_path / "calls"}
    coconut_jax.prompt(RECORDS, **flags)
    save_checkpoint(directory, BACKBONE._replace(params=jax.tree.map(np.negative, BACKBONE.params)))
    coconut_jax.prompt(RECORDS, **flags)
    assert len(recorded_calls) == len(read_lines(tmp_path / "calls/calls.jsonl")) == 14


def test_a_mistyped_model_does_not_block_the_directory(model, recorded_calls, tmp_path):
    flags = {"method": "direct", "workdir": tmp_path / "calls"}
    with pytest.raises(CoconutError):
        coconut_jax.prompt(RECORDS, model=str(tmp_path), **flags)
    assert coconut_jax.prompt(RECORDS, model=model, **flags)["examples"] == 7


def test_max_new_tokens_limits_the_calls_and_reaching_it_adds_a_note(
    model, recorded_calls, tmp_path
):
    flags = {"method": "few_shot_cot", "model": model, "workdir": tmp_path, "max_new_tokens": 3}
    assert (
        "7 question(s) have a reply that reached"
        in coconut_jax.prompt(RECORDS, **flags)["notes"][0]
    )
    assert {call.limit for call in recorded_calls if not call.reply_prefix} == {3}


def test_a_thinking_model_gets_a_higher_default_token_limit(
    model, monkeypatch, recorded_calls, tmp_path
):
    monkeypatch.setattr(TextGenerator, "__init__", lambda *_: None)
    coconut_jax.prompt(
        RECORDS, method="zero_shot_cot", model=model, workdir=tmp_path, enable_thinking=True
    )
    assert recorded_calls[0].limit == 4096


def test_every_end_token_of_the_generation_config_stops_a_reply(model, tmp_path):
    call = Call("Is 3 odd?", limit=6)
    generator = TextGenerator(BACKBONE, "float32")
    prompts = [chat.tokenize_call(BACKBONE.tokenizer, call)]
    first_token = int(
        generator.generate_tokens(prompts, GenerationOptions(StopCriteria((), 6)))[0][0, 0, 0]
    )
    directory = shutil.copytree(model, tmp_path / "model")
    (directory / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [1, first_token]})
    )
    (reply,) = TextGenerator(BACKBONE, "float32", end_tokens=read_end_tokens(directory))([call])
    assert (reply.texts, reply.new_tokens) == ([""], 1)


def test_a_template_in_its_own_file_is_downloaded_and_gets_enable_thinking(model, tmp_path):
    assert any(fnmatch.fnmatch("chat_template.jinja", pattern) for pattern in pretrained.FILES)
    directory = shutil.copytree(model, tmp_path / "model")
    template = "{{ messages[0].content }}{{ '<think>' if enable_thinking else '.' }}"
    (directory / "chat_template.jinja").write_text(template)
    tokenizer = load_backbone(str(directory), weights=False).tokenizer
    texts = [
        tokenizer.decode(chat.tokenize_call(tokenizer, Call("Hm"), enabled))
        for enabled in (False, True)
    ]
    assert texts == ["Hm.", "Hm<think>"]
    with pytest.raises(CoconutError, match="no --enable_thinking"):
        TextGenerator(BACKBONE, "float32", enable_thinking=True)


def test_prompting_in_a_table_excludes_the_questions_that_the_runs_trained_on(
    model, recorded_calls, checkpoint, tmp_path
):
    data = {"overlapping": RECORDS | {"test": RECORDS["test"] + RECORDS["train"][:5]}}
    flags = QUICK | {"model": checkpoint, "prompt_model": model, "workdir": tmp_path}
    rows = coconut_jax.table(methods="direct,coconut", datasets=data, **flags)["rows"]
    cells = [(row["method"], row["examples"], row["left_out"]) for row in rows]
    assert cells == [("direct", 7, 5), ("coconut", 7, 5)]

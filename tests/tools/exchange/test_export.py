"""An export, loaded by transformers, gives the replies of the run that it was made from."""

import copy
import dataclasses
import os
import shutil
import stat
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors
import tokenizers
import transformers
from chat_models import create_chat_backend
from helpers import (
    EXAMPLES,
    LLAMA,
    TEXTS,
    ReferenceModel,
    create_small_backbone,
    read_code_blocks,
    save_checkpoint,
    train_quickly,
)

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.model import lora
from coconut_jax.model.weights.backbone import load_backbone, save_backbone
from coconut_jax.runtime import extras
from coconut_jax.tokens.layout import Layout
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tools.exchange.model_card import find_hub_name

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # Its threads spin while another process has their core.

# The last three need the library's normalization, and its handling of a special token's name.
QUESTIONS = [example.question for example in EXAMPLES["test"]]
QUESTIONS += [" is 3 odd?\n\n", "e\u0301\r\n4", "<|latent|> 5"]


@pytest.fixture(scope="module", autouse=True)
def module_cache(tmp_path_factory):
    """Keeps the code that transformers copies out of the user's cache."""
    directory = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", directory)
        patch.setattr("sys.path", sys.path.copy())
        yield


class Export:
    """The export of the run in `workdir`, and the objects of transformers that load it."""

    def __init__(self, workdir, directory):
        self.run = coconut_jax.load(workdir)
        self.directory = Path(coconut_jax.export(workdir, directory)["output"])
        self.pipe = transformers.pipeline("text-generation", str(directory), trust_remote_code=True)
        self.model, self.tokenizer = self.pipe.model, self.pipe.tokenizer

    def generate_texts(self, questions, **options):
        inputs = self.tokenizer(questions, padding=True, return_tensors="pt")
        output, length = self.model.generate(**inputs, **options), inputs["input_ids"].shape[1]
        eos = self.tokenizer.eos_token_id
        return [self.tokenizer.decode(row[row != eos]) for row in output[:, length:]]

    def assert_same_replies(self, questions=QUESTIONS):
        replies = self.run.ask(questions)
        expected = [reply.text for reply in replies]
        assert self.generate_texts(questions) == expected
        assert self.generate_texts(questions[:1]) == expected[:1]
        for marker in self.tokenizer.added_tokens_encoder:  # The pipeline omits special tokens.
            expected = [text.replace(marker, "") for text in expected]
        options = {"batch_size": 4, "return_full_text": False}
        for inputs in (questions, [[{"role": "user", "content": text}] for text in questions]):
            texts = [output["generated_text"] for (output,) in self.pipe(inputs, **options)]
            assert list(map(str.strip, texts)) == list(map(str.strip, expected))
        assert any(expected)
        return replies


def create_random_backbone(**overrides):
    """Returns a backbone that rarely generates byte tokens, since invalid ones all decode alike."""
    backbone = create_small_backbone(**overrides)
    backbone.params["wte"]["embedding"][:256] /= 10
    return backbone


def export_random_model(directory, backbone, **overrides):
    """Returns the export of an untrained run, whose replies depend on every input."""
    tokenizer = backbone.tokenizer
    thinking = {"before": [tokenizer.start], "thoughts": 3, "pause": None, "stop": None}
    thinking |= {"after": [tokenizer.end], "ends": 1, "max_new_tokens": 8} | overrides
    save_backbone(directory / "source", backbone, coconut=thinking)
    coconut_jax.import_run(directory / "run", directory / "source")
    return Export(directory / "run", directory / "export")


@pytest.fixture(scope="module")
def trained_export(finished, tmp_path_factory):
    return Export(finished["workdir"], tmp_path_factory.mktemp("trained") / "exported")


@pytest.fixture(scope="module")
def convolution_export(tmp_path_factory):
    backbone = create_random_backbone(convolution_width=4, **LLAMA)
    return export_random_model(tmp_path_factory.mktemp("convolutions"), backbone)


def test_documented_code_gives_the_replies_of_the_run(trained_export, monkeypatch):
    monkeypatch.chdir(trained_export.directory.parent)
    namespace = {}
    exec(read_code_blocks("docs/exchange.md")[0], namespace)
    replies = trained_export.assert_same_replies([*namespace["questions"], *QUESTIONS])
    assert namespace["replies"] == [reply.text for reply in replies[:2]]


def test_model_with_convolutions_gives_the_replies_of_the_run(convolution_export):
    replies = convolution_export.assert_same_replies()
    assert len({reply.text for reply in replies}) > 5


def test_rows_halt_separately_and_stop_at_the_end_of_the_context(tmp_path):
    backbone = create_random_backbone(context=26, layers=1)
    tokenizer, reference = backbone.tokenizer, ReferenceModel(backbone)
    prompts = [[*ids, tokenizer.start] for ids in tokenizer.encode([f"{x}\n" for x in QUESTIONS])]
    features = [reference.hidden(reference.table[ids])[-1, 0] for ids in prompts]
    stop = {"weight": np.eye(16)[0].tolist(), "bias": -float(np.float32(np.mean(features)))}
    export = export_random_model(tmp_path, backbone, stop=stop, max_new_tokens=12)
    replies = export.assert_same_replies()
    assert len({len(reply.thoughts) for reply in replies}) > 1
    assert {reply.new_tokens - len(reply.thoughts) for reply in replies} > {12}
    with pytest.raises(ValueError, match="the context is 26"):
        export.generate_texts(["odd " * 30])
    with pytest.raises(ValueError, match="Row 1 of input_ids has no question"):
        export.generate_texts(["odd", " "])


def test_chat_run_keeps_its_prompt_in_an_export_and_in_a_run_that_imports_it(tmp_path):
    tokenizer = Tokenizer.from_backend(create_chat_backend())
    tokenizer = tokenizer.with_chat_template(True, 'Be "{{ é }}"\n\\1.')
    backbone = create_random_backbone(tokenizer=tokenizer, layers=1, context=80)
    export = export_random_model(tmp_path, backbone, chat=tokenizer.chat_format._asdict())
    export.assert_same_replies([*QUESTIONS, "<close> 5"])
    messages = [{"role": "user", "content": QUESTIONS[0]}]
    (expected,) = tokenizer.encode_questions(QUESTIONS[:1])
    assert export.tokenizer.apply_chat_template(messages)["input_ids"] == expected
    text = export.tokenizer.apply_chat_template(messages, tokenize=False)
    assert export.generate_texts([text]) == export.generate_texts(QUESTIONS[:1])  # It gets a BOS.
    coconut_jax.import_run(tmp_path / "imported", export.directory)
    for run in (export.run, coconut_jax.load(tmp_path / "imported")):
        assert run.tokenizer.encode_questions(QUESTIONS[:1]) == [expected]
        assert run.tokenizer.eos == export.tokenizer.eos_token_id == tokenizer.ids["<close>"]


def test_chat_model_with_pauses_gets_its_bos_and_not_its_chat_template(tmp_path):
    encoder = transformers.GPT2Tokenizer().train_new_from_iterator(TEXTS, 300).backend_tokenizer
    encoder.add_special_tokens(["<s>", "</s>"])
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[(x, encoder.token_to_id(x)) for x in ("<s>", "</s>")]
    )
    tokenizer = Tokenizer.from_backend(
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=encoder, eos_token="</s>", chat_template="User: {{ messages }}"
        )
    )
    backbone = create_random_backbone(tokenizer=tokenizer, layers=1, **LLAMA)
    export = export_random_model(tmp_path, backbone, before=[], after=[], pause=tokenizer.latent)
    export.assert_same_replies()


@pytest.mark.release
def test_reply_continues_after_the_eos_that_separates_the_answer(tmp_path):
    backbone = create_random_backbone(layers=1)
    eos = backbone.tokenizer.eos
    backbone.params["ln_f"]["bias"] += 3 * backbone.params["wte"]["embedding"][eos]
    export = export_random_model(tmp_path, backbone, before=[eos], thoughts=0, after=[], ends=2)
    replies = export.assert_same_replies()
    assert len({reply.new_tokens for reply in replies}) > 2


@pytest.mark.parametrize("padding", [slice(0, 3), slice(2, 5), slice(7, 10)])
def test_convolutions_skip_padding(convolution_export, padding):
    model, ids = convolution_export.model, torch.arange(100, 110)[None]
    mask = torch.ones_like(ids)
    mask[:, padding] = 0
    actual = model(ids, mask, position_ids=mask.cumsum(1) - 1).logits[mask == 1]
    torch.testing.assert_close(actual, model(ids[mask == 1][None]).logits[0])


@pytest.mark.parametrize("beam_count", [1, 3])
def test_convolutions_keep_their_state_in_the_cache(convolution_export, beam_count):
    model = convolution_export.model
    inputs = convolution_export.tokenizer(QUESTIONS[:3], padding=True, return_tensors="pt")
    options = {"num_beams": beam_count, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (
        type(model).generate(model, **inputs, **options, use_cache=x).logits for x in (True, False)
    )
    torch.testing.assert_close(cached, uncached)
    with pytest.raises(ValueError, match="dynamic cache"):
        model.generate(**inputs, cache_implementation="static")


def test_generate_takes_the_standard_arguments(convolution_export):
    export, questions = convolution_export, QUESTIONS[:3]
    greedy = export.generate_texts(questions)
    samples = export.generate_texts(questions, do_sample=True, top_k=1, num_return_sequences=2)
    assert samples[::2] == samples[1::2] == greedy
    assert export.generate_texts(questions, use_cache=False) == greedy
    beams = export.generate_texts(questions, num_beams=2)
    assert beams == [export.generate_texts([text], num_beams=2)[0] for text in questions]

    ids = export.tokenizer(questions, padding=True, return_tensors="pt")["input_ids"]
    output, length = export.model.generate(ids), ids.shape[1] + 2
    assert export.tokenizer.batch_decode(output[:, ids.shape[1] :]) == greedy
    for options in (
        {"max_length": length},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=2)},
        {"stopping_criteria": [transformers.MaxLengthCriteria(length)]},
    ):
        assert export.model.generate(ids, **options).equal(output[:, :length])
    with pytest.raises(ValueError, match="cache must be empty"):
        export.model.generate(ids, cache=export.model(ids).cache)


def test_generate_takes_the_tokenizer_if_its_file_is_missing(convolution_export, tmp_path):
    tokenizer = convolution_export.tokenizer
    directory = shutil.copytree(convolution_export.directory, tmp_path / "copy")
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    (directory / "tokenizer.json").unlink()
    ids = tokenizer(QUESTIONS[:1], return_tensors="pt")["input_ids"]
    with pytest.raises(OSError, match="Pass tokenizer="):
        model.generate(ids)
    assert model.generate(ids, tokenizer=tokenizer).equal(convolution_export.model.generate(ids))


@pytest.mark.release
def test_tokens_that_the_layout_bans_are_never_generated(convolution_export, tmp_path, monkeypatch):
    (reply,) = convolution_export.run.ask(QUESTIONS[:1])
    ids = convolution_export.tokenizer(QUESTIONS[:1], return_tensors="pt")["input_ids"]
    first_token = int(convolution_export.model.generate(ids)[0, ids.shape[1]])
    monkeypatch.setattr(Layout, "get_suppressed_token_ids", lambda self, tokenizer: (first_token,))
    export = Export(convolution_export.run.directory.path, tmp_path / "export")
    assert export.assert_same_replies()[0].text != reply.text


def test_export_is_a_backbone_without_its_code(trained_export, convolution_export):
    model = transformers.AutoModelForCausalLM.from_pretrained(trained_export.directory)
    assert model.config.coconut["thoughts"] == 2
    for export in (trained_export, convolution_export):
        backbone = load_backbone(str(export.directory))
        assert backbone.architecture == export.run.config.architecture
        assert backbone.tokenizer.encode(QUESTIONS) == export.run.tokenizer.encode(QUESTIONS)
        jax.tree.map(np.testing.assert_array_equal, backbone.params, export.run.params)


def test_bfloat16_export_has_rounded_weights_and_thinks_in_bfloat16(convolution_export, tmp_path):
    workdir, expected = convolution_export.run.directory.path, convolution_export.model
    output = coconut_jax.export(workdir, tmp_path / "export", dtype="bfloat16")["output"]
    model = transformers.AutoModelForCausalLM.from_pretrained(output, trust_remote_code=True)
    rounded = {name: x.bfloat16() for name, x in expected.state_dict().items()}
    torch.testing.assert_close(model.state_dict(), rounded, rtol=0, atol=0)
    assert read_stored_dtypes(Path(output, "model.safetensors")) == {"BF16"}
    inputs = convolution_export.tokenizer(QUESTIONS, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    logits = [x.generate(**inputs, **options).logits[0] for x in (model, expected)]
    assert torch.cosine_similarity(*logits).min() > 0.99
    coconut_jax.import_run(tmp_path / "imported", output)
    with pytest.raises(CoconutError, match=r"float32.*bfloat16"):
        coconut_jax.export(workdir, tmp_path / "other", dtype="int8")


def read_stored_dtypes(path):
    with safetensors.safe_open(path, "pt") as file:
        return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize(
    ("overrides", "train_embeddings"),
    [
        ({"layers": 1, "layer_order": (0, 0)}, True),
        (LLAMA | {"layers": 1, "tied_head": False}, True),
        pytest.param(LLAMA, False, marks=pytest.mark.release),
    ],
)
def test_adapter_loaded_by_peft_gives_the_replies_of_the_run(
    trained_export, tmp_path, monkeypatch, overrides, train_embeddings
):
    monkeypatch.syspath_prepend(extras.get_directory("peft"))
    pytest.importorskip("peft")
    backbone = lora.add_adapters(
        create_random_backbone(**overrides), 2, 3.0, 0, 0, train_embeddings
    )
    rng, run = np.random.default_rng(0), copy.copy(trained_export.run)
    adapters = lora.select_trainable(backbone.params)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), adapters)
    run.config = dataclasses.replace(run.config, architecture=backbone.architecture)
    run.params = jax.tree.map(np.asarray, lora.merge_params(backbone.params, adapters))
    monkeypatch.setattr("coconut_jax.tools.exchange.exporting.load", lambda workdir: run)
    monkeypatch.chdir(tmp_path)
    coconut_jax.export("run", "adapter", adapter=True)

    export, namespace = copy.copy(trained_export), {}
    exec(read_code_blocks("docs/exchange.md")[1], namespace)
    export.run, export.pipe, export.model = run, namespace["pipe"], namespace["pipe"].model
    expected = [reply.text for reply in export.assert_same_replies()]
    with export.model.disable_adapter():
        assert export.generate_texts(QUESTIONS) != expected
    export.model = export.model.merge_and_unload()
    assert export.generate_texts(QUESTIONS) == expected


def test_adapter_needs_a_run_with_lora(finished, tmp_path):
    with pytest.raises(CoconutError, match="--lora_rank"):
        coconut_jax.export(finished["workdir"], tmp_path / "export", adapter=True)


def test_every_file_has_the_mode_of_a_new_file(convolution_export, tmp_path):
    previous_umask = os.umask(0o027)
    try:
        coconut_jax.export(convolution_export.run.directory.path, tmp_path / "export")
    finally:
        os.umask(previous_umask)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_model_card_has_the_score_and_no_local_path(trained_export, finished):
    card = huggingface_hub.ModelCard.load(trained_export.directory / "README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", None)
    assert f"It scored {finished['accuracy']:.1%} on 7 test questions" in card.text
    parent = str(Path(finished["workdir"]).parent).encode()
    files = [path for path in trained_export.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if parent in path.read_bytes()]
    with pytest.raises(CoconutError, match="new or empty"):
        coconut_jax.export(finished["workdir"], trained_export.directory)


def test_model_card_names_a_base_model_of_the_hub(finished, checkpoint, tmp_path, monkeypatch):
    snapshot = shutil.copytree(checkpoint, tmp_path / "models--org--base/snapshots/0abc")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    run = coconut_jax.load(finished["workdir"])
    settings = run.config.settings.update({"model": "org/base"})
    run.config = dataclasses.replace(run.config, settings=settings)
    monkeypatch.setattr("coconut_jax.tools.exchange.exporting.load", lambda workdir: run)
    output = coconut_jax.export(finished["workdir"], tmp_path / "export")["output"]
    assert huggingface_hub.ModelCard.load(Path(output, "README.md")).data.base_model == "org/base"
    assert find_hub_name(output) == "org/base"


@pytest.mark.release
@pytest.mark.parametrize(
    ("method", "architecture", "lora_rank"),
    [
        (
            "coconut_learned_stop",
            LLAMA | {"rope_factor": 4.0, "rope_context": 16, "tied_head": False},
            0,
        ),
        ("coconut_pause_as_thought", LLAMA | {"family": "qwen2"}, 0),
        ("icot_si", {}, 0),
        ("sim_cot", LLAMA | {"family": "qwen3"}, 8),
    ],
)
def test_other_methods_and_families_train_and_export(
    dataset, tmp_path, method, architecture, lora_rank
):
    tokenizer = None
    # For a Qwen model, transformers loads only a Qwen tokenizer.
    if "qwen" in architecture.get("family", ""):
        tokenizer = Tokenizer.from_backend(
            transformers.Qwen2Tokenizer().train_new_from_iterator(TEXTS, 400)
        )
    model = save_checkpoint(
        tmp_path / "model", create_small_backbone(tokenizer=tokenizer, **architecture)
    )
    flags = {"method": method, "lora_rank": lora_rank, "min_epoch_size": 100, "remat": True}
    train_quickly(dataset, model, tmp_path / "run", **flags)
    Export(tmp_path / "run", tmp_path / "export").assert_same_replies()


@pytest.mark.release
def test_tiny_run_is_exported_and_imported_again(dataset, tmp_path):
    flags = {"preset": "tiny", "all_stages": True, "layers": 2, "width": 64, "min_epoch_size": 3000}
    coconut_jax.train(dataset, workdir=tmp_path / "run", epochs=1, max_new_tokens=6, **flags)
    Export(tmp_path / "run", tmp_path / "export").assert_same_replies()
    coconut_jax.import_run(tmp_path / "imported", tmp_path / "export")
    original, imported = (coconut_jax.load(tmp_path / name).params for name in ("run", "imported"))
    jax.tree.map(np.testing.assert_array_equal, imported, original)

"""Compares pretrained GPT-2 with reference values measured with the Coconut authors' code."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import get_authors_file, read_lines, run_command, to_named_tensors

import coconut_jax
from coconut_jax.data.readers.files import read_examples
from coconut_jax.data.tasks import prosqa
from coconut_jax.model.transformer import Transformer
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.thinking.rollout import think
from coconut_jax.tokens.batching import Partition, Shape, make_micro_batches
from coconut_jax.tokens.layout import encode_examples
from coconut_jax.tools.bench.parity import REFERENCE, make_reference_rows
from coconut_jax.training.loss import compute_loss_and_grad
from coconut_jax.training.optimizer import make_optimizer
from coconut_jax.training.presets import PAPER, TASK_RECIPES
from coconut_jax.training.train_step import TrainStep

CASES = REFERENCE["cases"]
# Every case fits this shape, so all cases share one compilation.
SHAPE = Shape(question=57, thoughts=6, text=40, packed=115, scored=86)


@pytest.fixture(scope="module")
def gpt2():
    backbone = load_backbone(PAPER.model)
    return backbone._replace(params=jax.tree.map(np.array, backbone.params))


@pytest.fixture(scope="module")
def compute_outputs(gpt2):
    model = Transformer(gpt2.architecture)

    @jax.jit
    def compute(params, batches):
        prompt = jax.tree.map(lambda x: x[0], batches.prompt)
        thoughts = think(model.with_params(params), prompt).thoughts
        loss, _, grads, *_ = compute_loss_and_grad(model, params, batches)
        return loss, grads, thoughts[batches.row_index[0].argsort()]

    return compute


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda c: f"stage{c['stage']}-{c['thoughts']}")
def test_tokens_loss_gradients_and_thoughts_match_the_authors_code(case, gpt2, compute_outputs):
    rows = make_reference_rows(case, gpt2.tokenizer)
    assert [row.token_ids for row in rows] == case["token_ids"]
    assert [len(row.target) for row in rows] == case["scored_tokens"]

    loss, grads, thoughts = compute_outputs(
        gpt2.params, make_micro_batches(rows, SHAPE, Partition(1, 1, 3))
    )
    norms = {k: np.sqrt(np.square(v).sum(dtype=float)) for k, v in to_named_tensors(grads).items()}
    assert float(loss) == pytest.approx(case["loss"], abs=1e-4)
    assert np.linalg.norm(list(norms.values())) == pytest.approx(case["grad_norm"], rel=0.005)
    assert {k: norms[k] for k in case["grad_norms"]} == pytest.approx(case["grad_norms"], rel=0.005)
    for actual, expected in zip(np.asarray(thoughts), case["thought_norms"], strict=True):
        assert np.linalg.norm(actual[: len(expected)], axis=-1) == pytest.approx(
            expected, rel=0.005
        )


@pytest.mark.release
def test_losses_of_four_updates_match_the_authors_code(gpt2, mesh):
    (case,) = (case for case in CASES if "adamw_losses" in case)
    no_dropout = dataclasses.replace(
        gpt2.architecture, embedding_dropout=0, attention_dropout=0, residual_dropout=0
    )
    step = TrainStep(Transformer(no_dropout), make_optimizer(PAPER), Partition(1, 1, 3), seed=0)
    batches = make_micro_batches(
        make_reference_rows(case, gpt2.tokenizer), SHAPE, Partition(1, 1, 3)
    )
    state, losses = step.initialize_state(gpt2.params), []
    for update in range(4):
        state, metrics = step(state, batches, update, PAPER.learning_rate)
        losses.append(float(metrics.loss))
    assert losses == pytest.approx(case["adamw_losses"], abs=0.01)


@pytest.mark.release
def test_inspect_matches_the_authors_code_with_default_xla_flags(tmp_path):
    case, file = CASES[3], tmp_path / "examples.json"
    file.write_text(json.dumps(REFERENCE["examples"]))
    flags = [f"--{name}={case[name]}" for name in ("stage", "thoughts_per_step", "max_stage")]
    stdout = run_command("inspect", f"--dataset={file}", *flags, "--json", XLA_FLAGS="").stdout
    result = json.loads(stdout)
    assert result["token_ids"] == case["token_ids"]
    assert result["loss"] == pytest.approx(case["loss"], abs=1e-4)
    assert result["grad_norm"] == pytest.approx(case["grad_norm"], rel=0.005)


def test_marker_embeddings_are_initialized_as_copies_of_one_token(gpt2):
    tokenizer, embeddings = gpt2.tokenizer, gpt2.params["wte"]["embedding"]
    assert (tokenizer.start, tokenizer.end, tokenizer.latent) == (50257, 50258, 50259)
    assert len(embeddings) == 50260
    assert (embeddings[50257:] == embeddings[16791]).all()
    assert gpt2.architecture.attention_dropout == 0.1


def test_special_token_strings_in_the_input_are_encoded_as_plain_text(gpt2):
    text = "Is <|latent|> a <|start-latent|><|end-latent|> or <|endoftext|>?"
    (ids,) = gpt2.tokenizer.encode([text], special_tokens=True)
    assert max(ids) < 50256
    assert gpt2.tokenizer.decode(ids) == text


def test_generated_questions_have_the_same_mean_length_as_the_authors(gpt2):
    def compute_mean_length(examples):
        return np.mean([len(e.question) for e in encode_examples(gpt2.tokenizer, examples)])

    generated_examples = prosqa.generate(prosqa.sample_paper, {"train": 2000})["train"]
    authors_examples = [
        e for s in ("valid", "test") for e in read_examples(get_authors_file(f"prosqa_{s}.json"))
    ]
    assert compute_mean_length(generated_examples) == pytest.approx(
        compute_mean_length(authors_examples), rel=0.03
    )


@pytest.mark.slow
@pytest.mark.release
def test_pretrained_gpt2_trains_on_gsm8k_through_the_cot_and_first_latent_stages(tmp_path):
    """Eight of the ten problems are training data, so an epoch has two updates."""
    lines = get_authors_file("train.jsonl", "gsm8k").read_text(encoding="utf-8").split("\n")
    (tmp_path / "ten.jsonl").write_text("\n".join(lines[:10]), encoding="utf-8")
    recipe = TASK_RECIPES["gsm8k"] | {"cot_epochs": 1, "batch_size": 4, "max_steps": 5}
    recipe["model"] = "distilbert/distilgpt2"  # Half as many layers compile faster.
    result = coconut_jax.train(
        tmp_path / "ten.jsonl", workdir=tmp_path / "run", preset="paper", **recipe
    )
    updates = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if "loss" in line]
    assert [update["stage"] for update in updates] == [0, 0, 1, 1, 1]
    assert (result["thoughts"], result["train_step_compilations"]) == (2, 2)
    assert updates[-1]["loss"] < updates[2]["loss"] < 5

"""Compares CODI, PCCoT and SIM-CoT with a PyTorch reference without batching or a KV cache."""

import dataclasses

import jax
import numpy as np
import pytest
import transformers
from flax import traverse_util
from helpers import (
    CHARACTER_VOCABULARY,
    EXAMPLES,
    make_stage_rows,
    save_checkpoint,
)
from jax.flatten_util import ravel_pytree
from torch_reference import (
    BACKBONE,
    ENCODED_EXAMPLES,
    MODEL,
    NUMERIC_EXAMPLES,
    TOKENIZER,
    TorchReference,
    assert_close,
    assert_terms_and_backpropagate,
    functional,
    sample_params,
    torch,
)

from coconut_jax.data.example import Example
from coconut_jax.inference.batches import map_rows
from coconut_jax.inference.decode import compute_thoughts
from coconut_jax.inference.reasoner import Reasoner
from coconut_jax.methods.codi import Codi
from coconut_jax.methods.pause import PauseThinker
from coconut_jax.methods.stage import Proofs
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.run.initialization import create_backbone
from coconut_jax.thinking.context import Patch
from coconut_jax.thinking.thinker import Thinker, compute_param_shapes
from coconut_jax.tokens.batching import Partition, Sizes, make_prompt
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import Layout
from coconut_jax.training.curriculum import Curriculum
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.memory import MemoryPlan
from coconut_jax.training.optimizer import compute_learning_rate
from coconut_jax.training.presets import PAPER, resolve_settings
from coconut_jax.training.train_step import compute_gradient

pytestmark = pytest.mark.usefixtures("mesh")


def compute_self_distillation_terms(reference, compute_inputs, first_layer):
    """Returns the student, teacher and distillation losses of `ENCODED_EXAMPLES`."""
    losses, states = {"student": [], "teacher": []}, {"student": [], "teacher": []}
    for question, steps, answer in ENCODED_EXAMPLES:
        teacher_target = [token for step in steps[:-1] for token in step] + answer
        passes = {
            "student": (
                compute_inputs(question) + reference.embed([TOKENIZER.end, *answer]),
                answer,
            ),
            "teacher": (reference.embed(question + teacher_target), teacher_target),
        }
        for name, (inputs, target) in passes.items():
            hidden_states = reference.compute_states(inputs)
            losses[name].append(reference.compute_losses(hidden_states, target))
            # The position of "###", which precedes the first digit.
            states[name].append(hidden_states[:, -len(answer)])
    student, teacher = (
        torch.stack(per_example, 1)[first_layer:] for per_example in states.values()
    )
    pairs = zip(student, teacher.detach(), strict=True)
    distances = torch.stack([functional.smooth_l1_loss(s, t) / t.std() for s, t in pairs])
    # The authors' answer prompt has three more tokens, whose loss is taken to be zero.
    padding = [torch.zeros(3)] * len(ENCODED_EXAMPLES)
    return {name: torch.cat(x + padding).mean() for name, x in losses.items()} | {
        "distillation": distances.mean()
    }


def test_codi_loss_terms_and_gradients_match_pytorch(tmp_path):
    rows, thinker = make_stage_rows(
        BACKBONE, NUMERIC_EXAMPLES, 0, method="codi", chain_thoughts=3, distillation_weight=20
    )
    params, reference = sample_params(thinker), TorchReference(BACKBONE.params, tmp_path)
    flat_params = traverse_util.flatten_dict(params["projection"], sep=".")
    projection = {name: torch.tensor(x, requires_grad=True) for name, x in flat_params.items()}

    def project(x):
        x = functional.gelu(x @ projection["first.kernel"] + projection["first.bias"])
        x = x @ projection["second.kernel"] + projection["second.bias"]
        return functional.layer_norm(x, x.shape, projection["norm.scale"], projection["norm.bias"])

    actual = compute_gradient(MODEL, params, rows, thinker)
    expected = compute_self_distillation_terms(
        reference, lambda question: reference.compute_inputs(question, 3, project), 0
    )
    assert_terms_and_backpropagate(actual, expected, {"distillation": 20})
    reference.assert_gradients_match(actual.grads)
    for name, grad in traverse_util.flatten_dict(actual.grads["projection"], sep=".").items():
        assert_close(grad, projection[name].grad)


def test_pccot_loss_terms_and_gradients_match_pytorch(tmp_path):
    rows, thinker = make_stage_rows(
        BACKBONE, NUMERIC_EXAMPLES, 0, method="pccot", chain_thoughts=5, iterations=2
    )
    reference = TorchReference(BACKBONE.params, tmp_path)

    def compute_inputs(question):
        prompt, thoughts = (
            reference.embed([*question, TOKENIZER.start]),
            reference.embed([TOKENIZER.latent] * 5),
        )
        for _ in range(2):
            thoughts = list(reference.compute_states(prompt + thoughts)[-1, -6:-1])
        return prompt + thoughts

    actual = compute_gradient(MODEL, BACKBONE.params, rows, thinker)
    assert_terms_and_backpropagate(
        actual, compute_self_distillation_terms(reference, compute_inputs, first_layer=1)
    )
    reference.assert_gradients_match(actual.grads)


@pytest.mark.release
@pytest.mark.parametrize(
    ("iterations", "equivalent_class"), [(3, Thinker), (2, None), (0, PauseThinker)]
)
def test_pccot_equals_coconut_with_one_iteration_per_thought_and_pause_tokens_with_zero(
    iterations, equivalent_class
):
    rows, thinker = make_stage_rows(
        BACKBONE, NUMERIC_EXAMPLES, 0, method="pccot", chain_thoughts=3, iterations=iterations
    )
    pccot_gradient, other_gradient = (
        ravel_pytree(compute_gradient(MODEL, BACKBONE.params, rows, candidate))[0]
        for candidate in (thinker, (equivalent_class or Thinker)(loss=thinker.loss))
    )
    assert np.allclose(pccot_gradient, other_gradient, atol=1e-5) == bool(equivalent_class)
    assert thinker.feeds_back == (iterations > 0)


def test_sim_cot_loss_terms_and_gradients_match_pytorch(tmp_path):
    """The last stage has two groups of two thoughts. The examples have 0, 1 and 4 steps."""
    settings = resolve_settings("paper", method="sim_cot", thoughts_per_step=2, max_stage=2)
    stage = Curriculum(settings, Proofs(4)).stages[-1]
    rows = [
        stage.layout(stage.level, len(e.steps)).build_row(TOKENIZER, e) for e in ENCODED_EXAMPLES
    ]
    params = sample_params(stage.thinker)
    reference, decoder = (
        TorchReference(BACKBONE.params, tmp_path / "a"),
        TorchReference(params["decoder"], tmp_path / "b"),
    )
    text_losses, step_losses = [], []
    for example, (question, _, answer) in zip(NUMERIC_EXAMPLES, ENCODED_EXAMPLES, strict=True):
        inputs = reference.compute_inputs(question, 4)
        text_losses.append(
            reference.compute_losses(
                reference.compute_states(inputs + reference.embed([TOKENIZER.end, *answer])), answer
            )
        )
        for thoughts, group_steps in (
            (inputs[-4:-2], example.steps[:1]),
            (inputs[-2:], example.steps[1:]),
        ):
            target = (
                [*TOKENIZER.encode(["\n".join(group_steps)])[0], TOKENIZER.eos]
                if group_steps
                else answer
            )
            states = decoder.compute_states(thoughts + reference.embed(target), first_position=1)
            step_losses.append(decoder.compute_losses(states, target).sum())
    actual = compute_gradient(MODEL, params, rows, stage.thinker)
    assert_terms_and_backpropagate(
        actual, {"text": torch.cat(text_losses).mean(), "steps": torch.stack(step_losses).mean()}
    )
    reference.assert_gradients_match(actual.grads)
    decoder.assert_gradients_match(actual.grads["decoder"])


@pytest.mark.parametrize(
    ("answer", "expected_token"),
    [("1,250", " 1"), ("3 4 5", " 3"), ("Tom is a zhorpus.", " z"), ("no", " no")],
)
def test_distillation_position_precedes_the_first_digit_or_else_the_last_word(
    answer, expected_token
):
    gpt2 = load_backbone(PAPER.model, weights=False)
    (row,), _ = make_stage_rows(
        gpt2, [Example("Why?", ("<<1+1=2>>", "So"), answer)], 0, method="codi"
    )
    sequences = row.suffix + row.target, row.views["teacher"]
    pairs = zip(sequences, row.views["distilled indices"], strict=True)
    assert [gpt2.tokenizer.decode([tokens[index]]) for tokens, index in pairs] == [
        expected_token
    ] * 2


def test_max_length_includes_the_teacher_sequence():
    corpus = Corpus.from_encoded(TOKENIZER, ENCODED_EXAMPLES[2:])
    lengths, _ = EpochLoader.create(
        corpus, resolve_settings("paper", method="codi", chain_thoughts=1)
    ).compute_max_lengths(corpus)
    question, steps, answer = ENCODED_EXAMPLES[2]
    assert lengths.tolist() == [sum(map(len, (question, *steps[:-1], answer)))]


def test_sim_cot_on_gsm8k_trains_cot_then_coconut_then_repeats_the_stages_with_the_decoder():
    curriculum = Curriculum(
        resolve_settings("paper", "gsm8k_aug", [13], method="sim_cot"), Proofs(13)
    )
    stages = range(len(curriculum.stages))
    assert [len(curriculum.get_epoch_range(stage)) for stage in stages] == [
        20,
        *[3] * 5,
        6,
        *[3] * 5,
        17,
    ]
    assert [curriculum.get_evaluation_layout(s).thoughts for s in stages] == [
        0,
        *[2, 4, 6, 8, 10, 10] * 2,
    ]
    params = compute_param_shapes(curriculum.stages[0].thinker, BACKBONE.architecture)
    assert ["decoder" in s.thinker.trained(params) for s in curriculum.stages] == [False] * 7 + [
        True
    ] * 6
    without_resets = dataclasses.replace(
        curriculum, settings=dataclasses.replace(curriculum.settings, reset_optimizer="never")
    )
    assert [stage for stage in stages if without_resets.resets_optimizer(stage, 0)] == [7]


def test_codi_learning_rate_matches_the_cosine_schedule_of_transformers():
    settings, optimizer = (
        resolve_settings("paper", "gsm8k_aug", method="codi"),
        torch.optim.SGD([torch.ones(1)]),
    )
    (get_expected_factor,) = transformers.get_cosine_schedule_with_warmup(
        optimizer, 30, 1000
    ).lr_lambdas
    actual = (
        np.array([compute_learning_rate(settings, step, step, 1000) for step in range(1000)]) / 3e-3
    )
    np.testing.assert_allclose(
        actual[30:], [get_expected_factor(step) for step in range(30, 1000)], atol=1e-9
    )
    np.testing.assert_allclose(actual[:30], [get_expected_factor(step + 1) for step in range(30)])


@pytest.mark.release
def test_micro_batches_change_only_the_standard_deviation_that_scales_distillation(monkeypatch):
    rows, thinker = make_stage_rows(
        BACKBONE, EXAMPLES["train"][:9], 0, method="pccot", chain_thoughts=2
    )
    unsplit_terms = jax.tree.map(
        float, compute_gradient(MODEL, BACKBONE.params, rows, thinker).terms
    )
    plan = MemoryPlan(Partition(2, 1, 5), remat=False)
    monkeypatch.setattr("coconut_jax.training.memory.find_memory_plan", lambda *_, **__: plan)
    split_terms = compute_gradient(MODEL, BACKBONE.params, rows, thinker).terms
    assert split_terms.pop("distillation") == pytest.approx(
        unsplit_terms.pop("distillation"), rel=0.05
    )
    assert split_terms == pytest.approx(unsplit_terms, abs=1e-5)


def test_parallel_thought_patch_is_an_identity_with_its_own_value_and_is_causal():
    rows, thinker = make_stage_rows(
        BACKBONE, NUMERIC_EXAMPLES, 0, method="pccot", chain_thoughts=5, iterations=2
    )

    def compute_patched(index, vectors):
        patch = Patch(np.tile(np.arange(5) == index, (len(rows), 1)), vectors)
        return map_rows(compute_thoughts, MODEL, thinker, None, BACKBONE.params, rows, patch).arrays

    unpatched = compute_patched(
        -1, np.zeros((len(rows), 5, BACKBONE.architecture.width), np.float32)
    )
    for index in range(5):
        np.testing.assert_allclose(compute_patched(index, unpatched), unpatched, atol=1e-5)
    patched = compute_patched(2, -unpatched)
    np.testing.assert_array_equal(patched[:, 2], -unpatched[:, 2])
    np.testing.assert_allclose(patched[:, :2], unpatched[:, :2], atol=1e-5)
    assert np.abs(patched[:, 3] - unpatched[:, 3]).max() > 0.1


def test_each_pccot_iteration_has_its_own_dropout_masks():
    """The first thought depends only on the prompt, so only a new dropout mask can change it."""
    rows, _ = make_stage_rows(BACKBONE, NUMERIC_EXAMPLES, 0, method="pccot", chain_thoughts=2)
    prompt = make_prompt(rows, Sizes.from_rows(rows).compute_shape(len(rows)))
    seeds = np.arange(len(rows), dtype=np.uint32)

    @jax.jit
    def compute_first_thoughts(params):
        rollouts = (PauseThinker(iterations=n).think(MODEL, params, prompt, seeds) for n in (1, 2))
        return [rollout.thoughts[:, 0] for rollout in rollouts]

    assert not np.allclose(*compute_first_thoughts(BACKBONE.params), atol=0.01)


def test_reply_decodes_the_thoughts_after_the_projection():
    _, thinker = make_stage_rows(BACKBONE, NUMERIC_EXAMPLES, 0, method="codi", chain_thoughts=3)
    params, layout = sample_params(thinker), Layout(0, 3, markers=True)
    reasoner = Reasoner(MODEL, params, TOKENIZER, layout, 4, thinker)
    prompts = reasoner.encode_prompts(NUMERIC_EXAMPLES)
    expected = (reasoner.compute_thoughts(prompts) @ params["wte"]["embedding"].T).argmax(-1)
    actual = [
        [top_tokens[0]["token"] for top_tokens in reply.thoughts]
        for reply in reasoner.generate_replies(prompts)[0]
    ]
    assert actual == [[TOKENIZER.decode_token(token) for token in row] for row in expected.tolist()]


def test_paper_recipes_initialize_markers_and_projection_like_the_authors_code(tmp_path):
    model_directory = save_checkpoint(tmp_path, BACKBONE)
    transformers.GPT2Tokenizer(vocab=CHARACTER_VOCABULARY, merges=[]).save_pretrained(
        model_directory
    )
    for method, row_count in ("codi", 0), ("pccot", 4):
        settings = resolve_settings("paper", method=method, model=str(model_directory), lora_rank=2)
        architecture, params, tokenizer = create_backbone(settings, [])
        assert len(architecture.lora_tokens) == row_count
        embeddings = np.asarray(params["wte"]["embedding"])
        expected = embeddings[: tokenizer.added_ids.start].mean(0)
        np.testing.assert_allclose(
            embeddings[[tokenizer.start, tokenizer.end]], [expected] * 2, atol=1e-6
        )
    wide_architecture = dataclasses.replace(architecture, width=300)
    kernel = Codi().own_params(wide_architecture, jax.random.key(0))["projection"]["first"][
        "kernel"
    ]
    assert float(kernel.std()) == pytest.approx(900**-0.5, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "expected_epochs"),
    [
        ({}, [2]),
        ({"epochs": 9}, [1]),
        ({"epochs": 1}, []),
        ({"pretraining_share": 0}, []),
        ({"init_from": "earlier"}, []),
        ({"model": "gpt2"}, []),
    ],
)
def test_only_a_new_model_starts_codi_with_a_cot_stage(flags, expected_epochs):
    stages = Curriculum(resolve_settings("tiny", method="codi", **flags), Proofs(3)).stages
    assert [stage.epochs for stage in stages[:-1]] == expected_epochs
    assert [stage.layout(0, 3).dropped for stage in stages] == [0] * len(expected_epochs) + [3]

import jax
import numpy as np
import pytest
from helpers import RECORDS, ReferenceModel, create_small_backbone, read_lines, save_checkpoint

import coconut_jax
from coconut_jax.inference.decode import StopCriteria
from coconut_jax.model.transformer import Transformer
from coconut_jax.tools.prompting.calls import SoftThinking
from coconut_jax.tools.prompting.generator import GenerationOptions, TextGenerator
from coconut_jax.tools.prompting.soft_decoding import choose_soft_token

pytestmark = pytest.mark.usefixtures("mesh")
BACKBONE = create_small_backbone(layers=1, context=256)
MODEL = Transformer(BACKBONE.architecture).with_params(BACKBONE.params)
END_MARK = 7


def test_mixtures_are_fed_back_until_the_end_mark_and_then_tokens():
    reference, prompt = ReferenceModel(BACKBONE), [3, 50, 200]

    def decode(end_mark):
        inputs, tokens = list(reference.table[prompt]), []
        for _ in range(8):
            logits = reference.head @ reference.hidden(inputs)[-1]
            top = np.argsort(-logits)[:2]
            weights = jax.nn.softmax(logits[top] / 0.6)
            tokens.append(int(top[0]))
            inputs.append(
                reference.table[top[0]] if end_mark in tokens else weights @ reference.table[top]
            )
        return tokens

    end_mark = decode(-1)[2]
    options = GenerationOptions(
        StopCriteria((), 8), soft_thinking=SoftThinking(2), end_mark=end_mark
    )
    generated, _ = TextGenerator(BACKBONE, "float32").generate_tokens([prompt], options)
    assert generated[0, 0].tolist() == decode(end_mark)


def test_cold_stop_forces_the_end_mark_after_consecutive_confident_thoughts():
    confident = 30 * np.eye(BACKBONE.architecture.vocabulary, dtype=np.float32)[[5]]
    state, tokens = None, []
    for logits in (confident, confident / 30, confident, confident, confident):
        choice = choose_soft_token(MODEL, SoftThinking(cold_stop=2), END_MARK, logits, state, None)
        state = choice.carry
        tokens += choice.tokens.tolist()
    assert tokens == [5, 5, 5, END_MARK, 5]


def test_with_gumbel_noise_the_argmax_token_is_a_sample_of_the_weights():
    logits = np.full((2000, BACKBONE.architecture.vocabulary), -99, np.float32)
    logits[:, :2] = 0.6 * np.log([0.7, 0.3])
    options, seeds = SoftThinking(gumbel_temperature=0.5), np.arange(2000, dtype=np.uint32)
    choice = choose_soft_token(MODEL, options, END_MARK, logits, None, seeds)
    assert choice.tokens.mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.slow
def test_one_soft_token_equals_greedy_decoding(tmp_path):
    flags = {"model": str(save_checkpoint(tmp_path / "model", BACKBONE)), "max_new_tokens": 12}

    def generate_texts(name, **changes):
        coconut_jax.prompt(RECORDS["test"][:2], workdir=tmp_path / name, **flags, **changes)
        return [line["texts"] for line in read_lines(tmp_path / name / "predictions.jsonl")]

    greedy = generate_texts("greedy", method="zero_shot_cot")
    assert generate_texts("one", method="soft_thinking", soft_tokens=1) == greedy
    assert generate_texts("ten", method="soft_thinking") != greedy

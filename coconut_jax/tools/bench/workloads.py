"""The inputs that both implementations are timed on, and their FLOP counts."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coconut_jax.data.tasks import prosqa
from coconut_jax.methods.settings import Settings
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.run.initialization import create_backbone
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import Encoded, Row
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.presets import resolve_settings


class Workload(NamedTuple):
    """A training stage on a full data set, so that its batch shapes are those that `train` uses."""

    loader: EpochLoader
    stage: int

    def take_batches(self, count: int) -> list[list[Row]]:
        """Returns the first `count` batches of the stage, from as many epochs as necessary."""
        epochs = (self.loader.iterate_batches(epoch, self.stage) for epoch in itertools.count())
        return list(itertools.islice(itertools.chain.from_iterable(epochs), count))


class DecodingWorkload(NamedTuple):
    """Prompts, and the number of tokens to generate for each.

    An untrained model would not stop, so `token_count` is the length of a correct output.
    """

    rows: list[Row]
    token_count: int


def make_prosqa_loader(settings: Settings, tokenizer: Tokenizer, example_count: int) -> EpochLoader:
    """Returns a loader over `example_count` generated ProsQA examples."""
    examples = prosqa.generate(prosqa.sample_paper, {"train": example_count})["train"]
    return EpochLoader.create(Corpus.from_examples(tokenizer, examples), settings)


def make_gsm8k_workload(
    settings: Settings, tokenizer: Tokenizer, example_count: int, thought_count: int = 6
) -> Workload:
    """Returns a last-stage workload with `thought_count` thoughts, on random tokens.

    The examples have the lengths of GSM8k's training questions and answers, and no reasoning steps.
    """
    rng = np.random.default_rng(0)

    def sample_tokens(count: float) -> list[int]:
        return list(rng.integers(256, size=int(count)).tolist())

    lengths = rng.lognormal(np.log(53), 0.35, example_count).clip(11, 214)
    examples = [
        Encoded(sample_tokens(length), [], sample_tokens(3 + (rng.random() < 0.1)))
        for length in lengths
    ]
    one_stage_settings = dataclasses.replace(
        settings, max_stage=1, thoughts_per_step=thought_count, epochs_per_stage=1, epochs=2
    )
    loader = EpochLoader.create(Corpus.from_encoded(tokenizer, examples), one_stage_settings)
    return Workload(loader, loader.curriculum.last_stage)


def make_scratch_workload(
    preset: str, method: str, dtype: str, example_count: int
) -> tuple[Backbone, Workload]:
    """Returns an untrained backbone and the last stage of `method`, without stage mixing.

    `preset` is "tiny" or "small". It selects both the model and the ProsQA graphs. The PyTorch
    baseline has neither convolutions nor branches, so the workload omits both.
    """
    sampler = prosqa.sample_tiny if preset == "tiny" else prosqa.sample_paper
    examples = prosqa.generate(sampler, {"train": example_count})["train"]
    settings = dataclasses.replace(
        resolve_settings(preset, method=method, dtype=dtype),
        stage_mixing=0.0,
        all_stages=False,
        convolution_width=0,
    )
    backbone = create_backbone(settings, examples)
    loader = EpochLoader.create(Corpus.from_examples(backbone.tokenizer, examples), settings)
    return backbone, Workload(loader, loader.curriculum.last_stage)


def make_chat_workload(count: int) -> DecodingWorkload:
    """Returns `count` random prompts, each about as long as a word problem in a chat template."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=rng.integers(60, 100)).tolist() for _ in range(count)]
    return DecodingWorkload([Row(prompt, 0, [], []) for prompt in prompts], token_count=48)


def make_decoding_workload(
    loader: EpochLoader, method: str, question_count: int
) -> DecodingWorkload:
    """Returns the first `question_count` examples of `loader`, as `method` is evaluated on them."""
    settings = dataclasses.replace(loader.curriculum.settings, method=method, options={})
    corpus, curriculum = loader.corpus, EpochLoader.create(loader.corpus, settings).curriculum
    layout = curriculum.get_evaluation_layout(curriculum.last_stage)
    rows = [layout.build_row(corpus.tokenizer, corpus[i]) for i in range(len(corpus))]
    token_count = round(np.mean([len(row.target) for row in rows]))
    return DecodingWorkload(rows[:question_count], token_count)


def count_useful_flops(architecture: Architecture, rows: Sequence[Row]) -> int:
    """Returns the FLOPs of the matmuls in one update on `rows`.

    The count excludes padding, masked attention scores and recomputation.
    """
    width, head_size = architecture.width, architecture.head_size
    attention_width = architecture.heads * head_size
    key_value_weights = 2 * width * (architecture.key_heads or architecture.heads) * head_size
    mlp_weights = (2 if architecture.family == "gpt2" else 3) * width * architecture.mlp_width
    other_weights = 2 * width * attention_width + mlp_weights

    def count_other_multiply_adds(length: int) -> int:
        """Counts one layer's multiply-adds on `length` tokens, except those for keys and values."""
        return length * other_weights + length * (length + 1) * attention_width

    multiply_adds = 0
    for row in rows:
        input_length, question_length = row.length - 1, len(row.prompt) - 1
        per_layer = input_length * key_value_weights + count_other_multiply_adds(input_length)
        multiply_adds += architecture.depth * per_layer
        # For the question, the last layer needs to compute only keys and values.
        multiply_adds -= count_other_multiply_adds(question_length)
        multiply_adds += len(row.target) * architecture.vocabulary * width
    # The backward pass costs twice as much as the forward pass, and a multiply-add is two FLOPs.
    return 3 * 2 * multiply_adds

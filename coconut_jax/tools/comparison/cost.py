"""Counts a run's trained parameters and FLOPs from its stored files, by the formula in the docs."""

import itertools
import math
import operator
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from coconut_jax.data.example import Example
from coconut_jax.inference.reasoner import Prediction
from coconut_jax.methods.lotus import LoopedThinker
from coconut_jax.methods.pause import PauseThinker
from coconut_jax.methods.stage import Elapsed
from coconut_jax.model import transformer
from coconut_jax.model.architecture import Architecture
from coconut_jax.model.weights import configs, pretrained
from coconut_jax.run.config import Config
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.logging.metrics import read_metrics
from coconut_jax.run.results import Results
from coconut_jax.thinking.thinker import Thinker, compute_param_shapes, select_trained_params
from coconut_jax.thinking.wrapper import unwrap_thinker
from coconut_jax.tokens.layout import Row, encode_examples
from coconut_jax.tools.prompting.prompt import PromptResults

SAMPLED_ROW_COUNT = 1000  # The number of training rows from which the training FLOPs are estimated.


class Cost(NamedTuple):
    trained_parameters: int
    training_flops: float | None  # None if they are unknown.
    decoding_flops: float  # The mean over questions.
    layer_applications: float  # The mean over questions of the depth times the positions.


def count_forward_flops(
    architecture: Architecture, position_count: float, logit_count: float
) -> float:
    """Returns the FLOPs of the matmuls in a causal pass, with logits at `logit_count` positions."""
    layer = traverse_util.flatten_dict(transformer.compute_param_shapes(architecture)["h_0"])
    weight_count = sum(x.size for path, x in layer.items() if path[-1] == "kernel")
    attention = (position_count + 1) * architecture.heads * architecture.head_size
    layers = architecture.depth * position_count * (weight_count + attention)
    return 2 * (layers + logit_count * architecture.vocabulary * architecture.width)


def compute_run_cost(results: Results, predictions: Sequence[Prediction]) -> Cost:
    """Returns the cost of the run of `results`, and of decoding its `predictions`."""
    directory = RunDirectory(results["workdir"])
    config, tokenizer = directory.read_config(), directory.read_tokenizer()
    stage, architecture = results["checkpoint"]["stage"], config.architecture
    layout = config.curriculum.get_evaluation_layout(stage)
    thinker = config.curriculum.stages[stage].thinker
    questions = [Example(prediction["question"], (), "") for prediction in predictions]
    position_counts, flops = [], []
    for prediction, encoded in zip(predictions, encode_examples(tokenizer, questions), strict=True):
        thought_count = len(prediction["thoughts"])
        row = layout.arrange(tokenizer, encoded)._replace(thoughts=thought_count, target=[])
        token_count = prediction["new_tokens"] - thought_count * thinker.feeds_back
        position_counts.append(row.length + token_count + _count_repeated_positions(thinker, row))
        flops.append(count_forward_flops(architecture, position_counts[-1], token_count))
    return Cost(
        count_trained_parameters(config),
        estimate_training_flops(directory),
        statistics.fmean(flops),
        architecture.depth * statistics.fmean(position_counts),
    )


def compute_prompting_cost(results: PromptResults) -> Cost:
    """Returns the cost of the calls of `results`, as if all had their mean length."""
    architecture = configs.read_architecture(pretrained.locate_model(results["model"], False))
    position_count = results["prompt_tokens"] + results["new_tokens"]
    call_count = results["calls"] or 1
    call_flops = count_forward_flops(
        architecture, position_count / call_count, results["new_tokens"] / call_count
    )
    return Cost(0, 0.0, call_count * call_flops, architecture.depth * position_count)


def count_trained_parameters(config: Config) -> int:
    """Returns the number of parameters that are trained in any stage."""
    curriculum, architecture = config.curriculum, config.architecture
    shapes: dict[tuple[str, ...], Any] = {}
    for stage in curriculum.stages[curriculum.first_stage :]:
        params = compute_param_shapes(stage.thinker, architecture)
        trained = select_trained_params(stage.thinker, architecture, params)
        shapes |= traverse_util.flatten_dict(trained)
    return sum(x.size for x in shapes.values())


def estimate_training_flops(directory: RunDirectory) -> float | None:
    """Returns the FLOPs of the run's updates, from rows that are evenly spaced over them.

    Returns None if a stage has its own update rule, as in RL, or if metrics.jsonl has no update.
    """
    config, tokenizer = directory.read_config(), directory.read_tokenizer()
    curriculum, settings = config.curriculum, config.settings
    stages = [record["stage"] for record in read_metrics(directory.metrics) if "loss" in record]
    if not stages or any(stage.update for stage in curriculum.stages):
        return None
    examples, rng = directory.read_split("train"), np.random.default_rng(0)
    indices = rng.permutation(np.arange(SAMPLED_ROW_COUNT) * len(examples) // SAMPLED_ROW_COUNT)
    sampled_examples = [examples[index] for index in indices.tolist()]
    first_updates, flops = {stage: stages.index(stage) for stage in set(stages)}, []
    for index, example in enumerate(encode_examples(tokenizer, sampled_examples)):
        update = index * len(stages) // SAMPLED_ROW_COUNT
        stage_index, step_count = min(stages[update], curriculum.last_stage), len(example.steps)
        stage = curriculum.stages[stage_index]
        level = curriculum.sample_levels(stage_index, np.array([step_count]), rng).item()
        elapsed = Elapsed(update - first_updates[stages[update]], config.epoch_updates)
        layout = stage.vary(stage.layout(level, step_count), elapsed, stage.draw(1, rng).item())
        row = layout.build_row(tokenizer, example)
        position_count = count_distinct_prefixes(layout.sequences(row))
        logit_count = position_count - (row.length - len(row.target))
        position_count += _count_repeated_positions(stage.thinker, row)
        flops.append(count_forward_flops(config.architecture, position_count, logit_count))
    epoch_rows = settings.count_passes(len(examples)) * len(examples)
    # A backward pass costs two forward passes, or one if LoRA freezes the weights.
    pass_count = 2 if config.architecture.lora_rank else 3
    return pass_count * statistics.fmean(flops) * epoch_rows * len(stages) / config.epoch_updates


def count_distinct_prefixes(sequences: Sequence[Sequence[int]]) -> int:
    """Returns the number of positions in `sequences`, if a shared prefix is computed only once."""
    return sum(
        len(current) - sum(itertools.takewhile(bool, map(operator.eq, previous, current)))
        for previous, current in itertools.pairwise([[], *sorted(map(list, sequences))])
    )


def _count_repeated_positions(thinker: Thinker, row: Row) -> int:
    """Returns the number of positions that `thinker` runs besides one pass over `row`."""
    match unwrap_thinker(thinker):
        case LoopedThinker(block_size=block_size):
            return math.ceil(row.thoughts / block_size) * (row.thoughts + 1)
        case PauseThinker(iterations=iteration_count):
            return iteration_count * row.thoughts
    return (thinker.backbone_count - 1) * len(row.prompt)

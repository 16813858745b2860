"""The benchmark's workload for GRPO, and its timing in JAX. torch_rl.py has the baseline."""

import dataclasses
import zlib
from typing import Any

import jax

from coconut_jax.data.example import Example
from coconut_jax.inference.scoring import DEFAULT_SCORER
from coconut_jax.methods.settings import Settings, SourceRun
from coconut_jax.model.weights.backbone import Backbone
from coconut_jax.rl.rewards import register_reward
from coconut_jax.run.initialization import create_untrained_params
from coconut_jax.runtime import devices
from coconut_jax.tokens.tokenizer import Tokenizer
from coconut_jax.tools.bench.timer import BeforeCall, time_calls
from coconut_jax.tools.bench.workloads import Workload, make_gsm8k_workload
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.presets import resolve_settings
from coconut_jax.training.stage_compiler import StageCompiler
from coconut_jax.training.update_rule import Task

CPU_SIZES = {"batch_size": 2, "group_size": 8}
ACCELERATOR_SIZES = {"batch_size": 16, "group_size": 32}


def make_workload(
    settings: Settings, tokenizer: Tokenizer, batch_count: int, **flags: Any
) -> Workload:
    """Returns the paper's recipe on the Coconut model and the questions of `make_gsm8k_workload`.

    The reward is a checksum of the reply, so every group is mixed. `flags` change the recipe.
    """
    register_reward("checksum")(lambda example, text: zlib.crc32(text.encode()) / 2**32)
    flags = (CPU_SIZES if devices.get_machine().platform == "cpu" else ACCELERATOR_SIZES) | flags
    flags |= {"dtype": settings.dtype, "reward": "checksum", "max_new_tokens": 4, "epochs": 1}
    loader, stage = make_gsm8k_workload(settings, tokenizer, batch_count * flags["batch_size"])
    source = SourceRun(loader.curriculum.settings, stage, longest_proof=0, longest_reasoning=0)
    settings = resolve_settings("paper", method="grpo", **flags)
    settings = dataclasses.replace(settings, source_run=source)
    return Workload(EpochLoader.create(loader.corpus, settings), 0)


def time_iterations(
    backbone: Backbone, workload: Workload, warmup: int, repeats: int, before_call: BeforeCall
) -> dict[str, float]:
    """Times whole iterations: sampling, rewards and updates. The warm-up has the SVD."""
    loader, curriculum = workload.loader, workload.loader.curriculum
    settings, examples = curriculum.settings, [Example("", (), "")] * len(loader.corpus)
    task = Task(examples, DEFAULT_SCORER, settings.max_new_tokens)
    step, shape = StageCompiler(loader, backbone.architecture, task=task).compile_stage(0)
    params = create_untrained_params(backbone, curriculum.stages[0].thinker, settings.seed)
    state = step.initialize_state(params)
    inputs = list(step.iterate_inputs(loader, shape, epoch=0, stage=0, skip=0))

    def run_iteration(index: int) -> None:
        nonlocal state
        state, _ = step(state, inputs[index], index, settings.learning_rate)
        jax.block_until_ready(state)

    timing = time_calls(run_iteration, range(warmup + repeats), warmup, before_call)
    rollout_count = loader.batch_size * settings.options["group_size"]
    rate = 1000 * rollout_count / timing["ms"]
    return timing | {"rollouts": rollout_count, "rollouts_per_second": rate}

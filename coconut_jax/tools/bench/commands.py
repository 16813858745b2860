"""Times the CLI commands and the Python API end to end, on small and on large inputs."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etils import epath

from coconut_jax.data.readers.files import write_examples
from coconut_jax.data.tasks import prosqa
from coconut_jax.model.transformer import Params
from coconut_jax.run.checkpoints import CheckpointWriter, Progress
from coconut_jax.run.model import load
from coconut_jax.runtime import sharding
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.tokens.layout import ANSWER_MARK
from coconut_jax.training.train_step import TrainState

LARGE_EXAMPLE_COUNT, LARGE_QUESTION_COUNT, PROBE_QUESTION_COUNT = 400_000, 10_000, 1000
WORDS = (
    "the a of and each how many much does she he has buys sells gives more than twice week day "
    "hours minutes apples pencils dollars students garden total if for in per cost left after"
)


def write_large_file(path: Path, count: int) -> None:
    """Writes `count` random examples with the lengths of GSM8k-Aug to `path`, as JSON Lines."""
    rng, words = random.Random(0), [*WORDS.split() * 30, *map(str, range(200))]
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            question = " ".join(rng.choices(words, k=rng.randint(20, 80)))
            step_count = rng.choice([1, 2, 2, 3, 3, 5])
            operand_pairs = [divmod(rng.randrange(10_000), 100) for _ in range(step_count)]
            steps = [f"<<{a}*{b}={a * b}>>" for a, b in operand_pairs]
            record = {"question": f"{question}?", "steps": steps, "answer": operand_pairs[0][0]}
            print(json.dumps(record), file=file)


def time_commands(params: Params) -> dict[str, float]:
    """Returns the duration in seconds of one call of each command, by description.

    The commands run sequentially with the `tiny` preset, starting from empty caches. The
    last entry is the time to checkpoint `params`, the weights of GPT-2, with two optimizer moments.
    """
    seconds: dict[str, float] = {}
    examples = prosqa.generate(prosqa.sample_tiny, {"test": LARGE_QUESTION_COUNT})["test"]
    questions = [example.question for example in examples]

    def time_call(name: str, function: Callable[..., object], *arguments: object) -> None:
        log_message(f"Timing {name}.")
        start_time = time.perf_counter()
        function(*arguments)
        seconds[name] = time.perf_counter() - start_time

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(directory / "compiled"),
            "XDG_CACHE_HOME": str(directory / "cache"),
        }

        def time_command(name: str, *arguments: str) -> None:
            command_line = [sys.executable, "-m", "coconut_jax", *arguments]
            time_call(name, _run_command, command_line, directory, environment)

        write_large_file(directory / "large.jsonl", LARGE_EXAMPLE_COUNT)
        one_update_flags = "--preset=tiny", "--max_steps=1", "--chain_thoughts=3"
        table_flags = "--methods=coconut_no_curriculum", "--workdir=.", *one_update_flags
        run_name = "prosqa-coconut_no_curriculum-tiny-seed0"
        run_flag, question_flag = f"--workdir={run_name}", f"--question={questions[0]}"
        time_command("--help", "train", "--help")
        time_command("table, to one update", "table", *table_flags)
        time_command("table, again", "table", *table_flags)
        time_command("generate", "generate", run_flag, question_flag)
        time_command("generate, again", "generate", run_flag, question_flag)
        time_command("eval, 500 questions", "eval", run_flag)
        write_examples(directory / "many.jsonl", examples)
        time_command(f"eval, {LARGE_QUESTION_COUNT:,}", "eval", run_flag, "--dataset=many.jsonl")
        time_command("analyze, 100 questions", "analyze", run_flag, "--eval_examples=100")
        for attempt in ("first", "again"):
            start_time, workdir = time.time(), directory / attempt
            large_file_flags = "--dataset=large.jsonl", f"--workdir={workdir}", "--eval_examples=4"
            name = f"train, to one update on {LARGE_EXAMPLE_COUNT:,} examples, {attempt}"
            time_command(name, "train", *large_file_flags, *one_update_flags[:2])
            # The update writes the last line of metrics.jsonl. The time of that write excludes the
            # checkpoint and the evaluation that follow.
            seconds[name] = (workdir / "metrics.jsonl").stat().st_mtime - start_time

        model = load(directory / run_name)

        def time_method(name: str, inputs: Any, *arguments: object) -> None:
            method = getattr(model, name)
            method(inputs, *arguments)
            time_call(f"{name}, {len(inputs):,} question(s), compiled", method, inputs, *arguments)

        time_method("ask", questions)
        for count in (1, PROBE_QUESTION_COUNT):
            # The untrained model's own replies are not words, and so have hundreds of tokens.
            replies = [ANSWER_MARK + example.answer for example in examples[:count]]
            time_method("ask", questions[:count])
            time_method("trace_activations", questions[:count])
            time_method("compute_log_probs", questions[:count], replies)
            time_method("compute_thought_gradients", questions[:count], replies)
            time_method("compute_logits", model.thoughts(questions[:count]))

        params = sharding.shard_params(params)
        state = TrainState(params, (params, params))
        time_call("saving GPT-2 with its optimizer", _save_state, directory / "checkpoints", state)
    return seconds


def _save_state(directory: Path, state: TrainState) -> None:
    writer = CheckpointWriter(epath.Path(directory))
    writer.save(state, Progress())
    writer.close()


def _run_command(command_line: list[str], directory: Path, environment: dict[str, str]) -> None:
    result = subprocess.run(
        command_line, cwd=directory, env=environment, capture_output=True, text=True
    )
    if result.returncode:
        raise CoconutError(f"{command_line[3]} failed: {result.stderr.strip()[-300:]}")

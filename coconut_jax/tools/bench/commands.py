"""Times the CLI commands and the Python API end to end, on small and on large inputs."""

import functools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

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
            operand_pairs = [
                divmod(rng.randrange(10_000), 100) for _ in range(rng.choice([1, 2, 2, 3, 3, 5]))
            ]
            steps = [f"<<{a}*{b}={a * b}>>" for a, b in operand_pairs]
            print(
                json.dumps(
                    {"question": f"{question}?", "steps": steps, "answer": operand_pairs[0][0]}
                ),
                file=file,
            )


def time_commands() -> dict[str, float]:
    """Returns the duration in seconds of one call of each command, by description.

    The commands run sequentially with the `tiny` preset, starting from empty caches.
    """
    seconds: dict[str, float] = {}
    examples = prosqa.generate(prosqa.sample_tiny, {"test": LARGE_QUESTION_COUNT})["test"]
    questions = [example.question for example in examples]

    def time_call(name: str, function: Callable[[], object]) -> None:
        log_message(f"Timing {name}.")
        start_time = time.perf_counter()
        function()
        seconds[name] = time.perf_counter() - start_time

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(directory / "compiled"),
            "XDG_CACHE_HOME": str(directory / "cache"),
        }

        def time_command(name: str, *arguments: str) -> None:
            command_line = [sys.executable, "-m", "coconut_jax", *arguments]
            time_call(name, lambda: _run_command(command_line, directory, environment))

        write_large_file(directory / "large.jsonl", LARGE_EXAMPLE_COUNT)
        one_update_flags = "--preset=tiny", "--max_steps=1", "--chain_thoughts=3"
        table_flags = "--methods=coconut_no_curriculum", "--workdir=.", *one_update_flags
        run_name = "prosqa-coconut_no_curriculum-tiny-seed0"
        generate_flags = f"--workdir={run_name}", f"--question={questions[0]}"
        time_command("--help", "train", "--help")
        time_command("table, to one update", "table", *table_flags)
        time_command("table, again", "table", *table_flags)
        time_command("generate", "generate", *generate_flags)
        time_command("generate, again", "generate", *generate_flags)
        time_command("eval, 500 questions", "eval", f"--workdir={run_name}")
        write_examples(directory / "many.jsonl", examples)
        time_command(
            f"eval, {LARGE_QUESTION_COUNT:,}",
            "eval",
            f"--workdir={run_name}",
            "--dataset=many.jsonl",
        )
        time_command(
            "analyze, 100 questions", "analyze", f"--workdir={run_name}", "--eval_examples=100"
        )
        for attempt in ("first", "again"):
            start_time, workdir = time.time(), directory / attempt
            large_file_flags = "--dataset=large.jsonl", f"--workdir={workdir}", "--eval_examples=4"
            name = f"train, to one update on {LARGE_EXAMPLE_COUNT:,} examples, {attempt}"
            time_command(name, "train", *large_file_flags, *one_update_flags[:2])
            # The update writes the last line of metrics.jsonl. The time of that write excludes the
            # checkpoint and the evaluation that follow.
            seconds[name] = (workdir / "metrics.jsonl").stat().st_mtime - start_time

        model = load(directory / run_name)
        model.ask(questions)
        time_call(f"ask, {len(questions):,} question(s), compiled", lambda: model.ask(questions))
        for question_batch in (questions[:1], questions[:PROBE_QUESTION_COUNT]):
            # The untrained model's own replies are not words, and so have hundreds of tokens.
            replies = [ANSWER_MARK + example.answer for example in examples[: len(question_batch)]]
            calls: dict[str, Callable[[], object]] = {
                name: functools.partial(getattr(model, name), question_batch, *arguments)
                for name, arguments in (
                    ("ask", ()),
                    ("trace_activations", ()),
                    ("compute_log_probs", (replies,)),
                    ("compute_thought_gradients", (replies,)),
                )
            }
            calls["compute_logits"] = functools.partial(
                model.compute_logits, model.thoughts(question_batch)
            )
            for name, call in calls.items():
                call()
                time_call(f"{name}, {len(question_batch):,} question(s), compiled", call)
    return seconds


def time_saving(params: Params) -> float:
    """Returns the seconds needed to write `params` and two optimizer moments to a checkpoint."""
    sharded_params = sharding.shard_params(params)
    with tempfile.TemporaryDirectory() as temporary_directory:
        start_time, writer = time.perf_counter(), CheckpointWriter(epath.Path(temporary_directory))
        writer.save(TrainState(sharded_params, (sharded_params, sharded_params)), Progress())
        writer.close()
        return time.perf_counter() - start_time


def _run_command(command_line: list[str], directory: Path, environment: dict[str, str]) -> None:
    result = subprocess.run(
        command_line, cwd=directory, env=environment, capture_output=True, text=True
    )
    if result.returncode:
        raise CoconutError(f"{command_line[3]} failed: {result.stderr.strip()[-300:]}")

"""Prints the CPU time of training and decoding at 4 and at 32 loops, as lines of JSON.

Usage: python experiments/time_loops.py RUN, where RUN is the looped run of docs/loops.md.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import coconut_jax

LOOP_COUNTS, UPDATE_COUNT = (4, 32), 8


def time_training(records: list[dict], loops: int) -> dict:
    times = [time.process_time()]

    def record_time(event: coconut_jax.Event) -> None:
        if event.kind in ("start", "update"):
            times.append(time.process_time())

    splits = {"train": records[20:], "validation": records[:10], "test": records[10:20]}
    flags = {"method": "no_cot", "layers": 1, "loops": loops, "min_loops": loops, "rotary": False}
    with tempfile.TemporaryDirectory() as directory:
        coconut_jax.train(
            splits, workdir=directory, max_steps=UPDATE_COUNT, callback=record_time, **flags
        )
    _, first, *later = np.diff(times)
    return {"first_update_s": first, "update_s": np.median(later)}


def time_decoding(model: coconut_jax.Model, records: list[dict], **options: float) -> dict:
    questions, times = [record["question"] for record in records], [time.process_time()]
    for _ in range(2):
        replies = model.ask(questions, **options)
        times.append(time.process_time())
    first, second = np.diff(times)
    is_correct = [x.answer == y["answer"] for x, y in zip(replies, records, strict=True)]
    return {
        "compile_s": first - second,
        "decode_s": second,
        "mean_loops": np.mean([reply.mean_loops for reply in replies]),
        "accuracy": np.mean(is_correct),
    }


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    model = coconut_jax.load(sys.argv[1])
    records = json.loads(Path(sys.argv[1], "data/validation.json").read_bytes())
    cases = [{"loops": count} for count in LOOP_COUNTS]
    cases += [{"loops": LOOP_COUNTS[-1], "exit_threshold": x} for x in (0.03, 0.1, 0.3)]
    for options in cases:
        print(json.dumps(options | time_decoding(model, records, **options)), flush=True)
    for count in LOOP_COUNTS:
        print(json.dumps({"loops": count} | time_training(records, count)), flush=True)


if __name__ == "__main__":
    main()

"""Measures the figures of docs/results.md, and records each experiment in a JSON file.

An experiment that has a record is skipped, and a training run resumes. So the same command can be
repeated until all are done.
"""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import own_tasks
from absl import app, flags

from coconut_jax.model.architecture import Architecture
from coconut_jax.model.weights.backbone import load_backbone
from coconut_jax.model.weights.configs import make_config
from coconut_jax.runtime.environment import GPU_MEMORY_FRACTION
from coconut_jax.tools.bench.commands import write_large_file

SUITE = flags.DEFINE_enum(
    "suite",
    None,
    ["search", "cpu", "grpo", "gpu", "estimate"],
    "The group of experiments.",
    required=True,
)
ONLY = flags.DEFINE_list("only", [], "The experiments to run. By default, all.")
ONE = flags.DEFINE_boolean("one", False, "Stop after one command.")
OUTPUT = flags.DEFINE_string("output", "runs/reproduce", "The directory for runs and records.")
DATASET = flags.DEFINE_string(
    "dataset", "prosqa", "Generated ProsQA, or a directory exported from it."
)
AUTHORS = flags.DEFINE_string(
    "authors", "prosqa_official", "The authors' data, or their test file."
)
TRAIN_FLAGS = flags.DEFINE_string("train_flags", "", "More flags for train, such as --model.")
BENCH_FLAGS = flags.DEFINE_string("bench_flags", "", "More flags for bench.")

# Local paths and single examples are not recorded.
OMITTED_FIELDS = {"workdir", "predictions", "files", "report", "figures"}
OMITTED_FIELDS |= {"example", "samples", "trees", "drawing"}
ANALYZED_METHODS = "coconut,coconut_pause_as_thought,cot"
ARITHMETIC_METHODS_FLAG = "--methods=no_cot,cot,coconut,codi,pccot,sim_cot,lotus,colar,grpo"
SMALL_GPU_MIB = GPU_MEMORY_FRACTION * 15 * 1024  # What JAX allocates on a 16 GB T4.
EQUAL_BUDGET = "--epochs=6 --closing_epochs=none --validations_per_epoch=1"
SHORT_SCHEDULE = "--epochs=15 --warmup=30 --cooldown=0.4 --clip_norm=1"
FAST_CANDIDATES = {
    "staged": f"{SHORT_SCHEDULE} --epochs_per_stage=1 --reset_optimizer=stage --learning_rate=3e-4",
    "no-resets": "--epochs=18 --epochs_per_stage=2 --reset_optimizer=never --learning_rate=2e-4 "
    "--warmup=20 --cooldown=0.3",
}


class Experiment(NamedTuple):
    command: str
    flags: str
    runs: tuple[str, ...] = ()  # The experiments whose run directories it reads.
    examples: int = 0  # If not 0, it trains on a generated file with this many examples.
    dataset: str = ""  # Replaces --dataset or --authors. It may be one of `own_tasks.TASKS`.


def list_search_experiments() -> dict[str, Experiment]:
    """Returns three seeds of `small` on full-size graphs, their control, and their analysis."""
    runs = {f"seed{seed}": f"--seed={seed}" for seed in range(3)}
    runs["pauses"] = "--method=coconut_pause_as_thought"
    experiments = {}
    for name, run_flags in runs.items():
        experiments[name] = Experiment(
            "train", f"--preset=small {run_flags}", dataset="prosqa_mixed"
        )
        experiments[f"{name}-authors"] = Experiment("eval", "", (name,))
        experiments[f"{name}-balanced"] = Experiment("eval", "", (name,), dataset="prosqa_balanced")
    return experiments | {
        "analysis": Experiment("analyze", "", ("seed0", "pauses"), dataset=AUTHORS.value)
    }


def list_cpu_experiments() -> dict[str, Experiment]:
    """Returns `tiny` on each task and under several methods, and the benchmark."""
    tasks = {
        f"tiny-{task}": Experiment("train", "--preset=tiny", dataset=task)
        for task in ("prontoqa_balanced", *own_tasks.TASKS)
    }
    tasks |= {
        f"tiny-prosqa-seed{seed}": Experiment("train", f"--preset=tiny --seed={seed}")
        for seed in (11, 12, 13)
    }
    methods = {
        f"tiny-{method}": Experiment("train", f"--preset=tiny --method={method}")
        for method in ("cot", "codi", "pccot", "sim_cot")
    }
    return (
        tasks
        | methods
        | {
            "tiny-all-stages": Experiment("train", "--preset=tiny --all_stages"),
            "arithmetic": Experiment(
                "table",
                f"--preset=tiny --datasets=arithmetic {ARITHMETIC_METHODS_FLAG} {EQUAL_BUDGET}",
            ),
            "file-4m": Experiment(
                "train", "--preset=tiny --max_steps=1 --eval_examples=4", examples=4_000_000
            ),
            "bench": Experiment("bench", "--parts=prosqa_first,prosqa_last,gsm8k_last,decode"),
            "bench-last": Experiment("bench", "--parts=prosqa_last --profile"),
            "bench-small": Experiment("bench", "--parts=tiny,small"),
            "bench-grpo": Experiment("bench", "--parts=grpo"),
            "bench-generate": Experiment("bench", "--parts=generate"),
            "bench-commands": Experiment("bench", "--parts=commands"),
        }
    )


def list_grpo_experiments() -> dict[str, Experiment]:
    """Returns a Coconut run that is stopped halfway, three seeds of GRPO, controls, and CoLaR."""
    supervised = "--preset=tiny --method=coconut_no_curriculum"
    grpo = "--method=grpo --max_steps=200"
    runs = {
        "start": (f"{supervised} --epochs=20 --max_steps=1875", "curriculum"),
        **{f"seed{seed}": (f"{grpo} --seed={seed}", "start") for seed in range(3)},
        "text": (f"{grpo} --exploration=text", "start"),
        "shuffled": (f"{grpo} --shuffle_rewards", "start"),
        "supervised": (f"{supervised} --epochs=3 --closing_epochs=none", "start"),
    }
    create_experiment = functools.partial(Experiment, dataset="arithmetic_easy")
    experiments = {"curriculum": create_experiment("train", f"--preset=tiny {EQUAL_BUDGET}")}
    for name, (run_flags, earlier_run) in runs.items():
        experiments[name] = create_experiment("train", run_flags, (earlier_run,))
        experiments[f"{name}-test"] = create_experiment("eval", "", (name,))
    colar = f"--preset=tiny --method=colar --thought_loss=nll {EQUAL_BUDGET} --max_steps=1250"
    create_experiment = functools.partial(Experiment, dataset="arithmetic")
    return experiments | {
        "colar": create_experiment("train", colar),
        "colar-test": create_experiment("eval", "", ("colar",)),
        "colar-grpo": create_experiment("train", grpo, ("colar",)),
        "colar-grpo-test": create_experiment("eval", "", ("colar-grpo",)),
    }


def list_gpu_experiments() -> dict[str, Experiment]:
    """Returns the experiments with GPT-2 on a GPU, in order of importance."""
    paper = "--preset=paper --max_minutes=7"
    parts = ("precision", "prosqa_last", "gsm8k_last", "decode", "prosqa_first")
    balanced = (
        f"--preset=paper --datasets=prosqa_balanced --methods={ANALYZED_METHODS} --stage_mixing=0.3"
    )
    compared = (
        f"table-balanced/prosqa_balanced-{m}-paper-seed0" for m in ANALYZED_METHODS.split(",")
    )
    return {
        "paper-20-updates": Experiment("train", "--preset=paper --max_steps=20"),
        **{f"bench-{part}": Experiment("bench", f"--parts={part}") for part in parts},
        "paper": Experiment("train", paper),
        "paper-authors": Experiment("eval", "", ("paper",)),
        "bench-thoughts": Experiment("bench", "--parts=thoughts"),
        "small-gpu": Experiment("train", "--preset=paper --dtype=float32 --max_steps=20"),
        **{f"fast-{k}": Experiment("train", f"{paper} {v}") for k, v in FAST_CANDIDATES.items()},
        "table-balanced": Experiment("table", balanced),
        "analysis": Experiment("analyze", "", tuple(compared)),
        "table-prosqa": Experiment("table", "--preset=paper --datasets=prosqa"),
        "table-prontoqa": Experiment("table", "--preset=paper --datasets=prontoqa"),
    }


def list_estimate_experiments() -> dict[str, Experiment]:
    """Returns the estimates for the main job, the GSM8k recipes, and LoRA on a small GPU."""
    machines = "h100", "h100x8", "a100", "l4", "t4"
    experiments = {
        f"{device}-stage{stage}": Experiment("estimate", f"--device={device} --stage={stage}")
        for device, stage in (("h100", 0), *((device, 6) for device in machines))
    }
    h200_flags = {"stage0": "--stage=0", "stage6": "", "branches": "--all_stages --optimizer=muon"}
    for name, run_flags in h200_flags.items():
        experiments[f"h200-{name}"] = Experiment("estimate", f"--device=h200 {run_flags}")
    experiments["h200-gsm8k"] = Experiment("estimate", "--device=h200", dataset="gsm8k")
    on_gsm8k = {method: f"--method={method}" for method in ("coconut", "codi", "pccot", "sim_cot")}
    on_gsm8k |= {
        f"pccot-{n}": f"--method=pccot --chain_thoughts={n} --lora_rank=0" for n in (6, 60)
    }
    on_gsm8k["coconut-60"] = "--method=coconut --chain_thoughts=60"
    for name, method_flags in on_gsm8k.items():
        experiments[f"gsm8k-{name}"] = Experiment(
            "estimate", f"--device=h100 {method_flags}", dataset="gsm8k"
        )
    return experiments | {
        "llama-lora": Experiment("estimate", "--device=l4 --method=codi", dataset="gsm8k")
    }


def write_llama_config(directory: Path) -> str:
    """Writes Llama-3.2-1B's config with GPT-2's tokenizer, and returns its --model flag."""
    sizes = {"width": 2048, "layers": 16, "heads": 32, "key_heads": 8, "mlp_width": 8192}
    architecture = Architecture(128_256, 131_072, **sizes, family="llama", activation="silu")
    make_config(architecture).save_pretrained(directory)
    load_backbone("openai-community/gpt2", weights=False).tokenizer.save(directory)
    return f"--model={directory}"


SUITES = {
    "search": list_search_experiments,
    "cpu": list_cpu_experiments,
    "grpo": list_grpo_experiments,
    "gpu": list_gpu_experiments,
    "estimate": list_estimate_experiments,
}


def limit_gpu_memory() -> dict[str, str]:
    """Returns the environment that limits JAX to the memory of a 16 GB GPU."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = float(subprocess.check_output(query, text=True).split()[0])
    return {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{SMALL_GPU_MIB / mebibytes:.4f}"}


def list_path_flags(experiment: Experiment, directory: Path) -> list[str]:
    """Returns the flags that say where `experiment` reads and writes."""
    runs = ",".join(str(directory.parent / run) for run in experiment.runs)
    is_a_file = experiment.examples or experiment.dataset in own_tasks.TASKS
    dataset = directory.with_suffix(".jsonl") if is_a_file else experiment.dataset or DATASET.value
    other_data = [f"--dataset={experiment.dataset}"] if experiment.dataset else []
    return {
        "train": [
            f"--workdir={directory}",
            f"--dataset={dataset}",
            *([f"--init_from={runs}"] if runs else []),
            *shlex.split(TRAIN_FLAGS.value),
        ],
        "table": [f"--workdir={directory}", *shlex.split(TRAIN_FLAGS.value)],
        "eval": [f"--workdir={runs}", f"--dataset={experiment.dataset or AUTHORS.value}"],
        "analyze": [f"--workdir={runs}", f"--output={directory}", *other_data],
        "estimate": [f"--dataset={dataset}", *shlex.split(TRAIN_FLAGS.value)],
        "bench": shlex.split(BENCH_FLAGS.value),
    }[experiment.command]


def run_experiment(name: str, experiment: Experiment, directory: Path) -> dict[str, Any]:
    """Runs the command, and returns its result with its time and the process's peak memory."""
    if experiment.examples:
        write_large_file(directory.with_suffix(".jsonl"), experiment.examples)
    if experiment.dataset in own_tasks.TASKS:
        own_tasks.write(experiment.dataset, directory.with_suffix(".jsonl"))
    arguments = [
        experiment.command,
        *experiment.flags.split(),
        *list_path_flags(experiment, directory),
        "--json",
    ]
    if name == "llama-lora":
        arguments.append(write_llama_config(directory))
    print(f"{name}: coconut-jax {shlex.join(arguments)}", flush=True)
    start_time = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "coconut_jax", *arguments],
        stdout=subprocess.PIPE,
        env=os.environ | (limit_gpu_memory() if name == "small-gpu" else {}),
    ) as process:
        assert process.stdout
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed. Repeat this command to try it again.")

    def select_fields(fields: dict[str, Any]) -> dict[str, Any]:
        kept = {name: fields[name] for name in fields if name not in OMITTED_FIELDS}
        return kept | ({"dataset": Path(kept["dataset"]).name} if "dataset" in kept else {})

    return {
        "command": shlex.join(["coconut-jax", experiment.command, *experiment.flags.split()]),
        "wall_seconds": round(time.monotonic() - start_time, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_host_gib": round(usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20), 2),
        **json.loads(stdout, object_hook=select_fields),
    }


def create_training_record(name: str, result: dict[str, Any], workdir: Path) -> dict[str, Any]:
    config = json.loads((workdir / "config.json").read_text())
    metrics = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    fields = ("step", "stage", "validation_accuracy")
    if earlier_run := config["settings"]["init_from"]:
        config["settings"]["init_from"] = Path(earlier_run).name
    curve = [{field: line[field] for field in fields} for line in metrics if fields[-1] in line]
    # Candidates are chosen on validation, so their test scores are not recorded.
    omitted = ("accuracy", "interval") if name.startswith("fast") else ()
    kept = {key: value for key, value in result.items() if key not in omitted}
    return kept | {key: config[key] for key in ("settings", "versions")} | {"validation": curve}


def is_stopped_early(experiment: Experiment, experiments: dict[str, Experiment]) -> bool:
    """Returns whether `experiment`, or the run that it scores, is not meant to be finished."""
    scored = [experiments[run] for run in experiment.runs if experiment.command == "eval"]
    return any("--max_steps" in other.flags for other in (experiment, *scored))


def main(argv: Sequence[str]) -> None:
    experiments = SUITES[SUITE.value]()
    if unknown := {*ONLY.value, *argv[1:]} - experiments.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. The experiments are: {', '.join(experiments)}.")
    output = Path(OUTPUT.value, SUITE.value)
    output.mkdir(parents=True, exist_ok=True)
    for name in ONLY.value or experiments:
        experiment, directory, record = experiments[name], output / name, output / f"{name}.json"
        while not record.exists():
            result = run_experiment(name, experiment, directory)
            if experiment.command == "train":
                result = create_training_record(name, result, directory)
            for file in (*directory.glob("curves.png"), *directory.glob("table.*")):
                shutil.copy(file, record.with_suffix(file.suffix))
            for file in directory.glob("latency.png"):
                shutil.copy(file, output / f"{name}-{file.name}")
            if result.get("complete", True) or is_stopped_early(experiment, experiments):
                record.write_text(json.dumps(result, indent=1) + "\n")
            elif experiment.runs and experiment.command != "train":
                sys.exit(f"{name} needs {experiment.runs[0]} to be finished first.")
            if ONE.value:
                return
    print(f"All done. The records are in {output}.")


if __name__ == "__main__":
    app.run(main)

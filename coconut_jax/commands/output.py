"""Formats each command's result for the terminal."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from coconut_jax.tools.bench.parts import RL_PART

if TYPE_CHECKING:
    from coconut_jax.inference.voting import Vote, Votes
    from coconut_jax.run.results import Results, Score
    from coconut_jax.tools.analysis.analyze import Analysis
    from coconut_jax.tools.comparison.table import Comparison
    from coconut_jax.tools.describe import Description
    from coconut_jax.tools.estimation.estimate import Estimate
    from coconut_jax.tools.evaluate import EvaluationResult
    from coconut_jax.tools.exchange.exporting import ExportResult
    from coconut_jax.tools.exchange.importing import ImportResult
    from coconut_jax.tools.generate import GenerationResult
    from coconut_jax.tools.inspect import Inspection
    from coconut_jax.tools.prompting.prompt import PromptResults
    from coconut_jax.tools.share import ShareResult


def format_training(result: Results) -> str:
    example = result["example"]
    verdict = "A solved example" if example["correct"] else "No example was solved. The first"
    lines = [
        f"{verdict}:",
        example["question"],
        _format_reply(example),
        "",
        _format_score(result),
        f"{result['steps']:,} updates in {result['stages']} stage(s) took "
        f"{result['seconds']:.0f} s on {result['device']}, with "
        f"{result['train_step_compilations']} compilation(s) of the train step.",
        f"Curves: {result['workdir']}/curves.png",
    ]
    if not result["complete"]:
        lines.append(
            "The run is not complete. To resume, raise or drop --max_steps and --max_minutes."
        )
    return "\n".join(lines)


def format_evaluation(result: EvaluationResult) -> str:
    lines = [_format_score(result), f"Predictions: {result['predictions'] or 'not saved'}"]
    return "\n".join([*lines, f"Plot: {result['figure']}"] if "figure" in result else lines)


def format_generation(result: GenerationResult) -> str:
    counts = collections.Counter(result["samples"]).most_common()
    votes = (
        [f"Votes: {', '.join(f'{count} for {answer!r}' for answer, count in counts)}"]
        if counts
        else []
    )
    return "\n".join([_format_reply(result), *votes, *_format_notes(result["notes"])])


def format_inspection(result: Inspection) -> str:
    return (
        f"{result['texts'][0]}\n\n"
        f"That is the first of {len(result['texts'])} example(s), with "
        f"{sum(result['scored_tokens'])} scored tokens in all.\n"
        f"Loss {result['loss']:.6f}, gradient norm {result['grad_norm']:.5f} "
        f"(preset {result['preset']}, {result['dtype']})."
    )


def format_description(result: Description) -> str:
    lines = [
        f"{_format_dataset_name(result)}, preset {result['preset']}: "
        f"{result['examples']:,} examples"
    ]
    for name, size in result["statistics"].items():
        label = name.replace("_", " ")
        lines.append(f"  {label:20} mean {size['mean']:.1f}, from {size['min']} to {size['max']}")
    shares = ", ".join(f"{n}: {share:.0%}" for n, share in result["step_shares"].items())
    lines.append(f"  {'share by steps':20} {shares}")
    answers = ", ".join(f"{a[:30]!r}: {s:.1%}" for a, s in result["commonest_answers"].items())
    lines += [
        f"  {'commonest answers':20} {answers}",
        f"  {'repeated questions':20} {result['duplicates']:,}, of which "
        f"{result['conflicting_duplicates']:,} with another answer",
    ]
    for name, sizes in ("splits", result["splits"]), ("overlap", result["overlap"]):
        counts = ", ".join(f"{k.replace('_in_', ' in ')}: {n:,}" for k, n in sizes.items())
        lines += [f"  {name:20} {counts}"] if counts else []
    if proofs := result.get("proofs"):
        lines += [f"  {'valid proofs':20} {proofs['valid']:,}", *proofs["first_faults"]]
    if audit := result["shortcuts"]:
        lines.append(f"On {audit['examples']:,} examples, each rule that {audit['kind']}:")
        lines += [f"  {k.replace('_', ' '):20} {score:.1%}" for k, score in audit["rules"].items()]
    for sample in result["samples"]:
        lines += ["", sample["question"], *sample["steps"], f"### {sample['answer']}"]
    return "\n".join(lines)


def format_comparison(result: Comparison) -> str:
    from coconut_jax.tools.comparison.outputs import format_markdown  # noqa: PLC0415

    table = format_markdown(result["rows"], result["failures"], result["preset"])
    return f"{table}\nFiles: {', '.join(result['files'])}"


def format_analysis(result: Analysis) -> str:
    paragraphs = [
        "\n".join([f"{run['label']}:", *run["verdict"], *_format_notes(run["warnings"])])
        for run in result["runs"]
    ]
    return "\n\n".join([*paragraphs, f"Report: {result['report']}"])


def format_prompting(result: PromptResults) -> str:
    lines = [
        f"{result['method']} with {result['model']}, on {_format_dataset_name(result)}",
        f"{_format_accuracy(result)}, with {result['new_tokens']:.1f} new tokens in "
        f"{result['calls']:.1f} call(s) each, {result['answer_calls']:.1f} of them answer calls.",
        f"Calls and predictions: {result['workdir']}",
    ]
    return "\n".join(lines + _format_notes(result["notes"]))


def format_import(result: ImportResult) -> str:
    return f"{result['workdir']} is now a run with {result['thoughts']} thought(s)."


def format_export(result: ExportResult) -> str:
    return f"Wrote {result['output']}. Its README.md shows how transformers loads it."


def format_share(result: ShareResult) -> str:
    return f"{result['output']} is a copy of {result['workdir']} without its examples."


def format_estimate(result: Estimate) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in result["mesh"].items())
    remat = ", with rematerialization" if result["remat"] else ""
    verdict = "It fits." if result["fits"] else "It does not fit."
    calibration = (
        "calibrated on this device" if result["calibrated"] else "not calibrated on this device"
    )
    return (
        f"{result['method']} on {result['dataset']}, preset {result['preset']}, stage "
        f"{result['stage']}, on {result['gpu_count']} x {result['device']} ({mesh}) in "
        f"{result['dtype']}{remat}\n"
        f"Memory, by the compiler: {result['peak_gib']:.1f} GiB of the "
        f"{result['available_gib']:.1f} GiB that JAX allocates on a GPU. {verdict}\n"
        f"Estimated time of an update: {result['step_ms']:,.0f} ms, for {result['batch_size']} "
        f"examples in {result['micro_batches']} micro-batch(es), {result['kernels']:,} kernels and "
        f"{result['gigabytes']:,.0f} GB of memory traffic.\n"
        f"Estimated time of the run: {result['run_minutes']:,.0f} minutes, for "
        f"{result['updates']:,} such updates, without compilation, validation and checkpoints.\n"
        f"These times come from a cost model of the compiled kernels, {calibration}."
    )


def format_benchmark(result: Mapping[str, Any]) -> str:
    def format_speedup(timing: Mapping[str, Any]) -> str:
        if not (baseline := timing["baseline"]):
            return _format_timing(timing)
        times = f"{_format_timing(timing)}, baseline {_format_timing(baseline)}"
        return f"{times}: {timing['speedup']:.2f}x"

    lines = [
        f"{result['model']} on {result['device']}, {result['dtype']}, batch {result['batch_size']}",
        f"Ceiling: {result['ceiling_tflops']:.3g} TFLOP/s. Times: median (range).",
    ]
    for name, timing in result["training"].items():
        lines += [
            f"train {name}: {format_speedup(timing)}",
            f"  {timing['ceiling_fraction']:.0%} of the ceiling, {timing['peak_gib']:.1f} GiB, "
            f"compiled in {timing['compile_seconds']:.0f} s. "
            f"The host makes a batch in {timing['host_ms']:.1f} ms.",
            *(
                f"  {group}: {totals['ms']:,.1f} ms in {totals['kernels']:,} kernels"
                for group, totals in timing.get("kernel_groups", {}).items()
            ),
        ]
    for name, timing in result["decoding"].items():
        rates = [f"{t['examples_per_second']:.2f}" for t in (timing, timing["baseline"]) if t]
        lines += [
            f"decode {name}, {timing['questions']} questions: {format_speedup(timing)}",
            f"  {' against '.join(rates)} examples per second",
        ]
    if timing := result[RL_PART]:
        lines += [
            f"{RL_PART}, {timing['rollouts']} rollouts: {format_speedup(timing)}",
            f"  {timing['rollouts_per_second']:.2f} rollouts per second, with their updates",
        ]
    lines += [f"{name}: {seconds:.3g} s" for name, seconds in result["commands"].items()]
    if (cosine := result["gradient_cosine"]) is not None:
        lines.append(f"Cosine between the bfloat16 and float32 gradients: {cosine:.4f}")
    return "\n".join(lines)


def _format_timing(timing: Mapping[str, Any]) -> str:
    return f"{timing['ms']:,.0f} ms ({timing['min_ms']:,.0f} to {timing['max_ms']:,.0f})"


def _format_score(result: Score) -> str:
    checkpoint = result["checkpoint"]
    description = "the last stage's best" if result["complete"] else "the latest"
    if "step" in result:
        description = "as requested"
    by_steps = [
        f"  proofs of {steps} step(s): {group['thoughts']:.2f} thought(s) used, accuracy "
        f"{group['accuracy']:.1%} on {group['examples']}"
        for steps, group in result.get("thoughts_by_steps", {}).items()
    ]
    lines = [
        f"{result['method']}, preset {result['preset']}, on {_format_dataset_name(result)}",
        f"{_format_accuracy(result)}, with {result['thoughts']:.3g} thought(s) and "
        f"{result['new_tokens']:.1f} new tokens each.",
        *by_steps,
        *([f"Loops per position: {result['mean_loops']:.3g}."] if "mean_loops" in result else []),
        *(_format_votes(result["sampling"]) if "sampling" in result else []),
        f"Guessing baseline {result['majority']:.1%}: the commonest answer, or a random option.",
        f"Checkpoint: {description}, from update {checkpoint['step']:,} "
        f"in stage {checkpoint['stage']}.",
    ]
    return "\n".join(lines + _format_notes(result["notes"]))


def _format_accuracy(result: Mapping[str, Any]) -> str:
    low, high = result["interval"]
    accuracy = f"{result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"
    return f"Accuracy {accuracy} on {result['examples']} examples"


def _format_votes(votes: Votes) -> list[str]:
    def format_line(name: str, vote: Vote) -> str:
        pass_rates = ", ".join(f"pass@{k} {rate:.1%}" for k, rate in vote["pass_at"].items())
        return f"  {name}: vote {vote['accuracy']:.1%}, {pass_rates}"

    return [
        f"That is a vote of {votes['samples']}, at temperature {votes['temperature']:g}. "
        "pass@k uses the correct answer to pick a sample, so it is not an accuracy.",
        format_line(f"sampler {votes['sampled']}", votes["vote"]),
        format_line("control, with only the answer sampled", votes["answer_only"]),
        f"  greedy decoding: {votes['greedy']['accuracy']:.1%}",
    ]


def _format_notes(texts: list[str]) -> list[str]:
    return [f"Note: {text}" for text in texts]


def _format_dataset_name(result: Mapping[str, Any]) -> str:
    name = result["title"] if result["generated"] else result["dataset"]
    return name if result["split"] == "all" else f"{name}, {result['split']} split"


def _format_reply(reply: Mapping[str, Any]) -> str:
    lines = []
    for number, top_tokens in enumerate(reply["thoughts"], 1):
        tokens = ", ".join(f"{entry['token']!r} {entry['probability']:.0%}" for entry in top_tokens)
        lines.append(f"  thought {number}: {tokens}")
    return "\n".join([*lines, reply["text"]])

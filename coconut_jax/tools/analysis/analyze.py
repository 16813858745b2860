"""Runs every analysis that applies to the runs, and writes the report."""

import contextlib
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

import numpy as np
from etils import epath

from coconut_jax.data.example import compute_fingerprint, require_split
from coconut_jax.data.memory import AnyDataset, Dataset, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.shortcuts import ShortcutAudit, find_shortcuts
from coconut_jax.data.sources import is_generated
from coconut_jax.inference.intervals import Accuracy, compute_accuracy
from coconut_jax.inference.reasoner import Prediction
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.logging.metrics import read_metrics
from coconut_jax.run.model import Model, load
from coconut_jax.run.questions import Questions, read_training_hashes, select_questions
from coconut_jax.run.results import ModelInfo, ScoreContext
from coconut_jax.run.trained_on import TrainingHashes
from coconut_jax.runtime import hosts, plotting, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.flags import Range, check_type
from coconut_jax.runtime.outputs import OutputDirectory
from coconut_jax.runtime.public import public_api
from coconut_jax.tools.analysis import counterfactuals, evidence, search, sweeps, verdict
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.attention import FactAttention, measure_fact_attention
from coconut_jax.tools.analysis.controls import InterventionEffect, ThoughtIntervention
from coconut_jax.tools.analysis.figures import FIGURES, draw_figures
from coconut_jax.tools.analysis.hops import BranchCurve, collect_branch_curves
from coconut_jax.tools.analysis.loop_sweep import LoopSweep, sweep_loops
from coconut_jax.tools.analysis.page import render_report
from coconut_jax.tools.analysis.patching import PatchingMap

REPORT_EXAMPLE_COUNT = 30  # The number of examples that a reader can select in the report.


class RunAnalysis(ModelInfo, Accuracy, ScoreContext):
    """The results of all analyses of one run. docs/analyses.md explains each.

    The entry of an analysis that does not apply to the run is None.
    """

    label: str
    dataset: str
    title: str
    generated: bool
    split: str
    fingerprint: str  # A hash of the evaluated examples.
    thoughts: int
    pauses: bool
    graphs: bool  # Whether every question describes a ProsQA-style graph.
    shortcuts: ShortcutAudit | None
    by_thoughts: list[sweeps.ThoughtCountResult]
    controls: dict[str, InterventionEffect] | None
    causal: dict[str, list[InterventionEffect]] | None
    without_question: InterventionEffect | None
    patching: PatchingMap | None
    loops: LoopSweep | None
    counterfactuals: counterfactuals.PairAccuracies | None
    by_length: list[sweeps.ProofLengthResult]
    search: search.SearchAnalysis | None
    evidence: evidence.SearchEvidence | None
    hops: list[BranchCurve]
    attention: FactAttention | None
    samples: list[Prediction]
    verdict: list[str]
    warnings: list[str]


class Analysis(TypedDict):
    """The contents of analysis.json."""

    report: str
    figures: dict[str, str]  # The PNG paths. Other formats differ only in the file extension.
    runs: list[RunAnalysis]


@public_api
def analyze(
    workdir: str | Path | Sequence[str | Path],
    *,
    output: str | Path | None = None,
    dataset: AnyDataset | None = None,
    split: str = "test",
    eval_examples: Annotated[int | None, Range(2)] = None,
    figure_format: str = "png",
    **options: Any,
) -> Analysis:
    """Writes a report on what the thoughts of one run do, or compares several runs side by side.

    The questions are those that `evaluate` selects for the first run, without any that one of the
    runs trained on.

    Args:
        workdir: A run directory, or several separated by commas. In Python, also a list.
        output: The directory for the report. By default, analysis/ in the first run directory.
        dataset, split, eval_examples: As for `evaluate`.
        figure_format: "pdf" or "svg" saves the figures in that format, in addition to PNG.
        options: The data flags.

    Returns:
        The contents of the report's analysis.json.

    Example:
        analysis = coconut_jax.analyze("runs/first")
        print(analysis["runs"][0]["verdict"])
    """
    require_split(split)
    formats = plotting.list_formats(figure_format)
    data = None if dataset is None else to_dataset(dataset)
    run_directories = [RunDirectory(path) for path in _parse_workdirs(workdir)]
    labels = _choose_labels(run_directories)
    other_names = [run.path.name for run in run_directories[1:]]
    default_output = run_directories[0].path / "-with-".join(["analysis", *other_names])
    output_path = storage.resolve_path(output or default_output)
    output_directory = _prepare_output_directory(output_path, formats)
    data_options = DataOptions.from_flags(options)
    questions = _select_shared_questions(run_directories, data, split, data_options)
    questions = questions.take_first(eval_examples)
    runs = []
    for run, label in zip(run_directories, labels, strict=True):
        model = load(str(run.path))
        log_message(f"Analysing {run.path}.")
        with model.use_mesh():
            runs.append(_analyze_run(model, questions, label))
    return _write_report(runs, output_directory, formats)


def _parse_workdirs(workdir: str | Path | Sequence[str | Path]) -> Sequence[str | Path]:
    """Returns the paths in `workdir`. A string that is not an existing path is split at commas."""
    if isinstance(workdir, str) and not Path(workdir).expanduser().exists():
        return [path.strip() for path in workdir.split(",") if path.strip()] or [workdir]
    paths = [workdir] if isinstance(workdir, str | Path) else list(workdir)
    if not paths:
        raise CoconutError("--workdir is empty.")
    return [check_type("workdir", path, str) for path in paths]


def _select_shared_questions(
    runs: Sequence[RunDirectory], dataset: Dataset | None, split: str, options: DataOptions
) -> Questions:
    """Returns the questions of `dataset` or of the first run that none of `runs` trained on."""
    by_run = list(map(read_training_hashes, runs))
    trained_on = TrainingHashes(
        functools.reduce(np.union1d, (x.hashes for x in by_run)), all(x.complete for x in by_run)
    )
    return select_questions(runs[0], trained_on, dataset, split, options)


def _choose_labels(runs: Sequence[RunDirectory]) -> list[str]:
    """Returns unique labels for `runs`: method names, else directory names, else numbered names."""
    methods, names = [r.read_config().settings.method for r in runs], [r.path.name for r in runs]
    numbered = [f"{name} ({i})" for i, name in enumerate(names, 1)]
    return next(labels for labels in (methods, names, numbered) if len(set(labels)) == len(runs))


def _prepare_output_directory(path: epath.Path, formats: Sequence[str]) -> OutputDirectory:
    """Opens `path`, and checks that the report would overwrite only an earlier analysis's files."""
    figures = [f"figures/{name}.{extension}" for name in FIGURES for extension in formats]
    names = ["analysis.json", "report.html", *figures]
    pattern = rf"analysis\.json|report\.html|figures/{plotting.FIGURE_NAME_PATTERN}"
    output_directory, previous_files = OutputDirectory(path, names, "output", pattern), []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        previous = json.loads((path / "analysis.json").read_bytes())
        if "same_questions" in previous:  # Only older reports, which may lack a manifest, have it.
            previous_files = [*names[:2], *(f"figures/{name}.png" for name in previous["figures"])]
    hosts.run_on_leader(lambda: output_directory.require_replaceable(unlisted=previous_files))
    return output_directory


def _analyze_run(model: Model, questions: Questions, label: str) -> RunAnalysis:
    run = AnalyzedRun(model, questions.dataset, questions.examples)
    has_graphs = bool(run.question_graphs)
    intervention = ThoughtIntervention(run) if run.thought_count else None
    search_analysis, search_evidence = None, None
    if has_graphs and intervention:
        search_evidence = evidence.compute_evidence(run)
        search_analysis = search.analyze_search(
            run, search_evidence["depths"], REPORT_EXAMPLE_COUNT
        )
    analysis = RunAnalysis(
        label=label,
        dataset=questions.dataset,
        title=questions.title,
        generated=is_generated(questions.dataset),
        split=questions.split,
        **model.describe(),
        **compute_accuracy(run.baseline.outcomes),
        **model.compute_score_context(questions, run.reasoner, run.baseline),
        fingerprint=compute_fingerprint(run.examples),
        thoughts=run.thought_count,
        pauses=not model.thinker.feeds_back,
        graphs=has_graphs,
        shortcuts=find_shortcuts(run.examples),
        by_thoughts=sweeps.sweep_thought_counts(run),
        controls=intervention.replace_all_thoughts() if intervention else None,
        causal=intervention.replace_each_thought() if intervention else None,
        without_question=intervention.hide_question() if intervention else None,
        patching=intervention.patch_activations() if intervention else None,
        loops=sweep_loops(run) if model.config.architecture.loops else None,
        counterfactuals=counterfactuals.score_pairs(run) if has_graphs else None,
        by_length=sweeps.sweep_proof_lengths(run),
        search=search_analysis,
        evidence=search_evidence,
        hops=collect_branch_curves(read_metrics(model.directory.metrics)),
        attention=measure_fact_attention(run) if intervention else None,
        samples=run.baseline.predictions[:REPORT_EXAMPLE_COUNT],
        verdict=[],
        warnings=[],
    )
    analysis["verdict"] = verdict.summarize_run(analysis)
    analysis["warnings"] = verdict.list_warnings(analysis)
    return analysis


def _write_report(
    runs: list[RunAnalysis], output_directory: OutputDirectory, formats: Sequence[str]
) -> Analysis:
    figures = draw_figures(runs)
    result = Analysis(
        report=str(output_directory.path / "report.html"),
        figures={name: str(output_directory.path / f"figures/{name}.png") for name in figures},
        runs=runs,
    )
    images = {
        f"figures/{name}.{extension}": plotting.render_figure(figure, extension)
        for name, figure in figures.items()
        for extension in formats
    }
    html = render_report(result, {name: images[f"figures/{name}.png"] for name in figures})
    texts = {"analysis.json": json.dumps(result, indent=2) + "\n", "report.html": html}
    hosts.run_on_leader(lambda: output_directory.write(texts | images))
    return result

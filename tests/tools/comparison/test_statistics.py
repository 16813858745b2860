"""The table's selection, differences, costs and LaTeX."""

import dataclasses
import shutil
import string
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy
from helpers import EXAMPLES, LLAMA, create_small_backbone, read_lines

import coconut_jax
from coconut_jax.inference.intervals import compute_paired_difference
from coconut_jax.methods.catalog import BUILT_IN_METHODS
from coconut_jax.run.directory import RunDirectory
from coconut_jax.tokens.corpus import Corpus
from coconut_jax.tokens.layout import Row
from coconut_jax.tools.bench.workloads import count_useful_flops
from coconut_jax.tools.comparison import cost
from coconut_jax.tools.comparison.differences import (
    Entry,
    compare_entries,
    compute_difference_interval,
)
from coconut_jax.tools.comparison.latex import escape_latex, format_latex
from coconut_jax.tools.comparison.outputs import format_markdown
from coconut_jax.tools.comparison.rows import FailedRow, summarize_runs
from coconut_jax.tools.comparison.scored_run import read_trained_run
from coconut_jax.training.epochs import EpochLoader
from coconut_jax.training.presets import resolve_settings


@pytest.fixture(scope="module")
def run(finished):
    return read_trained_run(finished)


@pytest.fixture
def create_entry(run):
    """A function that returns an entry whose runs answer the first `correct_count` questions."""

    def create(method, layers, validation_accuracies, correct_count, **overrides):
        scored = run._replace(
            results=run.results | {"method": method, "accuracy": correct_count / 7},
            outcomes=[index < correct_count for index in range(7)],
            **overrides,
        )
        runs = [scored._replace(validation_accuracy=x) for x in validation_accuracies]
        return Entry(
            summarize_runs("toy", "layers", {"layers": layers}, [0, 1], runs), runs, method
        )

    return create


def simulate_coverage(seed_count, question_count, seed_deviation, question_deviation):
    """Returns the share of intervals with the true difference, for a probit model of outcomes."""
    rng, shape = np.random.default_rng(0), (500, 2, seed_count, question_count)
    abilities = np.array([0.3, 0.7])
    scores = abilities[:, None, None] + rng.normal(size=shape)
    scores += rng.normal(size=(shape[0], 1, 1, question_count))  # Both methods share this one.
    scores += seed_deviation * rng.normal(size=(*shape[:3], 1))
    scores += question_deviation * rng.normal(size=(*shape[:2], 1, question_count))
    deviation = np.sqrt(2 + seed_deviation**2 + question_deviation**2)
    expected = np.diff(scipy.stats.norm.cdf(abilities / deviation)).item()
    low, high = np.array([compute_difference_interval(*pair) for pair in scores > 0]).T
    return np.mean((low <= expected) & (expected <= high))


@pytest.mark.parametrize(
    ("seed_count", "question_count", "seed_deviation", "question_deviation", "max_coverage"),
    [
        (3, 300, 0.5, 0.0, 0.98),  # Seeds dominate the variance.
        (5, 100, 0.0, 5.0, 0.99),  # Questions dominate it.
        (5, 200, 0.2, 1.5, 0.99),
        (2, 200, 0.3, 1.0, 1.00),  # With two seeds, the interval is conservative.
        (1, 200, 0.0, 1.0, 0.98),
    ],
)
def test_interval_covers_the_expected_difference(
    seed_count, question_count, seed_deviation, question_deviation, max_coverage
):
    coverage = simulate_coverage(seed_count, question_count, seed_deviation, question_deviation)
    assert 0.93 <= coverage <= max_coverage  # 500 trials have a standard error of 0.01.


def test_identical_seeds_do_not_narrow_the_interval():
    before, after = np.random.default_rng(0).random((2, 1, 400)) < 0.5
    expected = compute_paired_difference(before[0].tolist(), after[0].tolist())
    interval = compute_difference_interval(before.repeat(5, 0), after.repeat(5, 0))
    assert interval == pytest.approx(expected["difference_interval"], abs=1e-3)
    low, high = compute_difference_interval(before.repeat(5, 0), before.repeat(5, 0))
    assert low < 0 < high


def test_sweep_is_selected_on_validation_and_is_the_reference(create_entry):
    entries = [
        create_entry("cot", 2, [0.1, 0.1], 7),
        create_entry("coconut", 2, [0.9, 0.1], 6),  # The best on test, and on the first seed.
        create_entry("coconut", 4, [0.5, 0.7], 2),
        create_entry("coconut", 8, [0.7, 0.5], 3),
    ]
    rows = compare_entries(entries, "coconut")
    assert [row["selected"] for row in rows] == [False, False, True, False]
    assert [row["difference"] for row in rows] == pytest.approx([5 / 7, 4 / 7, None, 1 / 7])
    assert "layers = 4 | 28.6 ± 0.0 † | 60.0 | reference |" in format_markdown(rows, [], "tiny")


def test_rows_with_other_questions_are_not_paired(create_entry, run):
    entries = [
        create_entry("cot", 2, [0, 0], 1),
        create_entry("no_cot", 2, [0, 0], 5, questions=run.questions[::-1]),
    ]
    _, row = compare_entries(entries, "cot")
    assert row["difference"] is None
    assert "other questions" in row["notes"][-1]


def test_validation_accuracy_is_that_of_the_scored_checkpoint(finished, run):
    expected = coconut_jax.evaluate(finished["workdir"], split="validation")["accuracy"]
    assert run.validation_accuracy == expected
    metrics = read_lines(Path(finished["workdir"], "metrics.jsonl"))
    first = next(record for record in metrics if "validation_accuracy" in record)
    earlier = read_trained_run(finished | {"checkpoint": {"step": first["step"], "stage": 0}})
    assert earlier.validation_accuracy == first["validation_accuracy"] < expected


def test_run_with_damaged_predictions_is_scored_again(finished, run, tmp_path):
    workdir = shutil.copytree(finished["workdir"], tmp_path / "run")
    (workdir / "predictions/test.jsonl").write_text("{")
    assert read_trained_run(finished | {"workdir": str(workdir)})[1:] == run[1:]


@pytest.mark.parametrize("overrides", [{}, LLAMA | {"layer_order": (0, 1, 1)}])
def test_forward_flops_equal_those_of_the_benchmark(overrides):
    architecture = create_small_backbone(**overrides).architecture
    row = Row([0], 3, [0], [0] * 5)  # Without a question, the benchmark skips no layer.
    expected = count_useful_flops(architecture, [row]) / 3
    assert cost.count_forward_flops(architecture, row.length - 1, 5) == expected


def test_training_flops_are_those_of_the_rows_of_all_updates(finished, run):
    directory = RunDirectory(finished["workdir"])
    config, corpus = (
        directory.read_config(),
        Corpus.from_examples(directory.read_tokenizer(), EXAMPLES["train"]),
    )
    loader = EpochLoader.create(corpus, config.settings)
    expected = sum(
        3 * cost.count_forward_flops(config.architecture, row.length, len(row.target))
        for epoch, stage in enumerate([0, 1, 2, 2, 2])
        for rows in loader.iterate_batches(epoch, stage)
        for row in rows
    )
    assert run.cost.training_flops == pytest.approx(expected, rel=0.02)


def test_decoding_cost_counts_the_prompt_the_thoughts_and_the_reply(finished, run, monkeypatch):
    model = coconut_jax.load(finished["workdir"])
    predictions = read_lines(Path(finished["workdir"], "predictions/test.jsonl"))
    prompts = model.tokenizer.encode([x["question"] + "\n" for x in predictions])
    position_count = np.mean(list(map(len, prompts))) + 2 + finished["new_tokens"]  # Two markers.
    assert run.cost.layer_applications == pytest.approx(position_count)
    assert run.cost.trained_parameters == sum(x.size for x in jax.tree.leaves(model.params))
    architecture = dataclasses.replace(model.config.architecture, layer_order=(0, 0, 0))
    config = dataclasses.replace(model.config, architecture=architecture)
    monkeypatch.setattr(RunDirectory, "read_config", lambda self: config)
    repeated = cost.compute_run_cost(finished, predictions)
    assert repeated.layer_applications == pytest.approx(3 * position_count)
    assert repeated.trained_parameters == run.cost.trained_parameters


def test_every_built_in_method_has_a_cost(finished, monkeypatch):
    config = RunDirectory(finished["workdir"]).read_config()
    predictions = read_lines(Path(finished["workdir"], "predictions/test.jsonl"))
    monkeypatch.setattr(cost, "SAMPLED_ROW_COUNT", 30)
    applications = {}
    for method in BUILT_IN_METHODS:
        other = dataclasses.replace(config, settings=resolve_settings("paper", method=method))
        monkeypatch.setattr(RunDirectory, "read_config", lambda self, other=other: other)
        checkpoint = {"step": 1, "stage": other.curriculum.last_stage}
        result = cost.compute_run_cost(finished | {"checkpoint": checkpoint}, predictions)
        assert min(result) > 0, method
        applications[method] = result.layer_applications
    assert applications["pccot"] == pytest.approx(applications["codi"] + 3 * 2)  # 3 iterations.


def test_frozen_weights_are_not_counted(finished):
    config = RunDirectory(finished["workdir"]).read_config()
    architecture = dataclasses.replace(config.architecture, lora_rank=2)
    width, mlp_width = architecture.width, architecture.mlp_width
    expected = 2 * ((width + 3 * width) + 2 * width + 2 * (width + mlp_width))
    config = dataclasses.replace(config, architecture=architecture)
    assert cost.count_trained_parameters(config) == expected


def test_shared_prefix_is_counted_once():
    assert cost.count_distinct_prefixes([[1, 2, 3], [1, 2, 4, 3], [1], [5]]) == 6


def test_latex_is_ascii_and_names_the_characters_that_it_lacks():
    assert escape_latex("[a_b] 5% é\n数") == r"{[}a\_b{]} 5\% \'{e}(U+000A)(U+6570)"


@pytest.mark.release
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("file_name", ["table.tex", "paper.tex"])
def test_latex_compiles_by_itself_and_in_a_document(create_entry, tmp_path, file_name):
    names = ["[x", "*x", r"\input{x} ^^5c \end{table}", "数据 😀 \u202e\udc80", string.printable]
    names.append("".join(map(chr, range(0x180))))
    entries = [create_entry(name, name, [0, 1], i) for i, name in enumerate(names) for _ in "ab"]
    rows = compare_entries(entries, names[2])
    failures = [FailedRow(dataset=x, title=x, method=x, settings={x: x}, error=x) for x in names]
    (tmp_path / "table.tex").write_text(format_latex(rows, failures, "tiny"), "ascii")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\message{AFTER}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", file_name]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert ("AFTER" in result.stdout) == (file_name == "paper.tex")

import csv
import dataclasses
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import QUICK, RECORDS, create_small_backbone, get_authors_file, save_checkpoint

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.options import DataOptions
from coconut_jax.methods import coconut_stages, register
from coconut_jax.run.directory import RunDirectory
from coconut_jax.runtime.errors import DivergenceError
from coconut_jax.runtime.outputs import MANIFEST_NAME
from coconut_jax.tools.comparison import outputs
from coconut_jax.tools.comparison.published import find_published_result
from coconut_jax.tools.comparison.rows import summarize_runs
from coconut_jax.training.presets import resolve_settings


@pytest.fixture(scope="module")
def make_table(dataset, checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    data = shutil.copytree(dataset, directory / "=my|$data$")
    settings = QUICK | {"model": checkpoint, "epochs": 1, "max_stage": 1}
    del settings["epochs_per_stage"]
    return lambda: coconut_jax.table(
        methods="no_cot, coconut_no_curriculum",
        datasets=[data],
        seeds="0,1",
        thoughts_per_step="2",
        workdir=directory / "runs",
        **settings,
    )


@pytest.fixture(scope="module")
def rows(make_table):
    return make_table()["rows"]


def write_outputs(rows, preset, directory):
    outputs.write_comparison(
        rows,
        [],
        preset,
        outputs.open_output_directory(directory, "thoughts_per_step", ["png"]),
        ["png"],
    )


@pytest.mark.release
def test_arbitrary_settings_can_be_swept_and_every_method_is_plotted(checkpoint, tmp_path):
    result = coconut_jax.table(
        methods="coconut,no_cot",
        datasets={"mine": RECORDS},
        sweep="learning_rate=0.01,0.02; stage_mixing=0,0.01",
        figure_format="svg",
        workdir=tmp_path,
        **{name: QUICK[name] for name in QUICK if name != "learning_rate"},
        **{"model": checkpoint, "max_steps": 1},
    )
    assert [row["value"] for row in result["rows"]] == [0, 0.01, 0, 0.01, None, None]
    rates = [row["also"]["learning_rate"] for row in result["rows"]]
    assert rates == [0.01, 0.01, 0.02, 0.02, 0.01, 0.02]
    directory = tmp_path / "mine-coconut-paper-seed0-learning_rate-0.01-stage_mixing-0.01"
    stored_settings = RunDirectory(directory).read_config().settings
    assert (stored_settings.learning_rate, stored_settings.stage_mixing) == (0.01, 0.01)
    texts = {node.text for node in ElementTree.parse(tmp_path / "stage_mixing.svg").iter()}
    assert {
        "coconut, learning_rate = 0.02",
        "no_cot, learning_rate = 0.01",
        "stage mixing",
    } <= texts


def test_table_summarizes_its_runs_and_skips_finished_ones(make_table, capsys):
    result = make_table()
    cells = [(row["method"], row["thoughts_per_step"], row["thoughts"]) for row in result["rows"]]
    assert cells == [("no_cot", None, 0), ("coconut_no_curriculum", 2, 2)]
    for row in result["rows"]:
        assert row["seconds_per_question"] > 0
        assert row["paper_accuracy"] is None
    markdown_file, csv_file, *plots = map(Path, result["files"])
    assert r"**=my\|\$data\$**" in markdown_file.read_text()
    assert "| `coconut_no_curriculum`, c = 2 |" in markdown_file.read_text()
    csv_rows = list(csv.DictReader(csv_file.read_text().splitlines()))
    assert [float(row["accuracy"]) for row in csv_rows] == [
        row["accuracy"] for row in result["rows"]
    ]
    assert [plot.read_bytes()[1:4] for plot in plots] == [b"PNG"] * 5
    capsys.readouterr()
    assert make_table() == result
    assert capsys.readouterr().err.count("already finished") == 4


@pytest.mark.release
def test_gsm8k_run_is_scored_on_the_transfer_sets_and_a_missing_set_gets_a_note(tmp_path):
    for directory in ("gsm8k", "gsm8k_aug", "svamp", "multiarith"):
        shutil.copytree(
            get_authors_file("LICENSE", directory).parent, tmp_path / "files" / directory
        )
    model = save_checkpoint(tmp_path / "model", create_small_backbone(layers=1, context=1024))
    flags = {"preset": "paper", "model": model, "epochs": 1, "eval_examples": 3, "batch_size": 64}
    result = coconut_jax.table(
        methods="no_cot",
        datasets="gsm8k",
        local_files=tmp_path / "files",
        workdir=tmp_path / "t",
        **flags,
    )
    names = ["gsm8k", "gsm8k to multiarith", "gsm8k to svamp"]
    assert [(row["dataset"], row["examples"]) for row in result["rows"]] == [(n, 3) for n in names]
    assert "not scored on gsm_hard" in result["rows"][0]["notes"][-1]
    config = RunDirectory(tmp_path / "t/gsm8k-no_cot-paper-seed0").read_config()
    codi_config = dataclasses.replace(
        config, dataset="gsm8k_aug", settings=resolve_settings("paper", "gsm8k_aug", method="codi")
    )
    assert find_published_result(codi_config, "svamp") == (41.7, None)


def test_seeds_are_summarized_by_mean_and_standard_deviation(finished):
    results = [finished | {"accuracy": a, "accuracy_by_steps": {"2": a}} for a in (0.2, 0.4, 0.9)]
    row = summarize_runs("toy", None, {}, [0, 1, 2], results)
    assert row["by_steps"] == {"2": [0.2, 0.4, 0.9]}
    assert (row["accuracy"], row["deviation"]) == pytest.approx((0.5, 0.13**0.5))
    assert (row["low"], row["high"]) == pytest.approx((0.139, 0.861), abs=1e-3)


def test_published_results_are_shown_and_csv_formulas_are_escaped(rows, tmp_path):
    row = rows[0] | {"dataset": "=1+1", "paper_accuracy": 0.767, "paper_tokens": 8.2}
    write_outputs([row | {"notes": []}], "paper", tmp_path)
    assert (tmp_path / "table.md").read_text().endswith("| 76.7 | 8.2 |\n")
    assert (tmp_path / "table.csv").read_text().splitlines()[1].startswith("'=1+1,")


@pytest.mark.parametrize(
    ("preset", "name", "options", "settings", "expected"),
    [
        ("paper", "prosqa", {}, {}, (97.0, 14.2)),
        ("paper", "gsm8k_aug", {}, {}, (34.1, 8.2)),
        ("paper", "multiplication", {"digits": 5}, {"method": "icot_kd"}, (9.5, None)),
        ("paper", "gsm8k_aug", {}, {"method": "pccot"}, (49.5, None)),
        ("paper", "gsm8k_aug", {}, {"method": "pccot", "iterations": 0}, None),
        ("tiny", "prosqa", {}, {}, None),
        ("paper", "gsm8k", {}, {}, None),
        ("paper", "gsm8k_aug", {}, {"thoughts_per_step": 1}, None),
        ("paper", "prontoqa", {"hops": 2}, {}, None),
        ("paper", "prosqa", {}, {"model": "other"}, None),
    ],
)
def test_published_result_is_found_only_for_the_papers_settings(
    finished, preset, name, options, settings, expected
):
    config = dataclasses.replace(
        RunDirectory(finished["workdir"]).read_config(),
        settings=resolve_settings(preset, name, **settings),
        dataset=name,
        data_options=DataOptions(**options),
    )
    assert find_published_result(config) == expected


@pytest.mark.parametrize("name", ["table.md", "thoughts_per_step.png"])
def test_file_created_or_modified_by_the_user_is_never_overwritten(rows, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(CoconutError, match=f"{name} was not written by this command"):
        coconut_jax.table(workdir=tmp_path, thoughts_per_step=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    (tmp_path / name).unlink()
    write_outputs(rows, "paper", tmp_path)
    # An output directory of version 0.1 lacks these files.
    for file_name in (MANIFEST_NAME, "steps.png", "tokens.png", "latency.png"):
        (tmp_path / file_name).unlink()
    write_outputs(rows, "tiny", tmp_path)
    with (tmp_path / name).open("ab") as file:
        file.write(b"mine")
    with pytest.raises(CoconutError, match=name):
        write_outputs(rows, "tiny", tmp_path)


def test_diverged_run_becomes_one_failed_row(dataset, checkpoint, tmp_path, monkeypatch):
    def train_or_diverge(*arguments, learning_rate, **flags):
        if learning_rate > 1:
            raise DivergenceError("The loss is not finite at update 2.\nTry a lower rate.")
        return coconut_jax.train(*arguments, learning_rate=learning_rate, **flags)

    monkeypatch.setattr("coconut_jax.tools.comparison.table.train", train_or_diverge)
    flags = {name: value for name, value in QUICK.items() if name != "learning_rate"}
    flags |= {"model": checkpoint, "workdir": tmp_path, "max_steps": 1}
    result = coconut_jax.table(
        methods="coconut", datasets=[dataset], sweep="learning_rate=0.02,1000,0.01", **flags
    )
    assert [row["value"] for row in result["rows"]] == [0.02, 0.01]
    assert [failure["settings"] for failure in result["failures"]] == [{"learning_rate": 1000}]
    assert "= 1000.0 | failed |" in (tmp_path / "table.md").read_text()
    assert "not finite at update 2" in (tmp_path / "table.csv").read_text()


def test_registered_method_with_the_name_of_a_prompting_method_is_rejected(
    restore_registry, tmp_path
):
    register("direct")(coconut_stages)
    with pytest.raises(CoconutError, match="direct is also a prompting method"):
        coconut_jax.table(methods="direct", workdir=tmp_path)


def test_grpo_in_a_table_needs_a_run_to_continue(dataset, tmp_path):
    with pytest.raises(CoconutError, match="list coconut in --methods"):
        coconut_jax.table(methods="cot,grpo", datasets=[dataset], workdir=tmp_path)


@pytest.mark.release
def test_grpo_in_a_table_continues_the_coconut_run(dataset, checkpoint, tmp_path):
    flags = QUICK | {"model": str(checkpoint), "group_size": 4}
    result = coconut_jax.table(
        methods="grpo,coconut", datasets=[dataset], workdir=tmp_path, **flags
    )
    assert [(row["method"], row["thoughts"]) for row in result["rows"]] == [
        ("grpo", 2),
        ("coconut", 2),
    ]

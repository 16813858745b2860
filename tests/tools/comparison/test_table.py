import csv
import dataclasses
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import QUICK, RECORDS, create_small_backbone, get_authors_file, save_checkpoint
from matplotlib.colors import to_hex

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.options import DataOptions
from coconut_jax.methods import coconut_stages, register
from coconut_jax.run.directory import RunDirectory
from coconut_jax.runtime.errors import DivergenceError
from coconut_jax.runtime.outputs import MANIFEST_NAME, OutputDirectory
from coconut_jax.tools.comparison import outputs, plots
from coconut_jax.tools.comparison.cells import parse_sweeps
from coconut_jax.tools.comparison.published import find_published_result
from coconut_jax.tools.comparison.rows import summarize_runs
from coconut_jax.tools.comparison.scored_run import read_trained_run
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
    reference, other = result["rows"]
    assert (reference["is_reference"], reference["difference"]) == (True, None)
    assert other["difference"] == pytest.approx(other["accuracy"] - reference["accuracy"])
    assert other["difference_low"] < other["difference"] < other["difference_high"]
    markdown_file, csv_file, latex_file, *images = map(Path, result["files"])
    assert r"**=my\|\$data\$**" in markdown_file.read_text()
    assert "| `coconut_no_curriculum`, c = 2 |" in markdown_file.read_text()
    csv_rows = list(csv.DictReader(csv_file.read_text().splitlines()))
    assert [float(row["accuracy"]) for row in csv_rows] == [
        row["accuracy"] for row in result["rows"]
    ]
    assert [plot.read_bytes()[1:4] for plot in images] == [b"PNG"] * 6
    assert r"coconut\_no\_curriculum, c = 2 &" in latex_file.read_text()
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
    row = summarize_runs("toy", None, {}, [0, 1, 2], list(map(read_trained_run, results)))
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
    later_plots = [f"{x}.png" for x in ("steps", "tokens", "latency", "layer_applications")]
    for file_name in (MANIFEST_NAME, "table.tex", *later_plots):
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


def test_figures_of_an_earlier_table_are_deleted_unless_the_user_changed_them(tmp_path):
    def write_files(swept, formats, *names):
        directory = outputs.open_output_directory(tmp_path, swept, formats)
        directory.write(dict.fromkeys(names, "generated"))

    OutputDirectory(tmp_path, ["report.html"], "output", "report.html").write({"report.html": ""})
    write_files("width", ["png", "pdf"], "table.png", "table.pdf", "steps.pdf", "width.png")
    for name in ("steps.pdf", "table.svg"):
        (tmp_path / name).write_text("mine")
    write_files(None, ["png"], "table.png")
    assert not (tmp_path / "table.pdf").exists()
    (tmp_path / "table.pdf").write_text("generated")  # The user restores a copy.
    write_files(None, ["png"], "table.png")
    names = {path.name for path in tmp_path.iterdir()} - {MANIFEST_NAME}
    assert names == {"table.png", "table.pdf", "steps.pdf", "table.svg", "report.html"}


def test_method_has_one_color_in_all_figures(rows):
    def create_row(dataset, method, width, layers):
        swept_values = {"swept": "layers", "value": layers, "also": {"width": width}}
        return rows[0] | {"dataset": dataset, "method": method} | swept_values

    # The first method has no row on the first data set, as after a divergence.
    cells = [("a", "two"), ("b", "one"), ("b", "two")]
    table = [create_row(*cell, width, n) for cell in cells for width in (64, 96) for n in (2, 3)]
    colors = set()
    for figure in (
        plots.plot_tokens(table),
        plots.plot_latency(table),
        plots.plot_steps(table, "tiny"),
        plots.plot_sweep(table, "tiny", "layers"),
    ):
        for axes in figure.axes:
            for container in axes.containers:
                colors.add((container.get_label()[:3], to_hex(container[0].get_color())))
    for axes in plots.plot_table(table, "tiny").axes[::3]:
        for label, container in zip(axes.get_yticklabels(), axes.containers, strict=True):
            colors.add((label.get_text()[:3], to_hex(container[0].get_color())))
    assert sorted(method for method, _ in colors) == ["one", "two"]
    assert len({color for _, color in colors}) == 2


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("layer_order=[0,1,0,1], [0,1],none", ["0,1,0,1", "0,1", None]),
        ("""width=64;layer_order="0,1",'1,0'""", ["0,1", "1,0"]),
        ({"layer_order": ["0,1", "1,0"]}, ["0,1", "1,0"]),
        ("init_from=runs/a[1],[runs/b,c],", ["runs/a[1]", "runs/b,c"]),
    ],
)
def test_swept_values_may_contain_commas(sweep, expected):
    assert list(parse_sweeps(sweep, (), {}, []).values())[-1] == expected


def test_layer_orders_without_brackets_are_refused(tmp_path):
    with pytest.raises(CoconutError, match=r"layer_order=\[0,1\]"):
        coconut_jax.table(sweep="layer_order=0,1,0,1", workdir=tmp_path)


def test_reference_must_be_one_of_the_methods(tmp_path):
    with pytest.raises(CoconutError, match=r"reference 'pause'.*cot, coconut"):
        coconut_jax.table(methods="cot,coconut", reference="pause", workdir=tmp_path)


def test_grpo_in_a_table_needs_a_run_to_continue(dataset, tmp_path):
    with pytest.raises(CoconutError, match="grpo needs a run to continue"):
        coconut_jax.table(methods="grpo,direct", datasets=[dataset], workdir=tmp_path)


@pytest.fixture
def record_table(finished, dataset, tmp_path, monkeypatch):
    """A function that runs `table` with a stub of `train`, and also returns the stub's calls."""

    def run_table(step=1, **flags):
        calls = []

        def train_stub(dataset, workdir, **run_flags):
            if run_flags.get("learning_rate", 0) > 1:
                raise DivergenceError("The loss is not finite at update 2.")
            calls.append(run_flags | {"workdir": str(workdir)})
            if not workdir.exists():
                Path(workdir).symlink_to(finished["workdir"])
            checkpoint = {"step": step, "stage": 0}
            return finished | calls[-1] | {"checkpoint": checkpoint}

        monkeypatch.setattr("coconut_jax.tools.comparison.table.train", train_stub)
        monkeypatch.setattr(outputs, "write_comparison", lambda *arguments: [])
        return coconut_jax.table(datasets=[dataset], workdir=tmp_path, **flags), calls

    return run_table


def test_grpo_continues_each_swept_run_with_its_decoding_limit(record_table, finished):
    result, calls = record_table(
        methods="grpo,cot,coconut", thoughts_per_step="1,2", sweep="group_size=4,8"
    )
    _, first, second, *continued = calls
    assert [(call["init_from"], call["group_size"]) for call in continued] == [
        (source["workdir"], size) for size in (4, 8) for source in (first, second)
    ]
    assert len({call["workdir"] for call in calls}) == 7
    limit = RunDirectory(finished["workdir"]).read_config().decode_limit
    assert {(x["max_new_tokens"], "thoughts_per_step" in x) for x in continued} == {(limit, False)}
    assert [(row["value"], row["also"]) for row in result["rows"][:2]] == [
        (count, {"group_size": 4}) for count in (1, 2)
    ]
    _, (call,) = record_table(methods="grpo", init_from=finished["workdir"])
    assert call["max_new_tokens"] == limit


def test_grpo_continues_every_method_of_a_table_without_coconut(record_table, gaussian):
    result, calls = record_table(methods="gaussian,cot,grpo")
    assert [call["init_from"] for call in calls[2:]] == [call["workdir"] for call in calls[:2]]
    assert [row["also"] for row in result["rows"][2:]] == [
        {"init_from": method} for method in ("gaussian", "cot")
    ]


def test_each_source_of_grpo_is_a_sweep_of_its_own(record_table, finished):
    flags = {"methods": "cot,no_cot,grpo", "sweep": "group_size=4,8", "reference": "no_cot"}
    result, _ = record_table(finished["checkpoint"]["step"], **flags)
    assert [row["selected"] for row in result["rows"]] == [False, False, True, False, True, False]
    assert [row["is_reference"] for row in result["rows"]] == [False, True] + [False] * 4


def test_grpo_starts_again_if_its_source_has_trained_further(record_table):
    workdirs = [record_table(step, methods="coconut,grpo")[1][1]["workdir"] for step in (2, 2, 9)]
    assert workdirs[0] == workdirs[1] != workdirs[2]


def test_grpo_after_a_diverged_run_is_a_failed_row(record_table):
    result, _ = record_table(methods="coconut,grpo", sweep="learning_rate=1000,0.01")
    assert [row["value"] for row in result["rows"]] == [0.01, 0.01]
    assert [(row["method"], row["settings"]) for row in result["failures"]] == [
        (method, {"learning_rate": 1000}) for method in ("coconut", "grpo")
    ]


@pytest.mark.release
def test_grpo_in_a_table_continues_a_registered_method(dataset, checkpoint, tmp_path, gaussian):
    flags = QUICK | {"model": str(checkpoint), "group_size": 4, "max_new_tokens": 20}
    result = coconut_jax.table(
        methods="grpo,gaussian", datasets=[dataset], thoughts_per_step=1, workdir=tmp_path, **flags
    )
    assert [(row["method"], row["value"], row["also"]) for row in result["rows"]] == [
        ("grpo", 1, {"init_from": "gaussian"}),
        ("gaussian", 1, {}),
    ]
    limits = [RunDirectory(path).read_config().decode_limit for path in tmp_path.glob("*-seed0*")]
    assert limits == [20, 20]

"""Runs the code blocks in the docs, with training and evaluation shortened, and checks links."""

import functools
import json
import re
import shlex

import pytest
from helpers import ROOT, read_code_blocks, read_lines

import coconut_jax
from coconut_jax.commands.cli import main
from coconut_jax.data.example import SPLITS
from coconut_jax.data.tasks import named
from coconut_jax.tools.analysis import loop_sweep, sweeps

# Flags that are appended to each command to shorten it.
EXTRA_FLAGS = {"train": ["--max_steps=2"], "table": ["--max_steps=2"], "analyze": [], "eval": []}
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("[de]*/*.md"))]


@pytest.fixture(autouse=True)
def temporary_checkout(tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(coconut_jax, "train", functools.partial(coconut_jax.train, max_steps=2))


def run_python_blocks(page):
    namespace = {}
    exec("\n".join(read_code_blocks(f"docs/{page}.md")), namespace)
    return namespace


def run_shell_blocks(page, train_flags=EXTRA_FLAGS["train"]):
    lines = "".join(read_code_blocks(f"docs/{page}.md", "sh")).splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("coconut-jax ")]
    assert commands
    for command in commands:
        flags_by_command = EXTRA_FLAGS | {"train": train_flags}
        extra_flags = (
            [*flags_by_command[command[0]], "--eval_examples=4"]
            if command[0] in EXTRA_FLAGS
            else []
        )
        assert main([*command, *extra_flags]) == 0


def test_probing_page_runs(finished, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/first").symlink_to(finished["workdir"])
    namespace = run_python_blocks("probing")
    assert namespace["vectors"].shape == (7, 2, 16)
    assert namespace["effects"]["untouched"] == finished["accuracy"] > 0
    assert namespace["gradients"].shape == (7, 2, 16)
    assert all(namespace["ablated"] != namespace["log_probs"])


@pytest.mark.slow
def test_reinforcement_learning_page_runs(finished, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/first").symlink_to(finished["workdir"])
    (tmp_path / "brief.py").write_text(read_code_blocks("docs/reinforcement-learning.md")[0])
    run_shell_blocks(
        "reinforcement-learning", ["--max_steps=2", "--group_size=4", "--batch_size=8"]
    )
    for name in ("grpo", "brief"):
        assert {"reward", "kl"} <= read_lines(tmp_path / f"runs/{name}/metrics.jsonl")[0].keys()
    update = read_lines(tmp_path / "runs/brief/metrics.jsonl")[0]
    assert update["reward"] == pytest.approx(update["reward_correct"] + update["reward_length"])
    assert update["grad_norm"] > 0
    digests = json.loads((tmp_path / "runs/brief/config.json").read_text())["code_digests"]
    assert all(digests[x] for x in ("reward brief", "advantage median", "objective cispo"))
    rollouts = read_lines(tmp_path / "runs/brief/rollouts.jsonl")
    assert [line["step"] for line in rollouts] == 4 * [1] + 4 * [2]
    assert rollouts[0]["reward"] > rollouts[3]["reward"]
    for line in rollouts:
        assert line["reward_correct"] == line["text"].endswith(f"### {line['answer']}")
    coconut_jax.share("runs/brief", "shared")
    assert [path.name for path in (tmp_path / "shared").rglob("*.jsonl")] == ["metrics.jsonl"]
    assert list(tmp_path.glob("runs/grpo/predictions/*8samples*.png"))


@pytest.mark.slow
def test_paper_page_runs(tmp_path, dataset, checkpoint):
    """It runs the toy task for one epoch, with thoughts from the first update."""
    table, analyze = (shlex.split(x)[1:] for x in read_code_blocks("docs/paper.md", "sh"))
    smaller = ["--preset=paper", f"--model={checkpoint}", f"--datasets={dataset}", "--seeds=0,1"]
    smaller += ["--methods=no_cot,coconut_no_curriculum", "--epochs=1", "--max_stage=2"]
    replaced = {flag.partition("=")[0] for flag in smaller}
    table = [flag for flag in table if flag.partition("=")[0] not in replaced]
    assert main([*table, *smaller, "--batch_size=8", "--max_new_tokens=16"]) == 0
    documented = analyze[1].removeprefix("--workdir=runs/paper/prosqa-coconut-tiny")
    (run,) = tmp_path.glob(f"runs/paper/*no_curriculum-paper{documented}")
    assert main([analyze[0], f"--workdir={run}", *analyze[2:]]) == 0
    latex, figure = re.findall(r"{(runs/.*)}", read_code_blocks("docs/paper.md", "latex")[0])
    assert (tmp_path / latex).read_text().count(r"\dag") >= 2
    assert (tmp_path / figure).read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_loops_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweeps, "EXAMPLES_PER_EXTRA_LENGTH", 4)
    monkeypatch.setattr(sweeps, "EXTRA_LENGTH_COUNT", 0)
    monkeypatch.setattr(loop_sweep, "LENGTH_FACTORS", (1.5,))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(named, "_to_split_sizes", lambda *_: dict.fromkeys(SPLITS, 64))
    run_shell_blocks("loops", ["--max_steps=2", "--min_epoch_size=0", "--max_new_tokens=3"])
    assert "Loops per position: 8." in capsys.readouterr().out
    assert read_lines(tmp_path / "runs/loops/metrics.jsonl")[0]["loop_count"] in (4, 5, 6)
    analysis = json.loads((tmp_path / "runs/loops/analysis/analysis.json").read_text())
    sweep = analysis["runs"][0]["loops"]
    assert (sweep["loops"], sweep["steps"][-1]) == ([1, 2, 3, 4, 5, 6, 8, 12, 24], 6)
    assert "loops" in analysis["figures"]
    with pytest.raises(coconut_jax.CoconutError, match="no model with --loops"):
        coconut_jax.export("runs/loops", "exported")


@pytest.mark.release
def test_tutorial_page_runs(tmp_path, capsys):
    """The run has thoughts from its first update, so that generate and analyze work on them."""
    run_shell_blocks("tutorial", train_flags=["--method=coconut_no_curriculum", "--max_steps=2"])
    assert "thought 1:" in capsys.readouterr().out
    (report,) = tmp_path.glob("runs/first/analysis*/report.html")
    assert "mean" in report.read_text()


@pytest.mark.release
def test_your_data_page_runs():
    run_shell_blocks("your-data")
    assert run_python_blocks("your-data")["results"]["examples"] == 100


@pytest.mark.release
def test_your_method_page_runs(tmp_path, restore_registry):
    (tmp_path / "gaussian.py").write_text(read_code_blocks("docs/your-method.md")[0])
    run_shell_blocks("your-method")
    assert "| `gaussian`, beta = 0.1" in (tmp_path / "runs/table/table.md").read_text()


@pytest.mark.release
def test_commands_page_runs():
    namespace = run_python_blocks("commands")
    assert namespace["run"]["steps"] == 2
    assert namespace["scores"]["new_tokens"] == namespace["run"]["new_tokens"] > 0


@pytest.mark.slow
def test_readme_python_example_runs(monkeypatch):
    shortened_train = functools.partial(
        coconut_jax.train, method="coconut_no_curriculum", eval_examples=4
    )
    monkeypatch.setattr(coconut_jax, "train", shortened_train)
    namespace = {}
    exec("\n".join(read_code_blocks("README.md")), namespace)
    assert namespace["thoughts"].shape == (1, 6, 64)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in headings], link

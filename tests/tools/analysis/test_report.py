"""Tests `analyze` end to end, and its report in an offline browser."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import create_small_backbone, drop_unused_settings, save_checkpoint
from playwright.sync_api import sync_playwright

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.data.readers.files import write_examples
from coconut_jax.data.tasks import prosqa
from coconut_jax.tokens.layout import split_into_segments
from coconut_jax.tools.analysis.page import render_report

pytestmark = pytest.mark.slow

INJECTION_TEXT = "</script><script>document.title = 'run'</script><img src=x> $\\frac$ {{ 1 }}"


@pytest.fixture(scope="module")
def graph_analysis(tmp_path_factory):
    """The analysis of an unfinished Coconut run and a CoT run, on ProsQA-style questions."""
    directory = tmp_path_factory.mktemp("graphs")
    splits = prosqa.generate(prosqa.sample_tiny, {"train": 40, "validation": 6, "test": 6})
    for split, examples in splits.items():
        write_examples(directory / "data" / f"{split}.json", examples)
    texts = [
        text for examples in splits.values() for e in examples for text in split_into_segments(e)
    ]
    model = save_checkpoint(directory / "model", create_small_backbone(texts, layers=1, context=96))
    flags = {"preset": "paper", "model": model, "max_new_tokens": 16, "epochs_per_stage": 1}
    flags |= {"max_steps": 2, "thoughts_per_step": 2, "cot_epochs": 1, "learning_rate": 0.01}
    for method in ("coconut", "cot"):
        coconut_jax.train(
            directory / "data",
            workdir=directory / method,
            **drop_unused_settings(flags, {"method": method}),
        )
    return coconut_jax.analyze(f"{directory}/coconut,{directory}/cot")


@pytest.fixture(scope="module")
def text_analysis(finished, tmp_path_factory):
    """The analysis of a run on questions that have no graph and contain HTML tags."""
    directory = tmp_path_factory.mktemp("other")
    file = directory / "<b>mine.json"
    write_examples(file, [Example("<script>", ("a",) * 3, "<i>"), Example("is 99 odd?", (), "no")])
    return coconut_jax.analyze(
        finished["workdir"], dataset=file, output=directory, figure_format="pdf"
    )


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens a report from a directory that contains no other file.

    Any console message, page error, dialog or request for another URL fails the test.
    """
    page, file = browser.new_context(offline=True).new_page(), tmp_path / "alone.html"
    unexpected_events = []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: unexpected_events.append(message))
    page.on(
        "request",
        lambda request: request.url == file.as_uri() or unexpected_events.append(request.url),
    )

    def open_report(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_report
    assert not unexpected_events


def test_runs_with_graphs_get_every_analysis_that_applies(graph_analysis):
    coconut, cot = graph_analysis["runs"]
    assert (
        json.loads(Path(graph_analysis["report"]).with_name("analysis.json").read_text())
        == graph_analysis
    )
    assert len(graph_analysis["figures"]) == 13
    trained = [point["trained"] for point in coconut["by_thoughts"]]
    assert trained == ["earlier", "never", "now", "never", "never", "never", "never"]
    assert not [warning for warning in coconut["warnings"] if "never trained" in warning]
    assert [sum(point["kinds"].values()) for point in coconut["by_thoughts"]] == pytest.approx(
        [1] * 7
    )
    identity = coconut["controls"]["themselves"]
    assert (identity["difference"], identity["texts_changed"], identity["vacuous"]) == (0, 0, True)
    assert (cot["controls"], cot["search"], cot["verdict"][0]) == (
        None,
        None,
        "This model has no thoughts.",
    )
    trained, untrained = (coconut["evidence"][key] for key in ("trained", "untrained"))
    assert [row["depth"] for row in trained] == [row["depth"] for row in untrained] == [1, 1]
    assert trained != untrained
    assert cot["counterfactuals"]["both"]["examples"] == 6


def test_analyses_that_need_no_graph_run_on_other_data(text_analysis):
    (run,) = text_analysis["runs"]
    assert " ".join(run["attention"]["facts"]) == run["samples"][0]["question"]
    assert set(text_analysis["figures"]) == {
        "patching",
        "attention",
        *("controls", "causal", "accuracy_by_thoughts", "accuracy_by_length"),
    }
    assert Path(text_analysis["figures"]["causal"]).with_suffix(".pdf").read_bytes()[:4] == b"%PDF"
    assert any("need a ProsQA-style graph" in warning for warning in run["warnings"])
    assert [(g["steps"], g["longer_than_training"]) for g in run["by_length"]] == [
        (0, False),
        (3, True),
    ]
    assert [len(sample["thoughts"]) for sample in run["samples"]] == [2, 2]


def test_a_report_from_another_program_is_not_overwritten(finished, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(CoconutError, match=r"report\.html was not written by this command"):
        coconut_jax.analyze(finished["workdir"], output=tmp_path)


def test_the_page_selects_an_example_and_steps_through_its_thoughts(graph_analysis, open_report):
    page = open_report(Path(graph_analysis["report"]).read_text(encoding="utf-8"))
    coconut = graph_analysis["runs"][0]
    assert page.locator("#verdicts p").first.inner_text() == " ".join(coconut["verdict"])
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 12

    def read_displayed_values():
        nodes = "nodes => nodes.map(n => [n.dataset.name, n.querySelector('.value').textContent])"
        return {name: text for name, text in page.locator(".node").evaluate_all(nodes) if text}

    def get_expected_values(example, thoughts):
        values = coconut["search"]["trees"][example]["values"][thoughts]
        return pytest.approx(values, abs=0.0051)

    page.select_option("#example", index=3)
    assert page.locator(".question").all_inner_texts() == [coconut["samples"][3]["question"]] * 2
    for button, thoughts in ("#more", 1), ("#more", 2), ("#fewer", 1):
        page.click(button)
        assert page.inner_text("#count") == f"after {thoughts} thought(s)"
        actual = {name: float(text) for name, text in read_displayed_values().items()}
        assert actual == get_expected_values(3, thoughts)
        frontier = page.locator(".frontier").evaluate_all("nodes => nodes.map(n => n.dataset.name)")
        assert sorted(frontier) == coconut["search"]["trees"][3]["frontiers"][thoughts]
    page.locator("#thoughts").fill("2")
    assert page.is_disabled("#more")


def test_user_text_is_escaped(text_analysis, open_report):
    page = open_report(Path(text_analysis["report"]).read_text(encoding="utf-8"))
    assert page.inner_text(".question") == "<script>"
    assert "<b>mine.json" in page.inner_text(".run-details")
    assert "The search tree is not shown" in page.inner_text("body")

    run = text_analysis["runs"][0]
    sample = run["samples"][0] | dict.fromkeys(("question", "text", "expected"), INJECTION_TEXT)
    page = open_report(
        render_report(
            text_analysis | {"runs": [run | {"samples": [sample], "label": INJECTION_TEXT}]}, {}
        )
    )
    texts = [page.inner_text(selector) for selector in (".question", "pre", "#verdicts h2")]
    assert texts == [INJECTION_TEXT] * 3
    assert page.title().startswith("What the thoughts do")

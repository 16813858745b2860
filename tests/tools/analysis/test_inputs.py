"""What `analyze` derives from its runs before it evaluates them: questions, counts and depths."""

import dataclasses
import shutil
import types

import pytest
from helpers import EXAMPLES

from coconut_jax.data.example import hash_questions
from coconut_jax.data.options import DataOptions
from coconut_jax.methods.settings import SourceRun
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.trained_on import NO_HASHES
from coconut_jax.tools.analysis.analyze import _prepare_output_directory, _select_shared_questions
from coconut_jax.tools.analysis.analyzed_run import AnalyzedRun
from coconut_jax.tools.analysis.search import list_frontier_depths
from coconut_jax.tools.analysis.sweeps import classify_thought_counts
from coconut_jax.training.presets import resolve_settings


@pytest.fixture
def create_config(finished):
    """A function that returns the config of a `tiny` run, or of a GRPO run that continues it."""
    config = RunDirectory(finished["workdir"]).read_config()

    def create(is_grpo, **flags):
        settings = resolve_settings("tiny", max_stage=2, **flags)
        if is_grpo:
            stage = dataclasses.replace(config, settings=settings).curriculum.last_stage
            source = SourceRun(settings, stage, config.longest_proof, config.longest_reasoning)
            settings = dataclasses.replace(
                resolve_settings("tiny", method="grpo"), source_run=source
            )
        return dataclasses.replace(config, settings=settings)

    return create


@pytest.mark.parametrize(("is_grpo", "status"), [(False, "now"), (True, "earlier")])
def test_all_stages_trains_with_fewer_thoughts(create_config, is_grpo, status):
    config = create_config(is_grpo, all_stages=True, thoughts_per_step=1)
    assert classify_thought_counts(config, 0) == {0: status, 1: status, 2: "now"}


@pytest.mark.parametrize("is_grpo", [False, True])
@pytest.mark.parametrize(
    ("flags", "thought_depths", "expected"),
    [
        ({"chain_thoughts": 3}, [1, 2, 3], (1, [1, 1, 2, 3], [1, 2])),
        ({"chain_thoughts": 3}, [0, 1, 2], (1, [1, 0, 1, 2], [2, 3])),
        ({"thoughts_per_step": 3}, [1, 1, 1, 2, 2, 2], (3, [1, 0, 0, 1, 1, 1, 2], [3, 6])),
    ],
)
def test_search_tree_has_the_depths_of_the_evidence(
    create_config, monkeypatch, is_grpo, flags, thought_depths, expected
):
    monkeypatch.setattr(AnalyzedRun, "thought_count", len(thought_depths))
    run = AnalyzedRun(types.SimpleNamespace(config=create_config(is_grpo, **flags)), "toy", [])
    depths, counts = list_frontier_depths(run, thought_depths, terse=False)
    assert (run.thoughts_per_step, depths, counts) == expected


def test_all_runs_get_the_questions_that_none_of_them_trained_on(finished, tmp_path):
    first = RunDirectory(finished["workdir"])
    second = RunDirectory(shutil.copytree(first.path, tmp_path / "second"))
    trained_on = NO_HASHES.add_hashes(hash_questions(EXAMPLES["test"][:3]))
    second.write_data(first.read_tokenizer(), {"test": EXAMPLES["validation"]}, trained_on)
    questions = _select_shared_questions([first, second], None, "test", DataOptions())
    assert [x.question for x in questions.examples] == [x.question for x in EXAMPLES["test"][3:]]
    assert questions.left_out == 3


def test_figures_of_an_earlier_report_are_deleted_unless_the_user_changed_them(tmp_path):
    names = ["figures/hops.png", "figures/hops.pdf", "figures/causal.png", "figures/causal.pdf"]
    _prepare_output_directory(tmp_path, ["png", "pdf"]).write(dict.fromkeys(names, "generated"))
    (tmp_path / "figures/hops.pdf").write_text("mine")
    _prepare_output_directory(tmp_path, ["png"]).write({"figures/causal.png": "generated"})
    assert {path.name for path in tmp_path.glob("figures/*")} == {"causal.png", "hops.pdf"}

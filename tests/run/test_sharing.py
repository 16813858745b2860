"""A run's private data: unused columns, and the copy that `share` writes."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import RECORDS, train_quickly

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.commands.cli import main

EMAIL = "planted@example.com"


@pytest.fixture(scope="module")
def private_run(checkpoint, tmp_path_factory):
    """An extended and evaluated run, whose examples have unused columns."""
    directory = tmp_path_factory.mktemp("private")
    for split, records in RECORDS.items():
        lines = [json.dumps(record | {"email": EMAIL, "samples": EMAIL[:8]}) for record in records]
        (directory / f"{split}.jsonl").write_text("\n".join(line for line in lines))
    workdir = tmp_path_factory.mktemp("run")
    flags = {"question_column": "question", "steps_column": "steps", "answer_column": "answer"}
    for epochs in 5, 6:
        train_quickly(directory, checkpoint, workdir, epochs=epochs, **flags)
    coconut_jax.evaluate(workdir)
    (workdir / "notes.txt").write_text(EMAIL)
    return workdir


def find_files_with_text(directory, text):
    def read_content(path):
        is_table = path.suffix == ".parquet"
        return repr(pq.read_table(path).to_pylist()).encode() if is_table else path.read_bytes()

    paths = filter(Path.is_file, directory.rglob("*"))
    return {str(x.relative_to(directory)) for x in paths if text.encode() in read_content(x)}


def test_unused_columns_are_in_neither_the_results_nor_the_training_split(private_run):
    names = {Path(path).name for path in find_files_with_text(private_run, "planted")}
    assert "test.jsonl" in names
    assert not names & {"results.json", "train.parquet"}


def test_the_shared_copy_holds_no_example_and_scores_as_the_run_does(
    private_run, dataset, tmp_path
):
    assert main(["share", f"--workdir={private_run}", f"--output={tmp_path}/copy"]) == 0
    assert "earlier/epochs-5/data/train.parquet" in find_files_with_text(private_run, " odd?")
    for text in ("planted", " odd?", "Halve it", "### "):
        assert find_files_with_text(private_run, text)
        assert not find_files_with_text(tmp_path / "copy", text)
    expected, actual = (
        coconut_jax.evaluate(path, dataset=dataset) for path in (private_run, tmp_path / "copy")
    )
    for name in ("checkpoint", "complete", "left_out"):
        assert actual[name] == expected[name]
    assert Path(actual["predictions"]).read_text() == Path(expected["predictions"]).read_text()
    with pytest.raises(CoconutError, match=r"holds no test examples\. Pass --dataset"):
        coconut_jax.evaluate(tmp_path / "copy")


def test_share_writes_only_to_a_new_directory_outside_of_the_run(private_run, dataset):
    with pytest.raises(CoconutError, match="is not empty"):
        coconut_jax.share(private_run, dataset)
    with pytest.raises(CoconutError, match="outside of the run directory"):
        coconut_jax.share(private_run, private_run / "copy")

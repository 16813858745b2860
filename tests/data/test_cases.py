"""Tests the readers on synthetic (model-written) files that mimic public datasets and exports."""

import json
import re
from pathlib import Path

import pytest

from coconut_jax import CoconutError, describe_data
from coconut_jax.commands.cli import main
from coconut_jax.data.readers.files import read_examples

CASES_DIRECTORY = Path(__file__).with_name("cases")
EXPECTED = json.loads((CASES_DIRECTORY / "expected.json").read_text(encoding="utf-8"))
EXPECTED_ERRORS = {
    "ambiguous_option_index.jsonl": r"(?s)line 1: .*'B'.*--answers_are=from_0.*'A'.*from_1",
    "ambiguous_two_answers.jsonl": r"(?s)'target', 'output' could be the answer.*--answer_column",
    "ellipsis_cell.csv": r"line 3: 'steps' is a list that was truncated with '\.\.\.'",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_is_read_correctly_without_flags(name):
    if "refuse" in EXPECTED[name]:
        with pytest.raises(CoconutError, match=EXPECTED_ERRORS[name]):
            read_examples(CASES_DIRECTORY / name)
        return
    for example, expected in zip(
        read_examples(CASES_DIRECTORY / name), EXPECTED[name], strict=True
    ):
        parts = expected["question"]
        pattern = r"\W+".join(map(re.escape, [parts] if isinstance(parts, str) else parts))
        assert re.fullmatch(pattern, example.question)
        assert (list(example.steps), example.answer) == (expected["steps"], expected["answer"])


def test_describe_data_reports_the_used_fields_and_the_skipped_rows(capsys):
    assert describe_data(CASES_DIRECTORY / "svamp_shape.json")["fields"] == {
        "question": ["Body", "Question"],
        "steps": ["Equation"],
        "answer": ["Answer"],
        "ignored": ["ID", "Type"],
    }
    describe_data(CASES_DIRECTORY / "totals_row.csv")
    log = capsys.readouterr().err
    assert "from 'Body', 'Question', the steps from 'Equation'" in log
    assert "Kept for the predictions only: 'ID', 'Type'." in log
    assert re.search(r"Skipped 1 row.* of totals.*line 6", log)


def test_control_characters_are_escaped_in_output_and_stored_unchanged(
    capsys, checkpoint, finished, tmp_path
):
    file, question = CASES_DIRECTORY / "escape_codes.jsonl", "\x1b[2Jis 3 odd?"
    commands = [
        ["data", f"--dataset={file}", f"--output={tmp_path}/out.csv"],
        ["inspect", f"--dataset={file}", f"--model={checkpoint}", "--method=no_cot"],
        ["generate", f"--workdir={finished['workdir']}", f"--question={question}"],
        ["data", f"--dataset={question}"],
    ]
    assert list(map(main, commands)) == [0, 0, 0, 1]
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err
    assert out.count(r"\x1b[31mWhat is 8") == 2
    assert read_examples(tmp_path / "out.csv") == read_examples(file)

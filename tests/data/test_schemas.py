"""Tests the readers on synthetic (model-written) files that could be misread without an error."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from coconut_jax import CoconutError, describe_data
from coconut_jax.data.memory import to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.sources import open_source

SCHEMAS_DIRECTORY = Path(__file__).with_name("schemas")
CASES = json.loads((SCHEMAS_DIRECTORY / "expected.json").read_text(encoding="utf-8"))


def read_records(records, **flags):
    return open_source(to_dataset(records), options=DataOptions(**flags)).unsplit_examples


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['file']} {case.get('flags', '')}")
def test_a_file_is_read_or_rejected_as_expected(case, tmp_path):
    flags = dict(case.get("flags", {}))
    split, output = flags.pop("split", "test"), flags.pop("output", None)

    def read_examples():
        if output:
            describe_data(SCHEMAS_DIRECTORY / case["file"], output=tmp_path / output)
        source = open_source(str(SCHEMAS_DIRECTORY / case["file"]), options=DataOptions(**flags))
        return source.unsplit_examples or source.read_split(split)

    if "refuse" in case:
        with pytest.raises(CoconutError) as error:
            read_examples()
        assert [part for part in case["refuse"] if part not in str(error.value)] == []
        return
    for example, expected in zip(read_examples(), case["examples"], strict=True):
        if isinstance(parts := expected["question"], str):
            assert example.question == parts
        else:
            assert re.search(".*".join(map(re.escape, parts)), example.question, re.DOTALL)
        assert (list(example.steps), example.answer) == (expected["steps"], expected["answer"])


@pytest.mark.parametrize(
    ("record", "question", "answer"),
    [
        (
            {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "7"}]},
            "Q?",
            "7",
        ),
        (
            {
                "prompt": [{"role": "user", "content": [{"type": "text", "text": "Q?"}]}],
                "completion": [{"role": "assistant", "content": "So.\n#### 7"}],
            },
            "Q?",
            "7",
        ),
        (
            {
                "prompt": [
                    {"role": "system", "content": "Map."},
                    {"role": "user", "content": "Q?"},
                ],
                "reward_model": {"ground_truth": "7"},
                "extra_info": {"answer": "So.\n#### 7", "question": "Another wording?"},
            },
            "Map.\nQ?",
            "7",
        ),
        (
            {"paragraphs": [{"context": "P.", "qas": [{"question": "Q?", "answer": "7"}]}]},
            "P. Q?",
            "7",
        ),
        (
            {"context": [["T", ["One.", "Two."]]], "question": "Q?", "answer": 7},
            "T One. Two. Q?",
            "7",
        ),
        (
            {"question": "Q?", "correct_answer": "y", "distractor1": "z", "distractor2": "x"},
            "Q?\nA) x\nB) y\nC) z",
            "B",
        ),
        ({"question": "Q?", "options": {1: "a", 2: "b"}, "answer": 2}, "Q?\n1) a\n2) b", "2"),
        ({"question": "Q?", "A": "x", "B": "y", "answer": "B"}, "Q?\nA) x\nB) y", "B"),
        ({"question": "Q?", "answer": float(np.float32(0.7))}, "Q?", "0.7"),
        ({"question": "Q?", "ans0": "x", "ans1": "y", "label": 0}, "Q?\nA) x\nB) y", "A"),
        ({"theory": "P.", "questions": {"Q1": {"question": "Q?", "answer": 7}}}, "P. Q?", "7"),
        ({"question": "Q?", "answers": [{"text": "x", "answer_start": 3}]}, "Q?", "x"),
        ({"input": "f()", "output": "['a', 'a']"}, "f()", "['a', 'a']"),
        ({"question": "Q?", "answer": 7, "id": "0123456789", "type": "sums"}, "Q?", "7"),
        ({"question": "Q?", "target": 7, "solution": "Add 3.\nAdd 4."}, "Q?", "7"),
        ({"story": np.array(["P."]), "question": "Q?", "answer": (np.int64(7),)}, "P. Q?", "7"),
        ({"question": "Q?", "answer": 0.1 + 0.2}, "Q?", "0.30000000000000004"),
        ({"question": "Q?", "response": "So.\n**Answer:** St. Louis"}, "Q?", "St. Louis"),
        ({"question": "Q?", "response": "<think>Hm.</think>\n\nblue"}, "Q?", "blue"),
    ],
)
def test_a_known_schema_needs_no_flag(record, question, answer):
    (example,) = read_records([record])
    assert (example.question, example.answer) == (question, answer)


def test_a_word_like_total_before_other_rows_is_never_dropped():
    records = [{"question": "mean", "answer": "gemein"}, {"question": "kind", "answer": "nett"}]
    with pytest.raises(CoconutError, match=r"(?s)row of totals.*--question_column=question"):
        read_records(records)
    assert len(read_records(records, question_column="question")) == 2


def test_binary_parquet_columns_are_not_read(tmp_path):
    columns = {"question": ["Q?"], "answer": ["7"], "image": [{"bytes": b"\0" * 99}], "id": [1]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "images.parquet")
    (example,) = open_source(str(tmp_path / "images.parquet")).unsplit_examples
    assert example.get_extra_fields() == {"id": 1}


def test_the_question_column_flag_keeps_the_options():
    records = [{"task": "Q?", "choices": ["x", "y"], "answer": "B"}]
    assert read_records(records, question_column="task")[0].question == "Q?\nA) x\nB) y"


def test_a_compressed_split_file_raises_an_error(tmp_path):
    shutil.copy(SCHEMAS_DIRECTORY / "test_in_subfolder/train.jsonl", tmp_path)
    (tmp_path / "test.jsonl.gz").touch()
    with pytest.raises(CoconutError, match=r"test\.jsonl\.gz is compressed"):
        open_source(str(tmp_path))

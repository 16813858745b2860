"""Tests that ambiguous (model-written) files are refused, and that the printed flags read them."""

import json
import shlex
from pathlib import Path

import pytest

from coconut_jax.commands.cli import main
from coconut_jax.data.readers import refusals

CASES_DIRECTORY = Path(__file__).with_name("ambiguous")
CASES = json.loads((CASES_DIRECTORY / "expected.json").read_text(encoding="utf-8"))

PASSAGE, OTHER_PASSAGE = "Ivel's ferry crosses the river Senn at dawn.", "The Senn ends in a lake."
QUESTION = "Which river does the ferry cross?"
RECORD = {"question": QUESTION, "answer": "Senn"}
JOINED = f"{PASSAGE} {QUESTION}"
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "#### Senn"}]

# For each shape: the file's content, and what the first example has other than `RECORD`.
SHAPES = {
    "scored passages": (
        [RECORD | {"context": [{"id": "7", "text": PASSAGE, "score": "81.5", "gold": True}]}],
        {"question": JOINED},
    ),
    "labelled passages": (
        [RECORD | {"documents": [{"snippet": PASSAGE, "label": "supporting"}]}],
        {"question": JOINED},
    ),
    "parallel lists": (
        [RECORD | {"passages": {"is_selected": [1], "passage_text": [PASSAGE]}}],
        {"question": JOINED},
    ),
    "passage tuples": ([RECORD | {"context": [[PASSAGE, 0.9, True]]}], {"question": JOINED}),
    "nested sections": (
        [RECORD | {"pages": [{"title": "Ivel", "sections": [{"text": PASSAGE}]}]}],
        {"question": f"Ivel {JOINED}"},
    ),
    "dialogue": (
        [RECORD | {"context": [{"speaker": "Ann", "text": PASSAGE}]}],
        {"question": f"Ann {JOINED}"},
    ),
    "rows whose strings repeat the question": (
        [RECORD | {"boats": [{"name": "ferry", "river": 3}]}],
        {"question": f'[{{"name": "ferry", "river": 3}}] {QUESTION}'},
    ),
    "grid": ([RECORD | {"grid": [[1], [2]]}], {"question": f"[[1], [2]] {QUESTION}"}),
    "one long word": ([RECORD | {"map": "x" * 40}], {"question": f"{'x' * 40} {QUESTION}"}),
    "numeric input": ([RECORD | {"input": 5}], {"question": f"5 {QUESTION}"}),
    "short code": ([RECORD | {"code": "f(1)"}], {"question": f"f(1) {QUESTION}"}),
    "unknown options": (
        [RECORD | {"rivers": ["Senn", "Dorn"]}],
        {"question": f"Senn Dorn {QUESTION}"},
    ),
    "source object": ([RECORD | {"source": {"text": PASSAGE}}], {"question": JOINED}),
    "long notes": ([RECORD | {"notes": PASSAGE}], {"question": JOINED}),
    "name that needs quotes": ([RECORD | {'it\'s "x"': PASSAGE}], {"question": JOINED}),
    "second passage": (
        [RECORD | {"context": PASSAGE, "context_2": OTHER_PASSAGE}],
        {"question": f"{PASSAGE} {OTHER_PASSAGE} {QUESTION}"},
    ),
    "two unknown passages": (
        [RECORD | {"fact1": PASSAGE}, RECORD | {"fact2": OTHER_PASSAGE}],
        {"question": JOINED},
    ),
    "passage of a wrapper": ({"tale": PASSAGE, "items": [RECORD, RECORD]}, {"question": JOINED}),
    "chat and passage": ([{"messages": CHAT, "scenario": PASSAGE}], {"question": JOINED}),
    "passage and option index": (
        [{"text": PASSAGE, "question": QUESTION, "choices": ["Dorn", "Senn"], "label": 1}],
        {"question": f"{JOINED}\nA) Dorn\nB) Senn", "answer": "B"},
    ),
    "operands": (
        [{"question": "Add", "a": 3, "b": 4, "answer": 7}],
        {"question": "Add 3 4", "answer": "7"},
    ),
    "unknown names": ({"version": 1, "data": [{"quiz": QUESTION, "verdict": "Senn"}]}, {}),
    "lists in and out": (
        [{"input": [2, 1], "output": [1, 2]}],
        {"question": "[2, 1]", "answer": "[1, 2]"},
    ),
    "equal booleans": ([RECORD | {"answer": [True, True]}], {"answer": "[true, true]"}),
    "matrix": ([RECORD | {"answer": [[1, 0]] * 2}], {"answer": "[[1, 0], [1, 0]]"}),
    "annotators": ([{"question": QUESTION, "answers": [{"text": "Senn"}, {"text": "It"}]}], {}),
    "answer as words": ([RECORD | {"solution": ["knight", "knave"]}], {}),
    "answer as a number": ([RECORD | {"solution": 42}], {}),
    "image as steps": ([RECORD | {"explanation": "figures/ferry 3-4.png"}], {}),
    "placeholder in a step list": ([RECORD | {"steps": ["N/A"]}], {}),
    "one placeholder": (
        [RECORD | {"rationale": PASSAGE}, RECORD | {"rationale": "No explanation available."}],
        {"steps": [PASSAGE]},
    ),
    "step objects": ([RECORD | {"steps": [{"id": 1, "text": PASSAGE}]}], {"steps": [PASSAGE]}),
}


@pytest.fixture
def run_data_command(capsys, tmp_path):
    """Returns a function that runs `data`, and returns its examples or its error message."""

    def run_data_command(file, arguments):
        (output := tmp_path / "output/examples.json").unlink(missing_ok=True)
        status = main(["data", f"--dataset={file}", f"--output={output}", *arguments])
        message = capsys.readouterr().err
        return message if status else json.loads(output.read_text(encoding="utf-8"))

    return run_data_command


def read_with_printed_flags(run_data_command, file, message):
    """Returns the examples under each line of flags in `message`, split as a shell would."""
    lines = [line for line in message.splitlines() if line.startswith("  --")]
    readings = [run_data_command(file, shlex.split(line)) for line in lines]
    assert [reading for reading in readings if isinstance(reading, str)] == []
    return readings


@pytest.mark.parametrize("name", CASES)
def test_a_file_is_read_correctly_or_refused_with_flags_that_do(run_data_command, name):
    file, case = CASES_DIRECTORY / name, CASES[name]
    examples = run_data_command(file, [f"--{flag}={x}" for flag, x in case["flags"].items()])
    if "note" in case:
        examples = read_with_printed_flags(run_data_command, file, examples)[0]
    question = examples[0]["question"]
    assert len(examples) == case["example_count"]
    assert [text for text in case["question_contains"] if text not in question] == []
    assert [text for text in case["question_excludes"] if text in question] == []
    assert (len(examples[0]["steps"]), examples[0]["answer"]) == (
        case["step_count"],
        case["answer"],
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_an_ambiguous_shape_is_refused_with_flags_that_read_it(run_data_command, tmp_path, shape):
    content, expected = SHAPES[shape]
    (file := tmp_path / "mine.json").write_text(json.dumps(content))
    readings = read_with_printed_flags(run_data_command, file, run_data_command(file, []))
    first_examples = [{key: x[0][key] for key in ("question", "steps", "answer")} for x in readings]
    assert RECORD | {"steps": []} | expected in first_examples


def test_a_table_with_unknown_names_is_refused_with_its_fields(run_data_command, tmp_path):
    (file := tmp_path / "mine.csv").write_text(f"The quiz;verdict\n{QUESTION};Senn\nTotal;1\n")
    message = run_data_command(file, [])
    assert f'\n  The quiz: "{QUESTION}"\n  verdict: "Senn"\n' in message
    assert read_with_printed_flags(run_data_command, file, message)[0] == [RECORD | {"steps": []}]


def test_a_record_after_the_sample_is_refused_too(run_data_command, tmp_path, monkeypatch):
    monkeypatch.setattr(refusals, "SAMPLE_SIZE", 1)
    (file := tmp_path / "mine.json").write_text(json.dumps([RECORD, RECORD | {"tale": PASSAGE}]))
    examples = read_with_printed_flags(run_data_command, file, run_data_command(file, []))[0]
    assert [example["question"] for example in examples] == [QUESTION, JOINED]

import json
import shlex

import pytest
from helpers import read_code_blocks

from coconut_jax import CoconutError, describe_data
from coconut_jax.commands.cli import main
from coconut_jax.data.digest import compute_source_digest
from coconut_jax.data.options import ROLES, DataOptions
from coconut_jax.data.readers.files import read_examples

RECORD = {
    "question": "Q?",
    "paragraphs": [{"text": "One."}, {"text": "Two."}],
    "table": {"values": [1, 2]},
    "Final score": None,
    "choices": ["x", "y"],
    "steps": ["<<1>> <<2>>", "b"],
    "answer": "So.\n#### 0",
}


def read_record(**flags):
    return describe_data([RECORD], **{"question_template": "{{ question }}"} | flags)["samples"][0]


@pytest.mark.parametrize(
    ("role", "template", "expected"),
    [
        (
            "question",
            '{{ paragraphs | map(attribute="text") | join(" ") }} {{ question }}',
            "One. Two. Q?",
        ),
        ("question", '{{ table.values }}{{ fields["Final score"] }}', "[1, 2]"),
        ("question", "{{ question }}{{ lettered_options }}", "Q?\nA) x\nB) y"),
        ("question", "{{ hint if hint is defined }} {{ question }} \\neq", "Q? \\neq"),
        ("steps", '{{ steps | join("\\n") }}', ("<<1>> <<2>>", "b")),
        ("steps", "{{ steps }}", ("<<1>> <<2>>", "b")),
        ("steps", "", ()),
        ("answer", "{{ choices[answer[-1] | int] }}", "x"),
        ("answer", "The answer is {{ question == 'Q?' }}", "The answer is true"),
    ],
)
def test_a_template_gives_exactly_its_text(role, template, expected):
    assert read_record(**{f"{role}_template": template})[role] == expected


def test_only_lettered_options_convert_an_index():
    assert read_record()["answer"] == "0"
    assert read_record(question_template="{{ question }}{{ lettered_options }}")["answer"] == "A"


def test_a_template_overrides_its_column_flag():
    assert read_record(question_column="absent")["question"] == "Q?"


def test_steps_column_none_omits_the_steps_of_a_worked_solution():
    records = [{"question": "Q?", "answer": "Add 3 and 4.\n#### 7"}]
    assert describe_data(records, steps_column="none")["samples"][0]["steps"] == ()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ qestion }}", "example 1: --question_template failed: 'qestion' is undefined"),
        ("{{ question + 1 }}", "failed: can only concatenate"),
        ('{{ paragraphs | map(attribute="text") }}', "is a generator, not text"),
        ("{{ question.__class__ }}", "unsafe"),
        ("{{ choices.pop() }}", "unsafe"),
        ("{{ question", "is not valid Jinja"),
        ("{{ question | unknown }}", "is not valid Jinja"),
        ("{question}", "uses no field"),
        ("{{ question }}\\n{{ question }}", "outside a string"),
        ('{{ fields["Final score"] }}', "is empty"),
    ],
)
def test_an_invalid_template_is_refused(template, message):
    with pytest.raises(CoconutError, match=message):
        read_record(question_template=template)


def test_templates_find_the_header_and_the_nested_questions(tmp_path):
    options = DataOptions(question_template="{{ tale }} {{ q }}", answer_template="{{ a }}")
    (tmp_path / "a.csv").write_text("My quiz\n\ntale;q;a\nP.;Q?;2.50\n")
    (tmp_path / "a.json").write_text(
        '{"data": [{"tale": "P.", "items": [{"q": "Q?", "a": 2.50}]}]}'
    )
    for file in tmp_path.iterdir():
        assert [(e.question, e.answer) for e in read_examples(file, options)] == [("P. Q?", "2.50")]


def test_the_source_digest_depends_on_each_template(tmp_path):
    (file := tmp_path / "mine.json").write_text(json.dumps([RECORD]))
    flags = [{f"{role}_template": text} for role in ROLES for text in ("{{ a }}", "{{ b }}")]
    digests = {compute_source_digest(str(file), False, DataOptions(**x)) for x in [{}, *flags]}
    assert len(digests) == 7


def test_the_template_example_in_the_docs_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rivers.json").write_text(read_code_blocks("docs/data.md", "json")[1])
    (command,) = read_code_blocks("docs/data.md", "sh")
    assert main(shlex.split(command.replace("\\\n", ""))[1:]) == 0
    expected = "Orvale is on the Senn. Which river is Orvale on?\nOrvale lies on Senn\n### Senn\n"
    assert capsys.readouterr().out.endswith(expected)


def test_a_field_in_a_template_keeps_its_other_role():
    records = [{"question": "Q?", "choices": ["x", "y"], "answer": "Not x.\n#### 1"}]
    flags = {"answer_template": "{{ choices[answer[-1] | int] }}"}
    assert describe_data(records, **flags)["samples"][0]["question"] == "Q?\nA) x\nB) y"
    flags = {"steps_template": "{{ answer[:3] }}", "answers_are": "from_0"}
    assert describe_data(records, **flags)["samples"][0]["answer"] == "B"

import csv
import io
import json
import unicodedata

import pytest
from helpers import ROOT, make_toy_example
from hypothesis import given
from hypothesis import strategies as st

from coconut_jax import CoconutError
from coconut_jax.data.example import Example
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers import formats, records
from coconut_jax.data.readers.files import read_examples, write_examples
from coconut_jax.data.tasks import prosqa

VALID_RECORD = {"question": "Café?", "steps": ["<<1,5>>", "<<2>>"], "answer": "2.50"}
EXPECTED = [Example("Café?", ("<<1,5>>", "<<2>>"), "2.50"), Example("C#?", (), "Paris, France")]
RECORDS = [VALID_RECORD, {"question": "C#?", "steps": [], "answer": "Paris, France"}]
GRAPH = {"idx_to_symbol": ["a", "b"], "edges": [[0, 1]], "root": 0, "target": 1, "neg_target": 0}
CLEAN_FILES = {
    "json": json.dumps(RECORDS, ensure_ascii=False, indent=1),
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "csv": 'question,steps,answer\nCafé?,"<<1,5>>\n<<2>>",2.50\nC#?,,"Paris, France"\n',
    "tsv": 'question\tsteps\tanswer\nCafé?\t"<<1,5>>\n<<2>>"\t2.50\nC#?\t\tParis, France\n',
    "txt": "Café?||<<1,5>> <<2>> #### 2.50\nC#?|| #### Paris, France\n",
}
TEXT_VARIATIONS = {
    "clean": str,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "headers": lambda text: text.replace("question", "Question ").replace("answer", "ANSWER"),
    "spaces": lambda text: text.replace("Café?", " Café?\xa0"),
}
TEXT = st.text(st.sampled_from('a,;"\t #é\\[]'), min_size=1).map(lambda text: f"x{text}y")


@pytest.fixture
def read_content(tmp_path):
    """Returns a function that writes `content` to a file with `extension` and reads it back."""

    def read_content(extension, content, **options):
        file = tmp_path / f"mine.{extension}"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(file, DataOptions(**options))

    return read_content


@pytest.mark.parametrize("variation", TEXT_VARIATIONS)
@pytest.mark.parametrize("extension", CLEAN_FILES)
def test_encoding_and_whitespace_variations_give_the_same_examples(
    read_content, extension, variation
):
    assert read_content(extension, TEXT_VARIATIONS[variation](CLEAN_FILES[extension])) == EXPECTED


@pytest.mark.parametrize(
    ("extension", "content"),
    [
        ("json", CLEAN_FILES["json"].replace('"2.50"', "2.50")),
        ("json", CLEAN_FILES["jsonl"]),
        ("txt", "My problems\n\n" + CLEAN_FILES["txt"]),
        ("json", json.dumps({"version": 1, "data": {"rows": RECORDS, "tags": ["a"]}})),
        ("json", json.dumps({"test": RECORDS})),
        ("json", json.dumps(dict(zip("ab", RECORDS, strict=True)))),
        ("json", json.dumps({"train_1": RECORDS[0], "train_2": RECORDS[1]})),
        ("json", json.dumps({"data": dict(zip("ab", RECORDS, strict=True))})),
        ("json", json.dumps([{"row": record} for record in RECORDS])),
        ("json", json.dumps({name: [r[name] for r in RECORDS] for name in VALID_RECORD})),
        (
            "json",
            json.dumps(
                {name: dict(enumerate((r[name] for r in RECORDS), 5)) for name in VALID_RECORD}
            ),
        ),
        (
            "json",
            json.dumps({"columns": [*VALID_RECORD], "data": [[*r.values()] for r in RECORDS]}),
        ),
        ("json", "\ufeff".join(json.dumps([record]) for record in RECORDS)),
        (
            "csv",
            "Part\n"
            + CLEAN_FILES["csv"].split("C#")[0]
            + 'Part\nanswer,steps,question\n"Paris, France",,C#?',
        ),
        ("csv", CLEAN_FILES["csv"] + "Grand total:,,2.5\n,TOTAL,2.5\n"),
        (
            "csv",
            CLEAN_FILES["csv"].replace("question,steps,answer", "Problem,Chain of Thought,Target"),
        ),
        ("jsonl", CLEAN_FILES["json"]),
        ("jsonl", CLEAN_FILES["jsonl"].replace('"steps": [], ', '"id": null, ')),
        ("jsonl", CLEAN_FILES["jsonl"].replace('["<<1,5>>", "<<2>>"]', r'"<<1,5>>\r\n<<2>>\n"')),
        (
            "jsonl",
            CLEAN_FILES["jsonl"].replace(
                '["<<1,5>>", "<<2>>"], "answer": "', r'null, "answer": "<<1,5>>\n<<2>>\n#### '
            ),
        ),
        ("csv", CLEAN_FILES["tsv"].replace("\t", ";")),
        ("csv", "My problems,,\n,,\n" + CLEAN_FILES["csv"] + ",,\n"),
        ("csv", CLEAN_FILES["csv"].replace(',"', ', "').replace("2.50\n", "2.50,\n")),
        ("csv", CLEAN_FILES["csv"].replace("C#?", "Question,Steps,Answer\nC#?")),
        (
            "csv",
            CLEAN_FILES["csv"]
            .replace("<<1,5>>\n<<2>>", '[""<<1,5>>"", ""<<2>>""]')
            .replace(",,", ",[],"),
        ),
        ("csv", CLEAN_FILES["csv"].replace("<<1,5>>\n<<2>>", "['<<1,5>>', '<<2>>']")),
        ("csv", CLEAN_FILES["csv"].replace("<<1,5>>\n<<2>>", "['<<1,5>>'\n '<<2>>']")),
    ],
)
def test_alternative_layouts_give_the_same_examples(read_content, extension, content):
    assert read_content(extension, content) == EXPECTED


@given(
    question=TEXT, steps=st.lists(TEXT, max_size=3), answer=TEXT, delimiter=st.sampled_from(",;\t")
)
def test_arbitrary_text_round_trips_through_a_delimited_file(
    tmp_path_factory, question, steps, answer, delimiter
):
    buffer, file = io.StringIO(), tmp_path_factory.getbasetemp() / "any.csv"
    rows = [["answer", "question", "steps"], [answer, question, "\n".join(steps)]]
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    file.write_bytes(buffer.getvalue().encode())
    assert read_examples(file) == [Example(question, tuple(steps), answer)]


def test_the_sample_files_hold_the_same_examples():
    first, *others = (read_examples(file) for file in (ROOT / "data").glob("sample.*"))
    assert others == [first] * 4


@pytest.mark.parametrize("extension", ["json", "jsonl", "csv", "tsv", "parquet"])
def test_examples_graphs_and_ids_round_trip(tmp_path, extension):
    graphs = prosqa.generate(prosqa.sample_paper, {"test": 3})["test"]
    extra_fields = '{"id": "x", "context": "ignored"}'
    texts = [
        make_toy_example(0),
        Example('=Inner  "spaces"\nstay.', ("[1, 2]", "+ 3"), "-1", extra_fields_json=extra_fields),
    ]
    for name, examples in {"graphs": graphs, "texts": texts}.items():
        write_examples(file := tmp_path / f"{name}.{extension}", examples)
        assert read_examples(file) == examples
    assert read_examples(file)[1].get_extra_fields() == {"id": "x", "source.context": "ignored"}
    assert extension != "csv" or list(csv.reader(io.StringIO(file.read_text())))[2][0][:2] == "'="


def test_a_text_file_is_written_only_if_the_format_is_lossless(tmp_path):
    write_examples(tmp_path / "out.txt", EXPECTED)
    assert read_examples(tmp_path / "out.txt") == EXPECTED
    with pytest.raises(CoconutError, match="Example 1 cannot be stored"):
        write_examples(tmp_path / "other.txt", [make_toy_example(2)])


def test_column_flags_accept_dotted_paths_and_multiple_fields(read_content):
    record = {"a": {"b": "One.", "c": "Two?"}, "context": "No.", "w": ["x"], "v": "y", "r,s": 1}
    flags = {"question_column": "A.c, a.b", "steps_column": "w,v", "answer_column": "r,s"}
    assert read_content("jsonl", json.dumps(record), **flags) == [
        Example("Two? One.", ("x", "y"), "1")
    ]
    assert read_content("jsonl", json.dumps(VALID_RECORD), steps_column="none")[0].steps == ()
    with pytest.raises(CoconutError, match="has no column 'wrok'"):
        read_content("jsonl", json.dumps(VALID_RECORD), steps_column="wrok")


@pytest.mark.parametrize(
    ("record", "question"),
    [
        ({"instruction": "Add.", "input": "1 and 2"}, "Add. 1 and 2"),
        ({"instruction": "Add.", "input": ""}, "Add."),
        ({"question": "Solve: Q?", "prompt": "Q?", "meta": {"question": "Old?"}}, "Solve: Q?"),
        ({"question": "Q?", "story": ["One.", "Two."]}, "One. Two. Q?"),
        ({"question": "Q?", "choices": {"label": ["x", "y"], "text": [1, 2]}}, "Q?\nx) 1\ny) 2"),
        ({"question": "Q?", "options": {"A": "one", "B": "two"}}, "Q?\nA) one\nB) two"),
        ({"question": "Q?", "options": "['(a) one', '(b) two']"}, "Q?\na) one\nb) two"),
        ({"question": "Q?", "options": "a ) one , b ) two"}, "Q?\na ) one , b ) two"),
        ({"question": "Q?", "Option B": "two", "Option A": "one"}, "Q?\nA) one\nB) two"),
    ],
)
def test_the_question_includes_its_passage_and_options(read_content, record, question):
    assert read_content("jsonl", json.dumps(record | {"answer": "A"}))[0].question == question


def test_prontoqa_in_context_examples_are_not_read_as_the_question(read_content):
    example_fields = {"question": "Rules.", "query": "So?", "answer": "True"}
    record = {
        "in_context_example0": example_fields | {"answer": "False"},
        "test_example": example_fields,
    }
    examples = read_content("json", json.dumps({"example1": record, "example2": record}))
    assert examples == [Example("Rules. So?", (), "True")] * 2


@pytest.mark.parametrize(
    ("fields", "steps", "answer"),
    [
        ({"answer": "So.\n#### \\boxed{7}"}, ("So.",), "7"),
        ({"solution": "So. Therefore, the answer is 1.5."}, ("So.",), "1.5"),
        ({"solution": "It is $\\boxed{\\{1\\}}$."}, ("It is $\\boxed{\\{1\\}}$.",), "\\{1\\}"),
        ({"solution": "So.\n#### 7", "answer": 7}, ("So.",), "7"),
        ({"answer": "So.\n#### 7", "final_answer": "7"}, ("So.",), "7"),
        ({"answers": {"text": ["a", "a"], "answer_start": [1, 1]}}, (), "a"),
        ({"answer": "[1, 2]"}, (), "[1, 2]"),
        ({"answer": "No answer"}, (), "No answer"),
        ({"answer": True}, (), "true"),
    ],
)
def test_the_answer_is_extracted_from_a_solution(read_content, fields, steps, answer):
    assert read_content("jsonl", json.dumps({"question": "Q?"} | fields)) == [
        Example("Q?", steps, answer)
    ]


@pytest.mark.parametrize(
    ("options", "numbers", "flags", "answers"),
    [
        (["x", "y", "z"], [0, 2], {}, "AC"),
        (["x", "y", "z"], [1, 3], {}, "AC"),
        (["x", "y", "z"], [1, 2], {"answers_are": "from_0"}, "BC"),
        (["x", "y", "z"], [1, 2], {"answers_are": "from_1"}, "AB"),
        (["2", "1", "7"], ["1", "2"], {"answers_are": "text"}, "12"),
        (["2", "1", "7"], [7, 2], {}, "72"),
    ],
)
def test_an_answer_that_is_an_option_index_becomes_a_label(
    read_content, options, numbers, flags, answers
):
    rows = [{"question": "Q?", "choices": options, "answer": number} for number in numbers]
    assert "".join(e.answer for e in read_content("json", json.dumps(rows), **flags)) == answers


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("text", "should be an object"),
        ({"question": "q", "steps": []}, "no field is the answer"),
        (VALID_RECORD | {"question": " "}, "the question, from 'question', is empty"),
        (VALID_RECORD | {"answer": None}, "the answer, from 'answer', is empty"),
        (VALID_RECORD | {"answer": "a\n### b"}, "a line of the answer starts with ###"),
        (VALID_RECORD | {"steps": ["One.", ["Two."]]}, "'steps' is a list, not text"),
        (VALID_RECORD | {"question": "\ud83d?"}, "'question' has an invalid Unicode character"),
        (VALID_RECORD | GRAPH | {"edges": [[0, 2]]}, ".*'edges' a list of pairs"),
        (VALID_RECORD | GRAPH | {"root": "a"}, ".*'root'.* indices"),
    ],
)
def test_the_error_for_an_invalid_record_names_its_line_and_field(read_content, record, message):
    with pytest.raises(CoconutError, match=f"mine.jsonl, line 3: {message}"):
        read_content("jsonl", f"{json.dumps(VALID_RECORD)}\n\n{json.dumps(record)}")


@pytest.mark.parametrize(
    ("extension", "content", "message"),
    [
        ("json", "", "is empty"),
        ("csv", " \n", "is empty"),
        ("json", "[]", "is empty"),
        ("json", '{\n"data": []\n}', "no field is the question"),
        ("json", "[" * 100_000, "while decoding a JSON array"),
        ("json", '{"a": ' * 500 + "1" + "}" * 500, "recursion depth"),
        ("json", json.dumps({"train": RECORDS, "test": RECORDS}), "each of .'train', 'test'"),
        ("json", json.dumps([VALID_RECORD | {"answer": ["a", "b"]}]), "'answer' is a list"),
        ("json", json.dumps([VALID_RECORD | {"steps": ["a"] * 1001}]), "The limit is 1,000"),
        (
            "json",
            json.dumps([VALID_RECORD | {"question": "a" * 1_000_001}]),
            "The limit is 1,000,000",
        ),
        ("json", '[{"question": "q", "solution": "So.\\nThus."}]', "marks no final answer"),
        ("json", '[{"input": "a", "problem": "b", "answer": 1}]', "'problem' could be part"),
        ("csv", "question,answer\n" + "a" * 1_000_001 + ",1", "The limit is 1,000,000"),
        (
            "csv",
            "question,cot,rationale,answer\nq,a=1,b=1,1",
            "'cot', 'rationale' could be the steps",
        ),
        ("parquet", "PAR1", "not valid Parquet"),
        ("json", '[\n{"question": }]', "not valid JSON at line 2"),
        ("json", '[{"answer": "1", "answer": "2"}]', "'answer' appears twice"),
        ("jsonl", CLEAN_FILES["jsonl"] + "{", "not valid JSON at line 3"),
        ("csv", CLEAN_FILES["csv"].encode("cp1252"), "line 2: is not UTF-8"),
        (
            "csv",
            CLEAN_FILES["csv"].replace('"Paris, France"', "Paris, France"),
            "line 4: has 4 cell",
        ),
        ("csv", CLEAN_FILES["csv"] + "Why?,1\n", "line 5: has 2 cell"),
        ("csv", CLEAN_FILES["csv"] + 'Why?,"So,1\nHow?,,2\n', "line 5: unexpected end"),
        ("csv", CLEAN_FILES["csv"] + "Why?,So.,\n", "line 5: the answer.* is empty"),
        ("csv", "question,answer,answer\na,b,c", "'answer' appears twice"),
        ("csv", "Why?,1\nHow?,2", "no header that names a question and an answer"),
        (
            "txt",
            CLEAN_FILES["txt"] + "a || b?|| #### 1",
            "line 3: should have one each",
        ),
        ("txt", "Why?||1", "line 1: should have one each"),
        ("xlsx", "", "should end in one of"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_error_for_an_invalid_file_names_its_line_and_cause(
    read_content, extension, content, message
):
    with pytest.raises(CoconutError, match=f"mine.{extension}.*{message}"):
        read_content(extension, content)


@pytest.mark.parametrize("extension", CLEAN_FILES)
def test_a_file_that_exceeds_a_limit_is_rejected(read_content, monkeypatch, extension):
    monkeypatch.setattr(records, "MAX_EXAMPLES", 2)
    assert read_content(extension, CLEAN_FILES[extension]) == EXPECTED
    monkeypatch.setattr(records, "MAX_EXAMPLES", 1)
    with pytest.raises(CoconutError, match="exceeds the limit of 1 examples"):
        read_content(extension, CLEAN_FILES[extension])
    monkeypatch.setattr(formats, "MAX_BYTES", 10)
    with pytest.raises(CoconutError, match="GiB"):
        read_content(extension, CLEAN_FILES[extension])

"""The disk cache must give a run exactly what it would have read and tokenized without it."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coconut_jax.data import sources
from coconut_jax.data.example import Example
from coconut_jax.data.table import ExampleTable, count_steps
from coconut_jax.data.tasks import prosqa
from coconut_jax.run.flags import RunFlags
from coconut_jax.run.plan import Plan
from coconut_jax.run.run_data import read_run_data
from coconut_jax.runtime import data_cache
from coconut_jax.tokens.corpus import Corpus


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setattr(data_cache, "MIN_EXAMPLE_COUNT", 10)
    monkeypatch.setattr(data_cache, "get_cache_home", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def write_dataset(path, word="apples", count=30):
    records = (
        {"id": n, "question": f"{n} {word}?", "steps": ["Count."] * (n % 3), "answer": n}
        for n in range(count)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def create_plan(path, **values):
    flags = RunFlags.create(str(path), "tiny", values)
    plan = Plan(flags, read_run_data(flags))
    assert plan.loader  # This tokenizes the examples.
    return plan


def describe_plan(plan):
    """Returns all that a run takes from its data, including the fields that `==` ignores."""
    splits, corpus = plan.data.splits, plan.loader.corpus
    return (
        plan.config,
        {split: list(map(dataclasses.astuple, examples)) for split, examples in splits.items()},
        {split: hashes.tolist() for split, hashes in plan.data.hashes.items()},
        [corpus[index] for index in range(len(corpus))],
    )


def test_a_second_run_gets_the_same_data_and_messages_without_parsing(
    tmp_path, monkeypatch, capsys
):
    path = write_dataset(tmp_path / "data.jsonl")
    expected, expected_messages = describe_plan(create_plan(path)), capsys.readouterr().err
    monkeypatch.delattr(sources, "read_file")
    tokenized_counts, tokenize = [], Corpus.from_examples
    monkeypatch.setattr(
        Corpus,
        "from_examples",
        lambda tokenizer, examples: (
            tokenized_counts.append(len(examples)) or tokenize(tokenizer, examples)
        ),
    )
    assert describe_plan(create_plan(path)) == expected
    assert tokenized_counts == [3, 3]  # Only the held-out splits.
    assert "the question is from" in expected_messages
    assert capsys.readouterr().err == expected_messages


@pytest.mark.parametrize("change", ["content", "name", "flag"])
def test_an_entry_is_not_used_for_other_data(tmp_path, monkeypatch, change):
    path = write_dataset(tmp_path / "data.jsonl")
    first = describe_plan(create_plan(path))
    values = {}
    if change == "content":
        write_dataset(path, word="grapes")
    elif change == "name":
        path = path.rename(tmp_path / "renamed.jsonl")
    else:
        values = {"steps_column": "none", "method": "no_cot"}
    actual = describe_plan(create_plan(path, **values))
    monkeypatch.setattr(data_cache, "get_cache_home", lambda: tmp_path / "empty")
    assert first[1] != actual[1]
    assert actual == describe_plan(create_plan(path, **values))


def test_an_entry_is_not_used_after_the_code_changes(monkeypatch):
    data_cache.write_entry(("name",), 1)
    assert data_cache.read_entry(("name",)) == 1
    monkeypatch.setattr(data_cache, "_compute_code_digest", lambda: "another version")
    assert data_cache.read_entry(("name",)) is None


@pytest.mark.parametrize("fault", ["truncated", "empty", "modified", "swapped", "unwritable"])
def test_a_faulty_cache_changes_no_result(tmp_path, cache_home, monkeypatch, capsys, caplog, fault):
    path = write_dataset(tmp_path / "data.jsonl")
    expected, expected_messages = describe_plan(create_plan(path)), capsys.readouterr().err
    contents = {entry: entry.read_bytes() for entry in cache_home.glob("*/*")}
    assert len(contents) == 3
    for entry, other_entry in zip(contents, np.roll(list(contents), 1), strict=True):
        faulty_contents = {
            "truncated": contents[entry][:-20],
            "modified": contents[entry].replace(b"apples", b"grapes"),  # Still a valid pickle.
            "swapped": contents[other_entry],
        }
        entry.write_bytes(faulty_contents.get(fault, b""))
    if fault == "unwritable":
        monkeypatch.setattr(data_cache, "get_cache_home", lambda: path / "directory")
    assert describe_plan(create_plan(path)) == expected
    assert (capsys.readouterr().err, caplog.text) == (expected_messages, "")
    if fault == "empty":  # The entries are written again.
        assert all(entry.stat().st_size for entry in contents)


def test_the_cache_stays_under_its_size_limit(monkeypatch):
    monkeypatch.setattr(data_cache, "MAX_CACHE_BYTES", 250_000)
    for index in range(4):
        data_cache.write_entry(("name", index), np.zeros(100_000, np.uint8))
    is_stored = [data_cache.read_entry(("name", index)) is not None for index in range(4)]
    assert sum(is_stored) == 2


@pytest.mark.parametrize("directory_exists", [False, True])
def test_only_the_owner_can_read_the_cache(cache_home, directory_exists):
    if directory_exists:
        (cache_home / "coconut-jax-data").mkdir(parents=True)
        (cache_home / "coconut-jax-data").chmod(0o755)
    data_cache.write_entry(("name",), "a private example")
    assert [path.stat().st_mode & 0o777 for path in cache_home.rglob("*")] == [0o700, 0o600]


def test_a_cache_directory_of_another_user_is_not_used(monkeypatch):
    data_cache.write_entry(("name",), 1)
    monkeypatch.setattr(data_cache.os, "geteuid", lambda: -1)
    assert data_cache.read_entry(("name",)) is None


def test_a_small_data_set_is_not_copied(tmp_path, cache_home):
    create_plan(write_dataset(tmp_path / "data.jsonl", count=9))
    assert not list(cache_home.glob("*/*"))


def test_a_table_is_a_sequence_of_its_examples():
    graph_example = prosqa.generate(prosqa.sample_tiny, {"train": 1})["train"][0]
    examples = [
        graph_example,
        *(Example(f"{n}?", ("a",) * n, "é", origin="\udcff") for n in range(5)),
    ]
    table = ExampleTable.from_examples(examples)
    assert list(map(dataclasses.astuple, table)) == list(map(dataclasses.astuple, examples))
    assert (table[-1], table[1:4], table[::2]) == (examples[-1], examples[1:4], examples[::2])
    assert count_steps(table) == count_steps(examples)
    with pytest.raises(IndexError):
        table[len(examples)]


@given(st.text(st.sampled_from("aAß \t\n\x1c\x85\xa0\u2003\u3000\u200b"), max_size=6))
def test_a_question_key_ignores_case_and_every_kind_of_whitespace(question):
    assert Example(question, (), "").key == " ".join(question.casefold().split())

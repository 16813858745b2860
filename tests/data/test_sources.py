import dataclasses

import pytest
from helpers import make_toy_example

from coconut_jax import CoconutError, describe_data
from coconut_jax.data.example import SPLITS
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.files import write_examples
from coconut_jax.data.sources import open_source


def test_one_file_is_split_without_loss_or_leakage_in_any_order(tmp_path):
    def write_and_split(examples):
        (tmp_path / "all.json").unlink(missing_ok=True)
        write_examples(tmp_path / "all.json", examples)
        return list(map(open_source(str(tmp_path / "all.json")).read_split, SPLITS))

    examples = [make_toy_example(n) for n in range(50)]
    examples += [
        dataclasses.replace(e, question=e.question.upper().replace(" ", "  ")) for e in examples
    ]
    parts = write_and_split(examples)
    assert [len(part) for part in parts] == [80, 10, 10]
    assert [len({e.key for e in part}) for part in parts] == [40, 5, 5]
    assert list(map(set, write_and_split(examples[::-1]))) == list(map(set, parts))
    with pytest.raises(CoconutError, match="leaves a split empty"):
        write_and_split(examples[:2])


def test_a_split_with_no_file_or_several_unsharded_files_raises_an_error(tmp_path):
    for n, name in enumerate(["a_valid.json", "a_test.json", "b_test.json"]):
        write_examples(tmp_path / name, [make_toy_example(n)])
    source = open_source(str(tmp_path))
    assert source.read_split("validation") == [make_toy_example(0)]
    with pytest.raises(CoconutError, match="has no train split"):
        source.read_split("train")
    with pytest.raises(CoconutError, match=r"several files .* a_test\.json, b_test\.json"):
        source.read_split("test")


def test_describe_data_reports_duplicates_and_overlap_across_mixed_formats(tmp_path):
    rows = [f"q{n},{n}" for n in range(20)] + ["Q0,0", "q0,other"]
    (tmp_path / "Train.CSV").write_text("\n".join(["question,answer", *rows]))
    (tmp_path / "my-test.txt").write_text("q0|| #### 0\nq1|| #### 1\nnew|| #### 2")
    result = describe_data(tmp_path)
    assert result["splits"] == {"train": 20, "validation": 2, "test": 3}
    assert result["overlap"] == {
        "validation_in_train": 0,
        "test_in_train": 2,
        "test_in_validation": 0,
    }
    assert (result["duplicates"], result["conflicting_duplicates"]) == (2, 1)


@pytest.mark.parametrize(
    "names",
    [
        ["train.json", "test_set.jsonl"],
        ["myTrain.csv", "TestData.csv"],
        ["dev_train.json", "dev_test.json"],
        ["train.json", "test-00000-of-00002.jsonl", "test-00001-of-00002.jsonl"],
        ["train.json", *(f"test_part{number}.csv" for number in range(1, 11))],
        ["data/train-00000-of-00001-0123456789abcdef.parquet", "data/test-00000-of-00001.parquet"],
        ["train/0000.parquet", "test/0000.parquet", "test/0001.parquet"],
    ],
)
def test_a_split_is_found_by_a_whole_word_with_all_its_shards_in_order(tmp_path, names):
    write_examples(tmp_path / names[0], [make_toy_example(n) for n in range(50, 70)])
    for n, name in enumerate(names[1:]):
        write_examples(tmp_path / name, [make_toy_example(n)])
    assert open_source(str(tmp_path)).read_split("test") == [
        make_toy_example(n) for n in range(len(names) - 1)
    ]


def test_a_split_name_inside_a_longer_word_is_ignored(tmp_path, capsys):
    examples = [make_toy_example(n) for n in range(20)]
    write_examples(tmp_path / "train.jsonl", examples)
    for name in ("latest.jsonl", "medieval.jsonl", "contest.jsonl"):
        write_examples(tmp_path / name, [make_toy_example(99)])
    assert {e for s in SPLITS for e in open_source(str(tmp_path)).read_split(s)} == set(examples)
    assert "no split name: contest.jsonl, latest.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-00000-of-00002.json"], "1 of the 2 shards"),
        (["test_v1.json", "test_v2.json"], "several files"),
        (["4_by_4_test.json", "5_by_5_test.json"], "several files"),
        (["train_test_split.json"], "could be the train or the test split"),
    ],
)
def test_an_ambiguous_directory_is_rejected(tmp_path, names, message):
    for n, name in enumerate(names):
        write_examples(tmp_path / name, [make_toy_example(n)])
    with pytest.raises(CoconutError, match=message):
        open_source(str(tmp_path)).read_split("test")


@pytest.mark.parametrize("file_name", ["test.json", "all.json"])
def test_overlap_is_reported_between_a_split_and_its_unsplit_file(tmp_path, file_name):
    file, directory = tmp_path / "mine.json", tmp_path / "out"
    write_examples(file, [make_toy_example(n) for n in range(50)])
    describe_data(file, split="train", output=directory / "train.json")
    assert (
        describe_data(file, output=directory / file_name)["overlap"][f"train.json_in_{file_name}"]
        == 40
    )
    counts = describe_data(directory)["overlap"]
    assert (counts["test_in_train"], counts.get("all.json_in_train")) == (
        (36, None) if file_name == "test.json" else (0, 32)
    )


def test_a_file_named_after_a_split_overlaps_the_splits_held_out_from_it(tmp_path):
    write_examples(tmp_path / "train.json", [make_toy_example(n) for n in range(50)])
    result = describe_data(tmp_path / "train.json", split="train")
    assert (result["examples"], result["overlap"]["test_in_train"]) == (50, 5)


def test_no_break_spaces_become_spaces():
    record = {"question": "Add\xa03 and 4.", "steps": "<<3>>\xa0<<4>>", "answer": "7\u202fm"}
    expected = {"question": "Add 3 and 4.", "steps": ("<<3>>", "<<4>>"), "answer": "7 m"}
    assert describe_data([record])["samples"] == [expected]


def test_a_new_column_flag_replaces_a_stored_template_of_its_role_only():
    stored = DataOptions(question_template="{{ a }}", answer_template="{{ b }}")
    updated = stored.update(DataOptions(question_column="c"))
    assert updated.explicit_flags == {"question_column": "c", "answer_template": "{{ b }}"}

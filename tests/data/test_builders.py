import functools
import hashlib
import http.server
import socket
import subprocess
import sys
import threading

import pytest
from helpers import get_authors_file

from coconut_jax import CoconutError
from coconut_jax.data.example import SPLITS
from coconut_jax.data.options import DataOptions
from coconut_jax.data.readers.files import write_examples
from coconut_jax.data.sources import open_source
from coconut_jax.data.tasks import builders, multiplication, prosqa, published
from coconut_jax.data.tasks.named import NAMED_DATASETS, GeneratedDataset

# The training split exceeds 100 rows, the batch size beyond which TFDS's Parquet writer drops rows.
SERVED_SPLITS = prosqa.generate(prosqa.sample_tiny, {"train": 450, "validation": 3, "test": 4})


@pytest.fixture(autouse=True)
def empty_data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    """Serves fake ProsQA files from a loopback HTTP server, and yields their directory."""
    directory, files = tmp_path / "served", {}
    for split, file in published.PROSQA.items():
        write_examples(directory / file.name, SERVED_SPLITS[split])
        if file.checksum.startswith("git-blob:"):
            digest = subprocess.check_output(
                ["git", "hash-object", directory / file.name], text=True
            )
            files[split] = file._replace(checksum=f"git-blob:{digest.strip()}")
        else:
            digest = hashlib.sha256((directory / file.name).read_bytes()).hexdigest()
            files[split] = file._replace(checksum=f"sha256:{digest}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        local_downloads = {
            split: file._replace(url=f"{url}/{file.name}") for split, file in files.items()
        }
        monkeypatch.setattr(published, "PROSQA", local_downloads)
        yield directory
        server.shutdown()


def read_official_split(split):
    return open_source("prosqa_official").read_split(split)


@pytest.mark.slow
def test_generated_data_round_trip_without_network_or_tensorflow(monkeypatch):
    def fail_on_network_access(*arguments, **options):
        pytest.fail("a generated dataset used the network")

    monkeypatch.setattr(socket, "getaddrinfo", fail_on_network_access)
    monkeypatch.setattr(socket.socket, "connect", fail_on_network_access)
    source, sizes = (
        open_source("prosqa", tiny=True),
        {"train": 17_886, "validation": 300, "test": 500},
    )
    assert {s: source.read_split(s) for s in SPLITS} == prosqa.generate(prosqa.sample_tiny, sizes)
    assert "tensorflow" not in sys.modules


def test_each_variant_of_a_generated_dataset_is_prepared_separately(tmp_path):
    def read_split(split, **options):
        return open_source("multiplication", True, DataOptions(digits=1, **options)).read_split(
            split
        )

    file, default_examples = tmp_path / "test.txt", read_split("test")
    for a in (3, 4):
        file.write_text(f"{a} * 2||{2 * a} 0 #### {2 * a} 0\n")
        assert read_split("test", test_file=str(file)) == [multiplication.build_example(a, 2, 1)]
    assert read_split("test") == default_examples


def test_a_new_dataset_needs_only_a_registry_entry(monkeypatch):
    monkeypatch.setitem(
        NAMED_DATASETS, "my_graphs", GeneratedDataset("Mine.", lambda tiny, options: SERVED_SPLITS)
    )
    assert open_source("my_graphs").read_split("test") == SERVED_SPLITS["test"]


def test_the_directory_name_of_prepared_data_is_stable():
    assert builders.get_builder_class("gsm8k_aug").name == "coconut_gsm8k_aug"


def test_a_downloaded_test_set_keeps_its_ids(served_directory, monkeypatch):
    content = b'[{"ID": "a-1", "Body": "Two.", "Question": "And one?", "Answer": 3.0}]'
    (served_directory / "SVAMP.json").write_bytes(content)
    url = published.PROSQA["test"].url.replace("prosqa_test", "SVAMP")
    file = published.Download(url, f"sha256:{hashlib.sha256(content).hexdigest()}")
    monkeypatch.setitem(published.TEST_SETS, "svamp", file)
    (example,) = open_source("svamp").read_split("test")
    assert (example.question, example.get_extra_fields()) == ("Two. And one?", {"ID": "a-1"})


def test_the_official_files_are_downloaded_once(served_directory):
    assert {split: read_official_split(split) for split in SPLITS} == SERVED_SPLITS
    (served_directory / "prosqa_test.json").unlink()
    assert read_official_split("test") == SERVED_SPLITS["test"]


@pytest.mark.parametrize("name", ["prosqa_train.json", "prosqa_test.json"])
def test_a_corrupt_download_is_rejected_and_not_cached(served_directory, name):
    original = (served_directory / name).read_bytes()
    (served_directory / name).write_bytes(original.replace(b"Every", b"Ewery", 1))
    with pytest.raises(CoconutError, match=f"{name} does not match its checksum"):
        read_official_split("test")
    (served_directory / name).write_bytes(original)
    assert read_official_split("test") == SERVED_SPLITS["test"]


def test_a_failed_download_reports_the_url(served_directory):
    (served_directory / "prosqa_valid.json").unlink()
    with pytest.raises(CoconutError, match=r"Cannot download http.*prosqa_valid\.json"):
        read_official_split("test")


def test_a_download_from_an_unreachable_host_fails_after_five_attempts(
    served_directory, monkeypatch
):
    attempts = []

    def fail_dns_lookup(host, *arguments, **options):
        attempts.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", fail_dns_lookup)
    monkeypatch.setattr("urllib3.Retry.sleep", lambda *_: None)
    with pytest.raises(CoconutError, match="Check the network"):
        read_official_split("test")
    assert len(attempts) == 5


def test_a_prepared_split_with_missing_rows_is_rejected(served_directory, monkeypatch):
    adapter = builders.tfds.core.file_adapters.ParquetFileAdapter
    write = adapter.write_examples
    monkeypatch.setattr(adapter, "write_examples", lambda path, rows: write(path, list(rows)[1:]))
    with pytest.raises(CoconutError, match="holds 449 of its 450 train examples"):
        read_official_split("train")


@pytest.mark.parametrize("split", ["validation", "test"])
def test_the_checksums_match_the_authors_files(split):
    file = published.PROSQA[split]
    assert file.matches_checksum(get_authors_file(file.name).read_bytes())


def test_a_dataset_that_another_process_finishes_first_is_read(monkeypatch):
    splits = {split: examples[:3] for split, examples in SERVED_SPLITS.items()}
    calls = []

    def generate_splits(tiny, options):
        calls.append(tiny)
        if len(calls) == 1:
            open_source("routes").read_split("test")
        return splits

    monkeypatch.setitem(NAMED_DATASETS, "routes", GeneratedDataset("A race.", generate_splits))
    assert open_source("routes").read_split("test") == splits["test"]
    assert len(calls) == 2

"""Runs with a gs:// directory, tested with the real gcsfs client and a fake bucket."""

import os
import subprocess
import sys
import threading

import google.auth
import pytest
from etils.epath import backend
from flat_bucket import FlatBucket
from helpers import assert_same_run, train_quickly
from orbax.checkpoint._src.path import gcs_utils

import coconut_jax
from coconut_jax import CoconutError
from coconut_jax.run import checkpoints
from coconut_jax.run.directory import RunDirectory
from coconut_jax.runtime import storage

RUN_URL = "gs://bucket/run"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    def get_kvstore(path):
        return {"driver": "file", "path": f"{tmp_path}/{os.fspath(path).removeprefix('gs://')}"}

    (tmp_path / "bucket").mkdir()
    monkeypatch.setattr(
        google.auth, "default", lambda *_, **__: pytest.fail("Google credentials were requested")
    )
    store, original_fs = FlatBucket(tmp_path / "bucket"), backend.fsspec_backend.fs
    monkeypatch.setattr(
        backend.fsspec_backend,
        "fs",
        lambda p: store if os.fspath(p).startswith("gs:") else original_fs(p),
    )
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", get_kvstore)
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda path: False)
    monkeypatch.setattr(storage, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)
    return store


@pytest.fixture
def skip_curve_rendering():
    """Overrides the fixture of conftest.py, since a test reads curves.png from the bucket."""


@pytest.mark.release
def test_run_in_a_bucket_survives_directory_markers_kills_outages_and_corruption(
    bucket, dataset, checkpoint, finished, mesh
):
    bucket.markers.add("run/")
    train_quickly(dataset, checkpoint, RUN_URL, max_steps=4)
    bucket.markers |= {"run/checkpoints/tokenizer/", "run/data/"}

    bucket.failing = lambda method, name: name.endswith("4/progress/metadata")
    for command in (
        lambda: train_quickly(dataset, checkpoint, RUN_URL),
        lambda: coconut_jax.evaluate(RUN_URL),
    ):
        with pytest.raises(CoconutError, match="Anonymous caller"):
            command()
    bucket.failing = lambda method, name: False
    assert checkpoints.list_steps(RunDirectory(RUN_URL).checkpoints) == [4, 3]

    local_directory = bucket.root / "run"
    (local_directory / "checkpoints/4/progress/metadata").write_text("{")
    (local_directory / "checkpoints/6/params").mkdir(parents=True)  # An incomplete save.
    (local_directory / "checkpoints/6/params/_METADATA").write_text("half")
    (local_directory / ".lock").write_text("of the killed process")
    result = train_quickly(dataset, checkpoint, RUN_URL)
    assert (result["workdir"], result["accuracy"]) == (RUN_URL, finished["accuracy"])
    assert "run/checkpoints/damaged/4/progress/metadata" in bucket.names()
    assert coconut_jax.load(RUN_URL, step=6).checkpoint.stage == 1
    assert coconut_jax.evaluate(RUN_URL)["predictions"].startswith(f"{RUN_URL}/predictions/")
    assert [path.name for path in bucket.root.parent.iterdir()] == ["bucket"]
    assert (local_directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert_same_run(local_directory, finished)


def test_locked_run_in_a_bucket_cannot_be_locked_again(bucket):
    with RunDirectory(RUN_URL).lock(), pytest.raises(CoconutError, match="Another process"):
        RunDirectory(RUN_URL).lock().__enter__()
    assert bucket.names() == []


def test_lease_renewal_continues_after_a_failed_request(bucket):
    failed, renewed = threading.Event(), threading.Event()

    def fail_once(method, name):
        if method != "POST":
            return False
        event = renewed if failed.is_set() else failed
        event.set()
        return event is failed

    with RunDirectory(RUN_URL).lock():
        bucket.failing = fail_once
        assert renewed.wait(60)


def test_unauthorized_bucket_raises_a_clear_error(bucket):
    bucket.failing = lambda method, name: True
    with pytest.raises(CoconutError, match=r"cannot be reached \(Anonymous caller, 401"):
        coconut_jax.generate(RUN_URL, "Why?")


@pytest.mark.slow
def test_gcsfs_is_used_even_if_tensorflow_is_installed(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    script = "from coconut_jax.runtime.storage import resolve_path; "
    script += "print((resolve_path('gs://b/r') / 'a/b').parent.with_name('c')._backend)"
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert b"_FileSystemSpecBackend" in stdout

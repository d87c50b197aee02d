"""A `gs://` run directory, in a stand-in for Cloud Storage on loopback."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from pixelcnn import files
from pixelcnn.data import cifar
from pixelcnn.data.split import Split
from pixelcnn.storage import logs, metrics
from tests.storage.cloud_storage_stand_in import Stored, handler_for
from tests.support import (
    assert_same_run,
    cifar_archive,
    cifar_files,
    fake_cifar,
    finish,
    log_of,
    run_pair,
    serving,
    start,
    succeed,
)


@pytest.fixture
def refused():
    """The objects that were written more than once in a second."""
    return []


@pytest.fixture
def bucket(refused, tmp_path, monkeypatch):
    """Its objects, by name."""
    objects = {}
    with serving(handler_for(objects, refused)) as address:
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))  # with no credentials, no client calls Google
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
        monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", address)
        monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "none")
        monkeypatch.setenv("FSSPEC_GCS_TOKEN", "anon")
        yield objects


@pytest.mark.slow
def test_a_run_in_a_bucket_trains_resumes_and_is_read(bucket, refused, unbroken, tiny, tiny_data, tmp_path):
    flags = *tiny, "--workdir=gs://bucket/run", "--keep_checkpoints=2"
    succeed("train", *flags, "--num_steps=9", cwd=tmp_path)
    del bucket["run/checkpoints/9/commit_success.txt"]  # as if that save had been cut short
    assert "Resuming from step 8" in succeed("train", *flags, cwd=tmp_path).err

    assert {name.split("/")[2] for name in bucket if name.startswith("run/checkpoints/")} - {""} == {"8", "12"}
    assert "run/damaged/9-1/checksums/metadata" in bucket
    assert not [name for name in refused if "checkpoints" not in name]  # TensorStore waits and tries again
    assert any("tfevents" in name for name in bucket)
    lines = bucket["run/metrics.jsonl"].content.splitlines()
    assert [json.loads(line)["step"] for line in lines] == [line["step"] for line in log_of(unbroken)]
    score = log_of(unbroken)[-1]["test_bpd"]
    assert succeed("report", "gs://bucket", "--json").json()["groups"][0]["mean"] == score
    assert [run["state"] for run in succeed("status", "gs://bucket", "--json").json()["runs"]] == ["finished"]
    assert "run/heartbeat.json" not in bucket
    succeed("export", "gs://bucket/run", "gs://bucket/model.safetensors")
    assert (
        succeed("evaluate", "gs://bucket/model.safetensors", f"--dataset={tiny_data}", "--json").json()["bpd"] == score
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("prepared", [False, True])
def test_two_hosts_train_on_data_in_a_bucket_which_is_fetched_once(prepared, bucket, paired, tiny, tiny_data, tmp_path):
    files_by_name, url = {"a b.npz": tiny_data}, "gs://bucket/a b.npz"
    if prepared:
        succeed("prepare", tiny_data, tmp_path / "prepared")
        files_by_name, url = {f"data/{x.name}": x for x in (tmp_path / "prepared").iterdir()}, "gs://bucket/data/"
    bucket |= {name: Stored(path.read_bytes(), "1") for name, path in files_by_name.items()}
    bucket |= {"data/": Stored(b"", "1"), "data2/other.npz": Stored(b"no", "1")}
    env, run = {"XDG_CACHE_HOME": str(tmp_path)}, tmp_path / "run"
    results = run_pair(*tiny, f"--dataset={url}", f"--workdir={run}", env=env)
    assert [result.status for result in results] == [0, 0], results
    assert_same_run(run, paired)
    scored = succeed("evaluate", run, "--json", env=env)
    assert "Fetching" not in scored.err
    assert scored.json()["bpd"] == pytest.approx(log_of(paired)[-1]["test_bpd"], abs=1e-5)

    bucket |= {name: Stored(b"x" * len(bucket[name].content), "2") for name in files_by_name}
    finish(start("evaluate", run, env=env)).assert_refused(url.rstrip("/"))  # the old copy is not used
    assert len([*tmp_path.glob("pixelcnn/data/*/*")]) == 2  # but a run may still be reading it
    finish(start("evaluate", run, "--dataset=gs://bucket/dat", env=env)).assert_refused("does not exist")


@pytest.mark.slow
def test_two_hosts_and_their_restart_download_the_data_once(bucket, tiny, tmp_path, monkeypatch):
    downloads = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            downloads.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(cifar_archive(cifar_files("bin")))

    images, _ = fake_cifar()
    hashes = {"TRAIN_HASH": Split.of(images[:20]).hash, "TEST_HASH": Split.of(images[20:]).hash}
    program = (
        "-c",
        f"from pixelcnn import cli; from pixelcnn.data import cifar; vars(cifar).update({hashes}); cli.main()",
    )
    flags = *tiny, "--n_resolutions=1", "--dataset=cifar10", "--data_dir=gs://bucket/data", f"--workdir={tmp_path}/run"
    with serving(Mirror) as address:
        monkeypatch.setenv("PIXELCNN_CIFAR10_URL", address)
        results = run_pair(*flags, "--num_steps=1", program=program)
        assert [result.status for result in results] == [0, 0], results
        again = "train", *flags, "--num_steps=1"
        assert "Resuming from step 1" in succeed(*again, program=program).err
        assert len(downloads) == 1
        assert json.loads((tmp_path / "run/run.json").read_text())["data"]["classes"] == list(cifar.CLASSES)
        [(name, whole)] = bucket.items()
        bucket[name] = whole._replace(content=whole.content[:-99])
        assert "is made again" in succeed(*again, program=program).err
        assert len(bucket[name].content) == len(whole.content)


@pytest.mark.slow
def test_a_write_that_fails_half_way_leaves_the_old_object(bucket):
    script = """
import gc
from pixelcnn import files
files.write("gs://bucket/file", "old")
try:
    with files.replacing("gs://bucket/file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
except KeyboardInterrupt:
    del file
    gc.collect()
"""
    succeed(program=("-c", script))
    assert bucket["file"].content == b"old"


def test_a_slow_bucket_holds_up_no_line_and_a_failed_upload_loses_none(monkeypatch):
    answering, stored = threading.Event(), []

    def write(path, content):
        assert answering.wait(60)
        stored.append(content)
        if len(stored) < 3:
            raise OSError("Service Unavailable")

    monkeypatch.setattr(files, "write", write)
    monkeypatch.setattr(metrics, "scan", lambda _: [])
    monkeypatch.setattr(logs, "_SECONDS_BETWEEN_UPLOADS", 0)
    log = metrics.MetricsLog(files.absolute("gs://bucket/metrics.jsonl"), 0)
    for step in range(50):
        log.append({"step": step})
    assert not stored
    answering.set()
    with contextlib.suppress(OSError):  # if the first write had not begun, the lines joined it
        log.sync()
    log.sync()
    assert [len(stored), len(stored[-1].splitlines())] == [3, 50]


def test_a_bucket_path_chooses_the_client_that_these_tests_use():
    script = "from pixelcnn import files; files.absolute('gs://b'); import gcsfs; print(gcsfs.GCSFileSystem.__module__)"
    env = {name: x for name, x in os.environ.items() if name != "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "gcsfs.core\n"

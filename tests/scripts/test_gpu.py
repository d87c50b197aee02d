"""`gpu.py`: its timetable on a simulated machine, its deadlines on real processes, and all of it on a tiny model."""

import bz2
import importlib
import json
import os
import shutil
import signal
import sys
import threading
import time
import types
import zipfile

import filelock
import jax
import numpy as np
import pytest

import pixelcnn
from tests.scripts import simulated_gpu
from tests.support import ROOT, finish, log_of, smooth_images, start

pytestmark = pytest.mark.slow

MIB = 2**20
MACHINE_START_SECONDS, TRANSFER_SECONDS = 90, 20


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr("deadlines.interrupted", threading.Event())
    return importlib.import_module


@pytest.fixture
def machine(script, monkeypatch):
    machine = simulated_gpu.Machine(script("deadlines").Ended)
    monkeypatch.setattr("deadlines.run", machine.run)
    monkeypatch.setattr("gpu.signal", types.SimpleNamespace(**vars(signal) | {"signal": lambda *_: None}))
    for name in ("gpu", "gpu_queue"):
        monkeypatch.setattr(f"{name}.time", types.SimpleNamespace(time=lambda: machine.now))
    for name in ("gpu", "gpu_queue", "gpu_steps"):
        monkeypatch.setattr(f"{name}.together", machine.together)
    return machine


@pytest.fixture
def gpu(script, machine, monkeypatch, capsys):
    """Runs the script on the simulated machine, and gives what it printed."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["gpu.py", *map(str, arguments)])
        script("gpu").main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def whole_queue(gpu, machine, tmp_path):
    """Repeats the command within the machine's limits, with one parcel each time. Gives each output folder."""

    def run(*flags):
        machine.now, outs, inbox = MACHINE_START_SECONDS, [], tmp_path / "inbox"
        for number in range(1, 7):
            shutil.rmtree(inbox, ignore_errors=True)
            inbox.mkdir()
            if number <= 3:
                (inbox / f"parcel-{number}.zip").touch()
            outs.append(out := tmp_path / f"out{number}")
            began = machine.now
            printed = gpu("queue", out, f"--state={tmp_path / 'state'}", f"--inbox={inbox}", *flags)
            assert machine.now - began < 600
            sizes = [path.stat().st_size for path in out.iterdir()]
            assert (len(sizes) <= 8, max(sizes) <= 16 * MIB, sum(sizes) <= 64 * MIB) == (True, True, True)
            machine.now += TRANSFER_SECONDS
            if "has ended" in printed:
                assert machine.now <= 25 * 60
                return outs
        raise AssertionError("the queue did not end")

    return run


def results_in(out, name="results"):
    return json.loads((out / f"{name}.json").read_text())


def joined_weights(out):
    return b"".join(path.read_bytes() for path in sorted(out.iterdir()) if ".bz2." in path.name)


def test_the_queue_fits_25_minutes_and_fills_them_with_a_complete_run(whole_queue, machine):
    machine.weights = np.random.default_rng(0).bytes(45 * MIB)
    outs = whole_queue()
    results = results_in(outs[-1])
    assert log_of(outs[-1])[-1]["step"] == results["steps"]
    assert results["steps"] * simulated_gpu.BATCH / simulated_gpu.IMAGES_PER_SECOND > 10 * 60
    assert machine.compiled == {("lean_gpu", None), (None, "mixed")}
    for name in ("recipe", "default"):
        measured = [results[name][key] for key in ("images_per_second", "compile_seconds", "peak_bytes")]
        assert measured == [2800, pytest.approx(120, abs=1), 7]
    assert [results[name]["status"] for name in ("recipe plan", "fp32", "bf16", "sample", "decompress")] == [0] * 5
    assert (results["audit"]["cut_short"], results["audit"]["result"]) == (True, ["PASS  the first check"])
    assert [bool(log_of(out)) and joined_weights(out) == machine.weights for out in outs[2:]] == [True, True]


@pytest.mark.parametrize("name", ["recipe train", "recipe", "default train", "recipe sample", "train 1", "fp32"])
def test_a_dead_worker_ends_only_its_own_step(name, whole_queue, machine):
    machine.kills[name] = 20
    out = whole_queue()[-1]
    results = results_in(out)
    assert not machine.kills
    assert (log_of(out)[-1]["step"], results["bf16"]["status"]) == (results["steps"], 0)


def test_the_first_step_is_tried_again_if_nothing_trained(gpu, whole_queue, machine, tmp_path):
    machine.kills = {"recipe train": 1, "default train": 1}
    with pytest.raises(SystemExit, match="neither model trained"):
        gpu("queue", tmp_path / "out", f"--state={tmp_path / 'state'}", f"--inbox={tmp_path / 'inbox'}")
    assert results_in(whole_queue()[-1])["default"]["images_per_second"] == 2800


@pytest.mark.parametrize(("slowdown", "is_complete"), [(1.15, True), (2, False)])
def test_a_run_that_is_slower_than_its_trial_is_still_scored(slowdown, is_complete, whole_queue, machine):
    machine.slowdown = slowdown
    out = whole_queue()[-1]
    results = results_in(out)
    assert (log_of(out)[-1]["step"] == results["steps"], results["fp32"]["status"]) == (is_complete, 0)


def test_weights_that_cannot_come_back_do_not_crowd_out_the_results(whole_queue, machine):
    machine.weights = bytes(70 * MIB)
    names = {path.name for path in whole_queue("--recipe=default")[-1].iterdir()}
    assert names == {"results.json", "metrics.jsonl", "samples.png", "log.txt"}


def test_each_step_also_runs_alone(gpu, machine, tmp_path):
    with pytest.raises(SystemExit, match="there is no run"):
        gpu("score", tmp_path)
    gpu("runs", tmp_path, "--minutes=4", "--dataset=photos", "--precisions=bf16", "--no-audit")
    assert list(results_in(tmp_path, "runs")) == ["bf16 train", "bf16 resume", "bf16 evaluate", "bf16 sample"]
    gpu("speed", tmp_path, "--precisions=mixed")
    speeds = results_in(tmp_path, "speed")
    assert [speeds[name]["images_per_second"] for name in ("mixed", "deterministic")] == [2800, 2800]
    assert [speeds[name]["status"] for name in ("sampling", "plan")] == [0, 0]
    began = machine.now
    for _ in range(2):
        gpu("train", tmp_path, "--minutes=9", "--total_minutes=17", "--config=speedrun")
    assert results_in(tmp_path, "train")["train"]["status"] == 0
    assert 14 * 60 < machine.now - began < 17 * 60
    gpu("score", tmp_path, "--minutes=2")
    assert results_in(tmp_path, "score").keys() == {"evaluate", "fp32", "bf16", "weights", "audit"}
    assert (tmp_path / "model.safetensors.bz2").read_bytes() == machine.weights


# Its child ignores SIGTERM, keeps its output open, and holds a lock for as long as it lives.
PARENT = """
import fcntl, os, signal, sys, time
fcntl.flock(lock := open(sys.argv[1], "w"), fcntl.LOCK_EX)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("PASS  the first check", flush=True)
if os.fork() and sys.argv[2] == "dies":
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(120)
"""


@pytest.mark.parametrize("parent", ["hangs", "dies"])
def test_a_step_leaves_its_output_and_no_process(parent, script, tmp_path):
    command = [sys.executable, "-c", PARENT, tmp_path / "lock", parent]
    ended = script("deadlines").run(command, time.time() + 3, tmp_path / "log", os.environ)
    assert (ended.status, ended.cut_short, ended.output) == (-9, parent == "hangs", "PASS  the first check\n")
    with filelock.FileLock(tmp_path / "lock", timeout=30):
        pass


def test_nothing_starts_after_its_deadline_or_an_interruption(script, tmp_path):
    deadlines = script("deadlines")
    assert deadlines.run(["absent"], time.time(), tmp_path / "log", {}).status is None
    deadlines.interrupted.set()
    assert deadlines.run(["absent"], time.time() + 60, tmp_path / "log", {}).status is None


def test_the_queue_brings_back_a_real_runs_scores_and_weights(tiny, tmp_path):
    out, state, inbox = tmp_path / "out [1]", tmp_path / "state", tmp_path / "inbox"
    inbox.mkdir()
    with zipfile.ZipFile(inbox / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "from pixelcnn.config import default_config as get_config")
    (tmp_path / "recipe.py").write_text("from carried import get_config")
    options = f"--state={state}", f"--inbox={inbox}", f"--recipe={tmp_path / 'recipe.py'}", "--topology=none"
    flags = *tiny, "--precision=fp32", "--checkpoint_every_steps=100", "--eval_every_steps=100"
    ended = finish(start("queue", out, *options, "--no-audit", *flags, program=[ROOT / "scripts/gpu.py"]))
    assert (ended.status, "The queue has ended" in ended.out) == (0, True), ended

    results = results_in(out)
    assert {name for name, result in results.items() if result["status"] != 0} == {"recipe plan", "default plan"}
    assert "the topology must be" in results["recipe plan"]["log"][-1]
    assert min(results[name]["images_per_second"] for name in ("recipe", "default")) > 0
    assert log_of(out)[-1]["test_bpd"] == results["fp32"]["result"]["bpd"] != results["bf16"]["result"]["bpd"]
    (tmp_path / "model.safetensors").write_bytes(bz2.decompress(joined_weights(out)))
    small, exact = (jax.tree.leaves(pixelcnn.load(x).params) for x in (tmp_path / "model.safetensors", state / "run"))
    np.testing.assert_allclose(*(np.concatenate([*map(np.ravel, x)]) for x in (small, exact)), rtol=2**-8)


@pytest.mark.parametrize("channels", [1, 3])
def test_parcels_give_back_every_image_or_say_that_one_is_missing(channels, script, tmp_path):
    parcels, images = script("parcels"), smooth_images(460, (6, 8, channels))
    np.savez(tmp_path / "data.npz", x_train=images[:450], x_test=images[450:])
    parcels.pack(str(tmp_path / "data.npz"), str(tmp_path / "parcel"), 2)
    parcels.unpack(tmp_path / "back.npz", [tmp_path / "parcel-2.zip", tmp_path / "parcel-1.zip"])
    with np.load(tmp_path / "back.npz") as back:
        np.testing.assert_array_equal(np.concatenate([back["x_train"], back["x_test"]]), images)
    with pytest.raises(SystemExit, match="2 of 4"):
        parcels.unpack(tmp_path / "back.npz", [tmp_path / "parcel-1.zip"])
    with pytest.raises(SystemExit, match="not a whole parcel"):
        parcels.unpack(tmp_path / "back.npz", [tmp_path / "data.npz"])

"""`pixelcnn.train`, `--resume` and `--step=best`."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import signal

import numpy as np
import optax
import pytest

import pixelcnn
from pixelcnn import registry
from pixelcnn.storage import checkpoints
from pixelcnn.storage.run_directory import RunDirectory
from tests.support import TINY, assert_same_run, log_of, saved_steps, succeed


def arrays_of(path):
    with np.load(path) as data:
        return dict(data)


def test_it_is_the_command_s_run_from_arrays_and_gives_each_line_to_the_callback(unbroken, tiny_data, cli, tmp_path):
    lines, before = [], [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    model = pixelcnn.train(TINY, dataset=arrays_of(tiny_data), workdir=tmp_path, callback=lines.append)
    assert_same_run(tmp_path, unbroken)
    assert (model.step, lines) == (12, log_of(tmp_path, timings=True))
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
    assert cli("evaluate", tmp_path, "--json").json()["bpd"] == lines[-1]["test_bpd"]

    held = sorted(tmp_path.iterdir())
    with pytest.raises(pixelcnn.UserError, match="a different run"):
        pixelcnn.train(TINY, dataset=(arrays_of(tiny_data)["x_train"], np.arange(40) % 2), workdir=tmp_path)
    reshaped = {name: x.reshape(-1, 4, 16, 3) if x.ndim == 4 else x for name, x in arrays_of(tiny_data).items()}
    with pytest.raises(pixelcnn.UserError, match="a different run"):
        pixelcnn.train(TINY, dataset=reshaped, workdir=tmp_path)
    assert sorted(tmp_path.iterdir()) == held
    moved = tmp_path.rename(f"{tmp_path}-moved")
    assert cli("evaluate", moved, "--json").json()["bpd"] == lines[-1]["test_bpd"]


def test_a_refused_job_neither_adds_nor_removes_a_file_even_for_a_moment(tiny_data, tmp_path):
    with RunDirectory(tmp_path).locked():
        before = tmp_path.stat().st_mtime_ns
        with pytest.raises(pixelcnn.UserError, match="another job"):
            pixelcnn.train(TINY, dataset=arrays_of(tiny_data), workdir=tmp_path)
        assert tmp_path.stat().st_mtime_ns == before


def test_saves_in_several_threads_are_all_whole(tmp_path):
    def save(number):
        run, content = RunDirectory(tmp_path / str(number)), {"x": np.float32([number])}
        with contextlib.closing(checkpoints.Writer(run, checkpoints.Retention(2, []))) as writer:
            for step in range(3):
                writer.save(step, dict.fromkeys(checkpoints.ITEMS, content))
        return [checkpoints.read(run, step)["raw"]["x"].item() for step in run.saved_steps()]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(save, range(4))) == [[number] * 2 for number in range(4)]


@pytest.mark.parametrize("fault", [ZeroDivisionError, pixelcnn.UserError])
def test_ctrl_c_or_a_failing_callback_saves_and_raises_and_the_run_resumes(fault, unbroken, tiny_data, tmp_path):
    def callback(line):
        os.kill(os.getpid(), signal.SIGINT) if fault is pixelcnn.UserError else 1 / 0

    with pytest.raises(fault):
        pixelcnn.train(**TINY, dataset=tiny_data, workdir=tmp_path, callback=callback)
    assert 3 <= saved_steps(tmp_path)[-1] <= 5
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # where signal handlers cannot be set
        assert thread.submit(pixelcnn.train, resume=tmp_path).result().step == 12
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"num_step": 3}, "did you mean num_steps"),
        ({"config": "smal"}, "neither a file nor a preset"),
        ({"config": 3}, "a preset's name"),
        ({"dataset": [np.zeros((2, 2)), np.zeros((3, 3))]}, "one size"),
        ({"dataset": None}, "arrays of numbers"),
        ({"dataset": np.full((9, 8, 8, 3), 0.3333)}, "k/255"),
        ({"resume": "absent"}, "not a run directory"),
        ({"coordinator": "127.0.0.1:9", "num_processes": 2, "process_id": 0}, "one host"),
    ],
)
def test_a_mistake_raises_and_leaves_no_file(arguments, words, tmp_path):
    with pytest.raises(pixelcnn.UserError, match=words):
        pixelcnn.train(**arguments, workdir=tmp_path)
    assert not list(tmp_path.iterdir())


NOTEBOOK = """
import asyncio, json, logging, os, signal, sys
import jax, pixelcnn

def state():
    levels = [logging.getLogger(name).level for name in (None, "absl", "asyncio")]
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook
    return dict(jax.config.values), os.environ["XLA_FLAGS"], levels, logging.root.handlers[:], handlers

async def cell():
    before = state()
    for steps in (1, 3):
        pixelcnn.train(json.loads(sys.argv[1]), num_steps=steps)
    assert state() == before

asyncio.run(cell())
"""


@pytest.mark.slow
@pytest.mark.two_cpus
def test_in_a_notebook_it_gives_the_command_s_bits_and_changes_no_setting(tiny_data, tmp_path):
    """With none of the suite's compiler flags, since the command sets one that a notebook lacks."""
    settings = TINY | {"dataset": str(tiny_data), "prediction": "relative", "n_resolutions": 1, "num_steps": 3}
    settings |= {"log_every_steps": 1, "eval_every_steps": 1}
    plain = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}
    succeed(json.dumps(settings | {"workdir": f"{tmp_path}/a"}), program=("-c", NOTEBOOK), env=plain)
    succeed("train", *(f"--{name}={x}" for name, x in settings.items()), f"--workdir={tmp_path}/b", env=plain)
    lines = log_of(tmp_path / "a")
    del lines[1]["test_bpd_fp32"]  # step 1 was the last for a while
    (tmp_path / "a/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_resume_needs_no_other_flag_even_after_a_move(unbroken, run_copy, cli):
    shutil.rmtree(run_copy / "checkpoints/12")
    assert cli("train", f"--resume={run_copy}").out.strip() == str(run_copy)
    assert_same_run(run_copy, unbroken)
    assert cli("train", f"--resume={run_copy}", "--num_steps=13").status == 0
    assert (saved_steps(run_copy)[-1], saved_steps(unbroken)[-1]) == (13, 12)
    cli("train", f"--resume={run_copy}", "--seed=1").assert_refused("seed was 0")
    cli("train", f"--resume={run_copy}", "--config=small").assert_refused("own settings")
    cli("train", f"--resume={run_copy}", "--workdir=other").assert_refused("config.json")


def test_step_best_goes_by_validation_and_never_by_the_test_split(run_copy, cli, tmp_path):
    cli("evaluate", run_copy, "--step=best").assert_refused("validation_bpd")
    lines = [{"step": s, "test_bpd": t, "validation_bpd": v} for s, t, v in ((4, 5, 3.2), (8, 4, 3.1), (12, 3, 3.3))]
    (run_copy / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert cli("evaluate", run_copy, "--step=best", "--json").json()["step"] == 8
    shutil.rmtree(run_copy / "checkpoints/8")
    assert "its checkpoint is gone" in cli("export", run_copy, tmp_path / "x.safetensors", "--step=best").err
    assert pixelcnn.load(tmp_path / "x.safetensors").step == pixelcnn.load(run_copy, step="best").step == 4
    cli("evaluate", tmp_path / "x.safetensors", "--step=best").assert_refused("model file")


@pytest.mark.slow
def test_a_part_that_is_registered_anew_is_the_one_that_trains(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setitem(registry._PARTS, "optimizer", dict(registry._PARTS["optimizer"]))
    biases = []
    for rate in (0.0, 1.0):
        pixelcnn.register("optimizer", "mine")(lambda update, rate=rate: optax.sgd(rate))
        model = pixelcnn.train(TINY, dataset=tiny_data, optimizer="mine", num_steps=1, workdir=tmp_path / str(rate))
        biases.append(model.params["head"]["dense"]["bias"])
    assert (biases[0] != biases[1]).any()

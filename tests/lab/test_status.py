import json
import sys
import time

import pytest

import pixelcnn
from pixelcnn.data import cifar
from pixelcnn.lab import runs, status, sweep
from pixelcnn.storage import heartbeat
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import clock
from tests.support import TINY, finish, log_of, start, write_run

HOLD = """
import sys, time
from pixelcnn.storage import heartbeat, run_directory
run = run_directory.RunDirectory(sys.argv[1])
with run.locked(), heartbeat.beating(run, lambda: (150, 1000.0)):
    time.sleep(60)
"""
WITHOUT_JAX = "import sys; from pixelcnn.cli import main; main(); assert 'jax' not in sys.modules"


def test_a_study_shows_each_runs_state_progress_and_scores(cli, tmp_path):
    write_run(tmp_path, "a", [3.2, 3.0, 3.1], extra=[{"step": 300, "skipped_steps": 2}])
    write_run(tmp_path, "b", [3.3])
    write_run(tmp_path, "c\x1b[2J", [], extra=[{"step": 7, "diverged": True}])
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    keys = "state", "step", "steps", "seconds_left", "test_bpd", "best_test_bpd", "skipped_steps"
    assert [[run[key] for key in keys] for run in cli("status", tmp_path, "--json").json()["runs"]] == [
        ["finished", 300, 300, None, 3.1, 3.0, 2],
        ["stopped", 100, 300, None, 3.3, 3.3, 0],
        ["diverged", 7, 300, None, None, None, 0],
    ]
    shown = cli("status", tmp_path).out
    assert ("100 of 300 (33%)" in shown, "3.1000 (best 3.0000)" in shown, "\x1b" in shown) == (True, True, False)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    cli("status", tmp_path / "a", f"--against={tmp_path}").assert_refused("one run")


def test_a_killed_job_is_not_called_running_and_jax_is_never_imported(cli, tmp_path):
    run = write_run(tmp_path, "run", [3.3])
    job = start(run, program=("-c", HOLD))
    try:
        while not (run / "heartbeat.json").exists() and job.poll() is None:
            time.sleep(0.02)
        [row] = finish(start("status", run, "--json", program=("-c", WITHOUT_JAX))).json()["runs"]
    finally:
        job.kill()
        finish(job)
    assert (row["path"], row["state"], row["step"]) == (str(run), "running", 150)
    assert 900 < row["seconds_left"] < 1000
    [row] = cli("status", run, "--json").json()["runs"]
    assert (row["state"], row["step"], row["seconds_left"]) == ("stopped", 100, None)


@pytest.mark.parametrize(("age", "lives"), [(30, True), (90, False)])
def test_on_another_host_a_job_lives_while_its_heartbeat_is_fresh(age, lives, tmp_path):
    run = RunDirectory(tmp_path)
    run.heartbeat_file.write_text(
        json.dumps({"time": time.time() - age, "step": 5, "seconds_left": None, "host": "far"})
    )
    assert bool(heartbeat.of_living_job(run)) == lives


def test_a_real_job_is_running_until_it_ends_and_logs_its_time_left(unbroken, tiny_data, tmp_path):
    def look(line):
        states.append(status.of(*runs.find([str(tmp_path)], "validation_bpd")[0])["state"])

    states = []
    pixelcnn.train(TINY, dataset=str(tiny_data), workdir=str(tmp_path), callback=look)
    assert states == ["running"] * 5 + ["finished"]
    assert all(line["seconds_left"] > 0 for line in log_of(tmp_path, timings=True) if "train_bpd" in line)
    assert not (tmp_path / "heartbeat.json").exists()


def test_the_time_left_skips_the_first_step_and_counts_the_evaluations_to_come(monkeypatch):
    class Job:
        settings, total_steps, steps_in_an_evaluation = pixelcnn.config.Settings(eval_every_steps=40), 100, 10

    ticks = iter([0, 0, 50, 52, 54])
    monkeypatch.setattr(clock, "time", type(sys)("time"))
    clock.time.perf_counter = ticks.__next__
    timer, found = clock.Clock(Job), []
    timer.start(38)
    for step in (39, 40, 41):
        timer.count_step(step)
        found.append(timer.seconds_left())
    assert found == [None, 2 * (60 + 3 * 10), 2 * (59 + 2 * 10)]


@pytest.mark.parametrize(
    ("batch_size", "data", "gap", "images", "note"),
    [
        (160, "same", 3.5 - 3.8, 32_000, None),
        (240, "same", 3.0 - (3.8 + 3.2) / 2, 48_000, "interpolated"),
        (8, "same", None, None, "no test scores yet"),
        (320, "other", None, None, "different data"),
    ],
)
def test_runs_are_compared_after_as_many_images(batch_size, data, gap, images, note, cli, tmp_path):
    ours = write_run(tmp_path, "tpu", [4.0, 3.5 if batch_size == 160 else 3.0], data, batch_size=batch_size)
    theirs = write_run(tmp_path, "gpu", [3.8, 3.2], batch_size=320)
    [row] = cli("status", ours, f"--against={theirs}", "--json").json()["runs"]
    assert (row["gap"], row["gap_images"]) == (pytest.approx(gap), images)
    assert note in row["gap_note"] if note else row["gap_note"] is None


@pytest.mark.parametrize("command", ["status", "report"])
def test_published_figures_stand_only_beside_runs_that_can_be_compared(command, cli, tmp_path):
    losses = [{"step": step, "train_bpd": x} for step, x in ((100, 5.0), (200, 4.0), (300, 3.0))]
    for name, settings in {
        "paper": {},
        "lean": {"network": "lean"},
        "flips": {"flip": True},
        "5": {"n_bits": 5},
    }.items():
        write_run(tmp_path, name, [3.5], cifar.TEST_HASH, extra=losses, **settings)
    write_run(tmp_path, "other", [3.5], extra=losses)
    write_run(tmp_path, "tuned", [3.5], cifar.TEST_HASH, init_from="cifar10-small")
    found = {point["name"]: point for point in cli(command, tmp_path, "--json").json()["published"]}
    assert (found["PixelCNN++"]["bpd"], found["PixelCNN++"]["runs"]) == (2.92, {"lean": 3.5, "paper": 3.5})
    assert found["Training loss in epoch 1"]["runs"] == {"paper": pytest.approx((100 * 5 + 56 * 4) / 156)}
    assert "Training loss in epoch 2" not in found  # which ends at step 312
    shown = cli(command, tmp_path).out
    assert ("+0.5800" in shown, "arXiv:1701.05517" in shown) == (True, True)


def test_a_sweep_names_an_unset_value_as_it_is_typed_unless_the_folder_exists(tmp_path):
    (tmp_path / "clip_norm=None,seed=1").mkdir()
    found = [one["workdir"] for one in sweep.combinations({"clip_norm": [None]}, range(2), str(tmp_path))]
    assert found == [f"{tmp_path}/clip_norm=none,seed=0", f"{tmp_path}/clip_norm=None,seed=1"]


def test_a_score_at_step_0_is_not_progress_that_would_fix_the_settings(tmp_path):
    logs = {"tuned": [{"step": 0, "test_bpd": 3.0}], "trained": [{"step": 0, "test_bpd": 3.0}, {"step": 1}]}
    assert [RunDirectory(write_run(tmp_path, x, [], extra=logs[x])).has_progress() for x in logs] == [False, True]

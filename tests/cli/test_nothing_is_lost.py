"""Under default settings, no command replaces or deletes what is the user's, and no run forgets what it was."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import pixelcnn
from pixelcnn import console
from pixelcnn.data import cifar
from pixelcnn.inference import scoring
from pixelcnn.storage import model_file, models
from tests.support import TINY, change_json, log_of, save_folder, saved_steps, smooth_images, state_of, write_run


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("compress p/00000.png out/a.pxc", "a.pxc"),
        ("compress p out", "00001.pxc"),
        ("decompress a.pxc out/a.png", "a.png"),
        ("evaluate {run} --dataset=p --heatmaps=out", "00003.png"),
        pytest.param("sample {run} --output=out", "00002.png", marks=pytest.mark.slow),
        pytest.param("report {run} --figures=out", "test_bpd.pdf", marks=pytest.mark.slow),
    ],
)
def test_a_file_is_replaced_only_with_overwrite(command, target, unbroken, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_folder(tmp_path, {"p": [np.full((8, 8, 3), level, np.uint8) for level in range(11)], "out": []})
    (tmp_path / "a.pxc").write_bytes(pixelcnn.compress(np.zeros((2, 2), np.uint8)))
    (tmp_path / "out" / target).write_bytes(precious := b"Software\0pixelcnn")
    cli(*command.format(run=unbroken).split()).assert_refused(target, "--overwrite")
    assert [path.read_bytes() for path in tmp_path.glob("out/*")] == [precious]
    assert cli(*command.format(run=unbroken).split(), "--overwrite").status == 0
    assert (tmp_path / "out" / target).read_bytes() != precious


@pytest.mark.parametrize(
    "command", ["evaluate run --heatmaps=p/maps", "sample run --output=p/grid.png", "sample run --output=p/new/"]
)
def test_an_output_that_would_become_a_runs_data_is_refused(command, run_copy, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_folder(tmp_path / "p", {"": smooth_images(11)})
    change_json(run_copy / "config.json", lambda config: config | {"dataset": str(folder)})
    cli(*command.split(), "--overwrite").assert_refused("part of that data")
    assert len([*folder.iterdir()]) == 11


def test_a_resumed_run_keeps_the_settings_that_are_not_given_again(tiny, cli, tmp_path):
    flags = [flag for flag in tiny if "checkpoint_every" not in flag] + [f"--workdir={tmp_path}"]
    assert cli("train", *flags, "--keep_checkpoints=20", "--checkpoint_every_steps=1", "--num_steps=5").status == 0
    assert cli("train", *flags, "--num_steps=7").status == 0
    assert saved_steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7]
    assert cli("train", *flags, "--num_steps=8", "--keep_checkpoints=3").status == 0
    assert saved_steps(tmp_path) == [6, 7, 8]


def test_a_run_whose_checkpoints_are_missing_keeps_its_log(unbroken, run_copy, tiny, cli):
    shutil.rmtree(run_copy / "checkpoints")
    cli("train", *tiny, f"--workdir={run_copy}").assert_refused("checkpoints are missing")
    assert log_of(run_copy, timings=True) == log_of(unbroken, timings=True)

    first_line = (run_copy / "metrics.jsonl").read_text().splitlines(keepends=True)[0]
    (run_copy / "metrics.jsonl").write_text(first_line)  # as if it was killed before its first save
    assert cli("train", *tiny, f"--workdir={run_copy}").status == 0
    assert (run_copy / "damaged/metrics-1.jsonl").read_text() == first_line


@pytest.mark.parametrize("is_older", [False, True])
def test_an_edit_of_the_recipe_in_config_json_is_refused(is_older, run_copy, cli):
    if is_older:
        change_json(run_copy / "run.json", lambda record: {key: x for key, x in record.items() if key != "recipe"})
    change_json(run_copy / "config.json", lambda config: config | {"learning_rate": 0.5, "num_steps": 14})
    cli("train", f"--resume={run_copy}").assert_refused("was edited", "learning_rate", "branch")
    assert saved_steps(run_copy) == [4, 8, 12]


def test_an_edit_of_a_linear_runs_length_is_refused(tiny, cli, tmp_path):
    assert cli("train", *tiny, "--schedule=linear", "--num_steps=2", f"--workdir={tmp_path}").status == 0
    change_json(tmp_path / "config.json", lambda config: config | {"num_steps": 4})
    cli("train", f"--resume={tmp_path}").assert_refused("was edited", "num_steps=4")


@pytest.mark.slow
def test_an_update_that_is_not_finite_is_skipped_and_never_saved(tiny, cli, tmp_path):
    result = cli("train", *tiny, f"--workdir={tmp_path}", "--learning_rate=1e30", "--weight_decay=1e30")
    result.assert_refused("diverged at step 10", "update")
    assert all(np.isfinite(x).all() for step in (4, 8) for x in state_of(tmp_path, step).values())


def test_weights_and_scores_that_are_not_finite_are_errors(unbroken, tiny_data, cli, tmp_path, monkeypatch):
    saved = models.open_model(unbroken)
    saved.weights["ema"]["head/dense/bias"] = saved.weights["ema"]["head/dense/bias"] * np.nan
    model_file.write(tmp_path / "m.safetensors", saved)
    cli("evaluate", tmp_path / "m.safetensors", f"--dataset={tiny_data}").assert_refused("not finite")
    cli("export", tmp_path / "m.safetensors", tmp_path / "n.safetensors").assert_refused("not finite")
    monkeypatch.setattr(scoring, "batches", lambda *_: iter([np.full((11, 8, 8), np.inf, np.float32)]))
    cli("evaluate", unbroken).assert_refused("not finite")


@pytest.mark.parametrize("command", ["status", "report"])
def test_one_unreadable_run_does_not_hide_the_others(command, cli, tmp_path):
    write_run(tmp_path, "good", [3.2, 3.1, 3.0])
    (write_run(tmp_path, "bad", [3.2]) / "run.json").write_text("")
    found = cli(command, tmp_path, "--json").json()
    assert ([run["name"] for run in found["runs"]], "bad/run.json" in found["notes"][-1]) == (["good"], True)


def test_a_killed_run_shows_the_step_that_it_will_resume_from(cli, tmp_path):
    (write_run(tmp_path, "a", [], extra=[{"step": 50}]) / "checkpoints/7").mkdir(parents=True)
    assert [(run["state"], run["step"]) for run in cli("status", tmp_path, "--json").json()["runs"]] == [("stopped", 7)]


def test_sigterm_leaves_no_unfinished_file(tmp_path):
    script = """if True:
        import signal
        from pixelcnn import cli, files
        def write(*_):
            with files.replacing("a.npy"):
                signal.raise_signal(signal.SIGTERM)
        cli._dispatch = write
        cli.main([])"""
    status = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode
    assert (status, [*tmp_path.iterdir()]) == (128 + signal.SIGTERM, [])


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--schedule=linear --lr_decay=0.9", "lr_decay"), ("--epsilon=1e-50", "epsilon"), ("--epsilon=1e50", "epsilon")],
)
def test_a_setting_that_would_not_do_what_it_says_is_refused(flags, words, tiny, cli, tmp_path):
    cli("train", *tiny, *flags.split(), f"--workdir={tmp_path}").assert_refused(words)


def test_a_stored_run_with_such_a_setting_still_opens(cli, tmp_path):
    write_run(tmp_path, "a", [3.2], schedule="linear", lr_decay=0.9, epsilon=1e-50)
    assert cli("report", tmp_path, "--json").json()["runs"][0]["last_value"] == 3.2


def test_a_length_below_the_runs_step_is_refused(run_copy):
    with pytest.raises(pixelcnn.UserError, match=r"num_steps=5 .* step 12"):
        pixelcnn.train(resume=run_copy, num_steps=5)
    assert json.loads((run_copy / "config.json").read_text())["num_steps"] == TINY["num_steps"]


def test_any_time_can_be_shown():
    assert console.duration(1e300) == console.duration(float("inf")) == "999999999 days, 0:00:00"


@pytest.mark.parametrize("help_", [{"crop_size": 24}, {"leaked": 5}, {}])
def test_only_a_plain_run_reaches_the_published_score(help_, cli, tmp_path):
    facts = {"hash": "a", "test_hash": cifar.TEST_HASH, "test_in_train": help_.pop("leaked", 0)}
    write_run(tmp_path, "a", [3.0, 2.9, 2.8], record={"data": facts}, **help_)
    reached = cli("report", tmp_path, "--json").json()["runs"][0]["reached_published_at"]
    assert reached == (None if help_ or facts["test_in_train"] else 200)

"""Signals, damage and full disks."""

import json
import os
import resource
import shutil
import signal

import orbax.checkpoint as ocp
import pytest

from pixelcnn.inference import scoring
from pixelcnn.storage import checkpoints
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import hooks
from pixelcnn.training.job import Job
from tests.support import assert_same_run, finish, log_of, saved_steps, slow_except, start, wait_for


def flip_bits(folder):
    """In every copy of the weights, since Orbax keeps some that it never reads again."""
    for path in (folder / "ema").rglob("d/*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = {
    "flipped": flip_bits,
    "truncated": lambda folder: [os.truncate(path, 100) for path in (folder / "raw").rglob("d/*")],
    "metadata": lambda folder: os.truncate(folder / "training/_METADATA", 50),
    "no manifest": lambda folder: [path.unlink() for path in (folder / "ema").rglob("manifest.ocdbt")],
    "no arrays": lambda folder: shutil.rmtree(folder / "ema/ocdbt.process_0"),
    "renamed key": lambda folder: replace_in(folder / "ema/_METADATA", "key_metadata", "key_metadatb"),
    "half": lambda folder: shutil.rmtree(folder / "training"),
    "empty": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
    "mismatched": lambda folder: (shutil.rmtree(folder / "ema"), shutil.copytree(folder / "raw", folder / "ema")),
}


@pytest.mark.parametrize("kind", slow_except(DAMAGE, "flipped"))
def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_on(kind, unbroken, run_copy, tiny, cli):
    DAMAGE[kind](run_copy / "checkpoints/12")
    result = cli("train", *tiny, f"--workdir={run_copy}")
    assert "warning: checkpoint" in result.err
    assert "Resuming from step 8" in result.err
    assert (run_copy / "damaged/12-1").is_dir()
    assert_same_run(run_copy, unbroken)


def test_evaluating_passes_over_damage_without_touching_it(run_copy, cli):
    flip_bits(run_copy / "checkpoints/12")
    result = cli("evaluate", run_copy, "--json")
    assert (result.json()["step"], "damaged" in result.err) == (8, True)
    cli("evaluate", run_copy, "--step=12").assert_refused("damaged")
    assert saved_steps(run_copy) == [4, 8, 12]


def test_a_run_with_no_whole_checkpoint_is_not_restarted_from_zero(unbroken, run_copy, tiny, cli):
    for step in (4, 8, 12):
        DAMAGE["half"](run_copy / "checkpoints" / str(step))
    cli("train", *tiny, f"--workdir={run_copy}").assert_refused("none of the 3 checkpoints")
    assert log_of(run_copy) == log_of(unbroken)


def test_a_job_that_cannot_read_back_its_first_checkpoint_stops(tiny, cli, tmp_path, monkeypatch):
    def write_badly(writer, step, content, real=checkpoints.Writer._write):
        real(writer, step, content)
        DAMAGE["no arrays"](tmp_path / f"checkpoints/{step}")

    monkeypatch.setattr(checkpoints.Writer, "_write", write_badly)
    cli("train", *tiny, f"--workdir={tmp_path}").assert_refused("cannot read back", "checkpoints/4")
    assert saved_steps(tmp_path) == [4]


def test_a_second_job_is_refused_and_an_evaluation_is_not(run_copy, tiny, cli):
    with RunDirectory(run_copy).locked():
        cli("train", *tiny, f"--workdir={run_copy}").assert_refused("another job")
        assert cli("evaluate", run_copy, "--json").json()["step"] == 12


@pytest.mark.slow
def test_a_disk_that_takes_no_more_stops_the_run_and_harms_nothing(unbroken, run_copy, tiny, cli):
    shutil.rmtree(run_copy / "checkpoints/12")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    finish(start("train", *tiny, f"--workdir={run_copy}", preexec_fn=limit)).assert_refused("cannot save", "too large")
    assert saved_steps(run_copy) == [4, 8]
    assert cli("train", *tiny, f"--workdir={run_copy}").status == 0
    assert_same_run(run_copy, unbroken)


def signalled_evaluation(*_):
    signal.raise_signal(signal.SIGINT)
    yield None
    raise AssertionError("the evaluation went on")


def signalled_seventh_batch(self, step, real=Job.batch):
    if step == 7:
        signal.raise_signal(signal.SIGTERM)
    return real(self, step)


@pytest.mark.parametrize(
    ("replacement", "step"),
    [((scoring, "batches", signalled_evaluation), 6), ((Job, "batch", signalled_seventh_batch), 7)],
    ids=["in an evaluation", "between steps"],
)
def test_a_signal_saves_that_step_and_resuming_makes_up_the_rest(replacement, step, unbroken, tiny, cli, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*replacement)
        assert cli("train", *tiny, f"--workdir={tmp_path}").status == 75
    assert saved_steps(tmp_path) == [4, step]
    assert cli("train", *tiny, f"--workdir={tmp_path}").status == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_signals_stop_a_real_process_before_and_after_its_first_step(unbroken, tiny, cli, tmp_path):
    for phase, number, saves in (("initialisation", signal.SIGINT, False), ("step 3", signal.SIGTERM, True)):
        process = start("train", *tiny, f"--workdir={tmp_path}")
        wait_for(process, phase)
        process.stderr.close()  # as when Ctrl-C also ends the `tee` that it writes to
        process.send_signal(number)
        assert (process.wait(timeout=400), bool(saved_steps(tmp_path))) == (75, saves)
    assert "Resuming from step" in cli("train", *tiny, f"--workdir={tmp_path}").err
    assert_same_run(tmp_path, unbroken)


def test_resuming_at_another_microbatch_size_is_pointed_out(run_copy, tiny, cli):
    record = json.loads((run_copy / "run.json").read_text())
    (run_copy / "run.json").write_text(json.dumps(record | {"microbatch_size": 2}))
    assert "--microbatch_size=2" in cli("train", *tiny, f"--workdir={run_copy}").err


def test_a_missing_temporary_folder_is_not_taken_for_damage(run_copy, tiny, cli, tmp_path):
    with pytest.MonkeyPatch.context() as patch:  # pytest needs the folder as soon as the test ends
        patch.setattr("tempfile.tempdir", f"{tmp_path}/gone")
        cli("train", *tiny, f"--workdir={run_copy}").assert_refused("cannot read checkpoint", "TMPDIR")
    assert saved_steps(run_copy) == [4, 8, 12]


def test_a_fault_of_the_disk_is_not_taken_for_damage(run_copy, tiny, cli, monkeypatch):
    def fail(_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr("orbax.checkpoint.utils.is_checkpoint_finalized", fail)
    cli("train", *tiny, f"--workdir={run_copy}").assert_refused("cannot read checkpoint", "Input/output")
    assert saved_steps(run_copy) == [4, 8, 12]


@pytest.mark.parametrize(
    "status", ["DEADLINE_EXCEEDED: ", "ABORTED: ", "INTERNAL: ", "UNAVAILABLE: ", "FAILED_PRECONDITION: HTTP 412 ", ""]
)
def test_a_fault_that_proves_no_damage_moves_nothing(status, run_copy, tiny, cli, monkeypatch):
    def fail_once(*arguments, real=ocp.PyTreeCheckpointHandler.restore):
        monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", real)
        raise ValueError(f"{status}Error reading the object")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", fail_once)
    cli("train", *tiny, f"--workdir={run_copy}").assert_refused("cannot read checkpoint", status)
    assert saved_steps(run_copy) == [4, 8, 12]


def test_a_step_is_saved_whole_before_it_is_scored_or_sampled(tiny, cli, tmp_path, monkeypatch):
    seen = []

    def crash(*_, **__):
        seen.append(saved_steps(tmp_path))
        raise SystemExit(137)

    flags = *tiny, f"--workdir={tmp_path}", "--eval_every_steps=7", "--sample_every_steps=5"
    monkeypatch.setattr(hooks, "draw_grid", crash)
    monkeypatch.setattr(hooks, "scores", crash)
    assert [cli("train", *flags).status for _ in range(2)] == [137, 137]
    assert seen == [[4, 5], [4, 5, 7]]


def test_failing_samples_and_scores_cost_no_progress(unbroken, tiny, cli, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("RESOURCE_EXHAUSTED: no room")

    flags = *tiny, f"--workdir={tmp_path}", "--sample_every_steps=4"
    monkeypatch.setattr(hooks, "draw_grid", fail)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pixelcnn.parallel.devices.share", fail)
        result = cli("train", *flags)
    result.assert_refused("done and saved", "no room")
    assert "drawing samples failed" in result.err
    assert cli("train", *flags).status == 0
    assert log_of(tmp_path)[-1] == log_of(unbroken)[-1]

import shutil
import signal

import numpy as np
import pytest

from pixelcnn.lab import sweep
from pixelcnn.storage.models import describe
from tests.support import assert_same_run, change_json, finish, start, wait_for


@pytest.mark.two_cpus
@pytest.mark.slow
def test_a_sweep_does_only_what_is_missing_and_goes_on_past_a_failure(unbroken, tiny, cli, tmp_path):
    flags = [flag for flag in tiny if not flag.startswith("--batch_size")]
    sweep = "sweep", *flags, f"--workdir={tmp_path}"
    process = start(*sweep, "--vary=batch_size=8", "--seeds=1")
    wait_for(process, "step 3")
    process.send_signal(signal.SIGTERM)
    assert finish(process).status == 75

    result = cli(*sweep, "--vary=batch_size=7,8", "--seeds=2")  # two devices cannot share 7
    result.assert_refused("2 of 4 runs failed", "batch_size=7,seed=1")
    assert "Resuming" in (tmp_path / "batch_size=8,seed=0/train.log").read_text()
    assert_same_run(tmp_path / "batch_size=8,seed=0", unbroken)

    assert "2 done, 0 to do" in cli(*sweep, "--vary=batch_size=8", "--seeds=2").err
    report = cli("report", tmp_path, "--json").json()
    assert "batch_size=7,seed=0 never began" in report["notes"][0]
    [group] = report["groups"]
    assert group["n"] == 2
    assert group["std"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary=precison=fp32"], "did you mean precision"),
        (["--vary=precision=fp32,fp8"], "fp8"),
        (["--vary=precision"], "SETTING=VALUE"),
        (["--vary=seed=1,2"], "--seeds"),
        (["--vary=precision=fp32", "--precision=bf16"], "both varied and set"),
        (["--seeds=1000000"], "more than 10,000"),
    ],
)
def test_a_wrong_sweep_starts_nothing(flags, words, cli, tmp_path):
    cli("sweep", f"--workdir={tmp_path}/sweep", *flags).assert_refused(words)
    assert not (tmp_path / "sweep").exists()


def finished_sweep(run, root, **changes):
    """The tiny run, as the one run of a sweep."""
    change_json(shutil.copytree(run, root / "seed=0") / "config.json", lambda config: config | changes)
    return "--seeds=1", f"--workdir={root}"


def test_a_sweep_whose_data_has_changed_is_not_called_done(unbroken, tiny, tiny_data, cli, tmp_path):
    data = shutil.copy(tiny_data, tmp_path / "data.npz")
    flags = *tiny, f"--dataset={data}", *finished_sweep(unbroken, tmp_path / "sweep", dataset=str(data))
    assert "1 done" in cli("sweep", *flags).err
    np.savez(data, **dict(np.load(data)) | {"x_train": np.load(data)["x_train"][::-1]})
    cli("sweep", *flags).assert_refused("data.npz has changed")


def test_a_run_is_not_done_once_it_is_given_more_patience(run_copy):
    settings = describe(run_copy).settings.replace(workdir=str(run_copy))
    assert [sweep.outcome(settings.replace(patience=x)) for x in (None, 3)] == ["finished", None]


def test_a_sweep_that_tunes_suggests_the_validation_report(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("pixelcnn.lab.sweep.run_here", lambda _: [])
    flags = "sweep", *tiny, f"--workdir={tmp_path}", "--validation_examples=4"
    assert cli(*flags, "--vary=beta1=0.8,0.9").err.endswith("--metric=validation_bpd\n")
    assert cli(*flags, "--vary=precision=fp32,bf16").err.endswith(f"report {tmp_path}\n")


def test_an_ablation_changes_one_setting_at_a_time(cli, tmp_path, monkeypatch):
    runs = []
    monkeypatch.setattr("pixelcnn.lab.sweep.run_here", runs.extend)
    cli(
        "sweep",
        f"--workdir={tmp_path}",
        "--ablate",
        "--seeds=1",
        "--vary=shortcuts=true,false",
        "--vary=n_resolutions=3,1,2",
    )
    assert [(run.n_resolutions, run.shortcuts) for run in runs] == [(3, True), (1, True), (2, True), (3, False)]


def test_a_run_s_log_is_written_as_it_goes(cli, tmp_path, monkeypatch):
    log = tmp_path / "seed=0/train.log"
    waits = f"echo one >&2; for i in $(seq 500); do grep -q one '{log}' && echo seen >&2 && exit; sleep 0.02; done"
    monkeypatch.setattr("pixelcnn.lab.sweep.command", lambda _: ["sh", "-c", waits])
    assert [cli("sweep", "--seeds=1", f"--workdir={tmp_path}").status for _ in range(2)] == [0, 0]
    assert log.read_text() == "one\nseen\n" * 2

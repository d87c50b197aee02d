import signal

import pytest

from tests.support import assert_same_run, finish, start, wait_for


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

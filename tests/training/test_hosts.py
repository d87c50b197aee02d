"""Real processes on loopback: 2 hosts of 2 CPU devices."""

import json
import signal

import numpy as np
import pytest

from pixelcnn.config import Settings
from pixelcnn.storage import trees
from pixelcnn.training import hosts
from tests.support import assert_same_run, finish, log_of, run_pair, saved_steps, start_pair, state_of, wait_for


def test_two_hosts_match_one_process_to_rounding(paired, unbroken):
    for ours, theirs in zip(log_of(paired), log_of(unbroken), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_signal_to_one_host_stops_both_and_loses_nothing(paired, tiny, tmp_path):
    flags = *tiny, f"--workdir={tmp_path}"
    pair = start_pair(*flags)
    wait_for(pair[0], "Compiling the training step")
    pair[1].send_signal(signal.SIGTERM)
    assert [finish(process).status for process in pair] == [75, 75]
    step = saved_steps(tmp_path)[-1]
    assert 0 < step < 12
    assert trees.checksum(state_of(tmp_path)) == trees.checksum(state_of(paired, step))
    assert [result.status for result in run_pair(*flags)] == [0, 0]
    assert_same_run(tmp_path, paired)


def test_their_checkpoint_resumes_on_one_host(paired, paired_to_step_8, tiny, cli):
    run = paired_to_step_8
    assert cli("train", *tiny, f"--workdir={run}").status == 0
    found = state_of(run)
    for name, expected in state_of(paired).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4, err_msg=name)
    [earlier] = json.loads((run / "run.json").read_text())["earlier"]
    assert (earlier["until_step"], earlier["devices"]["hosts"]) == (8, 2)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--seed=1", "disagree on seed"),
        ("--dataset=photos", "disagree on the data"),
        ("--workdir={}/b", "shared storage"),
    ],
)
def test_hosts_that_differ_are_told_so_at_the_start(flag, words, tiny, tmp_path):
    for result in run_pair(*tiny, f"--workdir={tmp_path}/a", second=[flag.format(tmp_path)]):
        result.assert_refused(words)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, False),  # a batch script's own shell
        ({"SLURM_STEP_NUM_TASKS": "8"}, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
    ],
)
def test_only_a_pod_or_srun_looks_for_a_cluster(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert hosts.in_cluster(Settings()) == expected

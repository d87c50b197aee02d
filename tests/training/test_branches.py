"""Runs whose length need not be known: a constant rate, a cool-down, and branches."""

import hashlib
import json
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import pixelcnn
from pixelcnn.config import Settings
from pixelcnn.data.batches import BEGINNING, batch_indices, epoch_order
from pixelcnn.training import recipe
from pixelcnn.training.layout import Layout
from pixelcnn.training.optimizer import learning_rate
from tests.conftest import run_here
from tests.support import TINY, assert_same_run, change_json, log_of, saved_steps, smooth_images, state_of


@pytest.fixture(scope="session")
def cooled(once, tiny):
    """The tiny run at a constant rate, which cools down from step 9."""
    flags = "--schedule=constant", "--cooldown_steps=4", "--log_every_steps=1"
    return once("cooled", lambda path: run_here("train", *tiny, *flags, f"--workdir={path}"))


def same_state(run, other, step=None):
    ours, theirs = state_of(run, step), state_of(other, step)
    return all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs)


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def test_a_constant_rate_falls_only_in_the_cool_down(cooled):
    rates = [line["learning_rate"] for line in log_of(cooled) if "learning_rate" in line]
    assert rates == pytest.approx([0.01] * 9 + [0.0075, 0.005, 0.0025])


def test_a_cool_down_over_all_steps_after_the_warm_up_is_the_linear_schedule():
    linear = Settings(schedule="linear", warmup_steps=5)
    constant = Settings(schedule="constant", warmup_steps=5, cooldown_steps=45)
    for step in range(1, 51):
        assert learning_rate(constant, step, 50) == pytest.approx(learning_rate(linear, step, 50))


def test_a_trunk_can_be_given_its_length_and_cool_down_later(cooled, tiny, cli, tmp_path):
    trunk = "--schedule=constant", "--log_every_steps=1", "--num_steps=6", f"--workdir={tmp_path}"
    assert cli("train", *tiny, *trunk).status == 0
    assert cli("train", f"--resume={tmp_path}", "--num_steps=12", "--cooldown_steps=4").status == 0
    assert same_state(tmp_path, cooled)


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        (12, ["--num_steps=13"]),
        (12, ["--cooldown_steps=0"]),
        (12, ["--num_steps=13", "--cooldown_steps=8"]),  # the same rate at step 12, and others before it
        (8, ["--cooldown_steps=6"]),
    ],
)
def test_resuming_refuses_a_cool_down_that_would_change_a_step_already_taken(saved, flags, cooled, cli, tmp_path):
    run = shutil.copytree(cooled, tmp_path / "run")
    if saved < 12:
        shutil.rmtree(run / "checkpoints/12")
    before = contents(run)
    cli("train", f"--resume={run}", *flags).assert_refused("cooldown_steps", "another learning rate")
    assert contents(run) == before


def test_a_branch_with_no_change_ends_as_its_parent_did_and_leaves_it_alone(run_copy, cli, tmp_path):
    before, branch = contents(run_copy), tmp_path / "branch"
    assert cli("train", f"--resume={run_copy}", "--step=4", f"--workdir={branch}").status == 0
    assert same_state(branch, run_copy)
    assert log_of(branch) == [line for line in log_of(run_copy) if line["step"] > 4]
    assert contents(run_copy) == before
    [origin] = json.loads((branch / "run.json").read_text())["branches"]
    assert origin["position"] == {"step": 4, "epoch": 0, "offset": 32, "images": 32}
    assert json.loads((branch / "config.json").read_text())["branch_from"] == str(run_copy)


def test_a_branch_can_cool_down_what_its_parent_did_not(cooled, tiny, tmp_path, cli):
    assert cli("train", *tiny, "--schedule=constant", "--log_every_steps=1", f"--workdir={tmp_path}/trunk").status == 0
    pixelcnn.train(resume=tmp_path / "trunk", step=8, workdir=str(tmp_path / "branch"), cooldown_steps=4)
    assert same_state(tmp_path / "branch", cooled)
    assert not same_state(tmp_path / "trunk", cooled)


def test_a_branch_resumes_without_its_parent(run_copy, cli, tmp_path):
    flags = f"--resume={run_copy}", "--step=4", "--learning_rate=0.003"
    for name in ("whole", "broken"):
        assert cli("train", *flags, f"--workdir={tmp_path / name}").status == 0
    assert not same_state(tmp_path / "whole", run_copy)
    shutil.rmtree(tmp_path / "broken/checkpoints/12")
    assert "Resuming from step 8" in cli("train", *flags, f"--workdir={tmp_path}/broken").err
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

    shutil.rmtree(run_copy)
    shutil.rmtree(tmp_path / "broken/checkpoints/12")
    assert cli("train", f"--resume={tmp_path}/broken").status == 0
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_a_branch_keeps_its_own_copy_of_arrays_from_python(tiny_data, tmp_path):
    pixelcnn.train(TINY, dataset=dict(np.load(tiny_data)), num_steps=4, workdir=str(tmp_path / "trunk"))
    pixelcnn.train(resume=tmp_path / "trunk", step=4, num_steps=5, workdir=str(tmp_path / "branch"))
    shutil.rmtree(tmp_path / "trunk")
    assert pixelcnn.train(resume=tmp_path / "branch", num_steps=6).step == 6


def test_a_decay_that_a_flag_overruled_does_not_hinder_a_branch_or_a_copy(run_copy, tmp_path):
    trunk, new = run_copy, str(tmp_path / "new")
    change_json(trunk / "config.json", lambda config: config | {"schedule": "constant", "lr_decay": 0.995})
    assert recipe.resolve(None, {"parent_step": 4, "workdir": new}, trunk).schedule == "constant"
    assert recipe.resolve(trunk / "config.json", {"workdir": new}).schedule == "constant"


@pytest.mark.slow
def test_a_branch_with_another_batch_size_goes_on_with_the_next_images(unbroken, cli, tmp_path, monkeypatch):
    seen, original = {}, Layout.batch

    def batch(self, settings, split, step, *rest):
        seen[step] = found = original(self, settings, split, step, *rest)
        seen["all"] = split.images()
        return found

    monkeypatch.setattr(Layout, "batch", batch)
    flags = "--step=4", "--batch_size=4", "--precision=bf16", "--num_epochs=2", f"--workdir={tmp_path}"
    assert cli("train", f"--resume={unbroken}", *flags).status == 0
    assert saved_steps(tmp_path)[-1] == 4 + 2 + 10
    expected = np.concatenate([epoch_order(0, 0, 40)[32:], epoch_order(0, 1, 40)])
    found = np.concatenate([seen[step].images.reshape(4, 8, 8, 3) for step in range(5, 17)])
    np.testing.assert_array_equal(found, seen["all"][expected])


@hypothesis.given(st.integers(7, 30), st.lists(st.tuples(st.integers(1, 7), st.integers(0, 12)), max_size=4))
def test_branches_of_branches_walk_through_each_epoch_once(examples, stages):
    start, epoch, left = BEGINNING, 0, list(epoch_order(3, 0, examples))
    for batch_size, steps in stages:
        for step in range(start.step + 1, start.step + steps + 1):
            if len(left) < batch_size:
                epoch += 1
                left = list(epoch_order(3, epoch, examples))
            assert list(batch_indices(3, step, examples, batch_size, start)) == left[:batch_size]
            del left[:batch_size]
        start = start.advanced_to(start.step + steps, examples, batch_size)
    assert start.images == sum(batch_size * steps for batch_size, steps in stages)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--step=5"], "no checkpoint at step 5, only at 4, 8, 12"),
        (["--step=12"], "raise num_steps"),
        (["--step=4", "--n_feature=6"], "cannot change n_feature"),
        (["--step=4", "--optimizer=lion"], "cannot change optimizer"),
        (["--step=4", "--validation_examples=8"], "cannot change validation_examples"),
        (["--step=4", "--cooldown_steps=13"], "cooldown_steps=13"),
        ([], "--step=N"),
    ],
)
def test_a_branch_that_cannot_be_is_refused_by_name(flags, words, unbroken, cli, tmp_path):
    cli("train", f"--resume={unbroken}", f"--workdir={tmp_path}/branch", *flags).assert_refused(words)
    assert not (tmp_path / "branch/checkpoints").exists()


def test_a_branch_needs_its_own_folder_and_its_parents_data(run_copy, cooled, cli, tmp_path):
    cli("train", f"--resume={run_copy}", "--step=4").assert_refused("--workdir=NEW")
    cli("train", f"--resume={cooled}", "--step=4", f"--workdir={run_copy}").assert_refused("a different run")
    cli("train", "--step=4").assert_refused("neither is given")
    images = smooth_images(51, seed=1)
    np.savez(tmp_path / "other.npz", x_train=images[:40], x_test=images[40:])
    flags = "--step=4", f"--dataset={tmp_path}/other.npz", f"--workdir={tmp_path}/branch"
    cli("train", f"--resume={run_copy}", *flags).assert_refused("parent's data", "other.npz")


def test_fine_tuning_starts_from_the_chosen_step(unbroken, tiny, cli, tmp_path):
    flags = f"--init_from={unbroken}", "--step=4", "--num_steps=1", f"--workdir={tmp_path}/first"
    assert cli("train", *tiny, *flags).status == 0
    assert log_of(tmp_path / "first")[0]["test_bpd"] == cli("evaluate", unbroken, "--step=4", "--json").json()["bpd"]
    # The step belongs to the model that it was given with.
    flags = f"--config={tmp_path}/first/config.json", f"--init_from={unbroken}", f"--workdir={tmp_path}/second"
    assert cli("train", *flags).status == 0
    assert log_of(tmp_path / "second")[0]["test_bpd"] == log_of(unbroken)[-1]["test_bpd"]


@pytest.mark.slow
def test_a_sweep_of_branches_is_compared_seed_by_seed(unbroken, cli, tmp_path):
    flags = f"--resume={unbroken}", "--step=8", "--vary=learning_rate=0.01,0.001", "--seeds=2", f"--workdir={tmp_path}"
    assert cli("sweep", *flags).status == 0
    runs = [path.parent for path in tmp_path.rglob("run.json")]
    assert sorted(same_state(run, unbroken) for run in runs) == [False, False, False, True]
    report = cli("report", tmp_path, "--json").json()
    assert [(group["n"], group["step"]) for group in report["groups"]] == [(2, 12), (2, 12)]

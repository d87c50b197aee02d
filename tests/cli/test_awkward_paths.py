"""A path is a name, never a pattern."""

import os
import random
import shutil

import pytest

import pixelcnn
from tests.support import assert_same_run, log_of, saved_steps, slow_except

PIECES = ["[old]", "[", "]", "[!a]", "*", "**", "?", "{a,b}", "{", "}", "%s", "%20", "#1", " ", "данные", "実験", "$x$"]
PIECES += ["é", "\\", "'", '"', "|", "&", "(", "+", ";", ":", "=", "<b>"]


def awkward_name(seed):
    """Seed 0 has every piece."""
    return "a" + "".join(random.Random(seed).sample(PIECES, 4 if seed else len(PIECES))) + "b"


@pytest.mark.parametrize("seed", slow_except(range(5), 0))
def test_a_run_trains_resumes_and_is_scored_exported_and_reported_under_any_name(
    seed, unbroken, tiny, tiny_data, cli, tmp_path
):
    folder = tmp_path / awkward_name(seed)
    folder.mkdir()
    run, model = folder / awkward_name(seed + 100), folder / f"{awkward_name(seed + 200)}.safetensors"
    flags = *tiny, f"--dataset={shutil.copy(tiny_data, folder)}", f"--workdir={run}", "--keep_checkpoints=2"
    assert cli("train", *flags, "--num_steps=12").status == 0
    shutil.rmtree(run / "checkpoints/12")
    assert "Resuming from step 8" in cli("train", *flags).err
    assert_same_run(run, unbroken)
    assert saved_steps(run) == [8, 12]

    score = log_of(unbroken)[-1]["test_bpd"]
    assert cli("export", run, model).status == 0
    assert [cli("evaluate", path, "--json").json()["bpd"] for path in (run, model)] == [score] * 2
    assert cli("report", folder, "--json", f"--output={folder}/a.html").json()["groups"][0]["mean"] == score
    assert os.listdir(tmp_path) == [folder.name]


def test_a_checkpoint_that_an_earlier_release_wrote_under_brackets_resumes(unbroken, tiny, cli, tmp_path):
    """Orbax's glob found no host's store there, so it merged none into the index at the top."""
    run = shutil.copytree(unbroken, tmp_path / "proj [old]/run")
    shutil.rmtree(run / "checkpoints/12")
    for index in run.glob("checkpoints/*/*/manifest.ocdbt"):
        index.unlink()
        shutil.rmtree(index.parent / "d")
    assert pixelcnn.load(run).step == 8
    assert "Resuming from step 8" in cli("train", *tiny, f"--workdir={run}").err
    assert_same_run(run, unbroken)


def test_a_name_that_a_bucket_would_take_for_a_pattern_is_refused(cli):
    cli("train", "--workdir=gs://bucket/run[1]").assert_refused("has a [")

"""The examples of docs/extending.md, cut out of that page and run as a user's own scripts."""

import json
import re

import numpy as np
import pytest

import pixelcnn
from pixelcnn import registry
from tests.support import example, log_of, smooth_images, succeed

PARTS = "A network", "A layer", "An output distribution", "An optimiser", "A reader"
MASKED, ATTENTION, *OTHER_PARTS = (example("extending.md", heading) for heading in PARTS)

CHECKS = """
import sys
import jax, numpy as np
import mine, pixelcnn
from pixelcnn.lab.audit import behaviour, program
from pixelcnn.lab.audit.subject import Request, Subject
from pixelcnn.storage.models import describe

run, images = sys.argv[1], np.load(sys.argv[2])
subject = Subject.open(Request(describe(run).settings, run))
for check in (behaviour.causality(subject), *program.checks(subject)):
    assert check.passed, check

# Given the finished images, the whole network and the same noise must choose each of their pixels again.
model = pixelcnn.load(run)
bits = [jax.random.bits(jax.random.fold_in(jax.random.key(0), i), (8, 8, 4)) for i in range(len(images))]
uniform = np.float32(((np.asarray(bits) >> 9) + 0.5) / 2**23)
outputs = jax.jit(model.network.apply)({"params": model.params}, images)
assert np.mean(jax.jit(model.network.output_distribution.draw)(outputs, uniform, 1.0) != images) < 0.005
"""


def train_sample_and_check(script, flags, folder):
    (folder / "mine.py").write_text(script)
    (folder / "checks.py").write_text(CHECKS)
    succeed("train", *flags, "--workdir=run", program=["mine.py"], cwd=folder)
    lines = log_of(folder / "run")
    assert lines[-2]["train_bpd"] < lines[0]["train_bpd"] - 0.1
    said = succeed("sample", "run", "--count=4", "--output=a.npy", program=["mine.py"], cwd=folder).err
    succeed("run", "a.npy", program=["checks.py"], cwd=folder)
    return said


@pytest.mark.slow
def test_the_attention_example_trains_is_causal_and_samples_from_its_own_distribution(tiny, cli, tmp_path):
    assert "Using the plain one" in train_sample_and_check(ATTENTION, [*tiny, "--extra_layer=attention"], tmp_path)
    succeed("export", "run", "m.safetensors", program=["mine.py"], cwd=tmp_path)
    for model in ("run", "m.safetensors"):
        cli("evaluate", tmp_path / model).assert_refused("attention", "the script that registers it (mine.py)")
    assert cli("report", tmp_path, "--json").json()["groups"][0]["mean"] == log_of(tmp_path / "run")[-1]["test_bpd"]


@pytest.mark.slow
def test_the_network_example_trains_is_causal_and_samples_from_its_own_distribution(tiny_data, tmp_path):
    flags = "--config=quick", f"--dataset={tiny_data}", "--num_steps=12", "--log_every_steps=3", "--batch_size=8"
    flags += "--network=masked", "--optimizer=muon_all", "--dropout_rate=0.1", "--warmup_steps=0"
    assert "Using the plain one" in train_sample_and_check(MASKED, flags, tmp_path)
    assert json.loads((tmp_path / "run/run.json").read_text())["scripts"] == {"network": "mine.py"}


@pytest.mark.parametrize("script", [MASKED, ATTENTION, *OTHER_PARTS], ids=lambda x: re.search(r'er\("(\w+)', x)[1])
def test_each_example_is_a_whole_program(script, monkeypatch, capsys):
    monkeypatch.setattr(registry, "_PARTS", {kind: dict(parts) for kind, parts in registry._PARTS.items()})
    monkeypatch.setattr("sys.argv", ["mine.py", "--version"])
    exec(script, {"__name__": "__main__"})
    assert (capsys.readouterr().out, registry.has_additions()) == (f"{pixelcnn.__version__}\n", True)


@pytest.mark.slow
def test_the_distribution_the_optimiser_and_the_reader_work_together(tiny, tmp_path):
    np.savetxt(tmp_path / "images.csv", smooth_images(40).reshape(40, -1), "%d", ",")
    script = "\n".join([*(part.partition("if __name__")[0] for part in OTHER_PARTS[:-1]), OTHER_PARTS[-1]])
    flags = (
        *tiny,
        "--dataset=images.csv",
        "--distribution=binomial",
        "--optimizer=sgd",
        "--n_resolutions=1",
        "--clip_norm=1",
    )
    assert "plain" not in train_sample_and_check(script, flags, tmp_path)


def test_a_built_in_part_cannot_be_replaced():
    with pytest.raises(pixelcnn.UserError, match="built-in"):
        pixelcnn.register("optimizer", "adam")
    with pytest.raises(pixelcnn.UserError, match="distribution, optimizer, extra_layer, reader"):
        pixelcnn.register("loss", "mine")

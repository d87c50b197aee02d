"""The packaged models, and the figures that the manual gives for them."""

import hashlib
import os
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import pixelcnn
from pixelcnn.storage import models
from pixelcnn.training import recipe
from tests.support import example, manual, succeed

NAME = "cifar10-small"
AS_A_USER = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}  # the suite's own flags make large programs slow


@pytest.fixture(scope="module")
def cifar(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    subprocess.run([sys.executable, shared / "cifar10/unpack.py", folder], check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("name", models.PACKAGED)
def test_the_name_means_the_weights_that_the_card_describes(name):
    content = models.locate(name).read_bytes()
    assert len(content) <= (1_000_000 if name == "photos-lean" else 8_000_000)
    assert hashlib.sha256(content).hexdigest() in manual("using.md", f"`{name}`")


def test_a_path_of_that_name_wins_and_a_fine_tune_records_the_name(run_copy, monkeypatch):
    settings = recipe.resolve("quick", {"init_from": NAME})
    assert (settings.init_from, settings.prediction, settings.n_feature) == (NAME, "relative", 64)
    monkeypatch.chdir(run_copy.rename(run_copy.parent / NAME).parent)
    assert pixelcnn.load(NAME).step == 12
    assert recipe.resolve("quick", {"init_from": NAME}).init_from == str(run_copy.parent / NAME)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10-lean", NAME])
def test_it_has_the_manual_s_score(name, cifar):
    """All the images take 20 TFLOP. The weights are pinned above, so the first 1,000 show any change in the code."""
    count = 10_000 if os.environ.get("PIXELCNN_TEST_ALL_IMAGES") else 1000
    flags = f"--dataset={cifar}/cifar-10-batches-bin", f"--eval_examples={count}", "--json"
    found = succeed("evaluate", name, *flags, env=AS_A_USER, timeout=1500).json()
    row = re.search(rf"^\| \[`{name}`.*", manual("results.md", "CIFAR-10"), re.MULTILINE)[0]
    stated = re.search(r"\*\*([\d.]+)" if count == 10_000 else r"1,000 images give (\d\.\d+)", row)[1]
    assert (found["examples"], found["bpd"]) == (count, pytest.approx(float(stated), abs=1e-4))


@pytest.mark.slow
def test_the_default_score_tells_svhn_from_cifar_and_the_likelihood_does_not(cifar, shared):
    np.save(cifar / "svhn.npy", np.load(shared / "datasets/svhn.npz")["image"][500:])
    sets = f"--inside={cifar}/cifar-10-batches-bin", f"--outside={cifar}/svhn.npy", "--eval_examples=300"
    found = succeed("detect", NAME, *sets, "--json", env=AS_A_USER).json()
    assert found["scores"][found["default"]]["auroc"] >= 0.93
    assert found["scores"]["bpd"]["auroc"] < 0.2


@pytest.mark.slow
def test_tiles_see_all_that_it_looks_at(shared):
    image, model = (
        np.asarray(Image.open(shared / "datasets/kodak/kodim03.png"))[None, 200:270, 200:300],
        pixelcnn.load(NAME),
    )
    outputs = jax.jit(model.network.apply)({"params": model.params}, image)
    [tiled] = model.pixel_bits(image, tile=64)
    np.testing.assert_allclose(tiled, model.network.output_distribution.pixel_bits(outputs, image), atol=1e-3)


@pytest.mark.slow
def test_the_manual_s_example_denoises_by_as_much_as_it_says(tmp_path):
    (tmp_path / "example.py").write_text(example("using.md", "As a prior"))
    found = runpy.run_path(str(tmp_path / "example.py"))
    stated = re.search(r"from ([\d.]+) dB to ([\d.]+) dB", manual("using.md", "As a prior")).groups()
    assert [found["before"], found["after"]] == pytest.approx([*map(float, stated)], abs=0.2)

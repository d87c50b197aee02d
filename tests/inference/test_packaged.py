"""The packaged models, and the figures that the manual gives for them."""

import hashlib
import itertools
import os
import re
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import pixelcnn
from pixelcnn.data.opening import open_source
from pixelcnn.storage import models
from pixelcnn.training import recipe
from tests.support import example, manual, moved_by_each_colour, succeed

NAME = "cifar10-small"
OF_CIFAR10 = ["cifar10-large", "cifar10-lean", NAME]
AS_A_USER = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}  # the suite's own flags make large programs slow


@pytest.fixture(scope="module")
def cifar(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    subprocess.run([sys.executable, shared / "cifar10/unpack.py", folder], check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("name", models.PACKAGED)
def test_the_name_means_the_weights_that_the_card_describes(name):
    content = models.locate(name).read_bytes()
    assert len(content) <= {"photos-lean": 1_000_000, "cifar10-large": 24_000_000}.get(name, 8_000_000)
    assert hashlib.sha256(content).hexdigest() in manual("using.md", f"`{name}`")


@pytest.mark.parametrize("name", OF_CIFAR10)
def test_with_no_flags_it_is_scored_exactly_and_on_all_of_cifar10(name):
    settings = models.describe(name).settings
    assert (settings.dataset, settings.eval_examples, settings.precision) == ("cifar10", None, "fp32")


def test_a_path_of_that_name_wins_and_a_fine_tune_records_the_name(run_copy, monkeypatch):
    settings = recipe.resolve("quick", {"init_from": NAME})
    assert (settings.init_from, settings.prediction, settings.n_feature) == (NAME, "relative", 64)
    monkeypatch.chdir(run_copy.rename(run_copy.parent / NAME).parent)
    assert pixelcnn.load(NAME).step == 12
    assert recipe.resolve("quick", {"init_from": NAME}).init_from == str(run_copy.parent / NAME)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_CIFAR10)
def test_it_has_the_manual_s_score(name, cifar):
    """All the images take up to 90 TFLOP. The weights are pinned above, so the first show any change in the code."""
    row = re.search(rf"^\| \[`{name}`.*", manual("results.md", "CIFAR-10"), re.MULTILINE)[0]
    first, stated = re.search(r"The first ([\d,]+) images give (\d\.\d+)", row).groups()
    count = int(first.replace(",", ""))
    if os.environ.get("PIXELCNN_TEST_ALL_IMAGES"):
        count, stated = 10_000, re.search(r"\*\*([\d.]+)", row)[1]
    flags = f"--dataset={cifar}/cifar-10-batches-bin", f"--eval_examples={count}", "--json"
    found = succeed("evaluate", name, *flags, env=AS_A_USER, timeout=1500).json()
    assert (found["examples"], found["bpd"]) == (count, pytest.approx(float(stated), abs=1e-4))


def scores_by_the_sampler(model, images):
    """A lean model's sampler is shown each colour only after it has given that colour's distribution."""
    network, turns = model.network, itertools.cycle(range(3))

    @jax.jit
    def nats(params, images):
        so_far = {}

        def choose(outputs, row, column):
            pixels, turn = images[:, row, column], next(turns)
            each = network.output_distribution.logits(outputs, pixels)[..., turn, :]
            so_far[turn] = jnp.take_along_axis(each, pixels[..., turn, None], axis=-1)[..., 0]
            return jnp.where(np.arange(3) <= turn, pixels, 0), sum(so_far[c] for c in range(turn + 1)).T

        return network.decode(params, images.shape, None, choose)[1]

    return -np.float64(nats(model.params, images)).sum(axis=(0, 1)) / images[0].size / np.log(2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10-large", "cifar10-lean"])
class TestTheScoreIsALikelihood:
    @pytest.fixture
    def images(self, cifar):
        return open_source(str(cifar)).test[:4].images()

    def test_no_colour_sees_itself_or_a_later_one(self, name):
        model = pixelcnn.load(name)
        moved = moved_by_each_colour(model.network, model.params, (7, 6, 3))
        assert not np.triu(moved).any()
        assert np.diagonal(moved, -1)[np.arange(1, 7 * 18) % 18 > 0].all()  # within a row, each sees the one before

    def test_each_colours_levels_sum_to_one_and_give_the_score(self, name, images):
        model = pixelcnn.load(name)
        logits = np.float64(jax.jit(model.logits)(images))
        np.testing.assert_allclose(np.exp(logits).sum(axis=-1), 1, atol=1e-5)
        bits = -np.take_along_axis(logits, images[..., None], axis=-1).mean(axis=(1, 2, 3, 4)) / np.log(2)
        np.testing.assert_allclose(bits, model.bits_per_dim(images), atol=1e-5)

    def test_the_sampler_gives_the_score_without_seeing_ahead(self, name, images):
        model = pixelcnn.load(name)
        np.testing.assert_allclose(scores_by_the_sampler(model, images), model.bits_per_dim(images), atol=1e-5)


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

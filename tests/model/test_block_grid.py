"""`block_grid` finds a JPEG's grid, and a run notices an alias. `test_lean.py` proves that it leaks nothing."""

import io

import numpy as np
import pytest
from PIL import Image

from pixelcnn.model.lean import Lean, aliases
from pixelcnn.model.lean.block_grid import SIDES
from pixelcnn.training import hooks
from tests.support import log_of, smooth_images

WIDTH, HEIGHT = 121, 94


def thumbnails(count):
    """Pictures with CIFAR-10's history: saved as small JPEGs, and then reduced to 32x32."""

    def reduced(picture):
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=30)
        return np.asarray(Image.open(file).resize((32, 32), Image.Resampling.BOX))

    pictures = np.random.default_rng(0).normal(0, 0.4, (count, HEIGHT, WIDTH, 3)).cumsum(1).cumsum(2) + 128
    return np.stack([reduced(one) for one in pictures.clip(0, 255).astype(np.uint8)])


def certain_of(side, count):
    return np.tile(np.arange(len(SIDES)) == abs(SIDES - side).argmin(), (count, 1))


@pytest.mark.parametrize(("axis", "side", "alias"), [(2, WIDTH, 130), (1, HEIGHT, 139)])
def test_a_belief_in_the_true_side_passes_and_one_in_its_alias_does_not(axis, side, alias):
    colour = np.diff(thumbnails(64).astype(float), axis=-1)
    between = np.log1p(np.diff(colour, axis=axis) ** 2).mean(axis=(3 - axis, 3))
    jumps = np.pad(between, ((0, 0), (1, 0)), "mean")  # the first pixel has none before it
    assert aliases.judge(certain_of(side, 64), jumps) == (side, False)
    assert aliases.judge(certain_of(alias, 64), jumps) == (alias, True)


def test_sharp_edges_whose_third_harmonic_is_the_strongest_are_no_alias():
    phase = 2 * np.pi * (np.arange(32) + 0.5) * 72 / 512
    jumps = np.cos(phase) + np.cos(2 * phase) + 1.2 * np.cos(3 * phase) + np.random.default_rng(0).normal(size=(64, 32))
    assert aliases.judge(certain_of(72, 64), jumps) == (72, False)


def test_images_with_no_grid_have_no_alias():
    noise = np.random.default_rng(0).normal(size=(64, 32))
    assert not any(aliases.judge(certain_of(side, 64), noise).is_alias for side in SIDES)


@pytest.mark.slow
def test_the_layer_starts_out_finding_both_sides():
    network = Lean(n_resnet=1, n_feature=8, block_grid=True)
    across, down = aliases.examine(network, network.draw_params(3, 0), thumbnails(64), None)
    assert (across, down) == ((pytest.approx(WIDTH, abs=2), False), (pytest.approx(HEIGHT, abs=2), False))


@pytest.mark.slow
def test_a_run_that_has_locked_onto_an_alias_says_so(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(hooks.aliases, "examine", lambda *_: (aliases.Finding(121, False), aliases.Finding(139, True)))
    np.save(tmp_path / "data.npy", smooth_images(20, (2, 2, 1)))
    flags = "--config=lean", "--block_grid", "--n_resnet=1", "--n_feature=4", "--optimizer=adam", "--num_steps=1"
    result = cli("train", *flags, f"--dataset={tmp_path}/data.npy", f"--workdir={tmp_path}/run")
    assert "locked onto an alias" in result.err
    assert log_of(tmp_path / "run")[-1].items() >= {"grid_width": 121, "grid_height": 139, "grid_alias": True}.items()

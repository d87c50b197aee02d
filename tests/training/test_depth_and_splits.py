"""Pixels of more than 8 bits, and splits that are named outright, from training to a model file."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import pixelcnn
from pixelcnn.model import PixelCNN
from pixelcnn.model.lean import Lean
from tests.support import TINY, assert_same_run, log_of, random_params, save_folder, smooth_images

SMALL = {"n_resnet": 1, "n_feature": 4, "n_logistic_mix": 2}


@pytest.mark.parametrize("n_bits", [12, 16])
@pytest.mark.parametrize("kind", ["direct", "relative", "lean"])
@pytest.mark.slow
def test_the_probabilities_of_every_level_sum_to_one(kind, n_bits):
    unet = PixelCNN(**SMALL, n_resolutions=1, prediction=kind.replace("lean", "direct"), n_bits=n_bits)
    network = Lean(**SMALL, n_bits=n_bits) if kind == "lean" else unet
    image = smooth_images(1, (2, 3, 1)).astype(np.uint16) + (2**n_bits - 300)  # near the top, where floats are coarsest
    outputs = jax.jit(network.apply)({"params": random_params(network, 1)}, image)[0, -1, -1]
    levels = np.arange(2**n_bits, dtype=np.uint16)[:, None]
    nats = jax.jit(network.output_distribution.log_prob)(np.tile(outputs, (len(levels), 1)), levels)
    assert np.exp(np.float64(nats)).sum() == pytest.approx(1, abs=1e-4)


def test_softmax_is_refused_at_sixteen_bits(cli):
    cli("train", "--distribution=softmax", "--n_bits=16").assert_refused("softmax", "n_bits=16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_bits", "network"), [(12, "--prediction=relative --n_resolutions=1"), (16, "--network=lean")]
)
def test_deep_pictures_train_score_sample_and_are_detected_with_every_bit(n_bits, network, cli, tmp_path):
    images = smooth_images(24, (8, 8, 1))[..., 0].astype(np.uint16) + 2**n_bits // 2 + 1
    data, run = save_folder(tmp_path / "data", {"train": images[:16], "test": images[16:]}), tmp_path / "run"
    flags = *(f"--{name}={x}" for name, x in SMALL.items()), *network.split(), f"--n_bits={n_bits}", "--batch_size=8"
    assert cli("train", *flags, "--num_steps=2", f"--dataset={data}", f"--workdir={run}").status == 0
    model, logged = pixelcnn.load(run), log_of(run)[-1]["test_bpd"]
    assert cli("prepare", data, tmp_path / "prepared").status == 0
    assert cli("evaluate", run, f"--dataset={tmp_path}/prepared", "--json").json()["bpd"] == logged
    assert model.bits_per_dim(images[16:, ..., None]).mean() == logged
    assert model.bits_per_dim(images[16:, ..., None] | 1).mean() != logged  # the lowest bit counts

    how = f"--complete={data}", "--keep_rows=4", "--count=8", f"--output={tmp_path}/endings/"
    assert cli("sample", run, *how).status == 0
    endings = np.array([Image.open(path) for path in sorted(tmp_path.glob("endings/*"))])
    np.testing.assert_array_equal(endings[:, :4], images[16:, :4])
    assert np.median(np.abs(endings[:, 4].astype(int) - images[16:, 3])) < 2**n_bits / 16
    assert model.sample(8).dtype == np.uint16

    noisy = save_folder(
        tmp_path / "noisy", {"": images[:8] ^ np.random.default_rng(0).integers(0, 256, (8, 8, 8), "u2")}
    )
    sets = f"--inside={data}", f"--outside={noisy}", f"--output={tmp_path}/page.html"
    assert cli("detect", run, *sets, "--json").json()["scores"]["bpd"]["auroc"] == 1


@pytest.mark.slow
def test_a_dark_picture_has_one_score_alone_and_beside_a_bright_one(tiny, cli, tmp_path):
    assert (
        cli("train", *tiny, "--n_bits=5", "--n_resolutions=1", "--num_steps=1", f"--workdir={tmp_path}/run").status == 0
    )
    dark, bright = smooth_images(1)[0] >> 3, smooth_images(1, seed=1)[0] | 128
    scores = []
    for name, images in (("alone", [dark]), ("beside", [dark, bright])):
        folder = save_folder(tmp_path / name, {"": images})
        cli("evaluate", tmp_path / "run", f"--dataset={folder}", f"--per_pixel={tmp_path}/a.npy")
        scores.append(np.load(tmp_path / "a.npy")[0].mean())
    model = pixelcnn.load(tmp_path / "run")
    assert scores == pytest.approx([model.bits_per_dim(dark[None] >> 3)[0]] * 2)
    with pytest.raises(pixelcnn.UserError, match="x >> 3"):
        model.bits_per_dim([dark, bright])


def test_a_split_that_is_named_outright_is_hashed_and_may_move_but_not_change(unbroken, tiny, tiny_data, cli, tmp_path):
    with np.load(tiny_data) as data:
        np.savez(tmp_path / "a.npz", x=data["x_train"], y=data["y_train"])
        np.savez(tmp_path / "b.npz", x=data["x_test"], y=data["y_test"])
    run = tmp_path / "run"
    flags = *tiny, f"--dataset={tmp_path}/a.npz", f"--workdir={run}"
    assert cli("train", *flags, f"--test_dataset={tmp_path}/b.npz").status == 0
    assert_same_run(run, unbroken)
    assert [group["runs"] for group in cli("report", run, unbroken, "--json").json()["groups"]] == [2]

    assert cli("export", run, model := tmp_path / "m.safetensors").status == 0
    assert str(tmp_path).encode() not in model.read_bytes()
    assert cli("evaluate", model, "--json").json()["bpd"] == log_of(run)[-1]["test_bpd"]
    cli("evaluate", run, f"--per_image={tmp_path}/b.npz").assert_refused("b.npz")

    moved = f"--test_dataset={shutil.move(tmp_path / 'b.npz', tmp_path / 'c.npz')}"
    assert cli("train", *flags, moved).status == 0
    np.savez(tmp_path / "c.npz", x=smooth_images(11, seed=5))
    cli("train", *flags, moved).assert_refused("test_dataset", "same content")


def test_a_run_shows_its_training_images_and_their_classes(unbroken, tiny_data):
    sheet, data = np.asarray(Image.open(unbroken / "training_images.png")), np.load(tiny_data)
    cells = sheet.reshape(3, 148, 8, 132, 3).swapaxes(1, 2).reshape(24, 148, 132, 3)
    shown = [np.flatnonzero((data["x_train"] == cell[10:130:16, 10:130:16]).all(axis=(1, 2, 3)))[0] for cell in cells]
    captions = {(label, cell[130:].tobytes()) for label, cell in zip(data["y_train"][shown], cells, strict=True)}
    assert len(set(shown)) == 24
    assert len(captions) == len({text for _, text in captions}) == 3
    assert json.loads((unbroken / "run.json").read_text())["data"]["classes"] == ["0", "1", "2"]


def test_arrays_of_any_name_are_staged(tmp_path):
    with pytest.raises(pixelcnn.UserError, match="batch_size=8 is more than the 2 training images"):
        pixelcnn.train(TINY, dataset={"file": smooth_images(3)}, workdir=tmp_path)


def test_pictures_with_the_longest_names_get_heat_maps(unbroken, cli, tmp_path):
    for ending in "ab":
        Image.fromarray(smooth_images(1)[0]).save(tmp_path / f"{'é' * 125}{ending}.gif")
    assert cli("evaluate", unbroken, f"--dataset={tmp_path}", f"--heatmaps={tmp_path}/.maps").status == 0
    assert [Image.open(path).format for path in tmp_path.glob(".maps/*")] == ["PNG", "PNG"]


@pytest.mark.parametrize(
    "command", ["train --dataset={data}", "sample {run} --complete={data} --keep_rows=1 --output=x.png"]
)
def test_images_past_the_limit_are_refused_before_a_pixel_is_read(command, unbroken, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("large.npy", np.zeros((2, 513, 513), np.uint8))
    monkeypatch.setattr("pixelcnn.data.depth.values_in", None)
    cli(*command.format(run=unbroken, data="large.npy").split()).assert_refused("513x513", "limit is 512")

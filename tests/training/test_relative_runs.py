"""A run with `relative`, flips, crops and labels, from end to end. A good score would mean nothing after a leak."""

import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import pixelcnn
from tests.support import assert_same_run, log_of, save_folder, smooth_images, state_of, succeed, total_probability

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(relative_run):
    return pixelcnn.load(relative_run)


@pytest.mark.parametrize("shape", [(7, 9, 3), (1, 5, 3)])
def test_no_pixel_sees_itself_or_a_later_one(model, shape):
    """Image i differs from the last one at pixel i and at all after it."""
    count, image = shape[0] * shape[1], smooth_images(1, shape).reshape(-1, 3)
    later = np.arange(count) >= np.arange(count + 1)[:, None]
    images = np.where(later[..., None], image ^ 128, image).reshape(-1, *shape)
    forward = jax.jit(model.network.apply)  # one at a time, since the last bit may depend on the place in a batch
    outputs = np.array([forward({"params": model.params}, one[None], np.int32([0])) for one in images])
    moved = (outputs != outputs[-1]).any(axis=-1).reshape(count + 1, count)[:-1]
    assert not np.tril(moved).any()
    assert np.diagonal(moved, 1)[np.arange(1, count) % shape[1] > 0].all()  # each moves its right neighbour


def test_all_colours_of_a_pixel_sum_to_one(model):
    outputs = jax.jit(model.network.apply)({"params": model.params}, smooth_images(1, (7, 9, 3)), np.int32([0]))
    colours = np.indices((256, 256, 256), np.uint8).reshape(3, 64, -1).transpose(1, 2, 0)
    log_prob = jax.jit(jax.vmap(model.network.output_distribution.log_prob, (None, 0)))
    total = sum(np.exp(np.float64(log_prob(outputs[0, 4, 8], part))).sum() for part in colours)
    assert total == pytest.approx(1, abs=1e-4)


def test_all_images_of_a_size_sum_to_one(model):
    total = total_probability(model.network.clone(n_bits=1), model.params, (2, 2, 3))
    assert total == pytest.approx(1, abs=1e-5)


def test_it_resumes_bit_for_bit_in_a_new_process(relative, relative_run, tmp_path):
    run = shutil.copytree(relative_run, tmp_path / "run")
    for step in (8, 12):
        shutil.rmtree(run / "checkpoints" / str(step))
    succeed("train", *relative, f"--workdir={run}")
    assert_same_run(run, relative_run)


@pytest.mark.two_cpus
def test_the_number_of_devices_changes_nothing_but_rounding(relative, relative_run, tmp_path):
    flags = *relative, "--num_steps=4", "--microbatch_size=2", "--eval_examples=1", f"--workdir={tmp_path}"
    succeed("train", *flags, env={"JAX_NUM_CPU_DEVICES": "1"})
    assert log_of(tmp_path)[0] == pytest.approx(log_of(relative_run)[0], rel=1e-4)
    assert state_of(tmp_path).keys() == state_of(relative_run).keys()


def test_it_is_scored_whole_exported_sampled_and_reported(model, relative_run, cli, tiny_data, tmp_path):
    assert cli("export", relative_run, tmp_path / "x.safetensors").status == 0
    with np.load(tiny_data) as data:
        images, labels = data["x_test"], data["y_test"]
    scores = pixelcnn.load(tmp_path / "x.safetensors").bits_per_dim(images, labels)
    assert scores.mean() == log_of(relative_run)[-1]["test_bpd"]
    cached, plain = (model.complete(images[:2], 3, labels=0, sampler=name) for name in ("cached", "plain"))
    np.testing.assert_equal((cached, cached[:, :3]), (plain, images[:2, :3]))
    assert "cannot serve" not in cli("sample", relative_run, f"--output={tmp_path}/x.npy", "--count=2").err
    assert np.load(tmp_path / "x.npy").shape == (2, 8, 8, 3)
    assert "Augmented by flip and crop_size" in cli("report", relative_run).out


def test_grey_images_of_several_sizes_at_one_bit_in_bfloat16(relative, cli, tmp_path):
    images = [smooth_images(1, (5 + i % 3, 9 - i % 4, 1), i)[0, ..., 0] for i in range(12)]
    data, run = save_folder(tmp_path / "data", {"a": images}), tmp_path / "run"
    flags = f"--dataset={data}", "--n_bits=1", "--precision=bf16", "--n_resolutions=1", "--sample_every_steps=12"
    trained = cli("train", *relative[:-1], *flags, f"--workdir={run}")
    assert trained.status == 0, trained.err
    found = cli("evaluate", run, "--json").json()
    assert (found["bpd"], found["n_bits"], found["tile"]) == (log_of(run)[-1]["test_bpd"], 1, None)
    assert found["bpd"] < 1
    assert "nats an image" in cli("evaluate", run).out
    assert np.unique(Image.open(run / "samples/12.png")).tolist() == [0, 255]
    assert pixelcnn.load(run).sample(16).max() == 1

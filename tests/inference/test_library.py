"""Codes, vectors as labels, a user's own loop and each pixel's distribution, as the manual has them."""

import itertools
import re
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import special

import pixelcnn
from pixelcnn import UserError
from pixelcnn.config import Settings
from pixelcnn.data.dataset import Dataset
from pixelcnn.data.recorded import reopen
from pixelcnn.model import Lean, PixelCNN
from pixelcnn.training import recipe
from tests.support import (
    TINY,
    assert_same_run,
    example,
    log_of,
    random_params,
    save_folder,
    slow_except,
    smooth_images,
    succeed,
)

PRIOR, VAE = example("using.md", "A prior over codes"), example("extending.md", "Your own loop")
SMALL = {"n_resnet": 1, "n_feature": 4}
IMAGES, VECTORS = smooth_images(40, (2, 5, 3)), np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
CODES = np.random.default_rng(0).integers(0, 300, (40, 3, 5))
RUN = {name: x for name, x in TINY.items() if name != "n_logistic_mix"} | {"n_resolutions": 1}


def model_of(network, channels=3):
    return pixelcnn.Model(network, random_params(network, channels), (3, 5, channels))


@pytest.fixture(scope="module")
def prior():
    return model_of(PixelCNN(**SMALL, n_resolutions=1, n_codes=5), 1)


@pytest.fixture(scope="module")
def decoder():
    return model_of(PixelCNN(**SMALL, n_logistic_mix=2, n_resolutions=1, n_classes=2, condition="vectors"))


# Codes.


def test_all_grids_of_exactly_n_codes_sum_to_one(prior):
    grids = np.reshape([*itertools.product(range(5), repeat=4)], (-1, 2, 2, 1))
    assert np.exp(np.float64(prior.log_prob(grids))).sum() == pytest.approx(1, abs=1e-5)


def test_codes_have_no_order(prior):
    """Renumbering them, in the embedding and the head too, changes no score."""
    order, grids, params = np.array([3, 0, 4, 1, 2]), CODES[..., None] % 5, jax.tree.map(np.array, prior.params)
    params["embedding"] = params["embedding"][order]
    params["head"]["dense"] = {name: x[..., order] for name, x in params["head"]["dense"].items()}
    renumbered = pixelcnn.Model(prior.network, params, (3, 5))
    np.testing.assert_allclose(renumbered.log_prob(grids), prior.log_prob(order[grids]), rtol=1e-5)


def test_a_value_that_is_no_code_is_refused_or_gives_nan_under_jit(prior):
    grids = CODES[..., None] % 5
    for wrong in (5, -1):
        grids[0, 2, 4] = wrong
        for use in (prior.log_prob, prior.logits, prior.bits_per_dim, lambda x: prior.complete(x, 1)):
            with pytest.raises(UserError, match="images"):
                use(grids)
    assert np.isnan(jax.jit(prior.log_prob)(grids)).tolist() == [True] + [False] * 39
    with pytest.raises(UserError, match="integer codes"):
        prior.log_prob(np.float32(CODES % 5))


@pytest.mark.parametrize(
    "flag",
    [
        *("n_bits=5", "n_logistic_mix=3", "prediction=relative", "flip=true", "image_size=8"),
        *("distribution=logistic_mixture", "network=lean", "n_codes=1", "n_codes=16385"),
    ],
)
def test_a_setting_with_no_meaning_for_codes_is_refused_by_name(flag, cli, tmp_path):
    flags = ["--n_codes=300"] * ("n_codes" not in flag)
    cli("train", *flags, f"--{flag}", f"--workdir={tmp_path}").assert_refused(flag.partition("=")[0], "n_codes")


def test_a_presets_mixture_gives_way_to_the_softmax():
    found = recipe.resolve("small", {"n_codes": 1000})
    assert (found.distribution, found.n_logistic_mix, found.n_feature) == ("softmax", 10, 32)


@pytest.mark.parametrize("n_codes", [300, 16384])
def test_codes_are_read_as_they_are_from_arrays_and_prepared_data(n_codes, cli, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=CODES[:30], x_test=CODES[30:])
    assert cli("prepare", tmp_path / "a.npz", tmp_path / "prepared").status == 0
    for name in ("a.npz", "prepared"):
        data = Dataset.open(Settings(dataset=f"{tmp_path}/{name}", n_codes=n_codes))
        np.testing.assert_array_equal(data.train.images()[..., 0], CODES[:30])
    with pytest.raises(UserError, match="holds pictures"):
        Dataset.open(Settings(dataset=str(save_folder(tmp_path / "p", {"": IMAGES[..., 0]})), n_codes=n_codes))


@pytest.mark.slow
def test_a_labelled_prior_trains_resumes_samples_completes_and_exports(cli, tmp_path):
    run, settings = tmp_path / "run", RUN | {"n_resolutions": 2, "sample_every_steps": 12}
    data = CODES % 3 + 297 * (np.arange(40) % 2)[:, None, None], np.arange(40) % 2
    model = pixelcnn.train(settings, dataset=data, n_codes=300, class_conditional=True, workdir=run)
    assert log_of(run)[-1]["test_bpd"] < np.log2(300) - 0.3
    assert (np.load(run / "samples/12.npy").shape, [*run.rglob("*.png")]) == ((16, 3, 5, 1), [])

    whole = shutil.copytree(run, tmp_path / "whole")
    shutil.rmtree(run / "checkpoints/12")
    assert "Resuming from step 8" in cli("train", f"--resume={run}").err
    assert_same_run(run, whole)

    drawn = model.sample(16, seed=3)
    assert (drawn.dtype, drawn.max() < 300, drawn.max() > 255) == (np.uint16, True, True)
    np.testing.assert_array_equal(model.sample(16, seed=3, sampler="plain"), drawn)
    np.testing.assert_array_equal(model.complete(drawn, 1, seed=3, labels=np.arange(16) % 2), drawn)

    file = tmp_path / "m.safetensors"
    assert cli("export", run, file).status == 0
    assert cli("sample", file, "--seed=3", f"--output={tmp_path}/a.npy").status == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), drawn)
    assert f"{log_of(run)[-1]['test_bpd']:.4f} bits/code" in cli("evaluate", run).out
    cli("sample", file, f"--output={tmp_path}/a.png").assert_refused("F.npy")
    cli("evaluate", run, f"--heatmaps={tmp_path}/maps").assert_refused("--per_pixel")
    cli("detect", run, f"--inside={tmp_path}/a.npy", f"--outside={tmp_path}/a.npy").assert_refused("pictures")


# Vectors.


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (np.arange(40) % 2, r"vectors, as floats \(N,2\), not int64"),
        (np.ones((40, 3)), r"not float64 of shape \(40, 3\)"),
        (np.ones((40, 2), int), "as floats"),
        (VECTORS[:7], "7 rows, for 40 images"),
        (VECTORS * [1, np.inf], "not finite"),
        (None, "a vector of 2 floats"),
    ],
)
def test_a_model_of_vectors_refuses_other_labels(labels, words, decoder):
    for use in (
        decoder.log_prob,
        decoder.logits,
        decoder.bits_per_dim,
        lambda _, labels: decoder.sample(40, labels=labels),
    ):
        with pytest.raises(UserError, match=f"labels.*{words}"):
            use(IMAGES, labels)


def test_a_one_hot_vector_is_its_class_and_a_file_records_the_kind(decoder, tmp_path):
    for condition in ("classes", None):
        network = decoder.network.clone(condition=condition)
        pixelcnn.Model(network, {"params": decoder.params}, (3, 5, 3)).save(tmp_path / "m.safetensors")
        assert pixelcnn.load(tmp_path / "m.safetensors").network == network
    of_classes = pixelcnn.Model(decoder.network.clone(condition="classes"), decoder.params, (3, 5, 3))
    np.testing.assert_allclose(of_classes.log_prob(IMAGES, 1), decoder.log_prob(IMAGES, [0.0, 1.0]), rtol=1e-6)
    with pytest.raises(UserError, match="labels must be classes"):
        of_classes.log_prob(IMAGES, VECTORS)


@pytest.mark.parametrize(
    ("dataset", "settings", "words"),
    [
        ((IMAGES, VECTORS * np.nan), {"class_conditional": True}, "label in dataset has vectors that are not finite"),
        ((IMAGES, VECTORS[:9]), {"class_conditional": True}, r"label in dataset needs 40 .* shape \(9, 2\)"),
        (CODES, {"n_codes": 100}, "dataset has the code 299"),
        (IMAGES, {"n_codes": 300}, "and dataset holds pictures"),
        (
            {"x_train": IMAGES[:30], "y_train": VECTORS[:30], "x_test": IMAGES[30:], "y_test": np.arange(10)},
            {"class_conditional": True},
            "labels of dataset are vectors of 2, and the test labels are classes",
        ),
    ],
)
def test_a_mistake_in_training_arrays_names_the_argument(dataset, settings, words, tmp_path, capfd):
    with pytest.raises(UserError, match=words):
        pixelcnn.train(RUN, dataset=dataset, workdir=tmp_path / "run", **settings)
    assert ".npz" not in capfd.readouterr().err


def test_vectors_come_from_a_files_labels_but_not_for_a_run_that_began_without_them(cli, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES[:30], y_train=VECTORS[:30], x_test=IMAGES[30:], y_test=VECTORS[30:])
    assert cli("prepare", tmp_path / "a.npz", tmp_path / "prepared").status == 0
    for name in ("a.npz", "prepared"):
        data = Dataset.open(Settings(dataset=f"{tmp_path}/{name}", class_conditional=True))
        np.testing.assert_array_equal(data.test.labels, VECTORS[30:])
    assert reopen(Settings(dataset=f"{tmp_path}/a.npz"), {"reader_version": 3}).train.labels is None


@pytest.mark.slow
@pytest.mark.parametrize("network", [{"n_resolutions": 1}, {"network": "lean"}], ids=str)
def test_a_run_learns_to_follow_its_vectors(network, cli, tmp_path):
    """A picture is one grey level, which only the vector can tell its first pixel."""
    vectors = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
    images = np.uint8(
        128 + 100 * vectors[:, 0, None, None, None] + np.random.default_rng(1).normal(0, 4, (200, 1, 2, 3))
    )
    settings = {"n_resnet": 1, "n_feature": 8, "n_logistic_mix": 2, "num_steps": 400, "learning_rate": 0.02} | network
    run = tmp_path / "run"
    model = pixelcnn.train("small", dataset=(images, vectors), class_conditional=True, workdir=run, **settings)
    np.save(tmp_path / "h.npy", np.repeat([[-0.8, 0], [0.8, 0]], 16, axis=0))
    assert cli("sample", run, f"--label={tmp_path}/h.npy", f"--output={tmp_path}/a.npy").status == 0
    dark, bright = np.median(np.load(tmp_path / "a.npy").reshape(2, -1), axis=1)
    assert dark < 90 < 166 < bright
    assert cli("evaluate", run, "--json").json()["bpd"] == pytest.approx(log_of(run)[-1]["test_bpd"])
    # A little brighter than this vector's pictures. Far from them, the gradient goes to the width of the tails.
    gradient = jax.grad(lambda h: model.log_prob(np.full((1, 2, 3), 134, np.uint8), h))(jnp.zeros(2))
    assert gradient[0] > abs(gradient[1])
    cli("sample", run, "--label=0", f"--output={tmp_path}/a.npy").assert_refused("F.npy")
    with pytest.raises(UserError, match="vectors of 2, and those of dataset are classes"):
        pixelcnn.train(init_from=run, dataset=(255 - images, np.arange(200) % 2), workdir=tmp_path / "next")


# A user's own loop.


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", [PixelCNN(**SMALL, n_resolutions=2, n_classes=2), Lean(**SMALL, n_classes=2)], ids=type
)
def test_a_network_is_a_field_of_another_module_under_jit_vmap_and_grad(network):
    class Outer(nn.Module):
        stem: nn.Module  # a name that the network uses too

        def __call__(self, x, z):
            return self.stem.output_distribution.log_prob(self.stem(x, z), x).sum()

    outer, x, z = Outer(network), IMAGES[:4], VECTORS[:4]
    variables = jax.jit(outer.init)(jax.random.key(0), x, z)
    one = jax.value_and_grad(lambda z, x: outer.apply(variables, x[None], z[None]))
    nats, gradients = jax.jit(jax.vmap(one))(z, x)
    model = pixelcnn.Model(network, variables["params"]["stem"], (3, 5, 3))
    np.testing.assert_allclose(nats, model.log_prob(x, z), rtol=1e-5)
    steps = [(model.log_prob(x, z + step) - model.log_prob(x, z - step)) / 0.1 for step in 0.05 * np.eye(2)]
    assert np.linalg.norm(gradients - np.transpose(steps)) < 0.1 * np.linalg.norm(gradients)


def test_a_model_checks_its_arguments_and_names_them(decoder, run_copy):
    network, params, shape = decoder.network, decoder.params, decoder.image_shape
    for arguments, words in [
        ((nn.Dense(3), params, shape), "network must be"),
        ((network.clone(n_feature=5), params, shape), r"in params is float32\(.*needs"),
        ((network, {"stem": params["stem"]}, shape), "params lacks"),
        ((network, jax.tree.map(lambda x: x * np.nan, params), shape), "in params is not finite"),
        ((network, params, (3, 5, 2)), "image_shape must be"),
        ((network, params, 32), "image_shape must be"),
        ((network.clone(coarse_levels=1), params, shape), "no use for coarse_levels"),
    ]:
        with pytest.raises(UserError, match=words):
            pixelcnn.Model(*arguments)
    for path in ("config.json", "splits.safetensors"):
        with pytest.raises(UserError, match=path):
            decoder.save(run_copy / path)


def test_setting_params_takes_effect_everywhere_and_other_changes_raise(unbroken, cli, tmp_path):
    model, other, images = pixelcnn.load(unbroken), pixelcnn.load(unbroken, step=4), smooth_images(11)
    before = model.fingerprint, model.bits_per_dim(images), model.log_prob(images), model.sample(2)
    for name in model.params:
        model.params[name] = other.params[name]
    assert model.fingerprint == other.fingerprint != before[0]
    for use in (lambda m: m.bits_per_dim(images), lambda m: jax.jit(m.log_prob)(images), lambda m: m.sample(2)):
        np.testing.assert_array_equal(use(model), use(other))
    model.params = pixelcnn.load(unbroken).params
    model.save(tmp_path / "m.safetensors")
    assert pixelcnn.load(tmp_path / "m.safetensors").fingerprint == before[0]
    with pytest.raises(ValueError, match="read-only"):
        model.params["head"]["dense"]["bias"] += 1
    with pytest.raises(AttributeError, match="precision"):
        model.precision = "bf16"

    pixelcnn.Model(model.network, model.params, model.image_shape).save(tmp_path / "own.safetensors")
    cli("evaluate", tmp_path / "own.safetensors").assert_refused("--dataset")


def test_a_jax_key_is_a_seed(unbroken):
    model = pixelcnn.load(unbroken)
    for key in (jax.random.key(5), jax.random.PRNGKey(5)):
        np.testing.assert_array_equal(model.sample(2, key), model.sample(2, 5))
    keys = *jax.random.split(jax.random.key(5)), jax.random.key(5, impl="rbg")
    assert len({model.sample(2, key).tobytes() for key in keys}) == 3


# Each pixel's distribution.

NETWORKS = {
    "mixture": (PixelCNN(**SMALL, n_resolutions=1, n_logistic_mix=3, n_bits=3), 3),
    "grey": (PixelCNN(**SMALL, n_resolutions=1, variant="flax_example"), 1),
    "relative": (PixelCNN(**SMALL, n_resolutions=1, prediction="relative"), 3),
    "softmax": (PixelCNN(**SMALL, n_resolutions=1, distribution="softmax", n_bits=4), 3),
    "codes": (PixelCNN(**SMALL, n_resolutions=1, n_codes=5), 1),
    "lean": (Lean(**SMALL), 3),
}


@pytest.mark.parametrize("name", slow_except(NETWORKS, "mixture"))
def test_logits_are_normalised_and_their_observed_entries_add_up_to_log_prob(name):
    network, channels = NETWORKS[name]
    model, images = model_of(network, channels), IMAGES[:4, ..., :channels] % np.int32(network.levels)
    logits = np.float64(model.logits(images))
    assert logits.shape == (*images.shape, network.levels)
    np.testing.assert_allclose(special.logsumexp(logits, axis=-1), 0, atol=1e-4)
    observed = np.take_along_axis(logits, images[..., None], axis=-1)
    np.testing.assert_allclose(observed.sum(axis=(1, 2, 3, 4)), model.log_prob(images), rtol=1e-5)
    images[:, -1, -1, -1] ^= 1  # no distribution depends on its own colour
    np.testing.assert_array_equal(model.logits(images % network.levels), np.float32(logits))


def test_logits_that_would_not_fit_are_refused_with_their_size(decoder):
    with pytest.raises(UserError, match=r"take 750\.0 GiB"):
        jax.eval_shape(decoder.logits, jax.ShapeDtypeStruct((1000, 512, 512, 3), np.uint8), VECTORS[0])


# The manual's two programs.


@pytest.mark.slow
def test_the_prior_example_beats_a_uniform_guess_and_decodes_its_samples(tmp_path):
    ours, uniform = map(float, re.findall(r"\d+\.\d+", succeed(program=("-c", PRIOR), cwd=tmp_path).out))
    assert ours < uniform - 2
    assert Image.open(tmp_path / "decoded.png").size == (256, 128)


@pytest.mark.slow
def test_the_pixelvae_example_learns_and_its_samples_follow_z(tmp_path):
    bits, kl = map(float, re.findall(r"\d+\.\d+", succeed(program=("-c", VAE), cwd=tmp_path).out))
    assert (bits < 5, kl > 1) == (True, True)
    colours = np.float32(Image.open(tmp_path / "vae.png")).reshape(4, 48, 8, 48, 3).mean(axis=(1, 3))
    hues = colours[..., 0] - colours[..., 2]
    assert hues.mean(axis=1).std() > hues.std(axis=1).mean()  # between rows, and within one

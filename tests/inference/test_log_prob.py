import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pixelcnn
from pixelcnn.inference import scoring
from pixelcnn.model import PixelCNN
from tests.support import random_params, slow_except, smooth_images

IMAGES = smooth_images(11)


def test_it_is_the_score_in_nats_and_its_first_use_may_be_under_jit(unbroken):
    model = pixelcnn.load(unbroken)
    expected = -model.bits_per_dim(IMAGES) * 192 * math.log(2)
    np.testing.assert_allclose(jax.jit(jax.vmap(model.log_prob))(IMAGES.astype(float)), expected, rtol=1e-5)
    np.testing.assert_allclose(model.log_prob(IMAGES), expected, rtol=1e-5)
    for wrong in (IMAGES.transpose(0, 3, 1, 2), IMAGES[0].transpose(2, 0, 1), IMAGES.astype(int) + 256):
        with pytest.raises(pixelcnn.UserError, match=r"\(N,H,W,3\)|0 to 255"):
            model.log_prob(wrong)


@pytest.mark.slow
def test_labels_may_be_traced(relative_run):
    model, labels = pixelcnn.load(relative_run), np.arange(11) % 3
    expected = -model.bits_per_dim(IMAGES, labels) * 192 * math.log(2)
    np.testing.assert_allclose(jax.vmap(model.log_prob)(IMAGES, labels), expected, rtol=1e-5)
    with pytest.raises(pixelcnn.UserError, match="from 0 to 2"):
        model.log_prob(IMAGES, 3)


@pytest.mark.parametrize("kind", slow_except(["direct", "relative", "softmax"], quick="direct"))
def test_the_gradient_in_every_input_matches_finite_differences(kind):
    setting = {"distribution" if kind == "softmax" else "prediction": kind}
    network = PixelCNN(n_resnet=1, n_feature=4, n_logistic_mix=2, n_resolutions=1, n_bits=4, **setting)
    params, generator = random_params(network), np.random.default_rng(0)
    image = jnp.float32(generator.integers(2, 13, (1, 3, 3, 3)) + generator.uniform(0.2, 0.8, (1, 3, 3, 3)))
    gradient = jax.grad(lambda x: scoring.log_prob(network, params, x, None).sum())(image).ravel()
    steps = 0.01 * np.eye(27, dtype=np.float32).reshape(27, 3, 3, 3)
    above, below = (scoring.log_prob(network, params, image + sign * steps, None) for sign in (1, -1))
    assert np.linalg.norm(gradient - (above - below) / 0.02) < 0.01 * np.linalg.norm(gradient)
    whole = jnp.floor(image)
    as_floats, as_integers = (scoring.log_prob(network, params, x, None) for x in (whole, whole.astype("uint8")))
    np.testing.assert_allclose(as_floats, as_integers, rtol=1e-6)

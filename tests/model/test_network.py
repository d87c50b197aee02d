import re

import flax.linen as nn
import jax
import numpy as np
import pytest

from pixelcnn.model import PixelCNN, bits_per_dim, cost
from pixelcnn.model.activations import dropout, dropout_masks
from pixelcnn.model.feed import Feed
from pixelcnn.model.layers import Context, Conv, Upsample, normalize
from pixelcnn.model.precision import Policy
from pixelcnn.storage.saved_model import parameter_shapes
from pixelcnn.training import initialization
from pixelcnn.training.layout import count_parameters
from tests.support import random_params, smooth_images

SMALL = PixelCNN(n_resnet=1, n_feature=4, n_logistic_mix=2, dropout_rate=0)


def test_the_default_model_has_the_papers_size_and_cost():
    assert count_parameters(parameter_shapes(PixelCNN(), 3)) == 53_659_080
    assert cost.training_flops(PixelCNN(), (32, 32, 3)) / 3e9 == pytest.approx(48.7, abs=0.05)


@pytest.mark.parametrize("variant", ["paper", "flax_example"])
def test_the_flop_formula_counts_what_the_layers_multiply(variant):
    class Counting(Feed):
        flops = 0

        def convolve(self, path, x, kernel, window, arithmetic):
            self.flops += 2 * x.shape[1] * x.shape[2] * kernel.size
            return super().convolve(path, x, kernel, window, arithmetic)

    network, feed = SMALL.clone(n_resnet=2, variant=variant), Counting()
    images = np.zeros((1, 7, 9, 1), np.uint8)
    jax.eval_shape(
        lambda p: network.apply({"params": p}, images, Context(feed), method="run"), random_params(network, 1)
    )
    assert cost.training_flops(network, (7, 9, 1)) == 3 * feed.flops


@pytest.mark.parametrize(
    ("precision", "only", "rounded"),
    [
        ("bf16", None, ".*"),
        ("mixed", None, ".*coder_.*"),
        ("bf16", "stem", "stem/.*"),
        ("bf16", "full", r"(above|left)/..coder_.*"),
        ("bf16", "half", r"\w+/half/(?!quarter).*"),
        ("bf16", "quarter", r".*/quarter/.*"),
        ("bf16", "head", "head/dense"),
    ],
)
def test_a_policy_rounds_its_own_layers_and_no_others(precision, only, rounded):
    class Noting(Feed):
        def convolve(self, path, x, kernel, window, arithmetic):
            found["/".join(path)] = arithmetic.name
            return super().convolve(path, x, kernel, window, arithmetic)

    network, found = SMALL.clone(precision=Policy(precision, "cpu", only)), {}
    images, shapes = np.zeros((1, 1, 1, 3), np.uint8), parameter_shapes(network, 3)
    jax.eval_shape(lambda p: network.apply({"params": p}, images, Context(Noting()), method="run"), shapes)
    assert precision in found.values()
    assert found == {layer: precision if re.fullmatch(rounded, layer) else "fp32" for layer in found}


def test_no_pixel_sees_itself_or_a_later_one_at_an_odd_size():
    params, image = random_params(SMALL), smooth_images(1, (7, 9, 3)).astype(np.float32)
    # A batch of copies, in which copy i is asked about pixel i, gives the Jacobian in one pass.
    copies, select = image.repeat(63, axis=0), np.eye(63, dtype=np.float32).reshape(63, 7, 9, 1)
    gradient = jax.jit(jax.grad(lambda x: (SMALL.apply({"params": params}, x) ** 2 * select).sum()))(copies)
    reach = np.abs(gradient).sum(axis=-1).reshape(63, 63)
    assert not np.triu(reach).any()
    for row, column in np.ndindex(6, 8):
        assert reach[(row + 1) * 9 + column, row * 9 + column + 1] > 0  # the upper-right neighbour
        assert reach[row * 9 + column + 1, row * 9 + column] > 0


def test_the_probabilities_of_all_images_sum_to_one():
    images = np.indices((256, 256), np.uint8).reshape(2, -1).T.reshape(-1, 1, 2, 1)
    params = normalize(random_params(SMALL, 1))
    bpd = jax.jit(lambda x: bits_per_dim(SMALL.apply({"params": params}, x), x))(images)
    assert np.exp2(-2 * np.float64(bpd)).sum() == pytest.approx(1, abs=1e-5)


def test_every_layer_starts_centred_at_its_own_scale():
    images = smooth_images(8)
    params = initialization.calibrate(
        SMALL, initialization.draw(parameter_shapes(SMALL, 3), "paper", 0), images, None, 0
    )

    def layers(module: nn.Module, method):
        return isinstance(module, Conv) and not isinstance(module, Upsample) and method == "__call__"

    _, state = jax.jit(lambda p: SMALL.apply({"params": p}, images, capture_intermediates=layers))(params)
    outputs = jax.tree.leaves_with_path(jax.device_get(state))
    assert len(outputs) == 24 + 15 + 9 + 5
    for path, y in outputs:
        np.testing.assert_allclose(y.mean((0, 1, 2)), 0, atol=1e-4)
        np.testing.assert_allclose(y.std((0, 1, 2)), 0.1 if "conv2" in str(path) else 1, rtol=1e-3)


def test_the_module_works_alone_in_another_loop():
    network, images = SMALL.clone(dropout_rate=0.3), smooth_images(8, (1, 2, 1))

    @jax.jit
    def run(key):
        variables = network.init(key, images)
        noisy = network.apply(variables, images, train=True, rngs={"dropout": key})
        return variables, network.apply(variables, images), noisy

    variables, outputs, noisy = run(jax.random.key(0))
    np.testing.assert_allclose(outputs.std((0, 1, 2)), 1, rtol=1e-3)
    assert np.abs(noisy - outputs).max() > 1e-3
    drawn = initialization.draw(variables["params"], "paper", 0)
    spreads = [np.concatenate([x.ravel() for x in jax.tree.leaves(t) if x.ndim == 4]).std() for t in (variables, drawn)]
    np.testing.assert_allclose(spreads, 0.05, rtol=0.05)


@pytest.mark.parametrize("rate", [0.5, 0.2])
def test_dropout_keeps_the_mean_and_draws_each_element_apart(rate):
    keys = jax.random.split(jax.random.key(0), 3)

    def dropped(keys):
        ones = np.ones((len(keys), 16, 16, 40), np.float32)
        return np.array([dropout(ones, mask, rate) for mask in dropout_masks(keys, 2, ones.shape[1:], rate)])

    masks = dropped(keys) > 0
    assert masks.mean() == pytest.approx(1 - rate, abs=0.01)
    assert dropped(keys).mean() == pytest.approx(1, abs=0.02)
    for axis in range(masks.ndim):  # blocks, images, rows, columns, channels
        assert abs(np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]) < 0.03
    np.testing.assert_array_equal(dropped(keys[2:]) > 0, masks[:, 2:])


def test_labels_go_with_a_conditional_model_only():
    images = np.zeros((1, 1, 1, 3), np.uint8)
    for network, labels in ((SMALL, np.zeros(1, int)), (SMALL.clone(n_classes=2), None)):
        with pytest.raises(ValueError, match="class-conditional"):
            network.init(jax.random.key(0), images, labels)

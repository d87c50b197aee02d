import jax
import numpy as np
import pytest

from pixelcnn.config import Settings
from pixelcnn.model import PixelCNN, stages
from pixelcnn.model.precision import Policy
from pixelcnn.training import optimizer
from tests.support import random_params, smooth_images

NETWORK = PixelCNN(n_resnet=2, n_feature=4, n_logistic_mix=2)


@pytest.mark.parametrize("options", [{"n_classes": 2}, {"variant": "flax_example", "dropout_rate": 0.3}])
def test_the_loop_computes_what_the_spelt_out_blocks_do_with_the_same_dropout(options):
    network = NETWORK.clone(**options)
    params, images = random_params(network), smooth_images(2, (3, 5, 3))
    labels, keys = np.int32([1, 0]) if network.n_classes else None, jax.random.split(jax.random.key(0))
    outputs = jax.jit(lambda p: network.apply({"params": p}, images, labels, train=True, dropout_keys=keys))
    np.testing.assert_allclose(outputs(stages.stack(params)), outputs(params), atol=1e-5)


def test_more_than_ten_blocks_keep_their_order_and_come_back():
    level = {f"{stage}_{i}": {"gain": np.float32([i])} for stage in ("encoder", "decoder") for i in range(12)}
    tree = [{"left": level | {"half": level, "up": np.float32([7])}}]
    stacked = stages.stack(tree)
    assert stacked[0]["left"]["half"]["decoder"]["gain"].ravel().tolist() == list(range(12))
    jax.tree.map(np.testing.assert_array_equal, stages.unstack(stacked), tree)


def test_muon_treats_each_block_of_a_stack_alone():
    generator = np.random.default_rng(0)
    names = "encoder_0", "encoder_1", "decoder_0"
    tree = {"left": {name: {"direction": generator.standard_normal((2, 2, 3, 4), np.float32)} for name in names}}
    transform = optimizer.build(Settings(optimizer="muon"))
    update = jax.jit(lambda gradient: transform.update(gradient, transform.init(gradient), gradient)[0])
    found = stages.unstack(jax.device_get(update(stages.stack(tree))))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, update(tree))


@pytest.mark.parametrize(("platform", "loops"), [("cpu", True), ("gpu", False), ("tpu", False)])
def test_only_a_cpu_loops(platform, loops):
    network = NETWORK.clone(precision=Policy("mixed", platform))
    assert ("encoder" in stages.arrange(network, random_params(NETWORK))["left"]) == loops

"""A run's first weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pixelcnn import console
from pixelcnn.data.order import epoch_order
from pixelcnn.data.split import Split
from pixelcnn.model import PixelCNN
from pixelcnn.model.layers import INITIAL_STD, Context
from pixelcnn.training.step import dropout_keys


def initial_params(network: PixelCNN, shapes: Any, train: Split, seed: int, batch_size: int) -> Any:
    batch = train[epoch_order(seed, 0, len(train))[:batch_size]]
    console.say(f"Compiling data-dependent initialisation on {len(batch)} images...")
    labels = batch.labels if network.n_classes else None
    return calibrate(network, draw(shapes, network.variant, seed), batch.images(), labels, seed)


def draw(shapes: Any, variant: str, seed: int) -> Any:
    """The distribution of `PixelCNN.init`, drawn on the host: the same bits everywhere, and no compile."""
    generator = np.random.RandomState([seed, 0, 0])

    def leaf(path: Any, like: Any) -> np.ndarray:
        if path[-1].key in ("gain", "bias"):
            return np.full(like.shape, path[-1].key == "gain", np.float32)
        return generator.normal(0, INITIAL_STD[variant], like.shape).astype(np.float32)

    return jax.tree.map_with_path(leaf, shapes)


def calibrate(network: PixelCNN, params: Any, images: np.ndarray, labels: Any, seed: int) -> Any:
    """Sets each layer's gain and bias so that its output on these images has mean 0 and its own scale.

    It runs in float32 whatever the run's precision, so that runs of one seed start from the same weights.
    """
    plain = network.clone(precision="fp32")
    places = np.arange(len(images), dtype=np.int32)
    # OpenAI initialises with dropout on, and the Flax example with it off.
    keys = dropout_keys(np.int32(seed), 0, places) if network.variant == "paper" else None
    context = Context(one_hot=plain.one_hot(labels), dropout_keys=keys, calibrate=True)
    # Not under jit: the layers have few shapes, so each piece is compiled once for many layers.
    _, changed = plain.apply({"params": params}, jnp.asarray(images), context, method=PixelCNN.run, mutable="params")
    return jax.device_get(changed["params"])

"""Finds where a step stopped being finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pixelcnn.model import PixelCNN, bits_per_dim
from pixelcnn.model.feed import Feed, Path, Window
from pixelcnn.model.layers import Context
from pixelcnn.model.precision import Arithmetic
from pixelcnn.storage import trees
from pixelcnn.training.step import Batch, dropout_keys


class _Probe(Feed):
    """Notes whether each layer's product is finite, in the order in which they run."""

    def __init__(self) -> None:
        self.finite: dict[str, Array] = {}

    def convolve(self, path: Path, x: Array, kernel: Array, window: Window, arithmetic: Arithmetic) -> Array:
        y = super().convolve(path, x, kernel, window, arithmetic)
        self.finite["/".join(path)] = jnp.isfinite(y).all()
        return y


def first_fault(network: PixelCNN, params: Any, batch: Batch, seed: int, step: int) -> str | None:
    """The first thing to go wrong in the order of computation, for a batch with a device axis."""
    order: list[str] = []  # jit would sort the names

    def loss(params: Any, micro: Batch) -> tuple[Array, dict[str, Array]]:
        probe = _Probe()
        context = Context(probe, network.one_hot(micro.labels), dropout_keys(seed, step, micro.places))
        outputs: Any = network.apply({"params": params}, micro.images, context, method=PixelCNN.run)
        order[:] = probe.finite
        return bits_per_dim(outputs, micro.images, network.variant).mean(), probe.finite

    both_ways = jax.jit(jax.value_and_grad(loss, has_aux=True))
    for place in np.ndindex(batch.places.shape[:2]):
        micro = jax.tree.map(lambda x, place=place: x[place], batch)
        (value, finite), gradient = jax.device_get(both_ways(params, micro))
        if layer := next((layer for layer in order if not finite[layer]), None):
            return f"the output of layer {layer}"
        if not np.isfinite(value):
            return f"the likelihood, after layer {order[-1]}"
        # Squared, as the gradient's norm and the optimiser will have it.
        broken = {
            name.rpartition("/")[0] for name, x in trees.flatten(gradient).items() if not np.isfinite(np.vdot(x, x))
        }
        if layer := next((layer for layer in reversed(order) if layer in broken), None):
            return f"the gradient of layer {layer}"
    return None

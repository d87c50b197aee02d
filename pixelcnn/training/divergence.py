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
from pixelcnn.training.step import Batch, dropout_keys


class _Probe(Feed):
    """Notes whether each layer's product is finite, and adds a zero whose gradient tells the same backward."""

    def __init__(self, zeros: dict[Path, Array]) -> None:
        self.zeros = zeros
        self.finite: dict[Path, Array] = {}

    def convolve(self, path: Path, x: Array, kernel: Array, window: Window, arithmetic: Arithmetic) -> Array:
        y = super().convolve(path, x, kernel, window, arithmetic)
        self.finite[path] = jnp.isfinite(y).all()
        return y + self.zeros.get(path, 0)


def first_fault(network: PixelCNN, params: Any, batch: Batch, seed: int, step: int) -> str | None:
    """The first thing to go wrong in the order of computation, for a batch with a device axis."""
    micros = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    order: list[Path] = []

    def loss(zeros: dict[Path, Array], params: Any, micro: Batch) -> tuple[Array, dict[Path, Array]]:
        probe = _Probe(zeros)
        context = Context(probe, network.one_hot(micro.labels), dropout_keys(seed, step, micro.places))
        outputs: Any = network.apply({"params": params}, micro.images, context, method=PixelCNN.run)
        order[:] = probe.finite
        return bits_per_dim(outputs, micro.images, network.variant).mean(), probe.finite

    jax.eval_shape(loss, {}, params, jax.tree.map(lambda x: x[0], micros))
    zeros = dict.fromkeys(order, np.float32(0))
    forward, backward = jax.jit(loss), jax.jit(jax.grad(loss, has_aux=True))
    for index in range(len(micros.images)):
        micro = jax.tree.map(lambda x, index=index: x[index], micros)
        value, finite = forward(zeros, params, micro)
        if path := next((path for path in order if not finite[path]), None):
            return f"the output of layer {'/'.join(path)}"
        if not np.isfinite(value):
            return f"the likelihood, after layer {'/'.join(order[-1])}"
        gradients, _ = backward(zeros, params, micro)
        if path := next((path for path in reversed(order) if not np.isfinite(gradients[path] ** 2)), None):
            return f"the gradient at layer {'/'.join(path)}"
    return None

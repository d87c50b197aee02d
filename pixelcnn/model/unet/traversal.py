"""How much of the image the network is run on at once.

Only two things after the stem look beyond their own pixel: a convolution, and the call of a coarser level. Both go
through a `Traversal`. This one has the whole image at hand. Those in `cache.py` have one row or one pixel, and cache
the rest.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pixelcnn.model.convolution import Padding, convolve
from pixelcnn.model.precision import Arithmetic

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Window:
    """The pixels that a kernel covers: the output's row and those above, from `left` columns to its left."""

    height: int
    width: int
    left: int

    @property
    def padding(self) -> Padding:
        return (self.height - 1, 0), (self.left, self.width - 1 - self.left)


POINT = Window(1, 1, left=0)
ABOVE = Window(2, 3, left=1)  # the paper's "down-shifted" convolution
LEFT = Window(2, 2, left=1)  # its "down-right-shifted" one

RunLevel = Callable[[nn.Module, Array, "Traversal"], tuple[Array, Any]]
"""Runs a coarser level on `patches`. Gives its upsampled output, and its blocks' activations."""


class Traversal:
    """Runs on whole images."""

    def columns(self, x: Array) -> Array | int:
        """How many of x's columns belong to the image."""
        return x.shape[2]

    def coarser(self) -> "Traversal":
        return self

    def convolve(self, path: Path, x: Array, kernel: Array, window: Window, arithmetic: Arithmetic) -> Array:
        return convolve(x, kernel, window.padding, arithmetic)

    def descend(self, coarser: nn.Module, x: Array, window: Window, run: RunLevel) -> tuple[Array, Any]:
        padded = jnp.pad(x, ((0, 0), *window.padding, (0, 0)))
        y, rest = run(coarser, patches(padded, window), self.coarser())
        return y[:, : x.shape[1], : x.shape[2]], rest


@dataclasses.dataclass(frozen=True)
class Padded(Traversal):
    """Runs on images that are padded below and to the right, and gives their own pixels' outputs unchanged.

    No output depends on the rows below it. The columns to the right are set to zero before each layer reads them.
    """

    widths: Array  # (batch, 1, 1, 1)

    def columns(self, x: Array) -> Array:
        return self.widths

    def coarser(self) -> "Padded":
        return Padded((self.widths + 1) // 2)

    def convolve(self, path: Path, x: Array, kernel: Array, window: Window, arithmetic: Arithmetic) -> Array:
        return super().convolve(path, self._masked(x), kernel, window, arithmetic)

    def descend(self, coarser: nn.Module, x: Array, window: Window, run: RunLevel) -> tuple[Array, Any]:
        return super().descend(coarser, self._masked(x), window, run)

    def _masked(self, x: Array) -> Array:
        return jnp.where(jnp.arange(x.shape[2], dtype=jnp.int32)[:, None] < self.widths, x, jnp.float32(0))


@functools.partial(jax.jit, static_argnums=1)  # one compile in data-dependent initialisation, not one for each tap
def patches(padded: Array, window: Window) -> Array:
    """Every second window of every second row, each flattened into channels."""
    rows, columns = padded.shape[1] - window.height + 1, padded.shape[2] - window.width + 1
    taps = [(a, c) for a in range(window.height) for c in range(window.width)]
    return jnp.concatenate([padded[:, a : a + rows : 2, c : c + columns : 2] for a, c in taps], axis=-1)

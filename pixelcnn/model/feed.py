"""How activations reach the layers.

Only two things in the network look beyond their own pixel: a convolution, and the detour through
a coarser level. Both go through a `Feed`. This one has the whole image at hand; those in
`cache.py` have one row or one pixel, and remember the rest.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from pixelcnn.model.convolution import Padding, convolve
from pixelcnn.model.precision import Arithmetic

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Window:
    """What an output sees: its own row and those above, and `left` columns to its left."""

    height: int
    width: int
    left: int

    @property
    def padding(self) -> Padding:
        return (self.height - 1, 0), (self.left, self.width - 1 - self.left)


POINT = Window(1, 1, left=0)
ABOVE = Window(2, 3, left=1)  # the paper's "down-shifted" convolution
LEFT = Window(2, 2, left=1)  # its "down-right-shifted" one

Detour = Callable[[nn.Module, Array, "Feed"], tuple[Array, Any]]
"""Runs a coarser level on patches with a feed. Gives the upsampled output, and what else it yields."""


class Feed:
    """Feeds whole images."""

    def convolve(self, path: Path, x: Array, kernel: Array, window: Window, arithmetic: Arithmetic) -> Array:
        return convolve(x, kernel, window.padding, arithmetic)

    def descend(self, coarser: nn.Module, x: Array, window: Window, detour: Detour) -> tuple[Array, Any]:
        padded = jnp.pad(x, ((0, 0), *window.padding, (0, 0)))
        y, rest = detour(coarser, patches(padded, window), self)
        return y[:, : x.shape[1], : x.shape[2]], rest


def patches(padded: Array, window: Window) -> Array:
    """Every second window of every second row, each flattened into channels."""
    rows, columns = padded.shape[1] - window.height + 1, padded.shape[2] - window.width + 1
    taps = [(a, c) for a in range(window.height) for c in range(window.width)]
    return jnp.concatenate([padded[:, a : a + rows : 2, c : c + columns : 2] for a, c in taps], axis=-1)

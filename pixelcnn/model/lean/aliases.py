"""Checks that `block_grid` has learned the images' true grids.

Pixels sample the harmonics coarsely, so the third harmonic of the side (512 - S) / 3 looks just like the first of S. A
network can lock onto that alias early in a run. Its scores are still true likelihoods, but they are worse.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model.lean.block_grid import LOUDNESS, SIDES, harmonics
from pixelcnn.model.network import Network, Params

_CLEAR = 4  # standard errors


class Finding(NamedTuple):
    side: int  # of the JPEGs, the one that is believed most often
    is_alias: bool


def examine(network: Network, params: Params, images: np.ndarray, labels: np.ndarray | None) -> tuple[Finding, Finding]:
    """For the widths, and for the heights."""
    beliefs, jumps = jax.device_get(_observe(network, params, images, labels))
    return judge(beliefs[:, 0], jumps.mean(axis=1)), judge(beliefs[:, 1], jumps.mean(axis=2))


def judge(beliefs: Float[np.ndarray, "images sides"], jumps: Float[np.ndarray, "images length"]) -> Finding:
    """The beliefs are an alias if grids two or three times as fine follow the jumps clearly better."""
    centred = jumps - jumps.mean(axis=1, keepdims=True)
    waves = np.stack([harmonics(jumps.shape[1], finer * SIDES) for finer in (1, 2, 3)])
    cosines_and_sines = np.einsum("ns,gwsl,nl->gwn", beliefs, waves, centred, optimize=True)
    each = cosines_and_sines[:, ::2] + 1j * cosines_and_sines[:, 1::2]
    believed, *rivals = abs(each.mean(axis=-1)) @ LOUDNESS
    error = each.std(axis=-1).mean() / np.sqrt(len(beliefs))
    return Finding(round(SIDES[beliefs.sum(axis=0).argmax()]), bool(max(rivals) > believed + _CLEAR * error))


@functools.partial(jax.jit, static_argnums=0)
def _observe(network: Network, params: Params, images: Array, labels: Array | None) -> tuple[Array, Array]:
    """Each image's beliefs at its last row (2, sides), and its jumps in colour (rows, columns)."""

    def one(example: Any) -> tuple[Array, Array]:
        _, sown = network.apply({"params": params}, *jax.tree.map(lambda x: x[None], example), mutable="intermediates")
        [belief], [jumps] = (sown["intermediates"]["block_grid"][name] for name in ("belief", "jumps"))
        return belief[:, : len(SIDES), -1], jumps.reshape(images.shape[1:3])

    return lax.map(one, (images, labels))

"""Minimal filtering (Winograd) for 2x2 and 2x3 kernels, for the CPU.

A 2x2 tile of outputs takes 9 or 12 multiplications in place of 16 or 24. Every coefficient is 0, 1
or 1/2 up to sign, so accuracy stays that of float32. No output involves an input outside its own
window, even in terms that cancel, so causality stays exact.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Padding = tuple[tuple[int, int], tuple[int, int]]

# Along one axis, by kernel length: outputs = OUTPUT @ ((KERNEL @ taps) * (INPUT @ inputs)).
_INPUT = {
    2: [[1, -1, 0], [0, 1, 0], [0, -1, 1]],
    3: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
}
_KERNEL = {2: [[1, 0], [1, 1], [0, 1]], 3: [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]}
_OUTPUT = {2: [[1, 1, 0], [0, 1, 1]], 3: [[1, 1, 1, 0], [0, 1, -1, -1]]}

_MIN_CHANNELS = 96  # with fewer, the transforms and their compile time cost more than they save


def pays(kernel_shape: tuple[int, ...], padding: Padding) -> bool:
    """Whether this convolution keeps the image's size and is faster this way."""
    height, width, inputs, outputs = kernel_shape
    same_size = (sum(padding[0]), sum(padding[1])) == (height - 1, width - 1)
    return height == 2 and width in (2, 3) and same_size and min(inputs, outputs) >= _MIN_CHANNELS


def correlate(x: Array, kernel: Array, padding: Padding, **mode: Any) -> Array:
    batch, rows, columns, _ = x.shape
    width = kernel.shape[1]
    taps = _combine(_both_axes(_KERNEL, width), [tap for row in kernel for tap in row])
    products = jnp.einsum("tbhwi,tio->tbhwo", _input_tiles(x, width, padding), taps, **mode)
    corners = _combine(_both_axes(_OUTPUT, width), list(products))
    tiles = corners.reshape(2, 2, *corners.shape[1:]).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, rows + rows % 2, columns + columns % 2, -1)[:, :rows, :columns]


def kernel_gradient(x: Array, dy: Array, width: int, padding: Padding, **mode: Any) -> Array:
    """The transpose of `correlate` in its kernel."""
    dy_tiles = _combine(_both_axes(_OUTPUT, width).T, _tiles(dy, (2, 2), ((0, 0), (0, 0))))
    taps = jnp.einsum("tbhwi,tbhwo->tio", _input_tiles(x, width, padding), dy_tiles, **mode)
    return _combine(_both_axes(_KERNEL, width).T, list(taps)).reshape(2, width, *taps.shape[1:])


def _input_tiles(x: Array, width: int, padding: Padding) -> Array:
    return _combine(_both_axes(_INPUT, width), _tiles(x, (3, width + 1), padding))


def _tiles(x: Array, size: tuple[int, int], padding: Padding) -> list[Array]:
    """For each place in a tile, its value in all the tiles, which start at even rows and columns."""
    batch, rows, columns, channels = x.shape
    (top, bottom), (left, right) = padding
    padded = jnp.pad(x, ((0, 0), (top, bottom + rows % 2), (left, right + columns % 2), (0, 0)))
    padded = lax.optimization_barrier(padded)  # or XLA computes x anew for each place
    span = rows - 1 + rows % 2, columns - 1 + columns % 2
    return [
        lax.slice(padded, (0, a, c, 0), (batch, a + span[0], c + span[1], channels), (1, 2, 2, 1))
        for a, c in np.ndindex(size)
    ]


def _both_axes(matrices: dict[int, Any], width: int) -> np.ndarray:
    return np.kron(matrices[2], matrices[width])


def _combine(matrix: np.ndarray, parts: Sequence[Array]) -> Array:
    """`matrix @ parts` for a small sparse matrix, written out so that it fuses."""
    sums = []
    for row in matrix.tolist():
        terms = [part if k == 1 else k * part for k, part in zip(row, parts, strict=True) if k]
        sums.append(functools.reduce(operator.add, terms))
    return jnp.stack(sums)

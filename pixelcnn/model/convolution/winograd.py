"""The products of `plain` for a CPU: by minimal filtering (Winograd) where a 2x2 or 2x3 kernel is wide enough.

A 2x2 tile of outputs takes 9 or 12 multiplications in place of 16 or 24. Every coefficient is 0, 1
or 1/2 up to sign, so accuracy stays that of float32. An input outside an output's window reaches it
only through a zero, never through terms that cancel, so causality stays exact.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pixelcnn.model.convolution import plain, unfolded
from pixelcnn.model.convolution.plain import Padding

# Along one axis, by kernel length: outputs = OUTPUT @ ((KERNEL @ taps) * (INPUT @ inputs)).
_INPUT = {
    2: [[1, -1, 0], [0, 1, 0], [0, -1, 1]],
    3: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
}
_KERNEL = {2: [[1, 0], [1, 1], [0, 1]], 3: [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]}
_OUTPUT = {2: [[1, 1, 0], [0, 1, 1]], 3: [[1, 1, 1, 0], [0, 1, -1, -1]]}

_MIN_CHANNELS = 96  # with fewer, the transforms and their compile time cost more than they save


def is_faster(kernel_shape: tuple[int, ...], padding: Padding) -> bool:
    """Whether this convolution keeps the image's size and is faster this way."""
    height, width, inputs, outputs = kernel_shape
    same_size = (sum(padding[0]), sum(padding[1])) == (height - 1, width - 1)
    return height == 2 and width in (2, 3) and same_size and min(inputs, outputs) >= _MIN_CHANNELS


def correlate(x: Array, kernel: Array, padding: Padding, **mode: Any) -> Array:
    if not is_faster(kernel.shape, padding):
        return plain.correlate(x, kernel, padding, **mode)
    batch, rows, columns, _ = x.shape
    width = kernel.shape[1]
    taps = _transform(_both_axes(_KERNEL, width), kernel.reshape(-1, *kernel.shape[2:]), **mode)
    products = jnp.einsum("tbhwi,tio->tbhwo", _input_tiles(x, width, padding), taps, **mode)
    corners = _transform(_both_axes(_OUTPUT, width), products, **mode)
    tiles = corners.reshape(2, 2, *corners.shape[1:]).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, rows + rows % 2, columns + columns % 2, -1)[:, :rows, :columns]


def kernel_gradient(x: Array, dy: Array, size: tuple[int, ...], padding: Padding, **mode: Any) -> Array:
    """The transpose of `correlate` in its kernel."""
    if not is_faster((*size, x.shape[-1], dy.shape[-1]), padding):
        return unfolded.kernel_gradient(x, dy, size, padding, **mode)  # XLA's own runs at under half of this rate
    dy, width = _pad_to_tiles(dy, ((0, 0), (0, 0))), size[1]
    # XLA needs one operand with its pixels last. This one is transposed before its transform makes it larger.
    corners = dy.reshape(len(dy), -1, 2, dy.shape[2] // 2, 2, dy.shape[3]).transpose(2, 4, 5, 0, 1, 3)
    dy_tiles = _transform(_both_axes(_OUTPUT, width).T, corners.reshape(4, *corners.shape[2:]), **mode)
    taps = jnp.einsum("tobhw,tbhwi->toi", dy_tiles, _input_tiles(x, width, padding), **mode)
    return _transform(_both_axes(_KERNEL, width).T, taps, **mode).reshape(2, width, *taps.shape[1:]).swapaxes(2, 3)


def _input_tiles(x: Array, width: int, padding: Padding) -> Array:
    """(terms of a tile, batch, tile rows, tile columns, channels). Tiles start at even rows and columns.

    XLA makes one vectorised loop of both axes' sums. It does not vectorise a gather of the tiles.
    """

    def along_axis_2(matrix: list[list[int]], x: Array) -> Array:
        span = x.shape[2] - len(matrix) + 1
        columns = np.array(matrix, np.float32).T.reshape(len(matrix), -1, *[1] * x.ndim)
        terms = [column * lax.slice_in_dim(x, i, i + span, 2, axis=2) for i, column in enumerate(columns)]
        return functools.reduce(operator.add, terms)

    padded = lax.optimization_barrier(_pad_to_tiles(x, padding))  # or XLA computes x anew for each term
    tiles = along_axis_2(_INPUT[2], along_axis_2(_INPUT[width], padded))  # columns; then rows, behind the new axis
    return tiles.reshape(-1, *tiles.shape[2:])


def _pad_to_tiles(x: Array, padding: Padding) -> Array:
    (top, bottom), (left, right) = padding
    return jnp.pad(x, ((0, 0), (top, bottom + x.shape[1] % 2), (left, right + x.shape[2] % 2), (0, 0)))


def _both_axes(matrices: dict[int, Any], width: int) -> np.ndarray:
    return np.kron(matrices[2], matrices[width]).astype(np.float32)


def _transform(matrix: np.ndarray, parts: Array, **mode: Any) -> Array:
    return jnp.tensordot(matrix, parts, 1, **mode)

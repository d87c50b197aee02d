"""The pixels that the lean network runs on at once: all of them, or one `wavefront`.

Every array here has its pixels along the last axis, where a CPU vectorises best. Only the methods of `Grid` look beyond
a pixel, so the same layers serve both.
"""

import abc
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from pixelcnn.model.precision import in_float32

Step = tuple[int, int]
"""To an earlier pixel: rows down and columns to the right. It goes at most two columns right for each row up."""

Colours = Float[Array, "channels pixels"]
OfColours = Callable[[Colours], Array]
"""An array that may depend on each pixel's own colours, which a wavefront learns only at its end."""

Patterns = Sequence[Float[np.ndarray, "n hypotheses length"]]
"""One array that varies with the column, and one that varies with the row."""

Entries = Callable[[Colours], tuple[Float[Array, "heads n pixels"], Float[Array, "heads m pixels"]]]
"""Attention's keys and values, which depend on each pixel's own colours."""

Attend = Callable[[Array, Array, Array, Array], Array]
"""From queries (..., n, Q), keys (..., K, n), values (..., m, K) and weights (..., K, Q) to sums (..., m, Q)."""

LEFT, ABOVE = (0, -1), (-1, 0)
SKEW = 3  # all pixels with the same column + SKEW * row can be drawn together
CELL = ((0, 0), (0, 1), (1, 0), (1, 1))  # the rows and columns of its pixels
DECAY = 0.95  # of a running mean, for each pixel
WINDOW = 32  # attention stays within squares of this side, counted from the top left
_QUERY_ROWS = 8  # attend together, so that most of the products with later pixels are left out


def nearness(down: Array, right: Array) -> Array:
    """Attention's weight for the pixel at this step, before any comparison. It is 0 unless that pixel is earlier."""
    earlier = (down < 0) | ((down == 0) & (right < 0))
    return jnp.where(earlier, lax.rsqrt((1 + down**2 + right**2).astype(jnp.float32)), jnp.float32(0))


def transposed(x: Array) -> Array:
    """As a copy. A CPU multiplies at half the rate if the transpose is folded into the product, or is only a layout."""
    return lax.optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)


class Grid(abc.ABC):
    shape: Sequence[int]  # the batch, rows and columns of the images
    row: Array  # of each pixel
    column: Array
    columns: Array | int  # in its image
    is_needed: Array | None = None  # a sampler's coarse grid says here whether anything will read this step's results

    def around(self, x: OfColours, steps: Sequence[Step], outside: ArrayLike = 0) -> list[Array]:
        """For each step, x at that neighbour of each pixel."""
        inside = ((self.row + d >= 0) & (self.column + r >= 0) & (self.column + r < self.columns) for d, r in steps)
        return [jnp.where(mask, y, outside) for mask, y in zip(inside, self._shifted(x, steps), strict=True)]

    @abc.abstractmethod
    def running_mean(self, x: Array, step: Step) -> Array:
        """Over a pixel and all that lie `LEFT` of it or `ABOVE` it, with weights that fall by `DECAY`."""

    @abc.abstractmethod
    def each_pixel(self, x: Float[Array, "batch n"]) -> Float[Array, "n pixels"]: ...

    @abc.abstractmethod
    def cells(self) -> "Grid":
        """The grid of half the size. Odd lengths are rounded up."""

    @abc.abstractmethod
    def first_in_cells(self, x: Float[Array, "n pixels"]) -> Float[Array, "n cells"]: ...

    @abc.abstractmethod
    def from_cells(self, x: Float[Array, "4 n cells"]) -> Float[Array, "n pixels"]:
        """Each pixel gets what its cell has for its place in `CELL`."""

    # The next three read whole rows, so a sampler must go in raster order. A line is one row of one image.

    @abc.abstractmethod
    def correlate_above(self, x: OfColours, patterns: Patterns) -> Float[Array, "2 hypotheses lines"]:
        """For each axis, the sum over all rows above of x (2, n, pixels) times that axis's patterns."""

    @abc.abstractmethod
    def expectation(self, belief: Float[Array, "2 hypotheses lines"], patterns: Patterns) -> Float[Array, "2 n pixels"]:
        """Each pattern at each pixel, averaged over the hypotheses."""

    @abc.abstractmethod
    def attend(self, queries: Float[Array, "heads n pixels"], entries: Entries, attend: Attend) -> Array:
        """Applies `attend` to the entries of each pixel's `WINDOW`, weighted by `nearness`."""

    @abc.abstractmethod
    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]: ...


class Whole(Grid):
    """A batch of images, one after another in raster order. `widths` say where their padding begins."""

    def __init__(self, images: Array, widths: Array | None = None) -> None:
        *self.shape, channels = images.shape
        self._images, self._widths = images, widths
        self.colours = images.reshape(-1, channels).T.astype(jnp.float32)
        _, self.row, self.column = jnp.indices(self.shape, jnp.int32).reshape(3, -1)
        self.columns = self.shape[2] if widths is None else self.each_pixel(widths.reshape(-1, 1))[0]

    def each_pixel(self, x: Array) -> Array:
        return jnp.repeat(x.T, self.shape[1] * self.shape[2], axis=1)

    def running_mean(self, x: Array, step: Step) -> Array:
        places = np.arange(self.shape[2 if step == LEFT else 1])
        weights = np.tril(DECAY ** np.abs(places[:, None] - places))
        weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        with in_float32("running_mean"):
            lines = x.reshape(-1, *self.shape[1:])
            return (lines @ weights.T if step == LEFT else jnp.einsum("ra,nac->nrc", weights, lines)).reshape(x.shape)

    def cells(self) -> "Whole":
        return Whole(self._images[:, ::2, ::2], None if self._widths is None else (self._widths + 1) // 2)

    def first_in_cells(self, x: Array) -> Array:
        images = x.reshape(-1, *self.shape[1:])
        return lax.slice(images, (0, 0, 0), images.shape, (1, 2, 2)).reshape(len(x), -1)

    def from_cells(self, x: Array) -> Array:
        _, rows, columns = self.shape
        high, wide = (rows + 1) // 2, (columns + 1) // 2
        images = x.reshape(2, 2, -1, high, wide).transpose(2, 3, 0, 4, 1).reshape(-1, 2 * high, 2 * wide)
        return images[:, :rows, :columns].reshape(x.shape[1], -1)

    def correlate_above(self, x: OfColours, patterns: Patterns) -> Array:
        along, down = self._without_padding(x(self.colours)).reshape(2, -1, *self.shape)
        with in_float32("block_grid"):
            along = jnp.einsum("nbrc,nhc->hbr", along, patterns[0])
            down = jnp.einsum("nbr,nhr->hbr", down.sum(axis=-1), patterns[1])
        each_row = jnp.pad(jnp.stack([along, down])[..., :-1], [(0, 0), (0, 0), (0, 0), (1, 0)])
        return jnp.cumsum(each_row, axis=-1).reshape(2, len(along), -1)

    def expectation(self, belief: Array, patterns: Patterns) -> Array:
        along, down = belief.reshape(2, -1, *self.shape[:2])
        with in_float32("block_grid"):
            along = jnp.einsum("hbr,nhc->nbrc", along, patterns[0])
            down = jnp.einsum("hbr,nhr->nbr", down, patterns[1])
        return jnp.stack(jnp.broadcast_arrays(along, down[..., None])).reshape(2, len(along), -1)

    def attend(self, queries: Array, entries: Entries, attend: Attend) -> Array:
        batch, rows, columns = self.shape
        high, wide = min(rows, WINDOW), min(columns, WINDOW)
        down, across = math.ceil(rows / high), math.ceil(columns / wide)

        def to_windows(x: Array) -> Float[Array, "batch down across heads n pixels"]:
            padding = [(0, 0), (0, 0), (0, 0), (0, -rows % high), (0, -columns % wide)]
            x = jnp.pad(x.reshape(*x.shape[:2], *self.shape), padding).reshape(
                *x.shape[:2], batch, down, high, across, wide
            )
            return x.transpose(2, 3, 5, 0, 1, 4, 6).reshape(batch, down, across, *x.shape[:2], -1)

        keys, values = (to_windows(self._without_padding(x)) for x in entries(self.colours))
        queries, keys = to_windows(queries), transposed(keys)
        row, column = jnp.indices((high, wide), jnp.int32).reshape(2, -1)
        parts = []
        for start in range(0, high * wide, _QUERY_ROWS * wide):
            asking, seen = slice(start, start + _QUERY_ROWS * wide), slice(start + _QUERY_ROWS * wide)
            weights = nearness(row[seen, None] - row[asking], column[seen, None] - column[asking])
            weights = lax.optimization_barrier(weights)
            parts.append(attend(queries[..., asking], keys[..., seen, :], values[..., seen], weights))
        found = jnp.concatenate(parts, axis=-1).reshape(batch, down, across, -1, high, wide).transpose(3, 0, 1, 4, 2, 5)
        found = found.reshape(-1, batch, down * high, across * wide)[..., :rows, :columns]
        return found.reshape(queries.shape[3], -1, len(self.row))

    def _without_padding(self, x: Array) -> Array:
        return x if self._widths is None else jnp.where(self.column < self.columns, x, 0)

    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]:
        # Whatever comes from another row's end, or from another image, `around` then replaces.
        y = x(self.colours)
        lags = (np.clip(-down * self.shape[2] - right, 0, y.shape[-1]).item() for down, right in steps)
        return [lax.pad(y, jnp.float32(0), [(0, 0, 0)] * (y.ndim - 1) + [(lag, -lag, 0)]) for lag in lags]

"""The pixels that the lean network runs on at once: all of them, or one wavefront.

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

LEFT, ABOVE = (0, -1), (-1, 0)
SKEW = 3  # all pixels with the same column + SKEW * row can be drawn together
DECAY = 0.95  # of a running mean, for each pixel


class Grid(abc.ABC):
    row: Array  # of each pixel
    column: Array
    columns: Array | int  # in its image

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
    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]: ...


class Whole(Grid):
    """A batch of images, one after another in raster order. `widths` say where their padding begins."""

    def __init__(self, images: Array, widths: Array | None = None) -> None:
        *self.shape, channels = images.shape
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

    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]:
        # Whatever comes from another row's end, or from another image, `around` then replaces.
        y = x(self.colours)
        lags = (np.clip(-down * self.shape[2] - right, 0, y.shape[-1]).item() for down, right in steps)
        return [lax.pad(y, jnp.float32(0), [(0, 0, 0)] * (y.ndim - 1) + [(lag, -lag, 0)]) for lag in lags]


class Wavefront(Grid):
    """The pixels with column + SKEW * row == time. Each lane works along a row, and then takes the next that is free.

    `memory` has, for each look at other pixels in the order of the calls, what the last few wavefronts held.
    """

    def __init__(self, shape: tuple[int, ...], time: Array, memory: list[list[Array]] | None) -> None:
        self.batch, rows, self.columns, channels = shape
        period = math.ceil(self.columns / SKEW)
        lane = jnp.arange(min(period, rows), dtype=jnp.int32)
        turn, column = jnp.divmod(time - SKEW * lane, SKEW * period)
        # A lane that is outside the image repeats its nearest pixel. Nothing reads what it computes.
        self.rows_of_lanes = jnp.clip(lane + period * turn, 0, rows - 1)
        self.columns_of_lanes = jnp.minimum(column, self.columns - 1)
        self.row, self.column = (jnp.repeat(x, self.batch) for x in (self.rows_of_lanes, self.columns_of_lanes))
        self.blank = jnp.zeros((channels, len(self.row)), jnp.float32)
        self._memory, self._looks = memory, list[tuple[OfColours, list[Array]]]()

    @staticmethod
    def arrange(by_time: Array, rows: int, columns: int) -> Array:
        """From (time, lanes, ...) to (rows, columns, ...)."""
        row, column = np.indices((rows, columns), np.int32)
        return by_time[column + SKEW * row, row % by_time.shape[1]]

    def next_memory(self, colours: Colours) -> list[list[Array]]:
        return [[x(colours), *past[:-1]] for x, past in self._looks]

    def each_pixel(self, x: Array) -> Array:
        return jnp.tile(x.T, (1, len(self.rows_of_lanes)))

    def running_mean(self, x: Array, step: Step) -> Array:
        total = [x]  # what is remembered is the sum itself, which is known by the time it is asked for
        [before] = self.around(lambda _: total[0], [step])
        total[0] = x + DECAY * before
        count = (self.column if step == LEFT else self.row).astype(jnp.float32) + 1
        return total[0] * ((1 - DECAY) / -jnp.expm1(count * math.log(DECAY)))

    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]:
        lags = [-SKEW * down - right for down, right in steps]
        past = [jnp.zeros_like(x(self.blank))] * max(lags) if self._memory is None else self._memory[len(self._looks)]
        self._looks.append((x, past))
        return [jnp.roll(past[lag - 1], -down * self.batch, -1) for lag, (down, _) in zip(lags, steps, strict=True)]

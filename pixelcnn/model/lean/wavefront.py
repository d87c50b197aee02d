"""The pixels that a sampler can draw at once, and its memory of the ones before."""

import copy
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pixelcnn.model.lean.grid import CELL, DECAY, LEFT, SKEW, Colours, Grid, OfColours, Step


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
        self._stride = 1  # pixels between neighbours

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

    def cells(self) -> "Wavefront":
        """Every lane stands for its pixel's cell, and counts only at that cell's first pixel. The memory is shared."""
        cells = copy.copy(self)
        cells.row, cells.column, cells.columns = self.row // 2, self.column // 2, (self.columns + 1) // 2
        cells._stride *= 2
        return cells

    def first_in_cells(self, x: Array) -> Array:
        return x

    def from_cells(self, x: Array) -> Array:
        def at_first(place: int, down: int, right: int) -> Array:
            return self._shifted(lambda _: x[place], [(-down, -right)])[0] if place else x[0]

        place = jnp.broadcast_to(2 * (self.row % 2) + self.column % 2, x.shape[1:])
        return lax.select_n(place, *(at_first(i, *step) for i, step in enumerate(CELL)))

    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]:
        steps = [(self._stride * down, self._stride * right) for down, right in steps]
        lags = [-SKEW * down - right for down, right in steps]
        past = [jnp.zeros_like(x(self.blank))] * max(lags) if self._memory is None else self._memory[len(self._looks)]
        self._looks.append((x, past))
        return [jnp.roll(past[lag - 1], -down * self.batch, -1) for lag, (down, _) in zip(lags, steps, strict=True)]

"""The pixels that a sampler can draw at once, and its memory of the ones before."""

import copy
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model.lean.grid import (
    CELL,
    DECAY,
    LEFT,
    WINDOW,
    Attend,
    Colours,
    Entries,
    Grid,
    OfColours,
    Patterns,
    Step,
    nearness,
    transposed,
)
from pixelcnn.model.precision import in_float32

Memory = list[tuple[Array, Array]]
"""For each look at other pixels, in order: a ring of past values, and the newest, which is yet to be put in."""


class Wavefront(Grid):
    """The pixels with column + skew * row == time. Each lane works along a row, and then takes the next that is free.

    A skew of the image's width gives one lane, which goes in raster order.
    """

    def __init__(self, shape: tuple[int, ...], skew: int, time: Array, memory: Memory | None) -> None:
        self.batch, rows, self.columns, channels = shape
        self.shape, self._skew, self._time = shape[:3], skew, time
        period = math.ceil(self.columns / skew)
        lane = jnp.arange(min(period, rows), dtype=jnp.int32)
        turn, column = jnp.divmod(time - skew * lane, skew * period)
        # A lane that is outside the image repeats its nearest pixel. Nothing reads what it computes.
        self.rows_of_lanes = jnp.clip(lane + period * turn, 0, rows - 1)
        self.columns_of_lanes = jnp.minimum(column, self.columns - 1)
        self.row, self.column = (jnp.repeat(x, self.batch) for x in (self.rows_of_lanes, self.columns_of_lanes))
        self.blank = jnp.zeros((channels, len(self.row)), jnp.float32)
        self._memory, self._looks = memory, list[tuple[Array, OfColours]]()
        self._stride = 1  # pixels between neighbours

    @staticmethod
    def arrange(by_time: Array, rows: int, columns: int, skew: int) -> Array:
        """From (time, lanes, ...) to (rows, columns, ...)."""
        row, column = np.indices((rows, columns), np.int32)
        return by_time[column + skew * row, row % by_time.shape[1]]

    def next_memory(self, colours: Colours) -> Memory:
        return [(ring, x(colours)) for ring, x in self._looks]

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
        if len(self.rows_of_lanes) == 1:  # of several lanes, nearly always one counts
            cells.is_needed = (self.rows_of_lanes[0] | self.columns_of_lanes[0]) % cells._stride == 0
        return cells

    def first_in_cells(self, x: Array) -> Array:
        return x

    def from_cells(self, x: Array) -> Array:
        def at_first(place: int, down: int, right: int) -> Array:
            return self._shifted(lambda _: x[place], [(-down, -right)])[0] if place else x[0]

        place = jnp.broadcast_to(2 * (self.row % 2) + self.column % 2, x.shape[1:])
        return lax.select_n(place, *(at_first(i, *step) for i, step in enumerate(CELL)))

    def correlate_above(self, x: OfColours, patterns: Patterns) -> Array:
        def with_this_pixel(colours: Colours) -> Array:
            with in_float32("block_grid"):
                return jnp.stack([so_far + transposed(self._here(patterns)) @ x(colours), above])

        so_far = above = jnp.zeros((2, patterns[0].shape[1], self.batch), jnp.float32)  # for the memory's shape
        [[so_far, above]] = self._history(with_this_pixel, 1)
        above = jnp.where(self.column == 0, so_far, above)
        return above

    def expectation(self, belief: Array, patterns: Patterns) -> Array:
        with in_float32("block_grid"):
            return self._here(patterns) @ belief

    def attend(self, queries: Array, entries: Entries, attend: Attend) -> Array:
        _, rows, columns = self.shape
        high, wide, row, column = min(rows, WINDOW), min(columns, WINDOW), self.row[0], self.column[0]
        left = column // wide * wide
        first = jnp.minimum(left, columns - wide)  # the slice of a window that the edge cuts begins before it

        def window(which: int, axis: int) -> Array:
            """With its pixels along `axis`, where the product wants them, so that no step copies them all."""
            ring = self._history(lambda colours: jnp.moveaxis(entries(colours)[which], -1, 0), high * columns, axis)
            before, after = ring.shape[:axis], ring.shape[axis + 1 :]
            held = lax.dynamic_slice_in_dim(ring.reshape(*before, high, columns, *after), first, wide, axis + 1)
            return held.reshape(*before, -1, *after)

        rows_held, columns_held = jnp.indices((high, wide), jnp.int32).reshape(2, -1, 1)
        weights = nearness(rows_held - row % high, first + columns_held - column) * (first + columns_held >= left)
        sums = attend(jnp.moveaxis(queries, -1, 0)[..., None], window(0, axis=2), window(1, axis=3), weights)
        return jnp.moveaxis(sums[..., 0], 0, -1)

    def _here(self, patterns: Patterns) -> Float[Array, "2 n hypotheses"]:
        places = self.column[0], self.row[0]
        return jnp.stack([jnp.asarray(np.moveaxis(one, -1, 0))[at] for one, at in zip(patterns, places, strict=True)])

    def _shifted(self, x: OfColours, steps: Sequence[Step]) -> list[Array]:
        steps = [(self._stride * down, self._stride * right) for down, right in steps]
        lags = [-self._skew * down - right for down, right in steps]  # one below 1 leads out of a narrow image
        ring = self._history(x, max(1, *lags))
        past = (ring[(self._time - lag) % len(ring)] for lag in lags)
        return [jnp.roll(one, -down * self.batch, -1) for one, (down, _) in zip(past, steps, strict=True)]

    def _history(self, x: OfColours, length: int, axis: int = 0) -> Array:
        """x at the last `length` times, with time t at index t % length of a new `axis`.

        The newest value goes in at the start of the next step, before any read, so that XLA need not copy the ring.
        """
        if self._memory is None:
            ring = jnp.moveaxis(jnp.zeros((length, *x(self.blank).shape), jnp.float32), 0, axis)
        else:
            ring = lax.dynamic_update_index_in_dim(*self._memory[len(self._looks)], (self._time - 1) % length, axis)
        self._looks.append((ring, x))
        return ring

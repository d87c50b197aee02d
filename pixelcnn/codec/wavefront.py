"""The pixels of a tile that are coded together: those with column + 3 * row == time.

Lane j has columns 3j to 3j + 2. There are always LANES of them, so that one compiled program serves every size.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Int

from pixelcnn.codec import fixed
from pixelcnn.codec.container import TILE_COLUMNS, TILE_ROWS
from pixelcnn.model.lean.grid import LEFT, SKEW, Step

LANES = TILE_COLUMNS // SKEW
Memory = dict[str, Int[Array, "times values lanes"]]
"""By name, what the last few wavefronts held, the latest first."""


def length(rows: Any, columns: Any) -> Any:
    """How many wavefronts a tile has."""
    return columns + SKEW * (rows - 1)


LONGEST = length(TILE_ROWS, TILE_COLUMNS)


def places(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's time and lane."""
    row, column = np.indices((rows, columns))
    return column + SKEW * row, column // SKEW


class Wavefront:
    """Whatever a layer looks at with `around`, it must also `keep`, once it is known for this wavefront."""

    def __init__(self, rows: Array, columns: Array, time: Array, memory: Memory) -> None:
        lane = jnp.arange(LANES, dtype=jnp.int32)
        self._phase, self.columns = time % SKEW, columns
        self.row, self.column = time // SKEW - lane, SKEW * lane + self._phase
        self.is_inside = (self.row >= 0) & (self.row < rows) & (self.column < columns)
        self.memory = dict(memory)

    def around(self, name: str, size: int, steps: Sequence[Step], outside: ArrayLike = 0) -> list[Array]:
        """For each step, the `size` values that were kept for that neighbour of each pixel."""
        lags = [-SKEW * down - right for down, right in steps]
        past = self.memory.setdefault(name, jnp.zeros((max(lags), size, LANES), jnp.int32))
        found = []
        for lag, (down, right) in zip(lags, steps, strict=True):
            x, side = past[lag - 1], int(np.sign(right))
            if side:
                beside = lax.pad(x, jnp.int32(0), [(0, 0, 0), (-side, side, 0)])
                x = jnp.where((self._phase + right) // SKEW == 0, x, beside)
            exists = (self.row + down >= 0) & (self.column + right >= 0) & (self.column + right < self.columns)
            found.append(jnp.where(exists, x, outside))
        return found

    def keep(self, name: str, x: Int[Array, "values lanes"]) -> None:
        self.memory[name] = jnp.concatenate([x[None], self.memory[name][:-1]])

    def running_mean(self, name: str, x: Array, step: Step) -> Array:
        """It is kept with four more bits."""
        [before] = self.around(name, len(x), [step])
        rate = fixed.look_up("rate", self.column if step == LEFT else self.row)
        mean = before + fixed.shifted(((x << 4) - before) * rate, 12)
        self.keep(name, mean)
        return fixed.shifted(mean, 4)

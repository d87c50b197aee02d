"""`coarse_levels`: blocks that run on every second row and column, and see twice as far for a quarter of the FLOP."""

import flax.linen as nn
from jax import Array

from pixelcnn.model.lean.features import NEIGHBOURS, joined
from pixelcnn.model.lean.grid import CELL, Grid
from pixelcnn.model.lean.layers import Block, Dense, Dropout, normalized
from pixelcnn.model.precision import Arithmetic


class Coarse(nn.Module):
    """A cell of 2x2 pixels reads the stream at and before its first pixel, so all four may use what it finds."""

    arithmetic: Arithmetic
    levels: int

    @nn.compact
    def __call__(self, x: Array, grid: Grid, dropout: Dropout) -> Array:
        width, y, cells = len(x), normalized(x), grid.cells()
        read = joined([grid.first_in_cells(one) for one in (y, *grid.around(lambda _: y, NEIGHBOURS[:3]))])
        z = Dense(width, self.arithmetic, name="down")(read)
        z = Block(self.arithmetic, 0, name="before")(z, cells, dropout.part(0))
        if self.levels > 1:
            z = Coarse(self.arithmetic, self.levels - 1, name="coarse")(z, cells, dropout.part(1))
        z = Block(self.arithmetic, 0, name="after")(z, cells, dropout.part(2))
        found = Dense(len(CELL) * width, self.arithmetic, 0.3, use_bias=False, name="up")(normalized(z))
        return x + grid.from_cells(found.reshape(len(CELL), width, -1))

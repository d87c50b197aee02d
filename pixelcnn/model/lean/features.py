"""What the earlier pixels say of a pixel before any layer runs. It is float32, and in units of one level."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model.lean.grid import ABOVE, LEFT, Colours, Grid

Planes = Float[Array, "channels pixels"]
"""Red, green less red, and blue less green; or grey."""

CB_SHARE = 0.3375  # blue less green, plus this share of green less red, is in proportion to JPEG's Cb

NEIGHBOURS = (LEFT, ABOVE, (-1, -1), (-1, 1), (0, -2), (-2, 0), (-1, -2), (-1, 2), (-2, -1), (-2, 1), (-2, -2), (-2, 2))

_SPREAD = np.array([0.15, 0.15, 0.075, 0.075, 0.075, 0.075], np.float32)[:, None, None]  # of the first neighbours
# One for each plane.
_LEAST_SPREAD = np.array([0.5, 0.25, 0.25], np.float32)[:, None]
_RESIDUAL_OUTSIDE = np.array([8, 2, 2], np.float32)[:, None]
_USUAL_LOG_SPREAD = np.array([1.5, 0, 0], np.float32)[:, None]


class Neighbourhood(NamedTuple):
    anchor: Planes  # a first guess at each plane
    spread: Planes  # how far off that guess has been nearby
    differences: Float[Array, "neighbours channels pixels"]  # from the anchor
    cb_share: float  # of the second plane that is added to the third

    def residual(self, colours: Colours) -> Planes:
        return to_planes(colours, self.cb_share) - self.anchor


def observe(
    grid: Grid, channels: int, levels: int, cb_share: float
) -> tuple[Neighbourhood, Float[Array, "features pixels"]]:
    unit, top, planes = levels / 256, levels - 1, functools.partial(to_planes, cb_share=cb_share)
    # A neighbour outside the image is replaced by the pixel above, or else the one to the left, or else grey.
    [left] = grid.around(planes, [LEFT], np.array([top / 2, 0, 0], np.float32)[:channels, None])
    [nearest] = grid.around(planes, [ABOVE], left)
    around = jnp.stack(grid.around(planes, NEIGHBOURS, nearest))
    anchor = lax.optimization_barrier(0.8 * (around[0] + around[1]) - 0.6 * around[2])

    def residual(colours: Colours) -> Planes:
        return planes(colours) - anchor

    near = NEIGHBOURS[: len(_SPREAD)]
    sizes = jnp.stack(grid.around(lambda colours: abs(residual(colours)), near, unit * _RESIDUAL_OUTSIDE[:channels]))
    spread = (sizes * _SPREAD).sum(axis=0) + _LEAST_SPREAD[:channels]
    errors, level = jnp.stack(grid.around(residual, near)) / spread, anchor[:1]
    for c in range(1, channels):
        level = jnp.concatenate([level, anchor[c : c + 1] + origin(level, c, cb_share)])
    row, column, to_the_right = grid.row, grid.column, grid.columns - 1 - grid.column
    features = [
        soft_clip((around - anchor) / spread),
        soft_clip(errors),
        log_size(errors),
        jnp.log(spread) - (_USUAL_LOG_SPREAD[:channels] + np.float32(math.log(unit))),
        anchor[:1] / (64 * unit) - 2,
        anchor[1:] / (32 * unit),
        4 / (4 + jnp.maximum(jnp.stack([level, top - level]), 0)),
        jnp.stack([x == distance for x in (row, column, to_the_right) for distance in (0, 1)]).astype(jnp.float32),
    ]
    # Without the barriers XLA computes these anew inside each kernel that reads them.
    anchor, spread, differences, inputs = lax.optimization_barrier((anchor, spread, around - anchor, joined(features)))
    return Neighbourhood(anchor, spread, differences, cb_share), inputs


def origin(colours: Colours, plane: int, cb_share: float) -> Float[Array, " pixels"]:
    """What a plane after the first is measured from. It reads only the earlier colours."""
    return colours[1] - cb_share * (colours[1] - colours[0]) if plane == 2 and cb_share else colours[plane - 1]


def to_planes(colours: Colours, cb_share: float) -> Planes:
    return jnp.stack([colours[0], *(colours[c] - origin(colours, c, cb_share) for c in range(1, len(colours)))])


def soft_clip(x: Array) -> Array:
    """x / 2 near zero, and never beyond 2."""
    return 0.5 * x * lax.rsqrt(1 + x * x / 16)


def log_size(x: Array) -> Array:
    return 0.5 * jnp.log(x * x + 0.1)


def joined(arrays: Sequence[Array]) -> Float[Array, "features pixels"]:
    return jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in arrays])

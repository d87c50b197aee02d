"""The lean network's layers. Each takes and gives (features, pixels)."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Key

from pixelcnn.model.distribution import random_words
from pixelcnn.model.lean.features import NEIGHBOURS, Neighbourhood, Planes, joined, log_size, soft_clip
from pixelcnn.model.lean.grid import ABOVE, CELL, LEFT, Colours, Grid, transposed
from pixelcnn.model.precision import Arithmetic, Operand

_EXPANSION = 2  # a block's hidden width over the stream's
_TAPS = NEIGHBOURS[:4]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(kernel: Float[Array, "*n out in"], x: Float[Array, "*n in pixels"], arithmetic: Arithmetic) -> Array:
    """What `Arithmetic.bilinear` would compute, with the operands held in bfloat16 where the arithmetic allows."""
    return _forward(kernel, x, arithmetic)[0]


def _forward(kernel: Array, x: Array, arithmetic: Arithmetic) -> tuple[Array, tuple[Operand, Operand]]:
    operands = arithmetic.operand(kernel), arithmetic.operand(x)
    return arithmetic.multiply(jnp.matmul, *operands), operands


def _backward(arithmetic: Arithmetic, operands: tuple[Operand, Operand], cotangent: Array) -> tuple[Array, Array]:
    (kernel, x), dy = operands, arithmetic.gradient_operand(cotangent)
    to_kernel = arithmetic.multiply(functools.partial(jnp.einsum, "...op,...ip->...oi"), dy, x)
    return to_kernel, arithmetic.multiply(jnp.matmul, tuple(map(transposed, kernel)), dy)


product.defvjp(_forward, _backward)


class Dense(nn.Module):
    """`scale` is the deviation of its first outputs, for inputs of deviation 1. `is_needed` is as in `Grid`."""

    features: int
    arithmetic: Arithmetic
    scale: float = 1.0
    use_bias: bool = True
    is_needed: Array | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        draw = nn.initializers.normal(self.scale / math.sqrt(len(x)))
        kernel = self.param("kernel", draw, (self.features, len(x)), jnp.float32)
        multiply = functools.partial(product, kernel, x, self.arithmetic)
        skip = functools.partial(jnp.zeros, (self.features, x.shape[1]), jnp.float32)
        y = multiply() if self.is_needed is None else lax.cond(self.is_needed, multiply, skip)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, self.features, jnp.float32)[:, None]
        return y


def normalized(x: Array) -> Array:
    return x * lax.rsqrt((x * x).mean(axis=0) + 1e-6)


def gated(opening: Array, value: Array) -> Array:
    return jnp.where(opening > 0, opening * value, jnp.float32(0))


class Dropout(NamedTuple):
    """An image's masks depend on its own key alone. Outside training there are no keys."""

    keys: Key[Array, " batch"] | None
    rate: float

    def part(self, number: int) -> "Dropout":
        """With keys of its own."""
        if self.keys is None:
            return self
        return Dropout(jax.vmap(jax.random.fold_in, (0, None))(self.keys, number), self.rate)

    def __call__(self, x: Array) -> Array:
        if self.keys is None or not self.rate:
            return x
        words = random_words(self.keys, (len(x), x.shape[1] // len(self.keys))).swapaxes(0, 1)
        survives = words.reshape(x.shape) >= jnp.uint32(int(self.rate * 2**32))
        return x * (survives * jnp.float32(1 / (1 - self.rate)))


class Block(nn.Module):
    """A gated residual block, whose gates see four neighbours. `number` counts from 0, which has no running means."""

    arithmetic: Arithmetic
    number: int

    @nn.compact
    def __call__(self, x: Array, grid: Grid, dropout: Dropout, place: Sequence[Array] = ()) -> Array:
        dense, width = functools.partial(Dense, arithmetic=self.arithmetic, is_needed=grid.is_needed), len(x)
        if self.number and (share := width // 4):
            # Running means tell a pixel of the image's noise and colour, at almost no cost.
            both, along, down = jnp.split(normalized(x)[width - 3 * share :], 3)
            means = [grid.running_mean(grid.running_mean(both, LEFT), ABOVE)]
            means += [grid.running_mean(along, LEFT), grid.running_mean(down, ABOVE)] if self.number % 2 else []
            x += dense(width, scale=0.3, use_bias=False, name="means")(joined(means))

        y = normalized(x)
        taps = self.param("taps", _first_taps, width)[..., None]
        others = zip(taps[:-1], grid.around(lambda _: y, _TAPS), strict=True)
        around = sum((tap * other for tap, other in others), taps[-1] * y)
        opening = dense(_EXPANSION * width, name="gate")(joined([around, *place]))
        hidden = gated(opening, dense(_EXPANSION * width, name="value")(y))
        return x + dense(width, scale=0.3, use_bias=False, name="project")(dropout(hidden))


def _first_taps(key: Array, width: int) -> Float[Array, "5 width"]:
    """Each neighbour starts with an eighth of the channels, and the pixel itself with the rest."""
    source = jnp.minimum(8 * jnp.arange(width) // width, len(_TAPS))
    return jax.nn.one_hot(source, len(_TAPS) + 1, dtype=jnp.float32, axis=0)


class Guess(NamedTuple):
    centre: Planes  # of the residual
    log_scale: Planes  # over the spread

    def error(self, near: Neighbourhood, colours: Colours) -> Planes:
        return (near.residual(colours) - self.centre) / scale_of(near, self.log_scale)


class Filter(nn.Module):
    """Predicts each plane's residual, as a filter over its neighbours; and the log of its scale over the spread."""

    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, y: Array, near: Neighbourhood) -> tuple[Planes, Planes]:
        taps, channels, pixels = near.differences.shape
        outputs = Dense(taps * (2 * channels - 1) + 2 * channels, self.arithmetic, 0.1, name="dense")(y)
        offset, log_scale, own, across = jnp.split(outputs, [channels, 2 * channels, (2 + taps) * channels])
        from_own_plane = (own.reshape(taps, channels, pixels) * near.differences).sum(axis=0)
        centre = 0.5 * offset * near.spread + 0.15 * from_own_plane
        from_plane_before = (across.reshape(taps, channels - 1, pixels) * near.differences[:, :-1]).sum(axis=0)
        return centre + 0.04 * jnp.pad(from_plane_before, ((1, 0), (0, 0))), log_scale


class Feedback(nn.Module):
    """Makes a first guess at each pixel, and tells the stream how wrong it was at the nearest earlier ones."""

    exact: Arithmetic  # for the guess
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: Array, grid: Grid, near: Neighbourhood) -> tuple[Array, Guess]:
        centre, log_scale = guess = Guess(*Filter(self.exact, name="guess")(normalized(x), near))

        def errors(colours: Colours) -> Array:
            error = lax.optimization_barrier(guess.error(near, colours))
            return jnp.stack([soft_clip(error), log_size(error)])

        feedback_features = joined([*grid.around(errors, NEIGHBOURS[:8]), soft_clip(centre / near.spread), log_scale])
        return x + Dense(len(x), self.arithmetic, 0.3, use_bias=False, name="tell")(feedback_features), guess


def scale_of(near: Neighbourhood, log_scale: Planes) -> Planes:
    return near.spread * jnp.exp(log_scale) + 0.05


class Coarse(nn.Module):
    """Blocks that run on every second row and column, and so see twice as far for a quarter of the FLOP.

    A cell of 2x2 pixels reads the stream at and before its first pixel, so all four may use what it finds.
    """

    arithmetic: Arithmetic
    levels: int

    @nn.compact
    def __call__(self, x: Array, grid: Grid, dropout: Dropout) -> Array:
        width, y, cells = len(x), normalized(x), grid.cells()
        dense = functools.partial(Dense, arithmetic=self.arithmetic, is_needed=cells.is_needed)
        read = joined([grid.first_in_cells(one) for one in (y, *grid.around(lambda _: y, NEIGHBOURS[:3]))])
        z = dense(width, name="down")(read)
        z = Block(self.arithmetic, 0, name="before")(z, cells, dropout.part(0))
        if self.levels > 1:
            z = Coarse(self.arithmetic, self.levels - 1, name="coarse")(z, cells, dropout.part(1))
        z = Block(self.arithmetic, 0, name="after")(z, cells, dropout.part(2))
        found = dense(len(CELL) * width, scale=0.3, use_bias=False, name="up")(normalized(z))
        return x + grid.from_cells(found.reshape(len(CELL), width, -1))

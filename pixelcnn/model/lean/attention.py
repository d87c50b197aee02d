"""`attention_layers`: a pixel looks up earlier ones with surroundings like its own, and learns how they turned out."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model.lean.features import Neighbourhood, joined, log_size, soft_clip
from pixelcnn.model.lean.grid import WINDOW, Colours, Grid
from pixelcnn.model.lean.layers import Dense, Guess, normalized, product
from pixelcnn.model.precision import Arithmetic

_SIZE = 32  # of a query, a key and a value
_FEATURES_PER_HEAD = 96
_FREQUENCIES = np.array([1, 0.4, 0.16, 0.064], np.float32)[:, None]  # in radians for each row, and for each column
_SINK = 0.1  # the weight of attending to nothing


class Attention(nn.Module):
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: Array, grid: Grid, near: Neighbourhood, guess: Guess | None, place: Sequence[Array]) -> Array:
        heads, y = max(len(x) // _FEATURES_PER_HEAD, 1), joined([normalized(x), *place])
        queries, keys, values = (
            Dense(heads * _SIZE, self.arithmetic, 0.4, name=name)(y).reshape(heads, _SIZE, -1)
            for name in ("query", "key", "value")
        )
        from_own = Dense(2 * heads * _SIZE, self.arithmetic, 0.4, use_bias=False, name="own")

        def entries(colours: Colours) -> tuple[Array, Array]:
            """These see the pixel's own colours, so only later pixels may read them."""
            residual = near.residual(colours) / near.spread
            error = guess.error(near, colours) if guess else residual
            own = from_own(joined([soft_clip(error), log_size(error), soft_clip(residual)])).reshape(2, *keys.shape)
            ones = jnp.ones_like(keys[:, :1])  # their weighted sum is the softmax's denominator
            return _placed(keys + own[0], grid), jnp.concatenate([values + own[1], ones], axis=1)

        def attend(queries: Array, keys: Array, values: Array, nearness: Array) -> Array:
            scores = product(keys, queries, self.arithmetic)
            return product(values, jnp.exp(scores) * nearness, self.arithmetic)

        sums = grid.attend(_placed(queries, grid), entries, attend)
        found = joined([sums[:, :-1] / (sums[:, -1:] + _SINK)])
        return x + Dense(len(x), self.arithmetic, 0.3, use_bias=False, name="project")(found)


def _placed(x: Float[Array, "heads size pixels"], grid: Grid) -> Array:
    """Bounds a query or key, so that exp of a score cannot overflow, and turns half of it by the pixel's place.

    The turn is rotary position embedding (Su et al., 2021), along both axes.
    """
    x *= lax.rsqrt(1 + (x * x).mean(axis=1, keepdims=True))
    angles = jnp.concatenate([_FREQUENCIES * (at % WINDOW).astype(jnp.float32) for at in (grid.row, grid.column)])
    cos, sin = lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    a, b, rest = jnp.split(x, [len(angles), 2 * len(angles)], axis=1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=1)

"""`block_grid`: infers, from the rows above, the block grid of the JPEG that an image was reduced from.

A JPEG codes colour in blocks of 16x16 pixels from its top left corner, and keeps little detail inside one. Reduced to
32 pixels from a side of S, its colours are smooth within cells of 512 / S pixels, and jump between them.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model.lean.features import Neighbourhood, Planes, joined, log_size, soft_clip
from pixelcnn.model.lean.grid import Colours, Grid, Whole
from pixelcnn.model.lean.layers import Dense, normalized
from pixelcnn.model.precision import Arithmetic

SIDES = np.linspace(56, 166, 96)  # the hypotheses for S. One more, the last, is that there is no grid.
_KNOTS = 3  # how clear a harmonic is depends on the period, so each has a vote for short, middling and long sides
_VOTE_WEIGHT = 0.05

# At some wrong side, a higher harmonic looks just like the true side's first. So that no such alias takes hold, the
# first harmonic votes loudest, and starts out voting for jumps in colour.
LOUDNESS = np.array([1, 0.5, 0.25])
_VOTE_SCALES = np.array([*np.tile(LOUDNESS.repeat(2), _KNOTS), 1], np.float32)[:, None]
_VOTE_OF_A_JUMP = np.array([*[1.6, 1.1, 0, 0, 0, 0] * _KNOTS, 0], np.float32)[:, None]


class BlockGrid(nn.Module):
    """Gives 8 features for each axis: the expected harmonics at the pixel, the expected side, and no grid's chance."""

    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: Array, grid: Grid, near: Neighbourhood) -> Float[Array, "16 pixels"]:
        y = normalized(x)
        from_stream = Dense(2 * len(_VOTE_SCALES), self.arithmetic, 0.1, name="vote")(y)
        from_own = Dense(2 * len(_VOTE_SCALES), self.arithmetic, 0.03, use_bias=False, name="own_vote")

        def votes(colours: Colours) -> Float[Array, "2 votes pixels"]:
            """These see the pixel's own colours, so only later rows may count them."""
            own, jump = near.residual(colours) / near.spread, jumps(near, colours)
            learned = from_stream + from_own(joined([soft_clip(own), log_size(own), jump]))
            fixed = jnp.stack([_in_colour(jump), -_in_colour(jump)])[:, None] * _VOTE_OF_A_JUMP
            return learned.reshape(fixed.shape) * _VOTE_SCALES + fixed

        lengths = grid.shape[2], grid.shape[1]
        prior = self.param("prior", nn.initializers.zeros, (2, len(SIDES) + 1), jnp.float32)
        logits = prior[..., None] + _VOTE_WEIGHT * grid.correlate_above(votes, [*map(_vote_patterns, lengths)])
        belief = jax.nn.softmax(logits, axis=1)
        if isinstance(grid, Whole):  # for `aliases`
            self.sow("intermediates", "belief", belief)
            self.sow("intermediates", "jumps", _in_colour(jumps(near, grid.colours)))
        return lax.optimization_barrier(joined([grid.expectation(belief, [*map(_feature_patterns, lengths)])]))


def jumps(near: Neighbourhood, colours: Colours) -> Planes:
    """How much more each plane changes from the left than from above."""
    left, above = jnp.log1p((near.residual(colours) - near.differences[:2]) ** 2)
    return 0.5 * (left - above)


def _in_colour(x: Planes) -> Float[Array, " pixels"]:
    """The mean over the colour planes. A grey image's one plane stands for them."""
    return x[-2:].mean(axis=0)


def harmonics(length: int, sides: np.ndarray = SIDES) -> Float[np.ndarray, "6 sides length"]:
    """Cosines and sines of each pixel's place within its cell."""
    phase = 2 * np.pi * (np.arange(length) + 0.5) * sides[:, None] / 512
    return np.stack([wave(m * phase) for m in (1, 2, 3) for wave in (np.cos, np.sin)])


def _vote_patterns(length: int) -> Float[np.ndarray, "votes hypotheses length"]:
    knots = np.stack([np.interp(SIDES, SIDES[[0, len(SIDES) // 2, -1]], one) for one in np.eye(_KNOTS)])
    return _with_no_grid((knots[:, None, :, None] * harmonics(length)).reshape(-1, len(SIDES), length))


def _feature_patterns(length: int) -> Float[np.ndarray, "8 hypotheses length"]:
    side = np.broadcast_to(np.linspace(-1, 1, len(SIDES))[:, None], (1, len(SIDES), length))
    return 2 * _with_no_grid(np.concatenate([harmonics(length), side]))


def _with_no_grid(patterns: np.ndarray) -> np.ndarray:
    """Adds that hypothesis, and a pattern that is 1 for it alone."""
    padded = np.pad(patterns, ((0, 1), (0, 1), (0, 0))).astype(np.float32)
    padded[-1, -1] = 1
    return padded

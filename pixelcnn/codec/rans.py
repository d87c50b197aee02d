"""The entropy coder: range asymmetric numeral systems (Duda, 2013), with a state for each lane and one stream of bytes.

A library's coder would need a call from the compiled loop for each wavefront and colour, with a table of every level's
probability, and its way of rounding those would become part of our format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, UInt8, UInt32

from pixelcnn.codec.fixed import CDF_BITS

LEAST_STATE = 2**24  # it is also every lane's state before the encoder starts, and so after the decoder ends
_BYTES = np.arange(3)  # that one level can take


def encode(starts: Int[np.ndarray, "turns lanes"], sizes: Int[np.ndarray, "turns lanes"]) -> bytes:
    """From each level's interval. A lane with nothing to code at some turn has a size of 0 there."""
    state, pieces = np.full(starts.shape[1], LEAST_STATE), []
    sizes = np.where(sizes, sizes.astype(np.int64), 2**CDF_BITS)  # what is certain changes no state
    for start, size in zip(starts[::-1], sizes[::-1], strict=True):
        lowest = state[:, None] >> 8 * _BYTES
        leaves = lowest >= size[:, None] << (32 - CDF_BITS)
        pieces.append(lowest[:, ::-1][leaves[:, ::-1]].astype(np.uint8))
        quotient, remainder = np.divmod(state >> 8 * leaves.sum(axis=1), size)
        state = (quotient << CDF_BITS) + remainder + start
    return state.astype("<u4").tobytes() + np.concatenate(pieces[::-1]).tobytes()


class Decoder(NamedTuple):
    state: UInt32[Any, " lanes"]
    position: Int[Any, ""]  # of the next byte

    def take(
        self, stream: UInt8[Array, " bytes"], below: Callable[[Array], Array], is_coded: Bool[Array, " lanes"]
    ) -> tuple["Decoder", Array]:
        """A level for each lane, found by halving. `below` is the cumulative distribution."""
        slot = (self.state & (2**CDF_BITS - 1)).astype(jnp.int32)

        def halve(turn: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            level, start, end = found
            edge = below(middle := level + (128 >> turn))
            is_above = edge <= slot
            return jnp.where(is_above, middle, level), jnp.where(is_above, edge, start), jnp.where(is_above, end, edge)

        zero = jnp.zeros_like(slot)
        level, start, end = lax.fori_loop(0, 8, halve, (zero, zero, zero + 2**CDF_BITS))
        state = (end - start).astype(jnp.uint32) * (self.state >> CDF_BITS) + (slot - start).astype(jnp.uint32)
        state = jnp.where(is_coded, state, self.state)
        count = (lax.clz(state) >> 3).astype(jnp.int32)
        ends = self.position + jnp.cumsum(count)
        for number in _BYTES.tolist():
            byte = stream.at[ends - count + number].get(mode="clip")
            state = jnp.where(number < count, state << 8 | byte, state)
        return Decoder(state, ends[-1]), level

"""Arithmetic that gives the same bits on every device. Numbers are int32, with 256 standing for 1.

Every operand is limited so that nothing overflows. A limit that is reached costs bytes, and never correctness.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from pixelcnn.errors import UserError

ONE = 256
MOST = 2**17 - 1  # of a number
MOST_INPUT = 2047  # of a layer
_MOST_ROW = 8192  # the sum of a row's weights' sizes. Times MOST_INPUT, it is an integer that float32 holds.
CDF_BITS = 18
_RANGE = 64 * ONE  # of the tables of `soft_clip` and `log_size`
_SIGMOID_RANGE = 14 * ONE


def real_tables() -> dict[str, np.ndarray]:
    """Before rounding. A test shows that no entry is near enough to a tie for one library's `exp` to round it apart."""
    mantissa, x = np.arange(256), np.arange(-_RANGE, _RANGE + 1) / ONE
    return {
        "log": 65536 * np.log(1 + (mantissa + 0.5) / 256),
        "exp": 4096 * np.exp2(mantissa / 256),
        "soft_clip": ONE * 0.5 * x / np.sqrt(1 + x * x / 16),
        "log_size": ONE * 0.5 * np.log(x * x + 0.1),
        "sigmoid": (2**CDF_BITS - 256) / (1 + np.exp(-np.arange(-_SIGMOID_RANGE, _SIGMOID_RANGE + 1) / ONE)),
        "rate": 4096 * 0.05 / (1 - 0.95 ** np.arange(1, 129)),
    }


_TABLES = {name: np.rint(table).astype(np.int32) for name, table in real_tables().items()}


def look_up(table: str, index: Array) -> Array:
    """An index beyond either end takes that end."""
    return jnp.asarray(_TABLES[table]).at[index].get(mode="clip", wrap_negative_indices=False)


def limited(x: Array, most: int = MOST) -> Array:
    return jnp.clip(x, -most, most)


def shifted(x: Array, bits: ArrayLike) -> Array:
    """Divided by 2 ** bits, which is at least 2, and rounded half up."""
    return (x >> (bits - 1)) + 1 >> 1


def log(x: Array) -> Array:
    """Of a positive number, from the place of its first bit and the eight bits after it."""
    zeros = lax.clz(x)
    return shifted((23 - zeros) * 45426 + look_up("log", (x << (zeros - 1) >> 22) - 256), 8)  # 65536 log(2)


def times_exp(x: ArrayLike, exponent: Array) -> Array:
    """x exp(exponent), for an x of up to 2 * MOST. It also serves to divide."""
    binary = shifted(jnp.clip(exponent, -12 * ONE, 8 * ONE) * 5909, 12)  # 4096 / log(2)
    factor, bits = lax.optimization_barrier((look_up("exp", binary & 255), 12 - (binary >> 8)))
    return limited(shifted(x * factor, bits))


def weighted(weight: Array, x: Array) -> Array:
    """For a weight with 1024 standing for 1, and an x of up to 2 * MOST."""
    return shifted(limited(weight, 4095) * x, 10)


def soft_clip(x: Array) -> Array:
    return look_up("soft_clip", x + _RANGE)


def log_size(x: Array) -> Array:
    return look_up("log_size", x + _RANGE)


def sigmoid(x: Array) -> Array:
    """From 0 to 2 ** CDF_BITS - 256."""
    return look_up("sigmoid", x + _SIGMOID_RANGE)


def normalized(x: Int[Array, "features pixels"]) -> Array:
    quarter = x >> 2
    mean_square = lax.div(quarter * quarter, jnp.int32(len(x))).sum(axis=0) + 1  # 4096 stands for 1
    return limited(times_exp(x, (710 - log(mean_square)) >> 1), MOST_INPUT)  # 256 log(16)


def gated(opening: Array, value: Array) -> Array:
    """With 64 standing for 1, since it has long tails."""
    return shifted(jnp.clip(opening, 0, 32767) * limited(value, 32767), 10)


class Layer(NamedTuple):
    """Each row of weights is scaled by as large a power of two as keeps its sums exact in float32, in any order."""

    kernel: Float[Array, "outputs inputs"]  # whole numbers
    bits: Int[Array, "outputs 1"]
    bias: Int[Array, "outputs 1"]

    @classmethod
    def of(cls, params: dict[str, np.ndarray], gains: Any = 1.0, after_gate: bool = False) -> "Layer":
        """`gains` multiply the outputs."""
        gains = np.reshape(np.asarray(gains, np.float64), (-1, 1))
        kernel = params["kernel"].astype(np.float64) * gains * (4 if after_gate else 1)
        bias = np.reshape(params.get("bias", np.zeros(len(kernel))), (-1, 1)).astype(np.float64) * gains
        bits = sum(np.abs(np.rint(kernel * 2**k)).sum(axis=1, keepdims=True) <= _MOST_ROW for k in range(1, 17))
        if not (np.all(bits) and np.isfinite(bias).all()):
            raise UserError("the model's weights are too large to compress with: it seems to have diverged")
        arrays = np.float32(np.rint(kernel * 2**bits)), np.int32(bits), np.int32(np.rint(ONE * bias).clip(-MOST, MOST))
        return cls(*map(jnp.asarray, arrays))

    def __call__(self, x: Int[Array, "inputs pixels"]) -> Int[Array, "outputs pixels"]:
        sums = jnp.matmul(self.kernel, limited(x, MOST_INPUT).astype(jnp.float32), precision=lax.Precision.HIGHEST)
        return limited(shifted(sums.astype(jnp.int32), self.bits) + self.bias)

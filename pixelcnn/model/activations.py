"""The elementwise steps of a block, and dropout's masks."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Key, UInt32

from pixelcnn.model.precision import Arithmetic


@functools.partial(jax.jit, static_argnums=1)
def concat_elu(x: Float[Array, "*pixels n"], arithmetic: Arithmetic) -> Float[Array, "*pixels 2*n"]:
    """elu(x) followed by elu(-x)."""
    return _from_input(_concat_elu, arithmetic, x)


@functools.partial(jax.jit, static_argnums=1)
def gate(x: Float[Array, "*pixels 2*n"], arithmetic: Arithmetic) -> Float[Array, "*pixels n"]:
    """The first half of the channels, times the sigmoid of the second."""
    return _from_input(_gate, arithmetic, x)


def elu(x: Array) -> Array:
    """`jax.nn.elu` has a constant that turns float64 under JAX_ENABLE_X64."""
    return jnp.where(x > 0, x, jnp.expm1(jnp.where(x > 0, -x, x)))


def _concat_elu(x: Array) -> Array:
    positive = x > 0
    curve = jnp.exp(jnp.where(positive, -x, x)) - 1  # only one of the two halves is on the curve
    return jnp.concatenate([jnp.where(positive, x, curve), jnp.where(positive, curve, -x)], axis=-1)


def _gate(x: Array) -> Array:
    value, opening = jnp.split(x, 2, axis=-1)
    return value * jax.nn.sigmoid(opening)


def _from_input(function: Callable[[Array], Array], arithmetic: Arithmetic, x: Array) -> Array:
    """`function(x)`, storing only x for the backward pass, and that as narrowly as the arithmetic allows."""
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(
        lambda x: (function(x), arithmetic.keep(x)),
        lambda kept, cotangent: jax.vjp(function, kept.astype(jnp.float32))[1](cotangent),
    )
    return wrapped(x)


def dropout_masks(keys: Key[Array, " batch"], count: int, shape: tuple[int, ...], rate: float) -> list[Array]:
    """`count` masks of survivors, for `dropout`. An image's masks depend on its own key alone."""
    if rate == 0.5:  # a fair coin needs one random bit, so a word serves 32 channels
        masks = random_words(keys, (count, *shape[:-1], math.ceil(shape[-1] / 32)))
    else:
        masks = random_words(keys, (count, *shape)) >= jnp.uint32(int(rate * 2**32))
    return list(jnp.unstack(masks, axis=1))


def random_words(keys: Key[Array, " batch"], shape: tuple[int, ...]) -> UInt32[Array, "batch *shape"]:
    # Drawn flat: given several short axes, the CPU's compiler unrolls them all and takes minutes.
    words = jax.vmap(lambda key: jax.random.bits(key, (math.prod(shape),), jnp.uint32))(keys)
    return words.reshape(-1, *shape)


@functools.partial(jax.jit, static_argnums=2)
def dropout(x: Array, mask: Array, rate: float) -> Array:
    if mask.dtype != bool:
        bits = (mask[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        mask = bits.reshape(*mask.shape[:-1], -1) == 1
    return jnp.where(mask[..., : x.shape[-1]], x * (1 / (1 - rate)), jnp.zeros_like(x))

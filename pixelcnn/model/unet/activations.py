"""The elementwise steps of a block, and dropout's masks."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Key

from pixelcnn.model.distribution import random_words
from pixelcnn.model.precision import Arithmetic

Map = Callable[[Array], Array]


@functools.partial(jax.jit, static_argnums=1)
def concat_elu(streams: list[Float[Array, "*pixels n"]], arithmetic: Arithmetic) -> Float[Array, "*pixels channels"]:
    """elu(x) followed by elu(-x), where x is the streams side by side."""
    if not arithmetic.backend.fuses_slices:
        streams = [jnp.concatenate(streams, axis=-1)]
    return _from_input(_concat_elu, streams, arithmetic.keep, lambda cotangent: cotangent)


@functools.partial(jax.jit, static_argnums=1)
def hidden_elu(x: Float[Array, "*pixels n"], arithmetic: Arithmetic) -> Float[Array, "*pixels 2*n"]:
    """`concat_elu` of a layer's output."""
    return _from_input(_concat_elu, [x], arithmetic.keep, arithmetic.pass_back)


@functools.partial(jax.jit, static_argnums=1)
def gate(x: Float[Array, "*pixels 2*n"], arithmetic: Arithmetic) -> Float[Array, "*pixels n"]:
    """The first half of the channels, times the sigmoid of the second."""

    def function(x: Array) -> Array:
        half, slices = x.shape[-1] // 2, arithmetic.backend.fuses_slices
        value, opening = (x[..., :half], x[..., half:]) if slices else jnp.split(x, 2, axis=-1)
        return value * jax.nn.sigmoid(opening)

    return _from_input(function, [x], arithmetic.keep, arithmetic.pass_back)


def elu(x: Array) -> Array:
    """`jax.nn.elu` has a constant that turns float64 under JAX_ENABLE_X64."""
    return jnp.where(x > 0, x, jnp.expm1(jnp.where(x > 0, -x, x)))


def _concat_elu(*streams: Array) -> Array:
    def halves(x: Array) -> tuple[Array, Array]:
        positive = x > 0
        curve = jnp.exp(jnp.where(positive, -x, x)) - 1  # only one of the two halves is on the curve
        return jnp.where(positive, x, curve), jnp.where(positive, curve, -x)

    first, second = zip(*map(halves, streams), strict=True)
    return jnp.concatenate(first + second, axis=-1)


def _from_input(function: Callable[..., Array], inputs: list[Array], keep: Map, pass_back: Map) -> Array:
    """`function(*inputs)`. Its backward pass stores only `keep` of each input, and applies `pass_back` last."""

    def backward(kept: list[Array], cotangent: Array) -> tuple[Array, ...]:
        return tuple(map(pass_back, jax.vjp(function, *(x.astype(jnp.float32) for x in kept))[1](cotangent)))

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *inputs: (function(*inputs), list(map(keep, inputs))), backward)
    return wrapped(*inputs)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def dropout_masks(keys: Key[Array, " batch"], count: int, shape: tuple[int, ...], rate: float) -> list[Array]:
    """`count` masks of survivors, for `dropout`. An image's masks depend on its own key alone."""
    if rate == 0.5:  # a fair coin needs one random bit, so a word serves 32 channels
        masks = random_words(keys, (count, *shape[:-1], math.ceil(shape[-1] / 32)))
    else:
        masks = random_words(keys, (count, *shape)) >= jnp.uint32(int(rate * 2**32))
    return list(jnp.unstack(masks, axis=1))


@functools.partial(jax.jit, static_argnums=2)
def dropout(x: Array, mask: Array, rate: float) -> Array:
    # The barrier makes the backward pass unpack the bits again. A GPU would otherwise store a byte for each.
    wrapped = jax.custom_vjp(functools.partial(_dropout, rate=rate))
    wrapped.defvjp(
        lambda x, mask: (_dropout(x, mask, rate), mask),
        lambda mask, cotangent: (_dropout(cotangent, jax.lax.optimization_barrier(mask), rate), None),
    )
    return wrapped(x, mask)


def _dropout(x: Array, mask: Array, rate: float) -> Array:
    if mask.dtype != bool:
        bits = (mask[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        mask = bits.reshape(*mask.shape[:-1], -1) == 1
    return jnp.where(mask[..., : x.shape[-1]], x * (1 / (1 - rate)), jnp.zeros_like(x))

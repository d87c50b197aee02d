"""The discretised logistic mixture: each pixel's exact likelihood, and draws from it.

With K components, a pixel's parameters are K logits and then, for each colour, K means, K scales
and (for three colours) K couplings. The three couplings shift green by red, blue by red, and blue
by green.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, UInt8

_HALF_BIN = 1 / 255


class _Mixture(NamedTuple):
    logits: Array  # (..., K); the others have one such array for each colour
    means: list[Array]
    log_sharpness: list[Array]  # log(1 / scale)
    couplings: list[Array]

    def mean(self, colour: int, earlier: Sequence[Array]) -> Array:
        """A colour's means, given the scaled values (..., 1) of the colours before it."""
        couplings = self.couplings[colour - 1 : 2 * colour - 1] if colour else []
        return sum((t * x for t, x in zip(couplings, earlier, strict=False)), self.means[colour])


def width(components: int, channels: int) -> int:
    """How many numbers describe one pixel."""
    if channels not in (1, 3):
        raise ValueError(f"images must have 1 or 3 channels, not {channels}")
    return components * (10 if channels == 3 else 3)


def scale(pixels: ArrayLike) -> Array:
    """0..255 to -1..1."""
    return (2 * jnp.asarray(pixels, jnp.float32) - 255) * _HALF_BIN


def _split(outputs: Array, channels: int, variant: str) -> _Mixture:
    logits, *parts = jnp.split(outputs, width(1, channels), axis=-1)
    if variant == "paper":
        log_sharpness = [-jnp.maximum(s, -7) for s in parts[1::3]]
    else:
        log_sharpness = [jnp.log(jnp.maximum(jax.nn.softplus(s), 1e-7)) for s in parts[1::3]]
    return _Mixture(logits, parts[0::3], log_sharpness, [jnp.tanh(t) for t in parts[2::3]])


def _log_bin(pixel: Array, mean: Array, log_sharpness: Array) -> Array:
    """log(sigmoid(high) - sigmoid(low)), as a sum of three terms that never cancel.

    The difference equals sigmoid(high) * sigmoid(-low) * (1 - exp(low - high)). The first bin reaches
    to minus infinity, which leaves the first factor, and the last bin leaves the second.
    """
    sharpness, offset = jnp.exp(log_sharpness), scale(pixel) - mean
    below_top = jax.nn.log_sigmoid(sharpness * (offset + _HALF_BIN))
    above_bottom = jax.nn.log_sigmoid(-sharpness * (offset - _HALF_BIN))
    # Under exp(-20), log(1 - exp(-w)) is log(w) to float32's last bit, and w itself could underflow.
    log_width = log_sharpness + math.log(2 * _HALF_BIN)
    tiny = log_width < -20
    span = jnp.where(tiny, log_width, jnp.log(-jnp.expm1(-jnp.exp(jnp.where(tiny, 0, log_width)))))
    return jnp.where(pixel == 0, below_top, jnp.where(pixel == 255, above_bottom, below_top + above_bottom + span))


def log_likelihood(
    outputs: Float[ArrayLike, "*pixels outputs"],
    images: Int[ArrayLike, "*pixels channels"],
    variant: str = "paper",
) -> Float[Array, "*pixels"]:
    """The log-probability, in nats, of each pixel (all its colours) under the network's outputs."""
    images = jnp.asarray(images)
    if not jnp.issubdtype(images.dtype, jnp.integer):
        raise TypeError(f"images must be integers from 0 to 255, not {images.dtype}")
    channels = images.shape[-1]
    mixture = _split(jnp.asarray(outputs, jnp.float32), channels, variant)
    colours = jnp.split(images, channels, axis=-1)
    scaled = [scale(colour) for colour in colours]
    joint = jax.nn.log_softmax(mixture.logits)
    for c, colour in enumerate(colours):
        joint += _log_bin(colour, mixture.mean(c, scaled), mixture.log_sharpness[c])
    return jax.nn.logsumexp(joint, axis=-1)


def pixel_bits(outputs: ArrayLike, images: ArrayLike, variant: str = "paper") -> Float[Array, "*pixels"]:
    """Each pixel's cost in bits for each of its colours."""
    return log_likelihood(outputs, images, variant) * (-1 / (jnp.shape(images)[-1] * math.log(2)))


def bits_per_dim(
    outputs: Float[ArrayLike, "batch rows columns outputs"],
    images: Int[ArrayLike, "batch rows columns channels"],
    variant: str = "paper",
) -> Float[Array, " batch"]:
    """Each image's negative log-likelihood in bits per dimension."""
    return pixel_bits(outputs, images, variant).mean(axis=(1, 2))


def draw(
    outputs: Float[Array, "*pixels outputs"],
    uniform: Float[Array, "*pixels 1+channels"],
    temperature: ArrayLike = 1.0,
    variant: str = "paper",
) -> UInt8[Array, "*pixels channels"]:
    """Turns uniform noise in (0, 1) into pixels that follow the likelihood exactly, at temperature 1.

    The temperature divides the logits and multiplies the scales. At 0, a pixel is the mean of its
    likeliest component.
    """
    channels = uniform.shape[-1] - 1
    mixture = _split(outputs, channels, variant)
    logits = mixture.logits - mixture.logits.max(axis=-1, keepdims=True)
    cumulative = jnp.cumsum(jnp.exp(logits / jnp.maximum(temperature, 1e-6)), axis=-1)
    passed = cumulative[..., :-1] < uniform[..., :1] * cumulative[..., -1:]
    component = passed.sum(axis=-1, keepdims=True)
    colours: list[Array] = []
    for c in range(channels):
        noise = temperature * jax.scipy.special.logit(uniform[..., 1 + c, None])
        values = mixture.mean(c, [scale(x) for x in colours]) + noise * jnp.exp(-mixture.log_sharpness[c])
        value = jnp.take_along_axis(values, component, axis=-1)
        colours.append(jnp.clip(jnp.round((value + 1) * 127.5), 0, 255).astype(jnp.uint8))
    return jnp.concatenate(colours, axis=-1)

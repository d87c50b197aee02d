"""Drawing images from any causal network, in one compiled loop that chooses each pixel in turn."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key, UInt8

from pixelcnn.model.distribution import random_words
from pixelcnn.model.network import Choose, Network, Params

Images = UInt8[Array, "batch rows columns channels"]


def sample(
    network: Network,
    cached: bool,
    params: Params,
    keys: Key[Array, " batch"],
    given: Images,
    labels: Int[Array, " batch"] | None,
    keep: Bool[Array, "rows columns"],
    temperature: Array,
) -> tuple[Images, Float[Array, "rows columns outputs"]]:
    """Draws the pixels of `given` that are not to be kept. An image's noise depends on its own key alone.

    Also gives the outputs that the first image's pixels were drawn from.
    """
    _, rows, columns, channels = given.shape
    bits = random_words(keys, (rows, columns, 1 + channels))
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23  # symmetric, and never 0 or 1

    def choose(outputs: Array, row: Array, column: Array) -> tuple[Array, Array]:
        drawn = network.output_distribution.draw(outputs, uniform[:, row, column], temperature)
        return jnp.where(keep[row, column], given[:, row, column], drawn), outputs[0]

    decode = network.decode if cached else functools.partial(decode_plain, network)
    return decode(params, given.shape, labels, choose)


def decode_plain(
    network: Network, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose
) -> tuple[Images, Any]:
    """Runs the whole network for every pixel. Gives the images, and what `choose` recorded as (rows, columns, ...)."""

    def outputs_at(canvas: Array, row: Array, column: Array, _: None) -> tuple[Array, None]:
        outputs: Any = network.apply({"params": params}, canvas, labels)
        return outputs[:, row, column], None

    return in_raster_order(shape, outputs_at, None, choose)


def in_raster_order(
    shape: tuple[int, ...], outputs_at: Callable[..., tuple[Array, Any]], cache: Any, choose: Choose
) -> tuple[Images, Any]:
    """`outputs_at(canvas, row, column, cache)` gives one pixel's outputs and the new cache."""

    def do_pixel(row: Array, state: tuple[Array, Any], column: Array) -> tuple[tuple[Array, Any], Any]:
        canvas, cache = state
        outputs, cache = outputs_at(canvas, row, column, cache)
        pixel, record = choose(outputs, row, column)
        return (canvas.at[:, row, column].set(pixel), cache), record

    def do_row(state: tuple[Array, Any], row: Array) -> tuple[tuple[Array, Any], Any]:
        return lax.scan(functools.partial(do_pixel, row), state, jnp.arange(shape[2], dtype=jnp.int32))

    (images, _), records = lax.scan(do_row, (jnp.zeros(shape, jnp.uint8), cache), jnp.arange(shape[1], dtype=jnp.int32))
    return images, records

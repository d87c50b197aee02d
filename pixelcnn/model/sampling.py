"""Walks through images in one compiled loop, choosing each pixel in turn. This serves any causal network."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import UInt

from pixelcnn.model.network import Choose, Network, Params

Images = UInt[Array, "batch rows columns channels"]


def decode_plain(
    network: Network, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose
) -> tuple[Images, Any]:
    """Runs the whole network for every pixel. Gives the images, and what `choose` recorded as (rows, columns, ...)."""

    def outputs_at(canvas: Array, row: Array, column: Array, _: None) -> tuple[Array, None]:
        outputs: Any = network.apply({"params": params}, canvas, labels)
        return outputs[:, row, column], None

    turns = shape[3] if network.output_distribution.is_chained else 1  # each settles one more colour
    return in_raster_order(jnp.zeros(shape, network.output_distribution.dtype), outputs_at, None, choose, turns)


def in_raster_order(
    blank: Images, outputs_at: Callable[..., tuple[Array, Any]], cache: Any, choose: Choose, turns: int = 1
) -> tuple[Images, Any]:
    """`outputs_at(canvas, row, column, cache)` gives one pixel's outputs and the new cache."""

    def do_pixel(row: Array, state: tuple[Array, Any], column: Array) -> tuple[tuple[Array, Any], Any]:
        canvas, cache = state
        outputs, cache = outputs_at(canvas, row, column, cache)
        pixel, record = choose(outputs, row, column)
        return (canvas.at[:, row, column].set(pixel), cache), record

    def do_row(state: tuple[Array, Any], row: Array) -> tuple[tuple[Array, Any], Any]:
        columns = jnp.arange(blank.shape[2], dtype=jnp.int32).repeat(turns)
        state, records = lax.scan(functools.partial(do_pixel, row), state, columns)
        return state, jax.tree.map(lambda x: x[turns - 1 :: turns], records)

    (images, _), records = lax.scan(do_row, (blank, cache), jnp.arange(blank.shape[1], dtype=jnp.int32))
    return images, records

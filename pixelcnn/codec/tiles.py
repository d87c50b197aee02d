"""Codes one tile. Encoding and decoding run the same network, a wavefront at a time, in one compiled loop each."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import UInt8

from pixelcnn.codec import network, rans, wavefront
from pixelcnn.codec.container import TILE_COLUMNS, TILE_ROWS
from pixelcnn.codec.network import Mixture, Weights
from pixelcnn.codec.wavefront import LANES, LONGEST, Wavefront
from pixelcnn.model.lean.grid import SKEW

Tile = UInt8[np.ndarray, "rows columns channels"]
"""With one channel and a colour model, red is coded, and green and blue repeat it."""

_compiling = threading.Lock()


def encode(weights: Weights, tile: Tile) -> bytes:
    rows, columns, channels = tile.shape
    levels = np.zeros((LONGEST, LANES, 3), np.uint8)
    levels[wavefront.places(rows, columns)] = tile
    intervals = np.asarray(_call(_intervals, weights, tile.shape, levels))
    used = intervals[:, : wavefront.length(rows, columns), :channels, : math.ceil(columns / SKEW)]
    return rans.encode(*used.reshape(2, -1, used.shape[-1]))


def decode(weights: Weights, shape: tuple[int, ...], content: bytes) -> Tile | None:
    """None if the coder does not end where the encoder began."""
    rows, columns, channels = shape
    lanes = math.ceil(columns / SKEW)
    state, stream = np.full(LANES, rans.LEAST_STATE, np.uint32), np.zeros(TILE_ROWS * TILE_COLUMNS * 3, np.uint8)
    stream[: len(content)] = np.frombuffer(content, np.uint8)
    state[:lanes] = stream[: 4 * lanes].view("<u4")
    decoder, levels = _call(_levels, weights, shape, (stream, rans.Decoder(state, np.int32(4 * lanes))))
    if decoder.position != len(content) or (np.asarray(decoder.state) != rans.LEAST_STATE).any():
        return None
    return np.asarray(levels)[wavefront.places(rows, columns)][..., :channels]


def _call(function: Callable[..., Any], weights: Weights, shape: tuple[int, ...], data: Any) -> Any:
    arguments = weights, np.array(shape, np.int32), data
    with jax.enable_x64(False):
        with _compiling:  # or each thread would compile the same program
            leaves, tree = jax.tree.flatten(arguments)
            program = _compiled(function, tree, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))
        return program(*arguments)


@functools.lru_cache(8)
def _compiled(function: Callable[..., Any], tree: Any, *leaves: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    return jax.jit(function).lower(*tree.unflatten(leaves)).compile()


def _walk(shape: Array, step: Callable[[Wavefront, Array, Any], Any], first: Any) -> Any:
    """Runs `step(grid, time, result)` for every wavefront."""

    def one(time: Array, both: tuple[wavefront.Memory, Any]) -> tuple[wavefront.Memory, Any]:
        grid = Wavefront(shape[0], shape[1], time, both[0])
        result = step(grid, time, both[1])
        return grid.memory, result

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, jnp.int32(0), ({}, first))[0])
    return lax.fori_loop(0, wavefront.length(shape[0], shape[1]), one, (empty, first))[1]


def _intervals(weights: Weights, shape: Array, levels: UInt8[Array, "times lanes 3"]) -> Array:
    """Each level's start and size, as (2, times, colours, lanes)."""

    def step(grid: Wavefront, time: Array, intervals: Array) -> Array:
        found = []

        def choose(colour: int, mixture: Mixture) -> Array:
            level = levels[time, :, colour].astype(jnp.int32)
            start, end = jax.vmap(mixture.below)(jnp.stack([level, level + 1]))
            found.append(jnp.where(grid.is_inside, jnp.stack([start, end - start]), 0))
            return level

        network.run(weights, grid, choose)
        return lax.dynamic_update_slice(intervals, jnp.stack(found, axis=1)[:, None], (0, time, 0, 0))

    return _walk(shape, step, jnp.zeros((2, LONGEST, 3, LANES), jnp.int32))


def _levels(weights: Weights, shape: Array, data: tuple[Array, rans.Decoder]) -> tuple[rans.Decoder, Array]:
    stream, first = data

    def step(grid: Wavefront, time: Array, both: tuple[rans.Decoder, Array]) -> tuple[rans.Decoder, Array]:
        (decoder, levels), found = both, list[Array]()

        def choose(colour: int, mixture: Mixture) -> Array:
            nonlocal decoder
            decoder, level = decoder.take(stream, mixture.below, grid.is_inside & (colour < shape[2]))
            found.append(jnp.where(colour < shape[2], level, found[0]) if colour else level)
            return found[-1]

        colours = network.run(weights, grid, choose).T.astype(jnp.uint8)
        return decoder, lax.dynamic_update_slice(levels, colours[None], (time, 0, 0))

    return _walk(shape, step, (first, jnp.zeros((LONGEST, LANES, 3), jnp.uint8)))

"""The `Ops` that training and scoring run with: the paper's numbers, in any precision, in each device's best way.

Every product is one stride-1 convolution, so no device meets a dilated one in bfloat16. Activations keep only their
inputs for the backward pass. Dropout depends on each image's own key. On a CPU, a chain of layers is a loop.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Key

from pixelcnn.model.convolution import convolve
from pixelcnn.model.distribution import random_words
from pixelcnn.model.precision import Arithmetic, Policy
from pixelcnn.model.unet import paper
from pixelcnn.model.unet.paper import LEFT, LEVELS, POINT, Activations, Conv, GatedResNet, Level, Window
from pixelcnn.model.variants import Variant

Map = Callable[..., Array]

# Data-dependent initialisation runs outside jit. Each jitted function here is then one compile, for all its layers.
weight_norm, _standardize = jax.jit(paper.weight_norm), jax.jit(paper.standardize)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FastOps(paper.Ops):
    """Runs on whole images.

    Attributes:
        widths: of each image, if the columns after that are padding. They are set to zero before a layer reads them.
        is_normalized: whether each `direction` is already the kernel, as `weights.normalize` makes it.
        is_stacked: whether the layers of a chain lie along a first axis, as `weights.stack` puts them.
    """

    policy: Policy
    variant: Variant
    dropout_keys: Key[Array, " batch"] | None = None
    widths: Int[Array, "batch 1 1 1"] | None = None
    is_normalized: bool = False
    is_stacked: bool = False

    # Where in the network the call is.
    depth: int = 0
    in_block: bool = False
    mask: Array | None = None
    drawn: dict[int, list[Array]] = dataclasses.field(default_factory=dict)  # each level's masks; all copies share it

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def arithmetic(self, layer: Conv | None = None) -> Arithmetic:
        owner = layer and layer.parent
        group = "stem" if isinstance(owner, paper.Stem) else "head" if isinstance(owner, paper.Head) else None
        return self.policy.arithmetic(group or LEVELS[self.depth], self.in_block).for_convolutions

    def weight_norm(self, direction: Array, gain: Array) -> Array:
        return direction if self.is_normalized else weight_norm(direction, gain)

    def standardize(self, layer: Conv, y: Array) -> tuple[Array, Array]:
        if isinstance(layer, paper.Upsample) and self.variant.counts_unpainted_edge:
            y = jnp.pad(y, ((0, 0), (0, 1), (0, 1), (0, 0)))
        factor, bias = _standardize(y, layer.init_scale)
        return factor, bias if self.variant.starts_centred else _standardize(y, 1.0)[1]

    def convolve(self, layer: Conv, x: Array, kernel: Array, window: Window) -> Array:
        x = self.policy.pixels(x) if isinstance(layer.parent, paper.Stem) else x
        return convolve(self._without_padding(x), kernel, window.padding, self.arithmetic(layer))

    def downsample(self, layer: Conv, x: Array, kernel: Array) -> Array:
        return self.convolve(layer, self.patches(x, layer.window), kernel.reshape(1, 1, -1, layer.features), POINT)

    def patches(self, x: Array, window: Window) -> Array:
        return patches(x, window, window.padding)

    def upsample(self, layer: Conv, x: Array, kernel: Array) -> Array:
        """Unlike a convolution over interleaved zeros, this multiplies no zeros."""
        flat = jnp.moveaxis(kernel, 2, 0).reshape(1, 1, x.shape[-1], -1)
        return _paint(self.convolve(layer, x, flat, POINT), layer.window.width)

    def activate(self, function: Map, *streams: Array) -> Array:
        return _activate(function, self.arithmetic(), streams)

    def activate_hidden(self, function: Map, y: Array) -> Array:
        return _activate_hidden(function, self.arithmetic(), False, y)

    def activate_halves(self, function: Map, y: Array) -> Array:
        return _activate_hidden(function, self.arithmetic(), True, y)

    def dropout(self, layer: GatedResNet, y: Array) -> Array:
        return y if self.mask is None else dropout(y, self.mask, layer.spec.dropout_rate)

    def chain(
        self, level: Level, name: str, layer: Callable[..., GatedResNet], x: Array, sides: list[list[Array]]
    ) -> list[Array]:
        masks = self._masks(level, x)
        each = list(zip(sides, masks[: len(sides)] if name == "encoder" else masks[-len(sides) :], strict=True))
        if not self.is_stacked:
            outputs = [x]
            for i, (side, mask) in enumerate(each):
                outputs.append(layer(name=f"{name}_{i}")(outputs[-1], side, self.replace(in_block=True, mask=mask)))
            return outputs[1:]

        def turn(x: Array, inputs: Any) -> tuple[Array, Array]:
            params, (side, mask) = inputs
            y: Any = layer(parent=None).apply({"params": params}, x, side, self.replace(in_block=True, mask=mask))
            return y, y

        stacked: Any = level.get_variable("params", name), jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
        return list(jnp.unstack(lax.scan(turn, x, stacked)[1]))

    def descend(self, coarser: Level, x: Array, above: Activations | None) -> tuple[Array, Activations]:
        inner = self.replace(depth=coarser.depth, widths=None if self.widths is None else (self.widths + 1) // 2)
        return paper.Ops.descend(inner, coarser, self._without_padding(x), above)

    def _without_padding(self, x: Array) -> Array:
        """No output depends on the rows below it, so those need no such care."""
        if self.widths is None:
            return x
        return jnp.where(jnp.arange(x.shape[2], dtype=jnp.int32)[:, None] < self.widths, x, jnp.float32(0))

    def _masks(self, level: Level, x: Array) -> list[Array] | list[None]:
        """For all of a level's layers, in one draw. Stored runs resume with the same masks only if this stays."""
        spec, number = level.spec, 2 * level.depth + (level.window == LEFT)
        if self.dropout_keys is None or spec.dropout_rate == 0:
            return [None] * level.layers
        if number not in self.drawn:
            keys = jax.vmap(jax.random.fold_in, (0, None))(self.dropout_keys, number)
            shape = *x.shape[1:3], 2 * spec.features
            self.drawn[number] = dropout_masks(keys, level.layers, shape, spec.dropout_rate)
        return self.drawn[number]


@functools.partial(jax.jit, static_argnums=(1, 2))
def patches(x: Array, window: Window, padding: Any) -> Array:
    """Every second window of every second row, each flattened into channels."""
    padded = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    rows, columns = padded.shape[1] - window.height + 1, padded.shape[2] - window.width + 1
    taps = [(a, c) for a in range(window.height) for c in range(window.width)]
    return jnp.concatenate([padded[:, a : a + rows : 2, c : c + columns : 2] for a, c in taps], axis=-1)


@functools.partial(jax.jit, static_argnums=1)
def _paint(windows: Array, width: int) -> Array:
    """(batch, rows, columns, 2 * width * n) to (batch, 2 * rows, 2 * columns + width - 2, n)."""
    batch, rows, columns, _ = windows.shape
    taps = windows.reshape(batch, rows, columns, 2, width, -1).swapaxes(2, 3)
    taps = taps.reshape(batch, 2 * rows, columns, width, -1)
    if width == 2:
        return taps.reshape(batch, 2 * rows, 2 * columns, -1)
    # A window's third column falls on the first column of the next.
    own = jnp.pad(taps[:, :, :, :2], ((0, 0), (0, 0), (0, 1), (0, 0), (0, 0)))
    overlap = jnp.pad(taps[:, :, :, 2:], ((0, 0), (0, 0), (1, 0), (0, 1), (0, 0)))
    return (own + overlap).reshape(batch, 2 * rows, 2 * columns + 2, -1)[:, :, :-1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _activate(function: Map, arithmetic: Arithmetic, streams: tuple[Array, ...]) -> Array:
    if not arithmetic.backend.fuses_slices:
        streams = (jnp.concatenate(streams, axis=-1),)
    return _recomputed(function, streams, arithmetic.save_for_backward, lambda cotangent: cotangent)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _activate_hidden(function: Map, arithmetic: Arithmetic, in_halves: bool, y: Array) -> Array:
    def of_halves(y: Array) -> Array:
        half = y.shape[-1] // 2
        return function(*(y[..., :half], y[..., half:]) if arithmetic.backend.fuses_slices else jnp.split(y, 2, -1))

    whole = of_halves if in_halves else function
    return _recomputed(whole, (y,), arithmetic.save_for_backward, arithmetic.round_gradient)


def _recomputed(function: Map, inputs: tuple[Array, ...], save: Map, round_gradient: Map) -> Array:
    """`function(*inputs)`. Its backward pass stores only `save` of each input, and applies `round_gradient` last."""

    def backward(saved: list[Array], cotangent: Array) -> tuple[Array, ...]:
        return tuple(map(round_gradient, jax.vjp(function, *(x.astype(jnp.float32) for x in saved))[1](cotangent)))

    wrapped = jax.custom_vjp(lambda *inputs: function(*inputs))
    wrapped.defvjp(lambda *inputs: (function(*inputs), list(map(save, inputs))), backward)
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

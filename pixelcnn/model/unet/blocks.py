"""The parts of PixelCNN++: the stem, the gated block, a level of the U-Net, and the head."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pixelcnn import registry
from pixelcnn.model import variants
from pixelcnn.model.precision import Arithmetic, Policy, in_float32
from pixelcnn.model.unet import weights
from pixelcnn.model.unet.activations import concat_elu, dropout, dropout_masks, elu, gate, hidden_elu
from pixelcnn.model.unet.layers import Context, Conv, Downsample, Upsample
from pixelcnn.model.unet.prediction import Prediction, View
from pixelcnn.model.unet.traversal import ABOVE, LEFT, POINT, Traversal, Window

RESOLUTIONS = ("full", "half", "quarter", "eighth", "sixteenth")

Activations = list[list[Array]]
"""What `above` hands to `left`: for each resolution, one array for each block."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """The part of `PixelCNN`'s settings that its inner modules share."""

    blocks: int
    features: int
    resolutions: int
    shortcuts: bool
    dropout_rate: float
    variant: variants.Variant
    policy: Policy


class Stem(nn.Module):
    """Turns what is seen of the pixels into the two streams, shifted so that no pixel sees itself."""

    spec: Spec

    @nn.compact
    def __call__(self, view: View, context: Context) -> tuple[Array, Array]:
        spec = self.spec
        x = jnp.concatenate([view.pixels, jnp.ones_like(view.pixels[..., :1])], axis=-1)  # tells image from padding

        def conv(name: str, window: Window, x: Array) -> Array:
            layer = Conv(spec.features, window, spec.policy.arithmetic("stem"), spec.variant.initializer, name=name)
            return layer(spec.policy.pixels(x), context)

        above = _shift(conv("above", ABOVE, x), axis=1)
        previous_row = _shift(conv("previous_row", Window(1, 3, left=1), x), axis=1)
        left = previous_row + _shift(conv("previous_column", Window(2, 1, left=0), x), axis=2)
        return above, left if view.earlier is None else left + conv("neighbours", POINT, view.earlier)


def _shift(x: Array, axis: int) -> Array:
    """Moves x one step down or right, leaving zeros."""
    return jax.lax.pad(x, jnp.float32(0), [(1, -1, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])


class GatedBlock(nn.Module):
    """A gated residual block, with an optional side input."""

    spec: Spec
    window: Window
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: Array, side: list[Array], mask: Array | None, context: Context) -> Array:
        spec, arithmetic = self.spec, self.arithmetic
        conv = functools.partial(Conv, arithmetic=arithmetic, initializer=spec.variant.initializer)

        y = conv(spec.features, self.window, name="conv1")(concat_elu([x], arithmetic), context)
        if side:
            y += conv(spec.features, POINT, name="skip")(concat_elu(side, arithmetic), context)
        if side or spec.variant.always_activates:
            y = hidden_elu(y, arithmetic)
        if mask is not None:
            y = dropout(y, mask, spec.dropout_rate)
        y = conv(2 * spec.features, self.window, init_scale=0.1, name="conv2")(y, context)
        if context.one_hot is not None:
            shape = (context.one_hot.shape[-1], y.shape[-1])
            draw = nn.initializers.normal(spec.variant.initializer.std)
            table = self.param("class_bias", draw, shape, jnp.float32)
            # Not a matrix product, which some devices would round; not a gather, whose gradient races.
            y += jnp.sum(context.one_hot[:, None, None, :, None] * table, axis=-2)
        return x + gate(y, arithmetic)


class Level(nn.Module):
    """One stream at one resolution: encoder blocks, the next coarser level, decoder blocks.

    Below the top, a level takes patches of the finer one and ends by upsampling. The coarsest level has the
    `extra_layer`, if there is one, in place of a coarser level.
    """

    spec: Spec
    window: Window
    extra_layer: str | None = None
    depth: int = 0

    @nn.compact
    def __call__(self, x: Array, above: Activations | None, context: Context) -> tuple[Array, Activations]:
        spec, coarsest = self.spec, self.depth == self.spec.resolutions - 1
        arithmetic = spec.policy.arithmetic(RESOLUTIONS[self.depth])
        resampling = spec.features, self.window, arithmetic, spec.variant.initializer
        if self.depth:
            x = Downsample(*resampling, name="down")(x, context)

        masks = self._masks(x, 2 * spec.blocks + (not coarsest), context)
        sides = [[side] for side in above[0]] if above else [[] for _ in masks]
        encoded = [x, *self._stage("encoder", x, sides[: spec.blocks], masks[: spec.blocks], context)]

        def run(level: nn.Module, patches: Array, traversal: Traversal) -> tuple[Array, Activations]:
            return level(patches, above and above[1:], dataclasses.replace(context, traversal=traversal))

        x, deeper = encoded[-1], Activations()
        if not coarsest:
            coarser = Level(spec, self.window, self.extra_layer, self.depth + 1, name=RESOLUTIONS[self.depth + 1])
            x, deeper = context.traversal.descend(coarser, x, self.window, run)
        elif self.extra_layer:
            with in_float32("extra_layer"):
                x = registry.get("extra_layer", self.extra_layer)(name=weights.EXTRA_LAYER)(x)

        sides = sides[spec.blocks :]
        if spec.shortcuts:
            sides = [[*side, skip] for side, skip in zip(sides, encoded[: len(sides)][::-1], strict=True)]
        decoded = self._stage("decoder", x, sides, masks[spec.blocks :], context)
        x = Upsample(*resampling, name="up")(decoded[-1], context) if self.depth else decoded[-1]
        passed = encoded[1:] if spec.variant.encoder_passes_outputs else encoded[:-1]
        return x, ([] if above else [passed + decoded, *deeper])

    @nn.nowrap
    def _stage(self, name: str, x: Array, sides: list[list[Array]], masks: list[Any], context: Context) -> list[Array]:
        """The output of each block in a chain. Where `PixelCNN.fold` left them stacked, it is a `scan`."""
        arithmetic = self.spec.policy.arithmetic(RESOLUTIONS[self.depth], in_block=True)
        block = functools.partial(GatedBlock, self.spec, self.window, arithmetic)
        if not self.has_variable("params", name):
            outputs = [x]
            for i, (side, mask) in enumerate(zip(sides, masks, strict=True)):
                outputs.append(block(name=f"{name}_{i}")(outputs[-1], side, mask, context))
            return outputs[1:]

        def turn(x: Array, inputs: Any) -> tuple[Array, Array]:
            params, (side, mask) = inputs
            y: Any = block(parent=None).apply({"params": params}, x, side, mask, context)
            return y, y

        inputs = jax.tree.map(lambda *each: jnp.stack(each), *zip(sides, masks, strict=True))
        return list(jnp.unstack(jax.lax.scan(turn, x, (self.get_variable("params", name), inputs))[1]))

    @nn.nowrap
    def _masks(self, x: Array, count: int, context: Context) -> list[Array] | list[None]:
        if context.dropout_keys is None or self.spec.dropout_rate == 0:
            return [None] * count
        number = 2 * self.depth + (self.window == LEFT)
        keys = jax.vmap(jax.random.fold_in, (0, None))(context.dropout_keys, number)
        return dropout_masks(keys, count, (*x.shape[1:3], 2 * self.spec.features), self.spec.dropout_rate)


class Head(nn.Module):
    """Turns the `left` stream into the outputs that the `Prediction` makes the distribution's parameters of."""

    spec: Spec

    @nn.compact
    def __call__(self, x: Array, prediction: Prediction, channels: int, context: Context) -> Array:
        variant, arithmetic = self.spec.variant, self.spec.policy.arithmetic("head")
        first_scale = prediction.head_scale or variant.head_scale
        layer = Conv(prediction.width(channels), POINT, arithmetic, variant.initializer, first_scale, name="dense")
        return layer(elu(x), context)

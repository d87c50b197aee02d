"""The PixelCNN++ network (Salimans et al., 2017).

Two U-Nets of the same shape run over the image. The `above` stream sees the rows above a pixel. The
`left` stream sees those and the pixels to its left; each of its blocks is guided by the matching
block of `above`, and it alone reaches the head.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Key

from pixelcnn.config import VARIANTS
from pixelcnn.model import mixture
from pixelcnn.model.activations import concat_elu, dropout, dropout_masks, elu, gate
from pixelcnn.model.feed import ABOVE, LEFT, POINT, Feed, Window
from pixelcnn.model.layers import INITIAL_STD, Context, Conv, Downsample, Upsample
from pixelcnn.model.precision import Arithmetic, Policy

RESOLUTIONS = ("full", "half", "quarter")

Guides = list[list[Array]]
"""What `above` hands to `left`: for each resolution, one array for each block."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """The part of `PixelCNN`'s settings that its inner modules share."""

    blocks: int
    features: int
    dropout_rate: float
    variant: str
    policy: Policy


class Stem(nn.Module):
    """Turns pixels into the two streams, shifted so that no pixel sees itself."""

    spec: Spec

    @nn.compact
    def __call__(self, images: Array, context: Context) -> tuple[Array, Array]:
        spec = self.spec
        x = spec.policy.pixels(mixture.scale(images))
        x = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)  # tells the image from its padding

        def conv(name: str, window: Window) -> Array:
            layer = Conv(spec.features, window, spec.policy.arithmetic("stem"), spec.variant, name=name)
            return layer(x, context)

        above = _shift(conv("above", ABOVE), axis=1)
        previous_row = _shift(conv("previous_row", Window(1, 3, left=1)), axis=1)
        previous_column = _shift(conv("previous_column", Window(2, 1, left=0)), axis=2)
        return above, previous_row + previous_column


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
        conv = functools.partial(Conv, arithmetic=arithmetic, variant=spec.variant)

        y = conv(spec.features, self.window, name="conv1")(concat_elu(x, arithmetic), context)
        if side:
            joined = concat_elu(jnp.concatenate(side, axis=-1), arithmetic)
            y += conv(spec.features, POINT, name="skip")(joined, context)
        if side or spec.variant == "paper":
            y = concat_elu(y, arithmetic)
        if mask is not None:
            y = dropout(y, mask, spec.dropout_rate)
        y = conv(2 * spec.features, self.window, init_scale=0.1, name="conv2")(y, context)
        if context.one_hot is not None:
            shape = (context.one_hot.shape[-1], y.shape[-1])
            draw = nn.initializers.normal(INITIAL_STD[spec.variant])
            table = self.param("class_bias", draw, shape, jnp.float32)
            # Not a matrix product, which some devices would round; not a gather, whose gradient races.
            y += jnp.sum(context.one_hot[:, None, None, :, None] * table, axis=-2)
        return x + gate(y, arithmetic)


class Level(nn.Module):
    """One stream at one resolution: encoder blocks, a detour through the next level, decoder blocks.

    Below the top, a level takes patches of the finer one and ends by upsampling.
    """

    spec: Spec
    window: Window
    depth: int = 0

    @nn.compact
    def __call__(self, x: Array, guides: Guides | None, context: Context) -> tuple[Array, Guides]:
        spec, resolution = self.spec, RESOLUTIONS[self.depth]
        coarsest = resolution == RESOLUTIONS[-1]
        resampling = (spec.features, self.window, spec.policy.arithmetic(resolution), spec.variant)
        if self.depth:
            x = Downsample(*resampling, name="down")(x, context)

        masks = self._masks(x, 2 * spec.blocks + (not coarsest), context)
        sides = [[guide] for guide in guides[0]] if guides else [[] for _ in masks]
        encoded = [x, *self._stage("encoder", x, sides[: spec.blocks], masks[: spec.blocks], context)]

        def detour(coarser: nn.Module, patches: Array, feed: Feed) -> tuple[Array, Guides]:
            return coarser(patches, guides and guides[1:], dataclasses.replace(context, feed=feed))

        deeper: Guides = []
        if coarsest:
            *skips, x = encoded
        else:
            coarser = Level(spec, self.window, self.depth + 1, name=RESOLUTIONS[self.depth + 1])
            skips, (x, deeper) = encoded, context.feed.descend(coarser, encoded[-1], self.window, detour)

        sides = [[*side, skip] for side, skip in zip(sides[spec.blocks :], reversed(skips), strict=True)]
        decoded = self._stage("decoder", x, sides, masks[spec.blocks :], context)
        x = Upsample(*resampling, name="up")(decoded[-1], context) if self.depth else decoded[-1]
        # The Flax example's encoder is guided by a block's input, not its output.
        own = encoded[:-1] if spec.variant == "flax_example" else encoded[1:]
        return x, ([] if guides else [own + decoded, *deeper])

    @nn.nowrap
    def _stage(self, name: str, x: Array, sides: list[list[Array]], masks: list[Any], context: Context) -> list[Array]:
        """The output of each block in a chain. With stacked parameters (see `stages`), the chain is a loop."""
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
        place = 2 * self.depth + (self.window == LEFT)
        keys = jax.vmap(jax.random.fold_in, (0, None))(context.dropout_keys, place)
        return dropout_masks(keys, count, (*x.shape[1:3], 2 * self.spec.features), self.spec.dropout_rate)


class Head(nn.Module):
    """Turns the `left` stream into the mixture's parameters."""

    spec: Spec

    @nn.compact
    def __call__(self, x: Array, width: int, context: Context) -> Array:
        spec = self.spec
        scale = 1.0 if spec.variant == "paper" else 0.1
        layer = Conv(width, POINT, spec.policy.arithmetic("head"), spec.variant, scale, name="dense")
        return layer(elu(x), context)


class PixelCNN(nn.Module):
    """PixelCNN++ for images of 1 or 3 channels and any size.

    `init` sets each layer's gain and bias from the images that it is given, so give it real ones.

    Attributes:
        n_resnet: blocks in each stage.
        n_feature: channels in each stream.
        n_logistic_mix: components in each pixel's mixture.
        dropout_rate: applies when `train` is true.
        n_classes: 0 for a model that takes no labels.
        variant: "paper" or "flax_example".
        precision: the convolutions' arithmetic, as the setting of that name.
    """

    n_resnet: int = 5
    n_feature: int = 160
    n_logistic_mix: int = 10
    dropout_rate: float = 0.5
    n_classes: int = 0
    variant: str = "paper"
    precision: str | Policy = "fp32"

    def setup(self) -> None:
        if self.variant not in VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {self.variant!r}")
        policy = Policy.of(self.precision)
        spec = Spec(self.n_resnet, self.n_feature, self.dropout_rate, self.variant, policy)
        self.stem = Stem(spec)
        self.above = Level(spec, ABOVE)
        self.left = Level(spec, LEFT)
        self.head = Head(spec)

    def __call__(
        self,
        images: Int[ArrayLike, "batch rows columns channels"],
        labels: Int[ArrayLike, " batch"] | None = None,
        *,
        train: bool = False,
        dropout_keys: Key[Array, " batch"] | None = None,
    ) -> Float[Array, "batch rows columns outputs"]:
        """For each pixel, its distribution given the pixels before it, as `log_likelihood` reads it.

        Args:
            images: values from 0 to 255.
            labels: needed if and only if `n_classes` is set.
            train: switches dropout on, drawn from `dropout_keys` or else from the "dropout" stream.
            dropout_keys: one for each image, for masks that do not depend on how a batch is split.
        """
        images = jnp.asarray(images)
        if train and dropout_keys is None and self.dropout_rate:
            dropout_keys = jax.random.split(self.make_rng("dropout"), len(images))
        keys = dropout_keys if train else None
        return self.run(images, Context(Feed(), self.one_hot(labels), keys, self.is_initializing()))

    def run(self, images: Array, context: Context) -> Array:
        above, left = self.stem(images, context)
        _, guides = self.above(above, None, context)
        return self.predict(left, guides, images.shape[-1], context)

    def predict(self, left: Array, guides: Guides, channels: int, context: Context) -> Array:
        left, _ = self.left(left, guides, context)
        return self.head(left, mixture.width(self.n_logistic_mix, channels), context)

    @nn.nowrap
    def one_hot(self, labels: ArrayLike | None) -> Array | None:
        if (labels is None) != (self.n_classes == 0):
            raise ValueError("labels go with a class-conditional model (n_classes > 0), and only with one")
        return None if labels is None else jax.nn.one_hot(labels, self.n_classes, dtype=jnp.float32)

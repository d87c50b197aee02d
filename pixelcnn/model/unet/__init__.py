"""The PixelCNN++ network (Salimans et al., 2017).

Two U-Nets of the same shape run over the image. The `above` stream sees the rows above a pixel. The
`left` stream sees those and the pixels to its left. Each of its blocks takes the matching block of
`above` as a side input, and it alone reaches the head.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pixelcnn import config, console, registry
from pixelcnn.model import cost, variants
from pixelcnn.model.network import LEAN_SETTINGS, Axes, Choose, Given, Network, Params, Traits, parameter_shapes
from pixelcnn.model.precision import in_float32
from pixelcnn.model.unet import decoding, weights
from pixelcnn.model.unet.blocks import RESOLUTIONS, Activations, Head, Level, Spec, Stem
from pixelcnn.model.unet.layers import Context
from pixelcnn.model.unet.prediction import Prediction, Relative, View
from pixelcnn.model.unet.traversal import ABOVE, LEFT, Padded, Traversal


class PixelCNN(Network):
    """PixelCNN++. Its attributes are the settings of those names, and `n_classes`.

    `init` sets each layer's gain and bias from the images that it is given, so give it real ones.
    """

    def setup(self) -> None:
        for name in ("variant", "n_resolutions", "n_bits"):
            config.check(name, getattr(self, name))
        config.check_prediction(self.prediction, self.distribution)
        sizes = self.n_resnet, self.n_feature, self.n_resolutions, self.shortcuts, self.dropout_rate
        spec = Spec(*sizes, variants.VARIANTS[self.variant], self.policy)
        self.stem = Stem(spec)
        self.above = Level(spec, ABOVE)
        self.left = Level(spec, LEFT, self.extra_layer)
        self.head = Head(spec)

    def run(self, images: Array, given: Given) -> Array:
        traversal = Traversal() if given.widths is None else Padded(given.widths)
        return self.traverse(images, Context(traversal, given.one_hot, given.dropout_keys, self.is_initializing()))

    def traverse(self, images: Array, context: Context) -> Array:
        view = self.predictor.observe(images, context.traversal.columns(images))
        above, left = self.stem(view, context)
        _, activations = self.above(above, None, context)
        return self.predict(left, activations, view, images.shape[-1], context)

    def predict(self, left: Array, above: Activations, view: View, channels: int, context: Context) -> Array:
        left, _ = self.left(left, above, context)
        return self.predictor.parameters(self.head(left, self.predictor, channels, context), view)

    @property
    def predictor(self) -> Prediction:
        kinds: dict[str, type[Prediction]] = {"direct": Prediction, "relative": Relative}
        return kinds[self.prediction](self.output_distribution)

    @property
    def traits(self) -> Traits:
        extra = self.extra_layer and registry.get("extra_layer", self.extra_layer)
        return Traits(
            unused=LEAN_SETTINGS,
            groups=("pixels", "stem", *RESOLUTIONS[: self.n_resolutions], "head"),
            reach=16 if self.n_resolutions == 1 else 32,
            stride=2 ** (self.n_resolutions - 1),
            must_see=((-1, 1),),  # the first PixelCNN's blind spot begins to the upper right
            takes_padding=not extra,
            has_cache=not extra or getattr(extra, "pointwise", False),
        )

    # For training.

    def draw_params(self, channels: int, seed: int) -> Params:
        """The distribution of `init`, drawn with NumPy: the same bits everywhere, and no compile."""
        generator, std = np.random.RandomState([seed, 0, 0]), variants.VARIANTS[self.variant].initializer.std
        by_linen = functools.cache(lambda: Network.draw_params(self, channels, seed))

        def visit(node: Any, *path: str) -> Any:
            if path[-1:] == (weights.EXTRA_LAYER,):
                layer = registry.get("extra_layer", str(self.extra_layer))(parent=None)
                with in_float32("extra_layer"):
                    variables = layer.init(jax.random.key(seed), jnp.zeros((1, 1, 1, self.n_feature)))
                return jax.device_get(variables["params"])
            if isinstance(node, dict):
                return {name: visit(node[name], *path, name) for name in sorted(node)}
            if path[-1] in ("direction", "class_bias"):
                return generator.normal(0, std, node.shape).astype(np.float32)
            if path[-1] in ("gain", "bias"):
                return np.full(node.shape, path[-1] == "gain", np.float32)
            return functools.reduce(dict.__getitem__, path, by_linen())  # of a layer that someone has added

        return visit(parameter_shapes(self, channels))

    def calibrate(self, params: Params, images: np.ndarray, labels: Any, dropout_keys: Array) -> Params:
        """Sets each layer's gain and bias so that its output on these images has mean 0 and its own scale.

        It runs in float32 whatever the run's precision, so that runs of one seed start from the same weights.
        """
        console.say(f"Compiling data-dependent initialisation on {len(images)} images...")
        keys = dropout_keys if variants.VARIANTS[self.variant].initializes_with_dropout else None
        inputs = jnp.asarray(images), Context(one_hot=self.one_hot(labels), dropout_keys=keys, calibrate=True)
        # Not under jit: the layers have few shapes, so each piece is compiled once for many layers.
        _, changed = self.clone(precision="fp32").apply(
            {"params": params}, *inputs, method="traverse", mutable="params"
        )
        return jax.device_get(changed["params"])

    def matrix_axes(self, path: tuple[str, ...], ndim: int) -> Axes | None:
        """An `extra_layer`'s dense layers are left to Adam, since stored runs have them there."""
        if weights.EXTRA_LAYER not in path and path[-1] == "kernel" and ndim < 4:  # a dense layer that someone added
            return Axes((-2,), (-1,))
        return Axes((-4, -3, -2), (-1,)) if ndim >= 4 else None

    def pack(self, tree: Any) -> Any:
        return weights.stack(tree)

    def unpack(self, tree: Any) -> Any:
        return weights.unstack(tree)

    def fold(self, packed: Any) -> Params:
        """`Level` loops over the blocks that it finds stacked."""
        loops = self.n_resnet > 1 and self.policy.backend.loops_over_blocks
        return weights.normalize(packed) if loops else weights.unstack(weights.normalize(packed))

    # For scoring and sampling.

    def decode(self, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose) -> tuple[Array, Any]:
        return decoding.decode(self, weights.normalize(params), shape, labels, choose)

    def memory(self, shape: cost.Shape) -> cost.Memory:
        (rows, columns, _), blocks, policy = shape, self.n_resnet, self.policy
        # Scoring holds the `above` stream, the shortcuts, one block and the likelihood's terms.
        scoring = 4 * rows * columns * (self.n_feature * (6 * blocks + 24) + 10 * self.predictor.width(3))
        pixels = sum(math.ceil(rows / 2**i) * math.ceil(columns / 2**i) for i in range(self.n_resolutions))
        features = (4 * blocks + 2) * pixels * math.ceil(self.n_feature / policy.backend.lanes) * policy.backend.lanes
        size = 2.5 if policy.name == "mixed" and policy.backend.has_bfloat16 else 4
        training = int(features * policy.backend.numbers_kept * size * (1.6 if policy.name == "bf16x3" else 1))
        return cost.Memory(training + scoring, scoring, 4 * columns * (self.n_feature * 80 * (blocks + 1) + 8 * rows))

"""`network=unet`: the network of `paper.py`, with all that training, scoring and sampling need of it."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pixelcnn import config, console, registry
from pixelcnn.model import cost, variants
from pixelcnn.model.network import LEAN_SETTINGS, Axes, Choose, ExtraInputs, Network, Params, Traits, parameter_shapes
from pixelcnn.model.precision import in_float32
from pixelcnn.model.unet import decoding, paper, weights
from pixelcnn.model.unet.fast import FastOps
from pixelcnn.model.unet.prediction import Embedded, Prediction, Relative

_CODE_STD = 0.1  # of the embedding's first values


class PixelCNN(Network):
    """PixelCNN++. Its attributes are the settings of those names, and `n_classes`.

    `init` sets each layer's gain and bias from the images that it is given, so give it real ones.
    """

    def run(self, images: Array, extra: ExtraInputs) -> Array:
        how = {"h": extra.h, "dropout_keys": extra.dropout_keys, "widths": extra.widths}
        form = {"is_normalized": self.is_prepared, "is_stacked": self.is_prepared and self._loops}
        return self.run_with(images, self.ops(**how, **form, is_initializing=self.is_initializing()), extra.widths)

    @nn.compact
    def run_with(self, images: Array, ops: paper.Ops, widths: Array | None = None) -> Array:
        """With `paper.Ops()`, this is the plain path."""
        unet = paper.UNet(self.spec(images.shape[-1]))
        nn.share_scope(self, unet)
        shape = self.n_codes, self.n_feature
        table = self.param("embedding", nn.initializers.normal(_CODE_STD), shape, jnp.float32) if self.n_codes else None
        predictor = self.predictor(table)
        view = predictor.observe(images, images.shape[2] if widths is None else widths)
        return predictor.parameters(unet(view.pixels, view.earlier, ops), view)

    @nn.nowrap
    def spec(self, channels: int) -> paper.Spec:
        for name in ("variant", "n_resolutions", "n_bits"):
            config.check(name, getattr(self, name))
        variant = variants.VARIANTS[self.variant]

        def extra_layer(x: Array) -> Array:
            with in_float32("extra_layer"):
                return registry.get("extra_layer", str(self.extra_layer))(name=weights.EXTRA_LAYER)(x)

        return paper.Spec(
            outputs=self.predictor().width(channels),
            blocks=self.n_resnet,
            features=self.n_feature,
            resolutions=self.n_resolutions,
            shortcuts=self.shortcuts,
            dropout_rate=self.dropout_rate,
            head_scale=self.predictor().head_scale or variant.head_scale,
            always_activates=variant.always_activates,
            encoder_passes_outputs=variant.encoder_passes_outputs,
            extra_layer=extra_layer if self.extra_layer else None,
        )

    @nn.nowrap
    def ops(self, **how: Any) -> FastOps:
        variant = variants.VARIANTS[config.check("variant", self.variant)]
        return FastOps(policy=self.policy, variant=variant, init_std=variant.init_std, **how)

    @nn.nowrap
    def predictor(self, embedding: Array | None = None) -> Prediction:
        config.check_codes(self)
        if self.n_codes:
            return Embedded(self.output_distribution, embedding)
        config.check_prediction(self.prediction, self.distribution)
        kinds: dict[str, type[Prediction]] = {"direct": Prediction, "relative": Relative}
        return kinds[self.prediction](self.output_distribution)

    @property
    def traits(self) -> Traits:
        extra = self.extra_layer and registry.get("extra_layer", self.extra_layer)
        return Traits(
            unused=LEAN_SETTINGS,
            groups=("pixels", "stem", *paper.LEVELS[: self.n_resolutions], "head"),
            reach=16 if self.n_resolutions == 1 else 32,
            stride=2 ** (self.n_resolutions - 1),
            must_see=((-1, 1),),  # the first PixelCNN's blind spot begins to the upper right
            takes_padding=not extra,
            has_cache=not extra or getattr(extra, "pointwise", False),
        )

    # For training.

    def draw_params(self, channels: int, seed: int) -> Params:
        """The distribution of `init`, drawn with NumPy: the same bits everywhere, and no compile."""
        generator, std = np.random.RandomState([seed, 0, 0]), variants.VARIANTS[self.variant].init_std
        by_linen = functools.cache(lambda: Network.draw_params(self, channels, seed))

        def visit(node: Any, *path: str) -> Any:
            if path[-1:] == (weights.EXTRA_LAYER,):
                layer = registry.get("extra_layer", str(self.extra_layer))(parent=None)
                with in_float32("extra_layer"):
                    variables = layer.init(jax.random.key(seed), jnp.zeros((1, 1, 1, self.n_feature)))
                return jax.device_get(variables["params"])
            if isinstance(node, dict):
                return {name: visit(node[name], *path, name) for name in sorted(node)}
            if path[-1] in ("direction", "class_bias", "embedding"):
                return generator.normal(0, _CODE_STD if path == ("embedding",) else std, node.shape).astype(np.float32)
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
        exact = self.clone(precision="fp32")
        ops = exact.ops(h=self.conditioning(labels), dropout_keys=keys, is_initializing=True)
        # Not under jit: the layers have few shapes, so each piece is compiled once for many layers.
        _, changed = exact.apply({"params": params}, jnp.asarray(images), ops, method="run_with", mutable="params")
        return jax.device_get(changed["params"])

    def matrix_axes(self, path: tuple[str, ...], ndim: int) -> Axes | None:
        """An `extra_layer`'s dense layers are left to Adam, since stored runs have them there."""
        if weights.EXTRA_LAYER not in path and path[-1] == "kernel" and ndim < 4:  # a dense layer that someone added
            return Axes((-2,), (-1,))
        return Axes((-4, -3, -2), (-1,)) if ndim >= 4 else None

    def to_step_layout(self, tree: Any) -> Any:
        return weights.stack(tree)

    def from_step_layout(self, tree: Any) -> Any:
        return weights.unstack(tree)

    def prepare_for_apply(self, params: Any) -> Params:
        return weights.normalize(params) if self._loops else weights.unstack(weights.normalize(params))

    @property
    def _loops(self) -> bool:
        return self.n_resnet > 1 and self.policy.backend.loops_over_blocks

    # For scoring and sampling.

    def decode(self, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose) -> tuple[Array, Any]:
        unet, ops = (
            paper.UNet(self.spec(shape[3]), parent=None),
            self.ops(h=self.conditioning(labels), is_normalized=True),
        )
        return decoding.decode(
            unet, self.predictor(params.get("embedding")), weights.normalize(params), ops, shape, choose
        )

    def memory(self, shape: cost.Shape) -> cost.Memory:
        (rows, columns, _), blocks, policy = shape, self.n_resnet, self.policy
        # Scoring holds the `above` stream, the shortcuts, one block and the likelihood's terms.
        scoring = (
            4
            * rows
            * columns
            * (self.n_feature * (6 * blocks + 24) + 10 * self.predictor().width(1 if self.n_codes else 3))
        )
        pixels = sum(math.ceil(rows / 2**i) * math.ceil(columns / 2**i) for i in range(self.n_resolutions))
        features = (4 * blocks + 2) * pixels * math.ceil(self.n_feature / policy.backend.lanes) * policy.backend.lanes
        size = 2.5 if policy.name == "mixed" and policy.backend.narrows_results else 4
        training = int(features * policy.backend.numbers_kept * size * (1.6 if policy.name == "bf16x3" else 1))
        return cost.Memory(training + scoring, scoring, 4 * columns * (self.n_feature * 80 * (blocks + 1) + 8 * rows))

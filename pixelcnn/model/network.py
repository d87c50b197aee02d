"""What the rest of the package needs of a network. `unet`, `lean` and `registered` are the implementations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Key

from pixelcnn import config, registry
from pixelcnn.errors import UserError
from pixelcnn.model import cost
from pixelcnn.model.distribution import Distribution, one_or_nan, to_bits
from pixelcnn.model.precision import Policy

Params = dict[str, Any]
"""A network's parameters as Linen's `init` gives them, and as files store them."""

Choose = Callable[[Array, Array, Array], tuple[Array, Any]]
"""For a sampler. Given a pixel's outputs (batch, outputs), row and column: its value, and anything to record."""

UNET_SETTINGS = ("variant", "shortcuts", "n_resolutions", "extra_layer", "prediction", "n_codes", "init_batch_size")
LEAN_SETTINGS = ("coarse_levels", "block_grid", "attention_layers")


class ExtraInputs(NamedTuple):
    """What a network is told besides the images."""

    h: Float[Array, "batch n_classes"] | None = None  # the condition: a class as a one-hot row, or any vector
    dropout_keys: Key[Array, " batch"] | None = None  # only in training
    widths: Int[Array, "batch 1 1 1"] | None = None  # of each image, if the columns after that are padding


class Axes(NamedTuple):
    """Which axes of a matrix are its inputs and its outputs. Any others count separate matrices."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Traits(NamedTuple):
    """What others need to know of a network without running it."""

    # The settings that mean nothing to it, and so must stay at their defaults.
    unused: tuple[str, ...] = (*UNET_SETTINGS, *LEAN_SETTINGS)
    groups: tuple[str, ...] = ("pixels", "stem", "body", "head")  # the parts of it that `Policy.only` can name
    reach: int = 32  # the context that a tile of a large image needs, above and to each side
    stride: int = 1  # after how many rows or columns its treatment of pixels repeats
    must_see: tuple[tuple[int, int], ...] = ()  # steps (down, right) to pixels that `audit` checks it uses
    takes_padding: bool = False  # whether it heeds `ExtraInputs.widths`
    has_cache: bool = False  # whether it has `decode`
    narrow_on_cpu: bool = False  # whether a CPU is given its bfloat16 operands as such, and not widened again
    decodes_on_one_core: bool = False  # its steps are too small to share, so a CPU draws two half batches at once


class Network(nn.Module):
    """A causal network for images of 1 or 3 channels and any size. A subclass must define `run`, and may change more.

    The attributes are the settings of those names, and two more. `n_classes` is the number of classes or the length of
    the vectors, and 0 for a model that takes no labels. `condition`, "classes" or "vectors", refuses the other kind.
    """

    n_resnet: int = 5
    n_feature: int = 160
    n_logistic_mix: int = 10
    dropout_rate: float = 0.5
    n_classes: int = 0
    variant: str = "paper"
    precision: str | Policy = "fp32"
    distribution: str = "logistic_mixture"
    shortcuts: bool = True
    n_resolutions: int = 3
    extra_layer: str | None = None
    prediction: str = "direct"
    n_bits: int = 8
    coarse_levels: int = 0
    block_grid: bool = False
    attention_layers: int = 0
    n_codes: int | None = None
    condition: str | None = None
    # What the names above stood for. Programs are cached by network, so a part that is registered anew compiles anew.
    parts: tuple[tuple[str, Any], ...] = ()
    is_prepared: bool = False  # whether `apply` takes what `prepare_for_apply` gives, in place of `Params`

    def __call__(
        self,
        images: Int[ArrayLike, "batch rows columns channels"],
        labels: Int[ArrayLike, " batch"] | Float[ArrayLike, "batch n_classes"] | None = None,
        *,
        train: bool = False,
        dropout_keys: Key[Array, " batch"] | None = None,
        widths: Array | None = None,
    ) -> Float[Array, "batch rows columns outputs"]:
        """For each pixel, the parameters of its `output_distribution`, given the pixels before it.

        Args:
            images: values from 0 to `levels - 1`.
            labels: needed if and only if `n_classes` is set.
            train: switches dropout on, drawn from `dropout_keys` or else from the "dropout" stream.
            dropout_keys: one for each image, for masks that do not depend on how a batch is split.
            widths: as in `ExtraInputs`, for a network that `takes_padding`.
        """
        images = jnp.asarray(images)
        self.require_no_unused(self)
        if images.ndim != 4 or images.shape[-1] not in ((1,) if self.n_codes else (1, 3)):
            wanted = "(N,H,W,1) for codes" if self.n_codes else "(N,H,W,C) with 1 or 3 channels"
            raise UserError(f"images must be {wanted}, not {images.shape}")
        if (h := self.conditioning(labels)) is not None and len(h) != len(images):
            raise UserError(f"labels has {len(h)} rows, and images has {len(images)}")
        if train and dropout_keys is None and self.dropout_rate:
            dropout_keys = jax.random.split(self.make_rng("dropout"), len(images))
        outputs = self.run(images, ExtraInputs(h, dropout_keys if train else None, widths))
        return self.output_distribution.marked(outputs, images.shape[-1])

    def run(self, images: Array, extra: ExtraInputs) -> Array:
        raise NotImplementedError

    def log_prob(
        self, params: Params, images: Array, labels: Array | None, **how: Any
    ) -> Float[Array, "batch rows columns"]:
        """Each pixel's, in nats. `how` are the keywords of `__call__`."""
        outputs: Any = self.apply({"params": params}, images, labels, **how)
        return self.output_distribution.log_prob(outputs, images)

    def pixel_bits(self, params: Params, images: Array, labels: Array | None, **how: Any) -> Array:
        return to_bits(self.log_prob(params, images, labels, **how), images.shape[-1])

    def conditioning(self, labels: ArrayLike | None) -> Float[Array, "batch n_classes"] | None:
        if (labels is None) != (self.n_classes == 0):
            raise UserError("labels go with a class-conditional model (n_classes > 0), and only with one")
        if labels is None:
            return None
        labels = jnp.asarray(labels)
        if self.kind_of(labels) == "vectors":
            return labels.astype(jnp.float32) * one_or_nan(jnp.isfinite(labels), "labels must be finite")
        rows = labels[..., None] == jnp.arange(self.n_classes, dtype=jnp.int32)
        why = f"labels must be whole numbers from 0 to {self.n_classes - 1}"
        return rows + (one_or_nan(rows.any(-1, keepdims=True), why) - 1)  # XLA would make a product a selection

    def kind_of(self, labels: Any) -> str:
        """Classes or vectors, by the array's shape and type. What this network does not take is refused."""
        forms = {"classes": "classes, as integers (N,)", "vectors": f"vectors, as floats (N,{self.n_classes})"}
        if self.condition not in (None, *forms):
            raise UserError(f"condition must be classes or vectors, not {self.condition!r}")
        is_vectors = labels.shape[1:] == (self.n_classes,) and jnp.issubdtype(labels.dtype, jnp.floating)
        kind = "vectors" if is_vectors else "classes" if labels.ndim == 1 else None
        if kind is None or self.condition not in (None, kind):
            wanted = forms[self.condition] if self.condition else " or ".join(forms.values())
            raise UserError(f"labels must be {wanted}, not {labels.dtype} of shape {labels.shape}")
        return kind

    def blank_labels(self, *shape: int) -> np.ndarray | None:
        if not self.n_classes:
            return None
        return (
            np.zeros((*shape, self.n_classes), np.float32) if self.condition == "vectors" else np.zeros(shape, np.int32)
        )

    def require_no_unused(self, settings: Any, name: str | None = None) -> None:
        """`settings` may be the network itself. `name` is what a message calls the network."""
        for setting in self.traits.unused:
            default = getattr(config.Settings, setting)
            if (value := getattr(settings, setting, default)) != default:
                raise UserError(
                    f"{name or type(self).__name__} has no use for {setting}={value}: leave it at {default}"
                )

    @property
    def levels(self) -> int:
        return self.n_codes or 2**self.n_bits

    @property
    def output_distribution(self) -> Distribution:
        distribution = registry.get("distribution", "softmax" if self.n_codes else self.distribution).for_network(self)
        if distribution.levels != self.levels:
            raise UserError(
                f"distribution={self.distribution} has {distribution.levels} levels, not n_bits={self.n_bits}"
            )
        return distribution

    @property
    def policy(self) -> Policy:
        return Policy.of(self.precision)

    @property
    def traits(self) -> Traits:
        return Traits()

    # For training.

    def draw_params(self, channels: int, seed: int) -> Params:
        """Random parameters, on the host. They must not depend on the precision or the number of devices."""
        return jax.device_get(jax.jit(functools.partial(_init, self, channels))(np.int32(seed)))

    def calibrate(self, params: Params, images: np.ndarray, labels: Any, dropout_keys: Array) -> Params:
        """Data-dependent initialisation."""
        return params

    def matrix_axes(self, path: tuple[str, ...], ndim: int) -> Axes | None:
        """The axes of a parameter that Muon and weight decay should reach, and None for any other."""
        if ndim < 2 or path[-1].endswith(("bias", "scale", "embedding")):
            return None
        inputs = 1 if path[-2:-1] in (("query",), ("key",), ("value",)) else ndim - 1  # Flax's attention has heads last
        return Axes(tuple(range(inputs)), tuple(range(inputs, ndim)))

    def to_step_layout(self, tree: Any) -> Any:
        """Rearranges parameters, or a tree that holds several sets of them, for the training step."""
        return tree

    def from_step_layout(self, tree: Any) -> Any:
        return tree

    def prepare_for_apply(self, params: Any) -> Params:
        """The work on parameters in the step's layout that a step does once for all its micro-batches."""
        return params

    # For scoring and sampling.

    def decode(self, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose) -> tuple[Array, Any]:
        """What `sampling.decode_plain` gives, with each activation computed once."""
        raise NotImplementedError

    def memory(self, shape: cost.Shape) -> cost.Memory:
        results = 4 * products(self, shape).results
        scoring = results + 40 * shape[0] * shape[1] * self.output_distribution.width(shape[2])
        return cost.Memory(training=5 * results + scoring, scoring=scoring, sampling=scoring)


def parameter_shapes(network: Network, channels: int) -> Params:
    """As `ShapeDtypeStruct`s. Nothing is computed."""
    return _shapes(_plain(network), channels)


def parameter_count(network: Network, channels: int) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(network, channels)))


@functools.cache
def products(network: Network, shape: cost.Shape) -> cost.Products:
    """Those of one image's forward pass."""
    plain, inputs = _plain(network), _example(network, shape)
    trace = jax.make_jaxpr(lambda params: plain.apply({"params": params}, *inputs))
    return cost.Products.of(trace(parameter_shapes(network, shape[2])).jaxpr)


@functools.cache
def _shapes(network: Network, channels: int) -> Params:
    return jax.eval_shape(lambda: _init(network, channels, 0))


def _init(network: Network, channels: int, seed: Any) -> Params:
    key = jax.random.key(seed, impl="threefry2x32")
    return _plain(network).init(key, *_example(network, (1, 1, channels)))["params"]


def _plain(network: Network) -> Network:
    """With no rounding and no device's faster ways."""
    return network.clone(precision=Policy("fp32", "any"))


def _example(network: Network, shape: cost.Shape) -> tuple[np.ndarray, np.ndarray | None]:
    return np.zeros((1, *shape), np.uint8), network.blank_labels(1)

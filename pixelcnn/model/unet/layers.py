"""Weight-normalised layers with data-dependent initialisation."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pixelcnn.model.precision import Arithmetic
from pixelcnn.model.unet.traversal import POINT, Traversal, Window
from pixelcnn.model.unet.weights import normalized_kernel
from pixelcnn.model.variants import Initializer

_MIN_VARIANCE = 1e-6  # below this a channel is constant on the batch, and scaling it up would amplify noise


@dataclasses.dataclass(frozen=True)
class Context:
    """What one call of the network shares with all its layers."""

    traversal: Traversal = dataclasses.field(default_factory=Traversal)
    one_hot: Array | None = None  # (batch, classes)
    dropout_keys: Array | None = None  # (batch,)
    calibrate: bool = False  # set each layer's gain and bias from the data that reaches it


@functools.partial(jax.jit, static_argnums=2)
def _standardize(y: Array, scale: float, centred: bool) -> tuple[Array, Array]:
    """The factor and bias that give each channel of y deviation `scale`, and mean 0 if it is `centred`."""
    mean, variance = y.mean((0, 1, 2)), y.var((0, 1, 2))
    inverse = lax.rsqrt(jnp.where(variance < _MIN_VARIANCE, 1, variance + 1e-10))
    return scale * inverse, -mean * inverse * (scale if centred else 1)


class Conv(nn.Module):
    """A convolution that sees nothing below its own row.

    It takes either its own parameters or the `kernel` that `weights.normalize` makes of them.
    """

    features: int
    window: Window
    arithmetic: Arithmetic
    initializer: Initializer
    init_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Array, context: Context) -> Array:
        if self.has_variable("params", "kernel"):
            y = self._multiply(x, self.get_variable("params", "kernel"), context.traversal)
            return self._crop(y) + self.get_variable("params", "bias")

        shape = (self.window.height, self.window.width, self._inputs(x), self.features)
        direction = self.param("direction", nn.initializers.normal(self.initializer.std), shape, jnp.float32)
        gain = self.param("gain", nn.initializers.ones, shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape[-1:], jnp.float32)
        y = self._multiply(x, normalized_kernel(direction, gain), context.traversal)
        if context.calibrate:
            factor, bias = _standardize(self._canvas(y), self.init_scale, self.initializer.centred)
            self.put_variable("params", "gain", gain * factor)
            self.put_variable("params", "bias", bias)
            y *= factor
        return self._crop(y) + bias

    def _inputs(self, x: Array) -> int:
        return x.shape[-1]

    def _multiply(self, x: Array, kernel: Array, traversal: Traversal) -> Array:
        return traversal.convolve(self.path, x, kernel, self.window, self.arithmetic)

    def _canvas(self, y: Array) -> Array:
        """The pixels that initialisation takes its statistics from."""
        return y

    def _crop(self, y: Array) -> Array:
        return y


class Downsample(Conv):
    """A stride-2 convolution, given its input as `traversal.patches`."""

    def _inputs(self, x: Array) -> int:
        return x.shape[-1] // (self.window.height * self.window.width)

    def _multiply(self, x: Array, kernel: Array, traversal: Traversal) -> Array:
        return traversal.convolve(self.path, x, kernel.reshape(1, 1, -1, self.features), POINT, self.arithmetic)


class Upsample(Conv):
    """A stride-2 transposed convolution: each pixel paints a window, and the windows are added.

    Unlike a convolution over interleaved zeros, this multiplies no zeros and needs no dilation.
    """

    def _multiply(self, x: Array, kernel: Array, traversal: Traversal) -> Array:
        flat = jnp.moveaxis(kernel, 2, 0).reshape(1, 1, x.shape[-1], -1)
        return _paint(traversal.convolve(self.path, x, flat, POINT, self.arithmetic), self.window.width)

    def _canvas(self, y: Array) -> Array:
        return jnp.pad(y, ((0, 0), (0, 1), (0, 1), (0, 0))) if self.initializer.whole_canvas else y

    def _crop(self, y: Array) -> Array:
        return y[:, :, self.window.width - 2 :]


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

"""Draws images a batch at a time, with the cached sampler wherever it agrees with the network."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import jax
import numpy as np

from pixelcnn import console, registry
from pixelcnn.data.split import Images, Split
from pixelcnn.errors import brief
from pixelcnn.model import PixelCNN, cost, decoding
from pixelcnn.parallel import devices

_TOLERANCE = 1e-4  # relative, in the L2 norm; float32's rounding gives about 1e-6
_CHECKED_PIXELS = 128 * 128  # of a larger image only the top rows, which bounds the check's memory


class Options(NamedTuple):
    """Arguments of the compiled program, so that changing them costs no compile."""

    seed: Any = 0
    keep: Any = False  # which pixels stay as they are given; it broadcasts to (rows, columns)
    temperature: Any = 1.0


class _Disagrees(Exception):
    """The cached sampler does not compute what the network does."""


def blank(count: int, shape: tuple[int, int, int], labels: np.ndarray | None) -> Split:
    """Nothing to start from, for drawing whole images."""
    return Split(lambda indices: np.zeros((len(indices), *shape), np.uint8), shape, np.arange(count), labels)


class Sampler:
    """For one set of weights. The cached sampler is checked against the network once for each size of image."""

    def __init__(self, network: PixelCNN, kernels: Any) -> None:
        self._network, self._kernels = network, kernels
        self._cache_serves: dict[tuple[int, ...], bool] = {}

    def cache_serves(self, shape: tuple[int, ...]) -> bool:
        return self._cache_serves.get(shape, True)

    def sample(self, given: Split, options: Options, method: str = "cached", batch_size: int | None = None) -> Images:
        """Draws the pixels that are not kept. Image i's noise depends on the seed and i alone."""
        network, method = self._network, method if self._cache_serves.get(given.shape, True) else "plain"
        count, most = jax.local_device_count(), 64 if jax.default_backend() == "cpu" else 256
        memory = cost.sampling_bytes if method == "cached" else cost.scoring_bytes
        each = devices.per_device_batch(len(given), batch_size, memory(network, given.shape), most)
        spread = Options(
            np.full(count, options.seed, np.int32),
            np.full((count, *given.shape[:2]), options.keep, bool),
            np.full(count, options.temperature, np.float32),
        )
        images = np.empty((len(given), *given.shape), np.uint8)
        try:
            with console.progress("drawing images", len(given)) as advance:
                for numbers, inputs in devices.batches(given, batch_size, each, network.n_classes > 0):
                    if method == "cached" and given.shape not in self._cache_serves:
                        drawn = _draw_and_check(network, self._kernels, inputs, spread)
                        self._cache_serves[given.shape] = True
                    else:
                        drawn = _draw(network, method)(self._kernels, inputs, spread)
                    images[numbers] = devices.unshard(drawn[0], len(numbers))
                    advance(len(numbers))
        except _Disagrees as reason:
            console.say(f"The cached sampler cannot serve this network ({reason}). Using the plain one, which is slow.")
            self._cache_serves[given.shape] = False
            return self.sample(given, options, "plain", batch_size)
        return images


def _draw_and_check(network: PixelCNN, kernels: Any, inputs: Any, options: Options) -> Any:
    """A cached draw, once the whole network has given the same outputs for the first image.

    The check is in float32, since coarser rounding would hide a small disagreement.
    """
    exact, first = network.clone(precision="fp32"), jax.tree.map(lambda x: x[:, :1], inputs)
    try:
        drawn = _draw(network, "cached")(kernels, inputs, options)
        images, cached = drawn if network == exact else _draw(exact, "cached")(kernels, first, options)
    except (TypeError, ValueError, IndexError, flax.errors.FlaxError) as error:  # a layer needs the whole image
        raise _Disagrees(brief(error)) from error
    rows = max(1, _CHECKED_PIXELS // images.shape[3])
    whole = np.asarray(_outputs(exact)(kernels, np.asarray(images)[:, :1, :rows], first[1]))[0, 0]
    if np.linalg.norm(np.asarray(cached)[0, :rows] - whole) > _TOLERANCE * np.linalg.norm(whole):
        raise _Disagrees("a layer looks at other pixels in a way that it does not cache")
    return drawn


@registry.cached(8)  # checkpoints of one network share the compiled programs
def _draw(network: PixelCNN, sampler: str) -> Callable[..., Any]:
    def draw(kernels: Any, inputs: Any, options: Options) -> Any:
        given, labels, numbers = inputs
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(options.seed, impl="threefry2x32"), numbers)
        return decoding.sample(network, sampler, kernels, keys, given, labels, options.keep, options.temperature)

    return devices.local_pmap(draw, f"the {sampler} sampler")


@registry.cached(4)
def _outputs(network: PixelCNN) -> Callable[..., Any]:
    return devices.local_pmap(lambda kernels, *inputs: network.apply({"params": kernels}, *inputs), "a check of it")

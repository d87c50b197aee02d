"""Draws images a batch at a time, with the network's cached sampler if it has one."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from pixelcnn import console
from pixelcnn.data.split import Images, Split
from pixelcnn.errors import UserError
from pixelcnn.model import sampling
from pixelcnn.model.distribution import random_words
from pixelcnn.model.network import Network
from pixelcnn.parallel import devices

_TOLERANCE = 1e-4  # relative, in the L2 norm; float32's rounding gives about 1e-6
_KEYS = "threefry2x32"
_CHECKED_PIXELS = 128 * 128  # of a larger image only the top rows, which bounds the check's memory


class Options(NamedTuple):
    """Arguments of the compiled program, so that changing them costs no compile."""

    seed: Any = 0  # a number or a jax key
    keep: Any = False  # which pixels stay as they are given; it broadcasts to (rows, columns)
    temperature: Any = 1.0


def blank(count: int, shape: tuple[int, int, int], labels: np.ndarray | None) -> Split:
    """Nothing to start from, for drawing whole images."""
    return Split(lambda indices: np.zeros((len(indices), *shape), np.uint8), shape, np.arange(count), labels)


class Sampler:
    """For parameters from `devices.share`. The cache is checked against the network once for each size of image."""

    def __init__(self, network: Network, params: Any) -> None:
        self._network, self._params = network, params
        self._checked: set[tuple[int, ...]] = set()

    def sample(self, given: Split, options: Options, method: str = "cached", batch_size: int | None = None) -> Images:
        """Draws the pixels that are not kept. Image i's noise depends on the seed and i alone."""
        network, cached = self._network, method == "cached" and self._network.traits.has_cache
        if method == "cached" and not cached:
            console.say("This network has no cached sampler. Using the plain one, which is slow.")
        memory, most = network.memory(given.shape), 64 if jax.default_backend() == "cpu" else 256
        at_once = 2 if cached and network.traits.decodes_on_one_core and jax.default_backend() == "cpu" else 1
        needed = at_once * memory.sampling if cached else memory.scoring
        size = batch_size and math.ceil(batch_size / at_once)
        each = devices.per_device_batch(math.ceil(len(given) / at_once), size, needed, most)
        keep = np.full(given.shape[:2], options.keep, bool)
        shared = self._params, Options(_key_data(options.seed), keep, np.float32(options.temperature))
        images = np.empty((len(given), *given.shape), network.output_distribution.dtype)
        batches = devices.batches(
            given, size and min(size, each * jax.local_device_count()), each, network.n_classes > 0
        )

        def fill(numbers: np.ndarray, batch: Any) -> None:
            drawn = _draw(network, cached)(shared, batch)
            if cached and given.shape not in self._checked:
                _check(network, shared, batch, drawn)
                self._checked.add(given.shape)
            images[numbers] = np.asarray(drawn[0])[: len(numbers)]
            advance(len(numbers))

        with console.progress("drawing images", len(given)) as advance, ThreadPoolExecutor(1) as helper:
            for batch in batches:
                # The batch that compiles and is checked goes alone.
                other = next(batches, None) if at_once > 1 and given.shape in self._checked else None
                beside = other and helper.submit(fill, *other)
                fill(*batch)
                if beside:
                    beside.result()
        return images


def is_key(seed: Any) -> bool:
    """One of `jax.random.key`, or of the older `PRNGKey`."""
    if not isinstance(seed, jax.Array | np.ndarray):
        return False
    is_typed = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
    return seed.shape == () if is_typed else (seed.shape, seed.dtype) == ((2,), np.uint32)


def _key_data(seed: Any) -> np.ndarray:
    """A number stands for `jax.random.key` of it. Other generators' keys are longer, and give one of ours."""
    data = np.asarray(jax.random.key_data(seed)) if is_key(seed) else np.array([0, seed], np.uint32)
    return data if data.shape == (2,) else np.asarray(jax.random.bits(seed, (2,), np.uint32))


def _check(network: Network, shared: Any, batch: Any, drawn: Any) -> None:
    """The whole network must give the first image the outputs that it was drawn from.

    The check is in float32, since coarser rounding would hide a small disagreement.
    """
    exact, first = network.clone(precision="fp32"), np.zeros(jax.local_device_count(), int)
    batch = jax.tree.map(lambda x: x[first], batch)
    (params, options), (given, labels, numbers) = shared, batch
    rows = max(1, _CHECKED_PIXELS // given.shape[2])
    if network != exact:
        top = options._replace(keep=options.keep[:rows])
        drawn = _draw(exact, True)((params, top), (given[:, :rows], labels, numbers))
    images, cached = map(np.asarray, drawn)
    whole = np.asarray(_outputs(exact)(params, (images[first, :rows], labels)))[0, ..., : cached.shape[-1]]
    # Each output is judged by its own size, since some networks give means in levels beside logits.
    errors, sizes = (np.linalg.norm(x, axis=(0, 1)) for x in (cached[0, :rows] - whole, np.abs(whole) + 1))
    if not (errors <= _TOLERANCE * sizes).all():
        raise UserError(
            "the cached sampler does not compute what the network does, so its images would be wrong: "
            "use --sampler=plain"
        )


@functools.lru_cache(8)  # checkpoints of one network share the compiled programs
def _draw(network: Network, cached: bool) -> Callable[..., Any]:
    dtype = network.output_distribution.dtype

    def draw(shared: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        """The images, and the outputs that the first one's pixels were drawn from."""
        (params, (seed, keep, temperature)), (given, labels, numbers) = shared, batch
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.wrap_key_data(seed, impl=_KEYS), numbers)
        bits = random_words(keys, (*given.shape[1:3], network.output_distribution.noise(given.shape[3])))
        uniform = ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23  # symmetric, and never 0 or 1

        def choose(outputs: jax.Array, row: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
            drawn = network.output_distribution.draw(outputs, uniform[:, row, column], temperature)
            return jax.numpy.where(keep[row, column, None], given[:, row, column], drawn).astype(dtype), outputs[0]

        decode = network.decode if cached else functools.partial(sampling.decode_plain, network)
        images, outputs = decode(params, given.shape, labels, choose)
        return images, outputs[None]

    return devices.spread(draw, f"the {'cached' if cached else 'plain'} sampler")


@functools.lru_cache(4)
def _outputs(network: Network) -> Callable[..., Any]:
    return devices.spread(lambda params, batch: network.apply({"params": params}, *batch), "a check of it")

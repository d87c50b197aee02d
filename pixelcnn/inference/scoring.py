"""Scores images, each exactly once."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from clu import metrics

from pixelcnn import console
from pixelcnn.data.split import Split
from pixelcnn.inference import devices
from pixelcnn.model import PixelCNN, cost, mixture
from pixelcnn.model.layers import normalize
from pixelcnn.model.precision import Policy


def prepare(params: Any) -> Any:
    """Normalised weights on every local device, from weights on the host."""
    return devices.replicate(jax.device_get(normalize(params)))


@dataclasses.dataclass(frozen=True)
class Scores:
    """Bits/dim, in float64."""

    per_image: np.ndarray

    @classmethod
    def of(cls, batches: Iterable[np.ndarray]) -> "Scores":
        """From batches of each pixel's bits/dim."""
        return cls(np.concatenate([bits.mean(axis=(1, 2), dtype=np.float64) for bits in batches]))

    @property
    def mean(self) -> float:
        # clu would total in float32, and the last digits would then depend on the batch size.
        return float(metrics.Average(total=self.per_image.sum(), count=len(self.per_image)).compute())

    @property
    def stderr(self) -> float | None:
        count = len(self.per_image)
        return float(self.per_image.std(ddof=1) / math.sqrt(count)) if count > 1 else None


class Scorer:
    """Compiles once for each size of batch and image."""

    def __init__(self, network: PixelCNN) -> None:
        self._network = network

        def pixel_bits(kernels: Any, images: jax.Array, labels: jax.Array | None) -> jax.Array:
            outputs: Any = network.apply({"params": kernels}, images, labels)
            return mixture.pixel_bits(outputs, images, network.variant)

        policy = Policy.of(network.precision)
        only = f" ({policy.only} only)" if policy.only else ""
        self._pixel_bits = devices.local_pmap(pixel_bits, f"scoring in {policy.name}{only}")

    def per_device(self, split: Split, batch_size: int | None = None) -> int:
        return devices.per_device_batch(len(split), batch_size, cost.scoring_bytes(self._network, split.shape), 64)

    def batches(self, kernels: Any, split: Split, batch_size: int | None = None) -> Iterator[np.ndarray]:
        """Each pixel's bits/dim, (images, rows, columns), a batch at a time. `kernels` is from `prepare`."""
        count = jax.local_device_count()
        each = self.per_device(split, batch_size)
        size = batch_size or count * each
        running: collections.deque[tuple[jax.Array, int]] = collections.deque()
        with console.progress("scoring images", len(split)) as advance:
            for start in range(0, len(split), size):
                batch = split[start : start + size]
                inputs = batch.images(), batch.labels if self._network.n_classes else None
                inputs = jax.tree.map(lambda x: devices.shard(x, count, each), inputs)
                running.append((self._pixel_bits(kernels, *inputs), len(batch)))
                if len(running) > 1:  # the devices have the next batch before the host waits for this one
                    yield devices.unshard(*running.popleft())
                    advance(size)
        yield devices.unshard(*running.popleft())

    def score(self, kernels: Any, split: Split, batch_size: int | None = None) -> Scores:
        return Scores.of(self.batches(kernels, split, batch_size))

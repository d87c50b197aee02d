"""The pickled batches of the Python editions of CIFAR and of downsampled ImageNet."""

import functools
from typing import Any

import numpy as np

from pixelcnn.data import pickles
from pixelcnn.data.entries import Entry
from pixelcnn.data.readers.stored import Array, Arrays, held

# What NumPy 1 and 2 name when they pickle an array, under any protocol.
_NUMPY = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype, "_codecs.encode": str.encode} | {
    f"numpy.{core}.{name}": np.empty(0).__reduce_ex__(protocol)[0]
    for core in ("core", "_core")
    for name, protocol in (("multiarray._reconstruct", 2), ("numeric._frombuffer", 5))
}


def one_edition(files: list[Entry], suffix: str) -> list[Entry]:
    """Without the pickles that are also there with the suffix."""
    names = {entry.base for entry in files}
    return [entry for entry in files if entry.base + suffix not in names]


def unpickled(entry: Entry) -> dict[str, Any]:
    with entry.reading("a whole pickle of arrays"), entry.open() as file:
        return {key.decode() if isinstance(key, bytes) else key: x for key, x in pickles.load(file, _NUMPY).items()}


def load(entry: Entry) -> Arrays:
    content = functools.partial(unpickled, entry)
    with entry.reading("a batch of images"):
        batch = held(content)
        if not isinstance(batch.get("data"), np.ndarray) or batch["data"].nbytes > entry.size:
            raise ValueError("it has no whole array named data")
        found = {
            "data": Array(batch["data"].shape, batch["data"].dtype, lambda indices: held(content)["data"][indices])
        }
        labels = batch.get("fine_labels", batch.get("labels"))
        return found if labels is None else found | {"labels": Array.of(np.fromiter(labels, np.int64))}

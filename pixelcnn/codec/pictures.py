"""Whole pictures to bytes and back, a tile at a time on each core."""

import concurrent.futures
import math
import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pixelcnn import console, files
from pixelcnn.codec import container, network, tiles
from pixelcnn.errors import UserError
from pixelcnn.storage.models import open_model

_SETTINGS = {"network": "lean", "class_conditional": False, "n_bits": 8}
_SETTINGS |= {"coarse_levels": 0, "block_grid": False, "attention_layers": 0}
_MOST_THREADS = 8  # each takes about 20 MiB


class Codec:
    """For a run directory, a model file or a packaged model."""

    def __init__(self, name: files.PathLike) -> None:
        model = open_model(name)
        settings, self._name, self._channels = model.settings, name, model.image_shape[2]
        for setting, wanted in _SETTINGS.items():
            if (found := getattr(settings, setting)) != wanted:
                raise UserError(f"compression needs a model with {setting}={wanted}, and {name} has {found}")
        self._fingerprint = bytes.fromhex(model.fingerprint())[:8]
        self._weights = network.quantised(model.params(name), self._channels, settings.n_logistic_mix)

    def _require_fit(self, shape: tuple[int, ...], source: object) -> None:
        container.require_size(shape, source)
        if self._channels == 1 and shape[2] > 2:
            raise UserError(f"{source} is in colour, and {self._name} is a model of grey images")

    def compress(
        self, image: ArrayLike, source: object = "the image", metadata: container.Metadata | None = None
    ) -> bytes:
        image = np.asarray(image)
        if image.ndim not in (2, 3) or not 1 <= (pixels := np.atleast_3d(image)).shape[2] <= 4:
            raise UserError(f"{source} must be (H,W), or (H,W,C) with 1 to 4 channels, not {image.shape}")
        self._require_fit(pixels.shape, source)
        if image.dtype.kind not in "iu" or image.min() < 0 or image.max() > 255:
            raise UserError(f"{source} must hold whole numbers from 0 to 255, and holds {image.dtype} or more bits")
        pixels, channels = np.ascontiguousarray(pixels, np.uint8), pixels.shape[2] if image.ndim == 3 else 0
        header = container.Header(len(pixels), pixels.shape[1], channels, self._fingerprint, zlib.crc32(pixels.data))
        return container.pack(header, _each_tile(lambda place, _: self._encode(pixels[place]), header), metadata)

    def decompress(self, content: container.Content, source: object = "the data") -> np.ndarray:
        header, parts, _ = content
        if header.model != self._fingerprint:
            raise UserError(
                f"{source} was compressed with another model ({header.model.hex()}) than {self._name} "
                f"({self._fingerprint.hex()}): name that model"
            )
        self._require_fit(header.shape, source)
        pixels = np.empty(header.shape, np.uint8)

        def fill(place: Any, number: int) -> None:
            if (tile := self._decode(container.shape_of(place), bytes(parts[number]))) is None:
                raise UserError(f"{source} is damaged: a tile does not decode")
            pixels[place] = tile

        _each_tile(fill, header)
        if zlib.crc32(pixels.data) != header.checksum:
            raise UserError(f"{source} is damaged: its pixels do not match their checksum")
        return pixels if header.channels else pixels[..., 0]

    def _encode(self, tile: tiles.Tile) -> bytes:
        """A tile's length says which of three ways it took."""
        if (tile == tile[0, 0]).all():
            return tile[0, 0].tobytes()
        return min(tile.tobytes(), tiles.encode(self._weights, tile), key=len)

    def _decode(self, shape: tuple[int, ...], content: bytes) -> np.ndarray | None:
        for stored in (shape[2:], shape):
            if len(content) == math.prod(stored):
                return np.frombuffer(content, np.uint8).reshape(stored)
        return tiles.decode(self._weights, shape, content)


def _each_tile(work: Callable[[Any, int], Any], header: container.Header) -> list[Any]:
    """`work(place, number)` for each tile, in order."""
    places, results = [*header.tiles()], []
    threads = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    with threads, console.progress("tiles", len(places)) as advance:
        for result in threads.map(work, places, range(len(places))):
            results.append(result)
            advance(1)
    return results

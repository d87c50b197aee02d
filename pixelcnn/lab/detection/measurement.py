"""What each image costs under the models and the codecs."""

import dataclasses
import hashlib
import io
import itertools
import math
from typing import Any

import numpy as np
import scipy.special
from PIL import Image

from pixelcnn import console
from pixelcnn.data.split import Split
from pixelcnn.inference.trained import TrainedModel

_CODECS: dict[str, dict[str, Any]] = {"webp": {"lossless": True}, "png": {"optimize": True}}
_BLOCK = 2048  # a larger image is compressed in pieces: WebP has a limit, and takes many bytes for each pixel


@dataclasses.dataclass(frozen=True)
class Measured:
    """`costs` has each image's bits/dim under "bpd", each codec and any "reference". Equal images have equal `keys`."""

    costs: dict[str, np.ndarray]
    keys: np.ndarray


def measure(images: Split, models: dict[str, TrainedModel], batch_size: int | None) -> Measured:
    costs = {name: _bits_per_dim(model, images, batch_size) for name, model in models.items()}
    keys, sizes = [], []
    with console.progress("compressing images", len(images)) as advance:
        for image in images:
            keys.append(hashlib.blake2b(np.ascontiguousarray(image).data, digest_size=8).hexdigest())
            sizes.append([_compressed_bits(image, codec) / image.size for codec in _CODECS])
            advance(1)
    return Measured(costs | dict(zip(_CODECS, np.transpose(sizes), strict=True)), np.array(keys))


def _bits_per_dim(model: TrainedModel, images: Split, batch_size: int | None) -> np.ndarray:
    """An unknown image has no label, so a class-conditional model's classes are taken as equally likely."""
    if not model.classes:
        return model.bits_per_dim(images, batch_size=batch_size)
    nats = images.each_size().prod(axis=1) * model.image_shape[2] * math.log(2)  # of an image, at one bit/dim
    each = [model.bits_per_dim(images, label, batch_size=batch_size) for label in range(len(model.classes))]
    return -scipy.special.logsumexp(-nats * np.array(each), axis=0, b=1 / len(each)) / nats


def _compressed_bits(image: np.ndarray, codec: str) -> int:
    if image.dtype == np.uint16:  # these codecs take 8 bits, so they get the high bytes above the low ones
        image = np.concatenate([image >> 8, image & 255]).astype(np.uint8)
    content = io.BytesIO()
    for row, column in itertools.product(*(range(0, length, _BLOCK) for length in image.shape[:2])):
        block = image[row : row + _BLOCK, column : column + _BLOCK]
        Image.fromarray(block[..., 0] if block.shape[2] == 1 else block).save(content, codec, **_CODECS[codec])
    return 8 * content.tell()

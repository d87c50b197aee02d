"""What a network costs to run, from its sizes alone."""

import math

from pixelcnn.model import mixture
from pixelcnn.model.network import PixelCNN
from pixelcnn.model.precision import Policy

Shape = tuple[int, int, int]
"""An image's rows, columns and channels."""


def _pixels(shape: Shape) -> list[int]:
    return [math.ceil(shape[0] / 2**depth) * math.ceil(shape[1] / 2**depth) for depth in range(3)]


def training_flops(network: PixelCNN, shape: Shape) -> int:
    """Model FLOPs for one image: two for each multiplication of the plain forward pass, times three."""
    n, pixels = network.n_resnet, _pixels(shape)
    taps = 6 + 4  # a 2x3 kernel in one stream and a 2x2 in the other
    # In units of features squared, for a block of each stream.
    encoder = 6 * taps + 2 - (2 * 6 if network.variant == "flax_example" else 0)
    decoder = 6 * taps + 2 + 4
    blocks = sum(area * (n * encoder + (n + (depth < 2)) * decoder) for depth, area in enumerate(pixels))
    resampling = 2 * taps * sum(pixels[1:])
    ends = pixels[0] * (11 * (shape[2] + 1) + mixture.width(network.n_logistic_mix, shape[2]))
    return 6 * ((blocks + resampling) * network.n_feature**2 + ends * network.n_feature)


def training_bytes(network: PixelCNN, shape: Shape) -> int:
    """An upper estimate of the memory that one more image in a micro-batch takes."""
    policy = Policy.of(network.precision)
    # Numbers kept for each feature of each block. On the CPU, Winograd's tiles add to them.
    kept = 20 if policy.platform == "cpu" else 14
    size = 2.5 if policy.name == "mixed" and policy.platform != "cpu" else 4
    parts = 1.6 if policy.name == "bf16x3" else 1
    blocks = (4 * network.n_resnet + 2) * sum(_pixels(shape))
    lanes = 128 if policy.platform == "tpu" else 1  # a TPU pads the last axis
    return int(blocks * math.ceil(network.n_feature / lanes) * lanes * kept * size * parts) + scoring_bytes(
        network, shape
    )


def scoring_bytes(network: PixelCNN, shape: Shape) -> int:
    """The same for scoring, where only the guides, the skip connections and one block are held."""
    numbers = network.n_feature * (6 * network.n_resnet + 24) + 100 * network.n_logistic_mix
    return 4 * _pixels(shape)[0] * numbers


def sampling_bytes(network: PixelCNN, shape: Shape) -> int:
    """The same for sampling, which holds a few rows for each layer."""
    return 4 * (shape[1] * network.n_feature * 80 * (network.n_resnet + 1) + 8 * _pixels(shape)[0])

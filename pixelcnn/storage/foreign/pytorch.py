"""The state dict of pclucas14/pixel-cnn-pp, whose "up" is the encoder and whose "down" is the decoder."""

import re
from collections.abc import Mapping

import numpy as np

from pixelcnn.errors import UserError
from pixelcnn.storage.foreign import walk
from pixelcnn.storage.trees import Flat

_STEM = ("u_init.conv", "ul_init.0.conv", "ul_init.1.conv")
_IN_BLOCK = {"conv1": "conv_input.conv", "skip": "nin_skip.lin_a", "conv2": "conv_out.conv"}


def convert(state: Mapping[str, np.ndarray]) -> walk.Converted:
    state = {name.removeprefix("module."): x for name, x in state.items()}  # DataParallel adds that
    rounds = {match[1] for name in state if (match := re.match(r"up_layers\.0\.u_stream\.(\d+)\.", name))}
    if not rounds:
        raise UserError("this PyTorch file is not a state dict of the PixelCNN++ port")
    variables, params = walk.Variables(state), Flat()

    def add(path: str, prefix: str) -> None:
        direction, gain, bias = (variables.take(f"{prefix}.{leaf}") for leaf in ("weight_v", "weight_g", "bias"))
        if prefix.endswith("deconv"):
            direction, gain = _by_output_channel(direction, gain)
        else:
            direction = direction.T if direction.ndim == 2 else direction.transpose(2, 3, 1, 0)
        params.update(walk.layer(path, direction, gain.ravel(), bias))

    for path, prefix in zip((*walk.STEM, walk.HEAD), (*_STEM, "nin_out.lin_a"), strict=True):
        add(path, prefix)
    for part in walk.parts(len(rounds)):
        stream = ("u_stream", "ul_stream")[part.stream]
        if part.kind in ("down", "up"):
            add(part.path, f"{part.kind}size_{stream}.{part.stage}.{'conv' if part.kind == 'down' else 'deconv'}")
            continue
        block = f"{'up' if part.kind == 'encoder' else 'down'}_layers.{part.stage}.{stream}.{part.round}"
        for name in part.layers:
            add(f"{part.path}/{name}", f"{block}.{_IN_BLOCK[name]}")
    variables.require_all_taken()
    return walk.Converted(len(rounds), 0, {"raw": params})


def _by_output_channel(direction: np.ndarray, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """PyTorch normalises a transposed kernel by input channel. This is the same kernel, normalised our way."""
    norm = np.sqrt(np.square(direction, dtype=np.float64).sum(axis=(1, 2, 3), keepdims=True))
    kernel = (gain * direction / norm).transpose(2, 3, 0, 1)
    return kernel.astype(np.float32), np.sqrt(np.square(kernel).sum(axis=(0, 1, 2))).astype(np.float32)

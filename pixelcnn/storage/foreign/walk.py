"""The order in which the three other implementations create their layers, in our names."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pixelcnn.errors import UserError
from pixelcnn.storage.trees import Flat

STEM = ("stem/above", "stem/previous_row", "stem/previous_column")
HEAD = "head/dense"
_LEVELS = ("", "/half", "/half/quarter")


class Converted(NamedTuple):
    blocks: int
    step: int
    weights: dict[str, Flat]


class Part(NamedTuple):
    """A block or a resampling layer."""

    path: str
    kind: str  # encoder, down, decoder or up
    stream: int  # 0 for `above`, which the others call u, and 1 for `left`, their ul
    stage: int  # counted along the encoder, and again along the decoder
    round: int

    @property
    def layers(self) -> tuple[str, ...]:
        """A block's layers, in order."""
        return ("conv1", "skip", "conv2") if self.stream or self.kind == "decoder" else ("conv1", "conv2")


def parts(blocks: int) -> Iterator[Part]:
    def both(level: int, name: str, kind: str, stage: int, round: int = 0) -> Iterator[Part]:
        for stream, title in enumerate(("above", "left")):
            yield Part(f"{title}{_LEVELS[level]}/{name}", kind, stream, stage, round)

    for stage in range(3):
        for i in range(blocks):
            yield from both(stage, f"encoder_{i}", "encoder", stage, i)
        if stage < 2:
            yield from both(stage + 1, "down", "down", stage)
    for stage in range(3):
        for i in range(blocks + (stage > 0)):
            yield from both(2 - stage, f"decoder_{i}", "decoder", stage, i)
        if stage < 2:
            yield from both(2 - stage, "up", "up", stage)


class Variables:
    """A checkpoint's variables. Each must be taken, so that none is missed or left over unnoticed."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._left = dict(arrays)

    def take(self, name: str) -> np.ndarray:
        if name not in self._left:
            raise UserError(f"the checkpoint lacks the variable {name}")
        return self._left.pop(name)

    def require_all_taken(self) -> None:
        if self._left:
            raise UserError(f"the checkpoint has a variable that PixelCNN++ lacks: {min(self._left)}")


def layer(path: str, direction: np.ndarray, gain: np.ndarray, bias: np.ndarray) -> Flat:
    """A dense layer's matrix becomes a 1x1 kernel."""
    direction = direction[None, None] if direction.ndim == 2 else direction
    return {f"{path}/direction": direction, f"{path}/gain": gain, f"{path}/bias": bias}

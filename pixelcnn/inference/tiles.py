"""Cuts images of any size into a few sizes of tile, so that memory is bounded and few programs are compiled."""

import itertools
from typing import NamedTuple

from pixelcnn.data.split import Split
from pixelcnn.model.network import Network

SMALLEST = 64
_MOST_BYTES = 2 * 2**30


class Span(NamedTuple):
    """Along one axis of the image: the pixels that a tile sees, and those of them that it scores."""

    seen: slice
    scored: slice

    @property
    def within(self) -> slice:
        """`scored`, counted from the tile's edge."""
        return slice(self.scored.start - self.seen.start, self.scored.stop - self.seen.start)


def side_for(network: Network, images: Split, wanted: int | None = None) -> int | None:
    """The largest tile's side. None means that the images can be scored as they are, in batches."""
    if images.is_ordinary and (not wanted or max(images.shape[:2]) <= wanted):
        return None
    # From the model alone, so that every machine gives the same score.
    fitting = (side for side in (512, 256, 128) if network.memory((side, side, 3)).scoring <= _MOST_BYTES)
    return wanted or next(fitting, SMALLEST)


def cut(network: Network, shape: tuple[int, ...], side: int) -> list[tuple[Span, Span]]:
    """Each pixel is scored by one tile, which also sees a margin above it and to both sides."""
    margin = min(network.traits.reach, 16 if side < 128 else side // 4)
    return list(itertools.product(_spans(shape[0], side, margin, 0), _spans(shape[1], side, margin, margin)))


def padded_length(length: int, side: int) -> int:
    return min(side, max(SMALLEST, 1 << (length - 1).bit_length()))


def _spans(length: int, side: int, before: int, after: int) -> list[Span]:
    step = (side - before - after) // 16 * 16  # so that every tile meets a network's strides as the whole image does
    starts = range(0, max(length - side, 0) + step, step)
    edges = [0, *(start + before for start in starts[1:]), length]
    return [
        Span(slice(start, min(start + side, length)), slice(*scored))
        for start, scored in zip(starts, itertools.pairwise(edges), strict=True)
    ]

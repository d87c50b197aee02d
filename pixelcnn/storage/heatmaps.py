"""Pictures of where an image's bits went, each beside the image itself."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from pixelcnn import files
from pixelcnn.data.split import Split
from pixelcnn.storage import pictures

_LEAST_SIDE = 256  # a smaller map is enlarged, so that the scale can be read
_MOST_SIDE = 2048
_MARK = "#00e5ff"  # which the palette lacks


def tee(
    folder: str, names: Sequence[str], images: Split, batches: Iterable[np.ndarray], n_bits: int
) -> Iterator[np.ndarray]:
    """Passes batches of maps on, and writes a picture of each map."""
    pairs = zip(names, images, strict=True)
    for batch in batches:
        for bits, (name, image) in zip(batch, pairs, strict=False):
            write(folder, name, draw(image, bits, n_bits))
        yield batch


def write(folder: str, name: str, picture: Image.Image) -> None:
    pictures.write_png(files.absolute(folder) / name, picture, compress_level=3)


def worst_pixel(bits: Float[np.ndarray, "rows columns"]) -> tuple[int, int]:
    """The first row and column do not count: with so little before them, they cost much in any image."""
    top, left = (int(length > 1) for length in bits.shape)
    row = top + int(bits[top:, left:].max(axis=1).argmax())
    return row, left + int(bits[row, left:].argmax())


def draw(image: np.ndarray, bits: Float[np.ndarray, "rows columns"], n_bits: int) -> Image.Image:
    """The image and its map, with a ring around the worst pixel, above a scale from 0 to the dearest pixel's cost."""
    block, zoom = math.ceil(max(bits.shape) / _MOST_SIDE), math.ceil(_LEAST_SIDE / max(bits.shape))
    reduced = bits
    for axis in (0, 1):  # a block shows its dearest pixel, which a mean would hide
        reduced = np.maximum.reduceat(reduced, np.arange(0, bits.shape[axis], block), axis)
    top = math.ceil(reduced.max(initial=n_bits, where=np.isfinite(reduced)))
    original = pictures.stretched(image[::block, ::block], n_bits)
    panels = [np.broadcast_to(original, (*reduced.shape, 3)), _shades(reduced / top)]

    height, width = (zoom * length for length in reduced.shape)
    gap, radius = 8, max(4 * zoom, max(height, width) // 30)
    legend = _legend(max(2 * width + gap, 2 * _LEAST_SIDE), top, f"bits/dim (mean {bits.mean(dtype=np.float64):.3f})")
    sheet = Image.new("RGB", (legend.width, height + legend.height), "white")
    row, column = ((place // block + 0.5) * zoom for place in worst_pixel(bits))
    for number, values in enumerate(panels):
        panel = Image.fromarray(values.repeat(zoom, axis=0).repeat(zoom, axis=1))
        ImageDraw.Draw(panel).circle((column, row), radius, outline=_MARK, width=max(2, radius // 14))
        sheet.paste(panel, (number * (width + gap), 0))
    sheet.paste(legend, (0, height))
    return sheet


def _shades(share: np.ndarray) -> np.ndarray:
    import matplotlib  # which is slow, and `worst_pixel` does not need it

    return matplotlib.colormaps["inferno"](np.nan_to_num(share, nan=1).clip(0, 1), bytes=True)[..., :3]


def _legend(width: int, top: int, title: str) -> Image.Image:
    unit = max(13, width // 60)  # the text's height
    legend = Image.new("RGB", (width, 5 * unit), "white")
    pen, font = ImageDraw.Draw(legend), ImageFont.load_default(unit)
    left, right = unit, width - unit
    for value in range(0, top + 1, math.ceil(top / 8)):
        x = left + round(value / top * (right - 1 - left))
        pen.line([(x, unit), (x, 1.8 * unit)], "black", max(1, unit // 13))
        pen.text((x, 1.9 * unit), f"{value:g}", "black", font, anchor="ma")
    pen.text((width / 2, 3.4 * unit), title, "black", font, anchor="ma")
    legend.paste(Image.fromarray(_shades(np.tile(np.linspace(0, 1, right - left), (unit, 1)))), (left, unit // 2))
    return legend

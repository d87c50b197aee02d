"""Images and per-pixel maps as files."""

import collections
import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pixelcnn import files
from pixelcnn.data.split import Images, Split


def stretched(images: Images, n_bits: int) -> Images:
    """Levels as a viewer should show them, from 0 to 255. Up to 8 bits, dropping the low ones gives them back."""
    return images if n_bits == 8 else np.round(np.linspace(0, 255, 2**n_bits)).astype(np.uint8)[images]


def grid(images: Images) -> np.ndarray:
    """The images in a near-square grid, two white pixels apart."""
    count, rows, columns, channels = images.shape
    across, gap = math.ceil(math.sqrt(count)), 2
    cells = np.pad(images, ((0, -count % across), (0, gap), (0, gap), (0, 0)), constant_values=255)
    sheet = cells.reshape(-1, across, rows + gap, columns + gap, channels).swapaxes(1, 2)
    return sheet.reshape(-1, across * (columns + gap), channels)[:-gap, :-gap]


def captioned(images: Images, captions: Sequence[str]) -> Image.Image:
    """Eight images in a row, enlarged or reduced to one size, each above its caption."""
    import matplotlib  # for its font, which has more alphabets than Pillow's own

    font = ImageFont.truetype(os.path.join(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 11)
    side, across = 128, min(8, len(images))
    width, height = side + 4, side + 20
    sheet = Image.new("RGB", (across * width, math.ceil(len(images) / across) * height), "white")
    for number, (image, caption) in enumerate(zip(images, captions, strict=True)):
        cell, scale = Image.new("RGB", (width - 2, height), "white"), side / max(image.shape[:2])
        size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
        cell.paste(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).resize(size, 0), (2, 2))
        ImageDraw.Draw(cell).text((2, side + 4), "".join(filter(str.isprintable, caption[:40])), "black", font)
        sheet.paste(cell, (number % across * width, number // across * height))
    return sheet


def write_png(path: files.PathLike, image: np.ndarray | Image.Image, **options: Any) -> None:
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    with files.replacing(path) as file:
        image.save(file, "PNG", **options)


def file_names(images: Split) -> list[str]:
    """A PNG for each image, named after its source file and in the same sub-folder. Arrays' images are numbered."""
    if images.names is None:
        return numbered(len(images))
    return names_after([images.name(position) for position in range(len(images))], ".png")


def names_after(source_names: Sequence[str], suffix: str) -> list[str]:
    # An archive's names could lead out of the folder.
    sources = [PurePosixPath(*(x for x in PurePosixPath(name).parts if x.strip("/."))) for name in source_names]
    names, taken = [], collections.Counter[str]()
    kinds = collections.Counter(str(source.with_suffix("")).casefold() for source in set(sources))
    for source in sources:
        stem = str(source.with_suffix(""))
        name = first = str(source) if kinds[stem.casefold()] > 1 else stem  # cat.jpg beside cat.png
        while taken[name.casefold()]:  # several completions of one image; and some file systems ignore case
            taken[first.casefold()] += 1
            name = f"{first}-{taken[first.casefold()]}"
        taken[name.casefold()] = 1
        names.append(_short_enough(name) + suffix)
    return names


def _short_enough(name: str) -> str:
    """A file's name takes 255 bytes at most. A hash of what is cut keeps two names apart."""
    folder, slash, own = name.rpartition("/")
    if len(whole := os.fsencode(own)) > 250:
        own = f"{whole[:240].decode(errors='ignore')}-{hashlib.sha256(whole).hexdigest()[:8]}"
    return folder + slash + own


def numbered(count: int) -> list[str]:
    return [f"{number:0{max(5, len(str(count - 1)))}d}.png" for number in range(count)]


def write(path: str, images: Images, n_bits: int = 8, names: Sequence[str] = ()) -> None:
    """As a grid, an array of levels or a folder, by the path's ending. A folder's files keep every bit."""
    if is_folder(path):
        for name, image in zip(names or numbered(len(images)), images, strict=True):
            write_png(files.absolute(path) / name, stretched(image, n_bits) if n_bits <= 8 else image)
    elif path.lower().endswith(".png"):
        write_png(path, grid(stretched(images, n_bits)))
    else:
        with files.replacing(path) as file:
            np.save(file, images)


def is_folder(path: str) -> bool:
    return path.endswith("/") or not files.absolute(path).suffix or files.absolute(path).is_dir()


def tee_to_npy(path: files.PathLike, batches: Iterable[np.ndarray], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Passes float32 batches on while writing them as one array, which is never whole in memory."""
    with files.replacing(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for batch in batches:
            file.write(batch.astype("<f4").tobytes())
            yield batch

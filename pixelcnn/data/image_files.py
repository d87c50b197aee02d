"""Encoded images: their headers are read at once, and their pixels when they are asked for."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pixelcnn import console
from pixelcnn.config import MAX_PIXELS
from pixelcnn.data.entries import Entry
from pixelcnn.data.source import some_of
from pixelcnn.data.split import Images, Split
from pixelcnn.errors import UserError

# Pillow knows more, but some of them (EPS) are programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)
_THREADED_PIXELS = 128 * 128  # with fewer, an image's time is Python's, which threads cannot share

# What sets an image upright, by its EXIF orientation. `ImageOps.exif_transpose` fails on a slip in any other tag.
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_SIDEWAYS = {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


def is_image(entry: Entry) -> bool:
    return entry.base.endswith(_SUFFIXES)


def read(
    fetch: Callable[[Sequence[int]], Iterable[Entry]], count: int, image_size: int | None
) -> tuple[Split, dict[str, int]]:
    """All the images, and how many of the files are "jpeg" and "16-bit". `fetch` gives the files at some indices."""
    sizes, names, channels = np.zeros((count, 2), np.int32), [], 1
    changed, kinds = collections.defaultdict(list), collections.Counter[str]()
    with console.progress("checking images", count) as advance, warnings.catch_warnings(action="ignore"):
        for index, entry in enumerate(fetch(range(count))):
            with _open(entry) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                for change in _changes(image):
                    changed[change].append(entry.name)
                kinds.update({"jpeg": image.format in ("JPEG", "MPO"), "16-bit": _is_deep(image)})
                sizes[index] = image.size if _orientation(image) in _SIDEWAYS else image.size[::-1]
                channels = max(channels, 1 if _is_grey(image) else 3)
            names.append(entry.name)
            advance(1)
    for change, files in changed.items():
        console.say(f"{change} in {len(files):,} file(s): {some_of(files, 3)}.")
    threaded = sizes.prod(axis=1).mean() >= _THREADED_PIXELS
    if image_size:
        console.say(f"Resizing and centre-cropping to {image_size}x{image_size}.")
        sizes[:] = image_size

    def decode(indices: np.ndarray) -> Images:
        one, entries = functools.partial(_decode, channels=channels, image_size=image_size), fetch(indices.tolist())
        threads = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        with warnings.catch_warnings(action="ignore"), threads:
            images = [*(threads.map if threaded else map)(one, entries)]
        for index, image in zip(indices, images, strict=True):
            if image.shape[:2] != tuple(sizes[index]):
                raise UserError(f"{names[index]} changed its size while the data was read: run the command again")
        return np.stack(images)

    rows, columns = sizes.min(axis=0).tolist()
    mixed = sizes if (sizes != sizes[0]).any() else None
    return Split(decode, (rows, columns, channels), np.arange(count), None, names, mixed, mapped=False), dict(+kinds)


def has_transparent_pixels(entry: Entry) -> bool:
    with _open(entry) as image:
        return image.has_transparency_data and bool(np.asarray(image.convert("RGBA"))[..., 3].min() < 255)


@contextlib.contextmanager
def _open(entry: Entry) -> Iterator[Image.Image]:
    with entry.reading("a readable image"), entry.open() as file:
        try:
            with Image.open(file, formats=FORMATS) as image:
                yield image
        except Image.UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
        except Image.DecompressionBombError:
            raise UserError(f"{entry} has more than {MAX_PIXELS // 10**6} megapixels, which is the limit") from None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _changes(image: Image.Image) -> list[str]:
    """What decoding will drop or replace, as far as the header shows."""
    changes = {
        "Reading only the first of several frames": image.format != "MPO" and getattr(image, "is_animated", False),
        "Keeping only the high byte of 16-bit values": _is_deep(image),
        "Putting white behind any transparent pixels": image.has_transparency_data,
        "Converting CMYK to RGB": image.mode == "CMYK",
    }
    return [change for change, applies in changes.items() if applies]


def _orientation(image: Image.Image) -> int:
    """Pillow sets a TIFF upright by itself."""
    return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":  # how GIF stores grey
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _decode(entry: Entry, channels: int, image_size: int | None) -> np.ndarray:
    with _open(entry) as file:
        turn = (_UPRIGHT | _SIDEWAYS).get(_orientation(file))
        image = _eight_bits(file if turn is None else file.transpose(turn), entry)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.atleast_3d(np.asarray(fitted(image, image_size) if image_size else image))


def fitted(image: Image.Image, side: int) -> Image.Image:
    """What `image_size` does: the short side scaled to it, and the middle of the long one."""
    return ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS)


def _eight_bits(image: Image.Image, entry: Entry) -> Image.Image:
    """Keeps 16-bit grey's high byte, as Pillow does for 16-bit colour. Its `convert` would clip."""
    if image.mode == "F" or (image.mode == "I" and entry.base.endswith((".tif", ".tiff"))):
        raise UserError(f"{entry} has float or 32-bit pixels, with no fixed range: save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    opaque = values != image.info.get("transparency", -1)
    return Image.fromarray(np.where(opaque, values >> 8, 255).astype(np.uint8))

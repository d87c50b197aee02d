"""Encoded images: their headers are read at once, and their pixels when they are asked for."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypedDict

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
_CHANGES = {
    "frames": "Reading only the first of several frames",
    "16-bit": "Keeping only the high byte of 16-bit values",
    "transparency": "Putting white behind any transparent pixels",
    "CMYK": "Converting CMYK to RGB",
}

# What sets an image upright, by its EXIF orientation. `ImageOps.exif_transpose` fails on a slip in any other tag.
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_SIDEWAYS = {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


def is_image(entry: Entry) -> bool:
    return entry.base.endswith(_SUFFIXES)


class Kinds(TypedDict):
    """Those fields of a `Source`."""

    file_kinds: dict[str, int]
    deep_files: Split | None


def read(
    fetch: Callable[[Sequence[int]], Iterable[Entry]],
    count: int,
    image_size: int | None,
    deep: bool | None = False,
    say: Callable[[str], None] = console.say,
) -> tuple[Split, Kinds]:
    """All the images. `fetch` gives the files at some indices, and the rest is as in a `Request`."""
    sizes, names, channels = np.zeros((count, 2), np.int32), [], 1
    having: dict[str, list[int]] = collections.defaultdict(list)
    with console.progress("checking images", count) as advance, warnings.catch_warnings(action="ignore"):
        for index, entry in enumerate(fetch(range(count))):
            with _open(entry) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                for trait in _traits(image):
                    having[trait].append(index)
                sizes[index] = image.size if _orientation(image) in _SIDEWAYS else image.size[::-1]
                channels = max(channels, 1 if _is_grey(image) else 3)
            names.append(entry.name)
            advance(1)
    obstacle = _obstacle_to_depth(having, names)
    if deep and obstacle:
        raise UserError(f"more than 8 bits cannot be read whole: {obstacle}")
    is_deep = deep is not False and bool(having["16-bit"]) and not obstacle
    for trait, change in _CHANGES.items():
        if (files := [names[i] for i in having[trait]]) and not (is_deep and trait == "16-bit"):
            say(f"{change} in {len(files):,} file(s): {some_of(files, 3)}.")
    threaded = sizes.prod(axis=1).mean() >= _THREADED_PIXELS
    if image_size:
        say(f"Resizing and centre-cropping to {image_size}x{image_size}.")
        sizes[:] = image_size

    def decode(indices: np.ndarray) -> Images:
        one = functools.partial(_decode, channels=channels, image_size=image_size, is_deep=is_deep)
        entries = fetch(indices.tolist())
        threads = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        with warnings.catch_warnings(action="ignore"), threads:
            images = [*(threads.map if threaded else map)(one, entries)]
        for index, image in zip(indices, images, strict=True):
            if image.shape[:2] != tuple(sizes[index]):
                raise UserError(f"{names[index]} changed its size while the data was read: run the command again")
        return np.stack(images)

    rows, columns = sizes.min(axis=0).tolist()
    mixed = sizes if (sizes != sizes[0]).any() else None
    dtype = np.uint16 if is_deep else np.uint8
    images = Split(decode, (rows, columns, channels), np.arange(count), None, names, mixed, mapped=False, dtype=dtype)
    counts = {kind: len(having[kind]) for kind in ("jpeg", "16-bit") if having[kind]}
    return images, Kinds(file_kinds=counts, deep_files=images[having["16-bit"]] if having["16-bit"] else None)


def exact_shape(entry: Entry) -> tuple[int, int, int]:
    """That of `exact_pixels`, from the header."""
    with warnings.catch_warnings(action="ignore"), _open(entry) as image:
        _require_exact(image, entry)
        rows, columns = image.size if _orientation(image) in _SIDEWAYS else image.size[::-1]
        return rows, columns, len(_exact_mode(image))


def exact_pixels(entry: Entry) -> np.ndarray:
    """Upright, with a last channel for any transparency. A picture that 8-bit grey or RGB cannot hold is refused."""
    with warnings.catch_warnings(action="ignore"), _open(entry) as file:
        _require_exact(file, entry)
        image = file if (turn := _turn(file)) is None else file.transpose(turn)
        return np.asarray(image if image.mode == (mode := _exact_mode(image)) else image.convert(mode))


def _exact_mode(image: Image.Image) -> str:
    return ("L" if _is_grey(image) else "RGB") + "A" * image.has_transparency_data


def _require_exact(image: Any, entry: Entry) -> None:
    """Before anything decodes it. Pillow would change or drop each of these without a word."""
    tags, is_shallow = getattr(image, "tag_v2", {}), image.format == "PNG" and image.tile[0][3] in ("1", "L;2", "L;4")
    faults = {
        "more than 8 bits": _is_deep(image) or image.mode == "F",
        "several frames": getattr(image, "is_animated", False),
        f"{image.mode} colours": image.mode not in ("1", "L", "LA", "P", "PA", "RGB", "RGBA"),
        "a channel that is not plain transparency": tags.get(ExifTags.Base.ExtraSamples, ()) not in ((), (2,)),
        "signed values": 2 in tags.get(ExifTags.Base.SampleFormat, ()),
        "a transparent grey of under 8 bits": is_shallow and image.has_transparency_data,
    }
    if fault := next((name for name, applies in faults.items() if applies), None):
        raise UserError(f"{entry} has {fault}, which would be lost: only one frame of 8-bit grey or RGB can be kept")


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


def _traits(image: Image.Image) -> list[str]:
    """As far as the header shows."""
    traits = {
        "jpeg": image.format in ("JPEG", "MPO"),
        "frames": image.format != "MPO" and getattr(image, "is_animated", False),
        "16-bit": (is_deep := _is_deep(image)),
        "16-bit colour": is_deep and not image.mode.startswith("I"),
        "transparency": image.has_transparency_data,
        "CMYK": image.mode == "CMYK",
    }
    return [trait for trait, applies in traits.items() if applies]


def _is_deep(image: Any) -> bool:
    """Pillow's mode shows it for grey alone."""
    if image.mode.startswith("I") or image.format not in ("PNG", "TIFF", "PPM"):
        return image.mode.startswith("I")
    if image.format == "TIFF":
        return image.mode != "F" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8
    codec, _, _, how = image.tile[0]
    return ";16" in str(how) or (codec.startswith("ppm") and isinstance(how[-1], int) and how[-1] > 255)


def _obstacle_to_depth(having: dict[str, list[int]], names: list[str]) -> str | None:
    """Why the 16-bit files cannot keep every bit, if there are any."""
    deep = set(having["16-bit"])
    causes = {
        "has 16 bits with colour or transparency, and only plain grey is read whole: save it so, or as .npy": [
            *having["16-bit colour"],
            *deep.intersection(having["transparency"]),
        ],
        "has several frames: save each as a file, or all as .npy": [*deep.intersection(having["frames"])],
    }
    if deep and len(deep) < len(names):
        other = next(name for index, name in enumerate(names) if index not in deep)
        causes[f"has 16 bits and {other} has 8: save them all with one depth"] = [*deep]
    return next((f"{names[min(files)]} {cause}" for cause, files in causes.items() if files), None)


def _orientation(image: Image.Image) -> int:
    """Pillow sets a TIFF upright by itself. It decodes a whole PNG to look for tags, which few of them have."""
    if image.format == "TIFF" or (image.format == "PNG" and not _may_have_tags(image)):
        return 1
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What sets it upright."""
    return (_UPRIGHT | _SIDEWAYS).get(_orientation(image))


def _may_have_tags(png: Any) -> bool:
    """Before it is decoded. They may come after the pixels."""
    png.fp.seek(0)
    content = png.fp.read()
    return any(name in content for name in (b"eXIf", b"exif\0", b"XML:com.adobe.xmp"))


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":  # how GIF stores grey
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _decode(entry: Entry, channels: int, image_size: int | None, is_deep: bool) -> np.ndarray:
    with _open(entry) as file:
        _require_fixed_range(file, entry)
        image = file if (turn := _turn(file)) is None else file.transpose(turn)
        if is_deep:
            return np.atleast_3d(_sixteen_bits(image, image_size))
        image = _eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.atleast_3d(np.asarray(fitted(image, image_size) if image_size else image))


def fitted(image: Image.Image, side: int) -> Image.Image:
    """What `image_size` does: the short side scaled to it, and the middle of the long one."""
    return ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS)


def _sixteen_bits(image: Image.Image, image_size: int | None) -> np.ndarray:
    values = np.asarray(image).astype(np.uint16)
    if not image_size:
        return values
    # Lanczos overshoots at edges, which would make 12-bit values look deeper.
    resized = np.asarray(fitted(Image.fromarray(values.astype(np.float32)), image_size))
    return resized.round().clip(values.min(), values.max()).astype(np.uint16)


def _require_fixed_range(image: Any, entry: Entry) -> None:
    if image.format == "TIFF" and image.mode == "I" and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (16,):
        raise UserError(
            f"{entry} has signed 16-bit pixels: shift them so that none is negative, and save them unsigned"
        )
    if image.mode == "F" or (image.mode == "I" and entry.base.endswith((".tif", ".tiff"))):
        raise UserError(f"{entry} has float or 32-bit pixels, with no fixed range: save it with 8 or 16 bits")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Keeps 16-bit grey's high byte, as Pillow does for 16-bit colour. Its `convert` would clip."""
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    opaque = values != image.info.get("transparency", -1)
    return Image.fromarray(np.where(opaque, values >> 8, 255).astype(np.uint8))

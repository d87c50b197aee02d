"""Image files and folders of them."""

import collections
import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pixelcnn import console
from pixelcnn.config import MAX_IMAGE_SIDE
from pixelcnn.data.split import Images, Source, Split
from pixelcnn.errors import UserError, brief

# Pillow knows more, but some of them (EPS) are programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}


def read(path: Path, image_size: int | None) -> Source:
    """Looks at each file's header now, and decodes it when it is asked for."""
    root, names = (path.parent, [path.name]) if path.is_file() else (path, _list(path))
    shape = _common_shape(root, names, image_size)

    def decode(indices: np.ndarray) -> Images:
        return np.stack([_decode(root / names[index], shape, image_size) for index in indices])

    parts = [name.split("/") for name in names]
    tops = {part[0] for part in parts if len(part) > 1}
    sections = ["train", "test"] if "train" in tops else []
    inside = [i for i, part in enumerate(parts) if not sections or (len(part) > 1 and part[0] in sections)]
    if len(inside) < len(names):
        console.say(f"Left out {len(names) - len(inside)} images that are in neither train/ nor test/.")
    folders = {i: parts[i][1 if sections else 0 : -1] for i in inside}
    classes = sorted({folder[0] for folder in folders.values()}) if all(folders.values()) else []
    number = {name: label for label, name in enumerate(classes)}

    def split(indices: list[int]) -> Split:
        labels = np.array([number[folders[i][0]] for i in indices], np.int32) if classes else None
        return Split(decode, shape, np.array(indices), labels, names)

    test = [i for i in inside if sections and parts[i][0] == "test"]
    return Source(split(sorted(set(inside) - set(test))), split(test) if test else None, tuple(classes))


def _list(root: Path) -> list[str]:
    """The images' paths from the root, sorted."""
    names, skipped, seen = [], 0, set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_raise):
        seen.add(os.path.realpath(folder))
        visible = [name for name in subfolders if not name.startswith(".") and name != "__MACOSX"]
        skipped += len(subfolders) - len(visible)
        subfolders[:] = sorted(name for name in visible if os.path.realpath(Path(folder, name)) not in seen)
        images = [name for name in files if name[0] != "." and Path(name).suffix.lower() in SUFFIXES]
        skipped += len(files) - len(images)
        names += [Path(folder, name).relative_to(root).as_posix() for name in images]
    if not names:
        raise UserError(f"{root} holds no images ({', '.join(_FORMATS)}) and is not CIFAR-10")
    if skipped:
        console.say(f"Skipped {skipped} hidden or non-image files in {root}.")
    return sorted(names)


def _raise(error: OSError) -> None:
    raise error


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            yield image
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({brief(error)}): remove or replace it") from error


def _common_shape(root: Path, names: list[str], image_size: int | None) -> tuple[int, int, int]:
    sizes: dict[tuple[int, int], list[str]] = collections.defaultdict(list)
    channels = 1
    with console.progress("checking images", len(names)) as advance:
        for name in names:
            with _open(root / name) as image:
                sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                rows, columns = image.size if sideways else image.size[::-1]
                channels = max(channels, 1 if _is_grey(image) else 3)
            if not image_size and max(rows, columns) > MAX_IMAGE_SIDE:
                raise UserError(
                    f"{root / name} is {columns}x{rows}, and the limit is {MAX_IMAGE_SIDE} a side: "
                    "pass --image_size=N to resize and crop"
                )
            sizes[rows, columns].append(name)
            advance(1)
    if image_size:
        console.say(f"Resizing and centre-cropping to {image_size}x{image_size}.")
        return image_size, image_size, channels
    usual, *others = sorted(sizes, key=lambda size: -len(sizes[size]))
    if others:
        raise UserError(
            f"{root / sizes[others[0]][0]} is {others[0][1]}x{others[0][0]}, but {sizes[usual][0]} is "
            f"{usual[1]}x{usual[0]}: pass --image_size=N to resize and crop them all"
        )
    return *usual, channels


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":  # how GIF stores grey
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _decode(path: Path, shape: tuple[int, int, int], image_size: int | None) -> np.ndarray:
    with _open(path) as file:
        image = _eight_bits(ImageOps.exif_transpose(file), path)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if shape[2] == 1 else "RGB")
        if image_size:
            image = ImageOps.fit(image, (image_size, image_size), Image.Resampling.LANCZOS)
        return np.asarray(image).reshape(shape)


def _eight_bits(image: Image.Image, path: Path) -> Image.Image:
    """Keeps 16-bit grey's high byte, as Pillow does for 16-bit colour. Its `convert` would clip."""
    if image.mode == "F" or (image.mode == "I" and path.suffix.lower() in (".tif", ".tiff")):
        raise UserError(f"{path} has float or 32-bit pixels, with no fixed range: save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    opaque = values != image.info.get("transparency", -1)
    return Image.fromarray(np.where(opaque, values >> 8, 255).astype(np.uint8))

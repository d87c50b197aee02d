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
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")

# What sets an image upright, by its EXIF orientation. `ImageOps.exif_transpose` fails on a slip in any other tag.
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_SIDEWAYS = {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


def read(path: Path, image_size: int | None) -> Source:
    """Looks at each file's header now, and decodes it when it is asked for."""
    root, names = (path.parent, [path.name]) if path.is_file() else (path, _list(path))
    shape = _common_shape(root, names, image_size)

    def decode(indices: np.ndarray) -> Images:
        return np.stack([_decode(root / names[index], shape, image_size) for index in indices])

    parts = [name.split("/") for name in names]
    train_top, test_top = _sections({part[0] for part in parts if len(part) > 1})
    train, test = ([i for i, part in enumerate(parts) if part[0] == top] for top in (train_top, test_top))
    train = train or list(range(len(names)))
    if left_out := len(names) - len(train) - len(test):
        console.say(f"Left out {left_out} images that are not in {' or '.join(filter(None, (train_top, test_top)))}.")
    folders = {i: parts[i][1 if train_top else 0 : -1] for i in train + test}
    classes = sorted({folder[0] for folder in folders.values()}) if all(folders.values()) else []
    if all(map(str.isdecimal, classes)):
        classes.sort(key=int)
    number = {name: label for label, name in enumerate(classes)}

    def split(indices: list[int]) -> Split:
        labels = np.array([number[folders[i][0]] for i in indices], np.int32) if classes else None
        return Split(decode, shape, np.array(indices), labels, names)

    return Source(split(train), split(test) if test else None, tuple(classes))


def _sections(folders: set[str]) -> tuple[str | None, str | None]:
    """The folders of training and of test images. There is none of the second without the first."""
    lower = {name.lower(): name for name in sorted(folders)}
    train, test = (next((lower[name] for name in names if name in lower), None) for names in (_TRAIN, _TEST))
    return train, train and test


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
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
            Image.open(file, formats=_FORMATS) as image,
        ):
            yield image
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({brief(error)}): remove or replace it") from error


def _common_shape(root: Path, names: list[str], image_size: int | None) -> tuple[int, int, int]:
    sizes: dict[tuple[int, int], list[str]] = collections.defaultdict(list)
    channels, films = 1, 0
    with console.progress("checking images", len(names)) as advance:
        for name in names:
            with _open(root / name) as image:
                sideways = _orientation(image) in _SIDEWAYS
                rows, columns = image.size if sideways else image.size[::-1]
                films += image.format != "MPO" and getattr(image, "is_animated", False)
                channels = max(channels, 1 if _is_grey(image) else 3)
            if not image_size and max(rows, columns) > MAX_IMAGE_SIDE:
                raise UserError(
                    f"{root / name} is {columns}x{rows}, and the limit is {MAX_IMAGE_SIDE} a side: "
                    "pass --image_size=N to resize and crop"
                )
            sizes[rows, columns].append(name)
            advance(1)
    if films:
        console.say(f"Reading only the first frame of {films} files that have several.")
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


def _orientation(image: Image.Image) -> int:
    """Pillow sets a TIFF upright by itself."""
    return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":  # how GIF stores grey
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _decode(path: Path, shape: tuple[int, int, int], image_size: int | None) -> np.ndarray:
    with _open(path) as file:
        turn = (_UPRIGHT | _SIDEWAYS).get(_orientation(file))
        image = _eight_bits(file if turn is None else file.transpose(turn), path)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if shape[2] == 1 else "RGB")
        if image_size:
            image = ImageOps.fit(image, (image_size, image_size), Image.Resampling.LANCZOS)
        return np.atleast_3d(np.asarray(image))


def _eight_bits(image: Image.Image, path: Path) -> Image.Image:
    """Keeps 16-bit grey's high byte, as Pillow does for 16-bit colour. Its `convert` would clip."""
    if image.mode == "F" or (image.mode == "I" and path.suffix.lower() in (".tif", ".tiff")):
        raise UserError(f"{path} has float or 32-bit pixels, with no fixed range: save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    opaque = values != image.info.get("transparency", -1)
    return Image.fromarray(np.where(opaque, values >> 8, 255).astype(np.uint8))

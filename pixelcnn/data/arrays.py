"""NumPy files."""

import dataclasses
import zipfile
import zlib
from pathlib import Path

import numpy as np

from pixelcnn import console
from pixelcnn.data.split import Images, Source, Split, as_labels, as_pixels, image_shape
from pixelcnn.errors import UserError, brief

_UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def read_npy(path: Path) -> Source:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")
    except _UNREADABLE as error:
        raise UserError(f"{path} is not a whole .npy file of numbers: {brief(error)}") from error
    shape = image_shape(mapped, path)

    def read(indices: np.ndarray) -> Images:
        # A new mapping for each read, so that the pages already seen do not pile up in this process.
        return as_pixels(np.asarray(np.lib.format.open_memmap(path, mode="r")[indices]), shape, path)

    return Source(Split(read, shape, np.arange(len(mapped))))


def read_npz(path: Path) -> Source:
    wanted = ("image", "label", "x_train", "y_train", "x_test", "y_test")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            found, arrays = list(archive), {name: archive[name] for name in wanted if name in archive}
    except _UNREADABLE as error:
        raise UserError(f"{path} is not a whole .npz file of numbers: {brief(error)}") from error
    pairs = [("image", "label")] if "image" in arrays else [("x_train", "y_train"), ("x_test", "y_test")]
    splits = [_split(arrays, x, y, path) for x, y in pairs if x in arrays]
    if not splits:
        raise UserError(f"{path} needs an array named image or x_train; it has {', '.join(found) or 'none'}")
    return Source.numbered(*splits)


def _split(arrays: dict[str, np.ndarray], images: str, labels: str, path: Path) -> Split:
    split = Split.of(arrays[images], source=f"{images} in {path}")
    if labels not in arrays:
        return split
    try:
        return dataclasses.replace(split, labels=as_labels(arrays[labels], len(split), f"{labels} in {path}"))
    except UserError as error:  # only a class-conditional model needs them, and it will say so
        console.warn(f"{error}; going on without labels")
        return split

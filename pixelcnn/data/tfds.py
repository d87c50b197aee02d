"""Data sets from tensorflow-datasets, decoded once into one file under `data_dir`, on disk or in a bucket."""

import dataclasses
import os
import tempfile
from typing import Any

import numpy as np
from etils import epath

from pixelcnn import console, files
from pixelcnn.data.entries import Entry
from pixelcnn.data.readers import numpy_files, pixels, tfds
from pixelcnn.data.readers.stored import Array, Arrays
from pixelcnn.data.source import SPLITS, Source, some_of
from pixelcnn.data.split import Split, as_labels
from pixelcnn.errors import UserError, is_storage_fault


def read(name: str, data_dir: str | None, image_size: int | None = None) -> Source:
    """Prepares and decodes the data set if need be: that takes a minute for CIFAR-10."""
    builder = tfds.builder_of(name, data_dir)
    if len(builder.builder_configs) > 1 and "/" not in name:
        console.warn(
            f"{name} means {name}/{builder.builder_config.name}; it also has {some_of([*builder.builder_configs][1:])}"
        )
    rows, columns, _ = builder.info.features["image"].shape
    size = None if rows and rows == columns else image_size
    if size:
        console.say(f"Resizing and centre-cropping to {size}x{size}.")
    kept = files.absolute(builder.data_dir_root) / "pixelcnn-v1" / builder.info.full_name
    kept /= f"reader-2{f'-{size}' * bool(size)}.npz"  # the name under which buckets already hold it
    if kept.exists():
        try:
            return _source(_load(kept), name)
        except (UserError, KeyError) as error:
            console.warn(f"{kept} is damaged ({error}), and is made again")
    with tempfile.TemporaryDirectory(prefix="pixelcnn-tfds-") as scratch:
        if files.is_remote(builder.data_dir) and not builder.is_prepared():  # tfds cannot prepare data in a bucket
            builder = tfds.builder_of(name, scratch)
        found = tfds.arrays_of(name, builder, size)
    _store(kept, found)
    return _source({key: dataclasses.replace(Array.of(x), mapped=True) for key, x in found.items()}, name)


def is_kept_in_bucket(name: str, data_dir: str | None) -> bool:
    return name != "photos" and files.is_remote(data_dir or os.environ.get("TFDS_DATA_DIR", ""))


def _load(path: epath.Path) -> Arrays:
    return numpy_files.npz(Entry(path.parent, path.name, lambda _: path.open("rb"), lambda _: path.stat().length))


def _source(found: Arrays, name: str) -> Source:
    def split(title: str) -> Split:
        images, labels = pixels.as_images(found[f"x_{title}"], name, "nhwc"), found.get(f"y_{title}")
        return dataclasses.replace(images, labels=as_labels(labels.whole(), len(images), name) if labels else None)

    splits = {title: split(title) for title in SPLITS if f"x_{title}" in found}
    classes = found["classes"].whole().tolist() if found["classes"].shape[0] else None
    return Source.of(splits, classes, layout="a tfds data set")


def _store(path: files.PathLike, found: dict[str, Any]) -> None:
    try:
        with files.replacing(path) as file:
            np.savez(file, **found)
    except Exception as error:  # a shared data directory is often read-only
        if not isinstance(error, UserError) and not is_storage_fault(error):
            raise
        console.warn(f"{error}; the images will be decoded again next time")

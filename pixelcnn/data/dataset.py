"""Opens whatever `dataset` names, and divides it into splits."""

import dataclasses
import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from pixelcnn import console, files
from pixelcnn.config import Settings
from pixelcnn.data import arrays, cifar, folders, photos, tfds
from pixelcnn.data.split import Source, Split
from pixelcnn.errors import UserError

TEST_SHARE = 10  # data with no test split gives up one image in this many


def is_path(dataset: str) -> bool:
    """Whether this names a file or folder. `./photos` does, and `photos` does not."""
    if dataset in ("cifar10", "photos"):
        return False
    return os.path.exists(dataset) or not re.fullmatch(r"\w+(/\w+)?(:[\d.*]+)?", dataset)


def open_source(dataset: str, data_dir: str | None = None, image_size: int | None = None) -> Source:
    """`image_size` applies to image files alone."""
    if not is_path(dataset):
        if os.path.exists(dataset):
            console.warn(f"{dataset} is the built-in data set; for your folder of that name, write ./{dataset}")
        return photos.read() if dataset == "photos" else tfds.read(dataset, data_dir)
    if files.is_remote(dataset):
        raise UserError(f"dataset {dataset} must be a local path; for tfds data in a bucket, use --data_dir")
    path = Path(dataset).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise UserError(f"dataset {dataset} does not exist")
    if path.is_dir():
        batches = cifar.find(path)
        return cifar.read_folder(batches) if batches else folders.read(path, image_size)
    if suffix in (".gz", ".tgz", ".tar"):
        with path.open("rb") as file:
            return cifar.read_archive(file, path)
    if suffix in (".npy", ".npz"):
        return arrays.read_npy(path) if suffix == ".npy" else arrays.read_npz(path)
    if suffix in folders.SUFFIXES:
        return folders.read(path, image_size)
    raise UserError(f"dataset {dataset} is not a folder, an image, a .npy, a .npz or CIFAR-10's .tar.gz")


def require_size(images: Split, image_size: int | None, dataset: str) -> None:
    if image_size and images.shape[:2] != (image_size, image_size):
        raise UserError(f"image_size resizes image files only, and {dataset} holds arrays")


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of a run."""

    train: Split
    validation: Split | None
    test: Split
    classes: tuple[str, ...]

    @classmethod
    def open(cls, settings: Settings, channels: int | None = None) -> "Dataset":
        """The splits depend on neither the seed nor the machine. `channels` is a given model's."""
        source = open_source(settings.dataset, settings.data_dir, settings.image_size)
        train, test, validation = source.train, source.test, None
        require_size(train, settings.image_size, settings.dataset)
        if test is None:
            if len(train) < 2:
                raise UserError(f"{settings.dataset} has one image: training needs another to test on")
            train, test = _hold_out(train, max(1, len(train) // TEST_SHARE))
        if train.shape != test.shape:
            raise UserError(f"{settings.dataset} has {train.shape} training images but {test.shape} test images")
        if settings.class_conditional and (train.labels is None or test.labels is None):
            raise UserError(f"class_conditional needs a label for every image, and {settings.dataset} lacks them")
        if settings.validation_examples >= len(train):
            raise UserError(
                f"validation_examples={settings.validation_examples} leaves none of {len(train)} training images"
            )
        train, test = (split.with_channels(channels or split.shape[2]) for split in (train, test))
        if settings.validation_examples:
            train, validation = _hold_out(train, settings.validation_examples)
        return cls(train, validation, test, source.classes)

    def in_memory(self) -> "Dataset":
        validation = self.validation and self.validation.in_memory()
        return Dataset(self.train.in_memory(), validation, self.test.in_memory(), self.classes)

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """What a run records about its data."""
        digest = hashlib.sha256()
        for split in filter(None, (self.train, self.validation, self.test)):
            digest.update(split.hash.encode())
            if split.labels is not None:
                digest.update(split.labels.astype("<i4").tobytes())
        return {
            "hash": digest.hexdigest(),
            "test_hash": self.test.hash,
            "train_examples": len(self.train),
            "test_examples": len(self.test),
            "image_shape": list(self.train.shape),
            "classes": list(self.classes),
        }


def _hold_out(split: Split, count: int) -> tuple[Split, Split]:
    """The rest, and `count` images from all over the split, since folders are sorted by class."""
    order = np.random.RandomState(0).permutation(len(split))
    return split[np.sort(order[count:])], split[np.sort(order[:count])]

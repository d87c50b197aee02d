"""The splits of a run, and what it records about them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import psutil

from pixelcnn import console
from pixelcnn.config import Settings
from pixelcnn.data import outright
from pixelcnn.data.opening import READER_VERSION, files_of, is_path, open_source
from pixelcnn.data.source import Source
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError

__all__ = ["Dataset", "files_of", "is_path", "open_source"]

TEST_SHARE = 10  # data with no test split gives up one image in this many


def require_size(images: Split, image_size: int | None, dataset: str) -> None:
    if image_size and images.shape[:2] != (image_size, image_size):
        raise UserError(f"image_size resizes image files only, and {dataset} holds arrays")


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of a run.

    Attributes:
        image_shape: what the model draws: the images' own shape, or the crop's if they have none that could be drawn.
        prepared: names these splits of prepared data, which never changes.
        known: facts that were worked out earlier. Those with the same `prepared` spare a pass over the images.
    """

    train: Split
    validation: Split | None
    test: Split
    classes: tuple[str, ...]
    image_shape: tuple[int, int, int]
    reader_version: int = READER_VERSION
    prepared: str | None = None
    known: tuple[Mapping[str, Any], ...] = ()

    @classmethod
    def open(
        cls,
        settings: Settings,
        channels: int | None = None,
        recorded: Mapping[str, Any] | None = None,
        dropped_bits: int | None = None,
    ) -> "Dataset":
        """The splits depend on neither the seed nor the machine.

        Args:
            settings: the run's.
            channels: a given model's.
            recorded: the facts of a run that has begun. The data is read in the way that it was then.
            dropped_bits: the low bits that the values lose, if that is settled.
        """
        version = recorded.get("reader_version", 1) if recorded else READER_VERSION
        data = cls.of(outright.open_splits(settings, version, dropped_bits), settings, channels)
        return dataclasses.replace(data, reader_version=version, known=(*data.known, recorded or {}))

    @classmethod
    def of(cls, source: Source, settings: Settings, channels: int | None = None) -> "Dataset":
        name, train, validation, test = settings.dataset, source.train, source.validation, source.test
        channels = channels or train.shape[2]
        require_size(train, settings.image_size, name)
        side = _require_crops_fit(train, settings.crop_size, name)
        if settings.class_conditional and test and test.labels is None and train.labels is not None:
            if settings.test_dataset or not validation or validation.labels is None:
                raise UserError(
                    f"class_conditional needs a label for every image, and the test images of "
                    f"{settings.test_dataset or name} have none, or -1: name labelled ones with --test_dataset"
                )
            console.say(f"The test split of {name} has no labels, so its validation split serves as one.")
            validation, test = None, validation
        if test is None:
            if len(train) < 2:
                raise UserError(f"{name} has one image: training needs another to test on")
            train, test = hold_out_test(train)
            console.say(f"{name} has no test split, so {len(test):,} of its images are held out as one.")
        if settings.validation_examples >= len(train):
            raise UserError(
                f"validation_examples={settings.validation_examples} leaves none of {len(train)} training images"
            )
        if settings.validation_examples:
            if validation:
                console.say(f"Left out of {name}: its validation split, since validation_examples is set.")
            train, validation = _hold_out(train, settings.validation_examples)
        if validation and validation.labels is None and settings.class_conditional:
            console.say(f"Left out of {name}: its validation split, which has no labels.")
            validation = None
        for title, split in (("test", test), ("validation", validation)):
            if split and (split.shape[2] != train.shape[2] if side else split.shape != train.shape):
                other = getattr(settings, f"{title}_dataset") or "it"
                raise UserError(
                    f"{name} has {train.shape} training images, but {other} has {split.shape} {title} images"
                )
            if split and settings.class_conditional and (train.labels is None or split.labels is None):
                raise UserError(f"class_conditional needs a label for every image, and {name} lacks them")
        shape = (*(train.shape[:2] if train.is_ordinary else (side, side)), channels)
        data = cls(train, validation, test, source.classes, shape)  # type: ignore[arg-type]
        if source.facts and (source.test is None or test is source.test):
            prepared = prepared_name(source.facts["hash"], len(train), len(validation or ()), channels)
            data = dataclasses.replace(data, prepared=prepared, known=(source.facts,))
        return data._map(lambda split: split.with_channels(channels))

    @classmethod
    def as_recorded(cls, settings: Settings, facts: Mapping[str, Any]) -> "Dataset":
        return cls.open(settings, facts["image_shape"][2], facts, facts.get("dropped_bits"))

    def in_memory(self) -> "Dataset":
        unmapped = [split for split in (self.train, self.validation, self.test) if split and not split.mapped]
        needed = sum(split.nbytes for split in unmapped)
        if needed > (memory := psutil.virtual_memory().total) * 0.8:
            raise UserError(
                f"the images take {needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f}: "
                "run `pixelcnn prepare DATASET DIR`, and train on DIR"
            )
        return self._map(Split.in_memory)

    def _map(self, change: Callable[[Split], Split]) -> "Dataset":
        validation = self.validation and change(self.validation)
        return dataclasses.replace(self, train=change(self.train), validation=validation, test=change(self.test))

    @functools.cached_property
    def hash(self) -> str:
        """Of the pixels and labels of every split."""
        if self._known_facts:
            return self._known_facts["hash"]
        digest = hashlib.sha256()
        for split in filter(None, (self.train, self.validation, self.test)):
            digest.update(split.hash.encode())
            if split.labels is not None:
                digest.update(split.labels.astype("<i4").tobytes())
        return digest.hexdigest()

    @property
    def _known_facts(self) -> Mapping[str, Any]:
        return next((facts for facts in self.known if self.prepared and facts.get("prepared") == self.prepared), {})

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """What a run records about its data."""
        measured = self._known_facts or {
            "hash": self.hash,
            "test_hash": self.test.hash,
            "test_in_train": self.test.count_among(self.train),
            "validation_in_train": self.validation.count_among(self.train) if self.validation else 0,
        }
        return {
            **measured,
            "train_examples": len(self.train),
            "validation_examples": len(self.validation or ()),
            "test_examples": len(self.test),
            "image_shape": list(self.image_shape),
            "classes": list(self.classes),
            "reader_version": self.reader_version,
            "dropped_bits": self.train.dropped_bits,
            "prepared": self.prepared,
        }


def prepared_name(data_hash: str, train_examples: int, validation_examples: int, channels: int) -> str:
    """All that decides the splits of prepared data."""
    return f"{data_hash}:{train_examples}:{validation_examples}:{channels}"


def warn_of_overlap(facts: Mapping[str, Any]) -> None:
    for split in ("test", "validation"):
        if count := facts.get(f"{split}_in_train"):
            console.warn(f"{count:,} {split} images are also training images, so the {split} score is too good")


def _require_crops_fit(images: Split, crop_size: int | None, name: str) -> int | None:
    if not crop_size:
        images.require_ordinary(name, outright.RESIZE_OR_CROP)
    elif (sides := images.each_size().min(axis=1)).min() < crop_size:
        (rows, columns), smallest = images.each_size()[sides.argmin()], images.name(int(sides.argmin()))
        raise UserError(f"crop_size={crop_size} does not fit in image {smallest} of {name}, which is {columns}x{rows}")
    return crop_size


def hold_out_test(images: Split) -> tuple[Split, Split]:
    """The training and test images of data that has no test split."""
    return _hold_out(images, max(1, len(images) // TEST_SHARE))


def _hold_out(split: Split, count: int) -> tuple[Split, Split]:
    """The rest, and `count` images from all over the split, since folders are sorted by class."""
    order = np.random.RandomState(0).permutation(len(split))
    return split[np.sort(order[count:])], split[np.sort(order[:count])]

"""Which images a saved model is given: those of its own run, or the user's."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pixelcnn import console, files
from pixelcnn.config import AS_TRAINED, MAX_SAMPLE_BYTES
from pixelcnn.data import classes, depth
from pixelcnn.data.dataset import Dataset, hold_out_test, open_source, require_size, warn_of_overlap
from pixelcnn.data.source import Source, some_of
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError
from pixelcnn.storage.records import Description

_USUAL = "usual"  # in place of a split's name


def own_images(model: Description, split: str, data_dir: str | None = None) -> Split:
    """A split exactly as the model's run had it, or with a warning that it has changed."""
    settings, facts = model.settings.replace(data_dir=data_dir or model.settings.data_dir), model.record["data"]
    try:
        data = Dataset.as_recorded(settings, facts)
    except UserError as error:
        raise UserError(f"{error} (this is the model's own data; --dataset names other data)") from error
    images = _of_trained_classes(data.test, data.train) if split == _USUAL else getattr(data, split)
    if images is None:
        raise UserError("this model was trained with no validation split")
    # Hashing the training images too is needed only where they, or the labels, bear on the score.
    key, found = (
        ("test_hash", data.test.hash) if split in ("test", _USUAL) and not model.classes else ("hash", data.hash)
    )
    changed = facts.get(key, found) != found
    if changed:
        names = " or ".join(settings.datasets().values())
        console.warn(f"{names} has changed since the model was trained, so this is not the run's score")
    # Release 1.0 did not count the overlap. Counting it now is quick for arrays, but would decode a whole folder.
    warn_of_overlap(data.facts if (changed or "test_in_train" not in facts) and images.names is None else facts)
    return _labelled(model, images, data.classes)


def other_images(
    model: Description, dataset: str, split: str, data_dir: str | None, image_size: Any = AS_TRAINED, vet: Any = None
) -> Split:
    """A split of any data set, or all of one that has no splits."""
    size = model.settings.image_size if image_size == AS_TRAINED else image_size
    n_bits, data_dir = model.settings.n_bits, data_dir or model.settings.data_dir
    dropped = depth.recorded_bits(n_bits, model.record["data"])
    source = open_source(dataset, data_dir, size, n_bits=n_bits, dropped_bits=dropped, vet=vet)
    images = _usual(model, source) if split == _USUAL else getattr(source, split)
    if images is None and split == "validation":
        raise UserError(f"{dataset} has no validation split apart from its test split")
    if images is None:
        images = source.train
        console.say(f"{dataset} has no separate test split, so all {len(images):,} of its images are used.")
    if image_size != AS_TRAINED:
        require_size(images, size, dataset)
    return _labelled(model, images, source.classes).with_channels(model.image_shape[2])


def unseen_images(model: Description, dataset: str, data_dir: str | None, usual: bool = False) -> Split:
    """The test split of any data set. The model's own data may have none, and is known under any name by its pixels.

    With `usual`, there is no image of a class that the training split lacks: such classes hold the faulty parts.
    """
    split = _USUAL if usual else "test"
    notice, facts = f"The model was trained on {dataset}, so only the run's test images are used.", model.record["data"]
    if model.settings.dataset == str(files.absolute(dataset)):
        console.say(notice)
        return own_images(model, split, data_dir)
    images = other_images(model, dataset, split, data_dir)
    total = facts.get("train_examples", 0) + model.settings.validation_examples + facts.get("test_examples", 0)
    if len(images) == total:
        _, held_out = hold_out_test(images)
        if held_out.hash == facts.get("test_hash"):
            console.say(notice)
            return held_out
    return images


def _usual(model: Description, source: Source) -> Split | None:
    if not source.test:
        return None
    # Test pictures in folders of their kinds get no labels, if the training pictures have no such folders.
    is_sorted = source.test.labels is None and _folders(source.test) > _folders(source.train)
    if not (is_sorted or _new_classes(source.test, source.train).any()):
        return source.test
    if source.test.hash == model.record["data"].get("test_hash"):  # the model has seen the training split
        return _of_trained_classes(source.test, source.train)
    console.say("The test split has classes that the training split lacks, so the training split is taken as usual.")
    return source.train


def _folders(images: Split) -> int:
    return 1 if images.names is None else len({images.name(i).rpartition("/")[0] for i in range(len(images))})


def _of_trained_classes(test: Split, train: Split) -> Split:
    if (is_new := _new_classes(test, train)).any():
        console.say(f"Left out, being of classes that the training split lacks: {is_new.sum():,} test images.")
    return test[np.flatnonzero(~is_new)]


def _new_classes(test: Split, train: Split) -> np.ndarray:
    unlabelled = test.labels is None or train.labels is None
    return np.zeros(len(test), bool) if unlabelled else ~np.isin(test.labels, train.labels)  # type: ignore[arg-type]


def label_named(model: Description, name: str) -> int:
    if not model.classes:
        raise UserError("this model is not class-conditional, so it takes no --label")
    return _positions(model, [name])[0]


def _labelled(model: Description, images: Split, names: tuple[str, ...]) -> Split:
    """The images with the model's numbers for their classes, or with no labels if it takes none."""
    if not model.classes or images.labels is None:
        return dataclasses.replace(images, labels=None)
    used = np.unique(images.labels)
    numbers = np.array(_positions(model, names, used.tolist()), np.int32)
    return dataclasses.replace(images, labels=numbers[np.searchsorted(used, images.labels)])


def _positions(model: Description, names: Sequence[str], used: Sequence[int] = (0,)) -> list[int]:
    """The model's number for each of the names that is used. A class with no images need not be the model's."""
    found = classes.match(names, model.classes)
    if unknown := [names[i] for i in used if found[i] is None]:
        raise UserError(f"the model has no class {unknown[0]!r}; its classes are {some_of(model.classes, 12)}")
    return [position for i in used if (position := found[i]) is not None]


def require_labels(model: Description, images: Split) -> None:
    if model.classes and images.labels is None:
        raise UserError("this model is class-conditional, so each image needs a label")


def require_sample_count(count: int, shape: tuple[int, ...], what: str = "count") -> None:
    if count > (most := MAX_SAMPLE_BYTES // max(math.prod(shape), 64)):  # an image's bookkeeping takes room too
        raise UserError(f"{what} must be at most {most:,} for images of this size, not {count:,}")

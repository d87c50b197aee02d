"""Which images a saved model is given: those of its own run, or the user's."""

import dataclasses

import numpy as np

from pixelcnn import console
from pixelcnn.data.dataset import Dataset, open_source
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError
from pixelcnn.storage.saved_model import SavedModel


def own_images(model: SavedModel, split: str, data_dir: str | None = None) -> Split:
    """A split exactly as the model's run had it."""
    settings = model.settings.replace(data_dir=data_dir or model.settings.data_dir)
    try:
        data = Dataset.open(settings, model.image_shape[2])
    except UserError as error:
        raise UserError(f"{error} (this is the model's own data; --dataset names other data)") from error
    images = getattr(data, split)
    if images is None:
        raise UserError("this model was trained with no validation split")
    if split == "test" and model.record["data"].get("test_hash", images.hash) != images.hash:
        console.warn(f"the test images of {settings.dataset} have changed since the model was trained")
    return _labelled(model, images, data.classes)


def other_images(model: SavedModel, dataset: str, split: str, data_dir: str | None, image_size: int | None) -> Split:
    """A split of any data set, or all of one that has no test split."""
    if split == "validation":
        raise UserError("only a model's own data has a validation split: leave out --dataset")
    source = open_source(dataset, data_dir or model.settings.data_dir, image_size)
    images = source.test if split == "test" and source.test else source.train
    return _labelled(model, images, source.classes).with_channels(model.image_shape[2])


def _labelled(model: SavedModel, images: Split, names: tuple[str, ...]) -> Split:
    """The images with the model's numbers for their classes, or with no labels if it takes none."""
    if not model.classes or images.labels is None:
        return dataclasses.replace(images, labels=None)
    if set(names) <= set(model.classes):  # a folder may hold only some of the classes
        numbers = {name: label for label, name in enumerate(model.classes)}
        return dataclasses.replace(images, labels=np.array([numbers[name] for name in names])[images.labels])
    if not any(all(map(str.isdecimal, classes)) for classes in (names, model.classes)):
        raise UserError(f"the model has no class {min(set(names) - set(model.classes))!r}")
    return images  # one side has only numbers, so they are taken as they are


def require_labels(model: SavedModel, images: Split) -> None:
    if model.classes and (images.labels is None or images.labels.max() >= len(model.classes)):
        raise UserError(f"this model is class-conditional, so each image needs a label below {len(model.classes)}")

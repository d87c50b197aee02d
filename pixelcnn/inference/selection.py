"""Which images a saved model is given: those of its own run, or the user's."""

import dataclasses
from typing import Any

import numpy as np

from pixelcnn import console
from pixelcnn.config import AS_TRAINED
from pixelcnn.data.dataset import Dataset, open_source, require_size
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


def other_images(
    model: SavedModel, dataset: str, split: str, data_dir: str | None, image_size: Any = AS_TRAINED
) -> Split:
    """A split of any data set, or all of one that has no test split."""
    if split == "validation":
        raise UserError("only a model's own data has a validation split: leave out --dataset")
    size = model.settings.image_size if image_size == AS_TRAINED else image_size
    source = open_source(dataset, data_dir or model.settings.data_dir, size)
    images = source.test if split == "test" and source.test else source.train
    if image_size != AS_TRAINED:
        require_size(images, size, dataset)
    return _labelled(model, images, source.classes).with_channels(model.image_shape[2])


def _labelled(model: SavedModel, images: Split, names: tuple[str, ...]) -> Split:
    """The images with the model's numbers for their classes, or with no labels if it takes none."""
    if not model.classes or images.labels is None:
        return dataclasses.replace(images, labels=None)
    if set(names) <= set(model.classes):  # a folder may hold only some of the classes
        place = {name: label for label, name in enumerate(model.classes)}
        numbers = [place[name] for name in names]
    elif all(map(str.isdecimal, names)):
        numbers = [int(name) for name in names]
    elif all(map(str.isdecimal, model.classes)) and len(names) == len(model.classes):
        numbers = list(range(len(names)))  # an imported model knows no names, so all must be there, in order
    else:
        unknown = min(set(names) - set(model.classes))
        raise UserError(f"the model has no class {unknown!r}: name the folders as its classes, or by their numbers")
    return dataclasses.replace(images, labels=np.array(numbers)[images.labels])


def require_labels(model: SavedModel, images: Split) -> None:
    if model.classes and (images.labels is None or images.labels.max() >= len(model.classes)):
        raise UserError(f"this model is class-conditional, so each image needs a label below {len(model.classes)}")

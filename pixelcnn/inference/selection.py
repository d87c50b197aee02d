"""Which images a saved model is given: those of its own run, or the user's. None that it has seen passes for unseen."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pixelcnn import console
from pixelcnn.config import AS_TRAINED, MAX_SAMPLE_BYTES
from pixelcnn.data import listing, recorded
from pixelcnn.data.dataset import require_size, subset
from pixelcnn.data.held_out import SplitKeys
from pixelcnn.data.opening import open_source
from pixelcnn.data.readers import numpy_files
from pixelcnn.data.source import Request, Source, match_classes, some_of
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError
from pixelcnn.storage import split_keys
from pixelcnn.storage.records import Description


def own_images(model: Description, split: str, data_dir: str | None = None, count: Any = AS_TRAINED) -> Split:
    """A split exactly as the model's run had it. `count` is `eval_examples`: by default, as in the run."""
    settings, facts = model.settings.replace(data_dir=data_dir or model.settings.data_dir), model.record["data"]
    if model.record.get("from_own_loop"):
        raise UserError("this model was trained outside pixelcnn, so it has no data of its own: give --dataset")
    try:
        images, names, seen = recorded.open_split(
            settings, facts, model.read_keys(), split, model.settings.class_conditional, model.is_chosen
        )
    except UserError as error:
        raise UserError(f"{error} (this is the model's own data; --dataset names other data)") from error
    if images is None:
        raise UserError("this model was trained with no validation split")
    if count == AS_TRAINED:
        count = settings.eval_examples if split == "test" else None
    images = recorded.subset(images, count, facts)
    images = _unseen(images, seen, model.is_chosen and split == "test", f"its {split} split")
    return _labelled(model, images, names)


def other_images(
    model: Description,
    dataset: str,
    split: str = "test",
    data_dir: str | None = None,
    image_size: Any = AS_TRAINED,
    count: Any = None,
) -> Split:
    """A split of any data set, less the images that the model has seen. Data with no splits is divided as in the run.

    By `count=AS_TRAINED`, the run's own test images are as many as it scored.
    """
    source = _open(model, dataset, data_dir, image_size)
    images, is_whole = getattr(source, split), Request.of(dataset).whole
    if split == "train" and not source.test and not is_whole:
        images = images.among(split_keys.of(model, dataset, source.count).train) or images
    elif split == "validation" and not images:
        if not (images := source.train.among(split_keys.of(model, dataset, source.count).validation)):
            raise UserError(f"{dataset} has no validation split apart from its test split")
    elif split != "train":
        images = _held_out(model, source, dataset, images, model.is_chosen and split == "test")
    if count == AS_TRAINED:
        is_own = len(images) < len(source.train) and not source.test and split == "test"
        images = recorded.subset(images, model.settings.eval_examples if is_own else None, model.record["data"])
    else:
        images = subset(images, count)
    return _for(model, images, source, dataset, image_size)


def first_images(
    model: Description, dataset: str, data_dir: str | None, image_size: Any, check_sizes: Callable[[Source], object]
) -> Split:
    """To be completed, which claims nothing of whether the model has seen them."""
    source = _open(model, dataset, data_dir, image_size, check_sizes=check_sizes)
    return _for(model, source.test or source.train, source, dataset, image_size)


def images_to_judge(model: Description, dataset: str, data_dir: str | None, image_size: Any, *, usual: bool) -> Split:
    """For `detect`: a test split, unseen and with no labels. Resizing keeps all of each picture.

    With `usual`, there is no image of a class that the training split lacks: such classes hold the odd ones.
    """
    source = _open(model, dataset, data_dir, image_size, crops=False)
    images = _usual(model, source, dataset) if usual else source.test
    images = _held_out(model, source, dataset, images, model.is_chosen)
    return dataclasses.replace(images, labels=None).with_channels(model.image_shape[2])


def _open(model: Description, dataset: str, data_dir: str | None, image_size: Any, **how: Any) -> Source:
    size = model.settings.image_size if image_size == AS_TRAINED else image_size
    n_bits, data_dir = model.settings.n_bits, data_dir or model.settings.data_dir
    how |= {"n_codes": model.settings.n_codes, "needs_labels": model.settings.class_conditional}
    return open_source(dataset, data_dir, size, n_bits=n_bits, dropped_bits=model.dropped_bits, **how)


def _for(model: Description, images: Split, source: Source, dataset: str, image_size: Any) -> Split:
    if image_size != AS_TRAINED:
        require_size(images, image_size, dataset)
    return _labelled(model, images, source.classes).with_channels(model.image_shape[2])


def _held_out(model: Description, source: Source, dataset: str, images: Split | None, is_chosen: bool) -> Split:
    """Of those images, or else of all that the data has."""
    if Request.of(dataset).whole:
        return source.train
    if images is None:
        source.require_no_split_list(dataset)
    return _unseen(images or source.train, split_keys.of(model, dataset, source.count), is_chosen, dataset)


def _unseen(images: Split, keys: SplitKeys, is_chosen: bool, name: str) -> Split:
    """The validation images go too, if they chose the weights, or if they come among the training images."""
    if not len(keys.train):
        return images
    images = images.with_keys()
    rest = images.without(keys.train)
    if is_chosen or len(rest) < len(images):
        rest = rest.without(keys.validation)
    if not rest:
        raise UserError(
            f"the model was trained or validated on every image of {name}, so none is unseen: "
            "to use them anyway, end the data's path with ::whole, or give --split"
        )
    if len(rest) < len(images):
        console.say(
            f"Left out of {name}: {len(images) - len(rest):,} images that the model was trained or validated on."
        )
    return rest


def _usual(model: Description, source: Source, dataset: str) -> Split | None:
    if not source.test:
        return None
    # Test pictures in folders of their kinds get no labels, if the training pictures have no such folders.
    is_sorted = source.test.labels is None and _folders(source.test) > _folders(source.train)
    if not (is_sorted or _new_classes(source.test, source.train).any()):
        return source.test
    if not source.train.without(split_keys.of(model, dataset, source.count).used):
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
    unlabelled = test.class_labels is None or train.class_labels is None
    return np.zeros(len(test), bool) if unlabelled else ~np.isin(test.labels, train.labels)  # type: ignore[arg-type]


def label_named(model: Description, name: str) -> int | np.ndarray:
    """A class, or the vectors in an `.npy` file."""
    if not model.settings.class_conditional:
        raise UserError("this model is not class-conditional, so it takes no --label")
    if model.vector_size and name.lower().endswith(".npy"):
        path = Path(name).expanduser()
        return numpy_files.npy(listing.on_disk(path.parent, [path.name])[0]).whole()
    if not model.classes:
        raise UserError(f"this model takes vectors: --label=F.npy gives floats (N,{model.vector_size}), or one for all")
    return _positions(model, [name])[0]


def _labelled(model: Description, images: Split, names: tuple[str, ...]) -> Split:
    """The images with the model's numbers for their classes, or with no labels if it takes none."""
    if not model.settings.class_conditional or images.labels is None:
        return dataclasses.replace(images, labels=None)
    model.require_like_labels(images, "the data")
    if images.vector_size:
        return images
    used = np.unique(images.labels)
    numbers = np.array(_positions(model, names, used.tolist()), np.int32)
    return dataclasses.replace(images, labels=numbers[np.searchsorted(used, images.labels)])


def _positions(model: Description, names: Sequence[str], used: Sequence[int] = (0,)) -> list[int]:
    """The model's number for each of the names that is used. A class with no images need not be the model's."""
    found = match_classes(names, model.classes)
    if unknown := [names[i] for i in used if found[i] is None]:
        raise UserError(f"the model has no class {unknown[0]!r}; its classes are {some_of(model.classes, 12)}")
    return [position for i in used if (position := found[i]) is not None]


def require_labels(model: Description, images: Split) -> None:
    if model.settings.class_conditional and images.labels is None:
        raise UserError("this model is class-conditional, so each image needs a label")


def require_sample_count(count: int, shape: tuple[int, ...], what: str = "count") -> None:
    if count > (most := MAX_SAMPLE_BYTES // max(math.prod(shape), 64)):  # an image's bookkeeping takes room too
        raise UserError(f"{what} must be at most {most:,} for images of this size, not {count:,}")

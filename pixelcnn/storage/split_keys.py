"""Which images a saved model was trained, validated and tested on."""

from pathlib import Path

import numpy as np

from pixelcnn import console, files
from pixelcnn.data import cifar, recorded, released
from pixelcnn.data.held_out import SplitKeys
from pixelcnn.data.opening import is_path
from pixelcnn.data.source import Request
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError
from pixelcnn.storage.records import Description


def of(model: Description, dataset: str | None = None, count: int = 0) -> SplitKeys:
    """A model of release 1.2 or earlier has no such record, so its data is read again. Without that, it is empty.

    `dataset`, which has `count` images, is about to be given to the model, and may be its data under another name.
    """
    if keys := model.read_keys() or _of_cifar10(model):
        return keys
    facts, own = model.record["data"], model.settings.dataset
    counts = [facts.get(f"{split}_examples", 0) for split in ("train", "validation", "test")]
    places = [own] * (own == "photos" or (is_path(own) and Request.of(own).path.exists()))
    places += [dataset] if dataset and count in np.cumsum(counts) else []
    for place in places:
        try:
            with console.quiet():
                data = recorded.reopen(model.settings.replace(dataset=place), facts)
                if len(data.train) == counts[0] and data.hash == facts.get("hash"):
                    return data.keys
        except UserError:
            continue
    if dataset and is_path(dataset) and is_path(own) and _overlap(dataset, own):
        raise UserError(
            f"{own} has changed since the model was trained on it, and the model is from a release that kept no "
            "record of its images: restore the data, or put new images in a folder outside it"
        )
    return SplitKeys()


def _overlap(dataset: str, own: str) -> bool:
    """Whether one is the other, or lies inside it."""
    given, trained = (files.absolute(name.partition("::")[0]) for name in (dataset, own))
    return given.is_relative_to(trained) or (trained.is_relative_to(given) and trained.exists())


def _of_cifar10(model: Description) -> SplitKeys | None:
    """The package has CIFAR-10's keys, for its own models and for those that are imported."""
    facts, held = model.record["data"], model.settings.validation_examples
    is_imported = "imported" in model.record and model.settings.dataset == "cifar10"
    if not is_imported and (facts.get("test_hash"), facts.get("train_examples")) != (cifar.TEST_HASH, 50_000 - held):
        return None
    keys = np.load(Path(cifar.__file__).with_name("cifar10_keys.npy"))
    images = Split(np.zeros, (32, 32, 3), np.arange(len(keys)), read_keys=keys.__getitem__)
    splits = released.divide(images[:50_000], None, images[50_000:], held)
    return SplitKeys(*(np.unique(split.keys if split else keys[:0]) for split in splits))

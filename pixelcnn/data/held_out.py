"""Which images are held out from training. An image's own content decides, so copies stay together and none moves.

A run records the keys of its splits. Whoever is about to call an image unseen asks that record.
"""

from typing import NamedTuple

import numpy as np

from pixelcnn import console
from pixelcnn.data.split import Keys, Split
from pixelcnn.errors import UserError

TEST_SHARE = 10  # data with no test split gives up about one image in this many
_NONE = np.zeros(0, np.uint64)


class SplitKeys(NamedTuple):
    """`train` also has the images that the models before this one were trained on."""

    train: Keys = _NONE
    validation: Keys = _NONE
    test: Keys = _NONE

    @property
    def used(self) -> Keys:
        """Those that had a say in the weights, or may have had."""
        return np.concatenate([self.train, self.validation])


Splits = tuple[Split, Split | None, Split]
"""Training, validation and test images."""


def divide(
    train: Split, validation: Split | None, test: Split | None, validation_examples: int, known: SplitKeys, name: str
) -> Splits:
    """No two splits share an image, and no held-out image is in `known.train`.

    `known` is the record of the model that is being fine-tuned. Given a run's own record, this gives its splits again.
    """
    train = train.with_keys()
    if test is None:
        keys = _test_keys(np.unique(train.keys), known, name)
        train, test = train.without(keys), train.among(keys)
        console.say(f"{name} has no test split, so {len(test):,} of its images are held out as one.")
    else:
        test = _less(test.with_keys(), "test", known.train, "the model was trained on")
        train = _less(train, "training", test.keys, "are also test images")
    if validation_examples:
        keys = _validation_keys(np.unique(train.keys), validation_examples, known)
        return train.without(keys), train.among(keys), test
    if validation and not (validation := validation.with_keys()).without(test.keys):
        console.say("Left out: the validation split, whose images are all test images.")
        validation = None
    if validation:
        validation = _less(validation, "validation", known.train, "the model was trained on")
        validation = _less(validation, "validation", test.keys, "are also test images")
        train = _less(train, "training", validation.keys, "are also validation images")
    return train, validation, test


def _less(images: Split, split: str, keys: Keys, why: str) -> Split:
    rest = images.without(keys)
    if not rest:
        raise UserError(f"no {split} image is left without those that {why}: give other {split} images")
    if len(rest) < len(images):
        console.say(f"Left out: {len(images) - len(rest):,} {split} images that {why}.")
    return rest


def _test_keys(keys: Keys, known: SplitKeys, name: str) -> Keys:
    """The lowest tenth of all possible keys, and those that were test images before; or else the lowest one."""
    if len(keys) < 2:
        raise UserError(f"{name} has one image, copies aside: training needs another to test on")
    unused = keys[~np.isin(keys, known.used)]
    if not len(unused):
        raise UserError(f"the model has seen every image of {name}, so none can be a test image: give --test_dataset")
    by_key = unused < np.uint64(2**64 // TEST_SHARE)
    choices = unused[by_key | np.isin(unused, known.test)], unused[by_key], unused[:1]
    return next(chosen for chosen in choices if 0 < len(chosen) < len(keys))


def _validation_keys(keys: Keys, count: int, known: SplitKeys) -> Keys:
    """The earlier validation images, and then the lowest keys."""
    if count >= len(keys):
        raise UserError(f"validation_examples={count} leaves none of {len(keys)} training images")
    untrained = keys[~np.isin(keys, known.train)]
    if count > len(untrained):
        raise UserError(
            f"validation_examples={count} needs images that the model was not trained on, and the training split has "
            f"{len(untrained):,}: hold them out of the first run, or give --validation_dataset"
        )
    return untrained[np.argsort(~np.isin(untrained, known.validation), kind="stable")[:count]]

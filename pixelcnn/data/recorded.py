"""Opens the data of a stored run or model as it was then. No other file asks which release began a run."""

import dataclasses
import functools
from typing import Any, NamedTuple

from pixelcnn import console
from pixelcnn.config import Settings
from pixelcnn.data import cifar, dataset, explicit_splits, opening, released
from pixelcnn.data.dataset import Dataset, Facts, GivenSplits, given_splits
from pixelcnn.data.held_out import SplitKeys, Splits
from pixelcnn.data.source import Request, Source
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError


class StoredSplit(NamedTuple):
    images: Split | None
    classes: tuple[str, ...]
    seen: SplitKeys  # empty, unless the split may hold images that trained or chose the weights


def reopen(settings: Settings, facts: Facts, keys: SplitKeys | None = None, to_train: bool = False) -> Dataset:
    """`facts` and `keys` are the run's records. The caller holds the result's hash against them."""
    kind = _Before4 if _is_before_4(facts) else Dataset
    data = kind.of(open_source(settings, facts), settings, facts.get("image_shape", [None])[-1], keys, to_train)
    data = dataclasses.replace(data, reader_version=_version(facts), known=(*data.known, facts))
    if not (to_train and isinstance(data, _Before4)):
        return data
    for split in ("test", "validation"):
        if count := facts.get(f"{split}_in_train"):
            console.warn(f"{count:,} {split} images are also training images, so the logged {split} score is too good")
    data = data.map(lambda split: dataclasses.replace(split, grey=None))  # its log counts three values for a grey pixel
    return dataclasses.replace(data, merged_test=merged_test(facts, settings.dataset))


def open_split(
    settings: Settings, facts: Facts, keys: SplitKeys | None, split: str, is_labelled: bool, is_chosen: bool
) -> StoredSplit:
    """One split, which must be unchanged. `is_chosen` says whether the validation score chose the weights."""
    is_alone = split == "test" and not is_labelled  # the other images, and the labels, have no bearing on its score
    if is_alone and keys and not _is_before_4(facts):  # other images may have come and gone
        train, _, test = given_splits(open_source(settings, facts), settings)
        images = (test or train).among(keys.test).with_channels(facts["image_shape"][2])
        found, is_same = StoredSplit(images, (), SplitKeys()), bool(images) and images.hash == facts["test_hash"]
    else:
        data = reopen(settings, facts, keys)
        may_be_seen = _is_before_4(facts) and split != "train" and (facts.get(f"{split}_in_train", 1) or is_chosen)
        found = StoredSplit(getattr(data, split), data.classes, data.keys if may_be_seen else SplitKeys())
        key, now = ("test_hash", data.test.hash) if is_alone else ("hash", data.hash)
        is_same = facts.get(key, now) == now
    if not is_same:
        raise UserError(
            f"{' or '.join(settings.datasets().values())} has changed since the model was trained, and no longer gives "
            f"the run's {split} split: restore it"
        )
    return found


def subset(images: Split, count: int | None, facts: Facts) -> Split:
    """What the run's `eval_examples` takes."""
    return images[:count] if _is_before_4(facts) else dataset.subset(images, count)


def name_of_test_images(facts: Facts, count: int | None) -> str:
    """Two runs' scores on `count` test images can be compared only if this is the same."""
    is_spread = count != facts.get("test_examples") and facts["test_hash"] != cifar.TEST_HASH
    scores_as_before = _is_before_4(facts) or not (is_spread or facts.get("grey_test_examples"))
    return facts["test_hash"] + ("" if scores_as_before else " as from reader 4")


def merged_test(facts: Facts, name: str) -> bool:
    """Whether the run's release took its test images for training images. Only a run that was resumed since knows."""
    return facts.get("merged_test") or released.merged_test_images(name, _version(facts))


def _version(facts: Facts) -> int:
    return facts.get("reader_version", 1)


def _is_before_4(facts: Facts) -> bool:
    return _version(facts) < 4


def open_source(settings: Settings, facts: Facts) -> Source:
    if not _is_before_4(facts):
        return explicit_splits.open_splits(settings, facts.get("dropped_bits"))

    def read(name: str, request: Request, data_dir: str | None) -> Source:
        if _version(facts) == 3 or request.whole:
            return opening.read(name, request, data_dir)
        if opening.is_path(name):
            return released.read(request, _version(facts))
        return released.of_tfds(opening.read(name, request, data_dir), _version(facts))

    source = explicit_splits.open_splits(settings, facts.get("dropped_bits"), read=read, is_strict=False)
    if settings.validation_dataset and not source.test:  # it served as the test split too
        return dataclasses.replace(source, splits={**source.splits, "test": source.splits["validation"]})
    return source


@dataclasses.dataclass(frozen=True)
class _Before4(Dataset):
    """Releases 1.0 to 1.2 held images out by their positions, so copies could fall on both sides."""

    merged_test: bool = False

    @staticmethod
    def _divide(source: Source, given: GivenSplits, settings: Settings, earlier: SplitKeys) -> Splits:
        return released.divide(*given, settings.validation_examples)

    def prepared_name(self, prepared: str) -> str:
        return super().prepared_name(prepared).rpartition(":")[0]

    def _count_in_train(self, split: Split | None) -> int:
        return len(split.among(self.train.keys)) if split else 0

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return super().facts | ({"merged_test": True} if self.merged_test else {})

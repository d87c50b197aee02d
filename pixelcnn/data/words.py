"""What the words in the name of a file, a folder or an array mean."""

import functools
import re
import unicodedata
from typing import NamedTuple

IMAGES = frozenset({"image", "images", "img", "imgs"})
LABELS = frozenset({"y", "label", "labels", "target", "targets"})
MASKS = frozenset({"masks", "groundtruth", "groundtruths", "annotations", "labels", "segmentations", "trimaps"})
PERHAPS_MASKS = frozenset({"mask", "gt", "annotation", "label", "segmentation"})
"""These are also in the names of classes, such as `ski_mask` and `Ford GT`."""

_SPLITS = {
    "train": "train|training",
    "test": "test|testing",
    "validation": "val|valid|validate|validation|dev",
    "eval": "eval|evaluation",
}
_ALIASES = {"t10k": "test", "data_batch": "train", "idx1": "labels", "idx3": "images", "ground truth": "groundtruth"}
_ALIAS = re.compile(r"t10k|^data_batch|idx[13]|ground[\W_]truth")
_SPLIT = "|".join(_SPLITS.values())
_AFFIX = "x|y|data|dataset|set|split|dir|images?|imgs?|labels?|masks?"
_GLUED = re.compile(f"({_AFFIX}|{_SPLIT})?({_SPLIT})({_AFFIX})?")  # xtrain, testset, trainval
_INSIDE = re.compile("|".join(sorted(_SPLIT.split("|"), key=len, reverse=True)))
_MEANING = {word: split for split, spellings in _SPLITS.items() for word in spellings.split("|")}
_LONG_NUMBER = re.compile(r"\d{3,}")
_MASK = re.compile("mask|gt|truth|annot|label|segment|trimap", re.IGNORECASE)
_CAPITAL = re.compile("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_ANY_SPLIT = re.compile("train|test|val|dev|t10k|data_batch", re.IGNORECASE)


@functools.lru_cache(maxsize=2**14)
def of(name: str) -> tuple[str, ...]:
    """The words and numbers, in lower case, with one spelling for each split: `XVal_2` has x, validation and 2."""
    text = _CAPITAL.sub(" ", unicodedata.normalize("NFC", name)).lower()
    text = _ALIAS.sub(lambda found: f" {_ALIASES.get(found[0], _ALIASES['ground truth'])} ", text)
    found: list[str] = []
    for word in re.findall(r"[^\W\d_]+|\d+", text):
        found += filter(None, parts.groups()) if (parts := _GLUED.fullmatch(word)) else [word]
    return tuple(_MEANING.get(word, word) for word in found)


def splits(name: str) -> tuple[str, ...]:
    """The splits that it names, in order: "train", "validation", "test", or "eval", which is one of those two."""
    if not may_name_a_split(name):
        return ()
    # Without their long numbers, the names of many pictures are one name, whose words are remembered.
    return tuple(dict.fromkeys(word for word in of(_LONG_NUMBER.sub("0", name)) if word in _SPLITS))


class Glued(NamedTuple):
    is_train: bool
    rest: str  # of the name, less its numbers


def glued(name: str) -> Glued | None:
    """For a name that has a split's word only inside a longer word, as `contest` and `mytrain` do."""
    text = name.lower()
    if splits(name) or not (found := _INSIDE.search(text)):
        return None
    return Glued(found[0].startswith("train"), re.sub(r"\d+", "", f"{text[: found.start()]}*{text[found.end() :]}"))


def others(name: str) -> set[str]:
    """The words that neither name a split nor are numbers."""
    return {word for word in of(name) if word not in _SPLITS and not word.isdecimal()}


def may_be_a_vehicle(name: str) -> bool:
    """`train` and `bullet_train` may be classes. `training`, `train2` and `train_set` may not."""
    says_data = any(word.isdecimal() or re.fullmatch(_AFFIX, word) for word in of(name))
    return splits(name) == ("train",) and "training" not in name.lower() and not says_data


def says_masks(name: str) -> bool:
    return bool(_MASK.search(name)) and not (MASKS | PERHAPS_MASKS).isdisjoint(of(name))


def says_only_images(name: str) -> bool:
    return name.lower() in IMAGES


def may_name_a_split(name: str) -> bool:
    """A quick test that most pictures' names fail."""
    return bool(_ANY_SPLIT.search(name))


def without_shard_number(name: str) -> str:
    """The same for the shards of one split. A year, a size such as 32x32 and a fold's number are not shards'."""
    if is_fold(name):
        return name
    return re.sub(r"-of-\d+.*|(?<![\dx])(\d{1,3}|0\d+)(?![\dx])", "#", name)


def is_fold(name: str) -> bool:
    """Folds of cross-validation hold the same images, divided in different ways."""
    return bool(re.search(r"\b(fold|split|cv) \d", " ".join(of(name))))

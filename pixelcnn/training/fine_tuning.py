"""The settings of a fine-tune that the user leaves open, chosen to suit its parent and its data."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from pixelcnn import console
from pixelcnn.config import Settings
from pixelcnn.data import explicit_splits
from pixelcnn.data.dataset import Dataset
from pixelcnn.data.split import Split
from pixelcnn.storage import split_keys
from pixelcnn.storage.records import Description

_RECIPE = {
    "optimizer": "muon_all",
    "learning_rate": 0.0003,
    "schedule": "constant",
    "cooldown_steps": 0,
    "beta1": 0.9,
    "beta2": 0.99,
    "weight_decay": 0.0,
    "clip_norm": 1.0,
    "polyak_decay": 0.99,
}
_FITTED = ("batch_size", "num_steps", "warmup_steps", "eval_every_steps", "log_every_steps", "dropout_rate")
NAMES = frozenset({*_RECIPE, *_FITTED, "lr_decay", "validation_examples", "patience"})
"""What a preset, which is for training from scratch, leaves open on data that is new to the parent."""
SIZES = frozenset({"image_size", "crop_size"})

_PATIENCE, _EPOCHS = 4, 3
_LEAST_STEPS, _MOST_STEPS = 200, 5000


def open_data(settings: Settings, parent: Description, in_memory: bool = False) -> Dataset:
    """With the parent's channels and bits. No image that it has seen is held out."""
    source = explicit_splits.open_splits(settings, parent.dropped_bits)
    seen = split_keys.of(parent, settings.dataset, source.count)
    return Dataset.of(source, settings, parent.image_shape[2], seen, in_memory)


def adapted(settings: Settings, chosen: Collection[str], parent: Description) -> Settings:
    """`chosen` names the settings that the user gave. This reads all of the data."""
    held = settings.validation_examples if "validation_examples" in chosen else 0
    with console.quiet():
        data = open_data(settings.replace(crop_size=1, validation_examples=held), parent)  # any size holds such a crop
    seen = data.earlier
    if not (SIZES.intersection(chosen) or settings.crop_size):
        settings = settings.replace(**_sizes(data.train, parent))
    keys = np.unique(data.train.keys)
    is_new = not np.isin(keys, seen.used).all()
    if not is_new and ("batch_size" in chosen or settings.batch_size <= len(data.train)):
        return settings

    values: dict[str, Any] = _RECIPE | {"dropout_rate": parent.settings.dropout_rate, "validation_examples": 0}
    held = 0
    if is_new and not (data.validation or "validation_examples" in chosen):
        untrained = int((~np.isin(keys, seen.train)).sum())
        held = values["validation_examples"] = max(1, min(max(len(keys) // 8, 3), 200, untrained // 2))
    if is_new and (held or data.validation):
        values["patience"] = 0 if "num_steps" in chosen else _PATIENCE
    if "lr_decay" in chosen:
        del values["schedule"]
    else:
        settings = settings.replace(lr_decay=Settings.lr_decay)
    values |= _pace(settings, chosen, data, len(keys) - held, held)
    values = {name: x for name, x in values.items() if name not in chosen}
    if values:
        console.say(f"For fine-tuning on this data: {', '.join(f'{name}={x}' for name, x in values.items())}.")
    return settings.replace(**values)


def _sizes(images: Split, parent: Description) -> dict[str, int]:
    """Pictures that are larger than the parent's are made as small as its own were: by crops, or by resizing."""
    side, theirs = min(parent.image_shape[:2]), parent.settings
    if theirs.image_size and images.names is not None:
        return {"image_size": theirs.image_size}
    if images.sizes is None and max(images.shape[:2]) <= max(parent.image_shape[:2]):
        return {}
    is_cropped = theirs.crop_size == side or images.names is None
    return {"crop_size": min(side, *images.shape[:2])} if is_cropped else {"image_size": side}


def _pace(settings: Settings, chosen: Collection[str], data: Dataset, examples: int, held: int) -> dict[str, int]:
    """Small batches, and an evaluation about as often as keeps it to a seventh of the time."""
    batch = min(max(examples // 256, 8), 64, max(examples, 1))
    batch = settings.batch_size if "batch_size" in chosen else 2 ** int(math.log2(batch))
    pixels = settings.image_size**2 if settings.image_size else data.train.each_size().prod(axis=1).mean()
    steps_an_image = pixels / (settings.crop_size**2 if settings.crop_size else pixels) / batch
    steps = min(max(round(_EPOCHS * examples * steps_an_image), _LEAST_STEPS), _MOST_STEPS)
    scored = held + len(data.validation or ()) + min(len(data.test), settings.eval_examples or len(data.test))
    every = min(max(5 * round(2 * scored * steps_an_image / 5), 5), steps // 4)
    return {
        "batch_size": batch,
        "num_steps": steps,
        "warmup_steps": 20,
        "eval_every_steps": every,
        "log_every_steps": every,
    }

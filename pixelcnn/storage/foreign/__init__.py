"""Checkpoints of OpenAI's TensorFlow code, the PyTorch port and the retired Flax example.

Neither TensorFlow nor PyTorch is needed, and nothing in a file is ever run.
"""

from pathlib import Path

import numpy as np

from pixelcnn.config import Settings
from pixelcnn.errors import UserError, brief
from pixelcnn.model import PixelCNN
from pixelcnn.storage.foreign import flax_example, openai, pytorch, tf_checkpoint, torch_pickle
from pixelcnn.storage.foreign.walk import Converted
from pixelcnn.storage.records import SavedModel


def read(path: str) -> SavedModel:
    """Recognises the format and the model's size from the content."""
    try:
        origin, converted = _convert(Path(path).expanduser())
    except (UserError, OSError):
        raise
    except Exception as error:  # what a parser raises on a cut or foreign file has no bounds
        raise UserError(f"{path} is cut short, damaged or not a PixelCNN++ checkpoint: {brief(error)}") from error
    model = _describe(origin, Path(path).name, converted)
    for kind, arrays in model.weights.items():
        model.params(path, kind)
        if name := next((name for name, array in arrays.items() if not np.isfinite(array).all()), None):
            raise UserError(f"{name} in {path} is not finite")
    return model


def _convert(path: Path) -> tuple[str, Converted]:
    if (variables := tf_checkpoint.read(path)) is not None:
        return "openai", openai.convert(variables)
    if not path.is_file():
        raise UserError(f"{path} is a folder: name the checkpoint in it" if path.is_dir() else f"{path} does not exist")
    with path.open("rb") as file:
        start = file.read(2)
    if start in (b"PK", b"\x80\x02"):  # a zip archive, or a pickle
        return "pytorch", pytorch.convert(torch_pickle.read(path.read_bytes()))
    if start == b"\x82\xa1":  # a msgpack map of two short keys
        return "flax_example", flax_example.convert(path.read_bytes())
    raise UserError(f"{path} is not a checkpoint of OpenAI's code, the PyTorch port or the Flax example")


def _describe(origin: str, name: str, converted: Converted) -> SavedModel:
    raw = converted.weights["raw"]
    *_, inputs, features = raw["stem/above/direction"].shape
    channels, classes = inputs - 1, len(raw.get("above/encoder_0/class_bias", ()))
    settings = Settings.of(
        {
            "n_resnet": converted.blocks,
            "n_feature": features,
            "n_logistic_mix": len(raw["head/dense/gain"])
            // PixelCNN(n_logistic_mix=1).output_distribution.width(channels),
            "variant": "flax_example" if origin == "flax_example" else "paper",
            "class_conditional": classes > 0,
            "dataset": "cifar10" if channels == 3 else "mnist",  # what those programs train on
        }
    )
    data = {"image_shape": [32, 32, 3] if channels == 3 else [28, 28, 1], "classes": [*map(str, range(classes))]}
    return SavedModel(
        settings, {"imported": {"from": origin, "file": name}, "data": data}, converted.step, converted.weights
    )

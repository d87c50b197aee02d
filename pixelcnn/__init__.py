"""PixelCNN++ in Flax Linen.

`load` opens a trained `Model`, and `train` makes one. `compress` and `decompress` turn a picture into bytes and back.
`pixelcnn.model` has the Linen modules and the likelihood.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pixelcnn import runtime
from pixelcnn.config import PHOTOS_MODEL as _PHOTOS_MODEL
from pixelcnn.errors import UserError
from pixelcnn.registry import register

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from pixelcnn.inference.trained import Model
    from pixelcnn.training.recipe import Config

__all__ = ["Model", "UserError", "compress", "decompress", "load", "register", "train"]
__version__ = "1.3.0"

# Where TensorFlow is installed, etils would import it to open files, and it takes the GPU's memory.
os.environ.setdefault("EPATH_USE_TF", "0")


def __getattr__(name: str) -> Any:
    """`Model` is imported when it is first asked for, so that `--help` need not import jax."""
    if name != "Model":
        raise AttributeError(f"module 'pixelcnn' has no attribute {name!r}")
    with runtime.root_logger_kept():
        from pixelcnn.inference.trained import Model

    return Model


def load(
    path: str | os.PathLike[str],
    *,
    weights: str | None = None,
    step: int | str | None = None,
    precision: str | None = None,
) -> Model:
    """Opens a run directory, a model file or a packaged model.

    Args:
        path: a local path, a `gs://` address, or a packaged model's name, such as "cifar10-lean".
        weights: "ema" or "raw". The default is "ema", or the only ones there are.
        step: which checkpoint, or "best" by validation score. The default is the latest.
        precision: the convolutions' arithmetic. The default is the one it was trained in.
    """
    with runtime.root_logger_kept():
        from pixelcnn.inference.trained import Model  # here, so that `--help` need not import jax
        from pixelcnn.storage.models import open_model

        return Model.of(open_model(path, weights, step), path, precision)


def train(
    config: Config | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
    step: int | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> Model:
    """Makes or resumes the run that `pixelcnn train` would, and opens it. It raises where the command would exit.

    Args:
        config: a preset's name, a config file, or a mapping of settings.
        resume: in place of `config`, a run to continue with its own settings.
        step: the checkpoint of `init_from`; or with `resume` and a new `workdir`, the one to branch from.
        callback: gets each new line of `metrics.jsonl`. If it raises, the run saves and stops first.
        **settings: these win over the config. `dataset` may also be images, (images, labels), or named arrays.
    """
    with runtime.root_logger_kept():
        from pixelcnn.training import in_process

        settings |= {} if step is None else {"parent_step": step}
        return load(in_process.train(config, settings, resume, callback).path)


def compress(image: ArrayLike, model: str | os.PathLike[str] = _PHOTOS_MODEL) -> bytes:
    """Compresses one picture without loss. The bytes are the same on every machine.

    Args:
        image: whole numbers from 0 to 255, as (H,W), or as (H,W,C) for grey or RGB, with or without transparency.
        model: a lean model with no labels, coarse levels, block grid or attention, as `load` takes it.
    """
    with runtime.root_logger_kept():
        from pixelcnn.codec.pictures import Codec

        return Codec(model).compress(image)


def decompress(data: bytes, model: str | os.PathLike[str] = _PHOTOS_MODEL) -> np.ndarray:
    """The uint8 array that `compress` was given. Damaged data, or another model, raises `UserError`."""
    with runtime.root_logger_kept():
        from pixelcnn.codec import container
        from pixelcnn.codec.pictures import Codec

        return Codec(model).decompress(container.unpack(bytes(data), "the data"))

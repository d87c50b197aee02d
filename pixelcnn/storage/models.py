"""Opens a MODEL: a run directory, a model file, or the name of a packaged model."""

import dataclasses
import os
from pathlib import Path

import numpy as np
from etils import epath

from pixelcnn import console, files
from pixelcnn.config import BEST, PHOTOS_MODEL, suggest
from pixelcnn.errors import UserError
from pixelcnn.storage import metrics, model_file, split_keys
from pixelcnn.storage.records import Description, SavedModel
from pixelcnn.storage.run_directory import RunDirectory

PACKAGED = ("cifar10-large", "cifar10-lean", "cifar10-small", PHOTOS_MODEL)
"""A released name always means the same weights."""


def locate(model: files.PathLike) -> epath.Path:
    """Where a MODEL is. A path of a packaged model's name wins over it."""
    return files.absolute(Path(__file__).parents[1] / f"weights/{model}.safetensors" if _is_name(model) else model)


def lasting_name(model: str) -> str:
    """What names this MODEL from any folder, and after pixelcnn has been installed elsewhere."""
    return model if _is_name(model) else str(files.absolute(model))


def _is_name(model: files.PathLike) -> bool:
    return model in PACKAGED and not os.path.exists(model)


def continues_from(run: RunDirectory, parent: str) -> bool:
    """Whether the run is a fine-tune of that model which no longer needs it. The model may move on, or go."""
    return run.exists() and any(run.saved_steps()) and run.settings().init_from == lasting_name(parent)


def describe(path: files.PathLike, step: int | str | None = None) -> Description:
    """Without the weights, and without importing jax, so that a bad request is refused at once."""
    location = _run_or_file(path)
    return _describe_run(location, step) if isinstance(location, RunDirectory) else model_file.describe(location)


def _describe_run(run: RunDirectory, step: int | str | None) -> Description:
    """A run with `patience` hands over its best weights, and any other its last."""
    record, settings = run.record(), run.settings()  # in that order, since a newer format may have unknown settings
    if step == BEST or (
        step is None and settings.patience is not None and metrics.best_steps(metrics.scan(run.metrics_file))
    ):
        record |= {"chosen_by_validation": True}
    return Description(settings, record, read_keys=run.read_keys)


def open_model(path: files.PathLike, weights: str | None = None, step: int | str | None = None) -> SavedModel:
    """The model with one set of weights: those asked for, or else the EMA if there is one."""
    if weights not in (None, "ema", "raw"):
        raise UserError(f"weights must be ema or raw, not {weights!r}")
    if isinstance(step, str) and step != BEST:
        raise UserError(f"step must be a number or {BEST!r}, not {step!r}")
    location = _run_or_file(path)
    if isinstance(location, RunDirectory):
        return _finite(_open_run(location, weights or "ema", step), path)
    if step == BEST:
        raise UserError(f"step={BEST} chooses among a run's checkpoints, and {path} is a model file")
    model = model_file.read(location)
    weights = weights or ("ema" if "ema" in model.weights else "raw")
    if weights not in model.weights:
        raise UserError(f"{path} has no {weights} weights, only {' and '.join(model.weights)}")
    if step not in (None, model.step):
        raise UserError(f"{path} holds step {model.step}, not step {step}")
    return _finite(dataclasses.replace(model, weights={weights: model.weights[weights]}), path)


def _finite(model: SavedModel, path: files.PathLike) -> SavedModel:
    if not all(np.isfinite(array).all() for arrays in model.weights.values() for array in arrays.values()):
        raise UserError(f"the weights of {path} at step {model.step:,} are not finite: its training diverged")
    return model


def _best_step(run: RunDirectory) -> int:
    ranked, saved_steps = metrics.best_steps(metrics.scan(run.metrics_file)), run.saved_steps()
    if not ranked:
        raise UserError(
            f"step={BEST} goes by validation_bpd, never by the test split, and {run} has logged none: "
            "train with a validation split, or with --validation_examples=N"
        )
    step = next((step for step in ranked if step in saved_steps), ranked[0])
    if step not in (ranked[0], next(filter(None, ranked), 0)):  # older fine-tunes did not save step 0
        console.warn(f"the best step is {ranked[0]:,}, and its checkpoint is gone; using step {step:,}")
    return step


def _open_run(run: RunDirectory, weights: str, step: int | str | None) -> SavedModel:
    from pixelcnn.storage import checkpoints  # Orbax is slow to import, and a model file does not need it

    about = _describe_run(run, step)
    if about.is_chosen or isinstance(step, str):
        step = _best_step(run)
    if not run.saved_steps():
        raise UserError(f"{run} has no checkpoint yet")
    if step is None:
        step, content, damage = checkpoints.read_newest(run, [weights])
        if step is None:
            raise next(iter(damage.values()), UserError(f"{run} has no checkpoint yet"))
        for error in damage.values():
            console.warn(f"{error}; using step {step}")
    else:
        require_step(run, step)
        content = checkpoints.read(run, step, [weights])
    return SavedModel(about.settings, about.record, step, content, read_keys=run.read_keys)


def export(model: SavedModel, path: files.PathLike, half: bool = False) -> None:
    """With the record of its splits, which a model of an earlier release gains here."""
    keys = split_keys.of(model)
    model_file.write(path, dataclasses.replace(model, read_keys=lambda: keys if len(keys.train) else None), half)


def require_step(run: RunDirectory, step: int) -> None:
    if step not in (saved_steps := run.saved_steps()):
        others = f"at step {step}, only at {', '.join(map(str, saved_steps[::-1]))}" if saved_steps else "yet"
        raise UserError(f"{run} has no checkpoint {others}")


def _run_or_file(path: files.PathLike) -> RunDirectory | epath.Path:
    location = locate(path)
    if not location.exists():
        raise UserError(f"{path} does not exist{suggest(str(path), PACKAGED)}")
    if not location.is_dir():
        return location
    run = RunDirectory(location)
    if not run.exists():
        raise UserError(f"{run} is not a run directory: it needs config.json, run.json and checkpoints/")
    return run

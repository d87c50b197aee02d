"""Orbax checkpoints, with checksums, since Orbax itself restores a flipped bit without complaint.

One host does all the reading and writing: every host holds the same state.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from pixelcnn import console, files
from pixelcnn.errors import UserError, brief
from pixelcnn.storage import trees
from pixelcnn.storage.trees import Flat

ITEMS = ("raw", "ema", "training")
"""The weights, their average, and all else that resuming needs. Each can be read alone."""

_THIS_HOST = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})


class Damaged(UserError):
    """A checkpoint that cannot be read whole."""


def steps(directory: epath.Path) -> list[int]:
    """The steps that have a folder, whole or not, newest first."""
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def _handler() -> Any:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_THIS_HOST)


def read(directory: epath.Path, step: int, items: Iterable[str] = ITEMS) -> dict[str, Flat]:
    folder, found = directory / str(step), {}
    try:
        if not ocp.utils.is_checkpoint_finalized(folder):
            raise ValueError("it is unfinished")
        checksums = files.read_json(folder / "checksums" / "metadata")
        for item in items:
            with contextlib.closing(_handler()) as handler:
                found[item] = {
                    name.replace(".", "/"): np.asarray(x) for name, x in handler.restore(folder / item).items()
                }
            if trees.checksum(found[item]) != checksums[item]:
                raise ValueError(f"the checksum of '{item}' does not match")
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise whatever their parsers do
        raise Damaged(f"checkpoint {folder} is damaged: {brief(error)}") from error
    return found


def read_newest(
    directory: epath.Path, items: Iterable[str] = ITEMS
) -> tuple[int | None, dict[str, Flat], dict[int, Damaged]]:
    """The newest whole checkpoint's step and content, and what is wrong with each newer one."""
    damage: dict[int, Damaged] = {}
    for step in steps(directory):
        try:
            return step, read(directory, step, items), damage
        except Damaged as error:
            damage[step] = error
    return None, {}, damage


def set_aside(directory: epath.Path, step: int, why: Damaged) -> epath.Path:
    """Moves a damaged checkpoint out of the way, so that its step can be saved again."""
    names = (directory.parent / "damaged" / f"{step}-{attempt}" for attempt in itertools.count(1))
    target = next(name for name in names if not name.exists())
    files.write(target.parent / "README", "Checkpoints that could not be read. Nothing here is used or deleted.\n")
    (directory / str(step)).rename(target)
    console.warn(f"{why}; moved it to {target}")
    return target


@dataclasses.dataclass
class Retention(ocp.checkpoint_managers.PreservationPolicy):
    """Which checkpoints stay. Others go only once a newer one is whole."""

    newest: int
    every: int | None = None
    best: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        held = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(held)[-self.newest :], self.best}
        return [step in kept or bool(self.every and step % self.every == 0) for step in held]


class Writer:
    """Saves in the background."""

    def __init__(self, directory: epath.Path, retention: Retention) -> None:
        self._directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=retention,
            multiprocessing_options=_THIS_HOST,
            create=False,
            cleanup_tmp_directories=True,
            save_root_metadata=False,
        )
        handlers = {item: _handler() for item in ITEMS}
        handlers["checksums"] = ocp.JsonCheckpointHandler(multiprocessing_options=_THIS_HOST)
        self._manager = ocp.CheckpointManager(directory, options=options, item_handlers=handlers)

    def save(self, step: int, content: Mapping[str, Flat]) -> None:
        checksums = ocp.args.JsonSave({item: trees.checksum(content[item]) for item in ITEMS})
        items = {
            item: ocp.args.PyTreeSave({name.replace("/", "."): x for name, x in content[item].items()})
            for item in ITEMS
        }
        with self._reporting():
            self._manager.save(step, args=ocp.args.Composite(checksums=checksums, **items), force=True)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._reporting():
            self._manager.check_for_errors()

    def wait(self) -> None:
        with self._reporting():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._reporting():
            self._manager.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = next((text for text in _CAUSES if text in f"{error} {error.__cause__}"), brief(error))
            raise UserError(
                f"cannot save a checkpoint in {self._directory}: {cause}; "
                "earlier checkpoints are unharmed, and the same command resumes from them"
            ) from error


# TensorStore buries the operating system's words deep in its message.
_CAUSES = ("No space left on device", "Disk quota exceeded", "File too large", "Permission denied")

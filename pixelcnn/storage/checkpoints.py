"""Orbax checkpoints, with checksums, since Orbax itself restores a flipped bit without complaint.

One host does all the reading and writing: every host holds the same state.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from pixelcnn import console, files
from pixelcnn.errors import UserError, brief
from pixelcnn.storage import trees
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.storage.trees import Flat

ITEMS = ("raw", "ema", "training")
"""The weights, their average, and all else that resuming needs. Each can be read alone."""

_THIS_HOST = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
_ONE_SAVE_AT_A_TIME = threading.Lock()  # Orbax numbers its operations with one counter for the whole process


class Damaged(UserError):
    """A checkpoint that cannot be read whole."""


def _handler() -> Any:
    # Compressing floats saves 7% of the space, and doubles the time to save and to read.
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_THIS_HOST, use_compression=False)


def read(run: RunDirectory, step: int, items: Iterable[str] = ITEMS) -> dict[str, Flat]:
    folder, found = run.checkpoints / str(step), {}
    try:
        if not ocp.utils.is_checkpoint_finalized(folder):
            # Orbax says the same when a bucket fails to answer. This tells a missing mark from such a fault.
            (folder / "commit_success.txt").read_bytes()
        checksums = json.loads((folder / "checksums" / "metadata").read_bytes())
        for item in items:
            with contextlib.closing(_handler()) as handler, _for_reading(folder / item) as path:
                found[item] = {name.replace(".", "/"): np.asarray(x) for name, x in handler.restore(path).items()}
            if trees.checksum(found[item]) != (checksums.get(item) if isinstance(checksums, dict) else None):
                raise Damaged(f"the checksum of '{item}' does not match")
    except Exception as error:  # Orbax and TensorStore raise whatever their parsers do
        if _proves_damage(error):
            raise Damaged(f"checkpoint {folder} is damaged: {brief(error)}") from error
        raise UserError(
            f"cannot read checkpoint {folder}: {brief(error)}; nothing was changed, so try again, "
            "or move that folder away to use the checkpoint before it"
        ) from error
    return found


def _for_reading(item: epath.Path) -> contextlib.AbstractContextManager[epath.Path]:
    """Under a path with brackets, releases 1.0 and 1.1 wrote the host's own store and no index of all hosts' stores."""
    own = item / "ocdbt.process_0"
    if files.is_remote(item) or (item / "manifest.ocdbt").exists() or not own.is_dir():
        return files.plainly_named(item)
    return files.linked({path.name: path for path in (*item.iterdir(), *own.iterdir())})


def _proves_damage(error: BaseException) -> bool:
    """Whether the storage answered, and the answer was missing or wrong content. Any other fault may pass."""
    if isinstance(error, Damaged | FileNotFoundError | NotADirectoryError):
        return True
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | KeyError):  # metadata that is not Orbax's
        return True
    if status := re.search(r"\b([A-Z]+(?:_[A-Z]+)*): ", str(error)):  # TensorStore's messages start with one
        # These two stand for a chunk that does not decode, but also for some refusals of a server or a disk.
        if status[1] in ("FAILED_PRECONDITION", "INVALID_ARGUMENT"):
            return not re.search(r"HTTP|http_response|OS error|os_error", str(error))
        return status[1] in ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND")
    return error.__cause__ is not None and _proves_damage(error.__cause__)


def read_newest(
    run: RunDirectory, items: Iterable[str] = ITEMS
) -> tuple[int | None, dict[str, Flat], dict[int, Damaged]]:
    """The newest whole checkpoint's step and content, and what is wrong with each newer one."""
    damage: dict[int, Damaged] = {}
    for step in run.saved_steps():
        try:
            return step, read(run, step, items), damage
        except Damaged as error:
            damage[step] = error
    return None, {}, damage


def set_aside(run: RunDirectory, step: int, why: Damaged) -> epath.Path:
    """Moves a damaged checkpoint out of the way, so that its step can be saved again."""
    names = (run.path / "damaged" / f"{step}-{attempt}" for attempt in itertools.count(1))
    target = next(name for name in names if not name.exists())
    if not (note := target.parent / "README").exists():
        files.write(note, "Checkpoints that could not be read. Nothing here is used or deleted.\n")
    # In a bucket this copies each object and then deletes it. What a kill leaves is moved at the next start.
    (run.checkpoints / str(step)).rename(target)
    console.warn(f"{why}; moved it to {target}")
    return target


@dataclasses.dataclass
class Retention(ocp.checkpoint_managers.PreservationPolicy):
    """Which checkpoints stay. Others go only once a newer one is whole."""

    newest: int
    intervals: Sequence[int]  # of milestones
    best: int | None = None
    temporary: set[int] = dataclasses.field(default_factory=set)  # each stays only until the next save

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        held = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(set(held) - self.temporary)[-self.newest :], max(held, default=None), self.best}
        return [step in kept or any(step % every == 0 for every in self.intervals) for step in held]


class Writer:
    """Saves in the background. It reads its first checkpoint back, so that no job keeps saving what it cannot open."""

    def __init__(self, run: RunDirectory, retention: Retention) -> None:
        self._run, self._retention, self._has_read_back = run, retention, False
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: concurrent.futures.Future[None] | None = None

    def save(self, step: int, content: Mapping[str, Flat]) -> None:
        self.wait()
        self._saving = self._thread.submit(self._save, step, content)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        with self._thread:
            self.wait()

    def _save(self, step: int, content: Mapping[str, Flat]) -> None:
        try:
            self._write(step, content)
        except Exception as error:
            cause = next((text for text in _CAUSES if text in f"{error} {error.__cause__}"), brief(error))
            raise UserError(
                f"cannot save a checkpoint in {self._run.checkpoints}: {cause}; "
                "earlier checkpoints are unharmed, and the same command resumes from them"
            ) from error
        if not self._has_read_back:
            try:
                for item in ITEMS:  # one at a time, to bound the memory
                    read(self._run, step, [item])
            except UserError as error:
                raise UserError(f"the job stops, since it cannot read back what it has just saved: {error}") from error
            self._has_read_back = True

    def _write(self, step: int, content: Mapping[str, Flat]) -> None:
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._retention,
            multiprocessing_options=_THIS_HOST,
            create=False,
            save_root_metadata=False,
        )
        handlers = {item: _handler() for item in ITEMS}
        handlers["checksums"] = ocp.JsonCheckpointHandler(multiprocessing_options=_THIS_HOST)
        checksums = ocp.args.JsonSave({item: trees.checksum(content[item]) for item in ITEMS})
        items = {
            item: ocp.args.PyTreeSave({name.replace("/", "."): x for name, x in content[item].items()})
            for item in ITEMS
        }
        self._run.checkpoints.mkdir(parents=True, exist_ok=True)
        with (
            _ONE_SAVE_AT_A_TIME,
            files.plainly_named(self._run.checkpoints) as folder,
            ocp.CheckpointManager(folder, options=options, item_handlers=handlers) as manager,
        ):
            manager.save(step, args=ocp.args.Composite(checksums=checksums, **items), force=True)


# TensorStore buries the operating system's words deep in its message.
_CAUSES = ("No space left on device", "Disk quota exceeded", "File too large", "Permission denied")

"""The layout of a run directory, and its two JSON records."""

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import filelock
import safetensors.numpy

from pixelcnn import files
from pixelcnn.config import PATHS, Settings
from pixelcnn.data.held_out import SplitKeys
from pixelcnn.errors import UserError, brief, require_format
from pixelcnn.storage import records

FORMAT_VERSION = 1

_SECONDS_FOR_A_LOOK = 0.5  # a job waits this long for the lock, since `in_use` holds it for a moment
_STEP = r"(0|[1-9][0-9]*)"
_ARRAYS = r"data-[0-9a-f]{16}\.npz"
_OWN_FILE = re.compile(
    r"config\.json|run\.json|splits\.safetensors|metrics\.jsonl|heartbeat\.json|train\.log|training_images\.png|\.lock|events\.out\.tfevents\..*"
    rf"|{_ARRAYS}|(checkpoints|damaged|plugins)(/.*)?|samples(/{_STEP}\.(png|npy))?"
)


def is_own_file(name: str) -> bool:
    """Whether a run keeps something of its own at this path, which is relative to its directory."""
    return bool(_OWN_FILE.fullmatch(name))


def require_outside_runs(path: str) -> None:
    location = str(files.absolute(path))
    for name in {location, location if files.is_remote(location) else os.path.realpath(location)}:
        parts = name.split("/")
        for depth in range(3 if files.is_remote(name) else 1, len(parts)):
            folder, rest = "/".join(parts[:depth]) or "/", "/".join(parts[depth:])
            if is_own_file(rest) and RunDirectory(folder).exists():
                raise UserError(f"{path} would replace files of the run {folder}: choose another output")


class RunDirectory:
    """Names the files of a run. Making one of these touches nothing."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self.config_file = self.path / "config.json"
        self.record_file = self.path / "run.json"
        self.keys_file = self.path / "splits.safetensors"
        self.metrics_file = self.path / "metrics.jsonl"
        self.heartbeat_file = self.path / "heartbeat.json"
        self.log_file = self.path / "train.log"  # a sweep keeps the run's output here
        self.data_picture = self.path / "training_images.png"
        self.checkpoints = self.path / "checkpoints"

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        return self.config_file.exists() and self.record_file.exists()

    def sample_file(self, step: int, suffix: str = ".png") -> Any:
        return self.path / "samples" / f"{step}{suffix}"

    def record(self, data_keys: tuple[str, ...] = records.FOR_REPORTS + records.FOR_WEIGHTS) -> records.Record:
        record = files.read_json(self.record_file)
        require_format(record.get("format_version"), FORMAT_VERSION, self.record_file)
        return records.checked(record, self.record_file, data_keys)

    def settings(self) -> Settings:
        """Arrays that `pixelcnn.train` kept in the run move with it."""
        settings = records.checked_settings(files.read_json(self.config_file), self.config_file)
        name = os.path.basename(settings.dataset)
        is_kept = re.fullmatch(_ARRAYS, name) and not files.is_remote(self.path) and (self.path / name).exists()
        return settings.replace(dataset=str(self.path / name)) if is_kept else settings

    def copy_arrays(self, dataset: str) -> None:
        """If that data is arrays that `pixelcnn.train` kept in another run."""
        if re.fullmatch(_ARRAYS, name := os.path.basename(dataset)) and not files.is_remote(self.path):
            files.write(self.path / name, files.absolute(dataset).read_bytes())

    def read_keys(self) -> SplitKeys | None:
        try:
            return records.checked_keys(safetensors.numpy.load(self.keys_file.read_bytes()), self.keys_file)
        except FileNotFoundError:
            return None
        except safetensors.SafetensorError as error:
            raise UserError(f"{self.keys_file} is damaged: {brief(error)}") from error

    def write_keys(self, keys: SplitKeys) -> None:
        files.write(self.keys_file, safetensors.numpy.save(keys._asdict()))

    def require_unedited(self) -> None:
        """`config.json` must still say what the steps so far were taken with."""
        values = self.settings().fixed()
        for name, was in self.record().get("recipe", {}).items():
            if name != "cooldown_steps" and values.get(name, was) != was:
                self.refuse_edit(f"{name}={values[name]}, and the run was trained with {was}")

    def refuse_edit(self, difference: str) -> NoReturn:
        raise UserError(
            f"{self.config_file} was edited: it has {difference}. Restore it. "
            f"A branch can change the recipe: --resume={self} --step=N --workdir=NEW"
        )

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint's folder, whole or not, newest first."""
        return sorted(map(int, self._in_checkpoints(_STEP)), reverse=True)

    def has_progress(self) -> bool:
        """Whether there is a checkpoint or a line of the log to lose. A fine-tune's step 0 is no loss."""
        if any(self.saved_steps()):
            return True
        rows = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        return any(not row.startswith(b'{"step": 0,') for row in rows)

    def remove_unfinished_saves(self) -> None:
        """What a kill left. Orbax's own clean-up would also take other programs' temporary folders."""
        for path in () if files.is_remote(self.path) else Path(self.path).glob(".*.partial"):
            if is_own_file(path.name[1:].rsplit(".", 2)[0]):  # this job's heartbeat may lose one beat
                path.unlink(missing_ok=True)
        for name in self._in_checkpoints(rf"{_STEP}\.orbax-checkpoint-tmp(-[0-9]+)?"):
            (self.checkpoints / name).rmtree()

    def _in_checkpoints(self, pattern: str) -> list[str]:
        try:  # `is_dir` would take a bucket's refusal for an empty run
            return [path.name for path in self.checkpoints.iterdir() if re.fullmatch(pattern, path.name)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def require_run_or_unused(self) -> None:
        """Refuses a folder among another run's files, or one where something else has a name that the run needs."""
        require_outside_runs(str(self))
        if not self.path.is_dir():
            return
        if self.record_file.exists():
            self.record()
            return
        for name in ("config.json", "metrics.jsonl", "training_images.png", "checkpoints", "samples", "damaged"):
            path = self.path / name
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise UserError(f"{self} holds {name}, but has no run.json, so it is not a run: choose another workdir")

    def require_apart_from(self, data: str, data_files: Callable[[], Iterable[str]]) -> None:
        """A run inside a folder of data is left out of that data. So it cannot be that folder, or hold any of it."""
        here, data = Path(os.path.realpath(self.path)), os.path.realpath(os.path.expanduser(data))
        if files.is_remote(self.path) or not here.is_dir() or not here.is_relative_to(data):
            return
        if here == Path(data) or any(Path(os.path.realpath(name)).is_relative_to(here) for name in data_files()):
            raise UserError(f"the run's files in {self} would be mixed with the data in {data}: choose another workdir")

    def describe(self, settings: Settings, record: dict[str, Any]) -> None:
        recipe = {name: x for name, x in settings.defining().items() if name not in PATHS}
        files.write_json(self.record_file, {"format_version": FORMAT_VERSION, **record, "recipe": recipe})
        files.write_json(self.config_file, settings.to_dict())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the directory and keeps other jobs out of it. Buckets have no locks."""
        if files.is_remote(self.path):
            yield
            return
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"the run directory {self} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(_SECONDS_FOR_A_LOOK)
        except filelock.Timeout:
            raise UserError(f"another job is already running in {self}") from None
        with lock:
            yield

    def in_use(self) -> bool:
        """Whether a job holds the lock, which the system frees when the job dies. Looking writes nothing."""
        if files.is_remote(self.path):
            return False
        try:
            with open(self.path / ".lock", "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

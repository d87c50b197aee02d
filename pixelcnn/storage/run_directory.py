"""The layout of a run directory, and its two JSON records."""

import contextlib
from collections.abc import Iterator
from typing import Any

import filelock

from pixelcnn import files
from pixelcnn.config import Settings
from pixelcnn.errors import UserError, require_format

FORMAT_VERSION = 1


class RunDirectory:
    """Names the files of a run. Making one of these touches nothing."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self.config_file = self.path / "config.json"
        self.record_file = self.path / "run.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.log_file = self.path / "train.log"  # a sweep keeps the run's output here
        self.checkpoints = self.path / "checkpoints"

    def __str__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        return self.config_file.exists() and self.record_file.exists()

    def sample_file(self, step: int) -> Any:
        return self.path / "samples" / f"{step}.png"

    def record(self) -> dict[str, Any]:
        record = files.read_json(self.record_file)
        require_format(record.get("format_version"), FORMAT_VERSION, self.record_file)
        return record

    def settings(self) -> Settings:
        values = files.read_json(self.config_file)
        try:
            return Settings.of(values)
        except UserError as error:
            raise UserError(f"{self.config_file}: {error}") from error

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint's folder, whole or not, newest first."""
        try:  # `is_dir` would take a bucket's refusal for an empty run
            names = [path.name for path in self.checkpoints.iterdir()]
        except FileNotFoundError:
            return []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def continues_from(self, parent: str) -> bool:
        """Whether this is a fine-tune of that model which no longer needs it. The model may move on, or go."""
        return self.exists() and bool(self.saved_steps()) and self.settings().init_from == str(files.absolute(parent))

    def describe(self, settings: Settings, record: dict[str, Any]) -> None:
        files.write_json(self.record_file, {"format_version": FORMAT_VERSION, **record})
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
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another job is already running in {self}") from None
        with lock:
            yield

    def in_use(self) -> bool:
        if files.is_remote(self.path) or not self.path.is_dir():
            return False
        try:
            with self.locked():
                return False
        except UserError:
            return True

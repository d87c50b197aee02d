"""`metrics.jsonl`: one JSON object a line, each with a `step`."""

import json
import math
import os
from typing import Any

from etils import epath

from pixelcnn import files
from pixelcnn.errors import UserError

Line = dict[str, Any]


def read(path: epath.Path) -> list[Line]:
    """Every whole line. A kill, or a writer at work, may have left the last one torn."""
    rows = [row for row in path.read_bytes().splitlines() if row.strip()] if path.exists() else []
    lines = []
    for number, row in enumerate(rows, 1):
        try:
            line = json.loads(row)
        except ValueError:
            line = None
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
        elif number < len(rows):
            raise UserError(f"line {number} of {path} is not a JSON object with a step: mend or remove it")
    return lines


class MetricsLog:
    """Continues the file from a checkpoint's step, dropping what came after it."""

    def __init__(self, path: epath.Path, step: int) -> None:
        self._path = path
        self.lines = [line for line in read(path) if line["step"] <= step]
        self._rewrite()

    def append(self, line: Line) -> None:
        # JSON has no NaN or infinity.
        line = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
        self.lines.append(line)
        if files.is_remote(self._path):  # a bucket's objects cannot be appended to
            self._rewrite()
            return
        try:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from error

    def sync(self) -> None:
        """Makes the lines outlast a power cut, as the checkpoint that follows them will."""
        if not files.is_remote(self._path):
            with open(self._path, "ab") as file:
                os.fsync(file.fileno())

    def _rewrite(self) -> None:
        files.write(self._path, "".join(json.dumps(line) + "\n" for line in self.lines))

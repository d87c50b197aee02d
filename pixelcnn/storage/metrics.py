"""`metrics.jsonl`: one JSON object a line, each with a `step`."""

import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Required, TypedDict

import msgspec
from etils import epath

from pixelcnn.config import MAX_INT
from pixelcnn.errors import UserError
from pixelcnn.storage.logs import GrowingFile

Line = dict[str, Any]
Callback = Callable[[Line], object]

DIVERGED_BPD = 100  # a uniform guess costs 8, and a freshly initialised network about 10

_MARGIN = 0.025  # bits/dim, for one image
_MAX_LINE_BYTES = 2**20
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INT)]


class _Line(TypedDict, total=False):
    step: Required[_Count]
    train_bpd: float | None
    grad_norm: float | None
    images_per_second: float | None
    skipped_steps: _Count
    test_bpd: float | None
    test_bpd_fp32: float | None
    validation_bpd: float | None
    test_examples: _Count
    validation_examples: _Count


def has_diverged(score: float | None) -> bool:
    """Whether a test score can only come from weights that have blown up."""
    return score is None or not score < DIVERGED_BPD


def best_steps(lines: Iterable[Line]) -> list[int]:
    """The steps that have a validation score, best first. The test score never chooses anything.

    A few images can flatter a fine-tune, so it must beat step 0 by a margin, which falls with their number.
    """

    def rank(line: Line) -> tuple[float, int]:
        margin = 0 if line["step"] else _MARGIN / math.sqrt(line.get("validation_examples") or math.inf)
        return line["validation_bpd"] - margin, line["step"]

    return [step for _, step in sorted(rank(line) for line in lines if line.get("validation_bpd") is not None)]


def has_stalled(lines: Sequence[Line], patience: int | None) -> bool:
    """Whether that many evaluations have followed the lowest validation score."""
    scores = [math.inf if (x := line["validation_bpd"]) is None else x for line in lines if "validation_bpd" in line]
    return bool(scores and patience and len(scores) - 1 - scores.index(min(scores)) >= patience)


def scan(path: epath.Path) -> Iterator[Line]:
    """Every whole line, one at a time. A kill, or a writer at work, may have left the last one torn."""
    if not path.exists():
        return
    fault = None
    with io.BufferedReader(path.open("rb")) as file:  # a bucket's own readline takes no limit
        for number, row in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
            if not row.strip():
                continue
            if fault:
                raise UserError(f"{fault}: mend or remove it")
            try:
                line = json.loads(row)
                msgspec.convert(line, _Line)
            except (ValueError, RecursionError) as error:
                fault = f"line {number} of {path} is not a JSON object with a step and numbers ({error})"
            else:
                yield line


def read(path: epath.Path) -> list[Line]:
    return list(scan(path))


class MetricsLog:
    """Continues the file from a checkpoint's step, dropping what came after it. `callback` gets each new line."""

    def __init__(self, path: epath.Path, step: int, callback: Callback | None = None) -> None:
        self.lines, self._callback = [line for line in scan(path) if step and line["step"] <= step], callback
        self._file = GrowingFile(path, b"".join(map(_encoded, self.lines)))
        self._file.upload()

    def append(self, line: Line) -> None:
        # JSON has no NaN or infinity.
        line = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
        self.lines.append(line)
        self._file.append(_encoded(line))
        self._file.upload()
        if self._callback:
            self._callback(json.loads(_encoded(line)))  # a copy, as a reader of the file would get it

    def sync(self) -> None:
        self._file.sync()


def _encoded(line: Line) -> bytes:
    return f"{json.dumps(line)}\n".encode()

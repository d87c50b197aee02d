"""An array in a file, which is read when its rows are asked for."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Array:
    """An array in a file.

    Attributes:
        rows: reads the given indices of the first axis, which must rise. A mapped array takes a slice too.
        mapped: whether reading rows in any order is quick.
        axes: their order, if the format settles it; or "?" if even which axis counts the images is in doubt.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[Any], np.ndarray]
    mapped: bool = False
    axes: str | None = None

    @classmethod
    def of(cls, array: np.ndarray, axes: str | None = None) -> "Array":
        return cls(array.shape, array.dtype, array.__getitem__, axes=axes)

    def whole(self) -> np.ndarray:
        return self.rows(np.arange(self.shape[0]))


Arrays = dict[str, Array]
_open = threading.local()


def held(load: Callable[[], Any]) -> Any:
    """`load()`, remembered until another loader is used. So only one shard is in memory at a time."""
    if getattr(_open, "load", None) is not load:
        _open.load = _open.content = None
        _open.content, _open.load = load(), load
    return _open.content


def in_runs(read: Callable[[int, int], np.ndarray], indices: np.ndarray) -> np.ndarray:
    """Rows at rising indices, from a reader of consecutive ones."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return np.concatenate([read(int(run[0]), int(run[-1]) + 1) for run in runs])

"""A file of the user's, on disk or inside an archive."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pixelcnn.errors import UserError, brief, is_storage_fault

MANIFEST = "prepared.json"
MOST_COMPRESSION = 1032  # of deflate, which zip, gzip, MATLAB and HDF5 use
_SIGNS = {
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data: run `git lfs pull`",
    rb"\s*<(!doctype|html|\?xml)": "it is a web page, as a failed download leaves",
    rb"$": "it is empty",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """One file, which may be inside an archive."""

    place: object  # the folder or archive
    name: str  # from there, with slashes
    _open: Callable[[str], IO[bytes]]
    _size: Callable[[str], int]

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2].lower()

    def is_at(self, path: Path) -> bool:
        """Whether the path names this very file, and not a folder or an archive that holds it."""
        return str(self) == f"{path.parent}/{path.name}"

    def renamed(self, name: str) -> "Entry":
        return self if name == self.name else Entry(self.place, name, lambda _: self.open(), lambda _: self.size)

    @property
    def size(self) -> int:
        return self._size(self.name)

    def open(self) -> IO[bytes]:
        return self._open(self.name)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    @contextlib.contextmanager
    def reading(self, kind: str) -> Iterator[None]:
        """Turns whatever a library raises into a message that names this file. A damaged file can raise anything."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            start = b"?"
            with contextlib.suppress(Exception), self.open() as file:
                start = file.read(64)
            if is_storage_fault(error) and getattr(error, "filename", None):
                raise UserError(f"cannot read {self}: {brief(error)}") from error
            cause = next((why for sign, why in _SIGNS.items() if re.match(sign, start, re.IGNORECASE)), brief(error))
            raise UserError(f"{self} is not {kind}: {cause}") from error


def on_disk(root: Path, names: list[str]) -> list[Entry]:
    def open_file(name: str) -> IO[bytes]:
        return open(os.path.join(root, name), "rb")  # pathlib is slow for a folder of many small pictures

    def size(name: str) -> int:
        return os.path.getsize(os.path.join(root, name))

    return [Entry(root, name, open_file, size) for name in names]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_in(name: str, part: str) -> bool:
    """Whether a name is that part, or is inside it. A part that ends in * stands for the names that begin with it."""
    return name.startswith(part[:-1]) if part.endswith("*") else f"{name}/".startswith(f"{part.rstrip('/')}/")

"""The one gate that every command's outputs pass, before the command does any work.

An argument that names a file has one of the classes below as its type. That is how the gate knows it.
"""

import argparse
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pixelcnn.errors import UserError

if TYPE_CHECKING:
    from pixelcnn.data.entries import Entry

_FORMATS = {".csv", ".html", ".htm", ".json", ".npy", ".npz", ".safetensors", ".pdf", ".pxc", ".svg", ".xlsx"}
_FORMATS |= {".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp"}


class Input(str):
    """A file or folder that the command reads."""

    def files(self) -> Iterator[str]:
        """Every file that reading it may open. A run's own files are protected whether or not they are read."""
        yield self


class Tree(Input):
    """A file, or all the files in a folder."""

    def entries(self) -> tuple[list["Entry"], list[str]]:
        """And the names of what is hidden, or is a run or prepared data."""
        from pixelcnn.data import entries, folders

        path = Path(self).expanduser()
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"{self} is not a local file or folder")
        return folders.files_in(path) if path.is_dir() else (entries.on_disk(path.parent, [path.name]), [])

    def files(self) -> Iterator[str]:
        yield from map(str, self.entries()[0])


class Data(Input):
    """A data set, by name or by path."""

    def files(self) -> Iterator[str]:
        from pixelcnn.data.dataset import files_of

        yield from files_of(self)


class Model(Input):
    """A run directory, a model file or a packaged model, and with it the data that it was trained on."""

    def files(self) -> Iterator[str]:
        from pixelcnn.storage.models import describe, locate

        yield str(locate(self))
        for dataset in describe(self).settings.datasets().values():
            yield from Data(dataset).files()


class Output(str):
    """A file that the command writes. `suffixes` are the endings of its format."""

    suffixes: tuple[str, ...] = ()

    def require_fitting_name(self) -> None:
        suffix = Path(self).suffix.lower()
        if suffix in _FORMATS and suffix not in self.suffixes:
            raise UserError(f"{self} would hold {self.suffixes[0]} content: end its name with {self.suffixes[0]}")

    def files(self) -> list[str]:
        """The files that writing it would create or replace."""
        return [self]


class Csv(Output):
    suffixes = (".csv",)


class Html(Output):
    suffixes = (".html", ".htm")


class Npy(Output):
    suffixes = (".npy",)


class Json(Output):
    suffixes = (".json",)


class Table(Output):
    def require_fitting_name(self) -> None:
        if not self.lower().endswith((".md", ".tex")):
            raise UserError(f"the table's name must end in .md or .tex, and {self} does not")


class ModelFile(Output):
    def require_fitting_name(self) -> None:
        """Keeps arguments given in the wrong order from overwriting a checkpoint."""
        if not self.endswith(".safetensors"):
            raise UserError(f"the output's name must end in .safetensors, and {self} does not")


class Folder(Output):
    """Of several files. The command sets `names`, or calls `name_files`, once it has read its input."""

    names: Sequence[str] = ()

    def require_fitting_name(self) -> None:
        if os.path.isfile(self) or (Path(self).suffix.lower() in _FORMATS and not self.endswith("/")):
            raise UserError(f"{self} must be a folder, since there are several files to write")

    def files(self) -> list[str]:
        return [os.path.join(self, name) for name in self.names]

    def is_folder(self) -> bool:
        return True


class Pictures(Folder):
    """A grid, an array, or a folder. Its files are numbered unless it has `names`."""

    def require_fitting_name(self) -> None:
        if not self.is_folder() and Path(self).suffix.lower() not in (".png", ".npy"):
            raise UserError(f"the output must be a .png, a .npy or a folder, not {self} (end a folder's name with /)")

    def files(self) -> list[str]:
        if not self.is_folder():
            return [self]
        earlier = (path.name for path in Path(self).expanduser().glob("*.png") if re.fullmatch(r"\d{5,}", path.stem))
        return super().files() or [os.path.join(self, name) for name in sorted({"00000.png", *earlier})]

    def is_folder(self) -> bool:
        from pixelcnn.storage.pictures import is_folder

        return is_folder(self)


class OneOrFolder(Output):
    """A file for a file, and a folder for a folder. `pair_files` settles which."""

    names: Sequence[str] | None = None

    def require_fitting_name(self) -> None:
        pass

    def files(self) -> list[str]:
        return [] if self.names is None else [os.path.join(self, name) for name in self.names] or [self]


class PreparedData(Output):
    """A folder that holds nothing else."""

    def require_fitting_name(self) -> None:
        from pixelcnn.data import prepared

        if "://" in self:
            raise UserError(f"{self} must be a local folder, since its files are memory-mapped")
        prepared.require_free(Path(self).expanduser())

    def files(self) -> list[str]:
        from pixelcnn.data.entries import MANIFEST

        return [os.path.join(self, MANIFEST)]


def check(arguments: argparse.Namespace) -> None:
    """Refuses an output that cannot be written, or that would replace an input, a run's file or another output."""
    from pixelcnn.storage.run_directory import require_outside_runs

    values = [x for value in vars(arguments).values() for x in (value if isinstance(value, list) else [value])]
    inputs, outputs = [x for x in values if isinstance(x, Input)], [x for x in values if isinstance(x, Output)]
    targets: dict[Any, Output] = {}
    for output in outputs:
        output.require_fitting_name()
        if any(_identity(output) == _identity(source) for source in inputs):
            raise UserError(f"{output} is both read and written: choose another output")
        for path in output.files():
            _require_writable(path)
            require_outside_runs(path)
            if (other := targets.setdefault(_identity(path), output)) is not output:
                raise UserError(f"the outputs {other} and {output} are the same file")
    if any(_absolute(path).exists() for output in outputs for path in output.files()):  # or nothing can be lost
        for path in (path for source in inputs for path in source.files()):
            if clash := targets.get(_identity(path)):
                raise UserError(f"{clash} would replace {path}, an input: choose another output")


def name_files(arguments: argparse.Namespace, folder: Folder, images: Any) -> None:
    """Names a folder's pictures after the images. Those are the user's own names, so no file of theirs may have one."""
    from pixelcnn.storage import pictures

    folder.names = pictures.file_names(images)
    check(arguments)
    require_no_picture_of_theirs(folder.files() if folder.is_folder() else ())


def require_no_picture_of_theirs(targets: Sequence[str]) -> None:
    from pixelcnn.storage import pictures

    for path in targets:
        if _absolute(path).exists() and not pictures.is_ours(path):
            raise UserError(f"{path} exists, and pixelcnn did not write it: choose another folder")


def pair_files(
    arguments: argparse.Namespace, is_wanted: Callable[["Entry"], bool], kind: str
) -> tuple[list["Entry"], list[str]]:
    """For a `Tree` called `source` and a `OneOrFolder` called `output`: the files to read, and where each goes."""
    from pixelcnn import console
    from pixelcnn.data.source import some_of
    from pixelcnn.storage import pictures

    source, output, (entries, skipped) = arguments.source, arguments.output, arguments.source.entries()
    [suffix], is_folder = output.suffixes, Path(source).expanduser().is_dir()
    if is_folder:
        if others := [entry.name for entry in entries if not is_wanted(entry)] + skipped:
            console.say(f"Left out, being hidden or no {kind}: {some_of(others)}.")
        if not (entries := [*filter(is_wanted, entries)]):
            raise UserError(f"{source} holds no {kind}")
    if is_folder or output.endswith("/") or _absolute(output).is_dir():
        Folder(output).require_fitting_name()
        output.names = pictures.names_after([entry.name for entry in entries], suffix)
    elif output.lower().endswith(suffix):  # which keeps arguments in the wrong order from overwriting the source
        output.names = ()
    else:
        raise UserError(f"the output's name must end in {suffix}, and {output} does not")
    check(arguments)
    return entries, output.files()


def warn_if_inside(output: str, *datasets: str | None) -> None:
    from pixelcnn import console
    from pixelcnn.data import folders

    for data in filter(None, datasets):
        if folders.would_hold(data, output):
            console.warn(f"{output} is inside {data}, so its pictures will be read as part of that data")


def check_workdir(path: str) -> None:
    """The gate for a run directory, whose name comes from the settings and not from one flag."""
    from pixelcnn.storage.run_directory import RunDirectory

    RunDirectory(path).require_run_or_unused()


def _absolute(path: str) -> Any:
    from pixelcnn import files  # here, so that `--help` stays quick

    return files.absolute(path)


def _identity(path: str) -> object:
    """The same for two names of one file, through symbolic and hard links."""
    location = str(_absolute(path))
    if "://" in location:
        return location
    try:
        status = os.stat(location)
    except OSError:
        return os.path.realpath(location)
    return status.st_dev, status.st_ino


def _require_writable(path: str) -> None:
    if "://" in path:
        return
    target = Path(_absolute(path))
    if target.is_dir():
        raise UserError(f"cannot write {path}: it is a folder")
    if target.exists() and not target.is_file():
        raise UserError(f"cannot write {path}: it is not an ordinary file")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"cannot write {path}: {folder} is not a folder that can be written to")

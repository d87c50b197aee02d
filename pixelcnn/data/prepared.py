"""The memory-mapped form that `pixelcnn prepare` writes. docs/formats.md describes it."""

import concurrent.futures
import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import numpy as np
from rich import filesize

from pixelcnn import console, files
from pixelcnn.data.entries import MANIFEST, on_disk
from pixelcnn.data.readers import numpy_files, pixels
from pixelcnn.data.readers.stored import Array
from pixelcnn.data.source import SPLITS, Source
from pixelcnn.data.split import Images, Keys, Split, as_labels, keys_of
from pixelcnn.errors import UserError, brief, require_format

FORMAT_VERSION = 3


class _Part(msgspec.Struct):
    """Version 2 added `dtype` and `has_sizes`, and version 3 `has_keys` and `has_grey`."""

    shape: tuple[int, int, int, int]
    has_labels: bool
    has_names: bool
    dtype: Literal["uint8", "uint16"] = "uint8"
    has_sizes: bool = False
    has_keys: bool = False
    has_grey: bool = False


class _Facts(TypedDict):
    hash: str
    test_hash: str
    test_in_train: int
    validation_in_train: int
    prepared: str


class _Manifest(msgspec.Struct):
    splits: dict[Literal["train", "validation", "test"], _Part]
    classes: list[str]
    values: Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=65535)]], msgspec.Meta(min_length=1)]
    file_kinds: dict[str, int]
    facts: _Facts


def read(folder: Path) -> Source:
    content = files.read_json(files.absolute(folder / MANIFEST))
    require_format(content.get("format_version"), FORMAT_VERSION, folder / MANIFEST)
    if content.get("complete") is not True:
        raise UserError(f"{folder} is not whole: `pixelcnn prepare` did not finish, so run it again")
    try:
        manifest = msgspec.convert(content, _Manifest)
        splits = {str(name): _split(folder, name, part) for name, part in manifest.splits.items()}
        source = Source.of({"train": splits["train"]} | splits, manifest.classes, file_kinds=manifest.file_kinds)
    except (msgspec.ValidationError, KeyError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({brief(error)}): prepare the data again") from error
    return dataclasses.replace(source, layout="prepared data", values=manifest.values, facts=manifest.facts)


def _split(folder: Path, name: str, part: _Part) -> Split:
    def array(suffix: str, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        [entry] = on_disk(folder, [f"{name}{suffix}.npy"])
        if (found := numpy_files.npy(entry)).shape != shape:
            raise UserError(f"{entry} has shape {found.shape}, not {shape}: prepare the data again")
        if dtype and found.dtype != dtype:
            raise UserError(f"{entry} holds {found.dtype}, not {dtype}: prepare the data again")
        return found

    count, where = part.shape[0], f"{folder}/{name}.npy"
    if part.has_sizes:
        sizes = array("_sizes", (count, 2), "int64").whole()
        starts = np.cumsum([0, *sizes.prod(axis=1) * part.shape[3]])
        images = _of_several_sizes(array("", (int(starts[-1]),), part.dtype), starts, sizes, part)
    else:
        images = pixels.as_images(array("", part.shape, part.dtype), where, "nhwc")
    labels = as_labels(array("_labels", (count,)).whole(), count, where) if part.has_labels else None
    names = np.load(folder / f"{name}_names.npy", "r") if part.has_names and array("_names", (count,)) else None
    keys = array("_keys", (count,), "uint64").whole().__getitem__ if part.has_keys else None
    grey = array("_grey", (count,), "bool").whole() if part.has_grey else None
    return dataclasses.replace(images, labels=labels, names=names, read_keys=keys, grey=grey)


def _of_several_sizes(values: Array, starts: np.ndarray, sizes: np.ndarray, part: _Part) -> Split:
    """The images' values lie one after another. Each is a view of the file, so a crop reads only its own rows."""

    def read(indices: np.ndarray) -> Images:
        each = [values.rows(slice(starts[i], starts[i + 1])).reshape(*sizes[i], -1) for i in indices]
        return each[0][None] if len(each) == 1 else np.stack(each)

    return Split(read, part.shape[1:], np.arange(len(sizes)), sizes=sizes, dtype=np.dtype(part.dtype).type)


def require_free(folder: Path) -> None:
    """A run may be reading whole prepared data, so only an unfinished attempt is ever replaced."""
    if (folder / MANIFEST).exists():
        if files.read_json(files.absolute(folder / MANIFEST)).get("complete") is not False:
            raise UserError(f"{folder} already holds prepared data: delete it, or choose another folder")
    elif folder.exists() and (not folder.is_dir() or any(not x.name.startswith(".") for x in folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder: choose another")


@contextlib.contextmanager
def attempt(folder: Path) -> Iterator[None]:
    """Marks the folder as unfinished. The arrays of a failed attempt are removed, since they may fill the disk."""

    def remove_arrays() -> None:
        for name in SPLITS:
            for suffix in ("", "_labels", "_names", "_sizes", "_keys", "_grey"):
                (folder / f"{name}{suffix}.npy").unlink(missing_ok=True)

    require_free(folder)
    remove_arrays()
    files.write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "complete": False})
    try:
        yield
    except Exception as error:
        remove_arrays()
        if isinstance(error, OSError):
            raise UserError(f"cannot write {folder}: {error.strerror or error}") from error
        raise


def write_arrays(source: Source, folder: Path) -> Source:
    """Gives the source as the new files hold it. Nothing opens the folder until `finish` has been called."""
    needed = sum(split.nbytes for split in source.splits.values())
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(f"the images take {filesize.decimal(needed)}, and {folder} has {filesize.decimal(free)} free")
    with console.progress("preparing images", sum(map(len, source.splits.values()))) as advance:
        for name, split in source.splits.items():
            keys = _write_images(split, folder / f"{name}.npy", advance)
            names = split.names is not None and np.array([os.fsencode(split.name(i)) for i in range(len(split))])
            sizes = split.sizes is not None and split.each_size().astype(np.int64)
            arrays = {"labels": split.labels, "names": names, "sizes": sizes, "keys": keys, "grey": split.grey}
            for suffix, array in arrays.items():
                if isinstance(array, np.ndarray):
                    with files.replacing(folder / f"{name}_{suffix}.npy") as file:
                        np.save(file, array)
    return dataclasses.replace(
        source, splits={name: _split(folder, name, _part(x)) for name, x in source.splits.items()}
    )


def finish(source: Source, facts: Any, folder: Path) -> None:
    parts: Any = {name: _part(split) for name, split in source.splits.items()}
    manifest = _Manifest(
        parts, list(source.classes), source.values, dict(source.file_kinds), msgspec.convert(facts, _Facts)
    )
    content = {"format_version": FORMAT_VERSION, "complete": True, **msgspec.to_builtins(manifest)}
    files.write_json(folder / MANIFEST, content)


def _part(split: Split) -> _Part:
    shape, dtype = (len(split), *split.shape), np.dtype(split.dtype).name
    labels, names, sizes, grey = (x is not None for x in (split.labels, split.names, split.sizes, split.grey))
    return _Part(shape, labels, names, dtype, sizes, True, grey)  # type: ignore[arg-type]


def _write_images(split: Split, path: Path, advance: Any) -> Keys:
    """One thread writes each chunk while the next is decoded. It gives the keys, which need no second pass."""
    dtype, keys = np.dtype(split.dtype), []
    shape = (len(split), *split.shape) if split.sizes is None else (split.nbytes // dtype.itemsize,)
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    with path.open("wb") as file, concurrent.futures.ThreadPoolExecutor(1) as writer:
        writing: concurrent.futures.Future[Any] = writer.submit(np.lib.format.write_array_header_1_0, file, header)
        for chunk in split.chunks():
            writing.result()
            writing = writer.submit(lambda images: file.write(np.ascontiguousarray(images).data), chunk)
            keys += [] if split.read_keys else [keys_of(chunk)]
            advance(len(chunk))
        writing.result()
        file.flush()
        os.fsync(file.fileno())
    return np.concatenate(keys) if keys else split.keys

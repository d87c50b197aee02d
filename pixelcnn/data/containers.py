"""A reader for each kind of file that holds arrays. Each gives the arrays by name, and reads them when asked."""

import dataclasses
import functools
import gzip
import math
import struct
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from pixelcnn.data import pickles
from pixelcnn.data.entries import MOST_COMPRESSION, Entry, open_zip
from pixelcnn.errors import UserError

_WHOLE_BYTES = 2**28  # a larger array in a zip file is read as a stream

# What NumPy 1 and 2 name when they pickle an array, under any protocol.
_NUMPY = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype, "_codecs.encode": str.encode} | {
    f"numpy.{core}.{name}": np.empty(0).__reduce_ex__(protocol)[0]
    for core in ("core", "_core")
    for name, protocol in (("multiarray._reconstruct", 2), ("numeric._frombuffer", 5))
}


@dataclasses.dataclass(frozen=True)
class Array:
    """An array in a file.

    Attributes:
        rows: reads the given indices of the first axis, which must rise.
        mapped: whether reading rows in any order is quick.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[np.ndarray], np.ndarray]
    mapped: bool = False

    @classmethod
    def of(cls, array: np.ndarray) -> "Array":
        return cls(array.shape, array.dtype, array.__getitem__)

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


def npy(entry: Entry) -> Array:
    kind = "a whole .npy file of numbers"
    if isinstance(entry.place, Entry):
        return _stored(entry, kind, entry.open, entry.size)
    with entry.reading(kind), entry.open() as file:
        shape, _, dtype = _header(file, entry.size)

    def rows(indices: np.ndarray) -> np.ndarray:
        # A new mapping for each read, so that the pages already seen do not pile up in this process.
        with entry.reading(kind):
            mapped = np.lib.format.open_memmap(str(entry), mode="r")
            if (mapped.shape, mapped.dtype) != (shape, dtype):
                raise UserError(f"{entry} changed while it was read: run the command again")
            return np.asarray(mapped[indices])

    return Array(shape, dtype, rows, mapped=True)


def npz(entry: Entry) -> Arrays:
    kind = "a whole .npz file of numbers"
    archive = functools.partial(open_zip, entry)
    if not isinstance(entry.place, Entry):  # or else it takes a temporary file while it is open
        archive = functools.cache(archive)  # type: ignore[assignment]
    with entry.reading(kind):
        members = {member.filename: member.file_size for member in archive().infolist()}
    return {
        name.removesuffix(".npy"): _stored(entry, kind, functools.partial(lambda x: archive().open(x), name), size)
        for name, size in members.items()
        if name.endswith(".npy")
    }


def _stored(entry: Entry, kind: str, open_file: Callable[[], IO[bytes]], size: int) -> Array:
    """An array in NumPy's format that cannot be mapped."""
    with entry.reading(kind), open_file() as file:
        (shape, fortran, dtype), start = _header(file, size, objects=True), file.tell()
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def load() -> np.ndarray:
        with open_file() as file:
            return np.lib.format.read_array(file)

    def stream(first: int, stop: int) -> np.ndarray:
        file, position = held(open_file), start + first * row_bytes
        if file.tell() > position:
            file.seek(0)
        while file.read(min(position - file.tell(), 2**24)):  # seeking forward would switch off the zip's checksum
            pass
        return np.frombuffer(file.read((stop - first) * row_bytes), dtype).reshape(stop - first, *shape[1:])

    def rows(indices: np.ndarray) -> np.ndarray:
        with entry.reading(kind):
            return held(load)[indices] if fortran or size <= _WHOLE_BYTES else _in_runs(stream, indices)

    return Array(shape, dtype, rows)


def _header(file: IO[bytes], size: int, objects: bool = False) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, order and type, once the file has proved large enough to hold it."""
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject and not objects:
        raise ValueError("it holds Python objects")
    if min(shape, default=0) < 0 or (not dtype.hasobject and math.prod(shape) * dtype.itemsize > size - file.tell()):
        raise ValueError(f"it is too short for its shape {shape}")
    return shape, fortran, dtype


def _in_runs(read: Callable[[int, int], np.ndarray], indices: np.ndarray) -> np.ndarray:
    """Rows at rising indices, from a reader of consecutive ones."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return np.concatenate([read(int(run[0]), int(run[-1]) + 1) for run in runs])


def idx(entry: Entry) -> Array:
    """MNIST's format: two zeros, a type, the number of axes, their lengths, and then the values."""
    with entry.reading("a whole idx file of bytes"):
        content = entry.read()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content  # browsers unpack some
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not begin as one")
        shape, start = struct.unpack_from(f">{content[3]}I", content, 4), 4 + 4 * content[3]
        if math.prod(shape) != len(content) - start:
            raise ValueError(f"its header says {shape}, and it holds {len(content) - start:,} values")
        return Array.of(np.frombuffer(content, np.uint8, offset=start).reshape(shape))


def cifar_binary(entry: Entry, label_bytes: int) -> Arrays:
    """Each record is its labels, of which the last is the finest, and then three planes of 32x32."""
    with entry.reading("a CIFAR file"):
        content, length = entry.read(), label_bytes + 3 * 32 * 32
        if not content or len(content) % length:
            raise ValueError(f"it is cut short: {len(content):,} bytes are not whole {length}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, length)
    return {"data": Array.of(records[:, label_bytes:]), "labels": Array.of(records[:, label_bytes - 1])}


def unpickled(entry: Entry) -> dict[str, Any]:
    with entry.reading("a whole pickle of arrays"), entry.open() as file:
        return {key.decode() if isinstance(key, bytes) else key: x for key, x in pickles.load(file, _NUMPY).items()}


def pickled_batch(entry: Entry) -> Arrays:
    """The Python editions of CIFAR and of downsampled ImageNet."""
    load = functools.partial(unpickled, entry)
    with entry.reading("a batch of images"):
        batch = held(load)
        if not isinstance(batch.get("data"), np.ndarray) or batch["data"].nbytes > entry.size:
            raise ValueError("it has no whole array named data")
        found = {"data": Array(batch["data"].shape, batch["data"].dtype, lambda indices: held(load)["data"][indices])}
        labels = batch.get("fine_labels", batch.get("labels"))
        return found if labels is None else found | {"labels": Array.of(np.fromiter(labels, np.int64))}


def matlab(entry: Entry) -> Arrays:
    """MATLAB counts images along the last axis. Shapes that fit only NumPy's order are left as they are."""
    import scipy.io

    with entry.reading("a whole MATLAB file"), entry.open() as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:
            raise UserError(f"{entry} is in MATLAB's version 7.3: save it with -v7, or as .npy")
        if sum(math.prod(shape) for _, shape, _ in scipy.io.whosmat(file)) > entry.size * MOST_COMPRESSION:
            raise ValueError("it is too short for the shapes that it states")
        file.seek(0)
        found = {name: x for name, x in scipy.io.loadmat(file).items() if isinstance(x, np.ndarray)}

    def arranged(x: np.ndarray) -> np.ndarray:
        if x.ndim == 2 and 1 in x.shape:  # labels, which are often doubles
            return x.ravel().astype(int) if x.dtype.kind == "f" and (x % 1 == 0).all() else x.ravel()
        images_last = x.shape[2] in (1, 3) if x.ndim == 4 else x.ndim == 3 and x.shape[2] not in (x.shape[1], 3)
        return np.moveaxis(x, -1, 0) if images_last else x

    return {name: Array.of(arranged(x)) for name, x in found.items()}


def hdf5(entry: Entry) -> Arrays:
    try:
        import h5py
    except ImportError as error:
        raise UserError(f"reading {entry} needs the 'hdf5' extra: run `pip install h5py`") from error
    kind = "a whole HDF5 file"

    def datasets(group: Any) -> Iterator[Any]:
        names: list[str] = []
        group.visit(names.append)  # it follows no link to another file
        return (x for name in names if isinstance(x := group[name], h5py.Dataset) and x.shape and not x.external)

    def array(dataset: Any) -> Array:
        if dataset.ndim > 2 and dataset.nbytes > dataset.id.get_storage_size() * MOST_COMPRESSION:
            raise ValueError(f"it holds too little for the shape {dataset.shape} of {dataset.name}")

        def rows(indices: np.ndarray) -> np.ndarray:
            with entry.reading(kind):
                return _in_runs(lambda first, stop: dataset[first:stop], indices)

        return Array(dataset.shape, dataset.dtype, rows)

    with entry.reading(kind):
        file = h5py.File(entry.open() if isinstance(entry.place, Entry) else str(entry), "r", locking=False)
        return {dataset.name[1:]: array(dataset) for dataset in datasets(file)}

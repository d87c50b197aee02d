"""TensorFlow's checkpoint container: a sorted table that points into files of raw tensors."""

import re
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
from tensorboardX.proto.tensor_shape_pb2 import TensorShapeProto

from pixelcnn.errors import UserError

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM = range(1, 7)  # the fields of a tensor's entry
_FLOAT32 = 1


def find_prefix(path: Path) -> str | None:
    """The checkpoint's prefix, given that or one of its files."""
    prefix = re.sub(r"\.(index|meta|data-\d{5}-of-\d{5})$", "", str(path))
    if Path(f"{prefix}.index").is_file():
        return prefix
    if prefix != str(path) and path.is_file():
        raise UserError(f"{prefix}.index is missing, and a TensorFlow checkpoint needs both of its files")
    return None


def read(prefix: str) -> dict[str, np.ndarray]:
    """The float32 variables."""
    entries = {name: _fields(value) for name, value in _table(Path(f"{prefix}.index"))}
    count = entries.pop("")[1]  # the header's first field
    shards = [Path(f"{prefix}.data-{shard:05d}-of-{count:05d}") for shard in range(count)]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise UserError(f"{missing[0]} is missing, and a TensorFlow checkpoint needs both of its files")
    contents, tensors = [shard.read_bytes() for shard in shards], {}
    for name, entry in entries.items():
        shard, start = entry.get(_SHARD, 0), entry.get(_OFFSET, 0)
        data = contents[shard][start : start + entry.get(_SIZE, 0)]
        if entry[_TYPE] == _FLOAT32:
            if _masked_crc(data) != entry.get(_CHECKSUM, 0):
                raise UserError(f"{shards[shard]} is cut short or damaged at the variable {name}")
            shape = [dim.size for dim in TensorShapeProto.FromString(entry.get(_SHAPE, b"")).dim]
            tensors[name] = np.frombuffer(data, "<f4").reshape(shape)
    return tensors


def _table(path: Path) -> Iterator[tuple[str, bytes]]:
    table = path.read_bytes()
    if not table.endswith(_MAGIC):
        raise UserError(f"{path} is cut short, or is not a TensorFlow checkpoint's index")

    def block(offset: int, size: int) -> Iterator[tuple[str, bytes]]:
        """Each key is stored as what it adds to a prefix of the key before."""
        end = offset + size
        if table[end] != 0 or _masked_crc(table[offset : end + 1]) != _fixed32(table, end + 1):
            raise UserError(f"{path} is damaged or compressed")
        key, end = b"", end - 4 - 4 * _fixed32(table, end - 4)
        while offset < end:
            (shared, new, length), offset = _varints(table, offset, 3)
            key = key[:shared] + table[offset : offset + new]
            yield key.decode(errors="replace"), table[offset + new : offset + new + length]
            offset += new + length

    for _, handle in block(*_varints(table, len(table) - _FOOTER_BYTES, 4)[0][2:]):
        yield from block(*_varints(handle, 0, 2)[0])


def _fields(message: bytes) -> dict:
    """A protobuf message's fields by number. Those that are zero are absent."""
    fields: dict[int, int | bytes] = {}
    at = 0
    while at < len(message):
        (tag,), at = _varints(message, at, 1)
        if tag & 7 == 5:
            fields[tag >> 3], at = _fixed32(message, at), at + 4
            continue
        (value,), at = _varints(message, at, 1)
        fields[tag >> 3], at = (message[at : at + value], at + value) if tag & 7 == 2 else (value, at)
    return fields


def _varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        length = next(i + 1 for i in range(10) if data[at + i] < 128)
        values.append(sum((data[at + i] & 127) << 7 * i for i in range(length)))
        at += length
    return values, at


def _fixed32(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 4], "little")


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

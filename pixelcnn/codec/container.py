"""The bytes of a compressed file, which docs/formats.md specifies. A file is checked whole before any decoding."""

import itertools
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pixelcnn.config import MAX_PIXELS
from pixelcnn.errors import UserError, require_format

FORMAT_VERSION = 2
TILE_ROWS, TILE_COLUMNS = 1024, 384  # at most
MAX_SIDE = 65_535
MAX_CHUNK_BYTES = 2**26
MAX_BYTES = 5 * MAX_PIXELS  # no file that we write is longer

_MAGIC = b"\x89PXC"
_HEADER, _METADATA, _NUMBER = struct.Struct("<4sBHHB8sI"), struct.Struct("<qI"), struct.Struct("<I")


class Header(NamedTuple):
    rows: int
    columns: int
    channels: int  # 0 stands for an array with no axis for its one channel; 2 and 4 end with transparency
    model: bytes  # the start of its fingerprint
    checksum: int  # of the pixels

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.channels or 1

    def tiles(self) -> Iterator[tuple[slice, slice, slice]]:
        """In the order of the file. Transparency is coded as a grey picture."""
        channels = {2: [0, 1, 2], 4: [0, 3, 4]}.get(self.channels, [0, self.shape[2]])
        edges = _even_edges(self.rows, TILE_ROWS), _even_edges(self.columns, TILE_COLUMNS), channels
        return itertools.product(*([*itertools.starmap(slice, itertools.pairwise(x))] for x in edges))  # type: ignore[return-value]


class Metadata(NamedTuple):
    """Of a picture that came from a file."""

    modified: int  # in nanoseconds since 1970
    chunks: bytes  # of a PNG


class Content(NamedTuple):
    header: Header
    tiles: list[memoryview]
    metadata: Metadata | None


def shape_of(tile: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in tile)


def require_size(shape: Sequence[int], source: object) -> None:
    rows, columns = shape[:2]
    if not (0 < rows * columns <= MAX_PIXELS and max(rows, columns) <= MAX_SIDE):
        limits = f"from 1 to {MAX_SIDE:,} pixels a side, and {MAX_PIXELS // 10**6} megapixels at most"
        raise UserError(f"{source} is {columns}x{rows}, and a compressed picture has {limits}")


def pack(header: Header, tiles: Sequence[bytes], metadata: Metadata | None = None) -> bytes:
    """Version 2 is version 1 with metadata."""
    parts = [
        _HEADER.pack(_MAGIC, 2 if metadata else 1, *header),
        _METADATA.pack(metadata.modified, len(metadata.chunks)) + metadata.chunks if metadata else b"",
        *(x for tile in tiles for x in (_NUMBER.pack(len(tile)), tile)),
    ]
    content = b"".join(parts)
    return content + _NUMBER.pack(zlib.crc32(content))


def unpack(content: bytes, source: object) -> Content:
    if not content.startswith(_MAGIC):
        raise UserError(f"{source} is not a file that `pixelcnn compress` wrote")
    body, damaged = memoryview(content)[: -_NUMBER.size], f"{source} is damaged"
    if len(body) < _HEADER.size:
        raise UserError(f"{damaged}: it is cut short")
    _, version, *fields = _HEADER.unpack_from(body)
    require_format(version, FORMAT_VERSION, source)
    if _NUMBER.pack(zlib.crc32(body)) != content[len(body) :]:
        raise UserError(f"{damaged}, or cut short: its checksum does not match")
    header, rest, tiles = Header(*fields), body[_HEADER.size :], []
    require_size(header.shape, f"{damaged}: its header says that it")
    if header.channels > 4:
        raise UserError(f"{damaged}: its header says that it has {header.channels} channels")
    metadata = None
    if version == 2:
        modified, length = _METADATA.unpack(bytes(rest[: _METADATA.size]).ljust(_METADATA.size))
        end = _METADATA.size + length
        metadata, rest = Metadata(modified, bytes(rest[_METADATA.size : end])), rest[end:]
    for tile in header.tiles():
        length, rest = int.from_bytes(rest[: _NUMBER.size], "little"), rest[_NUMBER.size :]
        if not 0 < length <= min(len(rest), math.prod(shape_of(tile))):
            raise UserError(f"{damaged}: its content does not fit the size in its header")
        tiles.append(rest[:length])
        rest = rest[length:]
    if len(rest):
        raise UserError(f"{damaged}: it goes on after its last tile")
    return Content(header, tiles, metadata)


def _even_edges(length: int, most: int) -> list[int]:
    count = math.ceil(length / most)
    return [length * number // count for number in range(count + 1)]

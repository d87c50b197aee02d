"""Picture files that are read whole, with all that bears on how they look, and written back as PNG.

What is not pixels travels as PNG chunks: a PNG's own, or those that Pillow writes for another format's.
"""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from pixelcnn.codec import container
from pixelcnn.data.listing import Entry
from pixelcnn.data.readers import image_files
from pixelcnn.errors import UserError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXEL_CHUNKS = (b"IHDR", b"IDAT", b"IEND", b"iDOT")  # Apple's iDOT is an index of the IDAT chunks
_TIFF_LAYOUT = {254, 255, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 317, 322, 323, 324, 325, 338, 339}
_TIFF_CARRIED = {700, 34675}  # XMP and the colour profile, which have chunks of their own
# Resolution, orientation, white point and primaries, text, dates, EXIF and GPS.
_TIFF_NOTES = {269, 270, 271, 272, 274, 282, 283, 285, 296, 297, 305, 306, 315, 316, 318, 319, 33432, 34665, 34853}
# The JPEG segments that have chunks of their own, or that only say how the pixels are coded.
_JPEG_CARRIED = (b"JFIF\0", b"Exif\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0", b"Adobe\0")
_PHOTOSHOP = b"Photoshop 3.0\0"  # its segment holds IPTC's captions and credits


class Picture(NamedTuple):
    """`pixels` are as the file stores them: not turned upright, and a palette's indices if it has one."""

    pixels: np.ndarray
    chunks: bytes


def read(entry: Entry) -> Picture:
    with warnings.catch_warnings(action="ignore"), image_files.opened(entry) as image:
        container.require_size(image.size[::-1], entry)
        content = entry.read()
        if loss := _loss(image, content):
            raise UserError(f"{entry} has {loss}, which would be lost")
        pixels = np.asarray(image.convert("L") if image.mode == "1" else image)
        source = content if image.format == "PNG" else _one_pixel_like(image)
        chunks = b"".join(chunk for kind, chunk in _chunks(source) if kind not in _PIXEL_CHUNKS)
    if len(chunks) > container.MAX_CHUNK_BYTES:
        raise UserError(f"{entry} has more than {container.MAX_CHUNK_BYTES >> 20} MiB of metadata, which is the limit")
    return Picture(pixels, chunks)


def as_png(picture: Picture) -> bytes:
    pixels, file = np.atleast_3d(picture.pixels), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    (_, header), *rest = _chunks(file.getvalue())
    if pixels.shape[2] == 1 and b"PLTE" in dict(_chunks(_SIGNATURE + picture.chunks)):
        fields = header[4:17] + b"\3" + header[18:21]  # the colour type of palette indices
        header = header[:4] + fields + struct.pack(">I", zlib.crc32(fields))
    return b"".join([_SIGNATURE, header, picture.chunks, *(chunk for _, chunk in rest)])


def _loss(image: Any, content: bytes) -> str | None:
    """Before anything decodes it. Each format is known to be read whole only in its plain kinds."""
    if image_files.is_deep(image) or image.mode == "F":
        return "more than 8 bits"
    if getattr(image, "is_animated", False):
        return "several frames"
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        return f"{image.mode} colours"
    if kind := image_files.unknown_kind(image):
        return kind
    end, how = len(content), image.tile[0].args if image.tile else None
    match image.format:
        case "PNG":
            chunks = [*_chunks(content)]
            if how in ("1", "L;2", "L;4") and {b"tRNS", b"bKGD"} & dict(chunks).keys():
                return "a transparent or background grey of under 8 bits"
            end = len(_SIGNATURE) + sum(len(chunk) for _, chunk in chunks)
        case "JPEG" | "MPO":  # Pillow has read as far as the coded pixels, which cannot hold the end's marker
            end = content.index(b"\xff\xd9", image.fp.tell()) + 2 if b"\xff\xd9" in content else end
        case "PPM":
            if image.tile[0].codec_name != "raw":
                return "its values as text"
            end = image.tile[0].offset + image.height * (
                -(-image.width // 8) if image.mode == "1" else image.width * len(image.mode)
            )
        case "WEBP":
            end = 8 + int.from_bytes(content[4:8], "little")
        case "BMP":
            if "X" in str(how[0]) or ";1" in str(how[0]).replace("P;1", ""):  # type: ignore[index]
                return "a fourth byte in each pixel, or 16-bit pixels"
            if content[14] >= 108 and content[70:74] in (b"DEBM", b"KNIL"):
                return "a BMP's colour profile"
        case "TIFF":
            return _loss_in_tiff(image)
    return "more data after the picture's end" if content[end:].strip(b"\0\r\n") else None


def _loss_in_tiff(image: Any) -> str | None:
    tags = image.tag_v2
    if image.mode == "P":
        return "a TIFF's colour map of 16 bits"
    if tags.get(ExifTags.Base.ExtraSamples, ()) not in ((), (2,)):
        return "a channel that is not plain transparency"
    if unknown := tags.keys() - _TIFF_LAYOUT - _TIFF_CARRIED - _TIFF_NOTES:
        return f"the TIFF tag {min(unknown)}"
    description = str(tags.get(ExifTags.Base.ImageDescription))  # where ImageJ and tifffile count frames with no tags
    return "several frames" if "images=" in description or '"truncated": true' in description else None


def _one_pixel_like(image: Image.Image) -> bytes:
    """A PNG with a decoded picture's palette, transparent colour, colour profile, resolution and other metadata."""
    info, text, file = dict(image.info), PngImagePlugin.PngInfo(), io.BytesIO()
    exif = info.get("exif")
    if image.format == "TIFF":
        exif = image.getexif()
        for tag in exif.keys() - _TIFF_NOTES:
            del exif[tag]
        if ExifTags.Base.XResolution not in exif:
            info.pop("dpi", None)  # Pillow has made up 1
    for key, name in (("xmp", "XML:com.adobe.xmp"), ("comment", "Comment")):
        if data := bytes(info.get(key) or b""):  # iTXt must be UTF-8, and tEXt takes any other bytes
            (text.add_itxt if data.decode(errors="ignore").encode() == data else text.add_text)(name, data)
    for marker, data in getattr(image, "applist", ()):
        if not data.startswith(_JPEG_CARRIED) and data != info.get("comment"):
            # As ImageMagick stores a JPEG's segments in a PNG, and ExifTool reads them.
            name, data = "8bim" if data.startswith(_PHOTOSHOP) else marker, data.removeprefix(_PHOTOSHOP)
            text.add_text(f"Raw profile type {name}", f"\n{name}\n{len(data):8}\n{data.hex()}\n", zip=True)
    kept = {key: info[key] for key in ("icc_profile", "transparency", "dpi") if key in info}
    image.crop((0, 0, 1, 1)).save(file, "PNG", exif=exif, pnginfo=text, **kept)
    return file.getvalue()


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each one's type, and all of its bytes, up to the end's."""
    start, kind = len(_SIGNATURE), b""
    while kind != b"IEND" and start < len(png):
        end, kind = start + 12 + int.from_bytes(png[start : start + 4]), png[start + 4 : start + 8]
        yield kind, png[start:end]
        start = end

"""Carries a data set to a machine that has no network and takes small uploads. CIFAR-10 packs into 100 MB.

python scripts/parcels.py pack DATASET parcel           writes parcel-1.zip, parcel-2.zip...
python scripts/parcels.py unpack data.npz parcel-*.zip
"""

import argparse
import io
import zipfile
from typing import Any

import numpy as np
from PIL import Image

from pixelcnn import files
from pixelcnn.data.dataset import open_source
from pixelcnn.errors import UserError

_SHEET_IMAGES = 200


def pack(dataset: str, prefix: str, count: int) -> None:
    """Images are stacked into sheets of lossless WebP. Labels are left behind."""
    sheets = [
        (f"{name}/{start:09d}-{len(part)}-{split.shape[2]}.webp", part)
        for name, split in open_source(dataset).splits.items()
        for start in range(0, len(split), _SHEET_IMAGES)
        for part in [split[start : start + _SHEET_IMAGES]]
    ]
    for number in range(count):
        with files.replacing(f"{prefix}-{number + 1}.zip") as file, zipfile.ZipFile(file, "w") as parcel:
            parcel.comment = str(len(sheets)).encode()
            for name, part in sheets[number::count]:
                pixels = np.concatenate(part.with_channels(3).images())
                with parcel.open(name, "w") as sheet:
                    Image.fromarray(pixels).save(sheet, "WEBP", lossless=True)


def unpack(output: str, parcels: list[str]) -> None:
    sheets: dict[str, bytes] = {}
    expected = 0
    for path in parcels:
        try:
            with zipfile.ZipFile(path) as parcel:
                sheets |= {name: parcel.read(name) for name in parcel.namelist()}
                expected = int(parcel.comment)
        except (zipfile.BadZipFile, ValueError) as error:
            raise SystemExit(f"error: {path} is not a whole parcel") from error
    if len(sheets) != expected:
        raise SystemExit(f"error: a parcel is missing: these hold {len(sheets)} of {expected} sheets")
    splits: dict[str, list[np.ndarray]] = {}
    for name in sorted(sheets):
        split, _, rest = name.removesuffix(".webp").partition("/")
        _, count, channels = map(int, rest.split("-"))
        pixels = np.asarray(Image.open(io.BytesIO(sheets[name])))[..., :channels]
        splits.setdefault(f"x_{split}", []).append(pixels.reshape(count, -1, *pixels.shape[1:]))
    with files.replacing(output) as file:
        arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in splits.items()}
        np.savez(file, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("pack", "unpack"))
    parser.add_argument("data", help="the data set to pack, or the .npz to write")
    parser.add_argument("parcels", nargs="+", help="the start of their names, or the parcels to read")
    parser.add_argument("--count", type=int, default=2, help="parcels to write (%(default)s)")
    options = parser.parse_args()
    try:
        if options.action == "pack":
            pack(options.data, options.parcels[0], options.count)
        else:
            unpack(options.data, options.parcels)
    except (UserError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()

"""Turn the files that `compress` wrote back into pictures, as PNG."""

import argparse
from typing import TYPE_CHECKING

from pixelcnn import runtime
from pixelcnn.cli import paths
from pixelcnn.config import PHOTOS_MODEL
from pixelcnn.errors import UserError

if TYPE_CHECKING:
    from pixelcnn.data.entries import Entry


class _Output(paths.OneOrFolder):
    suffixes = (".png",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=paths.Tree, metavar="FILE_OR_FOLDER")
    parser.add_argument("output", type=_Output, metavar="OUTPUT", help="a .png file, or a folder for a folder")
    about = f"the one that compressed them (default: {PHOTOS_MODEL})"
    parser.add_argument("--model", type=paths.Model, default=PHOTOS_MODEL, help=about)


def run(arguments: argparse.Namespace) -> None:
    from pixelcnn import console
    from pixelcnn.codec import container
    from pixelcnn.storage import pictures

    entries, targets = paths.pair_files(arguments, lambda entry: entry.base.endswith(".pxc"), ".pxc file")
    headers = [container.unpack(_content(entry), entry)[0] for entry in entries]
    runtime.configure()

    from pixelcnn.codec.pictures import Codec

    codec = Codec(arguments.model)
    for entry, header in zip(entries, headers, strict=True):
        codec.require_own(header, entry)
    with console.progress("decompressing pixels", sum(one.rows * one.columns for one in headers)) as advance:
        for entry, target in zip(entries, targets, strict=True):
            pictures.write_png(target, codec.decompress(_content(entry), entry, advance))
    console.say(f"Wrote {arguments.output}")


def _content(entry: "Entry") -> bytes:
    from pixelcnn.codec.container import MAX_BYTES

    if entry.size > MAX_BYTES:
        raise UserError(f"{entry} is longer than any file that `pixelcnn compress` writes")
    return entry.read()

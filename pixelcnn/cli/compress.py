"""Compress 8-bit pictures without loss. The files decode on any machine that has the same model."""

import argparse
from typing import TYPE_CHECKING

from pixelcnn import runtime
from pixelcnn.cli import each_file, flags, paths
from pixelcnn.config import PHOTOS_MODEL

if TYPE_CHECKING:
    from pixelcnn.data.listing import Entry


class _Output(paths.OneOrFolder):
    suffixes = (".pxc",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=paths.Tree, metavar="PICTURE_OR_FOLDER")
    parser.add_argument("output", type=_Output, metavar="OUTPUT", help="a .pxc file, or a folder for a folder")
    about = f"a lean model with no labels, coarse levels, block grid or attention (default: {PHOTOS_MODEL})"
    parser.add_argument("--model", type=paths.Model, default=PHOTOS_MODEL, help=about)
    flags.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    import os

    from pixelcnn import files
    from pixelcnn.codec import container, picture_files
    from pixelcnn.data.readers import image_files

    pairs = each_file.pair(arguments, image_files.is_image, "picture")
    runtime.configure()

    from pixelcnn.codec.pictures import Codec

    codec = Codec(arguments.model)

    def compress(entry: "Entry", target: str) -> tuple[int, int, int]:
        pixels, chunks = picture_files.read(entry)
        content = codec.compress(pixels, entry, container.Metadata(os.stat(str(entry)).st_mtime_ns, chunks))
        files.write(target, content)
        return len(content), pixels.size, entry.size

    done, refusals = each_file.convert(pairs, compress)
    if done:
        written, values, before = map(sum, zip(*done, strict=True))
        found = {"bytes": written, "bpd": 8 * written / values, "files": len(done), "source_bytes": before}
        if arguments.json:
            flags.print_json(found | {"refused": [*refusals]})
        else:
            share = f"{written / before:.0%} of {arguments.source}"
            print(f"{arguments.output}: {written:,} bytes, {found['bpd']:.4f} bits/dim, {share}")
    each_file.require_all_done(refusals, len(pairs))

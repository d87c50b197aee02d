"""Compress 8-bit pictures without loss. The files decode on any machine that has the same model."""

import argparse
import math

from pixelcnn import runtime
from pixelcnn.cli import flags, paths
from pixelcnn.config import PHOTOS_MODEL


class _Output(paths.OneOrFolder):
    suffixes = (".pxc",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=paths.Tree, metavar="PICTURE_OR_FOLDER")
    parser.add_argument("output", type=_Output, metavar="OUTPUT", help="a .pxc file, or a folder for a folder")
    about = f"an unconditional lean model (default: {PHOTOS_MODEL})"
    parser.add_argument("--model", type=paths.Model, default=PHOTOS_MODEL, help=about)
    flags.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from pixelcnn import console, files
    from pixelcnn.codec import container
    from pixelcnn.data import image_files

    entries, targets = paths.pair_files(arguments, image_files.is_image, "picture")
    shapes = [image_files.exact_shape(entry) for entry in entries]
    for entry, shape in zip(entries, shapes, strict=True):
        container.require_size(shape, entry)
    runtime.configure()

    from pixelcnn.codec.pictures import Codec

    codec, written = Codec(arguments.model), 0
    for entry, shape in zip(entries, shapes, strict=True):
        codec.require_fit(shape, entry)
    with console.progress("compressing pixels", sum(math.prod(shape[:2]) for shape in shapes)) as advance:
        for entry, target in zip(entries, targets, strict=True):
            content = codec.compress(image_files.exact_pixels(entry), entry, advance)
            files.write(target, content)
            written += len(content)
    bpd, before = 8 * written / sum(map(math.prod, shapes)), sum(entry.size for entry in entries)
    if arguments.json:
        flags.print_json({"bytes": written, "bpd": bpd, "files": len(entries), "source_bytes": before})
    else:
        print(
            f"{arguments.output}: {written:,} bytes, {bpd:.4f} bits/dim, {written / before:.0%} of {arguments.source}"
        )

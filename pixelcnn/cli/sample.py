"""Draw new images, or complete given ones."""

import argparse

from pixelcnn import runtime
from pixelcnn.cli import flags
from pixelcnn.config import AS_TRAINED
from pixelcnn.errors import UserError

_DEFAULT_COUNT = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument
    add("--output", required=True, metavar="F.png|F.npy|DIR", help="a grid, an array, or a file for each image")
    add("--count", type=flags.positive, metavar="N", help=f"default: {_DEFAULT_COUNT}")
    add("--batch_size", type=flags.positive, metavar="N", help="default: what fits")
    add("--seed", type=flags.natural, default=0, metavar="S")
    add("--label", metavar="K", help="a class, by number or name (default: each in turn, or each image's own)")
    add("--temperature", type=float, default=1.0, metavar="T", help="below 1 is smoother (default: 1)")
    add("--complete", metavar="DATASET", help="start from the first images of this data's test split")
    add("--keep_rows", type=flags.natural, metavar="R", help="how many of their rows to keep")
    flags.add_data(parser)


def run(arguments: argparse.Namespace) -> None:
    if (arguments.complete is None) != (arguments.keep_rows is None):
        raise UserError("--complete and --keep_rows go together")
    if arguments.complete is None and arguments.image_size != AS_TRAINED:
        raise UserError("--image_size goes with --complete: new images have the size that the model was trained on")
    runtime.configure()

    from pixelcnn.inference import selection
    from pixelcnn.inference.trained import TrainedModel
    from pixelcnn.storage import pictures
    from pixelcnn.storage.models import open_model

    pictures.require_destination(arguments.output)
    saved = open_model(arguments.model, arguments.weights, arguments.step)
    label = _label(arguments.label, saved.classes)
    model = TrainedModel(saved, arguments.model, arguments.precision)
    count = arguments.count or _DEFAULT_COUNT
    options = {"seed": arguments.seed, "temperature": arguments.temperature, "batch_size": arguments.batch_size}
    if arguments.complete:
        given = selection.other_images(saved, arguments.complete, "test", arguments.data_dir, arguments.image_size)
        given = given[:count]
        if len(given) < (arguments.count or 0):  # several endings for each image
            given = given[[i % len(given) for i in range(count)]]
        labels = given.labels if label is None else label
        images = model.complete(given, arguments.keep_rows, labels=labels, **options)
    else:
        images = model.sample(count, labels=label, **options)
    pictures.write(arguments.output, images)
    print(arguments.output)


def _label(text: str | None, classes: tuple[str, ...]) -> int | None:
    if text is None:
        return None
    if not classes:
        raise UserError("this model is not class-conditional, so it takes no --label")
    if text in classes:  # first, since folders may be named 1 to 5
        return classes.index(text)
    if not text.isdecimal() or int(text) >= len(classes):
        raise UserError(f"--label must be a class's name or a number from 0 to {len(classes) - 1}, not {text}")
    return int(text)

"""Score images in bits/dim. With no other flag, this repeats the run's logged test score."""

import argparse

from pixelcnn import runtime
from pixelcnn.cli import flags
from pixelcnn.config import AS_TRAINED
from pixelcnn.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--dataset", metavar="D", help="as for training (default: the model's own)")
    flags.add_data(parser)
    parser.add_argument("--split", choices=("test", "train", "validation"), default="test")
    parser.add_argument(
        "--eval_examples",
        type=flags.like("eval_examples"),
        default=argparse.SUPPRESS,
        metavar="N|all",
        help="the first N images (default: as in the run for its own test split, or else all)",
    )
    parser.add_argument("--batch_size", type=flags.positive, metavar="N", help="default: what fits")
    parser.add_argument("--per_image", metavar="F.csv", help="write each image's bits/dim")
    parser.add_argument("--per_pixel", metavar="F.npy", help="write each pixel's bits/dim, as (N,H,W)")
    flags.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    runtime.configure()

    from pixelcnn import files, tables
    from pixelcnn.inference import selection
    from pixelcnn.inference.scoring import Scores
    from pixelcnn.inference.trained import TrainedModel
    from pixelcnn.storage import pictures
    from pixelcnn.storage.models import open_model

    for path in filter(None, (arguments.per_image, arguments.per_pixel)):
        files.require_writable(path)
    saved = open_model(arguments.model, arguments.weights, arguments.step)
    if arguments.dataset:
        how = arguments.split, arguments.data_dir, arguments.image_size
        images = selection.other_images(saved, arguments.dataset, *how)
    elif arguments.image_size not in (AS_TRAINED, saved.settings.image_size):
        raise UserError("--image_size goes with --dataset")
    else:
        images = selection.own_images(saved, arguments.split, arguments.data_dir)
    as_logged = not arguments.dataset and arguments.split == "test"
    images = images[: getattr(arguments, "eval_examples", saved.settings.eval_examples if as_logged else None)]

    model = TrainedModel(saved, arguments.model, arguments.precision)
    batches = model.pixel_bits(images, images.labels, batch_size=arguments.batch_size)
    if arguments.per_pixel:
        batches = pictures.tee_to_npy(arguments.per_pixel, batches, (len(images), *images.shape[:2]))
    scores = Scores.of(batches)
    if arguments.per_image:
        rows = ((index, images.name(index), bpd) for index, bpd in enumerate(scores.per_image.tolist()))
        tables.write_csv(arguments.per_image, ("index", "name", "bpd"), rows)

    about = {"step": model.step, "weights": model.weights, "precision": model.precision}
    if arguments.json:
        flags.print_json({"bpd": scores.mean, "stderr": scores.stderr, "examples": len(images), **about})
    else:
        spread = "" if scores.stderr is None else f" (standard error {scores.stderr:.4f})"
        print(
            f"{scores.mean:.4f} bits/dim{spread} on {len(images):,} images; "
            f"step {model.step:,}, {model.weights} weights, {model.precision}"
        )

"""Rank the outside images by how unusual they are beside the inside ones, and flag those past a threshold."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from pixelcnn import load, runtime
from pixelcnn.cli import flags, paths
from pixelcnn.config import AS_TRAINED
from pixelcnn.errors import UserError
from pixelcnn.lab.detection import DEFAULT, MEANINGS

if TYPE_CHECKING:
    from pixelcnn.data.split import Split
    from pixelcnn.storage.records import Description


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument
    add("--inside", type=paths.Data, required=True, metavar="D", help="usual images that the model was not trained on")
    add("--outside", type=paths.Data, required=True, metavar="D", help="known outliers, or images to look through")
    add("--reference", type=paths.Model, metavar="MODEL", help="a model of general images, for one more score")
    add("--score", choices=MEANINGS, default=DEFAULT, help=f"the one that ranks and flags (default: {DEFAULT})")
    add("--false_alarm_rate", type=float, default=0.05, metavar="P", help="of the threshold (default: 0.05)")
    flags.add_data(parser)
    add("--eval_examples", type=flags.like("eval_examples"), metavar="N", help="the first N of each set (default: all)")
    add("--batch_size", type=flags.positive, metavar="N", help="default: what fits")
    add("--output", type=paths.Html, metavar="F.html", help="write a page with plots and the most unusual images")
    add("--csv", type=paths.Csv, metavar="F.csv", help="write each image's scores")
    flags.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from pixelcnn import console, files
    from pixelcnn.lab.detection import analysis

    if not 0 < arguments.false_alarm_rate < 1:
        raise UserError(f"--false_alarm_rate must be between 0 and 1, such as 0.05, not {arguments.false_alarm_rate}")
    about = _describe_models(arguments)
    inside, outside = (_images(arguments, about, dataset) for dataset in (arguments.inside, arguments.outside))
    if arguments.image_size not in (AS_TRAINED, None) and inside.names is None and outside.names is None:
        raise UserError("image_size resizes image files only, and both sets hold arrays")
    analysis.require_enough(len(inside))
    runtime.configure()

    from pixelcnn.lab.detection.measurement import measure
    from pixelcnn.lab.detection.output import Findings

    models = {
        "bpd": load(arguments.model, weights=arguments.weights, step=arguments.step, precision=arguments.precision)
    }
    if arguments.reference:
        models["reference"] = load(arguments.reference, precision=arguments.precision)
    usual, other = (measure(images, models, arguments.batch_size) for images in (inside, outside))
    scores = analysis.scores_of(usual.costs, other.costs, usual.keys, other.keys)
    findings = Findings(analysis.Detection(scores, arguments.score, arguments.false_alarm_rate), inside, outside)

    for note in findings.notes():
        console.warn(note)
    if arguments.csv:
        findings.write_csv(arguments.csv)
    if arguments.output:
        files.write(arguments.output, findings.page(arguments.inside, arguments.outside, about.settings.n_bits))
        console.say(f"The page is {arguments.output}")
    if arguments.json:
        flags.print_json(findings.as_json())
        return
    findings.table().show()
    findings.most_unusual().show()
    print(findings.verdict())


def _describe_models(arguments: argparse.Namespace) -> "Description":
    from pixelcnn.storage.models import describe

    about = describe(arguments.model)
    if arguments.score == "reference" and not arguments.reference:
        raise UserError("--score=reference needs --reference=MODEL")
    if arguments.reference:
        ours, theirs = (
            f"{x.image_shape[2]} channel(s) of {x.settings.n_bits} bits" for x in (about, describe(arguments.reference))
        )
        if ours != theirs:
            raise UserError(f"{arguments.model} is for {ours}, and {arguments.reference} for {theirs}: they must agree")
    return about


def _images(arguments: argparse.Namespace, about: "Description", dataset: str) -> "Split":
    """Labels are not used. One set may be arrays while the other is resized to match."""
    from pixelcnn.inference import selection

    size = about.settings.image_size if arguments.image_size == AS_TRAINED else arguments.image_size
    unlabelled = dataclasses.replace(about, settings=about.settings.replace(class_conditional=False, image_size=size))
    return selection.unseen_images(unlabelled, dataset, arguments.data_dir)[: arguments.eval_examples]

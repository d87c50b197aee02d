"""A detection as sentences, tables, JSON and an HTML page."""

import dataclasses
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pixelcnn import tables
from pixelcnn.data.split import Split
from pixelcnn.lab import pages
from pixelcnn.lab.detection import DEFAULT, MEANINGS
from pixelcnn.lab.detection.analysis import Detection, Scored
from pixelcnn.storage import pictures

_SHOWN = 18  # images in a gallery
_LISTED = 5  # on the terminal
_THUMBNAIL = (160, 160)


@dataclasses.dataclass(frozen=True)
class Findings:
    detection: Detection
    inside: Split
    outside: Split

    def verdict(self) -> str:
        found, count = self.detection, len(self.outside)
        if math.isinf(found.threshold):
            return (
                f"No image can be flagged: a false-alarm rate of {100 * found.false_alarms:g}% needs "
                f"{math.ceil(1 / found.false_alarms - 1 - 1e-9):,} inside images, and there are {len(self.inside):,}."
            )
        return (
            f"{found.flagged.sum():,} of {count:,} outside images are flagged: their {found.chosen} score is above "
            f"{found.threshold:.4f}. That threshold comes from {len(self.inside):,} inside images, for a false-alarm "
            f"rate of {100 * found.false_alarms:g}%, so chance would flag about {found.false_alarms * count:,.1f}."
        )

    def notes(self) -> list[str]:
        chosen, notes = self.detection.chosen, []
        n, m = len(self.inside), len(self.outside)
        chance = math.sqrt((n + m + 1) / (12 * n * m))  # the standard error of an AUROC of 0.5
        if self.detection.scores[chosen].auroc < 0.5 - max(3 * chance, 0.1):
            notes.append(
                f"The {chosen} score ranks the outside images as more usual than the inside ones. It needs a model of "
                "images like the inside ones: fine-tune one on others of their kind"
                + (", or use --score=joint." if chosen != "joint" else ".")
            )
        sizes = [np.median(images.each_size(), axis=0).astype(int) for images in (self.inside, self.outside)]
        if max(map(np.prod, sizes)) > 2 * min(map(np.prod, sizes)):
            inside, outside = (f"{columns}x{rows}" for rows, columns in sizes)
            notes.append(
                f"The inside images are typically {inside} and the outside ones {outside}, which alone moves every "
                "score: --image_size=N resizes image files."
            )
        return notes

    def table(self) -> tables.Table:
        rows = [
            [name + " (default)" * (name == DEFAULT), f"{scored.auroc:.3f}", f"{scored.fpr95:.3f}", MEANINGS[name]]
            for name, scored in self.detection.scores.items()
        ]
        return tables.Table("Scores", ["Score", "AUROC", "FPR at 95%", "What it is"], rows)

    def most_unusual(self) -> tables.Table:
        scored = self.detection.scores[self.detection.chosen]
        p_values = scored.p_values().outside
        rows = [
            [_printable(self.outside.name(i)), f"{scored.outside[i]:.4f}", f"{p_values[i]:.3g}"]
            for i in self.detection.ranking()[:_LISTED]
        ]
        return tables.Table("The most unusual outside images", ["Image", self.detection.chosen, "p"], rows)

    def as_json(self) -> dict[str, Any]:
        found = self.detection
        return {
            "scores": {name: {"auroc": x.auroc, "fpr95": x.fpr95} for name, x in found.scores.items()},
            "default": DEFAULT,
            "score": found.chosen,
            "false_alarm_rate": found.false_alarms,
            "threshold": found.threshold,
            "flagged": [self.outside.name(i) for i in found.ranking()[: found.flagged.sum()]],
            "inside_examples": len(self.inside),
            "outside_examples": len(self.outside),
        }

    def write_csv(self, path: str) -> None:
        """The outside images and then the inside ones, each with the most unusual first."""
        found, chosen = self.detection, self.detection.scores[self.detection.chosen]

        def rows(side: str) -> Iterator[list[Any]]:
            images, p_values = getattr(self, side), getattr(chosen.p_values(), side).tolist()
            scores = np.column_stack([getattr(scored, side) for scored in found.scores.values()]).tolist()
            # The threshold was fitted on the inside images, so it does not judge them.
            flags = found.flagged.astype(int).tolist() if side == "outside" else [""] * len(images)
            for i in np.argsort(-getattr(chosen, side), kind="stable").tolist():
                yield [side, i, images.name(i), *scores[i], p_values[i], flags[i]]

        header = "set", "index", "name", *found.scores, "p_value", "flagged"
        tables.write_csv(path, header, (*rows("outside"), *rows("inside")))

    def page(self, inside_name: str, outside_name: str, n_bits: int) -> str:
        found, chosen = self.detection, self.detection.scores[self.detection.chosen]
        p_values, ranking = chosen.p_values(), found.ranking()

        def gallery(side: str, positions: np.ndarray) -> list[dict[str, str]]:
            images, scores, p = (getattr(x, side) for x in (self, chosen, p_values))
            flagged = found.flagged if side == "outside" else np.zeros(len(images), bool)
            return [
                {
                    "name": images.name(i),
                    "url": _thumbnail(images[[i]].images(), n_bits),
                    "caption": f"{scores[i]:.3f}, p={p[i]:.2g}" + ", flagged" * bool(flagged[i]),
                }
                for i in positions[:_SHOWN]
            ]

        half = math.ceil(len(ranking) / 2)
        galleries = {
            "The most unusual outside images": gallery("outside", ranking[:half]),
            "The least unusual outside images": gallery("outside", ranking[half:][::-1]),
            "The most unusual inside images": gallery("inside", np.argsort(-chosen.inside, kind="stable")),
        }
        plots = {"ROC curves": _curves(found.scores)}
        for name in sorted(found.scores, key=lambda name: name != found.chosen):
            plots[name] = _histograms(name, found.scores[name], found.threshold if name == found.chosen else math.inf)
        return pages.render(
            "detection.html",
            inside=inside_name,
            outside=outside_name,
            verdict=self.verdict(),
            notes=self.notes(),
            table=self.table(),
            galleries={title: images for title, images in galleries.items() if images},
            plots={title: pages.embed(plot) for title, plot in plots.items()},
        )


def _printable(name: str) -> str:
    """A file's name may hold control codes, or bytes that are not text."""
    return name if name.isprintable() else ascii(name)


def _thumbnail(one: np.ndarray, n_bits: int) -> str:
    [image], content = pictures.stretched(one, n_bits), io.BytesIO()
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    picture.thumbnail(_THUMBNAIL)
    picture.save(content, "PNG")
    return pages.data_url("image/png", content.getvalue())


def _curves(scores: dict[str, Scored]) -> Figure:
    figure = pages.figure()
    [axes] = figure.axes
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for (name, scored), colour in zip(scores.items(), pages.COLOURS, strict=False):
        axes.plot(*scored.roc(), color=colour, label=f"{name} {scored.auroc:.3f}")
    axes.set(xlabel="share of inside images flagged", ylabel="share of outside images flagged")
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _histograms(name: str, scored: Scored, threshold: float) -> Figure:
    figure = pages.figure()
    [axes] = figure.axes
    edges = np.histogram_bin_edges(np.concatenate(scored), 50).tolist()
    for side, scores, colour in zip(scored._fields, scored, pages.COLOURS, strict=False):
        shares = np.full(len(scores), 1 / len(scores))
        axes.hist(scores, edges, weights=shares, histtype="stepfilled", alpha=0.55, color=colour, label=side)
    if math.isfinite(threshold):
        axes.axvline(threshold, color="black", linestyle="--", label="threshold")
    axes.set(xlabel=f"{name} score", ylabel="share of images")
    axes.legend(frameon=False)
    return figure

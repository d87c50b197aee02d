"""Published results on CIFAR-10, and which runs can stand beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pixelcnn.config import ARCHITECTURE, PUBLISHED_BPD, Settings
from pixelcnn.lab.runs import Run
from pixelcnn.tables import Table


class Mark(NamedTuple):
    name: str
    bpd: float
    source: str


MODELS = (
    Mark("PixelCNN", 3.14, "van den Oord et al., 2016, arXiv:1601.06759"),
    Mark("Gated PixelCNN", 3.03, "van den Oord et al., 2016, arXiv:1606.05328"),
    Mark("PixelCNN++", PUBLISHED_BPD, "Salimans et al., 2017, arXiv:1701.05517"),
)
"""Test scores, with no labels and no augmentation."""

_ON_THE_WAY = Mark("OpenAI's code, after 10 hours on 8 Titan X", 3.0, "the README of openai/pixel-cnn")
_FIRST_EPOCHS = 4.321, 3.821, 3.667
_THEIR_SOURCE = "a user's log of OpenAI's code, in openai/pixel-cnn#1"
_THEIR_RECIPE = (
    *ARCHITECTURE,
    *("dropout_rate", "optimizer", "learning_rate", "schedule", "lr_decay", "warmup_steps"),
    *("cooldown_steps", "branch_from"),
)


def score_of(run: Run) -> float | None:
    """Its latest test score, if that can be compared with the marks."""
    return run.scores("test_bpd").last if run.on_cifar10 and _is_plain(run) else None


def reached_at(run: Run) -> int | None:
    """The first step whose score rounds to the published one or lower, if it can be compared with that."""
    scores = run.scores("test_bpd")
    steps = scores.steps[scores.values < PUBLISHED_BPD + 0.005]
    return int(steps[0]) if len(steps) and score_of(run) is not None else None


def distance(run: Run) -> float | None:
    score = score_of(run)
    return None if score is None else score - PUBLISHED_BPD


def points(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For JSON: each published figure that some run can be compared with, and those runs' own."""
    scores = {run.name: score for run in runs if (score := score_of(run)) is not None}
    marks = sorted((*MODELS, _ON_THE_WAY), key=lambda mark: -mark.bpd)
    found = [mark._asdict() | {"metric": "test_bpd", "runs": scores} for mark in marks]
    for epoch, loss in enumerate(_FIRST_EPOCHS, 1):
        losses = {run.name: x for run in runs if (x := _loss_in_epoch(run, epoch)) is not None}
        mark = Mark(f"Training loss in epoch {epoch}", loss, _THEIR_SOURCE)
        found.append(mark._asdict() | {"metric": "train_bpd", "runs": losses})
    return [point for point in found if point["runs"]]


def table(found: list[dict[str, Any]]) -> Table:
    def row(point: dict[str, Any]) -> list[str]:
        gaps = sorted({f"{choose(point['runs'].values()) - point['bpd']:+.3f}" for choose in (min, max)}, key=float)
        digits = 2 if point["metric"] == "test_bpd" else 3
        return [point["name"], f"{point['bpd']:.{digits}f}", " to ".join(gaps), point["source"]]

    return Table("Published on CIFAR-10", ["Result", "Bits/dim", "These runs, less that", "Source"], [*map(row, found)])


def _is_plain(run: Run) -> bool:
    """A parent model, or other training data, may have had any help."""
    helped = any(
        getattr(run.settings, x) for x in ("flip", "crop_size", "class_conditional", "init_from", "test_dataset")
    )
    return not (helped or run.record["data"].get("test_in_train") or run.status == "diverged")


def _loss_in_epoch(run: Run, epoch: int) -> float | None:
    """The mean training loss, for the paper's network and recipe alone. Each line is the mean since the line before."""
    settings, curve = run.settings, run.curves["train_bpd"]
    is_theirs = all(getattr(settings, name) == getattr(Settings, name) for name in _THEIR_RECIPE)
    if not (is_theirs and _is_plain(run) and run.trains_on_cifar10 and len(curve)):
        return None
    steps = 50_000 // settings.batch_size
    ends = curve.steps.clip((epoch - 1) * steps, epoch * steps)
    shares = ends - [(epoch - 1) * steps, *ends[:-1]]
    return float(shares @ curve.values / steps) if shares.sum() == steps else None

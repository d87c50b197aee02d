"""Scores from costs, how well each separates the two sets, and which outside images pass the threshold."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pixelcnn.errors import UserError
from pixelcnn.lab.detection import MEANINGS

Columns = dict[str, np.ndarray]
"""A number for each image, by name."""

LEAST_INSIDE = 4
_FOLDS = 10
_LEAST_VARIANCE = 1e-6  # in (bits/dim)²; it keeps the covariance of a few images invertible


class Scored(NamedTuple):
    """One score of both sets. The outside images are the positives."""

    inside: np.ndarray
    outside: np.ndarray

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The shares of inside and of outside images that reach each threshold, from none to all."""
        thresholds = np.append(np.unique(np.concatenate(self)), np.inf)[::-1]
        false, true = (_count_reaching(scores, thresholds) / len(scores) for scores in self)
        return false, true

    @property
    def auroc(self) -> float:
        false, true = self.roc()
        return float(np.trapezoid(true, false))

    @property
    def fpr95(self) -> float:
        """The share of inside images that is flagged when 95% of the outside ones are."""
        false, true = self.roc()
        return float(false[true >= 0.95 - 1e-12][0])

    def p_values(self) -> "Scored":
        """The chance that a new inside image scores at least as high (conformal). No image is compared with itself."""
        count = len(self.inside)
        own, others = (_count_reaching(self.inside, scores) for scores in self)
        return Scored(own / count, (others + 1) / (count + 1))

    def threshold(self, false_alarms: float) -> float:
        """A new inside image scores above it with at most that chance. It is infinite if there are too few to tell."""
        rank = math.floor(false_alarms * (len(self.inside) + 1) + 1e-9)
        return float(np.sort(self.inside)[-rank]) if rank else math.inf


@dataclasses.dataclass(frozen=True)
class Detection:
    """`chosen` names the score that ranks and flags the images."""

    scores: dict[str, Scored]
    chosen: str
    false_alarms: float

    @property
    def threshold(self) -> float:
        return self.scores[self.chosen].threshold(self.false_alarms)

    @property
    def flagged(self) -> np.ndarray:
        return self.scores[self.chosen].outside > self.threshold

    def ranking(self) -> np.ndarray:
        """The outside images, most unusual first."""
        return np.argsort(-self.scores[self.chosen].outside, kind="stable")


def scores_of(
    inside: Columns, outside: Columns, inside_keys: np.ndarray, outside_keys: np.ndarray
) -> dict[str, Scored]:
    """A fitted score never judges an image by a fit that has seen it, or a copy of it.

    Images are dealt into folds by their pixels, and each fold is judged by the inside images of the other folds.
    """
    distinct, count = np.unique(inside_keys), len(inside_keys)
    require_enough(len(distinct))
    folds = np.searchsorted(distinct, np.concatenate([inside_keys, outside_keys])) % min(_FOLDS, len(distinct))
    costs = {name: np.concatenate([inside[name], outside[name]]) for name in inside}
    scores = {name: cost if name == "bpd" else costs["bpd"] - cost for name, cost in costs.items()}

    pairs = np.column_stack([costs["bpd"], costs["webp"]])
    scores |= {"typicality": np.empty(len(pairs)), "joint": np.empty(len(pairs))}
    for fold in np.unique(folds):
        fitted, judged = pairs[:count][folds[:count] != fold], folds == fold
        offsets = pairs[judged] - fitted.mean(axis=0)
        precision = np.linalg.inv(np.cov(fitted.T) + _LEAST_VARIANCE * np.eye(2))
        scores["typicality"][judged] = np.abs(offsets[:, 0])
        scores["joint"][judged] = np.sqrt(np.einsum("ni,ij,nj->n", offsets, precision, offsets))
    return {name: Scored(scores[name][:count], scores[name][count:]) for name in MEANINGS if name in scores}


def require_enough(inside_images: int) -> None:
    if inside_images < LEAST_INSIDE:
        raise UserError(f"--inside needs at least {LEAST_INSIDE} different images, and has {inside_images}")


def _count_reaching(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)

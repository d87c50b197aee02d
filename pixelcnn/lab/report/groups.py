"""Sorts runs into groups that differ in their seed alone, and chooses the baselines among them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pixelcnn import config
from pixelcnn.config import ARITHMETIC_TRAITS, Settings
from pixelcnn.errors import UserError
from pixelcnn.lab.runs import Curve, Run


@dataclasses.dataclass(eq=False)
class Group:
    """Everything here follows from the group's own runs, except which traits are listed.

    Attributes:
        settings: the traits that differ between groups, as they are shown.
        identity: the same traits, as they are compared.
    """

    settings: dict[str, Any]
    identity: dict[str, Any]
    metric: str
    runs: list[Run]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={'none' if x is None else x}" for name, x in self.settings.items()) or "all runs"

    @property
    def scored_data(self) -> object:
        return self.runs[0].scored_data(self.metric)

    @property
    def counts_at_its_end(self) -> bool:
        """Whether the schedule ends with the run, or the run hands over its best weights there."""
        return self.runs[0].settings.anneals or self.runs[0].settings.patience is not None

    @property
    def undiverged(self) -> list[Run]:
        return [run for run in self.runs if run.status != "diverged"]

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    @property
    def repeated_seeds(self) -> list[int]:
        return sorted(seed for seed, n in collections.Counter(r.settings.seed for r in self.runs).items() if n > 1)

    def curves(self, metric: str) -> dict[int, Curve]:
        """By seed, without diverged runs. Repeats of a seed are not independent, so they are averaged."""
        repeats = collections.defaultdict(list)
        for run in sorted(self.undiverged, key=lambda run: (run.settings.seed, run.name)):
            if scores := run.scores(metric):
                repeats[run.settings.seed].append(scores)
        return {seed: mean_curve(curves) for seed, curves in repeats.items()}

    @functools.cached_property
    def _seeds(self) -> dict[int, Curve]:
        return self.curves(self.metric)

    def by_seed(self, step: int | None) -> dict[int, float]:
        return {seed: x for seed, curve in self._seeds.items() if (x := curve.at(step)) is not None}

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """Those that any seed has, so that a young run holds no other back."""
        return mean_curve([*self._seeds.values()]).steps

    @property
    def counted(self) -> list[Run]:
        """The runs whose scores are in the group's mean."""
        return [run for run in self.undiverged if run.scores(self.metric).at(self.step) is not None]

    def differences(self, other: "Group") -> set[str]:
        return {name for name, value in self.identity.items() if value != other.identity[name]}

    @property
    def step(self) -> int | None:
        """Where it is summed up."""
        return int(self.steps[-1]) if len(self.steps) else None


def mean_curve(curves: Sequence[Curve], least: int = 1) -> Curve:
    """The mean at each step that at least this many of the curves have."""
    if len(curves) < max(least, 1):
        return Curve.of()
    if len(curves) == 1:
        return curves[0]
    steps = functools.reduce(np.union1d, (curve.steps for curve in curves))
    totals, counts = np.zeros(len(steps)), np.zeros(len(steps), int)
    for curve in curves:
        places = np.searchsorted(steps, curve.steps)
        totals[places] += curve.values
        counts[places] += 1
    return Curve(steps, totals / counts).where(counts >= least)


def group_runs(runs: Sequence[Run], metric: str) -> list[Group]:
    traits = [run.traits() for run in runs]
    names = dict.fromkeys(name for one in traits for name in one)
    traits = [{name: one.get(name, (None, None)) for name in names} for one in traits]
    differing = [name for name in names if len({one[name][0] for one in traits}) > 1]
    groups: dict[tuple[Any, ...], Group] = {}
    for run, one in zip(runs, traits, strict=True):
        identity, shown = ({name: one[name][part] for name in differing} for part in (0, 1))
        for name in differing:  # two data sets, or two models, under one name
            if any(other[name][1] == one[name][1] and other[name][0] != one[name][0] for other in traits):
                shown[name] = f"{shown[name]} #{[*dict.fromkeys(t[name][0] for t in traits)].index(one[name][0]) + 1}"
        groups.setdefault((*identity.values(), run.test_data), Group(shown, identity, metric, [])).runs.append(run)
    return list(groups.values())


def pair_with_baselines(groups: list[Group], wanted: Mapping[str, str]) -> list[tuple[Group, Group]]:
    """Each group that is not a baseline, with its baseline."""
    ranked = sorted(groups, key=_rank)
    if wanted:
        baselines = _named_baselines(ranked, wanted)
        return [(group, _most_like(group, baselines)) for group in groups if group not in baselines]

    # A group in another precision meets its `fp32` counterpart. Every other group meets the first by `_rank`.
    exact = [group for group in ranked if group.runs[0].settings.precision == "fp32"]
    counterparts = {}
    for group in (group for group in groups if group not in exact):
        if found := [
            x for x in exact if group.differences(x) <= ARITHMETIC_TRAITS and x.scored_data == group.scored_data
        ]:
            counterparts[group] = _most_like(group, found)
    pairs = []
    for group in groups:
        first = next(other for other in ranked if other.scored_data == group.scored_data)
        is_baseline = group is first or (
            group in counterparts.values() and group.differences(first) <= ARITHMETIC_TRAITS
        )
        if group in counterparts or not is_baseline:
            pairs.append((group, counterparts.get(group, first)))
    return pairs


def _most_like(group: Group, others: list[Group]) -> Group:
    return min(others, key=lambda other: (other.scored_data != group.scored_data, len(group.differences(other))))


def _named_baselines(groups: list[Group], wanted: Mapping[str, str]) -> list[Group]:
    def matches(run: Run) -> bool:
        values = run.settings.to_dict() | {"devices": run.traits()["devices"][1]}
        return all(values[name] == (x if name == "devices" else config.parse(name, x)) for name, x in wanted.items())

    found = [group for group in groups if matches(group.runs[0])]
    if not found:
        choice = ", ".join(f"{name}={value}" for name, value in wanted.items())
        raise UserError(f"no run has the baseline's {choice}; the groups are: {'; '.join(g.label for g in groups)}")
    return found


def _rank(group: Group) -> tuple[Any, ...]:
    """Sound, finished groups come first, and among them the nearest to the default settings.

    The best score is no criterion: every other group would then look worse than it is.
    """
    scores = [curve.values[-1] for curve in group.curves("test_bpd").values()]
    guessing = math.log2(group.runs[0].settings.levels)
    blown_up = group.count("diverged") > 0 or max(scores, default=0) > guessing
    settings = group.runs[0].settings.defining()
    distance = sum(_distance(x, getattr(Settings, name)) for name, x in settings.items() if name != "seed")
    lone = len(group.by_seed(group.step)) < 2
    return group.step is None, blown_up, not group.count("finished"), lone, distance, str(group.identity)


def _distance(value: Any, default: Any) -> float:
    """0 for the default, under 1 for a number in proportion to how far off it is, and otherwise 1."""
    if value == default:
        return 0
    if isinstance(value, int | float) and value and default:
        return 1 - 1 / (1 + abs(math.log(value / default)))
    return 1

"""One group against its baseline. No other run has a say in the step, the difference or its interval."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pixelcnn.config import ARITHMETIC_TRAITS
from pixelcnn.lab.report.groups import Group
from pixelcnn.lab.statistics import GAP_OF_INTEREST, LEVEL, Difference


class NotComparable(Exception):
    """Its text says why."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    group: Group
    base: Group
    step: int
    base_step: int
    gap: Difference
    basis: str  # which seeds it rests on, in words

    @classmethod
    def of(cls, group: Group, base: Group) -> "Comparison":
        if group.scored_data != base.scored_data:
            raise NotComparable("they were tested on different data")
        step, base_step = _meeting_steps(group, base)
        ours, theirs = group.by_seed(step), base.by_seed(base_step)
        shared = sorted(ours.keys() & theirs.keys())
        if ours.keys() == theirs.keys() or len(shared) >= max(2, min(len(ours), len(theirs)) / 2):
            gap = Difference.of_pairs([ours[seed] for seed in shared], [theirs[seed] for seed in shared])
            basis = f"{len(shared)} paired seed{'s' * (len(shared) > 1)}"
            if unpaired := sorted(ours.keys() ^ theirs.keys()):
                basis += f" (without a partner: seed {', '.join(map(str, unpaired))})"
        else:
            gap = Difference.of_groups([*ours.values()], [*theirs.values()])
            basis = f"{len(ours)} and {len(theirs)} unpaired seeds"
        return cls(group, base, step, base_step, gap, basis)

    @property
    def is_tuning(self) -> bool:
        return not self.group.differences(self.base) <= ARITHMETIC_TRAITS

    def row(self, holm_p_value: float | None, family: int) -> dict[str, Any]:
        """Its JSON. `family` is how many comparisons the correction was for."""
        gap, metric = self.gap, self.group.metric
        sign = -gap.sign if metric == "images_per_second" else gap.sign
        alone = ("not distinguishable", "worse", "better")[sign]
        verdict = alone if holm_p_value is not None and holm_p_value < LEVEL else "not distinguishable"
        seeds = gap.seeds_needed() if "bpd" in metric and not self.is_tuning else None
        return {
            "settings": self.group.settings,
            "label": self.group.label,
            "baseline": self.base.settings,
            "step": self.step,
            "baseline_step": self.base_step,
            "difference": gap.mean,
            "interval": gap.interval,
            "paired": gap.paired,
            "basis": self.basis,
            "p_value": gap.p_value,
            "holm_p_value": holm_p_value,
            "verdict": verdict,
            "uncorrected_verdict": alone,
            "detectable_gap": gap.detectable,
            "seeds_needed": seeds,
            "explanation": " ".join(self._sentences(verdict, alone, family, seeds)),
        }

    def _sentences(self, verdict: str, alone: str, family: int, seeds: int | None) -> list[str]:
        group, base, gap = self.group, self.base, self.gap
        claims = verdict != "not distinguishable"
        when = f"step {self.step:,}" + (f" against step {self.base_step:,}" if self.step != self.base_step else "")
        found = [f"{group.label} is {verdict} {'than' if claims else 'from'} {base.label} at {when}, on {self.basis}."]
        correction = f"Holm's correction for {family} comparisons"
        if gap.detectable is None:
            found.append("An interval needs two seeds in each group.")
        elif claims:
            found += [f"That holds under {correction}."] * (family > 1)
        elif verdict != alone:
            found.append(f"By itself it would count as {alone}, but that does not hold under {correction}.")
        else:
            found.append(f"These runs could have shown a gap of {gap.detectable:.2g} {unit_of(group.metric, [group])}.")
            if seeds and gap.detectable > GAP_OF_INTEREST:
                found.append(f"A gap of {GAP_OF_INTEREST} would need about {seeds:,} seeds.")
        if not (group.count("finished") and base.count("finished")):
            found.append("Training has not finished, so this may change.")
        if lost := group.count("diverged") + base.count("diverged"):
            found.append(f"This leaves out {lost} diverged run(s), which may matter more than the gap.")
        return found


def _meeting_steps(group: Group, base: Group) -> tuple[int, int]:
    """The ends, where a group counts there. Otherwise the last step that both have."""
    if group.counts_at_its_end or base.counts_at_its_end:
        if group.step and base.step and group.count("finished") and base.count("finished"):
            return group.step, base.step
        if len({one.runs[0].planned_steps for one in (group, base)}) > 1:
            raise NotComparable("their schedules end at different steps, and one has not got there")
    common = np.intersect1d(group.steps, base.steps)
    if not len(common):
        raise NotComparable(f"no step has {group.metric} for both")
    return int(common[-1]), int(common[-1])


def unit_of(metric: str, groups: Sequence[Group]) -> str:
    of_scores = " or ".join(dict.fromkeys(group.runs[0].settings.unit for group in groups))
    return {"grad_norm": "in gradient norm", "images_per_second": "images/s"}.get(metric, of_scores)

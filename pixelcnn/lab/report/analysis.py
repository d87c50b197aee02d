"""Groups runs, and compares each group with its baseline."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pixelcnn import config
from pixelcnn.errors import UserError
from pixelcnn.lab.runs import Run
from pixelcnn.lab.statistics import GAP_OF_INTEREST, Difference

_METRICS = ("test_bpd", "test_bpd_fp32", "validation_bpd", "train_bpd", "grad_norm", "images_per_second")


@dataclasses.dataclass
class Group:
    """Runs that differ in their seed alone. `settings` has only what differs between groups."""

    settings: dict[str, Any]
    identity: dict[str, Any]
    runs: list[Run]
    step: int | None = None  # at which it is summed up

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items()) or "all runs"

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    @property
    def repeated_seeds(self) -> list[int]:
        return sorted(seed for seed, n in collections.Counter(r.settings.seed for r in self.runs).items() if n > 1)

    def by_step(self, metric: str) -> dict[int | None, dict[int, float]]:
        """Each seed's value at each step. Repeats of a seed are not independent, so they are averaged."""
        repeats = collections.defaultdict(list)
        for run in self.runs:
            for step, value in run.scores(metric).items() if run.status != "diverged" else ():
                repeats[step, run.settings.seed].append(value)
        table: dict[int | None, dict[int, float]] = collections.defaultdict(dict)
        for (step, seed), values in sorted(repeats.items()):
            table[step][seed] = statistics.fmean(values)
        return table

    def by_seed(self, metric: str, step: int | None) -> dict[int, float]:
        return self.by_step(metric)[step]

    def mean_curve(self, metric: str) -> dict[int, float]:
        """At the steps that every seed has."""
        table = self.by_step(metric)
        seeds = max(map(len, table.values()), default=0)
        return {step: statistics.fmean(x.values()) for step, x in table.items() if step and len(x) == seeds}


@dataclasses.dataclass
class Report:
    """`runs`, `groups` and `comparisons` are the JSON. `members` are the groups themselves, in that order."""

    metric: str
    members: list[Group]
    runs: list[dict[str, Any]]
    groups: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("metric", "runs", "groups", "comparisons", "notes")}


def analyse(runs: Sequence[Run], unstarted: Sequence[str], metric: str, baseline: Mapping[str, str]) -> Report:
    if metric not in _METRICS:
        raise UserError(f"the metric must be one of {', '.join(_METRICS)}, not {metric!r}")
    groups, notes = _group(runs), []
    for group in groups:
        peers = (run for run in runs if run.test_data == group.runs[0].test_data)
        group.step = _common_step(peers, metric) or _common_step(group.runs, metric)
        notes += _notes(group, metric)

    if len({run.test_data for run in runs}) > 1:
        notes.append("Some runs were tested on different data. Those are not compared with each other.")
    notes += [f"{name} never began training: see its train.log." for name in unstarted]

    baselines, comparisons = _baselines(groups, baseline), []
    for group in (group for group in groups if not any(group is other for other in baselines)):
        base = max(baselines, key=lambda base: _likeness(group, base))
        step = group.step if group.step == base.step else _common_step(group.runs + base.runs, metric)
        if base.runs[0].test_data != group.runs[0].test_data:
            notes.append(f"{group.label} is not compared with {base.label}: they were tested on different data.")
        elif not (group.by_seed(metric, step) and base.by_seed(metric, step)):
            notes.append(f"{group.label} is not compared with {base.label}: no step has {metric} for both.")
        else:
            comparisons.append(_compare(group, base, metric, step))
    rows = [_run_row(run, group, metric) for group in groups for run in group.runs]
    return Report(metric, groups, rows, [_group_row(group, metric) for group in groups], comparisons, notes)


def _group(runs: Sequence[Run]) -> list[Group]:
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
        groups.setdefault((*identity.values(), run.test_data), Group(shown, identity, [])).runs.append(run)
    return list(groups.values())


def _common_step(runs: Iterable[Run], metric: str) -> int | None:
    """The last step that all have reached, of those that have a score and have not diverged."""
    steps = [set(scores) for run in runs if run.status != "diverged" and (scores := run.scores(metric))]
    return max(set.intersection(*steps), default=None) if steps else None


def _baselines(groups: list[Group], wanted: Mapping[str, str]) -> list[Group]:
    def matches(group: Group, choice: Mapping[str, str]) -> bool:
        run = group.runs[0]
        values = run.settings.to_dict() | {"devices": run.traits()["devices"][1]}
        return all(values[name] == (x if name == "devices" else config.parse(name, x)) for name, x in choice.items())

    if not wanted:
        found = []
        for data in dict.fromkeys(group.runs[0].test_data for group in groups):
            peers = [group for group in groups if group.runs[0].test_data == data]
            exact = [group for group in peers if matches(group, {"precision": "fp32"})]
            found += exact if 0 < len(exact) < len(peers) else peers[:1]
        return found
    found = [group for group in groups if matches(group, wanted)]
    if not found:
        choice = ", ".join(f"{name}={value}" for name, value in wanted.items())
        raise UserError(f"no run has the baseline's {choice}; the groups are: {'; '.join(g.label for g in groups)}")
    return found


def _likeness(group: Group, base: Group) -> tuple[bool, int]:
    """Where several groups have the baseline's value, each group meets the one most like it."""
    same = sum(value == base.identity[name] for name, value in group.identity.items())
    return group.runs[0].test_data == base.runs[0].test_data, same


def _compare(group: Group, base: Group, metric: str, step: int | None) -> dict[str, Any]:
    ours, theirs = group.by_seed(metric, step), base.by_seed(metric, step)
    shared = sorted(ours.keys() & theirs.keys())
    if ours.keys() == theirs.keys() or len(shared) >= max(2, min(len(ours), len(theirs)) / 2):
        gap = Difference.of_pairs([ours[seed] for seed in shared], [theirs[seed] for seed in shared])
        basis = f"{len(shared)} paired seed{'s' * (len(shared) > 1)}"
        if unpaired := sorted(ours.keys() ^ theirs.keys()):
            basis += f" (without a partner: seed {', '.join(map(str, unpaired))})"
    else:
        gap = Difference.of_groups([*ours.values()], [*theirs.values()])
        basis = f"{len(ours)} and {len(theirs)} unpaired seeds"

    sign = -gap.sign if metric == "images_per_second" else gap.sign
    verdict = ("not distinguishable", "worse", "better")[sign]
    unit, seeds = unit_of(metric), gap.seeds_needed() if "bpd" in metric else None
    text = f"{group.label} is {verdict} {'than' if sign else 'from'} {base.label} at {basis}."
    if gap.interval is None:
        text += " An interval needs two seeds in each group."
    else:
        text += f" These runs could have shown a gap of {gap.detectable:.2g} {unit}."
        text += f" A gap of {GAP_OF_INTEREST} would need about {seeds:,} seeds." if seeds else ""
    if lost := group.count("diverged") + base.count("diverged"):
        text += f" This leaves out {lost} diverged run(s), which may matter more than the gap."
    return {
        "settings": group.settings,
        "label": group.label,
        "baseline": base.settings,
        "step": step,
        "difference": gap.mean,
        "interval": gap.interval,
        "paired": gap.paired,
        "verdict": verdict,
        "detectable_gap": gap.detectable,
        "seeds_needed": seeds,
        "explanation": text,
    }


def unit_of(metric: str) -> str:
    return {"grad_norm": "in gradient norm", "images_per_second": "images/s"}.get(metric, "bits/dim")


def _notes(group: Group, metric: str) -> list[str]:
    notes = []
    if seeds := group.repeated_seeds:
        notes.append(
            f"{group.label} repeats seed {', '.join(map(str, seeds))}: repeats are averaged, and count as one."
        )
    if blank := [run.name for run in group.runs if run.status != "diverged" and not run.scores(metric)]:
        notes.append(f"No {metric} yet in: {', '.join(blank)}.")
    elif group.step is None and group.count("diverged") < len(group.runs):
        notes.append(f"The runs of {group.label} have no step with {metric} in common.")
    return notes


def _group_row(group: Group, metric: str) -> dict[str, Any]:
    values = list(group.by_seed(metric, group.step).values())
    reached = [run.reached_at for run in group.runs if run.reached_at]
    return {
        "settings": group.settings,
        "label": group.label,
        "n": len(values),
        "mean": statistics.fmean(values) if values else None,
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "step": group.step,
        "runs": len(group.runs),
        "unfinished": group.count("unfinished"),
        "diverged": group.count("diverged"),
        "skipped_steps": sum(run.skipped_steps for run in group.runs),
        "repeated_seeds": group.repeated_seeds,
        "reached_published_at": sorted(reached) if group.runs[0].on_cifar10 else None,
    }


def _run_row(run: Run, group: Group, metric: str) -> dict[str, Any]:
    scores = run.scores(metric)
    return {
        "name": run.name,
        "settings": group.settings,
        "seed": run.settings.seed,
        "status": run.status,
        "last_step": run.last_step,
        "step": group.step,
        "value": scores.get(group.step or 0),
        "last_value": scores[max(scores)] if scores else None,
        "skipped_steps": run.skipped_steps,
        "repeated_seed": run.settings.seed in group.repeated_seeds,
        "reached_published_at": run.reached_at,
    }

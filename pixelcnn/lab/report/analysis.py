"""Puts a report together: a row for each run, group and comparison, and notes on what needs care."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pixelcnn.config import PUBLISHED_BPD
from pixelcnn.lab import published
from pixelcnn.lab.report.comparison import Comparison, NotComparable
from pixelcnn.lab.report.groups import Group, group_runs, pair_with_baselines
from pixelcnn.lab.runs import Run
from pixelcnn.lab.statistics import holm


@dataclasses.dataclass
class Report:
    """All but `members` is the JSON. `members` are the groups themselves, in the order of `groups`."""

    metric: str
    members: list[Group]
    runs: list[dict[str, Any]]
    groups: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    published: list[dict[str, Any]]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("metric", "runs", "groups", "comparisons", "published", "notes")}


def analyse(runs: Sequence[Run], unstarted: Sequence[str], metric: str, baseline: Mapping[str, str]) -> Report:
    groups = group_runs(runs, metric)
    notes = [note for group in groups for note in _notes(group)]
    if len({group.scored_data for group in groups}) > 1:
        notes.append(
            "Some runs were tested on different data, or at different n_bits. Those are not compared with each other."
        )
    notes += unstarted

    comparisons = []
    for group, base in pair_with_baselines(groups, baseline):
        try:
            comparisons.append(Comparison.of(group, base))
        except NotComparable as reason:
            notes.append(f"{group.label} is not compared with {base.label}: {reason}.")
    if metric.startswith("test_") and any(one.is_tuning for one in comparisons):
        remedy = "" if all(run.has_validation for run in runs) else "train with --validation_examples=N, and "
        notes.append(f"Test scores must not choose settings. To choose, {remedy}use --metric=validation_bpd.")

    corrected = holm([one.gap.p_value for one in comparisons])
    family = len(corrected) - corrected.count(None)
    return Report(
        metric,
        groups,
        [_run_row(run, group) for group in groups for run in group.runs],
        [_group_row(group) for group in groups],
        [one.row(p_value, family) for one, p_value in zip(comparisons, corrected, strict=True)],
        published.points(runs),
        notes,
    )


def _notes(group: Group) -> list[str]:
    notes, alive = [], group.undiverged
    if seeds := group.repeated_seeds:
        notes.append(
            f"{group.label} repeats seed {', '.join(map(str, seeds))}: repeats are averaged, and count as one."
        )
    if blank := [run.name for run in alive if not run.scores(group.metric)]:
        notes.append(f"No {group.metric} yet in: {', '.join(blank)}.")
    accounted_for = {*blank, *(run.name for run in group.counted)}
    if young := [run.name for run in alive if run.name not in accounted_for]:
        notes.append(f"Left out, having no {group.metric} at step {group.step:,}: {', '.join(young)}.")
    settings = group.runs[0].settings
    if used := [name for name in ("flip", "crop_size") if getattr(settings, name)]:
        notes.append(f"Augmented by {' and '.join(used)}: {group.label}. Published figures are without augmentation.")
    return notes


def _group_row(group: Group) -> dict[str, Any]:
    values = list(group.by_seed(group.step).values())
    reached = [*filter(None, map(published.reached_at, group.runs))]
    first, images, seconds = group.runs[0], [], []
    if step := group.step:
        for run in group.counted:
            images.append(int(run.images_after(min(step, run.last_step))))  # `patience` may have stopped it
            seconds += [run.seconds_per_step * images[-1] / run.settings.batch_size] if run.seconds_per_step else []
    is_comparable = group.metric.startswith("test_") and any(map(published.score_of, group.runs))
    flops = first.record.get("flops_per_image")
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
        "reached_published_at": sorted(reached) if any(map(published.score_of, group.runs)) else None,
        "from_published": statistics.fmean(values) - PUBLISHED_BPD if is_comparable and values else None,
        "parameters": first.record.get("parameters"),
        "flops": flops * statistics.fmean(images) if flops and images else None,
        "training_seconds": statistics.fmean(seconds) if seconds else None,
    }


def _run_row(run: Run, group: Group) -> dict[str, Any]:
    scores = run.scores(group.metric)
    return {
        "name": run.name,
        "settings": group.settings,
        "seed": run.settings.seed,
        "status": run.status,
        "last_step": run.last_step,
        "step": group.step,
        "value": scores.at(group.step),
        "last_value": scores.last,
        "skipped_steps": run.skipped_steps,
        "repeated_seed": run.settings.seed in group.repeated_seeds,
        "reached_published_at": published.reached_at(run),
    }

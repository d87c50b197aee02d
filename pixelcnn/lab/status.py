"""Where runs stand now. This reads their files, writes nothing, and does not import jax."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pixelcnn import console
from pixelcnn.config import PUBLISHED_BPD
from pixelcnn.lab import published
from pixelcnn.lab.runs import Run
from pixelcnn.storage import heartbeat
from pixelcnn.tables import Table, number


class NoGap(Exception):
    """Its text says why."""


def of(run: Run, against: Run | None = None) -> dict[str, Any]:
    """One run's JSON."""
    row: dict[str, Any] = {"path": str(run.directory), "name": run.name, "state": run.status, "step": run.last_step}
    row |= {"steps": run.planned_steps, "seconds_left": None}
    if run.status != "finished" and (beat := heartbeat.of_living_job(run.directory)):
        row |= {"state": "running", "step": max(beat.step or 0, run.last_step)}
        if beat.seconds_left is not None:
            row["seconds_left"] = max(beat.seconds_left - (time.time() - beat.time), 0)
    elif run.status == "unfinished":
        # Where it will resume. A copy of a run may lack the checkpoints, but each evaluation followed one.
        saved = run.directory.saved_steps() or run.curves["test_bpd"].steps.tolist()
        row |= {"state": "stopped", "step": max(saved, default=0)}
    for metric in ("test_bpd", "validation_bpd"):
        scores = run.scores(metric)
        row |= {metric: scores.last, f"best_{metric}": min(scores.values.tolist(), default=None)}
    row |= {"train_bpd": run.curves["train_bpd"].last, "skipped_steps": run.skipped_steps}
    row["from_published"] = published.distance(run)
    if against:
        try:
            row |= _gap(run, against)
        except NoGap as reason:
            row |= {"gap": None, "gap_images": None, "gap_note": f"No gap for {run.name}: {reason}."}
    return row


def _gap(run: Run, other: Run) -> dict[str, Any]:
    """At the run's latest score that lies within the other's scores."""
    if run.test_data != other.test_data:
        raise NoGap("the two were tested on different data")
    ours, theirs = run.scores("test_bpd"), other.scores("test_bpd")
    seen, their_seen = run.images_after(ours.steps), other.images_after(theirs.steps)
    [within] = np.nonzero((seen >= their_seen[0]) & (seen <= their_seen[-1]) if len(theirs) else [])
    if not len(within):
        raise NoGap("the two have no test scores yet after about as many images")
    images = int(seen[within[-1]])
    gap = float(ours.values[within[-1]] - np.interp(images, their_seen, theirs.values))
    note = f"For {run.name}, the other run's score is interpolated between two of its evaluations."
    return {"gap": gap, "gap_images": images, "gap_note": None if images in their_seen else note}


def table(rows: Sequence[dict[str, Any]]) -> Table:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        of_all = f" of {row['steps']:,} ({100 * row['step'] // row['steps']}%)" if row["steps"] else ""
        found = {"Run": row["name"], "State": row["state"], "Step": f"{row['step']:,}{of_all}"}
        found["Time left"] = "-" if row["seconds_left"] is None else console.duration(row["seconds_left"])
        found["Train"] = number(row["train_bpd"], ".4f")
        for name in ("test", "validation"):
            latest, best = row[f"{name}_bpd"], row[f"best_{name}_bpd"]
            found[name.title()] = number(latest, ".4f") + (f" (best {best:.4f})" if best != latest else "")
        found[f"From {PUBLISHED_BPD}"] = number(row["from_published"], "+.4f")
        found["Gap"] = "-" if row.get("gap") is None else f"{row['gap']:+.4f} after {row['gap_images']:,} images"
        return found | {"Skipped steps": number(row["skipped_steps"] or None, ",")}

    return Table.of("Runs, with scores in bits/dim", [*map(cells, rows)])

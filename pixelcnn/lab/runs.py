"""Runs as their three JSON files describe them, from any machine, finished or not."""

import array
import concurrent.futures
import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from pixelcnn import config, files
from pixelcnn.config import Settings
from pixelcnn.data import cifar, recorded
from pixelcnn.errors import UserError
from pixelcnn.storage import metrics, records
from pixelcnn.storage.run_directory import RunDirectory

READERS = 16  # threads, since a bucket answers each request slowly


@dataclasses.dataclass(frozen=True)
class Curve:
    """Finite values at rising steps."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, points: Any = ()) -> "Curve":
        """From steps and values in turn. Of two values at one step, the later counts."""
        steps, values = np.reshape(points, (-1, 2))[::-1].T
        steps, latest = np.unique(steps.astype(np.int32), return_index=True)
        return cls(steps, values[latest]).where(np.isfinite(values[latest]))

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, chosen: np.ndarray) -> "Curve":
        return Curve(self.steps[chosen], self.values[chosen])

    def at(self, step: int | None) -> float | None:
        return next(iter(self.values[self.steps == step].tolist()), None)

    @property
    def last(self) -> float | None:
        return float(self.values[-1]) if len(self) else None


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's records, and what a report needs of its log.

    Attributes:
        curves: the test and training scores, and the metric that it was read for.
        status: "finished", "unfinished" or "diverged".
    """

    name: str
    directory: RunDirectory
    settings: Settings
    record: records.Record
    curves: dict[str, Curve]
    status: str
    last_step: int
    skipped_steps: int
    seconds_per_step: float | None  # without compiling, evaluating and saving

    @classmethod
    def read(cls, directory: RunDirectory, name: str, metric: str = "test_bpd") -> "Run":
        record, settings = directory.record(records.FOR_REPORTS), directory.settings()
        points = {key: array.array("d") for key in ("test_bpd", "test_examples", "train_bpd", metric)}
        seconds, start = 0.0, records.start_of(record).step
        timed_to, last_step, skipped, gave_up_at, evaluation = start, start, 0, -1, None
        validated: list[metrics.Line] = []
        for line in metrics.scan(directory.metrics_file):
            for key in points.keys() & line.keys():
                points[key].extend((line["step"], math.nan if line[key] is None else line[key]))
            if rate := line.get("images_per_second"):
                seconds, timed_to = seconds + (line["step"] - timed_to) * settings.batch_size / rate, line["step"]
            last_step, skipped = max(last_step, line["step"]), max(skipped, line.get("skipped_steps", 0))
            gave_up_at = line["step"] if line.get("diverged") else gave_up_at
            evaluation = line if "test_bpd" in line and line["step"] else evaluation
            validated += [line] if settings.patience is not None and "validation_bpd" in line else []

        planned = settings.num_steps or record.get("steps", math.inf)
        has_ended = metrics.has_stalled(validated, settings.patience) or (evaluation and evaluation["step"] >= planned)
        if has_ended and (ranked := metrics.best_steps(validated)):  # its result is that of the weights it hands over
            evaluation = next(line for line in validated if line["step"] == ranked[0])
            for key in points.keys() & {*evaluation, "test_bpd_fp32"}:  # which only the last weights have
                points[key].extend((planned, math.nan if evaluation.get(key) is None else evaluation[key]))

        if gave_up_at == last_step or (evaluation and metrics.has_diverged(evaluation["test_bpd"])):
            status = "diverged"
        else:
            status = "finished" if has_ended else "unfinished"
        curves = {key: Curve.of(values) for key, values in points.items()}
        return cls(
            name,
            directory,
            settings,
            record,
            curves,
            status,
            last_step,
            skipped,
            seconds / (timed_to - start) if timed_to > start else None,
        )

    @property
    def planned_steps(self) -> int | None:
        return self.settings.num_steps or self.record.get("steps")

    def images_after(self, steps: Any) -> Any:
        """How many it has trained on by then. A branch's parent may have had another batch size."""
        start = records.start_of(self.record)
        return start.images + (np.asarray(steps, np.int64) - start.step) * self.settings.batch_size

    @property
    def has_validation(self) -> bool:
        return bool(self.settings.validation_examples or self.record["data"].get("validation_examples"))

    @functools.cached_property
    def test_data(self) -> tuple[str, int | None, int]:
        """What its test scores are of: a name, how many of its images, and how many bits of each colour."""
        data, counted = self.record["data"], self.curves["test_examples"].last
        planned = min(filter(None, (self.settings.eval_examples, data.get("test_examples"))), default=None)
        count = planned if counted is None else int(counted)
        return recorded.name_of_test_images(data, count), count, self.settings.n_bits

    def scored_data(self, metric: str) -> object:
        """Two runs' values of a metric can be compared only if this is the same."""
        return (self.record["data"]["hash"], self.settings.n_bits) if metric == "validation_bpd" else self.test_data

    def scores(self, metric: str) -> Curve:
        """The metric's curve, less any test scores from before `eval_examples` was changed."""
        curve, counts = self.curves[metric], self.curves["test_examples"]
        if not metric.startswith("test_"):
            return curve
        if self.record["data"].get("merged_test"):
            return Curve.of()
        return curve.where(~np.isin(curve.steps, counts.steps[counts.values != self.test_data[1]]))

    @property
    def on_cifar10(self) -> bool:
        return self.test_data == (cifar.TEST_HASH, 10_000, 8)

    @property
    def trains_on_cifar10(self) -> bool:
        return self.test_data[0] == cifar.TEST_HASH and self.record["data"].get("train_examples") == 50_000

    def traits(self) -> dict[str, tuple[Any, Any]]:
        """What may set it apart from another run, the seed aside: each as (identity, what to show)."""
        settings, record = self.settings, self.record
        values = settings.defining() | {"microbatch_size": settings.microbatch_size}
        traits = {name: (x, x) for name, x in values.items() if name not in ("seed", *config.DATASETS)}
        traits |= {name: (getattr(settings, name),) * 2 for name in ("deterministic", "patience")}
        # Paths differ between machines, so their content identifies them.
        traits["dataset"] = record["data"]["hash"], " and ".join(settings.datasets().values())
        traits["init_from"] = str(record.get("parent") or settings.init_from), settings.init_from
        branch_points = [(x["position"]["step"], x["checksum"]) for x in record.get("branches", [])]
        traits["branch_from"] = str(branch_points), settings.branch_from
        traits["eval_examples"] = (self.test_data[1],) * 2
        parts = [part.get("devices", {}) for part in (*record.get("earlier", []), record)]
        hardware = dict.fromkeys(f"{part.get('count', '?')} x {part.get('kind', '?')}" for part in parts)
        return traits | {"devices": (", then ".join(hardware),) * 2}


def find(paths: Iterable[str], metric: str) -> tuple[list[Run], list[str]]:
    """Every run in or below the paths, each once; and a note on each that failed to start or cannot be read."""
    found: dict[str, tuple[RunDirectory, bool]] = {}
    with concurrent.futures.ThreadPoolExecutor(READERS) as threads:
        for path in paths:
            root = files.absolute(path)
            if not root.is_dir():
                raise UserError(f"{path} is not a directory")
            below = _search(root, threads)
            if not any(has_begun for _, has_begun in below):
                raise UserError(f"{path} holds no run: no folder in it has a config.json and a run.json")
            found |= {str(x[0]) if files.is_remote(root) else os.path.realpath(str(x[0])): x for x in below}
        parts = [str(run).split("/") for run, _ in found.values()]
        shared = len(os.path.commonprefix([name[:-1] for name in parts]))  # noqa: RUF071 (lists of parts)
        named = {"/".join(name[shared:]): x for x, name in zip(found.values(), parts, strict=True)}
        begun = [name for name, (_, has_begun) in named.items() if has_begun]
        unstarted = [name for name, (_, has_begun) in named.items() if not has_begun]
        read = [*threads.map(lambda name: _read_or_refusal(named[name][0], name, metric), begun)]
    runs, refusals = [x for x in read if isinstance(x, Run)], [x for x in read if isinstance(x, UserError)]
    if not runs:
        raise refusals[0]
    notes = [f"{name} never began training: see its train.log." for name in unstarted]
    notes += [*filter(None, map(_note_on_leaks, runs))]
    notes += [f"A run is left out, since {refusal}." for refusal in refusals]
    return runs, notes


def _note_on_leaks(run: Run) -> str | None:
    facts = run.record["data"]
    if recorded.merged_test(facts, run.settings.dataset):
        facts["merged_test"] = True
        return f"{run.name} has no test score: the release that began it took its test images for training images."
    if leaked := facts.get("test_in_train"):
        return f"In {run.name}, {leaked:,} test images are also training images."
    return None


def _read_or_refusal(directory: RunDirectory, name: str, metric: str) -> Run | UserError:
    try:
        return Run.read(directory, name, metric)
    except UserError as refusal:
        return refusal


def _search(root: epath.Path, threads: concurrent.futures.Executor) -> list[tuple[RunDirectory, bool]]:
    """The runs down to a depth of four, in the order of their paths, and whether each has begun."""

    def listing(folder: epath.Path) -> list[str]:
        return [child.name for child in folder.iterdir()] if folder.is_dir() else []

    found, level = [], [root]
    for _ in range(5):
        listings, level = [*zip(level, threads.map(listing, level), strict=True)], []
        for folder, names in listings:
            run = RunDirectory(folder)
            has_begun = run.record_file.name in names or run.metrics_file.name in names
            if has_begun or ("seed=" in folder.name and run.log_file.name in names):
                found.append((run, has_begun))
            else:
                level += [folder / name for name in names if not name.startswith(".")]
    return sorted(found, key=lambda one: one[0].path.parts)


def parse_choice(text: str) -> tuple[str, str]:
    """NAME=VALUE, as `--vary` and `--baseline` take it."""
    name, equals, value = text.removeprefix("config.").partition("=")
    if not equals or not value:
        raise UserError(f"{text!r} must have the form SETTING=VALUE")
    if name != "devices":
        config.kind(name)
    return name, value

"""Runs as their three JSON files describe them, from any machine, finished or not."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from pixelcnn import config, files
from pixelcnn.config import PUBLISHED_BPD, Settings
from pixelcnn.data import cifar
from pixelcnn.errors import UserError, require_format
from pixelcnn.storage import metrics
from pixelcnn.storage.run_directory import FORMAT_VERSION, RunDirectory


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    settings: Settings
    record: dict[str, Any]
    lines: list[metrics.Line]

    @classmethod
    def read(cls, directory: RunDirectory, name: str) -> "Run":
        record = files.read_json(directory.record_file)
        require_format(record.get("format_version", 1), FORMAT_VERSION, directory.record_file)
        return cls(name, directory.settings(), record, metrics.read(directory.metrics_file))

    def curve(self, metric: str) -> dict[int, float]:
        """The metric's finite values, by step."""
        values = ((line["step"], line.get(metric)) for line in self.lines)
        return {step: x for step, x in values if isinstance(x, int | float) and math.isfinite(x)}

    @property
    def last_step(self) -> int:
        return max((line["step"] for line in self.lines), default=0)

    @property
    def skipped_steps(self) -> int:
        return int(max(self.curve("skipped_steps").values(), default=0))

    @property
    def status(self) -> str:
        scored = [line["step"] for line in self.lines if "test_bpd" in line]
        if any(line.get("diverged") for line in self.lines):
            return "diverged"
        if scored and scored[-1] not in self.curve("test_bpd"):
            return "diverged"
        planned = self.settings.num_steps or self.record.get("steps", math.inf)
        return "finished" if scored and scored[-1] >= planned else "unfinished"

    @property
    def test_data(self) -> tuple[str, int | None]:
        """What its scores are of: a hash, and how many images from the start."""
        data = self.record.get("data", {})
        counts = self.curve("test_examples").values()
        planned = min(filter(None, (self.settings.eval_examples, data.get("test_examples"))), default=None)
        return data.get("test_hash", self.settings.dataset), int([*counts][-1]) if counts else planned

    def scores(self, metric: str) -> dict[int, float]:
        """The curve, less any test scores from before `eval_examples` was changed."""
        counts, curve = self.curve("test_examples"), self.curve(metric)
        if not metric.startswith("test_"):
            return curve
        count = self.test_data[1]
        return {step: x for step, x in curve.items() if counts.get(step, count) == count}

    @property
    def on_cifar10(self) -> bool:
        return self.test_data == (cifar.TEST_HASH, 10_000)

    @property
    def reached_at(self) -> int | None:
        """The first step whose score on all of CIFAR-10's test set rounds to the published one or lower."""
        steps = (step for step, x in self.scores("test_bpd").items() if x < PUBLISHED_BPD + 0.005)
        return min(steps, default=None) if self.on_cifar10 else None

    def traits(self) -> dict[str, tuple[Any, Any]]:
        """What may set it apart from another run, the seed aside: each as (identity, what to show)."""
        settings, record = self.settings, self.record
        values = settings.defining() | {"microbatch_size": settings.microbatch_size}
        traits = {name: (x, x) for name, x in values.items() if name != "seed"}
        traits["deterministic"] = (settings.deterministic,) * 2
        # Paths differ between machines, so their content identifies them.
        traits["dataset"] = record.get("data", {}).get("hash", settings.dataset), settings.dataset
        traits["init_from"] = str(record.get("parent") or settings.init_from), settings.init_from
        traits["eval_examples"] = (self.test_data[1],) * 2
        parts = [part.get("devices", {}) for part in (*record.get("earlier", []), record)]
        hardware = dict.fromkeys(f"{part.get('count', '?')} x {part.get('kind', '?')}" for part in parts)
        return traits | {"devices": (", then ".join(hardware),) * 2}


def find(paths: Iterable[str]) -> tuple[list[Run], list[str]]:
    """Every run in or below the paths, each once; and the names of a sweep's runs that failed to start."""
    found: dict[str, RunDirectory] = {}
    for path in paths:
        root = files.absolute(path)
        if not root.is_dir():
            raise UserError(f"{path} is not a directory")
        below = list(_search(root, depth=4))
        if not any(map(_has_begun, below)):
            raise UserError(f"{path} holds no run: no folder in it has a config.json and a run.json")
        found |= {str(run) if files.is_remote(root) else os.path.realpath(str(run)): run for run in below}
    parts = [str(run).split("/") for run in found.values()]
    shared = len(os.path.commonprefix([name[:-1] for name in parts]))  # noqa: RUF071 (lists of parts)
    named = {"/".join(name[shared:]): run for run, name in zip(found.values(), parts, strict=True)}
    runs = {name: Run.read(run, name) for name, run in named.items() if _has_begun(run)}
    return list(runs.values()), [name for name in named if name not in runs]


def _has_begun(run: RunDirectory) -> bool:
    return run.record_file.exists() or run.metrics_file.exists()


def _search(folder: epath.Path, depth: int) -> Iterator[RunDirectory]:
    run = RunDirectory(folder)
    if _has_begun(run) or ("seed=" in folder.name and run.log_file.exists()):
        yield run
    elif depth:
        for child in sorted(folder.iterdir()):
            if not child.name.startswith(".") and child.is_dir():
                yield from _search(child, depth - 1)


def parse_choice(text: str) -> tuple[str, str]:
    """NAME=VALUE, as `--vary` and `--baseline` take it."""
    name, equals, value = text.removeprefix("config.").partition("=")
    if not equals or not value:
        raise UserError(f"{text!r} must have the form SETTING=VALUE")
    if name != "devices":
        config.kind(name)
    return name, value

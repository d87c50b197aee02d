"""Trains every combination of some settings at several seeds, each in a process of its own."""

import hashlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pixelcnn import config, console, files, registry
from pixelcnn.config import Settings
from pixelcnn.data import recorded
from pixelcnn.data.opening import is_path
from pixelcnn.data.source import Request
from pixelcnn.errors import EXIT_DIVERGED, EXIT_STOPPED, Stopped, UserError
from pixelcnn.lab.runs import Run, parse_choice
from pixelcnn.storage.logs import GrowingFile
from pixelcnn.storage.run_directory import RunDirectory

MAX_RUNS = 10_000
_LOGGING = "keeping its output"


def parse_vary(texts: Sequence[str]) -> dict[str, list[Any]]:
    varied: dict[str, list[Any]] = {}
    for name, values in map(parse_choice, texts):
        if name in ("seed", "workdir"):
            raise UserError(f"a sweep sets {name} itself: use --seeds and --workdir")
        parsed = (config.parse(name, value.strip()) for value in values.split(",") if value.strip())
        varied[name] = [*dict.fromkeys([*varied.get(name, []), *parsed])]
        if not varied[name]:
            raise UserError(f"--vary={name}= has no values")
    return varied


def combinations(
    varied: Mapping[str, list[Any]], seeds: range, root: str, ablate: bool = False
) -> Iterator[dict[str, Any]]:
    """What sets each run apart. Seeds come slowest, so that a sweep cut short has whole pairs.

    To `ablate` is to take each setting's first value, and then to change one setting at a time.
    """
    names = sorted(varied)  # so that a run's folder does not depend on the order of the flags
    firsts = [varied[name][0] for name in names]
    changed = [[*firsts[:i], x, *firsts[i + 1 :]] for i, name in enumerate(names) for x in varied[name][1:]]
    if len(seeds) * (1 + len(changed) if ablate else math.prod(map(len, varied.values()))) > MAX_RUNS:
        raise UserError(f"that makes more than {MAX_RUNS:,} runs")
    rows: Iterable[Any] = [firsts, *changed] if ablate else itertools.product(*(varied[name] for name in names))
    for seed, values in itertools.product(seeds, rows):
        choice = dict(zip(names, values, strict=True)) | {"seed": seed}
        folder = files.absolute(root) / _folder(choice)
        # Releases 1.0 and 1.1 spelled an unset value as Python does.
        if None in values and (earlier := folder.with_name(_folder(choice, "None"))).exists():
            folder = earlier
        yield choice | {"workdir": str(folder)}


def _folder(choice: Mapping[str, Any], unset: str = "none") -> str:
    return ",".join(f"{name}={unset if x is None else _in_a_name(str(x))}" for name, x in choice.items())


def _in_a_name(value: str) -> str:
    if re.fullmatch(r"[\w.+-]{1,40}", value):
        return value
    return re.sub(r"\W+", "_", value)[-24:] + "-" + hashlib.sha256(value.encode()).hexdigest()[:6]


def command(settings: Settings) -> list[str]:
    """It gives every setting, so that the run takes none from elsewhere."""
    flags = (f"--{name}={x}" for name, x in (settings.to_dict() | settings.defining()).items())
    # A user's script must run again in each process, to register its parts.
    program = [os.path.abspath(sys.argv[0])] if registry.has_additions() else ["-m", "pixelcnn"]
    return [sys.executable, *program, "train", *flags]


def outcome(settings: Settings) -> str | None:
    """ "finished" or "diverged" if this run has ended. Otherwise training will continue it, or say why not."""
    directory = RunDirectory(str(settings.workdir))
    try:
        run = Run.read(directory, "")
    except UserError:
        return None
    length = ("num_steps", "num_epochs", "max_skipped_steps", "patience")
    if run.settings.defining() != settings.defining() or any(
        getattr(run.settings, x) != getattr(settings, x) for x in length
    ):
        return None
    saved = (directory.checkpoints / str(run.last_step)).exists()
    return run.status if run.status == "diverged" or (run.status == "finished" and saved) else None


def require_unchanged_data(runs: Sequence[Settings]) -> None:
    """Refuses to call runs done, or to add to them, once their files hold other images or labels."""
    checked = set()
    for settings in runs:
        directory = RunDirectory(str(settings.workdir))
        paths = [*filter(is_path, settings.datasets().values())]
        if not (paths and directory.exists() and directory.has_progress()):
            continue
        stored, facts = directory.settings(), directory.record()["data"]
        if stored.datasets() != settings.datasets() or facts["hash"] in checked:
            continue
        checked.add(facts["hash"])
        if gone := [path for path in paths if not (files.is_remote(path) or Request.of(path).path.exists())]:
            console.warn(f"{gone[0]}, the data of {directory}, is gone")
        elif recorded.reopen(stored, facts, directory.read_keys()).hash != facts["hash"]:
            raise UserError(
                f"{' or '.join(paths)} has changed since {directory} was trained: restore it, or choose another workdir"
            )


def has_validation(runs: Sequence[Settings]) -> bool:
    directory = RunDirectory(str(runs[0].workdir))
    own_split = directory.exists() and directory.record()["data"].get("validation_examples")
    return bool(own_split) or all(settings.validation_examples or settings.validation_dataset for settings in runs)


def run_here(runs: Sequence[Settings]) -> list[str]:
    """One after another, going on past failures. Gives the names of the runs that failed."""
    failed = []
    with console.progress("runs", len(runs)) as advance:
        for number, settings in enumerate(runs, 1):
            directory = RunDirectory(str(settings.workdir))
            _wait_until_free(directory)
            status = _train(settings, directory, f"[{number}/{len(runs)} {directory.path.name}]")
            if status == EXIT_STOPPED:
                raise Stopped("the sweep is stopped; the same command does what is missing")
            if status not in (0, EXIT_DIVERGED):  # divergence is a result, which the report counts
                failed.append(directory.path.name)
            advance(1)
    return failed


def _wait_until_free(directory: RunDirectory) -> None:
    """A killed sweep's last run may outlive it for a moment."""
    if directory.in_use():
        console.say(f"Waiting for the job that is running in {directory}...")
    while directory.in_use():
        time.sleep(1)


def _train(settings: Settings, directory: RunDirectory, prefix: str) -> int:
    """Shows the run's output and keeps it. A signal is passed on, so that the run saves."""
    log, signalled = _opened_log(directory), []
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "errors": "replace"}
    with subprocess.Popen(command(settings), **pipes) as child:

        def pass_on(number: int, frame: Any) -> None:
            signalled.append(number)
            child.terminate()

        handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
        for line in child.stderr or ():
            console.say(f"{prefix} {line.rstrip()}")
            log = log and _extended(log, line)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if log:
        with console.optional(_LOGGING):
            log.sync()
    return EXIT_STOPPED if signalled else child.returncode


def _opened_log(directory: RunDirectory) -> GrowingFile | None:
    with console.optional(_LOGGING):
        return GrowingFile(directory.log_file, directory.log_file.read_bytes() if directory.log_file.exists() else b"")
    return None


def _extended(log: GrowingFile, line: str) -> GrowingFile | None:
    """None once it cannot be written. The run goes on."""
    with console.optional(_LOGGING):
        log.append(line.encode())
        log.upload()
        return log
    return None

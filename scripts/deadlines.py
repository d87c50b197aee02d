"""Runs a program so that it has ended, with all that it started, by a given time."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_GRACE_SECONDS = 20  # between SIGTERM and SIGKILL, for a run to save
_POLL_SECONDS = 0.05

interrupted = threading.Event()
"""Once this is set, running programs are stopped, and no others start."""


class Ended(NamedTuple):
    status: int | None  # None if it was never started; minus the signal if one ended it
    cut_short: bool
    seconds: float
    output: str


def run(command: Sequence[str], deadline: float, log: Path, environment: Mapping[str, str]) -> Ended:
    """`deadline` is a `time.time()`. Standard error is added to `log`."""
    began = time.time()
    if began >= deadline or interrupted.is_set():
        return Ended(None, True, 0.0, "")
    grace = min(_GRACE_SECONDS, (deadline - began) / 4)
    # Files, since a grandchild could hold a pipe open.
    with tempfile.TemporaryFile() as output, log.open("ab") as errors:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=environment, process_group=0
        )
        try:
            while process.poll() is None and time.time() < deadline - grace and not interrupted.is_set():
                time.sleep(_POLL_SECONDS)
            if cut_short := process.poll() is None:
                _signal_group(process.pid, signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(grace, deadline - time.time()))
        finally:
            _signal_group(process.pid, signal.SIGKILL)
        status = process.wait()
        output.seek(0)
        return Ended(status, cut_short, time.time() - began, output.read().decode(errors="replace"))


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it has gone; macOS raises the second
        os.killpg(group, number)

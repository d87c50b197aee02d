"""All that the loop writes. Every host calls it, and the leader alone touches storage."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from pixelcnn import console
from pixelcnn.parallel import all_hosts, devices, hosts
from pixelcnn.storage import checkpoints
from pixelcnn.storage.metrics import Callback, Line
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training.job import Job
from pixelcnn.training.logbook import Logbook
from pixelcnn.training.state import TrainState


class Recorder(contextlib.ExitStack):
    """Leaving it waits for the last save. `step` is the one that the run resumes after."""

    def __init__(self, job: Job, run: RunDirectory, step: int, callback: Callback | None = None) -> None:
        super().__init__()
        self.run, self._settings = run, job.settings
        self._saved_step, self._saved_at = step, time.monotonic()
        all_hosts.wait_for_leader(lambda: self._open(job, step, callback))

    def _open(self, job: Job, step: int, callback: Callback | None) -> None:
        self._retention = checkpoints.Retention(job.settings.keep_checkpoints, self.run.record().get("kept_every", []))
        self._logbook = self.enter_context(contextlib.closing(Logbook(job, self.run, step, callback)))
        self._writer = self.enter_context(contextlib.closing(checkpoints.Writer(self.run, self._retention)))

    def training(self, line: Line) -> None:
        """The one call that does not make the hosts wait for each other."""
        if hosts.is_leader():
            self._writer.check()
            self._logbook.training(line)

    def evaluation_at(self, step: int) -> Line | None:
        return all_hosts.gather(self._logbook.evaluation_at(step) if hosts.is_leader() else None)[0]

    def evaluation(self, line: Line) -> None:
        all_hosts.wait_for_leader(lambda: self._logbook.evaluation(line))

    def samples(self, step: int, draw: Callable[[], np.ndarray]) -> None:
        @console.optional("drawing samples")
        def write() -> None:
            if not self.run.sample_file(step).exists():
                self._logbook.samples(step, draw())

        all_hosts.wait_for_leader(write)

    def divergence(self, step: int, where: str) -> None:
        line = {"step": step, "diverged": True, "first_fault": where}
        all_hosts.wait_for_leader(
            lambda: None if line in self._logbook.metrics.lines else self._logbook.metrics.append(line)
        )

    def wait_for_save(self) -> None:
        all_hosts.wait_for_leader(lambda: self._writer.wait())

    def overdue(self) -> bool:
        """Whether the clock calls for a checkpoint."""
        return 0 < 60 * self._settings.checkpoint_every_minutes < time.monotonic() - self._saved_at

    def save(self, step: int, state: TrainState, temporary: bool = False) -> None:
        """A `temporary` checkpoint gives way to the next one, unless its validation score turns out the best."""

        def start() -> None:
            self._logbook.sync()
            self._writer.wait()  # the last save is still pruning by the last best step
            self._retention.best = self._logbook.best_step()
            self._retention.temporary |= {step} if temporary else set()
            self._writer.save(step, devices.to_host(state).to_items())

        if step != self._saved_step:
            all_hosts.wait_for_leader(start)
            self._saved_step, self._saved_at = step, time.monotonic()

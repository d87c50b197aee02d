"""Hands a sweep's runs to Slurm, as one job array that survives preemption and time limits."""

import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import submitit

from pixelcnn import files
from pixelcnn.config import Settings
from pixelcnn.errors import EXIT_DIVERGED, UserError, brief
from pixelcnn.lab import sweep

_WARNING_SECONDS = 300  # before the time limit, for the run to save


class _Training(submitit.helpers.Checkpointable):
    """Slurm itself requeues a preempted job. At the time limit submitit does, after calling `checkpoint`."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self, command: list[str]) -> None:
        # submitit's warning may reach every process of the job, and by default it would kill this one.
        self._child = subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        if self._wait() not in (0, EXIT_DIVERGED):
            raise subprocess.CalledProcessError(self._wait(), command)

    def checkpoint(self, *args: Any, **kwargs: Any) -> submitit.helpers.DelayedSubmission:
        if self._child:
            self._child.terminate()
            self._wait()
        return submitit.helpers.DelayedSubmission(_Training(), *args, **kwargs)

    def _wait(self) -> int:
        """Polls, because `checkpoint` runs in a signal handler and `Popen.wait` is not re-entrant."""
        assert self._child
        while (status := self._child.poll()) is None:
            time.sleep(1)
        return status


def submit(runs: Sequence[Settings], root: str, options: Mapping[str, str]) -> list[str]:
    """Gives the jobs' ids. `options` are sbatch's long options."""
    if files.is_remote(root):
        raise UserError("--slurm needs a workdir on the cluster's shared file system")
    if "%" in str(files.absolute(root)):
        raise UserError(f"Slurm takes the % in {files.absolute(root)} for a pattern: choose another workdir")
    try:
        executor = submitit.SlurmExecutor(files.absolute(root) / "slurm", max_num_timeout=1000)
        executor.update_parameters(
            job_name="pixelcnn",
            signal_delay_s=_WARNING_SECONDS,
            additional_parameters={"requeue": True, "time": 24 * 60, **options},
        )
        return [job.job_id for job in executor.map_array(_Training(), [sweep.command(run) for run in runs])]
    except RuntimeError as error:
        raise UserError(f"cannot submit to Slurm: {brief(error)}") from error

"""The training loop. Every host runs all of it."""

import concurrent.futures
import contextlib
import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import jax

from pixelcnn import console, files, runtime
from pixelcnn.config import Settings
from pixelcnn.errors import Stopped
from pixelcnn.parallel import all_hosts, devices
from pixelcnn.storage.metrics import Callback
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import divergence, periodic, resume
from pixelcnn.training import step as training_step
from pixelcnn.training.job import Job, fill_bucket
from pixelcnn.training.monitor import COMPILING, Monitor
from pixelcnn.training.recorder import Recorder
from pixelcnn.training.signals import Interrupted, StopRequest
from pixelcnn.training.state import TrainState
from pixelcnn.training.timing import Profiler

_PER_HOST = ("process_id", "coordinator", "workdir", "dataset", "data_dir", "init_from")


def train(
    settings: Settings, stop: StopRequest, callback: Callback | None = None, staged: Path | None = None
) -> RunDirectory:
    """Starts the run that the settings describe, or resumes it, and takes it to its last step.

    `staged` is a data file that is yet to be copied to where `settings.dataset` says.
    """
    runtime.devices(settings.platform)
    all_hosts.require_agreement({name: x for name, x in settings.to_dict().items() if name not in _PER_HOST})
    run = RunDirectory(settings.workdir or settings.default_workdir())
    all_hosts.wait_for_leader(lambda: fill_bucket(settings, run))
    job = all_hosts.run(lambda: Job.prepare(settings.replace(dataset=str(staged or settings.dataset)), run))
    job = dataclasses.replace(job, settings=settings)
    all_hosts.require_agreement(job.what_hosts_share())
    _leave_if_asked(stop)

    job.introduce(run)
    with contextlib.ExitStack() as stack:
        all_hosts.wait_for_leader(lambda: stack.enter_context(run.locked()))
        all_hosts.require_shared_storage(run.path)
        stored = all_hosts.wait_for_leader(lambda: resume.require_same_run(job, run))
        if staged and not os.path.exists(settings.dataset):
            with staged.open("rb") as source, files.replacing(settings.dataset) as copy:
                shutil.copyfileobj(source, copy)
        compiling = _compile_in_background(job, run)
        start, state = _starting_point(job, run, stored or {})
        if start > job.total_steps:
            console.say(f"That is past step {job.total_steps:,}, so there is nothing to do.")
            return run
        if compiling:
            console.say(COMPILING)
        train_step = compiling.result() if compiling else training_step.build(job.network, job.update)
        stop.at_once = False
        _leave_if_asked(stop)
        _loop(job, train_step, state, start, stack.enter_context(Recorder(job, run, start, callback)), stop)
    return run


def _loop(job: Job, train_step: Any, state: TrainState, start: int, recorder: Recorder, stop: StopRequest) -> None:
    step, last = start, job.total_steps
    profiler = Profiler(job.settings.profile_range, recorder.run.path)
    try:
        # The run may have ended between a save and what follows it. A sampler that ended it must not do so again
        # while there are steps to take.
        if start and job.due(start).evaluate:
            periodic.evaluate(job, recorder, stop, start, state)
        if start == last and job.due(start).sample:
            periodic.sample(job, recorder, stop, start, state)

        with console.progress("training", last, start) as advance, profiler:
            monitor = Monitor(job, recorder, stop, advance)
            for step in range(start + 1, last + 1):
                due = job.due(step)
                controls = training_step.Controls.at(job.settings, step, last, due.log, monitor.requests())
                with monitor.speed.excluding():
                    profiler.before(step)

                with monitor.launching():
                    inputs = state, job.batch(step), controls.for_devices(jax.local_device_count())
                    state, report = train_step(*devices.arrived(inputs))

                pauses = due.save or due.evaluate or due.sample
                outcome = monitor.log(step, report, wait=pauses or profiler.switches_after(step))
                if outcome.diverged_at:
                    divergence.give_up(job, recorder, outcome.diverged_at, state)
                if outcome.stop:
                    raise Interrupted

                with monitor.speed.excluding():
                    if pauses or outcome.save:
                        recorder.save(step, state, temporary=not (due.save or outcome.save))
                    if due.evaluate:
                        periodic.evaluate(job, recorder, stop, step, state)
                    if due.sample:
                        periodic.sample(job, recorder, stop, step, state)
    except Interrupted:
        recorder.save(step, state)
        raise Stopped(f"Stopped and saved at step {step:,}. The same command resumes.") from None


def _leave_if_asked(stop: StopRequest) -> None:
    if any(all_hosts.gather(stop.requested)):
        raise Stopped("Stopped before training began.")


def _compile_in_background(job: Job, run: RunDirectory) -> concurrent.futures.Future[jax.stages.Compiled] | None:
    """A lone host with steps to take compiles the step while it initialises or reads the state."""
    if jax.process_count() > 1 or max(run.saved_steps(), default=0) >= job.total_steps:
        return None
    return training_step.compile_in_background(job.network, job.update, job.layout.images_shape(job.training_shape))


def _starting_point(job: Job, run: RunDirectory, stored: dict[str, Any]) -> tuple[int, TrainState]:
    template = TrainState.template(job.update, job.shapes)
    step, state = all_hosts.wait_for_leader(lambda: resume.starting_point(job, run, stored, template)) or (0, None)
    state = all_hosts.broadcast(state, template)
    return all_hosts.gather(step)[0], devices.replicate(state)

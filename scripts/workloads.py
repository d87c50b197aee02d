"""The work that `benchmark.py` times. Each function gives a call that does it once."""

import contextlib
import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from pixelcnn import console, runtime
from pixelcnn.config import Settings
from pixelcnn.data.split import Split
from pixelcnn.inference import sampling, scoring
from pixelcnn.model import build_network
from pixelcnn.parallel import devices
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import step
from pixelcnn.training.job import Job
from pixelcnn.training.layout import Layout
from pixelcnn.training.optimizer import Update
from pixelcnn.training.recorder import Recorder
from pixelcnn.training.state import TrainState

Work = Callable[[], object]
SHAPE = (32, 32, 3)
MATMUL_SIDE = 2048


def seconds(work: Work) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def matmul() -> Work:
    x = jax.device_put(np.ones((MATMUL_SIDE, MATMUL_SIDE), np.float32))
    product = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    return lambda: product(x)


def _subject(settings: Settings) -> tuple[Any, Any, Split]:
    network = build_network(settings, 0)
    images = np.random.default_rng(0).integers(0, 256, (settings.batch_size, *SHAPE), np.uint8)
    return network, network.draw_params(3, 0), Split.of(images)


def train_step(settings: Settings) -> Work:
    network, params, images = _subject(settings)
    count = jax.device_count()
    layout = Layout.for_these_devices(settings, network, SHAPE)
    state = devices.replicate(TrainState.initial(Update.of(settings, network), params))
    inputs = layout.batch(settings, images, 1), step.Controls.at(settings, 1, 1).for_devices(count)

    def work() -> object:
        nonlocal state
        program = step.compiled(Update.of(settings, network), layout.images_shape(SHAPE))
        state, report = program(state, *inputs)
        return report

    return work


def score(settings: Settings) -> Work:
    network, params, images = _subject(settings)
    shared = devices.share(params)
    return lambda: scoring.Scores.of(scoring.batches(network, shared, images)).mean


def sample(settings: Settings) -> Work:
    network, params, images = _subject(settings)
    sampler = sampling.Sampler(network, devices.share(params))
    return lambda: sampler.sample(images, sampling.Options(), batch_size=len(images))


def compile_step(settings: Settings, count: int) -> Work:
    """For `count` devices, each with the settings' batch."""
    update, images = Update.of(settings, build_network(settings, 0)), (1, settings.batch_size, *SHAPE)
    return functools.partial(step.lower(update, images, jax.devices()[:count]).compile, runtime.compiler_options())


def overhead(settings: Settings, folder: Path) -> dict[str, float]:
    """Times the loop's own calls, as if none of them overlapped a step. A save is timed to its end."""
    settings = settings.replace(dataset="photos")
    run = RunDirectory(folder)
    job = Job.prepare(settings, run)
    run.describe(settings, job.record())
    work = train_step(settings)
    state = devices.replicate(TrainState.initial(job.update, job.network.draw_params(3, 0)))
    report = work()
    line = {
        "step": 1,
        "train_bpd": 8.0,
        "grad_norm": 1.0,
        "images_per_second": 1.0,
        "seconds_left": 1.0,
        "skipped_steps": 0,
    }

    def exchange() -> object:
        controls = step.Controls.at(settings, 1, 1).for_devices(jax.device_count())
        return jax.device_put((job.batch(1), controls)), devices.to_host(report)

    def median(work: Work) -> float:
        return statistics.median(seconds(work) for _ in range(9))

    console.silence()  # the logged line is made up
    with run.locked(), Recorder(job, run, 0) as recorder:
        times = {"step": median(work), "data": median(exchange), "log": median(lambda: recorder.training(line))}
        times["checkpoint"] = seconds(lambda: recorder.save(1, state)) + seconds(recorder.close)
    steps_between = min(settings.checkpoint_every_steps, 60 * settings.checkpoint_every_minutes / times["step"])
    extra = times["data"] + times["log"] / settings.log_every_steps + times["checkpoint"] / steps_between
    return times | {"share": extra / times["step"]}


@dataclasses.dataclass
class Watched:
    """A command that has run, with the time at which each line of its log came."""

    lines: list[tuple[float, str]]
    peak_bytes: int

    def when(self, text: str) -> float:
        for moment, line in self.lines:
            if text in line:
                return moment
        raise SystemExit(f"{text!r} is not in the log:\n{''.join(line for _, line in self.lines)}")


def watch(*arguments: object, stop_at: str | None = None, **env: str) -> Watched:
    """Runs a `pixelcnn` command. It is sent SIGTERM at a line of its log."""
    start, lines = time.perf_counter(), []
    command = [sys.executable, "-m", "pixelcnn", *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=os.environ | env
    )
    peak = 0

    def measure() -> None:  # the kernel's own figure for a child would start from this process's peak
        nonlocal peak
        with contextlib.suppress(psutil.Error):
            while process.poll() is None:
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
                time.sleep(0.2)

    threading.Thread(target=measure, daemon=True).start()
    for line in process.stderr or ():
        lines.append((time.perf_counter() - start, line))
        if stop_at and stop_at in line:
            process.terminate()
    process.wait()
    return Watched(lines, peak)

"""Measures speed as ratios within one run, in turn with any peers and with a plain matrix product.

    python scripts/benchmark.py [ROW ...] --peer='torch=python peer.py {task} {blocks} {features} {mixtures} {batch}'

A peer is a command whose last word of output is its time in seconds. Its {task} is train (a step, dropout
on), score (a forward pass and loss), launch (start to first step, less the step) or compress (the {picture}).
It may print nan.

This is for CPUs: its processes would compete for an accelerator. There, `pixelcnn train` logs its own speed.
"""

import argparse
import functools
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import skimage.data
import workloads
from PIL import Image
from workloads import seconds, watch

import pixelcnn
from pixelcnn import runtime
from pixelcnn.config import Settings
from pixelcnn.model import build_network
from pixelcnn.model.network import products
from pixelcnn.storage import metrics
from pixelcnn.storage.models import describe
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training.recipe import read_config

DEFAULT = Settings.of({"batch_size": 4})
SMALL = Settings.of({"n_resnet": 1, "n_feature": 32, "n_logistic_mix": 5, "batch_size": 16})
_PICTURE = os.path.join(skimage.data.data_dir, "astronaut.png")
Timer = Callable[[], float]


def timer(work: workloads.Work, repeats: int = 3) -> Timer:
    seconds(work)  # compiles
    return lambda: statistics.median(seconds(work) for _ in range(repeats))


def flags(settings: Settings) -> list[str]:
    names = "n_resnet", "n_feature", "n_logistic_mix", "batch_size"
    return ["--platform=cpu", *(f"--{name}={getattr(settings, name)}" for name in names)]


class Benchmark:
    """Each public method is a row."""

    def __init__(
        self, peers: dict[str, str], rounds: int, dataset: str, scratch: Path, large: Settings, picture: str = _PICTURE
    ) -> None:
        self._picture = picture
        self._peers, self._rounds, self._dataset, self._scratch, self._large = peers, rounds, dataset, scratch, large

    def _peer_timers(self, task: str, settings: Settings) -> dict[str, Timer]:
        sizes = {"blocks": settings.n_resnet, "features": settings.n_feature, "mixtures": settings.n_logistic_mix}

        def run(command: str) -> float:
            words = shlex.split(
                command.format(task=task, batch=settings.batch_size, picture=shlex.quote(self._picture), **sizes)
            )
            return float(subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])

        return {name: lambda command=command: run(command) for name, command in self._peers.items()}  # type: ignore[misc]

    def _race(self, timers: dict[str, Timer]) -> dict[str, Any]:
        """Medians of alternating rounds, and each one's time as a multiple of the first's."""
        product = timer(workloads.matmul())
        rounds = [{name: one() for name, one in (timers | {"matmul": product}).items()} for _ in range(self._rounds)]
        times = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
        rate, first = 2 * workloads.MATMUL_SIDE**3 / times.pop("matmul") / 1e9, next(iter(times.values()))
        times = {name: x for name, x in times.items() if not math.isnan(x)}
        return {"seconds": times, "ratios": {name: x / first for name, x in times.items()}, "matmul_gflops": rate}

    def _train(self, settings: Settings, repeats: int) -> dict[str, Any]:
        return self._race(
            {"pixelcnn": timer(workloads.train_step(settings), repeats)} | self._peer_timers("train", settings)
        )

    def train_default(self) -> dict[str, Any]:
        return self._train(self._large, 3)

    def train_small(self) -> dict[str, Any]:
        return self._train(SMALL, 10)

    def score(self) -> dict[str, Any]:
        return self._race({"pixelcnn": timer(workloads.score(self._large))} | self._peer_timers("score", self._large))

    def sample(self) -> dict[str, Any]:
        settings = self._large.replace(batch_size=16)
        return self._race(
            {"score": timer(workloads.score(settings), 1), "sample": timer(workloads.sample(settings), 1)}
        )

    def lean(self) -> dict[str, Any]:
        """`cifar10-lean`'s step as a share of the matrix product's rate; and drawing 16 images, in scoring passes."""
        return self._lean(describe("cifar10-lean").settings)

    def record(self) -> dict[str, Any]:
        """The same, for the network of the preset `record` in `fp32`; and its step in `bf16`, as the preset has it."""
        preset = Settings.of(read_config("record"))
        return self._lean(preset.replace(precision="fp32"), bf16_step=workloads.train_step(preset))

    def _lean(self, settings: Settings, **more: workloads.Work) -> dict[str, Any]:
        sixteen = settings.replace(batch_size=16)
        work = {"score": workloads.score(sixteen), "sample": workloads.sample(sixteen)}
        work["step"] = workloads.train_step(settings)
        found = self._race({name: timer(one) for name, one in (work | more).items()})
        flops = settings.batch_size * products(build_network(settings, 0), workloads.SHAPE).training_flops
        return found | {"share_of_matmul": flops / 1e9 / found["seconds"]["step"] / found["matmul_gflops"]}

    def codec(self) -> dict[str, Any]:
        image = np.asarray(Image.open(self._picture).convert("RGB"))
        work: dict[str, workloads.Work] = {"compress": functools.partial(pixelcnn.compress, image)}
        work["decompress"] = functools.partial(pixelcnn.decompress, pixelcnn.compress(image))
        return self._race({name: timer(one, 1) for name, one in work.items()} | self._peer_timers("compress", SMALL))

    def emulation(self) -> dict[str, Any]:
        steps = {name: workloads.train_step(self._large.replace(precision=name)) for name in ("fp32", "bf16", "mixed")}
        return self._race({name: timer(work) for name, work in steps.items()})

    def launch(self) -> dict[str, Any]:
        """From starting `train`, with an empty compile cache and then resuming with a full one."""
        run, cache, times, peak = self._scratch / "launch", str(self._scratch / "cache"), {}, 0
        command = "train", *flags(self._large), f"--dataset={self._dataset}", "--log_every_steps=1", f"--workdir={run}"
        for name in ("cold", "restart"):
            done = len(metrics.read(RunDirectory(run).metrics_file))
            watched = watch(*command, stop_at="images/s", XDG_CACHE_HOME=cache)
            speed = metrics.read(RunDirectory(run).metrics_file)[done]["images_per_second"]
            times[name], peak = watched.when("images/s") - self._large.batch_size / speed, max(peak, watched.peak_bytes)
        times |= {
            name: x for name, one in self._peer_timers("launch", self._large).items() if not math.isnan(x := one())
        }
        return {"seconds": times, "ratios": {name: x / times["cold"] for name, x in times.items()}, "peak_bytes": peak}

    def devices(self) -> dict[str, Any]:
        """Compile time for 1 and 8 virtual devices, each in a new process with no cache."""
        script = (
            "import benchmark as b, workloads as w, sys; print(w.seconds(w.compile_step(b.SMALL, int(sys.argv[1]))))"
        )
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "JAX_ENABLE_COMPILATION_CACHE": "false"}

        def run(count: str) -> float:
            return float(
                subprocess.check_output([sys.executable, "-c", script, count], env=env, cwd=Path(__file__).parent)
            )

        return self._race({"1 device": lambda: run("1"), "8 devices": lambda: run("8")})

    def _real_run(self, images: int) -> dict[str, float]:
        """100 steps of the small model, which are quick, so that all else shows. It saves once on the way."""
        path, run = self._scratch / f"{images}.npy", self._scratch / f"run-{images}"
        array = np.lib.format.open_memmap(path, "w+", np.uint8, (images, *workloads.SHAPE))
        for start in range(0, images, 10_000):
            array[start : start + 10_000] = np.random.default_rng(start).integers(
                0, 256, (10_000, *workloads.SHAPE), np.uint8
            )
        array.flush()
        del array
        cadence = "--num_steps=100", "--log_every_steps=10", "--checkpoint_every_steps=50", "--eval_examples=16"
        watched = watch("train", *flags(SMALL), *cadence, f"--dataset={path}", f"--workdir={run}")
        step_seconds = (watched.when("step 100: train") - watched.when("step 10: train")) / 90
        return {"step_seconds": step_seconds, "peak_bytes": watched.peak_bytes, "data_bytes": path.stat().st_size}

    def data(self) -> dict[str, Any]:
        return {f"{images} images": self._real_run(images) for images in (50_000, 500_000)}

    def overhead(self) -> dict[str, Any]:
        """The host's work for data, logs and a checkpoint, against the steps between, at the default cadence."""
        return workloads.overhead(SMALL, self._scratch / "overhead")


ROWS = [name for name in vars(Benchmark) if not name.startswith("_")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dataset", default="photos", help="for the launch row")
    parser.add_argument("--picture", default=_PICTURE, help="for the codec row")
    parser.add_argument("--small", action="store_true", help="use the small model in place of the default one")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown row {min(unknown)}")
    runtime.configure("cpu")
    peers = {name: command for name, _, command in (peer.partition("=") for peer in options.peer)}
    results: dict[str, Any] = {"device": jax.devices()[0].device_kind, "cores": os.cpu_count(), "jax": jax.__version__}
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(
            peers, options.rounds, options.dataset, Path(scratch), SMALL if options.small else DEFAULT, options.picture
        )
        for row in options.rows or ROWS:
            results[row] = getattr(benchmark, row)()
            print(row, json.dumps(results[row]), file=sys.stderr, flush=True)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

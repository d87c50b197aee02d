"""The measurements of `gpu.py`. Each runs `pixelcnn` commands until a deadline, and records each as it ends.

A deadline is a `time.time()`. This file needs only the standard library.
"""

import concurrent.futures
import hashlib
import json
import os
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import deadlines

ROOT = Path(__file__).resolve().parent.parent
Flags = Sequence[str]
Result = dict[str, Any]

# A trial scores as many images as the real run does, so that the run finds that program compiled too.
FEW_IMAGES = "--eval_examples=128", "--sample_every_steps=0"
_TIMED_STEPS, _LOG_STEPS = 40, 10
_LOG_LINES = 3
_SHARING_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def together(*jobs: Callable[[], object]) -> None:
    """For work that is nearly all compiling, which leaves most cores and the GPU idle."""
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_json(path: Path, value: object) -> None:
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(value, indent=1))
    unfinished.replace(path)


def curve(run: Path) -> list[Result]:
    """The whole lines of a run's log. A kill may have torn the last."""
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Steps:
    """Works in `folder`, and keeps `results` up to date in each of `files`. The first may hold earlier results."""

    def __init__(self, folder: Path, *files: Path) -> None:
        self.folder, self.run, self.logs = folder, folder / "run", folder / "logs"
        self.weights_file = folder / "model.safetensors.bz2"
        self.packages = folder / "packages"
        self.results = read_json(files[0])
        self._files, self._lock = files, threading.Lock()
        self.logs.mkdir(parents=True, exist_ok=True)

    def record(self, name: str, result: object) -> None:
        with self._lock:
            self.results[name] = result
            for path in self._files:
                write_json(path, self.results)

    def python(self, name: str, deadline: float, *arguments: object, shares_gpu: bool = True) -> Result:
        """Runs a program, and records how it ended."""
        paths = os.pathsep.join(filter(None, [str(ROOT), str(self.packages), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        log = self.logs / f"{name}.txt"
        log.touch()
        command = [sys.executable, *map(str, arguments)]
        ended = deadlines.run(command, deadline, log, environment | (_SHARING_A_GPU if shares_gpu else {}))
        is_json = "--json" in command and ended.status == 0
        result: Result = {
            "status": ended.status,
            "cut_short": ended.cut_short,
            "seconds": ended.seconds,
            "result": json.loads(ended.output) if is_json else ended.output.splitlines(),
            "log": log.read_text(errors="replace").splitlines()[-_LOG_LINES:],
        }
        self.record(name, result)
        failure = " ".join([f"status {ended.status}", *result["log"][-1:]])
        how = "cut short" if ended.cut_short else failure if ended.status else "done"
        print(f"{name} ({ended.seconds:.0f} s): {how}\n", end="", flush=True)  # one write, for the threads' sake
        return result

    def pixelcnn(self, name: str, deadline: float, *arguments: object, shares_gpu: bool = True) -> Result:
        return self.python(name, deadline, "-m", "pixelcnn", *arguments, shares_gpu=shares_gpu)

    def trial(self, flags: Flags) -> Path:
        """The run directory of a short run with these flags."""
        return self.folder / "trials" / hashlib.sha256(repr(list(flags)).encode()).hexdigest()[:8]

    def extend_trial(self, name: str, deadline: float, flags: Flags, count: int, shares_gpu: bool = True) -> Result:
        """Takes `count` more steps. The schedule is the one that lets a run be made longer; it is not compiled."""
        done = max((line["step"] for line in curve(self.trial(flags))), default=0)
        length = f"--num_steps={done + count}", "--schedule=exponential", f"--log_every_steps={_LOG_STEPS}"
        command = "train", *flags, *FEW_IMAGES, *length, f"--workdir={self.trial(flags)}"
        return self.pixelcnn(name, deadline, *command, shares_gpu=shares_gpu)

    def runs(self, name: str, deadline: float, flags: Flags, resume: bool = False) -> None:
        """Trains, evaluates and samples, which fills the compile cache for all that follows."""
        if self.extend_trial(f"{name} train", deadline, flags, 2)["status"] != 0:
            return
        if resume:
            self.extend_trial(f"{name} resume", deadline, flags, 2)
        trial = self.trial(flags)
        together(
            partial(self.pixelcnn, f"{name} evaluate", deadline, "evaluate", trial, "--json"),
            partial(self.pixelcnn, f"{name} sample", deadline, "sample", trial, f"--output={self.folder / name}.png"),
        )

    def speed(self, name: str, deadline: float, flags: Flags) -> Result:
        """Resumes the trial, or starts it, with the GPU to itself. A trial that is cut short still gives its speed."""
        trial = self.trial(flags)
        before = len(curve(trial))
        result = self.extend_trial(name, deadline, flags, _TIMED_STEPS, shares_gpu=False)
        if not (rates := [x["images_per_second"] for x in curve(trial)[before:] if x.get("images_per_second")]):
            return result
        record, rate = read_json(trial / "run.json"), statistics.median(rates)
        batch_size = read_json(trial / "config.json")["batch_size"]
        result = result | {
            "device": record["devices"]["kind"],
            "versions": record["versions"],
            "images_per_second": rate,
            "batch_size": batch_size,
            "peak_bytes": record.get("peak_bytes"),
            "start_seconds": max(0, result["seconds"] - _TIMED_STEPS * batch_size / rate),
        }
        cold = self.results.get(f"{name} train", {})
        if result["status"] == cold.get("status") == 0:
            result["compile_seconds"] = cold["seconds"] - result["start_seconds"]
        self.record(name, result)
        print(f"{name}: {rate:,.0f} images/s on {result['device']}", flush=True)
        return result

    def plan(self, name: str, deadline: float, flags: Flags, topology: str) -> None:
        self.pixelcnn(name, deadline, "plan", *flags, f"--topology={topology}", "--json")

    def audit(self, deadline: float, *arguments: object) -> None:
        """Without --json, it prints each check as it ends. One check is whether --deterministic repeats."""
        self.pixelcnn("audit", deadline, "audit", *arguments, "--deterministic")

    def codec(self, deadline: float) -> None:
        """Decodes here what the CPU compressed. `decompress` fails unless the pixels match their checksum."""
        picture, packed = self.folder / "ramp.ppm", self.folder / "ramp.pxc"
        picture.write_bytes(b"P6 32 32 255 " + bytes(place // 3 % 32 * 7 + place**2 % 11 for place in range(3072)))
        on_cpu = "import os; os.environ['JAX_PLATFORMS'] = 'cpu'; from pixelcnn.cli import main; main()"
        if self.python("compress", deadline, "-c", on_cpu, "compress", picture, packed)["status"] == 0:
            self.pixelcnn("decompress", deadline, "decompress", packed, self.folder / "decompressed.png")

    def has_run(self) -> bool:
        return (self.run / "config.json").exists() and (self.run / "run.json").exists()

    def train(self, name: str, deadline: float, flags: Flags) -> Result:
        """Starts the real run with these flags, or resumes it with its own."""
        which = [f"--resume={self.run}"] if self.has_run() else [*flags, f"--workdir={self.run}"]
        return self.pixelcnn(name, deadline, "train", *which, shares_gpu=False)

    def score(self, name: str, deadline: float, *flags: str) -> None:
        self.pixelcnn(name, deadline, "evaluate", self.run, *flags, "--eval_examples=all", "--json")

    def weights(self, deadline: float) -> Result:
        return self.python("weights", deadline, ROOT / "scripts/small_copy.py", self.run, self.weights_file)

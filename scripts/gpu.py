"""What to measure on an accelerator, in order of worth. Each step adds to one JSON file as it goes.

    python scripts/gpu.py runs  OUT [training flags]    train, resume, evaluate and sample at each precision; audit
    python scripts/gpu.py speed OUT [training flags]    images/s, peak memory and compile time; then sampling
    python scripts/gpu.py train OUT --minutes=8 [training flags]    go on with a real run; repeat at will
    python scripts/gpu.py score OUT [--data_dir=DIR]    that run's test score, and where rounding costs it bits

The audit and the real run use the first of --precisions. To try a step on a CPU, give it the flags of a tiny model.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import workloads
from workloads import seconds, watch

from pixelcnn import files, runtime
from pixelcnn.cli import settings as settings_flags
from pixelcnn.cli.flags import Parser
from pixelcnn.config import Settings
from pixelcnn.errors import brief
from pixelcnn.storage import metrics
from pixelcnn.storage.run_directory import RunDirectory

Results = Iterator[tuple[str, Any]]

_STEPS_TIMED = 5


def attempt(*arguments: object) -> dict[str, Any]:
    done = watch(*arguments)
    result = json.loads(done.output) if "--json" in arguments and done.output else None
    return {"status": done.status, "seconds": done.seconds, "result": result, "log": [x for _, x in done.lines[-3:]]}


def runs(options: argparse.Namespace, flags: list[str]) -> Results:
    for name in options.precisions:
        with tempfile.TemporaryDirectory() as run:
            train = "train", *flags, f"--precision={name}", "--eval_examples=64", f"--workdir={run}"
            train += ("--schedule=exponential",)  # the one that lets a run be made longer
            yield f"{name} train", attempt(*train, "--num_steps=2")
            yield f"{name} resume", attempt(*train, "--num_steps=4")
            yield f"{name} evaluate", attempt("evaluate", run, "--json")
            yield f"{name} sample", attempt("sample", run, f"--output={options.out}/{name}.png")
    if options.audit:  # which also finds whether --deterministic repeats bit for bit
        yield "audit", attempt("audit", *flags, f"--precision={options.precisions[0]}", "--deterministic", "--json")


def measure(task: str, settings: Settings) -> dict[str, Any]:
    runtime.configure(settings.platform, settings.deterministic)
    jax.config.update("jax_enable_compilation_cache", False)
    work, count = getattr(workloads, task)(settings), _STEPS_TIMED if task == "train_step" else 1
    first = seconds(work)
    usual = seconds(lambda: [work() for _ in range(count)]) / count  # with no wait between steps, as in a run
    return {
        "device": jax.devices()[0].device_kind,
        "images_per_second": settings.batch_size / usual,
        "compile_seconds": first - usual,
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def speed(options: argparse.Namespace, flags: list[str]) -> Results:
    parser = Parser()
    settings_flags.add_arguments(parser)
    settings = settings_flags.resolve(parser.parse(flags))
    first = settings.replace(precision=options.precisions[0])
    tasks = {name: ("train_step", settings.replace(precision=name)) for name in options.precisions}
    tasks["deterministic"] = "train_step", first.replace(deterministic=True)
    tasks["sampling"] = "sample", first.replace(batch_size=256)
    for name, task in tasks.items():
        # A process for each, so that each has its own peak of memory, and a failure ends only that one.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            done = pool.submit(measure, *task)
        yield name, {"error": brief(error)} if (error := done.exception()) else done.result()


def train(options: argparse.Namespace, flags: list[str]) -> Results:
    run = RunDirectory(options.out / "run")
    done = watch(
        "train", f"--precision={options.precisions[0]}", *flags, f"--workdir={run}", stop_after=60 * options.minutes
    )
    yield "train", {"status": done.status, "log": [x for _, x in done.lines[-3:]]}
    yield "curve", metrics.read(run.metrics_file)


def score(options: argparse.Namespace, flags: list[str]) -> Results:
    yield "evaluate", attempt("evaluate", options.out / "run", *flags, "--eval_examples=all", "--json")
    if options.audit:
        yield "audit", attempt("audit", options.out / "run", *flags, "--deterministic", "--json")


def main() -> None:
    steps = {function.__name__: function for function in (runs, speed, train, score)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("step", choices=steps)
    parser.add_argument("out", type=Path)
    parser.add_argument("--precisions", type=lambda text: text.split(","), default="mixed,bf16,tf32,fp32")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--audit", action=argparse.BooleanOptionalAction, default=True)
    options, flags = parser.parse_known_args()
    output = options.out / f"{options.step}.json"
    results = files.read_json(output) if output.exists() else {}
    for name, result in steps[options.step](options, flags):
        results[name] = result
        files.write_json(output, results)
    print(output)


if __name__ == "__main__":
    main()

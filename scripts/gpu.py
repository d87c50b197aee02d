"""What to measure on an accelerator, in order of worth. Each step writes one JSON file.

    python scripts/gpu.py runs  OUT [training flags]    train, resume, evaluate, sample and audit at each precision
    python scripts/gpu.py speed OUT [training flags]    images/s, peak memory and compile time; then sampling
    python scripts/gpu.py train OUT --minutes=8 [training flags]    go on with a real run; repeat at will
    python scripts/gpu.py score OUT [training flags]    that run's test score, and where rounding costs it bits

To try a step on a CPU, give it the flags of a tiny model.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import statistics
from pathlib import Path
from typing import Any

import jax
import workloads
from workloads import seconds, watch

from pixelcnn import files, runtime
from pixelcnn.cli import settings as settings_flags
from pixelcnn.cli.flags import Parser
from pixelcnn.config import Settings
from pixelcnn.storage import metrics
from pixelcnn.storage.run_directory import RunDirectory


def attempt(*arguments: object) -> dict[str, Any]:
    done = watch(*arguments)
    result = json.loads(done.output) if "--json" in arguments and done.output else None
    return {"status": done.status, "seconds": done.seconds, "result": result, "log": [x for _, x in done.lines[-3:]]}


def runs(options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in options.precisions:
        run = options.out / f"runs-{name}"
        train = "train", *flags, f"--precision={name}", "--eval_examples=64", f"--workdir={run}"
        results[name] = {
            "train": attempt(*train, "--num_steps=2"),
            "resume": attempt(*train, "--num_steps=4"),
            "evaluate": attempt("evaluate", run, "--json"),
            "sample": attempt("sample", run, f"--output={run}/sample.png"),
        }
    if options.audit:  # which also finds whether --deterministic repeats bit for bit
        results["audit"] = attempt("audit", *flags, f"--precision={options.precisions[0]}", "--deterministic", "--json")
    return results


def measure(task: str, settings: Settings) -> dict[str, Any]:
    runtime.configure(settings.platform, settings.deterministic)
    work = getattr(workloads, task)(settings)
    first, usual = seconds(work), statistics.median(seconds(work) for _ in range(5))
    return {
        "device": jax.devices()[0].device_kind,
        "images_per_second": settings.batch_size / usual,
        "compile_seconds": first - usual,
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def speed(options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    parser = Parser()
    settings_flags.add_arguments(parser)
    settings = settings_flags.resolve(parser.parse(flags))
    first = settings.replace(precision=options.precisions[0])
    tasks = {name: ("train_step", settings.replace(precision=name)) for name in options.precisions}
    tasks["deterministic"] = "train_step", first.replace(deterministic=True)
    tasks["sampling"] = "sample", first.replace(batch_size=256)
    # A process for each, so that each has its own peak of memory.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {name: pool.submit(measure, *task).result() for name, task in tasks.items()}


def train(options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    run = RunDirectory(options.out / "run")
    done = watch(
        "train", f"--precision={options.precisions[0]}", *flags, f"--workdir={run}", stop_after=60 * options.minutes
    )
    return {"status": done.status, "log": [x for _, x in done.lines[-3:]], "curve": metrics.read(run.metrics_file)}


def score(options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    results = {"evaluate": attempt("evaluate", options.out / "run", "--eval_examples=all", "--json")}
    return results | ({"audit": attempt("audit", options.out / "run", "--json")} if options.audit else {})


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
    files.write_json(output, steps[options.step](options, flags))
    print(output)


if __name__ == "__main__":
    main()

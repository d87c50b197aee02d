"""Kills a tiny run at random moments, and checks that it ends bit-equal to an unbroken one.

python scripts/soak.py --kills=50 [training flags]
"""

import argparse
import collections
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pixelcnn.storage import checkpoints, metrics, trees
from pixelcnn.storage.run_directory import RunDirectory

TINY = "--n_resnet=1 --n_feature=4 --n_logistic_mix=2 --n_resolutions=2 --batch_size=8 --init_batch_size=8"
RECIPE = "--learning_rate=0.01 --log_every_steps=3 --eval_every_steps=6 --checkpoint_every_steps=4"
PHASES = ("compile", "save", "evaluation", "any")


def kill_once(command: list[str], folder: Path, phase: str, chance: random.Random) -> str:
    """Starts the run, and kills it in or near the phase. Gives where the kill really fell."""
    run, output = RunDirectory(folder), folder.with_suffix(".log")

    def saving() -> bool:
        return run.checkpoints.exists() and any("tmp" in path.name for path in run.checkpoints.iterdir())

    def last_line() -> str:
        return ["", *output.read_text().splitlines()][-1]

    def evaluating() -> bool:
        lines = metrics.read(run.metrics_file)[-1:] if "step " in output.read_text() else []
        return any(line["step"] % 6 == 0 and "test_bpd" not in line for line in lines)

    def wait(until: Callable[[], object]) -> None:
        while not until():
            if process.poll() is not None:
                sys.exit(f"the run ended by itself, with status {process.returncode}:\n{output.read_text()}")
            time.sleep(0.002)

    with output.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        if phase != "any":
            wait(lambda: "Compiling the training step" in output.read_text())
        if phase in ("save", "evaluation"):
            wait(saving if phase == "save" else evaluating)
        time.sleep(chance.uniform(0, {"any": 8, "compile": 1, "save": 0.2, "evaluation": 0.05}[phase]))
        gentle = phase == "any" and chance.random() < 0.5
        process.send_signal(signal.SIGTERM if gentle else signal.SIGKILL)
    if "Traceback" in output.read_text():
        sys.exit(output.read_text())
    if gentle:
        return "by SIGTERM"
    found = {
        "save": saving() and "step " in output.read_text(),
        "evaluation": evaluating(),
        "compile": "Compiling" in last_line(),
    }
    return next((name for name in (phase, *found) if found.get(name)), "elsewhere")


def ending(folder: Path) -> tuple[list[metrics.Line], list[str]]:
    run = RunDirectory(folder)
    _, items, _ = checkpoints.read_newest(run)
    lines = [line | {"images_per_second": None, "seconds_left": None} for line in metrics.read(run.metrics_file)]
    return lines, [trees.checksum(arrays) for arrays in items.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    chance, fell, steps = random.Random(options.seed), collections.Counter[str](), 6 * options.kills + 18
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        np.save(root / "data.npy", np.random.default_rng(0).integers(0, 256, (160, 8, 8, 3), np.uint8))
        train = [sys.executable, "-m", "pixelcnn", "train", *TINY.split(), *RECIPE.split()]
        train += [f"--dataset={root}/data.npy", f"--num_steps={steps}", *flags]
        subprocess.run([*train, f"--workdir={root}/unbroken"], check=True, capture_output=True)
        for number in range(options.kills):
            where = kill_once(
                [*train, f"--workdir={root}/killed"], root / "killed", PHASES[number % len(PHASES)], chance
            )
            fell[where] += 1
            print(f"kill {number + 1}/{options.kills}: {where}", file=sys.stderr)
        subprocess.run([*train, f"--workdir={root}/killed"], check=True, capture_output=True)
        (log, state), (wanted_log, wanted_state) = ending(root / "killed"), ending(root / "unbroken")
    result = {"steps": steps, "kills": fell, "same_log": log == wanted_log, "same_state": state == wanted_state}
    print(json.dumps(result))
    sys.exit(0 if result["same_log"] and result["same_state"] else 1)


if __name__ == "__main__":
    main()

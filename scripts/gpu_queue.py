"""The queue of `gpu.py`: which step comes when, and what a command takes in and leaves in its output folder."""

import argparse
import math
import shutil
import time
import zipfile
from functools import partial

import deadlines
from gpu_steps import FEW_IMAGES, ROOT, Flags, Result, Steps, curve, read_json, together, write_json

TOTAL_MINUTES = 23  # from the first command; the machine's start and the last transfer make it 25

# In minutes, which shrink and grow with --total_minutes.
_RUNS = 4.5  # the most that compiling and trying the models may take
_SPEED = 1.5  # the most for timing one of them
_WEIGHTS = 0.75  # at the end of a command, for the copy of the weights
_TRANSFER = 0.5  # between two commands
_PLANNED_SCORE = 3.0  # what the real run is sized to leave
_LEAST_SCORE = 1.5  # what it must leave, even if it is late

_SHARE_OF_SPEED = 0.95  # of the trial's; the real run also saves and scores
_FAILURES = 3  # of the real run, after which it is not resumed
_PART_BYTES, _PARTS = 15 * 2**20, 4  # with the four other files, that is at most 8 files and 64 MiB
_LOG_BYTES = 2**15  # of each step


def sets_length(flags: Flags) -> bool:
    return any(flag.startswith(("--num_steps", "--num_epochs")) for flag in flags)


def steps_in(seconds: float, trial: Result) -> int:
    return max(1, int(seconds * trial["images_per_second"] / trial["batch_size"]))


class Queue:
    """One command's part of it. The clock runs from the first command, between commands too."""

    def __init__(self, options: argparse.Namespace, flags: Flags) -> None:
        if any(flag.partition("=")[0] == "--config" for flag in flags):
            raise SystemExit("error: the queue takes its config as --recipe")
        self.options, self.flags, self.folder = options, flags, options.state
        self.steps = Steps(self.folder, self.folder / "results.json", options.out / "results.json")
        self.progress = read_json(self.folder / "progress.json") or {"began": time.time(), "done": [], "starts": 0}
        self.minute = 60 * options.total_minutes / TOTAL_MINUTES
        self.end = self.progress["began"] + 60 * options.total_minutes
        self.command_end = time.time() + 60 * options.minutes
        self.has_dataset = any(flag.startswith("--dataset") for flag in flags)
        self.recipe = [f"--config={options.recipe}", *flags]
        # The built-in photographs have CIFAR-10's shape, so they compile the same programs while it is on its way.
        photos = [] if self.has_dataset else ["--dataset=photos"]
        self.models = {"recipe": [*self.recipe, *photos], "default": ["--precision=mixed", *flags, *photos]}
        self.has_new_weights = False

    def go_on(self) -> str:
        """Takes steps until one needs another command, and says what to do next."""
        self._save_progress()
        self._take_in()
        try:
            for step in (self.runs, self.speed, self.data, self.train, self.score):
                if step.__name__ in self.progress["done"]:
                    continue
                if waiting := step() or ("Stopped." if deadlines.interrupted.is_set() else None):
                    return f"{waiting} Run the same command again: {max(0, self.end - time.time()):.0f} s are left."
                self.progress["done"].append(step.__name__)
                self._save_progress()
            return f"The queue has ended. To start another, remove {self.folder}"
        finally:
            self._hand_back()

    # A step returns None when it is over, or else why it needs another command.

    def runs(self) -> None:
        deadline, topology = self._within(_RUNS), self.options.topology
        together(
            *(partial(self.steps.runs, name, deadline, flags) for name, flags in self.models.items()),
            *(partial(self.steps.plan, f"{name} plan", deadline, x, topology) for name, x in self.models.items()),
        )
        trained = [self.steps.results[f"{name} train"] for name in self.models]
        if all(result["status"] and not result["cut_short"] for result in trained):  # the step is tried again
            raise SystemExit("\n".join(["error: neither model trained:", *trained[0]["log"]]))

    def speed(self) -> None:
        for name, flags in self.models.items():
            if curve(self.steps.trial(flags)):  # or else its step is not compiled, and there is no time for that
                self.steps.speed(name, self._within(_SPEED), flags)

    def data(self) -> str | None:
        if self.has_dataset:
            return None
        if not (parcels := [path for path in self.folder.iterdir() if path.suffix == ".zip"]):
            return f"There is no parcel of data in {self.options.inbox}."
        command = ROOT / "scripts/parcels.py", "unpack", self.folder / "data.npz", *parcels
        unpacked = self.steps.python("data", self._within(), *command)
        if unpacked["status"] == 0:
            return None
        reason = "".join(unpacked["log"][-1:]).removeprefix("error: ")
        return f"The data is not whole ({reason}). Put the next parcel in {self.options.inbox}."

    def train(self) -> str | None:
        last_chance = self.end - _LEAST_SCORE * self.minute
        deadline = min(self.command_end - _WEIGHTS * self.minute, last_chance)
        flags = [] if self.steps.has_run() else self._real_flags(deadline)
        for _ in range(_FAILURES):
            self.progress["starts"] += 1
            self._save_progress()
            ended = self.steps.train(f"train {self.progress['starts']}", deadline, flags)
            if ended["status"] == 0:
                return None
            if ended["cut_short"]:
                is_late = deadline == last_chance and not deadlines.interrupted.is_set()
                return None if is_late else "The real run is saved."
        if not self.steps.has_run():
            raise SystemExit("\n".join(["error: the real run did not start:", *ended["log"]]))
        return None

    def score(self) -> str | None:
        if self.command_end < min(self.end, time.time() + _PLANNED_SCORE * self.minute):
            return "Scoring needs more time than this command has."
        steps, deadline = self.steps, self._within()
        jobs = [partial(steps.score, name, deadline, f"--precision={name}") for name in ("fp32", "bf16")]
        jobs += [
            partial(steps.pixelcnn, "sample", deadline, "sample", steps.run, f"--output={self.folder}/samples.png")
        ]
        jobs += [partial(steps.codec, deadline)]
        if self.options.audit:  # of a small model: it compiles a dozen programs, and it is the hardware that it checks
            jobs += [partial(steps.audit, deadline, "--config=quick", "--precision=mixed", *self.flags)]
        together(*jobs, self._copy_weights)
        return None

    def _real_flags(self, deadline: float) -> Flags:
        """With as many steps as fit, so that the schedule is complete when the time for training ends."""
        data = [] if self.has_dataset else [f"--dataset={self.folder / 'data.npz'}"]
        flags = [*FEW_IMAGES, f"--checkpoint_every_minutes={self.minute / 60}", *self.recipe, *data]
        if sets_length(self.flags):
            return flags
        trial = self.steps.results.get("recipe", {})
        if "images_per_second" not in trial:  # the first try failed, or had too little time to compile
            trial = self.steps.speed("recipe", deadline, self.models["recipe"])
        if "images_per_second" not in trial:
            raise SystemExit("\n".join(["error: the recipe's trial gave no speed:", *trial["log"]]))
        finish = self.end - _PLANNED_SCORE * self.minute
        breaks = math.ceil(max(0, finish - deadline) / (60 * self.options.minutes))
        lost = breaks * ((_WEIGHTS + _TRANSFER) * self.minute) + (breaks + 1) * trial["start_seconds"]
        count = steps_in(_SHARE_OF_SPEED * (finish - time.time() - lost), trial)
        self.steps.record("steps", count)
        return [*flags, f"--num_steps={count}"]

    def _within(self, minutes: float = TOTAL_MINUTES) -> float:
        return min(time.time() + minutes * self.minute, self.command_end, self.end)

    def _save_progress(self) -> None:
        write_json(self.folder / "progress.json", self.progress)

    def _take_in(self) -> None:
        """The next command's upload may replace the inbox."""
        for path in self.options.inbox.rglob("*"):
            if path.suffix == ".zip":
                shutil.copyfile(path, self.folder / path.name)
            elif path.suffix == ".whl":
                with zipfile.ZipFile(path) as wheel:
                    wheel.extractall(self.steps.packages)

    def _copy_weights(self) -> None:
        if self.steps.has_run() and not self.has_new_weights:
            self.has_new_weights = self.steps.weights(self.command_end)["status"] == 0

    def _hand_back(self) -> None:
        """Everything so far, since the machine may be gone after any command."""
        out, steps = self.options.out, self.steps
        for path in (steps.run / "metrics.jsonl", self.folder / "samples.png"):
            if path.exists():
                shutil.copyfile(path, out / path.name)
        self._copy_weights()
        content = steps.weights_file.read_bytes() if steps.weights_file.exists() else b""
        if len(content) > _PARTS * _PART_BYTES:
            print(f"The weights take {len(content) / 2**20:.0f} MiB, so they stay in {steps.weights_file}")
            content = b""
        for number in range(_PARTS):
            part = out / f"{steps.weights_file.name}.{number + 1}"
            part.unlink(missing_ok=True)
            if piece := content[number * _PART_BYTES : (number + 1) * _PART_BYTES]:
                part.write_bytes(piece)
        logs = (f"== {x.stem}\n".encode() + x.read_bytes()[-_LOG_BYTES:] for x in sorted(steps.logs.iterdir()))
        (out / "log.txt").write_bytes(b"".join(logs))
        write_json(out / "results.json", steps.results)

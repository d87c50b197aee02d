"""What to measure on a GPU, as one queue. Repeat the same command until it says that the queue has ended.

    python scripts/gpu.py queue OUT [training flags]

One step can also run alone, in OUT, on the model that its training flags describe. It writes OUT/STEP.json.

    python scripts/gpu.py runs  OUT [training flags]   train, resume, evaluate and sample at each precision; audit
    python scripts/gpu.py speed OUT [training flags]   images/s, peak memory and compile time, beside `plan`; sampling
    python scripts/gpu.py train OUT [training flags]   go on with a real run, by default sized to --total_minutes
    python scripts/gpu.py score OUT                    that run's test scores in each arithmetic, and its weights

docs/gpu.md has the rest.
"""

import argparse
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import deadlines
from gpu_queue import TOTAL_MINUTES, Queue, sets_length, steps_in
from gpu_steps import ROOT, Flags, Steps, curve, together

RECIPE = "lean_gpu"

_COMMAND_MINUTES = 9.5
_ALONE_MINUTES, _ALONE_TOTAL_MINUTES = 8, 16
_SHARE_FOR_STEPS = 0.85  # of a lone run's time; the rest is for starting, saving and scoring


class Alone:
    """The steps, one at a time. The audit and the real run use the first of --precisions."""

    def __init__(self, options: argparse.Namespace, flags: Flags) -> None:
        self.options, self.flags = options, flags
        self.steps = Steps(options.out, options.out / f"{options.step}.json")
        self.deadline = time.time() + 60 * options.minutes
        self.models = {name: [*flags, f"--precision={name}"] for name in options.precisions}
        self.first = options.precisions[0]

    def runs(self) -> None:
        """All at once, and so at a small batch."""
        jobs = [
            partial(self.steps.runs, name, self.deadline, [*flags, "--batch_size=8"], resume=True)
            for name, flags in self.models.items()
        ]
        together(*jobs, partial(self._audit, *self.models[self.first]))

    def speed(self) -> None:
        first = self.models[self.first]

        def in_turn() -> None:
            for name, flags in (self.models | {"deterministic": [*first, "--deterministic"]}).items():
                if self.steps.extend_trial(f"{name} train", self.deadline, flags, 2)["status"] == 0:
                    self.steps.speed(name, self.deadline, flags)
            command = "sample", self.steps.trial(first), "--count=256", f"--output={self.options.out / 'sampling.png'}"
            self.steps.pixelcnn("sampling", self.deadline, *command)

        together(in_turn, partial(self.steps.plan, "plan", self.deadline, first, self.options.topology))

    def train(self) -> None:
        flags = [f"--precision={self.first}", *self.flags]
        if not self.steps.has_run() and not sets_length(flags):
            trial = self.steps.speed("trial", self.deadline, flags)
            if "images_per_second" not in trial:
                raise SystemExit("\n".join(["error: the trial run gave no speed:", *trial["log"]]))
            seconds = _SHARE_FOR_STEPS * (60 * self.options.total_minutes - trial["seconds"])
            flags.append(f"--num_steps={steps_in(seconds, trial)}")
        self.steps.train("train", self.deadline, flags)
        self.steps.record("curve", curve(self.steps.run))

    def score(self) -> None:
        if not self.steps.has_run():
            raise SystemExit(f"error: there is no run in {self.steps.run}: the `train` step makes it")
        ways = {"evaluate": [], "fp32": ["--precision=fp32"], "bf16": ["--precision=bf16"]}
        jobs = [partial(self.steps.score, name, self.deadline, *self.flags, *way) for name, way in ways.items()]
        together(*jobs, partial(self.steps.weights, self.deadline))
        self._audit(self.steps.run, *self.flags)

    def _audit(self, *arguments: object) -> None:
        if self.options.audit:
            self.steps.audit(self.deadline, *arguments)


def parse() -> tuple[argparse.Namespace, Flags]:
    """The script's own options, and the training flags."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("step", choices=("queue", "runs", "speed", "train", "score"))
    add("out", type=Path)
    add("--minutes", type=float, help=f"for this command ({_COMMAND_MINUTES}; for one step, {_ALONE_MINUTES})")
    add("--total_minutes", type=float, help=f"for all of them ({TOTAL_MINUTES}; for `train`, {_ALONE_TOTAL_MINUTES})")
    add("--topology", default="h100", help="for `plan` (%(default)s)")
    add("--audit", action=argparse.BooleanOptionalAction, default=True)
    add("--recipe", default=RECIPE, help="the preset or config file of the queue's real run (%(default)s)")
    add("--inbox", type=Path, default=ROOT / ".gpu", help="where the queue finds wheels and parcels (.gpu)")
    add("--state", type=Path, default=Path(tempfile.gettempdir(), "pixelcnn-gpu"), help="its own folder (%(default)s)")
    add("--precisions", type=lambda text: text.split(","), default="mixed,bf16,fp32", help="for one step (%(default)s)")
    if parser.parse_known_args()[0].step == "queue":
        parser.set_defaults(minutes=_COMMAND_MINUTES, total_minutes=TOTAL_MINUTES)
    else:
        parser.set_defaults(minutes=_ALONE_MINUTES, total_minutes=_ALONE_TOTAL_MINUTES)
    return parser.parse_known_args()


def main() -> None:
    options, flags = parse()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # the steps are in process groups of their own
        signal.signal(number, lambda *_: deadlines.interrupted.set())
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        if options.step == "queue":
            print(Queue(options, flags).go_on())
        else:
            getattr(Alone(options, flags), options.step)()
            print(options.out / f"{options.step}.json")
    except OSError as error:
        raise SystemExit(f"error: {error}") from error
    if deadlines.interrupted.is_set():
        raise SystemExit("Interrupted. The same command goes on.")


if __name__ == "__main__":
    main()

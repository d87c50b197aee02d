"""Stands in for the programs that `gpu.py` starts, on a clock of its own, so that half an hour takes no time."""

import json
from pathlib import Path

BATCH, IMAGES_PER_SECOND = 256, 2800
COMPILE_SECONDS, START_SECONDS, OTHER_SECONDS = 120, 35, 25


class Machine:
    def __init__(self, ended):
        self.now, self.commands, self.compiled, self.ended = 0.0, [], set(), ended
        self.weights, self.slowdown = b"weights", 1.0
        self.kills = {}  # by a step's name: after how many seconds it dies

    def together(self, *jobs):
        began, ends = self.now, []
        for job in jobs:
            self.now = began
            job()
            ends.append(self.now)
        self.now = max(ends)

    def run(self, command, deadline, log, environment):
        self.commands.append(command)
        death = self.kills.pop(log.stem, None)
        available = max(0, deadline - self.now) if death is None else death
        flags = dict(word[2:].partition("=")[::2] for word in command if word.startswith("--"))
        status, needed = 0, OTHER_SECONDS
        if command[1:4] == ["-m", "pixelcnn", "train"]:
            needed = self.train(flags, available)
        elif "unpack" in command:
            status, needed = int(sum(word.endswith(".zip") for word in command) < 3), 5
        elif command[1].endswith("small_copy.py") and needed <= available:
            Path(command[-1]).write_bytes(self.weights)
        elif "sample" in command:
            Path(flags["output"]).touch()
        elif "audit" in command:
            needed = 3600
        self.now += (seconds := min(needed, available))
        if needed > available:
            return self.ended(-9, death is None, seconds, "PASS  the first check\n")
        return self.ended(status, False, seconds, "{}")

    def train(self, flags, available):
        """Logs the steps that fit, and gives the seconds that all would take."""
        run = Path(flags.get("resume") or flags["workdir"])
        if "resume" in flags:
            flags = json.loads((run / "config.json").read_text())
        program = flags.get("config"), flags.get("precision")
        start = START_SECONDS + COMPILE_SECONDS * (program not in self.compiled)
        if start > available:
            return start
        self.compiled.add(program)
        run.mkdir(parents=True, exist_ok=True)
        (run / "config.json").write_text(json.dumps(flags | {"batch_size": BATCH}))
        (run / "run.json").write_text(json.dumps({"devices": {"kind": "card"}, "versions": {}, "peak_bytes": 7}))
        log, rate = run / "metrics.jsonl", IMAGES_PER_SECOND / (self.slowdown if run.name == "run" else 1)
        done = json.loads(log.read_text().splitlines()[-1])["step"] if log.exists() else 0
        left = int(flags["num_steps"]) - done
        with log.open("a") as file:
            step = done + min(left, int((available - start) * rate / BATCH))
            print(json.dumps({"step": step, "images_per_second": rate}), file=file)
        return start + left * BATCH / rate

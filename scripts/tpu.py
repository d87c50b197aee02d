"""Train on a Cloud TPU pod. Needs only Python and gcloud, and sends this checkout as it is.

    python scripts/tpu.py run NAME --zone=Z --type=v5litepod-16 --spot -- --config=tpu_pod --workdir=gs://B/run

`run` does create, install, start and log. After a preemption it does them again, and training resumes.
"""

import argparse
import functools
import io
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("pyproject.toml", "uv.lock", "README.md", "train.py", "pixelcnn", "configs")
RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
TAKEN = ("PREEMPTED", "TERMINATED")
CAPACITY_TRIES = 240
STOPPED = "75"  # the trainer's status after a signal

# What the workers run. None of it depends on how they were made. The job holds `lock` while it lives.
INSTALL = (
    "mkdir -p pixelcnn && cd pixelcnn && if flock -n lock true; then "
    "tar xzf ../pixelcnn.tar.gz && python3 -m pip install --quiet --user uv && "
    "python3 -m uv sync --quiet --frozen --no-dev --extra tpu --python 3.12; fi"  # the image's Python is too old
)
START = (
    "cd pixelcnn && exec 9>lock && if flock -n 9; then rm -f status halted; "
    "setsid nohup sh -c {job} >>train.log 2>&1 </dev/null & fi"
)
JOB = ".venv/bin/python train.py {flags} & echo $! >pid; wait $!; echo $? >status"
NEWS = (
    "cd pixelcnn && if ! flock -n lock true; then state=running; elif [ -e halted ]; then state=halted; "
    "else state=$(cat status 2>/dev/null || echo lost); fi; "
    "seen=$(cat seen 2>/dev/null || echo 0); size=$(wc -c <train.log); "
    'head -c "$size" train.log | tail -c "+$((seen + 1))"; echo "$size" >seen; echo "@@$state"'
)
STOP = 'cd pixelcnn && touch halted && { flock -n lock true || kill "$(cat pid)"; } && flock -w 900 lock true'


class Failure(Exception):
    pass


class Pod:
    def __init__(self, options: argparse.Namespace, flags: list[str]) -> None:
        self.options, self.flags = options, flags

    def gcloud(self, verb: str, *arguments: str, capture: bool = False) -> str:
        where = [
            f"--zone={self.options.zone}",
            *([f"--project={self.options.project}"] if self.options.project else []),
        ]
        command = ["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, *where]
        if self.options.dry_run:
            print(shlex.join(command))
            return ""
        done = subprocess.run(command, capture_output=capture, text=True, stdin=subprocess.DEVNULL, check=False)
        if done.returncode:
            raise Failure(f"gcloud {verb} failed with status {done.returncode}. {done.stderr or ''}".strip())
        return done.stdout

    def on_workers(self, script: str, capture: bool = False) -> str:
        return self.gcloud("ssh", self.options.name, "--worker=all", f"--command={script}", capture=capture)

    def state(self) -> str:
        try:
            return self.gcloud("describe", self.options.name, "--format=value(state)", capture=True).strip() or "ABSENT"
        except Failure as error:
            return "ABSENT" if "NOT_FOUND" in str(error) else f"unknown ({error})"

    def create(self) -> None:
        kind = self.options.type
        runtime = self.options.runtime or RUNTIMES.get(kind.partition("-")[0])
        if not runtime:
            raise Failure(f"no runtime version is known for {kind}: give --runtime")
        spot = ["--spot"] if self.options.spot else []
        self.gcloud("create", self.options.name, f"--accelerator-type={kind}", f"--version={runtime}", *spot)

    @functools.cached_property
    def archive(self) -> bytes:
        """Made once, so that a restart gets the same code whatever has been edited since."""
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(describe, capture_output=True, check=False).stdout if shutil.which("git") else b""
        content, note = io.BytesIO(), tarfile.TarInfo("COMMIT")
        note.size = len(commit)
        with tarfile.open(fileobj=content, mode="w:gz") as tar:
            tar.addfile(note, io.BytesIO(commit))
            for name in SOURCES:
                tar.add(ROOT / name, name, filter=lambda item: None if "__pycache__" in item.name else item)
        return content.getvalue()

    def install(self) -> None:
        with tempfile.NamedTemporaryFile(suffix=".tar.gz") as file:
            Path(file.name).write_bytes(self.archive)
            self.gcloud("scp", file.name, f"{self.options.name}:pixelcnn.tar.gz", "--worker=all")
        self.on_workers(INSTALL)

    def start(self) -> None:
        job = JOB.format(flags=shlex.join(["--platform=tpu", *self.flags]))
        self.on_workers(START.format(job=shlex.quote(job)))

    def log(self) -> set[str]:
        """Follows every worker, since any may be the one that logs. Gives how they ended."""
        failures = 0
        while True:
            try:
                news, failures = self.on_workers(NEWS, capture=True), 0
            except Failure:
                failures += 1
                if (state := self.state()) in TAKEN:
                    return {"lost"}
                if state in ("ABSENT", "DELETING"):
                    return {"halted"}  # someone deleted it, and would not want to pay for another
                if failures >= 60:
                    raise
                news = "@@running\n"
            print(re.sub(r"@@\w+\n", "", news), end="", flush=True)
            states = {"0"} if self.options.dry_run else set(re.findall(r"@@(\w+)\n", news))
            if "running" not in states or states - {"running", "0", STOPPED, "halted"}:
                return states - {"running"}
            time.sleep(self.options.poll_seconds)

    def stop(self) -> None:
        self.on_workers(STOP)

    def delete(self) -> None:
        self.gcloud("delete", self.options.name, "--quiet")

    def provide(self) -> None:
        """Makes sure of a pod. After a preemption, waits a while for capacity to come back."""
        state = self.state()
        if state.startswith("unknown"):
            raise Failure(f"the pod's state is {state}")
        if state in TAKEN:
            self.delete()
        elif state != "ABSENT":
            return
        for tries_left in reversed(range(CAPACITY_TRIES if state in TAKEN else 1)):
            try:
                return self.create()
            except Failure:
                if not tries_left:
                    raise
                time.sleep(self.options.poll_seconds)

    def run(self) -> None:
        for _ in range(1 + self.options.max_restarts):
            self.provide()
            try:
                self.install()
                self.start()
                endings = self.log()
            except Failure:
                if self.state() not in TAKEN:
                    raise
                endings = {"lost"}
            if endings == {"0"} or "halted" in endings:
                print(f"Training has ended. {self.options.name} costs money until it is deleted.", file=sys.stderr)
                return
            time.sleep(self.options.poll_seconds)  # a preempted pod's state changes after its jobs die
            if not endings & {"lost", STOPPED} and self.state() == "READY":
                raise Failure(f"training failed with status {', '.join(sorted(endings))}; the pod is still there")
            print("The pod was interrupted.", file=sys.stderr)
        raise Failure(f"gave up after {self.options.max_restarts} restarts; the same command resumes")


def main(argv: list[str]) -> None:
    ours, flags = (argv[: argv.index("--")], argv[argv.index("--") + 1 :]) if "--" in argv else (argv, [])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("run", "create", "install", "start", "log", "stop", "delete"))
    parser.add_argument("name", help="the pod's")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--type", default="v5litepod-16", help="accelerator type (%(default)s)")
    parser.add_argument("--runtime", help="runtime version (default: the one for the type)")
    parser.add_argument("--spot", action="store_true")
    parser.add_argument("--max_restarts", type=int, default=20, help="for `run` (%(default)s)")
    parser.add_argument("--poll_seconds", type=float, default=60)
    parser.add_argument("--dry_run", action="store_true", help="print each command, and run none")
    options = parser.parse_args(ours)
    if options.action in ("run", "start") and not any(
        re.match(r"--((config\.)?workdir|model_dir)\b", x) for x in flags
    ):
        parser.error("after --, give --workdir=gs://BUCKET/RUN or a shared mount: a pod's own disks go with it")
    try:
        getattr(Pod(options, flags), options.action)()
    except (Failure, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("No longer watching. Training goes on; `run` watches again, and `stop` stops it.")


if __name__ == "__main__":
    main(sys.argv[1:])

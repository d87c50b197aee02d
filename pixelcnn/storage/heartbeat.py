"""`heartbeat.json`, in which a job says where it is.

It also shows that the job lives, where a lock cannot: a bucket has none, and a shared disk may keep them to one host.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from pixelcnn import files
from pixelcnn.storage.run_directory import RunDirectory

_SECONDS_BETWEEN = 10.0
_SECONDS_UNTIL_DEAD = 60


class Beat(msgspec.Struct):
    time: float  # since 1970
    step: int | None
    seconds_left: float | None
    host: str = ""


@contextlib.contextmanager
def beating(run: RunDirectory, position: Callable[[], tuple[int | None, float | None]]) -> Iterator[None]:
    """Writes from a thread, so that a long compile or evaluation does not look like a death. It may fail freely."""
    done = threading.Event()

    def beat() -> None:
        while not done.is_set():
            with contextlib.suppress(Exception):
                files.write(
                    run.heartbeat_file, msgspec.json.encode(Beat(time.time(), *position(), socket.gethostname()))
                )
            done.wait(_SECONDS_BETWEEN)
        with contextlib.suppress(Exception):
            run.heartbeat_file.unlink()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def of_living_job(run: RunDirectory) -> Beat | None:
    """None if no job is at work on the run."""
    try:
        beat = msgspec.json.decode(run.heartbeat_file.read_bytes(), type=Beat)
    except (FileNotFoundError, msgspec.DecodeError):  # release 1.1 writes none
        beat = Beat(0, None, None)
    is_far = files.is_remote(run.path) or beat.host != socket.gethostname()
    is_alive = run.in_use() or (is_far and time.time() - beat.time < _SECONDS_UNTIL_DEAD)
    return beat if is_alive else None

"""SIGTERM and Ctrl-C. This file imports nothing slow, so that the handlers are in place from the start."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pixelcnn.errors import EXIT_STOPPED

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Interrupted(Exception):
    """Raised on all hosts at once, when one was asked to stop. The loop then saves."""


class StopRequest:
    """Notes that a signal came. The loop polls it, so that all hosts stop at one step.

    Attributes:
        requested: whether one came.
        at_once: whether to exit on the spot, as a lone process may while it has nothing to save.
    """

    def __init__(self) -> None:
        self.requested = False
        self.at_once = False
        self._tidy: Callable[[], None] = lambda: None

    def listen(self) -> "StopRequest":
        for number in _SIGNALS:
            signal.signal(number, self._handle)
        return self

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Inside someone else's program: their handlers come back afterwards, and the process is never ended."""
        in_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
        # None stands for a handler from outside Python, which could not be put back.
        before = {number: old for number in _SIGNALS if in_main and (old := signal.getsignal(number)) is not None}

        def handle(number: int, frame: Any) -> None:
            if self.at_once:
                raise KeyboardInterrupt
            self._handle(number, frame)

        self.at_once = True
        try:
            for number in before:
                signal.signal(number, handle)
            yield
        finally:
            for number, old in before.items():
                signal.signal(number, old)

    def exit_at_once(self) -> None:
        from pixelcnn import files

        self._tidy, self.at_once = files.remove_partials, True
        if self.requested:
            self._handle(signal.SIGTERM, None)

    def _handle(self, number: int, frame: Any) -> None:
        # Launchers often pass on a signal that the whole group already got, so a second one is no order to die.
        if self.at_once:
            _say("Stopped before training began.")
            self._tidy()
            os._exit(EXIT_STOPPED)  # a usual exit would wait for the compiler
        if not self.requested:
            _say("Stopping at the next step, after saving.")
        self.requested = True


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C may have closed the pipe
        os.write(2, f"{message}\n".encode())  # unbuffered, since the signal may have interrupted a print

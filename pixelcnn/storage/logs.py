"""Files that grow while a run goes on: the kind itself, and TensorBoard's. `metrics.py` has the other one."""

import concurrent.futures
import os
import socket
import struct
import time
from typing import Any

import numpy as np
from etils import epath

from pixelcnn import files
from pixelcnn.errors import UserError

_SECONDS_BETWEEN_UPLOADS = 1.0  # a bucket takes no more for one object


class GrowingFile:
    """An object in a bucket cannot be appended to, so there `upload` sends the whole content, in the background."""

    def __init__(self, path: epath.Path, content: bytes) -> None:
        self._path, self._content = path, bytearray()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._upload: concurrent.futures.Future[None] | None = None
        self._free_at = 0.0
        if files.is_remote(path):
            self.append(content)
        else:
            files.write(path, content)

    def append(self, content: bytes) -> None:
        if files.is_remote(self._path):
            self._content += content
            return
        try:
            with open(self._path, "ab") as file:
                file.write(content)
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from error

    def upload(self) -> None:
        is_waiting = self._upload and not (self._upload.running() or self._upload.done())  # it will take the rest too
        if files.is_remote(self._path) and not is_waiting:
            self._upload = self._thread.submit(self._send)

    def sync(self) -> None:
        """Makes the content outlast a power cut. Each upload is whole, so only the last one's failure matters."""
        if not files.is_remote(self._path):
            with open(self._path, "ab") as file:
                os.fsync(file.fileno())
        elif self._upload and self._upload.exception():
            self._send()
            self._upload = None

    def _send(self) -> None:
        time.sleep(max(0, self._free_at - time.monotonic()))
        try:
            files.write(self._path, bytes(self._content))
        finally:
            self._free_at = time.monotonic() + _SECONDS_BETWEEN_UPLOADS


class Events(GrowingFile):
    """For TensorBoard, which drops what earlier files say of the steps after `step`.

    tensorboardX's own writer loses an error in its thread and then blocks, so only its messages are used.
    """

    def __init__(self, directory: epath.Path, step: int) -> None:
        start = _record(file_version="brain.Event:2") + _record(step=step + 1, session_log={"status": "START"})
        super().__init__(directory / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}", start)

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        summary = {"value": [{"tag": name, "simple_value": value} for name, value in values.items()]}
        self.append(_record(step=step, summary=summary))

    def add_image(self, step: int, name: str, image: np.ndarray) -> None:
        from tensorboardX import summary

        self.append(_record(step=step, summary=summary.image(name, image, dataformats="HWC")))


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event  # slow to import, and readers of a run do not need it
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(event)), event))

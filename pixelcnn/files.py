"""Paths that may be local or in a bucket, and writes that are whole or absent."""

import atexit
import contextlib
import json
import os
import pathlib
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import IO, Any

import fsspec
from etils import epath

from pixelcnn.errors import UserError, brief

PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 2**24

_partials: set[pathlib.Path] = set()  # that are being written


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> epath.Path:
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if not re.match(r"gs://[^/]", os.fspath(path)):
        raise UserError(f"{path} must be a local path or gs://BUCKET/...")
    if mark := re.search(r"[][*?#]", os.fspath(path)):  # a deletion would reach whatever else the pattern matches
        raise UserError(f"{path} has a {mark[0]}, which Cloud Storage's clients take for a pattern or a version")
    # gcsfs reads this when it is imported. Its default client is experimental, and our tests use the other.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    # Orbax and other hosts write behind gcsfs's back, so a listing that it remembered would be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(path)


@contextlib.contextmanager
def plainly_named(folder: epath.Path) -> Iterator[epath.Path]:
    """Another name for a folder that exists, for a library that would take the real one for a pattern or an address."""
    if is_remote(folder):
        yield folder
        return
    with linked({"folder": folder}) as scratch:
        yield scratch / "folder"


@contextlib.contextmanager
def linked(targets: Mapping[str, PathLike]) -> Iterator[epath.Path]:
    """A temporary folder of links with these names."""
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pixelcnn-", ignore_cleanup_errors=True))
            for name, target in targets.items():
                os.symlink(target, os.path.join(scratch, name))
        except OSError as error:
            reason = error.strerror
        else:
            yield epath.Path(scratch)
            return
    raise UserError(f"cannot make a temporary folder ({reason}): set TMPDIR")  # with no cause that looks like damage


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole, so that no reader or kill meets half."""
    target = absolute(path)
    if is_remote(target):
        upload: Any = target.open("wb")  # the object appears when this is closed, with whatever it has by then
        try:
            yield upload
        except BaseException:
            upload.closed = True
            raise
        upload.close()
        return
    partial = pathlib.Path(target.parent, f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    _partials.add(partial)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        _remove(partial)


@atexit.register
def remove_partials() -> None:
    """For a process that ends while a thread or a generator is writing."""
    for partial in [*_partials]:
        _remove(partial)


def _remove(partial: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        partial.unlink()
    _partials.discard(partial)


def write(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_json(path: PathLike, value: Any) -> None:
    write(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    if len(content) > MAX_JSON_BYTES:
        raise UserError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB, the limit for a JSON file")
    value = parse_json(content, path)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    return value


def parse_json(text: bytes | str, source: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid JSON: {brief(error)}") from error

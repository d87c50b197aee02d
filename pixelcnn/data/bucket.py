"""Data in a bucket. Readers map files into memory, so each host keeps a copy on its own disk."""

import hashlib
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

import filelock
import fsspec

from pixelcnn import console, files, runtime
from pixelcnn.data.readers import idx
from pixelcnn.errors import UserError


def on_disk(dataset: str) -> str:
    """The same data under a local name. It is fetched again only when an object has changed."""
    if not files.is_remote(dataset):
        return dataset
    url, mark, hints = dataset.partition("::")
    files.absolute(url)  # refuses what is not a bucket, and sets up the client
    store, root = fsspec.url_to_fs(url.rstrip("/"))
    path = PurePosixPath(root)
    if not (objects := _objects(store, path)):
        raise UserError(f"dataset {url} does not exist")
    for name in idx.companions(path.name) if root in objects else ():
        objects |= _objects(store, path.with_name(name))
    if odd := [name for name in objects if ".." in name.split("/")]:
        raise UserError(f"gs://{odd[0]} has a name that no file can have")

    home = runtime.cache_folder() / "data" / _digest(root)
    copy, partial = home / _digest(sorted(objects.items())), home / "partial"
    with filelock.FileLock(f"{home}.lock"):  # a host may run a process for each of its devices
        if not copy.exists():
            console.say(f"Fetching {url} ({sum(size for size, _ in objects.values()) / 1e6:,.0f} MB) into {home}...")
            shutil.rmtree(partial, ignore_errors=True)  # an older copy stays, since a run may be reading it
            store.get([*objects], [str(partial / PurePosixPath(name).relative_to(path.parent)) for name in objects])
            partial.rename(copy)
    return f"{Path(copy, path.name)}{mark}{hints}"


def _objects(store: Any, path: PurePosixPath) -> dict[str, tuple[int, str]]:
    """The size and the version of each. A name that ends in a slash only marks a folder."""
    found = store.find(str(path), detail=True).items()
    return {name: (x["size"], x["generation"]) for name, x in found if x["type"] == "file" and not name.endswith("/")}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

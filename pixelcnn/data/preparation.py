"""`pixelcnn prepare`: from any data set to its prepared form."""

import dataclasses
import os
from pathlib import Path

import filelock

from pixelcnn import console
from pixelcnn.config import Settings
from pixelcnn.data import prepared
from pixelcnn.data.dataset import Dataset, files_of, given_splits, open_source, require_size
from pixelcnn.errors import UserError


def prepare(dataset: str, destination: str, data_dir: str | None = None, image_size: int | None = None) -> None:
    before = _states(dataset)
    source, folder = open_source(dataset, data_dir, image_size, n_bits=None), Path(destination).expanduser()
    require_size(source.train, image_size, dataset)
    # Any image holds a crop of one pixel, so no size is refused.
    settings = Settings(dataset=dataset, crop_size=1)
    if given_splits(source, settings)[2] is None:  # what cannot be trained on is refused before the work
        source.require_no_split_list(dataset)

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another `pixelcnn prepare` is writing {folder}") from None
    with lock, prepared.attempt(folder):
        written = prepared.write_arrays(source, folder)
        if changed := before ^ _states(dataset):
            raise UserError(f"{min(changed)[0]} changed while {dataset} was read: run the command again")
        console.say("Hashing the images, so that no run has to...")
        data = Dataset.of(dataclasses.replace(written, facts=None), settings)
        prepared.finish(written, data.facts | {"prepared": data.prepared_name(data.hash)}, folder)


def _states(dataset: str) -> set[tuple[str, int, int, int, int]]:
    """What writing, replacing, adding or removing any of the data's files would change."""
    found = ((path, os.stat(path)) for path in files_of(dataset) if os.path.exists(path))
    return {(path, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in found}

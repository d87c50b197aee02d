"""A branch: a new run that goes on from another run's checkpoint, with that run's network, data and optimiser."""

import contextlib

from pixelcnn import config
from pixelcnn.config import Settings
from pixelcnn.errors import UserError
from pixelcnn.storage import checkpoints, records, trees
from pixelcnn.storage.models import require_step
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.storage.trees import Flat

# The saved state would not fit other values of these, or the record would hide what the weights were trained on.
_KEPT = (
    *config.ARCHITECTURE,
    *("optimizer", "init_from", "init_batch_size", "image_size", "validation_examples", "flip", "crop_size"),
)


def inherited_record(settings: Settings) -> records.Record:
    """The parent's record, with this branch added to its `branches`."""
    parent, step = _parent(settings)
    record, theirs = parent.record(), parent.settings()
    for name in _KEPT:
        if (ours := getattr(settings, name)) != (kept := getattr(theirs, name)):
            raise UserError(f"a branch cannot change {name}: it is {ours}, and {parent} has {kept}")
    position = records.start_of(record).advanced_to(step, record["data"]["train_examples"], theirs.batch_size)
    now = settings.to_dict()
    branch = {
        "position": position._asdict(),
        "checksum": trees.checksum(checkpoints.read(parent, step, ["raw"])["raw"]),
        "parent_had": {name: x for name, x in theirs.defining().items() if x != now[name] and name not in config.PATHS},
    }
    return record | {"branches": [*record.get("branches", []), branch]}


def copy_checkpoint(settings: Settings, run: RunDirectory, checksum: str) -> dict[str, Flat]:
    """Gives the branch its first checkpoint, after which it needs nothing of its parent."""
    parent, step = _parent(settings)
    items = checkpoints.read(parent, step)
    if trees.checksum(items["raw"]) != checksum:
        raise UserError(f"step {step:,} of {parent} no longer holds the weights that {run} started from")
    run.copy_arrays(settings.dataset)
    with contextlib.closing(checkpoints.Writer(run, checkpoints.Retention(settings.keep_checkpoints, ()))) as writer:
        writer.save(step, items)
    return items


def _parent(settings: Settings) -> tuple[RunDirectory, int]:
    parent, step = RunDirectory(str(settings.branch_from)), settings.parent_step or 0
    if not parent.exists():
        raise UserError(f"cannot branch from {parent}: it is not a run directory, which has config.json and run.json")
    parent.require_unedited()
    require_step(parent, step)
    return parent, step

"""Checks a pod's training flags on this computer, before the pod costs money, and finds the files that it will need."""

import dataclasses
import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pixelcnn import cli, files
from pixelcnn.config import ARCHITECTURE, DATASETS, PATHS, Settings
from pixelcnn.data.opening import is_path
from pixelcnn.errors import UserError
from pixelcnn.model import build_network
from pixelcnn.storage import models
from pixelcnn.storage.records import checked_settings
from pixelcnn.training import recipe
from pixelcnn.training.layout import images_per_device

Storage = Callable[[str, str], str | None]
"""Runs `gcloud storage VERB URL`. It gives None if nothing is there, and "" in a dry run."""


@dataclasses.dataclass
class Launch:
    flags: list[str]  # as the workers take them
    inputs: dict[str, bytes]  # by their path on a worker
    workdir: str


def check(flags: Sequence[str], devices: int | None, mounts: Sequence[str], storage: Storage) -> Launch:
    arguments = cli.load_command("train")[1].parse(flags)
    given, config, resume = arguments.given, arguments.config, arguments.resume
    values = (recipe.read_config(config) if config else {}) | given
    if not (workdir := values.get("workdir") or resume):
        raise UserError("after --, give --workdir=gs://BUCKET/RUN or a shared mount: a pod's own disks go with it")
    if resume and config:
        raise UserError("resume takes the run's own settings, so it does not go with a config")

    sent = {"config": config, "resume": resume}
    inputs: dict[str, bytes] = {}
    if config and (path := Path(config).expanduser()).is_file():
        is_preset = path.resolve() in recipe.presets().values()  # the checkout is sent anyway
        sent["config"] = path.stem if is_preset else f"inputs/config{path.suffix.lower()}"
        inputs |= {} if is_preset else {sent["config"]: path.read_bytes()}
    parent, local_parent = values.get("init_from"), None
    if parent and not (files.is_remote(parent) or _is_on(mounts, parent)) and not os.path.isdir(parent):
        local_parent = models.describe(parent).settings
        if models.lasting_name(parent) not in models.PACKAGED:
            sent["init_from"] = "inputs/parent.safetensors"
            inputs[sent["init_from"]] = Path(parent).expanduser().read_bytes()

    bucket = match[0] if (match := re.match(r"gs://[^/]+", workdir)) else "gs://BUCKET"
    places = {name: values.get(name) for name in PATHS} | {"resume": resume}
    for name, place in places.items():
        if place and not (name == "init_from" and local_parent):
            _require_reachable(name, place, bucket, mounts, storage)

    if resume:
        stored = _stored_settings(resume, storage)
        settings = stored and stored.replace(**given | {"parent_step": stored.parent_step})
    else:
        settings = _new_settings(config, given, parent, local_parent)
    if batch_size := devices and (settings.batch_size if settings else given.get("batch_size")):
        images_per_device(batch_size, devices or 1)
    if settings and not (parent and not resume) and (begun := _stored_settings(workdir, storage)):
        _require_same(settings, begun, workdir)
    named = given | {name: x for name, x in sent.items() if x}
    return Launch([f"--{name}={x}" for name, x in named.items()], inputs, workdir)


def _is_on(mounts: Sequence[str], place: str) -> bool:
    return any(Path(place).is_relative_to(mount) for mount in mounts)


def _require_reachable(name: str, place: str, bucket: str, mounts: Sequence[str], storage: Storage) -> None:
    path = place.partition("::")[0] if name in DATASETS else place
    if files.is_remote(path):
        files.absolute(path)  # refuses a malformed address
        wanted = "/".join(path.split("/")[:3]) if name in ("workdir", "data_dir") else path
        if storage("ls", wanted) is None:
            raise UserError(f"{name}: {wanted} does not exist")
    elif name == "data_dir" or _is_on(mounts, path) or (name in DATASETS and place in ("cifar10", "photos")):
        return
    elif name == "workdir":
        raise UserError(f"workdir {path} would go with the pod: give gs://BUCKET/RUN, or name its mount with --mount")
    else:
        is_tfds = name in DATASETS and not is_path(place)  # preparing one takes TensorFlow, which a pod lacks
        source = re.sub(r"\W", "_", place) + "-prepared" if is_tfds else os.path.expanduser(path).rstrip("/")
        steps = [["pixelcnn", "prepare", place, source]] * is_tfds
        steps.append(["gcloud", "storage", "cp", "--recursive", source, f"{bucket}/inputs/"])
        flag = f"--{name}={bucket}/inputs/{Path(source).name}{place.removeprefix(path)}"
        raise UserError(
            f"the pod cannot read {name} {place}. Run `{' && '.join(map(shlex.join, steps))}`, and give "
            f"{shlex.quote(flag)}; or if it is on a mount that the workers share, name that with --mount"
        )


def _new_settings(
    config: str | None, given: Mapping[str, Any], parent: str | None, inherited: Settings | None
) -> Settings:
    """As the trainer resolves them, but without opening the data or the run directory."""
    if parent and "batch_size" not in given:
        raise UserError("give --batch_size: a fine-tune chooses its own, which may not suit the pod's devices")
    shape = {name: getattr(inherited, name) for name in ARCHITECTURE} if inherited else {}
    for name, value in shape.items():
        if given.get(name, value) != value:
            raise UserError(f"{name}={given[name]}, but {parent} has {value}")
    unopened = dict.fromkeys(("init_from", "branch_from", "parent_step") if parent or "branch_from" in given else ())
    with tempfile.TemporaryDirectory() as empty:
        settings = recipe.resolve(config, shape | dict(given) | unopened | {"workdir": empty})
    if inherited or not parent:
        build_network(settings, 0)  # refuses a setting that the network has no use for
    return settings


def _stored_settings(run: str, storage: Storage) -> Settings | None:
    """Those of a run in a bucket that has saved something."""
    if not (files.is_remote(run) and storage("ls", f"{run.rstrip('/')}/checkpoints/")):
        return None
    text = storage("cat", f"{run.rstrip('/')}/config.json")
    return checked_settings(json.loads(text), run) if text else None


def _require_same(settings: Settings, begun: Settings, workdir: str) -> None:
    now = settings.fixed()
    for name, value in begun.fixed().items():
        if name not in (*PATHS, "parent_step") and now.get(name) != value:
            raise UserError(
                f"{workdir} holds a run with {name}={value}, not {getattr(settings, name)}: choose another workdir"
            )

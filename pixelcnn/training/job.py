"""Everything about a run that follows from its settings, worked out before any compile."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pixelcnn import console, registry
from pixelcnn.config import ARCHITECTURE, Settings
from pixelcnn.data import recorded
from pixelcnn.data.batches import Position, augment, epoch_order, total_steps
from pixelcnn.data.dataset import Dataset
from pixelcnn.data.named import tfds
from pixelcnn.data.opening import files_of, is_path
from pixelcnn.data.source import match_classes, some_of
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError
from pixelcnn.model import build_network, cost, precision
from pixelcnn.model.network import Network, Params, parameter_count, products
from pixelcnn.storage import records, trees
from pixelcnn.storage.models import continues_from, open_model
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.training import branch, fine_tuning, provenance
from pixelcnn.training.layout import Layout, images_per_device
from pixelcnn.training.optimizer import Update
from pixelcnn.training.step import Batch, dropout_keys


class Due(NamedTuple):
    """What follows a step."""

    log: bool
    save: bool
    evaluate: bool
    sample: bool


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    data: Dataset
    network: Network
    layout: Layout
    total_steps: int
    parent: dict[str, Any] | None  # the step and checksum of the weights that are being fine-tuned
    inherited: records.Record  # the run's own record so far, or its parent's for a new branch; or else empty

    @classmethod
    def prepare(cls, settings: Settings, run: RunDirectory) -> "Job":
        images_per_device(settings.batch_size, jax.device_count())  # these two refuse before any download
        build_network(settings, 0)
        for path in () if run.has_progress() else filter(is_path, settings.datasets().values()):
            run.require_apart_from(path, functools.partial(files_of, path))
        inherited = _inherited_record(settings, run)
        parent, data = _parent_and_data(settings, run, inherited)
        steps = total_steps(settings, len(data.train), records.start_of(inherited))
        network = build_network(settings, len(data.classes), vector_size=data.train.vector_size)
        shape = settings.training_shape(data.image_shape)
        layout = Layout.for_these_devices(settings, network, shape, _earlier_microbatch_size(run))
        if settings.patience is not None and not data.validation:
            raise UserError("patience goes by the validation score: give validation_examples or validation_dataset")
        return cls(settings, data, network, layout, steps, parent, inherited)

    @property
    def start(self) -> Position:
        return records.start_of(self.inherited)

    @property
    def training_shape(self) -> cost.Shape:
        return self.settings.training_shape(self.data.image_shape)

    @property
    def flops_per_image(self) -> int:
        return products(self.network, self.training_shape).training_flops

    @functools.cached_property
    def test_images(self) -> Split:
        """Those that each evaluation scores."""
        return recorded.subset(self.data.test, self.settings.eval_examples, self.data.facts)

    @functools.cached_property
    def steps_in_an_evaluation(self) -> float:
        """How many training steps take about as long. Scoring a pixel is a third of the work of training on it."""
        splits = filter(None, (self.test_images, self.data.validation))
        pixels = sum(int(split.each_size().prod(axis=1).sum()) for split in splits)
        return pixels / (3 * self.settings.batch_size * self.training_shape[0] * self.training_shape[1])

    @property
    def update(self) -> Update:
        return Update.of(self.settings, self.network)

    def batch(self, step: int) -> Batch:
        """This host's share."""
        host = jax.process_index(), jax.process_count()
        return self.layout.batch(self.settings, self.data.train, step, *host, self.start)

    def due(self, step: int) -> Due:
        settings = self.settings

        def every(steps: int | None) -> bool:
            return step == self.total_steps or bool(steps and step % steps == 0)

        # A run shorter than the interval draws nothing: it would spend longer compiling the sampler than training.
        sample = 0 < settings.sample_every_steps <= step and every(settings.sample_every_steps)
        save = every(settings.checkpoint_every_steps) or every(settings.keep_every_steps)
        return Due(every(settings.log_every_steps), save, every(settings.eval_every_steps), sample)

    def first_params(self) -> Any:
        if self.parent and (path := self.settings.init_from):
            parent = open_model(path, step=self.parent["step"])
            return _with_classes(parent.params(path), parent.classes, self.data.classes)
        return initial_params(self.network, self.data.train, self.settings)

    def what_hosts_share(self) -> dict[str, Any]:
        """What each host finds for itself, and all must find alike."""
        return {
            "the data": self.data.facts["hash"],
            "the weights of init_from": self.parent,
            "the checkpoint of branch_from": self.inherited.get("branches"),
            "their number of devices": jax.local_device_count(),
            "microbatch_size": self.layout.microbatch_size,
        }

    def record(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return provenance.environment(self.settings.precision) | {
            "data": self.data.facts,
            "parent": self.parent,
            "branches": self.inherited.get("branches", []),
            "scripts": {x: file for x, name in self.settings.parts().items() if (file := registry.script_of(x, name))},
            "steps": self.total_steps,
            "parameters": parameter_count(self.network, self.training_shape[2]),
            "flops_per_image": self.flops_per_image,
            "microbatch_size": self.layout.microbatch_size,
        }

    def introduce(self, directory: object) -> None:
        settings, data, device = self.settings, self.data, jax.local_devices()[0]
        chosen = (
            name for name in ("network", "variant", "prediction") if getattr(settings, name) != getattr(Settings, name)
        )
        kind = "".join(f", {name}={getattr(settings, name)}" for name in chosen)
        rows: Mapping[str, object] = {
            "Run": directory,
            "Model": f"{parameter_count(self.network, self.training_shape[2]):,} parameters{kind}",
            "Data": f"{settings.dataset}: {len(data.train):,} training"
            + (f", {len(data.validation):,} validation" if data.validation else "")
            + f" and {len(data.test):,} test images; training on {'crops' if settings.crop_size else 'images'} of "
            + "x".join(map(str, self.training_shape)),
            "Devices": f"{jax.device_count()} x {device.device_kind} on {jax.process_count()} host(s)",
            "Precision": precision.describe(settings.precision, device, self.network.traits.narrow_on_cpu),
            "Steps": f"{self.total_steps:,} of {settings.batch_size} images; "
            f"a device takes {self.layout.microbatches} x {self.layout.microbatch_size}",
        }
        for title, text in rows.items():
            console.say(f"{title:<10} {text}")
        accelerated = device.platform == "tpu" or precision.has_tensor_cores(device)
        if accelerated and precision.resolve(settings.precision, device) in ("fp32", "bf16x3"):
            console.say("--precision=mixed would be much faster on these devices.")


def initial_params(network: Network, train: Split, settings: Settings) -> Params:
    seed = settings.seed
    batch = train[epoch_order(seed, 0, len(train))[: settings.init_batch_size]]
    positions = np.arange(len(batch), dtype=np.int32)
    images, labels = augment(batch, settings, 0, positions), batch.labels if network.n_classes else None
    drawn = network.draw_params(train.shape[2], seed)
    return network.calibrate(drawn, images, labels, dropout_keys(np.int32(seed), 0, positions))


def fill_bucket(settings: Settings, run: RunDirectory) -> None:
    """The leader reads the data first, so that the other hosts find it in the bucket and download nothing."""
    if jax.process_count() > 1 and tfds.is_kept_in_bucket(settings.dataset, settings.data_dir):
        images_per_device(settings.batch_size, jax.device_count())
        if not all(map(is_path, settings.datasets().values())):
            _parent_and_data(settings, run, _inherited_record(settings, run))


def _earlier_microbatch_size(run: RunDirectory) -> int | None:
    """The automatic choice of a run that has begun on accelerators like these. A CPU chooses alike each time."""
    if jax.default_backend() == "cpu" or not (run.exists() and run.has_progress()):
        return None
    record, settings = run.record(), run.settings()
    is_alike = record.get("devices") == provenance.environment(settings.precision)["devices"]
    return record.get("microbatch_size") if is_alike and not settings.microbatch_size else None


def _inherited_record(settings: Settings, run: RunDirectory) -> records.Record:
    if run.exists() and run.has_progress():
        return run.record()
    return branch.inherited_record(settings) if settings.branch_from else {}


def _parent_and_data(
    settings: Settings, run: RunDirectory, record: records.Record
) -> tuple[dict[str, Any] | None, Dataset]:
    """The data takes the channels and the bits of the model that is being fine-tuned."""
    if record:
        begun = run if run.exists() and run.has_progress() else RunDirectory(str(settings.branch_from))
        keys = begun.read_keys() if settings.init_from else None  # any other run's splits follow from its data alone
        data = recorded.reopen(settings, record["data"], keys, to_train=True)
        if settings.branch_from and data.facts["hash"] != record["data"]["hash"]:
            names = " or ".join(f"{name} {path}" for name, path in settings.datasets().items())
            raise UserError(f"a branch keeps its parent's data, and {names} holds other images or labels")
        if settings.init_from and not (settings.branch_from or continues_from(run, settings.init_from)):
            return _identity(_open_parent(settings)), data
        return record.get("parent") if settings.init_from else None, data
    if not settings.init_from:
        return None, Dataset.open(settings, in_memory=True)
    parent = _open_parent(settings)
    data = fine_tuning.open_data(settings, parent, in_memory=True)
    parent.require_like_labels(data.train, settings.dataset)
    return _identity(parent), data


def _open_parent(settings: Settings) -> records.SavedModel:
    parent = open_model(str(settings.init_from), step=settings.parent_step)
    for name in ARCHITECTURE:
        if getattr(settings, name) != getattr(parent.settings, name):
            raise UserError(
                f"{name}={getattr(settings, name)}, but {settings.init_from} has {getattr(parent.settings, name)}"
            )
    return parent


def _identity(parent: records.SavedModel) -> dict[str, Any]:
    return {"step": parent.step, "checksum": trees.checksum(*parent.weights.values())}


def _with_classes(params: Any, old: tuple[str, ...], new: tuple[str, ...]) -> Any:
    """A parent's parameters for the data's classes. A class that it lacks starts from the mean of its classes."""
    if old == new or not (old and new):
        return params
    if not any(name.rpartition("/")[2] == "class_bias" for name in trees.flatten(params)):
        raise UserError("the data's classes differ from the model's, and its network has no class_bias to rearrange")
    rows = match_classes(new, old)
    if unknown := [name for name, row in zip(new, rows, strict=True) if row is None]:
        console.say(f"These classes are new to the model, and start from the mean of its own: {some_of(unknown)}.")

    def rearrange(table: np.ndarray) -> np.ndarray:
        table = np.concatenate([table, table.mean(axis=0, keepdims=True)])
        return table[[len(old) if row is None else row for row in rows]]

    return jax.tree.map_with_path(lambda path, x: rearrange(x) if path[-1].key == "class_bias" else x, params)

"""Everything about a run that follows from its settings, worked out before any compile."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from pixelcnn import console
from pixelcnn.config import ARCHITECTURE, Settings
from pixelcnn.data.dataset import Dataset
from pixelcnn.errors import UserError
from pixelcnn.inference import devices
from pixelcnn.model import PixelCNN, cost, precision
from pixelcnn.storage import trees
from pixelcnn.storage.models import open_model
from pixelcnn.storage.run_directory import RunDirectory
from pixelcnn.storage.saved_model import SavedModel, build_network, parameter_shapes
from pixelcnn.training import initialization, provenance
from pixelcnn.training.layout import Layout, count_parameters, images_per_device


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    data: Dataset
    network: PixelCNN
    shapes: Any  # of the parameters
    layout: Layout
    total_steps: int
    parent: dict[str, Any] | None  # the step and checksum of the weights that are being fine-tuned

    @classmethod
    def prepare(cls, settings: Settings, run: RunDirectory) -> "Job":
        images_per_device(settings.batch_size, jax.device_count())  # before any download
        parent, data = _parent_and_data(settings, run)
        total_steps = settings.total_steps(len(data.train))
        network = build_network(settings, len(data.classes))
        shapes = parameter_shapes(network, data.train.shape[2])
        hardware = jax.device_count(), devices.total_memory()
        layout = Layout.choose(settings, network, data.train.shape, count_parameters(shapes), *hardware)
        return cls(settings, data.in_memory(), network, shapes, layout, total_steps, parent)

    @property
    def flops_per_image(self) -> int:
        return cost.training_flops(self.network, self.data.train.shape)

    def first_params(self) -> Any:
        if self.parent and (path := self.settings.init_from):
            return open_model(path, step=self.parent["step"]).params(path)
        seed, count = self.settings.seed, self.settings.init_batch_size
        return initialization.initial_params(self.network, self.shapes, self.data.train, seed, count)

    def what_hosts_share(self) -> dict[str, Any]:
        """What each host finds for itself, and all must find alike."""
        return {
            "the data": self.data.facts["hash"],
            "the weights of init_from": self.parent,
            "their number of devices": jax.local_device_count(),
            "microbatch_size": self.layout.microbatch_size,
        }

    def record(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return provenance.environment(self.settings.precision) | {
            "data": self.data.facts,
            "parent": self.parent,
            "steps": self.total_steps,
            "parameters": count_parameters(self.shapes),
            "flops_per_image": self.flops_per_image,
            "microbatch_size": self.layout.microbatch_size,
        }

    def introduce(self, directory: object) -> None:
        settings, data, device = self.settings, self.data, jax.local_devices()[0]
        rows: Mapping[str, object] = {
            "Run": directory,
            "Model": f"{count_parameters(self.shapes):,} parameters ({settings.variant})",
            "Data": f"{settings.dataset}: {len(data.train):,} training and {len(data.test):,} test images of "
            + "x".join(map(str, data.train.shape)),
            "Devices": f"{jax.device_count()} x {device.device_kind} on {jax.process_count()} host(s)",
            "Precision": precision.describe(settings.precision, device),
            "Steps": f"{self.total_steps:,} of {settings.batch_size} images; "
            f"a device takes {self.layout.microbatches} x {self.layout.microbatch_size}",
        }
        for title, text in rows.items():
            console.say(f"{title:<10} {text}")
        accelerated = device.platform == "tpu" or precision.has_tensor_cores(device)
        if accelerated and precision.resolve(settings.precision, device) in ("fp32", "bf16x3"):
            console.say("--precision=mixed would be much faster on these devices.")


def _parent_and_data(settings: Settings, run: RunDirectory) -> tuple[dict[str, Any] | None, Dataset]:
    """The data takes the channels of the model that is being fine-tuned."""
    if not settings.init_from:
        return None, Dataset.open(settings)
    if run.continues_from(settings.init_from):
        record = run.record()
        return record["parent"], Dataset.open(settings, record["data"]["image_shape"][2])
    parent = open_model(settings.init_from)
    data = Dataset.open(settings, parent.image_shape[2])
    _require_fit(parent, settings, data)
    return {"step": parent.step, "checksum": trees.checksum(*parent.weights.values())}, data


def _require_fit(parent: SavedModel, settings: Settings, data: Dataset) -> None:
    for name in ARCHITECTURE:
        if getattr(settings, name) != getattr(parent.settings, name):
            raise UserError(
                f"{name}={getattr(settings, name)}, but {settings.init_from} has {getattr(parent.settings, name)}"
            )
    if settings.class_conditional and len(data.classes) != len(parent.classes):
        raise UserError(
            f"{settings.init_from} has {len(parent.classes)} classes, and {settings.dataset} has {len(data.classes)}"
        )

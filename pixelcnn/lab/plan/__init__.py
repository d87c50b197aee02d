"""What a run would need, worked out without running it."""

import dataclasses
import functools
from typing import Any

from pixelcnn import console, runtime
from pixelcnn.config import Settings
from pixelcnn.data.batches import total_steps
from pixelcnn.data.dataset import Dataset
from pixelcnn.errors import UserError
from pixelcnn.lab.plan import speed, targets
from pixelcnn.model import build_network, cost, precision
from pixelcnn.model.network import parameter_count, products
from pixelcnn.parallel import devices as local
from pixelcnn.training import step
from pixelcnn.training.layout import Layout, compiled_bytes
from pixelcnn.training.optimizer import Update


def plan(settings: Settings, topology: str | None = None) -> dict[str, Any]:
    """For the local devices, or for an accelerator that need not be present."""
    target = targets.find(topology) if topology else None
    devices, memory = target[:2] if target else (runtime.devices(settings.platform), local.total_memory())
    examples, shape, classes, vector_size = _data(settings)
    shape = settings.training_shape(shape)
    platform = "gpu" if devices[0].platform == "cuda" else devices[0].platform
    network = build_network(settings, classes, precision.Policy(settings.precision, platform), vector_size)
    steps, flops = total_steps(settings, examples), products(network, shape).training_flops
    result: dict[str, Any] = {
        "parameters": parameter_count(network, shape[2]),
        "steps": steps,
        "flops_per_image": flops,
        "total_flops": float(flops * settings.batch_size * steps),
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "precision": precision.describe(settings.precision, devices[0], network.traits.narrow_on_cpu),
    }

    def pace(seconds: float) -> dict[str, float | None]:
        rates = (settings.batch_size / seconds, steps * seconds / 3600) if seconds else (None, None)
        return dict(zip(("estimated_images_per_second", "estimated_hours"), rates, strict=True))

    if not target:
        layout = Layout.choose(settings, network, shape, len(devices), memory)
        share = 1 if platform == "cpu" else len(devices)  # virtual devices share one processor
        return (
            result | dataclasses.asdict(layout) | pace(speed.here(flops * settings.batch_size / share, network.policy))
        )

    @functools.cache
    def compile_step(images: tuple[int, ...]) -> Any:
        console.say(f"Compiling the training step for {topology}, {images[1]} images at once, which takes minutes...")
        return step.lower(Update.of(settings, network), images, devices).compile()

    layout = Layout.by_compiler(settings, network, shape, len(devices), memory, compile_step)
    compiled, chip = compile_step(layout.images_shape(shape)), target.chip
    if (needed := compiled_bytes(compiled)) > memory:
        console.warn(
            f"the step needs {needed / 2**30:.0f} GiB, and jax has {memory / 2**30:.0f}: lower --microbatch_size"
        )
    text = compiled.as_text()
    seconds, figures = speed.on_gpu(text, chip) if isinstance(chip, targets.Gpu) else speed.on_tpu(text, chip)
    return result | dataclasses.asdict(layout) | figures | {"bytes_per_device": needed} | pace(seconds)


def _data(settings: Settings) -> tuple[int, cost.Shape, int, int]:
    """Training images, their shape, classes, and any vectors' length. CIFAR-10's need no download."""
    if settings.datasets() == {"dataset": "cifar10"} and not settings.n_codes:
        if settings.image_size not in (None, 32):
            raise UserError("image_size resizes image files only, and cifar10 holds arrays")
        return 50_000 - settings.validation_examples, (32, 32, 3), 10, 0
    data = Dataset.open(settings)
    return len(data.train), data.image_shape, len(data.classes), data.train.vector_size

"""One device against several."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from pixelcnn.config import Settings
from pixelcnn.lab.audit.subject import Check, Tolerance, relative_error
from pixelcnn.model import build_network
from pixelcnn.model.precision import Policy
from pixelcnn.parallel import devices
from pixelcnn.training import step
from pixelcnn.training.optimizer import Update
from pixelcnn.training.state import TrainState

_MOST = 8
_GROWTH = 1.1


def check_with_spare_devices(settings: Settings) -> Check:
    """For a new process. A machine with one device checks the program on 8 virtual CPU devices."""
    jax.config.update("jax_num_cpu_devices", _MOST)
    found = jax.local_devices() if jax.local_device_count() > 1 else jax.local_devices(backend="cpu")
    return check(settings, found[: max(n for n in (2, 4, _MOST) if n <= len(found))])


def check(settings: Settings, several: Sequence[Any]) -> Check:
    """On a cut-down network, since 8 copies of a large one may not fit, and its size is not in question."""
    small = {"n_resnet": 1, "n_feature": min(settings.n_feature, 8), "class_conditional": False}
    small["attention_layers"] = min(settings.attention_layers, 1)
    small = {name: x for name, x in small.items() if name not in build_network(settings, 0).traits.unused}
    settings = settings.replace(optimizer="adam", clip_norm=None, batch_size=_MOST, **small)
    network = build_network(settings, 0, Policy(settings.precision, several[0].platform))
    update = Update.of(settings, network)
    channels = 1 if settings.n_codes else 3
    start = TrainState.initial(update, network.draw_params(channels, 0))
    images = np.random.default_rng(0).integers(
        0, settings.levels, (_MOST, 8, 8, channels), network.output_distribution.dtype
    )
    whole = step.Batch(images, None, np.arange(_MOST, dtype=np.int32))
    compiles: list[float] = []

    def listen(event: str, duration_secs: float, **about: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiles.append(duration_secs)

    def measure(chosen: Sequence[Any]) -> tuple[Any, int, int, float]:
        train_step, state = step.build(update, chosen), devices.replicate(start, chosen)
        batch = jax.tree.map(lambda x: x.reshape(len(chosen), 1, -1, *x.shape[1:]), whole)
        controls, gradients = step.Controls.at(settings, 1, 1).for_devices(len(chosen)), []
        compiles.clear()
        for _ in range(3):
            state, _ = train_step(state, batch, controls)
            # After one step, Adam's first moment is the gradient, scaled.
            gradients.append(optax.tree.get(devices.to_host(state.optimizer), "mu"))
        size = train_step.lower(state, batch, controls).as_text().count("\n")
        return gradients[0], len(compiles), size, sum(compiles)

    jax.monitoring.register_event_duration_secs_listener(listen)
    gradients, counts, sizes, seconds = zip(measure(several[:1]), measure(several), strict=True)
    jax.monitoring.unregister_event_duration_listener(listen)
    error, tolerance = relative_error(*gradients), Tolerance.of(settings.precision, several[0]).gradient
    detail = (
        f"on 1 and {len(several)} {several[0].platform} devices: "
        f"gradients differ by {error:.1e} (at most {tolerance:.2g}); "
        f"{counts[0]} and {counts[1]} compiles in 3 steps (must be 1); programs of {sizes[0]:,} and {sizes[1]:,} lines "
        f"(at most {_GROWTH} times); compiled or loaded in {seconds[0]:.1f} and {seconds[1]:.1f} s"
    )
    passed = error <= tolerance and counts == (1, 1) and sizes[1] <= _GROWTH * sizes[0]
    return Check("one device against several", passed, detail)

"""The optimiser, and the numbers that change with the step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import optax

from pixelcnn import registry
from pixelcnn.config import Settings
from pixelcnn.model.network import Axes, Network
from pixelcnn.model.precision import in_float32


@dataclasses.dataclass(frozen=True)
class Update:
    """All that is compiled into the step, so runs that agree on it share the program."""

    network: Network
    optimizer: Callable[["Update"], optax.GradientTransformation]
    beta1: float
    beta2: float
    epsilon: float
    epsilon_root: float
    weight_decay: float
    clip_norm: float | None
    max_skipped_steps: int

    @classmethod
    def of(cls, settings: Settings, network: Network) -> "Update":
        numbers = (getattr(settings, field.name) for field in dataclasses.fields(cls)[2:])
        return cls(network, registry.get("optimizer", settings.optimizer), *numbers)

    def is_matrix(self, params: Any, without: tuple[str, ...] = ()) -> Any:
        """For each parameter, whether it is a layer's matrix or kernel, outside the modules named in `without`."""
        return jax.tree.map_with_path(lambda path, x: path[0].key not in without and bool(self.axes(path, x)), params)

    def axes(self, path: Any, parameter: Any) -> Axes | None:
        return self.network.matrix_axes(tuple(part.key for part in path), parameter.ndim)

    def transformation(self) -> optax.GradientTransformation:
        """At a learning rate of 1. The step multiplies its result by `learning_rate`."""
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        # The updates already point downhill, so the decay is negative.
        decay = [optax.add_decayed_weights(-self.weight_decay, self.is_matrix)] if self.weight_decay else []
        chain = optax.chain(clip, self.optimizer(self), *decay)
        return optax.GradientTransformation(*map(in_float32("optimizer"), chain))


def adam(update: Update, nesterov: bool = False) -> optax.GradientTransformation:
    return optax.adam(1.0, update.beta1, update.beta2, update.epsilon, update.epsilon_root, nesterov=nesterov)


def nadam(update: Update) -> optax.GradientTransformation:
    return adam(update, nesterov=True)


def lion(update: Update) -> optax.GradientTransformation:
    return optax.lion(1.0, update.beta1, update.beta2, weight_decay=0.0)


def muon(update: Update, for_adam: tuple[str, ...] = ("stem", "head")) -> optax.GradientTransformation:
    """Muon takes each kernel as a matrix of taps and inputs by outputs, with steps the size of Adam's.

    Adam takes the gains and biases, and the modules named in `for_adam`.
    """

    def axes(path: Any, parameter: Any) -> Any:
        return optax.contrib.MuonDimensionNumbers(*update.axes(path, parameter) or ())

    orthogonal = optax.contrib.muon(
        1.0,
        beta=update.beta1,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
    )
    return optax.partition({True: orthogonal, False: adam(update)}, lambda params: update.is_matrix(params, for_adam))


def muon_all(update: Update) -> optax.GradientTransformation:
    return muon(update, for_adam=())


def learning_rate(settings: Settings, step: int, total_steps: int) -> float:
    """Steps count from 1.

    This runs on the host, in float64: in float32, 0.999995 ** 280,800 is off by nearly 1%. It also lets
    runs of any length and rate share one compiled step.
    """
    warmup = settings.warmup_steps
    if settings.schedule == "exponential":
        decay = settings.lr_decay ** (step - 1)
    elif settings.schedule == "constant":
        decay = 1.0
    else:
        done = max(step - 1 - warmup, 0) / max(total_steps - warmup, 1)
        decay = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.learning_rate * decay * min(step / max(warmup, 1), 1) * cooling(settings, step, total_steps)


def cooling(settings: Settings, step: int, total_steps: int) -> float:
    """The cool-down's factor: 1 at its first step, and on a line that reaches 0 just after the last."""
    return min((total_steps + 1 - step) / settings.cooldown_steps, 1) if settings.cooldown_steps else 1


def ema_rate(settings: Settings, step: int) -> float:
    """One minus the EMA's decay. It starts high, so that the average soon forgets the initial weights."""
    return 1 - min(settings.polyak_decay, (1 + step) / (10 + step))

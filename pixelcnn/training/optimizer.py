"""The optimiser, and the numbers that change with the step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import optax

from pixelcnn.config import Settings


def build(settings: Settings) -> optax.GradientTransformation:
    """The update at a learning rate of 1. The step multiplies it by `learning_rate`."""
    betas = {"b1": settings.beta1, "b2": settings.beta2}
    adam = optax.adam(
        1.0,
        eps=settings.epsilon,
        eps_root=settings.epsilon_root,
        nesterov=settings.optimizer == "nadam",
        **betas,
    )
    if settings.optimizer == "lion":
        core = optax.lion(1.0, weight_decay=0.0, **betas)
    elif settings.optimizer == "muon":
        core = optax.partition({True: _muon(settings.beta1), False: adam}, _block_kernels)
    else:
        core = adam
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    return optax.GradientTransformation(*map(_in_float32, optax.chain(clip, core)))


def _in_float32(function: Callable[..., Any]) -> Any:
    """Left alone, optax's scalars follow JAX_ENABLE_X64, and Muon's products the device's default precision."""

    def wrapped(*arguments: Any) -> Any:
        with jax.enable_x64(False), jax.default_matmul_precision("highest"), jax.named_scope("optimizer"):
            return function(*arguments)

    return wrapped


def _muon(momentum: float) -> optax.GradientTransformation:
    """Each kernel as a matrix of taps and inputs by outputs, with steps the size of Adam's."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(-4, -3, -2), output_axis=-1)
    return optax.contrib.muon(
        1.0,
        beta=momentum,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(lambda _: axes, params),
    )


def _block_kernels(params: Any) -> Any:
    """Muon is for hidden matrices: not for gains and biases, nor for the stem and head."""
    return jax.tree.map_with_path(lambda path, x: x.ndim >= 4 and path[0].key not in ("stem", "head"), params)


def learning_rate(settings: Settings, step: int, total_steps: int) -> float:
    """Steps count from 1.

    This runs on the host, in float64: in float32, 0.999995 ** 280,800 is off by nearly 1%. It also lets
    runs of any length and rate share one compiled step.
    """
    warmup = settings.warmup_steps
    if settings.schedule == "exponential":
        decay = settings.lr_decay ** (step - 1)
    else:
        done = max(step - 1 - warmup, 0) / max(total_steps - warmup, 1)
        decay = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.learning_rate * decay * min(step / max(warmup, 1), 1)


def ema_rate(settings: Settings, step: int) -> float:
    """One minus the EMA's decay. It starts high, so that the average soon forgets the initial weights."""
    return 1 - min(settings.polyak_decay, (1 + step) / (10 + step))

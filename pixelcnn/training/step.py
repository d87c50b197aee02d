"""One step of training, as each device runs it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu import metrics
from jax import Array, lax
from jaxtyping import Float, Int, Key, UInt8

from pixelcnn.config import Settings
from pixelcnn.inference.devices import AXIS
from pixelcnn.model import PixelCNN, bits_per_dim, stages
from pixelcnn.model.cost import Shape
from pixelcnn.model.layers import normalize
from pixelcnn.storage.saved_model import parameter_shapes
from pixelcnn.training import optimizer
from pixelcnn.training.state import TrainState


class Batch(NamedTuple):
    """One device's share of the global batch."""

    images: UInt8[Any, "microbatches images rows columns channels"]
    labels: Int[Any, "microbatches images"] | None
    places: Int[Any, "microbatches images"]  # in the global batch


class Controls(NamedTuple):
    """What the host tells a step. As arguments and not constants, they cost no recompile."""

    seed: Any
    step: Any
    learning_rate: Any
    ema_rate: Any
    closes_window: Any  # a training line follows, so the running means start again
    votes: Any  # this host's wishes (to stop, to save), which every host then learns with no extra wait

    @classmethod
    def at(
        cls,
        settings: Settings,
        step: int,
        total_steps: int,
        logs: bool = True,
        votes: Sequence[bool] = (False, False),
    ) -> "Controls":
        return cls(
            np.int32(settings.seed),
            np.int32(step),
            np.float32(optimizer.learning_rate(settings, step, total_steps)),
            np.float32(optimizer.ema_rate(settings, step)),
            np.bool_(logs),
            np.array(votes, np.int32),
        )

    def for_devices(self, count: int) -> "Controls":
        return jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), self)


class Report(NamedTuple):
    """What a step tells the host."""

    means: dict[str, Any]
    skipped: Any
    skipped_in_a_row: Any
    votes: Any


def dropout_keys(seed: Any, step: Any, places: Int[Any, " images"]) -> Key[Array, " images"]:
    """An image's dropout depends on its place in the global batch, not on the device that has it."""
    key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, places)


def loss_and_gradient(
    network: PixelCNN, params: Any, batch: Batch, seed: Any, step: Any
) -> tuple[Float[Array, ""], Any]:
    """Mean bits/dim over a device's micro-batches, and its gradient."""

    def loss(kernels: Any, micro: Batch) -> Array:
        keys = dropout_keys(seed, step, micro.places)
        outputs: Any = network.apply({"params": kernels}, micro.images, micro.labels, train=True, dropout_keys=keys)
        return bits_per_dim(outputs, micro.images, network.variant).sum() / batch.places.size

    def add(total: Any, micro: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(kernels, micro)), None

    kernels, to_params = jax.vjp(normalize, params)  # once a step, not once a micro-batch
    if len(batch.images) == 1:
        value, gradient = jax.value_and_grad(loss)(kernels, jax.tree.map(lambda x: x[0], batch))
    else:
        (value, gradient), _ = lax.scan(add, (jnp.float32(0), optax.tree.zeros_like(kernels)), batch)
    return value, to_params(gradient)[0]


def build(network: PixelCNN, settings: Settings, devices: Sequence[Any] | None = None) -> Any:
    """`step(state, batch, controls) -> (state, report)`, each with a leading axis of local devices."""
    transform = optimizer.build(settings)

    def train_step(state: TrainState, batch: Batch, controls: Controls) -> tuple[TrainState, Report]:
        local = loss_and_gradient(network, state.params, batch, controls.seed, controls.step)
        loss, gradient = lax.pmean(local, AXIS)
        norm = optax.tree.norm(gradient)

        direction, moments = transform.update(gradient, state.optimizer, state.params)
        params = optax.tree.add_scale(state.params, controls.learning_rate, direction)
        # optax.incremental_update would scale the average by a rounded decay, which biases it.
        ema = optax.tree.add_scale(state.ema, controls.ema_rate, optax.tree.sub(params, state.ema))
        values = {"train_bpd": loss, "grad_norm": norm}
        window = {k: state.window[k].merge(metrics.Average(total=x, count=jnp.int32(1))) for k, x in values.items()}
        updated = TrainState(params, ema, moments, window, state.skipped, jnp.int32(0))

        # The host reads the count late. Once it is at the limit, the weights stay as they were.
        finite = jnp.isfinite(loss) & jnp.isfinite(norm) & (state.skipped_in_a_row < settings.max_skipped_steps)
        skipped = state.replace(skipped=state.skipped + 1, skipped_in_a_row=state.skipped_in_a_row + 1)
        state = optax.tree.where(finite, updated, skipped)

        means = {name: average.compute() for name, average in state.window.items()}
        report = Report(means, state.skipped, state.skipped_in_a_row, lax.pmax(controls.votes, AXIS))
        window = optax.tree.where(controls.closes_window, optax.tree.zeros_like(state.window), state.window)
        return state.replace(window=window), report

    return jax.pmap(train_step, AXIS, devices=devices, donate_argnums=0)


def lower(
    network: PixelCNN, settings: Settings, image_shape: Shape, microbatch_size: int, devices: Sequence[Any]
) -> jax.stages.Lowered:
    """The step's program for these devices, from shapes alone. They need not be attached."""
    state = stages.arrange(network, TrainState.template(settings, parameter_shapes(network, image_shape[2])))
    grid = settings.batch_size // len(devices) // microbatch_size, microbatch_size
    numbers = jax.ShapeDtypeStruct(grid, np.int32)
    batch = Batch(
        jax.ShapeDtypeStruct((*grid, *image_shape), np.uint8), numbers if network.n_classes else None, numbers
    )
    arguments = state, batch, Controls.at(settings, 1, 1)
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(devices), *x.shape), x.dtype), arguments)
    return build(network, settings, devices).lower(*arguments)

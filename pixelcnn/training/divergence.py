"""Finds where a step stopped being finite."""

from typing import Any, NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pixelcnn import console
from pixelcnn.errors import Diverged
from pixelcnn.model.network import Network, Params
from pixelcnn.parallel import hosts
from pixelcnn.storage import trees
from pixelcnn.training.job import Job
from pixelcnn.training.recorder import Recorder
from pixelcnn.training.state import TrainState
from pixelcnn.training.step import Batch, dropout_keys

REMEDY = "try a new run with a lower learning_rate, or with clip_norm"


def give_up(job: Job, recorder: Recorder, step: int, state: TrainState) -> NoReturn:
    """All hosts call this once `max_skipped_steps` steps in a row were not finite."""
    console.say("Compiling a search for the first layer that went wrong...")
    fault = None
    with console.optional("the search"):
        fault = first_fault(job.network, state.weights("raw"), job.batch(step), job.settings.seed, step)
    where = next(filter(None, hosts.gather(fault)), "the sum of the gradients, or the update")
    recorder.divergence(step, where)
    count = job.settings.max_skipped_steps
    raise Diverged(f"diverged at step {step:,} after {count} non-finite steps in a row, first in {where}; {REMEDY}")


def first_fault(network: Network, params: Params, batch: Batch, seed: int, step: int) -> str | None:
    """The first thing to go wrong in the order of computation, for a batch with a device axis."""
    layers = {name.rpartition("/")[0] for name in trees.flatten(params)} - {""}
    order: list[str] = []  # jit would sort the names

    def loss(params: Params, micro: Batch) -> tuple[Array, dict[str, Array]]:
        finite = {}

        def watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            result, is_call = call(*args, **kwargs), context.method_name == "__call__"
            if is_call and (layer := "/".join(context.module.path)) in layers and isinstance(result, Array):
                finite[layer] = jnp.isfinite(result).all()
            return result

        keys = dropout_keys(seed, step, micro.positions)
        with nn.intercept_methods(watch):
            bits = network.pixel_bits(params, micro.images, micro.labels, train=True, dropout_keys=keys)
        order[:] = finite
        return bits.mean(), finite

    both_ways = jax.jit(jax.value_and_grad(loss, has_aux=True))
    for index in np.ndindex(batch.positions.shape[:2]):
        micro = jax.tree.map(lambda x, index=index: x[index], batch)
        (value, finite), gradient = jax.device_get(both_ways(params, micro))
        if layer := next((layer for layer in order if not finite[layer]), None):
            return f"the output of layer {layer}"
        if not np.isfinite(value):
            return f"the likelihood, after layer {order[-1]}"
        # Squared, as the gradient's norm and the optimiser will have it.
        broken = {
            name.rpartition("/")[0] for name, x in trees.flatten(gradient).items() if not np.isfinite(np.vdot(x, x))
        }
        if layer := next((layer for layer in reversed(order) if layer in broken), None):
            return f"the gradient of layer {layer}"
    return None

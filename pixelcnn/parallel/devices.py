"""Moving arrays to and from the local devices, and deciding how many fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pixelcnn import console, runtime
from pixelcnn.data.split import Split

AXIS = "batch"

_CPU_WORKING_SET = 2 * 2**30  # larger batches are no faster on a CPU


def replicate(tree: Any, devices: Sequence[Any] | None = None) -> Any:
    """A copy on each device, laid out as `pmap` lays out its results, so that it compiles once.

    `flax.jax_utils.replicate` would first make a host copy for each device.
    """
    devices = devices or jax.local_devices()
    copies = jax.tree.map(lambda x: np.broadcast_to(x, (len(devices), *np.shape(x))), tree)
    return jax.device_put(copies, NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS)))


def share(tree: Any) -> Any:
    """The arrays on every local device, with no axis for the devices, as `spread` takes them."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec()))


def spread(function: Callable[[Any, Any], Any], what: str) -> Callable[[Any, Any], Any]:
    """Compiles `function(shared, batch)` for this host's devices, each of which takes its part of the batch."""

    def announced(shared: Any, batch: Any) -> Any:
        console.say(f"Compiling {what}...")  # runs only while tracing
        return function(shared, batch)

    mesh, specs = _local_mesh(), (PartitionSpec(), PartitionSpec(AXIS))
    mapped = jax.shard_map(announced, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    program, parts = jax.jit(mapped, compiler_options=runtime.compiler_options()), NamedSharding(mesh, specs[1])
    return lambda shared, batch: program(shared, jax.device_put(batch, parts))


def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (AXIS,))


def to_host(tree: Any) -> Any:
    """One replica, as a copy. Indexing would run on every device, and a view would prevent donation."""
    shards = jax.tree.map(lambda x: x.addressable_shards[0].data, tree)
    for shard in jax.tree.leaves(shards):
        shard.copy_to_host_async()
    return jax.tree.map(lambda shard: np.array(shard)[0, ...], shards)


def batches(split: Split, size: int | None, per_device: int, labelled: bool) -> Iterator[tuple[np.ndarray, Any]]:
    """The numbers of each batch's images, and its (images, labels, numbers), filled with zeros to one length.

    A batch has `size` images, or all that the devices take.
    """
    length = jax.local_device_count() * per_device
    for start in range(0, len(split), size or length):
        batch = split[start : start + (size or length)]
        numbers = np.arange(start, start + len(batch), dtype=np.int32)
        arrays = batch.images(), batch.labels if labelled else None, numbers
        yield numbers, jax.tree.map(lambda x: np.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1)), arrays)


def total_memory() -> int:
    """One local device's share of its memory. Never what is free, which would make runs differ."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return psutil.virtual_memory().total // jax.local_device_count()
    return (device.memory_stats() or {}).get("bytes_limit", 12 * 2**30)  # some allocators keep no figures


def images_that_fit(bytes_each: int, fixed_bytes: int, memory: int, platform: str) -> int:
    room = 0.8 * memory - fixed_bytes
    return max(1, int((min(room, _CPU_WORKING_SET) if platform == "cpu" else room) // bytes_each))


def per_device_batch(count: int, batch_size: int | None, bytes_each: int, most: int) -> int:
    """Images on each device at once, for `count` in all. Few sizes are possible, so few are compiled."""
    devices = jax.local_device_count()
    if batch_size:
        return math.ceil(min(batch_size, count) / devices)
    # Half the memory is left for the weights, and for the training state when a run is under way.
    fit = images_that_fit(bytes_each, 0, total_memory() // 2, jax.default_backend())
    return min(most, 2 ** int(math.log2(fit)), 2 ** math.ceil(math.log2(math.ceil(count / devices))))

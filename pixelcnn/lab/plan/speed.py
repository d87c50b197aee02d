"""Estimates a step's time. docs/clusters.md has the formulas; no accelerator has checked them."""

import collections
import re
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pixelcnn.lab.plan import hlo
from pixelcnn.lab.plan.targets import Gpu, Tpu
from pixelcnn.model.precision import Policy

_SHARE_OF_PEAK = 0.6
_SHARE_OF_BANDWIDTH = 0.85
_SHORTEST_KERNEL_SECONDS = 2e-6


def here(flops: float, policy: Policy) -> float:
    """Seconds for that much of a step on one local device, from the time of a matrix product."""
    side = 1024 if policy.platform == "cpu" else 8192
    arithmetic = policy.arithmetic("body", in_block=True).for_convolutions  # the slower kind of product, on a CPU
    square = jax.jit(lambda x: arithmetic.multiply(jnp.matmul, arithmetic.operand(x), arithmetic.operand(x)))
    x = jax.device_put(np.ones((side, side), np.float32))
    seconds = min(timeit.repeat(lambda: square(x).block_until_ready(), number=1, repeat=4))
    return flops / (2 * side**3) * seconds / _SHARE_OF_PEAK


def on_gpu(text: str, gpu: Gpu) -> tuple[float, dict[str, Any]]:
    """A step's seconds, and the figures behind them."""

    def seconds(kernel: hlo.Kernel) -> float:
        multiplying = sum(x.flops / gpu.flops_per_second[x.operands] for x in kernel.products) / _SHARE_OF_PEAK
        moving = kernel.bytes / gpu.bytes_per_second / _SHARE_OF_BANDWIDTH
        return max(multiplying, moving, _SHORTEST_KERNEL_SECONDS)

    kernels = list(hlo.Program(text).kernels())
    return sum(kernel.runs * seconds(kernel) for kernel in kernels), {
        "kernels": sum(kernel.runs for kernel in kernels),
        "bytes_moved": sum(kernel.runs * kernel.bytes for kernel in kernels),
        "convolutions": dict(collections.Counter(x.operands for kernel in kernels for x in kernel.products)),
    }


def on_tpu(text: str, tpu: Tpu) -> tuple[float, dict[str, Any]]:
    """The same, from the compiler's own count of cycles."""

    def cycles(text: str) -> int:
        return sum(map(int, re.findall(r'"estimated_cycles":"?(\d+)', text)))

    once = cycles(text)
    repeats = sum((kernel.runs - 1) * cycles(kernel.instruction.attributes) for kernel in hlo.Program(text).kernels())
    figures = {"estimated_cycles": once, "convolutions": hlo.convolution_modes(text)}
    return (once + repeats) / (tpu.gigahertz * 1e9), figures

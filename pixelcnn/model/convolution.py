"""The one convolution that every layer multiplies through, forward and backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model import winograd
from pixelcnn.model.precision import Arithmetic, Operand
from pixelcnn.model.winograd import Padding

NO_PADDING: Padding = ((0, 0), (0, 0))


@functools.partial(jax.jit, static_argnums=(2, 3))  # traced once for all layers of a shape
def convolve(
    x: Float[Array, "batch rows columns inputs"],
    kernel: Float[Array, "height width inputs outputs"],
    padding: Padding,
    arithmetic: Arithmetic,
) -> Float[Array, "batch new_rows new_columns outputs"]:
    """A stride-1 cross-correlation whose gradients use the same arithmetic.

    Differentiating through the rounding would round the results of the backward convolutions and
    not their operands, which is not what hardware does. Hence the custom rule.
    """
    return _convolve(x, kernel, padding, arithmetic)


def convolve_operands(
    x: Operand, kernel: Operand, padding: Padding, arithmetic: Arithmetic, whole: bool = True
) -> Array:
    """The forward convolution of operands that are already rounded."""
    product = functools.partial(_correlate, padding=padding, on_cpu=arithmetic.platform == "cpu")
    return arithmetic.multiply(product, x, kernel, whole)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(x: Array, kernel: Array, padding: Padding, arithmetic: Arithmetic) -> Array:
    return _forward(x, kernel, padding, arithmetic)[0]


def _forward(
    x: Array, kernel: Array, padding: Padding, arithmetic: Arithmetic
) -> tuple[Array, tuple[Operand, Operand]]:
    operands = arithmetic.operand(x), arithmetic.operand(kernel)
    return convolve_operands(*operands, padding, arithmetic), operands


def _backward(
    padding: Padding, arithmetic: Arithmetic, operands: tuple[Operand, Operand], cotangent: Array
) -> tuple[Array, Array]:
    x, kernel = operands
    dy = arithmetic.operand(cotangent)
    how: dict[str, Any] = {"padding": padding, "on_cpu": arithmetic.platform == "cpu"}
    return (
        arithmetic.multiply(functools.partial(_input_gradient, **how), dy, kernel),
        arithmetic.multiply(functools.partial(_kernel_gradient, size=kernel[0].shape[:2], **how), x, dy),
    )


_convolve.defvjp(_forward, _backward)


def _correlate(x: Array, kernel: Array, padding: Padding, on_cpu: bool, **mode: Any) -> Array:
    if kernel.shape[:2] == (1, 1):
        return jnp.einsum("bhwi,io->bhwo", x, kernel[0, 0], **mode)
    if on_cpu and winograd.pays(kernel.shape, padding):
        return winograd.correlate(x, kernel, padding, **mode)
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layout, **mode)


def _input_gradient(dy: Array, kernel: Array, padding: Padding, on_cpu: bool, **mode: Any) -> Array:
    mirrored = lax.rev(kernel, (0, 1)).swapaxes(2, 3)
    return _correlate(dy, mirrored, _complement(padding, kernel.shape[:2]), on_cpu, **mode)


def _kernel_gradient(x: Array, dy: Array, size: tuple[int, ...], padding: Padding, on_cpu: bool, **mode: Any) -> Array:
    if not on_cpu and size != (1, 1):
        layout = ("CHWN", "IHWO", "HWNC")
        return lax.conv_general_dilated(x, dy, (1, 1), padding, dimension_numbers=layout, **mode)
    shape = (*size, x.shape[-1], dy.shape[-1])
    if winograd.pays(shape, padding):
        return winograd.kernel_gradient(x, dy, size[1], padding, **mode)
    # XLA's own kernel gradient runs at under half the CPU's matrix-product rate.
    _, rows, columns, _ = x.shape
    padded = jnp.pad(dy, ((0, 0), *_complement(padding, size), (0, 0)))
    taps = [(a, c) for a in reversed(range(size[0])) for c in reversed(range(size[1]))]
    shifted = jnp.concatenate([padded[:, a : a + rows, c : c + columns] for a, c in taps], axis=-1)
    flat = jnp.einsum("bhwi,bhwo->io", x, shifted, **mode)
    return jnp.moveaxis(flat.reshape(shape[2], *size, shape[3]), 0, 2)


def _complement(padding: Padding, size: tuple[int, ...]) -> Padding:
    """The padding of the transposed convolution."""
    (top, bottom), (left, right) = padding
    return (size[0] - 1 - top, size[0] - 1 - bottom), (size[1] - 1 - left, size[1] - 1 - right)

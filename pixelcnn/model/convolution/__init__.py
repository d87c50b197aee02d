"""The one convolution that every layer of the U-Net multiplies through, forward and backward.

This file says what is rounded. `plain` has the products as XLA's own operations. The other modules are faster ways to
the same numbers on a CPU or a GPU.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from pixelcnn.model.convolution import plain, unfolded, winograd
from pixelcnn.model.convolution.plain import Padding, transposed_padding
from pixelcnn.model.precision import Arithmetic, Operand

NO_PADDING: Padding = ((0, 0), (0, 0))


@functools.partial(jax.jit, static_argnums=(2, 3))  # traced once for all layers of a shape
def convolve(
    x: Float[Array, "batch rows columns inputs"],
    kernel: Float[Array, "height width inputs outputs"],
    padding: Padding,
    arithmetic: Arithmetic,
) -> Float[Array, "batch new_rows new_columns outputs"]:
    """A stride-1 cross-correlation: what `Arithmetic.bilinear` would compute, in each device's fastest way."""
    return _convolve(x, kernel, padding, arithmetic.for_convolutions)


def convolve_operands(
    x: Operand, kernel: Operand, padding: Padding, arithmetic: Arithmetic, whole: bool = True
) -> Array:
    """The forward convolution of operands that are already rounded."""
    product = functools.partial(_products(arithmetic).correlate, padding=padding)
    return arithmetic.multiply(product, x, kernel, whole)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(x: Array, kernel: Array, padding: Padding, arithmetic: Arithmetic) -> Array:
    return _forward(x, kernel, padding, arithmetic)[0]


def _forward(
    x: Array, kernel: Array, padding: Padding, arithmetic: Arithmetic
) -> tuple[Array, tuple[Operand, Operand]]:
    (copied, rest), rounded = _split(padding, arithmetic), arithmetic.operand(x)
    if copied != NO_PADDING:  # the barrier keeps XLA from folding the padding back into the convolution
        rounded = lax.optimization_barrier(tuple(jnp.pad(part, ((0, 0), *copied, (0, 0))) for part in rounded))
    operands = rounded, arithmetic.operand(kernel)
    return convolve_operands(*operands, rest, arithmetic), operands


def _backward(
    padding: Padding, arithmetic: Arithmetic, operands: tuple[Operand, Operand], cotangent: Array
) -> tuple[Array, Array]:
    x, kernel = operands
    dy, size, products = arithmetic.gradient_operand(cotangent), kernel[0].shape[:2], _products(arithmetic)
    _, rest = _split(padding, arithmetic)
    mirrored = tuple(lax.rev(part, (0, 1)).swapaxes(2, 3) for part in kernel)
    return (
        convolve_operands(dy, mirrored, transposed_padding(padding, size), arithmetic),
        arithmetic.multiply(functools.partial(products.kernel_gradient, size=size, padding=rest), x, dy),
    )


_convolve.defvjp(_forward, _backward)


def _products(arithmetic: Arithmetic) -> Any:
    if (arithmetic.name, arithmetic.backend.convolutions) == ("bf16", "cudnn"):
        return unfolded  # XLA widens a convolution's operands to its float32 result, but not a matrix product's
    return winograd if arithmetic.backend.convolutions == "cpu" else plain


def _split(padding: Padding, arithmetic: Arithmetic) -> tuple[Padding, Padding]:
    """The padding that is copied into the input beforehand, and the rest.

    cuDNN pads only symmetrically. Left alone, XLA may make one copy for the forward pass and one for the gradient.
    """
    if arithmetic.backend.convolutions != "cudnn" or _products(arithmetic) is not plain:
        return NO_PADDING, padding
    (top, bottom), (left, right) = padding
    rows, columns = min(top, bottom), min(left, right)
    return ((top - rows, bottom - rows), (left - columns, right - columns)), ((rows, rows), (columns, columns))

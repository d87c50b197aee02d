"""What each value of `precision` means: how a product's operands, and in `mixed` its result, are rounded.

Operands are first rounded as the arithmetic says, and then multiplied in the cheapest mode of the
device that is exact for them. So a name means the same numbers everywhere, order of summation aside.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pixelcnn.config import canonical_precision

Operand = tuple[Array, ...]
"""An array as the multiplier sees it: one rounded part, or two for an imitated `bf16x3`."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """All that the model does differently on a kind of device. None of it changes what a `precision` means.

    The defaults are the plain way. docs/extending.md says what each departure gains.
    """

    # Products.
    narrows_results: bool = True  # a product in `mixed` gives bfloat16. A CPU's compiler would then widen its operands.
    casts_by_bits: bool = False  # the compiler's cast to bfloat16 would round a second time, which is slow on a CPU
    modes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # XLA's cheapest exact precision, if not HIGHEST
    has_bf16x3: bool = False  # or else it is imitated with three products
    convolutions: str = "plain"  # "cpu" and "cudnn" are the faster ways of `model.convolution`

    # What `mixed` holds for the backward pass.
    keeps_bfloat16_activations: bool = False
    narrows_gradients: bool = False

    # How the U-Net is written out for the compiler.
    fuses_slices: bool = False  # a concatenation or a split would cost a copy that slices do not
    loops_over_blocks: bool = False  # the time to compile or load a program grows with the square of its length

    # For estimates of memory.
    numbers_kept: int = 14  # for each feature of each block
    lanes: int = 1  # the last axis is padded to a multiple of this


BACKENDS = {
    "cpu": Backend(
        narrows_results=False, casts_by_bits=True, convolutions="cpu", loops_over_blocks=True, numbers_kept=20
    ),
    "gpu": Backend(
        modes=dict.fromkeys(("tf32", "bf16x3", "bf16", "mixed"), "DEFAULT"),
        convolutions="cudnn",
        narrows_gradients=True,
        fuses_slices=True,
    ),
    "tpu": Backend(
        modes={"bf16x3": "HIGH", "bf16": "DEFAULT", "mixed": "DEFAULT"},
        has_bf16x3=True,
        keeps_bfloat16_activations=True,
        lanes=128,
    ),
}


def _round(x: Array, mantissa_bits: int = 7) -> Array:
    # Unlike a pair of casts, this is never optimised away.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=mantissa_bits)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How one layer multiplies, on one platform. A `wide` one holds its rounded operands in float32 everywhere."""

    name: str
    platform: str
    wide: bool = False

    @property
    def backend(self) -> Backend:
        return BACKENDS.get(self.platform, Backend())

    @property
    def for_convolutions(self) -> "Arithmetic":
        """A CPU has bfloat16 matrix products, but Winograd's convolution adds its operands before it multiplies."""
        return dataclasses.replace(self, wide=self.wide or self.backend.convolutions == "cpu")

    def operand(self, x: Array) -> Operand:
        if self.name == "tf32":
            return (_round(x, mantissa_bits=10),)
        if self.name in ("bf16", "mixed"):
            return (self._bfloat16(x),)
        if self.name == "bf16x3" and not self.backend.has_bf16x3:
            high = _round(x)
            return self._bfloat16(high), self._bfloat16(x - high)
        return (x,)

    def gradient_operand(self, cotangent: Array) -> Operand:
        """`operand`, without the copy that rounding the result of `round_gradient` again would cost."""
        return (cotangent.astype(jnp.bfloat16),) if self._narrows_gradients else self.operand(cotangent)

    def multiply(self, product: Callable[..., Array], a: Operand, b: Operand, whole: bool = True) -> Array:
        """Applies a bilinear `product`, summing in float32 and returning float32.

        `mixed` rounds the result to bfloat16, unless it is not `whole` but a term of a longer sum.
        """
        narrow = whole and self.name == "mixed" and self.backend.narrows_results and not self.wide
        product = functools.partial(
            product,
            precision=self.lax_precision,
            preferred_element_type=jnp.bfloat16 if narrow else jnp.float32,
        )
        pairs = [(0, 0)] if len(a) == 1 else [(1, 0), (0, 1), (0, 0)]
        with jax.named_scope(f"arithmetic_{self.name}{'_wide' * self.wide}"):  # the audit looks for this
            total = functools.reduce(operator.add, (product(a[i], b[j]) for i, j in pairs))
        total = total.astype(jnp.float32)
        return self.result(total) if whole else total

    def bilinear(self, product: Callable[..., Array], a: Array, b: Array) -> Array:
        """Any `product(a, b, precision=, preferred_element_type=)`, with gradients in the same arithmetic.

        Differentiating through the rounding would round the results of the backward products and not their operands,
        which is not what hardware does. jax transposes a product only in its own type, so the operands are `wide`.
        """
        wide = dataclasses.replace(self, wide=True)

        def forward(a: Array, b: Array) -> tuple[Array, tuple[Operand, Operand]]:
            operands = wide.operand(a), wide.operand(b)
            return wide.multiply(product, *operands), operands

        def backward(operands: tuple[Operand, Operand], cotangent: Array) -> tuple[Array, Array]:
            (left, right), dy = operands, wide.operand(cotangent)

            def to_left(dy: Array, b: Array, **mode: Any) -> Array:
                return jax.linear_transpose(lambda a: product(a, b, **mode), left[0])(dy)[0]

            def to_right(a: Array, dy: Array, **mode: Any) -> Array:
                return jax.linear_transpose(lambda b: product(a, b, **mode), right[0])(dy)[0]

            return wide.multiply(to_left, dy, right), wide.multiply(to_right, left, dy)

        function = jax.custom_vjp(lambda a, b: forward(a, b)[0])
        function.defvjp(forward, backward)
        return function(a, b)

    def result(self, total: Array) -> Array:
        """A finished float32 sum, as the layer passes it on."""
        return _round(total) if self.name == "mixed" else total

    def save_for_backward(self, x: Array) -> Array:
        """An activation as the backward pass sees it."""
        if self.name == "mixed" and self.backend.keeps_bfloat16_activations:
            # Without the barrier XLA would cancel this cast against the next, and store float32.
            return lax.optimization_barrier(x.astype(jnp.bfloat16))
        return self.result(x)  # a GPU recomputes it from the bfloat16 products, which moves less than a copy would

    def round_gradient(self, cotangent: Array) -> Array:
        """The gradient of a layer's output, which its products and its bias both read.

        The products round it in any case. For a GPU to write it only once, the bias must sum the rounded values too.
        """
        if not self._narrows_gradients:
            return cotangent
        return _round(cotangent.astype(jnp.bfloat16)).astype(jnp.float32)

    @property
    def lax_precision(self) -> lax.Precision:
        if self.name in ("default", "high"):
            return lax.Precision[self.name.upper()]
        return lax.Precision[self.backend.modes.get(self.name, "HIGHEST")]

    @property
    def _narrows_gradients(self) -> bool:
        return self.name == "mixed" and self.backend.narrows_gradients

    def _bfloat16(self, x: Array) -> Array:
        # The cast alone is not enough: the GPU's compiler removes it before a convolution with a float32 result.
        x = _round(x)
        if self.wide:
            return x
        if self.backend.casts_by_bits:
            return (x.view(jnp.uint32) >> 16).astype(jnp.uint16).view(jnp.bfloat16)
        return x.astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Policy:
    """Which arithmetic each layer uses.

    Attributes:
        name: a value of the `precision` setting.
        platform: "cpu", "gpu" or "tpu": where the program will run.
        only: if set, the one part that `name` applies to, the rest being float32: one of `Traits.groups`.
    """

    name: str
    platform: str
    only: str | None = None

    @classmethod
    def of(cls, precision: "str | Policy", platform: str | None = None) -> "Policy":
        if isinstance(precision, Policy):
            return precision
        return cls(canonical_precision(precision), platform or jax.default_backend())

    @property
    def backend(self) -> Backend:
        return BACKENDS.get(self.platform, Backend())

    def arithmetic(self, group: str, in_block: bool = False) -> Arithmetic:
        exact = self.only not in (None, group) or (self.name == "mixed" and not in_block)
        return Arithmetic("fp32" if exact else self.name, self.platform)

    def pixels(self, x: Array) -> Array:
        """The network's input. It needs rounding of its own only where the stem does none."""
        return _round(x) if self.only == "pixels" else x


@contextlib.contextmanager
def in_float32(scope: str) -> Iterator[None]:
    """For other libraries' code, whose scalars would follow JAX_ENABLE_X64, and its products the device's default."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"), jax.named_scope(f"float32_{scope}"):
        yield


def has_tensor_cores(device: Any) -> bool:
    """Whether this is a GPU that multiplies TF32 and bfloat16 itself."""
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    return device.platform == "gpu" and capability.isdigit() and int(capability) >= 8


def resolve(precision: str, device: Any) -> str:
    """The named arithmetic that `precision` amounts to on this device."""
    if precision not in ("default", "high"):
        return precision
    if device.platform == "tpu":
        return "bf16" if precision == "default" else "bf16x3"
    return "tf32" if has_tensor_cores(device) else "fp32"


def describe(precision: str, device: Any, narrow_on_cpu: bool = False) -> str:
    """One line for people on what `precision` means on this device. The last argument is the network's trait."""
    name = resolve(precision, device)
    meaning = {
        "fp32": "float32 operands",
        "bf16x3": "each operand as two bfloat16 parts, in three products",
        "tf32": "operands with 10 mantissa bits",
        "bf16": "bfloat16 operands in every layer, summed in float32",
        "mixed": "bfloat16 inside the blocks; float32 stem, head and residual streams",
    }[name]
    native = (
        name == "fp32"
        or (device.platform == "tpu" and name != "tf32")
        or (has_tensor_cores(device) and name != "bf16x3")
    )
    title = name if name == precision else f"{precision}, which here is {name}"
    how = "native" if native else "imitated by rounding"
    if device.platform == "cpu" and narrow_on_cpu and name in ("bf16", "mixed"):
        how = "native if the processor has bfloat16 instructions"
    return f"{title}: {meaning} ({how})"

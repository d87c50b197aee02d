"""All that the model does differently on a CPU, a GPU and a TPU. None of it changes what a `precision` means."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Backend:
    """The defaults are the plain way. docs/performance.md says what each departure gains."""

    # Products.
    has_bfloat16: bool = True  # or else rounded operands stay in float32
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
    "cpu": Backend(has_bfloat16=False, convolutions="cpu", loops_over_blocks=True, numbers_kept=20),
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


def named(platform: str) -> Backend:
    return BACKENDS.get(platform, Backend())

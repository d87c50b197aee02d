"""What a network costs to run: its products, counted from a trace, and estimates of its memory."""

import math
from typing import NamedTuple

from jax.extend import core

Shape = tuple[int, int, int]
"""An image's rows, columns and channels."""


class Memory(NamedTuple):
    """Upper estimates of the bytes that one more image in a batch takes."""

    training: int
    scoring: int
    sampling: int  # with the cache


class Products(NamedTuple):
    """Totals over a program's matrix products and convolutions."""

    multiplications: int
    results: int

    @classmethod
    def of(cls, program: core.Jaxpr) -> "Products":
        multiplications = results = 0
        for step in program.eqns:
            runs = step.params.get("length", 1)  # a scan's body runs that often
            for inner in map(cls.of, core.jaxprs_in_params(step.params)):
                multiplications += runs * inner.multiplications
                results += runs * inner.results
            if step.primitive.name in ("dot_general", "conv_general_dilated"):
                kernel, result = (x.aval.shape for x in (step.invars[1], step.outvars[0]))  # type: ignore[attr-defined]
                numbers = step.params["dimension_numbers"]
                summed = numbers[0][1] if step.primitive.name == "dot_general" else numbers.rhs_spec[1:]
                multiplications += math.prod(result) * math.prod(kernel[axis] for axis in summed)
                results += math.prod(result)
        return cls(multiplications, results)

    @property
    def training_flops(self) -> int:
        """Model FLOPs: two for each multiplication of the forward pass, times three."""
        return 6 * self.multiplications

"""Makes a `Network` of a user's plain Linen module. docs/extending.md says what the module must do."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pixelcnn.errors import UserError
from pixelcnn.model import sampling
from pixelcnn.model.distribution import scale
from pixelcnn.model.network import Choose, ExtraInputs, Network, Params, Traits
from pixelcnn.model.precision import Arithmetic, in_float32


class Registered(Network):
    @nn.compact
    def run(self, images: Array, extra: ExtraInputs, *position: Array) -> Array:
        """The module's `__call__`, or with a row and a column its `step`."""
        width = self.output_distribution.width(images.shape[-1])
        offered = {"outputs": width} | {x: getattr(self, x) for x in ("n_resnet", "n_feature", "dropout_rate")}
        module = self.module(**{name: value for name, value in offered.items() if name in self._attributes})
        nn.share_scope(self, module)
        method = module.step if position else module
        labels = {} if extra.h is None else {"labels": extra.h}
        with in_float32("network"), nn.intercept_methods(self._interceptor(extra.dropout_keys)):
            outputs = method(self.policy.pixels(scale(images, 2**self.n_bits)), *position, **labels)
        if outputs.shape != (*images.shape[: 1 if position else 3], width):
            raise UserError(
                f"{self.module.__name__} must give `outputs` numbers for each pixel, here {width}; "
                f"for images of shape {images.shape} it gave {outputs.shape}"
            )
        return outputs

    @property
    def module(self) -> Any:
        return dict(self.parts)["network"]

    @property
    def _attributes(self) -> set[str]:
        return {field.name for field in dataclasses.fields(self.module)}

    @property
    def traits(self) -> Traits:
        lacking = {"n_resnet", "n_feature", *["dropout_rate"] * bool(self.dropout_rate)} - self._attributes
        if "labels" not in inspect.signature(self.module.__call__).parameters:
            lacking.add("class_conditional")
        usual, has_step = Traits(), hasattr(self.module, "step")
        reach = getattr(self.module, "reach", usual.reach)
        return Traits(unused=(*usual.unused, *sorted(lacking)), reach=reach, has_cache=has_step)

    def calibrate(self, params: Params, images: np.ndarray, labels: Any, dropout_keys: Array) -> Params:
        """Refuses a module that sees what it predicts, since its scores would look good and mean nothing."""
        if dotted := [key.key for path, _ in jax.tree.leaves_with_path(params) for key in path if "." in key.key]:
            raise UserError(f"checkpoints cannot hold a layer or parameter with a dot in its name, as {dotted[0]} has")
        generator, (rows, columns), exact = np.random.default_rng(0), (4, 5), self.clone(precision="fp32")
        shaken = jax.tree.map(lambda x: x + generator.normal(0, 0.1, x.shape).astype(x.dtype), params)  # none stays 0
        forward = jax.jit(lambda x: exact.apply({"params": shaken}, x, None if labels is None else labels[:1])[0])
        image = generator.integers(0, 2**self.n_bits, (1, rows, columns, images.shape[-1]), images.dtype)
        for row, column in np.ndindex(rows, columns):
            from_here = (np.arange(rows * columns) >= row * columns + column).reshape(rows, columns, 1)
            changed = np.where(from_here, image ^ 2 ** (self.n_bits - 1), image)
            before, after = (np.asarray(forward(x))[row, column] for x in (image, changed))
            if not np.array_equal(before, after):
                raise UserError(
                    f"{self.module.__name__} is not causal: its outputs at row {row}, column {column} "
                    "depend on that pixel or a later one, or are not finite"
                )
        return params

    def decode(self, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose) -> tuple[Array, Any]:
        def step(canvas: Array, row: Any, column: Any, cache: Any) -> Any:
            inputs = canvas, ExtraInputs(self.conditioning(labels)), row, column
            return self.apply({"params": params, **cache}, *inputs, method="run", mutable="cache")

        blank = jnp.zeros(shape, self.output_distribution.dtype)
        _, cache = jax.eval_shape(step, blank, jnp.int32(0), jnp.int32(0), {})
        return sampling.in_raster_order(blank, step, jax.tree.map(jnp.zeros_like, cache), choose)

    def _interceptor(self, keys: Array | None) -> Any:
        """Gives Flax's layers the run's arithmetic, and its dropout a key for each image."""
        dropouts = itertools.count()

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            if isinstance(layer, nn.Dropout) and context.method_name == "__call__":

                def one_image(x: Array, key: Array, number: int) -> Array:
                    return call(x[None], deterministic=False, rng=jax.random.fold_in(key, number))[0]

                object.__setattr__(layer, "deterministic", None)
                return args[0] if keys is None else jax.vmap(one_image, (0, 0, None))(args[0], keys, next(dropouts))
            if isinstance(layer, nn.MultiHeadDotProductAttention) and layer.dropout_rate:
                raise UserError("attention's own dropout_rate would depend on the batch: put an nn.Dropout after it")
            group = layer.path[0] if layer.path[:1] in (("stem",), ("head",)) else "body"
            for name in ("dot_general", "conv_general_dilated"):
                if getattr(layer, name, False) is None:  # Flax's own hook, unless the user has set it
                    arithmetic = self.policy.arithmetic(group, in_block=group == "body")
                    object.__setattr__(layer, name, functools.partial(_rounded, getattr(lax, name), arithmetic))
            return call(*args, **kwargs)

        return intercept


def _rounded(product: Any, arithmetic: Arithmetic, a: Array, b: Array, *args: Any, **kwargs: Any) -> Array:
    return arithmetic.bilinear(lambda a, b, **mode: product(a, b, *args, **kwargs | mode), a, b)

"""`network=lean`: one stream of matrix products, over features that already depend on earlier pixels alone.

Stored weights depend on every formula and constant in this package. docs/formats.md states them.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pixelcnn.model import cost
from pixelcnn.model.distribution import Distribution
from pixelcnn.model.lean import features
from pixelcnn.model.lean.attention import Attention
from pixelcnn.model.lean.block_grid import BlockGrid
from pixelcnn.model.lean.grid import SKEW, Grid, Whole
from pixelcnn.model.lean.head import ChainedMixture, Head
from pixelcnn.model.lean.layers import Block, Coarse, Dense, Dropout, Feedback, normalized
from pixelcnn.model.lean.wavefront import Wavefront
from pixelcnn.model.network import UNET_SETTINGS, Axes, Choose, ExtraInputs, Network, Params, Traits


class Lean(Network):
    """Its attributes are the settings of those names, and `n_classes`."""

    def run(self, images: Array, extra: ExtraInputs) -> Array:
        grid = Whole(images, extra.widths)
        head = self.trunk(grid, images.shape[-1], extra)
        return head(grid.colours).T.reshape(*images.shape[:-1], -1)

    @nn.compact
    def trunk(self, grid: Grid, channels: int, extra: ExtraInputs) -> Any:
        """Gives the head, as a function of the pixels' own colours."""
        policy, body = self.policy, self.policy.arithmetic("body", in_block=True)
        near, inputs = features.observe(grid, channels, 2**self.n_bits, features.CB_SHARE * self.block_grid)
        x = Dense(self.n_feature, policy.arithmetic("stem"), name="stem")(policy.pixels(inputs))
        if extra.h is not None:
            # A table of zeros would pass no gradient to a vector.
            draw = nn.initializers.zeros if self.condition == "classes" else nn.initializers.normal(0.05)
            table = self.param("class_bias", draw, (self.n_classes, self.n_feature), jnp.float32)
            x += grid.each_pixel((extra.h[..., None] * table).sum(axis=1))
        dropout = Dropout(extra.dropout_keys, self.dropout_rate)
        place: list[Array] = []
        guess = None
        for i in range(self.n_resnet):
            if i == min(1, self.n_resnet - 1) and self.block_grid:
                place = [BlockGrid(policy.arithmetic("head"), name="block_grid")(x, grid, near)]
                x += Dense(len(x), body, 0.3, use_bias=False, name="place")(*place)
            if i == self.n_resnet // 2 and self.coarse_levels:
                x = Coarse(body, self.coarse_levels, name="coarse")(x, grid, dropout.part(self.n_resnet))
            if i == 2 * self.n_resnet // 3:
                x, guess = Feedback(policy.arithmetic("head"), body, name="feedback")(x, grid, near)
            if i in range(self.n_resnet - 1, -1, -2)[: self.attention_layers]:
                x = Attention(body, name=f"attention_{i}")(x, grid, near, guess, place)
            x = Block(body, i, name=f"block_{i}")(x, grid, dropout.part(i), place)
        assert guess
        head, y = Head(self.n_logistic_mix, policy.arithmetic("head"), name="head"), normalized(x)
        return lambda colours: head(y, near, guess, colours)

    @property
    def output_distribution(self) -> Distribution:
        return ChainedMixture(self.n_logistic_mix, 2**self.n_bits)

    @property
    def traits(self) -> Traits:
        return Traits(
            unused=(*UNET_SETTINGS, "distribution"),
            stride=2**self.coarse_levels,
            must_see=((-1, 1),),
            takes_padding=True,
            has_cache=True,
            narrow_on_cpu=True,
            decodes_on_one_core=True,
        )

    def matrix_axes(self, path: tuple[str, ...], ndim: int) -> Axes | None:
        return Axes(inputs=(1,), outputs=(0,)) if path[-1] == "kernel" else None

    def memory(self, shape: cost.Shape) -> cost.Memory:
        """A GPU needs less than the general estimate. A TPU's need is unmeasured, and stored CPU runs go by it."""
        general = super().memory(shape)
        if self.policy.platform != "gpu":
            return general
        return general._replace(training=int(general.training * (1 / 3 if self.policy.name == "mixed" else 0.6)))

    def decode(self, params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose) -> tuple[Array, Any]:
        """A wavefront at a time: 125 steps for 32x32 pixels, or 1,024 if a layer reads whole rows."""
        batch, rows, columns, channels = shape
        skew = columns if self.block_grid or self.attention_layers else SKEW
        extra = ExtraInputs(self.conditioning(labels))

        def step(network: Lean, memory: Any, time: Array) -> tuple[Any, tuple[Array, Any]]:
            grid = Wavefront(shape, skew, time, memory)
            head, colours = network.trunk(grid, channels, extra), grid.blank
            for _ in range(channels):  # each turn settles one more colour, and XLA computes what they share once
                outputs = head(colours).reshape(-1, len(grid.rows_of_lanes), batch).T
                pixels, record = choose(outputs, grid.rows_of_lanes, grid.columns_of_lanes)
                colours = pixels.T.reshape(channels, -1).astype(jnp.float32)
            return grid.next_memory(colours), (pixels.swapaxes(0, 1), record)

        def bound(memory: Any, time: Array) -> Any:
            return self.apply({"params": params}, memory, time, method=step)

        times = jnp.arange(columns + skew * (rows - 1), dtype=jnp.int32)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(bound, None, times[0])[0])
        _, by_time = lax.scan(bound, empty, times)
        images, records = jax.tree.map(lambda x: Wavefront.arrange(x, rows, columns, skew), by_time)
        return jnp.moveaxis(images, 2, 0), records

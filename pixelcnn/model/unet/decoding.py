"""The U-Net's cached sampler. `above` runs a row at a time, `left` a pixel at a time, and coarser levels when due."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pixelcnn.model.network import Choose, Params
from pixelcnn.model.unet.blocks import RESOLUTIONS
from pixelcnn.model.unet.cache import Cache, LayerRecorder, PixelByPixel, RowByRow
from pixelcnn.model.unet.layers import Context
from pixelcnn.model.unet.prediction import Reach, View

if TYPE_CHECKING:
    from pixelcnn.model.unet import PixelCNN

_STEM_REACH = Reach(up=2, left=1, right=1)  # of its convolutions and shifts
_HERE = Reach(0, 0, 0)


def decode(
    network: "PixelCNN", params: Params, shape: tuple[int, ...], labels: Array | None, choose: Choose
) -> tuple[Array, Any]:
    _, rows, columns, channels = shape
    one_hot = network.one_hot(labels)

    def call(method: Callable[..., Any] | str, *args: Any) -> Any:
        return network.apply({"params": params}, *args, method=method)

    def stem(canvas: Array, row: Array, column: Array | int, width: int) -> tuple[tuple[Array, Array], View]:
        """Both streams and the view at `width` pixels of a row. So little work needs no cache."""
        reach = Reach(*map(sum, zip(network.predictor.reach, _STEM_REACH, strict=True)))
        pixels, row, column = _around(canvas, row, column, width, reach)
        view, row, column = _around(network.predictor.observe(pixels, pixels.shape[2]), row, column, width, _STEM_REACH)
        streams = call(lambda net: net.stem(view, Context()))
        return _around((streams, view), row, column, width, _HERE)[0]

    blank = jnp.zeros(shape, network.output_distribution.dtype)
    recorded = LayerRecorder()
    call("traverse", blank, Context(recorded, one_hot))
    pixel_layers = PixelByPixel.split_layers(recorded)
    # An entry belongs to the level that supplies its input, which for a level's own entry is the finer one.
    periods = {path: 2 ** sum(name in RESOLUTIONS for name in path[:-1]) for path in recorded.within("left")}

    def do_row(state: tuple[Array, Cache, Cache], row: Array) -> tuple[tuple[Array, Cache, Cache], Any]:
        canvas, above_cache, left_cache = state
        traversal = RowByRow(recorded.layers, dict(above_cache), row)
        (above, _), _ = stem(canvas, row, 0, columns)
        _, activations = call(lambda net: net.above(above, None, Context(traversal, one_hot)))

        def do_pixel(state: tuple[Array, Cache], column: Array) -> tuple[tuple[Array, Cache], Any]:
            canvas, cache = state
            traversal = PixelByPixel(pixel_layers, dict(cache), row, column)
            here = [
                [lax.dynamic_slice_in_dim(x, column >> depth, 1, axis=2) for x in level]
                for depth, level in enumerate(activations)
            ]
            (_, left), view = stem(canvas, row, column, 1)
            outputs = call("predict", left, here, view, channels, Context(traversal, one_hot))
            pixel, record = choose(outputs[:, 0, 0], row, column)
            return (canvas.at[:, row, column].set(pixel), traversal.cache), record

        (canvas, left_cache), records = lax.scan(do_pixel, (canvas, left_cache), jnp.arange(columns, dtype=jnp.int32))
        return (canvas, traversal.cache, PixelByPixel.next_row(pixel_layers, left_cache, row, periods)), records

    start = blank, RowByRow.empty_cache(recorded, "above"), PixelByPixel.empty_cache(recorded, "left")
    (images, _, _), records = lax.scan(do_row, start, jnp.arange(rows, dtype=jnp.int32))
    return images, records


def _around(tree: Any, row: Array, column: Array | int, width: int, reach: Reach) -> tuple[Any, Array, Array]:
    """A patch of each array, with all within reach of `width` pixels; and the row and column of those in the patch.

    The patch stays inside the image, so where the reach crosses the image's border, that is the patch's border too.
    """
    rows, columns = jax.tree.leaves(tree)[0].shape[1:3]
    size = min(reach.up + 1, rows), min(reach.left + width + reach.right, columns)
    top, left = jnp.clip(row - reach.up, 0, rows - size[0]), jnp.clip(column - reach.left, 0, columns - size[1])

    def patch(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(x, top, size[0], axis=1), left, size[1], axis=2)

    return jax.tree.map(patch, tree), row - top, column - left

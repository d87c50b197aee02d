"""The lean network in integers, on one wavefront. It follows `model/lean`, and docs/formats.md specifies it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from pixelcnn.codec.fixed import (
    CDF_BITS,
    ONE,
    Layer,
    gated,
    limited,
    log,
    log_size,
    normalized,
    shifted,
    sigmoid,
    soft_clip,
    times_exp,
    weighted,
)
from pixelcnn.codec.wavefront import Wavefront
from pixelcnn.model.lean.features import NEIGHBOURS, joined
from pixelcnn.model.lean.grid import ABOVE, LEFT

Planes = Int[Array, "channels lanes"]
Weights = dict[str, Any]
"""`Layer`s and taps, under the float network's names."""

_WEIGHT_BITS = 13  # of a mixture's components


class Mixture(NamedTuple):
    """One colour's distribution."""

    weights: Int[Array, "components lanes"]
    means: Int[Array, "components lanes"]
    log_scales: Int[Array, "components lanes"]

    def below(self, level: Int[Array, " lanes"]) -> Array:
        """The probability of the levels below this one, out of 2 ** CDF_BITS. Each level has at least 1."""
        shares = sigmoid(times_exp(ONE * level - ONE // 2 - self.means, -self.log_scales))
        total = level + ((self.weights * shares).sum(axis=0) >> _WEIGHT_BITS)
        return jnp.where(level == 0, 0, jnp.where(level == 256, 2**CDF_BITS, total))


Choose = Callable[[int, Mixture], Int[Array, " lanes"]]
"""Given a colour's number and its distribution, its levels."""


class _Near(NamedTuple):
    anchor: Planes
    spread: Planes
    log_spread: Planes
    differences: Int[Array, "neighbours channels lanes"]


def quantised(params: dict[str, Any], channels: int, components: int) -> Weights:
    """The formulas' constant factors go into the layers, and so does the 4 by which `weighted`'s unit is finer."""
    taps, copies = len(NEIGHBOURS), min(2, components // 2)
    of_filter = np.repeat([0.5, 1, 0.6, 0.16], [channels, channels, taps * channels, taps * (channels - 1)])
    of_mixture = np.repeat([1, 0.1, 1], [components, copies, 2 * components - copies])

    def convert(name: str, x: Any) -> Any:
        kind, _, number = name.partition("_")
        if kind == "taps":
            return jnp.asarray(np.rint(1024 * np.nan_to_num(x).astype(np.float64)).clip(-32767, 32767), jnp.int32)
        if "kernel" not in x:
            return {inner: convert(inner, y) for inner, y in x.items()}
        if kind == "colour":
            return Layer.of(x, [*of_mixture, *[1] * int(number)])
        if kind == "project":
            return Layer.of(x, [*of_mixture, *[0.4] * 4] if number else 1, after_gate=True)
        return Layer.of(x, of_filter if kind == "dense" else 1)

    return convert("", params)


def run(weights: Weights, grid: Wavefront, choose: Choose) -> Int[Array, "channels lanes"]:
    """Chooses each pixel's colours in turn, and leaves in the grid what later wavefronts need."""
    channels = sum(name.startswith("colour") for name in weights["head"])
    near, inputs = _observe(grid, channels)
    x, blocks = weights["stem"](inputs), sum(name.startswith("block") for name in weights)
    for number in range(blocks):
        if number == 2 * blocks // 3:
            guess, log_scale = _filter(weights["feedback"]["guess"], normalized(x), near)
            errors = grid.around("errors", 2 * channels, NEIGHBOURS[:8])
            told = joined([*errors, soft_clip(times_exp(guess, -near.log_spread)), log_scale])
            x = limited(x + weights["feedback"]["tell"](told))
        x = _block(weights[f"block_{number}"], number, x, grid)
    colours = _head(weights["head"], normalized(x), near, (guess, log_scale), choose)

    planes = jnp.concatenate([colours[:1], colours[1:] - colours[:-1]]) * ONE
    residual = limited(planes - near.anchor)
    error = times_exp(residual - guess, -_log_scale_of(near, log_scale))
    grid.keep("planes", planes)
    grid.keep("residual", residual)
    grid.keep("errors", jnp.concatenate([soft_clip(error), log_size(error)]))
    return colours


def _observe(grid: Wavefront, channels: int) -> tuple[_Near, Array]:
    def for_planes(first: int, others: int) -> np.ndarray:
        return np.array([first, others, others], np.int32)[:channels, None]

    def planes(steps: Sequence[Any], outside: Any) -> list[Array]:
        return grid.around("planes", channels, steps, outside)

    left, *_ = planes(NEIGHBOURS, for_planes(255 * ONE // 2, 0))
    [nearest] = planes([ABOVE], left)
    around = jnp.stack(planes(NEIGHBOURS, nearest))
    anchor = (205 * (around[0] + around[1]) - 154 * around[2]) >> 8
    errors = jnp.stack(grid.around("residual", channels, NEIGHBOURS[:6]))
    sizes = abs(jnp.stack(grid.around("residual", channels, NEIGHBOURS[:6], for_planes(8 * ONE, 2 * ONE))))
    spread = shifted(307 * (sizes.sum(axis=0) + sizes[0] + sizes[1]), 12) + for_planes(ONE // 2, ONE // 4)
    near = lax.optimization_barrier(_Near(anchor, spread, log(spread), limited(around - anchor)))

    errors, level = times_exp(errors, -near.log_spread), jnp.cumsum(anchor, axis=0)
    distances = grid.row, grid.column, grid.columns - 1 - grid.column
    inputs = [
        soft_clip(times_exp(near.differences, -near.log_spread)),
        soft_clip(errors),
        log_size(errors),
        near.log_spread - for_planes(3 * ONE // 2, 0),
        shifted(anchor[:1], 6) - 2 * ONE,
        shifted(anchor[1:], 5),
        4 * ONE * ONE // (4 * ONE + jnp.maximum(jnp.stack([level, 255 * ONE - level]), 0)),
        ONE * jnp.stack([x == distance for x in distances for distance in (0, 1)]).astype(jnp.int32),
    ]
    return near, joined(inputs)


def _block(weights: Weights, number: int, x: Array, grid: Wavefront) -> Array:
    if "means" in weights:
        both, along, down = jnp.split(normalized(x)[len(x) - len(x) // 4 * 3 :], 3)
        means = [grid.running_mean(f"both_{number}", grid.running_mean(f"first_{number}", both, LEFT), ABOVE)]
        if number % 2:
            means += [
                grid.running_mean(f"along_{number}", along, LEFT),
                grid.running_mean(f"down_{number}", down, ABOVE),
            ]
        x = limited(x + weights["means"](joined(means)))

    y = normalized(x)
    neighbours = *grid.around(f"block_{number}", len(y), NEIGHBOURS[:4]), y
    grid.keep(f"block_{number}", y)
    first, *others = (tap[:, None] * other for tap, other in zip(weights["taps"], neighbours, strict=True))
    around = shifted(sum(others, first), 10)
    return limited(x + weights["project"](gated(weights["gate"](around), weights["value"](y))))


def _filter(weights: Weights, y: Array, near: _Near) -> tuple[Planes, Planes]:
    taps, channels, lanes = near.differences.shape
    offset, log_scale, own, across = jnp.split(weights["dense"](y), [channels, 2 * channels, (2 + taps) * channels])
    centre = times_exp(offset, near.log_spread) + weighted(own.reshape(-1, channels, lanes), near.differences).sum(
        axis=0
    )
    from_plane_before = weighted(across.reshape(taps, channels - 1, lanes), near.differences[:, :-1]).sum(axis=0)
    return limited(centre + jnp.pad(from_plane_before, ((1, 0), (0, 0)))), log_scale


def _log_scale_of(near: _Near, log_scale: Planes) -> Planes:
    return log(times_exp(near.spread, log_scale) + 13)


def _head(weights: Weights, y: Array, near: _Near, guess: tuple[Planes, Planes], choose: Choose) -> Array:
    centre, log_scale = _filter(weights["filter"], y, near)
    centre, log_scale = limited(centre + guess[0]), _log_scale_of(near, log_scale + (guess[1] >> 1))
    count, nearest = len(weights["colour_0"].bias) // 3, near.differences[:4]
    copies, component = min(2, count // 2), np.arange(count, dtype=np.int32)[:, None]
    colours, errors, told = list[Array](), list[Array](), list[Array]()
    for c in range(len(centre)):
        (mixture, couplings), middle = jnp.split(weights[f"colour_{c}"](y), [3 * count]), centre[c]
        if c:
            hidden = gated(*jnp.split(weights[f"expand_{c}"](y) + weights[f"tell_{c}"](joined(told)), 2))
            change, pulls = jnp.split(weights[f"project_{c}"](hidden), [3 * count])
            mixture += change
            middle += weighted(couplings, jnp.stack(errors)).sum(axis=0)
            middle = limited(middle + weighted(pulls, nearest[:, c] - centre[c]).sum(axis=0))

        logits, offsets, log_scales = mixture.reshape(3, count, -1)
        means = [near.differences[:copies, c] + offsets[:copies], middle + times_exp(offsets[copies:], log_scale[c])]
        base = near.anchor[c] + ONE * colours[c - 1] if c else near.anchor[c]
        log_scales = jnp.maximum(log_scales + log_scale[c] - 307 + 358 * component // max(count - 1, 1), -4 * ONE)
        shares = _softmax(logits - np.int32(2 * ONE) * (component < copies))
        distribution = Mixture(shares, limited(base + jnp.concatenate(means)), log_scales)
        colours.append(choose(c, lax.optimization_barrier(distribution)))

        residual = limited(ONE * colours[c] - base)
        errors.append(residual - middle)
        ratio = times_exp(errors[c], -log_scale[c])
        told += [soft_clip(ratio), log_size(ratio), log_size(times_exp(nearest[:, c] - residual, -log_scale[c]))]
    return jnp.stack(colours)


def _softmax(logits: Array) -> Array:
    """Out of 2 ** _WEIGHT_BITS. The last component takes what rounding down leaves."""
    powers = times_exp(2**15, logits - logits.max(axis=0))
    shares = lax.div(powers << _WEIGHT_BITS, jnp.broadcast_to(powers.sum(axis=0), powers.shape))[:-1]
    return jnp.concatenate([shares, 2**_WEIGHT_BITS - shares.sum(axis=0, keepdims=True)])

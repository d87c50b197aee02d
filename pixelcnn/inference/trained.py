"""The Python API: what `pixelcnn.load` returns."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pixelcnn.config import MAX_INT, SAMPLERS, canonical_precision
from pixelcnn.data import depth
from pixelcnn.data.split import Images, Split, as_labels
from pixelcnn.errors import UserError
from pixelcnn.inference import masks, sampling, scoring, selection, tiles
from pixelcnn.model.distribution import one_or_nan
from pixelcnn.parallel import devices
from pixelcnn.storage.records import SavedModel


class TrainedModel:
    """Weights that are ready to score and draw images.

    Attributes:
        network: the Linen module.
        params: its parameters, for `network.apply({"params": params}, images)`.
        step: the training step that they are from.
        weights: "ema" or "raw".
        precision: the arithmetic in use.
        image_shape: the rows, columns and channels that it was trained on.
        n_bits: images in and out hold levels from 0 to 2 ** n_bits - 1.
        classes: the names of its labels, if it is class-conditional.
    """

    def __init__(self, saved: SavedModel, source: object, precision: str | None = None) -> None:
        [self.weights] = saved.weights
        self.step, self.image_shape, self.classes = saved.step, saved.image_shape, saved.classes
        self.n_bits = saved.settings.n_bits
        self.precision = canonical_precision(precision or saved.settings.precision)
        self.network = saved.network(self.precision)
        self.params, self._saved = saved.params(source), saved
        self._shared = devices.share(self.params)
        self._sampler = sampling.Sampler(self.network, self._shared)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, by which a calibration or a compressed file names its model."""
        return self._saved.fingerprint()

    def bits_per_dim(
        self,
        images: ArrayLike | Split,
        labels: ArrayLike | None = None,
        *,
        batch_size: int | None = None,
        tile: int | None = None,
    ) -> Float[np.ndarray, " count"]:
        """Each image's negative log-likelihood in bits per dimension.

        Images are integers (N,H,W,C), or a list of (H,W,C) of any sizes. Large ones are scored in tiles of side `tile`.
        """
        return scoring.Scores.of(self.pixel_bits(images, labels, batch_size=batch_size, tile=tile)).per_image

    def pixel_bits(
        self,
        images: ArrayLike | Split,
        labels: ArrayLike | None = None,
        *,
        batch_size: int | None = None,
        tile: int | None = None,
    ) -> Iterator[Float[np.ndarray, "batch rows columns"]]:
        """Bits per dimension at each pixel, a batch at a time. An image's mean is its `bits_per_dim`."""
        if tile is not None:
            _require_whole("tile", tile, tiles.SMALLEST, MAX_INT)
        given = self._given(images, labels)
        return map(_finite, scoring.batches(self.network, self._shared, given, _checked(batch_size), tile))

    def log_prob(self, images: ArrayLike, labels: ArrayLike | None = None) -> Float[jax.Array, "*count"]:
        """Each image's log-probability in nats, as a jax function: `jit`, `vmap` and `grad` work.

        Images are (N,H,W,C) or one (H,W,C), on the scale of the levels. They may be floats between the levels.
        Images or labels that cannot be right are an error, or under `jit` give NaN.
        """
        channels = self.image_shape[2]
        x = jnp.asarray(images)
        x = x[..., None] if x.ndim == 3 and channels == 1 and x.shape[-1] not in (1, 3) else x
        if x.ndim not in (3, 4) or x.shape[-1] not in (1, channels) or not x.size:
            raise UserError(f"images must be (N,H,W,{channels}) or (H,W,{channels}), not {x.shape}")
        self._require_labels(labels)
        batch = jnp.broadcast_to(x, (*x.shape[:-1], channels)).reshape(-1, *x.shape[-3:-1], channels)
        if labels is not None:
            if not isinstance(labels, jax.core.Tracer):
                labels = self._checked_labels(labels, len(batch))
            labels = jnp.broadcast_to(jnp.asarray(labels), len(batch))
        why = f"log_prob takes levels, from 0 to {2**self.n_bits - 1}, and these images are on another scale"
        factor = one_or_nan(_are_levels(batch, 2**self.n_bits), why)
        nats = scoring.log_prob(self.network, self._uncommitted, batch.astype(jnp.float32), labels)
        return (factor * nats).reshape(x.shape[:-3])

    def sample(
        self,
        count: int,
        seed: int = 0,
        *,
        labels: ArrayLike | None = None,
        temperature: float = 1.0,
        batch_size: int | None = None,
        sampler: str = "cached",
    ) -> Images:
        """New images. Without `labels`, a class-conditional model goes through its classes in turn."""
        _require_whole("count", count, 1, MAX_INT)
        selection.require_sample_count(count, self.image_shape)
        if labels is None and self.classes:
            labels = np.arange(count) % len(self.classes)
        given = self._fit(sampling.blank(count, self.image_shape, None), labels)
        return self._draw(given, sampling.Options(seed, False, temperature), sampler, batch_size)

    def complete(
        self,
        images: ArrayLike | Split,
        keep_rows: int | None = None,
        seed: int = 0,
        *,
        mask: ArrayLike | None = None,
        draws: int = 1,
        labels: ArrayLike | None = None,
        temperature: float = 1.0,
        batch_size: int | None = None,
        sampler: str = "cached",
    ) -> Images:
        """The images, drawn anew below their first `keep_rows` rows, or else where the (H,W) `mask` is true.

        A drawn pixel sees only the pixels before it. Of several `draws`, the likeliest whole image is kept.
        """
        given = self._given(images, labels)
        if (keep_rows is None) == (mask is None):
            raise UserError("give either keep_rows or a mask")
        if mask is None:
            given.require_ordinary("images", "resize them, or complete each size by itself")
            _require_whole("keep_rows", keep_rows, 0, given.shape[0])
            keep = np.arange(given.shape[0])[:, None] < (keep_rows or 0)
            return self._best_of(draws, given, sampling.Options(seed, keep, temperature), sampler, batch_size)

        masks.require_one_size(given)
        whole = given.images().copy()
        mask = masks.checked(mask, whole.shape[1:])
        for rows, columns, hole in masks.windows(mask, max(self.image_shape[:2])):
            parts = Split.of(whole[:, rows, columns], given.labels)
            options = sampling.Options(seed, ~hole, temperature)
            whole[:, rows, columns] = self._best_of(draws, parts, options, sampler, batch_size)
        return whole

    @functools.cached_property
    def _uncommitted(self) -> Any:
        """On no particular device, so that `log_prob` runs where its images are."""
        with jax.ensure_compile_time_eval():  # the first use may be inside the caller's `jit`
            return jax.device_put(self.params)

    def _best_of(
        self, draws: int, given: Split, options: sampling.Options, sampler: str, batch_size: int | None
    ) -> Images:
        """More draws add to the candidates of fewer, so they never give a less likely image."""
        _require_whole("draws", draws, 1, MAX_INT)
        selection.require_sample_count(draws * len(given), given.shape, "count times draws" if draws > 1 else "count")
        each = np.arange(len(given))
        repeated = given[np.tile(each, draws)]
        candidates = self._draw(repeated, options, sampler, batch_size)
        if draws == 1:
            return candidates
        scores = self.bits_per_dim(Split.of(candidates), repeated.labels, batch_size=batch_size)
        return candidates[scores.reshape(draws, -1).argmin(axis=0) * len(given) + each]

    def _given(self, images: ArrayLike | Split, labels: ArrayLike | None) -> Split:
        if isinstance(images, Split):
            return self._fit(images, labels)
        if isinstance(images, list | tuple) and len({np.shape(image) for image in images}) > 1:
            each = [Split.of(np.asarray(x)[None], source=f"image {i}", deep=True) for i, x in enumerate(images)]
            each = [one.with_channels(self.image_shape[2]) for one in each]
            grey = np.array([one.grey is not None for one in each])
            split = Split.of_any_sizes(
                [one.images()[0].astype(np.uint16) for one in each], grey=grey if grey.any() else None
            )
        else:
            split = Split.of(images, source="images", deep=True)
        return self._fit(depth.as_levels(split, self.n_bits), labels)

    def _fit(self, split: Split, labels: Any) -> Split:
        """The split with the channels and labels that the network takes."""
        self._require_labels(labels)
        labels = None if labels is None else self._checked_labels(labels, len(split))
        return dataclasses.replace(split, labels=labels).with_channels(self.image_shape[2])

    def _require_labels(self, labels: Any) -> None:
        if labels is None and self.classes:
            raise UserError(
                "this model is class-conditional, so it needs a label for each image; a picture's is its folder's name"
            )
        if labels is not None and not self.classes:
            raise UserError("this model is not class-conditional, so it takes no labels")

    def _checked_labels(self, labels: Any, count: int) -> np.ndarray:
        labels = as_labels(np.full(count, labels) if np.ndim(labels) == 0 else labels, count, "the input")
        _require_whole("a label", int(labels.max()), 0, len(self.classes) - 1)
        return labels

    def _draw(self, given: Split, options: sampling.Options, sampler: str, batch_size: int | None) -> Images:
        _require_whole("seed", options.seed, 0, MAX_INT)
        if not 0 <= options.temperature <= 100:
            raise UserError(f"temperature must be from 0 to 100, not {options.temperature}")
        if sampler not in SAMPLERS:
            raise UserError(f"sampler must be {' or '.join(SAMPLERS)}, not {sampler!r}")
        return self._sampler.sample(given, options, sampler, _checked(batch_size))


@functools.partial(jax.jit, static_argnums=1)
def _are_levels(images: jax.Array, levels: int) -> jax.Array:
    """For each image. Floats may stray by half of the range, as noise does, but not all be fractions near 0."""
    x, each = images.astype(jnp.float32), (1, 2, 3)
    slack = levels / 2 if jnp.issubdtype(images.dtype, jnp.floating) else 0
    is_scaled = (abs(x) <= min(levels / 32, 8)).all(each) & (x != jnp.round(x)).any(each)
    return ((x >= -slack) & (x <= levels - 1 + slack)).all(each) & ~is_scaled


def _finite(bits: np.ndarray) -> np.ndarray:
    if not np.isfinite(bits).all():
        raise UserError("the model gives an image a score that is not finite: its training has probably diverged")
    return bits


def _checked(batch_size: int | None) -> Any:
    if batch_size is not None:
        _require_whole("batch_size", batch_size, 1, MAX_INT)
    return batch_size


def _require_whole(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise UserError(f"{name} must be a whole number from {low} to {high}, not {value!r}")

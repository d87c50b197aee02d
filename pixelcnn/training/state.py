"""All that a run carries from step to step. Batches and dropout follow from the seed and the step."""

from typing import Any

import flax.struct
import jax
import numpy as np
from clu import metrics

from pixelcnn.config import Settings
from pixelcnn.storage import trees
from pixelcnn.storage.trees import Flat
from pixelcnn.training import optimizer


class TrainState(flax.struct.PyTreeNode):
    params: Any
    ema: Any
    optimizer: Any
    window: dict[str, metrics.Average]  # the means since the last training line
    skipped: Any  # steps that were not finite
    skipped_in_a_row: Any

    @classmethod
    def template(cls, settings: Settings, shapes: Any) -> "TrainState":
        """A state of `ShapeDtypeStruct`s, given the parameters'."""
        count, total = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.float32)
        window = {name: metrics.Average(total=total, count=count) for name in ("train_bpd", "grad_norm")}
        return cls(shapes, shapes, jax.eval_shape(optimizer.build(settings).init, shapes), window, count, count)

    @classmethod
    def initial(cls, settings: Settings, params: Any) -> "TrainState":
        """The state before step 1, on the host."""
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), cls.template(settings, params))
        moments = jax.device_get(jax.jit(optimizer.build(settings).init)(params))
        return zeros.replace(params=params, ema=params, optimizer=moments)

    def to_items(self) -> dict[str, Flat]:
        """As `storage.checkpoints` keeps it."""
        rest = self.replace(params=None, ema=None)
        return {
            "raw": trees.flatten(self.params),
            "ema": trees.flatten(self.ema),
            "training": trees.flatten(rest),
        }

    def filled(self, items: dict[str, Flat], source: object) -> "TrainState":
        """This template with a checkpoint's arrays."""
        rest = trees.fill(self.replace(params=None, ema=None), items["training"], source)
        return rest.replace(
            params=trees.fill(self.params, items["raw"], source),
            ema=trees.fill(self.ema, items["ema"], source),
        )

"""The checkpoints of the Flax example that was removed in 2022: a pair of optimiser and EMA."""

from typing import Any

import flax.serialization
import numpy as np

from pixelcnn.storage import trees
from pixelcnn.storage.foreign import walk
from pixelcnn.storage.trees import Flat

_STEM = ("ConvDown_0", "ConvDown_1", "ConvDownRight_0")


def convert(content: bytes) -> walk.Converted:
    document = flax.serialization.msgpack_restore(content)
    raw, ema = document["0"]["target"], document["1"]
    blocks = max(1, round((sum(name.startswith("GatedResnet_") for name in raw) - 4) / 12))
    weights = {"raw": _rename(raw, blocks), "ema": _rename(ema, blocks)}
    return walk.Converted(blocks, int(document["0"]["state"]["step"]), weights)


def _rename(tree: Any, blocks: int) -> Flat:
    variables, params = walk.Variables(trees.flatten(tree)), Flat()

    def take(scope: str) -> list[np.ndarray]:
        prefix = f"{scope}/ConvWeightNorm_0/weightnorm_params".lstrip("/")
        return [variables.take(f"{prefix}/{leaf}") for leaf in ("direction", "scale", "bias")]

    for path, scope in zip(walk.STEM, _STEM, strict=True):
        params |= walk.layer(path, *take(scope))
    number = 0
    for part in walk.parts(blocks):
        kind = ("Down", "DownRight")[part.stream]
        if part.kind == "down":
            params |= walk.layer(part.path, *take(f"Conv{kind}_{part.stage + 2 - part.stream}"))
        elif part.kind == "up":
            direction, gain, bias = take(f"ConvTranspose{kind}_{part.stage}")
            params |= walk.layer(part.path, direction[::-1, ::-1], gain, bias)
        else:
            scopes = {"conv1": f"/Conv{kind}_0", "skip": "", "conv2": f"/Conv{kind}_1"}
            for name in part.layers:
                params |= walk.layer(f"{part.path}/{name}", *take(f"GatedResnet_{number}{scopes[name]}"))
            number += 1
    head = take("")
    order = output_order(len(head[1]) // 10)
    params |= walk.layer(walk.HEAD, *(array[..., order] for array in head))
    variables.require_all_taken()
    return params


def output_order(components: int) -> np.ndarray:
    """Their channel for each of ours. Theirs go by colour, component, quantity; ours by colour, quantity, component."""
    rest = components + np.arange(9 * components).reshape(3, components, 3).swapaxes(1, 2).ravel()
    return np.concatenate([np.arange(components), rest])

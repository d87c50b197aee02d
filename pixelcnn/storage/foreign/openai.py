"""The variables of openai/pixel-cnn, which numbers each type of layer in order of creation."""

import collections
import re
from collections.abc import Mapping

import numpy as np

from pixelcnn.errors import UserError
from pixelcnn.storage.foreign import walk
from pixelcnn.storage.trees import Flat

_EMA = "/ExponentialMovingAverage"


def convert(variables: Mapping[str, np.ndarray]) -> walk.Converted:
    ema = {name.removesuffix(_EMA): x for name, x in variables.items() if name.endswith(_EMA)}
    raw = {name: x for name, x in variables.items() if name.startswith("model/") and not name.endswith(_EMA)}
    # The optimiser's variables are unnamed. Its only scalar is the number of the next step.
    scalars = [x for name, x in variables.items() if name.startswith("Variable") and x.shape == ()]
    weights = {"raw": rename(raw)} | ({"ema": rename(ema)} if ema else {})
    return walk.Converted(_blocks(raw), int(scalars[0]) - 1 if scalars else 0, weights)


def _blocks(variables: Mapping[str, np.ndarray]) -> int:
    dense = [int(match[1]) for name in variables if (match := re.match(r"model/dense_(\d+)/", name))]
    if not dense:
        raise UserError("this TensorFlow checkpoint is not from OpenAI's PixelCNN++")
    return max(1, round((max(dense) - 4) / 9))


def rename(arrays: Mapping[str, np.ndarray]) -> Flat:
    """One set of variables, or of their gradients, as our parameters."""
    variables, counts, params = walk.Variables(arrays), collections.Counter[str](), Flat()
    conditional = any("conditional_weights" in name for name in arrays)

    def scope(kind: str) -> str:
        counts[kind] += 1
        return f"model/{kind}_{counts[kind] - 1}"

    def add(path: str, kind: str) -> None:
        theirs = scope(kind)
        direction, gain, bias = (variables.take(f"{theirs}/{leaf}") for leaf in "Vgb")
        params.update(walk.layer(path, direction.swapaxes(2, 3) if kind == "deconv2d" else direction, gain, bias))

    for path in walk.STEM:
        add(path, "conv2d")
    for part in walk.parts(_blocks(arrays)):
        if part.kind in ("down", "up"):
            add(part.path, "conv2d" if part.kind == "down" else "deconv2d")
            continue
        for name in part.layers:
            add(f"{part.path}/{name}", "dense" if name == "skip" else "conv2d")
        if conditional:
            params[f"{part.path}/class_bias"] = variables.take(f"{scope('conditional_weights')}/hw")
    add(walk.HEAD, "dense")
    variables.require_all_taken()
    return params

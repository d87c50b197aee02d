"""Looping over a stage's blocks, which are alike, in place of spelling each one out.

The time that XLA takes to compile or load a CPU program grows with the square of its length. So on a
CPU, training holds each stage's arrays stacked along a new first axis, and `Level` scans over them.
Stored files, accelerators and everything outside the training step have each block by itself.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pixelcnn.model.network import PixelCNN
from pixelcnn.model.precision import Policy

_STAGES = ("encoder", "decoder")
_BLOCK = re.compile(r"(encoder|decoder)_\d+")


def arrange(network: PixelCNN, tree: Any) -> Any:
    """A tree that holds the network's parameters, in the form that the training step is best given them."""
    return stack(tree) if network.n_resnet > 1 and Policy.of(network.precision).platform == "cpu" else tree


def stack(tree: Any) -> Any:
    """`encoder_0`, `encoder_1`... become `encoder`, wherever they are in a tree of host arrays or of shapes."""

    def join(*blocks: Any) -> Any:
        first = blocks[0]
        if isinstance(first, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((len(blocks), *first.shape), first.dtype)
        return np.stack(blocks)

    def level(node: Mapping[str, Any]) -> dict[str, Any]:
        result = {name: stack(child) for name, child in node.items() if not _BLOCK.fullmatch(name)}
        for stage in _STAGES:
            count = sum(name.startswith(f"{stage}_") for name in node)
            result[stage] = jax.tree.map(join, *(node[f"{stage}_{i}"] for i in range(count)))
        return result

    return _map_levels(level, tree, "encoder_0")


def unstack(tree: Any) -> Any:
    """The inverse of `stack`. A tree that is not stacked stays as it is."""

    def level(node: Mapping[str, Any]) -> dict[str, Any]:
        result = {name: unstack(child) for name, child in node.items() if name not in _STAGES}
        for stage in _STAGES:
            leaves, structure = jax.tree.flatten(node[stage])
            for i, block in enumerate(zip(*leaves, strict=True)):
                result[f"{stage}_{i}"] = jax.tree.unflatten(structure, block)
        return result

    return _map_levels(level, tree, "encoder")


def _map_levels(function: Callable[[Any], Any], tree: Any, mark: str) -> Any:
    def is_level(node: Any) -> bool:
        return isinstance(node, Mapping) and mark in node

    return jax.tree.map(lambda node: function(node) if is_level(node) else node, tree, is_leaf=is_level)

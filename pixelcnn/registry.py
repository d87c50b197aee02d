"""The parts that are chosen by name: ours, and those that a user's script adds (docs/extending.md)."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from pixelcnn.errors import UserError

T = TypeVar("T")

NAME = "[a-z0-9_]+"
OF_A_MODEL = ("network", "distribution", "extra_layer")
"""The kinds that weights cannot be used without."""

# Ours are named by their import path, so that parsing flags need not import jax.
_PARTS: dict[str, dict[str, Any]] = {
    "network": {"unet": "pixelcnn.model.unet:PixelCNN", "lean": "pixelcnn.model.lean:Lean"},
    "distribution": {
        "logistic_mixture": "pixelcnn.model.logistic_mixture:LogisticMixture",
        "softmax": "pixelcnn.model.softmax:Softmax",
    },
    "optimizer": {
        name: f"pixelcnn.training.optimizer:{name}" for name in ("adam", "nadam", "lion", "muon", "muon_all")
    },
    "extra_layer": {},
    "reader": {},
}
KINDS = tuple(_PARTS)


def register(kind: str, name: str) -> Callable[[T], T]:
    """A decorator that adds a `network`, a `distribution`, an `optimizer`, an `extra_layer` or a `reader` by name.

    The first four become values of the setting of that name. A reader's name is the ending of its files.
    """
    if kind not in _PARTS or not re.fullmatch(NAME, name):
        raise UserError(f"register takes one of {', '.join(KINDS)}, and a name of lower-case letters, digits and _")
    if isinstance(_PARTS[kind].get(name), str):
        raise UserError(f"{name} is a built-in {kind}, which stored runs rely on: choose another name")

    def add(part: T) -> T:
        _PARTS[kind][name] = part
        return part

    return add


def names(kind: str) -> tuple[str, ...]:
    return tuple(_PARTS[kind])


def require(kind: str, name: str, script: str | None = None) -> None:
    """`script` is the file that once registered the part. It is only ever named."""
    if name not in _PARTS[kind]:
        known = ", ".join(_PARTS[kind]) or "the registered ones"
        which = f" ({script})" if script else ""
        raise UserError(
            f"{kind} must be one of {known}, not {name!r}; for one of your own, run the script that registers it{which}"
        )


def get(kind: str, name: str) -> Any:
    require(kind, name)
    part = _PARTS[kind][name]
    return pkgutil.resolve_name(part) if isinstance(part, str) else part


def script_of(kind: str, name: str) -> str | None:
    """The name of the file that a user's part is defined in, if it is in a file. Ours have none."""
    module = sys.modules.get(getattr(_PARTS[kind][name], "__module__", ""))
    return os.path.basename(getattr(module, "__file__", None) or "") or None


def has_additions() -> bool:
    return any(not isinstance(part, str) for parts in _PARTS.values() for part in parts.values())

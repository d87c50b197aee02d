"""Pickles, read without running anything that they name."""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any

Allowed = Mapping[str, Any]
"""What each permitted `module.name` stands for."""


class _Unpickler(pickle.Unpickler):
    allowed: Allowed

    def find_class(self, module: str, name: str) -> Any:
        try:
            return self.allowed[f"{module}.{name}"]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed") from None


def load(file: IO[bytes], allowed: Allowed, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    unpickler = _Unpickler(file, encoding="latin1")  # how Python 2's byte strings survive
    unpickler.allowed = allowed
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()

"""The one rule by which every command matches the user's classes to a model's."""

import unicodedata
from collections.abc import Sequence

from pixelcnn import console
from pixelcnn.data.source import some_of


def match(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """For each name, its position among the model's classes, or None if the model has no such class.

    Names come first, and `7` is the same name as `007`. Position counts only where it cannot contradict a name:
    numbers given to a model whose classes are all words, or a full set of words given to a model whose classes
    are just 0, 1, 2 and so on.
    """
    place = {_plain(name): i for i, name in enumerate(known)} | {name: i for i, name in enumerate(known)}
    by_name = [place.get(name, place.get(_plain(name))) for name in names]
    if any(position is not None for position in by_name):
        return by_name
    if all(map(str.isdecimal, names)) and not any(map(str.isdecimal, known)):
        positions = [int(name) if len(name) < 10 and int(name) < len(known) else None for name in names]
    elif not any(map(str.isdecimal, names)) and list(known) == [*map(str, range(len(names)))]:
        positions = list(range(len(names)))
    else:
        return by_name
    if pairs := [f"{name} as {known[i]}" for name, i in zip(names, positions, strict=True) if i is not None]:
        console.say(f"No class matches the model's by name, so they are taken by position: {some_of(pairs)}.")
    return positions


def _plain(name: str) -> str:
    return name.lstrip("0") or "0" if name.isdecimal() else unicodedata.normalize("NFC", name)

"""The files in a folder."""

import os
from collections.abc import Callable
from pathlib import Path

from pixelcnn.data import words
from pixelcnn.data.entries import MANIFEST, Entry, is_hidden, on_disk

Unwanted = Callable[[str, set[str]], set[str]]
"""Given a folder and its sub-folders' names, those that are not to be read."""


def ours(parent: str, names: set[str]) -> set[str]:
    """Runs and prepared data."""

    def has(name: str, *files: str) -> bool:
        return all(Path(parent, name, file).exists() for file in files)

    return {name for name in names if has(name, MANIFEST) or has(name, "run.json", "config.json")}


def second_names(parent: str, names: set[str]) -> set[str]:
    """Links, such as `latest`, to a folder beside them."""
    first: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (Path(parent, name).is_symlink(), name)):
        first.setdefault(os.path.realpath(Path(parent, name)), name)
    return names - set(first.values())


def _not_data(parent: str, names: set[str]) -> set[str]:
    """A link that names a split is meant to be read."""
    return ours(parent, names) | {name for name in second_names(parent, names) if not words.splits(name)}


def files_in(root: Path, unwanted: Unwanted = _not_data) -> tuple[list[Entry], list[str]]:
    """The files, sorted by path; and the names of what is hidden or unwanted."""

    def fail(error: OSError) -> None:
        raise error

    names: list[str] = []
    skipped: list[str] = []
    seen = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=fail):
        seen.add(os.path.realpath(folder))
        wanted = {x for x in subfolders if not is_hidden(x) and os.path.realpath(Path(folder, x)) not in seen}
        wanted -= unwanted(folder, wanted)
        skipped += [*(set(subfolders) - wanted), *filter(is_hidden, files)]
        subfolders[:] = sorted(wanted)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        names += [prefix + name for name in files if not is_hidden(name)]
    return on_disk(root, sorted(names)), skipped


def would_hold(root: Path, path: str) -> bool:
    """Whether `files_in(root)` would find what is written to the path."""
    root, target = root.resolve(), Path(path).expanduser().resolve()
    if not (root.is_dir() and target.is_relative_to(root)):
        return False
    below = (one for one in (target, *target.parents) if root in one.parents)
    return not any(is_hidden(one.name) or ours(str(one.parent), {one.name}) for one in below)

"""Recognises the layout of a file, a folder or an archive by its files' names, and calls its reader."""

import collections
import dataclasses
import gzip
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pixelcnn import registry
from pixelcnn.data import archives, listing, split_rule, words
from pixelcnn.data.listing import Entry
from pixelcnn.data.readers import (
    arrays,
    cifar,
    hdf5,
    idx,
    image_files,
    imagenet,
    matlab,
    numpy_files,
    parquet,
    pictures,
    prepared,
)
from pixelcnn.data.readers.stored import Arrays
from pixelcnn.data.source import SPLITS, Request, Source, some_of
from pixelcnn.data.split import Split
from pixelcnn.errors import UserError

Reader = Callable[[list[Entry], Request], Source]
_TABLES = (".csv", ".tsv", ".jsonl", ".csv.gz", ".parquet")
_NOTES = (".txt", ".json", ".xml", ".mat", ".npy")
_SPLIT_LISTS = {"partition", "split", "splits"}
_WORD_IN_A_CELL = re.compile(r'(?:^|[,;\t])[" ]*(\w+)[" ]*(?=[,;\t]|$)')
_ABOUT_IMAGES = {*_SPLIT_LISTS, "metadata", "annotations", "label", "labels"}


class Layout(NamedTuple):
    """`read` gets the files whose names match the pattern, and those that are named in `also`."""

    title: str
    pattern: str
    read: Reader
    beats_pictures: bool = True  # in a folder that has both, if its files are the larger
    also: tuple[str, ...] = ()


def _of_arrays(load: Callable[[Entry], Arrays]) -> Reader:
    return lambda files, request: arrays.read(files, load, request)


IMAGENET = Layout("downsampled ImageNet", r"(?:train_data_batch_\d+|val_data)(?:\.npz)?", imagenet.read)
NPZ = Layout(".npz", r".*\.npz", _of_arrays(numpy_files.npz), beats_pictures=False)
LAYOUTS = (
    Layout("CIFAR-10", r"(?:data_batch_[1-5]|test_batch)(?:\.bin)?", cifar.read_10),
    Layout("CIFAR-100", r"(?:train|test)(?:\.bin)?", cifar.read_100, also=cifar.CLASS_LISTS),
    IMAGENET,
    Layout("SVHN", r"(?:train|test|extra)_32x32\.mat", matlab.read_svhn),
    Layout("idx", r".*idx\d-ubyte(?:\.gz)?", idx.read),
    Layout("Parquet", r"(?!metadata\.).*\.parquet", parquet.read),
    Layout(".npy", r".*\.npy", _of_arrays(lambda entry: {"": numpy_files.npy(entry)}), beats_pictures=False),
    NPZ,
    Layout("HDF5", r".*\.(?:h5|hdf5?)", _of_arrays(hdf5.load), beats_pictures=False),
    Layout("MATLAB", r".*\.mat", matlab.read, beats_pictures=False),
)
"""A file belongs to the first layout whose pattern matches its name, in lower case."""

_ANY = re.compile("|".join(f"({layout.pattern})" for layout in LAYOUTS))


def read(request: Request) -> Source:
    if not (source := read_declared(request)):
        return read_entries(*list_files(request.path), request)
    if not (request.part and request.is_strict):
        return source
    if request.part not in source.splits:
        raise UserError(f"{request.path} has no part {request.part!r}, only {' and '.join(source.splits)}")
    return dataclasses.replace(source, splits={"train": source.splits[request.part]}, facts=None)


def read_declared(request: Request) -> Source | None:
    """Prepared data and the files of a registered reader, which state their own splits."""
    path = request.path
    if not path.exists():
        raise UserError(f"dataset {path} does not exist")
    if (path / listing.MANIFEST).exists():
        return prepared.read(path)
    if not (path.is_file() and (suffix := path.suffix.lower()[1:]) in registry.names("reader")):
        return None
    found = registry.get("reader", suffix)(path)
    if not (parts := {name: Split.of(found[name][0], found[name][1], path, True) for name in SPLITS if name in found}):
        raise UserError(f"{path} has no split named {' or '.join(SPLITS)}")
    request.say_left_out(found.keys() - parts.keys())
    return Source.of(parts, layout=f".{suffix}")


def files_of(path: Path) -> list[str]:
    """The files on disk that reading this path may open."""
    if not path.exists():
        return [str(path)]
    found, _ = list_files(path)
    wanted = path.is_file() or (path / listing.MANIFEST).exists()
    return [str(x) for x in found if wanted or is_readable(x) or archives.is_archive(x)]


def list_files(path: Path, **how: Any) -> tuple[list[Entry], list[str]]:
    """The files that a path stands for, and the names of what was skipped. `how` is for `listing.files_in`."""
    if path.is_dir():
        return (batches, []) if (batches := cifar.find(path)) else listing.files_in(path, **how)
    names = {path.name, *(name for name in idx.companions(path.name) if (path.parent / name).is_file())}
    return listing.on_disk(path.parent, sorted(names)), []


def read_entries(found: list[Entry], skipped: list[str], request: Request) -> Source:
    found = _opened(_without_other_splits(found, request), request)
    if (part := request.part) and (inside := [entry for entry in found if listing.is_in(entry.name, part)]):
        found, request = _opened(inside, request), dataclasses.replace(request, part=None)
    by_layout, images = sorted_by_layout(found)
    candidates = winners(by_layout, images)
    if len(candidates) > 1:
        kinds = " and ".join(f"{x.title} ({by_layout[x][0].name})" for x in candidates)
        raise UserError(f"{request.path} holds {kinds}: name the file or folder of one")
    if not (candidates or images):
        raise UserError(
            f"{request.path} holds no images ({', '.join(image_files.FORMATS)}), and is none of: "
            + ", ".join(layout.title for layout in LAYOUTS)
        )
    layout = candidates[0] if candidates else Layout("image files", "", pictures.read)
    files = [*by_layout[layout], *(x for x in found if x.base in layout.also)] if candidates else images
    if request.part and not candidates:
        raise UserError(f"{request.path} has no folder named {request.part}")
    chosen = set(map(id, files))
    unread = [entry for entry in found if id(entry) not in chosen]
    _account_for(unread, files, request)
    if candidates:
        request.say_left_out(x.name for x in unread if is_readable(x) or archives.is_archive(x))
    elif skipped := sorted([*skipped, *(entry.name.rpartition("/")[2] for entry in unread)]):
        why = "hidden, not images, runs, or links to what is read"
        request.say(f"Skipped {len(skipped)} entries of {request.path} ({why}): {some_of(skipped, 3)}.")
    unused = sorted((entry.name for entry in unread if _may_describe_images(entry)), key=lambda x: x.count("/"))
    lists = (
        entry.name for entry in unread if not request.whole and _may_describe_images(entry) and _lists_splits(entry)
    )
    source = layout.read(files, request)
    return dataclasses.replace(source, layout=layout.title, unused=unused, split_list=next(lists, None))


def is_readable(entry: Entry) -> bool:
    return image_files.is_image(entry) or bool(_ANY.fullmatch(entry.base))


def sorted_by_layout(found: list[Entry]) -> tuple[dict[Layout, list[Entry]], list[Entry]]:
    """Each layout's files, and the pictures."""
    by_layout, images = collections.defaultdict(list), []
    for entry in found:
        if image_files.is_image(entry):
            images.append(entry)
        elif (match := _ANY.fullmatch(entry.base)) and match.lastindex:
            by_layout[LAYOUTS[match.lastindex - 1]].append(entry)
    if NPZ in by_layout and [x.base for x in by_layout.get(IMAGENET, ())] == ["val_data.npz"]:
        by_layout[NPZ] += by_layout.pop(IMAGENET)  # beside other arrays and no shard, it is just a name
    return dict(by_layout), images


def winners(by_layout: dict[Layout, list[Entry]], images: list[Entry]) -> list[Layout]:
    """The layouts that could be the data. With none, the pictures are."""
    named = [layout for layout in by_layout if layout.beats_pictures]
    if not images:
        return named or [*by_layout]
    room = _size(images) if named else 0
    return [layout for layout in named if _size(by_layout[layout]) > room]


def _size(files: list[Entry]) -> int:
    return sum(entry.size for entry in files)


def _without_other_splits(found: list[Entry], request: Request) -> list[Entry]:
    if not request.without:
        return found
    return [entry for entry in found if not any(listing.is_in(entry.name, part) for part in request.without)] or found


def _opened(found: list[Entry], request: Request) -> list[Entry]:
    """Archives are opened where there is nothing else to read. So are those inside them, but no deeper."""
    for _ in range(2):
        packed = [x for x in found if archives.is_archive(x) or (x.base.endswith(".gz") and x.is_at(request.path))]
        if any(map(is_readable, found)) or not packed:
            break
        found = _without_other_splits([*archives.unpacked(packed), *filter(_may_describe_images, found)], request)
    return found


def _account_for(unread: list[Entry], files: list[Entry], request: Request) -> None:
    """Archives and larger files beside what is read may be the data itself, or one of its splits."""
    others = [entry for entry in unread if archives.is_archive(entry) or is_readable(entry)]
    if not others:
        return
    size = _size(files)
    weighty = [entry for entry in others if archives.is_archive(entry) or entry.size > size]
    split_rule.require_accounted([entry.name for entry in weighty], [entry.name for entry in files], request)
    archive = max(filter(archives.is_archive, others), key=lambda entry: entry.size, default=None)
    if (
        archive
        and image_files.is_image(files[0])
        and archive.size > 2 * size
        and request.is_strict
        and not request.whole
    ):
        raise UserError(
            f"either the loose pictures or the larger {archive} could be the data: name one, or add ::whole"
        )


def _lists_splits(entry: Entry) -> bool:
    """By its name, such as `test.txt` or `list_eval_partition.txt`, or by a table's column."""
    found = words.others(entry.base.rpartition(".")[0])
    if found & _SPLIT_LISTS or (
        set(words.splits(entry.base)) - {"train"} and found <= {"list", "files", *words.IMAGES}
    ):
        return True
    if not entry.base.endswith(_TABLES):
        return False
    with entry.reading("a readable table"), entry.open() as file:
        if entry.base.endswith(".parquet"):
            import pyarrow.parquet

            header = " ".join(pyarrow.parquet.read_schema(file).names)
        else:  # UTF-16 has a zero beside each letter
            lines = (gzip.open(file) if entry.base.endswith(".gz") else file).read(2**16).replace(b"\0", b"")  # noqa: SIM115
            top = lines.decode("latin1").strip().splitlines()[:10]  # a title or notes may stand above the header
            header = " ".join([*top[:1], *(cell for line in top for cell in _WORD_IN_A_CELL.findall(line))])
    return not _SPLIT_LISTS.isdisjoint(words.of(header))


def _may_describe_images(entry: Entry) -> bool:
    """Whether it could be a list of the images' splits or labels."""
    if not entry.base.endswith(_NOTES):
        return entry.base.endswith(_TABLES)
    found = words.of(entry.base)
    return "names" not in found and bool(_ABOUT_IMAGES.intersection(found) or words.splits(entry.base))

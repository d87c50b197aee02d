"""Which values the data uses, and how they become the levels of a model with `n_bits`.

Training settles how many low bits are dropped. Every image that the model is given later loses just as many.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pixelcnn import console
from pixelcnn.data.source import Source
from pixelcnn.data.split import Images, Split
from pixelcnn.errors import UserError

_PIECE = 2**20
_MOST_KEPT_BYTES = 2**28


def as_levels(images: Split, n_bits: int, n_codes: int | None = None) -> Split:
    """Arrays from Python hold a model's levels, or its codes."""
    levels = n_codes or 2**n_bits
    if np.iinfo(images.dtype).max >= levels and (highest := values_in([images])[-1]) >= levels:
        if n_codes:
            raise UserError(f"this model's codes are 0 to {n_codes - 1}, and the images reach {highest}")
        raise UserError(
            f"this model's levels are 0 to {2**n_bits - 1}, and the images reach {highest}: "
            f"drop their low bits, as with x >> {max(255, highest).bit_length() - n_bits}"
        )
    return _converted(images, (levels - 1).bit_length())


def as_codes(source: Source, n_codes: int, where: object) -> Source:
    if any(split.names is not None or split.shape[2] != 1 for split in source.splits.values()):
        raise UserError(f"n_codes takes arrays of integers, (N,H,W) or (N,H,W,1), and {where} holds pictures")
    if (highest := source.values[-1]) >= n_codes:
        raise UserError(f"{where} has the code {highest}, and with n_codes={n_codes} the codes are 0 to {n_codes - 1}")
    return stored_for(source, (n_codes - 1).bit_length(), where)


def values_in(splits: Sequence[Split], kept: dict[int, np.ndarray] | None = None) -> list[int]:
    """In order. The search ends once it has found both ends of the range and two neighbours: the rest tells us nothing.

    `kept` receives the first images that are read, by their index.
    """
    used, room = np.zeros(max(np.iinfo(split.dtype).max for split in splits) + 1, bool), _MOST_KEPT_BYTES
    for split in splits:
        indices = iter(split.indices)
        for chunk in split.chunks(_PIECE):
            if kept is not None and (room := room - chunk.nbytes) >= 0:
                kept.update((int(next(indices)), image) for image in chunk)
            values = chunk.ravel()
            for start in range(0, len(values), _PIECE):
                used[values[start : start + _PIECE]] = True
            if used[0] and used[-1] and (used[:-1] & used[1:]).any():
                return np.flatnonzero(used).tolist()
    return np.flatnonzero(used).tolist()


def with_pixel_values(source: Source) -> Source:
    """With its `values`. Picture files that this decodes are not decoded again."""
    if source.values:
        return source
    splits, kept = [*source.splits.values()][::-1], dict[int, np.ndarray]()
    if any(split.names is None or split.read is not splits[0].read for split in splits):
        return dataclasses.replace(source, values=values_in(splits))

    def read(indices: np.ndarray) -> Images:
        missing = np.array([index for index in indices.tolist() if index not in kept], int)
        fresh = iter(splits[0].read(missing) if len(missing) else ())
        return np.stack([kept[index] if index in kept else next(fresh) for index in indices.tolist()])

    source = dataclasses.replace(source, values=values_in(splits, kept))
    return source.map(lambda split: dataclasses.replace(split, read=read))


def stored_for(source: Source, n_bits: int | None, where: object) -> Source:
    """As uint8 for a model of up to 8 bits, and as uint16 for a deeper one. With no model, as the values need."""
    is_deep = any(split.dtype == np.uint16 for split in source.splits.values())
    from_deep_files, values = bool(source.file_kinds.get("16-bit")), source.values
    if n_bits is None:
        n_bits = 16 if is_deep and (from_deep_files or values[-1] > 255) else 8
    if n_bits > 8 and from_deep_files and not is_deep:
        raise UserError(f"{where} holds only the high byte of 16-bit files: prepare it again, from grey ones alone")
    shift = 8 if n_bits <= 8 and is_deep and from_deep_files else 0
    if n_bits <= 8 and values[-1] >> shift > 255:
        raise UserError(
            f"{where} has values up to {values[-1]}, and pixels are 0 to 255 at n_bits={n_bits}: "
            f"a model with n_bits={values[-1].bit_length()} keeps every bit"
        )
    if shift:
        console.say(f"Keeping only the high byte of the 16-bit values in {where}.")
    facts = source.facts if is_deep == (n_bits > 8) else None  # their hashes are of the other type
    source = dataclasses.replace(source, values=sorted({value >> shift for value in values}), facts=facts)
    return source.map(lambda split: _converted(split, n_bits, shift))


def _converted(split: Split, n_bits: int, shift: int = 0) -> Split:
    dtype = np.uint16 if n_bits > 8 else np.uint8
    if split.dtype == dtype:
        return split
    return dataclasses.replace(split, read=lambda indices: (split.read(indices) >> shift).astype(dtype), dtype=dtype)


def require_full_depth(source: Source, where: object) -> None:
    """Refuses 16-bit files whose high byte, which is what was read, is not on the scale of 8-bit pixels."""
    deep, images = source.deep_files, source.count
    if not source.file_kinds.get("16-bit") or any(split.dtype == np.uint16 for split in source.splits.values()):
        return
    if deep and len(deep) < images and (highest := values_in([deep])[-1]) < 64:
        other = next(x[~own] for x in source.splits.values() if not (own := np.isin(x.indices, deep.indices)).all())
        raise UserError(
            f"{where} mixes 8-bit files, such as {other.name(0)}, with {12 if highest < 16 else 14}-bit values, or "
            f"smaller ones, in 16-bit files, such as {deep.name(0)}: save them all with one depth"
        )
    if source.values[-1] < 16:
        raise UserError(
            f"{where} has 12-bit values, or smaller ones, in 16-bit files. Their high byte, which is what a model of "
            f"up to 8 bits reads, is at most {source.values[-1]}: train with --n_bits=12, or stretch them to 16 bits"
        )


def in_levels(source: Source, n_bits: int, dropped: int | None, where: object) -> Source:
    """Says how the values become levels. `dropped` is the number of low bits that they lose, if that is settled."""
    highest = source.values[-1]
    if dropped is None:
        # Data that fits is taken as it is. Other data has 8 bits, or as many more as its highest value needs.
        dropped = 0 if highest < 2**n_bits else max(8, highest.bit_length()) - n_bits
    else:
        _require_within(highest, n_bits, dropped, where)
    if n_bits != 8:
        _say_how(n_bits, dropped, where)
    _warn_if_unsuited(source, n_bits, dropped, where)
    return source.map(lambda split: dataclasses.replace(split, dropped_bits=dropped))


def _say_how(n_bits: int, dropped: int, where: object) -> None:
    what = f"lose their low {dropped} bits" if dropped else "are taken as they are"
    console.say(f"n_bits={n_bits}: the values of {where} {what}, which leaves 0 to {2**n_bits - 1}.")


def _require_within(highest: int, n_bits: int, dropped: int, where: object) -> None:
    top = 2 ** (n_bits + dropped) - 1
    if highest > top:
        raise UserError(
            f"the values of {where} reach {highest}, and those of the model's training data are 0 to {top}: "
            f"bring them to that scale, as with x >> {(max(255, highest)).bit_length() - n_bits - dropped}"
        )
    if dropped and highest < 2**n_bits:
        console.warn(
            f"the values of {where} are read on the scale of the model's training data, 0 to {top}: "
            f"if they are its levels, 0 to {2**n_bits - 1}, pass x << {dropped}"
        )


def _warn_if_unsuited(source: Source, n_bits: int, dropped: int, where: object) -> None:
    values, top = source.values, 2**n_bits - 1
    lowest, highest = values[0] >> dropped, values[-1] >> dropped
    step = int(np.diff(values).min()) >> dropped if len(values) > 1 else 1
    if n_bits > 1 and 2 * (highest - lowest) <= top:
        low_byte = 8 if n_bits <= 8 and source.file_kinds.get("16-bit") else 0
        needed = max(1, highest.bit_length())
        remedy = f": a model with n_bits={needed + low_byte} suits it" * (needed < n_bits and not dropped)
        console.warn(f"{where} uses only the levels {lowest} to {highest} of 0 to {top}{remedy}")
    elif step > 1:
        needed = max(1, round(np.log2(top / step + 1)))
        console.warn(f"the levels in {where} are at least {step} apart: a model with n_bits={needed} suits it")
    if jpeg_files := source.file_kinds.get("jpeg"):
        console.warn(
            f"{jpeg_files:,} of the images in {where} are JPEG files, which have already lost detail, "
            "so scores on them are not comparable with published ones"
        )

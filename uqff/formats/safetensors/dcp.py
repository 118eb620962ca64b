"""PyTorch's distributed checkpoints: each file holds pieces of tensors, and says where their corners lie."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uqff import limits
from uqff.core.view import UNIT, View, join
from uqff.errors import (
    Findings,
    InvalidError,
    MalformedError,
    UnsupportedError,
    locate_errors,
    quote,
)
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.reading import Container
from uqff.formats.safetensors.tiling import (
    Box,
    Cell,
    NoTilingError,
    common,
    flat_boxes,
    format_box,
    tile,
)
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.floats import split_range
from uqff.records.families import Slot
from uqff.storage.buffers import Bytes, allocate
from uqff.storage.source import Span

SHARDING = "DCP_SHARDING_INFO"
RANK_FILE = re.compile(r"shard-(?P<rank>[0-9]{5,})-(?!of-)(?P<group>.*)\.safetensors", re.S)
"""torch's names. They count ranks from 1."""


def name_rank_file(rank: int) -> str:
    return f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"


def make_sharding_metadata(corners: Mapping[str, Sequence[int]]) -> dict[str, str]:
    info = {name: {"saved_offsets": list(corners[name])} for name in sorted(corners)}
    return {"format": "pt", "DCP_VERSION": "1.0", SHARDING: json.dumps(info)}


def has_sharding(container: Container) -> bool:
    return SHARDING in (container.metadata or {})


class RankPiece(NamedTuple):
    slot: Slot
    box: Box

    @property
    def file(self) -> str:
        return self.slot.span.source.name


def read_pieces(container: Container) -> Iterator[tuple[str, RankPiece]]:
    """Without sharding info a file's pieces lie at the origin, as torch reads them."""
    file, text = container.source.name, (container.metadata or {}).get(SHARDING)
    with locate_errors(file):
        info = None if text is None else parse_object(text, SHARDING)
    for name, slot in container.entries.items():
        entry = {"saved_offsets": [0] * len(slot.shape)} if info is None else info.get(name)
        corner = entry.get("saved_offsets") if isinstance(entry, dict) else None
        if not (
            isinstance(corner, list)
            and len(corner) == len(slot.shape)
            and all(type(at) is int and 0 <= at < 2**64 for at in corner)
        ):
            message = f"{SHARDING} must give it {len(slot.shape)} unsigned saved_offsets, and has {quote(entry, 60)}"
            raise MalformedError("dcp-sharding", message, file=file, tensor=name)
        yield (
            name,
            RankPiece(
                slot,
                tuple((at, at + length) for at, length in zip(corner, slot.shape, strict=True)),
            ),
        )


def _extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def _within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(
        slice(start - at, stop - at) for (start, stop), (at, _) in zip(box, outer, strict=True)
    )


class Joined(View):
    """Pieces that tile a tensor. The boxes of `pieces` and `tiling` count the last axis in the codec's blocks."""

    __slots__ = ("pieces", "tiling")

    def __init__(
        self, shape: Shape, pieces: Sequence[RankPiece], tiling: Cell, file: str, name: str
    ) -> None:
        super().__init__(shape, Dense(pieces[0].slot.dtype), file, name)
        self.pieces, self.tiling = pieces, tiling

    def _read(self, box: Box) -> Bytes:
        step = self.dtype.nbytes(self.codec.block_size)
        out = allocate(math.prod(_extent(box)) * step)
        target = out.view(f"V{step}").reshape(_extent(box))
        for holder in sorted({cell.holder for cell in self.tiling.touching(box)}):
            (_, _, (source, offset, _)), whole = self.pieces[holder]
            shared, first = common(box, whole), 0
            # What a piece shares with a flat range is a flat range of that piece, so one read serves.
            for (start, _), (low, high) in zip(shared, whole, strict=True):
                first = first * (high - low) + start - low
            if shared == box:
                source.read_into(offset + first * step, out)
            else:
                data = source.read(offset + first * step, math.prod(_extent(shared)) * step)
                target[_within(shared, box)] = data.view(target.dtype).reshape(_extent(shared))
        return out

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        return {
            DATA: join(
                [self._read(box) for box in flat_boxes(_extent(self.tiling.region), start, stop)]
            )
        }


def _same_bytes(one: Span, other: Span) -> bool:
    runs = ((start, stop - start) for start, stop in split_range(one.nbytes, UNIT))
    return all(
        np.array_equal(
            one.source.read(one.offset + at, nbytes), other.source.read(other.offset + at, nbytes)
        )
        for at, nbytes in runs
    )


def _overlap(region: Box, one: RankPiece, other: RankPiece, verb: str = "hold") -> InvalidError:
    message = f"this file and {one.file} both {verb} {format_box(region)}; remove the files of any other save from the folder"
    return InvalidError("dcp-overlap", message, file=other.file)


def _distinct(pieces: Sequence[RankPiece]) -> list[RankPiece]:
    """Leave out empty pieces, and replicas that equal another byte for byte."""
    kept: dict[Box, RankPiece] = {}
    for piece in pieces:
        first = kept.setdefault(piece.box, piece)
        if first is not piece and not _same_bytes(first.slot.span, piece.slot.span):
            raise _overlap(piece.box, first, piece, "hold, with different values,")
    return [kept[box] for box in sorted(kept) if kept[box].slot.span.nbytes]


def _check_alike(pieces: Sequence[RankPiece]) -> None:
    first = pieces[0]
    for piece in pieces:
        if (piece.slot.dtype, len(piece.box)) != (first.slot.dtype, len(first.box)):
            here, there = (
                f"{format_box(each.box)} is {each.slot.dtype.name}" for each in (piece, first)
            )
            message = f"its piece {here}, and in {first.file} the piece {there}; they need one dtype and rank"
            raise InvalidError("dcp-pieces-agree", message, file=piece.file)


def _in_blocks(pieces: list[RankPiece], shape: Shape, size: int) -> tuple[list[RankPiece], Shape]:
    """For types under 8 bits. Along the last axis torch counts their bytes and the header their elements."""
    if shape[-1] % size or any(piece.box[-1] != (0, shape[-1]) for piece in pieces):
        raise UnsupportedError(
            "type-known", "elements under 8 bits can be joined only in whole rows of whole bytes"
        )
    width = shape[-1] // size
    return [RankPiece(slot, (*box[:-1], (0, width))) for slot, box in pieces], (*shape[:-1], width)


def _join(
    name: str,
    folder: str,
    found: Sequence[RankPiece],
    tilings: dict[tuple[Shape, tuple[Box, ...]], Cell],
) -> View:
    _check_alike(found)
    shape = tuple(
        max(stop for _, stop in axis) for axis in zip(*(piece.box for piece in found), strict=True)
    )
    limits.check_shape(shape)
    pieces, size = _distinct(found), Dense(found[0].slot.dtype).block_size
    if 0 in shape or (len(pieces) == 1 and pieces[0].slot.shape == shape):
        return (pieces or found)[0].slot._replace(shape=shape).view(name)
    pieces, grid = (pieces, shape) if size == 1 else _in_blocks(pieces, shape, size)
    boxes = tuple(piece.box for piece in pieces)
    try:
        if (key := (grid, boxes)) not in tilings:  # a model's blocks are all cut alike
            tilings[key] = tile(grid, boxes)
    except NoTilingError as fault:
        region = fault.region if size == 1 else (*fault.region[:-1], (0, shape[-1]))
        if fault.holders:
            raise _overlap(region, pieces[fault.holders[0]], pieces[fault.holders[1]]) from None
        message = f"no piece holds {format_box(region)} of {list(shape)}; put the files of every rank into the folder"
        raise InvalidError("dcp-gap", message) from None
    return Joined(shape, pieces, tilings[key], folder, name)


def join_pieces(
    containers: Sequence[Container], folder: str, findings: Findings
) -> dict[str, View]:
    limits.DCP_PIECES.check(sum(len(container.entries) for container in containers), file=folder)
    found: dict[str, list[RankPiece]] = defaultdict(list)
    for container in containers:
        with findings.guard():
            for name, piece in read_pieces(container):
                found[name].append(piece)
    views: dict[str, View] = {}
    tilings: dict[tuple[Shape, tuple[Box, ...]], Cell] = {}
    for name in sorted(found):
        with findings.guard(folder, name):
            views[name] = _join(name, folder, found[name], tilings)
    return views

"""Joining the pieces of a distributed checkpoint into whole tensors, as lazy views.

No file states the shape of a whole tensor, so it is taken to be the smallest that contains all the
pieces. They must fill that shape exactly. Two pieces may fill the same box only if they are
replicas, which are equal byte for byte.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from uqff import limits
from uqff.core.view import UNIT, FileOffset, View, join
from uqff.errors import Findings, InvalidError, UnsupportedError
from uqff.formats.safetensors.dcp import RankPiece, read_pieces
from uqff.formats.safetensors.reading import Container
from uqff.formats.safetensors.tiling import (
    Box,
    Cell,
    NoTilingError,
    cover_flat_range,
    format_box,
    intersect,
    measure_box,
    tile,
)
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.floats import split_range
from uqff.storage.buffers import Bytes, allocate
from uqff.storage.source import Span

_TilingCache: TypeAlias = dict[tuple[Shape, tuple[Box, ...]], Cell]
"""The tilings found so far. Each transformer block of a model is cut alike, so most are reused."""


def _make_slices(box: Box, outer: Box) -> tuple[slice, ...]:
    """Return the index that selects `box` from an array that holds `outer`."""
    return tuple(
        slice(start - origin, stop - origin)
        for (start, stop), (origin, _) in zip(box, outer, strict=True)
    )


def _find_flat_start(box: Box, outer: Box) -> int:
    """Return the position of the first element of `box` in the flattened array of `outer`."""
    position = 0
    for (start, _), (outer_start, outer_stop) in zip(box, outer, strict=True):
        position = position * (outer_stop - outer_start) + start - outer_start
    return position


class Joined(View):
    """A whole tensor that is read from its pieces.

    The boxes of `pieces` and `tiling` count the last axis in the codec's blocks. A block is one
    element, except for the types under 8 bits.
    """

    __slots__ = ("pieces", "tiling")

    def __init__(
        self, shape: Shape, pieces: Sequence[RankPiece], tiling: Cell, file: str, name: str
    ) -> None:
        super().__init__(shape, Dense(pieces[0].slot.dtype), file, name)
        self.pieces = pieces
        self.tiling = tiling

    def locate_value(self, position: int) -> FileOffset | None:
        block = position // self.codec.block_size
        [box] = cover_flat_range(measure_box(self.tiling.region), block, block + 1)
        piece = self.pieces[next(iter(self.tiling.find_leaves(box))).holder]
        within = _find_flat_start(box, piece.box) * self.dtype.nbytes(self.codec.block_size)
        return FileOffset(piece.file, piece.slot.span.offset + within)

    def _read_box(self, box: Box) -> Bytes:
        """Read a box that is one unbroken range of the flattened tensor."""
        block_nbytes = self.dtype.nbytes(self.codec.block_size)
        shape = measure_box(box)
        out = allocate(math.prod(shape) * block_nbytes)
        blocks = out.view(f"V{block_nbytes}").reshape(shape)
        for holder in sorted({cell.holder for cell in self.tiling.find_leaves(box)}):
            piece = self.pieces[holder]
            source, piece_offset, _ = piece.slot.span
            # What a piece shares with such a box is unbroken in the piece too, so one read serves.
            shared = intersect(box, piece.box)
            offset = piece_offset + _find_flat_start(shared, piece.box) * block_nbytes
            if shared == box:
                source.read_into(offset, out)
            else:
                shared_shape = measure_box(shared)
                data = source.read(offset, math.prod(shared_shape) * block_nbytes)
                blocks[_make_slices(shared, box)] = data.view(blocks.dtype).reshape(shared_shape)
        return out

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        boxes = cover_flat_range(measure_box(self.tiling.region), start, stop)
        return {DATA: join([self._read_box(box) for box in boxes])}


def _have_same_bytes(one: Span, other: Span) -> bool:
    for start, stop in split_range(one.nbytes, UNIT):
        one_chunk = one.source.read(one.offset + start, stop - start)
        other_chunk = other.source.read(other.offset + start, stop - start)
        if not np.array_equal(one_chunk, other_chunk):
            return False
    return True


def _make_overlap_error(
    region: Box, one: RankPiece, other: RankPiece, verb: str = "hold"
) -> InvalidError:
    message = (
        f"this file and {one.file} both {verb} {format_box(region)}; "
        "remove the files of any other save from the folder"
    )
    return InvalidError("dcp-overlap", message, file=other.file)


def _drop_redundant_pieces(pieces: Sequence[RankPiece]) -> list[RankPiece]:
    """Leave out empty pieces and replicas, and sort the others by their boxes."""
    by_box: dict[Box, RankPiece] = {}
    for piece in pieces:
        first = by_box.setdefault(piece.box, piece)
        if first is not piece and not _have_same_bytes(first.slot.span, piece.slot.span):
            raise _make_overlap_error(piece.box, first, piece, "hold, with different values,")
    return [by_box[box] for box in sorted(by_box) if by_box[box].slot.span.nbytes]


def _describe_piece(piece: RankPiece) -> str:
    return f"{format_box(piece.box)} is {piece.slot.dtype.name}"


def _check_pieces_agree(pieces: Sequence[RankPiece]) -> None:
    first = pieces[0]
    for piece in pieces:
        if piece.slot.dtype != first.slot.dtype or len(piece.box) != len(first.box):
            message = (
                f"its piece {_describe_piece(piece)}, "
                f"and in {first.file} the piece {_describe_piece(first)}; "
                "they need one dtype and rank"
            )
            raise InvalidError("dcp-pieces-agree", message, file=piece.file)


def _find_whole_shape(pieces: Sequence[RankPiece]) -> Shape:
    ranges_by_axis = zip(*(piece.box for piece in pieces), strict=True)
    return tuple(max(stop for _, stop in ranges) for ranges in ranges_by_axis)


def _count_rows_in_blocks(
    pieces: list[RankPiece], shape: Shape, block_size: int
) -> tuple[list[RankPiece], Shape]:
    """Restate the pieces and shape of a type under 8 bits, with the last axis counted in blocks.

    Along that axis torch's corners count bytes, while the header counts elements. So such pieces
    can be joined only if each holds whole rows.
    """
    row_length = shape[-1]
    if row_length % block_size or any(piece.box[-1] != (0, row_length) for piece in pieces):
        message = "elements under 8 bits can be joined only in whole rows of whole bytes"
        raise UnsupportedError("type-known", message)
    row_blocks = row_length // block_size
    restated = [RankPiece(slot, (*box[:-1], (0, row_blocks))) for slot, box in pieces]
    return restated, (*shape[:-1], row_blocks)


def _explain_tiling_fault(
    fault: NoTilingError, pieces: Sequence[RankPiece], shape: Shape, block_size: int
) -> InvalidError:
    region = fault.region
    if block_size > 1:  # messages count in elements, and these pieces hold whole rows
        region = (*region[:-1], (0, shape[-1]))
    if fault.holders:
        one, other = fault.holders
        return _make_overlap_error(region, pieces[one], pieces[other])
    message = (
        f"no piece holds {format_box(region)} of {list(shape)}; "
        "put the files of every rank into the folder"
    )
    return InvalidError("dcp-gap", message)


def _join_tensor(
    name: str, folder: str, all_pieces: Sequence[RankPiece], tilings: _TilingCache
) -> View:
    _check_pieces_agree(all_pieces)
    shape = _find_whole_shape(all_pieces)
    limits.check_shape(shape)
    pieces = _drop_redundant_pieces(all_pieces)
    if 0 in shape:
        return all_pieces[0].slot._replace(shape=shape).view(name)
    if len(pieces) == 1 and pieces[0].slot.shape == shape:
        return pieces[0].slot.view(name)

    block_size = Dense(all_pieces[0].slot.dtype).block_size
    shape_in_blocks = shape
    if block_size > 1:
        pieces, shape_in_blocks = _count_rows_in_blocks(pieces, shape, block_size)
    boxes = tuple(piece.box for piece in pieces)
    tiling = tilings.get((shape_in_blocks, boxes))
    if tiling is None:
        try:
            tiling = tile(shape_in_blocks, boxes)
        except NoTilingError as fault:
            raise _explain_tiling_fault(fault, pieces, shape, block_size) from None
        tilings[shape_in_blocks, boxes] = tiling
    return Joined(shape, pieces, tiling, folder, name)


def join_pieces(
    containers: Sequence[Container], folder: str, findings: Findings
) -> dict[str, View]:
    """Return the whole tensors that the ranks' files in `folder` hold, sorted by name."""
    piece_count = sum(len(container.entries) for container in containers)
    limits.DCP_PIECES.check(piece_count, file=folder)
    pieces_by_name: dict[str, list[RankPiece]] = defaultdict(list)
    for container in containers:
        with findings.guard():
            for name, piece in read_pieces(container):
                pieces_by_name[name].append(piece)
    views: dict[str, View] = {}
    tilings: _TilingCache = {}
    for name in sorted(pieces_by_name):
        with findings.guard(folder, name):
            views[name] = _join_tensor(name, folder, pieces_by_name[name], tilings)
    return views

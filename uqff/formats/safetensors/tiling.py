"""Boxes that must fill a shape exactly. One tree of cuts both proves that and finds the boxes that a read touches."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from uqff import limits
from uqff.quant.codec import Shape

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""


def format_box(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def common(one: Box, other: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


class NoTilingError(Exception):
    """Two boxes, the `holders`, share `region`; or there are no holders, and no box covers it."""

    def __init__(self, region: Box, holders: Sequence[int] = ()) -> None:
        self.region, self.holders = region, holders


@dataclass(slots=True)
class Cell:
    """A region. It lies within the box numbered `holder`, or is cut along `axis` into `cells`."""

    region: Box
    holder: int = -1
    axis: int = 0
    cuts: list[int] = field(default_factory=list)
    cells: list["Cell"] = field(default_factory=list)

    def touching(self, box: Box) -> Iterator["Cell"]:
        """The uncut cells that share something with `box`."""
        waiting = [self]
        while waiting:
            cell = waiting.pop()
            if not cell.cells:
                yield cell
                continue
            start, stop = box[cell.axis]
            waiting += cell.cells[
                bisect.bisect_right(cell.cuts, start) : bisect.bisect_left(cell.cuts, stop) + 1
            ]


def _clean_cuts(spans: list[tuple[int, int]], low: int, high: int) -> list[int]:
    """The edges between `low` and `high` that run through no span."""
    cuts, reach = set(), low
    for start, stop in sorted(spans):
        if start >= reach:
            cuts |= {reach, start}
        reach = max(reach, stop)
    return sorted(cut for cut in cuts | {reach} if low < cut < high)


def _choose_cuts(region: Box, boxes: list[Box]) -> tuple[int, list[int]]:
    """An axis and where to cut it. There are no cuts if every box covers all of the region."""
    columns = [[box[axis] for box in boxes] for axis in range(len(region))]
    choices = [_clean_cuts(spans, *bounds) for spans, bounds in zip(columns, region, strict=True)]
    interlocked = not any(
        choices
    )  # as in a pinwheel; the boxes that a cut runs through go to both sides
    if interlocked:
        pairs = zip(columns, region, strict=True)
        choices = [
            sorted({at for span in spans for at in span if low < at < high})
            for spans, (low, high) in pairs
        ]
    axis, cuts = max(enumerate(choices), key=lambda choice: len(choice[1]), default=(0, []))
    return axis, cuts[len(cuts) // 2 :][:1] if interlocked else cuts


def tile(shape: Shape, boxes: Sequence[Box]) -> Cell:
    """Arrange boxes, none of them empty, that lie within `shape`. A grid takes one pass for each axis that it cuts."""
    root = Cell(tuple((0, length) for length in shape))
    waiting, visits = [(root, list(range(len(boxes))))], 0
    while waiting:
        cell, members = waiting.pop()
        if not members:
            raise NoTilingError(cell.region)
        if len(members) == 1 and common(boxes[members[0]], cell.region) == cell.region:
            cell.holder = members[0]
            continue
        visits += len(members)
        limits.DCP_PASSES.check(visits // len(boxes))
        cell.axis, cell.cuts = axis, cuts = _choose_cuts(
            cell.region, [boxes[member] for member in members]
        )
        if not cuts:
            raise NoTilingError(common(boxes[members[0]], boxes[members[1]]), members[:2])
        before, (low, high), after = cell.region[:axis], cell.region[axis], cell.region[axis + 1 :]
        cell.cells = [
            Cell((*before, span, *after)) for span in zip([low, *cuts], [*cuts, high], strict=True)
        ]
        shares: list[list[int]] = [[] for _ in cell.cells]
        for member in members:
            start, stop = boxes[member][axis]
            for share in shares[
                bisect.bisect_right(cuts, start) : bisect.bisect_left(cuts, stop) + 1
            ]:
                share.append(member)
        waiting += reversed(list(zip(cell.cells, shares, strict=True)))
    return root


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover a range of the flattened shape, in order. Each box spans one index, then a range, then whole axes."""
    strides = [1]
    for length in reversed(shape[1:]):
        strides.insert(0, strides[0] * length)
    while start < stop:
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and start + stride <= stop
        )
        corner = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        count = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        extent = [*[1] * axis, count, *shape[axis + 1 :]]
        yield tuple((at, at + length) for at, length in zip(corner, extent, strict=True))
        start += count * strides[axis]

"""The geometry of boxes that must *tile* a shape: fill it with no gap and no overlap.

`tile` cuts the shape again and again, until each region lies within one box. The resulting tree
proves that the boxes tile the shape, and later finds the boxes that a read touches without
looking at all the others.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from uqff import limits
from uqff.quant.codec import Shape

Range: TypeAlias = tuple[int, int]
"""A start and a stop along one axis. The stop is not included."""

Box: TypeAlias = tuple[Range, ...]
"""A range for each axis."""


def make_box(corner: Sequence[int], shape: Sequence[int]) -> Box:
    """Return the box of this shape whose first element has the index `corner`."""
    return tuple((start, start + length) for start, length in zip(corner, shape, strict=True))


def measure_box(box: Box) -> Shape:
    """Return the shape of a box."""
    return tuple(stop - start for start, stop in box)


def format_box(box: Box) -> str:
    """Write a box as numpy would index it, such as `[0:2, 4:8]`."""
    ranges = ", ".join(f"{start}:{stop}" for start, stop in box)
    return f"[{ranges}]"


def intersect(one: Box, other: Box) -> Box:
    """Return the box that two overlapping boxes share."""
    return tuple(
        (max(start, other_start), min(stop, other_stop))
        for (start, stop), (other_start, other_stop) in zip(one, other, strict=True)
    )


class NoTilingError(Exception):
    """The boxes do not tile the shape.

    If there are `holders`, they are the numbers of two boxes that overlap in `region`. Otherwise
    no box covers `region`.
    """

    def __init__(self, region: Box, holders: Sequence[int] = ()) -> None:
        self.region = region
        self.holders = holders


@dataclass(slots=True)
class Cell:
    """A node in the tree of cuts.

    A leaf's region lies within one box, whose number is `holder`. Any other cell is cut along
    `axis`, at the sorted positions `cuts`, into its `children`.
    """

    region: Box
    holder: int = -1
    axis: int = 0
    cuts: list[int] = field(default_factory=list)
    children: list["Cell"] = field(default_factory=list)

    def cut(self, axis: int, cuts: list[int]) -> None:
        """Divide this cell into children."""
        self.axis, self.cuts = axis, cuts
        before, after = self.region[:axis], self.region[axis + 1 :]
        start, stop = self.region[axis]
        ranges = itertools.pairwise([start, *cuts, stop])
        self.children = [Cell((*before, child_range, *after)) for child_range in ranges]

    def select_children(self, box: Box) -> slice:
        """Return the slice of `children` that `box` reaches into."""
        start, stop = box[self.axis]
        return slice(bisect.bisect_right(self.cuts, start), bisect.bisect_left(self.cuts, stop) + 1)

    def find_leaves(self, box: Box) -> Iterator["Cell"]:
        """Yield the leaves that overlap `box`."""
        pending = [self]
        while pending:
            cell = pending.pop()
            if cell.children:
                pending += cell.children[cell.select_children(box)]
            else:
                yield cell


def _find_clean_cuts(ranges: list[Range], bounds: Range) -> list[int]:
    """Return the ends of ranges that lie inside `bounds` and inside no other range."""
    low, high = bounds
    cuts = set()
    covered_up_to = low
    for start, stop in sorted(ranges):
        if start >= covered_up_to:
            cuts |= {covered_up_to, start}
        covered_up_to = max(covered_up_to, stop)
    cuts.add(covered_up_to)
    return sorted(cut for cut in cuts if low < cut < high)


def _find_all_cuts(ranges: list[Range], bounds: Range) -> list[int]:
    """Return the ends of ranges that lie inside `bounds`."""
    low, high = bounds
    return sorted({end for ends in ranges for end in ends if low < end < high})


def _choose_cuts(region: Box, boxes: list[Box]) -> tuple[int, list[int]]:
    """Choose an axis, and where to cut it. There are no cuts if every box covers the region."""
    ranges_by_axis = [[box[axis] for box in boxes] for axis in range(len(region))]
    clean_cuts = list(map(_find_clean_cuts, ranges_by_axis, region))
    if any(clean_cuts):
        cuts = max(clean_cuts, key=len)
        return clean_cuts.index(cuts), cuts

    # The boxes interlock, as in a pinwheel, so any cut runs through some of them. Those then count
    # on both sides, which is why only one cut is made, in the middle.
    all_cuts = list(map(_find_all_cuts, ranges_by_axis, region))
    if any(all_cuts):
        cuts = max(all_cuts, key=len)
        return all_cuts.index(cuts), [cuts[len(cuts) // 2]]
    return 0, []


def tile(shape: Shape, boxes: Sequence[Box]) -> Cell:
    """Build the tree of cuts for boxes that lie within `shape` and are not empty.

    A regular grid takes one pass over the boxes for each axis along which it is cut.

    Raises:
        NoTilingError: The boxes leave a gap, or two of them overlap.
        LimitError: The boxes interlock so much that it would take too many passes.
    """
    root = Cell(tuple((0, length) for length in shape))
    # Each pending cell comes with its members: the numbers of the boxes that reach into it.
    pending = [(root, list(range(len(boxes))))]
    visits = 0
    while pending:
        cell, members = pending.pop()
        if not members:
            raise NoTilingError(cell.region)
        if len(members) == 1 and intersect(boxes[members[0]], cell.region) == cell.region:
            cell.holder = members[0]
            continue
        visits += len(members)
        limits.DCP_PASSES.check(visits // len(boxes))

        axis, cuts = _choose_cuts(cell.region, [boxes[member] for member in members])
        if not cuts:
            one, other = members[:2]
            raise NoTilingError(intersect(boxes[one], boxes[other]), [one, other])
        cell.cut(axis, cuts)
        members_by_child: list[list[int]] = [[] for _ in cell.children]
        for member in members:
            for child_members in members_by_child[cell.select_children(boxes[member])]:
                child_members.append(member)
        # The last is taken first, so this order reports the fault that is nearest to the origin.
        pending += reversed(list(zip(cell.children, members_by_child, strict=True)))
    return root


def cover_flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the boxes that cover a range of the flattened shape, in order.

    Each box is itself an unbroken range of the flattened shape. It has a single index in its first
    axes, then a range in one axis, and all of each axis after that.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        # Take the outermost axis along which at least one whole step starts here and fits.
        axis = next(
            axis
            for axis, stride in enumerate(strides)
            if start % stride == 0 and start + stride <= stop
        )
        corner = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        steps = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield make_box(corner, (1,) * axis + (steps,) + shape[axis + 1 :])
        start += steps * strides[axis]

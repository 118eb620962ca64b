"""Views that move values without changing them: picking rows, joining tensors and transposing.

Quantized blocks move as they are wherever the type allows it, and the result keeps that type.
Where it does not, the result holds the decoded values as float32. A caller that needs the blocks
kept must therefore look at the result's codec.
"""

import bisect
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from uqff.core.recode import decode_view, recode
from uqff.core.view import UNIT, Derived, FileOffset, View, join
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.quant.floats import divide_up, slice_elements
from uqff.storage.buffers import Bytes, allocate

Indices: TypeAlias = NDArray[np.int64]

_FEW_READS = 7
"""Up to so many runs of rows are read one by one, even if they lie close together."""

_PANEL_UNITS = 8
"""How many units of work a panel of transposed rows holds."""

_FEW_VALUES = 64
"""Up to so many values of a transposed row are read without making a panel."""

_CHEAP_TO_SKIP = 4096
"""Reading fewer unwanted values than this in each row costs less than one read for each row."""

_MOST_ROWS_AT_ONCE = 256
"""The most rows that are transposed in one step."""


class Rows(Derived):
    """A selection of another view's rows, in any order.

    Both views are seen as matrices whose rows hold `width` values, whatever their shapes are.

    Args:
        base: The view to take rows from.
        shape: The shape of the result.
        width: How many values a row holds.
        pick: A function from the numbers of rows in the result to their numbers in `base`.
    """

    __slots__ = ("blocks_per_row", "pick")

    def __init__(
        self, base: View, shape: Shape, width: int, pick: Callable[[Indices], Indices]
    ) -> None:
        if not base.codec.can_move_rows(width):
            base = recode(base, Dense(F32))
        super().__init__(base, shape, base.codec)
        self.pick = pick
        self.blocks_per_row = width // self.codec.block_size

    def locate_value(self, position: int) -> FileOffset | None:
        width = self.blocks_per_row * self.codec.block_size
        row, column = divmod(position, width)
        [base_row] = self.pick(np.array([row], np.int64)).tolist()
        return self.base.locate_value(base_row * width + column)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return self.base.read_blocks(0, 0)
        first_row = start // self.blocks_per_row
        base_rows = self.pick(np.arange(first_row, divide_up(stop, self.blocks_per_row)))
        # From here on, blocks are counted from the start of the first row.
        origin = first_row * self.blocks_per_row
        start, stop = start - origin, stop - origin
        # A run is a stretch of rows that also follow each other in the base.
        jumps = (np.flatnonzero(np.diff(base_rows) != 1) + 1).tolist()
        runs = list(itertools.pairwise([0, *jumps, len(base_rows)]))
        low, high = int(base_rows.min()), int(base_rows.max()) + 1
        lie_close = high - low <= 2 * len(base_rows)
        if len(runs) > _FEW_READS and lie_close:
            return self._read_shuffled(base_rows, low, high, start, stop)
        return self._read_runs(base_rows, runs, start, stop)

    def _read_shuffled(
        self, base_rows: Indices, low: int, high: int, start: int, stop: int
    ) -> dict[str, Bytes]:
        """Read the base's rows `low` to `high` at once, and pick from them in memory."""
        parts = self.base.read_blocks(low * self.blocks_per_row, high * self.blocks_per_row)
        for name, part in self.parts.items():
            if part.step:
                picked = parts[name].reshape(high - low, -1)[base_rows - low].reshape(-1)
                parts[name] = picked[start * part.step : stop * part.step]
        return parts

    def _read_runs(
        self, base_rows: Indices, runs: list[tuple[int, int]], start: int, stop: int
    ) -> dict[str, Bytes]:
        """Read each run of rows from the base on its own."""
        chunks = []
        for run_start, run_stop in runs:
            low = max(start, run_start * self.blocks_per_row)
            high = min(stop, run_stop * self.blocks_per_row)
            shift = (int(base_rows[run_start]) - run_start) * self.blocks_per_row
            chunks.append(self.base.read_blocks(low + shift, high + shift))
        return _join_chunks(self, chunks)


def _join_chunks(view: View, chunks: list[dict[str, Bytes]]) -> dict[str, Bytes]:
    """Join consecutive ranges of blocks. A part that belongs to the whole tensor is taken once."""
    return {
        name: join([chunk[name] for chunk in chunks]) if part.step else chunks[0][name]
        for name, part in view.parts.items()
    }


def take_item(stack: View, index: int) -> View:
    """Return one tensor of a stack, as `stack[index]` would."""
    item_size = stack.size // stack.shape[0]
    return Rows(stack, stack.shape[1:], item_size, lambda items: items + index)


def take_half(view: View, which: int) -> View:
    """Return the first (0) or second (1) half of a matrix's rows, or of each matrix in a stack."""
    *outer, height, width = view.shape
    half_size = height // 2 * width
    return Rows(view, (*outer, height // 2, width), half_size, lambda halves: 2 * halves + which)


def permute_rope(view: View, heads: int, *, to_adjacent: bool) -> View:
    """Reorder the rows of a query or key projection for the other layout of rotary embeddings.

    A rotary embedding turns pairs of a head's dimensions. In one layout the two of a pair are
    adjacent, and in the other they lie at the same place in the two halves of the head.

    Args:
        view: The projection's weight or bias.
        heads: How many attention heads it has.
        to_adjacent: True to go from split halves to adjacent pairs, and False to go back.

    Returns:
        A view of the same shape, in which each head's rows are reordered.
    """
    head_dim = view.shape[0] // heads
    grid = (2, head_dim // 2) if to_adjacent else (head_dim // 2, 2)
    order = np.arange(head_dim).reshape(grid).T.reshape(-1)

    def pick(rows: Indices) -> Indices:
        within_head = rows % head_dim
        return rows - within_head + order[within_head]

    return Rows(view, view.shape, view.size // view.shape[0], pick)


def can_join(views: Sequence[View]) -> bool:
    """Tell whether the blocks of these tensors can follow each other without being decoded."""
    codec = views[0].codec
    if not all(view.codec == codec and codec.can_move_rows(view.size) for view in views):
        return False
    # A part that belongs to a whole tensor, such as the scale of FP8, differs between them.
    return all(part.step for part in views[0].parts.values())


class Concat(View):
    """Tensors one after the other: a stack, or matrices that are joined along their first axis.

    Attributes:
        views: The tensors, which are decoded to float32 if their blocks cannot be joined.
        starts: The block at which each of them starts, and last the number of all blocks.
    """

    __slots__ = ("starts", "views")

    def __init__(self, views: Sequence[View], shape: Shape) -> None:
        self.views = views if can_join(views) else [recode(view, Dense(F32)) for view in views]
        super().__init__(shape, self.views[0].codec, views[0].file, views[0].name)
        self.starts = [0, *itertools.accumulate(view.block_count for view in self.views)]

    def origins(self) -> Iterator[View]:
        for view in self.views:
            yield from view.origins()

    def locate_value(self, position: int) -> FileOffset | None:
        block_size = self.codec.block_size
        index = bisect.bisect_right(self.starts, position // block_size) - 1
        return self.views[index].locate_value(position - self.starts[index] * block_size)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return self.views[0].read_blocks(0, 0)
        first_index = bisect.bisect_right(self.starts, start) - 1
        stop_index = bisect.bisect_left(self.starts, stop)
        chunks = []
        for index in range(first_index, stop_index):
            view, view_start = self.views[index], self.starts[index]
            low, high = max(start - view_start, 0), min(stop - view_start, view.block_count)
            with view.locate_errors():
                chunks.append(view.read_blocks(low, high))
        return _join_chunks(self, chunks)


def stack_views(views: Sequence[View]) -> View:
    """Stack tensors of one shape along a new first axis."""
    return Concat(views, (len(views), *views[0].shape))


class Fused(Rows):
    """Two stacks of one shape, in which each pair of matrices has become one of twice the rows.

    Args:
        first: The stack whose rows come first.
        second: The other stack.
        interleave: Whether their rows alternate. Otherwise each fills one half.

    Attributes:
        halves: The two stacks, each in its own type.
    """

    __slots__ = ("halves",)

    def __init__(self, first: View, second: View, *, interleave: bool = False) -> None:
        count, height, *rest = first.shape
        run = 1 if interleave else height  # so many rows of one stack follow each other
        runs_in_stack = count * height // run

        def pick(runs: Indices) -> Indices:
            return runs // 2 + runs % 2 * runs_in_stack

        both = stack_views([first, second])
        super().__init__(both, (count, 2 * height, *rest), first.size // runs_in_stack, pick)
        self.halves = first, second


class _Panel:
    """The rows `top` to `bottom` of one transposed matrix. The first thread to ask reads them."""

    def __init__(self, matrix: int, top: int, bottom: int) -> None:
        self.matrix = matrix
        self.top = top
        self.bottom = bottom
        self.data: Bytes | None = None
        self.lock = threading.Lock()


class _RecentPanels(threading.local):
    """The last two panels that each thread has used, in any view. Nothing else keeps a panel.

    So no thread can take away a panel that another still needs, and memory does not grow with the
    number of views.
    """

    def __init__(self) -> None:
        self.panels: deque[_Panel] = deque(maxlen=2)


_RECENT = _RecentPanels()


class Transposed(Derived):
    """A matrix, or a stack of matrices, with its last two axes swapped. It is always dense.

    The rows of the result are the columns of the base, so reading even one takes a pass over the
    whole matrix. Each pass therefore makes a *panel* of rows, which serves several units of work.
    """

    __slots__ = ("_panels", "source")

    def __init__(self, base: View) -> None:
        self.source = base  # as it was given, which may be quantized
        base = decode_view(base)
        *outer, height, width = base.shape
        super().__init__(base, (*outer, width, height), base.codec)
        # The panels that some thread holds, by their process, matrix and first row.
        self._panels: MutableMapping[tuple[int, int, int], _Panel] = weakref.WeakValueDictionary()

    def locate_value(self, position: int) -> FileOffset | None:
        height, width = self.shape[-2:]
        matrix, within = divmod(position, height * width)
        row, column = divmod(within, width)
        return self.base.locate_value((matrix * width + column) * height + row)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return {DATA: allocate(0)}
        height, width = self.shape[-2:]
        # These rows are counted through all the matrices of a stack.
        first_row, stop_row = start // width, divide_up(stop, width)
        if stop_row - first_row == 1 and stop - start <= _FEW_VALUES and self.dtype.bits >= 8:
            return {DATA: self._read_few(start, stop)}
        # All panels are claimed before any is waited for, or a later one might come and go.
        claimed = deque(self._claim_panels(first_row, stop_row))
        chunks = []
        while claimed:
            panel = claimed.popleft()
            top = panel.matrix * height + panel.top
            chunks.append(self._copy_rows(panel, max(first_row - top, 0), stop_row - top))
        origin = first_row * width
        return {DATA: slice_elements(join(chunks), self.dtype, start - origin, stop - origin)}

    def _claim_panels(self, start: int, stop: int) -> Iterator[_Panel]:
        """Yield the panels that hold the rows `start` to `stop` of the stack, read or not."""
        height, width = self.shape[-2:]
        panel_height = max(1, _PANEL_UNITS * UNIT // width)
        while start < stop:
            matrix, row = divmod(start, height)
            top = row - row % panel_height
            panel = _Panel(matrix, top, min(top + panel_height, height))
            # A fork must not wait for a panel that one of its parent's threads was reading.
            yield self._panels.setdefault((os.getpid(), matrix, top), panel)
            start = matrix * height + panel.bottom

    def _copy_rows(self, panel: _Panel, start: int, stop: int) -> Bytes:
        """Copy rows out of a panel, counted from its top. A slice would keep all of it alive."""
        if panel not in _RECENT.panels:
            _RECENT.panels.append(panel)
        with panel.lock:
            if panel.data is None:
                panel.data = self._read_columns(panel.matrix, panel.top, panel.bottom)
        row_nbytes = self.dtype.nbytes(self.shape[-1])
        return panel.data[start * row_nbytes : stop * row_nbytes].copy()

    def _read_few(self, start: int, stop: int) -> Bytes:
        """Read a few values of one row, from only those rows of the base that hold them."""
        height, width = self.shape[-2:]
        matrix, within = divmod(start, height * width)
        row, column = divmod(within, width)
        first = (matrix * width + column) * height + row
        last = first + (stop - start - 1) * height
        values = self.base.read_values(first, last + 1, self.dtype)
        return values.reshape(-1, self.dtype.nbytes(1))[::height].flatten()

    def _read_columns(self, matrix: int, start: int, stop: int) -> Bytes:
        """Read the columns `start` to `stop` of one matrix of the base, one after the other."""
        base, dtype = self.base, self.dtype
        height, width = base.shape[-2:]
        count = stop - start
        word = f"u{dtype.nbytes(1)}"
        out = allocate(dtype.nbytes(count * height))
        columns = out.view(word).reshape(count, height)
        # Narrow rows are read whole, many at a time. Of wide ones, only the wanted columns are.
        reads_whole_rows = width - count < _CHEAP_TO_SKIP and width <= UNIT
        values_per_row = width if reads_whole_rows else count
        batch = max(1, min(_MOST_ROWS_AT_ONCE, UNIT // values_per_row))
        for top in range(0, height, batch):
            bottom = min(top + batch, height)
            low, high = (matrix * height + top) * width, (matrix * height + bottom) * width
            if reads_whole_rows:
                rows = base.read_values(low, high, dtype).view(word).reshape(bottom - top, -1)
                rows = rows[:, start:stop]
            else:
                row_starts = range(low, high, width)
                chunks = [base.read_values(row + start, row + stop, dtype) for row in row_starts]
                rows = join(chunks).view(word).reshape(bottom - top, -1)
            columns[:, top:bottom] = rows.T
        return out


def transpose(view: View) -> View:
    """Swap the last two axes. Doing so twice gives the first view again, quantized if it was."""
    return view.source if isinstance(view, Transposed) else Transposed(view)

"""Views that move values without changing them: picking rows, joining and transposing.

Quantized blocks move as they are where the type allows it. Elsewhere the result is the decoded float32.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from uqff.core.recode import decoded, recoded
from uqff.core.view import UNIT, View, join
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Bytes, allocate

Indices: TypeAlias = NDArray[np.int64]


def rows_move(view: View, width: int) -> bool:
    """Whether runs of `width` values can be picked without decoding."""
    return not view.codec.interleaved and width % view.codec.block_size == 0


def can_join(views: Sequence[View]) -> bool:
    """Whether tensors can follow each other without decoding. FP8 cannot, as each has a scale of its own."""
    first = views[0]
    return all(view.codec == first.codec and rows_move(view, view.size) for view in views) and all(
        part.step for part in first.parts.values()
    )


class Rows(View):
    """Row `i` is row `pick(i)` of `base`, both seen as matrices whose rows hold `width` values."""

    __slots__ = ("base", "pick", "row_blocks")

    def __init__(self, base: View, shape: Shape, width: int, pick: Callable[[Indices], Indices]) -> None:
        self.base = base if rows_move(base, width) else recoded(base, Dense(F32))
        super().__init__(shape, self.base.codec, base.file, base.name)
        self.pick, self.row_blocks = pick, width // self.codec.block_size

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return self.base.read_blocks(0, 0)
        length = self.row_blocks
        first = start // length
        rows = self.pick(np.arange(first, -(-stop // length)))
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        low, high = int(rows.min()), int(rows.max()) + 1
        if len(breaks) > 8 and high - low <= 2 * len(rows):  # a shuffle: one read serves better than many
            parts = self.base.read_blocks(low * length, high * length)
            for name, part in self.parts.items():
                if part.step:
                    picked = parts[name].reshape(high - low, -1)[rows - low].reshape(-1)
                    parts[name] = picked[(start - first * length) * part.step : (stop - first * length) * part.step]
            return parts
        chunks = []
        for begin, end in itertools.pairwise(breaks):
            shift = (int(rows[begin]) - first - begin) * length
            bounds = max(start, (first + begin) * length), min(stop, (first + end) * length)
            chunks.append(self.base.read_blocks(bounds[0] + shift, bounds[1] + shift))
        return _joined(self, chunks)


def _joined(view: View, chunks: list[dict[str, Bytes]]) -> dict[str, Bytes]:
    parts = view.parts.items()
    return {name: join([chunk[name] for chunk in chunks]) if part.step else chunks[0][name] for name, part in parts}


def item(stack: View, index: int) -> View:
    """One tensor of a stack."""
    return Rows(stack, stack.shape[1:], stack.size // stack.shape[0], lambda rows: rows + index)


def half(view: View, which: int) -> View:
    """The first (0) or second (1) half of the rows of a matrix, or of each matrix of a stack."""
    *outer, rows, width = view.shape
    return Rows(view, (*outer, rows // 2, width), rows // 2 * width, lambda halves: 2 * halves + which)


def rope_permuted(view: View, heads: int, *, to_adjacent: bool) -> View:
    """Reorder each head's rows of a Q or K weight or bias, between split halves and adjacent pairs."""
    head = view.shape[0] // heads
    grid = (2, head // 2) if to_adjacent else (head // 2, 2)
    order = np.arange(head).reshape(grid).T.reshape(-1)
    return Rows(view, view.shape, view.size // view.shape[0], lambda rows: rows - rows % head + order[rows % head])


class Concat(View):
    """Tensors one after the other: a stack, or matrices joined along their rows."""

    __slots__ = ("starts", "views")

    def __init__(self, views: Sequence[View], shape: Shape) -> None:
        self.views = views if can_join(views) else [recoded(view, Dense(F32)) for view in views]
        super().__init__(shape, self.views[0].codec, views[0].file, views[0].name)
        self.starts = [0, *itertools.accumulate(view.block_count for view in self.views)]

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return self.views[0].read_blocks(0, 0)
        chunks = []
        for index in range(bisect.bisect_right(self.starts, start) - 1, bisect.bisect_left(self.starts, stop)):
            view, at = self.views[index], self.starts[index]
            with view.located():
                chunks.append(view.read_blocks(max(start - at, 0), min(stop - at, view.block_count)))
        return _joined(self, chunks)


def stacked(views: Sequence[View]) -> View:
    return Concat(views, (len(views), *views[0].shape))


class Transposed(View):
    """The last two axes swapped."""

    __slots__ = ("base",)

    def __init__(self, base: View) -> None:
        self.base = decoded(base)
        super().__init__((*base.shape[:-2], base.shape[-1], base.shape[-2]), self.base.codec, base.file, base.name)

    def _rows(self, matrix: int, first: int, last: int) -> Bytes:
        width, height = self.base.shape[-1], self.base.shape[-2]
        at, word = matrix * width * height, f"V{self.dtype.nbytes(1)}"
        out = allocate(self.dtype.nbytes((last - first) * height))
        columns = out.view(word).reshape(last - first, height)
        # Narrow rows are read whole, many at a time. Of wide ones only the wanted columns are read.
        batch = UNIT // width if width - (last - first) < 4096 and width <= UNIT else 1
        for row in range(0, height, batch):
            count = min(batch, height - row)
            low, high = (0, width) if batch > 1 else (first, last)
            values = self.base.read_values(at + row * width + low, at + (row + count - 1) * width + high, self.dtype)
            columns[:, row : row + count] = values.view(word).reshape(count, -1)[:, first - low : last - low].T
        return out

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return {DATA: allocate(0)}
        rows, length = self.shape[-2:]
        first, last = start // length, -(-stop // length)
        chunks = [
            self._rows(matrix, max(first - matrix * rows, 0), min(last - matrix * rows, rows))
            for matrix in range(first // rows, -(-last // rows))
        ]
        return {
            DATA: join(chunks)[self.dtype.nbytes(start - first * length) : self.dtype.nbytes(stop - first * length)]
        }

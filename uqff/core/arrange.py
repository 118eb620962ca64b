"""Views that move values without changing them: picking rows, joining and transposing.

Quantized blocks move as they are where the type allows it. Elsewhere the result is the decoded float32.
"""

import bisect
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from uqff.core.recode import decode_view, recode
from uqff.core.view import UNIT, Derived, View, join
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Bytes, allocate

Indices: TypeAlias = NDArray[np.int64]


def can_join(views: Sequence[View]) -> bool:
    """Whether tensors can follow each other without decoding. FP8 cannot, as each has a scale of its own."""
    first = views[0]
    return all(
        view.codec == first.codec and view.codec.can_move_rows(view.size) for view in views
    ) and all(part.step for part in first.parts.values())


class Rows(Derived):
    """Row `i` is row `pick(i)` of `base`, both seen as matrices whose rows hold `width` values."""

    __slots__ = ("pick", "row_blocks")

    def __init__(
        self, base: View, shape: Shape, width: int, pick: Callable[[Indices], Indices]
    ) -> None:
        base = base if base.codec.can_move_rows(width) else recode(base, Dense(F32))
        super().__init__(base, shape, base.codec)
        self.pick, self.row_blocks = pick, width // self.codec.block_size

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return self.base.read_blocks(0, 0)
        length = self.row_blocks
        first = start // length
        rows = self.pick(np.arange(first, -(-stop // length)))
        breaks = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        low, high = int(rows.min()), int(rows.max()) + 1
        if len(breaks) > 8 and high - low <= 2 * len(
            rows
        ):  # a shuffle: one read serves better than many
            parts = self.base.read_blocks(low * length, high * length)
            for name, part in self.parts.items():
                if part.step:
                    picked = parts[name].reshape(high - low, -1)[rows - low].reshape(-1)
                    parts[name] = picked[
                        (start - first * length) * part.step : (stop - first * length) * part.step
                    ]
            return parts
        chunks = []
        for begin, end in itertools.pairwise(breaks):
            shift = (int(rows[begin]) - first - begin) * length
            bounds = max(start, (first + begin) * length), min(stop, (first + end) * length)
            chunks.append(self.base.read_blocks(bounds[0] + shift, bounds[1] + shift))
        return _joined(self, chunks)


def _joined(view: View, chunks: list[dict[str, Bytes]]) -> dict[str, Bytes]:
    parts = view.parts.items()
    return {
        name: join([chunk[name] for chunk in chunks]) if part.step else chunks[0][name]
        for name, part in parts
    }


def take_item(stack: View, index: int) -> View:
    """One tensor of a stack."""
    return Rows(stack, stack.shape[1:], stack.size // stack.shape[0], lambda rows: rows + index)


def take_half(view: View, which: int) -> View:
    """The first (0) or second (1) half of the rows of a matrix, or of each matrix of a stack."""
    *outer, rows, width = view.shape
    return Rows(
        view, (*outer, rows // 2, width), rows // 2 * width, lambda halves: 2 * halves + which
    )


def permute_rope(view: View, heads: int, *, to_adjacent: bool) -> View:
    """Reorder each head's rows of a Q or K weight or bias, between split halves and adjacent pairs."""
    head = view.shape[0] // heads
    grid = (2, head // 2) if to_adjacent else (head // 2, 2)
    order = np.arange(head).reshape(grid).T.reshape(-1)
    return Rows(
        view,
        view.shape,
        view.size // view.shape[0],
        lambda rows: rows - rows % head + order[rows % head],
    )


class Concat(View):
    """Tensors one after the other: a stack, or matrices joined along their rows."""

    __slots__ = ("starts", "views")

    def __init__(self, views: Sequence[View], shape: Shape) -> None:
        self.views = views if can_join(views) else [recode(view, Dense(F32)) for view in views]
        super().__init__(shape, self.views[0].codec, views[0].file, views[0].name)
        self.starts = [0, *itertools.accumulate(view.block_count for view in self.views)]

    def origins(self) -> Iterator[View]:
        for view in self.views:
            yield from view.origins()

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return self.views[0].read_blocks(0, 0)
        chunks = []
        for index in range(
            bisect.bisect_right(self.starts, start) - 1, bisect.bisect_left(self.starts, stop)
        ):
            view, at = self.views[index], self.starts[index]
            with view.locate_errors():
                chunks.append(
                    view.read_blocks(max(start - at, 0), min(stop - at, view.block_count))
                )
        return _joined(self, chunks)


def stack_views(views: Sequence[View]) -> View:
    return Concat(views, (len(views), *views[0].shape))


class _Panels:
    """The last two runs of transposed rows that any view read, so that memory does not grow with the views."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a transposed view may lie under another
        self._held: dict[object, Bytes] = {}

    def get(self, key: object, read: Callable[[], Bytes]) -> Bytes:
        with self._lock:
            if key not in self._held:
                self._held = dict(list(self._held.items())[-1:])
                self._held[key] = read()
            return self._held[key]


_PANELS = _Panels()
_PANEL_UNITS = 8


class Transposed(Derived):
    """The last two axes swapped."""

    __slots__ = ("_token",)

    def __init__(self, base: View) -> None:
        base, self._token = decode_view(base), object()
        super().__init__(base, (*base.shape[:-2], base.shape[-1], base.shape[-2]), base.codec)

    def _read_rows(self, matrix: int, first: int, last: int) -> Bytes:
        height, width = self.base.shape[-2:]
        at, word = matrix * width * height, f"u{self.dtype.nbytes(1)}"
        out = allocate(self.dtype.nbytes((last - first) * height))
        columns = out.view(word).reshape(last - first, height)
        # Narrow rows are read whole, many at a time. Of wide ones only the wanted columns are read.
        whole = width - (last - first) < 4096 and width <= UNIT
        batch = max(1, min(256, UNIT // (width if whole else last - first)))
        for row in range(0, height, batch):
            starts = range(at + row * width, at + min(row + batch, height) * width, width)
            spans = (
                [(starts.start, starts.stop)]
                if whole
                else [(start + first, start + last) for start in starts]
            )
            block = join([self.base.read_values(*span, self.dtype) for span in spans]).view(word)
            block = block.reshape(len(starts), -1)
            columns[:, row : row + batch] = (block[:, first:last] if whole else block).T
        return out

    def _rows(self, matrix: int, first: int, last: int) -> Iterator[Bytes]:
        """Any run of rows takes a pass over the whole matrix, so one pass serves several units."""
        rows, length = self.shape[-2:]
        tall, row_nbytes = max(1, _PANEL_UNITS * UNIT // length), self.dtype.nbytes(length)
        for top in range(first - first % tall, last, tall):
            read = functools.partial(self._read_rows, matrix, top, min(top + tall, rows))
            panel = _PANELS.get((self._token, matrix, top), read)
            yield panel[
                max(first - top, 0) * row_nbytes : (last - top) * row_nbytes
            ].copy()  # frees the panel

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return {DATA: allocate(0)}
        rows, length = self.shape[-2:]
        first, last = start // length, -(-stop // length)
        chunks = [
            chunk
            for matrix in range(first // rows, -(-last // rows))
            for chunk in self._rows(
                matrix, max(first - matrix * rows, 0), min(last - matrix * rows, rows)
            )
        ]
        return {
            DATA: join(chunks)[
                self.dtype.nbytes(start - first * length) : self.dtype.nbytes(stop - first * length)
            ]
        }

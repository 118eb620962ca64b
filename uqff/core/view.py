"""Views: tensors that produce any range of their bytes on demand. `Tensor` is the public face of one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from uqff.errors import ArgumentError, locate_errors
from uqff.quant.codec import MAIN, Codec, Part, Shape
from uqff.quant.dense import DATA, Dense, convert
from uqff.quant.dtypes import BF16, F16, F32, DType, find_dtype, to_bytes
from uqff.quant.hqq import Hqq
from uqff.storage.buffers import Array, Bytes, allocate
from uqff.storage.source import MemorySource, Span

UNIT = 1 << 20
"""Values in one unit of work: enough to hide Python's overhead, and few enough to stay in the cache."""

WORKING_DTYPES = (F32, F16, BF16)
"""What codecs read and write directly."""


class View(ABC):
    __slots__ = ("codec", "file", "name", "shape")

    def __init__(
        self, shape: Shape, codec: Codec, file: str | None = None, name: str | None = None
    ) -> None:
        self.shape, self.codec = shape, codec
        self.file, self.name = file, name  # where the values come from, for messages

    @abstractmethod
    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        """Each part's `runs` for these blocks, joined. The caller must not write to them."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def block_count(self) -> int:
        return -(-self.size // self.codec.block_size)

    @property
    def parts(self) -> dict[str, Part]:
        return self.codec.parts(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def is_dense(self) -> bool:
        return isinstance(self.codec, Dense)

    @property
    def dtype(self) -> DType:
        """What the values are without loss."""
        return self.codec.dtype if isinstance(self.codec, Dense) else F32

    def locate_errors(self) -> AbstractContextManager[None]:
        return locate_errors(self.file, self.name)

    def origins(self) -> Iterator["View"]:
        """Yield the leaf views that the values come from, in order. A leaf yields itself."""
        yield self

    def payloads(self) -> Iterator[Span]:
        """Yield the whole payloads of the stored tensors that the values come from."""
        for origin in self.origins():
            if isinstance(origin, Stored):
                yield from origin.spans.values()

    def list_units(self) -> range:
        """The first block of each unit of work. The range's step is a whole unit's length."""
        return range(0, max(1, self.block_count), max(1, UNIT // self.codec.block_size))

    def read_unit(self, start: int) -> Iterator[tuple[str, int, Bytes]]:
        """One unit's bytes, as runs: the part, the offset within that part, and the bytes."""
        stop = min(start + self.list_units().step, self.block_count)
        with self.locate_errors():
            data = self.read_blocks(start, stop)
        for name, part in self.parts.items():
            done = 0
            for offset, nbytes in part.runs(start, stop) if part.step or not start else ():
                yield name, offset, data[name][done : done + nbytes]
                done += nbytes

    def read_parts(self) -> dict[str, Bytes]:
        """All the stored bytes at once."""
        whole = {name: allocate(part.nbytes) for name, part in self.parts.items()}
        for start in self.list_units():
            for name, offset, data in self.read_unit(start):
                whole[name][offset : offset + data.size] = data
        return whole

    def read_values(self, start: int, stop: int, dtype: DType) -> Bytes:
        """A range of the flattened tensor's values. The caller must not write to them."""
        if isinstance(self.codec, Dense) and self.codec.block_size == 1:
            return convert(self.read_blocks(start, stop)[DATA], self.codec.dtype, dtype)
        out = allocate(dtype.nbytes(stop - start))
        self.read_values_into(start, stop, dtype, out)
        return out

    def read_values_into(self, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        """Like `read_values`, for a range of any length: the work is done a unit at a time."""
        for at in range(start - start % UNIT, stop if stop > start else 0, UNIT):
            low, high = max(at, start), min(at + UNIT, stop)
            target = out[dtype.nbytes(low - start) : dtype.nbytes(high - start)]
            with self.locate_errors():
                if not self.is_dense and dtype not in WORKING_DTYPES:
                    target[:] = convert(self.read_values(low, high, F32), F32, dtype)
                elif isinstance(self.codec, Hqq):
                    self._decode_lanes(self.codec, low, high, dtype, target)
                else:
                    self._decode(low, high, dtype, target)

    def _decode(self, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        size = self.codec.block_size
        first, last = start // size, -(-stop // size)
        parts = self.read_blocks(first, last)
        if (first * size, last * size) == (start, stop):
            self.codec.decode(parts, out, dtype)
        else:
            whole = allocate(dtype.nbytes((last - first) * size))
            self.codec.decode(parts, whole, dtype)
            out[:] = whole[dtype.nbytes(start - first * size) :][: out.size]

    def _decode_lanes(self, codec: Hqq, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        width = self.block_count
        for row in range(start // width, -(-stop // width)):
            low, high = max(start, row * width), min(stop, (row + 1) * width)
            parts = self.read_lane(codec.packed_row(row), low - row * width, high - row * width)
            codec.decode_row(
                row, parts, out[dtype.nbytes(low - start) : dtype.nbytes(high - start)], dtype
            )

    def read_lane(self, lane: int, start: int, stop: int) -> dict[str, Bytes]:
        """Like `read_blocks`, with one lane of the main part only."""
        parts = self.read_blocks(start, stop)
        return parts | {MAIN: parts[MAIN].reshape(self.parts[MAIN].lanes, -1)[lane]}


class Derived(View):
    """A view of one other."""

    __slots__ = ("base",)

    def __init__(self, base: View, shape: Shape, codec: Codec) -> None:
        super().__init__(shape, codec, base.file, base.name)
        self.base = base

    def origins(self) -> Iterator[View]:
        return self.base.origins()


class Stored(View):
    """A tensor whose parts lie in sources as they are."""

    __slots__ = ("spans",)

    def __init__(
        self, shape: Shape, codec: Codec, spans: Mapping[str, Span], name: str | None = None
    ) -> None:
        self.spans = spans  # the main payload first
        super().__init__(shape, codec, self.main.source.name, name)

    @classmethod
    def in_memory(cls, shape: Shape, codec: Codec, parts: Mapping[str, Bytes]) -> "Stored":
        view = cls(
            shape,
            codec,
            {name: Span(MemorySource(parts[name]), 0, parts[name].size) for name in parts},
        )
        view.file = None
        return view

    @property
    def main(self) -> Span:
        return next(iter(self.spans.values()))

    def _read(self, name: str, runs: list[tuple[int, int]]) -> Bytes:
        source, base, _ = self.spans[name]
        if len(runs) == 1 and isinstance(source, MemorySource):
            return source.view(base + runs[0][0], runs[0][1])
        out = allocate(sum(nbytes for _, nbytes in runs))
        done = 0
        for offset, nbytes in runs:
            source.read_within(self.spans[name], offset, out[done : done + nbytes])
            done += nbytes
        return out

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        return {name: self._read(name, part.runs(start, stop)) for name, part in self.parts.items()}

    def read_lane(self, lane: int, start: int, stop: int) -> dict[str, Bytes]:
        runs = {name: part.runs(start, stop) for name, part in self.parts.items()}
        runs[MAIN] = [runs[MAIN][lane]]
        return {name: self._read(name, runs[name]) for name in runs}

    def read_parts(self) -> dict[str, Bytes]:
        return {
            name: source.view(offset, nbytes)
            for name, (source, offset, nbytes) in self.spans.items()
        }

    def read_values_into(self, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        if isinstance(self.codec, Dense) and dtype == self.codec.dtype:
            self.main.source.read_within(self.main, dtype.nbytes(start), out)
        else:
            super().read_values_into(start, stop, dtype, out)


class ArrayView(View):
    """A caller's array, with any strides and byte order. Only the range asked for is ever copied."""

    __slots__ = ("array",)

    def __init__(self, array: Any, name: str | None = None) -> None:
        self.array = np.asarray(array)
        super().__init__(self.array.shape, Dense(find_dtype(self.array.dtype)), None, name)
        if cause := self.codec.find_misfit(self.shape):
            raise ArgumentError(cause)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        size = self.codec.block_size
        return {DATA: join([to_bytes(run) for run in self._runs(start * size, stop * size)])}

    def _runs(self, start: int, stop: int) -> list[Array]:
        runs = list(_flat_range(self.array, start, stop))
        # Elements under 8 bits must be packed together, as a run may end within a byte.
        return (
            [np.concatenate([run.ravel() for run in runs])]
            if len(runs) > 1 and self.dtype.bits < 8
            else runs
        )


def _flat_range(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Cover a range of the flattened array with slices of it, none of which copies."""
    if start >= stop:
        return
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    width = array.size // len(array)
    first, last = -(-start // width), stop // width
    if first > last:
        yield from _flat_range(array[last], start - last * width, stop - last * width)
        return
    if start % width:
        yield from _flat_range(array[first - 1], start % width, width)
    if first < last:
        yield array[first:last]
    if stop % width:
        yield from _flat_range(array[last], 0, stop % width)


def join(chunks: list[Bytes]) -> Bytes:
    if len(chunks) == 1:
        return chunks[0]
    return np.concatenate(chunks) if chunks else allocate(0)


class Outline(View):
    """A shape and a type, for a tensor whose values have passed, are lost or are yet to come."""

    __slots__ = ()

    def read_blocks(self, start: int, stop: int) -> NoReturn:
        raise TypeError("an outline has no values")

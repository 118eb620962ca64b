"""Views, which are tensors that produce any range of their bytes on demand.

1. A view has a shape and a codec, so its size is known without reading anything.
2. A subclass implements one method, `read_blocks`. Decoded values, whole parts and units of work
   all follow from it.
3. A view is either a *leaf*, such as a tensor in a file or a caller's array, or it is made from
   other views. `origins` finds the leaves.
4. Many threads may read one view at once. The bytes that they get may be shared, so nobody may
   write to them.

`Tensor` is the public face of a view.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from uqff.errors import ArgumentError, locate_errors
from uqff.quant.codec import MAIN, Codec, InterleavedCodec, Part, Shape
from uqff.quant.dense import DATA, Dense, convert
from uqff.quant.dtypes import BF16, F16, F32, DType, find_dtype, to_bytes
from uqff.quant.floats import divide_up, slice_elements
from uqff.storage.buffers import Array, Bytes, allocate
from uqff.storage.source import MemorySource, Span

UNIT = 1 << 20
"""How many values make a *unit* of work.

That is enough to hide Python's overhead, and few enough to stay in the processor's cache.
"""

_QUANTIZED_UNIT_FACTOR = 4
"""How many times as large the units are in which a quantized tensor is written.

The Python around each call of an encoder holds the GIL, so fewer calls let more cores work.
"""

WORKING_DTYPES = (F32, F16, BF16)
"""The dtypes that quantized codecs read and write directly. Any other passes through F32."""


class FileOffset(NamedTuple):
    """A byte of a file."""

    file: str
    offset: int


class View(ABC):
    """A tensor whose bytes are made when they are asked for.

    Attributes:
        shape: The logical shape, however the values are packed.
        codec: The type in which the view presents its bytes.
        file: The file that the values come from, for messages.
        name: The tensor's name in that file, for messages.
    """

    __slots__ = ("codec", "file", "name", "shape")

    def __init__(
        self, shape: Shape, codec: Codec, file: str | None = None, name: str | None = None
    ) -> None:
        self.shape = shape
        self.codec = codec
        self.file = file
        self.name = name

    @abstractmethod
    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        """Return the stored bytes of the blocks `start` to `stop`.

        For each part, these are the bytes that `Part.locate_blocks` names, joined.
        """

    @property
    def size(self) -> int:
        """How many values the tensor has."""
        return math.prod(self.shape)

    @property
    def block_count(self) -> int:
        """How many blocks the tensor has, counting a padded last one."""
        return divide_up(self.size, self.codec.block_size)

    @property
    def parts(self) -> dict[str, Part]:
        """The arrays that store the tensor, by name."""
        return self.codec.parts(self.shape)

    @property
    def nbytes(self) -> int:
        """The stored size of all the parts."""
        return sum(part.nbytes for part in self.parts.values())

    @property
    def is_dense(self) -> bool:
        """Whether the values are stored as plain elements, and not quantized."""
        return isinstance(self.codec, Dense)

    @property
    def dtype(self) -> DType:
        """The dtype that holds the values without loss. For a quantized type it is F32."""
        return self.codec.dtype if isinstance(self.codec, Dense) else F32

    def locate_errors(self) -> AbstractContextManager[None]:
        """Return a context that adds this view's file and name to the errors raised within it."""
        return locate_errors(self.file, self.name)

    def origins(self) -> Iterator["View"]:
        """Yield the leaf views that the values come from, in order. A leaf yields itself."""
        yield self

    def locate_value(self, position: int) -> FileOffset | None:
        """Return where the value at a position of the flattened tensor is stored.

        For a quantized value that is the start of its block's codes. The result is None if the
        value has no one place in a file.
        """
        return None

    def payloads(self) -> Iterator[Span]:
        """Yield the whole payloads of the stored tensors that the values come from."""
        for origin in self.origins():
            if isinstance(origin, Stored):
                yield from origin.spans.values()

    def list_units(self) -> range:
        """Return the first block of each unit of work. The step is the length of a whole unit.

        An empty tensor has one unit too, because it may have parts that belong to no block.
        """
        # The many threads of a remote job would overrun the cache with larger units.
        first_payload = None if self.is_dense else next(self.payloads(), None)
        is_small = self.is_dense or (first_payload is not None and first_payload.source.is_remote)
        unit_size = UNIT if is_small else UNIT * _QUANTIZED_UNIT_FACTOR
        blocks_per_unit = max(1, unit_size // self.codec.block_size)
        return range(0, max(1, self.block_count), blocks_per_unit)

    def read_unit(self, start: int) -> Iterator[tuple[str, int, Bytes]]:
        """Yield the stored bytes of the unit that begins at the block `start`.

        Each item is the name of a part, an offset within that part, and the bytes that go there.
        A part that belongs to the tensor as a whole comes with the first unit only.
        """
        stop = min(start + self.list_units().step, self.block_count)
        with self.locate_errors():
            data = self.read_blocks(start, stop)
        for name, part in self.parts.items():
            if start and not part.step:
                continue
            done = 0
            for offset, nbytes in part.locate_blocks(start, stop):
                yield name, offset, data[name][done : done + nbytes]
                done += nbytes

    def read_parts(self) -> dict[str, Bytes]:
        """Return all the stored bytes at once, by part."""
        whole = {name: allocate(part.nbytes) for name, part in self.parts.items()}
        for start in self.list_units():
            for name, offset, data in self.read_unit(start):
                whole[name][offset : offset + data.size] = data
        return whole

    def read_lane(self, lane: int, start: int, stop: int) -> dict[str, Bytes]:
        """Do as `read_blocks` does, but return only one lane of the main part."""
        parts = self.read_blocks(start, stop)
        lanes = parts[MAIN].reshape(self.parts[MAIN].lanes, -1)
        return parts | {MAIN: lanes[lane]}

    def read_values(self, start: int, stop: int, dtype: DType) -> Bytes:
        """Return the values `start` to `stop` of the flattened tensor, as `dtype`."""
        if isinstance(self.codec, Dense) and self.codec.block_size == 1:
            return convert(self.read_blocks(start, stop)[DATA], self.codec.dtype, dtype)
        out = allocate(dtype.nbytes(stop - start))
        self.read_values_into(start, stop, dtype, out)
        return out

    def read_values_into(self, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        """Fill `out` with what `read_values` would return.

        The work is done a unit at a time, so a range of any length takes little other memory.
        """
        if start >= stop:
            return
        for unit_start in range(start - start % UNIT, stop, UNIT):
            low, high = max(unit_start, start), min(unit_start + UNIT, stop)
            target = slice_elements(out, dtype, low - start, high - start)
            with self.locate_errors():
                if not self.is_dense and dtype not in WORKING_DTYPES:
                    target[:] = convert(self.read_values(low, high, F32), F32, dtype)
                elif isinstance(self.codec, InterleavedCodec):
                    self._decode_interleaved(self.codec, low, high, dtype, target)
                else:
                    self._decode(low, high, dtype, target)

    def _decode(self, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        """Decode a range of values, which may begin or end within a block."""
        block_size = self.codec.block_size
        first_block, stop_block = start // block_size, divide_up(stop, block_size)
        parts = self.read_blocks(first_block, stop_block)
        low, high = first_block * block_size, stop_block * block_size
        if (low, high) == (start, stop):
            self.codec.decode(parts, out, dtype)
            return
        whole_blocks = allocate(dtype.nbytes(high - low))
        self.codec.decode(parts, whole_blocks, dtype)
        skipped = dtype.nbytes(start - low)
        out[:] = whole_blocks[skipped : skipped + out.size]

    def _decode_interleaved(
        self, codec: InterleavedCodec, start: int, stop: int, dtype: DType, out: Bytes
    ) -> None:
        """Decode a range of values row by row, in the matrix whose columns are the blocks."""
        width = self.block_count
        for row in range(start // width, divide_up(stop, width)):
            row_start = row * width
            low, high = max(start, row_start), min(stop, row_start + width)
            parts = self.read_lane(codec.find_lane(row), low - row_start, high - row_start)
            target = slice_elements(out, dtype, low - start, high - start)
            codec.decode_row(row, parts, target, dtype)


class Derived(View):
    """The base class of views that are made from one other view, their `base`."""

    __slots__ = ("base",)

    def __init__(self, base: View, shape: Shape, codec: Codec) -> None:
        super().__init__(shape, codec, base.file, base.name)
        self.base = base

    def origins(self) -> Iterator[View]:
        return self.base.origins()


class Elementwise(Derived):
    """The base class of views each of whose values comes from the one at its place in `base`."""

    __slots__ = ()

    def locate_value(self, position: int) -> FileOffset | None:
        return self.base.locate_value(position)


class Stored(View):
    """A tensor whose parts lie ready in a file or in memory.

    Attributes:
        spans: Where each part lies, with the main payload first.
    """

    __slots__ = ("spans",)

    def __init__(
        self, shape: Shape, codec: Codec, spans: Mapping[str, Span], name: str | None = None
    ) -> None:
        self.spans = spans
        super().__init__(shape, codec, self.main.source.name, name)

    @classmethod
    def in_memory(cls, shape: Shape, codec: Codec, parts: Mapping[str, Bytes]) -> "Stored":
        """Make a tensor that has no file, from the bytes of its parts."""
        spans = {name: Span(MemorySource(data), 0, data.size) for name, data in parts.items()}
        view = cls(shape, codec, spans)
        view.file = None
        return view

    @property
    def main(self) -> Span:
        """Where the main payload lies."""
        return next(iter(self.spans.values()))

    def locate_value(self, position: int) -> FileOffset | None:
        if self.file is None:
            return None
        codec, part = self.codec, next(iter(self.parts.values()))
        if isinstance(codec, InterleavedCodec):
            row, block = divmod(position, self.block_count)
            lane = row % part.lanes
        else:
            block, lane = position // codec.block_size, 0
        within, _ = part.locate_blocks(block, block + 1)[lane]
        return FileOffset(self.file, self.main.source.find_file_offset(self.main.offset + within))

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        return {
            name: self._read_runs(name, part.locate_blocks(start, stop))
            for name, part in self.parts.items()
        }

    def read_lane(self, lane: int, start: int, stop: int) -> dict[str, Bytes]:
        runs = {name: part.locate_blocks(start, stop) for name, part in self.parts.items()}
        runs[MAIN] = [runs[MAIN][lane]]
        return {name: self._read_runs(name, runs[name]) for name in runs}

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

    def _read_runs(self, name: str, runs: list[tuple[int, int]]) -> Bytes:
        """Read runs of one part's bytes, each given as an offset and a length, and join them."""
        span = self.spans[name]
        if len(runs) == 1 and isinstance(span.source, MemorySource):
            offset, nbytes = runs[0]
            return span.source.view(span.offset + offset, nbytes)
        out = allocate(sum(nbytes for _, nbytes in runs))
        done = 0
        for offset, nbytes in runs:
            span.source.read_within(span, offset, out[done : done + nbytes])
            done += nbytes
        return out


class ArrayView(View):
    """A caller's array, with any strides and byte order. Only the range asked for is copied."""

    __slots__ = ("array",)

    def __init__(self, array: Any, name: str | None = None) -> None:
        self.array = np.asarray(array)
        super().__init__(self.array.shape, Dense(find_dtype(self.array.dtype)), None, name)
        if cause := self.codec.find_misfit(self.shape):
            raise ArgumentError(cause)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        block_size = self.codec.block_size
        slices = list(_slice_flat_range(self.array, start * block_size, stop * block_size))
        if len(slices) > 1 and self.dtype.bits < 8:
            # A slice of such elements may end within a byte, so they must be packed together.
            slices = [np.concatenate([values.ravel() for values in slices])]
        return {DATA: join([to_bytes(values) for values in slices])}


def _slice_flat_range(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Yield slices of an array that cover a range of its flattened values, without copying."""
    if start >= stop:
        return
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield array.reshape(-1)[start:stop]
        return
    # The range is the end of one row, then whole rows, and then the beginning of another.
    width = array.size // len(array)
    first_whole, stop_whole = divide_up(start, width), stop // width
    if first_whole > stop_whole:  # It lies within one row.
        yield from _slice_flat_range(array[stop_whole], start % width, stop % width)
        return
    if start % width:
        yield from _slice_flat_range(array[first_whole - 1], start % width, width)
    if first_whole < stop_whole:
        yield array[first_whole:stop_whole]
    if stop % width:
        yield from _slice_flat_range(array[stop_whole], 0, stop % width)


class Outline(View):
    """A shape and a type alone, for a tensor whose values have passed, are lost or are to come."""

    __slots__ = ()

    def read_blocks(self, start: int, stop: int) -> NoReturn:
        raise TypeError("an outline has no values")


def join(chunks: list[Bytes]) -> Bytes:
    """Concatenate chunks of bytes. A single chunk is returned as it is, without a copy."""
    if len(chunks) == 1:
        return chunks[0]
    return np.concatenate(chunks) if chunks else allocate(0)

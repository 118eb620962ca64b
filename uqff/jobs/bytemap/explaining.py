"""Explaining one byte of a payload or a list: its field, and the elements that depend on it."""

import contextlib
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from uqff.errors import UnsupportedError
from uqff.formats.gguf.payloads import GGUF_MXFP4
from uqff.formats.gguf.schemas import STRUCT_FORMATS, Items
from uqff.jobs.bytemap.claims import Claim, Contents, decode_numbers, make_showable
from uqff.jobs.bytemap.gguf import LENGTH_NBYTES
from uqff.jobs.bytemap.result import ByteDetail, ElementRun
from uqff.quant.codec import MAIN, Shape, unravel
from uqff.quant.dense import Dense
from uqff.quant.dtypes import U8, DType, find_dtype
from uqff.quant.ggml import Ggml
from uqff.quant.influence import find_dependent_values
from uqff.storage.source import Source

_ARRAY_FRONT_NBYTES = 12  # the type and the length of a GGUF array


class _BlockField(NamedTuple):
    """One number within the bytes that a part has for a block."""

    name: str
    offset: int
    dtype: DType


def _find_ggml_field(codec: Ggml, within: int) -> _BlockField:
    fields: Mapping[str, Any] = codec.block_dtype.fields or {}
    name = [name for name in fields if fields[name][1] <= within][-1]
    numpy_dtype, start = fields[name][:2]
    dtype = find_dtype(numpy_dtype.base.name)
    index = (within - start) // dtype.word_nbytes
    label = f"{name}[{index}]" if numpy_dtype.shape else name
    return _BlockField(label, start + index * dtype.word_nbytes, dtype)


def _find_block_field(contents: Contents, within: int) -> _BlockField:
    codec, part = contents.codec, contents.part
    if isinstance(codec, Ggml):
        return _find_ggml_field(codec, within)
    if codec == GGUF_MXFP4:
        return _BlockField(f"qs[{within - 1}]" if within else "e", within, U8)
    if contents.part_name != MAIN:  # a scale, an offset or a zero point
        return _BlockField(contents.part_name, within - within % part.dtype.word_nbytes, part.dtype)
    for offset, dtype in codec.scale_layout.in_blocks if codec.scale_layout else ():
        if offset <= within < offset + dtype.word_nbytes:
            return _BlockField("scale", offset, dtype)
    return _BlockField(f"byte[{within}]", within, part.dtype if part.dtype.is_float else U8)


def _find_dependent_elements(
    contents: Contents, block: int, lane: int, within: int
) -> Sequence[int]:
    """Return the positions, in the flattened tensor, of the elements that depend on a byte."""
    codec, size = contents.codec, math.prod(contents.shape)
    if codec == GGUF_MXFP4:  # a scale, and then 16 bytes that each hold values i and i + 16
        members: Sequence[int] = (within - 1, within + 15) if within else range(codec.block_size)
    else:
        members = find_dependent_values(codec, contents.part_name, lane, within)
    if not contents.part.step:  # the part belongs to the whole tensor
        return range(size if members else 0)
    if codec.interleaved:
        return [member * (size // codec.block_size) + block for member in members]
    positions = (block * codec.block_size + member for member in members)
    return [position for position in positions if position < size]


def _group_into_runs(positions: Iterable[int], shape: Shape) -> tuple[ElementRun, ...]:
    bounds: list[list[int]] = []
    if isinstance(positions, range):  # it may be as long as the tensor
        bounds, positions = [[positions[0], positions[-1]]] if positions else [], ()
    for position in positions:
        if bounds and bounds[-1][1] + 1 == position:
            bounds[-1][1] = position
        else:
            bounds.append([position, position])
    return tuple(ElementRun(unravel(first, shape), unravel(last, shape)) for first, last in bounds)


def _read_number(source: Source, offset: int, dtype: DType, big_endian: bool) -> object:
    nbytes = dtype.nbytes(1)
    if not nbytes or offset + nbytes > source.size:  # it is under 8 bits wide, or cut off
        return None
    return decode_numbers(source.read_bytes(offset, nbytes), dtype, big_endian)[0]


def _explain_dense(source: Source, start: int, contents: Contents, at: int) -> ByteDetail:
    dtype, first_bit = contents.part.dtype, 8 * (at - start)
    positions = range(first_bit // dtype.bits, (first_bit + 7) // dtype.bits + 1)
    nbytes = max(1, dtype.nbytes(1))
    offset = at - (at - start) % nbytes
    value = _read_number(source, offset, dtype, contents.big_endian)
    runs = _group_into_runs(positions, contents.shape)
    return ByteDetail("element", offset, nbytes, value, contents.tensor, None, len(positions), runs)


def _explain_quantized(source: Source, start: int, contents: Contents, at: int) -> ByteDetail:
    part = contents.part
    lane, within = divmod(at - start, part.nbytes // part.lanes)
    block, within = divmod(within, part.step) if part.step else (0, within)
    field = _find_block_field(contents, within)
    offset = at - within + field.offset
    positions = None
    with contextlib.suppress(UnsupportedError, ModuleNotFoundError):
        positions = _find_dependent_elements(contents, block, lane, within)
    return ByteDetail(
        field.name,
        offset,
        field.dtype.word_nbytes,
        _read_number(source, offset, field.dtype, contents.big_endian),
        contents.tensor,
        block if part.step else None,
        None if positions is None else len(positions),
        _group_into_runs(positions or (), contents.shape),
    )


def _measure_item(item_type: str, item: object) -> int:
    """Return how many bytes an item of a GGUF array takes."""
    if isinstance(item, Items):
        return _ARRAY_FRONT_NBYTES + sum(_measure_item(item.type, inner) for inner in item)
    if isinstance(item, str):
        return LENGTH_NBYTES + len(item.encode(errors="surrogateescape"))
    return struct.calcsize(f"<{STRUCT_FORMATS[item_type]}")


def _explain_item(start: int, items: Items, at: int) -> ByteDetail | None:
    for index, item in enumerate(items):
        nbytes = _measure_item(items.type, item)
        if at < start + nbytes:
            value = None if isinstance(item, Items) else make_showable(item)
            return ByteDetail(f"item[{index}]", start, nbytes, value)
        start += nbytes
    return None


def explain_byte(source: Source, claim: Claim, at: int) -> ByteDetail | None:
    """Explain the byte at the file offset `at`, or return None if its span says all there is."""
    contents = claim.contents
    if isinstance(contents, Items):
        return _explain_item(claim.offset, contents, at)
    if contents is None or at - claim.offset >= contents.part.nbytes:
        return None
    explain = _explain_dense if isinstance(contents.codec, Dense) else _explain_quantized
    return explain(source, claim.offset, contents, at)

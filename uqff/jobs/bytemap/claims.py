"""Turning what a header says about a file's bytes into spans that tile the file.

A format's module lists *claims*: ranges that the header gives a meaning. In a broken file they may
overlap, leave gaps or reach past the end. The claim that starts first wins the bytes.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from uqff.formats.gguf.schemas import Items
from uqff.jobs.bytemap.result import ByteSpan
from uqff.quant.codec import Codec, Part, Shape
from uqff.quant.dtypes import DType, to_array
from uqff.storage.buffers import as_bytes
from uqff.storage.source import Source

SMALL_NBYTES = 16
"""A payload up to this size has its values shown. Of any span, so many bytes are shown in hex."""

MAX_TEXT_NBYTES = 256
"""The longest string or piece of JSON that is shown as a value."""


class Contents(NamedTuple):
    """The part of a tensor that a payload is."""

    tensor: str
    codec: Codec
    shape: Shape
    part_name: str
    big_endian: bool = False

    @property
    def part(self) -> Part:
        return self.codec.parts(self.shape)[self.part_name]

    def describe(self) -> str:
        whole = f"{self.codec.name} {list(self.shape)}"
        return whole if len(self.codec.parts(self.shape)) == 1 else f"{self.part_name} of {whole}"


class Claim(NamedTuple):
    """A range of a file, with the meaning that its header gives it."""

    offset: int
    nbytes: int
    path: str
    value: Any = None
    holds: str | None = None
    contents: Contents | Items | None = None  # what lets one byte of it be explained


class Claims(NamedTuple):
    """All that could be made of one file."""

    format: str
    claims: Sequence[Claim]
    alignment: int = 1  # a shorter gap than this is padding
    is_header_whole: bool = True  # otherwise the bytes without a claim were never reached


def name_item(group: str, name: str) -> str:
    """Return the path of a named thing, such as `data["lm_head.weight"]`."""
    return f"{group}[{json.dumps(name, ensure_ascii=False)}]"


def make_showable(value: Any) -> Any:
    """Spell as text the numbers that JSON does not have."""
    if isinstance(value, list):
        return list(map(make_showable, value))
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def decode_numbers(data: bytes, dtype: DType, big_endian: bool = False) -> list[Any]:
    """Return the elements in a few bytes as Python numbers."""
    words = as_bytes(data).reshape(-1, dtype.word_nbytes)
    little_endian = (words[:, ::-1] if big_endian else words).flatten()
    numbers: list[Any] = make_showable(to_array(little_endian, dtype).tolist())
    return numbers


def _name_gap(found: Claims, nbytes: int) -> str:
    if not found.is_header_whole:
        return "unparsed"
    return "padding" if nbytes < found.alignment else "unclaimed"


def _divide_file(found: Claims, file_size: int) -> Iterator[tuple[int, int, Claim]]:
    """Yield the start, the stop and the claim of each run of bytes, making up one for a gap."""
    position = 0
    end_of_file = Claim(file_size, 0, "")
    within = [claim for claim in found.claims if claim.nbytes > 0 and claim.offset < file_size]
    for claim in [*sorted(within, key=lambda claim: claim.offset), end_of_file]:
        if (gap := claim.offset - position) > 0:
            yield position, claim.offset, Claim(position, gap, _name_gap(found, gap))
            position = claim.offset
        stop = min(claim.offset + claim.nbytes, file_size)
        if stop > position:
            yield position, stop, claim
            position = stop


def _find_value(claim: Claim, data: bytes) -> Any:
    """Return the value of a claim. `data` is its start, or all of a small one."""
    if not isinstance(claim.contents, Contents):
        return make_showable(claim.value)
    part = claim.contents.part
    if not len(data) == claim.nbytes == part.nbytes:
        return None
    numbers = decode_numbers(data, part.dtype, claim.contents.big_endian)
    return numbers if part.shape else numbers[0]


def tile_file(source: Source, found: Claims) -> list[tuple[ByteSpan, Claim]]:
    """Return spans that cover a file from end to end, each with the claim behind it."""
    runs = list(_divide_file(found, source.size))
    # The start of a long span is not worth a request of its own.
    longest_read = SMALL_NBYTES if source.is_remote else source.size
    source.prefetch(
        (start, stop - start) for start, stop, _ in runs if stop - start <= SMALL_NBYTES
    )
    tiles = []
    for start, stop, claim in runs:
        nbytes, data = stop - start, b""
        if nbytes <= longest_read:
            data = source.read_bytes(start, min(nbytes, SMALL_NBYTES))
        value = _find_value(claim, data) if nbytes == claim.nbytes else None
        holds = claim.contents.describe() if isinstance(claim.contents, Contents) else claim.holds
        tiles.append((ByteSpan(start, nbytes, claim.path, data.hex(" "), value, holds), claim))
    return tiles

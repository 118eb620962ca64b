"""One safetensors file: its whole header is checked before any entry is handed out."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import construct as cs

from uqff import limits
from uqff.core.model import File
from uqff.errors import InvalidError, MalformedError, UnsupportedError, UqffError, located, quoted
from uqff.formats.impostors import impostor
from uqff.formats.jsontext import check_nesting, parse_object
from uqff.quant.dtypes import DTYPES
from uqff.records.families import Slot
from uqff.storage.source import Source, Span

Frame = cs.Struct("header_length" / cs.Int64ul)  # then that much JSON, then the payloads
FRAME_NBYTES = 8
METADATA = "__metadata__"

_BY_HEADER_NAME = {name.upper(): dtype for name, dtype in DTYPES.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Container:
    name: str  # within its folder
    source: Source
    payload_offset: int
    metadata: dict[str, str] | None
    entries: Mapping[str, Slot]  # in the order of their payloads

    @property
    def file(self) -> File:
        return File(self.name, self.source.name, self.source.size, self.metadata or {})


def _no_constant(text: str) -> None:
    raise ValueError(f"{text} is no JSON value")


def _header_text(source: Source) -> tuple[str, int]:
    head = source.read_bytes(0, min(source.size, 64))
    try:
        if source.size < FRAME_NBYTES:
            raise MalformedError("header-in-bounds", f"the file has only {source.size} bytes; download it again")
        length: int = Frame.parse(head).header_length
        if not head[FRAME_NBYTES:].lstrip().startswith(b"{") and head[FRAME_NBYTES:].strip():
            raise MalformedError("file-is-model", "it is not a UQFF, safetensors or GGUF file")
        limits.HEADER_NBYTES.check(length)
        if (end := FRAME_NBYTES + length) > source.size:
            message = f"the file is cut short: it has {source.size:,} bytes, and its header alone needs {end:,}"
            raise MalformedError("header-in-bounds", f"{message}; download it again")
    except UqffError as error:
        raise impostor(head, source.name) or error from None
    try:
        return source.read_bytes(FRAME_NBYTES, length).decode(), end
    except UnicodeDecodeError as error:
        raise MalformedError("json-valid", f"the header is not UTF-8: {error}") from None


def _integers(value: Any, field: str) -> tuple[int, ...]:
    if type(value) is not list or not all(type(number) is int and 0 <= number < 2**64 for number in value):
        raise MalformedError("entry-fields", f"its {field} is {quoted(value, 60)}, not a list of unsigned integers")
    return tuple(value)


def _entry(fields: Any, source: Source, payload_offset: int) -> Slot:
    try:
        name, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError):
        raise MalformedError("entry-fields", "its entry is no object with dtype, shape and data_offsets") from None
    if len(fields) > 3:
        check_nesting([fields])
    shape, offsets = _integers(shape, "shape"), _integers(offsets, "data_offsets")
    if type(name) is not str or len(offsets) != 2:
        raise MalformedError("entry-fields", "its dtype must be a string, and its data_offsets two numbers")
    if (dtype := _BY_HEADER_NAME.get(name)) is None:
        raise UnsupportedError("type-known", f"its dtype {quoted(name)} is unknown")
    limits.check_shape(shape)
    bits, nbytes = math.prod(shape) * dtype.bits, offsets[1] - offsets[0]
    if bits != nbytes * 8:
        needed = f"{bits // 8:,} bytes" if bits % 8 == 0 else f"{bits:,} bits, which are no whole bytes"
        raise InvalidError("entry-size", f"it spans {nbytes:,} bytes, and {name} of shape {list(shape)} needs {needed}")
    return Slot(dtype, shape, Span(source, payload_offset + offsets[0], nbytes))


def _check_tiling(entries: Mapping[str, Slot], start: int, size: int) -> None:
    for name, (_, _, span) in entries.items():
        if span.offset != start:
            fault = "leaves a hole after" if span.offset > start else "overlaps"
            message = f"its payload {fault} the one before, by {abs(span.offset - start):,} bytes"
            raise InvalidError("payloads-tile", message, tensor=name)
        start += span.nbytes
    if size < start:
        message = f"the file is cut short: it has {size:,} bytes of {start:,}; download it again"
        raise MalformedError("data-in-bounds", message)
    if size > start:
        raise InvalidError("payloads-tile", f"{size - start:,} bytes follow the last payload")


def _metadata(value: Any) -> dict[str, str] | None:
    if value is None or (isinstance(value, dict) and all(isinstance(text, str) for text in value.values())):
        return value
    raise MalformedError("metadata-strings", f"{METADATA} must be an object whose values are strings")


def read_container(source: Source, name: str = "") -> Container:
    with located(source.name):
        text, payload_offset = _header_text(source)
        # -0 is a float to the reference reader and so no size, but Python reads it as 0.
        minus_zero = {"parse_int": lambda digits: -0.0 if digits == "-0" else int(digits)} if "-0" in text else {}
        header = parse_object(text, "the header", parse_constant=_no_constant, **minus_zero)
        metadata = _metadata(header.pop(METADATA, None))
        if "\\u" in text and _SURROGATE.search("".join([*header, *(metadata or {}), *(metadata or {}).values()])):
            raise MalformedError("json-valid", "the header escapes half of a surrogate pair, which is no character")
        limits.TENSOR_COUNT.check(len(header))
        limits.NAME_LENGTH.check(max(map(len, header), default=0))
        entries = {}
        try:
            for key, fields in header.items():
                entries[key] = _entry(fields, source, payload_offset)
        except UqffError as error:
            error.tensor = key
            raise
        entries = dict(sorted(entries.items(), key=lambda item: item[1].span[1:]))
        _check_tiling(entries, payload_offset, source.size)
        return Container(name, source, payload_offset, metadata, entries)

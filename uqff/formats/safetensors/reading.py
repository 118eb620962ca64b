"""One safetensors file: its whole header is checked before any entry is handed out."""

import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import construct as cs

from uqff import limits
from uqff.core.lazy import Lazy
from uqff.core.model import File
from uqff.errors import (
    ArgumentError,
    InvalidError,
    MalformedError,
    UnsupportedError,
    UqffError,
    locate_errors,
    quote,
)
from uqff.formats.impostors import diagnose_impostor
from uqff.formats.jsontext import check_nesting, parse_object
from uqff.quant.codec import Shape
from uqff.quant.dtypes import DTYPES, DType
from uqff.records.families import Slot
from uqff.storage.source import Source, Span

Frame = cs.Struct("header_length" / cs.Int64ul)  # then that much JSON, then the payloads
FRAME_NBYTES = 8
METADATA = "__metadata__"

_BY_HEADER_NAME = {name.upper(): dtype for name, dtype in DTYPES.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_USUAL_ENTRY = re.compile(
    r'"([^"\\\x00-\x1f]*+)": ?+(\{"dtype": ?+"[A-Z0-9_]++", ?+"shape": ?+\[[0-9, ]{0,999}+\], ?+"data_offsets": ?+\[)'
    r"([0-9]++), ?+([0-9]++)\]\}(?:, ?+|\}\Z)"
)

Contents: TypeAlias = tuple[dict[str, str] | None, Mapping[str, Slot]]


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
    raise ArgumentError(f"{text} is no JSON value")


def _header_text(source: Source) -> tuple[str, int]:
    head = source.read_bytes(0, min(source.size, 64))
    try:
        if source.size < FRAME_NBYTES:
            raise MalformedError(
                "header-in-bounds", f"the file has only {source.size} bytes; download it again"
            )
        length: int = Frame.parse(head).header_length
        if not head[FRAME_NBYTES:].lstrip().startswith(b"{") and head[FRAME_NBYTES:].strip():
            raise MalformedError("file-is-model", "it is not a UQFF, safetensors or GGUF file")
        limits.HEADER_NBYTES.check(length)
        if (end := FRAME_NBYTES + length) > source.size:
            message = f"the file is cut short: it has {source.size:,} bytes, and its header alone needs {end:,}"
            raise MalformedError("header-in-bounds", f"{message}; download it again")
    except UqffError as error:
        raise diagnose_impostor(head, source.name) or error from None
    try:
        return source.read_bytes(FRAME_NBYTES, length).decode(), end
    except UnicodeDecodeError as error:
        raise MalformedError("json-valid", f"the header is not UTF-8: {error}") from None


def _integers(value: Any, field: str) -> tuple[int, ...]:
    if type(value) is not list or not all(
        type(number) is int and 0 <= number < 2**64 for number in value
    ):
        raise MalformedError(
            "entry-fields", f"its {field} is {quote(value, 60)}, not a list of unsigned integers"
        )
    return tuple(value)


def _array(name: Any, shape: Any) -> tuple[DType, Shape]:
    shape = _integers(shape, "shape")
    if type(name) is not str:
        raise MalformedError("entry-fields", "its dtype must be a string")
    if (dtype := _BY_HEADER_NAME.get(name)) is None:
        raise UnsupportedError("type-known", f"its dtype {quote(name)} is unknown")
    limits.check_shape(shape)
    return dtype, shape


def _entry(fields: Any, source: Source, payload_offset: int) -> Slot:
    try:
        name, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError):
        raise MalformedError(
            "entry-fields", "its entry is no object with dtype, shape and data_offsets"
        ) from None
    if len(fields) > 3:
        check_nesting([fields])
    if len(offsets := _integers(offsets, "data_offsets")) != 2:
        raise MalformedError("entry-fields", "its data_offsets must be two numbers")
    dtype, shape = _array(name, shape)
    bits, nbytes = math.prod(shape) * dtype.bits, offsets[1] - offsets[0]
    if bits != nbytes * 8:
        needed = (
            f"{bits // 8:,} bytes" if bits % 8 == 0 else f"{bits:,} bits, which are no whole bytes"
        )
        raise InvalidError(
            "entry-size",
            f"it spans {nbytes:,} bytes, and {name} of shape {list(shape)} needs {needed}",
        )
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
    if value is None or (
        isinstance(value, dict) and all(isinstance(text, str) for text in value.values())
    ):
        return value
    raise MalformedError(
        "metadata-strings", f"{METADATA} must be an object whose values are strings"
    )


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ArgumentError(f"{quote(digits, 40)} is out of range")
    return number


def parse_header(text: str) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The entries as JSON gives them, unchecked, and the metadata."""
    # -0 is a float to the reference reader and so no size, but Python reads it as 0.
    minus_zero = (
        {"parse_int": lambda digits: -0.0 if digits == "-0" else int(digits)}
        if "-0" in text
        else {}
    )
    header = parse_object(
        text, "the header", parse_constant=_no_constant, parse_float=_finite, **minus_zero
    )
    if _ESCAPED_SURROGATE.search(text):
        check_nesting(header)
        if _SURROGATE.search(json.dumps(header, ensure_ascii=False)):
            raise MalformedError(
                "json-valid", "the header escapes half of a surrogate pair, which is no character"
            )
    return header, _metadata(header.pop(METADATA, None))


def _check_names(names: Collection[str]) -> None:
    limits.TENSOR_COUNT.check(len(names))
    limits.NAME_LENGTH.check(max(map(len, names), default=0))


def read_any_header(text: str, source: Source, payload_offset: int) -> Contents:
    header, metadata = parse_header(text)
    _check_names(header)
    entries = {}
    try:
        for key, fields in header.items():
            entries[key] = _entry(fields, source, payload_offset)
    except UqffError as error:
        error.tensor = key
        raise
    entries = dict(sorted(entries.items(), key=lambda item: item[1].span[1:]))
    _check_tiling(entries, payload_offset, source.size)
    return metadata, entries


def read_usual_header(text: str, source: Source, payload_offset: int) -> Contents | None:
    """The bulk path, for a sound header that lists plain entries in the order of their payloads, after any metadata.

    It checks each distinct dtype and shape once, and builds nothing for an entry until that is asked for. It never
    raises: at the first doubt it returns None, and leaves the verdict to `read_any_header`.
    """
    front, *fields = _USUAL_ENTRY.split(text, limits.TENSOR_COUNT.maximum)
    names, kinds, begins, ends, between = (fields[column::5] for column in range(5))
    rows = dict(zip(names, range(len(names)), strict=True))
    if not names or any(between) or len(rows) < len(names) or METADATA in rows or text[-1] != "}":
        return None
    try:
        others, metadata = parse_header(
            front + '"":0}'
        )  # valid only if a key of the outer object is due next
        _check_names(names)
        parsed = {kind: json.loads(kind + "]}") for kind in set(kinds)}
        arrays = {kind: _array(entry["dtype"], entry["shape"]) for kind, entry in parsed.items()}
    except (UqffError, ValueError):
        return None
    bits = {kind: math.prod(shape) * dtype.bits for kind, (dtype, shape) in arrays.items()}
    sizes = {kind: count // 8 for kind, count in bits.items()}
    offsets = list(itertools.accumulate(map(sizes.__getitem__, kinds), initial=0))
    texts = list(map(str, offsets))
    tiled = (
        begins == texts[:-1] and ends == texts[1:] and payload_offset + offsets[-1] == source.size
    )
    if not tiled or list(others) != [""] or any(count % 8 for count in bits.values()):
        return None

    def slot(_: str, row: int) -> Slot:
        return Slot(
            *arrays[kinds[row]], Span(source, payload_offset + offsets[row], sizes[kinds[row]])
        )

    return metadata, Lazy(rows, slot)


def read_container(source: Source, name: str = "") -> Container:
    with locate_errors(source.name):
        text, payload_offset = _header_text(source)
        text = text.rstrip(" ")
        contents = read_usual_header(text, source, payload_offset) or read_any_header(
            text, source, payload_offset
        )
        return Container(name, source, payload_offset, *contents)

"""Reading one safetensors file. Its whole header is checked before any entry is handed out.

There are two ways through a header, and they give the same result. `read_any_header` is the plain
one, and decides what is valid. `read_usual_header` is a fast path for the form that nearly every
writer produces, which matters because a header may have a hundred thousand entries.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from uqff import limits
from uqff.core.lazy import Lazy
from uqff.core.model import File
from uqff.errors import (
    InvalidError,
    MalformedError,
    UnsupportedError,
    UqffError,
    locate_errors,
    quote,
)
from uqff.formats.impostors import HEAD_NBYTES, diagnose_impostor
from uqff.formats.jsontext import check_nesting, parse_object
from uqff.formats.safetensors.members import find_header_fault
from uqff.quant.codec import Shape
from uqff.quant.dtypes import DTYPES, DType
from uqff.records.families import Slot
from uqff.storage.source import Source, Span

FRAME_NBYTES = 8  # the length of the JSON that follows, little-endian; then come the payloads
METADATA = "__metadata__"

_DTYPES_BY_HEADER_NAME = {name.upper(): dtype for name, dtype in DTYPES.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

# An entry as writers usually spell it. The quantifiers are possessive, so nothing backtracks.
_USUAL_ENTRY = re.compile(
    # Group 1 is the name, if it has no escapes.
    r'"([^"\\\x00-\x1f]*+)": ?+'
    # Group 2 is the *form*: all the text up to the offsets, which many entries have in common.
    r'(\{"dtype": ?+"[A-Z0-9_]++", ?+"shape": ?+\[[0-9, ]{0,999}+\], ?+"data_offsets": ?+\[)'
    # Groups 3 and 4 are the two offsets.
    r"([0-9]++), ?+([0-9]++)\]\}"
    # Then comes either another entry or the end of the header.
    r"(?:, ?+|\}\Z)"
)

# The entries are matched in runs of about this many characters, so that the many short strings
# which that makes stay in the processor's cache.
_RUN_LENGTH = 1 << 15
_ENTRY_END = re.compile(r"\]\}, ?+")

Contents: TypeAlias = tuple[dict[str, str] | None, Mapping[str, Slot]]
"""A header's metadata, and its entries in the order of their payloads."""


@dataclass(frozen=True, slots=True)
class Container:
    """One safetensors file whose header has been read and checked."""

    name: str  # within its folder
    source: Source
    payload_offset: int  # where the header ends
    metadata: dict[str, str] | None
    entries: Mapping[str, Slot]  # in the order of their payloads

    @property
    def file(self) -> File:
        return File(self.name, self.source.name, self.source.size, self.metadata or {})


def _parse_header_length(head: bytes, file_size: int) -> int:
    if file_size < FRAME_NBYTES:
        message = f"the file has only {file_size} bytes; download it again"
        raise MalformedError("header-in-bounds", message)
    json_start = head[FRAME_NBYTES:].lstrip()
    if json_start and not json_start.startswith(b"{"):
        raise MalformedError("file-is-model", "it is not a UQFF, safetensors or GGUF file")
    length = int.from_bytes(head[:FRAME_NBYTES], "little")
    limits.HEADER_NBYTES.check(length)
    if FRAME_NBYTES + length > file_size:
        message = (
            f"the file is cut short: it has {file_size:,} bytes, "
            f"and its header alone needs {FRAME_NBYTES + length:,}; download it again"
        )
        raise MalformedError("header-in-bounds", message)
    return length


def _read_header_text(source: Source) -> tuple[str, int]:
    """Return the header's JSON without its padding, and the offset at which the payloads start."""
    head = source.read_bytes(0, min(source.size, HEAD_NBYTES))
    try:
        length = _parse_header_length(head, source.size)
    except UqffError as error:
        with locate_errors(offset=0):
            raise diagnose_impostor(head, source.name) or error from None
    try:
        text = source.read_bytes(FRAME_NBYTES, length).decode()
    except UnicodeDecodeError as error:
        message = f"the header is not UTF-8: {error}"
        raise MalformedError("json-valid", message, offset=FRAME_NBYTES + error.start) from None
    return text.rstrip(" "), FRAME_NBYTES + length


# Python's JSON parser takes some numbers that the reference reader does not. These three hooks
# close the gaps, and `parse_object` turns their `ValueError` into a fault of the file.


def _refuse_constant(text: str) -> None:
    raise ValueError(f"{text} is no JSON value")


def _parse_finite_float(digits: str) -> float:
    number = float(digits)
    if math.isinf(number):
        raise ValueError(f"{quote(digits, 40)} is out of range")
    return number


def _parse_integer(digits: str) -> int | float:
    """Read -0 as a float, as the reference reader does, so that it cannot pass for a size."""
    return -0.0 if digits == "-0" else int(digits)


def _check_no_lone_surrogate(header: dict[str, Any]) -> None:
    check_nesting(header)  # since `json.dumps` recurses
    if _SURROGATE.search(json.dumps(header, ensure_ascii=False)):
        message = "the header escapes half of a surrogate pair, which is no character"
        raise MalformedError("json-valid", message)


def _check_metadata(metadata: Any) -> None:
    if metadata is None:
        return
    if not isinstance(metadata, dict) or not all(
        isinstance(text, str) for text in metadata.values()
    ):
        message = f"{METADATA} must be an object whose values are strings"
        raise MalformedError("metadata-strings", message)


def parse_header(text: str) -> tuple[dict[str, Any], dict[str, str] | None]:
    """Parse a header's JSON into its entries, which are not yet checked, and its metadata."""
    header = parse_object(
        text,
        "the header",
        parse_constant=_refuse_constant,
        parse_float=_parse_finite_float,
        parse_int=_parse_integer if "-0" in text else None,  # a hook for every integer is slow
    )
    if _ESCAPED_SURROGATE.search(text):
        _check_no_lone_surrogate(header)
    metadata = header.pop(METADATA, None)
    _check_metadata(metadata)
    return header, metadata


def is_u64_list(value: Any) -> TypeGuard[list[int]]:
    """Tell whether a JSON value is a list of unsigned 64-bit integers. A boolean is not one."""
    return type(value) is list and all(
        type(number) is int and 0 <= number < 2**64 for number in value
    )


def _make_integers_error(field: str, value: Any) -> MalformedError:
    message = f"its {field} is {quote(value, 60)}, not a list of unsigned integers"
    return MalformedError("entry-fields", message)


def _parse_dtype_and_shape(dtype_name: Any, lengths: Any) -> tuple[DType, Shape]:
    if not is_u64_list(lengths):
        raise _make_integers_error("shape", lengths)
    if type(dtype_name) is not str:
        raise MalformedError("entry-fields", "its dtype must be a string")
    dtype = _DTYPES_BY_HEADER_NAME.get(dtype_name)
    if dtype is None:
        raise UnsupportedError("type-known", f"its dtype {quote(dtype_name)} is unknown")
    shape = tuple(lengths)
    limits.check_shape(shape)
    return dtype, shape


def _parse_entry(fields: Any, source: Source, payload_offset: int) -> Slot:
    try:
        dtype_name, lengths, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError):
        message = "its entry is no object with dtype, shape and data_offsets"
        raise MalformedError("entry-fields", message) from None
    if len(fields) > 3:  # unknown fields are allowed, but not at any depth
        check_nesting([fields])
    if not is_u64_list(offsets):
        raise _make_integers_error("data_offsets", offsets)
    if len(offsets) != 2:
        raise MalformedError("entry-fields", "its data_offsets must be two numbers")
    dtype, shape = _parse_dtype_and_shape(dtype_name, lengths)

    start, stop = offsets
    nbytes = stop - start
    bits = math.prod(shape) * dtype.bits
    if bits != nbytes * 8:
        needed = f"{bits:,} bits, which are no whole bytes" if bits % 8 else f"{bits // 8:,} bytes"
        message = (
            f"it spans {nbytes:,} bytes, and {dtype_name} of shape {list(shape)} needs {needed}"
        )
        raise InvalidError("entry-size", message)
    return Slot(dtype, shape, Span(source, payload_offset + start, nbytes))


def _check_payloads_fill_file(
    entries: Mapping[str, Slot], payload_offset: int, file_size: int
) -> None:
    """Check that the payloads, in this order, follow each other up to the end of the file."""
    end = payload_offset
    for name, (_, _, span) in entries.items():
        if span.offset != end:
            fault = "leaves a hole after" if span.offset > end else "overlaps"
            message = f"its payload {fault} the one before, by {abs(span.offset - end):,} bytes"
            raise InvalidError("payloads-tile", message, tensor=name)
        end += span.nbytes
    if file_size < end:
        message = f"the file is cut short: it has {file_size:,} bytes of {end:,}; download it again"
        raise MalformedError("data-in-bounds", message, offset=file_size)
    if file_size > end:
        message = f"{file_size - end:,} bytes follow the last payload"
        raise InvalidError("payloads-tile", message, offset=end)


def _check_names(names: Collection[str]) -> None:
    limits.TENSOR_COUNT.check(len(names))
    limits.NAME_LENGTH.check(max(map(len, names), default=0))


def read_any_header(text: str, source: Source, payload_offset: int) -> Contents:
    """Check a header entry by entry, and raise an error for its first fault."""
    header, metadata = parse_header(text)
    _check_names(header)
    entries = {}
    for name, fields in header.items():
        try:
            entries[name] = _parse_entry(fields, source, payload_offset)
        except UqffError as error:  # `locate_errors` would cost too much for each entry
            error.tensor = name
            raise

    def locate_payload(item: tuple[str, Slot]) -> tuple[int, int]:
        span = item[1].span
        return span.offset, span.nbytes  # so an empty payload precedes another at the same offset

    entries = dict(sorted(entries.items(), key=locate_payload))
    _check_payloads_fill_file(entries, payload_offset, source.size)
    return metadata, entries


class _Form(NamedTuple):
    """What the entries with one dtype and shape have in common."""

    dtype: DType
    shape: Shape
    nbytes: int


def _parse_form(text: str) -> _Form:
    """Parse the second group of `_USUAL_ENTRY`. Raise `ValueError` if it fills no whole bytes."""
    fields = json.loads(text + "]}")
    dtype, shape = _parse_dtype_and_shape(fields["dtype"], fields["shape"])
    nbytes, spare_bits = divmod(math.prod(shape) * dtype.bits, 8)
    if spare_bits:
        raise ValueError(f"{spare_bits} bits are left over")
    return _Form(dtype, shape, nbytes)


def _cut_into_runs(text: str, start: int) -> Iterator[str]:
    """Cut the text from `start` on, at places that look like the end of an entry."""
    while end := _ENTRY_END.search(text, start + _RUN_LENGTH):
        yield text[start : end.end()]
        start = end.end()
    yield text[start:]


def _parse_usual_entries(text: str, start: int) -> tuple[list[str], list[_Form], list[int]]:
    """Return the names and forms of the entries from `start` on, and the offsets between them.

    Raises:
        ValueError: The text holds something else, or the payloads do not follow each other.
        UqffError: An entry is faulty.
    """
    names: list[str] = []
    forms: list[_Form] = []
    offsets = [0]
    parse_form = functools.cache(_parse_form)
    for run in _cut_into_runs(text, start):
        # Splitting gives the text before, between and after the entries, and their four groups.
        columns = _USUAL_ENTRY.split(run)
        gaps, run_names, form_texts, starts, stops = (columns[column::5] for column in range(5))
        if any(gaps):
            raise ValueError("something lies between the entries")
        _check_names(run_names)
        names += run_names
        limits.TENSOR_COUNT.check(len(names))
        run_forms = list(map(parse_form, form_texts))
        forms += run_forms

        # The sizes fix every offset. Comparing those as text also catches a spelling such as 007.
        sizes = [form.nbytes for form in run_forms]
        run_offsets = list(itertools.accumulate(sizes, initial=offsets.pop()))
        offset_texts = list(map(str, run_offsets))
        if starts != offset_texts[:-1] or stops != offset_texts[1:]:
            raise ValueError("the payloads do not follow each other")
        offsets += run_offsets
    return names, forms, offsets


def read_usual_header(text: str, source: Source, payload_offset: int) -> Contents | None:
    """Read a valid header that has any metadata first, and then plain entries in payload order.

    Each distinct dtype and shape is checked once, and nothing is built for an entry until it is
    asked for. This function never raises an error. At the first doubt it returns None, and leaves
    the verdict to `read_any_header`.
    """
    first = _USUAL_ENTRY.search(text)
    if first is None or not text.endswith("}"):
        return None
    try:
        names, forms, offsets = _parse_usual_entries(text, first.start())
        # With a dummy entry added, the front parses only if it ends where a key of the outermost
        # object is due. That rules out entries that were matched inside a string or another entry.
        front_entries, metadata = parse_header(text[: first.start()] + '"":0}')
    except (UqffError, ValueError):
        return None
    if list(front_entries) != [""] or payload_offset + offsets[-1] != source.size:
        return None
    rows = dict(zip(names, range(len(names)), strict=True))
    if len(rows) < len(names) or METADATA in rows:
        return None

    def make_slot(_name: str, row: int) -> Slot:
        dtype, shape, nbytes = forms[row]
        return Slot(dtype, shape, Span(source, payload_offset + offsets[row], nbytes))

    return metadata, Lazy(rows, make_slot, keep=False)


def read_container(source: Source, name: str = "") -> Container:
    """Read and check the header of one file. `name` is its name within its folder."""
    with locate_errors(source.name):
        text, payload_offset = _read_header_text(source)
        contents = read_usual_header(text, source, payload_offset)
        if contents is None:
            try:
                contents = read_any_header(text, source, payload_offset)
            except UqffError as error:
                if error.offset is None:
                    error.offset = FRAME_NBYTES + find_header_fault(text.encode(), error)
                raise
    metadata, entries = contents
    return Container(name, source, payload_offset, metadata, entries)

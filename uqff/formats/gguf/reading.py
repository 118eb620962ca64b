"""Reading one GGUF file. Its whole header is checked before any tensor is handed out."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from uqff.core.model import File
from uqff.core.view import Stored
from uqff.errors import Findings, InvalidError, MalformedError, locate_errors, quote
from uqff.formats.gguf.header import Header, read_header
from uqff.formats.gguf.payloads import find_stored_codec, make_stored_view
from uqff.formats.gguf.schemas import ALIGNMENT, DEFAULT_ALIGNMENT, Items, Metadata
from uqff.formats.gguf.unknown_types import UnknownPayload
from uqff.storage.buffers import padded
from uqff.storage.source import Source, Span

# These two limits are llama.cpp's. The format itself allows more.
MAX_NAME_NBYTES = 63
MAX_RANK = 4

UNRUNNABLE = frozenset({"q8_1", "q8k"})
"""GGUF has codes for these types, but llama.cpp crashes on a weight in either."""


@dataclass(frozen=True, slots=True)
class Gguf:
    """One GGUF file whose header has been read and checked."""

    name: str  # within its folder
    source: Source
    metadata: Metadata
    views: dict[str, Stored]  # in the header's order

    @property
    def file(self) -> File:
        return File(self.name, self.source.name, self.source.size, self.metadata)


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _read_alignment(metadata: Metadata) -> int:
    alignment = metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)
    is_positive = type(alignment) is int and alignment > 0
    # The specification asks for a multiple of 8 and llama.cpp for a power of two. Either is taken.
    if is_positive and (alignment % 8 == 0 or _is_power_of_two(alignment)):
        return int(alignment)
    message = f"{ALIGNMENT} is {quote(alignment)}, no power of two or multiple of 8"
    raise InvalidError("gguf-alignment", message)


def _make_views(header: Header, source: Source, alignment: int) -> dict[str, Stored]:
    data_offset = padded(header.nbytes, alignment)
    big_endian = header.order == ">"
    starts = sorted({data_offset + info.offset for info in header.tensors})
    views: dict[str, Stored] = {}
    for info in header.tensors:
        name, offset = info.name, info.offset
        with locate_errors(tensor=name, offset=info.locate_type()):
            if name in views:
                message = "it is listed more than once"
                raise InvalidError("names-unique", message, offset=info.position)
            if offset % alignment:
                message = f"its offset {offset:,} is no multiple of {alignment}"
                raise InvalidError("gguf-alignment", message, offset=info.locate_offset())
            start, shape, code = data_offset + offset, info.shape, info.type_code
            if find_stored_codec(code) is not None:
                view = make_stored_view(name, shape, code, source, start, big_endian=big_endian)
            else:
                span = (
                    _reach_to_next(source, start, starts) if all(shape) else Span(source, start, 0)
                )
                is_copyable = not big_endian and DEFAULT_ALIGNMENT % alignment == 0
                view = UnknownPayload(name, shape, code, span, is_copyable=is_copyable)
            views[name] = view
    return views


def _reach_to_next(source: Source, start: int, starts: list[int]) -> Span:
    """Return the bytes up to the next of the sorted `starts`, or else to the end of the file."""
    following = bisect.bisect_right(starts, start)
    stop = starts[following] if following < len(starts) else source.size
    return Span(source, start, max(1, stop - start))  # so a file that ends before it is cut short


def _report_unknown_types(header: Header, views: dict[str, Stored], findings: Findings) -> None:
    """Report the first tensor of each unknown type. Its code may as well be a damaged one."""
    reported = set()
    for info in header.tensors:
        view = views[info.name]
        if isinstance(view, UnknownPayload) and info.type_code not in reported:
            reported.add(info.type_code)
            error = view.make_error("its size and its values cannot be checked")
            error.offset = info.locate_type()
            findings.fail(error)


def _check_payload_bounds(header: Header, views: dict[str, Stored], file_size: int) -> None:
    """Check that no two payloads overlap, and that all lie within the file."""
    not_empty = [view for view in views.values() if view.size]
    not_empty.sort(key=lambda view: view.main.offset)
    for previous, view in itertools.pairwise(not_empty):
        overlap = previous.main.offset + previous.nbytes - view.main.offset
        if overlap > 0:
            message = f"its payload overlaps that of {quote(previous.name)} by {overlap:,} bytes"
            offset = next(info for info in header.tensors if info.name == view.name).locate_offset()
            raise InvalidError("payloads-tile", message, tensor=view.name, offset=offset)
    end = max((view.main.offset + view.nbytes for view in views.values()), default=0)
    if end > file_size:
        message = f"the file is cut short: it has {file_size:,} bytes of {end:,}; download it again"
        raise MalformedError("data-in-bounds", message, offset=file_size)


def _find_unportable_features(
    header: Header, views: dict[str, Stored], alignment: int
) -> Iterator[tuple[str, str | None, int]]:
    """Yield what the format allows and llama.cpp refuses, with its tensor, if any, and offset."""
    if not _is_power_of_two(alignment) or header.metadata.types.get(ALIGNMENT, "u32") != "u32":
        yield (
            f"{ALIGNMENT} is no power of two of the type u32",
            None,
            header.key_positions[ALIGNMENT],
        )
    for key, value in header.metadata.items():
        if isinstance(value, Items) and value.type == "array":
            yield f"the key {quote(key)} holds nested arrays", None, header.key_positions[key]
    expected_offset = 0
    for name, shape, _, offset, position, _ in header.tensors:
        view = views[name]
        if len(name.encode()) > MAX_NAME_NBYTES:
            yield f"its name has more than {MAX_NAME_NBYTES} bytes", name, position
        if len(shape) > MAX_RANK:
            yield f"it has more than {MAX_RANK} dimensions", name, position
        if not view.size:
            yield "it is empty", name, position
        if view.codec.name in UNRUNNABLE:
            yield f"its type is {view.codec.name}", name, position
        if offset != expected_offset:
            yield "its payload does not follow that of the tensor listed before it", name, position
        expected_offset = padded(offset + view.nbytes, alignment)


def read_gguf(source: Source, name: str = "", findings: Findings | None = None) -> Gguf:
    """Read and check the header of one file.

    Args:
        source: The file.
        name: Its name within its folder.
        findings: If it collects, it also gets an error for each unknown type, and a warning for
            each other thing that llama.cpp would refuse.
    """
    with locate_errors(source.name):
        header = read_header(source)
        with locate_errors(offset=header.key_positions.get(ALIGNMENT)):
            alignment = _read_alignment(header.metadata)
        views = _make_views(header, source, alignment)
        _check_payload_bounds(header, views, source.size)
    if findings is not None and findings.collect:
        _report_unknown_types(header, views, findings)
        reported = set()
        for cause, tensor, offset in _find_unportable_features(header, views, alignment):
            if cause not in reported:  # the first tensor stands for all that share a cause
                reported.add(cause)
                message = f"{cause}, which llama.cpp does not take"
                findings.warn(
                    "gguf-portable", message, file=source.name, tensor=tensor, offset=offset
                )
    return Gguf(name, source, header.metadata, views)

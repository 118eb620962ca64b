"""One GGUF file: its whole header is checked before any tensor is handed out."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from uqff.core.model import File
from uqff.core.view import Stored
from uqff.errors import Findings, InvalidError, MalformedError, locate_errors, quote
from uqff.formats.gguf.header import Header, read_header
from uqff.formats.gguf.payloads import stored_view
from uqff.formats.gguf.schemas import ALIGNMENT, DEFAULT_ALIGNMENT, Items, Metadata
from uqff.storage.buffers import padded
from uqff.storage.source import Source

MAX_NAME_NBYTES, MAX_RANK = 63, 4  # llama.cpp's
UNRUNNABLE = frozenset({"q8_1", "q8k"})
"""GGUF has codes for these, and llama.cpp crashes on a weight in either."""


@dataclass(frozen=True, slots=True)
class Gguf:
    name: str  # within its folder
    source: Source
    metadata: Metadata
    views: dict[str, Stored]  # in the header's order

    @property
    def file(self) -> File:
        return File(self.name, self.source.name, self.source.size, self.metadata)


def _alignment(metadata: Metadata) -> int:
    alignment = metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)
    # The specification asks for a multiple of 8 and llama.cpp for a power of two, so either is taken.
    if type(alignment) is not int or alignment < 1 or (alignment % 8 and alignment.bit_count() > 1):
        raise InvalidError(
            "gguf-alignment", f"{ALIGNMENT} is {quote(alignment)}, no power of two or multiple of 8"
        )
    return alignment


def _check_places(views: dict[str, Stored], size: int) -> None:
    ordered = sorted(
        (view for view in views.values() if view.size), key=lambda view: view.main.offset
    )
    for before, view in itertools.pairwise(ordered):
        if (excess := before.main.offset + before.nbytes - view.main.offset) > 0:
            message = f"its payload overlaps that of {quote(before.name)} by {excess:,} bytes"
            raise InvalidError("payloads-tile", message, tensor=view.name)
    if (end := max((view.main.offset + view.nbytes for view in views.values()), default=0)) > size:
        message = f"the file is cut short: it has {size:,} bytes of {end:,}; download it again"
        raise MalformedError("data-in-bounds", message)


def _refusals(
    header: Header, views: dict[str, Stored], alignment: int
) -> Iterator[tuple[str, str | None]]:
    """What the format allows and llama.cpp does not, with the tensor."""
    if alignment.bit_count() > 1 or header.metadata.types.get(ALIGNMENT, "u32") != "u32":
        yield f"{ALIGNMENT} is no power of two of the type u32", None
    for key, value in header.metadata.items():
        if isinstance(value, Items) and value.type == "array":
            yield f"the key {quote(key)} holds nested arrays", None
    expected = 0
    for name, shape, _, offset in header.tensors:
        if len(name.encode()) > MAX_NAME_NBYTES:
            yield f"its name has more than {MAX_NAME_NBYTES} bytes", name
        if len(shape) > MAX_RANK:
            yield f"it has more than {MAX_RANK} dimensions", name
        if views[name].codec.name in UNRUNNABLE:
            yield f"its type is {views[name].codec.name}", name
        if offset != expected:
            yield "its payload does not follow that of the tensor listed before it", name
        expected = padded(offset + views[name].nbytes, alignment)


def read_gguf(source: Source, name: str = "", findings: Findings | None = None) -> Gguf:
    with locate_errors(source.name):
        header = read_header(source)
        alignment = _alignment(header.metadata)
        start, big_endian = padded(header.nbytes, alignment), header.order == ">"
        views: dict[str, Stored] = {}
        for key, shape, code, offset in header.tensors:
            with locate_errors(tensor=key):
                if key in views:
                    raise InvalidError("names-unique", "it is listed more than once")
                if offset % alignment:
                    raise InvalidError(
                        "gguf-alignment", f"its offset {offset:,} is no multiple of {alignment}"
                    )
                views[key] = stored_view(
                    key, shape, code, source, start + offset, big_endian=big_endian
                )
        _check_places(views, source.size)
    if findings is not None and findings.collect:
        first: dict[str, str | None] = {}
        for cause, tensor in _refusals(header, views, alignment):
            first.setdefault(cause, tensor)
        for cause, tensor in first.items():
            findings.warn(
                "gguf-portable",
                f"{cause}, which llama.cpp does not take",
                file=source.name,
                tensor=tensor,
            )
    return Gguf(name, source, header.metadata, views)

"""What a fault is, what it is applied to, and the ways of changing a file that faults share."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uqff.core.model import Model
from uqff.core.view import Stored, View
from uqff.formats.gguf.header import Header, read_header
from uqff.formats.safetensors.reading import FRAME_NBYTES, METADATA, Container, read_container
from uqff.formats.safetensors.writing import DIGESTS, format_compact_json, frame_header
from uqff.quant.floats import split_range
from uqff.storage.buffers import padded
from uqff.storage.source import Source

CHECKPOINTS = ("safetensors", "sharded", "dcp")
EXPORTS = ("uqff-0", "uqff")
CONTAINERS = (*CHECKPOINTS, *EXPORTS)
ALL_FORMATS = (*CONTAINERS, "gguf")

_CHUNK_NBYTES = 1 << 22
_HEADER_GROWTH_NBYTES = 64  # a header grows in such steps, so that its payloads stay aligned


def name_formats(formats: Sequence[str]) -> str:
    """Name some formats briefly, as in "all but gguf"."""
    others = [name for name in ALL_FORMATS if name not in formats]
    if len(others) > 1:
        return ", ".join(formats)
    return f"all but {others[0]}" if others else "all"


class Edit(NamedTuple):
    """Puts `data` in place of `nbytes` bytes at an offset of a file."""

    offset: int
    nbytes: int
    data: bytes = b""


class Change(NamedTuple):
    """What happens to one file of a folder: edits in the order of their offsets, or removal."""

    name: str
    edits: Sequence[Edit] = ()
    removes: bool = False


class NoPlaceError(Exception):
    """A file has nothing that a fault could be put into. The message says what it would need."""


def stream_edited(source: Source, edits: Sequence[Edit], start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of a file as it is after these edits, which lie within it."""
    for offset, nbytes, data in [*edits, Edit(stop, 0)]:
        for low, high in split_range(offset - start, _CHUNK_NBYTES):
            yield source.read_bytes(start + low, high - low)
        yield data
        start = offset + nbytes


@dataclass(frozen=True)
class Victim:
    """One file of an open model, which is about to be damaged.

    Attributes:
        model: The model, as it is stored.
        name: The file's name in the model's folder.
    """

    model: Model
    name: str

    @property
    def source(self) -> Source:
        return self.model.folder.open(self.name)

    @property
    def format(self) -> str:
        """The model's format, as `make_model` names it."""
        if self.model.has_records:
            return "uqff-0"
        is_sharded = self.model.format == "safetensors" and len(self.model.files) > 1
        return "sharded" if is_sharded else self.model.format

    @functools.cached_property
    def container(self) -> Container:
        return read_container(self.source, self.name)

    @functools.cached_property
    def gguf(self) -> Header:
        return read_header(self.source)

    @property
    def header_nbytes(self) -> int:
        return self.gguf.nbytes if self.format == "gguf" else self.container.payload_offset

    def list_tensors(self) -> list[Stored]:
        """Return the tensors that lie in this file and are not empty, in the order of payloads."""
        views: Mapping[str, View] = self.model.views
        if self.format == "dcp":  # its tensors are spread over files, so take this file's pieces
            views = {name: slot.view(name) for name, slot in self.container.entries.items()}
        held = [
            view
            for view in views.values()
            if isinstance(view, Stored) and view.file == self.source.name and view.size
        ]
        return sorted(held, key=lambda view: view.main.offset)

    def edit(self, *edits: Edit) -> Change:
        """Change the file in these places."""
        return Change(self.name, edits)

    def parse_header(self) -> dict[str, Any]:
        """Return the JSON of a safetensors header, for the caller to change."""
        text = self.source.read_bytes(FRAME_NBYTES, self.header_nbytes - FRAME_NBYTES)
        header: dict[str, Any] = json.loads(text)
        return header

    def replace_header(self, header: Mapping[str, Any] | str) -> Edit:
        """Replace a safetensors header. If the new one fits, the payloads stay where they are."""
        text = (header if isinstance(header, str) else format_compact_json(header)).encode()
        excess = max(0, FRAME_NBYTES + len(text) - self.header_nbytes)
        payload_offset = self.header_nbytes + padded(excess, _HEADER_GROWTH_NBYTES)
        return Edit(0, self.header_nbytes, frame_header(text, payload_offset))

    def overwrite(self, offset: int, data: bytes) -> Change:
        """Overwrite bytes of a payload. Any digest follows, so that there is only one fault."""
        edit = Edit(offset, len(data), data)
        if self.format == "gguf" or DIGESTS not in (self.container.metadata or {}):
            return self.edit(edit)
        header = self.parse_header()
        for name, (_, _, span) in self.container.entries.items():
            if span.offset <= offset < span.offset + span.nbytes:
                digest = hashlib.sha256()
                for chunk in stream_edited(
                    self.source, [edit], span.offset, span.offset + span.nbytes
                ):
                    digest.update(chunk)
                _set_digest(header, name, digest.hexdigest())
        return self.edit(self.replace_header(header), edit)

    def drop_entry(self, name: str) -> Change:
        """Take an entry out of a safetensors file, which stays sound as a file."""
        header, span = self.parse_header(), self.container.entries[name].span
        _, removed_stop = header.pop(name)["data_offsets"]
        for other, entry in header.items():
            if other != METADATA and entry["data_offsets"][0] >= removed_stop:
                entry["data_offsets"] = [offset - span.nbytes for offset in entry["data_offsets"]]
        _set_digest(header, name, None)
        return self.edit(self.replace_header(header), Edit(span.offset, span.nbytes))


def _set_digest(header: dict[str, Any], name: str, digest: str | None) -> None:
    """Set or remove an entry's digest, if the header has digests."""
    metadata = header.get(METADATA) or {}
    if DIGESTS in metadata:
        digests = json.loads(metadata[DIGESTS]) | {name: digest}
        kept = {entry: text for entry, text in digests.items() if text is not None}
        metadata[DIGESTS] = format_compact_json(kept)


@dataclass(frozen=True, slots=True)
class Fault:
    """A named way to damage a model.

    Attributes:
        name: Its name, such as "truncated".
        rule: The ID of the rule that `verify` reports for it.
        formats: The formats that it can be applied to, as `make_model` names them.
        description: A sentence on what is done to the model.
    """

    name: str
    rule: str
    formats: tuple[str, ...]
    description: str
    plan: Callable[[Victim], Change] = field(repr=False, compare=False)


class FaultTable(list[Fault]):
    """The faults of one module, which `add` enters as a decorator."""

    def add(
        self, name: str, rule: str, formats: Sequence[str]
    ) -> Callable[[Callable[[Victim], Change]], Callable[[Victim], Change]]:
        """Enter a function that plans a fault. Its docstring becomes the fault's description."""

        def enter(plan: Callable[[Victim], Change]) -> Callable[[Victim], Change]:
            self.append(Fault(name, rule, tuple(formats), plan.__doc__ or "", plan))
            return plan

        return enter

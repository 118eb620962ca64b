"""The claims of a GGUF file, found by stepping through the schemas of its header field by field.

Nothing is judged here. The walk goes on past a repeated name or an unknown tensor type, and ends
only where the next field cannot be found.
"""

import bisect
from collections.abc import Iterator
from typing import Any

from uqff import limits
from uqff.errors import UqffError
from uqff.formats.gguf.header import HeaderParser, HeaderStream, find_byte_order, find_value_type
from uqff.formats.gguf.payloads import find_stored_codec
from uqff.formats.gguf.schemas import ALIGNMENT, DEFAULT_ALIGNMENT, VALUE_TYPES, make_schemas
from uqff.jobs.bytemap.claims import MAX_TEXT_NBYTES, Claim, Claims, Contents, name_item
from uqff.storage.buffers import padded
from uqff.storage.source import Source

LENGTH_NBYTES = 8
"""The size of the length that precedes a string."""

_MAX_SHOWN_ITEMS = 8


def _decode_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _name_value_type(code: int) -> str | None:
    return VALUE_TYPES[code] if code < len(VALUE_TYPES) else None


class _HeaderWalk:
    """Parses a header, and makes a claim for each field as soon as it has been read."""

    def __init__(self, source: Source) -> None:
        self.stream = HeaderStream(source)
        self.order = find_byte_order(source.read_bytes(0, min(source.size, 8)))
        self.schemas = make_schemas(self.order)
        self.parser = HeaderParser(self.stream, self.order)
        self.claims: list[Claim] = []
        self.alignment = DEFAULT_ALIGNMENT
        self.infos: list[dict[str, Any]] = []

    def _claim(self, start: int, path: str, value: Any) -> None:
        self.claims.append(Claim(start, self.stream.position - start, path, value))

    def _annotate(self, holds: str | None) -> None:
        """Say what the code in the last field stands for."""
        self.claims[-1] = self.claims[-1]._replace(holds=holds)

    def _claim_string(self, start: int, path: str, data: bytes) -> None:
        self.claims.append(Claim(start, LENGTH_NBYTES, f"{path}.length", len(data)))
        text = _decode_text(data) if len(data) <= MAX_TEXT_NBYTES else None
        self._claim(start + LENGTH_NBYTES, path, text)

    def _walk_fields(self, fields: list[Any], prefix: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for field in fields:
            start = self.stream.position
            value = values[field.name] = self.stream.parse(field, **values)
            shown = _decode_text(value) if isinstance(value, bytes) else value
            self._claim(start, prefix + field.name, shown)
        return values

    def _walk_named(self, schema: Any, group: str) -> tuple[str, dict[str, Any]]:
        """Walk a key or a tensor info. Its first field is the name that its path is made of."""
        name_field, *other_fields = schema.subcons
        start = self.stream.position
        encoded_name = self.stream.parse(name_field)
        limits.NAME_LENGTH.check(len(encoded_name))
        name = _decode_text(encoded_name)
        path = name_item(group, name)
        self._claim_string(start, f"{path}.name", encoded_name)
        return path, {"name": name, **self._walk_fields(other_fields, f"{path}.")}

    def _walk_array(self, path: str) -> None:
        """Give all the items one claim, since a vocabulary has a hundred thousand."""
        start = self.stream.position
        type_field, length_field = self.schemas.array.subcons
        self._annotate(_name_value_type(self._walk_fields([type_field], f"{path}.")["type"]))
        self._walk_fields([length_field], f"{path}.")
        items_start, self.stream.position = self.stream.position, start
        items = self.parser.parse_value("array")
        nbytes = self.stream.position - items_start
        is_small = len(items) <= _MAX_SHOWN_ITEMS and nbytes <= MAX_TEXT_NBYTES
        value, holds = items if is_small else None, f"{items.type} [{len(items)}]"
        self.claims.append(Claim(items_start, nbytes, f"{path}.items", value, holds, items))

    def _walk_key(self) -> None:
        key_path, key = self._walk_named(self.schemas.key, "metadata")
        value_type, path = find_value_type(key["type"]), f"{key_path}.value"
        self._annotate(value_type)
        if value_type == "array":
            self._walk_array(path)
            return
        start = self.stream.position
        value = self.stream.parse(self.schemas.scalars[value_type])
        if value_type == "str":
            self._claim_string(start, path, value)
        else:
            self._claim(start, path, value)
        if key["name"] == ALIGNMENT and type(value) is int and value > 0:
            self.alignment = value

    def _walk_tensor_info(self) -> None:
        _, info = self._walk_named(self.schemas.tensor_info, "tensor_info")
        limits.RANK.check(info["rank"])
        if codec := find_stored_codec(info["type"]):
            self.claims[-2] = self.claims[-2]._replace(holds=codec.name)
        self.infos.append(info)

    def walk(self) -> None:
        """Walk the whole header, or raise a `UqffError` where that is no longer possible."""
        preamble = self._walk_fields(self.schemas.preamble.subcons, "")
        limits.GGUF_KEYS.check(preamble["key_count"])
        for _ in range(preamble["key_count"]):
            self._walk_key()
        limits.TENSOR_COUNT.check(preamble["tensor_count"])
        for _ in range(preamble["tensor_count"]):
            self._walk_tensor_info()


def _claim_payloads(walk: _HeaderWalk, file_size: int) -> Iterator[Claim]:
    data_offset = padded(walk.stream.position, walk.alignment)
    starts = sorted(data_offset + info["offset"] for info in walk.infos)
    for info in walk.infos:
        path, start = name_item("data", info["name"]), data_offset + info["offset"]
        codec, shape = find_stored_codec(info["type"]), tuple(info["dims"][::-1])
        if codec is None or codec.find_misfit(shape):  # its size is unknown: up to the next one
            following = bisect.bisect_right(starts, start)
            stop = starts[following] if following < len(starts) else file_size
            yield Claim(start, stop - start, path)
            continue
        [(part_name, part)] = codec.parts(shape).items()
        contents = Contents(info["name"], codec, shape, part_name, walk.order == ">")
        yield Claim(start, part.nbytes, path, contents=contents)


def list_gguf_claims(source: Source) -> Claims:
    """List the claims of a file that starts with GGUF's magic bytes."""
    walk = _HeaderWalk(source)
    try:
        walk.walk()
    except UqffError:
        return Claims("gguf", walk.claims, is_header_whole=False)
    return Claims("gguf", [*walk.claims, *_claim_payloads(walk, source.size)], walk.alignment)

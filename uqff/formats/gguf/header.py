"""Parsing a GGUF header into its keys and its list of tensors.

Every count and length in a header is only a claim. Each is compared with the size of the file and
with our limits before anything is looped over or allocated. Whether the tensors fit together is
checked afterwards, in `reading`.
"""

import struct
from typing import Any, NamedTuple

import construct as cs

from uqff import limits
from uqff.errors import InvalidError, MalformedError, UnsupportedError, locate_errors, quote
from uqff.formats.gguf.identity import MAGIC
from uqff.formats.gguf.schemas import (
    STRUCT_FORMATS,
    VALUE_TYPES,
    ByteOrder,
    Items,
    Metadata,
    make_schemas,
)
from uqff.formats.impostors import HEAD_NBYTES, diagnose_impostor
from uqff.quant.codec import Shape
from uqff.storage.source import Source

VERSIONS = (2, 3)

_FIRST_READ_NBYTES = 1 << 16
_MAX_DOUBLING_NBYTES = 1 << 19

# The fewest bytes that a value of each type, a key with its value, and a tensor info can take.
_MIN_VALUE_NBYTES = {"str": 8, "array": 12} | {
    name: struct.calcsize(f"<{letter}") for name, letter in STRUCT_FORMATS.items()
}
_MIN_KEY_NBYTES = 13
_MIN_TENSOR_INFO_NBYTES = 24

_TYPE_CODE_NBYTES = 4
# Where the fields of the preamble lie.
VERSION_OFFSET, TENSOR_COUNT_OFFSET, KEY_COUNT_OFFSET = 4, 8, 16


class TensorInfo(NamedTuple):
    """What the header says of one tensor."""

    name: str
    shape: Shape  # in numpy's order
    type_code: int
    offset: int  # from the start of the data section
    position: int  # where this info starts in the file
    stop: int  # where it ends

    def locate_type(self) -> int:
        """Return where the field `type` lies in the file. Only the u64 `offset` follows it."""
        return self.locate_offset() - _TYPE_CODE_NBYTES

    def locate_offset(self) -> int:
        """Return where the field `offset` lies in the file."""
        return self.stop - 8


class Header(NamedTuple):
    """A parsed header."""

    order: ByteOrder
    metadata: Metadata
    tensors: list[TensorInfo]
    nbytes: int  # without the padding that follows it
    key_positions: dict[str, int]  # where each key starts in the file


class HeaderStream:
    """The start of a file, as a stream that construct can parse.

    A GGUF header does not state its own length, so it is fetched in a few reads that grow.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.data = b""  # all that has been fetched so far
        self.position = 0
        self._read_error: Exception | None = None

    def check_room(self, nbytes: int) -> None:
        """Check that the file and the limit on headers leave room for so many more bytes."""
        end = self.position + nbytes
        if end > self.source.size:
            message = (
                f"the file is cut short or damaged: it has {self.source.size:,} bytes, "
                f"and its header claims at least {end:,}; download it again"
            )
            raise MalformedError("header-in-bounds", message)
        limits.HEADER_NBYTES.check(end)

    def fetch(self, nbytes: int) -> None:
        """Make sure that the next `nbytes` are in `data`."""
        end = self.position + nbytes
        if end <= len(self.data):
            return
        self.check_room(nbytes)
        # What is read ahead may be weights, and so wasted. Therefore the buffer doubles only at
        # first. Later it grows by an eighth, which still bounds the time spent on copying it.
        fetched = len(self.data)
        growth = max(_FIRST_READ_NBYTES, min(fetched, _MAX_DOUBLING_NBYTES), fetched // 8)
        wanted = max(end, fetched + growth)
        stop = min(wanted, self.source.size, limits.HEADER_NBYTES.maximum)
        self.data += self.source.read_bytes(fetched, stop - fetched)

    def read(self, nbytes: int) -> bytes:
        try:
            self.fetch(nbytes)
        except Exception as error:
            # construct replaces any error of a stream with its own, so `parse` needs the cause.
            self._read_error = error
            raise
        self.position += nbytes
        return self.data[self.position - nbytes : self.position]

    def tell(self) -> int:
        return self.position

    def parse(self, schema: Any, /, **earlier_fields: Any) -> Any:
        """Parse the next bytes with a construct schema, which may depend on earlier fields."""
        try:
            return schema.parse_stream(self, **earlier_fields)
        except cs.ConstructError as error:
            raise self._read_error or MalformedError("header-in-bounds", str(error)) from None


def _decode_string(data: bytes) -> str:
    """Decode a string value, which need not be UTF-8: a token may be a part of a character.

    Such bytes become lone surrogates, which the writer turns back into the same bytes.
    """
    return data.decode("utf-8", "surrogateescape")


def _decode_name(data: bytes) -> str:
    limits.NAME_LENGTH.check(len(data))
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise MalformedError("gguf-fields", f"the name {quote(data)} is not UTF-8") from None


def find_value_type(code: int) -> str:
    if code >= len(VALUE_TYPES):
        message = f"a value has the type code {code}; known are 0 to {len(VALUE_TYPES) - 1}"
        raise MalformedError("gguf-fields", message)
    return VALUE_TYPES[code]


class HeaderParser:
    """Parses the keys and tensor infos of one header, and holds their totals to the limits."""

    def __init__(self, stream: HeaderStream, order: ByteOrder) -> None:
        self._stream = stream
        self._order = order
        self._schemas = make_schemas(order)
        self._key_count = 0
        self._item_count = 0
        self.key_positions: dict[str, int] = {}

    def _count_keys(self, count: int) -> None:
        self._key_count += count
        limits.GGUF_KEYS.check(self._key_count)

    def _count_items(self, count: int) -> None:
        self._item_count += count
        limits.GGUF_ITEMS.check(self._item_count)

    def _parse_strings(self, count: int) -> list[str]:
        """Parse an array of strings, such as a vocabulary.

        A string that is already fetched is sliced out directly, which is ten times as fast as its
        schema. Any other goes through the schema, which fetches more or reports the fault.
        """
        stream = self._stream
        unpack_length = struct.Struct(f"{self._order}Q").unpack_from
        data, position = stream.data, stream.position
        strings = []
        for _ in range(count):
            start = position + 8
            if start <= len(data):
                end = start + unpack_length(data, position)[0]
                if end <= len(data):
                    strings.append(data[start:end].decode("utf-8", "surrogateescape"))
                    position = end
                    continue
            stream.position = position
            strings.append(_decode_string(stream.parse(self._schemas.scalars["str"])))
            data, position = stream.data, stream.position
        stream.position = position
        return strings

    def _parse_array(self, depth: int) -> Items:
        limits.NESTING.check(depth)
        array = self._stream.parse(self._schemas.array)
        item_type, count = find_value_type(array.type), array.length
        min_nbytes = count * _MIN_VALUE_NBYTES[item_type]
        self._stream.check_room(min_nbytes)
        self._count_items(count)
        self._stream.fetch(min_nbytes)  # this much is certain to be header, so one read may get it
        if item_type == "array":
            self._count_keys(count)  # an inner array is as much work as a key
            return Items(item_type, [self._parse_array(depth + 1) for _ in range(count)])
        if item_type == "str":
            return Items(item_type, self._parse_strings(count))
        array_format = f"{self._order}{count}{STRUCT_FORMATS[item_type]}"
        return Items(item_type, struct.unpack(array_format, self._stream.read(min_nbytes)))

    def parse_value(self, value_type: str) -> Any:
        """Parse a value of one of `VALUE_TYPES`."""
        if value_type == "array":
            return self._parse_array(depth=1)
        value = self._stream.parse(self._schemas.scalars[value_type])
        return _decode_string(value) if value_type == "str" else value

    def parse_metadata(self, key_count: int) -> Metadata:
        self._count_keys(key_count)
        metadata = Metadata()
        for _ in range(key_count):
            with locate_errors(offset=self._stream.position):
                self._parse_key(metadata)
        return metadata

    def _parse_key(self, metadata: Metadata) -> None:
        position = self._stream.position
        key = self._stream.parse(self._schemas.key)
        name = _decode_name(key.name)
        if name in metadata:
            raise InvalidError("names-unique", f"the key {quote(name)} appears more than once")
        self.key_positions[name] = position
        with locate_errors(offset=self._stream.position - _TYPE_CODE_NBYTES):
            value_type = find_value_type(key.type)
        with locate_errors(offset=self._stream.position):
            metadata.put(name, value_type, self.parse_value(value_type))

    def parse_tensor_info(self) -> TensorInfo:
        position = self._stream.position
        with locate_errors(offset=position):
            info = self._stream.parse(self._schemas.tensor_info)
            name, shape = _decode_name(info.name), tuple(info.dims[::-1])
        with locate_errors(tensor=name, offset=position):
            limits.RANK.check(info.rank)
            limits.check_shape(shape)
        return TensorInfo(name, shape, info.type, info.offset, position, self._stream.position)


def find_byte_order(head: bytes) -> ByteOrder:
    """Tell a file's byte order from its first bytes."""
    # A version is a small number, so its field starts with two zeros only in a big-endian file.
    return ">" if head.startswith(b"\0\0", VERSION_OFFSET) else "<"


def _identify_file(stream: HeaderStream) -> ByteOrder:
    """Check the magic bytes and the version, and return the byte order that the version shows."""
    stream.fetch(min(stream.source.size, HEAD_NBYTES))
    if not stream.data.startswith(MAGIC):
        impostor = diagnose_impostor(stream.data, stream.source.name)
        raise impostor or MalformedError("file-is-model", "it is not a GGUF file")
    stream.check_room(8)
    version_field = stream.data[VERSION_OFFSET:TENSOR_COUNT_OFFSET]
    order = find_byte_order(stream.data)
    version = make_schemas(order).scalars["u32"].parse(version_field)
    if version not in VERSIONS:
        message = f"it is GGUF version {version}, and versions 2 and 3 can be read"
        raise UnsupportedError("gguf-version", message, offset=VERSION_OFFSET)
    return order


def read_header(source: Source) -> Header:
    """Parse the header of a GGUF file, reading little beyond its end."""
    stream = HeaderStream(source)
    with locate_errors(offset=0):
        order = _identify_file(stream)
        preamble = stream.parse(make_schemas(order).preamble)
    key_count, tensor_count = preamble.key_count, preamble.tensor_count
    with locate_errors(offset=KEY_COUNT_OFFSET):
        stream.check_room(key_count * _MIN_KEY_NBYTES)
    with locate_errors(offset=TENSOR_COUNT_OFFSET):
        stream.check_room(key_count * _MIN_KEY_NBYTES + tensor_count * _MIN_TENSOR_INFO_NBYTES)
        limits.TENSOR_COUNT.check(tensor_count)
    parser = HeaderParser(stream, order)
    metadata = parser.parse_metadata(key_count)
    tensors = [parser.parse_tensor_info() for _ in range(tensor_count)]
    return Header(order, metadata, tensors, stream.position, parser.key_positions)

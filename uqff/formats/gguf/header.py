"""From the bytes of a GGUF header to its keys and its list of tensors."""

import struct
from typing import Any, NamedTuple

import construct as cs

from uqff import limits
from uqff.errors import InvalidError, MalformedError, UnsupportedError, locate_errors, quote
from uqff.formats.gguf.schemas import FORMATS, MAGIC, VALUE_TYPES, Items, Metadata, Order, schemas
from uqff.formats.impostors import diagnose_impostor
from uqff.quant.codec import Shape
from uqff.storage.source import Source

VERSIONS = (2, 3)
_FIRST_READ, _LONG_READ = 1 << 16, 1 << 19
_LEAST_NBYTES = {"str": 8, "array": 12} | {
    name: struct.calcsize(f"<{letter}") for name, letter in FORMATS.items()
}
_LEAST_KEY_NBYTES, _LEAST_INFO_NBYTES = 13, 24


class TensorInfo(NamedTuple):
    name: str
    shape: Shape
    type: int
    offset: int


class Header(NamedTuple):
    order: Order
    metadata: Metadata
    tensors: list[TensorInfo]
    nbytes: int


class Prefix:
    """The start of a file as a stream. Its length is unknown, so it is fetched in a few reads that grow."""

    def __init__(self, source: Source) -> None:
        self.source, self.data, self.position = source, b"", 0
        self._error: Exception | None = None

    def claim(self, nbytes: int) -> None:
        """Check that so many more bytes can follow."""
        if (end := self.position + nbytes) > self.source.size:
            message = f"the file is cut short or damaged: it has {self.source.size:,} bytes, and its header claims"
            raise MalformedError(
                "header-in-bounds", f"{message} at least {end:,}; download it again"
            )
        limits.HEADER_NBYTES.check(end)

    def fetch(self, nbytes: int) -> None:
        if (end := self.position + nbytes) > len(self.data):
            self.claim(nbytes)
            # What is read ahead may be weights. Doubling soon gives way to an eighth, which still bounds the copying.
            ahead = max(min(len(self.data), _LONG_READ), len(self.data) // 8, _FIRST_READ)
            stop = min(
                max(end, len(self.data) + ahead), self.source.size, limits.HEADER_NBYTES.maximum
            )
            self.data += self.source.read_bytes(len(self.data), stop - len(self.data))

    def read(self, nbytes: int) -> bytes:
        try:
            self.fetch(nbytes)
        except Exception as error:  # construct would turn it into its own error and lose the cause
            self._error = error
            raise
        self.position += nbytes
        return self.data[self.position - nbytes : self.position]

    def tell(self) -> int:
        return self.position

    def parse(self, schema: Any) -> Any:
        try:
            return schema.parse_stream(self)
        except cs.ConstructError as error:
            raise self._error or MalformedError("header-in-bounds", str(error)) from None


def text_of(data: bytes) -> str:
    """Vocabularies hold pieces of characters. Such bytes become lone surrogates, and are written back as they were."""
    return data.decode("utf-8", "surrogateescape")


def _name(data: bytes) -> str:
    limits.NAME_LENGTH.check(len(data))
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise MalformedError("gguf-fields", f"the name {quote(data)} is not UTF-8") from None


def _value_type(code: int) -> str:
    if code >= len(VALUE_TYPES):
        raise MalformedError(
            "gguf-fields",
            f"a value has the type code {code}; known are 0 to {len(VALUE_TYPES) - 1}",
        )
    return VALUE_TYPES[code]


class _Parser:
    def __init__(self, stream: Prefix, order: Order) -> None:
        self.stream, self.order, self.schemas = stream, order, schemas(order)
        self._keys = self._items = 0

    def _count_keys(self, count: int) -> None:
        self._keys += count
        limits.GGUF_KEYS.check(self._keys)

    def _strings(self, count: int) -> list[str]:
        """What parsing each with its schema gives, ten times sooner."""
        stream, length_at, found = self.stream, struct.Struct(f"{self.order}Q").unpack_from, []
        data, at = stream.data, stream.position
        for _ in range(count):
            start = at + 8
            if start > len(data) or (end := start + length_at(data, at)[0]) > len(data):
                stream.position = at
                found.append(text_of(stream.parse(self.schemas.scalars["str"])))
                data, at = stream.data, stream.position
            else:
                found.append(data[start:end].decode("utf-8", "surrogateescape"))
                at = end
        stream.position = at
        return found

    def _array(self, depth: int) -> Items:
        limits.NESTING.check(depth)
        head = self.stream.parse(self.schemas.array)
        type, count = _value_type(head.type), head.length
        self.stream.claim(count * _LEAST_NBYTES[type])
        self._items += count
        limits.GGUF_ITEMS.check(self._items)
        self.stream.fetch(count * _LEAST_NBYTES[type])  # so much is header for certain
        if type == "array":
            self._count_keys(count)
            return Items(type, [self._array(depth + 1) for _ in range(count)])
        if type == "str":
            return Items(type, self._strings(count))
        data = self.stream.read(count * _LEAST_NBYTES[type])
        return Items(type, struct.unpack(f"{self.order}{count}{FORMATS[type]}", data))

    def metadata(self, count: int) -> Metadata:
        self._count_keys(count)
        metadata = Metadata()
        for _ in range(count):
            key = self.stream.parse(self.schemas.key)
            name, type = _name(key.name), _value_type(key.type)
            if name in metadata:
                raise InvalidError("names-unique", f"the key {quote(name)} appears more than once")
            value: Any = (
                self._array(1) if type == "array" else self.stream.parse(self.schemas.scalars[type])
            )
            metadata.put(name, type, text_of(value) if type == "str" else value)
        return metadata

    def tensor(self) -> TensorInfo:
        info = self.stream.parse(self.schemas.tensor_info)
        name, shape = _name(info.name), tuple(info.dims[::-1])
        with locate_errors(tensor=name):
            limits.RANK.check(info.rank)
            limits.check_shape(shape)
        return TensorInfo(name, shape, info.type, info.offset)


def is_gguf(source: Source) -> bool:
    return source.read_bytes(0, min(source.size, len(MAGIC))) == MAGIC


def read_header(source: Source) -> Header:
    stream = Prefix(source)
    stream.fetch(min(source.size, 64))
    if not stream.data.startswith(MAGIC):
        raise diagnose_impostor(stream.data[:64], source.name) or MalformedError(
            "file-is-model", "it is not a GGUF file"
        )
    order: Order = ">" if stream.data[4:6] == b"\0\0" else "<"  # no version is a multiple of 65,536
    stream.claim(8)
    if (version := schemas(order).scalars["u32"].parse(stream.data[4:8])) not in VERSIONS:
        raise UnsupportedError(
            "gguf-version", f"it is GGUF version {version}, and versions 2 and 3 can be read"
        )
    parser = _Parser(stream, order)
    preamble = stream.parse(parser.schemas.preamble)
    stream.claim(
        preamble.key_count * _LEAST_KEY_NBYTES + preamble.tensor_count * _LEAST_INFO_NBYTES
    )
    limits.TENSOR_COUNT.check(preamble.tensor_count)
    metadata = parser.metadata(preamble.key_count)
    tensors = [parser.tensor() for _ in range(preamble.tensor_count)]
    return Header(order, metadata, tensors, stream.position)

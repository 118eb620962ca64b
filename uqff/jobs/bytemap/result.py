"""The result of mapping the bytes of files, which is also the JSON of `inspect --bytes`."""

from dataclasses import dataclass
from typing import Any

from uqff.errors import Finding


@dataclass(frozen=True, slots=True)
class ByteSpan:
    """A run of bytes that has one meaning.

    Attributes:
        offset: Where it starts, counted from the start of the file.
        nbytes: Its length, which is never 0.
        path: The field that it is, such as `header_length` or `data["0"].shape.rank`.
        hex: Its first 16 bytes. It is empty for a longer span of a remote file.
        value: What a small field holds, or None. A NaN or an infinity is given as text.
        holds: What a payload or a list holds, such as "q4k [64, 256]", or None.
        faults: The IDs of the rules that are broken here.
    """

    offset: int
    nbytes: int
    path: str
    hex: str
    value: Any = None
    holds: str | None = None
    faults: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class FileMap:
    """Every byte of one file.

    Attributes:
        name: The file's name within its folder.
        format: How its bytes were read: "safetensors" (which UQFF is too), "gguf", "pytorch" or
            "unknown".
        nbytes: Its size.
        spans: Spans that follow each other from its first byte to its last, even if it is broken.
        findings: What opening the file finds wrong with it.
    """

    name: str
    format: str
    nbytes: int
    spans: tuple[ByteSpan, ...]
    findings: tuple[Finding, ...]


@dataclass(frozen=True, slots=True)
class ElementRun:
    """Elements that follow each other in row-major order, from `first` to `last` inclusive."""

    first: tuple[int, ...]
    last: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ByteDetail:
    """What one byte means within a payload or a list.

    Attributes:
        field: The smallest field that holds the byte, such as `d`, `qs[3]` or `item[17]`.
        offset: Where that field starts in the file.
        nbytes: Its length.
        value: What it holds, or None if that is not a plain number or text.
        tensor: The name of the tensor, or None in a list.
        block: The number of the block, or None if the byte belongs to none.
        element_count: How many of the tensor's elements depend on the byte. It is None in a list,
            and for a type that cannot be decoded.
        elements: Those elements.
    """

    field: str
    offset: int
    nbytes: int
    value: Any = None
    tensor: str | None = None
    block: int | None = None
    element_count: int | None = None
    elements: tuple[ElementRun, ...] = ()


@dataclass(frozen=True, slots=True)
class ByteMap:
    """The map of the files of a source.

    Attributes:
        source: The path or URL that was given.
        files: The map of each file. If one offset was asked for, this has only its span.
        at: The offset that was asked for, if any.
        detail: What the byte at that offset means, if its span has more to it than its value.
    """

    source: str
    files: tuple[FileMap, ...]
    at: int | None = None
    detail: ByteDetail | None = None

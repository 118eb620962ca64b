"""Cases for one safetensors file."""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.conformance.cases.case import Case, Files, Refusal, refused, valid
from uqff.conformance.cases.packing import (
    BITS,
    Entry,
    compact,
    container,
    dense,
    entry,
    framed,
    header_of,
    stream,
)

_A, _B = dense("F32", (2, 3)), dense("I16", (4,))
_PAIR, _PAYLOAD = {"a": _A, "b": _B}, _A.data + _B.data
_TEXT = compact(header_of(_PAIR))
_WHOLE = framed(_TEXT, _PAYLOAD)


def _file(content: bytes) -> Files:
    return {"model.safetensors": content}


def _holding(
    name: str, description: str, entries: Mapping[str, Entry], rule: str, *features: str
) -> Case:
    return valid(
        name,
        description,
        _file(container(entries)),
        entries,
        [rule],
        metadata={},
        features=features,
    )


def _with(name: str, **fields: Any) -> bytes:
    """The pair, with these fields of one entry changed, or left out for None."""
    header = header_of(_PAIR)
    header[name] = {
        key: value for key, value in (header[name] | fields).items() if value is not None
    }
    return framed(header, _PAYLOAD)


def _edited(old: bytes, new: bytes) -> bytes:
    return framed(_TEXT.replace(old, new, 1), _PAYLOAD)


def _nested(depth: int) -> Any:
    return [_nested(depth - 1)] if depth else 0


def _special(dtype: str, mantissa_bits: int) -> Entry:
    bits = BITS[dtype]
    sign, unit = 1 << bits - 1, 1 << mantissa_bits
    infinity = sign - unit
    codes = [0, 1, unit - 1, unit, infinity - 1, infinity, infinity + 1, sign - 1]
    return Entry(dtype, (2, 8), stream([code | high for high in (0, sign) for code in codes], bits))


def _dtypes() -> Iterator[Case]:
    for dtype, bits in BITS.items():
        if bits < 8 or dtype.startswith("F8"):
            rows = [range(start, start + 16) for start in range(0, 1 << bits, 16)]
            entries = {f"from-{row[0]:02x}": Entry(dtype, (16,), stream(row, bits)) for row in rows}
            what, features = "Every code", ["sub-byte" if bits < 8 else "float8"]
        else:
            entries, what, features = {"matrix": dense(dtype, (3, 5))}, "A matrix", []
        if dtype[0] in "UI":
            low = -(1 << bits - 1) if dtype[0] == "I" else 0
            entries["ends"] = entry(dtype, (3,), [low, 1, low + (1 << bits) - 1])
        yield _holding(
            f"dtype-{dtype.lower()}", f"{what} of {dtype}.", entries, "type-known", *features
        )
    widths = {"F16": 10, "BF16": 7, "F32": 23, "F64": 52}
    entries = {dtype.lower(): _special(dtype, mantissa) for dtype, mantissa in widths.items()}
    yield _holding(
        "special-floats", "Zeros, subnormals, extremes, infinities and NaNs.", entries, "byte-order"
    )
    entries = {"rows": dense("F4", (2, 3))}
    yield _holding(
        "f4-odd-rows",
        "Only the whole tensor must fill its bytes.",
        entries,
        "entry-size",
        "sub-byte",
    )


def _shapes() -> Iterator[Case]:
    scalars = {dtype.lower(): dense(dtype, ()) for dtype in ("F64", "BF16", "BOOL")}
    yield _holding("scalars", "The shape [] holds one element.", scalars, "entry-size")
    empty = {
        "first": dense("F64", (0,)),
        "a": _A,
        "rows": dense("F32", (0, 3)),
        "last": dense("U8", (2, 0, 5)),
    }
    yield _holding(
        "empty-tensors", "Empty tensors at the start and at the end.", empty, "payloads-tile"
    )
    yield _holding("no-tensors", "The header is {}.", {}, "payloads-tile")
    yield _holding(
        "rank-5",
        "Five dimensions, in row-major order.",
        {"a": dense("F16", (2, 1, 3, 1, 2))},
        "entry-size",
    )
    names = dict.fromkeys(("", " ", "a/b\\c", "\0\n", "é", "\U0001f600", "__metadata__.x"), _B)
    yield _holding("odd-names", "A name is any string.", names, "json-valid")
    numbered = {"0": _A, "1": dense("U8", (7,))}
    yield _holding(
        "numbered-names", "Numbers for names do not make a UQFF file.", numbered, "record-entry"
    )
    wide = {
        dtype.lower(): dense(dtype, (3,))
        for dtype in ("F64", "I64", "C64", "F32", "U32", "F16", "BF16", "I16")
    }
    for shift in range(1, 8):
        description, files = (
            f"Payloads start {shift} past a multiple of 8.",
            _file(container(wide, shift=shift)),
        )
        yield valid(
            f"misaligned-{shift}", description, files, wide, ["any-alignment", "byte-order"]
        )
    mixed = {"odd": dense("U8", (3,)), **wide}
    files = _file(framed(header_of(mixed), b"".join(tensor.data for tensor in mixed.values())))
    yield valid(
        "misaligned-by-order",
        "Three bytes come before the wide types.",
        files,
        mixed,
        ["any-alignment"],
    )


def _headers() -> Iterator[Case]:
    header = header_of(_PAIR)
    for name, description, content, rule in (
        (
            "keys-out-of-order",
            "Keys need not follow the payloads.",
            dict(reversed(header.items())),
            "payloads-tile",
        ),
        (
            "whitespace",
            "White space around and in the JSON.",
            b" \n" + _TEXT.replace(b",", b",\t\r\n"),
            "json-valid",
        ),
        (
            "escaped-name",
            "A name that is written as an escape.",
            _TEXT.replace(b'"a"', rb'"\u0061"'),
            "json-valid",
        ),
        (
            "unknown-field",
            "Other fields are ignored.",
            header | {"a": header["a"] | {"x": [{}]}},
            "entry-fields",
        ),
        (
            "metadata-null",
            "Null stands for no metadata.",
            {"__metadata__": None, **header},
            "metadata-strings",
        ),
    ):
        yield valid(name, description, _file(framed(content, _PAYLOAD)), _PAIR, [rule], metadata={})
    metadata = {"format": "pt", "": "", "note": 'é "\n'}
    files = _file(framed(header | {"__metadata__": metadata}, _PAYLOAD))
    yield valid(
        "metadata",
        "Metadata, after the tensors.",
        files,
        _PAIR,
        ["metadata-strings"],
        metadata=metadata,
    )


def _limits() -> Iterator[Case]:
    for rule, most, make in (
        ("limit-rank", 32, lambda count: {"a": dense("U8", (1,) * count)}),
        ("limit-elements", 1 << 56, lambda count: {"a": Entry("U8", (0, count), b"")}),
        ("limit-name", 65_535, lambda count: {"n" * count: _B}),
    ):
        yield _holding(f"at-{rule}", f"Exactly {most:,}.", make(most), rule, "limits")
        yield refused(
            f"over-{rule}",
            f"One more than {most:,}.",
            _file(container(make(most + 1))),
            "limit",
            rule,
        )
    rule = "limit-nesting"  # the header and the entry are the first two levels
    yield valid(
        f"at-{rule}",
        "64 levels.",
        _file(_with("a", x=_nested(62))),
        _PAIR,
        [rule],
        features=["limits"],
    )
    yield refused(f"over-{rule}", "65 levels.", _file(_with("a", x=_nested(63))), "limit", rule)
    at, over = (_file(struct.pack("<Q", length) + _WHOLE[8:]) for length in (10**8, 10**8 + 1))
    yield refused(
        "at-limit-header",
        "The length is allowed, but the file is short.",
        at,
        "malformed",
        "header-in-bounds",
    )
    yield refused(
        "over-limit-header", "A header length of 100,000,001.", over, "limit", "limit-header"
    )


def _faults() -> dict[tuple[Refusal, str], list[tuple[str, str, bytes]]]:
    pointer = (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1024\n"
    )
    inside = header_of(_PAIR) | {"e": {"dtype": "U8", "shape": [0], "data_offsets": [4, 4]}}
    return {
        ("malformed", "file-is-model"): [
            ("empty-file", "No bytes at all.", b""),
            ("lfs-pointer", "A Git LFS pointer.", pointer),
            ("web-page", "An error page.", b"<!DOCTYPE html><html><body>Sign in</body></html>"),
            ("zeros", "A download that never began.", bytes(len(_WHOLE))),
            ("header-is-array", "The header is no object.", framed(b"[]")),
            (
                "byte-order-mark",
                "The header starts with a byte-order mark.",
                framed(b"\xef\xbb\xbf" + _TEXT, _PAYLOAD),
            ),
        ],
        ("unsupported", "format-known"): [
            ("npy-file", "A numpy file.", b"\x93NUMPY\x01\0\x02\0{}")
        ],
        ("malformed", "header-in-bounds"): [
            ("cut-in-length", "The file ends within the header's length.", _WHOLE[:5]),
            ("cut-in-header", "The file ends within the header.", _WHOLE[:40]),
        ],
        ("malformed", "json-valid"): [
            ("trailing-comma", "A comma before a closing bracket.", _edited(b"[2,3]", b"[2,3,]")),
            ("not-utf8", "A name in Latin-1.", _edited(b'"a"', b'"\xe9"')),
            ("nul-padding", "The header is padded with zeros.", framed(_TEXT + b"\0\0", _PAYLOAD)),
            ("nan-literal", "NaN is no JSON value.", _with("a", x=math.nan)),
            (
                "lone-surrogate",
                "A name escapes half of a surrogate pair.",
                _edited(b'"a"', rb'"\ud800"'),
            ),
        ],
        ("malformed", "json-unique-keys"): [
            (
                "name-twice",
                "Each entry is there twice.",
                framed(_TEXT[:-1] + b"," + _TEXT[1:], _PAYLOAD),
            ),
            (
                "field-twice",
                "An entry has two dtypes.",
                _edited(b'"dtype"', b'"dtype":"U32","dtype"'),
            ),
            (
                "metadata-key-twice",
                "A key has two values.",
                _edited(b"{", b'{"__metadata__":{"k":"1","k":"2"},'),
            ),
        ],
        ("malformed", "metadata-strings"): [
            ("metadata-number", "A value is a number.", container(_PAIR, {"step": 1})),
            ("metadata-list", "The metadata is a list.", container(_PAIR, ["pt"])),
        ],
        ("malformed", "entry-fields"): [
            ("no-shape", "An entry has no shape.", _with("a", shape=None)),
            (
                "entry-is-array",
                "An entry is an array.",
                framed({"a": ["F32", [2, 3], [0, 24]]}, _A.data),
            ),
            (
                "three-offsets",
                "data_offsets has three numbers.",
                _with("a", data_offsets=[0, 24, 24]),
            ),
            ("negative-size", "Two dimensions are negative.", _with("a", shape=[-2, -3])),
            ("float-size", "A dimension is 2.0.", _with("a", shape=[2.0, 3])),
            ("true-size", "A dimension is true.", _with("a", shape=[True, 6])),
            ("minus-zero", "An offset is -0.", _edited(b"[0,", b"[-0,")),
        ],
        ("unsupported", "type-known"): [
            ("unknown-dtype", "There is no dtype I4.", _with("b", dtype="I4", shape=[16])),
            ("lower-case-dtype", "A dtype is in lower case.", _with("a", dtype="f32")),
        ],
        ("invalid", "entry-size"): [
            (
                "range-too-short",
                "The shape needs more bytes than the range has.",
                _with("a", shape=[2, 4]),
            ),
            (
                "range-too-long",
                "The shape needs fewer bytes than the range has.",
                _with("a", shape=[2, 2]),
            ),
            ("empty-scalar", "A scalar has no bytes.", container({"a": Entry("F32", (), b"")})),
            ("half-a-byte", "Three F4 elements.", container({"a": Entry("F4", (3,), b"\x21\x03")})),
        ],
        ("invalid", "payloads-tile"): [
            (
                "hole",
                "Two bytes lie between the tensors.",
                _with("b", data_offsets=[26, 34]) + b"\0\0",
            ),
            ("overlap", "Two tensors share two bytes.", _with("b", data_offsets=[22, 30])[:-2]),
            ("trailing-byte", "A byte follows the last tensor.", _WHOLE + b"\0"),
            ("empty-inside", "An empty tensor lies inside another.", framed(inside, _PAYLOAD)),
        ],
        ("malformed", "data-in-bounds"): [
            ("cut-in-payload", "The last byte is missing.", _WHOLE[:-1])
        ],
    }


def cases() -> Iterator[Case]:
    yield from (*_dtypes(), *_shapes(), *_headers(), *_limits())
    for (verdict, rule), rows in _faults().items():
        yield from (
            refused(name, description, _file(content), verdict, rule)
            for name, description, content in rows
        )

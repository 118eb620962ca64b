"""Cases for one safetensors file."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from uqff.conformance.cases.case import Case, Refusal, expect_refusal, expect_valid
from uqff.conformance.cases.packing import (
    BITS,
    Entry,
    draw_entry,
    dump_json,
    frame_header,
    make_header,
    pack_bits,
    pack_entry,
    pack_safetensors,
    set_top_byte,
)

_FILE = "model.safetensors"
_MANTISSA_BITS = {"F16": 10, "BF16": 7, "F32": 23, "F64": 52}

# Most cases are this sound file of two tensors, with one change.
_A, _B = draw_entry("F32", (2, 3)), draw_entry("I16", (4,))
_PAIR = {"a": _A, "b": _B}
_HEADER = make_header(_PAIR)
_HEADER_TEXT = dump_json(_HEADER)
_PAYLOAD = _A.data + _B.data
_SOUND_FILE = frame_header(_HEADER, _PAYLOAD)


def _expect_entries(
    name: str,
    description: str,
    entries: Mapping[str, Entry],
    rule: str,
    features: Sequence[str] = (),
) -> Case:
    """Make the case of a file that holds these entries in the usual way."""
    files = {_FILE: pack_safetensors(entries)}
    return expect_valid(name, description, files, entries, [rule], metadata={}, features=features)


def _expect_pair(name: str, description: str, header: bytes | Mapping[str, Any], rule: str) -> Case:
    """Make the case of a file that holds the two tensors under an unusual header."""
    files = {_FILE: frame_header(header, _PAYLOAD)}
    return expect_valid(name, description, files, _PAIR, [rule], metadata={})


def _refuse_file(
    verdict: Refusal, rule: str, name: str, description: str, content: bytes, **more: Any
) -> Case:
    return expect_refusal(verdict, rule, name, description, {_FILE: content}, **more)


def _change_fields(name: str, **fields: Any) -> bytes:
    """Return the sound file with some fields of one entry changed. None leaves a field out."""
    entry = {key: value for key, value in (_HEADER[name] | fields).items() if value is not None}
    return frame_header(_HEADER | {name: entry}, _PAYLOAD)


def _change_text(old: bytes, new: bytes) -> bytes:
    """Return the sound file with the first `old` in its header replaced."""
    return frame_header(_HEADER_TEXT.replace(old, new, 1), _PAYLOAD)


def _change_length(length: int) -> bytes:
    """Return the sound file with another number for the length of its header."""
    return struct.pack("<Q", length) + _SOUND_FILE[8:]


def _nest_lists(depth: int) -> Any:
    return [_nest_lists(depth - 1)] if depth else 0


def pack_special_floats(dtype: str) -> Entry:
    """Pack the edges of a float type's range, with a row for each sign.

    A row has zero, the least and the greatest subnormal, the least and the greatest normal number,
    infinity, and two NaNs.
    """
    sign_bit = 1 << (BITS[dtype] - 1)
    least_normal = 1 << _MANTISSA_BITS[dtype]
    infinity = sign_bit - least_normal
    codes = [0, 1, least_normal - 1, least_normal, infinity - 1, infinity]
    codes += [infinity + 1, sign_bit - 1]
    negated = [code | sign_bit for code in codes]
    return Entry(dtype, (2, 8), pack_bits(codes + negated, BITS[dtype]))


def pack_integer_ends(dtype: str) -> Entry:
    """Pack the lowest number of an integer type, 1, and the highest."""
    lowest = -(1 << (BITS[dtype] - 1)) if dtype.startswith("I") else 0
    return pack_entry(dtype, (3,), [lowest, 1, lowest + (1 << BITS[dtype]) - 1])


def _pack_every_code(dtype: str) -> dict[str, Entry]:
    """Pack all the codes of a narrow float, 16 to a tensor, since a listing shows only 16."""
    bits = BITS[dtype]
    return {
        f"from-{first:02x}": Entry(dtype, (16,), pack_bits(range(first, first + 16), bits))
        for first in range(0, 1 << bits, 16)
    }


def _generate_dtype_cases() -> Iterator[Case]:
    for dtype, bits in BITS.items():
        name = f"dtype-{dtype.lower()}"
        if bits < 8 or dtype.startswith("F8"):
            features = ["sub-byte" if bits < 8 else "float8"]
            entries = _pack_every_code(dtype)
            yield _expect_entries(name, f"Every code of {dtype}.", entries, "type-known", features)
        else:
            entries = {"matrix": draw_entry(dtype, (3, 5))}
            if dtype.startswith(("U", "I")):
                entries["ends"] = pack_integer_ends(dtype)
            yield _expect_entries(name, f"A matrix of {dtype}.", entries, "type-known")

    entries = {dtype.lower(): pack_special_floats(dtype) for dtype in _MANTISSA_BITS}
    description = "Zeros, subnormals, extremes, infinities and NaNs."
    yield _expect_entries("special-floats", description, entries, "byte-order")
    for dtype in _MANTISSA_BITS:
        entries = {"a": pack_special_floats(dtype)}
        yield _expect_entries(f"special-{dtype.lower()}", description, entries, "byte-order")
    entries = {"rows": draw_entry("F4", (2, 3))}
    description = "Only the whole tensor must fill its bytes."
    yield _expect_entries("f4-odd-rows", description, entries, "entry-size", ["sub-byte"])


def _generate_shape_cases() -> Iterator[Case]:
    entries = {dtype.lower(): draw_entry(dtype, ()) for dtype in ("F64", "BF16", "BOOL")}
    yield _expect_entries("scalars", "The shape [] holds one element.", entries, "entry-size")
    entries = {
        "first": draw_entry("F64", (0,)),
        "a": _A,
        "rows": draw_entry("F32", (0, 3)),
        "last": draw_entry("U8", (2, 0, 5)),
    }
    description = "Empty tensors at the start and at the end."
    yield _expect_entries("empty-tensors", description, entries, "payloads-tile")
    yield _expect_entries("no-tensors", "The header is {}.", {}, "payloads-tile")
    entries = {"a": draw_entry("F16", (2, 1, 3, 1, 2))}
    yield _expect_entries("rank-5", "Five dimensions, in row-major order.", entries, "entry-size")
    entries = {"a": draw_entry("F32", (0, 2**32 + 3)), "b": draw_entry("F32", (0, 2**31))}
    description = "Empty tensors with sizes that no i32 or u32 holds."
    yield _expect_entries("wide-sizes", description, entries, "entry-fields")
    entries = {"a": draw_entry("U8", (0, 2**53 + 1))}
    description = "A size within the caps that a float64 would round."
    yield _expect_entries("size-past-float64", description, entries, "limit-elements", ["limits"])


def _generate_name_cases() -> Iterator[Case]:
    entries = dict.fromkeys(("", " ", "a/b\\c", "\0\n", "é", "\U0001f600", "__metadata__.x"), _B)
    yield _expect_entries("odd-names", "A name is any string.", entries, "json-valid")
    entries = {"0": _A, "1": draw_entry("U8", (7,))}
    description = "Numbers for names do not make a UQFF file."
    yield _expect_entries("numbered-names", description, entries, "record-entry")
    # A 0.x record starts like this, but only under a name that is a number.
    entries = {"a": Entry("U8", (5,), b"\2\1\0\0\1"), "a.weight": _A, "a.weight.scale": _B}
    description = "Names and bytes that look like UQFF's, and are not."
    yield _expect_entries("layer-like-names", description, entries, "record-entry")


def _generate_misaligned_cases() -> Iterator[Case]:
    dtypes = ("F64", "I64", "F32", "U32", "F16", "BF16", "I16")
    wide = {dtype.lower(): draw_entry(dtype, (3,)) for dtype in dtypes}
    rules = ["any-alignment", "byte-order"]
    for shift in range(1, 8):
        files = {_FILE: pack_safetensors(wide, shift=shift)}
        description = f"Payloads start {shift} past a multiple of 8."
        yield expect_valid(f"misaligned-{shift}", description, files, wide, rules)
    for dtype in (dtype for dtype, bits in BITS.items() if bits > 8):
        entries = {"a": draw_entry(dtype, (3,))}
        files = {_FILE: pack_safetensors(entries, shift=3)}
        name, description = f"misaligned-{dtype.lower()}", f"{dtype} alone, at an odd offset."
        yield expect_valid(name, description, files, entries, rules)

    entries = {"odd": draw_entry("U8", (3,)), **wide}
    payload = b"".join(entry.data for entry in entries.values())
    files = {_FILE: frame_header(make_header(entries), payload)}
    description = "Three bytes come before the wide types."
    yield expect_valid("misaligned-by-order", description, files, entries, ["any-alignment"])


def _generate_header_cases() -> Iterator[Case]:
    header = dict(reversed(_HEADER.items()))
    description = "Keys need not follow the payloads."
    yield _expect_pair("keys-out-of-order", description, header, "payloads-tile")
    text = b" \n" + _HEADER_TEXT.replace(b",", b",\t\r\n")
    yield _expect_pair("whitespace", "White space around and in the JSON.", text, "json-valid")
    text = _HEADER_TEXT.replace(b'"a"', rb'"\u0061"')
    yield _expect_pair("escaped-name", "A name that is written as an escape.", text, "json-valid")
    header = _HEADER | {"a": _HEADER["a"] | {"x": [{}]}}
    yield _expect_pair("unknown-field", "Other fields are ignored.", header, "entry-fields")
    header = {"__metadata__": None, **_HEADER}
    yield _expect_pair("metadata-null", "Null stands for no metadata.", header, "metadata-strings")

    text = _HEADER_TEXT + b" " * 0x10000
    yield _expect_pair("long-header", "A header of over 65,535 bytes.", text, "header-in-bounds")
    text = _HEADER_TEXT.ljust(0x0280)
    description = "The header's length starts with the bytes that a pickle starts with."
    yield _expect_pair("length-like-pickle", description, text, "format-known")
    text = _HEADER_TEXT.replace(b'"a"', rb'"\ud83d\ude00"')
    files, tensors = {_FILE: frame_header(text, _PAYLOAD)}, {"\U0001f600": _A, "b": _B}
    description = "A name that is written as a pair of surrogates."
    yield expect_valid("escaped-pair", description, files, tensors, ["json-valid"])
    entries = {"a": _A, "empty": draw_entry("F32", (0,)), "b": _B}
    header = dict(reversed(make_header(entries).items()))
    files = {_FILE: frame_header(header, _PAYLOAD)}
    description = "An empty tensor is listed after the one that starts where it lies."
    yield expect_valid("empty-listed-late", description, files, entries, ["payloads-tile"])

    metadata = {"format": "pt", "": "", "note": 'é "\n'}
    files = {_FILE: frame_header(_HEADER | {"__metadata__": metadata}, _PAYLOAD)}
    description, rules = "Metadata, after the tensors.", ["metadata-strings"]
    yield expect_valid("metadata", description, files, _PAIR, rules, metadata=metadata)


def _generate_limit_cases() -> Iterator[Case]:
    """Yield a file that is just within each cap, and one that is just past it."""
    caps: list[tuple[str, int, Callable[[int], dict[str, Entry]]]] = [
        ("limit-rank", 32, lambda rank: {"a": draw_entry("U8", (1,) * rank)}),
        ("limit-elements", 1 << 56, lambda size: {"a": Entry("U8", (0, size), b"")}),
        ("limit-name", 65_535, lambda length: {"n" * length: _B}),
    ]
    for rule, cap, make_entries in caps:
        entries = make_entries(cap)
        yield _expect_entries(f"at-{rule}", f"Exactly {cap:,}.", entries, rule, ["limits"])
        content = pack_safetensors(make_entries(cap + 1))
        yield _refuse_file("limit", rule, f"over-{rule}", f"One more than {cap:,}.", content)

    rule = "limit-nesting"  # the header and the entry are the first two levels
    files = {_FILE: _change_fields("a", x=_nest_lists(62))}
    yield expect_valid(f"at-{rule}", "64 levels.", files, _PAIR, [rule], features=["limits"])
    content = _change_fields("a", x=_nest_lists(63))
    yield _refuse_file("limit", rule, f"over-{rule}", "65 levels.", content)

    content, description = _change_length(10**8), "The length is allowed, but the file is short."
    yield _refuse_file("malformed", "header-in-bounds", "at-limit-header", description, content)
    content, description = _change_length(10**8 + 1), "A header length of 100,000,001."
    yield _refuse_file("limit", "limit-header", "over-limit-header", description, content)


def _generate_framing_faults() -> Iterator[Case]:
    """Yield files that are no safetensors at all, or that end before their header does."""
    refuse = partial(_refuse_file, "malformed", "file-is-model")
    yield refuse("empty-file", "No bytes at all.", b"")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1024\n"
    yield refuse("lfs-pointer", "A Git LFS pointer.", pointer.encode())
    yield refuse("web-page", "An error page.", b"<!DOCTYPE html><html><body>Sign in</body></html>")
    yield refuse("zeros", "A download that never began.", bytes(len(_SOUND_FILE)))
    yield refuse("header-is-array", "The header is no object.", frame_header(b"[]"))
    content = frame_header(b"\xef\xbb\xbf" + _HEADER_TEXT, _PAYLOAD)
    yield refuse("byte-order-mark", "The header starts with a byte-order mark.", content)

    refuse = partial(_refuse_file, "unsupported", "format-known")
    yield refuse("npy-file", "A numpy file.", b"\x93NUMPY\x01\0\x02\0{}")
    yield refuse("zip-file", "A zip file, as torch.save writes.", b"PK\3\4" + bytes(26))
    yield refuse("pickle-file", "A pickle of an empty dict.", b"\x80\2}q\0.")
    description = "A pickle's first bytes, which as a header's length would fit the file."
    yield refuse("pickle-then-zeros", description, b"\x80\2".ljust(1000, b"\0"))

    refuse = partial(_refuse_file, "malformed", "header-in-bounds")
    yield refuse("cut-in-length", "The file ends within the header's length.", _SOUND_FILE[:5])
    yield refuse("cut-in-header", "The file ends within the header.", _SOUND_FILE[:40])
    description = "The header's length is right but for one of its higher bytes."
    content = set_top_byte(_SOUND_FILE, end=3)
    yield refuse("length-byte-2", description, content)
    for end in (4, 5, 8):
        content = set_top_byte(_SOUND_FILE, end)
        yield refuse(f"length-byte-{end - 1}", description, content, also={"limit-header": "limit"})
    content = frame_header({})[:-1]
    yield refuse("cut-in-padding", "The header's JSON is whole, and its padding is not.", content)


def _generate_json_faults() -> Iterator[Case]:
    refuse = partial(_refuse_file, "malformed", "json-valid")
    content = _change_text(b"[2,3]", b"[2,3,]")
    yield refuse("trailing-comma", "A comma before a closing bracket.", content)
    yield refuse("not-utf8", "A name in Latin-1.", _change_text(b'"a"', b'"\xe9"'))
    content = frame_header(_HEADER_TEXT + b"\0\0", _PAYLOAD)
    yield refuse("nul-padding", "The header is padded with zeros.", content)
    yield refuse("nan-literal", "NaN is no JSON value.", _change_fields("a", x=math.nan))
    content = _change_text(b'"a"', rb'"\ud800"')
    yield refuse("lone-surrogate", "A name escapes half of a surrogate pair.", content)

    refuse = partial(_refuse_file, "malformed", "json-unique-keys")
    content = frame_header(_HEADER_TEXT[:-1] + b"," + _HEADER_TEXT[1:], _PAYLOAD)
    yield refuse("name-twice", "Each entry is there twice.", content)
    content = _change_text(b'"dtype"', b'"dtype":"U32","dtype"')
    yield refuse("field-twice", "An entry has two dtypes.", content)
    content = _change_text(b"{", b'{"__metadata__":{"k":"1","k":"2"},')
    yield refuse("metadata-key-twice", "A key has two values.", content)

    refuse = partial(_refuse_file, "malformed", "metadata-strings")
    yield refuse("metadata-number", "A value is a number.", pack_safetensors(_PAIR, {"step": 1}))
    yield refuse("metadata-list", "The metadata is a list.", pack_safetensors(_PAIR, ["pt"]))


def _generate_entry_faults() -> Iterator[Case]:
    refuse = partial(_refuse_file, "malformed", "entry-fields")
    yield refuse("no-shape", "An entry has no shape.", _change_fields("a", shape=None))
    content = frame_header({"a": ["F32", [2, 3], [0, 24]]}, _A.data)
    yield refuse("entry-is-array", "An entry is an array.", content)
    content = _change_fields("a", data_offsets=[0, 24, 24])
    yield refuse("three-offsets", "data_offsets has three numbers.", content)
    content = _change_fields("a", shape=[-2, -3])
    yield refuse("negative-size", "Two dimensions are negative.", content)
    yield refuse("float-size", "A dimension is 2.0.", _change_fields("a", shape=[2.0, 3]))
    yield refuse("true-size", "A dimension is true.", _change_fields("a", shape=[True, 6]))
    yield refuse("minus-zero", "An offset is -0.", _change_text(b"[0,", b"[-0,"))
    yield refuse("no-dtype", "An entry has no dtype.", _change_fields("a", dtype=None))
    yield refuse(
        "one-offset", "data_offsets has one number.", _change_fields("a", data_offsets=[0])
    )
    content = _change_fields("a", data_offsets=[0, 24.0])
    yield refuse("float-offset", "An offset is 24.0.", content)
    content = _change_fields("a", shape=["2", "3"])
    yield refuse("text-size", "The dimensions are strings.", content)
    content = pack_safetensors({"a": Entry("U8", (0, 2**64), b"")})
    also = {"limit-elements": "limit"}
    yield refuse("size-past-u64", "An empty tensor has a size of 2^64.", content, also=also)

    refuse = partial(_refuse_file, "unsupported", "type-known")
    content = _change_fields("b", dtype="I4", shape=[16])
    yield refuse("unknown-dtype", "There is no dtype I4.", content)
    yield refuse("lower-case-dtype", "A dtype is in lower case.", _change_fields("a", dtype="f32"))

    refuse = partial(_refuse_file, "invalid", "entry-size")
    content = _change_fields("a", shape=[2, 4])
    yield refuse("range-too-short", "The shape needs more bytes than the range has.", content)
    content = _change_fields("a", shape=[2, 2])
    yield refuse("range-too-long", "The shape needs fewer bytes than the range has.", content)
    content = pack_safetensors({"a": Entry("F32", (), b"")})
    yield refuse("empty-scalar", "A scalar has no bytes.", content)
    content = pack_safetensors({"a": Entry("F4", (3,), b"\x21\x03")})
    yield refuse("half-a-byte", "Three F4 elements.", content, details=["f4"])
    content = _change_fields("a", shape=[2**32 + 2, 3])
    yield refuse("size-wraps-u32", "A dimension is 2^32 too high.", content)
    content = _change_fields("a", shape=[2**63 + 3, 2])
    description = "The product of the dimensions is 2^64 too high."
    yield refuse("product-wraps-u64", description, content, also={"limit-elements": "limit"})
    content = _change_fields("b", data_offsets=[24, 2**32 + 32])
    description = "The last offset is 2^32 too high."
    yield refuse("offset-wraps-u32", description, content, also={"data-in-bounds": "malformed"})
    content = _change_fields("b", data_offsets=[32, 24])
    description = "A range ends before it starts."
    yield refuse("offsets-reversed", description, content, also={"payloads-tile": "invalid"})


def _generate_payload_faults() -> Iterator[Case]:
    refuse = partial(_refuse_file, "invalid", "payloads-tile")
    content = _change_fields("b", data_offsets=[26, 34]) + b"\0\0"
    yield refuse("hole", "Two bytes lie between the tensors.", content)
    content = frame_header({"b": _HEADER["b"]}, _PAYLOAD)
    yield refuse("hole-at-start", "The first tensor does not start at 0.", content)
    content = _change_fields("b", data_offsets=[22, 30])[:-2]
    yield refuse("overlap", "Two tensors share two bytes.", content)
    content = _SOUND_FILE + b"\0"
    yield refuse("trailing-byte", "A byte follows the last tensor.", content, details=["payloads"])
    empty = {"dtype": "U8", "shape": [0], "data_offsets": [4, 4]}
    content = frame_header(_HEADER | {"e": empty}, _PAYLOAD)
    yield refuse("empty-inside", "An empty tensor lies inside another.", content)

    refuse = partial(_refuse_file, "malformed", "data-in-bounds", details=["payloads"])
    yield refuse("cut-in-payload", "The last byte is missing.", _SOUND_FILE[:-1])
    yield refuse("cut-at-element", "The last element is missing whole.", _SOUND_FILE[:-2])


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `safetensors`."""
    yield from _generate_dtype_cases()
    yield from _generate_shape_cases()
    yield from _generate_name_cases()
    yield from _generate_misaligned_cases()
    yield from _generate_header_cases()
    yield from _generate_limit_cases()
    yield from _generate_framing_faults()
    yield from _generate_json_faults()
    yield from _generate_entry_faults()
    yield from _generate_payload_faults()

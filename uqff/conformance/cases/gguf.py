"""Cases for the GGUF container and for split files. gguf_layout.py has those for whole models."""

import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

from uqff.conformance.cases import extremes, gguf_layout
from uqff.conformance.cases.blocks import BLOCK_TYPES, GGUF_ONLY_BLOCK_TYPES
from uqff.conformance.cases.case import Case, Files, Refusal, expect_refusal, expect_valid
from uqff.conformance.cases.gguf_packing import (
    GgufTensor,
    Value,
    draw_tensor,
    pack_gguf,
    store_entry,
    store_mxfp4,
    strip_types,
    swap_bytes,
)
from uqff.conformance.cases.packing import BITS, set_top_byte
from uqff.conformance.cases.safetensors import pack_integer_ends, pack_special_floats

PLAIN_TYPES = ("f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64")
PORTABLE_BLOCK_TYPES = [type for type in BLOCK_TYPES if type not in ("q8_1", "q8k")]
"""The GGML block types that llama.cpp can load."""

_FILE = "model.gguf"
_FIRST_PART, _SECOND_PART = "model-00001-of-00002.gguf", "model-00002-of-00002.gguf"
_HEADER_RULES = ["gguf-version", "gguf-fields"]
_VALUE_RULES = ["layer-shape", "layer-values"]

# Most cases are this sound file of one key and two tensors, with one change.
_KEYS: dict[str, Value] = {"general.architecture": ("str", "none")}
_A, _B = draw_tensor("f32", (2, 6)), draw_tensor("f16", (3,))
_TENSORS = {"a": _A, "b": _B}
_SOUND_FILE = pack_gguf(_KEYS, _TENSORS)
_LAST_PADDING_NBYTES = 32 - len(_B.data)

_SAMPLE_VALUES: dict[str, Any] = {
    "u8": 255,
    "i8": -128,
    "u16": 65534,
    "i16": -2,
    "u32": 2**32 - 2,
    "i32": -(2**31),
    "u64": 2**64 - 2,
    "i64": -(2**62),
    "f32": 0.15625,
    "f64": 0.1,
    "bool": True,
    "str": "\u00e9\0z",
}


def make_keys_of_every_type() -> dict[str, Value]:
    """Make a key of each type, an array of each type, and an empty array."""
    keys: dict[str, Value] = {f"one.{type}": (type, v) for type, v in _SAMPLE_VALUES.items()}
    for type, value in _SAMPLE_VALUES.items():
        if type != "bool":
            blank = value * 0  # zero, or the empty string
            keys[f"two.{type}"] = ("array", (type, [value, blank]))
    keys["two.bool"] = ("array", ("bool", [True, False]))
    keys["none"] = ("array", ("str", []))
    return keys


def make_awkward_keys() -> dict[str, Value]:
    """Make keys that do not survive a narrow length, a float64, or a careless text decoder."""
    return {
        "u64": ("u64", 2**53 + 1),
        "i64": ("array", ("i64", [-(2**53) - 1, 2**63 - 1, -(2**63)])),
        "f32": ("array", ("f32", [2**-149, -(2.0**127)])),
        "long.array": ("array", ("u8", [*range(256), *range(44)])),
        "long.text": ("str", "0123456789" * 30),
        "général": ("u8", 1),
        "tokens": ("array", ("str", ["\ufeffusing", "", "\U0001f600", " \r\n"])),
    }


def _pack_file(*arguments: Any, **options: Any) -> Files:
    """Return a folder of one file. The arguments are those of `pack_gguf`."""
    return {_FILE: pack_gguf(*arguments, **options)}


def _pack_aligned(alignment: int) -> Files:
    return _pack_file({"general.alignment": ("u32", alignment)}, _TENSORS, alignment=alignment)


def _pack_part(number: int, tensor: str, *, part_count: int = 2, tensor_count: int = 2) -> bytes:
    """Pack one part of a split model, which holds one of the two tensors."""
    keys = dict(_KEYS) if number == 0 else {}
    keys["split.no"] = ("u16", number)
    keys["split.count"] = ("u16", part_count)
    keys["split.tensors.count"] = ("i32", tensor_count)
    return pack_gguf(keys, {tensor: _TENSORS[tensor]})


def _pack_ten_parts() -> tuple[Files, dict[str, GgufTensor]]:
    """Pack a split model whose first part has only keys. Return its files and its tensors."""
    files = {}
    tensors: dict[str, GgufTensor] = {}
    for number in range(10):
        keys: dict[str, Value] = {"split.no": ("u16", number), "split.count": ("u16", 10)}
        own = {f"t{number}": draw_tensor("f32", (number,))} if number else {}
        name = f"Tiny-1.5B-F32-{number + 1:05}-of-00010.gguf"
        files[name] = pack_gguf(keys if number else _KEYS | keys, own)
        tensors |= own
    return files, tensors


def _generate_key_cases() -> Iterator[Case]:
    description = "No keys and no tensors."
    yield expect_valid("empty", description, _pack_file({}), {}, ["header-in-bounds"], metadata={})
    keys = make_keys_of_every_type()
    for version in (2, 3):
        yield expect_valid(
            f"version-{version}",
            "Keys of every type.",
            _pack_file(keys, _TENSORS, version=version),
            _TENSORS,
            _HEADER_RULES,
            metadata=strip_types(keys),
        )


def _generate_awkward_key_cases() -> Iterator[Case]:
    def accept(name: str, description: str, keys: dict[str, Value]) -> Case:
        files, metadata = _pack_file(keys, _TENSORS), strip_types(keys)
        return expect_valid(name, description, files, _TENSORS, ["gguf-fields"], metadata=metadata)

    keys = make_awkward_keys()
    tokens = {"tokens": keys.pop("tokens")}
    yield accept("wide-values", "Long values, and numbers that a float64 would round.", keys)
    description = "Tokens keep a byte-order mark, and their white space, as in real vocabularies."
    yield accept("odd-text", description, tokens)

    files = _pack_file({"a": ("u8", 128)})
    type_offset = 24 + 8 + len("a")
    content = files[_FILE][:type_offset] + b"\7" + files[_FILE][type_offset + 1 :]
    description, files = "Any byte but 0 is true.", {_FILE: content}
    yield expect_valid("bool-128", description, files, {}, ["gguf-fields"], metadata={"a": True})


def _generate_awkward_header_cases() -> Iterator[Case]:
    accept = partial(expect_valid, rules=_HEADER_RULES)
    files = _pack_file({"tokens": ("array", ("str", [b"\xe2\x82", b"\xac"]))}, _TENSORS)
    yield accept("text-not-utf8", "Two tokens are the pieces of one character.", files, _TENSORS)

    keys: dict[str, Value] = {"constructor": ("u8", 1), "toString": ("u8", 2)}
    tensors = dict.fromkeys(keys, _A)
    description = "Names that every JavaScript object seems to have already."
    files = _pack_file(keys, tensors)
    yield accept("inherited-names", description, files, tensors, metadata=strip_types(keys))

    shapes = {"row": (1, 3), "column": (3, 1), "one": (1, 1, 1), "stack": (3, 2, 5)}
    tensors = {name: draw_tensor("f32", shape) for name, shape in shapes.items()}
    description = "No dimension is dropped or merged."
    yield accept("sizes-of-one", description, _pack_file(_KEYS, tensors), tensors)

    files = {_FILE: pack_gguf(_KEYS, alignment=1)}
    description = "A file without tensors, such as a vocabulary, may end with its last key."
    yield accept("header-only", description, files, {}, metadata=strip_types(_KEYS))


def _generate_single_type_cases() -> Iterator[Case]:
    def accept(description: str, features: list[str], **tensors: GgufTensor) -> Case:
        type = tensors["a"].describe()["type"]
        files = _pack_file(_KEYS, tensors)
        rules = _VALUE_RULES if features else ["type-known"]
        return expect_valid(f"type-{type}", description, files, tensors, rules, features=features)

    for type in PLAIN_TYPES:
        pack_ends = pack_integer_ends if type.startswith("i") else pack_special_floats
        ends = store_entry(pack_ends(type.upper()))
        description = f"Four dimensions of {type}, and the ends of its range."
        yield accept(description, [], a=draw_tensor(type, (2, 1, 3, 5)), ends=ends)

    description = "A stack of blocks, and blocks with scales at the ends of their range."
    for type in PORTABLE_BLOCK_TYPES:
        size = BLOCK_TYPES[type].block_size
        ends = draw_tensor(type, (2, 2 * size), extremes.choose_extreme_scales(type))
        yield accept(description, ["ggml"], a=draw_tensor(type, (3, 1, size)), ends=ends)
    ends = store_mxfp4((8, 32), [code // 2 for code in range(32)] * 8, extremes.MXFP4_EXPONENTS)
    yield accept(description, ["mxfp4"], a=draw_tensor("mxfp4", (3, 1, 32)), ends=ends)

    tensors = {"é": draw_tensor("f32", (0, 2**32 + extremes.WIDE_SIZE)), "b": _B}
    description = "An empty tensor with a size that no u32 holds."
    yield expect_valid("wide-size", description, _pack_file(_KEYS, tensors), tensors, _HEADER_RULES)


def _generate_tensor_cases() -> Iterator[Case]:
    tensors = {type: draw_tensor(type, (2, 1, 3)) for type in PLAIN_TYPES}
    tensors |= {"scalar": draw_tensor("f32", ()), "empty": draw_tensor("f32", (0, 4))}
    files = _pack_file(_KEYS, tensors)
    description = "Every plain type, a scalar and an empty tensor."
    yield expect_valid("plain-types", description, files, tensors, _HEADER_RULES)

    tensors = {
        type: draw_tensor(type, (2, BLOCK_TYPES[type].block_size)) for type in PORTABLE_BLOCK_TYPES
    }
    files = _pack_file(_KEYS, tensors)
    description = "The block types that llama.cpp shares with UQFF."
    yield expect_valid("block-types", description, files, tensors, _VALUE_RULES, features=["ggml"])

    tensors = {"a": draw_tensor("mxfp4", (2, 64))}
    files, description = _pack_file(_KEYS, tensors), "MXFP4 in ggml's order."
    yield expect_valid("mxfp4", description, files, tensors, _VALUE_RULES, features=["mxfp4"])

    features = ["gguf-blocks"]
    for type, block_type in GGUF_ONLY_BLOCK_TYPES.items():
        tensors = {"a": draw_tensor(type, (2, 2 * block_type.block_size))}
        files, description = _pack_file(_KEYS, tensors), f"Blocks of {type}, which UQFF lacks."
        yield expect_valid(type, description, files, tensors, _VALUE_RULES, features=features)

        scales = extremes.choose_extreme_scales(type)
        tensors = {"a": draw_tensor(type, (4, block_type.block_size), scales)}
        files, description = _pack_file(_KEYS, tensors), "Subnormal, zero and huge scales."
        name = f"{type}-scales"
        yield expect_valid(name, description, files, tensors, _VALUE_RULES, features=features)


def _generate_big_endian_cases() -> Iterator[Case]:
    keys = make_keys_of_every_type()
    tensors = {
        "f32": swap_bytes(draw_tensor("f32", (2, 1, 3)), 4, (0, 4)),
        "bf16": swap_bytes(draw_tensor("bf16", (2, 1, 3)), 2, (0, 2)),
        "q8_0": swap_bytes(draw_tensor("q8_0", (2, 32)), 34, (0, 2)),
        "q4k": swap_bytes(draw_tensor("q4k", (2, 256)), 144, (0, 2), (2, 2)),
        "q6k": swap_bytes(draw_tensor("q6k", (2, 256)), 210, (208, 2)),
    }
    yield expect_valid(
        "big-endian",
        "The header, the elements and the scales are swapped.",
        _pack_file(keys, tensors, order=">"),
        tensors,
        _HEADER_RULES,
        metadata=strip_types(keys),
        features=["ggml"],
        details=["big-endian"],
    )
    tensors = {}
    for type in ("f32", "f16", "i32"):
        nbytes = BITS[type.upper()] // 8
        tensors[type] = swap_bytes(draw_tensor(type, (2, 3)), nbytes, (0, nbytes))
    yield expect_valid(
        "big-endian-plain",
        "The header and the elements are swapped.",
        _pack_file(keys, tensors, order=">"),
        tensors,
        _HEADER_RULES,
        metadata=strip_types(keys),
        details=["big-endian"],
    )

    # For each type, the bytes of a block, and the offset and size of each number that is swapped.
    layouts: dict[str, tuple[int, list[tuple[int, int]]]] = {
        "q4_0": (18, [(0, 2)]),
        "q8_0": (34, [(0, 2)]),
        "q4k": (144, [(0, 2), (2, 2)]),
        "q6k": (210, [(208, 2)]),
    }
    for type in ("bf16", "f64", "i16", "i64"):
        nbytes = BITS[type.upper()] // 8
        layouts[type] = (nbytes, [(0, nbytes)])
    for type, (block_nbytes, fields) in layouts.items():
        row_length = BLOCK_TYPES[type].block_size if type in BLOCK_TYPES else 3
        tensors = {"a": swap_bytes(draw_tensor(type, (2, row_length)), block_nbytes, *fields)}
        yield expect_valid(
            f"big-endian-{type}",
            f"The header and a tensor of {type} are swapped.",
            _pack_file(_KEYS, tensors, order=">"),
            tensors,
            _HEADER_RULES,
            features=["ggml"] if type in BLOCK_TYPES else [],
            details=["big-endian"],
        )


def _generate_padding_cases() -> Iterator[Case]:
    accept = partial(expect_valid, tensors=_TENSORS, rules=["gguf-alignment"])
    yield accept("alignment-256", "A wider alignment.", _pack_aligned(256))
    yield accept("alignment-8", "A narrower alignment.", _pack_aligned(8))
    yield accept("alignment-4", "A power of two that is no multiple of 8.", _pack_aligned(4))
    # The preamble, the key without its text, and the two tensors take 24, 21 and 41 + 33 bytes.
    files = _pack_file({"k": ("str", "x" * 9)}, _TENSORS)
    yield accept("header-fills-alignment", "The header needs no padding.", files)

    accept = partial(expect_valid, tensors=_TENSORS, rules=["data-in-bounds"])
    description = "Only the payloads must be there, and anything may follow."
    yield accept("last-padding-absent", description, {_FILE: _SOUND_FILE[:-_LAST_PADDING_NBYTES]})
    yield accept("bytes-after", description, {_FILE: _SOUND_FILE + b"more"})


def _generate_unportable_cases() -> Iterator[Case]:
    """Yield files that the format allows and that llama.cpp does not take."""
    accept = partial(expect_valid, rules=[], warnings=["gguf-portable"])
    keys: dict[str, Value] = {"a": ("array", ("array", [("u8", [1]), ("str", ["x", "y"])]))}
    yield accept(
        "nested-arrays",
        "Arrays of arrays.",
        _pack_file(keys),
        {},
        metadata=strip_types(keys),
        details=["nested-arrays"],
    )
    files = _pack_file(_KEYS, _TENSORS, offsets=(64, 0))
    yield accept("reordered", "The payloads lie in another order.", files, _TENSORS)
    files = _pack_aligned(24)
    yield accept("alignment-24", "A multiple of 8 that is no power of two.", files, _TENSORS)
    files = _pack_file({"general.alignment": ("u64", 256)}, _TENSORS, alignment=256)
    yield accept("alignment-u64", "The alignment is an integer of another type.", files, _TENSORS)
    tensors = {"a": draw_tensor("f32", (2, 1, 2, 1, 3))}
    yield accept("rank-5", "A tensor has five dimensions.", _pack_file(_KEYS, tensors), tensors)
    tensors = {"n" * 64: _A}
    yield accept("long-name", "A tensor's name has 64 bytes.", _pack_file(_KEYS, tensors), tensors)


def _generate_split_cases() -> Iterator[Case]:
    first = {_FIRST_PART: _pack_part(0, "a")}
    both = first | {_SECOND_PART: _pack_part(1, "b")}
    rules, details = ["gguf-split", "shards-complete"], ["gguf-split"]
    accept = partial(expect_valid, tensors=_TENSORS, rules=rules, details=details)
    yield accept("split", "Two parts.", both)
    yield accept("from-last-part", "Any part opens the set.", both, options={"file": _SECOND_PART})
    description = "Ten parts under a real name. The first has no tensors, and none has their total."
    files, tensors = _pack_ten_parts()
    yield expect_valid("ten-parts", description, files, tensors, rules, details=details)
    files = _pack_file(_KEYS | {"split.no": ("u16", 0), "split.count": ("u16", 1)}, _TENSORS)
    yield expect_valid("one-part", "A count of 1 is no split.", files, _TENSORS, rules)

    refuse = partial(expect_refusal, "invalid", "names-unique", details=details)
    files = first | {_SECOND_PART: _pack_part(1, "a")}
    yield refuse("tensor-in-two-parts", "Both parts hold a.", files)

    refuse = partial(expect_refusal, "invalid", "shards-complete", details=details)
    yield refuse("part-missing", "Only part 1 of 2.", first)
    yield refuse("part-renamed", "Part 1 of 2 under a plain name.", {_FILE: first[_FIRST_PART]})

    refuse = partial(expect_refusal, "invalid", "gguf-split", details=details)
    files = first | {_SECOND_PART: _pack_part(0, "b")}
    yield refuse("part-misnumbered", "Both parts say that they are the first.", files)
    files = first | {_SECOND_PART: _pack_part(1, "b", part_count=3)}
    yield refuse("part-of-three", "The second part is of a set of three.", files)
    files = first | {_SECOND_PART: _pack_part(1, "b", tensor_count=3)}
    yield refuse("total-wrong", "A part counts three tensors.", files)


def _claim_huge_count(content: bytes, offset: int) -> Files:
    """Replace the u64 at this offset with 2^63."""
    return {_FILE: content[:offset] + struct.pack("<Q", 2**63) + content[offset + 8 :]}


def _generate_header_faults() -> Iterator[Case]:
    refuse = partial(expect_refusal, "unsupported", "gguf-version")
    for version in (1, 4):
        files = _pack_file(_KEYS, version=version)
        yield refuse(f"version-{version}", f"The version is {version}.", files)

    refuse = partial(expect_refusal, "malformed", "header-in-bounds")
    yield refuse("header-cut", "The file ends within a key.", {_FILE: _SOUND_FILE[:40]})
    yield refuse("tensor-count-huge", "It claims 2^63 tensors.", _claim_huge_count(_SOUND_FILE, 8))
    yield refuse("string-huge", "A key claims 2^63 bytes.", _claim_huge_count(_SOUND_FILE, 24))
    content = pack_gguf({"a": ("array", ("u8", [7] * 5))})
    yield refuse("array-huge", "An array claims 2^63 values.", _claim_huge_count(content, 41))

    files = {_FILE: b"GGUX" + _SOUND_FILE[4:]}
    yield expect_refusal("malformed", "file-is-model", "magic-wrong", "It starts GGUX.", files)

    refuse = partial(expect_refusal, "malformed", "gguf-fields")
    files = _pack_file(_KEYS, {"name": _A})
    files = {_FILE: files[_FILE].replace(b"name", b"nam\xff")}
    yield refuse("name-not-utf8", "A tensor's name is no UTF-8.", files)
    yield refuse("value-type-13", "A key has the type 13.", _pack_file({"a": ("unknown", 0)}))
    yield refuse("key-not-utf8", "A key's name is no UTF-8.", _pack_file([(b"\xff", ("u8", 0))]))

    refuse = partial(expect_refusal, "invalid", "names-unique")
    yield refuse("key-twice", "A key is there twice.", _pack_file([*_KEYS.items()] * 2))
    files = _pack_file(_KEYS, [("a", _A), ("a", _B)])
    yield refuse("tensor-twice", "A tensor is listed twice.", files)


def _generate_wide_field_faults() -> Iterator[Case]:
    """Yield files in which one integer of the header is right but for its highest byte."""
    content = pack_gguf({"s": ("str", "x"), "a": ("array", ("u8", [7]))}, {"t": _B})

    def refuse(verdict: Refusal, rule: str, field: str, end: int, **more: Any) -> Case:
        description = f"The {field.replace('-', ' ')} is right but for its highest byte."
        files = {_FILE: set_top_byte(content, end)}
        return expect_refusal(verdict, rule, f"{field}-wide", description, files, **more)

    # The numbers are the offsets at which the fields end.
    yield refuse("unsupported", "gguf-version", "version", 8)
    past_the_end = partial(refuse, "malformed", "header-in-bounds")
    yield past_the_end("tensor-count", 16, also={"limit-tensors": "limit"})
    yield past_the_end("key-count", 24, also={"limit-metadata": "limit"})
    yield past_the_end("key-length", 32, also={"limit-name": "limit"})
    yield refuse("malformed", "gguf-fields", "value-type", 37)
    yield past_the_end("string-length", 45)
    yield refuse("malformed", "gguf-fields", "item-type", 63)
    yield past_the_end("array-length", 71, also={"limit-metadata": "limit"})
    yield past_the_end("name-length", 80, also={"limit-name": "limit"})
    yield past_the_end("rank", 85, also={"limit-rank": "limit"})
    beyond_the_data = partial(refuse, "malformed", "data-in-bounds", details=["payloads"])
    yield beyond_the_data("dimension", 93, also={"limit-elements": "limit"})
    yield refuse("unsupported", "type-known", "tensor-type", 97)
    yield beyond_the_data("offset", 105)


def _generate_tensor_faults() -> Iterator[Case]:
    refuse = partial(expect_refusal, "unsupported", "type-known")
    for code in (4, 1000):
        files = _pack_file(_KEYS, {"a": _A._replace(code=code)})
        yield refuse(f"type-{code}", f"A tensor has the type {code}.", files)

    refuse = partial(expect_refusal, "invalid", "layer-shape", details=["q8_0"])
    files = _pack_file(_KEYS, {"a": draw_tensor("q8_0", (32,))._replace(shape=(2, 16))})
    yield refuse("half-a-block", "Rows of 16 in q8_0.", files)

    refuse = partial(expect_refusal, "invalid", "gguf-alignment")
    files = _pack_file({"general.alignment": ("u32", 0)}, _TENSORS)
    yield refuse("alignment-0", "The alignment is 0.", files)
    files = _pack_file({"general.alignment": ("str", "32")}, _TENSORS)
    yield refuse("alignment-text", "The alignment is a string.", files)
    yield refuse("alignment-12", "The alignment is 12.", _pack_aligned(12))
    files = _pack_file(_KEYS, _TENSORS, offsets=(0, 48))
    yield refuse("offset-unaligned", "A payload starts at 48.", files)

    files = _pack_file(_KEYS, _TENSORS, offsets=(0, 32))
    yield expect_refusal("invalid", "payloads-tile", "overlap", "b starts within a.", files)

    refuse = partial(expect_refusal, "malformed", "data-in-bounds", details=["payloads"])
    files = {_FILE: _SOUND_FILE[: -_LAST_PADDING_NBYTES - 1]}
    yield refuse("data-cut", "The last payload lacks a byte.", files)
    files = {_FILE: _SOUND_FILE[: -_LAST_PADDING_NBYTES - 2]}
    yield refuse("element-cut", "The last payload lacks a whole element.", files)


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `gguf`."""
    yield from _generate_key_cases()
    yield from _generate_awkward_key_cases()
    yield from _generate_awkward_header_cases()
    yield from _generate_tensor_cases()
    yield from _generate_single_type_cases()
    yield from _generate_big_endian_cases()
    yield from _generate_padding_cases()
    yield from _generate_unportable_cases()
    yield from _generate_split_cases()
    yield from _generate_header_faults()
    yield from _generate_wide_field_faults()
    yield from _generate_tensor_faults()
    yield from gguf_layout.generate_cases()

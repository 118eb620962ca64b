"""Cases for importance matrices, in each of their three forms."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from uqff.conformance.cases.case import Case, Refusal, expect_refusal, expect_valid
from uqff.conformance.cases.gguf_packing import Value, pack_gguf, store_entry
from uqff.conformance.cases.packing import Entry, pack_entry, set_top_byte

_FILE = "matrix"
_OPTIONS = {"imatrix": _FILE}
_NAME = "blk.0.attn_q.weight"
_MEANS = (0.5, 1.25, 3.0, 0.0)
_KEYS: dict[str, Value] = {"general.type": ("str", "imatrix")}


def pack_legacy(entries: Sequence[tuple[str, int, Sequence[float]]]) -> bytes:
    """Pack llama.cpp's older form, from each entry's name, number of calls and values."""
    content = struct.pack("<I", len(entries))
    for name, calls, values in entries:
        content += struct.pack("<I", len(name)) + name.encode()
        content += struct.pack(f"<II{len(values)}f", calls, len(values), *values)
    return content


def pack_cimatrix(name: str, values: Sequence[float]) -> bytes:
    """Pack the form of mistral.rs, with one entry."""
    head = struct.pack("<QQ", 1, len(name)) + name.encode()
    return head + struct.pack(f"<Q{len(values)}f", len(values), *values)


def _pack_gguf_form(sums: Sequence[float], counts: Sequence[float], type: str = "imatrix") -> bytes:
    """Pack llama.cpp's newer form, with one entry whose rows have two columns."""
    tensors = {
        f"{_NAME}.in_sum2": store_entry(pack_entry("F32", (len(sums) // 2, 2), sums)),
        f"{_NAME}.counts": store_entry(pack_entry("F32", (len(counts), 1), counts)),
    }
    return pack_gguf({"general.type": ("str", type)}, tensors)


def _pack_tensors(
    entries: Mapping[str, Entry], keys: Mapping[str, Value] = _KEYS, alignment: int = 32
) -> bytes:
    tensors = {name: store_entry(entry) for name, entry in entries.items()}
    return pack_gguf(keys, tensors, alignment=alignment)


def _accept_entries(
    name: str, description: str, content: bytes, means: Mapping[str, Sequence[float]]
) -> Case:
    tensors = {key: pack_entry("F32", (len(values),), values) for key, values in means.items()}
    rules = ["imatrix-complete", "imatrix-entries"]
    return expect_valid(name, description, {_FILE: content}, tensors, rules, options=_OPTIONS)


def _accept(name: str, description: str, content: bytes, means: Sequence[float] = _MEANS) -> Case:
    return _accept_entries(name, description, content, {_NAME: means})


def _refuse(verdict: Refusal, rule: str, name: str, description: str, content: bytes) -> Case:
    return expect_refusal(verdict, rule, name, description, {_FILE: content}, options=_OPTIONS)


def _generate_binary_form_cases() -> Iterator[Case]:
    """Yield files of several entries, and files in which one integer has a wrong highest byte."""
    long_name = "n" * 256
    means: dict[str, list[float]] = {long_name: [0.5, 1.5], _NAME: [1, 2, 3]}
    content = pack_legacy([(long_name, 2, [1, 3]), (_NAME, 4, [4, 8, 12])])
    description = "Each entry has its own calls. Byte 4 is 0, since a name has 256 bytes."
    yield _accept_entries("legacy-entries", description, content, means)
    entries = [pack_cimatrix(name, values)[8:] for name, values in means.items()]
    content = struct.pack("<Q", len(entries)) + b"".join(entries) + b"more"
    yield _accept_entries("cimatrix-entries", "Two entries, and bytes after them.", content, means)

    legacy, cimatrix = pack_legacy([("a", 1, _MEANS)]), pack_cimatrix("a", _MEANS)
    # The numbers are where the fields end. The upper half of a .cimatrix's count tells the form.
    fields = {
        "legacy-count": (legacy, 4),
        "legacy-name-length": (legacy, 8),
        "legacy-value-count": (legacy, 17),
        "cimatrix-count": (cimatrix, 4),
        "cimatrix-name-length": (cimatrix, 16),
        "cimatrix-value-count": (cimatrix, 25),
    }
    refuse = partial(_refuse, "malformed", "imatrix-complete")
    for field, (content, end) in fields.items():
        description = "An integer is right but for one high byte."
        yield refuse(f"{field}-wide", description, set_top_byte(content, end))
    yield refuse("no-entries", "The count of entries is 0.", bytes(8))
    yield refuse("no-name", "An entry's name is empty.", pack_cimatrix("", _MEANS))


def _generate_gguf_form_cases() -> Iterator[Case]:
    entries = {
        "b.counts": pack_entry("F32", (3, 1), [1, 0, 4]),
        "a.in_sum2": pack_entry("F32", (3,), [1, 2, 3]),
        "b.in_sum2": pack_entry("F32", (3, 2), [1, 2, 3, 4, 5, 6]),
        "a.counts": pack_entry("F32", (1,), [2]),
    }
    means = {"a": [0.5, 1, 1.5], "b": [1, 2, 0, 0, 1.25, 1.5]}
    description = "A vector and a stack, whose tensors are paired by name and not by place."
    yield _accept_entries("gguf-entries", description, _pack_tensors(entries), means)
    content = _pack_tensors(entries, _KEYS | {"general.alignment": ("u32", 256)}, alignment=256)
    yield _accept_entries("gguf-alignment-256", "A wider alignment.", content, means)

    refuse = partial(_refuse, "invalid", "imatrix-entries")
    yield refuse("gguf-type-absent", "It has no general.type.", _pack_tensors(entries, keys={}))
    for part in ("counts", "in_sum2"):
        fewer = {name: entry for name, entry in entries.items() if name != f"a.{part}"}
        yield refuse(f"gguf-{part}-absent", "An entry has one tensor.", _pack_tensors(fewer))


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `imatrix`."""
    yield from _generate_binary_form_cases()
    yield from _generate_gguf_form_cases()

    legacy = pack_legacy([(_NAME, 4, [4 * mean for mean in _MEANS])])
    cimatrix = pack_cimatrix(_NAME, _MEANS)

    yield _accept("legacy", "Values are divided by the calls.", legacy)
    trailer = struct.pack("<II4s", 4, 4, b"text")
    yield _accept("legacy-trailer", "The name of the text follows.", legacy + trailer)
    content = pack_legacy([(_NAME, 0, _MEANS)])
    yield _accept("legacy-no-calls", "With 0 calls the values stand.", content)
    yield _accept("cimatrix", "The form of mistral.rs.", cimatrix)
    content = _pack_gguf_form([1, 2.5, 24, 0], counts=[2, 8])
    yield _accept("gguf", "Each expert's row is divided by its count.", content)
    content = _pack_gguf_form([1, 2.5, 0, 0], counts=[2, 0])
    yield _accept("gguf-idle-expert", "A count of 0 gives zeros.", content, [0.5, 1.25, 0, 0])

    means = [2**-149, 2**127, *range(298)]
    description = "300 values, among them a subnormal and a huge one."
    yield _accept("legacy-long", description, pack_legacy([(_NAME, 1, means)]), means)
    yield _accept("cimatrix-long", description, pack_cimatrix(_NAME, means), means)
    content = pack_legacy([(_NAME, 2**31, [2**31 * mean for mean in _MEANS])])
    yield _accept("legacy-many-calls", "The number of calls takes all of a u32.", content)

    refuse = partial(_refuse, "malformed", "imatrix-complete")
    yield refuse("legacy-cut", "The last value lacks a byte.", legacy[:-1])
    yield refuse("cimatrix-cut", "The last value lacks a byte.", cimatrix[:-1])
    yield refuse("no-values", "An entry is empty.", pack_legacy([(_NAME, 1, [])]))

    content = pack_legacy([(_NAME, 1, _MEANS)] * 2)
    yield _refuse("invalid", "names-unique", "entry-twice", "A name is there twice.", content)

    refuse = partial(_refuse, "invalid", "imatrix-entries")
    content = _pack_gguf_form(_MEANS, counts=[1, 1], type="model")
    yield refuse("gguf-of-a-model", "Its type is model.", content)
    content = _pack_gguf_form(_MEANS, counts=[1, 1, 1])
    yield refuse("gguf-counts-wrong", "Three counts for two rows.", content)

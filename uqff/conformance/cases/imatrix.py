"""Cases for importance matrices, in each of their three forms."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial

from uqff.conformance.cases.case import Case, Refusal, expect_refusal, expect_valid
from uqff.conformance.cases.gguf_packing import pack_gguf, store_entry
from uqff.conformance.cases.packing import pack_entry

_FILE = "matrix"
_OPTIONS = {"imatrix": _FILE}
_NAME = "blk.0.attn_q.weight"
_MEANS = (0.5, 1.25, 3.0, 0.0)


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


def _accept(name: str, description: str, content: bytes, means: Sequence[float] = _MEANS) -> Case:
    tensors = {_NAME: pack_entry("F32", (len(means),), means)}
    rules = ["imatrix-complete", "imatrix-entries"]
    return expect_valid(name, description, {_FILE: content}, tensors, rules, options=_OPTIONS)


def _refuse(verdict: Refusal, rule: str, name: str, description: str, content: bytes) -> Case:
    return expect_refusal(verdict, rule, name, description, {_FILE: content}, options=_OPTIONS)


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `imatrix`."""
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

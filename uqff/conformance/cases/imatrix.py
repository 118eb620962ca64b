"""Cases for importance matrices."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from uqff.conformance.cases.case import Case, Refusal, refused, valid
from uqff.conformance.cases.gguf_packing import gguf_file, of_entry
from uqff.conformance.cases.packing import entry

_NAME, _MEANS = "blk.0.attn_q.weight", [0.5, 1.25, 3.0, 0.0]
_READ: dict[str, Any] = {"options": {"imatrix": "matrix"}}


def legacy(entries: Sequence[tuple[str, int, Sequence[float]]]) -> bytes:
    """From each entry's name, number of calls and values."""
    return struct.pack("<I", len(entries)) + b"".join(
        struct.pack(
            f"<I{len(name)}sII{len(values)}f", len(name), name.encode(), calls, len(values), *values
        )
        for name, calls, values in entries
    )


def cimatrix(name: str, values: Sequence[float]) -> bytes:
    return struct.pack(
        f"<QQ{len(name)}sQ{len(values)}f", 1, len(name), name.encode(), len(values), *values
    )


def _gguf(sums: Sequence[float], counts: Sequence[float], type: str = "imatrix") -> bytes:
    tensors = {
        "in_sum2": entry("F32", (len(sums) // 2, 2), sums),
        "counts": entry("F32", (len(counts), 1), counts),
    }
    return gguf_file(
        {"general.type": ("str", type)},
        {f"{_NAME}.{key}": of_entry(e) for key, e in tensors.items()},
    )


def cases() -> Iterator[Case]:
    summed = legacy([(_NAME, 4, [4 * mean for mean in _MEANS])])
    for name, description, content, means in (
        ("legacy", "Values are divided by the calls.", summed, _MEANS),
        (
            "legacy-trailer",
            "The name of the text follows.",
            summed + struct.pack("<II4s", 4, 4, b"text"),
            _MEANS,
        ),
        ("legacy-no-calls", "With 0 calls the values stand.", legacy([(_NAME, 0, _MEANS)]), _MEANS),
        ("cimatrix", "The engine's form.", cimatrix(_NAME, _MEANS), _MEANS),
        (
            "gguf",
            "Each expert's row is divided by its count.",
            _gguf([1, 2.5, 24, 0], [2, 8]),
            _MEANS,
        ),
        (
            "gguf-idle-expert",
            "A count of 0 gives zeros.",
            _gguf([1, 2.5, 0, 0], [2, 0]),
            [0.5, 1.25, 0, 0],
        ),
    ):
        listing = {_NAME: entry("F32", (4,), means)}
        yield valid(
            name,
            description,
            {"matrix": content},
            listing,
            ["imatrix-complete", "imatrix-entries"],
            **_READ,
        )
    faults: list[tuple[str, str, bytes, Refusal, str]] = [
        (
            "legacy-cut",
            "The last value lacks a byte.",
            summed[:-1],
            "malformed",
            "imatrix-complete",
        ),
        (
            "cimatrix-cut",
            "The last value lacks a byte.",
            cimatrix(_NAME, _MEANS)[:-1],
            "malformed",
            "imatrix-complete",
        ),
        (
            "no-values",
            "An entry is empty.",
            legacy([(_NAME, 1, [])]),
            "malformed",
            "imatrix-complete",
        ),
        (
            "entry-twice",
            "A name is there twice.",
            legacy([(_NAME, 1, _MEANS)] * 2),
            "invalid",
            "names-unique",
        ),
        (
            "gguf-of-a-model",
            "Its type is model.",
            _gguf(_MEANS, [1, 1], "model"),
            "invalid",
            "imatrix-entries",
        ),
        (
            "gguf-counts-wrong",
            "Three counts for two rows.",
            _gguf(_MEANS, [1, 1, 1]),
            "invalid",
            "imatrix-entries",
        ),
    ]
    for name, description, content, verdict, rule in faults:
        yield refused(name, description, {"matrix": content}, verdict, rule, **_READ)

"""Cases for writers. What they write is judged by reading it back."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from uqff.conformance.cases.blocks import BLOCK_TYPES
from uqff.conformance.cases.case import Case, Files, Refusal, Version, refused, valid
from uqff.conformance.cases.packing import BITS, Entry, dense, entry

REQUEST = "request.json"

# Each type's feature, and the error allowed on evenly spread values: twice that of plain rounding to its width.
_TYPES = {name: ("ggml", 2 / 2 ** int(name[1])) for name in BLOCK_TYPES}
_TYPES |= {f"hqq{bits}": ("hqq", 2 / 2**bits) for bits in (4, 8)}
_TYPES |= {f"afq{bits}": ("afq", 2 / 2**bits) for bits in (2, 3, 4, 6, 8)}
_TYPES |= {"fp8": ("fp8", 1 / 16), "f8q8": ("f8q8", 1 / 16), "mxfp4": ("mxfp4", 1 / 4)}


class Asked(NamedTuple):
    """Values, and the type to store them in."""

    source: Entry
    type: str | None = None

    def listed(self) -> dict[str, Any]:
        if self.type not in _TYPES:
            return self.source.listed()
        return {
            "type": self.type,
            "shape": self.source.listed()["shape"],
            "max_error": _TYPES[self.type][1],
        }


def _request(
    version: Version | None, tensors: Mapping[str, Asked], metadata: Mapping[str, str] | None
) -> Files:
    described = {
        name: {
            "dtype": source.dtype.lower(),
            "shape": [str(size) for size in source.shape],
            "type": type or source.dtype.lower(),
            "data": source.data.hex(),
        }
        for name, (source, type) in tensors.items()
    }
    dotted = version and ".".join(map(str, version))
    return {
        REQUEST: json.dumps(
            {"version": dotted, "metadata": metadata, "tensors": described}, indent=1
        ).encode()
    }


def _features(version: Version | None, tensors: Mapping[str, Asked]) -> list[str]:
    if version is None:
        return [
            "safetensors",
            *["float8"] * any(asked.source.dtype.startswith("F8") for asked in tensors.values()),
        ]
    kinds = (_TYPES[type][0] if type in _TYPES else "unquant" for _, type in tensors.values())
    return [f"uqff-{version[0]}", *dict.fromkeys(kinds)]


def _written(
    name: str,
    description: str,
    version: Version | None,
    tensors: Mapping[str, Asked],
    metadata: Mapping[str, str] | None = None,
) -> Case:
    files, needs = _request(version, tensors, metadata), _features(version, tensors)
    return valid(
        name,
        description,
        files,
        tensors,
        ["reads-back"],
        metadata=metadata,
        version=version,
        features=needs,
    )


def _requests() -> Iterator[Case]:
    plain = {
        name.lower(): Asked(dense(name, (3,)))
        for name, bits in BITS.items()
        if bits >= 8 and not name.startswith("F8")
    }
    yield _written("dtypes", "Every dtype of 8 bits or more but the 8-bit floats.", None, plain)
    yield _written(
        "float8",
        "8-bit floats.",
        None,
        {n.lower(): Asked(dense(n, (3,))) for n in BITS if "F8" in n},
    )
    shapes = {"scalar": Asked(dense("F32", ())), "empty": Asked(dense("F16", (0, 3)))}
    yield _written(
        "shapes-and-metadata", "A scalar, an empty tensor and metadata.", None, shapes, {"é": '"\n'}
    )
    biased = {"0.weight": Asked(dense("F16", (2, 3))), "0.bias": Asked(dense("F32", (2,)))}
    for version in ((0, 1, 0), (0, 1, 1), (0, 1, 2), (0, 1, 3), (0, 2, 0), (1, 2, 0)):
        yield _written(
            "version-{}.{}.{}".format(*version), "A plain layer with a bias.", version, biased
        )
    for feature in dict.fromkeys(feature for feature, _ in _TYPES.values()):
        types = [type for type in _TYPES if _TYPES[type][0] == feature]
        layers = {
            f"{n}.weight": Asked(dense("BF16", (2, 256), type), type)
            for n, type in enumerate(types)
        }
        for version in ((0, 2, 0), (1, 2, 0)):
            yield _written(
                f"{feature}-in-{version[0]}.x",
                f"Quantizing to {', '.join(types)}.",
                version,
                layers,
            )

    def row(first: float, type: str) -> Asked:
        return Asked(entry("F32", (1, 32), [first, *range(31)]), type)

    faults: list[tuple[str, str, Version, Asked, Refusal, str]] = [
        (
            "fp8-in-0.1.1",
            "FP8 came with 0.1.2.",
            (0, 1, 1),
            row(0, "fp8"),
            "unsupported",
            "version-holds",
        ),
        (
            "i16-in-0.1.0",
            "I16 came with 0.1.1.",
            (0, 1, 0),
            Asked(dense("I16", (1, 2))),
            "unsupported",
            "version-holds",
        ),
        (
            "u16-in-record",
            "No record holds U16.",
            (0, 2, 0),
            Asked(dense("U16", (1, 2))),
            "unsupported",
            "type-known",
        ),
        (
            "over-u32",
            "A dimension of 2^32.",
            (0, 2, 0),
            Asked(dense("F32", (0, 2**32))),
            "limit",
            "fits-u32",
        ),
        ("nan", "q8_0 has no NaN.", (1, 2, 0), row(math.nan, "q8_0"), "invalid", "values-finite"),
        (
            "infinity",
            "q8_0 has no infinity.",
            (1, 2, 0),
            row(math.inf, "q8_0"),
            "invalid",
            "values-finite",
        ),
        (
            "scale-overflows",
            "The scale exceeds f16.",
            (1, 2, 0),
            row(1e10, "q8_0"),
            "invalid",
            "scale-in-range",
        ),
        (
            "cast-overflows",
            "70,000 exceeds f16.",
            (1, 2, 0),
            row(70_000, "f16"),
            "invalid",
            "values-in-range",
        ),
    ]
    for name, description, version, asked, verdict, rule in faults:
        layer = {"0.weight": asked}
        yield refused(
            name,
            description,
            _request(version, layer, None),
            verdict,
            rule,
            features=_features(version, layer),
        )
    yield _written(
        "at-u32",
        "A dimension of 2^32 - 1.",
        (0, 2, 0),
        {"0.weight": Asked(dense("F32", (0, 2**32 - 1)))},
    )


def cases() -> Iterator[Case]:
    return (replace(case, command="encode") for case in _requests())

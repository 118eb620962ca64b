"""Cases for writers. Each is a request, and the runner judges the file that was written for it."""

import math
from collections.abc import Iterator

from uqff.conformance.cases.case import Case, Version, format_version
from uqff.conformance.cases.packing import BITS, Entry, draw_entry, pack_entry
from uqff.conformance.cases.requests import QUANTIZED_TYPES, Cast, Quantized, Request

_NEWEST_0X, _NEWEST_1X = (0, 2, 0), (1, 2, 0)


def _generate_safetensors_cases() -> Iterator[Case]:
    vectors = {dtype: draw_entry(dtype, (3,)) for dtype, bits in BITS.items() if bits >= 8}
    float8 = {dtype.lower(): entry for dtype, entry in vectors.items() if "F8" in dtype}
    others = {dtype.lower(): entry for dtype, entry in vectors.items() if "F8" not in dtype}
    description = "Every dtype of 8 bits or more but the 8-bit floats."
    yield Request(others).expect_written("dtypes", description)
    yield Request(float8).expect_written("float8", "8-bit floats.")

    tensors = {"scalar": draw_entry("F32", ()), "empty": draw_entry("F16", (0, 3))}
    request = Request(tensors, metadata={"é": '"\n'})
    yield request.expect_written("shapes-and-metadata", "A scalar, an empty tensor and metadata.")


def _generate_version_cases() -> Iterator[Case]:
    tensors = {"0.weight": draw_entry("F16", (2, 3)), "0.bias": draw_entry("F32", (2,))}
    for version in ((0, 1, 0), (0, 1, 1), (0, 1, 2), (0, 1, 3), _NEWEST_0X, _NEWEST_1X):
        name = f"version-{format_version(version)}"
        yield Request(tensors, version).expect_written(name, "A plain layer with a bias.")


def _generate_family_cases() -> Iterator[Case]:
    """Yield requests for all the types of one kind of layer in a single file."""
    for feature in ("ggml", "hqq", "afq", "fp8", "f8q8", "mxfp4"):
        types = [type for type, row in QUANTIZED_TYPES.items() if row.feature == feature]
        tensors = {
            f"{number}.weight": Quantized(draw_entry("BF16", (2, 256), seed=type), type)
            for number, type in enumerate(types)
        }
        description = f"Quantizing to {', '.join(types)}."
        for version in (_NEWEST_0X, _NEWEST_1X):
            name = f"{feature}-in-{version[0]}.x"
            yield Request(tensors, version).expect_written(name, description)


def _request_layer(version: Version, weight: Entry | Cast | Quantized) -> Request:
    return Request({"0.weight": weight}, version)


def _pack_row(first: float) -> Entry:
    """Pack a matrix of one block, with a chosen first value."""
    return pack_entry("F32", (1, 32), [first, *range(31)])


def _generate_record_limit_cases() -> Iterator[Case]:
    """Yield requests for what a record cannot hold, or can only just hold."""
    refuse = _request_layer((0, 1, 1), Quantized(_pack_row(0), "fp8")).expect_refusal
    yield refuse("unsupported", "version-holds", "fp8-in-0.1.1", "FP8 came with 0.1.2.")
    refuse = _request_layer((0, 1, 0), draw_entry("I16", (1, 2))).expect_refusal
    yield refuse("unsupported", "version-holds", "i16-in-0.1.0", "I16 came with 0.1.1.")
    refuse = _request_layer(_NEWEST_0X, draw_entry("U16", (1, 2))).expect_refusal
    yield refuse("unsupported", "type-known", "u16-in-record", "No record holds U16.")

    request = _request_layer(_NEWEST_0X, draw_entry("F32", (0, 2**32)))
    yield request.expect_refusal("limit", "fits-u32", "over-u32", "A dimension of 2^32.")
    request = _request_layer(_NEWEST_0X, draw_entry("F32", (0, 2**32 - 1)))
    yield request.expect_written("at-u32", "A dimension of 2^32 - 1.")


def _generate_value_faults() -> Iterator[Case]:
    """Yield requests for values that the type cannot hold."""
    refuse = _request_layer(_NEWEST_1X, Quantized(_pack_row(math.nan), "q8_0")).expect_refusal
    yield refuse("invalid", "values-finite", "nan", "q8_0 has no NaN.")
    refuse = _request_layer(_NEWEST_1X, Quantized(_pack_row(math.inf), "q8_0")).expect_refusal
    yield refuse("invalid", "values-finite", "infinity", "q8_0 has no infinity.")
    refuse = _request_layer(_NEWEST_1X, Quantized(_pack_row(1e10), "q8_0")).expect_refusal
    yield refuse("invalid", "scale-in-range", "scale-overflows", "The scale exceeds f16.")

    overflowing = Cast(_pack_row(70_000), pack_entry("F16", (1, 32), [math.inf, *range(31)]))
    refuse = _request_layer(_NEWEST_1X, overflowing).expect_refusal
    yield refuse("invalid", "values-in-range", "cast-overflows", "70,000 exceeds f16.")


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `encode`."""
    yield from _generate_safetensors_cases()
    yield from _generate_version_cases()
    yield from _generate_family_cases()
    yield from _generate_record_limit_cases()
    yield from _generate_value_faults()

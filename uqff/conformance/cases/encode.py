"""Cases for writers. Each is a request, and the runner judges the file that was written for it.

Those here try the containers and the dense types. encode_quantized.py has the quantized types.
"""

import math
from collections.abc import Iterator

from uqff.conformance.cases import encode_quantized
from uqff.conformance.cases.case import Case, Version, format_version
from uqff.conformance.cases.gguf import PLAIN_TYPES, make_awkward_keys, make_keys_of_every_type
from uqff.conformance.cases.layers import RECORD_DTYPES
from uqff.conformance.cases.packing import BITS, Entry, draw_entry, pack_entry
from uqff.conformance.cases.requests import (
    GGUF_KEYS,
    NEWEST_0X,
    NEWEST_1X,
    Cast,
    Quantized,
    Request,
)
from uqff.conformance.cases.safetensors import pack_integer_ends, pack_special_floats

_ROW = pack_entry("F32", (1, 32), [0, *range(31)])


def _request_layer(version: Version, weight: Entry | Cast | Quantized) -> Request:
    return Request({"0.weight": weight}, version)


def _pack_awkward_values(dtype: str) -> Entry:
    """Pack values of a dtype that do not survive a trip through a float32 or a float64."""
    if dtype in ("F16", "BF16", "F32", "F64"):
        return pack_special_floats(dtype)
    if dtype.startswith(("U", "I")):
        return pack_integer_ends(dtype)
    return draw_entry(dtype, (3, 4))


def _draw_shapes() -> dict[str, Entry]:
    """Draw tensors with sizes of 1, with three dimensions, and with a size that no byte holds."""
    shapes = {"row.weight": (1, 260), "row.bias": (1,), "column": (3, 1), "stack": (3, 2, 5)}
    return {name: draw_entry("F32", shape) for name, shape in shapes.items()}


def _generate_safetensors_cases() -> Iterator[Case]:
    vectors = {dtype: draw_entry(dtype, (3,)) for dtype, bits in BITS.items() if bits >= 8}
    float8 = {dtype.lower(): entry for dtype, entry in vectors.items() if "F8" in dtype}
    others = {dtype.lower(): entry for dtype, entry in vectors.items() if "F8" not in dtype}
    description = "Every dtype of 8 bits or more but the 8-bit floats."
    yield Request(others).expect_written("dtypes", description)
    yield Request(float8).expect_written("float8", "8-bit floats.")

    # Whether a writer keeps the order or sorts by name or size, an odd length comes before "b".
    odd = draw_entry("U8", (1,))
    for dtype in BITS:
        request = Request(
            {"a": odd, "b": _pack_awkward_values(dtype), "c": draw_entry("U8", (99,))}
        )
        description = f"{dtype} must keep its bits, and be aligned beside payloads of odd lengths."
        yield request.expect_written(f"dtype-{dtype.lower()}", description)

    tensors = {"scalar": draw_entry("F32", ()), "empty": draw_entry("F16", (0, 3))}
    request = Request(tensors, metadata={"é": '"\n'})
    yield request.expect_written("shapes-and-metadata", "A scalar, an empty tensor and metadata.")
    request = Request(dict.fromkeys(("é", "\U0001f600", 'a"\\\n'), draw_entry("F32", (2,))))
    yield request.expect_written("odd-names", "The header's length counts bytes, not characters.")
    yield Request(_draw_shapes()).expect_written("shapes", "No dimension is dropped or merged.")
    for length in range(1, 9):
        request = Request({"n" * length: draw_entry("F64", (2,))})
        description = "One of these eight headers ends at each remainder of 8, until it is padded."
        yield request.expect_written(f"header-padding-{length}", description)


def _generate_version_cases() -> Iterator[Case]:
    tensors = {"0.weight": draw_entry("F16", (2, 3)), "0.bias": draw_entry("F32", (2,))}
    for version in ((0, 1, 0), (0, 1, 1), (0, 1, 2), (0, 1, 3), NEWEST_0X, NEWEST_1X):
        name = f"version-{format_version(version)}"
        yield Request(tensors, version).expect_written(name, "A plain layer with a bias.")

    row = Quantized(draw_entry("F32", (1, 128)), "q8_0")
    for version in ((1, 0, 0), (1, 1, 0)):
        name, request = f"version-{format_version(version)}", _request_layer(version, row)
        yield request.expect_written(name, "An earlier version of 1.x.", ["encode-versions"])
    request = Request({"lm_head.weight": row}, NEWEST_1X, metadata={"é": '"\n', "format": "pt"})
    description = "Metadata goes into the header of the shard."
    yield request.expect_written("metadata-in-1.x", description, ["encode-metadata"])


def _generate_history_cases() -> Iterator[Case]:
    """Yield each kind and dtype in the version that brought it, and in the one before."""
    row = draw_entry("F32", (1, 128))
    arrivals: list[tuple[str, Entry | Quantized, Version, Version]] = [
        ("i16", draw_entry("I16", (1, 2)), (0, 1, 0), (0, 1, 1)),
        ("f8_e4m3", draw_entry("F8_E4M3", (1, 2)), (0, 1, 1), (0, 1, 2)),
        ("fp8", Quantized(_ROW, "fp8"), (0, 1, 1), (0, 1, 2)),
        ("afq4", Quantized(row, "afq4"), (0, 1, 2), (0, 1, 3)),
        ("f8q8", Quantized(row, "f8q8"), (0, 1, 3), NEWEST_0X),
        ("mxfp4", Quantized(row, "mxfp4"), (0, 1, 3), NEWEST_0X),
    ]
    for type, weight, before, since in arrivals:
        description = f"{type.upper()} came with {format_version(since)}."
        name, request = f"{type}-in-{format_version(before)}", _request_layer(before, weight)
        yield request.expect_refusal("unsupported", "version-holds", name, description)
        if since != NEWEST_0X:  # which has a case for every type anyway
            name, request = f"{type}-in-{format_version(since)}", _request_layer(since, weight)
            yield request.expect_written(name, description)


def _generate_record_cases() -> Iterator[Case]:
    dtypes = [dtype for dtype in RECORD_DTYPES if not dtype.startswith("F8")]
    weights = [draw_entry(dtype, (2, 3)) for dtype in dtypes]
    weights += [draw_entry("F32", (1, length)) for length in (1, 2, 300)]
    request = Request({f"{n}.weight": weight for n, weight in enumerate(weights)}, NEWEST_0X)
    yield request.expect_written("record-dtypes", "Twelve records, with each code of a dtype.")

    refuse = _request_layer(NEWEST_0X, draw_entry("U16", (1, 2))).expect_refusal
    yield refuse("unsupported", "type-known", "u16-in-record", "No record holds U16.")
    request = _request_layer(NEWEST_0X, draw_entry("F32", (0, 2**32)))
    yield request.expect_refusal("limit", "fits-u32", "over-u32", "A dimension of 2^32.")
    request = _request_layer(NEWEST_0X, draw_entry("F32", (0, 2**32 - 1)))
    yield request.expect_written("at-u32", "A dimension of 2^32 - 1.")

    shape, ones = (129, 128), [1] * (129 * 128)
    widened = Cast(pack_entry("BF16", shape, ones), pack_entry("F32", shape, ones))
    description = "A payload of more than 65,535 bytes."
    yield _request_layer(NEWEST_0X, widened).expect_written("long-payload", description)


def _generate_unquant_cases() -> Iterator[Case]:
    layers = {
        "model.embed_tokens": (draw_entry("BF16", (3, 5)), None),
        "model.layers.0.self_attn.q_proj": (draw_entry("F16", (3, 1)), draw_entry("F16", (3,))),
        "model.layers.0.mlp.experts.up_proj": (draw_entry("F32", (3, 2, 5)), None),
        "lm_head": (draw_entry("F32", (1, 3)), draw_entry("BF16", (1,))),
    }
    for version in (NEWEST_0X, NEWEST_1X):
        tensors = {}
        for number, (key, (weight, bias)) in enumerate(layers.items()):
            prefix = number if version == NEWEST_0X else key
            tensors[f"{prefix}.weight"] = weight
            if bias is not None:
                tensors[f"{prefix}.bias"] = bias
        name, description = f"unquant-in-{version[0]}.x", "Dense layers, narrow biases and a stack."
        yield Request(tensors, version).expect_written(name, description)


def _make_narrowing(dtype: str, step: float, least: float, greatest: float) -> Cast:
    """Pair F32 values with what they become in a narrower dtype.

    `step` is that dtype's step just above 1, `least` its least subnormal, and `greatest` its
    greatest finite number.
    """
    just_more = 1 + 2**-10
    pairs = [
        (1 + step * 0.25, 1),
        (1 + step * 0.75, 1 + step),
        (1 + step * 0.5, 1),  # a tie goes to the even neighbour, which is below here
        (1 + step * 1.5, 1 + 2 * step),  # and above here
        (1 + step * 0.5 + 2**-23, 1 + step),
        (2 - step * 0.25, 2),  # the carry reaches the exponent
        (least * 0.5, 0),
        (least * 0.5 * just_more, least),
        (least * 2.5, 2 * least),
        (least * 100.75, 101 * least),
        (greatest * (1 + step / 8), greatest),
    ]
    pairs += [(-source, -float(result)) for source, result in pairs]
    sources, results = zip(*pairs, strict=True)
    shape = (2, len(pairs) // 2)
    return Cast(pack_entry("F32", shape, sources), pack_entry(dtype, shape, results))


def _generate_cast_cases() -> Iterator[Case]:
    narrowings = [
        _make_narrowing("F16", 2**-10, 2**-24, 65504),
        _make_narrowing("BF16", 2**-7, 2**-133, 255 * 2**120),
    ]
    description = "Narrowing rounds to the nearest, and to even from a tie, subnormals included."
    for cast in narrowings:
        name = f"narrowing-to-{cast.type}"
        yield _request_layer(NEWEST_0X, cast).expect_written(f"{name}-in-0.x", description)
        yield _request_layer(NEWEST_1X, cast).expect_written(f"{name}-in-1.x", description)
        request = Request({"output.weight": cast}, gguf_keys=GGUF_KEYS)
        yield request.expect_written(f"{name}-in-gguf", description)

    numbers = [2**-24, -1023 * 2**-24, 2**-14, -65504]
    widening = Cast(pack_entry("F16", (2, 2), numbers), pack_entry("F32", (2, 2), numbers))
    description = "Subnormal F16 values keep their values as F32."
    yield _request_layer(NEWEST_1X, widening).expect_written("widening", description)

    too_large = pack_entry("F32", (1, 32), [70_000, *range(31)])
    overflowing = Cast(too_large, pack_entry("F16", (1, 32), [math.inf, *range(31)]))
    refuse = _request_layer(NEWEST_1X, overflowing).expect_refusal
    yield refuse("invalid", "values-in-range", "cast-overflows", "70,000 exceeds f16.")
    refuse = Request({"output.weight": overflowing}, gguf_keys=GGUF_KEYS).expect_refusal
    yield refuse("invalid", "values-in-range", "cast-overflows-in-gguf", "70,000 exceeds f16.")


def _generate_gguf_cases() -> Iterator[Case]:
    tensors = {"output_norm.weight": draw_entry("F32", (3,))}
    keys = GGUF_KEYS | make_keys_of_every_type()
    del keys["none"]  # gguf-py cannot write an empty array, and no model needs one
    yield Request(tensors, gguf_keys=keys).expect_written("gguf-keys", "Keys of every type.")
    request = Request(tensors, gguf_keys=GGUF_KEYS | make_awkward_keys())
    yield request.expect_written("gguf-awkward-keys", "Long and wide values, and odd text.")

    for type in PLAIN_TYPES:
        tensors = {
            "first": _pack_awkward_values(type.upper()),
            "four_dimensions": draw_entry(type.upper(), (2, 1, 3, 5)),
            "é": draw_entry(type.upper(), (32,)),  # after these no padding is needed
            "last": draw_entry(type.upper(), (1,)),
        }
        description = "Dimensions are listed innermost first, and payloads are padded."
        yield Request(tensors, gguf_keys=GGUF_KEYS).expect_written(f"{type}-in-gguf", description)

    request = Request({"n" * 20: draw_entry("F32", (1, 3))}, gguf_keys=GGUF_KEYS)
    description = "With no key of the writer's own, the header ends at a multiple of 32."
    yield request.expect_written("gguf-no-padding", description)

    request = Request(_draw_shapes(), gguf_keys=GGUF_KEYS)
    yield request.expect_written("gguf-shapes", "No dimension is dropped or merged.")


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `encode`."""
    yield from _generate_safetensors_cases()
    yield from _generate_version_cases()
    yield from _generate_history_cases()
    yield from _generate_record_cases()
    yield from _generate_unquant_cases()
    yield from _generate_cast_cases()
    yield from _generate_gguf_cases()
    yield from encode_quantized.generate_cases()

"""Cases that ask a writer for one quantized type, with values that trip up a quantizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from uqff.conformance.cases.blocks import BLOCK_TYPES
from uqff.conformance.cases.case import Case
from uqff.conformance.cases.gguf import PORTABLE_BLOCK_TYPES
from uqff.conformance.cases.packing import (
    MINIFLOATS,
    Entry,
    Shape,
    draw_entry,
    draw_integers,
    pack_entry,
)
from uqff.conformance.cases.requests import (
    GGUF_KEYS,
    NEWEST_0X,
    NEWEST_1X,
    QUANTIZED_TYPES,
    Quantized,
    Request,
)

_Row: TypeAlias = Callable[[list[float]], list[float]]
"""A kind of row. It makes the row's values from as many that are spread evenly from -1 to 1."""

# Rows of an odd number of blocks, or of no whole number of them, where the type allows that.
_ROW_LENGTHS = {"hqq": 128, "afq": 128, "fp8": 69, "f8q8": 69, "mxfp4": 96}
# The kinds in which mistral.rs or llama.cpp runs or stores a stack of experts.
_STACKED_KINDS = ("ggml", "afq", "mxfp4")
# Weights of this size give a scale of about 2^-15, which is a subnormal F16. Real weights do so.
_SUBNORMAL_SCALE_SIZES = {
    **dict.fromkeys(("q4_0", "q4_1"), 2.0**-12),
    **dict.fromkeys(("q5_0", "q5_1", "q2k"), 2.0**-11),
    **dict.fromkeys(("q8_0", "q8_1", "q3k"), 2.0**-8),
    "q4k": 2.0**-6,
    "q5k": 2.0**-5,
    "q6k": 2.0**-3,
}


class _Sample(NamedTuple):
    """One layer of a request, with its key in UQFF 1.x and in GGUF."""

    key: str
    gguf_key: str
    weight: Quantized
    bias: Entry | None = None


def _scale_by(factor: float) -> _Row:
    return lambda spread: [factor * value for value in spread]


def _vary_blocks(spread: list[float]) -> list[float]:
    """Give neighbouring runs of 32 values different sizes, so that their scales cannot swap."""
    return [value / 2 ** (index // 32 % 3) for index, value in enumerate(spread)]


def _halve_all_but_first_group(spread: list[float]) -> list[float]:
    """Make most of a k-quant's groups need about half the highest scale."""
    return [value if index < 32 else value / 2 for index, value in enumerate(spread)]


def _make_positive(spread: list[float]) -> list[float]:
    return [max(abs(value), 1 - abs(value)) for value in spread]


def _make_negative(spread: list[float]) -> list[float]:
    return [-value for value in _make_positive(spread)]


def _make_constant(spread: list[float]) -> list[float]:
    return [0.75] * len(spread)


def _add_both_peaks(spread: list[float]) -> list[float]:
    """Put both 1 and -1 in every block, of which a signed code can hold only one exactly."""
    peaks = {0: 1.0, 1: -1.0}
    return [peaks.get(index % 32, value) for index, value in enumerate(spread)]


def _get_row_length(type: str) -> int:
    if type in BLOCK_TYPES:
        return min(3 * BLOCK_TYPES[type].block_size, 256)
    return _ROW_LENGTHS[QUANTIZED_TYPES[type].feature]


def _draw_weight(type: str, dtype: str, rows: Sequence[_Row], outer_shape: Shape = ()) -> Quantized:
    """Draw a weight with a row of each of these kinds, in steps that every float dtype holds."""
    length = _get_row_length(type)
    drawn = []
    for number, make_row in enumerate(rows):
        steps = draw_integers(f"{type} {dtype} {number}", length, -128, 128)
        drawn.append(make_row([step / 128 for step in steps]))
    # HQQ's groups run across the rows. Interleaved, each group again holds a single kind of row.
    runs = zip(*drawn, strict=True) if type.startswith("hqq") else drawn
    values = [value for run in runs for value in run]
    return Quantized(pack_entry(dtype, (*(outer_shape or [len(rows)]), length), values), type)


def _draw_rounding_weight(type: str) -> Quantized:
    """Draw evenly spread values, under a bound that cutting codes off in place of rounding misses.

    Rounding to b bits leaves a relative error of 1 / (2^b - 1), and cutting off twice that.
    """
    feature, max_error = QUANTIZED_TYPES[type]
    if type == "fp8":
        max_error = 0.04
    elif feature in ("ggml", "hqq", "afq") and type not in ("hqq8", "afq8"):
        level_count = 2 / max_error
        max_error = min(max_error, round(1.6 / (level_count - 1), 4))
    shape = (2, _get_row_length(type))
    return Quantized(draw_entry("F32", shape, seed=type), type, max_error)


def _draw_samples(type: str) -> list[_Sample]:
    real_sizes = [_scale_by(1 / 32), _scale_by(1 / 128), _scale_by(1 / 64)]
    # A type with F16 scales gets tiny weights, and any other gets weights past FP8's 448.
    far_size = _SUBNORMAL_SCALE_SIZES.get(type, 64 if type == "f8q8" else 1024)
    vanishing = [_scale_by(0), _scale_by(2.0**-40), _make_positive, _add_both_peaks]
    one_sided = [_make_constant, _make_negative, _vary_blocks]
    block = "model.layers.0"
    samples = [
        _Sample(
            f"{block}.self_attn.q_proj",
            "blk.0.attn_q",
            _draw_weight(type, "BF16", real_sizes),
            bias=draw_entry("F32", (3,), seed=type),
        ),
        _Sample(f"{block}.self_attn.k_proj", "blk.0.attn_k", _draw_weight(type, "BF16", vanishing)),
        _Sample(f"{block}.self_attn.v_proj", "blk.0.attn_v", _draw_weight(type, "F16", one_sided)),
        _Sample(
            f"{block}.self_attn.indexer.weights_proj",  # a real key that has ".weight" in it
            "blk.0.indexer.proj",
            _draw_weight(type, "BF16", [_scale_by(far_size)]),
        ),
        _Sample("lm_head", "output", _draw_rounding_weight(type)),
    ]
    if type in BLOCK_TYPES and BLOCK_TYPES[type].block_size == 256 and type != "q8k":
        weight = _draw_weight(type, "BF16", [_halve_all_but_first_group])
        samples.append(_Sample(f"{block}.self_attn.o_proj", "blk.0.attn_output", weight))
    if _get_row_length(type) < 256:  # a size that no byte holds
        weight = Quantized(draw_entry("BF16", (1, 256), seed=type), type)
        samples.append(_Sample(f"{block}.mlp.down_proj", "blk.0.ffn_down", weight))
    if QUANTIZED_TYPES[type].feature in _STACKED_KINDS:
        stack = _draw_weight(type, "BF16", real_sizes * 2, outer_shape=(3, 2))
        bias = draw_entry("F32", (3, 2), seed=type)
        samples.append(_Sample(f"{block}.mlp.experts.up_proj", "blk.0.ffn_up_exps", stack, bias))
    return samples


def _name_tensors(keys: Sequence[str], samples: Sequence[_Sample]) -> dict[str, Entry | Quantized]:
    tensors: dict[str, Entry | Quantized] = {}
    for key, sample in zip(keys, samples, strict=True):
        tensors[f"{key}.weight"] = sample.weight
        if sample.bias is not None:
            tensors[f"{key}.bias"] = sample.bias
    return tensors


def _generate_type_cases() -> Iterator[Case]:
    for type in QUANTIZED_TYPES:
        samples = _draw_samples(type)
        description = f"Layers of {type}, with biases, odd shapes and awkward blocks."
        tensors = _name_tensors([str(number) for number in range(len(samples))], samples)
        yield Request(tensors, NEWEST_0X).expect_written(f"{type}-in-0.x", description)
        tensors = _name_tensors([sample.key for sample in samples], samples)
        yield Request(tensors, NEWEST_1X).expect_written(f"{type}-in-1.x", description)
        if type in (*PORTABLE_BLOCK_TYPES, "mxfp4"):
            tensors = _name_tensors([sample.gguf_key for sample in samples], samples)
            request = Request(tensors, gguf_keys=GGUF_KEYS)
            yield request.expect_written(f"{type}-in-gguf", description)


def _generate_mixed_cases() -> Iterator[Case]:
    """Yield requests for all the types of one kind of layer in a single file."""
    for feature in ("ggml", "hqq", "afq"):
        types = [type for type, row in QUANTIZED_TYPES.items() if row.feature == feature]
        tensors = {
            f"{number}.weight": Quantized(draw_entry("BF16", (2, 256), seed=type), type)
            for number, type in enumerate(types)
        }
        description = f"Quantizing to {', '.join(types)}."
        for version in (NEWEST_0X, NEWEST_1X):
            name = f"{feature}-in-{version[0]}.x"
            yield Request(tensors, version).expect_written(name, description)


def _generate_exact_cases() -> Iterator[Case]:
    """Yield requests for values that their type can hold as they are."""
    numbers = [MINIFLOATS["F4"].decode(code) for code in range(16)] * 2
    weight = Quantized(pack_entry("F32", (1, 32), numbers), "mxfp4", max_error=1 / 16)
    request = Request({"lm_head.weight": weight}, NEWEST_1X)
    yield request.expect_written("mxfp4-every-code", "Each of the sixteen numbers, twice.")

    weight = Quantized(pack_entry("F32", (1, 32), range(-128, 128, 8)), "q8_0")
    request = Request({"lm_head.weight": weight}, NEWEST_1X)
    yield request.expect_written("q8_0-whole-numbers", "Values that need a scale of 1.")


def _request_row(type: str, first: float, length: int = 32) -> Request:
    """Request a matrix of one row, whose first value is chosen."""
    row = pack_entry("F32", (1, length), [first, *range(length - 1)])
    return Request({"0.weight": Quantized(row, type)}, NEWEST_1X)


def _generate_value_faults() -> Iterator[Case]:
    """Yield requests for values that the type cannot hold."""
    refuse = _request_row("q8_0", math.nan).expect_refusal
    yield refuse("invalid", "values-finite", "nan", "q8_0 has no NaN.")
    refuse = _request_row("q8_0", math.inf).expect_refusal
    yield refuse("invalid", "values-finite", "infinity", "q8_0 has no infinity.")
    refuse = _request_row("q8_0", 1e10).expect_refusal
    yield refuse("invalid", "scale-in-range", "scale-overflows", "The scale exceeds f16.")

    for type in ("q4k", "hqq4", "afq4", "fp8", "f8q8", "mxfp4"):
        refuse = _request_row(type, math.nan, 256 if type == "q4k" else 128).expect_refusal
        yield refuse("invalid", "values-finite", f"nan-in-{type}", "No NaN is quantized.")


def _generate_container_faults() -> Iterator[Case]:
    """Yield faults for each container, in the two types that a small writer most likely has."""
    for type in ("q4_0", "q8_0"):
        ragged = {"0.weight": Quantized(draw_entry("F32", (2, 48)), type)}
        requests = {
            "0.x": Request(ragged, NEWEST_0X),
            "1.x": Request(ragged, NEWEST_1X),
            "gguf": Request(ragged, gguf_keys=GGUF_KEYS),
        }
        for container, request in requests.items():
            name, description = f"{type}-in-{container}", "Three blocks in all, in rows of 48."
            yield request.expect_refusal("invalid", "layer-shape", f"ragged-{name}", description)
            refuse = replace(request, tensors=_request_row(type, math.nan).tensors).expect_refusal
            if (type, container) != ("q8_0", "1.x"):  # which is the case "nan"
                yield refuse("invalid", "values-finite", f"nan-{name}", "No NaN is quantized.")


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `encode` in which a writer quantizes."""
    yield from _generate_type_cases()
    yield from _generate_mixed_cases()
    yield from _generate_exact_cases()
    yield from _generate_value_faults()
    yield from _generate_container_faults()

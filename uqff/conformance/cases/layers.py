"""UQFF layers of every kind, made from chosen codes and scales.

A `Layer` can be packed both as a record of UQFF 0.x and as the entries of UQFF 1.x.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uqff.conformance.cases.blocks import GGML_CODES, draw_ggml_payload
from uqff.conformance.cases.case import ExpectedTensor, Version
from uqff.conformance.cases.packing import (
    MINIFLOATS,
    Decoded,
    Entry,
    Shape,
    divide_up,
    draw_entry,
    draw_integers,
    pack_bits,
    pack_entry,
    pack_safetensors,
    pack_scalar,
)

KINDS = ("ggml", "unquant", "hqq", "fp8", "afq", "f8q8", "mxfp4")
"""The kinds of layer, in the order of their codes. Each name is a feature too."""
GGML, UNQUANT, HQQ, FP8, AFQ, F8Q8, MXFP4 = range(len(KINDS))

RECORD_DTYPES = ("U8", "U32", "I32", "I64", "F16", "BF16", "F32", "F64", "I16", "F8_E4M3")
"""The dtypes of a tensor record, in the order of their codes."""

# The fields that follow the kind in a record. `data` is the bytes of the weight alone.
_RECORD_FIELDS = {
    GGML: "data_length has_bias dtype shape data",
    UNQUANT: "has_bias weight",
    HQQ: "has_bias weight scales zeros shape bits group_size axis optimization_steps round_zeros "
    "channel_wise",
    FP8: "has_bias weight dequant_w_scale dequant_x_scale quant_scale dtype",
    AFQ: "has_bias weight scales biases bits group_size",
    F8Q8: "has_bias num_blocks shape data",
    MXFP4: "has_bias weight scales",
}
_TENSOR_RECORDS = ("weight", "scales", "zeros", "biases")
_E4M3 = MINIFLOATS["F8_E4M3"]


def _pack_u32(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)


def _pack_tensor_record(name: str, tensor: Entry) -> dict[str, bytes]:
    """Return the bytes of each field of a tensor record."""
    return {
        f"{name}.byte_length": _pack_u32(len(tensor.data)),
        f"{name}.dtype": _pack_u32(RECORD_DTYPES.index(tensor.dtype)),
        f"{name}.shape": _pack_u32(len(tensor.shape), *tensor.shape),
        f"{name}.data": tensor.data,
    }


@dataclass(frozen=True, slots=True)
class Layer:
    """One weight with its optional bias."""

    kind: int
    parts: Mapping[str, Entry]  # the fields and arrays, as 1.x stores them
    weight: Decoded | Entry  # what a reader must make of the parts
    bias: Entry | None = None

    @property
    def feature(self) -> str:
        """The feature that covers this kind of layer."""
        return KINDS[self.kind]

    @property
    def detail(self) -> str:
        """The detail that covers this layer's type."""
        if isinstance(self.weight, Decoded):
            return self.weight.type
        return "ggml-dense" if self.kind == GGML else self.weight.dtype.lower()

    def change(self, **parts: Entry | None) -> Self:
        """Return the layer with these parts replaced. A part that is None is left out."""
        merged = {**self.parts, **parts}
        kept = {name: part for name, part in merged.items() if part is not None}
        return replace(self, parts=kept)

    def add_bias(self, dtype: str = "F32") -> Self:
        """Return the layer with a bias for each of its rows."""
        return replace(self, bias=draw_entry(dtype, self.weight.shape[:-1], "bias"))

    def list_tensors(self, key: str) -> dict[str, ExpectedTensor]:
        """Return the tensors that a reader must find in this layer."""
        tensors: dict[str, ExpectedTensor] = {f"{key}.weight": self.weight}
        if self.bias is not None:
            tensors[f"{key}.bias"] = self.bias
        return tensors

    def make_entries(self, key: str) -> dict[str, Entry]:
        """Return the entries that store this layer in 1.x."""
        entries = {f"{key}.weight.format": pack_scalar("U8", self.kind)}
        for name, part in self.parts.items():
            entries[f"{key}.weight" if name == "weight" else f"{key}.weight.{name}"] = part
        if self.bias is not None:
            entries[f"{key}.bias"] = self.bias
        return entries

    def pack_fields(self, version: Version) -> dict[str, bytes]:
        """Return the bytes of each field of the record that stores this layer in 0.x."""
        major, minor, patch = version
        fields = {"version": struct.pack("<BBH", patch, minor, major), "kind": bytes([self.kind])}
        for name in _RECORD_FIELDS[self.kind].split():
            if name in _TENSOR_RECORDS:
                fields |= _pack_tensor_record(name, self.parts[name])
            else:
                fields[name] = self._pack_field(name)
        if self.bias is not None:
            fields |= _pack_tensor_record("bias", self.bias)
        return fields

    def _pack_field(self, name: str) -> bytes:
        match name:
            case "data":
                return self.parts["weight"].data
            case "data_length":
                return _pack_u32(len(self.parts["weight"].data))
            case "has_bias":
                return bytes([self.bias is not None])
            case "shape":
                (rank,) = self.parts["shape"].shape
                return _pack_u32(rank) + self.parts["shape"].data
            case _:
                return self.parts[name].data

    def pack_record(self, version: Version, changed: Mapping[str, bytes] | None = None) -> bytes:
        """Return the 0.x record. `changed` gives other bytes for some of its fields."""
        fields = {**self.pack_fields(version), **(changed or {})}
        return b"".join(fields.values())


def make_entries(layers: Mapping[str, Layer]) -> dict[str, Entry]:
    """Return the 1.x entries of layers that are given by their keys."""
    entries: dict[str, Entry] = {}
    for key, layer in layers.items():
        entries |= layer.make_entries(key)
    return entries


def list_tensors(layers: Mapping[str, Layer]) -> dict[str, ExpectedTensor]:
    """Return the tensors that a reader must find in layers that are given by their keys."""
    tensors: dict[str, ExpectedTensor] = {}
    for key, layer in layers.items():
        tensors |= layer.list_tensors(key)
    return tensors


def wrap_bytes(data: bytes) -> Entry:
    """Return a U8 vector of these bytes."""
    return Entry("U8", (len(data),), data)


def pack_shape(*shape: int) -> Entry:
    """Return the field `shape` of a layer."""
    return pack_entry("U32", (len(shape),), shape)


def _draw_group_scales(dtype: str, count: int, seed: str) -> tuple[list[float], Sequence[float]]:
    """Draw the scales and zero points of AFQ or HQQ groups.

    Those of a 16-bit dtype give the same values whether a reader works in it or in float32.
    """
    if dtype == "F32":
        scales = [code * 2**-18 for code in draw_integers(f"{seed} scales", count, -2047, 2047)]
        return scales, [code / 64 for code in draw_integers(f"{seed} zeros", count, 0, 1023)]
    scales = [2.0**power for power in draw_integers(f"{seed} scales", count, -9, -3)]
    return scales, draw_integers(f"{seed} zeros", count, 0, 15)


def make_unquant(weight: Entry) -> Layer:
    """Make an Unquant layer, which stores its weight as it is."""
    return Layer(UNQUANT, {"weight": weight}, weight)


def draw_ggml(
    type: str, shape: Shape, seed: str = "", scales: Sequence[tuple[float, float]] = ()
) -> Layer:
    """Draw a GGML layer. `scales` may give the two scales of each block."""
    data, weight = draw_ggml_payload(type, shape, seed, scales)
    parts = {
        "weight": wrap_bytes(data),
        "dtype": pack_scalar("U32", GGML_CODES[type]),
        "shape": pack_shape(*shape),
    }
    return Layer(GGML, parts, weight)


def draw_hqq(
    bits: int,
    shape: Shape,
    group_size: int = 64,
    dtype: str = "F32",
    scales: Sequence[float] = (),
    zeros: Sequence[float] = (),
) -> Layer:
    """Draw an HQQ layer with scales and zeros in `dtype`. Those that are not given are drawn."""
    seed = f"hqq {bits} "
    group_count = math.prod(shape) // group_size
    codes = draw_integers(seed, math.prod(shape), 0, (1 << bits) - 1)
    drawn_scales, drawn_zeros = _draw_group_scales(dtype, group_count, seed)
    scales, zeros = scales or drawn_scales, zeros or drawn_zeros

    # The first codes fill the highest bits of all the words, the next ones the bits below.
    codes_per_word = 10 if bits == 3 else 8 // bits
    word_rows = divide_up(group_size, codes_per_word)
    words = [0] * (word_rows * group_count)
    for index, code in enumerate(codes):
        level, word = divmod(index, len(words))
        words[word] |= code << (bits * (codes_per_word - 1 - level))

    parts = {
        "weight": pack_entry("I32" if bits == 3 else "U8", (word_rows, group_count), words),
        "scales": pack_entry(dtype, (1, group_count), scales),
        "zeros": pack_entry(dtype, (1, group_count), zeros),
        "shape": pack_shape(*shape),
        "bits": pack_scalar("U8", bits),
        "group_size": pack_scalar("U32", group_size),
        "axis": pack_scalar("U8", 0),
        "optimization_steps": pack_scalar("U32", 10),
        "round_zeros": pack_scalar("U8", 0),
        "channel_wise": pack_scalar("U8", 1),
    }
    values = [
        (code - zeros[index % group_count]) * scales[index % group_count]
        for index, code in enumerate(codes)
    ]
    return Layer(HQQ, parts, Decoded(f"hqq{bits}", shape, values))


def make_fp8(shape: Shape, codes: Sequence[int], scale: float) -> Layer:
    """Make an FP8 layer from E4M3 codes and the scale that they are multiplied by."""
    stored_scale = pack_scalar("F32", scale)
    parts = {
        "weight": Entry("F8_E4M3", shape, bytes(codes)),
        "dequant_w_scale": stored_scale,
        "dequant_x_scale": stored_scale,
        "quant_scale": pack_scalar("F32", 416),
        "dtype": pack_scalar("U32", RECORD_DTYPES.index("F8_E4M3")),
    }
    (rounded_scale,) = stored_scale.read_numbers(1)
    values = [_E4M3.decode(code) * rounded_scale for code in codes]
    return Layer(FP8, parts, Decoded("fp8", shape, values))


FINITE_E4M3_CODES = [code for code in range(256) if code not in _E4M3.nans]


def draw_fp8(shape: Shape) -> Layer:
    """Draw an FP8 layer."""
    choices = draw_integers("fp8 ", math.prod(shape), 0, len(FINITE_E4M3_CODES) - 1)
    return make_fp8(shape, [FINITE_E4M3_CODES[choice] for choice in choices], 1 / 416)


def draw_afq(
    bits: int, shape: Shape, group_size: int = 64, dtype: str = "F32", scales: Sequence[float] = ()
) -> Layer:
    """Draw an AFQ layer with scales and biases in `dtype`. `scales` may give each group's scale."""
    seed = f"afq {bits} "
    *outer_shape, row_length = shape
    codes = draw_integers(seed, math.prod(shape), 0, (1 << bits) - 1)
    drawn_scales, zeros = _draw_group_scales(dtype, len(codes) // group_size, seed)
    scales = scales or drawn_scales
    biases = [-zero * scale for zero, scale in zip(zeros, scales, strict=True)]
    groups_shape = (*outer_shape, row_length // group_size)
    parts = {
        "weight": Entry("U32", (*outer_shape, row_length * bits // 32), pack_bits(codes, bits)),
        "scales": pack_entry(dtype, groups_shape, scales),
        "biases": pack_entry(dtype, groups_shape, biases),
        "bits": pack_scalar("U8", bits),
        "group_size": pack_scalar("U8", group_size),
    }
    values = [
        code * scales[index // group_size] + biases[index // group_size]
        for index, code in enumerate(codes)
    ]
    return Layer(AFQ, parts, Decoded(f"afq{bits}", shape, values))


def make_f8q8(shape: Shape, codes: Sequence[int], scale_codes: Sequence[int]) -> Layer:
    """Make an F8Q8 layer from its signed codes and the E4M3 code of each block's scale."""
    padded = [*codes, *[0] * (-len(codes) % 32)]
    blocks = [
        struct.pack("B32b", scale_code, *padded[32 * number : 32 * (number + 1)])
        for number, scale_code in enumerate(scale_codes)
    ]
    parts = {
        "weight": wrap_bytes(b"".join(blocks)),
        "num_blocks": pack_scalar("U32", len(blocks)),
        "shape": pack_shape(*shape),
    }
    # A reader rounds the quotient to float32 before it multiplies.
    scales = [float(np.float32(_E4M3.decode(code)) / np.float32(416)) for code in scale_codes]
    values = [code * scales[index // 32] for index, code in enumerate(codes)]
    return Layer(F8Q8, parts, Decoded("f8q8", shape, values))


def draw_f8q8(shape: Shape) -> Layer:
    """Draw an F8Q8 layer."""
    codes = draw_integers("f8q8 ", math.prod(shape), -127, 127)
    scale_codes = draw_integers("f8q8  scales", divide_up(len(codes), 32), 0x10, 0x50)
    return make_f8q8(shape, codes, scale_codes)


def decode_mxfp4(shape: Shape, codes: Sequence[int], exponents: Sequence[int]) -> Decoded:
    """Return the values of MXFP4 codes, given the byte that scales each 32 of them."""
    scales = [struct.unpack("<f", _pack_u32(exponent << 23))[0] for exponent in exponents]
    values = [MINIFLOATS["F4"].decode(code) * scales[i // 32] for i, code in enumerate(codes)]
    return Decoded("mxfp4", shape, values)


def make_mxfp4(shape: Shape, codes: Sequence[int], exponents: Sequence[int]) -> Layer:
    """Make an MXFP4 layer from its 4-bit codes and the byte that scales each 32 of them."""
    *outer_shape, row_length = shape
    parts = {
        "weight": Entry("U8", (*outer_shape, row_length // 2), pack_bits(codes, 4)),
        "scales": pack_entry("U8", (*outer_shape, row_length // 32), exponents),
    }
    return Layer(MXFP4, parts, decode_mxfp4(shape, codes, exponents))


def draw_mxfp4(shape: Shape) -> Layer:
    """Draw an MXFP4 layer."""
    codes = draw_integers("mxfp4 ", math.prod(shape), 0, 15)
    exponents = draw_integers("mxfp4  scales", len(codes) // 32, 118, 128)
    return make_mxfp4(shape, codes, exponents)


def make_version_entries(version: Version = (1, 2, 0)) -> dict[str, Entry]:
    """Return the three entries that hold the version of a 1.x shard."""
    return {
        f"uqff.version.{name}": pack_scalar("U32", number)
        for name, number in zip(("major", "minor", "patch"), version, strict=True)
    }


def pack_records(*records: bytes, first: int = 0) -> bytes:
    """Make a 0.x shard. As in the files of mistral.rs, the entries are sorted as text."""
    entries = {str(number): wrap_bytes(record) for number, record in enumerate(records, first)}
    return pack_safetensors(dict(sorted(entries.items())))

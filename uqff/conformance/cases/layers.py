"""Layers of every kind from chosen codes and scales, as 0.x records and as 1.x entries."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from uqff.conformance.cases.blocks import GGML_CODES, ggml_blocks
from uqff.conformance.cases.case import Listable, Version
from uqff.conformance.cases.packing import (
    MINIFLOATS,
    Decoded,
    Entry,
    Shape,
    container,
    dense,
    draw,
    entry,
    scalar,
    stream,
)

KINDS = ("ggml", "unquant", "hqq", "fp8", "afq", "f8q8", "mxfp4")
DTYPE_CODES = ("U8", "U32", "I32", "I64", "F16", "BF16", "F32", "F64", "I16", "F8_E4M3")

# The fields of a record after its kind, by kind. `data` is the weight's bytes alone.
_ORDERS = (
    "data_length has_bias dtype shape data",
    "has_bias weight",
    "has_bias weight scales zeros shape bits group_size axis optimization_steps round_zeros channel_wise",
    "has_bias weight dequant_w_scale dequant_x_scale quant_scale dtype",
    "has_bias weight scales biases bits group_size",
    "has_bias num_blocks shape data",
    "has_bias weight scales",
)
_TENSOR_RECORDS = ("weight", "scales", "zeros", "biases", "bias")


def _u32(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)


def _tensor_record(name: str, tensor: Entry) -> Iterator[tuple[str, bytes]]:
    yield f"{name}.byte_length", _u32(len(tensor.data))
    yield f"{name}.dtype", _u32(DTYPE_CODES.index(tensor.dtype))
    yield f"{name}.shape", _u32(len(tensor.shape), *tensor.shape)
    yield f"{name}.data", tensor.data


@dataclass(frozen=True, slots=True)
class Layer:
    kind: int
    parts: Mapping[str, Entry]  # the fields and arrays, as 1.x stores them
    weight: Decoded | Entry  # what a reader must make of them
    bias: Entry | None = None

    @property
    def feature(self) -> str:
        return KINDS[self.kind]

    def but(self, **parts: Entry | None) -> Self:
        """The layer with these parts changed, or left out for None."""
        return replace(
            self, parts={k: part for k, part in {**self.parts, **parts}.items() if part is not None}
        )

    def biased(self, dtype: str = "F32") -> Self:
        return replace(self, bias=dense(dtype, self.weight.shape[:-1], "bias"))

    def tensors(self, key: str) -> dict[str, Listable]:
        return {f"{key}.weight": self.weight} | (
            {} if self.bias is None else {f"{key}.bias": self.bias}
        )

    def entries(self, key: str) -> dict[str, Entry]:
        """The layer in 1.x."""
        parts = {"format": scalar("U8", self.kind), **self.parts}
        named = {
            f"{key}.weight" if name == "weight" else f"{key}.weight.{name}": part
            for name, part in parts.items()
        }
        return named | ({} if self.bias is None else {f"{key}.bias": self.bias})

    def fields(self, version: Version) -> dict[str, bytes]:
        """The layer in 0.x, field by field."""
        major, minor, patch = version
        data, shape = self.parts["weight"].data, self.parts.get("shape", entry("U32", (0,), []))
        derived = {
            "data": data,
            "data_length": _u32(len(data)),
            "has_bias": bytes([self.bias is not None]),
            "shape": _u32(*shape.shape) + shape.data,
        }
        fields = {"version": _u32(major << 16 | minor << 8 | patch), "kind": bytes([self.kind])}
        for name in _ORDERS[self.kind].split():
            if name in _TENSOR_RECORDS:
                fields.update(_tensor_record(name, self.parts[name]))
            else:
                fields[name] = derived[name] if name in derived else self.parts[name].data
        return fields | dict(() if self.bias is None else _tensor_record("bias", self.bias))

    def record(self, version: Version, /, **changed: bytes) -> bytes:
        return b"".join((self.fields(version) | changed).values())


def _flat(data: bytes) -> Entry:
    return Entry("U8", (len(data),), data)


def shape_entry(*shape: int) -> Entry:
    return entry("U32", (len(shape),), shape)


def _rounded(type: str, shape: Shape, values: Any) -> Decoded:
    return Decoded(type, shape, np.array(values, np.float64).astype(np.float32))


def _scales(dtype: str, count: int, seed: str) -> tuple[list[float], list[float]]:
    """Scales and zero points. Narrow ones are so chosen that it does not matter in which float type a reader works."""
    if dtype == "F32":
        scales = [code * 2**-18 for code in draw(f"{seed} scales", count, -2047, 2047)]
        return scales, [code / 64 for code in draw(f"{seed} zeros", count, 0, 1023)]
    return [2.0**power for power in draw(f"{seed} scales", count, -9, -3)], [
        *draw(f"{seed} zeros", count, 0, 15)
    ]


def ggml(type: str, shape: Shape, seed: str = "") -> Layer:
    data, weight = ggml_blocks(type, shape, seed)
    parts = {
        "weight": _flat(data),
        "dtype": scalar("U32", GGML_CODES[type]),
        "shape": shape_entry(*shape),
    }
    return Layer(0, parts, weight)


def unquant(weight: Entry) -> Layer:
    return Layer(1, {"weight": weight}, weight)


def hqq(bits: int, shape: Shape, group: int = 64, dtype: str = "F32", seed: str = "") -> Layer:
    count, seed = math.prod(shape), f"hqq {bits} {seed}"
    columns, q = count // group, draw(seed, count, 0, (1 << bits) - 1)
    scales, zeros = _scales(dtype, columns, seed)
    slabs = 10 if bits == 3 else 8 // bits
    lanes = -(-group // slabs)
    words = [0] * (lanes * columns)
    for at, code in enumerate(q):
        words[at % len(words)] |= code << bits * (slabs - 1 - at // len(words))
    parts = {
        "weight": entry("I32" if bits == 3 else "U8", (lanes, columns), words),
        "scales": entry(dtype, (1, columns), scales),
        "zeros": entry(dtype, (1, columns), zeros),
        "shape": shape_entry(*shape),
        "bits": scalar("U8", bits),
        "group_size": scalar("U32", group),
        "axis": scalar("U8", 0),
        "optimization_steps": scalar("U32", 10),
        "round_zeros": scalar("U8", 0),
        "channel_wise": scalar("U8", 1),
    }
    values = [(code - zeros[at % columns]) * scales[at % columns] for at, code in enumerate(q)]
    return Layer(2, parts, _rounded(f"hqq{bits}", shape, values))


def fp8(shape: Shape, seed: str = "") -> Layer:
    codes = [
        code + (code >= 0x7F) for code in draw(f"fp8 {seed}", math.prod(shape), 0, 253)
    ]  # all but the NaNs
    scale = scalar("F32", 1 / 416)
    parts = {
        "weight": Entry("F8_E4M3", shape, bytes(codes)),
        "dequant_w_scale": scale,
        "dequant_x_scale": scale,
        "quant_scale": scalar("F32", 416),
        "dtype": scalar("U32", 9),
    }
    values = [MINIFLOATS["F8_E4M3"].value(code) * scale.numbers(1)[0] for code in codes]
    return Layer(3, parts, _rounded("fp8", shape, values))


def afq(bits: int, shape: Shape, group: int = 64, dtype: str = "F32", seed: str = "") -> Layer:
    (*rows, length), count, seed = shape, math.prod(shape), f"afq {bits} {seed}"
    q, (scales, zeros) = draw(seed, count, 0, (1 << bits) - 1), _scales(dtype, count // group, seed)
    biases = [-zero * scale for zero, scale in zip(zeros, scales, strict=True)]
    parts = {
        "weight": Entry("U32", (*rows, length * bits // 32), stream(q, bits)),
        "scales": entry(dtype, (*rows, length // group), scales),
        "biases": entry(dtype, (*rows, length // group), biases),
        "bits": scalar("U8", bits),
        "group_size": scalar("U8", group),
    }
    values = [code * scales[at // group] + biases[at // group] for at, code in enumerate(q)]
    return Layer(4, parts, _rounded(f"afq{bits}", shape, values))


def f8q8(shape: Shape, seed: str = "") -> Layer:
    count, blocks = math.prod(shape), -(-math.prod(shape) // 32)
    q = draw(f"f8q8 {seed}", count, -127, 127) + [0] * (-count % 32)
    codes = draw(f"f8q8 {seed} scales", blocks, 0x10, 0x50)
    data = b"".join(
        struct.pack("B32b", code, *q[32 * at : 32 * at + 32]) for at, code in enumerate(codes)
    )
    scales = [
        float(np.float32(MINIFLOATS["F8_E4M3"].value(code)) / np.float32(416)) for code in codes
    ]
    parts = {
        "weight": _flat(data),
        "num_blocks": scalar("U32", blocks),
        "shape": shape_entry(*shape),
    }
    return Layer(
        5, parts, _rounded("f8q8", shape, [q[at] * scales[at // 32] for at in range(count)])
    )


def mxfp4(shape: Shape, seed: str = "") -> Layer:
    (*rows, length), count = shape, math.prod(shape)
    q, powers = (
        draw(f"mxfp4 {seed}", count, 0, 15),
        draw(f"mxfp4 {seed} scales", count // 32, 118, 128),
    )
    parts = {
        "weight": Entry("U8", (*rows, length // 2), stream(q, 4)),
        "scales": entry("U8", (*rows, length // 32), powers),
    }
    values = [
        math.ldexp(MINIFLOATS["F4"].value(code), powers[at // 32] - 127)
        for at, code in enumerate(q)
    ]
    return Layer(6, parts, _rounded("mxfp4", shape, values))


def version_entries(version: Version = (1, 2, 0)) -> dict[str, Entry]:
    names = ("major", "minor", "patch")
    return {
        f"uqff.version.{name}": scalar("U32", number)
        for name, number in zip(names, version, strict=True)
    }


def records_file(*records: bytes, first: int = 0) -> bytes:
    """A 0.x shard, with its entries in the order of their names as text, as the engine has them."""
    return container(
        dict(sorted((str(number), _flat(record)) for number, record in enumerate(records, first)))
    )

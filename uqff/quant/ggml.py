"""The block types that UQFF shares with GGUF."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from uqff.quant import fit
from uqff.quant.bits import pack_planes, unpack_planes
from uqff.quant.blockwise import Blockwise, storable
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import F16, U8
from uqff.storage.buffers import Array


@dataclass(frozen=True, slots=True)
class Plane:
    """A field that holds `bits` bits of each code, in runs of `width` bytes."""

    name: str
    bits: int
    width: int


@dataclass(frozen=True)
class Ggml(Blockwise):
    """A row of the table below. Fields of a block carry ggml's names."""

    code: int
    label: str
    length: int = field(repr=False)
    group: int = field(repr=False)  # values that share a scale
    zero: int = field(repr=False)  # the code of 0; none in a type with offsets
    fields: str = field(repr=False)
    planes: tuple[Plane, ...] = field(repr=False)  # lowest bits first; none where the codes are signed bytes

    @property
    def name(self) -> str:
        return self.label

    @property
    def family(self) -> Family:
        return Family.GGML

    @property
    def block_size(self) -> int:
        return self.length

    @cached_property
    def block_dtype(self) -> np.dtype[Any]:
        return np.dtype([tuple(entry.split(":")) for entry in self.fields.split()])

    @property
    def block_nbytes(self) -> int:
        return self.block_dtype.itemsize

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes) or 8

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(U8, (math.prod(shape) // self.length * self.block_nbytes,), self.block_nbytes)}

    def _codes(self, blocks: Array) -> Array:
        if not self.planes:
            return blocks["qs"].astype(np.float32)
        low, *high = (unpack_planes(blocks[plane.name], plane.bits, plane.width) for plane in self.planes)
        codes = low | high[0] << self.planes[0].bits if high else low
        return (codes.view(np.int8) - self.zero).astype(np.float32)

    def _decode(self, *parts: Array) -> Array:
        blocks = parts[0].view(self.block_dtype)[:, 0]
        q, d = self._codes(blocks), blocks["d"].astype(np.float32)[:, None]
        if self.group == self.length:
            values: Array = d * q + blocks["m"].astype(np.float32)[:, None] if "m:" in self.fields else d * q
            return values
        scales, mins = _unpack_scales(self.label, blocks["scales"])
        values = (d * scales)[:, :, None] * q.reshape(len(q), -1, self.group)
        if mins is not None:
            values -= (blocks["dmin"].astype(np.float32)[:, None] * mins)[:, :, None]
        return values

    def _encode(self, x: Array, importance: Array | None) -> tuple[Array, ...]:
        blocks = np.zeros(len(x), self.block_dtype)
        top = (1 << self.bits) - 1
        if self.group != self.length:
            g = x.reshape(len(x), -1, self.group)
            if self.zero:
                s, most = fit.signed_peak(g)[..., 0] / -self.zero, 32 if self.bits == 3 else 128
                d = storable(fit.signed_peak(s) / -most, F16)
                sc, offset = np.clip(np.rint(s * fit.inverse(d)), -most, most - 1), np.zeros_like(s)
                blocks["scales"] = _pack_scales(self.label, sc.astype(np.int8), sc)
            else:
                m, most = -np.minimum(g.min(-1), 0), 15 if self.bits == 2 else 63
                s = (g.max(-1) + m) / top
                d, dmin = (storable(v.max(-1, keepdims=True) / most, F16) for v in (s, m))
                sc, mn = (np.clip(np.rint(v * fit.inverse(u)), 0, most) for v, u in ((s, d), (m, dmin)))
                offset, blocks["dmin"] = dmin * mn, dmin[:, 0]
                blocks["scales"] = _pack_scales(self.label, sc.astype(np.uint8), mn.astype(np.uint8))
            q = np.clip(np.rint((g + offset[..., None]) * fit.inverse(d * sc)[..., None]) + self.zero, 0, top)
        elif self.label == "q8k":
            gain = -127 * fit.inverse(fit.signed_peak(x))
            q, d = fit.round_away(gain * x), fit.inverse(gain)
            blocks["bsums"] = q.reshape(-1, 16, 16).sum(-1)
        elif not self.planes:
            d = np.abs(x).max(1, keepdims=True) / 127
            q, d = fit.round_away(x * fit.inverse(d)), storable(d, F16)
            if self.label == "q8_1":
                blocks["s"] = q.sum(1).astype(np.float16) * d[:, 0]
        elif self.zero:
            d = fit.signed_peak(x) / -self.zero
            q, d = np.minimum(x * fit.inverse(d) + (self.zero + 0.5), top), storable(d, F16)
        else:
            m = x.min(1, keepdims=True)
            d = (x.max(1, keepdims=True) - m) / top
            q, d = np.minimum((x - m) * fit.inverse(d) + 0.5, top), storable(d, F16)
            blocks["m"] = storable(m, F16)[:, 0]
        blocks["d"] = d[:, 0]
        codes = q.astype(np.int8).reshape(len(x), -1)
        if not self.planes:
            blocks["qs"] = codes
        for plane in self.planes:
            blocks[plane.name] = pack_planes(codes.view(np.uint8), plane.bits, plane.width)
            codes = codes >> plane.bits
        return (blocks.view(np.uint8),)


def _unpack_scales(name: str, data: Array) -> tuple[Array, Array | None]:
    if name == "q2k":
        return data & 15, data >> 4
    if name == "q3k":
        return (unpack_planes(data[:, :8], 4, 8) | unpack_planes(data[:, 8:], 2, 4) << 4).view(np.int8) - 32, None
    if name == "q6k":
        return data, None
    scales, mins, rest = data[:, :4], data[:, 4:8], data[:, 8:]
    return np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]), np.hstack([mins & 63, rest >> 4 | mins >> 6 << 4])


def _pack_scales(name: str, scales: Array, mins: Array) -> Array:
    if name == "q2k":
        packed: Array = scales | mins << 4
        return packed
    if name == "q3k":
        codes = (scales + 32).view(np.uint8)
        return np.hstack([pack_planes(codes, 4, 8), pack_planes(codes >> 4, 2, 4)])
    if name == "q6k":
        return scales
    firsts = [v[:, :4] | v[:, 4:] >> 4 << 6 for v in (scales, mins)]
    return np.hstack([*firsts, scales[:, 4:] & 15 | mins[:, 4:] << 4])


_FOUR, _FIVE = (Plane("qs", 4, 16),), (Plane("qs", 4, 16), Plane("qh", 1, 1))
_K2, _K4 = Plane("qs", 2, 32), Plane("qs", 4, 32)

GGML_TYPES: dict[int, Ggml] = {
    codec.code: codec
    for codec in (
        Ggml(2, "q4_0", 32, 32, 8, "d:<f2 qs:16u1", _FOUR),
        Ggml(3, "q4_1", 32, 32, 0, "d:<f2 m:<f2 qs:16u1", _FOUR),
        Ggml(6, "q5_0", 32, 32, 16, "d:<f2 qh:4u1 qs:16u1", _FIVE),
        Ggml(7, "q5_1", 32, 32, 0, "d:<f2 m:<f2 qh:4u1 qs:16u1", _FIVE),
        Ggml(8, "q8_0", 32, 32, 0, "d:<f2 qs:32i1", ()),
        Ggml(9, "q8_1", 32, 32, 0, "d:<f2 s:<f2 qs:32i1", ()),
        Ggml(10, "q2k", 256, 16, 0, "scales:16u1 qs:64u1 d:<f2 dmin:<f2", (_K2,)),
        Ggml(11, "q3k", 256, 16, 4, "hmask:32u1 qs:64u1 scales:12u1 d:<f2", (_K2, Plane("hmask", 1, 32))),
        Ggml(12, "q4k", 256, 32, 0, "d:<f2 dmin:<f2 scales:12u1 qs:128u1", (_K4,)),
        Ggml(13, "q5k", 256, 32, 0, "d:<f2 dmin:<f2 scales:12u1 qh:32u1 qs:128u1", (_K4, Plane("qh", 1, 32))),
        Ggml(14, "q6k", 256, 16, 32, "ql:128u1 qh:64u1 scales:16i1 d:<f2", (Plane("ql", 4, 64), Plane("qh", 2, 32))),
        Ggml(15, "q8k", 256, 256, 0, "d:<f4 qs:256i1 bsums:<16i2", ()),
    )
}

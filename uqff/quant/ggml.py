"""The layouts of the block types that UQFF shares with GGUF."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from uqff.quant import ggml_encoders as encoders
from uqff.quant import searches
from uqff.quant.bits import pack_planes, unpack_planes
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import U8
from uqff.quant.kernels import Format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array


class Plane(NamedTuple):
    """A field that holds `bits` bits of each code, in runs of `width` bytes."""

    name: str
    bits: int
    width: int


class Scheme(NamedTuple):
    """What the types share that differ only in their number of bits."""

    block_size: int
    centred: bool  # whether the middle code stands for zero
    encode: Callable[[Array, Array | None, int, Search], encoders.Encoded]
    search: Callable[[int, bool], Search]


class Scales(NamedTuple):
    """How a K type packs the integer scales of its groups, followed by their offsets if it has any."""

    group: int
    unpack: Callable[[Array], Array]
    pack: Callable[[Array], Array]


@dataclass(frozen=True)
class Ggml(Blockwise):
    """A row of the table below. The fields of a block carry ggml's names."""

    code: int
    label: str
    scheme: Scheme = field(repr=False, compare=False)
    fields: str = field(repr=False, compare=False)
    planes: tuple[Plane, ...] = field(
        default=(), repr=False, compare=False
    )  # lowest bits first; none for signed bytes
    scales: Scales | None = field(default=None, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_code, (self.code,)

    @property
    def name(self) -> str:
        return self.label

    @property
    def family(self) -> Family:
        return Family.GGML

    @property
    def max_relative_error(self) -> float:
        return _MAX_ERRORS[self.name]

    @property
    def block_size(self) -> int:
        return self.scheme.block_size

    @cached_property
    def block_dtype(self) -> np.dtype[Any]:
        return np.dtype([tuple(entry.split(":")) for entry in self.fields.split()])

    @property
    def block_nbytes(self) -> int:
        return self.block_dtype.itemsize

    @cached_property
    def _format(self) -> Format:
        return Format.of(self.name, sum(plane.bits for plane in self.planes) or 8, self.block_size)

    @property
    def _group(self) -> int:
        return self.scales.group if self.scales else self.block_size

    def _search(self, weighted: bool) -> Search:
        return self.scheme.search(self._format.bits, weighted)

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {
            MAIN: Part(
                U8, (math.prod(shape) // self.block_size * self.block_nbytes,), self.block_nbytes
            )
        }

    def _codes(self, blocks: Array) -> Array:
        if not self.planes:
            return blocks["qs"].astype(np.float32)
        low, *high = (
            unpack_planes(blocks[plane.name], plane.bits, plane.width) for plane in self.planes
        )
        codes = (low | high[0] << self.planes[0].bits if high else low).view(np.int8)
        return (codes - (1 << self._format.bits - 1) if self.scheme.centred else codes).astype(
            np.float32
        )

    def _decode(self, *parts: Array) -> Array:
        blocks = parts[0].view(self.block_dtype)[:, 0]
        values = self._codes(blocks).reshape(len(blocks), -1, self._group)
        d, groups = blocks["d"].astype(np.float32)[:, None, None], values.shape[1]
        if not self.scales:
            values *= d
            if self.scheme is _OFFSET:
                values += blocks["m"].astype(np.float32)[:, None, None]
            return values
        scales = self.scales.unpack(blocks["scales"])[:, :, None]
        values *= d * scales[:, :groups]
        if self.scheme is _K_OFFSET:
            values -= blocks["dmin"].astype(np.float32)[:, None, None] * scales[:, groups:]
        return values

    def _encode(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        q, fields = self.scheme.encode(x, w, self._format.bits, search)
        blocks = np.empty(x.shape[1], self.block_dtype)
        if self.scales:
            blocks["scales"] = self.scales.pack(fields.pop("scales").astype(np.int8).T)
        for name, values in fields.items():
            blocks[name] = values.T
        codes = q.astype(np.int8).T.copy()
        if not self.planes:
            blocks["qs"] = codes
        for plane in self.planes:
            blocks[plane.name] = pack_planes(codes.view(np.uint8), plane.bits, plane.width)
            codes = codes >> plane.bits
        return (blocks.view(np.uint8),)


def _unpack_q3k(data: Array) -> Array:
    codes: Array = unpack_planes(data[:, :8], 4, 8) | unpack_planes(data[:, 8:], 2, 4) << 4
    return codes.view(np.int8) - 32


def _pack_q3k(scales: Array) -> Array:
    codes = (scales + 32).view(np.uint8)
    return np.hstack([pack_planes(codes, 4, 8), pack_planes(codes >> 4, 2, 4)])


def _unpack_q4k(data: Array) -> Array:
    scales, mins, rest = np.hsplit(data, 3)
    return np.hstack(
        [scales & 63, rest & 15 | scales >> 6 << 4, mins & 63, rest >> 4 | mins >> 6 << 4]
    )


def _pack_q4k(both: Array) -> Array:
    scales, late_scales, mins, late_mins = np.hsplit(both.view(np.uint8), 4)
    return np.hstack(
        [
            scales | late_scales >> 4 << 6,
            mins | late_mins >> 4 << 6,
            late_scales & 15 | late_mins << 4,
        ]
    )


_Q2K = Scales(
    16,
    lambda data: unpack_planes(data, 4, 16),
    lambda both: pack_planes(both.view(np.uint8), 4, 16),
)
_Q3K = Scales(16, _unpack_q3k, _pack_q3k)
_Q4K = Scales(32, _unpack_q4k, _pack_q4k)
_Q6K = Scales(16, np.asarray, np.asarray)

_CENTRED = Scheme(32, True, encoders.centred, searches.symmetric)
_OFFSET = Scheme(32, False, encoders.offset, searches.affine)
_Q8_0 = Scheme(32, False, encoders.q8_0, searches.symmetric)
_Q8_1 = Scheme(32, False, encoders.q8_1, searches.symmetric)
_K_CENTRED = Scheme(256, True, encoders.k_centred, searches.k_symmetric)
_K_OFFSET = Scheme(256, False, encoders.k_offset, searches.k_affine)
_Q8K = Scheme(256, False, encoders.q8k, searches.q8k)

_FOUR, _FIVE = (Plane("qs", 4, 16),), (Plane("qs", 4, 16), Plane("qh", 1, 1))
_K2, _K3 = (Plane("qs", 2, 32),), (Plane("qs", 2, 32), Plane("hmask", 1, 32))
_K4, _K5 = (Plane("qs", 4, 32),), (Plane("qs", 4, 32), Plane("qh", 1, 32))
_K6 = Plane("ql", 4, 64), Plane("qh", 2, 32)

_MAX_ERRORS = {
    "q4_0": 0.25,
    "q4_1": 0.25,
    "q5_0": 0.12,
    "q5_1": 0.12,
    "q8_0": 0.02,
    "q8_1": 0.02,
    "q2k": 0.7,
    "q3k": 0.45,
    "q4k": 0.25,
    "q5k": 0.12,
    "q6k": 0.06,
    "q8k": 0.03,
}

GGML_TYPES: dict[int, Ggml] = {
    codec.code: codec
    for codec in (
        Ggml(2, "q4_0", _CENTRED, "d:<f2 qs:16u1", _FOUR),
        Ggml(3, "q4_1", _OFFSET, "d:<f2 m:<f2 qs:16u1", _FOUR),
        Ggml(6, "q5_0", _CENTRED, "d:<f2 qh:4u1 qs:16u1", _FIVE),
        Ggml(7, "q5_1", _OFFSET, "d:<f2 m:<f2 qh:4u1 qs:16u1", _FIVE),
        Ggml(8, "q8_0", _Q8_0, "d:<f2 qs:32i1"),
        Ggml(9, "q8_1", _Q8_1, "d:<f2 s:<f2 qs:32i1"),
        Ggml(10, "q2k", _K_OFFSET, "scales:16u1 qs:64u1 d:<f2 dmin:<f2", _K2, _Q2K),
        Ggml(11, "q3k", _K_CENTRED, "hmask:32u1 qs:64u1 scales:12u1 d:<f2", _K3, _Q3K),
        Ggml(12, "q4k", _K_OFFSET, "d:<f2 dmin:<f2 scales:12u1 qs:128u1", _K4, _Q4K),
        Ggml(13, "q5k", _K_OFFSET, "d:<f2 dmin:<f2 scales:12u1 qh:32u1 qs:128u1", _K5, _Q4K),
        Ggml(14, "q6k", _K_CENTRED, "ql:128u1 qh:64u1 scales:16i1 d:<f2", _K6, _Q6K),
        Ggml(15, "q8k", _Q8K, "d:<f4 qs:256i1 bsums:<16i2"),
    )
}


def _by_code(code: int) -> Ggml:
    return GGML_TYPES[code]

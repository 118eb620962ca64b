"""The block types of GGML, which UQFF shares with GGUF: Q4_0 to Q8_1, and the K types.

One class serves all twelve, and the table at the end says how they differ. The fields of a block
carry GGML's own names:

- `d` is the block's scale, and `m` or `dmin` is its offset.
- `qs`, `ql`, `qh` and `hmask` hold the bits of the codes.
- `scales` is found in the K types, which cut a block of 256 values into groups. It holds a small
  integer for each group that multiplies `d`, and in some types another that multiplies `dmin`.
- `s` and `bsums` are sums that speed up matrix multiplication. Decoding ignores them.

This module knows where the bits lie, and `ggml_encoders.py` chooses their values.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from uqff.quant import ggml_encoders as encoders
from uqff.quant import searches
from uqff.quant.bits import pack_planes, unpack_planes
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, ScaleLayout, Shape
from uqff.quant.dtypes import F16, F32, U8
from uqff.quant.kernels import BlockFormat, make_format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array


class CodeField(NamedTuple):
    """A field that holds `bits` bits of each code, as planes in runs of `width` bytes."""

    name: str
    bits: int
    width: int


class Scheme(NamedTuple):
    """What is common to types that differ only in their number of bits.

    Attributes:
        block_size: How many values a block holds.
        encode: The function that chooses the codes and the scales.
        plan_search: The function that lists the scales to try.
        centred: Whether the codes are unsigned, with the middle one standing for zero.
    """

    block_size: int
    encode: Callable[[Array, Array | None, int, Search], encoders.BlockFields]
    plan_search: Callable[[int, bool], Search]
    centred: bool = False


class GroupScales(NamedTuple):
    """How a K type stores the integer scales of its groups, followed by their offsets if any."""

    group_size: int
    unpack: Callable[[Array], Array]
    pack: Callable[[Array], Array]


@dataclass(frozen=True)
class Ggml(Blockwise):
    """A GGML block type.

    Attributes:
        code: Its number in GGML.
        label: Its name.
        max_error: Its `max_relative_error`.
        scheme: How its codes stand for values.
        fields: The fields of a block in order, each as a name, a colon and a numpy type.
        code_fields: The fields that hold the codes, with the lowest bits first. It is empty if
            the codes are the signed bytes of `qs`.
        group_scales: How the field `scales` is packed, if the type has one.
    """

    code: int
    label: str
    max_error: float = field(repr=False, compare=False)
    scheme: Scheme = field(repr=False, compare=False)
    fields: str = field(repr=False, compare=False)
    code_fields: tuple[CodeField, ...] = field(default=(), repr=False, compare=False)
    group_scales: GroupScales | None = field(default=None, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds only the code, so that loading it gives the table's own row.
        return _find_by_code, (self.code,)

    @property
    def name(self) -> str:
        return self.label

    @property
    def family(self) -> Family:
        return Family.GGML

    @property
    def block_size(self) -> int:
        return self.scheme.block_size

    @property
    def max_relative_error(self) -> float:
        return self.max_error

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return (MAIN,)

    @property
    def scale_layout(self) -> ScaleLayout:
        fields: Mapping[str, Any] = self.block_dtype.fields or {}
        scales = []
        for name in ("d", "m", "dmin"):
            if name in fields:
                dtype, offset = fields[name]
                scales.append((offset, F16 if dtype.itemsize == 2 else F32))
        return ScaleLayout(in_blocks=tuple(scales))

    @cached_property
    def block_dtype(self) -> np.dtype[Any]:
        """One block as a structured numpy dtype."""
        return np.dtype([tuple(entry.split(":")) for entry in self.fields.split()])

    @property
    def block_nbytes(self) -> int:
        """How many bytes a block takes."""
        return self.block_dtype.itemsize

    def parts(self, shape: Shape) -> dict[str, Part]:
        count = math.prod(shape) // self.block_size
        return {MAIN: Part(U8, (count * self.block_nbytes,), self.block_nbytes)}

    @cached_property
    def _format(self) -> BlockFormat:
        bits = sum(code_field.bits for code_field in self.code_fields) or 8
        return make_format(self.name, bits, self.block_size)

    @property
    def _group_size(self) -> int:
        return self.group_scales.group_size if self.group_scales else self.block_size

    def _plan_search(self, weighted: bool) -> Search:
        return self.scheme.plan_search(self._format.bits, weighted)

    def _decode_chunk(self, *parts: Array) -> Array:
        blocks = parts[0].view(self.block_dtype)[:, 0]

        def read_floats(name: str) -> Array:
            return blocks[name].astype(np.float32)[:, None, None]

        # The axes are block, group and value.
        values = self._unpack_codes(blocks).reshape(len(blocks), -1, self._group_size)
        if not self.group_scales:
            values *= read_floats("d")
            if self.scheme is _OFFSET:
                values += read_floats("m")
            return values
        group_count = values.shape[1]
        integers = self.group_scales.unpack(blocks["scales"])[:, :, None]
        values *= read_floats("d") * integers[:, :group_count]
        if self.scheme is _K_OFFSET:
            values -= read_floats("dmin") * integers[:, group_count:]
        return values

    def _unpack_codes(self, blocks: Array) -> Array:
        """Return the codes as float32, with a row for each block. Centred codes become signed."""
        if not self.code_fields:
            return blocks["qs"].astype(np.float32)
        low, *higher = self.code_fields
        codes = unpack_planes(blocks[low.name], low.bits, low.width)
        for high in higher:
            codes |= unpack_planes(blocks[high.name], high.bits, high.width) << low.bits
        codes = codes.view(np.int8)
        if self.scheme.centred:
            codes = codes - (1 << (self._format.bits - 1))
        return codes.astype(np.float32)

    def _encode_chunk(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        q, fields = self.scheme.encode(x, w, self._format.bits, search)
        blocks = np.empty(x.shape[1], self.block_dtype)
        if self.group_scales:
            blocks["scales"] = self.group_scales.pack(fields.pop("scales").astype(np.int8).T)
        for name, values in fields.items():
            blocks[name] = values.T
        codes = q.astype(np.int8).T.copy()
        if not self.code_fields:
            blocks["qs"] = codes
        for name, bits, width in self.code_fields:
            blocks[name] = pack_planes(codes.view(np.uint8), bits, width)
            codes = codes >> bits
        return (blocks.view(np.uint8),)


def _unpack_q2k_scales(data: Array) -> Array:
    """Unpack 16 scales from the low halves of the bytes, and 16 offsets from the high halves."""
    return unpack_planes(data, 4, 16)


def _pack_q2k_scales(integers: Array) -> Array:
    return pack_planes(integers.view(np.uint8), 4, 16)


def _unpack_q3k_scales(data: Array) -> Array:
    """Unpack 16 signed scales of 6 bits: 8 bytes hold their low bits, and 4 bytes the rest."""
    low, high = unpack_planes(data[:, :8], 4, 8), unpack_planes(data[:, 8:], 2, 4)
    unsigned: Array = low | (high << 4)
    return unsigned.view(np.int8) - 32


def _pack_q3k_scales(scales: Array) -> Array:
    unsigned = (scales + 32).view(np.uint8)
    return np.hstack([pack_planes(unsigned, 4, 8), pack_planes(unsigned >> 4, 2, 4)])


def _unpack_q4k_scales(data: Array) -> Array:
    """Unpack 8 scales and 8 offsets of 6 bits from 12 bytes.

    The first four scales have a byte each, and so have the first four offsets. The later ones keep
    their low 4 bits in the last four bytes, and their high 2 bits on top of the earlier ones.
    """
    scale_bytes, offset_bytes, shared_bytes = np.hsplit(data, 3)
    late_scales = (shared_bytes & 15) | ((scale_bytes >> 6) << 4)
    late_offsets = (shared_bytes >> 4) | ((offset_bytes >> 6) << 4)
    return np.hstack([scale_bytes & 63, late_scales, offset_bytes & 63, late_offsets])


def _pack_q4k_scales(integers: Array) -> Array:
    scales, late_scales, offsets, late_offsets = np.hsplit(integers.view(np.uint8), 4)
    scale_bytes = scales | ((late_scales >> 4) << 6)
    offset_bytes = offsets | ((late_offsets >> 4) << 6)
    shared_bytes = (late_scales & 15) | (late_offsets << 4)
    return np.hstack([scale_bytes, offset_bytes, shared_bytes])


_Q2K_SCALES = GroupScales(16, _unpack_q2k_scales, _pack_q2k_scales)
_Q3K_SCALES = GroupScales(16, _unpack_q3k_scales, _pack_q3k_scales)
_Q4K_SCALES = GroupScales(32, _unpack_q4k_scales, _pack_q4k_scales)
_Q6K_SCALES = GroupScales(16, np.asarray, np.asarray)  # They are plain signed bytes.

_CENTRED = Scheme(32, encoders.encode_centred, searches.plan_centred, centred=True)
_OFFSET = Scheme(32, encoders.encode_offset, searches.plan_offset)
_Q8_0 = Scheme(32, encoders.encode_q8_0, searches.plan_q8)
_Q8_1 = Scheme(32, encoders.encode_q8_1, searches.plan_q8)
_K_CENTRED = Scheme(256, encoders.encode_k_centred, searches.plan_k_symmetric, centred=True)
_K_OFFSET = Scheme(256, encoders.encode_k_offset, searches.plan_k_affine)
_Q8K = Scheme(256, encoders.encode_q8k, searches.plan_q8k)

_Q4_CODES = (CodeField("qs", 4, 16),)
_Q5_CODES = (CodeField("qs", 4, 16), CodeField("qh", 1, 1))

GGML_TYPES: dict[int, Ggml] = {
    codec.code: codec
    for codec in (
        Ggml(2, "q4_0", 0.25, _CENTRED, "d:<f2 qs:16u1", _Q4_CODES),
        Ggml(3, "q4_1", 0.25, _OFFSET, "d:<f2 m:<f2 qs:16u1", _Q4_CODES),
        Ggml(6, "q5_0", 0.12, _CENTRED, "d:<f2 qh:4u1 qs:16u1", _Q5_CODES),
        Ggml(7, "q5_1", 0.12, _OFFSET, "d:<f2 m:<f2 qh:4u1 qs:16u1", _Q5_CODES),
        Ggml(8, "q8_0", 0.02, _Q8_0, "d:<f2 qs:32i1"),
        Ggml(9, "q8_1", 0.02, _Q8_1, "d:<f2 s:<f2 qs:32i1"),
        Ggml(
            10,
            "q2k",
            max_error=0.7,
            scheme=_K_OFFSET,
            fields="scales:16u1 qs:64u1 d:<f2 dmin:<f2",
            code_fields=(CodeField("qs", 2, 32),),
            group_scales=_Q2K_SCALES,
        ),
        Ggml(
            11,
            "q3k",
            max_error=0.45,
            scheme=_K_CENTRED,
            fields="hmask:32u1 qs:64u1 scales:12u1 d:<f2",
            code_fields=(CodeField("qs", 2, 32), CodeField("hmask", 1, 32)),
            group_scales=_Q3K_SCALES,
        ),
        Ggml(
            12,
            "q4k",
            max_error=0.25,
            scheme=_K_OFFSET,
            fields="d:<f2 dmin:<f2 scales:12u1 qs:128u1",
            code_fields=(CodeField("qs", 4, 32),),
            group_scales=_Q4K_SCALES,
        ),
        Ggml(
            13,
            "q5k",
            max_error=0.12,
            scheme=_K_OFFSET,
            fields="d:<f2 dmin:<f2 scales:12u1 qh:32u1 qs:128u1",
            code_fields=(CodeField("qs", 4, 32), CodeField("qh", 1, 32)),
            group_scales=_Q4K_SCALES,
        ),
        Ggml(
            14,
            "q6k",
            max_error=0.06,
            scheme=_K_CENTRED,
            fields="ql:128u1 qh:64u1 scales:16i1 d:<f2",
            code_fields=(CodeField("ql", 4, 64), CodeField("qh", 2, 32)),
            group_scales=_Q6K_SCALES,
        ),
        Ggml(15, "q8k", 0.03, _Q8K, "d:<f4 qs:256i1 bsums:<16i2"),
    )
}
"""These types, by their number in GGML."""


def _find_by_code(code: int) -> Ggml:
    return GGML_TYPES[code]

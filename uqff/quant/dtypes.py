"""The 22 element types, and the one place where file bytes become native arrays and back.

Inside the package numbers travel as little-endian `Bytes` beside a `DType`. That keeps byte order out of all other
code, and lets jobs handle BF16 without paying for the import of ml_dtypes.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqff.errors import ArgumentError
from uqff.storage.buffers import Array, Bytes, aligned_copy, allocate


@dataclass(frozen=True, slots=True)
class DType:
    name: str  # safetensors' name, in lower case
    bits: int
    array_name: str  # in numpy or ml_dtypes, and in torch

    @property
    def is_float(self) -> bool:
        return "float" in self.array_name

    @property
    def word_nbytes(self) -> int:
        """The size of the unit that byte order and alignment apply to. A complex number is two such words."""
        return 4 if self.name == "c64" else max(1, self.bits // 8)

    @property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.array_name):
            return np.dtype(self.array_name)
        import ml_dtypes

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.array_name))
        return narrow

    def nbytes(self, count: int) -> int:
        return count * self.bits // 8


# In the order of the reference safetensors writer's rank, which sorts a file's payloads.
DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 8, "bool"),
        DType("f4", 4, "float4_e2m1fn"),
        DType("f6_e2m3", 6, "float6_e2m3fn"),
        DType("f6_e3m2", 6, "float6_e3m2fn"),
        DType("u8", 8, "uint8"),
        DType("i8", 8, "int8"),
        DType("f8_e5m2", 8, "float8_e5m2"),
        DType("f8_e4m3", 8, "float8_e4m3fn"),
        DType("f8_e8m0", 8, "float8_e8m0fnu"),
        DType("f8_e4m3fnuz", 8, "float8_e4m3fnuz"),
        DType("f8_e5m2fnuz", 8, "float8_e5m2fnuz"),
        DType("i16", 16, "int16"),
        DType("u16", 16, "uint16"),
        DType("f16", 16, "float16"),
        DType("bf16", 16, "bfloat16"),
        DType("i32", 32, "int32"),
        DType("u32", 32, "uint32"),
        DType("f32", 32, "float32"),
        DType("c64", 64, "complex64"),
        DType("f64", 64, "float64"),
        DType("i64", 64, "int64"),
        DType("u64", 64, "uint64"),
    )
}
U8, U32, I32, F16, BF16, F32, F8_E4M3 = (
    DTYPES[name] for name in ("u8", "u32", "i32", "f16", "bf16", "f32", "f8_e4m3")
)
_BY_ARRAY_NAME = {dtype.array_name: dtype for dtype in DTYPES.values()}


def find_dtype(spec: Any) -> DType:
    """Find an element type from our name for it, or from anything that numpy or torch takes for a dtype.

    Our names count bits: "f4" is the 4-bit float and "i8" one byte. So numpy's codes, which count bytes, are refused.
    """
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        name = str(spec).lower().removeprefix("torch.")
        if found := DTYPES.get(name) or _BY_ARRAY_NAME.get(name):
            return found
    try:
        if isinstance(spec, str) and spec[1:].isdigit():
            raise KeyError(spec)
        return _BY_ARRAY_NAME[
            np.dtype(spec).type.__name__ if np.dtype(spec).kind == "V" else np.dtype(spec).name
        ]
    except (KeyError, TypeError):
        raise TypeError(
            f"no tensor file holds the dtype {spec!r}; choose from {', '.join(DTYPES)}"
        ) from None


def to_array(data: Bytes, dtype: DType, shape: tuple[int, ...] = (-1,)) -> Array:
    """Return a native array: a view of `data` if that is aligned and in native order, else an aligned copy."""
    if dtype.bits < 8:
        data = _unpack(data, dtype.bits)
    elif data.ctypes.data % dtype.word_nbytes or (sys.byteorder == "big" and dtype.word_nbytes > 1):
        data = aligned_copy(data)
        if sys.byteorder == "big":
            data.view(f"u{dtype.word_nbytes}").byteswap(inplace=True)
    return data.view(dtype.numpy).reshape(shape)


def to_bytes(array: Array) -> Bytes:
    """Return an array's row-major file bytes, whatever its strides and byte order. This copies only where it must."""
    dtype = find_dtype(array.dtype)
    # Swapping goes through unsigned words: ml_dtypes cannot be trusted with a byte order other than the host's.
    words = (
        np.ascontiguousarray(array).reshape(-1).view(f"{array.dtype.byteorder}u{dtype.word_nbytes}")
    )
    data: Bytes = words.astype(f"<u{dtype.word_nbytes}", copy=False).view(np.uint8)
    return _pack(data, dtype.bits) if dtype.bits < 8 else data


# Types under 8 bits form a stream with the lowest bit first. F4 is defined so; for F6 it is our assumption.


def _unpack(data: Bytes, bits: int) -> Bytes:
    fields = np.unpackbits(data, bitorder="little").reshape(-1, bits)
    codes = allocate(len(fields))
    codes[:] = np.packbits(fields, axis=1, bitorder="little")[:, 0]
    return codes


def _pack(codes: Bytes, bits: int) -> Bytes:
    if codes.size * bits % 8:
        raise ArgumentError(f"{codes.size} elements of {bits} bits do not fill whole bytes")
    return np.packbits(
        np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little"), bitorder="little"
    )

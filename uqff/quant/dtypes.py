"""The 22 element types, and the one place where a file's bytes become native arrays and back.

Inside the package, numbers travel as little-endian `Bytes` beside a `DType`. That keeps byte order
out of all other code, and it lets jobs handle BF16 without the time that importing ml_dtypes takes.

Elements of fewer than 8 bits are packed in a file, and take a byte each in an array. We pack them
as a stream with the lowest bit first. F4 is defined so, and for F6 it is our assumption.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqff.errors import ArgumentError
from uqff.storage.buffers import Array, Bytes, aligned_copy, allocate


@dataclass(frozen=True, slots=True)
class DType:
    """An element type.

    Attributes:
        name: Its name in safetensors, in lower case.
        bits: The width of one element in a file.
        array_name: Its name in numpy or ml_dtypes, which is also its name in torch.
    """

    name: str
    bits: int
    array_name: str

    @property
    def is_float(self) -> bool:
        """Whether the elements are real floating-point numbers."""
        return "float" in self.array_name

    @property
    def word_nbytes(self) -> int:
        """The size of the word that byte order and alignment apply to. A complex number has two."""
        return 4 if self.name == "c64" else max(1, self.bits // 8)

    @property
    def numpy(self) -> np.dtype[Any]:
        """The numpy dtype. Asking for one that numpy lacks imports ml_dtypes."""
        if hasattr(np, self.array_name):
            return np.dtype(self.array_name)
        import ml_dtypes

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.array_name))
        return narrow

    def nbytes(self, count: int) -> int:
        """Return how many bytes `count` elements take in a file."""
        return count * self.bits // 8


# The reference safetensors writer sorts a file's payloads by dtype, and this is its ranking.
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
U8 = DTYPES["u8"]
U32 = DTYPES["u32"]
I32 = DTYPES["i32"]
F16 = DTYPES["f16"]
BF16 = DTYPES["bf16"]
F32 = DTYPES["f32"]
F8_E4M3 = DTYPES["f8_e4m3"]

_BY_ARRAY_NAME = {dtype.array_name: dtype for dtype in DTYPES.values()}
_ALIASES = {"fp16": "f16", "half": "f16", "fp32": "f32", "fp64": "f64", "double": "f64"}


def normalize_dtype_name(name: object) -> str:
    """Return our spelling of a dtype's name: "f16" for "FP16" or "torch.float16".

    Any other name comes back in lower case.
    """
    text = str(name).strip().lower().removeprefix("torch.")
    return _BY_ARRAY_NAME[text].name if text in _BY_ARRAY_NAME else _ALIASES.get(text, text)


def find_dtype(spec: Any) -> DType:
    """Find an element type.

    Args:
        spec: Our name for the type, or anything that numpy or torch takes for a dtype. Our names
            count bits: "f4" is the 4-bit float, and "i8" is one byte. The short codes of numpy
            count bytes, so they are refused.

    Returns:
        The element type.

    Raises:
        TypeError: `spec` names no type that a tensor file can hold.
    """
    if isinstance(spec, DType):
        return spec
    found = None
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        found = DTYPES.get(normalize_dtype_name(spec))
    found = found or _find_numpy_dtype(spec)
    if found is None:
        raise TypeError(f"no tensor file holds the dtype {spec!r}; choose from {', '.join(DTYPES)}")
    return found


def _find_numpy_dtype(spec: Any) -> DType | None:
    """Find the element type that numpy takes `spec` for, unless it is a code such as "f8"."""
    if isinstance(spec, str) and spec[1:].isdigit():
        return None
    try:
        dtype = np.dtype(spec)
    except (KeyError, TypeError):
        return None
    # Most types of ml_dtypes are of numpy's kind "void", and their scalar class has their name.
    return _BY_ARRAY_NAME.get(dtype.type.__name__ if dtype.kind == "V" else dtype.name)


def to_array(data: Bytes, dtype: DType, shape: tuple[int, ...] = (-1,)) -> Array:
    """Turn a file's bytes into a native array.

    The result shares the memory of `data` if that is aligned and in the machine's byte order.
    Otherwise it is an aligned copy.
    """
    needs_swap = sys.byteorder == "big" and dtype.word_nbytes > 1
    if dtype.bits < 8:
        data = _unpack_elements(data, dtype.bits)
    elif needs_swap or data.ctypes.data % dtype.word_nbytes:
        data = aligned_copy(data)
        swap_to_native(data, dtype)
    return data.view(dtype.numpy).reshape(shape)


def swap_to_native(data: Bytes, dtype: DType) -> None:
    """Put little-endian elements into the machine's byte order, in place."""
    if sys.byteorder == "big":
        data.view(f"u{dtype.word_nbytes}").byteswap(inplace=True)


def to_bytes(array: Array) -> Bytes:
    """Turn an array of any strides and byte order into a file's bytes, copying only if it must.

    Raises:
        TypeError: No tensor file holds the array's dtype.
        ArgumentError: The elements have fewer than 8 bits, and do not fill whole bytes.
    """
    dtype = find_dtype(array.dtype)
    # Bytes are swapped as unsigned words, because ml_dtypes cannot be trusted with any byte order
    # but the machine's.
    word = f"u{dtype.word_nbytes}"
    words = np.ascontiguousarray(array).reshape(-1).view(array.dtype.byteorder + word)
    data: Bytes = words.astype("<" + word, copy=False).view(np.uint8)
    return _pack_elements(data, dtype.bits) if dtype.bits < 8 else data


def _unpack_elements(data: Bytes, bits: int) -> Bytes:
    """Give each packed element of `bits` bits a byte of its own."""
    fields = np.unpackbits(data, bitorder="little").reshape(-1, bits)
    elements = allocate(len(fields))
    elements[:] = np.packbits(fields, axis=1, bitorder="little")[:, 0]
    return elements


def _pack_elements(elements: Bytes, bits: int) -> Bytes:
    """Pack the lowest `bits` bits of each byte."""
    if (elements.size * bits) % 8:
        raise ArgumentError(f"{elements.size} elements of {bits} bits do not fill whole bytes")
    fields = np.unpackbits(elements[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(fields, bitorder="little")

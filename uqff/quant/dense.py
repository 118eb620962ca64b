"""Unquantized elements as a codec, so that dense and quantized tensors take the same path."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from uqff.quant.codec import COARSEST_ERROR, Codec, Family, Importance, Part, ScaleLayout, Shape
from uqff.quant.dtypes import BF16, F16, F32, DType, to_array, to_bytes
from uqff.quant.floats import cast
from uqff.storage.buffers import Bytes

DATA = "data"
"""The name of a dense tensor's only part."""

GGML_DENSE = {0: F32, 1: F16, 30: BF16}
"""The dense types that a GGML layer can hold, by GGML's type code."""

_MAX_ERROR_BY_BITS = {4: COARSEST_ERROR, 6: COARSEST_ERROR, 8: 0.12, 16: 2**-8, 32: 1e-5, 64: 1e-5}


def convert(data: Bytes, source: DType, target: DType) -> Bytes:
    """Cast elements of any dtype as numpy would. If the dtypes are equal, return `data` itself."""
    if source == target:
        return data
    if source.is_float and target.is_float and min(source.bits, target.bits) >= 8:
        return cast(data, source, target)
    array = to_array(data, source)
    if source.is_float and source.bits < 32:
        # ml_dtypes has no direct cast between some of its types.
        array = array.astype("float32")
    return to_bytes(array.astype(target.numpy))


@dataclass(frozen=True)
class Dense(Codec):
    """Elements that are stored as they are. A block is the fewest elements that fill whole bytes.

    Attributes:
        dtype: The element type.
        kind: The kind of UQFF layer that holds them: UNQUANT, or GGML, which mistral.rs runs
            whatever dtype it computes in.
    """

    dtype: DType
    kind: Family = Family.UNQUANT

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def family(self) -> Family:
        return self.kind

    @property
    def block_size(self) -> int:
        return 8 // math.gcd(8, self.dtype.bits)

    @property
    def max_relative_error(self) -> float:
        return _MAX_ERROR_BY_BITS[self.dtype.bits] if self.dtype.is_float else 0

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return (DATA,)

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout()

    def find_misfit(self, shape: Shape) -> str | None:
        size = math.prod(shape)
        if size % self.block_size:
            return f"{size} elements of {self.dtype.bits} bits do not fill whole bytes"
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {DATA: Part(self.dtype, shape, self.dtype.nbytes(self.block_size))}

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        out[:] = convert(parts[DATA], self.dtype, dtype)

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        return {DATA: convert(data, dtype, self.dtype)}

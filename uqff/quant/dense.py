"""Plain elements as a codec, so that dense and quantized tensors take one path."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from uqff.quant.codec import Codec, Family, Importance, Part, Shape
from uqff.quant.dtypes import BF16, F16, F32, DType, to_array, to_bytes
from uqff.quant.floats import cast
from uqff.storage.buffers import Bytes

DATA = "data"
GGML_DENSE = {0: F32, 1: F16, 30: BF16}
"""The dense types that a GGML layer can hold, by GGML's code."""


def convert(data: Bytes, source: DType, target: DType) -> Bytes:
    """Cast elements as numpy would. The result is `data` itself when nothing changes."""
    if source == target:
        return data
    if source.is_float and target.is_float and min(source.bits, target.bits) >= 8:
        return cast(data, source, target)
    array = to_array(data, source)
    if (
        source.is_float and source.bits < 32
    ):  # ml_dtypes has no direct cast between some of its types
        array = array.astype("float32")
    return to_bytes(array.astype(target.numpy))


@dataclass(frozen=True)
class Dense(Codec):
    dtype: DType
    kind: Family = Family.UNQUANT  # or GGML, which the engine runs whatever its own dtype is

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def family(self) -> Family:
        return self.kind

    @property
    def max_relative_error(self) -> float:
        return (
            {4: 0.9, 6: 0.9, 8: 0.12, 16: 2**-8, 32: 1e-5, 64: 1e-5}[self.dtype.bits]
            if self.dtype.is_float
            else 0
        )

    @property
    def block_size(self) -> int:
        return 8 // math.gcd(8, self.dtype.bits)

    def find_misfit(self, shape: Shape) -> str | None:
        if math.prod(shape) % self.block_size:
            return f"{math.prod(shape)} elements of {self.dtype.bits} bits do not fill whole bytes"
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

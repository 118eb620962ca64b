"""The block types of GGUF that we never encode, such as the IQ types of 1 to 3 bits.

We know their sizes, which is enough to copy them. The `gguf` package decodes them, except for
Q2_0, which is newer than that package.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uqff.errors import UnsupportedError
from uqff.extras import require
from uqff.quant import floats
from uqff.quant.bits import unpack_stream
from uqff.quant.codec import (
    COARSEST_ERROR,
    MAIN,
    Codec,
    Family,
    Importance,
    Part,
    Shape,
    find_row_misfit,
)
from uqff.quant.dtypes import U8, DType
from uqff.storage.buffers import Bytes


@dataclass(frozen=True)
class GgmlOnly(Codec):
    """A GGML type whose blocks are opaque to us.

    Attributes:
        code: Its number in GGML.
        label: Its name.
        values_per_block: How many values a block holds.
        block_nbytes: How many bytes a block takes.
    """

    code: int
    label: str
    values_per_block: int
    block_nbytes: int

    @property
    def name(self) -> str:
        return self.label

    @property
    def family(self) -> Family:
        return Family.GGML

    @property
    def block_size(self) -> int:
        return self.values_per_block

    @property
    def max_relative_error(self) -> float:
        return COARSEST_ERROR

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return (MAIN,)

    @property
    def scale_layout(self) -> None:
        return None

    def find_misfit(self, shape: Shape) -> str | None:
        return find_row_misfit(shape, self.block_size)

    def parts(self, shape: Shape) -> dict[str, Part]:
        count = math.prod(shape) // self.block_size
        return {MAIN: Part(U8, (count * self.block_nbytes,), self.block_nbytes)}

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        if not out.size:
            return
        gguf = require("gguf", "gguf", f"decoding {self.name}")
        try:
            with np.errstate(all="ignore"):  # A file may hold any scale.
                blocks = parts[MAIN].reshape(-1, self.block_nbytes)
                values = gguf.dequantize(blocks, gguf.GGMLQuantizationType(self.code))
                out[:] = floats.narrow(np.ascontiguousarray(values, np.float32), dtype).reshape(-1)
        except (NotImplementedError, ValueError):
            # A release of the package that does not know the type's code raises ValueError.
            message = (
                f"the installed gguf package cannot decode {self.name}; "
                "its blocks can only be copied to GGUF"
            )
            raise UnsupportedError("type-known", message) from None

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        raise ValueError(f"{self.name} is read and copied, and never encoded")


class _Q2Zero(GgmlOnly):
    """Q2_0, whose block is an F16 scale and a stream of 2-bit codes that stand for -1 to 2."""

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        if not out.size:
            return
        scale_bytes, code_bytes = np.hsplit(parts[MAIN].reshape(-1, self.block_nbytes), [2])
        with np.errstate(all="ignore"):  # A file may hold any scale.
            scales = scale_bytes.copy().view("<f2").astype(np.float32)
            values = (unpack_stream(code_bytes, 2).astype(np.float32) - 1) * scales
            out[:] = floats.narrow(values, dtype).reshape(-1)


GGML_ONLY = {
    codec.code: codec
    for codec in (
        GgmlOnly(16, "iq2_xxs", 256, 66),
        GgmlOnly(17, "iq2_xs", 256, 74),
        GgmlOnly(18, "iq3_xxs", 256, 98),
        GgmlOnly(19, "iq1_s", 256, 50),
        GgmlOnly(21, "iq3_s", 256, 110),
        GgmlOnly(22, "iq2_s", 256, 82),
        GgmlOnly(29, "iq1_m", 256, 56),
        GgmlOnly(34, "tq1_0", 256, 54),
        GgmlOnly(35, "tq2_0", 256, 66),
        GgmlOnly(40, "nvfp4", 64, 36),
        GgmlOnly(41, "q1_0", 128, 18),
        _Q2Zero(42, "q2_0", 64, 18),
    )
}
"""These types, by their number in GGML."""

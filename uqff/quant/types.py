"""The registry of storage types. To add a type, write its codec and give it a row here.

The registry says only which types exist. Which of them a format can hold is for that format to
say, and which of them a runtime can run is for its target.
"""

from uqff.quant import afq
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import DTYPES
from uqff.quant.f8q8 import F8q8
from uqff.quant.fp8 import Fp8
from uqff.quant.ggml import GGML_TYPES
from uqff.quant.ggml_only import GGML_ONLY
from uqff.quant.hqq import Hqq
from uqff.quant.iq4 import IQ4_TYPES
from uqff.quant.mxfp4 import Mxfp4


def _index_by_name(*codecs: Codec) -> dict[str, Codec]:
    return {codec.name: codec for codec in codecs}


TYPES = _index_by_name(
    *GGML_TYPES.values(),
    Hqq(4),
    Hqq(8),
    Fp8(),
    *(afq.Afq(bits) for bits in afq.BITS),
    F8q8(),
    Mxfp4(),
)
"""The 22 quantized types of mistral.rs, with its names and in its order."""

ENCODED_TYPES = TYPES | _index_by_name(*IQ4_TYPES.values())
"""The quantized types that can be asked for: those, and two that only GGUF has."""

READ_ONLY_TYPES = _index_by_name(Hqq(1), Hqq(2), Hqq(3), *GGML_ONLY.values())
"""The quantized types that are read and copied, but that no job encodes."""

DENSE_TYPES = _index_by_name(*(Dense(dtype) for dtype in DTYPES.values()))
"""The unquantized types."""

ALL_TYPES = ENCODED_TYPES | READ_ONLY_TYPES | DENSE_TYPES
"""Every type, by its name."""

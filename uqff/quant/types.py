"""The engine's 22 quantization types, by its names and in its order."""

from uqff.quant import afq
from uqff.quant.codec import Codec
from uqff.quant.f8q8 import F8q8
from uqff.quant.fp8 import Fp8
from uqff.quant.ggml import GGML_TYPES
from uqff.quant.hqq import Hqq
from uqff.quant.mxfp4 import Mxfp4

TYPES: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        *GGML_TYPES.values(),
        Hqq(4),
        Hqq(8),
        Fp8(),
        *map(afq.Afq, afq.BITS),
        F8q8(),
        Mxfp4(),
    )
}

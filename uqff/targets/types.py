"""Choices of type that follow from the types themselves, and so hold for every runtime."""

from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, F16, F32, DType
from uqff.quant.types import ENCODED_TYPES
from uqff.targets.target import TypeChoice

COMMON_GGML_TYPES = ("q2k", "q3k", "q4k", "q5k", "q6k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
"""The types that both llama.cpp and mistral.rs have fast kernels for, on every device."""

# For each type with blocks of 256 values, one with blocks of 32 and about as many bits.
_SHORTER_BLOCKS = {
    "q2k": "q4_0",
    "q3k": "q4_0",
    "q4k": "q4_1",
    "q5k": "q5_0",
    "q6k": "q5_1",
    "q8k": "q8_1",
    "iq4_xs": "iq4_nl",
}


def fit_shape(weight: View, codec: Codec) -> TypeChoice:
    """Return the nearest type whose blocks divide the weight's rows. If none does, it is dense."""
    reason = None
    while misfit := codec.find_misfit(weight.shape):
        reason, shorter = misfit, _SHORTER_BLOCKS.get(codec.name)
        dense = Dense(choose_portable_dtype(weight), Family.GGML)
        codec = ENCODED_TYPES[shorter] if shorter else dense
    return TypeChoice(codec, reason)


def choose_portable_dtype(weight: View) -> DType:
    """Return the dtype that holds a weight without loss, of the three that the runtimes read."""
    return weight.dtype if weight.dtype in (BF16, F16) else F32


def check_portable_dtype(dtype: DType | None, what_runs: str) -> None:
    """Refuse a requested dtype that is none of those three."""
    if dtype not in (None, BF16, F16, F32):
        raise ArgumentError(
            f"{what_runs} in bf16, f16 and f32 only; choose one of those as the dtype"
        )


def list_quantized_types(view: View) -> list[str]:
    """Return the quantized types of a view's values. A dense view has some if it was decoded."""
    if not view.is_dense:
        return [view.codec.name]
    return sorted({origin.codec.name for origin in view.origins() if not origin.is_dense})

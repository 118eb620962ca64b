"""Type names as people type them."""

from uqff.errors import ArgumentError, quote
from uqff.quant.codec import Codec
from uqff.quant.types import TYPES

_BY_NUMBER = {
    "2": "q2k",
    "3": "q3k",
    "4": "q4k",
    "5": "q5k",
    "6": "q6k",
    "8": "q8_0",
}  # the engine's, on CPU and CUDA

UNLOADABLE = frozenset({"q8_1", "q8k"})
"""Types that the engine writes and then refuses to load."""


def normalize_type_name(name: object) -> str:
    text = str(name).strip().lower()
    return _BY_NUMBER.get(text, text.replace("_k", "k"))


def find_codec(name: object) -> Codec:
    """Find a quantized type by the engine's name or number, in any case, or by llama.cpp's name for it."""
    text = normalize_type_name(name)
    if text in TYPES:
        return TYPES[text]
    mix = text.rpartition("_")[0]
    hint = f" (that is a llama.cpp mix of types; the nearest is {mix})" if mix in TYPES else ""
    raise ArgumentError(f"unknown type {quote(name)}{hint}; choose from {', '.join(TYPES)}")

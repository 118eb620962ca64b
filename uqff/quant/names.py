"""Finding a quantized type from its name, however a person has spelled it."""

from collections.abc import Mapping

from uqff.errors import ArgumentError, quote
from uqff.quant.codec import Codec
from uqff.quant.dtypes import normalize_dtype_name
from uqff.quant.types import ENCODED_TYPES, TYPES

_BY_NUMBER = {"2": "q2k", "3": "q3k", "4": "q4k", "5": "q5k", "6": "q6k", "8": "q8_0"}
"""What mistral.rs takes a bare number of bits to mean, on a CPU and on CUDA."""


def normalize_type_name(name: object) -> str:
    """Return our spelling of a type's name: "q4k" for "Q4_K" or 4, and "f16" for "fp16".

    The type need not exist.
    """
    text = normalize_dtype_name(name)
    return _BY_NUMBER.get(text, text.replace("_k", "k"))


def find_codec(name: object, choices: Mapping[str, Codec] = ENCODED_TYPES) -> Codec:
    """Find one of the quantized types that can be asked for.

    Args:
        name: Its name in mistral.rs or llama.cpp, in any letter case, or a number of bits.
        choices: The types to choose from, by name, if there are others than the quantized ones.

    Returns:
        The type's codec.

    Raises:
        ArgumentError: No such type can be asked for.
    """
    text = normalize_type_name(name)
    if text in choices:
        return choices[text]
    # llama.cpp names a mix by adding a size to a type's name, as in "Q4_K_M".
    nearest = text.rpartition("_")[0]
    hint = ""
    if nearest in TYPES:
        hint = f" (that is a llama.cpp mix of types; the nearest is {nearest})"
    raise ArgumentError(f"unknown type {quote(name)}{hint}; choose from {', '.join(choices)}")

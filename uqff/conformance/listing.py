"""How a listing spells tensors and metadata. spec/conformance.md defines the form.

A listing is an implementation's JSON description of a model. It holds every number as a string,
so that no JSON parser can round it.
"""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

SHOWN_COUNT = 16
"""How many of a tensor's numbers a listing spells out."""


def spell_number(number: float, *, double: bool) -> str:
    """Spell an integer in decimal, and a float as the hex digits of its float32 or float64."""
    if isinstance(number, int):
        return str(int(number))  # `int` turns True into 1
    if math.isnan(number):
        return "nan"
    return struct.pack(">d" if double else ">f", number).hex()


def describe_tensor(
    type: str, shape: Sequence[int], data: bytes, numbers: Sequence[float]
) -> dict[str, Any]:
    """Describe one tensor, given its little-endian elements and at least its first numbers."""
    shown = [spell_number(number, double=type == "f64") for number in numbers[:SHOWN_COUNT]]
    return {
        "type": type,
        "shape": [str(size) for size in shape],
        "sha256": hashlib.sha256(data).hexdigest(),
        "values": " ".join(shown),
    }


def spell_metadata(value: Any) -> Any:
    """Spell the numbers within metadata. Only GGUF has any; strings and booleans stay."""
    if hasattr(value, "tolist"):  # a numpy array or scalar
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: spell_metadata(inner) for key, inner in value.items()}
    if isinstance(value, str | bool):
        return value
    if isinstance(value, int | float):
        return spell_number(value, double=True)
    return [spell_metadata(item) for item in value]

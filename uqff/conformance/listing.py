"""How a listing spells tensors and metadata, so that no JSON parser can round them. See spec/conformance.md."""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

SHOWN = 16  # how many of a tensor's numbers are spelled out


def _spell(number: float, wide: bool) -> str:
    if isinstance(number, int):
        return str(int(number))
    return "nan" if number != number else struct.pack(">d" if wide else ">f", number).hex()


def listed(type: str, shape: Sequence[int], data: bytes, first: Iterable[float]) -> dict[str, Any]:
    """One tensor, from its little-endian elements and its first numbers."""
    return {
        "type": type,
        "shape": [str(size) for size in shape],
        "sha256": hashlib.sha256(data).hexdigest(),
        "values": " ".join([_spell(number, type == "f64") for number in first][:SHOWN]),
    }


def spelled(value: Any) -> Any:
    """Metadata, with GGUF's integers in decimal and its floats as the bits of a float64."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: spelled(inner) for key, inner in value.items()}
    if isinstance(value, str | bool):
        return value
    return _spell(value, True) if isinstance(value, int | float) else list(map(spelled, value))

"""The command line of conformance.md, which the Python programs in this folder share."""

import hashlib
import json
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

Answer = dict[str, Any]


def spell_number(number: float, *, double: bool) -> str:
    """Spell an integer in decimal, and a float as the hex digits of its float32 or float64."""
    if isinstance(number, int):
        return str(int(number))
    return "nan" if math.isnan(number) else struct.pack(">d" if double else ">f", number).hex()


def spell_metadata(value: Any) -> Any:
    """Spell the numbers within GGUF's metadata."""
    if isinstance(value, dict):
        return {key: spell_metadata(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [spell_metadata(item) for item in value]
    return value if isinstance(value, str | bool) else spell_number(value, double=True)


def describe_tensor(type: str, shape: Sequence[int], data: bytes, numbers: Any) -> Answer:
    """Make a tensor's part of a listing. `numbers` is a flat numpy array of its values."""
    words = [spell_number(number, double=type == "f64") for number in numbers[:16].tolist()]
    return {
        "type": type,
        "shape": [str(size) for size in shape],
        "sha256": hashlib.sha256(data).hexdigest(),
        "values": " ".join(words),
    }


def run_command(answer_call: Callable[[Sequence[str]], Answer]) -> None:
    """Answer the call on the command line. For `serve`, answer one on each line of input."""
    if sys.argv[1:] == ["serve"]:
        for line in sys.stdin:
            print(json.dumps(answer_call(json.loads(line))), flush=True)
        return
    answer = answer_call(sys.argv[1:])
    print(json.dumps(answer))
    sys.exit(0 if answer.get("verdict", "valid") == "valid" else 1)

"""The `safetensors` package behind the command protocol. The package judges each file; this only spells the result.

uqff conformance --command "python spec/safetensors_adapter.py"
"""

import hashlib
import json
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

# The package neither unpacks F4 and F6 for numpy nor follows an index, and it has caps of its own.
FEATURES = ["safetensors", "float8", "encode"]

_NARROW = {
    "bf16": ml_dtypes.bfloat16,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e8m0": ml_dtypes.float8_e8m0fnu,
    "f8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


def _array(dtype: str, data: bytes) -> np.ndarray[Any, Any]:
    if dtype in _NARROW or dtype == "bool":
        return np.frombuffer(data, _NARROW.get(dtype, np.bool))
    return np.frombuffer(data, f"<{dtype[0]}{int(dtype[1:]) // 8}")


def _describe(dtype: str, shape: Sequence[int], data: bytes) -> dict[str, Any]:
    first = _array({"c64": "f32", "bool": "u8"}.get(dtype, dtype), data)[:16].tolist()
    form = ">d" if dtype == "f64" else ">f"
    return {
        "type": dtype,
        "shape": list(map(str, shape)),
        "sha256": hashlib.sha256(data).hexdigest(),
        "values": " ".join(
            str(x) if isinstance(x, int) or x != x else struct.pack(form, x).hex() for x in first
        ),
    }


def _decode(folder: str) -> dict[str, Any]:
    path = Path(folder, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    # `deserialize` gives the bytes of every dtype, where `get_tensor` fails on the 8-bit floats.
    entries = safetensors.deserialize(path.read_bytes())
    tensors = {
        name: _describe(entry["dtype"].lower(), entry["shape"], entry["data"])
        for name, entry in entries
    }
    return {"metadata": metadata, "tensors": tensors}


def _encode(request: str, folder: str) -> dict[str, Any]:
    asked = json.loads(Path(request).read_bytes())
    arrays = {
        name: _array(tensor["dtype"], bytes.fromhex(tensor["data"])).reshape(
            tuple(map(int, tensor["shape"]))
        )
        for name, tensor in asked["tensors"].items()
    }
    safetensors.numpy.save_file(arrays, Path(folder, "model.safetensors"), asked["metadata"])
    return {}


def answer(arguments: Sequence[str]) -> tuple[int, str]:
    if arguments[0] == "features":
        return 0, json.dumps({"features": FEATURES})
    try:
        result = _decode(arguments[1]) if arguments[0] == "decode" else _encode(*arguments[1:])
    except (
        safetensors.SafetensorError
    ) as error:  # its errors name no rules, so it can reach only the base level
        return 1, json.dumps({"verdict": "invalid", "message": str(error)})
    return 0, json.dumps({"verdict": "valid", **result})


if __name__ == "__main__":
    status, output = answer(sys.argv[1:])
    print(output)
    sys.exit(status)

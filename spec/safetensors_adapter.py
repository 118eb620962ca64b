"""The `safetensors` package behind the command protocol.

    uqff conformance --command "python spec/safetensors_adapter.py"

The package judges each file, and this adapter only spells the result.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.numpy
from numpy_types import read_array
from protocol import Answer, describe_tensor, run_command

# The package neither unpacks F4 and F6 for numpy nor follows an index, and it has caps of its own.
CLAIMS = {"features": ["safetensors", "float8", "encode"], "serve": True}


def decode(folder: Path) -> Answer:
    path = folder / "model.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    tensors = {}
    # `deserialize` gives the bytes of every dtype, where `get_tensor` fails on the 8-bit floats.
    for name, entry in safetensors.deserialize(path.read_bytes()):
        type, data = entry["dtype"].lower(), entry["data"]
        numbers = read_array("f32" if type == "c64" else type, data)  # a C64 is two floats
        tensors[name] = describe_tensor(type, entry["shape"], data, numbers)
    return {"verdict": "valid", "metadata": metadata, "tensors": tensors}


def encode(request_path: Path, folder: Path) -> Answer:
    request = json.loads(request_path.read_bytes())
    arrays = {}
    for name, asked in request["tensors"].items():
        shape = [int(size) for size in asked["shape"]]
        arrays[name] = read_array(asked["dtype"], bytes.fromhex(asked["data"])).reshape(shape)
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", request["metadata"])
    return {"verdict": "valid"}


def answer_call(arguments: Sequence[str]) -> Answer:
    call, *paths = arguments
    if call == "features":
        return CLAIMS
    try:
        return decode(Path(paths[0])) if call == "decode" else encode(*map(Path, paths))
    except safetensors.SafetensorError as error:
        # Its errors name no rules, so it can reach only the base level.
        return {"verdict": "invalid", "message": str(error)}


if __name__ == "__main__":
    run_command(answer_call)

"""The `ztensor` package behind the command protocol, as a reader of safetensors and GGUF.

    uqff conformance --command "python spec/ztensor_adapter.py"

The package judges each file, and this adapter only spells the result.
"""

from collections.abc import Sequence
from pathlib import Path

import ztensor
from numpy_types import read_array
from protocol import Answer, describe_tensor, run_command, spell_metadata

# The package hands out quantized blocks without decoding them, and says that it lacks these.
CLAIMS = {
    "features": ["safetensors", "gguf", "f8_e4m3", "f8_e5m2", "f8_e8m0"],
    "without": ["c64", "big-endian", "gguf-split"],
    "serve": True,
}


def decode(folder: Path) -> Answer:
    (path,) = folder.iterdir()
    with ztensor.open(str(path)) as source:
        tensors = {}
        for name, tensor in source.items():
            type, data = (tensor.logical or tensor.dtype).removesuffix("fn"), tensor.tobytes()
            tensors[name] = describe_tensor(type, tensor.shape, data, read_array(type, data))
        metadata = spell_metadata(source.attributes or {})
    return {"verdict": "valid", "metadata": metadata, "tensors": tensors}


def answer_call(arguments: Sequence[str]) -> Answer:
    if arguments[0] == "features":
        return CLAIMS
    try:
        return decode(Path(arguments[1]))
    except (ValueError, OSError) as error:
        return {"verdict": "invalid", "message": str(error)}


if __name__ == "__main__":
    run_command(answer_call)

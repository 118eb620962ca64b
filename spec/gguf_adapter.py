"""gguf-py, which is llama.cpp's package `gguf`, behind the command protocol.

    uqff conformance --command "python spec/gguf_adapter.py"

The package judges each file, and this adapter only spells the result.
"""

import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy_types import get_dtype, read_array
from protocol import Answer, describe_tensor, run_command, spell_metadata

# The package decodes the k-quants and cannot make them. It opens one file, not a split model.
CLAIMS = {
    "features": ["gguf", "ggml", "mxfp4", "encode", "encode-gguf"],
    "without": ["gguf-split"],
    "encode_without": ["q2k", "q3k", "q4k", "q5k", "q6k"],
    "serve": True,
}
TENSOR_TYPES = {row.name.lower().replace("_k", "k"): row for row in gguf.GGMLQuantizationType}
TYPE_NAMES = {row: name for name, row in TENSOR_TYPES.items()}
VALUE_TYPES = "u8 i8 u16 i16 u32 i32 f32 bool str array u64 i64 f64"  # by their codes


def list_tensor(tensor: Any) -> Answer:
    type = TYPE_NAMES[tensor.tensor_type]
    block_size, _ = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    if block_size == 1:
        data = tensor.data.astype(tensor.data.dtype.newbyteorder("<")).tobytes()
        numbers = read_array(type, data)
    else:
        numbers = gguf.dequantize(tensor.data, tensor.tensor_type).ravel() + np.float32(0)
        data = numbers.astype("<f4").tobytes()
    return describe_tensor(type, tensor.shape.tolist()[::-1], data, numbers)


def decode(folder: Path) -> Answer:
    reader = gguf.GGUFReader(folder / "model.gguf")
    keys = {name: key.contents() for name, key in reader.fields.items() if name[:5] != "GGUF."}
    tensors = {tensor.name: list_tensor(tensor) for tensor in reader.tensors}
    return {"verdict": "valid", "metadata": spell_metadata(keys), "tensors": tensors}


def parse_value(type: str, spelled: Any) -> Any:
    if type in ("str", "bool"):
        return spelled
    return struct.unpack(">d", bytes.fromhex(spelled))[0] if type[0] == "f" else int(spelled)


def add_key(writer: Any, name: str, key: dict[str, Any]) -> None:
    types = [key["type"], key["items"]] if key["type"] == "array" else [key["type"]]
    if key["type"] == "array":
        value = [parse_value(key["items"], item) for item in key["value"]]
    else:
        value = parse_value(key["type"], key["value"])
    codes = [gguf.GGUFValueType(VALUE_TYPES.split().index(type)) for type in types]
    writer.add_key_value(name, value, *codes)


def add_tensor(writer: Any, name: str, asked: dict[str, Any]) -> None:
    shape, type = [int(size) for size in asked["shape"]], TENSOR_TYPES[asked["type"]]
    array = read_array(asked["dtype"], bytes.fromhex(asked["data"])).reshape(shape)
    if asked["type"] != asked["dtype"]:
        array = gguf.quantize(array.astype(np.float32), type)
    elif array.dtype == get_dtype("bf16"):  # the package takes BF16 as bytes
        array = array.view(np.uint8)
    writer.add_tensor(name, array, raw_dtype=type)


def encode(request_path: Path, folder: Path) -> Answer:
    request = json.loads(request_path.read_bytes())
    architecture = request["metadata"].pop("general.architecture")["value"]
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for name, key in request["metadata"].items():
        add_key(writer, name, key)
    for name, asked in request["tensors"].items():
        add_tensor(writer, name, asked)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {"verdict": "valid"}


def answer_call(arguments: Sequence[str]) -> Answer:
    call, *paths = arguments
    if call == "features":
        return CLAIMS
    try:
        return decode(Path(paths[0])) if call == "decode" else encode(*map(Path, paths))
    except (ValueError, LookupError, OverflowError, gguf.QuantError) as error:
        return {"verdict": "invalid", "message": repr(error)}


if __name__ == "__main__":
    run_command(answer_call)

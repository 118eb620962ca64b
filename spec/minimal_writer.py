"""A writer of safetensors, UQFF and GGUF, written from the pages of this folder, with numpy alone.

It shows that the pages are enough, and how an implementation that only writes plugs in. This file
lays out the containers, and minimal_quantizers.py makes the blocks. To take it through the cases:

    uqff conformance --command "python spec/minimal_writer.py"
"""

import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import minimal_quantizers as quantizers
import numpy as np
from minimal_layers import AFQ, F8Q8, FP8, GGML, HQQ, MXFP4, RECORD_DTYPES, UNQUANT
from minimal_values import BITS, NUMPY_DTYPES, Array, RefusalError, Tensor, read_elements, require
from protocol import Answer, run_command

FEATURES = (
    "encode encode-gguf encode-metadata encode-versions safetensors uqff-0 uqff-1 "
    "float8 sub-byte ggml unquant hqq fp8 afq f8q8 mxfp4"
)
# The verdict of each rule for which it is not "invalid".
VERDICTS = {"version-holds": "unsupported", "type-known": "unsupported", "fits-u32": "limit"}

Version = tuple[int, ...]
Asked = dict[str, Any]  # one tensor of a request


class Layer(NamedTuple):
    """The kind of a layer, and its fields and arrays in the order of a record."""

    kind: int
    parts: dict[str, Tensor]


def make_tensor(dtype: str, shape: list[int], numbers: Any) -> Tensor:
    """Make a tensor of a dtype that numpy has."""
    return Tensor(dtype, shape, np.asarray(numbers).astype(NUMPY_DTYPES[dtype]).tobytes())


def make_u8(number: int) -> Tensor:
    return make_tensor("U8", [], number)


def make_u32(number: int) -> Tensor:
    return make_tensor("U32", [], number)


def check_fits_u32(numbers: Sequence[int]) -> None:
    require(all(number < 2**32 for number in numbers), "fits-u32")


# conformance.md: the tensors of a request.


def read_source(asked: Asked) -> Tensor:
    shape = [int(size) for size in asked["shape"]]
    return Tensor(asked["dtype"].upper(), shape, bytes.fromhex(asked["data"]))


def read_finite_values(source: Tensor) -> Array:
    values = read_elements(source.dtype, source.data).astype(np.float64)
    require(np.isfinite(values).all(), "values-finite")
    return values


def round_to_bf16(values: Array) -> bytes:
    """Keep the upper half of each float32, rounding to the nearest and to even from a tie."""
    bits = values.astype(np.float32).view(np.uint32)
    is_odd = (bits >> 16) & 1
    rounded = (bits + 0x7FFF + is_odd) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype("<u2").tobytes()


def make_dense(asked: Asked) -> Tensor:
    """Return the tensor in the dense type that is asked for."""
    source, dtype = read_source(asked), asked["type"].upper()
    if dtype == source.dtype:
        return source
    values = read_elements(source.dtype, source.data)
    if dtype == "BF16":
        result = Tensor(dtype, source.shape, round_to_bf16(values))
    else:
        result = make_tensor(dtype, source.shape, values)
    stayed_finite = np.isfinite(read_elements(dtype, result.data)) == np.isfinite(values)
    require(stayed_finite.all(), "values-in-range")
    return result


# safetensors.md


def pack_safetensors(entries: dict[str, Tensor], metadata: dict[str, str] | None) -> bytes:
    """Pack a file in which every payload is aligned, because the widest elements come first."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    payloads = b""
    for name in sorted(entries, key=lambda name: -BITS[entries[name].dtype]):
        entry = entries[name]
        offsets = [len(payloads), len(payloads) + len(entry.data)]
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
        payloads += entry.data
    text = json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + payloads


# layers.md


def make_shape_field(shape: list[int]) -> Tensor:
    return make_tensor("U32", [len(shape)], shape)


def make_ggml_layer(values: Array, shape: list[int], type: str) -> Layer:
    code, data = quantizers.encode_ggml(values, shape[-1], type)
    weight = Tensor("U8", [len(data)], data)
    parts = {"dtype": make_u32(code), "shape": make_shape_field(shape), "weight": weight}
    return Layer(GGML, parts)


def make_hqq_layer(values: Array, shape: list[int], type: str) -> Layer:
    bits = int(type.removeprefix("hqq"))
    words, scales, zeros = quantizers.encode_hqq(values, bits)
    parts = {
        "weight": make_tensor("U8", list(words.shape), words),
        "scales": make_tensor("F32", list(scales.shape), scales),
        "zeros": make_tensor("F32", list(zeros.shape), zeros),
        "shape": make_shape_field(shape),
        "bits": make_u8(bits),
        "group_size": make_u32(quantizers.GROUP_SIZE),
        "axis": make_u8(0),
        "optimization_steps": make_u32(0),
        "round_zeros": make_u8(0),
        "channel_wise": make_u8(1),
    }
    return Layer(HQQ, parts)


def make_fp8_layer(values: Array, shape: list[int], _: str) -> Layer:
    codes, scale = quantizers.encode_fp8(values)
    parts = {
        "weight": Tensor("F8_E4M3", shape, codes.astype(np.uint8).tobytes()),
        "dequant_w_scale": make_tensor("F32", [], scale),
        "dequant_x_scale": make_tensor("F32", [], scale),
        "quant_scale": make_tensor("F32", [], 1 / scale),
        "dtype": make_u32(9),
    }
    return Layer(FP8, parts)


def make_afq_layer(values: Array, shape: list[int], type: str) -> Layer:
    bits = int(type.removeprefix("afq"))
    stream, scales, biases = quantizers.encode_afq(values, bits)
    *outer_shape, row_length = shape
    groups_shape = [*outer_shape, row_length // quantizers.GROUP_SIZE]
    parts = {
        "weight": Tensor("U32", [*outer_shape, row_length * bits // 32], stream),
        "scales": make_tensor("F32", groups_shape, scales),
        "biases": make_tensor("F32", groups_shape, biases),
        "bits": make_u8(bits),
        "group_size": make_u8(quantizers.GROUP_SIZE),
    }
    return Layer(AFQ, parts)


def make_f8q8_layer(values: Array, shape: list[int], _: str) -> Layer:
    data = quantizers.encode_f8q8(values)
    parts = {
        "num_blocks": make_u32(len(data) // 33),
        "shape": make_shape_field(shape),
        "weight": Tensor("U8", [len(data)], data),
    }
    return Layer(F8Q8, parts)


def make_mxfp4_layer(values: Array, shape: list[int], _: str) -> Layer:
    exponents, codes = quantizers.quantize_mxfp4(values)
    *outer_shape, row_length = shape
    parts = {
        "weight": Tensor("U8", [*outer_shape, row_length // 2], quantizers.pack_stream(codes, 4)),
        "scales": make_tensor("U8", [*outer_shape, row_length // 32], exponents),
    }
    return Layer(MXFP4, parts)


LAYER_MAKERS = {
    **dict.fromkeys(quantizers.GGML_ENCODERS, make_ggml_layer),
    **dict.fromkeys(("hqq4", "hqq8"), make_hqq_layer),
    **dict.fromkeys(("afq2", "afq3", "afq4", "afq6", "afq8"), make_afq_layer),
    "fp8": make_fp8_layer,
    "f8q8": make_f8q8_layer,
    "mxfp4": make_mxfp4_layer,
}


def make_layer(asked: Asked) -> Layer:
    source, type = read_source(asked), asked["type"]
    check_fits_u32(source.shape)
    if type not in LAYER_MAKERS:
        return Layer(UNQUANT, {"weight": make_dense(asked)})
    return LAYER_MAKERS[type](read_finite_values(source), source.shape, type)


# records.md

# The version that brought each kind and each dtype, where that is not the first.
KIND_VERSIONS = {FP8: (0, 1, 2), AFQ: (0, 1, 3), F8Q8: (0, 2, 0), MXFP4: (0, 2, 0)}
DTYPE_VERSIONS = {"I16": (0, 1, 1), "F8_E4M3": (0, 1, 2)}


def pack_u32(number: int) -> bytes:
    return struct.pack("<I", number)


def pack_tensor_record(tensor: Tensor, version: Version) -> bytes:
    require(tensor.dtype in RECORD_DTYPES, "type-known")
    require(version >= DTYPE_VERSIONS.get(tensor.dtype, ()), "version-holds")
    head = pack_u32(len(tensor.data)) + pack_u32(RECORD_DTYPES.index(tensor.dtype))
    sizes = b"".join(pack_u32(size) for size in tensor.shape)
    return head + pack_u32(len(tensor.shape)) + sizes + tensor.data


def pack_record(layer: Layer, bias: Tensor | None, version: Version) -> bytes:
    require(version >= KIND_VERSIONS.get(layer.kind, ()), "version-holds")
    major, minor, patch = version
    record = struct.pack("<BBHB", patch, minor, major, layer.kind)
    if layer.kind == GGML:
        record += pack_u32(len(layer.parts["weight"].data))
    record += bytes([bias is not None])
    for name, part in layer.parts.items():
        if name == "shape":
            record += pack_u32(part.shape[0]) + part.data
        elif name in ("weight", "scales", "zeros", "biases") and layer.kind not in (GGML, F8Q8):
            record += pack_tensor_record(part, version)
        else:
            record += part.data
    if bias is not None:
        record += pack_tensor_record(bias, version)
    return record


# container.md


def make_layer_entries(key: str, layer: Layer, bias: Tensor | None) -> dict[str, Tensor]:
    entries = {f"{key}.weight.format": make_u8(layer.kind)}
    for name, part in layer.parts.items():
        entries[f"{key}.weight" if name == "weight" else f"{key}.weight.{name}"] = part
    if bias is not None:
        entries[f"{key}.bias"] = bias
    return entries


def pack_uqff(request: dict[str, Any]) -> bytes:
    major, minor, patch = version = tuple(int(part) for part in request["version"].split("."))
    tensors, entries = request["tensors"], {}
    for key in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        layer = make_layer(tensors[f"{key}.weight"])
        bias = make_dense(tensors[f"{key}.bias"]) if f"{key}.bias" in tensors else None
        if major == 0:
            record = pack_record(layer, bias, version)
            entries[key] = Tensor("U8", [len(record)], record)
        else:
            entries.update(make_layer_entries(key, layer, bias))
    if major == 1:
        entries["uqff.version.major"] = make_u32(major)
        entries["uqff.version.minor"] = make_u32(minor)
        entries["uqff.version.patch"] = make_u32(patch)
    return pack_safetensors(entries, request["metadata"])


# gguf.md

GGUF_ALIGNMENT = 32
GGUF_PLAIN_TYPES = {"f32": 0, "f16": 1, "i8": 24, "i16": 25, "i32": 26, "i64": 27, "f64": 28}
GGUF_PLAIN_TYPES |= {"bf16": 30}
GGUF_VALUE_TYPES = "u8 i8 u16 i16 u32 i32 f32 bool str array u64 i64 f64"  # by their codes


def pack_u64(number: int) -> bytes:
    return struct.pack("<Q", number)


def pack_string(text: str) -> bytes:
    data = text.encode()
    return pack_u64(len(data)) + data


def pack_value_type(type: str) -> bytes:
    return pack_u32(GGUF_VALUE_TYPES.split().index(type))


def pack_value(type: str, spelled: Any) -> bytes:
    """Pack a value that is no array, given as a listing spells it."""
    if type == "str":
        return pack_string(spelled)
    number = struct.unpack(">d", bytes.fromhex(spelled)) if type.startswith("f") else int(spelled)
    return np.array(number, NUMPY_DTYPES[type.upper()]).tobytes()


def pack_key(name: str, key: dict[str, Any]) -> bytes:
    head = pack_string(name) + pack_value_type(key["type"])
    if key["type"] != "array":
        return head + pack_value(key["type"], key["value"])
    items = b"".join(pack_value(key["items"], item) for item in key["value"])
    return head + pack_value_type(key["items"]) + pack_u64(len(key["value"])) + items


def make_gguf_payload(asked: Asked) -> tuple[int, bytes]:
    """Return the code of a tensor's type, and its payload."""
    type = asked["type"]
    if type in GGUF_PLAIN_TYPES:
        return GGUF_PLAIN_TYPES[type], make_dense(asked).data
    values = read_finite_values(read_source(asked))
    if type == "mxfp4":
        exponents, codes = quantizers.quantize_mxfp4(values)
        return 39, quantizers.join_fields(exponents, quantizers.pack_field(codes, 4, 16))
    return quantizers.encode_ggml(values, int(asked["shape"][-1]), type)


def pad_for_gguf(data: bytes) -> bytes:
    return data + bytes(-len(data) % GGUF_ALIGNMENT)


def pack_gguf(request: dict[str, Any]) -> bytes:
    keys, tensors = request["metadata"], request["tensors"]
    header = b"GGUF" + pack_u32(3) + pack_u64(len(tensors)) + pack_u64(len(keys))
    header += b"".join(pack_key(name, key) for name, key in keys.items())
    payloads = b""
    for name, asked in tensors.items():
        code, payload = make_gguf_payload(asked)
        dimensions = [pack_u64(int(size)) for size in reversed(asked["shape"])]
        header += pack_string(name) + pack_u32(len(dimensions)) + b"".join(dimensions)
        header += pack_u32(code) + pack_u64(len(payloads))
        payloads += pad_for_gguf(payload)
    return pad_for_gguf(header) + payloads


# conformance.md


def write_request(request: dict[str, Any], folder: Path) -> None:
    if request.get("format") == "gguf":
        (folder / "model.gguf").write_bytes(pack_gguf(request))
    elif request["version"]:
        (folder / "model-0.uqff").write_bytes(pack_uqff(request))
    else:
        entries = {name: make_dense(asked) for name, asked in request["tensors"].items()}
        (folder / "model.safetensors").write_bytes(pack_safetensors(entries, request["metadata"]))


def answer_call(arguments: Sequence[str]) -> Answer:
    """Answer the call `features` or `encode`."""
    if arguments[0] == "features":
        return {"features": FEATURES.split(), "without": ["decode"], "strict": True, "serve": True}
    _, request, folder = arguments
    try:
        with np.errstate(all="ignore"):
            write_request(json.loads(Path(request).read_bytes()), Path(folder))
    except RefusalError as refusal:
        rule = str(refusal)
        return {"verdict": VERDICTS.get(rule, "invalid"), "rule": rule}
    return {"verdict": "valid"}


if __name__ == "__main__":
    run_command(answer_call)

"""A reader of safetensors and UQFF that follows the pages of this folder and needs only numpy.

It shows that the pages are enough, and favours being short over being quick. This file reads the containers, and
minimal_values.py beside it the numbers. To run it through the cases:

    uqff conformance --command "python spec/minimal_reader.py"
"""

import hashlib
import io
import json
import math
import re
import struct
import sys
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from minimal_values import (
    BITS,
    INVALID,
    MALFORMED,
    UNSUPPORTED,
    Layer,
    RefusalError,
    Shape,
    Tensor,
    layer_tensors,
    numbers,
    require,
)

FEATURES = ["safetensors", "shards", "uqff-0", "uqff-1", "float8", "sub-byte"]
KINDS = ["ggml", "unquant", "hqq", "fp8", "afq", "f8q8", "mxfp4"]


# safetensors.md: the file and its shards


def parse_json(text: bytes) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        require(len(dict(pairs)) == len(pairs), MALFORMED, "json-unique-keys")
        return dict(pairs)

    def integer(digits: str) -> float:
        return -0.0 if digits == "-0" else int(digits)

    try:
        value = json.loads(text.decode(), object_pairs_hook=unique, parse_int=integer, parse_constant=int)
        json.dumps(value, ensure_ascii=False).encode()  # fails on half of a surrogate pair
    except ValueError:
        value = None
    require(isinstance(value, dict), MALFORMED, "json-valid")
    return dict(value)


def unsigned(value: Any) -> bool:
    return isinstance(value, list) and all(type(number) is int and 0 <= number < 2**64 for number in value)


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    require(path.is_file(), INVALID, "shards-complete")
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    is_model = content and content[8:].lstrip()[:1] in (b"", b"{")
    if not is_model or len(content) < start:
        require(not re.match(rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF", content), UNSUPPORTED, "format-known")
    require(is_model, MALFORMED, "file-is-model")
    require(len(content) >= start, MALFORMED, "header-in-bounds")
    header, payload = parse_json(content[8:start]), content[start:]
    metadata = header.pop("__metadata__", None)
    strings = isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    require(metadata is None or strings, MALFORMED, "metadata-strings")
    entries = {}
    for name, entry in header.items():
        require(isinstance(entry, dict), MALFORMED, "entry-fields")
        dtype, shape, offsets = map(entry.get, ("dtype", "shape", "data_offsets"))
        sound = isinstance(dtype, str) and unsigned(shape) and unsigned(offsets) and len(offsets) == 2
        require(sound, MALFORMED, "entry-fields")
        require(dtype in BITS, UNSUPPORTED, "type-known")
        require(math.prod(shape) * BITS[dtype] == 8 * (offsets[1] - offsets[0]), INVALID, "entry-size")
        entries[name] = Tensor(dtype, tuple(shape), payload[offsets[0] : offsets[1]])
    position = 0
    for begin, end in sorted(entry["data_offsets"] for entry in header.values()):
        require(begin == position, INVALID, "payloads-tile")
        position = end
    require(len(payload) <= position, INVALID, "payloads-tile")
    require(len(payload) >= position, MALFORMED, "data-in-bounds")
    return entries, metadata or {}


VERSION_ENTRIES = [f"uqff.version.{part}" for part in ("major", "minor", "patch")]


def merge(shards: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for name, tensor in (item for shard in shards for item in shard.items()):
        require(name not in merged or name in VERSION_ENTRIES, INVALID, "names-unique")
        require(merged.setdefault(name, tensor) == tensor, INVALID, "version-entries")
    return merged


def read_checkpoint(folder: Path, stem: str, listing: dict[str, Any]) -> dict[str, Tensor]:
    single, index, weight_map = f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json", None
    if (folder / single).exists():
        names = [single]
        listing["warnings"] += ["index-shadowed"] * index.exists()
    elif index.exists():
        fields = parse_json(index.read_bytes())
        weight_map = fields.get("weight_map")
        require(
            isinstance(weight_map, dict) and isinstance(fields.get("metadata", {}), dict), MALFORMED, "index-fields"
        )
        names = list(fields["weight_map"].values())
        for name in names:
            require(isinstance(name, str) and name and name.isprintable(), INVALID, "name-in-folder")
            require(
                not PureWindowsPath(name).anchor and ".." not in re.split(r"[/\\]", name), INVALID, "name-in-folder"
            )
    else:
        count = next(folder.glob(f"{stem}-*-of-*.safetensors")).stem.rpartition("-")[2]
        names = [f"{stem}-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)]
    files = {name: read_file(folder / name) for name in dict.fromkeys(names)}
    tensors = merge([entries for entries, _ in files.values()])
    holders = {tensor: name for name, (entries, _) in files.items() for tensor in entries}
    require(weight_map in (None, holders), INVALID, "index-matches")
    pairs = {pair for _, metadata in files.values() for pair in metadata.items()}
    listing["metadata"] = {key: value for key, value in pairs if sum(key == other for other, _ in pairs) == 1}
    return tensors


# records.md and container.md. These are a record's fields; 1.x has the same, without has_bias and data_length.

FIELDS = [
    "data_length:U32 has_bias:U8 dtype:U32 shape:shape weight:data",
    "has_bias:U8 weight:tensor",
    "has_bias:U8 weight:tensor scales:tensor zeros:tensor shape:shape bits:U8 group_size:U32 axis:U8 "
    "optimization_steps:U32 round_zeros:U8 channel_wise:U8",
    "has_bias:U8 weight:tensor dequant_w_scale:f32 dequant_x_scale:f32 quant_scale:f32 dtype:U32",
    "has_bias:U8 weight:tensor scales:tensor biases:tensor bits:U8 group_size:U8",
    "has_bias:U8 num_blocks:U32 shape:shape weight:data",
    "has_bias:U8 weight:tensor scales:tensor",
]
DTYPE_CODES = ["U8", "U32", "I32", "I64", "F16", "BF16", "F32", "F64", "I16", "F8_E4M3"]


def fields_of(kind: int) -> dict[str, str]:
    require(kind < len(FIELDS), UNSUPPORTED, "type-known")
    return dict(field.split(":") for field in FIELDS[kind].split())


def read_record(key: str, record: bytes, warnings: list[str]) -> tuple[Shape, dict[str, Tensor]]:
    source, layer = io.BytesIO(record), Layer()

    def take(nbytes: int) -> bytes:
        require(nbytes <= len(record) - source.tell(), MALFORMED, "record-complete")
        return source.read(nbytes)

    def get(form: str) -> Any:
        if form == "shape":
            return tuple(get("U32") for _ in range(get("U32")))
        if form == "f32":
            return Tensor("F32", (), take(4))
        if form == "data":
            data = take(layer["data_length"] if "data_length" in layer else 33 * layer["num_blocks"])
            return Tensor("U8", (len(data),), data)
        if form == "tensor":
            nbytes, code, shape = get("U32"), get("U32"), get("shape")
            require(code < len(DTYPE_CODES), UNSUPPORTED, "type-known")
            require(8 * nbytes == math.prod(shape) * BITS[DTYPE_CODES[code]], INVALID, "payload-length")
            return Tensor(DTYPE_CODES[code], shape, take(nbytes))
        return int.from_bytes(take(BITS[form] // 8), "little")

    patch, minor, major = get("U8"), get("U8"), get("U16")
    require(major == 0, UNSUPPORTED, "version-major")
    kind = get("U8")
    for name, form in fields_of(kind).items():
        layer[name] = get(form)
    bias = get("tensor") if layer["has_bias"] else None
    warnings += ["record-minor"] * (minor > 2) + ["record-fills-entry"] * (source.tell() < len(record))
    return (major, minor, patch), layer_tensors(key, kind, layer, bias)


def read_records(entries: dict[str, Tensor], warnings: list[str]) -> tuple[Shape, dict[str, Tensor]]:
    for name, entry in entries.items():
        require(name == str(int(name)) and entry.dtype == "U8" and len(entry.shape) == 1, INVALID, "record-entry")
    require(set(map(int, entries)) == set(range(len(entries))), INVALID, "records-contiguous")
    records = [read_record(name, entry.data, warnings) for name, entry in entries.items()]
    warnings.append("records-named")  # this reader knows no architecture
    return max(version for version, _ in records), merge([tensors for _, tensors in records])


def field_value(entry: Tensor | None, form: str, rule: str) -> Any:
    expected = ("U32", 1) if form == "shape" else (form, 0)
    if entry is None or (entry.dtype, len(entry.shape)) != expected:
        raise RefusalError(INVALID, rule)
    values = numbers(entry.dtype, entry.data).tolist()
    return tuple(values) if form == "shape" else values[0]


def read_layers(entries: dict[str, Tensor]) -> tuple[Shape, dict[str, Tensor]]:
    major, minor, patch = (field_value(entries.pop(name, None), "U32", "version-entries") for name in VERSION_ENTRIES)
    require(major == 1, UNSUPPORTED, "version-major")
    require(minor <= 2, UNSUPPORTED, "version-minor")
    layers: dict[str, Layer] = {}
    for name in list(entries):
        if match := re.fullmatch(r"(?s)(.+)\.weight(?:\.([^.]*))?", name):
            layers.setdefault(match[1], {})[match[2] or "weight"] = entries.pop(name)
    for key, layer in layers.items():
        require("format" in layer, INVALID, "layer-entries")
        kind = field_value(layer.pop("format"), "U8", "layer-fields")
        forms = {name: form for name, form in fields_of(kind).items() if name not in ("has_bias", "data_length")}
        require(layer.keys() == forms.keys(), INVALID, "layer-entries")
        for name, form in forms.items():
            if form in ("U8", "U32", "shape"):
                layer[name] = field_value(layer[name], form, "layer-fields")
        entries |= layer_tensors(key, kind, layer, entries.get(f"{key}.bias"))
    return (major, minor, patch), entries


# folder.md


def read_export(folder: Path, stem: str, listing: dict[str, Any]) -> dict[str, Tensor]:
    paths = [folder / f"{stem}.uqff"]
    if present := {int(path.stem.rpartition("-")[2]): path for path in folder.glob(f"{stem}-*.uqff")}:
        claimed = [int(read_file(path)[1].get("uqff.shard_count", 0)) for path in present.values()]
        paths = [folder / f"{stem}-{number}.uqff" for number in range(max(max(present) + 1, *claimed))]
    entries = merge([read_file(path)[0] for path in paths])
    numbered = entries and all(re.fullmatch("[0-9]+", name) for name in entries)
    version, tensors = read_records(entries, listing["warnings"]) if numbered else read_layers(entries)
    listing["version"] = ".".join(map(str, version))
    residual = folder / "residual.safetensors"
    return (read_file(residual)[0] if residual.exists() else {}) | tensors


def read_folder(folder: Path, file: str | None, listing: dict[str, Any]) -> dict[str, Tensor]:
    names = [file] if file else [path.name for path in folder.iterdir() if path.name != "residual.safetensors"]
    patterns = r"(.+?)(-0|-[1-9]\d*)?\.uqff", r"(.+?)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    exports, others = ({match[1] for name in names if (match := re.fullmatch(p, name))} for p in patterns)
    require(stems := exports or others & {"model"} or others, INVALID, "shards-complete")
    require(len(stems) == 1, INVALID, "folder-one-model")
    return (read_export if exports else read_checkpoint)(folder, min(stems), listing)


# conformance.md


def describe(tensor: Tensor) -> dict[str, Any]:
    form = ">d" if tensor.dtype == "F64" else ">f"
    first = numbers(tensor.dtype, tensor.data)[:16].tolist()
    return {
        "type": tensor.quantized or tensor.dtype.lower(),
        "shape": list(map(str, tensor.shape)),
        "sha256": hashlib.sha256(tensor.data).hexdigest(),
        "values": " ".join(str(x) if isinstance(x, int) or x != x else struct.pack(form, x).hex() for x in first),
    }


def answer(arguments: Sequence[str]) -> tuple[int, str]:
    if arguments[0] == "features":
        return 0, json.dumps({"features": FEATURES + KINDS, "strict": True})
    listing: dict[str, Any] = {"verdict": "valid", "warnings": []}
    options = dict(pair.split("=", 1) for pair in arguments[2:])
    try:
        tensors = read_folder(Path(arguments[1]), options.get("file"), listing)
    except RefusalError as refusal:
        return 1, json.dumps(dict(zip(("verdict", "rule"), refusal.args, strict=True)))
    return 0, json.dumps(listing | {"tensors": {name: describe(tensor) for name, tensor in tensors.items()}})


if __name__ == "__main__":
    status, output = answer(sys.argv[1:])
    print(output)
    sys.exit(status)

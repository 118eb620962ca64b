"""A reader of safetensors and UQFF, written from the pages of this folder, with numpy alone.

It shows that the pages are enough, and favours being short over being quick. This file reads the containers, and
minimal_values.py beside it the layers and numbers. To run it through the cases:

    uqff conformance --command "python spec/minimal_reader.py"
"""

import hashlib
import json
import re
import sys
from collections import Counter, defaultdict
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from minimal_values import (
    BITS,
    F8Q8,
    GGML,
    Parts,
    RefusalError,
    Tensor,
    elements,
    layer,
    need,
    parts_of,
)

FEATURES = "safetensors shards uqff-0 uqff-1 float8 sub-byte ggml unquant hqq fp8 afq f8q8 mxfp4"
# Every other rule here has the verdict "invalid".
VERDICTS = {
    "malformed": "file-is-model header-in-bounds json-valid json-unique-keys metadata-strings entry-fields "
    "data-in-bounds index-fields record-complete",
    "unsupported": "format-known type-known version-major version-minor hqq-axis",
}
FOREIGN = rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|lmgg|fmgg|tjgg"
RECORD_DTYPES = ["U8", "U32", "I32", "I64", "F16", "BF16", "F32", "F64", "I16", "F8_E4M3"]
VERSION_NAMES = [f"uqff.version.{part}" for part in ("major", "minor", "patch")]
FP8_SCALES = ("dequant_w_scale", "dequant_x_scale", "quant_scale")

Version = tuple[int, ...]


# safetensors.md


def parse_json(text: bytes) -> dict[str, Any]:
    """One JSON object, in which `-0` is no integer."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        need(len(dict(pairs)) == len(pairs), "json-unique-keys")
        return dict(pairs)

    try:
        found = json.loads(
            text.decode(),
            object_pairs_hook=unique,
            parse_int=lambda digits: float(digits) if digits[0] == "-" else int(digits),
            parse_constant=lambda _: need(False, "json-valid"),
        )
        json.dumps(found, ensure_ascii=False).encode()  # Fails on half of a surrogate pair.
    except (ValueError, RecursionError):
        raise RefusalError("json-valid") from None
    need(isinstance(found, dict), "json-valid")
    return dict(found)


def are_sizes(sizes: object) -> bool:
    """Whether this is a list of unsigned 64-bit integers."""
    return isinstance(sizes, list) and all(type(size) is int and size < 2**64 for size in sizes)


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The entries of a safetensors file in the order of their payloads, and its metadata."""
    need(path.is_file(), "shards-complete")
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    is_model = data and data[8:].lstrip(b" \t\r\n")[:1] in (b"", b"{")
    need((is_model and start <= len(data)) or not re.match(FOREIGN, data), "format-known")
    need(is_model, "file-is-model")
    need(start <= len(data), "header-in-bounds")
    header = parse_json(data[8:start])
    metadata = header.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    need(
        isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values()),
        "metadata-strings",
    )
    for entry in header.values():
        need(isinstance(entry, dict) and isinstance(entry.get("dtype"), str), "entry-fields")
        offsets = entry.get("data_offsets")
        need(
            are_sizes(entry.get("shape")) and are_sizes(offsets) and len(offsets) == 2,
            "entry-fields",
        )
        need(entry["dtype"] in BITS, "type-known")
        need(
            prod(entry["shape"]) * BITS[entry["dtype"]] == 8 * (offsets[1] - offsets[0]),
            "entry-size",
        )
    entries, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        need(entry["data_offsets"][0] == end, "payloads-tile")
        first, end = entry["data_offsets"]
        entries[name] = Tensor(entry["dtype"], entry["shape"], data[start + first : start + end])
    need(start + end <= len(data), "data-in-bounds")
    need(start + end == len(data), "payloads-tile")
    return entries, metadata


def read_index(path: Path) -> dict[str, str]:
    """The file name of each tensor."""
    index = parse_json(path.read_bytes())
    need(
        isinstance(index.get("weight_map"), dict)
        and isinstance(index.get("metadata"), dict | None),
        "index-fields",
    )
    for name in index["weight_map"].values():
        need(isinstance(name, str), "name-in-folder")
        outside = re.search(
            r"^$|^[/\\]|^[A-Za-z]:|[\x00-\x1f\x7f-\x9f]|(^|[/\\])\.\.($|[/\\])", name
        )
        need(not outside, "name-in-folder")
    return dict(index["weight_map"])


# records.md


class Record:
    """A cursor in one entry."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, length: int) -> bytes:
        """The next bytes."""
        self.at += length
        need(self.at <= len(self.data), "record-complete")
        return self.data[self.at - length : self.at]

    def number(self, dtype: str = "U32") -> int:
        """An unsigned integer."""
        return int.from_bytes(self.take(BITS[dtype] // 8), "little")

    def shape(self) -> list[int]:
        """A rank and its sizes."""
        return [self.number() for _ in range(self.number())]

    def tensor(self) -> Tensor:
        """A tensor record."""
        length, code, shape = self.number(), self.number(), self.shape()
        need(code < len(RECORD_DTYPES), "type-known")
        tensor = Tensor(RECORD_DTYPES[code], shape, self.take(length))
        need(8 * length == prod(shape) * BITS[tensor.dtype], "payload-length")
        return tensor

    def layer(self, key: str) -> tuple[Version, dict[str, Tensor]]:
        """A layer record: its version and its tensors."""
        patch, minor, major = self.number("U8"), self.number("U8"), self.number("U16")
        need(major == 0, "version-major")
        kind = self.number("U8")
        forms = parts_of(kind)
        length = self.number() if kind == GGML else 0
        has_bias = self.number("U8")
        parts: Parts = {}
        for name, form in forms.items():
            if form:
                parts[name] = self.shape() if form == "shape" else self.number(form)
            elif name in FP8_SCALES:
                parts[name] = Tensor("F32", [], self.take(4))
            elif kind in (GGML, F8Q8):
                data = self.take(length if kind == GGML else 33 * parts["num_blocks"])
                parts[name] = Tensor("U8", [len(data)], data)
            else:
                parts[name] = self.tensor()
        return (major, minor, patch), layer(key, kind, parts, self.tensor() if has_bias else None)


def read_records(
    entries: dict[str, Tensor], warnings: set[str]
) -> tuple[Version, dict[str, Tensor]]:
    """The version and the tensors of a 0.x set."""
    for name, entry in entries.items():
        need(
            re.fullmatch("0|[1-9][0-9]*", name) and entry.dtype == "U8" and len(entry.shape) == 1,
            "record-entry",
        )
    need(set(entries) == set(map(str, range(len(entries)))), "records-contiguous")
    warnings.add("records-named")
    highest: Version = ()
    tensors = {}
    for name, entry in entries.items():
        record = Record(entry.data)
        version, found = record.layer(name)
        if version[1] > 2:
            warnings.add("record-minor")
        if record.at < len(entry.data):
            warnings.add("record-fills-entry")
        highest = max(highest, version)
        tensors.update(found)
    return highest, tensors


# container.md


def field(entry: Tensor, form: str, rule: str = "layer-fields") -> Any:
    """The number of a scalar, or the sizes of a shape."""
    need((entry.dtype, len(entry.shape)) == (("U32", 1) if form == "shape" else (form, 0)), rule)
    numbers = elements(entry.dtype, entry.data).tolist()
    return numbers if form == "shape" else numbers[0]


def read_layers(entries: dict[str, Tensor]) -> tuple[Version, dict[str, Tensor]]:
    """The version and the tensors of a 1.x set."""
    need(all(name in entries for name in VERSION_NAMES), "version-entries")
    version = tuple(field(entries.pop(name), "U32", "version-entries") for name in VERSION_NAMES)
    need(version[0] == 1, "version-major")
    need(version[1] <= 2, "version-minor")
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in list(entries):
        if match := re.fullmatch(r"(.*)\.weight(?:\.([^.]*))?", name, re.DOTALL):
            layers[match[1]]["weight" if match[2] is None else match[2]] = entries.pop(name)
    for key, found in layers.items():
        need("format" in found, "layer-entries")
        kind = field(found.pop("format"), "U8")
        forms = parts_of(kind)
        need(set(found) == set(forms), "layer-entries")
        parts = {
            name: field(found[name], form) if form else found[name] for name, form in forms.items()
        }
        entries.update(layer(key, kind, parts, entries.get(f"{key}.bias")))
    return version, entries


# folder.md


def stem_of(name: str) -> str:
    """What the names of a set's files share, with the suffix."""
    name = re.sub(r"-(0|[1-9][0-9]*)\.uqff$", "-.uqff", name)
    return re.sub(r"(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?$", ".safetensors", name)


def find_set(
    folder: Path, file: str | None, warnings: set[str]
) -> tuple[list[str], dict[str, str] | None]:
    """The file names of the model's set, and its index if it has one."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    stems = {stem_of(name) for name in ([file] if file else names)}
    sets = {stem for stem in stems if stem.endswith(".uqff")}
    need(file or sets or "residual.safetensors" not in stems, "shards-complete")
    sets = (
        sets
        or stems & {"model.safetensors"}
        or {stem for stem in stems if file or stem.endswith(".safetensors")}
    )
    need(len(sets) == 1, "folder-one-model")
    stem = sets.pop()
    members = [name for name in names if stem_of(name) == stem]
    index = f"{stem}.index.json"
    if stem in names:
        if index in names:
            warnings.add("index-shadowed")
        return [stem], None
    if index in names:
        places = read_index(folder / index)
        return sorted(set(places.values())), places
    if stem.endswith(".uqff"):
        if file or len(members) == 1:
            entries, metadata = read_file(folder / (name := file or members[0]))
            is_first = {"0", VERSION_NAMES[0]} & set(
                entries
            ) and f"{stem.removesuffix('.uqff')}0.uqff" not in names
            if metadata.get("uqff.shard_count", "1" if is_first else "") == "1":
                return [name], None
        return [f"{stem.removesuffix('.uqff')}{n}.uqff" for n in range(len(members))], None
    count, base = (
        int(members[0].removesuffix(".safetensors")[-5:]),
        stem.removesuffix(".safetensors"),
    )
    return [f"{base}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)], None


def decode(folder: Path, file: str | None) -> dict[str, object]:
    """The listing of the model in a folder."""
    warnings: set[str] = set()
    names, index = find_set(folder, file, warnings)
    tensors: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    pairs: set[tuple[str, str]] = set()
    for name in names:
        entries, metadata = read_file(folder / name)
        for key, entry in entries.items():
            need(key in VERSION_NAMES or key not in tensors, "names-unique")
            need(tensors.setdefault(key, entry) == entry, "version-entries")
            places[key] = name
        pairs.update(metadata.items())
    need(index is None or index == places, "index-matches")
    is_uqff = any(name.endswith(".uqff") for name in names)
    version: Version = ()
    if tensors and all(re.fullmatch("[0-9]+", key) for key in tensors):
        if is_uqff or re.match(
            rb"(?s).[\x01-\x09]\x00\x00[\x00-\x06]", next(iter(tensors.values())).data
        ):
            version, tensors = read_records(tensors, warnings)
    elif is_uqff or any(key in VERSION_NAMES or key.endswith(".weight.format") for key in tensors):
        version, tensors = read_layers(tensors)
    if version:
        counts = {text for key, text in pairs if key == "uqff.shard_count"}
        need(version[0] == 0 or counts <= {"1", str(len(names))}, "shards-complete")
        if (folder / "residual.safetensors").exists():
            entries, metadata = read_file(folder / "residual.safetensors")
            tensors = entries | tensors
            pairs.update(metadata.items())
        else:
            need(not (folder / "config.json").exists(), "residual-present")
    texts = Counter(key for key, _ in pairs)
    return {
        "verdict": "valid",
        "version": ".".join(map(str, version)),
        "metadata": {key: text for key, text in sorted(pairs) if texts[key] == 1},
        "warnings": sorted(warnings),
        "tensors": {name: listed(tensor) for name, tensor in tensors.items()},
    }


# conformance.md


def listed(tensor: Tensor) -> dict[str, object]:
    """One tensor of a listing."""
    first = elements(tensor.dtype, tensor.data)[:16]
    if first.dtype.kind == "f":
        form = ">f8" if tensor.dtype == "F64" else ">f4"
        words = [
            "nan" if np.isnan(number) else np.array(number, form).tobytes().hex()
            for number in first
        ]
    else:
        words = [str(number) for number in first]
    return {
        "type": tensor.quantized or tensor.dtype.lower(),
        "shape": [str(size) for size in tensor.shape],
        "sha256": hashlib.sha256(tensor.data).hexdigest(),
        "values": " ".join(words),
    }


def answer(call: str, *arguments: str) -> tuple[int, dict[str, object]]:
    """The exit status and the output of one call."""
    if call == "features":
        return 0, {"features": FEATURES.split(), "strict": True}
    options = dict(option.split("=", 1) for option in arguments[1:])
    try:
        with np.errstate(all="ignore"):
            return 0, decode(Path(arguments[0]), options.get("file"))
    except RefusalError as refusal:
        rule = str(refusal)
        verdict = next(
            (word for word, rules in VERDICTS.items() if rule in rules.split()), "invalid"
        )
        return 1, {"verdict": verdict, "rule": rule, "message": f"The model breaks {rule}."}


if __name__ == "__main__":
    status, output = answer(*sys.argv[1:])
    print(json.dumps(output))
    sys.exit(status)

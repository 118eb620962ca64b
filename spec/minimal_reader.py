"""A reader of safetensors and UQFF, written from the pages of this folder, with numpy alone.

It shows that the pages are enough, and it favours being plain over being quick. This file finds
and reads a model's files. minimal_layers.py reads the layers in them, and minimal_values.py the
numbers. To take it through the cases:

    uqff conformance --command "python spec/minimal_reader.py"
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from minimal_layers import VERSION_ENTRIES, Tensors, Version, read_layers, read_records
from minimal_values import BITS, RefusalError, Tensor, read_elements, require
from protocol import Answer, describe_tensor, run_command

FEATURES = "safetensors shards uqff-0 uqff-1 float8 sub-byte ggml unquant hqq fp8 afq f8q8 mxfp4"
# The verdict of each rule for which it is not "invalid".
VERDICTS = {
    "file-is-model": "malformed",
    "header-in-bounds": "malformed",
    "json-valid": "malformed",
    "json-unique-keys": "malformed",
    "metadata-strings": "malformed",
    "entry-fields": "malformed",
    "data-in-bounds": "malformed",
    "index-fields": "malformed",
    "record-complete": "malformed",
    "format-known": "unsupported",
    "type-known": "unsupported",
    "version-major": "unsupported",
    "version-minor": "unsupported",
    "hqq-axis": "unsupported",
}
OTHER_FORMATS = re.compile(
    rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ"
    rb"|lmgg|fmgg|tjgg"
)
# A version word of the major 0 and a minor from 1 to 9, and then a known kind of layer.
RECORD_START = re.compile(rb".[\x01-\x09]\x00\x00[\x00-\x06]", re.DOTALL)
RESIDUAL = "residual.safetensors"

Metadata = dict[str, str]


# safetensors.md


def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    require(len(dict(pairs)) == len(pairs), "json-unique-keys")
    return dict(pairs)


def parse_integer(digits: str) -> int | float:
    """Parse a JSON integer. One with a minus sign becomes a float, so that -0 is no size."""
    return float(digits) if digits.startswith("-") else int(digits)


def parse_json_object(text: bytes) -> dict[str, Any]:
    try:
        parsed: dict[str, Any] = json.loads(
            text.decode(),
            object_pairs_hook=make_object,
            parse_int=parse_integer,
            parse_constant=lambda _: require(False, "json-valid"),
        )
        json.dumps(parsed, ensure_ascii=False).encode()  # fails on half of a surrogate pair
    except (ValueError, RecursionError):
        raise RefusalError("json-valid") from None
    require(isinstance(parsed, dict), "json-valid")
    return parsed


def check_sizes(sizes: Any) -> None:
    """Check that this is a list of unsigned 64-bit integers."""
    require(isinstance(sizes, list), "entry-fields")
    require(all(type(size) is int and size < 2**64 for size in sizes), "entry-fields")


def check_entry(entry: Any) -> None:
    require(isinstance(entry, dict) and isinstance(entry.get("dtype"), str), "entry-fields")
    check_sizes(entry.get("shape"))
    check_sizes(entry.get("data_offsets"))
    require(len(entry["data_offsets"]) == 2, "entry-fields")
    require(entry["dtype"] in BITS, "type-known")
    start, end = entry["data_offsets"]
    require(prod(entry["shape"]) * BITS[entry["dtype"]] == 8 * (end - start), "entry-size")


def split_file(content: bytes) -> tuple[bytes, bytes]:
    """Return the header of a safetensors file, and its payloads."""
    header_end = 8 + int.from_bytes(content[:8], "little")
    first_character = content[8:].lstrip(b" \t\r\n")[:1]
    looks_like_model = content and first_character in (b"", b"{")
    has_whole_header = header_end <= len(content)
    if not (looks_like_model and has_whole_header):
        require(not OTHER_FORMATS.match(content), "format-known")
    require(looks_like_model, "file-is-model")
    require(has_whole_header, "header-in-bounds")
    return content[8:header_end], content[header_end:]


def read_safetensors(path: Path) -> tuple[Tensors, Metadata]:
    """Return the entries of a file in the order of their payloads, and its metadata."""
    require(path.is_file(), "shards-complete")
    header_text, payloads = split_file(path.read_bytes())
    header = parse_json_object(header_text)
    metadata = header.pop("__metadata__", None)
    if metadata is None:
        metadata = {}
    require(isinstance(metadata, dict), "metadata-strings")
    require(all(isinstance(value, str) for value in metadata.values()), "metadata-strings")
    for entry in header.values():
        check_entry(entry)

    entries, position = {}, 0
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        start, end = header[name]["data_offsets"]
        require(start == position, "payloads-tile")
        entries[name] = Tensor(header[name]["dtype"], header[name]["shape"], payloads[start:end])
        position = end
    require(position <= len(payloads), "data-in-bounds")
    require(position >= len(payloads), "payloads-tile")
    return entries, metadata


def check_name_in_folder(name: Any) -> None:
    require(isinstance(name, str) and name, "name-in-folder")
    require(not re.match(r"[/\\]", name), "name-in-folder")
    require(not re.match(r"[A-Za-z]:", name), "name-in-folder")
    require(not re.search(r"[\x00-\x1f\x7f-\x9f]", name), "name-in-folder")
    require(".." not in re.split(r"[/\\]", name), "name-in-folder")


def read_index(path: Path) -> dict[str, str]:
    """Return the name of the file that holds each tensor."""
    index = parse_json_object(path.read_bytes())
    require(isinstance(index.get("weight_map"), dict), "index-fields")
    require(isinstance(index.get("metadata"), dict | None), "index-fields")
    for name in index["weight_map"].values():
        check_name_in_folder(name)
    return dict(index["weight_map"])


# folder.md


def name_set(file_name: str) -> str:
    """Name the set that a file belongs to: by the file's name without a shard's number."""
    name = re.sub(r"-(0|[1-9][0-9]*)\.uqff$", "-.uqff", file_name)
    return re.sub(r"(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?$", ".safetensors", name)


def choose_set(file_names: list[str]) -> str:
    """Choose the set that is the model of a folder."""
    sets = {name_set(name) for name in file_names}
    candidates = {name for name in sets if name.endswith(".uqff")}
    if not candidates:
        require(RESIDUAL not in sets, "shards-complete")
        candidates = {name for name in sets if name.endswith(".safetensors")}
    if "model.safetensors" in candidates:
        return "model.safetensors"
    require(len(candidates) == 1, "folder-one-model")
    return candidates.pop()


def is_whole_model(path: Path, has_shard_0: bool) -> bool:
    """Say whether a .uqff file is a set of its own, although its name ends in a number."""
    entries, metadata = read_safetensors(path)
    if "uqff.shard_count" in metadata:
        return metadata["uqff.shard_count"] == "1"
    is_first_shard = "0" in entries or "uqff.version.major" in entries
    return is_first_shard and not has_shard_0


def list_uqff_shards(folder: Path, stem: str, members: list[str], opened: str | None) -> list[str]:
    """List the shards that a set must have, given those of its files that are there."""
    if opened or len(members) == 1:
        name = opened or members[0]
        if is_whole_model(folder / name, has_shard_0=f"{stem}0.uqff" in members):
            return [name]
    return [f"{stem}{number}.uqff" for number in range(len(members))]


def find_shards(
    folder: Path, opened: str | None, warnings: set[str]
) -> tuple[list[str], dict[str, str] | None]:
    """Return the names of the model's files, and its index if it has one."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    set_name = name_set(opened) if opened else choose_set(names)
    index_name = f"{set_name}.index.json"
    if set_name in names:
        if index_name in names:
            warnings.add("index-shadowed")
        return [set_name], None
    if index_name in names:
        index = read_index(folder / index_name)
        return sorted(set(index.values())), index
    members = [name for name in names if name_set(name) == set_name]
    if set_name.endswith(".uqff"):
        return list_uqff_shards(folder, set_name.removesuffix(".uqff"), members, opened), None
    stem = set_name.removesuffix(".safetensors")
    count = int(members[0].removesuffix(".safetensors").split("-")[-1])
    return [f"{stem}-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)], None


def read_shards(
    folder: Path, names: list[str], index: dict[str, str] | None
) -> tuple[Tensors, list[Metadata]]:
    """Return the entries of all the files of a set, and the metadata of each file."""
    entries: Tensors = {}
    places, all_metadata = {}, []
    for file_name in names:
        file_entries, metadata = read_safetensors(folder / file_name)
        for name, entry in file_entries.items():
            if name in entries:
                require(name in VERSION_ENTRIES, "names-unique")
                require(entry == entries[name], "version-entries")
            entries[name], places[name] = entry, file_name
        all_metadata.append(metadata)
    require(index is None or index == places, "index-matches")
    return entries, all_metadata


def read_tensors(entries: Tensors, is_uqff: bool, warnings: set[str]) -> tuple[Version, Tensors]:
    """Tell the format from a set's entries. Return UQFF's version, if it is that, and tensors."""
    if entries and all(re.fullmatch("[0-9]+", name) for name in entries):
        first_payload = next(iter(entries.values())).data
        if is_uqff or RECORD_START.match(first_payload):
            return read_records(entries, warnings)
    if is_uqff or any(n in VERSION_ENTRIES or n.endswith(".weight.format") for n in entries):
        return read_layers(entries)
    return (), entries


def merge_metadata(all_metadata: list[Metadata]) -> Metadata:
    """Keep each key to which no two files give different values."""
    pairs = {pair for metadata in all_metadata for pair in metadata.items()}
    value_counts = Counter(key for key, _ in pairs)
    return {key: value for key, value in sorted(pairs) if value_counts[key] == 1}


# conformance.md


def list_tensor(tensor: Tensor) -> Answer:
    type = tensor.quantized_type or tensor.dtype.lower()
    numbers = read_elements(tensor.dtype, tensor.data)
    return describe_tensor(type, tensor.shape, tensor.data, numbers)


def list_model(folder: Path, opened: str | None) -> Answer:
    """Read the model of a folder, or the one that the file `opened` belongs to."""
    warnings: set[str] = set()
    names, index = find_shards(folder, opened, warnings)
    entries, all_metadata = read_shards(folder, names, index)
    is_uqff = any(name.endswith(".uqff") for name in names)
    version, tensors = read_tensors(entries, is_uqff, warnings)
    if version and version[0] == 1:
        for metadata in all_metadata:
            allowed_counts = (None, "1", str(len(names)))
            require(metadata.get("uqff.shard_count") in allowed_counts, "shards-complete")
    if version and (folder / RESIDUAL).exists():
        residual, metadata = read_safetensors(folder / RESIDUAL)
        tensors = residual | tensors
        all_metadata.append(metadata)
    elif version:
        require(not (folder / "config.json").exists(), "residual-present")
    return {
        "verdict": "valid",
        "version": ".".join(map(str, version)),
        "metadata": merge_metadata(all_metadata),
        "warnings": sorted(warnings),
        "tensors": {name: list_tensor(tensor) for name, tensor in tensors.items()},
    }


def answer_call(arguments: Sequence[str]) -> Answer:
    """Answer the call `features` or `decode`."""
    if arguments[0] == "features":
        return {"features": FEATURES.split(), "strict": True, "serve": True}
    _, folder, *pairs = arguments
    options = dict(pair.split("=", 1) for pair in pairs)
    try:
        with np.errstate(all="ignore"):
            return list_model(Path(folder), options.get("file"))
    except RefusalError as refusal:
        rule = str(refusal)
        return {"verdict": VERDICTS.get(rule, "invalid"), "rule": rule}


if __name__ == "__main__":
    run_command(answer_call)

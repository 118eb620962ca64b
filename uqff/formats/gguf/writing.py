"""The layout of GGUF files: version 3, little-endian, with the payloads in the header's order as llama.cpp demands."""

import struct
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from uqff import limits
from uqff._version import __version__
from uqff.core.plan import OutputFile, PartOf
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError, locate_errors, quote
from uqff.formats.gguf import schemas as s
from uqff.formats.gguf.payloads import as_stored, type_code
from uqff.formats.gguf.reading import UNRUNNABLE
from uqff.formats.gguf.splits import SUFFIX, part_name
from uqff.formats.safetensors.writing import PRODUCER
from uqff.formats.shard_sizes import split_by_size
from uqff.quant.codec import Codec
from uqff.storage.buffers import padded

VERSION = 3
FILE_TYPE = "general.file_type"
# A label with a numbering of its own. Of llama.cpp's mixes, the small ones are nearest to a single type.
_FILE_TYPES = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q8_0": 7,
    "q5_0": 8,
    "q5_1": 9,
    "q2k": 10,
    "q3k": 11,
}
_FILE_TYPES |= {"q4k": 14, "q5k": 16, "q6k": 18, "bf16": 32, "mxfp4": 38}
_PARTS = limits.Limit("limit-shards", "the number of parts", 0xFFFF)
_SCHEMAS = s.schemas("<")


def find_type_obstacle(codec: Codec) -> str | None:
    """Why a file for llama.cpp cannot have a weight of this type, if it cannot."""
    if type_code(codec) is None:
        return f"GGUF has no type {codec.name}"
    return f"llama.cpp crashes on {codec.name}" if codec.name in UNRUNNABLE else None


def _data(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise InvalidError(
            "gguf-fields", f"{quote(text)} holds half of a surrogate pair, which is no text"
        ) from None


def _value(type: str, value: Any) -> bytes:
    if type != "array":
        scalar: bytes = _SCHEMAS.scalars[type].build(_data(value) if type == "str" else value)
        return scalar
    head: bytes = _SCHEMAS.array.build(
        {"type": s.VALUE_TYPES.index(value.type), "length": len(value)}
    )
    if value.type == "array":
        return head + b"".join(_value("array", inner) for inner in value)
    if value.type == "str":  # in bulk, as when reading
        return head + b"".join(
            [len(data).to_bytes(8, "little") + data for data in map(_data, value)]
        )
    return head + struct.pack(f"<{len(value)}{s.FORMATS[value.type]}", *value)


def lay_out(name: str, metadata: s.Metadata, views: Mapping[str, View]) -> OutputFile:
    pieces = [
        _SCHEMAS.preamble.build(
            {"version": VERSION, "tensor_count": len(views), "key_count": len(metadata)}
        )
    ]
    with locate_errors(name):
        for key, value in metadata.items():
            pieces.append(
                _SCHEMAS.key.build(
                    {"name": _data(key), "type": s.VALUE_TYPES.index(metadata.types[key])}
                )
            )
            pieces.append(_value(metadata.types[key], value))
    offset = 0
    for key, view in views.items():
        if (code := type_code(view.codec)) is None:
            raise UnsupportedError(
                "type-known", f"GGUF has no type {view.codec.name}", file=name, tensor=key
            )
        info = {
            "name": key.encode(),
            "rank": len(view.shape),
            "dims": view.shape[::-1],
            "type": code,
            "offset": offset,
        }
        pieces.append(_SCHEMAS.tensor_info.build(info))
        offset += padded(view.nbytes, s.DEFAULT_ALIGNMENT)
    header = b"".join(pieces)
    limits.HEADER_NBYTES.check(len(header), file=name)
    file = OutputFile(name, padded(len(header), s.DEFAULT_ALIGNMENT), header=lambda _: header)
    for view in map(as_stored, views.values()):
        file.append(PartOf(view, *view.parts))
        file.nbytes = padded(file.nbytes, s.DEFAULT_ALIGNMENT)
    return file


def _stamped(metadata: s.Metadata, views: Mapping[str, View], retyped: bool) -> s.Metadata:
    """Without the keys that describe one file's layout, and with those that describe ours."""
    result = s.Metadata()
    for key, value in metadata.items():
        if (
            not key.startswith(("uqff.", "split."))
            and key != s.ALIGNMENT
            and not (retyped and key == FILE_TYPE)
        ):
            result.put(key, metadata.types[key], value)
    if retyped:
        sizes: Counter[str] = Counter()
        for key, view in views.items():
            sizes[view.codec.name] += view.size * (len(view.shape) > 1 and key.startswith("blk."))
        if (usual := max(sizes, key=sizes.__getitem__, default="")) in _FILE_TYPES:
            result.put(FILE_TYPE, "u32", _FILE_TYPES[usual])
        result.put("general.quantization_version", "u32", 2)
    result.put(PRODUCER, "str", f"uqff {__version__}")
    return result


def plan_gguf_files(
    name: str,
    metadata: s.Metadata,
    views: Mapping[str, View],
    max_shard_size: int | None,
    *,
    retyped: bool = True,
) -> list[OutputFile]:
    """One file, or numbered parts. `retyped` says that the keys' label of the tensors' types no longer holds."""
    metadata = _stamped(metadata, views, retyped)
    groups = split_by_size(views, lambda key: views[key].nbytes, max_shard_size or sys.maxsize)
    if len(groups) == 1:
        return [lay_out(name, metadata, views)]
    _PARTS.check(len(groups), file=name)
    files = []
    for index, group in enumerate(groups):
        keys = s.Metadata() if index else metadata
        keys.put(s.SPLIT_NUMBER, "u16", index)
        keys.put(s.SPLIT_COUNT, "u16", len(groups))
        keys.put(s.SPLIT_TENSORS, "i32", len(views))
        files.append(
            lay_out(
                part_name(name[: -len(SUFFIX)], index, len(groups)),
                keys,
                {k: views[k] for k in group},
            )
        )
    return files

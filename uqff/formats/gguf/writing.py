"""Planning GGUF files.

We write version 3, little-endian, with the default alignment. The payloads follow each other in
the order of the header, because llama.cpp refuses any other order.
"""

import struct
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from uqff import limits
from uqff._version import __version__
from uqff.core.plan import OutputFile, PartOf
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError, locate_errors, quote
from uqff.formats.gguf.identity import SUFFIX
from uqff.formats.gguf.payloads import find_type_code, pack_for_gguf
from uqff.formats.gguf.reading import UNRUNNABLE
from uqff.formats.gguf.schemas import (
    ALIGNMENT,
    DEFAULT_ALIGNMENT,
    SPLIT_COUNT,
    SPLIT_NUMBER,
    SPLIT_TENSORS,
    STRUCT_FORMATS,
    VALUE_TYPES,
    ByteOrder,
    Items,
    Metadata,
    make_schemas,
)
from uqff.formats.gguf.splits import name_shard
from uqff.formats.safetensors.writing import PRODUCER
from uqff.formats.shard_sizes import split_by_size
from uqff.quant.codec import Codec, Shape
from uqff.storage.buffers import padded

VERSION = 3
FILE_TYPE = "general.file_type"

# The key FILE_TYPE names a file's mix, with other numbers than those of the tensor types.
_FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q8_0": 7,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q2_K": 10,
    "Q3_K_S": 11,
    "Q3_K_M": 12,
    "Q3_K_L": 13,
    "Q4_K_S": 14,
    "Q4_K_M": 15,
    "Q5_K_S": 16,
    "Q5_K_M": 17,
    "Q6_K": 18,
    "IQ4_NL": 25,
    "IQ4_XS": 30,
    "BF16": 32,
    "MXFP4": 38,
}
# A file that follows no mix is labelled with the one nearest to its main type.
_NEAREST_MIXES = {"q2k": "Q2_K", "q3k": "Q3_K_S", "q4k": "Q4_K_S", "q5k": "Q5_K_S", "q6k": "Q6_K"}
_SHARD_COUNT = limits.Limit("limit-shards", "the number of parts", 0xFFFF)  # its key is a u16

TensorRow: TypeAlias = tuple[str, Shape, int, int]
"""What a header says of a tensor: its name, shape, type code and offset in the data section."""


def find_type_obstacle(codec: Codec) -> str | None:
    """Return why a file for llama.cpp cannot have a weight of this type, or None if it can."""
    if find_type_code(codec) is None:
        return f"GGUF has no type {codec.name}"
    if codec.name in UNRUNNABLE:
        return f"llama.cpp crashes on {codec.name}"
    return None


def _encode_string(text: str) -> bytes:
    """Encode a string. The lone surrogates that the reader made become their bytes again."""
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        message = f"{quote(text)} holds half of a surrogate pair, which is no text"
        raise InvalidError("gguf-fields", message) from None


def _encode_array(items: Items, order: ByteOrder) -> bytes:
    type_code = VALUE_TYPES.index(items.type)
    front: bytes = make_schemas(order).array.build({"type": type_code, "length": len(items)})
    if items.type == "array":
        return front + b"".join(_encode_array(inner, order) for inner in items)
    if items.type == "str":  # a vocabulary is too long to build string by string with the schema
        pack_length = struct.Struct(f"{order}Q").pack
        strings = [pack_length(len(data)) + data for data in map(_encode_string, items)]
        return front + b"".join(strings)
    return front + struct.pack(f"{order}{len(items)}{STRUCT_FORMATS[items.type]}", *items)


def _encode_keys(metadata: Metadata, order: ByteOrder) -> Iterator[bytes]:
    schemas = make_schemas(order)
    for key, value in metadata.items():
        value_type = metadata.types[key]
        type_code = VALUE_TYPES.index(value_type)
        yield schemas.key.build({"name": _encode_string(key), "type": type_code})
        if value_type == "array":
            yield _encode_array(value, order)
        elif value_type == "str":
            yield schemas.scalars["str"].build(_encode_string(value))
        else:
            yield schemas.scalars[value_type].build(value)


def encode_header(
    metadata: Metadata, tensors: Sequence[TensorRow], order: ByteOrder = "<"
) -> bytes:
    """Return the bytes of a header, without the padding that follows it."""
    schemas = make_schemas(order)
    counts = {"version": VERSION, "tensor_count": len(tensors), "key_count": len(metadata)}
    pieces = [schemas.preamble.build(counts), *_encode_keys(metadata, order)]
    for name, shape, type_code, offset in tensors:
        info = {"name": name.encode(), "rank": len(shape), "dims": shape[::-1]}
        pieces.append(schemas.tensor_info.build(info | {"type": type_code, "offset": offset}))
    return b"".join(pieces)


def _list_tensor_rows(views: Mapping[str, View]) -> Iterator[TensorRow]:
    offset = 0
    for name, view in views.items():
        type_code = find_type_code(view.codec)
        if type_code is None:
            raise UnsupportedError("type-known", f"GGUF has no type {view.codec.name}", tensor=name)
        yield name, view.shape, type_code, offset
        offset += padded(view.nbytes, DEFAULT_ALIGNMENT)


def plan_gguf_file(name: str, metadata: Metadata, views: Mapping[str, View]) -> OutputFile:
    """Plan one file that holds exactly these keys and tensors."""
    with locate_errors(name):
        header = encode_header(metadata, list(_list_tensor_rows(views)))
        limits.HEADER_NBYTES.check(len(header))
    file = OutputFile(name, padded(len(header), DEFAULT_ALIGNMENT), header=lambda _: header)
    for view in map(pack_for_gguf, views.values()):
        [only_part] = view.parts
        file.append(PartOf(view, only_part))
        file.nbytes = padded(file.nbytes, DEFAULT_ALIGNMENT)
    return file


def _find_nearest_mix(views: Mapping[str, View]) -> str:
    """Go by the type that holds the most values among the matrices of the transformer blocks."""
    value_counts: Counter[str] = Counter()
    for name, view in views.items():
        is_block_matrix = name.startswith("blk.") and len(view.shape) > 1
        # Adding 0 still enters the type, so that a file without blocks gets its first one.
        value_counts[view.codec.name] += view.size if is_block_matrix else 0
    main_type = max(value_counts, key=value_counts.__getitem__, default="")
    return _NEAREST_MIXES.get(main_type, main_type.upper())


def _update_file_keys(
    metadata: Metadata, views: Mapping[str, View], retyped: bool, mix: str | None
) -> Metadata:
    """Copy the keys, replacing those that describe the source's file with those of ours."""
    outdated = (ALIGNMENT, FILE_TYPE) if retyped else (ALIGNMENT,)
    updated = Metadata()
    for key, value in metadata.items():
        if key not in outdated and not key.startswith(("uqff.", "split.")):
            updated.put(key, metadata.types[key], value)
    if retyped:
        file_type = _FILE_TYPES.get(mix or _find_nearest_mix(views))
        if file_type is not None:
            updated.put(FILE_TYPE, "u32", file_type)
        updated.put("general.quantization_version", "u32", 2)
    updated.put(PRODUCER, "str", f"uqff {__version__}")
    return updated


def plan_gguf_files(
    name: str,
    metadata: Metadata,
    views: Mapping[str, View],
    max_shard_size: int | None,
    *,
    retyped: bool = True,
    mix: str | None = None,
    own_keys: Mapping[str, str] | None = None,
) -> list[OutputFile]:
    """Plan one file, or numbered shards if the tensors do not fit into one.

    Args:
        name: The name of the single file. Shards are named after it.
        metadata: The model's keys.
        views: The tensors, by their GGUF names and in the order to write.
        max_shard_size: The most bytes of payload in one shard, or None for no limit.
        retyped: Whether the tensors' types have changed, so that `FILE_TYPE` must be set anew.
        mix: The name of the mix that the types follow, such as "Q4_K_M", if they follow one.
        own_keys: Texts to add under `uqff.*`. Any such keys in `metadata` are dropped.
    """
    metadata = _update_file_keys(metadata, views, retyped, mix)
    for key, text in (own_keys or {}).items():
        metadata.put(key, "str", text)
    limit = max_shard_size or sys.maxsize
    shards = split_by_size(views, lambda tensor: views[tensor].nbytes, limit)
    if len(shards) == 1:
        return [plan_gguf_file(name, metadata, views)]

    _SHARD_COUNT.check(len(shards), file=name)
    stem = name[: -len(SUFFIX)]
    files = []
    for index, tensors in enumerate(shards):
        keys = metadata if index == 0 else Metadata()  # only the first shard describes the model
        keys.put(SPLIT_NUMBER, "u16", index)
        keys.put(SPLIT_COUNT, "u16", len(shards))
        keys.put(SPLIT_TENSORS, "i32", len(views))
        shard_views = {tensor: views[tensor] for tensor in tensors}
        files.append(plan_gguf_file(name_shard(stem, index, len(shards)), keys, shard_views))
    return files

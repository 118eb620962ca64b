"""Giving a GGUF's keys values that arrive as text. llama.cpp refuses a key of the wrong type."""

import json
import math
import re
import struct
from collections.abc import Iterable
from typing import Any

from uqff.errors import ArgumentError, quote
from uqff.formats.gguf.schemas import ALIGNMENT, STRUCT_FORMATS, Items, Metadata
from uqff.gguf_mapping.forms import ARCHITECTURE_KEY
from uqff.gguf_mapping.tokenizer import PREFIX, TEMPLATE_KEY, TEMPLATE_NAMES_KEY

# The types that llama.cpp expects, by patterns for whole keys. `[]` marks an array.
_USUAL_TYPES = {
    r"general\.sampling\.(top_k|penalty_last_n|mirostat)": "i32",
    r"general\.sampling\.sequence": "str",
    r"general\.sampling\.\w+": "f32",
    r"general\.(tags|languages)|tokenizer\.chat_templates": "str[]",
    r"general\.(file_type|quantization_version|\w+\.count)|quantize\.imatrix\.\w+_count": "u32",
    r"tokenizer\.ggml\.\w+_token_id": "u32",
    r"tokenizer\.ggml\.add_\w+": "bool",
    r"(general|quantize)\..*|tokenizer\.chat_template(\..*)?|tokenizer\.ggml\.(model|pre)": "str",
    r"[\w-]+\.(block_count|expert_count|expert_used_count|vocab_size|pooling_type)": "u32",
    r"[\w-]+\.(context|embedding|feed_forward|expert_feed_forward)_length": "u32",
    r"[\w-]+\.attention\.(head_count(_kv)?|key_length|value_length|sliding_window)": "u32",
    r"[\w-]+\.rope\.(dimension_count|scaling\.original_context_length)": "u32",
    r"[\w-]+\.rope\.(freq_base(_swa)?|scaling\.(factor|attn_factor|yarn_\w+))": "f32",
    r"[\w-]+\.(attention\.(layer_norm_\w*epsilon|scale)|\w+_softcapping|\w+_scale)": "f32",
    r"[\w-]+\.rope\.scaling\.type": "str",
}
_TYPE_NAMES = "|".join([*STRUCT_FORMATS, "str"])
_TYPED_TEXT = re.compile(rf"(?P<type>int|float|({_TYPE_NAMES})(\[\])?):(?P<text>.*)", re.S)
_NUMBER_OR_FLAG = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?|true|false", re.I)
_TYPES_OF_VALUES = {bool: "bool", int: "u32", float: "f32", str: "str"}


def find_usual_type(key: str) -> str | None:
    """Return the type that llama.cpp expects of a key, or None if we do not know it."""
    return next((type for keys, type in _USUAL_TYPES.items() if re.fullmatch(keys, key)), None)


def put_value(metadata: Metadata, key: str, type: str, value: Any) -> None:
    """Set a key to a value of this type, or to what a text says in it.

    Raises:
        ArgumentError: The value is not of that type, or is beyond its range.
    """
    try:
        if not type.endswith("[]"):
            metadata.put(key, type, _convert(value, type))
            return
        items = json.loads(value) if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise TypeError
        metadata.put_array(key, type[:-2], [_convert(item, type[:-2]) for item in items])
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError, struct.error):
        hint = ", written as a JSON list" if type.endswith("[]") else ""
        message = f"the key {quote(key)} takes a value of the type {type}{hint}, not {quote(value)}"
        raise ArgumentError(message) from None


def apply_changes(metadata: Metadata, changes: Iterable[tuple[str, Any]]) -> None:
    """Set the keys that a caller has given, and remove those whose value is None.

    A key gets the type that its text names, as in `u32:7`. Otherwise it gets the one that llama.cpp
    expects, or else keeps the one that it has.

    Raises:
        ArgumentError: A value does not fit its type, or the key describes the layout of the file.
    """
    for key, value in changes:
        if not key or key == ALIGNMENT or key.startswith("split."):
            raise ArgumentError(f"the key {quote(key)} cannot be changed, or the file would break")
        if value is None:
            metadata.pop(key, None)
        else:
            put_value(metadata, key, *_choose_type(metadata, key, value))
        if key.startswith(f"{TEMPLATE_KEY}."):
            list_template_names(metadata)


def list_template_names(metadata: Metadata) -> None:
    """Make the key that lists the named chat templates agree with those that are there."""
    prefix = f"{TEMPLATE_KEY}."
    if names := [key.removeprefix(prefix) for key in metadata if key.startswith(prefix)]:
        metadata.put_array(TEMPLATE_NAMES_KEY, "str", names)
    else:
        metadata.pop(TEMPLATE_NAMES_KEY, None)


def _choose_type(metadata: Metadata, key: str, value: Any) -> tuple[str, Any]:
    """Return a key's type, and its value without the name of that."""
    present = metadata.get(key)
    known = find_usual_type(key) or (None if present is None else metadata.types[key])
    if isinstance(present, Items):
        known = f"{present.type}[]"
    if not isinstance(value, str):
        return known or _infer_type(value), value
    if typed := _TYPED_TEXT.fullmatch(value):
        # `int` and `float` are the words of llama.cpp's own option --override-kv.
        integer = known if known and re.fullmatch(r"[ui]\d+", known) else "u32"
        return {"int": integer, "float": "f32"}.get(typed["type"], typed["type"]), typed["text"]
    is_for_llama_cpp = key.startswith((f"{metadata.get(ARCHITECTURE_KEY)}.", f"{PREFIX}."))
    if known is None and is_for_llama_cpp and _NUMBER_OR_FLAG.fullmatch(value):
        raise ArgumentError(
            f"the type of the key {quote(key)} is unknown, and llama.cpp refuses a wrong one; "
            "put it before the value, as in u32:7, f32:0.5 or bool:true"
        )
    return known or "str", value


def _infer_type(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{_infer_type(value[0]) if value else 'str'}[]"
    if type(value) not in _TYPES_OF_VALUES:
        raise TypeError(f"a GGUF's key cannot hold a {type(value).__name__}")
    return "i32" if type(value) is int and value < 0 else _TYPES_OF_VALUES[type(value)]


def _convert(value: Any, type: str) -> Any:
    """Return a value as the file will hold it. Any error that is raised means that it cannot."""
    if type == "str":
        return str.encode(value).decode()
    text = str(value).strip().lower()
    if type == "bool":
        return {"true": True, "false": False, "1": True, "0": False}[text]
    number = float(text) if type.startswith("f") else int(text)
    if not math.isfinite(number):
        raise ValueError
    layout = struct.Struct(f"<{STRUCT_FORMATS[type]}")
    return layout.unpack(layout.pack(number))[0]

"""This library's answer to the call `encode`: writing the file that a request asks for."""

import io
import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from uqff.core.model import Version
from uqff.core.plan import OutputFile
from uqff.core.recode import recode
from uqff.core.tensor import Tensor
from uqff.core.view import Stored, View
from uqff.errors import InvalidError
from uqff.execution.fill import fill
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.gguf.writing import plan_gguf_files
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.uqff1.reading import VERSION_ENTRIES
from uqff.formats.uqff1.writing import make_layer_entries, sort_entries
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import DTYPES, U8, U32
from uqff.quant.names import find_codec
from uqff.records import write_layer
from uqff.storage.buffers import as_bytes

Request: TypeAlias = Mapping[str, Any]
Views: TypeAlias = Mapping[str, View]


def get_format(request: Request) -> str:
    """Return the format that a request asks for: "safetensors", "uqff" or "gguf"."""
    return str(request.get("format", "uqff" if request["version"] else "safetensors"))


def make_source_view(asked: Mapping[str, Any]) -> View:
    """Return the values that a request gives for one tensor."""
    shape = tuple(int(size) for size in asked["shape"])
    data = as_bytes(bytes.fromhex(asked["data"]))
    return Stored.in_memory(shape, Dense(DTYPES[asked["dtype"]]), {DATA: data})


def _make_stored_view(asked: Mapping[str, Any]) -> View:
    type = asked["type"]
    codec = Dense(DTYPES[type]) if type in DTYPES else find_codec(type)
    source = make_source_view(asked)
    if cause := codec.find_misfit(source.shape):
        message = f"{codec.name} cannot hold the shape {list(source.shape)}: {cause}"
        raise InvalidError("layer-shape", message)
    return recode(source, codec)


def _plan_safetensors(request: Request, views: Views) -> OutputFile:
    entries = [Entry.of_view(name, view) for name, view in views.items()]
    return lay_out("model.safetensors", sort_like_safetensors(entries), request["metadata"])


def _make_record_entry(key: str, weight: View, bias: View | None, version: Version) -> Entry:
    record = io.BytesIO()
    write_layer(record, Tensor(weight), None if bias is None else Tensor(bias), version)
    return Entry(key, U8, (record.tell(),), [record.getvalue()])


def _plan_uqff(request: Request, views: Views) -> OutputFile:
    major, minor, patch = (int(number) for number in request["version"].split("."))
    version = (major, minor, patch)
    keys = [name.removesuffix(".weight") for name in views if name.endswith(".weight")]
    layers = [(key, views[f"{key}.weight"], views.get(f"{key}.bias")) for key in keys]
    if major == 0:
        entries = [_make_record_entry(*layer, version) for layer in layers]
        return lay_out("model-0.uqff", sort_like_safetensors(entries))
    entries = [entry for layer in layers for entry in make_layer_entries(*layer)]
    for name, number in zip(VERSION_ENTRIES, version, strict=True):
        entries.append(Entry(name, U32, (), [np.array(number, "<u4").tobytes()]))
    return lay_out("model-0.uqff", sort_entries(entries), request["metadata"], stamped=True)


def _parse_gguf_value(type: str, spelled: Any) -> Any:
    if type in ("str", "bool"):
        return spelled
    if type in ("f32", "f64"):
        return struct.unpack(">d", bytes.fromhex(spelled))[0]
    return int(spelled)


def _plan_gguf(request: Request, views: Views) -> OutputFile:
    metadata = Metadata()
    for key, asked in request["metadata"].items():
        if asked["type"] == "array":
            items = [_parse_gguf_value(asked["items"], item) for item in asked["value"]]
            metadata.put_array(key, asked["items"], items)
        else:
            metadata.put(key, asked["type"], _parse_gguf_value(asked["type"], asked["value"]))
    (file,) = plan_gguf_files("model.gguf", metadata, views, None)
    return file


_PLANNERS = {"safetensors": _plan_safetensors, "uqff": _plan_uqff, "gguf": _plan_gguf}


def write_request(request_path: Path, folder: Path) -> None:
    """Write the file that a request asks for. Raises `UqffError` if it cannot be written."""
    request = json.loads(request_path.read_bytes())
    views = {name: _make_stored_view(asked) for name, asked in request["tensors"].items()}
    file = _PLANNERS[get_format(request)](request, views)
    fill(file, folder / file.name, threads=1, resumable=False, sync=False)

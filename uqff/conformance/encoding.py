"""The protocol's `encode`: this library's answer to a request, and the measure of what any writer made of one."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from uqff.core.plan import OutputFile
from uqff.core.recode import recode
from uqff.core.tensor import Tensor, read_array
from uqff.core.view import Stored, View
from uqff.errors import Findings
from uqff.execution.fill import fill
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.uqff1.writing import LayerViews, plan_shard_files
from uqff.opening.models import open_model
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import DTYPES, U8
from uqff.quant.names import find_codec
from uqff.records import write_layer
from uqff.storage.buffers import as_bytes


def _source(asked: dict[str, Any]) -> View:
    data = as_bytes(bytes.fromhex(asked["data"]))
    return Stored.in_memory(
        tuple(map(int, asked["shape"])), Dense(DTYPES[asked["dtype"]]), {DATA: data}
    )


def _stored(asked: dict[str, Any]) -> View:
    type = asked["type"]
    return recode(_source(asked), Dense(DTYPES[type]) if type in DTYPES else find_codec(type))


def _files(request: dict[str, Any]) -> list[OutputFile]:
    views = {name: _stored(asked) for name, asked in request["tensors"].items()}
    if request["version"] is None:
        entries = [Entry.of_view(name, view) for name, view in views.items()]
        return [lay_out("model.safetensors", sort_like_safetensors(entries), request["metadata"])]
    keys = [name.removesuffix(".weight") for name in views if name.endswith(".weight")]
    layers = {key: LayerViews(views[f"{key}.weight"], views.get(f"{key}.bias")) for key in keys}
    major, minor, patch = map(int, request["version"].split("."))
    if major:
        return plan_shard_files("model", layers, {})
    entries = []
    for key, (weight, bias) in layers.items():
        record = io.BytesIO()
        write_layer(
            record, Tensor(weight), None if bias is None else Tensor(bias), (major, minor, patch)
        )
        entries.append(Entry(key, U8, (record.tell(),), [record.getvalue()]))
    return [lay_out("model-0.uqff", sort_like_safetensors(entries))]


def write(request: Path, folder: Path) -> None:
    for file in _files(json.loads(request.read_bytes())):
        fill(file, folder / file.name, threads=1, resumable=False, report=lambda _: None)


def relative_error(request: bytes, folder: Path, name: str) -> float:
    """How far a written tensor is from the request's values: the norm of the difference over that of the values."""
    wanted = read_array(_source(json.loads(request)["tensors"][name]), np.float64)
    with open_model(folder, findings=Findings(collect=True)) as model:
        found = read_array(model.views[name], np.float64)
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))

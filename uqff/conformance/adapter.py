"""This library behind the command protocol of spec/conformance.md: `python -m uqff.conformance.adapter`.

A process starts for each case, so whatever only some cases need is imported where it is used.
"""

import gc
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from uqff.conformance.listing import SHOWN_COUNT, describe_tensor, spell_metadata
from uqff.core.tensor import Tensor
from uqff.core.view import ArrayView, View
from uqff.errors import (
    Findings,
    InvalidError,
    LimitError,
    MalformedError,
    UnsupportedError,
    UqffError,
)
from uqff.quant.dense import DATA
from uqff.quant.dtypes import to_bytes

Answer: TypeAlias = dict[str, Any]
Options: TypeAlias = dict[str, str]

FEATURES = (
    *("safetensors", "shards", "dcp", "uqff-0", "uqff-1", "gguf", "imatrix"),
    *("float8", "sub-byte", "ggml", "unquant", "hqq", "fp8", "afq", "f8q8", "mxfp4"),
    "gguf-blocks",
    *("folders", "names", "hf-layout", "limits", "verify", "encode"),
)
_VERDICTS = {
    MalformedError: "malformed",
    InvalidError: "invalid",
    UnsupportedError: "unsupported",
    LimitError: "limit",
}


def _listed(view: View) -> Answer:
    tensor = Tensor(view)
    # Narrow floats are widened by the library, which spares the import of ml_dtypes: it takes longer than all the rest.
    values = tensor.numpy("f32" if view.dtype.is_float and tensor.type != "f64" else None).reshape(
        -1
    )
    if not view.is_dense:
        values = values + np.float32(0)  # -0 counts as 0
    data = view.read_parts()[DATA] if view.is_dense else to_bytes(values)
    first = values[:SHOWN_COUNT].view(np.float32) if tensor.type == "c64" else values[:SHOWN_COUNT]
    return describe_tensor(tensor.type, tensor.shape, data.tobytes(), first.tolist())


def _read_model(source: Path, options: Options) -> Answer:
    from uqff.opening.models import Reading, open_model

    world_size = int(options["world_size"]) if "world_size" in options else None
    findings = _Strict()
    with open_model(source, Reading(options.get("variant"), False, world_size), findings) as model:
        if options.get("layout") == "hf":
            from uqff.sources.plain import show_as_checkpoint

            model = show_as_checkpoint(model)
        return {
            "verdict": "valid",
            "version": model.version and ".".join(map(str, model.version)),
            "metadata": spell_metadata(model.metadata),
            "tensors": {name: _listed(view) for name, view in model.views.items()},
            "warnings": [finding.rule for finding in findings.found],
        }


class _Strict(Findings):
    """Collects as `verify` does, so that faults which `uqff.open` tolerates count, and stops at the first."""

    def __init__(self) -> None:
        super().__init__(collect=True)

    def fail(self, error: UqffError) -> None:
        raise error


def _verify(source: Path, options: Options) -> Answer:
    from uqff.jobs.verify import verify

    original = source / options["original"] if "original" in options else None
    found = verify(source, quick=options["verify"] == "quick", original=original).findings
    if error := next((finding for finding in found if finding.severity == "error"), None):
        return {"verdict": "invalid", "rule": error.rule, "message": str(error)}
    return {"verdict": "valid", "warnings": [finding.rule for finding in found]}


def _imatrix(source: Path, options: Options) -> Answer:
    from uqff.formats.imatrix import read_imatrix
    from uqff.storage.source import FileSource

    entries = read_imatrix(FileSource(str(source / options["imatrix"]))).items()
    return {
        "verdict": "valid",
        "tensors": {name: _listed(ArrayView(read())) for name, read in entries},
    }


# By the option that asks for something other than the reading of a model.
_READERS: dict[str, Callable[[Path, Options], Answer]] = {"verify": _verify, "imatrix": _imatrix}


def _decode(folder: str, *pairs: str) -> Answer:
    options = {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
    read = next((_READERS[key] for key in options if key in _READERS), _read_model)
    return read(Path(folder, options.get("file", "")), options)


def _encode(request: str, folder: str) -> Answer:
    from uqff.conformance.encoding import write

    write(Path(request), Path(folder))
    return {"verdict": "valid"}


def _features() -> Answer:
    return {"features": FEATURES, "strict": True}


_COMMANDS: dict[str, Callable[..., Answer]] = {
    "features": _features,
    "decode": _decode,
    "encode": _encode,
}


def answer(arguments: Sequence[str]) -> tuple[int, str]:
    """The exit status and the output for one call."""
    try:
        result = _COMMANDS[arguments[0]](*arguments[1:])
    except UqffError as error:
        verdict = next(verdict for kind, verdict in _VERDICTS.items() if isinstance(error, kind))
        result = {"verdict": verdict, "rule": error.rule, "message": str(error)}
    return int("rule" in result), json.dumps(result)


if __name__ == "__main__":
    gc.disable()  # in so short a life, collecting and tearing down would take a quarter of the time
    status, output = answer(sys.argv[1:])
    print(output, flush=True)
    os._exit(status)

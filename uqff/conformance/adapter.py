"""This library behind the command protocol of spec/conformance.md.

`uqff conformance` starts it as `python -m uqff.conformance.adapter`, and calls it just as it calls
any other implementation.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from uqff.conformance.encoding import write_request
from uqff.conformance.features import FEATURES
from uqff.conformance.listing import SHOWN_COUNT, describe_tensor, spell_metadata
from uqff.core.model import Model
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
from uqff.formats.imatrix import read_imatrix
from uqff.jobs.verify import verify
from uqff.opening.models import Reading, open_model
from uqff.quant.dense import DATA
from uqff.quant.dtypes import to_bytes
from uqff.sources.plain import show_as_checkpoint
from uqff.storage.source import FileSource

Answer: TypeAlias = dict[str, Any]
Options: TypeAlias = Mapping[str, str]

COMMAND = (sys.executable, "-P", "-m", "uqff.conformance.adapter")

_VERDICTS = {
    MalformedError: "malformed",
    InvalidError: "invalid",
    UnsupportedError: "unsupported",
    LimitError: "limit",
}


class _StrictFindings(Findings):
    """Findings that gather warnings, and raise any error, even one that `uqff.open` tolerates."""

    def __init__(self) -> None:
        super().__init__(collect=True)

    def fail(self, error: UqffError) -> None:
        raise error


def _list_tensor(view: View, with_data: bool = False) -> Answer:
    tensor = Tensor(view)
    is_listed_as_float32 = view.dtype.is_float and tensor.type != "f64"
    values = tensor.numpy("f32" if is_listed_as_float32 else None).reshape(-1)
    if view.is_dense:
        data = view.read_parts()[DATA].tobytes()
    else:
        values = values + np.float32(0)  # adding 0 turns -0 into +0
        data = to_bytes(values).tobytes()
    shown = values[:SHOWN_COUNT]
    if tensor.type == "c64":
        shown = shown.view(np.float32)
    listed = describe_tensor(tensor.type, tensor.shape, data, shown.tolist())
    return listed | {"data": data.hex()} if with_data else listed


def list_model(model: Model, *, with_data: bool = False) -> Answer:
    """Return the listing of an open model. With `with_data`, it holds the bytes that it hashed."""
    return {
        "version": model.version and ".".join(map(str, model.version)),
        "metadata": spell_metadata(model.metadata),
        "tensors": {name: _list_tensor(view, with_data) for name, view in model.views.items()},
    }


def _decode_model(source: Path, options: Options) -> Answer:
    world_size = int(options["world_size"]) if "world_size" in options else None
    reading = Reading(variant=options.get("variant"), allow_newer=False, world_size=world_size)
    findings = _StrictFindings()
    with open_model(source, reading, findings) as model:
        listing = list_model(show_as_checkpoint(model) if options.get("layout") == "hf" else model)
    return {"verdict": "valid", **listing, "warnings": [found.rule for found in findings.found]}


def _verify_model(source: Path, options: Options) -> Answer:
    original = source / options["original"] if "original" in options else None
    findings = verify(source, quick=options["verify"] == "quick", original=original).findings
    for finding in findings:
        if finding.severity == "error":
            return {"verdict": "invalid", "rule": finding.rule, "message": str(finding)}
    return {"verdict": "valid", "warnings": [finding.rule for finding in findings]}


def _decode_imatrix(path: Path) -> Answer:
    readers = read_imatrix(FileSource(str(path)))
    tensors = {name: _list_tensor(ArrayView(read())) for name, read in readers.items()}
    return {"verdict": "valid", "tensors": tensors}


def _decode(folder: Path, options: Options) -> Answer:
    if "imatrix" in options:
        return _decode_imatrix(folder / options["imatrix"])
    source = folder / options.get("file", "")
    return _verify_model(source, options) if "verify" in options else _decode_model(source, options)


def answer_call(arguments: Sequence[str]) -> Answer:
    """Answer the call `features`, `decode` or `encode`. A `UqffError` becomes a refusal."""
    try:
        match arguments:
            case ["features"]:
                return {"features": list(FEATURES), "strict": True, "serve": True}
            case ["decode", folder, *pairs]:
                return _decode(Path(folder), dict(pair.split("=", 1) for pair in pairs))
            case ["encode", request, folder]:
                write_request(Path(request), Path(folder))
                return {"verdict": "valid"}
    except UqffError as error:
        verdict = next(word for kind, word in _VERDICTS.items() if isinstance(error, kind))
        return {"verdict": verdict, "rule": error.rule, "message": str(error)}
    raise SystemExit(f"the protocol has no call {list(arguments)}")


def main(arguments: Sequence[str]) -> int:
    """Answer one call, or with `serve` one for each line of input. Return the exit status."""
    if list(arguments) == ["serve"]:
        for line in sys.stdin:
            print(json.dumps(answer_call(json.loads(line))), flush=True)
        return 0
    answer = answer_call(arguments)
    print(json.dumps(answer))
    return 1 if "rule" in answer else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

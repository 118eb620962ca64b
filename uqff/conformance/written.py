"""Judging the file that a writer made for a case: by reading it back, and by verifying it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uqff.conformance import adapter
from uqff.conformance.cases.case import Case
from uqff.conformance.cases.requests import REQUEST_FILE
from uqff.conformance.comparing import compare_listing, name_tensor
from uqff.conformance.encoding import get_format, make_source_view
from uqff.core.model import Model
from uqff.core.tensor import Tensor
from uqff.errors import Findings, UqffError, quote
from uqff.jobs.verify import verify
from uqff.opening.models import open_model
from uqff.storage.buffers import Array

# A request is for one file and not for a whole export, so no writer could avoid these warnings.
_UNAVOIDABLE_WARNINGS = ("records-named", "engine-runs")

_Q8_1_BLOCK = np.dtype([("d", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)])
_Q8K_BLOCK = np.dtype([("d", "<f4"), ("codes", "i1", (16, 16)), ("sums", "<i2", 16)])
_Q8_1_SUM_TOLERANCE = 1 / 128  # a writer may multiply by the scale before or after rounding it


def _check_listing(case: Case, model: Model, format: str) -> Iterator[str]:
    if model.format != format:
        yield f"it wrote {model.format}, not {format}"
    listing = adapter.list_model(model, with_data=True)
    if format != "safetensors":  # here a writer may add keys of its own, such as its name
        asked = case.expected.get("metadata", {})
        listing["metadata"] = {key: v for key, v in listing["metadata"].items() if key in asked}
    yield from compare_listing(case, listing)


def _check_key_types(request: Mapping[str, Any], model: Model) -> Iterator[str]:
    """Check the types of GGUF's keys. llama.cpp refuses the right number in another width."""
    written: Any = model.files[0].metadata
    for key, asked in request["metadata"].items():
        if written.types[key] != asked["type"]:
            yield f"the key {quote(key)} has the type {written.types[key]}, not {asked['type']}"
        elif asked["type"] == "array" and written[key].type != asked["items"]:
            yield f"the key {quote(key)} has items of {written[key].type}, not {asked['items']}"


def _check_error(source: Array, written: Array, max_error: float) -> Iterator[str]:
    with np.errstate(all="ignore"):
        errors = np.abs(written - source).reshape(-1)
        relative_error = np.linalg.norm(errors) / np.linalg.norm(source)
    if not relative_error <= max_error:  # which also holds for NaN
        worst = int(np.argmax(errors))
        yield (
            f"it has a relative error of {relative_error:.3g}, above {max_error:.3g}; the farthest "
            f"value, number {worst}, is {written.flat[worst]:.6g} for {source.flat[worst]:.6g}"
        )


def _check_stored_sums(tensor: Tensor) -> Iterator[str]:
    """Check the sums in q8_1 and q8k blocks, which decoding ignores and dot products use."""
    if tensor.type not in ("q8_1", "q8k"):
        return
    (payload,) = tensor.parts.values()
    if tensor.type == "q8k":
        blocks = np.frombuffer(payload.tobytes(), _Q8K_BLOCK)
        are_right = (blocks["sums"] == blocks["codes"].sum(axis=2)).all(axis=1)
    else:
        blocks = np.frombuffer(payload.tobytes(), _Q8_1_BLOCK)
        code_sums = blocks["codes"].sum(axis=1)
        expected = blocks["d"].astype(np.float64) * code_sums
        subnormal_slack = (np.abs(code_sums) + 1) * 2.0**-24
        are_right = np.isclose(blocks["sum"], expected, _Q8_1_SUM_TOLERANCE, subnormal_slack)
    if not are_right.all():
        yield f"the sum that block {np.argmin(are_right)} stores is not that of its codes"


def _check_quantized(case: Case, request: Mapping[str, Any], model: Model) -> Iterator[str]:
    for name, expected in case.expected["tensors"].items():
        if "max_error" not in expected:
            continue
        source = Tensor(make_source_view(request["tensors"][name])).numpy(np.float64)
        written = Tensor(model.views[name])
        errors = _check_error(source, written.numpy(np.float64), expected["max_error"])
        for fault in (*errors, *_check_stored_sums(written)):
            yield f"{name_tensor(name, expected)}: {fault}"


def _check_rules(case: Case, folder: Path) -> Iterator[str]:
    """Verify the file. A writer may cause no warning, such as that of a misaligned payload."""
    for finding in verify(folder, threads=1).findings:
        is_copied = "sha256" in case.expected["tensors"].get(finding.tensor, {})
        was_asked_for = finding.rule == "values-finite" and is_copied  # a NaN of the request
        if finding.rule not in _UNAVOIDABLE_WARNINGS and not was_asked_for:
            where = "" if finding.tensor is None else f"tensor {quote(finding.tensor)}: "
            yield f"what it wrote breaks {finding.rule}: {where}{finding.message}"


def _generate_faults(case: Case, folder: Path) -> Iterator[str]:
    """Yield faults lazily. Each check relies on those before it having found nothing."""
    request = json.loads(case.files[REQUEST_FILE])
    format = get_format(request)
    findings = Findings(collect=True)
    with open_model(folder, findings=findings) as model:
        if findings.errors:
            raise findings.errors[0]
        yield from _check_listing(case, model, format)
        if format == "gguf":
            yield from _check_key_types(request, model)
        yield from _check_quantized(case, request, model)
    yield from _check_rules(case, folder)


def find_written_fault(case: Case, folder: Path) -> str | None:
    """Say what is first found wrong with the folder that a writer filled, if anything is."""
    try:
        return next(_generate_faults(case, folder), None)
    except UqffError as error:
        return f"what it wrote cannot be read: it breaks {error.rule}: {error}"
    except OSError as error:
        return f"what it wrote cannot be read: {error.strerror}"

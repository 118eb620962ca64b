"""Read, write, quantize and check UQFF, safetensors and GGUF.

- `open` and `load` read a model, and `inspect` sums one up.
- `save`, `save_dcp` and `Writer` write tensors, and `encode` quantizes a single one.
- `quantize` and `convert` make one model from another, and `edit` changes a file's metadata.
- `verify` lists what is wrong with a model, and `diff` compares two.
- `calibrate` measures what each weight matters, and `evaluate` what quantizing has cost.
- `make_model` generates a model for tests.

Each name is imported when it is first used, so that `import uqff` and `uqff --help` cost next to
nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from uqff._version import __version__

if TYPE_CHECKING:
    from uqff.core.model import Checkpoint
    from uqff.core.tensor import Tensor, encode
    from uqff.errors import (
        Finding,
        InvalidError,
        LimitError,
        MalformedError,
        UnsupportedError,
        UqffError,
        UqffWarning,
    )
    from uqff.execution.writer import Writer
    from uqff.jobs.calibrate import CalibrateResult, calibrate
    from uqff.jobs.convert import ConvertResult, convert
    from uqff.jobs.diff import diff
    from uqff.jobs.diff.result import DiffResult
    from uqff.jobs.edit import EditResult, edit
    from uqff.jobs.evaluate import evaluate
    from uqff.jobs.evaluate.result import EvaluateResult
    from uqff.jobs.inspect import FolderSummary, inspect
    from uqff.jobs.quantize import QuantizeResult, quantize
    from uqff.jobs.read import load, open
    from uqff.jobs.save import save, save_dcp
    from uqff.jobs.summary import Summary, VariantSummary
    from uqff.jobs.verify import VerifyResult, verify
    from uqff.testing.model import make_model
    from uqff.testing.recipe import ModelResult

# The module that defines each public name. The imports above tell type checkers the same.
_HOMES = {
    "CalibrateResult": "jobs.calibrate",
    "Checkpoint": "core.model",
    "ConvertResult": "jobs.convert",
    "DiffResult": "jobs.diff.result",
    "EditResult": "jobs.edit",
    "EvaluateResult": "jobs.evaluate.result",
    "Finding": "errors",
    "FolderSummary": "jobs.inspect",
    "InvalidError": "errors",
    "LimitError": "errors",
    "MalformedError": "errors",
    "ModelResult": "testing.recipe",
    "QuantizeResult": "jobs.quantize",
    "Summary": "jobs.summary",
    "Tensor": "core.tensor",
    "UnsupportedError": "errors",
    "UqffError": "errors",
    "UqffWarning": "errors",
    "VariantSummary": "jobs.summary",
    "VerifyResult": "jobs.verify",
    "Writer": "execution.writer",
    "calibrate": "jobs.calibrate",
    "convert": "jobs.convert",
    "diff": "jobs.diff",
    "edit": "jobs.edit",
    "encode": "core.tensor",
    "evaluate": "jobs.evaluate",
    "inspect": "jobs.inspect",
    "load": "jobs.read",
    "make_model": "testing.model",
    "open": "jobs.read",
    "quantize": "jobs.quantize",
    "save": "jobs.save",
    "save_dcp": "jobs.save",
    "verify": "jobs.verify",
}

__all__ = [
    "CalibrateResult",
    "Checkpoint",
    "ConvertResult",
    "DiffResult",
    "EditResult",
    "EvaluateResult",
    "Finding",
    "FolderSummary",
    "InvalidError",
    "LimitError",
    "MalformedError",
    "ModelResult",
    "QuantizeResult",
    "Summary",
    "Tensor",
    "UnsupportedError",
    "UqffError",
    "UqffWarning",
    "VariantSummary",
    "VerifyResult",
    "Writer",
    "__version__",
    "calibrate",
    "convert",
    "diff",
    "edit",
    "encode",
    "evaluate",
    "inspect",
    "load",
    "make_model",
    "open",
    "quantize",
    "save",
    "save_dcp",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import a public name or a public subpackage on its first use."""
    if name in ("records", "safetensors", "testing"):
        return importlib.import_module(f"uqff.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'uqff' has no attribute {name!r}")
    return getattr(importlib.import_module(f"uqff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

"""Read, write, quantize and check UQFF, safetensors and GGUF.

- `open` and `load` read a model.
- `save`, `save_dcp` and `Writer` write tensors, and `encode` quantizes a single one.
- `quantize` and `convert` make one model from another, and `edit` changes a file's metadata.
- `verify` lists what is wrong with a model, and `diff` compares two.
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
        InvalidError,
        LimitError,
        MalformedError,
        UnsupportedError,
        UqffError,
        UqffWarning,
    )
    from uqff.execution.writer import Writer
    from uqff.jobs.convert import convert
    from uqff.jobs.diff import diff
    from uqff.jobs.edit import edit
    from uqff.jobs.quantize import quantize
    from uqff.jobs.read import load, open
    from uqff.jobs.save import save, save_dcp
    from uqff.jobs.verify import verify
    from uqff.testing.model import make_model

# The module that defines each public name. The imports above tell type checkers the same.
_HOMES = {
    "Checkpoint": "core.model",
    "InvalidError": "errors",
    "LimitError": "errors",
    "MalformedError": "errors",
    "Tensor": "core.tensor",
    "UnsupportedError": "errors",
    "UqffError": "errors",
    "UqffWarning": "errors",
    "Writer": "execution.writer",
    "convert": "jobs.convert",
    "diff": "jobs.diff",
    "edit": "jobs.edit",
    "encode": "core.tensor",
    "load": "jobs.read",
    "make_model": "testing.model",
    "open": "jobs.read",
    "quantize": "jobs.quantize",
    "save": "jobs.save",
    "save_dcp": "jobs.save",
    "verify": "jobs.verify",
}

__all__ = [
    "Checkpoint",
    "InvalidError",
    "LimitError",
    "MalformedError",
    "Tensor",
    "UnsupportedError",
    "UqffError",
    "UqffWarning",
    "Writer",
    "__version__",
    "convert",
    "diff",
    "edit",
    "encode",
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

"""The records of UQFF 0.1.0 to 0.2.0, in which mistral.rs stored its layers before UQFF 1.0.

A *tensor record* is a dtype, a shape and a payload. A *layer record* is a version, a kind, the
arrays and fields of one weight, and an optional bias. Each kind is a family of quantization types.

The functions here read, skip and write one record at a time. The names that end in `Record` or
`Layer`, along with `VersionWord` and `DTypeCode`, are `construct` schemas of the bytes; the one
exception is `Layer` itself, which `read_layer` returns. `help` on a schema lists its fields. To
open a whole file, use `uqff.open`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uqff.records.schemas import (
        AfqLayer,
        DTypeCode,
        F8q8Layer,
        Fp8Layer,
        GgmlLayer,
        HqqLayer,
        LayerRecord,
        Mxfp4Layer,
        TensorRecord,
        UnquantLayer,
        VersionWord,
    )
    from uqff.records.streams import (
        Layer,
        LayerHeader,
        TensorHeader,
        read_layer,
        read_layer_at,
        read_tensor,
        read_tensor_at,
        skip_layer,
        skip_tensor,
        write_layer,
        write_tensor,
    )

__all__ = [
    "AfqLayer",
    "DTypeCode",
    "F8q8Layer",
    "Fp8Layer",
    "GgmlLayer",
    "HqqLayer",
    "Layer",
    "LayerHeader",
    "LayerRecord",
    "Mxfp4Layer",
    "TensorHeader",
    "TensorRecord",
    "UnquantLayer",
    "VersionWord",
    "read_layer",
    "read_layer_at",
    "read_tensor",
    "read_tensor_at",
    "skip_layer",
    "skip_tensor",
    "write_layer",
    "write_tensor",
]

_MODULES = ("schemas", "streams")


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, as jobs on other formats need no `construct`."""
    for module_name in _MODULES if name in __all__ else ():
        module = importlib.import_module(f"{__name__}.{module_name}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)

"""The records of UQFF 0.1.0 to 0.2.0: their construct schemas, and functions that read, skip and write them."""

from uqff.records.codec import (
    Layer,
    LayerHeader,
    TensorHeader,
    read_layer,
    read_tensor,
    skip_layer,
    skip_tensor,
    write_layer,
    write_tensor,
)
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
    "read_tensor",
    "skip_layer",
    "skip_tensor",
    "write_layer",
    "write_tensor",
]

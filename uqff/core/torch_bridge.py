"""Between torch's tensors and ours. Both ways go through raw bytes, since torch and numpy share few narrow floats."""

from typing import Any

import numpy as np

from uqff.core.view import ArrayView, Stored, View
from uqff.errors import ArgumentError, UnsupportedError
from uqff.extras import require
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import DTYPES, DType, find_dtype
from uqff.storage.buffers import allocate

_PACKED_F4 = "float4_e2m1fn_x2"  # torch counts bytes, each of which holds two elements


def is_torch(value: object) -> bool:
    return any(
        cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(value).__mro__
    )


def to_torch(view: View, dtype: DType) -> Any:
    torch = require("torch", "torch", "making torch tensors")
    shape, name = view.shape, dtype.array_name
    if dtype.name == "f4" and shape and shape[-1] % 2 == 0:
        shape, name = (*shape[:-1], shape[-1] // 2), _PACKED_F4
    if (dtype.bits < 8 and name != _PACKED_F4) or not hasattr(torch, name):
        message = (
            f"torch has no type for {dtype.name} in the shape {list(shape)}; ask for another dtype"
        )
        raise UnsupportedError("type-known", message, file=view.file, tensor=view.name)
    if not view.size:
        return torch.empty(shape, dtype=getattr(torch, name), device="cpu")
    data = allocate(dtype.nbytes(view.size))
    view.read_values_into(0, view.size, dtype, data)
    if not np.little_endian:
        data.view(f"u{dtype.word_nbytes}").byteswap(inplace=True)
    return torch.from_numpy(data).view(getattr(torch, name)).reshape(shape)


def from_torch(tensor: Any, name: str | None = None) -> View:
    """View a torch tensor's memory, with its strides. One on another device is copied to the CPU."""
    import torch

    if tensor.layout != torch.strided:
        raise ArgumentError(
            f"a tensor of layout {tensor.layout} cannot be stored; call to_dense() first"
        )
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if str(tensor.dtype).endswith(_PACKED_F4):
        data = tensor.view(torch.uint8).contiguous().reshape(-1).numpy()
        *outer, width = tensor.shape or (1,)
        return Stored.in_memory((*outer, 2 * width), Dense(DTYPES["f4"]), {DATA: data})
    dtype = find_dtype(tensor.dtype)
    return ArrayView(
        tensor.view(getattr(torch, f"int{dtype.bits}")).numpy().view(dtype.numpy), name
    )

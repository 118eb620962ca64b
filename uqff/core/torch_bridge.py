"""Conversions between torch's tensors and our views.

Both directions go through raw bytes, because torch and numpy have few narrow float types in common.
torch is optional, and is imported only when one of its tensors is given or asked for.
"""

from typing import Any

from uqff.core.view import ArrayView, Stored, View
from uqff.errors import ArgumentError, UnsupportedError
from uqff.extras import require
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import DTYPES, DType, find_dtype, swap_to_native
from uqff.storage.buffers import allocate

_PACKED_F4 = "float4_e2m1fn_x2"
"""The 4-bit float of torch. One element of it is a byte, which holds two of ours."""


def is_torch(value: object) -> bool:
    """Tell whether a value is a torch tensor, without importing torch."""
    classes = type(value).__mro__
    return any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in classes)


def to_torch(view: View, dtype: DType) -> Any:
    """Read a view's values as `dtype` into a new torch tensor on the CPU.

    Raises:
        UnsupportedError: torch has no such dtype, or cannot pack it in this shape.
        ModuleNotFoundError: torch is not installed.
    """
    torch = require("torch", "torch", "making torch tensors")
    shape, torch_name = view.shape, dtype.array_name
    if dtype.name == "f4" and shape and shape[-1] % 2 == 0:
        shape, torch_name = (*shape[:-1], shape[-1] // 2), _PACKED_F4
    fills_bytes = dtype.bits >= 8 or torch_name == _PACKED_F4
    if not fills_bytes or not hasattr(torch, torch_name):
        message = (
            f"torch has no type for {dtype.name} in the shape {list(shape)}; ask for another dtype"
        )
        raise UnsupportedError("type-known", message, file=view.file, tensor=view.name)
    torch_dtype = getattr(torch, torch_name)
    if not view.size:
        return torch.empty(shape, dtype=torch_dtype, device="cpu")
    data = allocate(dtype.nbytes(view.size))
    view.read_values_into(0, view.size, dtype, data)
    swap_to_native(data, dtype)
    return torch.from_numpy(data).view(torch_dtype).reshape(shape)


def from_torch(tensor: Any, name: str | None = None) -> View:
    """Make a view of a torch tensor's memory. A tensor on another device is copied to the CPU.

    Raises:
        ArgumentError: The tensor is sparse, or has another layout without strides.
        TypeError: No tensor file holds its dtype.
    """
    import torch

    if tensor.layout != torch.strided:
        message = f"a tensor of layout {tensor.layout} cannot be stored; call to_dense() first"
        raise ArgumentError(message)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if str(tensor.dtype).endswith(_PACKED_F4):
        data = tensor.view(torch.uint8).contiguous().reshape(-1).numpy()
        *outer, width = tensor.shape or (1,)
        return Stored.in_memory((*outer, 2 * width), Dense(DTYPES["f4"]), {DATA: data})
    dtype = find_dtype(tensor.dtype)
    # Both libraries have integers of every width, so the memory crosses over as those.
    integers = tensor.view(getattr(torch, f"int{dtype.bits}")).numpy()
    return ArrayView(integers.view(dtype.numpy), name)

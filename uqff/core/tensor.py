"""`Tensor`, the public face of a view, and `encode`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uqff.core.arrange import stack_views, take_item
from uqff.core.indexing import new_array, read_flat, read_index
from uqff.core.recode import Encoded, recode, uses_importance
from uqff.core.torch_bridge import from_torch, is_torch, to_torch
from uqff.core.view import ArrayView, Stored, View
from uqff.errors import ArgumentError
from uqff.quant.afq import Afq
from uqff.quant.codec import Codec, Importance, Shape
from uqff.quant.dense import Dense
from uqff.quant.dtypes import DTYPES, find_dtype, to_array, to_bytes
from uqff.quant.hqq import Hqq
from uqff.quant.names import find_codec
from uqff.storage.buffers import Array


class Tensor:
    """A dense or quantized tensor whose bytes are read when they are asked for."""

    __slots__ = ("_view",)

    def __init__(self, view: View, /) -> None:
        self._view = view

    @classmethod
    def from_parts(cls, type: str, shape: Sequence[int], parts: Mapping[str, Any]) -> "Tensor":
        """Make a tensor from its stored arrays: the inverse of `parts`."""
        arrays = {name: np.asarray(array) for name, array in parts.items()}
        shape = tuple(map(int, shape))
        codec = _codec_for(type, shape, arrays)
        if cause := codec.find_misfit(shape):
            raise ArgumentError(f"{codec.name} cannot hold the shape {shape}: {cause}")
        wanted = codec.parts(shape)
        if set(arrays) != set(wanted):
            raise ArgumentError(
                f"{codec.name} has the parts {', '.join(wanted)}, not {', '.join(arrays)}"
            )
        data = {name: to_bytes(arrays[name]) for name in wanted}
        for name, part in wanted.items():
            found = find_dtype(arrays[name].dtype)
            if found != part.dtype or data[name].size != part.nbytes:
                expected, got = (
                    f"{part.dtype.name} {part.shape}",
                    f"{found.name} {arrays[name].shape}",
                )
                raise ArgumentError(
                    f"the part {name!r} of {codec.name} {shape} must be {expected}, not {got}"
                )
        return cls(Stored.in_memory(shape, codec, data))

    @property
    def shape(self) -> Shape:
        """The logical shape, whatever the packing."""
        return self._view.shape

    @property
    def type(self) -> str:
        """A quantized type such as "q4k", or safetensors' name of a dtype in lower case, such as "bf16"."""
        return self._view.codec.name

    @property
    def nbytes(self) -> int:
        """The stored size of all the parts."""
        return self._view.nbytes

    @property
    def file(self) -> str | None:
        """The file that holds the main payload, or None for a computed tensor."""
        return self._view.file if isinstance(self._view, Stored) else None

    @property
    def offset(self) -> int | None:
        """Where the main payload starts in `file`."""
        return (
            self._view.main.offset
            if isinstance(self._view, Stored) and self._view.file is not None
            else None
        )

    @property
    def parts(self) -> dict[str, Array]:
        """The stored arrays: "data" for a dense tensor, else "blocks" and the type's scales."""
        data = self._view.read_parts()
        return {
            name: to_array(data[name], part.dtype, part.shape)
            for name, part in self._view.parts.items()
        }

    def numpy(self, dtype: Any = None) -> Array:
        """The values; float32 by default for a quantized type. A dense tensor may give a read-only view of its file."""
        view = self._view
        if (
            isinstance(view, Stored)
            and view.is_dense
            and (dtype is None or find_dtype(dtype) == view.dtype)
        ):
            source, offset, nbytes = view.main
            return to_array(source.view(offset, nbytes), view.dtype, view.shape)
        return read_array(view, dtype)

    def torch(self, dtype: Any = None) -> Any:
        """The values as a torch tensor with memory of its own."""
        return to_torch(self._view, self._view.dtype if dtype is None else find_dtype(dtype))

    def __getitem__(self, index: Any) -> Any:
        return read_index(self._view, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(read_array(self._view) if copy else self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<uqff.Tensor {self.type} {list(self.shape)}>"


def read_array(view: View, dtype: Any = None) -> Array:
    """All the values, in aligned, writable memory of their own."""
    target = view.dtype if dtype is None else find_dtype(dtype)
    out = new_array(view.shape, target)
    read_flat(view, 0, view.size, target, out.reshape(-1))
    return out


def make_view(value: Any, name: str | None = None) -> View:
    """Take whatever a caller may pass for a tensor: a `Tensor`, a numpy array or a torch tensor."""
    if isinstance(value, Tensor):
        return value._view
    return from_torch(value, name) if is_torch(value) else ArrayView(value, name)


def _codec_for(type: str, shape: Shape, arrays: Mapping[str, Array]) -> Codec:
    """The named type, with the group size and scale dtype that the arrays show."""
    if type.lower() in DTYPES:
        return Dense(DTYPES[type.lower()])
    narrow_hqq = {
        "hqq1": Hqq(1),
        "hqq2": Hqq(2),
        "hqq3": Hqq(3),
    }  # these can be read, and are never encoded
    codec = narrow_hqq.get(type.lower()) or find_codec(type)
    scales = arrays.get("scales")
    if isinstance(codec, Afq | Hqq) and scales is not None and scales.size:
        group_size = max(1, math.prod(shape) // scales.size)
        return dataclasses.replace(
            codec, group_size=group_size, scale_dtype=find_dtype(scales.dtype)
        )
    return codec


def encode_view(view: View, codec: Codec, importance: Importance | None = None) -> View:
    """Like `recoded`, and `importance` may also hold a row of weights for each matrix of a stack."""
    if importance is None or codec == view.codec or not uses_importance(codec, view):
        return recode(view, codec)
    rows = importance.reshape(-1, view.shape[-1])
    if len(rows) == 1:
        return Encoded(view, codec, rows[0])
    return stack_views(
        [Encoded(take_item(view, index), codec, row) for index, row in enumerate(rows)]
    )


def find_importance_misfit(importance: Importance, shape: Shape) -> str | None:
    lengths = {shape[-1], shape[0] * shape[-1]} if len(shape) == 3 else {shape[-1]}
    if importance.size not in lengths:
        return f"it has {importance.size} weights, and the tensor has {shape[-1]} columns"
    if not (np.isfinite(importance).all() and (importance >= 0).all()):
        return "its weights are not all finite and at least 0"
    return None


def encode(array: Any, type: str, *, importance: Any = None) -> Tensor:
    """Quantize an array at once. `importance` gives each column a weight, as an importance matrix does."""
    view, codec = make_view(array), find_codec(type)
    if not view.dtype.is_float:
        raise TypeError(f"only floats can be quantized, not {view.dtype.name}")
    if cause := codec.find_misfit(view.shape):
        raise ArgumentError(f"{codec.name} cannot hold the shape {view.shape}: {cause}")
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32)
        if not view.shape or (view.size and not uses_importance(codec, view)):
            raise ArgumentError(
                f"{codec.name} has no scales along the rows of {view.shape}, so it takes no importance"
            )
        if cause := find_importance_misfit(importance, view.shape):
            raise ArgumentError(f"the importance does not fit: {cause}")
    return Tensor(
        Stored.in_memory(view.shape, codec, encode_view(view, codec, importance).read_parts())
    )

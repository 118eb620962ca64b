"""`Tensor`, which is the public face of a view, and `encode`, which quantizes one array.

This is where a caller's arrays, names and shapes are checked and become views, and where views
become arrays again. The rest of the package works with views alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from uqff.core.arrange import stack_views, take_item
from uqff.core.indexing import allocate_array, read_flat, read_index
from uqff.core.recode import Encoded, recode, uses_importance
from uqff.core.torch_bridge import from_torch, is_torch, to_torch
from uqff.core.view import ArrayView, Stored, View
from uqff.errors import ArgumentError
from uqff.quant.codec import Codec, Importance, Shape
from uqff.quant.dtypes import DType, find_dtype, to_array, to_bytes
from uqff.quant.ggml_only import GgmlOnly
from uqff.quant.names import find_codec, normalize_type_name
from uqff.quant.types import ALL_TYPES
from uqff.storage.buffers import Array, Bytes


class Tensor:
    """A dense or quantized tensor whose bytes are read only when they are asked for.

    You get one from a `Checkpoint`, from `uqff.encode` or from `Tensor.from_parts`. `numpy()` and
    `torch()` give all its values, an index such as `tensor[10:20]` gives some of them, and `parts`
    gives the arrays as they are stored.

    A tensor can be pickled, as for a worker process. If its checkpoint has a path or URL, that is
    what travels, and the worker opens it again. Any other tensor takes its bytes along.
    """

    __slots__ = ("_find_view", "_known_view")

    def __init__(self, view: View | None, find_view: Callable[[], View] | None = None, /) -> None:
        self._known_view = view
        self._find_view = find_view  # It can be pickled, which a view of an open file cannot.

    @property
    def _view(self) -> View:
        if self._known_view is None:
            assert self._find_view is not None
            self._known_view = self._find_view()
        return self._known_view

    def __reduce__(self) -> tuple[Any, ...]:
        if self._find_view is not None:
            return Tensor, (None, self._find_view)
        view = self._view
        return Tensor, (Stored.in_memory(view.shape, view.codec, view.read_parts()),)

    @classmethod
    def from_parts(cls, type: str, shape: Sequence[int], parts: Mapping[str, Any]) -> "Tensor":
        """Make a tensor from its stored arrays. This is the inverse of `parts`.

        Args:
            type: A quantized type that UQFF holds, such as "q4k", or a dtype, such as "bf16".
            shape: The logical shape of the tensor.
            parts: The arrays by name, with the dtypes and sizes that `parts` gives them. For AFQ
                and HQQ, the group size and the dtype of the scales are taken from "scales".

        Returns:
            A tensor in memory, which may share that of the arrays.

        Raises:
            ValueError: The type is unknown or cannot hold the shape, or a part is missing, is
                extra, or has the wrong dtype or size.
            TypeError: An array has a dtype that no tensor file holds.
        """
        arrays = {name: np.asarray(array) for name, array in parts.items()}
        shape = tuple(map(int, shape))
        codec = _infer_codec(type, shape, arrays)
        _require_fit(codec, shape)
        return cls(Stored.in_memory(shape, codec, _convert_parts(codec, shape, arrays)))

    @property
    def shape(self) -> Shape:
        """The logical shape, however the values are packed."""
        return self._view.shape

    @property
    def type(self) -> str:
        """A quantized type such as "q4k", or a safetensors dtype in lower case, such as "bf16"."""
        return self._view.codec.name

    @property
    def nbytes(self) -> int:
        """The stored size of all the parts, in bytes."""
        return self._view.nbytes

    @property
    def file(self) -> str | None:
        """The file that holds the main payload, or None for a tensor that is computed."""
        return self._view.file if isinstance(self._view, Stored) else None

    @property
    def offset(self) -> int | None:
        """The byte of `file` at which the main payload starts, or None if there is no file."""
        if isinstance(self._view, Stored) and self._view.file is not None:
            return self._view.main.offset
        return None

    @property
    def parts(self) -> dict[str, Array]:
        """The stored arrays: "data" for a dense tensor, or else "blocks" and the type's scales."""
        data = self._view.read_parts()
        return {
            name: to_array(data[name], part.dtype, part.shape)
            for name, part in self._view.parts.items()
        }

    def numpy(self, dtype: Any = None) -> Array:
        """Read all the values as a numpy array, decoding them if they are quantized.

        Args:
            dtype: The dtype of the result, as a name such as "bf16" or a numpy or torch dtype. By
                default it is the tensor's own, or float32 for a quantized tensor.

        Returns:
            An array of the tensor's shape. For a dense tensor in its own dtype, this may be a
            read-only view of the file.

        Raises:
            TypeError: No tensor file holds `dtype`.
            UqffError: The values cannot be read or decoded.
            ModuleNotFoundError: The type is one that only the `gguf` package decodes, and that is
                not installed.
        """
        view = self._view
        if isinstance(view, Stored) and view.is_dense and _choose_dtype(view, dtype) == view.dtype:
            source, offset, nbytes = view.main
            return to_array(source.view(offset, nbytes), view.dtype, view.shape)
        return read_array(view, dtype)

    def torch(self, dtype: Any = None) -> Any:
        """Read all the values as a torch tensor, decoding them if they are quantized.

        Args:
            dtype: The dtype of the result, as for `numpy`.

        Returns:
            A tensor on the CPU, with memory of its own.

        Raises:
            TypeError: No tensor file holds `dtype`.
            UqffError: The values cannot be read or decoded, or torch has no such dtype.
            ModuleNotFoundError: torch is not installed, or `gguf` is needed as for `numpy`.
        """
        return to_torch(self._view, _choose_dtype(self._view, dtype))

    def __getitem__(self, index: Any) -> Any:
        """Read some of the values. Only the rows that hold them are read and decoded.

        Args:
            index: Integers, slices, `...` and None, as in numpy's basic indexing.

        Returns:
            What `self.numpy()[index]` would give, in memory of its own.

        Raises:
            IndexError: The index is out of bounds, or is of another kind, such as a list.
            UqffError: The values cannot be read or decoded.
        """
        return read_index(self._view, index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = read_array(self._view) if copy else self.numpy()
        return np.asarray(values, dtype)

    def __repr__(self) -> str:
        return f"<uqff.Tensor {self.type} {list(self.shape)}>"


def encode(array: Any, type: str, *, importance: Any = None) -> Tensor:
    """Quantize one array, at once and in memory.

    Args:
        array: The floats to quantize, as a numpy array, a torch tensor or a `Tensor`.
        type: The quantized type, by its name in mistral.rs or llama.cpp, such as "q4k" or "Q4_K".
        importance: A weight for each column, as an importance matrix gives it. Columns with more
            weight get less error. A stack of matrices may have a row of weights for each matrix.

    Returns:
        The quantized tensor.

    Raises:
        TypeError: The array does not hold floats.
        ValueError: The type is unknown or cannot hold the array's shape, or the importance does
            not fit the array or the type.
        InvalidError: A value is NaN or infinite, or is too large for the type.
    """
    view, codec = make_view(array), find_codec(type)
    if not view.dtype.is_float:
        raise TypeError(f"only floats can be quantized, not {view.dtype.name}")
    _require_fit(codec, view.shape)
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32)
        _require_usable_importance(importance, codec, view)
    parts = encode_view(view, codec, importance).read_parts()
    return Tensor(Stored.in_memory(view.shape, codec, parts))


def encode_view(view: View, codec: Codec, importance: Importance | None = None) -> View:
    """Do as `recode` does, but let `importance` have a row for each matrix of a stack."""
    if importance is None or codec == view.codec or not uses_importance(codec, view):
        return recode(view, codec)
    rows = importance.reshape(-1, view.shape[-1])
    if len(rows) == 1:
        return Encoded(view, codec, rows[0])
    matrices = [Encoded(take_item(view, index), codec, row) for index, row in enumerate(rows)]
    return stack_views(matrices)


def find_importance_misfit(importance: Importance, shape: Shape) -> str | None:
    """Return why these weights cannot guide a tensor of this shape, or None if they can."""
    columns = shape[-1]
    has_row_for_each_matrix = len(shape) == 3 and importance.size == shape[0] * columns
    if importance.size != columns and not has_row_for_each_matrix:
        return f"it has {importance.size} weights, and the tensor has {columns} columns"
    if not (np.isfinite(importance).all() and (importance >= 0).all()):
        return "its weights are not all finite and at least 0"
    return None


def make_view(value: Any, name: str | None = None) -> View:
    """Make a view of what a caller gave as a tensor: a `Tensor`, a torch tensor or an array."""
    if isinstance(value, Tensor):
        return value._view
    return from_torch(value, name) if is_torch(value) else ArrayView(value, name)


def read_array(view: View, dtype: Any = None) -> Array:
    """Read all of a view's values into an array with aligned, writable memory of its own."""
    target = _choose_dtype(view, dtype)
    out = allocate_array(view.shape, target)
    read_flat(view, 0, view.size, target, out.reshape(-1))
    return out


def _choose_dtype(view: View, dtype: Any) -> DType:
    """Return the dtype that a caller asked for, or the view's own if it asked for none."""
    return view.dtype if dtype is None else find_dtype(dtype)


def _infer_codec(type_name: str, shape: Shape, arrays: Mapping[str, Array]) -> Codec:
    """Find the named type, and give it the group size and the scale dtype that the arrays show."""
    codec = ALL_TYPES.get(type_name.lower()) or ALL_TYPES.get(normalize_type_name(type_name))
    if codec is None or isinstance(codec, GgmlOnly):
        codec = find_codec(type_name)  # It refuses the name, and lists the choices.
    scales = arrays.get("scales")
    if scales is None or not scales.size:
        return codec
    group_size = max(1, math.prod(shape) // scales.size)
    return codec.with_groups(group_size, find_dtype(scales.dtype))


def _convert_parts(codec: Codec, shape: Shape, arrays: Mapping[str, Array]) -> dict[str, Bytes]:
    """Turn a caller's arrays into bytes, and check that they are the parts that the type has."""
    wanted = codec.parts(shape)
    if set(arrays) != set(wanted):
        message = f"{codec.name} has the parts {', '.join(wanted)}, not {', '.join(arrays)}"
        raise ArgumentError(message)
    data = {name: to_bytes(arrays[name]) for name in wanted}
    for name, part in wanted.items():
        dtype = find_dtype(arrays[name].dtype)
        if dtype != part.dtype or data[name].size != part.nbytes:
            raise ArgumentError(
                f"the part {name!r} of {codec.name} {shape} must be "
                f"{part.dtype.name} {part.shape}, not {dtype.name} {arrays[name].shape}"
            )
    return data


def _require_fit(codec: Codec, shape: Shape) -> None:
    """Raise `ArgumentError` if the type cannot hold the shape."""
    if cause := codec.find_misfit(shape):
        raise ArgumentError(f"{codec.name} cannot hold the shape {shape}: {cause}")


def _require_usable_importance(importance: Importance, codec: Codec, view: View) -> None:
    """Raise `ArgumentError` if the importance would be ignored, or does not fit the tensor."""
    if not view.shape or (view.size and not uses_importance(codec, view)):
        raise ArgumentError(
            f"{codec.name} has no scales along the rows of {view.shape}, so it takes no importance"
        )
    if cause := find_importance_misfit(importance, view.shape):
        raise ArgumentError(f"the importance does not fit: {cause}")

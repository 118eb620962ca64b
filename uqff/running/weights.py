"""Tensors that stand for a model's weights, and read them only while they are needed.

transformers uses a `LazyWeight` like any parameter. A product with it reads the matrix a slab of
rows at a time, once on the way forward and once on the way back, and keeps none of it. A look-up
in an embedding reads only the tokens' rows. Any other operation gets the whole tensor for as long
as it lasts, so an architecture that does something unusual is still computed rightly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from uqff.core.arrange import Rows
from uqff.core.view import WORKING_DTYPES, View
from uqff.errors import UqffError
from uqff.quant.dtypes import F32, swap_to_native
from uqff.quant.floats import split_range
from uqff.running.tallies import Tally

_SLAB_SIZE = 1 << 22
"""How many values of a matrix are in memory at once."""


def read_floats(view: View, start: int, stop: int, device: torch.device) -> torch.Tensor:
    """Read a range of a view's values as float32. Narrower floats are widened on the device."""
    dtype = view.dtype if view.dtype in WORKING_DTYPES else F32
    values = torch.empty(stop - start, dtype=getattr(torch, dtype.array_name), device="cpu")
    data = values.view(torch.uint8).numpy()
    view.read_values_into(start, stop, dtype, data)
    swap_to_native(data, dtype)
    return values.to(device).float()


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight of the plain model: a matrix, a stack of experts, or one expert of a stack.

    Attributes:
        view: The whole weight.
        tally: Where its inputs and gradients are summed up, if a backward pass is run.
        expert: Which matrix of a stack is meant, or None for the whole weight.
    """

    view: View
    tally: Tally
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape if self.expert is None else self.view.shape[1:]

    def read_rows(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """Read some rows of the matrix."""
        height, width = self.view.shape[-2:]
        top = (self.expert or 0) * height
        values = read_floats(self.view, (top + start) * width, (top + stop) * width, device)
        return values.view(stop - start, width)

    def read_slabs(self, device: torch.device) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield all the rows of the matrix, some at a time, each after their range."""
        height, width = self.shape
        for start, stop in split_range(height, max(1, _SLAB_SIZE // width)):
            yield slice(start, stop), self.read_rows(start, stop, device)

    def read_whole(self, device: torch.device) -> torch.Tensor:
        if self.expert is None:
            return read_floats(self.view, 0, self.view.size, device).view(self.shape)
        return self.read_rows(0, self.shape[0], device)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """`inputs @ matrix.T`, whose backward pass feeds the matrix's tally."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        context.matrix = matrix
        context.save_for_backward(inputs)
        outputs = inputs.new_empty((len(inputs), matrix.shape[0]))
        for rows, slab in matrix.read_slabs(inputs.device):
            torch.mm(inputs, slab.T, out=outputs[:, rows])
        return outputs

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        matrix, (inputs,) = context.matrix, context.saved_tensors
        matrix.tally.add_product(matrix.expert, inputs, gradients)
        input_gradients = torch.zeros_like(inputs)
        for rows, slab in matrix.read_slabs(inputs.device):
            input_gradients.addmm_(gradients[:, rows], slab)
        return input_gradients, None


class _Placeholder(torch.Tensor):  # type: ignore[misc]
    """A float32 tensor with a shape and a device, whose values come from `read`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def read(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(_Placeholder, lambda weight: weight.read(), (args, kwargs))
        return function(*args, **(kwargs or {}))


class AbsentWeight(_Placeholder):
    """A parameter that the checkpoint does not supply. It does no harm if text never reaches it."""

    error: UqffError

    def __new__(
        cls, shape: Sequence[int], device: torch.device, error: UqffError
    ) -> "AbsentWeight":
        weight: AbsentWeight = cls._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=device
        )
        weight.error = error
        return weight

    def read(self) -> NoReturn:
        raise self.error


class LazyWeight(_Placeholder):
    """A parameter of two or more dimensions.

    Attributes:
        parts: The weights whose rows it holds, one after the other. transformers joins the gate
            and the up projection of experts, which the plain model keeps apart.
        is_transposed: Whether its last two axes are those of the parts, swapped.
    """

    parts: Sequence[Matrix]
    is_transposed: bool

    def __new__(
        cls, parts: Sequence[Matrix], device: torch.device, is_transposed: bool = False
    ) -> "LazyWeight":
        *outer, _, width = parts[0].shape
        height = sum(part.shape[-2] for part in parts)
        shape = (*outer, width, height) if is_transposed else (*outer, height, width)
        weight: LazyWeight = cls._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=device
        )
        weight.parts, weight.is_transposed = parts, is_transposed
        return weight

    def read(self) -> torch.Tensor:
        pieces = [part.read_whole(self.device) for part in self.parts]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -2)
        return whole.mT if self.is_transposed else whole

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        """Multiply each vector of `inputs` by the parts."""
        flat = inputs.reshape(-1, inputs.shape[-1])
        pieces = [_Product.apply(flat, part) for part in self.parts]
        outputs = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(function)
        if shortcut is not None and (result := shortcut(*args, **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _is_lazy(weight: object, rank: int, *, transposed: bool) -> bool:
    if not isinstance(weight, LazyWeight):
        return False
    return len(weight.parts[0].shape) == rank and weight.is_transposed == transposed


def _apply_linear(input: torch.Tensor, weight: Any, bias: Any = None) -> torch.Tensor | None:
    if not _is_lazy(weight, 2, transposed=False):
        return None
    outputs = weight.multiply(input)
    return outputs if bias is None else outputs + bias


def _apply_matmul(inputs: torch.Tensor, weight: Any) -> torch.Tensor | None:
    return weight.multiply(inputs) if _is_lazy(weight, 2, transposed=True) else None


def _apply_bmm(inputs: torch.Tensor, stack: Any) -> torch.Tensor | None:
    if not _is_lazy(stack, 3, transposed=True):
        return None
    return torch.stack([stack[expert].multiply(rows) for expert, rows in enumerate(inputs)])


def _apply_transpose(weight: Any) -> LazyWeight | None:
    if len(weight.parts[0].shape) != 2:
        return None
    return LazyWeight(weight.parts, weight.device, not weight.is_transposed)


def _apply_index(weight: Any, index: Any) -> torch.Tensor | None:
    """Take one expert of a stack, or one row of a matrix."""
    number, *rest = index if isinstance(index, tuple) else (index,)
    if isinstance(number, torch.Tensor) and not number.ndim:
        number = number.item()
    if not isinstance(weight, LazyWeight) or type(number) is not int:
        return None
    if not 0 <= number < len(weight):
        return None
    if weight.ndim == 3 and not rest:
        parts = [replace(part, expert=number) for part in weight.parts]
        return LazyWeight(parts, weight.device, weight.is_transposed)
    if _is_lazy(weight, 2, transposed=False) and len(weight.parts) == 1:
        return weight.parts[0].read_rows(number, number + 1, weight.device)[(0, *rest)]
    return None


def _apply_embedding(input: torch.Tensor, weight: Any, *_: Any, **__: Any) -> torch.Tensor | None:
    if not _is_lazy(weight, 2, transposed=False):
        return None
    [matrix], (height, width) = weight.parts, weight.shape
    tokens, positions = np.unique(input.cpu().numpy().ravel(), return_inverse=True)
    if tokens[0] < 0 or tokens[-1] >= height:
        raise IndexError(f"{matrix.view.name} has {height:,} rows, and row {tokens[-1]:,} is used")
    needed = Rows(matrix.view, (len(tokens), width), width, lambda rows: tokens[rows])
    table = read_floats(needed, 0, needed.size, weight.device).view(needed.shape)
    vectors = table[torch.from_numpy(positions).to(weight.device)]
    if torch.is_grad_enabled():  # The backward pass ends here.
        vectors.requires_grad_().register_hook(
            lambda gradients: matrix.tally.add_lookup(input.flatten(), gradients)
        )
    return vectors.view(*input.shape, width).clone()  # Some architectures scale it in place.


# Each takes the arguments of its operation, and returns None if it does not apply to them.
_SHORTCUTS: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.linear: _apply_linear,
    functional.embedding: _apply_embedding,
    torch.matmul: _apply_matmul,
    torch.Tensor.matmul: _apply_matmul,
    torch.Tensor.__matmul__: _apply_matmul,
    torch.bmm: _apply_bmm,
    torch.Tensor.t: _apply_transpose,
    torch.Tensor.T.__get__: _apply_transpose,
    torch.Tensor.__getitem__: _apply_index,
}

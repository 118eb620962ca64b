"""The result of `uqff.diff`, which compares a model B with a model A."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from uqff.jobs.reprs import format_briefly
from uqff.quant.codec import Shape

Status: TypeAlias = Literal["equal", "different", "shape", "only_a", "only_b"]


@dataclass(frozen=True, slots=True)
class TensorDiff:
    """How one tensor differs between the two models.

    The three measures are None if the values could not be compared. A shape and a type are None
    for a model that lacks the tensor.

    Attributes:
        name: The tensor's name.
        status: "equal" or "different" if the values were compared, "shape" if the shapes differ,
            and "only_a" or "only_b" if only one model has the tensor.
        relative_rmse: The root mean square of B - A, divided by that of A. It is infinite if the
            two differ and A is all zero, or if only one side has a NaN or an infinity.
        max_abs_error: The largest difference between two corresponding values.
        cosine: The cosine similarity of the two tensors.
        shape_a: The shape in A.
        shape_b: The shape in B.
        type_a: The type that A stores it in.
        type_b: The type that B stores it in.
        differing: How many values differ. It is None if they could not be compared.
        first_index: The index of the first value that differs, in row-major order, or None.
        file_a: The file in which A stores that value, or None if there is no such value.
        offset_a: Where in that file it lies. For a quantized value this is where the codes of its
            block start.
        file_b: The file in which B stores that value.
        offset_b: Where in that file it lies.
    """

    name: str
    status: Status
    relative_rmse: float | None
    max_abs_error: float | None
    cosine: float | None
    shape_a: Shape | None
    shape_b: Shape | None
    type_a: str | None
    type_b: str | None
    differing: int | None = None
    first_index: tuple[int, ...] | None = None
    file_a: str | None = None
    offset_a: int | None = None
    file_b: str | None = None
    offset_b: int | None = None

    def is_within(self, max_error: float | None) -> bool:
        """Tell whether the difference is acceptable.

        Args:
            max_error: The largest relative RMSE to accept. None and 0 accept only equal values.

        Returns:
            True if the tensor is equal in both models, or differs by at most `max_error`.
        """
        if self.status == "equal":
            return True
        if not max_error or self.relative_rmse is None:
            return False
        return bool(self.relative_rmse <= max_error)


@dataclass(frozen=True, slots=True)
class DiffResult:
    """How two models differ.

    Attributes:
        a: The name of model A, to which errors are relative.
        b: The name of model B.
        equal: Whether both have the same tensors, with the same values.
        ok: Whether every tensor is equal, or within `max_error`.
        max_error: The largest relative RMSE that the caller accepts, if one was given.
        tensors: A comparison for each tensor, with the worst first.
    """

    a: str
    b: str
    equal: bool
    ok: bool
    max_error: float | None
    tensors: tuple[TensorDiff, ...]

    __repr__ = format_briefly

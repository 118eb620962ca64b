"""What `uqff.diff` returns."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from uqff.quant.codec import Shape

Status: TypeAlias = Literal["equal", "different", "shape", "only_a", "only_b"]


@dataclass(frozen=True, slots=True)
class TensorDiff:
    """The three figures are None where values could not be compared."""

    name: str
    status: Status
    relative_rmse: (
        float | None
    )  # infinite if A is all zero, or if a NaN or an infinity is on one side only
    max_abs_error: float | None
    cosine: float | None
    shape_a: Shape | None
    shape_b: Shape | None
    type_a: str | None
    type_b: str | None

    def is_within(self, max_error: float | None) -> bool:
        if self.status == "equal":
            return True
        return bool(
            max_error and self.relative_rmse is not None and self.relative_rmse <= max_error
        )


@dataclass(frozen=True, slots=True)
class DiffResult:
    a: str
    b: str
    equal: bool
    ok: bool  # equal, or within `max_error`
    max_error: float | None
    tensors: tuple[TensorDiff, ...]  # worst first

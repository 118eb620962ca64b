"""What a tensor's values must be: finite, and for a matrix not all zero."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from uqff.architectures.roles import EMBEDDINGS, EXPERTS, Role
from uqff.core.view import UNIT, View
from uqff.errors import Finding
from uqff.jobs.verify.screens import SUSPECT, VITAL
from uqff.quant import floats
from uqff.quant.codec import MAIN
from uqff.quant.dense import DATA
from uqff.quant.dtypes import F32, to_array
from uqff.quant.fp8 import SCALARS

_HOLE_NBYTES = 1 << 20  # what a download in pieces leaves blank when it is cut off
_PADDED_ROLES = EMBEDDINGS | {Role.HEAD}  # a vocabulary may end in blank rows


class Tally:
    """What the screens have seen of one tensor. Threads only ever add to it, so it needs no lock."""

    def __init__(
        self, name: str, view: View, role: Role, *, is_layer: bool, is_gain: bool = False
    ) -> None:
        self.is_gain = is_gain  # a norm's weight, which no signal passes if it is blank
        self.name, self.view, self.is_layer = name, view, is_layer or not view.is_dense
        is_stack = len(view.shape) == 3 and role in EXPERTS
        self._may_end_blank = role in _PADDED_ROLES
        self.matrices = (
            view.shape[0]
            if is_stack and view.codec.can_move_rows(view.size // view.shape[0])
            else 1
        )
        self.suspect = False
        self.unchecked: str | None = None  # why its values cannot be had
        self._holes: list[int] = []
        self._bad_scalars: set[str] = set()
        self._filled: dict[str, set[int]] = {}

    def note(self, part: str, matrix: int, magnitude: float, nbytes: int) -> None:
        filled = self._filled.setdefault(part, set())
        if magnitude:
            filled.add(matrix)
        elif nbytes >= _HOLE_NBYTES and part in VITAL:
            self._holes.append(nbytes)
        if not (math.isfinite(magnitude) if self.view.is_dense else magnitude < SUSPECT):
            self.suspect = True
        if part in SCALARS and not math.isfinite(magnitude):
            self._bad_scalars.add(part)

    def _not_finite(self) -> Finding | None:
        view, dtype = self.view, floats.F64 if self.view.dtype == floats.F64 else F32
        first, nans, infinities = None, 0, 0
        for start, stop in floats.split_range(view.size, UNIT):
            values = to_array(view.read_values(start, stop, dtype), dtype)
            if (bad := np.flatnonzero(~np.isfinite(values))).size:
                first = start + int(bad[0]) if first is None else first
                nans, infinities = (
                    nans + int(np.isnan(values).sum()),
                    infinities + int(np.isinf(values).sum()),
                )
        if first is None and self._bad_scalars:  # those that only a GPU multiplies by
            message = f"its scale {min(self._bad_scalars)} is not finite"
            return Finding("values-finite", "error", view.file, self.name, message)
        if first is None:
            return None
        counts = " and ".join(
            f"{n:,} {kind}" for n, kind in ((nans, "NaN"), (infinities, "infinite")) if n
        )
        where = [int(index) for index in np.unravel_index(first, view.shape)]
        verb = "holds" if view.is_dense else "decodes to"
        # An attention mask holds infinities by design.
        is_error = nans or self.is_layer or self.name.endswith((".weight", ".bias"))
        message = f"it {verb} {counts} value{'s' * (nans + infinities > 1)}, the first at {where}"
        return Finding(
            "values-finite", "error" if is_error else "warning", view.file, self.name, message
        )

    def _blank(self) -> Finding | None:
        for part in sorted(self._filled.keys() & VITAL):
            filled = self._filled[part]
            count = (
                self.matrices if part not in self.view.parts or self.view.parts[part].step else 1
            )
            if len(filled) < count:
                what = (
                    "values"
                    if part == DATA or len(self._filled) == 1
                    else "codes"
                    if part == MAIN
                    else "scales"
                )
                message = f"all its {what} are zero"
                if filled:
                    first = next(number for number in range(count) if number not in filled)
                    message += f" in {count - len(filled)} of its {count} experts, the first being expert {first}"
                # A matrix that is no layer of a known model may be blank by design, as a new LoRA's B is.
                severity: Literal["error", "warning"] = "error" if self.is_layer else "warning"
                return Finding("matrix-not-blank", severity, self.view.file, self.name, message)
        if self._holes and self.is_layer and not self._may_end_blank:
            message = f"at least {sum(self._holes):,} of its bytes are blank, in long runs; was a download cut off?"
            return Finding("matrix-not-blank", "warning", self.view.file, self.name, message)
        return None

    def findings(self) -> Iterator[Finding]:
        if self.unchecked is not None:
            message = f"its values were not checked: {self.unchecked}"
            yield Finding("type-known", "warning", self.view.file, self.name, message)
            return
        if self.suspect and (finding := self._not_finite()):
            yield finding
        if (len(self.view.shape) >= 2 or self.is_gain) and (finding := self._blank()):
            yield finding

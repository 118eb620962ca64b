"""The two rules for a tensor's values: they are finite, and those of a matrix are not all zero.

The pass over the payloads screens each chunk and notes the outcome in the tensor's `Tally`.
Afterwards the tally turns what it has gathered into findings.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from uqff.architectures.roles import EMBEDDINGS, EXPERTS, Role
from uqff.core.view import UNIT, FileOffset, Stored, View
from uqff.errors import Finding, UqffError
from uqff.jobs.verify.screens import SUSPECT, VITAL
from uqff.quant import floats
from uqff.quant.codec import MAIN
from uqff.quant.dense import DATA
from uqff.quant.dtypes import DTYPES, F32, DType, to_array
from uqff.quant.fp8 import SCALARS

_HOLE_NBYTES = 1 << 20  # A download in pieces leaves runs this long blank when it is cut off.
_PADDED_ROLES = EMBEDDINGS | {Role.HEAD}  # A vocabulary may end in blank rows.


class _NotFinite(NamedTuple):
    """The values of a tensor that are not finite."""

    first_index: int  # in the flattened tensor
    nans: int
    infinities: int


class Tally:
    """What the screens have seen of one tensor. Threads only ever add to it, so it needs no lock.

    Args:
        name: The tensor's name in its file.
        view: The tensor.
        role: What the tensor does in its model.
        is_layer: Whether it is known to be a weight that the model computes with. A quantized
            tensor always counts as one.
        is_gain: Whether it is a norm's weight, which lets no signal pass if it is blank.

    Attributes:
        matrix_count: How many equal slices are judged apart. It is 1, except that in a stack
            whose rows are stored on their own each expert is a slice.
        unchecked_cause: Why the values cannot be decoded, or None if they can.
        error: A fault that has stopped the decoding, such as a group that has no scale.
    """

    def __init__(
        self, name: str, view: View, role: Role, *, is_layer: bool, is_gain: bool = False
    ) -> None:
        self.name = name
        self.view = view
        self.matrix_count = _count_matrices(view, role)
        self.unchecked_cause: str | None = None
        self.error: UqffError | None = None
        self._is_layer = is_layer or not view.is_dense
        self._is_gain = is_gain
        self._may_end_blank = role in _PADDED_ROLES
        self._is_suspect = False
        self._hole_sizes: list[int] = []
        self._bad_scalars: set[str] = set()
        self._filled_matrices: dict[str, set[int]] = {}  # For each part, those that are not blank.

    def note(self, part: str, matrix: int, magnitude: float, nbytes: int) -> None:
        """Record the magnitude that a screen gave for `nbytes` of one part of one matrix."""
        filled = self._filled_matrices.setdefault(part, set())
        if magnitude:
            filled.add(matrix)
        elif nbytes >= _HOLE_NBYTES and part in VITAL:
            self._hole_sizes.append(nbytes)

        is_finite = math.isfinite(magnitude)
        is_sound = is_finite if self.view.is_dense else magnitude < SUSPECT
        if not is_sound:
            self._is_suspect = True
        if part in SCALARS and not is_finite:
            self._bad_scalars.add(part)

    def list_findings(self) -> Iterator[Finding]:
        """List what is wrong with the tensor. One that a screen has doubted is decoded for this."""
        if self.error is not None:
            raise self.error
        if self.unchecked_cause is not None:
            message = f"its values were not checked: {self.unchecked_cause}"
            yield self._make_finding("type-known", message, is_error=False)
            return
        if self._is_suspect:
            yield from self._check_finite()
        if len(self.view.shape) >= 2 or self._is_gain:
            yield from self._check_not_blank()

    def _check_finite(self) -> Iterator[Finding]:
        found = _find_not_finite(self.view)
        if found is not None:
            # An attention mask holds infinities by design, so those alone may be no error.
            is_parameter = self._is_layer or self.name.endswith((".weight", ".bias"))
            message = _describe_not_finite(self.view, found)
            finding = self._make_finding(
                "values-finite", message, is_error=found.nans > 0 or is_parameter
            )
            file, offset = _locate_cause(self.view, found.first_index) or (finding.file, None)
            yield replace(finding, file=file, offset=offset)
        elif self._bad_scalars:
            # Only a GPU multiplies by these scales, so decoding has not shown them.
            scalar = min(self._bad_scalars)
            message = f"its scale {scalar} is not finite"
            offset = self.view.spans[scalar].offset if isinstance(self.view, Stored) else None
            yield replace(
                self._make_finding("values-finite", message, is_error=True), offset=offset
            )

    def _check_not_blank(self) -> Iterator[Finding]:
        for part in sorted(self._filled_matrices.keys() & VITAL):
            if message := self._describe_blank(part):
                # A matrix that is no layer of a known model may be blank by design, as the B of a
                # new LoRA is.
                yield self._make_finding("matrix-not-blank", message, is_error=self._is_layer)
                return
        if self._hole_sizes and self._is_layer and not self._may_end_blank:
            message = (
                f"at least {sum(self._hole_sizes):,} of its bytes are blank, in long runs; "
                "was a download cut off?"
            )
            yield self._make_finding("matrix-not-blank", message, is_error=False)

    def _describe_blank(self, part: str) -> str | None:
        """Return a message if a part is blank in the whole tensor, or in some of its experts."""
        parts, filled = self.view.parts, self._filled_matrices[part]
        is_shared_by_all = part in parts and not parts[part].step
        count = 1 if is_shared_by_all else self.matrix_count
        if len(filled) >= count:
            return None
        message = f"all its {self._name_contents(part)} are zero"
        if filled:
            first = next(number for number in range(count) if number not in filled)
            blank_count = count - len(filled)
            message += f" in {blank_count} of its {count} experts, the first being expert {first}"
        return message

    def _name_contents(self, part: str) -> str:
        if part == DATA or len(self._filled_matrices) == 1:
            return "values"
        return "codes" if part == MAIN else "scales"

    def _make_finding(self, rule: str, message: str, *, is_error: bool) -> Finding:
        severity: Literal["error", "warning"] = "error" if is_error else "warning"
        return Finding(rule, severity, self.view.file, self.name, message)


def _count_matrices(view: View, role: Role) -> int:
    is_stack = len(view.shape) == 3 and role in EXPERTS
    if is_stack and view.codec.can_move_rows(view.size // view.shape[0]):
        return view.shape[0]
    return 1


def _find_not_finite(view: View) -> _NotFinite | None:
    """Decode a tensor a unit at a time and count its NaNs and infinities, if it has any."""
    dtype = floats.F64 if view.dtype == floats.F64 else F32
    first_index = None
    nans = infinities = 0
    for start, stop in floats.split_range(view.size, UNIT):
        values = to_array(view.read_values(start, stop, dtype), dtype)
        bad_indexes = np.flatnonzero(~np.isfinite(values))
        if not bad_indexes.size:
            continue
        if first_index is None:
            first_index = start + int(bad_indexes[0])
        nans += int(np.isnan(values).sum())
        infinities += int(np.isinf(values).sum())
    return None if first_index is None else _NotFinite(first_index, nans, infinities)


def _list_block_floats(view: Stored, position: int) -> Iterator[tuple[str, int, DType]]:
    """Yield the part, the offset in it and the dtype of each float in a value's block."""
    codec = view.codec
    block = position % view.block_count if codec.interleaved else position // codec.block_size
    for name, part in view.parts.items():
        start, _ = part.locate_blocks(block, block + 1)[0]
        if part.dtype.is_float:
            yield name, start, part.dtype
        elif name == MAIN and codec.scale_layout is not None:
            for offset, dtype in codec.scale_layout.in_blocks:
                yield name, start + offset, dtype
        elif codec.scale_layout is not None and name == codec.scale_layout.exponent_part:
            yield name, start, DTYPES["f8_e8m0"]


def _locate_cause(view: View, position: int) -> FileOffset | None:
    """Return where a value that is not finite lies, or the scale that makes it so."""
    if isinstance(view, Stored) and not view.is_dense:
        for name, within, dtype in _list_block_floats(view, position):
            source, part_offset, _ = view.spans[name]
            data = source.read(part_offset + within, dtype.word_nbytes)
            if not np.isfinite(to_array(data, dtype).astype(np.float32)).all():
                return FileOffset(source.name, source.find_file_offset(part_offset + within))
    return view.locate_value(position)


def _describe_not_finite(view: View, found: _NotFinite) -> str:
    kinds = {"NaN": found.nans, "infinite": found.infinities}
    counts = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    noun = "values" if found.nans + found.infinities > 1 else "value"
    verb = "holds" if view.is_dense else "decodes to"
    position = [int(index) for index in np.unravel_index(found.first_index, view.shape)]
    return f"it {verb} {counts} {noun}, the first at {position}"

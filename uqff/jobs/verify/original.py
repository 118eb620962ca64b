"""A model against the checkpoint that it was made from."""

from collections.abc import Callable, Sequence

from uqff.core.model import Layout, Model
from uqff.core.view import View
from uqff.errors import Finding
from uqff.jobs.distance import count_compared_bytes, measure_distances
from uqff.jobs.pairing import (
    add_views,
    find_spare_head,
    find_text_prefix,
    get_stored_codec,
    pair_tensors,
)
from uqff.jobs.verify.config import name_as_stored, report_absent, report_misshapen
from uqff.jobs.verify.subject import Subject
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16
from uqff.sources.plain import decode_checkpoint


def _bound_error(codec: Codec, layout: Layout) -> float:
    """Return the largest relative RMSE that storing weights in this type explains."""
    if layout == Layout.UQFF and isinstance(codec, Dense) and codec.dtype.is_float:
        # mistral.rs may have held a tensor in 16 bits before it stored it in 32.
        return max(codec.max_relative_error, Dense(BF16).max_relative_error)
    return codec.max_relative_error


class Comparison:
    """Making one checks names and shapes."""

    def __init__(self, subjects: Sequence[Subject], original: Model | None) -> None:
        self._names: list[tuple[Subject, str]] = []
        self._pairs: list[tuple[View, View]] = []
        if original is not None:
            source = decode_checkpoint(original)
            for subject in subjects:
                with subject.findings.guard():
                    self._add(subject, source, find_spare_head(original, source))
        self.nbytes = count_compared_bytes(self._pairs)

    def _add(self, subject: Subject, source: Model, their_head: dict[str, View]) -> None:
        if (model := subject.decode()) is None:
            return
        if head := find_spare_head(subject.model, model):
            source, model = add_views(source, their_head), add_views(model, head)
        theirs, ours = pair_tensors(source, model)
        # Every runtime computes the rotary frequencies anew.
        shapes = {
            name: view.shape for name, view in theirs.items() if not name.endswith(".inv_freq")
        }
        prefix = find_text_prefix(source, model)
        if others := [name for name in shapes if not name.startswith(prefix)]:
            message = f"it holds the text model alone, and so lacks {len(others):,} of the original's tensors"
            subject.findings.warn("original-matches", message, file=model.name)
            shapes = {name: shape for name, shape in shapes.items() if name.startswith(prefix)}
        report_absent(
            subject,
            "original-matches",
            [name for name in shapes if name not in ours],
            "the original has it",
        )
        report_misshapen(subject, "original-matches", ours, shapes, "the original's is")
        for name, shape in shapes.items():
            if name in ours and ours[name].shape == shape:
                self._names.append((subject, name))
                self._pairs.append((theirs[name], ours[name]))

    def check_values(
        self, skipped_types: set[str], threads: int, tick: Callable[[int], object]
    ) -> None:
        found: dict[Subject, list[Finding]] = {subject: [] for subject, _ in self._names}
        faulty = {subject: subject.faulty for subject in found}
        kept = [
            at
            for at, (_, view) in enumerate(self._pairs)
            if get_stored_codec(view).name not in skipped_types
        ]
        for at, distance in zip(
            kept, measure_distances([self._pairs[at] for at in kept], threads, tick), strict=True
        ):
            (subject, name), (_, view) = self._names[at], self._pairs[at]
            codec, stored = get_stored_codec(view), name_as_stored(subject.model, name)
            bound = _bound_error(codec, subject.model.layout)
            if distance.relative_rmse > bound and not {stored, view.name} & faulty[subject]:
                faulty[subject].add(stored)
                message = (
                    f"its relative RMSE from the original is {distance.relative_rmse:.3g}, and {codec.name} explains "
                    f"at most {bound:.3g}; it is damaged, or was made from other weights"
                )
                found[subject].append(
                    Finding("original-matches", "error", view.file, stored, message)
                )
        for subject, findings in found.items():
            subject.report(findings)

"""A model against the checkpoint that it was made from."""

from collections.abc import Callable, Sequence

from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import Finding
from uqff.jobs.compare import (
    compared_nbytes,
    distances,
    paired,
    spare_head,
    stored_codec,
    text_prefix,
    with_views,
)
from uqff.jobs.sources import plain
from uqff.jobs.verify.config import absent, misshapen, stored_name
from uqff.jobs.verify.subject import Subject
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense

# About twice the relative RMSE of the engine's quantizers on heavy-tailed weights. Unrelated weights give 1.4.
_BOUNDS = {
    name: bound
    for bound, names in {
        0.02: "q8_0 q8_1 afq8 hqq8",
        0.03: "q8k",
        0.06: "q6k afq6",
        0.12: "q5_0 q5_1 q5k fp8 f8q8",
        0.25: "q4_0 q4_1 q4k afq4 hqq4",
        0.45: "q3k mxfp4",
        0.5: "afq3 hqq3",
        0.7: "q2k",
    }.items()
    for name in names.split()
}
_COARSEST = 0.9  # 2 bits or fewer, and GGUF's other types
_DENSE_BOUNDS = {8: 0.12, 16: 2**-8, 32: 1e-5, 64: 1e-5}


def error_bound(codec: Codec, format: str) -> float:
    """The largest relative RMSE that storing weights in this type explains."""
    if not isinstance(codec, Dense):
        return _BOUNDS.get(codec.name, _COARSEST)
    if not codec.dtype.is_float:
        return 0
    # The engine may have held a tensor in 16 bits before it stored it in 32.
    return _DENSE_BOUNDS.get(min(codec.dtype.bits, 16 if format == "uqff" else 64), _COARSEST)


class Comparison:
    """Making one checks names and shapes."""

    def __init__(self, subjects: Sequence[Subject], original: Model | None) -> None:
        self._names: list[tuple[Subject, str]] = []
        self._pairs: list[tuple[View, View]] = []
        if original is not None:
            source = plain(original)[0]
            for subject in subjects:
                with subject.findings.guard():
                    self._add(subject, source, spare_head(original, source))
        self.nbytes = compared_nbytes(self._pairs)

    def _add(self, subject: Subject, source: Model, their_head: dict[str, View]) -> None:
        if (model := subject.plain()) is None:
            return
        if head := spare_head(subject.model, model):
            source, model = with_views(source, their_head), with_views(model, head)
        theirs, ours = paired(source, model)
        # Every runtime computes the rotary frequencies anew.
        shapes = {
            name: view.shape for name, view in theirs.items() if not name.endswith(".inv_freq")
        }
        prefix = text_prefix(source, model)
        if others := [name for name in shapes if not name.startswith(prefix)]:
            message = f"it holds the text model alone, and so lacks {len(others):,} of the original's tensors"
            subject.findings.warn("original-matches", message, file=model.name)
            shapes = {name: shape for name, shape in shapes.items() if name.startswith(prefix)}
        absent(
            subject,
            "original-matches",
            [name for name in shapes if name not in ours],
            "the original has it",
        )
        misshapen(subject, "original-matches", ours, shapes, "the original's is")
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
            if stored_codec(view).name not in skipped_types
        ]
        for at, distance in zip(
            kept, distances([self._pairs[at] for at in kept], threads, tick), strict=True
        ):
            (subject, name), (_, view) = self._names[at], self._pairs[at]
            codec, stored = stored_codec(view), stored_name(subject.model, name)
            bound = error_bound(codec, subject.model.format)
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

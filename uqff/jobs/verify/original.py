"""Comparing a model with the checkpoint that it was made from, for `verify --original`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from uqff.core.model import Layout, Model
from uqff.core.shifted import Shifted
from uqff.core.view import View
from uqff.errors import Finding, UqffError, quote
from uqff.jobs.distance import Distance, count_compared_bytes, measure_distances
from uqff.jobs.pairing import (
    add_views,
    find_spare_head,
    get_stored_codec,
    list_lacking_towers,
    pair_tensors,
)
from uqff.jobs.underflow import measure_underflow
from uqff.jobs.verify.config import name_as_stored, report_absent, report_misshapen
from uqff.jobs.verify.fingerprint import check_fingerprints
from uqff.jobs.verify.subject import Subject
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16
from uqff.quant.types import TYPES
from uqff.sources.earlier_types import read_earlier_types
from uqff.sources.plain import decode_checkpoint
from uqff.sources.samples import Matrix
from uqff.sources.side_files import SideFiles

_UNDERFLOW_MARGIN = 1.5  # Another encoder may lose more of very small values than ours does.

_Severity: TypeAlias = Literal["error", "warning"]


class _Match(NamedTuple):
    """A tensor that a subject and the original both have, in the same shape."""

    subject: Subject
    name: str
    original: View
    view: View


class Comparison:
    """A comparison in two steps. The constructor checks names and shapes, and reads no values.

    Args:
        subjects: The models to check. Each receives its own findings.
        original: The checkpoint that they were made from. With None, nothing is compared.

    Attributes:
        nbytes: How many bytes `check_values`, the second step, has to read.
    """

    def __init__(self, subjects: Sequence[Subject], original: Model | None) -> None:
        self._subjects = subjects
        self._original = original
        self._matches: list[_Match] = []
        if original is not None:
            source = decode_checkpoint(original)
            for subject in filter(_is_made_from_weights, subjects):
                with subject.findings.guard():
                    self._matches += _match_tensors(
                        subject, source, find_spare_head(original, source)
                    )
        self.nbytes = count_compared_bytes(_list_pairs(self._matches))

    def check_values(
        self, skipped_types: set[str], threads: int, tick: Callable[[int], object]
    ) -> None:
        """Report each tensor that is further from the original than its type explains.

        Then compare the fingerprints, which tell apart models that lie closer together than that.

        Args:
            skipped_types: The names of the types that cannot be decoded.
            threads: How many threads to use.
            tick: Is called now and then with the bytes done.
        """
        found: dict[Subject, list[Finding]] = {match.subject: [] for match in self._matches}
        # Each is a set of our own, which grows as tensors are reported.
        faulty = {subject: subject.faulty for subject in found}
        matches = [
            match
            for match in self._matches
            if get_stored_codec(match.view).name not in skipped_types
        ]
        distances = measure_distances(_list_pairs(matches), threads, tick)
        for match, distance in zip(matches, distances, strict=True):
            subject, view = match.subject, match.view
            stored_name = name_as_stored(subject.model, match.name)
            if stored_name in faulty[subject] or view.name in faulty[subject]:
                continue
            if excess := _explain_excess(match, distance):
                severity, message = excess
                faulty[subject].add(stored_name)  # Several experts share the name of one stack.
                file, offset = view.locate_value(0) or (view.file, None)
                found[subject].append(
                    Finding("original-matches", severity, file, stored_name, message, offset)
                )
        for subject, findings in found.items():
            for severity in ("error", "warning"):  # Only findings of one kind may be summed up.
                subject.report([each for each in findings if each.severity == severity])
        if self._original is not None:
            far = [subject for subject, findings in found.items() if _has_error(findings)]
            close = [subject for subject in self._subjects if subject not in far]
            check_fingerprints(close, self._original)


def _is_made_from_weights(subject: Subject) -> bool:
    """An importance matrix may lie among the GGUFs of a folder."""
    return subject.model.metadata.get("general.type") != "imatrix"


def _has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _list_pairs(matches: Sequence[_Match]) -> list[tuple[View, View]]:
    return [(match.original, match.view) for match in matches]


def _match_tensors(subject: Subject, source: Model, source_head: dict[str, View]) -> list[_Match]:
    """Report the source's tensors that are absent or have another shape, and return the rest."""
    model = subject.decode()
    if model is None:
        return []
    _report_lost_templates(subject, model, source)
    # An old export of a tied model also holds a quantized head, unlike its checkpoint.
    if head := find_spare_head(subject.model, model):
        source = add_views(source, source_head)
        model = add_views(model, head)
    originals, views = pair_tensors(source, model)

    # Every runtime computes the rotary frequencies anew, so a model need not keep them.
    wanted = [name for name in originals if not name.endswith(".inv_freq")]
    lacking_prefixes = list_lacking_towers(source, model)
    shapes = {
        name: originals[name].shape for name in wanted if not name.startswith(lacking_prefixes)
    }
    if outside_count := len(wanted) - len(shapes):
        message = (
            f"it holds the text model alone, and so lacks {outside_count:,} "
            "of the original's tensors"
        )
        subject.findings.warn("original-matches", message, file=model.name)

    absent = [name for name in shapes if name not in views]
    report_absent(subject, "original-matches", absent, "the original has it")
    report_misshapen(subject, "original-matches", views, shapes, "the original's is")
    if any(view.codec.name.startswith("awq") for view in model.views.values()):
        message = "AWQ moves scales between a layer and those before it, so no value was compared"
        subject.findings.warn("original-matches", message, file=model.name)
        return []
    return [
        _Match(subject, name, *_undo_shift(originals[name], views[name]))
        for name, shape in shapes.items()
        if name in views and views[name].shape == shape
    ]


def _undo_shift(original: View, view: View) -> tuple[View, View]:
    """A norm that is stored in 16 bits with its 1 added is as exact as that sum, and no more."""
    if isinstance(view, Shifted) and view.base.dtype.bits < 32:
        return Shifted(original, -view.shift), view.base
    return original, view


def _explain_excess(match: _Match, distance: Distance) -> tuple[_Severity, str] | None:
    """Return a severity and a message if a tensor's error is more than its type usually has."""
    codec, error = get_stored_codec(match.view), distance.relative_rmse
    bound = _bound_error(codec, match.subject.model.layout)
    if error <= bound:  # an error is never NaN: values that are not finite make it infinite
        return None
    measured = f"its relative RMSE from the original is {error:.3g}"
    earlier = sorted(read_earlier_types(match.subject.model))
    earlier_bound = sum(TYPES[name].max_relative_error for name in earlier)
    if len(match.view.shape) > 1 and error <= bound + earlier_bound:
        return "warning", f"{measured}, because it was converted from {' or '.join(earlier)}"
    underflow = measure_underflow(Matrix(match.original, 0, match.original.size), codec)
    if error <= _UNDERFLOW_MARGIN * underflow:
        return "warning", f"{measured}, because its values are too small for {codec.name}"
    return "error", (
        f"{measured}, and {codec.name} explains at most {bound:.3g}; "
        "it is damaged, or was made from other weights or a quantized copy, unless the original "
        "has since been narrowed to a smaller dtype or merged with an adapter"
    )


def _bound_error(codec: Codec, layout: Layout) -> float:
    """Return the largest relative RMSE that storing weights in this type explains."""
    if layout == Layout.UQFF and isinstance(codec, Dense) and codec.dtype.is_float:
        # mistral.rs may have held a tensor in 16 bits before it stored it in 32.
        return max(codec.max_relative_error, Dense(BF16).max_relative_error)
    return codec.max_relative_error


def _report_lost_templates(subject: Subject, model: Model, source: Model) -> None:
    """Without its template a model still runs, but is not prompted as it was trained to be."""
    if model.config is None:  # a file of tensors alone has no place for one
        return
    with contextlib.suppress(UqffError):  # a side file that cannot be read is reported by itself
        theirs, ours = (SideFiles(each).list_templates() for each in (source, model))
        if lost := sorted(theirs.keys() - ours.keys()):
            message = (
                f"it lacks the original's chat templates {quote(lost)}; "
                "uqff convert with --original restores them"
            )
            subject.findings.warn("original-matches", message, file=model.name)

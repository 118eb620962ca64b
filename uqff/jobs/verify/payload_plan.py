"""Planning what `verify` does with each payload: hash it, screen it, or decode its tensor.

The shard sets of one folder share their residual. The plan lists such bytes once.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uqff.core.view import Stored, View
from uqff.jobs.verify.screens import Screen, make_screens
from uqff.jobs.verify.subject import Subject
from uqff.jobs.verify.values import Tally
from uqff.sources.prequantized import join_layers_if_possible
from uqff.storage.source import Span


class SpanKey(NamedTuple):
    """Identifies a span of bytes, whichever shard set has opened its file."""

    file: str
    offset: int
    nbytes: int


def identify_span(span: Span) -> SpanKey:
    """Return a key that is equal for two spans of the same bytes."""
    return SpanKey(span.source.name, span.offset, span.nbytes)


class Digest(NamedTuple):
    """An entry of a file, with the SHA-256 that was recorded for it."""

    subject: Subject
    entry: str
    expected: str
    span: Span


class Screening(NamedTuple):
    """How to screen one part of a tensor."""

    span: Span
    tally: Tally
    part: str
    screen: Screen
    step_nbytes: int  # Each chunk is a multiple of this, so that no block is cut.
    matrix_nbytes: int  # No chunk crosses a multiple of this, so that it lies in one expert.


class PayloadPlan:
    """The work of one pass over the payloads of some models. Making it reads nothing.

    Attributes:
        subjects: The models.
        digests: The entries to hash.
        screenings: The parts to screen as they are stored.
        decoded: The tallies of the tensors that have no screen, and so must be decoded.
        tallies: The tallies of all tensors that are screened or decoded, each with its model.
        nbytes: How many bytes the pass reads.
    """

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self.subjects = subjects
        self.digests: dict[tuple[SpanKey, str], Digest] = {}
        self.screenings: dict[SpanKey, Screening] = {}
        self.decoded: list[Tally] = []
        self.tallies: list[tuple[Subject, Tally]] = []
        for subject in subjects:
            self._add_digests(subject)
            for name, view in join_layers_if_possible(subject.model).views.items():
                if view.size and view.dtype.is_float:
                    self._add_tensor(subject, name, view)

        spans = {key for key, _ in self.digests} | self.screenings.keys()
        decoded_nbytes = sum(tally.view.nbytes for tally in self.decoded)
        self.nbytes = sum(span.nbytes for span in spans) + decoded_nbytes

    def list_undecodable_types(self) -> set[str]:
        """After the pass, return the names of the types whose values it could not decode."""
        return {
            tally.view.codec.name for _, tally in self.tallies if tally.unchecked_cause is not None
        }

    def _add_digests(self, subject: Subject) -> None:
        for container in subject.containers:
            for entry, slot in container.entries.items():
                if expected := subject.digests.get((container.name, entry)):
                    digest = Digest(subject, entry, expected, slot.span)
                    self.digests[identify_span(slot.span), entry] = digest

    def _add_tensor(self, subject: Subject, name: str, view: View) -> None:
        tally = _start_tally(subject, name, view)
        screens = make_screens(view.codec, view.parts) if type(view) is Stored else None
        if type(view) is not Stored or screens is None:
            self.decoded.append(tally)
        elif identify_span(view.main) in self.screenings:
            return  # It lies in a residual that an earlier shard set shares.
        else:
            self._add_screenings(tally, view, screens)
        self.tallies.append((subject, tally))

    def _add_screenings(self, tally: Tally, view: Stored, screens: Mapping[str, Screen]) -> None:
        for name, part in view.parts.items():
            if part.step:
                step_nbytes, matrix_nbytes = part.step, part.nbytes // tally.matrix_count
            else:  # The part belongs to the tensor as a whole, and not to its blocks.
                step_nbytes, matrix_nbytes = part.dtype.word_nbytes, part.nbytes
            span = view.spans[name]
            screening = Screening(span, tally, name, screens[name], step_nbytes, matrix_nbytes)
            self.screenings[identify_span(span)] = screening


def _start_tally(subject: Subject, name: str, view: View) -> Tally:
    is_known = name in subject.expected or name.removesuffix(".weight") in subject.model.layers
    return Tally(
        name,
        view,
        subject.classifier.find_place(name).role,
        is_layer=is_known and name.endswith(".weight"),
        is_gain=name in subject.gains,
    )

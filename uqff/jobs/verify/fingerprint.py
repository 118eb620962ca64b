"""Checks that a model was made from the given original, and not from its base or a fine-tune."""

import warnings
from collections.abc import Sequence

from uqff.core.model import Layout, Model
from uqff.errors import InvalidError, UqffWarning
from uqff.jobs.verify.subject import Subject
from uqff.sources.fingerprint import FINGERPRINT, Fingerprint, find_fingerprint, read_fingerprint
from uqff.sources.plain import make_plain
from uqff.sources.samples import Sampler


def check_fingerprints(subjects: Sequence[Subject], original: Model) -> None:
    """Compare the fingerprint that each model records, if it has one, with the original's."""
    theirs = None
    for subject in subjects:
        recorded = read_fingerprint(subject.model.metadata)
        # Only exports and GGUFs record one. In a checkpoint the key is some other file's.
        if recorded is None or subject.model.layout == Layout.CHECKPOINT:
            continue
        with subject.findings.guard():  # turns the error below into a finding
            theirs = theirs or _find_fingerprint_of_original(original)
            if theirs is not None and (difference := theirs.describe_difference(recorded)):
                message = (
                    f"it was made from weights that differ from those of {original.name} in "
                    f"{difference}; that is another model, such as a fine-tune, unless it has "
                    "since been narrowed to a smaller dtype or merged with an adapter"
                )
                holder = next(file for file in subject.model.files if FINGERPRINT in file.metadata)
                raise InvalidError("original-matches", message, file=holder.path)


def _find_fingerprint_of_original(original: Model) -> Fingerprint | None:
    plain = None
    if original.layout == Layout.CHECKPOINT:
        # What a job would have to repair in the original is no finding about the model.
        with warnings.catch_warnings(action="ignore", category=UqffWarning):
            plain = make_plain(original)
    return find_fingerprint(original, plain, Sampler())

"""The fingerprint of a source, which tells a model from its own fine-tunes.

A fine-tune moves the weights less than quantizing does, so no comparison of an export's values can
tell which of the two it was made from. An export therefore records a hash of a sample of each
tensor of its source. The samples are float32 values of the plain model, so it does not matter how
the source is sharded, how wide its dtype is, or in which form it holds its experts.

`spec/folder.md` defines the text. A model that is quantized already cannot be sampled, and passes
on the fingerprint that it has.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from uqff.core.model import Layout, Model
from uqff.core.view import View
from uqff.errors import quote
from uqff.sources.samples import Sampler, list_matrices

FINGERPRINT = "uqff.source_fingerprint"
"""The key in the metadata of the first shard of a UQFF variant or of a GGUF."""

_VERSION = "1:"
_HASH_LENGTH = 8
_ENTRY = re.compile(rf"([0-9a-f]{{{_HASH_LENGTH}}})([0-9a-f]{{{_HASH_LENGTH}}})")
_TEXT = re.compile(rf"{_VERSION}[0-9a-f]+")


class Fingerprint:
    """A fingerprint that a file has recorded.

    Attributes:
        draft: A text as long as the fingerprint's, which a plan can use before any weight is read.
    """

    def __init__(self, text: str) -> None:
        self.draft = text

    def compute_text(self) -> str:
        return self.draft

    def complete_header(self, header: bytes) -> bytes:
        """Put the real text in the place of the draft, if this header has that."""
        draft = self.draft.encode()
        return header.replace(draft, self.compute_text().encode()) if draft in header else header

    def describe_difference(self, other: "Fingerprint") -> str | None:
        """Say how the two sources differ, or return None if nothing shows that they do.

        Only tensors that both have count, since either may lack a tied head or a whole tower.
        """
        ours, theirs = (dict(_ENTRY.findall(each.compute_text())) for each in (self, other))
        shared = ours.keys() & theirs.keys()
        differing = {key for key in shared if ours[key] != theirs[key]}
        if not differing:
            return None
        return f"{len(differing):,} of {len(shared):,} tensors{self._give_example(differing)}"

    def _give_example(self, hashed_names: set[str]) -> str:
        return ""


class SampledFingerprint(Fingerprint):
    """The fingerprint of a plain model. Its samples are read only when its text is needed."""

    def __init__(self, plain: Model, sampler: Sampler) -> None:
        self._sampler = sampler
        self._views: dict[str, View] = {
            name: view
            for name, view in sorted(plain.views.items())
            # Every runtime computes the rotary frequencies anew, in a dtype of its own choice.
            if view.dtype.is_float and view.size and not name.endswith(".inv_freq")
        }
        blank = "0" * _HASH_LENGTH
        super().__init__(_VERSION + "".join(_hash_name(name) + blank for name in self._views))

    def compute_text(self) -> str:
        matrices = {name: list_matrices(view, few=True) for name, view in self._views.items()}
        samples = self._sampler.read(matrix for group in matrices.values() for matrix in group)
        entries = (
            _hash_name(name) + _hash(b"".join(samples[matrix] for matrix in group))
            for name, group in matrices.items()
        )
        return _VERSION + "".join(entries)

    def _give_example(self, hashed_names: set[str]) -> str:
        name = next(name for name in self._views if _hash_name(name) in hashed_names)
        return f", such as {quote(name)}"


def read_fingerprint(metadata: Mapping[str, Any]) -> Fingerprint | None:
    """Return the fingerprint that metadata records. One of an unknown form counts as none."""
    text = metadata.get(FINGERPRINT)
    return Fingerprint(text) if isinstance(text, str) and _TEXT.fullmatch(text) else None


def find_fingerprint(stored: Model, plain: Model | None, sampler: Sampler) -> Fingerprint | None:
    """Return the fingerprint of the checkpoint that a model is, or that it was made from.

    Args:
        stored: The model as it was opened.
        plain: The same model made plain, or None if the job has no use for that form.
        sampler: Reads the samples.
    """
    if stored.layout != Layout.CHECKPOINT:
        return read_fingerprint(stored.metadata)
    return None if plain is None else SampledFingerprint(plain, sampler)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]


def _hash_name(name: str) -> str:
    return _hash(name.encode("utf-8", "surrogatepass"))

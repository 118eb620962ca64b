"""Makes a job check the payloads that it reads against the digests that their source records.

Without this, damage to a source would pass into the output and get fresh, valid digests there.
A mismatch is only a warning unless the job is strict, since the source may have been edited on
purpose. This module adds to the plan of each file, and the hashing happens while that is filled.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from uqff.core.model import Model
from uqff.core.plan import Hashed, OutputFile
from uqff.core.view import Stored
from uqff.errors import UqffError, quote
from uqff.execution.hashing import hash_span
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.reading import read_container
from uqff.formats.safetensors.writing import DIGESTS
from uqff.storage.source import Span


class _Recorded(NamedTuple):
    """The name of an entry in a source, and whatever the source gives as its digest."""

    name: str
    digest: object


def watch_sources(files: Iterable[OutputFile], *models: Model | None) -> Callable[[], list[str]]:
    """Make the first file that reads each payload of `models` warn if its digest is wrong.

    Returns:
        A function that checks the remote payloads which the files leave out, and returns its
        messages. It fetches them a second time, which only a strict job finds worthwhile.
    """
    recorded: dict[Span, _Recorded] = {}
    for model in models:
        if model:
            recorded |= _read_recorded_digests(model)
    unwatched = set(recorded)
    read_files = list(files) if recorded else []
    for file in read_files:
        _watch_in_file(file, recorded, unwatched)

    def check_the_rest() -> list[str]:
        views = (view for file in read_files for view in file.placements)
        spans = dict.fromkeys(span for view in views for span in view.payloads())
        digests = {span: hash_span(span) for span in spans if span in unwatched}
        return _describe_mismatches(digests, recorded)

    return check_the_rest


def _read_recorded_digests(model: Model) -> dict[Span, _Recorded]:
    if model.format == "gguf":
        return {}
    recorded = {}
    for file in model.files:
        if DIGESTS not in file.metadata:
            continue
        # A list of digests that cannot be read is for `verify` to report.
        with contextlib.suppress(UqffError):
            digests = parse_object(file.metadata[DIGESTS], DIGESTS)
            entries = read_container(model.folder.open(file.name)).entries
            for name, digest in digests.items():
                if name in entries:
                    recorded[entries[name].span] = _Recorded(name, digest)
    return recorded


def _find_copied_payloads(file: OutputFile) -> dict[Span, str]:
    """Find the payloads that become whole, hashed entries of a file, with those entries' names."""
    names_by_range = {byte_range: name for name, byte_range in file.hashed.items()}
    copied = {}
    for view, placements in file.placements.items():
        if isinstance(view, Stored):
            for part, offset in placements:
                span = view.spans[part]
                if (offset, span.nbytes) in names_by_range:
                    copied[span] = names_by_range[offset, span.nbytes]
    return copied


def _watch_in_file(
    file: OutputFile, recorded: Mapping[Span, _Recorded], unwatched: set[Span]
) -> None:
    """Make a file check those of the `unwatched` payloads that it reads, and remove them there."""
    # For each payload that this file checks, the key under which its digest will be computed.
    watched: dict[Span, Hashed] = {}

    # The file hashes its own entries anyway, so a plain copy is checked for free.
    for span, entry_name in _find_copied_payloads(file).items():
        if span in unwatched:
            unwatched.remove(span)
            watched[span] = entry_name

    # Any other payload is read once more. A remote one is left out, as it would be fetched twice.
    for view in file.placements:
        for span in view.payloads():
            if span in unwatched and not span.source.is_remote:
                unwatched.remove(span)
                watched[span] = span
                file.hashed_sources[span] = view

    file.review = lambda digests: _describe_mismatches(
        {span: digests[key] for span, key in watched.items()}, recorded
    )


def _describe_mismatches(
    digests: Mapping[Span, str], recorded: Mapping[Span, _Recorded]
) -> list[str]:
    names_by_source = defaultdict(list)
    for span, digest in digests.items():
        if digest != recorded[span].digest:
            names_by_source[span.source.name].append(recorded[span].name)
    return [
        f"{source}: {quote(names, 400)} differ from their digests, so they were damaged or edited"
        for source, names in names_by_source.items()
    ]

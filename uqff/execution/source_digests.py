"""Holding a job's sources to their digests. Otherwise damage would pass into the output, under fresh and valid ones."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from uqff.core.model import Model
from uqff.core.plan import Hashed, OutputFile
from uqff.core.view import Stored
from uqff.errors import UqffError, quote
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.reading import read_container
from uqff.formats.safetensors.writing import DIGESTS
from uqff.storage.source import Span

_Known: TypeAlias = dict[
    Span, tuple[str, object]
]  # an entry's name and digest, by its place in the source


def _source_digests(model: Model) -> _Known:
    known: _Known = {}
    for file in model.files if model.format != "gguf" else ():
        if DIGESTS in file.metadata:
            with contextlib.suppress(
                UqffError
            ):  # a list that cannot be read is for `verify` to report
                digests = parse_object(file.metadata[DIGESTS], DIGESTS)
                entries = read_container(model.folder.open(file.name)).entries
                known |= {
                    entries[name].span: (name, digests[name]) for name in digests if name in entries
                }
    return known


def _copies(file: OutputFile) -> dict[Span, Hashed]:
    """The payloads that become whole entries. The file hashes those anyway."""
    entries = {place: name for name, place in file.hashed.items()}
    return {
        view.spans[part]: entries[place]
        for view, parts in file.placements.items()
        if isinstance(view, Stored)
        for part, offset in parts
        if (place := (offset, view.spans[part].nbytes)) in entries
    }


def _watch(file: OutputFile, known: _Known, unwatched: set[Span]) -> None:
    watched = {span: entry for span, entry in _copies(file).items() if span in unwatched}
    unwatched.difference_update(watched)
    for view in file.placements:
        for span in view.payloads():
            if span in unwatched and not span.source.is_remote:  # or it would be fetched twice
                unwatched.remove(span)
                watched[span], file.hashed_sources[span] = span, view

    def review(digests: Mapping[Hashed, str]) -> list[str]:
        changed: dict[str, list[str]] = {}
        for span, key in watched.items():
            if known[span][1] != digests[key]:
                changed.setdefault(span.source.name, []).append(known[span][0])
        return [
            f"{source}: {quote(names, 400)} differ from their digests; damaged or edited, and used as they are"
            for source, names in changed.items()
        ]

    file.review = review


def watch_sources(files: Iterable[OutputFile], *models: Model | None) -> None:
    """Make the first file that reads a payload warn if that has another digest than its source records."""
    if known := {
        span: entry for model in models if model for span, entry in _source_digests(model).items()
    }:
        unwatched = set(known)
        for file in files:
            _watch(file, known, unwatched)

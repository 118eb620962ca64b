"""Holding copied payloads to the source's digests. Otherwise a conversion would give damage fresh, valid ones."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from uqff.core.model import Model
from uqff.core.plan import OutputFile
from uqff.core.view import Stored
from uqff.errors import UqffError, quoted, warn
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.reading import read_container
from uqff.formats.safetensors.writing import DIGESTS
from uqff.storage.source import Span

_Known: TypeAlias = dict[Span, tuple[str, object]]  # an entry's name and digest, by its place in the source


def _source_digests(model: Model) -> _Known:
    known: _Known = {}
    for file in model.files if model.format != "gguf" else ():
        if DIGESTS in file.metadata:
            with contextlib.suppress(UqffError):  # a list that cannot be read is for `verify` to report
                digests = parse_object(file.metadata[DIGESTS], DIGESTS)
                entries = read_container(model.folder.open(file.name)).entries
                known |= {entries[name].span: (name, digests[name]) for name in digests if name in entries}
    return known


def _watch(file: OutputFile, known: _Known) -> None:
    copies = {
        (offset, view.spans[part].nbytes): view.spans[part]
        for view, parts in file.placements.items()
        if isinstance(view, Stored)
        for part, offset in parts
    }
    origins = {name: copies[place] for name, place in file.hashed.items() if copies.get(place) in known}

    def review(digests: Mapping[str, str]) -> None:
        if changed := [span for name, span in origins.items() if known[span][1] != digests[name]]:
            names = quoted([known[span][0] for span in changed], 400)
            warn(f"{changed[0].source.name}: {names} differ from their digests; damaged or edited, and copied as such")

    file.review = review


def watch_copies(model: Model, files: Sequence[OutputFile]) -> None:
    """Make files warn when an entry that is copied whole has another digest than it had. This costs no hashing."""
    hashed = [file for file in files if file.hashed]
    if hashed and (known := _source_digests(model)):
        for file in hashed:
            _watch(file, known)

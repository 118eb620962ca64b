"""Encodes a tensor only once, although several files of a job hold it.

The variants of a model have many layers in the same type, and share one view for each. The first
file that holds such a view computes it. The later ones copy its bytes from that file, which lies
complete in the staging folder by then. A copy has the units of the view that it stands for, so the
journal of a file means the same either way.
"""

from dataclasses import replace
from pathlib import Path
from typing import Self

from uqff.core.plan import OutputFile
from uqff.core.view import Stored, View
from uqff.storage.source import FileSource, Span


class FilledFiles:
    """The files that a job has filled so far. It closes them at the end of a `with` block."""

    def __init__(self) -> None:
        self._places: dict[View, tuple[Path, dict[str, int]]] = {}
        self._sources: dict[Path, FileSource] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for source in self._sources.values():
            source.close()

    def add(self, file: OutputFile, path: Path) -> None:
        """Note that the file at `path` is complete."""
        for view, placements in file.placements.items():
            offsets = dict(placements)
            is_computed = not isinstance(view, Stored)
            if is_computed and offsets.keys() == view.parts.keys():
                self._places.setdefault(view, (path, offsets))

    def reuse_in(self, file: OutputFile) -> OutputFile:
        """Return the plan of a file, changed so that it copies whatever has been written before."""
        copies = {view: self._open_copy(view) for view in file.placements if view in self._places}
        if not copies:
            return file
        return replace(
            file,
            placements={copies.get(view, view): at for view, at in file.placements.items()},
            hashed_sources={
                span: copies.get(view, view) for span, view in file.hashed_sources.items()
            },
        )

    def _open_copy(self, view: View) -> Stored:
        path, offsets = self._places[view]
        if path not in self._sources:
            self._sources[path] = FileSource(str(path), mapped=False)
        spans = {
            name: Span(self._sources[path], offsets[name], part.nbytes)
            for name, part in view.parts.items()
        }
        return Stored(view.shape, view.codec, spans, view.name)

"""Copies a remote model's tensors to the local disk, since running it reads each many times."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from uqff.core.model import Model
from uqff.core.view import Stored, View
from uqff.sources.samples import is_remote
from uqff.spelling import format_size
from uqff.storage.source import Span, StreamSource

log = logging.getLogger("uqff")


def _append(file: BinaryIO, view: View) -> dict[str, int]:
    """Write a tensor's parts as they are stored, and return where each begins."""
    starts, end = {}, file.seek(0, os.SEEK_END)
    for name, part in view.parts.items():
        starts[name], end = end, end + part.nbytes
    for unit in view.list_units():
        for name, offset, data in view.read_unit(unit):
            file.seek(starts[name] + offset)
            file.write(data.data)
    return starts


@contextlib.contextmanager
def copy_if_remote(model: Model) -> Iterator[Model]:
    """Give the model with its remote tensors in a temporary file, for a `with` block."""
    remote = {name: view for name, view in model.views.items() if is_remote(view)}
    if not remote:
        yield model
        return
    size = format_size(sum(view.nbytes for view in remote.values()))
    log.info("Fetching %s of %s into a temporary file.", size, model.name)
    with tempfile.TemporaryFile(prefix="uqff-") as file:
        starts = {name: _append(file, view) for name, view in remote.items()}
        source, views = StreamSource(file), dict(model.views)
        for name, view in remote.items():
            parts = view.parts.items()
            spans = {key: Span(source, starts[name][key], part.nbytes) for key, part in parts}
            views[name] = Stored(view.shape, view.codec, spans, view.name)
            views[name].file = view.file
        yield replace(model, views=views)

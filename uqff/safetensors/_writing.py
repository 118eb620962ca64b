"""The saving that both frameworks share."""

import errno
import io
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uqff.core.plan import OutputFile, stream_pieces
from uqff.errors import ArgumentError
from uqff.execution.destinations import checked_metadata, dense_entry, fill_all, named_view, staged
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.safetensors._reading import SafetensorError, translated

_RETRY_SECONDS = 0.02


class _DiskError(SafetensorError, OSError):
    """The reference reports a failed write as a `SafetensorError`. This one also keeps the `errno`."""


def _plan(
    name: str, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None
) -> tuple[OutputFile, list[Entry]]:
    if not isinstance(tensors, Mapping):
        raise ArgumentError(
            f"expected a dict from names to tensors, not a {type(tensors).__name__}"
        )
    entries = sort_like_safetensors(
        [dense_entry(key, named_view(value, key)) for key, value in tensors.items()]
    )
    with translated():
        return lay_out(name, entries, checked_metadata(metadata)), entries


def save_bytes(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bytes:
    file, entries = _plan("<bytes>", tensors, metadata)
    content = io.BytesIO()
    content.write(file.header({}))
    content.writelines(
        data.data for data in stream_pieces(piece for entry in entries for piece in entry.pieces)
    )
    return content.getvalue()


def _replace(path: Path, file: OutputFile) -> None:
    """Like the reference, this renames a whole file into place, and does not sync it."""
    if not path.parent.exists():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(path.parent))
    while True:
        entered = False
        try:
            with staged(path, sync=False) as stage:
                entered = True
                return stage.publish(fill_all([file], stage, sync=False))
        except OSError as error:
            if entered or error.errno != errno.EBUSY:
                raise
        time.sleep(
            _RETRY_SECONDS
        )  # often every rank of a job saves the same file, so writers take turns


def save_path(
    tensors: Mapping[str, Any], filename: str | os.PathLike[str], metadata: Mapping[str, str] | None
) -> None:
    path = Path(filename)
    file, _ = _plan(path.name, tensors, metadata)
    try:
        with translated():
            _replace(path, file)
    except OSError as cause:
        error = _DiskError(f"it cannot be written: {cause.strerror or cause}", file=str(path))
        error.errno, error.strerror, error.filename = cause.errno, cause.strerror, str(path)
        raise error from cause

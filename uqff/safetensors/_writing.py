"""The saving that the numpy and torch modules share.

The bytes are exactly those that the `safetensors` package writes, with no digests or other keys
of ours. Like that package, this renames a whole file into place and does not sync it.
"""

import contextlib
import errno
import io
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uqff.core.plan import OutputFile, stream_pieces
from uqff.core.tensor import Tensor
from uqff.core.torch_bridge import is_torch
from uqff.execution.arguments import check_metadata, make_dense_entry, make_named_view
from uqff.execution.one_pass import open_empty_staging, stage_files
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.safetensors._errors import (
    NoTensorError,
    SafetensorError,
    WrongTypeError,
    translate_errors,
)
from uqff.spelling import make_path
from uqff.storage.staging import Staging

_RETRY_SECONDS = 0.02
_NUMPY_CLASSES = (np.ndarray, np.generic)


class _DiskError(SafetensorError, OSError):
    """A failed write: a `SafetensorError` as in the `safetensors` package, with its `errno`."""


def save_bytes(
    tensors: Mapping[str, Any], metadata: Mapping[str, str] | None, framework: str
) -> bytes:
    """Return the bytes of a file that holds the tensors."""
    file, entries = _plan_file("<bytes>", tensors, metadata, framework)
    content = io.BytesIO()
    content.write(file.header({}))
    for entry in entries:
        content.writelines(run.data for run in stream_pieces(entry.pieces))
    return content.getvalue()


def save_path(
    tensors: Mapping[str, Any],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None,
    framework: str,
) -> None:
    """Write the tensors to a file, which replaces any other of that name in one step."""
    path = make_path(filename)
    file, _ = _plan_file(path.name, tensors, metadata, framework)
    try:
        if not path.parent.exists():  # Staging would make it, and `safetensors` does not.
            raise FileNotFoundError(errno.ENOENT, "no such folder", str(path.parent))
        with translate_errors(), contextlib.ExitStack() as stack:
            stage = _wait_for_staging(path, stack)
            stage.publish(stage_files([file], stage, sync=False))
    except OSError as cause:
        error = _DiskError(f"it cannot be written: {cause.strerror or cause}", file=str(path))
        error.errno = cause.errno
        error.strerror = cause.strerror
        error.filename = str(path)
        raise error from cause


def _plan_file(
    file_name: str, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None, framework: str
) -> tuple[OutputFile, list[Entry]]:
    """Check the caller's arguments, and return the file's plan and its entries in order."""
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise NoTensorError(f"expected a dict from names to tensors, not a {kind}")
    entries = sort_like_safetensors(
        [_make_entry(name, value, framework) for name, value in tensors.items()]
    )
    with translate_errors():
        return lay_out(file_name, entries, check_metadata(metadata)), entries


def _make_entry(name: str, value: Any, framework: str) -> Entry:
    # A list or a number would otherwise be stored, in whatever dtype numpy guesses for it.
    is_array = is_torch(value) if framework == "torch" else isinstance(value, _NUMPY_CLASSES)
    if not is_array and not isinstance(value, Tensor):
        raise NoTensorError(f"{name!r} is a {type(value).__name__}, and no tensor of {framework}")
    try:
        view = make_named_view(value, name)
    except TypeError as error:
        raise WrongTypeError(str(error)) from None
    return make_dense_entry(name, view)


def _wait_for_staging(path: Path, stack: contextlib.ExitStack) -> Staging:
    """Enter the staging folder of `path` on `stack`, as soon as no other writer holds it.

    Often every rank of a training job saves the same file, so writers have to take turns.
    """
    while True:
        try:
            return stack.enter_context(open_empty_staging(path, sync=False))
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        time.sleep(_RETRY_SECONDS)

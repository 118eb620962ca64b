"""Overwriting a header in place. No disk does that atomically, so both versions are first synced to a journal.

A torn header may still be valid JSON, with a letter of some name doubled or lost. The journal lets readers refuse it,
and lets the next edit put the old one back.
"""

import contextlib
import os

import numpy as np

from uqff import limits
from uqff.errors import InvalidError
from uqff.storage import disk
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.folder import Folder
from uqff.storage.source import Source
from uqff.storage.staging import Staging, name_staging_folder

JOURNAL = "headers"  # the old header, then the new one, each with its length field and padding


def _old_if_torn(journal: Source, file: Source) -> Bytes | None:
    """The old header, if the file starts with a mix of the two. Any other start is whole, or another file's."""
    length, odd = divmod(journal.size, 2)
    if odd or length > min(file.size, 8 + limits.HEADER_NBYTES.maximum):
        return None
    old, new, found = journal.read(0, length), journal.read(length, length), file.read(0, length)
    is_old, is_new = found == old, found == new
    return old if (is_old | is_new).all() and not is_old.all() and not is_new.all() else None


def find_torn_header(folder: Folder, name: str) -> Bytes | None:
    """The header to put back, if an edit of this file was cut off half-way."""
    journal = f"{name_staging_folder(name)}/{JOURNAL}"
    return _old_if_torn(folder.open(journal), folder.open(name)) if folder.has(journal) else None


def check_whole(folder: Folder, name: str) -> None:
    if find_torn_header(folder, name) is not None:
        message = "an edit was interrupted while its header was being written; run `uqff edit` on it again"
        raise InvalidError("publish-complete", message, file=folder.path(name))


def patch_header(fd: int, old: Bytes, header: bytes, stage: Staging) -> None:
    """Replace a header by one of the same length. If that fails, the old one is back or the journal stays."""
    new = as_bytes(header)
    differs = old != new
    first, last = int(np.argmax(differs)), differs.size - int(np.argmax(differs[::-1]))
    draft = stage.path / f"{JOURNAL}.draft"
    disk.write_file(draft, old.tobytes() + header)
    os.replace(draft, stage.path / JOURNAL)
    disk.sync_folder(stage.path)
    disk.sync_folder(stage.folder)
    stage.keep = True
    try:
        disk.write_at(fd, new[first:last], first)
        os.fsync(fd)
    except BaseException:
        with contextlib.suppress(OSError):
            disk.write_at(fd, old[first:last], first)
            os.fsync(fd)
            stage.keep = False
        raise
    stage.keep = False
